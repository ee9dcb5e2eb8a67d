//! The one loop that every contender runs, between two processes on CPUs 0 and 1.
//!
//! The sender writes every byte of each message just before it sends it, and the receiver checks every byte.

mod bare;
mod c_library;
mod rust_api;
mod streams;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::thread::{CpuSet, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::comparison::Sample;

/// A stream has this many messages in flight, or fewer if they would pass [`WINDOW_BYTES`].
const MAX_WINDOW: usize = 128;
const WINDOW_BYTES: usize = 2 << 20;
/// A ping-pong needs a second slot, because a send may end after its answer has come.
const MIN_SLOTS: usize = 2;
/// How long a paced client sleeps before each message, which leaves both sides idle.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Pattern {
    PingPong,
    Stream,
    /// The client adds 1 to a word of the server's, and waits for the old value.
    FetchAdd,
}

/// One side's part in a run.
struct Setup<'a> {
    /// An adapter or another choice for the contender, and then any words that say how it works, with commas between.
    variant: &'a str,
    size: usize,
    /// A power of two. Messages use the slots in turn, in each direction.
    slots: usize,
    is_client: bool,
    control: UnixStream,
}

impl Setup<'_> {
    fn choice(&self) -> &str {
        self.variant.split(',').next().unwrap_or_default()
    }

    fn has(&self, word: &str) -> bool {
        self.variant.split(',').any(|it| it == word)
    }

    fn stride(&self) -> usize {
        self.size.next_multiple_of(64)
    }

    fn exchange(&self, ours: u64) -> Result<u64> {
        let mut theirs = [0; 8];
        (&self.control).write_all(&ours.to_ne_bytes())?;
        (&self.control).read_exact(&mut theirs)?;
        Ok(u64::from_ne_bytes(theirs))
    }

    /// One message's share of the time, and of both sides' processor time. Both sides call this.
    fn sample(&self, elapsed: Duration, processor: Duration, count: usize) -> Result<Sample> {
        let both = processor + Duration::from_nanos(self.exchange(processor.as_nanos() as u64)?);
        let each = |time: Duration| time.as_secs_f64() * 1e6 / count as f64;
        Ok(Sample { figure: each(elapsed), processor: Some(each(both)) })
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// A library's calls. Every incoming slot starts without a receive.
trait Channel {
    /// A slot to write the next message in, unless its last send is still in flight.
    fn outgoing(&mut self, slot: usize) -> Option<&mut [u8]>;

    fn send(&mut self, slot: usize) -> Result<()>;

    /// The message in a slot, if it has arrived.
    fn incoming(&mut self, slot: usize) -> Option<&[u8]>;

    fn receive(&mut self, slot: usize) -> Result<()>;

    /// The loop calls this only while it waits.
    fn poll(&mut self) -> Result<()>;
}

/// Every word of a message. Its last byte is never 0. A message of an odd size ends with the last bytes of one.
fn word(number: usize) -> u64 {
    u64::from_le((number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63)
}

#[inline(always)]
fn fill(message: &mut [u8], number: usize) {
    let ((words, rest), bytes) = (message.as_chunks_mut(), word(number).to_ne_bytes());
    words.fill(bytes);
    if !rest.is_empty() {
        rest.copy_from_slice(&bytes[8 - rest.len()..]);
    }
}

#[inline(always)]
fn check(message: &[u8], size: usize, number: usize) -> Result<()> {
    let (words, rest) = message.as_chunks();
    let words = words.iter().map(|bytes| u64::from_ne_bytes(*bytes));
    let difference = words.fold(0, |difference, found| difference | (found ^ word(number)));
    let rest_is_right = rest.is_empty() || word(number).to_ne_bytes().ends_with(rest);
    ensure!(difference == 0 && rest_is_right && message.len() == size, "message {number} arrived wrong");
    Ok(())
}

struct Loop<'a, C> {
    channel: C,
    setup: &'a Setup<'a>,
    sent: usize,
    received: usize,
}

impl<C: Channel> Loop<'_, C> {
    #[inline(always)]
    fn send(&mut self) -> Result<()> {
        let slot = self.sent & (self.setup.slots - 1);
        loop {
            match self.channel.outgoing(slot) {
                Some(message) => break fill(message, self.sent),
                None => self.channel.poll()?,
            }
        }
        self.sent += 1;
        self.channel.send(slot)
    }

    /// Returns the slot, which needs a new receive.
    #[inline(always)]
    fn take(&mut self) -> Result<usize> {
        let slot = self.received & (self.setup.slots - 1);
        loop {
            match self.channel.incoming(slot) {
                Some(message) => break check(message, self.setup.size, self.received)?,
                None => self.channel.poll()?,
            }
        }
        self.received += 1;
        Ok(slot)
    }

    /// The channel's send is a fetch-and-add, whose result arrives as a message does.
    fn fetch_and_add(&mut self) -> Result<()> {
        self.channel.send(0)?;
        let expected = (self.sent as u64).to_ne_bytes();
        loop {
            match self.channel.incoming(0) {
                Some(old) => break ensure!(old == expected, "fetch-and-add {} gave {old:?}", self.sent),
                None => self.channel.poll()?,
            }
        }
        self.sent += 1;
        self.channel.receive(0)
    }

    /// Returns the time that it took, without the pauses.
    fn timed(&mut self, pattern: Pattern, count: usize) -> Result<Duration> {
        let is_paced = self.setup.is_client && self.setup.has("paced");
        let (runs, count) = if is_paced { (count, 1) } else { (1, count) };
        let times = (0..runs).map(|_| {
            if is_paced {
                std::thread::sleep(PAUSE);
            }
            let start = Instant::now();
            self.run(pattern, count).map(|()| start.elapsed())
        });
        times.sum()
    }

    /// It ends on the client when the server has checked the last message.
    fn run(&mut self, pattern: Pattern, count: usize) -> Result<()> {
        if pattern == Pattern::FetchAdd {
            return (0..if self.setup.is_client { count } else { 0 }).try_for_each(|_| self.fetch_and_add());
        }
        let (turns, burst) = if pattern == Pattern::PingPong { (count, 1) } else { (1, count) };
        let mut unposted = None;
        for _ in 0..turns {
            for _ in 0..if self.setup.is_client { 0 } else { burst } {
                unposted.take().map_or(Ok(()), |slot| self.channel.receive(slot))?;
                unposted = Some(self.take()?);
            }
            (0..if self.setup.is_client { burst } else { 1 }).try_for_each(|_| self.send())?;
            // As in any tuned program, the answer leaves before the receive is replaced.
            unposted.take().map_or(Ok(()), |slot| self.channel.receive(slot))?;
            if self.setup.is_client {
                unposted = Some(self.take()?);
            }
        }
        unposted.map_or(Ok(()), |slot| self.channel.receive(slot))
    }
}

