//! Batches of scattered pages, beside what the machine does with the same pages and no library.
//!
//! Each run moves 64 MiB between two memories of that size, which is more than the caches hold. The pages lie in a
//! seeded random order in the peer's memory. The target is cleared after the warm-up, and checked after the timed runs.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use udapl::Access;
use udapl::bulk::{Agent, Batch, Descriptor, Memory, Options, Span};
use udapl::task::Transport;

use crate::transfer;

const TOTAL: usize = 64 << 20;
const WARM_UP: usize = 2;
/// The most that the kernel takes in one call.
const VECTORS: usize = 1024;

/// One side's part in a run. The client reads, or writes, the server's memory.
struct Side {
    is_client: bool,
    is_write: bool,
    spans: Vec<Span>,
    count: usize,
    control: UnixStream,
    /// The server's process, in the client.
    server: libc::pid_t,
}

impl Side {
    fn is_source(&self) -> bool {
        self.is_client == self.is_write
    }

    /// The value of each byte of each page, by its offset on one side.
    fn pages(&self, is_client: bool) -> impl Iterator<Item = (Range<usize>, u8)> {
        self.spans.iter().enumerate().map(move |(index, span)| {
            let start = if is_client { span.local } else { span.remote };
            (start..start + span.len, 1 + (index % 251) as u8)
        })
    }

    fn prepare(&self, bytes: &mut [u8], is_client: bool) {
        let is_source = is_client == self.is_write;
        self.pages(is_client).for_each(|(page, value)| bytes[page].fill(if is_source { value } else { 0 }));
    }

    fn check(&self, bytes: &[u8], is_client: bool) -> Result<()> {
        let is_right = |(page, value): (Range<usize>, u8)| {
            bytes[page].iter().fold(0, |wrong: u8, byte: &u8| wrong | byte ^ value) == 0
        };
        ensure!(self.pages(is_client).all(is_right), "a page arrived wrong");
        Ok(())
    }

    fn exchange<const N: usize>(&self, ours: [u8; N]) -> Result<[u8; N]> {
        let mut theirs = [0; N];
        (&self.control).write_all(&ours)?;
        (&self.control).read_exact(&mut theirs)?;
        Ok(theirs)
    }

    /// Both sides call it. `bytes` lends this side's memory to a visitor. Returns the seconds that one run took.
    fn time(
        &self,
        mut bytes: impl FnMut(&dyn Fn(&mut [u8]) -> Result<()>) -> Result<()>,
        mut run: impl FnMut() -> Result<()>,
    ) -> Result<f64> {
        let mut elapsed = 0.0;
        for count in [WARM_UP, self.count] {
            bytes(&|bytes| {
                self.prepare(bytes, self.is_client);
                Ok(())
            })?;
            self.exchange([0])?;
            let start = Instant::now();
            (0..count).try_for_each(|_| run())?;
            self.exchange([0])?;
            elapsed = start.elapsed().as_secs_f64();
        }
        bytes(&|bytes| self.check(bytes, self.is_client))?;
        Ok(elapsed / self.count as f64)
    }
}

/// # Safety
///
/// No batch runs while the slice lives.
unsafe fn bytes_of<'a>(memory: &Memory) -> &'a mut [u8] {
    // SAFETY: the caller's promise. A slice from the library would need the loan to end, which would undo the warm-up.
    unsafe { std::slice::from_raw_parts_mut(memory.as_ptr(), memory.size()) }
}

fn ours(side: &Side, transport: Transport, is_allocated: bool) -> Result<f64> {
    let agent = Agent::new(Options::default().transports([transport]))?;
    let memory = if is_allocated { agent.allocate(TOTAL)? } else { agent.register(vec![0; TOTAL]) };
    // SAFETY: `time` visits the memory only between runs.
    let bytes = |visit: &dyn Fn(&mut [u8]) -> Result<()>| visit(unsafe { bytes_of(&memory) });
    if !side.is_client {
        let (loan, listener) =
            (memory.lend(.., Access::REMOTE_READ | Access::REMOTE_WRITE)?, agent.listen("127.0.0.1:0").wait()?);
        side.exchange(listener.local_addr().port().to_le_bytes())?;
        side.exchange(loan.descriptor().to_bytes())?;
        return side.time(bytes, || Ok(()));
    }
    let peer = agent.connect(format!("127.0.0.1:{}", u16::from_le_bytes(side.exchange([0; 2])?))).wait()?;
    let theirs = Descriptor::from_bytes(&side.exchange([0; Descriptor::ENCODED_LEN])?)?;
    let batch = if side.is_write { Batch::write } else { Batch::read }(&memory, &theirs, side.spans.clone())?;
    side.time(bytes, || Ok(peer.run(&batch).wait()?))
}

