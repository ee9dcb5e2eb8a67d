//! A stream between two processes of one host: [rings](super::rings) for the bytes, and a Unix socket.
//!
//! The server passes the rings' file through the socket. After that, a byte on it wakes a side that has armed itself, and
//! its end shows that the peer has gone. A side that is [polled](crate::polling) is sent nothing, so any number of busy
//! streams make no system call.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use connect::{Direction, Socket};
use dat_core::provider::fork::Process;
use locks::Mutex;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};

use super::rings::{self, CAPACITY, PIECE_LEN, Rings};
use super::{NO_SIGNAL, NOT_ENDED};
use crate::polling::{self, Listing, Source};

/// Of the rings' layout. It is the byte that their file comes with.
const VERSION: u8 = 1;
/// A writer that has filled its ring waits for this much room.
const LEAST_ROOM: usize = CAPACITY / 4;
/// The most that one call copies.
const CALL_LEN: usize = 256 << 10;
/// A ring's memory is released when it has not been used for between once and twice this.
const IDLE_TIME: Duration = Duration::from_millis(500);
/// A writer with room never waits, so it asks the socket whether a reader that has read nothing for this long is alive.
const PROBE_TIME: Duration = Duration::from_millis(10);

/// A wait makes the peer send a byte or two, each of which takes under 1 KiB of a socket's buffer.
const BUFFER_PER_WAIT: usize = 8 << 10;
const DRAIN_LEN: usize = 256;

/// A server's side, before it has its socket.
pub struct Offer(OwnedFd, Rings);

impl Offer {
    pub fn new() -> io::Result<Self> {
        let file = rings::create_file()?;
        Rings::map(&file, true).map(|rings| Self(file, rings))
    }

    pub fn send(self, socket: Socket) -> io::Result<Shm> {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [self.0.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        // A new socket has room.
        rustix::net::sendmsg(&*socket, &[IoSlice::new(&[VERSION])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Shm::new(socket, self.1))
    }
}

fn receive_file(socket: &socket2::Socket) -> io::Result<OwnedFd> {
    let (mut space, mut version) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut version)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file =
        control.drain().find_map(|it| if let RecvAncillaryMessage::ScmRights(mut it) = it { it.next() } else { None });
    match (version, file) {
        ([VERSION], Some(file)) => rings::check_file(&file).map(|()| file),
        ([VERSION], None) => Err(io::Error::other("this process has no descriptor left for the stream's memory")),
        ([0], _) => Err(io::Error::new(ErrorKind::ConnectionReset, "the server left before it had made the stream")),
        ([other], _) => {
            Err(io::Error::other(format!("the server's streams are of version {other}, and not {VERSION}")))
        }
    }
}

pub struct Shm {
    socket: Socket,
    shared: Arc<Shared>,
    /// The socket's one waker, for the reader and the writer alike.
    waker: Waker,
    /// The waits that can pass before the socket must be read.
    waits_to_drain: AtomicUsize,
    process: Process,
}

struct Shared {
    rings: Rings,
    listing: Listing,
    /// Whether the socket has ended.
    is_gone: AtomicBool,
    reading: Mutex<()>,
    writing: Mutex<Writing>,
    reader: Task,
    writer: Task,
}

#[derive(Default)]
struct Writing {
    has_ended: bool,
    /// Whether the ring has memory to release, and whether that has been used since the last look at it.
    has_grown: bool,
    is_used: bool,
    /// The peer's position, and when it was last seen to move or to be alive.
    progress: Option<(u64, Instant)>,
}

/// The task that waits in one direction.
#[derive(Default)]
struct Task {
    /// It spares a scan the lock.
    is_waiting: AtomicBool,
    waker: Mutex<Option<Waker>>,
}

impl Task {
    fn register(&self, waker: &Waker) {
        let _replaced = self.waker.lock().replace(waker.clone());
        self.is_waiting.store(true, SeqCst);
    }

    fn take(&self) -> Option<Waker> {
        self.is_waiting.store(false, SeqCst);
        self.waker.lock().take()
    }

    fn wake_if(&self, can_go_on: impl FnOnce() -> bool) -> bool {
        (self.is_waiting.load(SeqCst) && can_go_on()).then(|| self.take()).flatten().map(crate::signal::wake).is_some()
    }
}

fn is_set(flag: &AtomicU32) -> bool {
    flag.load(SeqCst) != 0
}

impl Source for Shared {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn look(&self) -> bool {
        let (rings, is_gone) = (&self.rings, self.is_gone.load(SeqCst));
        let can_read = || is_gone || !matches!(rings.readable(), Ok(0)) || is_set(&rings.inbound().has_ended);
        let has_room = || !rings.unread_by_peer().is_ok_and(|unread| unread > CAPACITY - LEAST_ROOM);
        let can_write = || is_gone || has_room() || is_set(&rings.outbound().is_abandoned);
        self.reader.wake_if(can_read) | self.writer.wake_if(can_write)
    }