fn pin(cpu: usize) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    Ok(sched_setaffinity(None, &cpus)?)
}

fn time(mut channel: impl Channel, setup: &Setup, pattern: Pattern, count: usize) -> Result<Sample> {
    (0..setup.slots).try_for_each(|slot| channel.receive(slot))?;
    // The channel is open by now, so a library's own threads are not pinned.
    pin(setup.is_client.into())?;
    setup.exchange(0)?;
    let mut run = Loop { channel, setup, sent: 0, received: 0 };
    run.timed(pattern, count / 8 + 2 * setup.slots)?;
    let before = processor_time();
    let elapsed = run.timed(pattern, count)?;
    if setup.has("sleeps") {
        // Its poll would not return, and the exchange keeps both sides connected until both have finished.
        return setup.sample(elapsed, processor_time() - before, count);
    }
    if setup.is_client {
        // It stays connected until the server has stopped polling.
        (&setup.control).write_all(&[0])?;
        (&setup.control).read_to_end(&mut Vec::new())?;
    } else {
        // Its last send may need its calls, and so may the client's atomics, which a read at each poll would slow.
        setup.control.set_nonblocking(true)?;
        while (&setup.control).read(&mut [0]).is_err() {
            (0..4096).try_for_each(|_| run.channel.poll())?;
        }
    }
    let messages = count * if pattern == Pattern::PingPong { 2 } else { 1 };
    Ok((elapsed.as_secs_f64() * 1e6 / messages as f64).into())
}