/// Between two allocations of the library's, in one process.
fn memcpy(side: &Side) -> Result<f64> {
    let agent = Agent::new(Options::default().transports([Transport::Shm]))?;
    let (mut local, mut remote) = (agent.allocate(TOTAL)?.slice_mut(..)?, agent.allocate(TOTAL)?.slice_mut(..)?);
    let mut elapsed = 0.0;
    for count in [WARM_UP, side.count] {
        side.prepare(&mut local, true);
        side.prepare(&mut remote, false);
        let start = Instant::now();
        for span in (0..count).flat_map(|_| std::hint::black_box(&side.spans)) {
            let (here, there) = (&mut local[span.local..][..span.len], &mut remote[span.remote..][..span.len]);
            if side.is_write { there.copy_from_slice(here) } else { here.copy_from_slice(there) }
        }
        elapsed = start.elapsed().as_secs_f64();
    }
    side.check(&local, true).and(side.check(&remote, false)).map(|()| elapsed / side.count as f64)
}

fn copy_calls(side: &Side) -> Result<f64> {
    let mut memory = vec![0u8; TOTAL];
    let (local, remote) =
        (memory.as_mut_ptr(), usize::from_ne_bytes(side.exchange(memory.as_ptr().addr().to_ne_bytes())?));
    let vector =
        |start: usize, len| libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(start), iov_len: len };
    let vectors = |span: &Span| {
        (vector(local.expose_provenance() + span.local, span.len), vector(remote + span.remote, span.len))
    };
    let (here, there): (Vec<_>, Vec<_>) = side.spans.iter().filter(|_| side.is_client).map(vectors).unzip();
    let call = if side.is_write { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the memory outlives the closure, and `time` visits it only between runs.
    let bytes =
        |visit: &dyn Fn(&mut [u8]) -> Result<()>| visit(unsafe { std::slice::from_raw_parts_mut(local, TOTAL) });
    side.time(bytes, || {
        here.chunks(VECTORS).zip(there.chunks(VECTORS)).try_for_each(|(here, there)| {
            // SAFETY: the local vectors lie in `memory`, and the kernel checks the remote ones.
            let copied =
                unsafe { call(side.server, here.as_ptr(), here.len() as _, there.as_ptr(), there.len() as _, 0) };
            ensure!(copied as usize == here.len() * here[0].iov_len, std::io::Error::last_os_error());
            Ok(())
        })
    })
}

/// One memory streams into the other, whole and in order, over a blocking socket with the congestion control that the
/// tcp provider uses on loopback.
fn socket(side: &Side) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = u16::from_le_bytes(side.exchange(listener.local_addr()?.port().to_le_bytes())?);
    let mut stream = if side.is_client { TcpStream::connect(("127.0.0.1", port))? } else { listener.accept()?.0 };
    rustix::net::sockopt::set_tcp_congestion(&stream, "reno")?;
    let memory = std::cell::RefCell::new(vec![0u8; TOTAL]);
    side.time(
        |visit| visit(&mut memory.borrow_mut()),
        || {
            Ok(if side.is_source() {
                stream.write_all(&memory.borrow())
            } else {
                stream.read_exact(&mut memory.borrow_mut())
            }?)
        },
    )
}

/// Gigabytes a second. The process must have no other thread.
pub fn run(contender: &str, is_write: bool, len: usize, count: usize) -> Result<f64> {
    ensure!(len > 0 && TOTAL.is_multiple_of(len) && count > 0, "a page divides 64 MiB, and a run has some batches");
    let mut pages: Vec<_> = (0..TOTAL / len).collect();
    if contender != "socket" {
        fastrand::Rng::with_seed(1).shuffle(&mut pages);
    }
    let spans =
        pages.iter().enumerate().map(|(index, page)| Span { local: index * len, remote: page * len, len }).collect();
    let (server, control) = transfer::fork()?;
    let side = &Side { is_client: server != 0, is_write, spans, count, control, server };
    let seconds = match contender {
        "shm-library" => ours(side, Transport::Shm, true),
        "shm-heap" => ours(side, Transport::Shm, false),
        "tcp" => ours(side, Transport::Tcp, false),
        "memcpy" if side.is_client => memcpy(side),
        "memcpy" => Ok(0.0),
        "copy-calls" => copy_calls(side),
        "socket" => socket(side),
        _ => bail!("there is no contender `{contender}`"),
    }?;
    transfer::join(server).map(|()| TOTAL as f64 / seconds / 1e9)
}
