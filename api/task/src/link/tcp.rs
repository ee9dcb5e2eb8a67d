//! A stream's socket, which delivers what was written even when it is dropped.
//!
//! A kernel answers input for a closed socket with a reset, and then discards what it has yet to deliver. So a socket with
//! such bytes stays open, and its input is discarded, until the peer has them.

use std::mem::ManuallyDrop;

use connect::Socket;

pub(crate) struct Tcp(ManuallyDrop<Socket>);

impl From<Socket> for Tcp {
    fn from(socket: Socket) -> Self {
        Self(ManuallyDrop::new(socket))
    }
}

impl std::ops::Deref for Tcp {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let socket = unsafe { ManuallyDrop::take(&mut self.0) };
        #[cfg(target_os = "linux")]
        linux::close(socket);
        #[cfg(not(target_os = "linux"))]
        drop(socket);
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::future::poll_fn;
    use std::io::{self, ErrorKind};
    use std::net::Shutdown;
    use std::os::fd::AsRawFd;
    use std::pin::pin;
    use std::task::Poll;
    use std::time::{Duration, Instant};

    use connect::{Direction, Socket};

    /// No event says that the peer has acknowledged everything.
    const LOOK_PERIOD: Duration = Duration::from_millis(20);
    /// A peer that takes nothing must not keep a descriptor for ever. The kernel goes on delivering after that.
    const STALL_TIME: Duration = Duration::from_secs(10);

    pub fn close(socket: Socket) {
        let may_get_input = discard(&socket).map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |len| len > 0);
        if may_get_input && undelivered(&socket) > 0 && socket.shutdown(Shutdown::Write).is_ok() {
            // The runtime that it was watched in may end first.
            if let Err(error) = connect::spawn(linger(Socket::new(socket.into_inner()))) {
                log::warn!("closing a stream whose peer does not yet have all its bytes: {error}");
            }
        }
    }

    fn discard(socket: &socket2::Socket) -> io::Result<usize> {
        // SAFETY: with `MSG_TRUNC`, TCP writes nothing to the buffer.
        let len = unsafe { libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), i32::MAX as usize, libc::MSG_TRUNC) };
        usize::try_from(len).map_err(|_| io::Error::last_os_error())
    }

    fn undelivered(socket: &socket2::Socket) -> i32 {
        let count = |request| {
            let mut bytes = 0;
            // SAFETY: both requests write one `int`, or nothing if they fail.
            unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) };
            bytes
        };
        let is_loopback = || {
            socket.peer_addr().is_ok_and(|peer| peer.as_socket().is_some_and(|it| it.ip().to_canonical().is_loopback()))
        };
        match count(libc::TIOCOUTQ) {
            // What has been sent there has arrived, though its acknowledgement is delayed.
            1.. if is_loopback() => count(libc::SIOCOUTQNSD as _),
            unacknowledged => unacknowledged,
        }
    }

    async fn linger(socket: Socket) {
        let (mut left, mut since) = (undelivered(&socket), Instant::now());
        while left > 0 && since.elapsed() < STALL_TIME {
            let mut pause = pin!(connect::sleep_until(Instant::now() + LOOK_PERIOD));
            let goes_on = poll_fn(|context| match socket.poll_io(Direction::Read, context, discard, |_| false) {
                Poll::Ready(Ok(0) | Err(_)) => Poll::Ready(false),
                polled => {
                    // A peer that keeps writing must not keep the thread from its other work.
                    if polled.is_ready() {
                        context.waker().wake_by_ref();
                    }
                    pause.as_mut().poll(context).map(|slept| slept.is_ok())
                }
            });
            if !goes_on.await {
                return;
            }
            if std::mem::replace(&mut left, undelivered(&socket)) != left {
                since = Instant::now();
            }
        }
    }
}
