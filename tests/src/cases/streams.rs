//! `ByteStream` beside a TCP stream.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use udapl::task::{ByteStream, Connection, Node, Options, block_on};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    solo!(seeded_calls_give_what_they_give_on_a_socket, TASK_3),
    solo!(small_writes_fill_the_window_by_bytes, TASK_3),
    solo!(both_directions_flow_at_once_between_owned_halves, TASK_3),
];

const SCRIPT_STEPS: usize = 60;
/// A script leaves no more than this unread, which a socket on loopback holds too.
const MOST_UNREAD: usize = 100_000;

/// The calls that a script makes. Each blocks.
trait Socket {
    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize>;
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize>;
    fn flush(&mut self) -> io::Result<()>;
    fn shut_down(&mut self) -> io::Result<()>;
}

impl Socket for TcpStream {
    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write_vectored(slices)
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Read::read(self, into)
    }

    fn flush(&mut self) -> io::Result<()> {
        Write::flush(self)
    }

    fn shut_down(&mut self) -> io::Result<()> {
        self.shutdown(Shutdown::Write)
    }
}

impl Socket for ByteStream {
    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        block_on(self.write_vectored(slices))
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        block_on(AsyncReadExt::read(self, into))
    }

    fn flush(&mut self) -> io::Result<()> {
        block_on(AsyncWriteExt::flush(self))
    }

    fn shut_down(&mut self) -> io::Result<()> {
        block_on(self.shutdown())
    }
}

/// One end, and what the script knows of it.
struct End<S> {
    socket: S,
    /// What its peer has written and it has not read.
    unread: usize,
    is_shut_down: bool,
}

