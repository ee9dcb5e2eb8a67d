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
}

/// One side's part in a run.
struct Setup {
    size: usize,
    /// A power of two. Messages use the slots in turn, in each direction.
    slots: usize,
    is_client: bool,
    control: UnixStream,
}

impl Setup {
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

/// Every word of a message. Its last byte is never 0.
fn word(number: usize) -> u64 {
    u64::from_le((number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63)
}

#[inline(always)]
fn fill(message: &mut [u8], number: usize) {
    message.as_chunks_mut().0.fill(word(number).to_ne_bytes());
}

#[inline(always)]
fn check(message: &[u8], size: usize, number: usize) -> Result<()> {
    let words = message.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
    let difference = words.fold(0, |difference, found| difference | (found ^ word(number)));
    ensure!(difference == 0 && message.len() == size, "message {number} arrived wrong");
    Ok(())
}

struct Loop<'a, C> {
    channel: C,
    setup: &'a Setup,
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

    /// It ends on the client when the server has checked the last message.
    fn run(&mut self, pattern: Pattern, count: usize) -> Result<()> {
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

/// Seconds for `count` messages or round trips.
fn time(mut channel: impl Channel, setup: &Setup, pattern: Pattern, count: usize) -> Result<f64> {
    (0..setup.slots).try_for_each(|slot| channel.receive(slot))?;
    // The channel is open by now, so a library's own threads are not pinned.
    pin(setup.is_client.into())?;
    setup.exchange(0)?;
    let mut run = Loop { channel, setup, sent: 0, received: 0 };
    run.run(pattern, count / 8 + 2 * setup.slots)?;
    let start = Instant::now();
    run.run(pattern, count)?;
    let elapsed = start.elapsed().as_secs_f64();
    if setup.is_client {
        // It stays connected until the server has stopped polling.
        (&setup.control).write_all(&[0])?;
        (&setup.control).read_to_end(&mut Vec::new())?;
    } else {
        // Its last send may need its calls.
        setup.control.set_nonblocking(true)?;
        while (&setup.control).read(&mut [0]).is_err() {
            run.channel.poll()?;
        }
    }
    Ok(elapsed)
}

/// Microseconds for one message: half a round trip (under tokio, a whole one), or its share of a stream. `contender` is
/// a kind, a colon and what that kind takes. The process must have no other thread.
pub fn run(contender: &str, pattern: Pattern, size: usize, count: usize, channels: &Path) -> Result<Sample> {
    ensure!(size > 0 && size.is_multiple_of(8) && count > 0, "a message is some 8-byte words, and a run has some");
    let window = (WINDOW_BYTES / size.next_power_of_two()).clamp(MIN_SLOTS, MAX_WINDOW);
    let slots = if pattern == Pattern::Stream { window } else { MIN_SLOTS };
    let (kind, variant) = contender.split_once(':').unwrap_or((contender, ""));
    if kind == "memcpy" {
        return pin(1).and_then(|()| bare::memcpy(size, slots, count)).map(Sample::from);
    }
    let memory = bare::SharedMemory::map(size, slots)?;
    let (server, control) = fork()?;
    let setup = &Setup { size, slots, is_client: server != 0, control };
    let sample = if kind == "tokio" {
        streams::time(variant, setup, pattern, count)?
    } else {
        let messages = count * if pattern == Pattern::PingPong { 2 } else { 1 };
        (time_polled((kind, variant), setup, memory, (pattern, count), channels)? * 1e6 / messages as f64).into()
    };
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

fn time_polled(
    (kind, variant): (&str, &str),
    setup: &Setup,
    memory: bare::SharedMemory,
    (pattern, count): (Pattern, usize),
    channels: &Path,
) -> Result<f64> {
    match kind {
        "memory" => time(memory.channel(setup, pattern), setup, pattern, count),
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
    let mut message = [0; 24];
    fill(&mut message, 7);
    assert!(check(&message, 24, 7).is_ok() && check(&message, 24, 8).is_err() && check(&message, 32, 7).is_err());
    for at in 0..message.len() {
        let mut wrong = message;
        wrong[at] ^= 1;
        assert!(check(&wrong, 24, 7).is_err());
    }
}