/// Microseconds for one message: half a round trip (a whole one under tokio, with `sleeps`, and for an atomic), or its
/// share of a stream. `contender` is a kind, a colon and what that kind takes. The process must have no other
/// thread.
pub fn run(contender: &str, pattern: Pattern, size: usize, count: usize, channels: &Path) -> Result<Sample> {
    ensure!(size > 0 && count > 0, "a message needs some bytes, and a run some messages");
    let window = (WINDOW_BYTES / size.next_power_of_two()).clamp(MIN_SLOTS, MAX_WINDOW);
    let slots = if pattern == Pattern::Stream { window } else { MIN_SLOTS };
    let (kind, variant) = contender.split_once(':').unwrap_or((contender, ""));
    if kind == "memcpy" {
        return pin(1).and_then(|()| bare::memcpy(size, slots, count)).map(Sample::from);
    }
    let memory = bare::SharedMemory::map(size, slots)?;
    let (server, control) = fork()?;
    let setup = &Setup { variant, size, slots, is_client: server != 0, control };
    let sample = time_contender(kind, setup, memory, (pattern, count), channels)?;
    join(server).map(|()| sample)
}

/// Forks a server. Returns its process id, which is 0 in the server, and this side's socket to the other. The process
/// must have no other thread.
pub fn fork() -> Result<(libc::pid_t, UnixStream)> {
    let (near, far) = UnixStream::pair()?;
    // SAFETY: there is no other thread, so the child can do all that the parent can.
    let server = unsafe { libc::fork() };
    ensure!(server >= 0, "cannot fork: {}", std::io::Error::last_os_error());
    Ok((server, if server == 0 { far } else { near }))
}

/// Ends the server, and waits for that in the client.
pub fn join(server: libc::pid_t) -> Result<()> {
    let Some(server) = Pid::from_raw(server) else { std::process::exit(0) };
    let status = waitpid(Some(server), WaitOptions::empty())?;
    ensure!(status.is_some_and(|(_, status)| status.exit_status() == Some(0)), "the server failed");
    Ok(())
}

fn time_contender(
    kind: &str,
    setup: &Setup,
    memory: bare::SharedMemory,
    (pattern, count): (Pattern, usize),
    channels: &Path,
) -> Result<Sample> {
    let variant = setup.variant;
    match kind {
        "tokio" => streams::time(setup, pattern, count),
        "memory" => time(memory.channel(setup, pattern), setup, pattern, count),
        "socket" if setup.choice() == "unix" => {
            time(bare::Socket::new(setup.control.try_clone()?, setup), setup, pattern, count)
        }
        "socket" => time(bare::Socket::connect(setup)?, setup, pattern, count),
        "rust" => time(rust_api::OnBuffers::open(variant, setup)?, setup, pattern, count),
        "rust-lists" => time(rust_api::InLists::open(variant, setup)?, setup, pattern, count),
        "rust-heap" => time(rust_api::OnHeap::open(variant, setup)?, setup, pattern, count),
        "dat" | "ucx" | "fabric" => {
            time(c_library::Library::open(&channels.join(format!("{kind}.so")), variant, setup)?, setup, pattern, count)
        }
        _ => bail!("there is no contender `{kind}`"),
    }
}

/// Zeroed slots on the heap, which last as long as the process.
fn heap_slots(stride: usize, slots: usize) -> &'static mut [u8] {
    const PAGE: usize = 4096;
    let bytes = vec![0u8; stride * slots + PAGE].leak();
    let start = bytes.as_ptr().align_offset(PAGE);
    &mut bytes[start..][..stride * slots]
}

#[test]
fn the_check_finds_any_wrong_byte_and_any_other_message() {
    for size in [1, 7, 24, 27] {
        let mut message = vec![0; size];
        fill(&mut message, 7);
        assert!(
            check(&message, size, 7).is_ok() && check(&message, size, 8).is_err() && check(&message, 32, 7).is_err()
        );
        for at in 0..size {
            let mut wrong = message.clone();
            wrong[at] ^= 1;
            assert!(check(&wrong, size, 7).is_err());
        }
    }
}