type Seen = Vec<(&'static str, Result<Vec<u8>, ErrorKind>)>;

fn write_all(socket: &mut impl Socket, mut slices: &mut [IoSlice<'_>]) -> io::Result<Vec<u8>> {
    while !slices.is_empty() {
        let written = socket.write(slices)?;
        IoSlice::advance_slices(&mut slices, written);
    }
    Ok(Vec::new())
}

/// Reads `len` bytes or to the end, in calls of at most `piece`.
fn read_up_to(socket: &mut impl Socket, len: usize, piece: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        match socket.read(&mut bytes[filled..len.min(filled + piece)])? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

/// A write that Unix refuses with `BrokenPipe` gets `WSAECONNABORTED`, `WSAECONNRESET` or `WSAESHUTDOWN` on Windows.
fn kind_on_unix(error: io::Error) -> io::ErrorKind {
    let is_broken_pipe = cfg!(windows) && matches!(error.raw_os_error(), Some(10053 | 10054 | 10058));
    if is_broken_pipe { io::ErrorKind::BrokenPipe } else { error.kind() }
}

/// Makes calls whose results a socket defines, and ends by dropping one side.
fn play<S: Socket>(seed: u64, sockets: [S; 2]) -> Seen {
    let (mut random, mut seen) = (Rng::with_seed(seed), Seen::new());
    let mut note = |call, result: io::Result<Vec<u8>>| seen.push((call, result.map_err(kind_on_unix)));
    let [mut one, mut other] = sockets.map(|socket| End { socket, unread: 0, is_shut_down: false });
    for _ in 0..SCRIPT_STEPS {
        if random.bool() {
            std::mem::swap(&mut one, &mut other);
        }
        let scale = 1 << random.u32(..17);
        let (len, piece) = (random.usize(1..=scale), 1 << random.u32(4..17));
        match random.u32(..40) {
            0..20 if other.unread + len <= MOST_UNREAD => {
                let bytes = pattern(random.u64(..), len);
                let (first, second) = bytes.split_at(random.usize(..=len));
                note("write", write_all(&mut one.socket, &mut [first, &[], second].map(IoSlice::new)));
                other.unread += if one.is_shut_down { 0 } else { len };
            }
            0..36 => {
                // Reading past what was written would wait, unless the end follows.
                let len = if other.is_shut_down { len } else { len.min(one.unread) };
                note("read", read_up_to(&mut one.socket, len, piece));
                one.unread = one.unread.saturating_sub(len);
            }
            36..39 => note("flush", one.socket.flush().map(|()| Vec::new())),
            _ if one.is_shut_down => {}
            _ => {
                note("shutdown", one.socket.shut_down().map(|()| Vec::new()));
                one.is_shut_down = true;
            }
        }
    }
    // A socket that is dropped with bytes unread resets its peer, and may lose what it has written.
    note("last read", read_up_to(&mut one.socket, one.unread, 4096));
    drop(one);
    note("read to the end", read_up_to(&mut other.socket, 2 * MOST_UNREAD, 4096));
    note("read past the end", read_up_to(&mut other.socket, 1, 1));
    let mut write = || write_all(&mut other.socket, &mut [IoSlice::new(b"late")]);
    note("write to nobody", std::iter::repeat_with(&mut write).find(Result::is_err).unwrap_or(Ok(Vec::new())));
    seen
}

fn socket_pair() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let pair = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
    pair.iter().try_for_each(|socket| socket.set_nodelay(true)).map(|()| pair)
}

pub(super) fn compare_with_sockets(seeds: u64, mut connect: impl FnMut(u64) -> Outcome<[Connection; 2]>) -> Outcome {
    for seed in 0..seeds {
        let (ours, theirs) = (play(seed, connect(seed)?.map(ByteStream::new)), play(seed, socket_pair()?));
        if let Some(step) = ours.iter().zip(&theirs).position(|(ours, theirs)| ours != theirs) {
            let [ours, theirs] = [&ours, &theirs].map(|seen| seen[step].1.as_ref().map(Vec::len));
            fail!("with seed {seed}, call {step} gave {ours:?}, and on a socket {theirs:?} or other bytes");
        }
    }
    Ok(())
}

pub(super) fn connect(rig: &Rig, [near, far]: [Options; 2]) -> Outcome<[Connection; 2]> {
    let [near, far] = [near, far].map(|options| Node::with_options(rig.zone.clone(), options));
    let acceptor = far.listen(None)?;
    let qualifier = acceptor.qualifier();
    let accepting = std::thread::spawn(move || block_on(acceptor.accept()));
    let client = block_on(near.connect(far.address(), qualifier))?;
    let Ok(server) = accepting.join() else { fail!("the accept panicked") };
    Ok([client, server?])
}

fn seeded_calls_give_what_they_give_on_a_socket(rig: &Rig) -> Outcome {
    compare_with_sockets(if rig.is_soft_roce() { 5 } else { 50 }, |_| connect(rig, Default::default()))
}

pub(super) fn fill_with_small_writes([near, far]: [Connection; 2], len: usize) -> Outcome {
    let (bytes, mut writer) = (pattern(1, len), ByteStream::new(near));
    bytes.chunks(500).try_for_each(|piece| block_on(writer.write_all(piece)))?;
    block_on(writer.shutdown())?;
    same_bytes(&read_up_to(&mut ByteStream::new(far), bytes.len() + 1, 4096)?, &bytes)
}

fn small_writes_fill_the_window_by_bytes(rig: &Rig) -> Outcome {
    fill_with_small_writes(connect(rig, Default::default())?, 1 << 20)
}

fn both_directions_flow_at_once_between_owned_halves(rig: &Rig) -> Outcome {
    flow_both_ways(rig, connect(rig, Default::default())?)
}

pub(super) fn flow_both_ways(rig: &Rig, pair: [Connection; 2]) -> Outcome {
    let bytes = &pattern(2, if rig.is_soft_roce() { 3_000_001 } else { 30_000_001 });
    let halves = pair.map(|connection| ByteStream::new(connection).into_split());
    std::thread::scope(|scope| {
        let readers = halves.map(|(mut reader, mut writer)| {
            // A failed write shows at the reader.
            scope.spawn(move || block_on(writer.write_all(bytes)).is_ok());
            scope.spawn(move || {
                let mut read = Vec::new();
                block_on(reader.read_to_end(&mut read)).map(|_| read)
            })
        });
        readers.into_iter().try_for_each(|reader| match reader.join() {
            Ok(read) => same_bytes(&read?, bytes),
            Err(_) => fail!("a reader panicked"),
        })
    })
}
