//! The links that are ordered pipes with back-pressure already, so that a stream can use them as they are.

#[cfg(target_os = "linux")]
mod rings;
#[cfg(target_os = "linux")]
mod shm;
mod tcp;

use std::io::{self, ErrorKind, IoSlice};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use connect::{Direction, Socket, Transport};

use crate::polling;

pub(crate) const NOT_ENDED: &str = "the peer aborted or exited before the end of its stream";
#[cfg(target_os = "linux")]
const NO_SIGNAL: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const NO_SIGNAL: i32 = 0;
/// `IOV_MAX`.
const MOST_SLICES: usize = 1024;

pub(crate) enum Link {
    /// The socket of the first call.
    Tcp(tcp::Tcp),
    #[cfg(target_os = "linux")]
    Shm(shm::Shm),
}

/// What a server has made for a link whose socket it does not have yet.
pub(crate) struct Offer(#[cfg(target_os = "linux")] Option<shm::Offer>);

impl Offer {
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn new(is_shm: bool) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        return is_shm.then(shm::Offer::new).transpose().map(Self);
        #[cfg(not(target_os = "linux"))]
        Ok(Self())
    }

    pub fn send(self, socket: Socket) -> io::Result<Link> {
        #[cfg(target_os = "linux")]
        if let Some(offer) = self.0 {
            return offer.send(socket).map(Link::Shm);
        }
        Ok(Link::Tcp(socket.into()))
    }
}

impl Link {
    /// The client's side of an [`Offer`].
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub async fn join(transport: Transport, socket: Socket, deadline: Option<Instant>) -> io::Result<Self> {
        match transport {
            #[cfg(target_os = "linux")]
            Transport::Shm => shm::Shm::join(socket, deadline).await.map(Self::Shm),
            _ => Ok(Self::Tcp(socket.into())),
        }
    }

    /// Gives the number of bytes that it has put at the start of `into`.
    pub fn poll_read(&self, context: &mut Context<'_>, into: &mut [MaybeUninit<u8>]) -> Poll<io::Result<usize>> {
        match self {
            Self::Tcp(socket) => poll_receive(socket, context, into),
            #[cfg(target_os = "linux")]
            Self::Shm(shm) => shm.poll_read(context, into),
        }
    }

    pub fn poll_write(&self, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let slices = &slices[..slices.len().min(MOST_SLICES)];
        match self {
            Self::Tcp(socket) => {
                let send = |socket: &socket2::Socket| match slices {
                    [only] => socket.send_with_flags(only, NO_SIGNAL),
                    _ => socket.send_vectored_with_flags(slices, NO_SIGNAL),
                };
                socket.poll_io(Direction::Write, context, send, |len| *len < slices.iter().map(|it| it.len()).sum())
            }
            #[cfg(target_os = "linux")]
            Self::Shm(shm) => shm.poll_write(context, slices),
        }
    }

    /// Ends this side's writing.
    pub fn shut_down(&self) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => socket.shutdown(Shutdown::Write),
            #[cfg(target_os = "linux")]
            Self::Shm(shm) => shm.shut_down(),
        }
    }

    /// The calls fail only on a socket that has ended already.
    pub fn abort(&self) {
        match self {
            Self::Tcp(socket) => {
                // Linux resets it now, and any system does when it is closed.
                _ = socket.set_linger(Some(Duration::ZERO));
                #[cfg(target_os = "linux")]
                let _ = rustix::net::connect_unspec(&***socket);
            }
            #[cfg(target_os = "linux")]
            Self::Shm(shm) => shm.abort(),
        }
    }

    /// Whether the peer has gone, and has left nothing to read.
    pub fn is_deserted(&self) -> bool {
        match self {
            // One that has only shut down looks the same, and must get no clean end if this side is dropped for it.
            Self::Tcp(socket) => is_at_end(socket) && socket.set_linger(Some(Duration::ZERO)).is_ok(),
            #[cfg(target_os = "linux")]
            Self::Shm(shm) => shm.is_deserted(),
        }
    }
}

fn poll_receive(socket: &Socket, context: &mut Context<'_>, into: &mut [MaybeUninit<u8>]) -> Poll<io::Result<usize>> {
    let room = into.len();
    let polled = socket.poll_io(Direction::Read, context, |it| it.recv(into), |len| (1..room).contains(len));
    if polled.is_ready() {
        return polled;
    }
    let must_wait = |error: &io::Error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
    let attempt = || Some(socket.recv(into)).filter(|received| !received.as_ref().is_err_and(must_wait));
    polling::poll_socket(socket, attempt).map_or(Poll::Pending, Poll::Ready)
}

fn is_at_end(socket: &Socket) -> bool {
    socket.peek(&mut [MaybeUninit::uninit()]).map_or_else(|error| error.kind() != ErrorKind::WouldBlock, |len| len == 0)
}