    fn is_awaited(&self) -> bool {
        self.reader.is_waiting.load(SeqCst) || self.writer.is_waiting.load(SeqCst)
    }

    fn arm(&self) {
        let flags = [&self.rings.inbound().reader_is_armed, &self.rings.outbound().writer_is_armed];
        for (task, flag) in [&self.reader, &self.writer].into_iter().zip(flags) {
            if task.is_waiting.load(SeqCst) {
                flag.store(1, SeqCst);
            }
        }
        // The peer may have looked at the flag just before it was set.
        self.look();
    }
}

/// The socket keeps its waker for one event, so each task that waits must come and give it again.
impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.reader.wake_if(|| true);
        self.writer.wake_if(|| true);
    }
}

impl Shared {
    /// Releases the outbound ring's memory once that is idle.
    async fn release_when_idle(this: Weak<Self>) {
        while connect::sleep_until(Instant::now() + IDLE_TIME).await.is_ok()
            && let Some(this) = this.upgrade()
        {
            let mut writing = this.writing.lock();
            // An error will not pass, and costs only memory.
            if !std::mem::take(&mut writing.is_used) && this.rings.release().unwrap_or(true) {
                writing.has_grown = false;
                return;
            }
        }
    }
}

impl Shm {
    fn new(socket: Socket, rings: Rings) -> Self {
        let shared = Arc::new(Shared {
            rings,
            listing: Listing::default(),
            is_gone: false.into(),
            reading: Mutex::default(),
            writing: Mutex::default(),
            reader: Task::default(),
            writer: Task::default(),
        });
        Self { socket, waker: shared.clone().into(), shared, waits_to_drain: 0.into(), process: Process::current() }
    }

    pub async fn join(socket: Socket, deadline: Option<Instant>) -> io::Result<Self> {
        let mut timer = pin!(deadline.map(connect::sleep_until));
        let file = poll_fn(|context| match socket.poll_io(Direction::Read, context, receive_file, |_| false) {
            Poll::Pending if timer.as_mut().as_pin_mut().is_some_and(|timer| timer.poll(context).is_ready()) => {
                Poll::Ready(Err(io::Error::new(ErrorKind::TimedOut, "the server did not pass the stream's memory")))
            }
            polled => polled,
        });
        let rings = Rings::map(&file.await?, false)?;
        Ok(Self::new(socket, rings))
    }

    fn check_process(&self) -> io::Result<()> {
        if self.process.is_inherited() {
            Err(io::Error::other("the stream belongs to the parent process"))
        } else {
            Ok(())
        }
    }

