//! A connected socket: its system calls, and what their results say about the peer.

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::time::Duration;

use dat_core::provider::fork::CloseOnFork;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use socket2::{MaybeUninitSlice, SockRef};
use soft::Down;

use crate::inbound::Source;
use crate::outbound::Sink;

/// A write to a broken connection must not raise SIGPIPE in the consumer's process.
#[cfg(unix)]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(unix))]
const SEND_FLAGS: i32 = 0;

/// A socket that ends its connection when it is dropped, even if a forked child holds a copy.
pub struct Socket(pub CloseOnFork<TcpStream>);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Socket {
    /// Returns `None` if the call would block.
    #[inline]
    fn call(&self, mut call: impl FnMut(SockRef<'_>) -> io::Result<usize>) -> io::Result<Option<usize>> {
        loop {
            // On Windows, events go on only if mio sees the calls that would block.
            match self.0.try_io(|| call(SockRef::from(&*self.0))) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result.map(Some),
            }
        }
    }

    /// Returns `None` if there is no room.
    #[inline]
    pub fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<Option<usize>> {
        self.call(|socket| match slices {
            [one] => socket.send_with_flags(one, SEND_FLAGS),
            _ => socket.send_vectored_with_flags(slices, SEND_FLAGS),
        })
    }

    /// Returns `None` if nothing has come, and 0 at the end.
    #[inline]
    pub fn receive(&self, slices: &mut [MaybeUninitSlice<'_>]) -> io::Result<Option<usize>> {
        self.call(|socket| match slices {
            [one] => socket.recv(one),
            _ => socket.recv_vectored(slices).map(|(count, _)| count),
        })
    }
}

pub fn is_peer_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted | ErrorKind::BrokenPipe)
}

pub fn is_unreachable(error: &io::Error) -> bool {
    use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
}

#[cold]
fn down(error: &io::Error) -> Down {
    if is_peer_gone(error) {
        Down::Gone
    } else if is_unreachable(error) {
        Down::Silent(format!("the peer cannot be reached: {error}").into())
    } else {
        Down::Broken(format!("the socket failed: {error}").into())
    }
}

/// A link's socket. A turn is one hold of the queue pair's lock, and within it no call is repeated in vain.
pub struct Stream {
    /// Absent once the link has closed.
    socket: Option<Socket>,
    /// What the progress thread watches it for.
    watched: Option<Interest>,
    /// Whether a short read ends the turn's reading. The thread must not rely on that, since the socket's end may have
    /// come under the same event.
    pub stops_early: bool,
    drained: bool,
    full: bool,
    /// The last write found too little room.
    congested: bool,
    /// The peer has sent something, or made room, since this was cleared.
    pub heard: bool,
    /// Why it takes no more. That is reported when all that arrived has been read.
    failure: Option<Down>,
    /// What is reported if the next read finds nothing.
    pub verdict: Option<Down>,
}

impl Stream {
    /// Takes a socket that is watched for input.
    pub fn new(socket: Socket) -> Self {
        Self {
            socket: Some(socket),
            watched: Some(Interest::READABLE),
            stops_early: false,
            drained: false,
            full: false,
            congested: false,
            heard: true,
            failure: None,
            verdict: None,
        }
    }

    /// Moves the socket into a stream of its own.
    pub fn detach(&mut self) -> Self {
        Self { socket: self.socket.take(), failure: self.failure.take(), verdict: None, stops_early: false, ..*self }
    }

    #[inline]
    pub fn begin_turn(&mut self) {
        (self.drained, self.full) = (false, false);
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.congested
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Changes what the progress thread watches it for. Whatever is ready already then causes an event.
    #[inline]
    pub fn watch(&mut self, registry: &Registry, token: Token, wanted: Option<Interest>) {
        // Windows reports room again only after a write that would block, which a short one is not.
        let renews = cfg!(windows) && wanted.is_some_and(Interest::is_writable);
        let Some(Socket(socket)) = self.socket.as_mut().filter(|_| wanted != self.watched || renews) else { return };
        let changed = match (self.watched, wanted) {
            (_, None) => registry.deregister(socket),
            (None, Some(interest)) => registry.register(socket, token, interest),
            (Some(_), Some(interest)) => registry.reregister(socket, token, interest),
        };
        match changed {
            Ok(()) => self.watched = wanted,
            Err(error) => self.failure = Some(Down::Broken(format!("cannot watch the socket: {error}").into())),
        }
    }

    /// Tells the peer that nothing more will be written.
    pub fn finish_writing(&self) {
        self.socket.iter().for_each(|socket| drop(socket.0.shutdown(Shutdown::Write)));
    }

    /// Gives up the socket. What it has not delivered is discarded, so that failed work cannot land later.
    pub fn abandon(&mut self) -> Option<Socket> {
        self.socket.take().inspect(|socket| drop(SockRef::from(&*socket.0).set_linger(Some(Duration::ZERO))))
    }
}

// SAFETY: the system call has initialised the bytes that it counts.
unsafe impl Source for Stream {
    #[inline]
    fn receive(&mut self, into: &mut [MaybeUninitSlice<'_>]) -> Result<usize, Down> {
        let Some(socket) = self.socket.as_ref().filter(|_| !self.drained) else { return Ok(0) };
        match socket.receive(into).map_err(|error| down(&error))? {
            Some(0) => Err(self.failure.clone().unwrap_or(Down::Gone)),
            Some(count) => {
                self.drained = self.stops_early && count < into.iter().map(|slice| slice.len()).sum();
                (self.heard, self.verdict) = (true, None);
                Ok(count)
            }
            None => {
                self.drained = true;
                self.failure.as_ref().or(self.verdict.as_ref()).map_or(Ok(0), |down| Err(down.clone()))
            }
        }
    }
}

impl Sink for Stream {
    #[inline]
    fn send(&mut self, slices: &[IoSlice<'_>]) -> usize {
        let Some(socket) = self.socket.as_ref().filter(|_| !self.full && self.failure.is_none()) else { return 0 };
        let count = socket.send(slices).unwrap_or_else(|error| {
            self.failure = Some(down(&error));
            None
        });
        let count = count.unwrap_or(0);
        // Only the peer's acknowledgements make room, and a ping would wait behind all that is queued.
        self.heard |= self.congested && count > 0;
        self.full = count < slices.iter().map(|slice| slice.len()).sum();
        self.congested = self.full;
        count
    }
}