    fn ring(&self) {
        // A peer whose socket is full has an event that it has yet to see.
        if self.socket.send_with_flags(&[0], NO_SIGNAL).is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            self.shared.is_gone.store(true, SeqCst);
        }
    }

    fn ring_if_armed(&self, flag: &AtomicU32) {
        if is_set(flag) && flag.swap(0, SeqCst) != 0 {
            self.ring();
        }
    }

    /// Has the socket's next event wake the tasks. Those that it has had are seen by the look that follows any wait.
    fn watch_socket(&self) {
        // The bytes say nothing, and each makes an event of its own, so they are left there while the socket has room for
        // more. Its end stays ready, and so comes to a second attempt.
        let mut may_skip = self.waits_to_drain.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let mut drain = |socket: &socket2::Socket| {
            if std::mem::take(&mut may_skip) {
                return Ok(1);
            }
            let len = socket.recv(&mut [MaybeUninit::uninit(); DRAIN_LEN])?;
            self.waits_to_drain.store(socket.send_buffer_size()? / BUFFER_PER_WAIT, Relaxed);
            Ok(len)
        };
        // A sound peer sends a byte for each sleep, so only a faulty one could keep this going.
        for _ in 0..16 {
            let context = &mut Context::from_waker(&self.waker);
            match self.socket.poll_io(Direction::Read, context, &mut drain, |len| (1..DRAIN_LEN).contains(len)) {
                Poll::Pending => return,
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(_) => return self.shared.is_gone.store(true, SeqCst),
            }
        }
        self.waker.wake_by_ref();
    }

    fn poll(
        &self,
        task: &Task,
        context: &Context<'_>,
        mut attempt: impl FnMut() -> io::Result<Option<usize>>,
    ) -> Poll<io::Result<usize>> {
        self.check_process()?;
        let polled = polling::poll(&self.shared, context, |is_last| {
            if is_last {
                task.register(context.waker());
                self.watch_socket();
                return None;
            }
            attempt().transpose()
        });
        polled.map_ok(|len| {
            polling::note_moved(len);
            len
        })
    }

    pub fn poll_read(&self, context: &Context<'_>, into: &mut [MaybeUninit<u8>]) -> Poll<io::Result<usize>> {
        self.poll(&self.shared.reader, context, || self.try_read(into))
    }

    pub fn poll_write(&self, context: &Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.poll(&self.shared.writer, context, || self.try_write(slices))
    }

    fn try_read(&self, into: &mut [MaybeUninit<u8>]) -> io::Result<Option<usize>> {
        let (Shared { rings, is_gone, reading, .. }, most) = (&*self.shared, into.len().min(CALL_LEN));
        // The peer writes, then ends, then goes. So these are looked at in the other order.
        let (is_gone, has_ended) = (is_gone.load(SeqCst), is_set(&rings.inbound().has_ended));
        if most > 0 && rings.readable()? == 0 && !has_ended {
            return if is_gone { Err(io::Error::new(ErrorKind::ConnectionReset, NOT_ENDED)) } else { Ok(None) };
        }
        let (_reading, mut len) = (reading.lock(), 0);
        while let part @ 1.. = rings.read(&mut into[len..most])? {
            len += part;
            if is_set(&rings.inbound().writer_is_armed) && rings.readable()? <= CAPACITY - LEAST_ROOM {
                self.ring_if_armed(&rings.inbound().writer_is_armed);
            }
        }
        // Another stream on the same connection may have taken the bytes.
        Ok((len > 0 || most == 0 || has_ended).then_some(len))
    }

    fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
        let (rings, mut writing) = (&self.shared.rings, self.shared.writing.lock());
        self.check_writable(&mut writing)?;
        let (mut len, mut published) = (0, 0);
        let mut publish = |len: usize, least: usize| {
            if len - published >= least {
                published = len;
                rings.publish();
                self.ring_if_armed(&rings.outbound().reader_is_armed);
            }
        };
        'slices: for slice in slices {
            let mut rest = &slice[..];
            while !rest.is_empty() {
                let (part, is_far) = rings.write(&rest[..rest.len().min(PIECE_LEN).min(CALL_LEN - len)])?;
                if part == 0 {
                    break 'slices;
                }
                writing.is_used |= is_far;
                rest = &rest[part..];
                len += part;
                publish(len, PIECE_LEN);
            }
        }
        publish(len, 1);
        if writing.is_used && !writing.has_grown {
            writing.has_grown = connect::spawn(Shared::release_when_idle(Arc::downgrade(&self.shared))).is_ok();
        }
        Ok((len > 0 || slices.iter().all(|slice| slice.is_empty())).then_some(len))
    }

    fn check_writable(&self, writing: &mut Writing) -> io::Result<()> {
        let rings = &self.shared.rings;
        if rings.unread_by_peer()? > 0 {
            let (read, now) = (rings.read_by_peer(), Instant::now());
            match writing.progress.filter(|(before, _)| *before == read) {
                Some((_, since)) if now - since < PROBE_TIME => {}
                Some(_) if self.has_hung_up() => self.shared.is_gone.store(true, SeqCst),
                _ => writing.progress = Some((read, now)),
            }
        }
        let why = if writing.has_ended {
            "the stream has been shut down"
        } else if self.shared.is_gone.load(SeqCst) || is_set(&rings.outbound().is_abandoned) {
            "the peer has closed the stream, or has exited"
        } else {
            return Ok(());
        };
        Err(io::Error::new(ErrorKind::BrokenPipe, why))
    }

    /// Sending nothing fails if the peer's socket is closed, and wakes nobody.
    fn has_hung_up(&self) -> bool {
        self.socket.send_with_flags(&[], NO_SIGNAL).is_err_and(|error| error.kind() == ErrorKind::BrokenPipe)
    }

    pub fn shut_down(&self) -> io::Result<()> {
        self.check_process()?;
        let (rings, mut writing) = (&self.shared.rings, self.shared.writing.lock());
        if self.shared.is_gone.load(SeqCst) && !is_set(&rings.inbound().has_ended) {
            return Err(io::Error::new(ErrorKind::NotConnected, NOT_ENDED));
        }
        writing.has_ended = true;
        rings.outbound().has_ended.store(1, SeqCst);
        self.ring_if_armed(&rings.outbound().reader_is_armed);
        Ok(())
    }

    pub fn abort(&self) {
        self.shared.is_gone.store(true, SeqCst);
        // It fails only in a forked child.
        _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn is_deserted(&self) -> bool {
        self.has_hung_up() && !matches!(self.shared.rings.readable(), Ok(1..))
    }
}

impl Drop for Shm {
    /// Closing the socket then wakes the peer.
    fn drop(&mut self) {
        let Shared { rings, is_gone, listing, reader, writer, .. } = &*self.shared;
        if self.process.is_inherited() {
            return;
        }
        listing.leave();
        drop((reader.take(), writer.take()));
        if !is_gone.load(Relaxed) {
            rings.outbound().has_ended.store(1, SeqCst);
            rings.inbound().is_abandoned.store(1, SeqCst);
        }
    }
}
