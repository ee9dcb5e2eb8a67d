//! A descriptor that tasks can wait for.

use std::fmt;
use std::io::{self, ErrorKind};
use std::task::{Context, Poll};

use dat_core::provider::fork::CloseOnFork;
use locks::Mutex;
pub use os::Source;

use super::runtime::InRuntime;
use super::thread::Registration;

/// What a task waits to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Read, or accept.
    Read,
    /// Write.
    Write,
}

/// A non-blocking descriptor that one task at a time can wait to read, and one to write. It joins a reactor only when a
/// call first has to wait.
pub struct Watched<T: Source> {
    // These two name the descriptor, and so are dropped before it.
    in_runtime: InRuntime,
    on_thread: Mutex<Option<Registration<os::Alias>>>,
    io: CloseOnFork<T>,
}

/// `None` if the call would block.
pub(super) fn attempt<R>(mut call: impl FnMut() -> io::Result<R>) -> Option<io::Result<R>> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return Some(result),
        }
    }
}

impl<T: Source> Watched<T> {
    /// It makes no system call.
    pub fn new(io: CloseOnFork<T>) -> Self {
        Self { in_runtime: InRuntime::default(), on_thread: Mutex::default(), io }
    }

    /// Takes it out of every reactor.
    pub fn into_inner(self) -> CloseOnFork<T> {
        self.io
    }

    /// Makes a call, or has the task woken when that may no longer block. `is_drained` says of a result that the next call
    /// would block, as after a short read, which may save that call.
    pub fn poll_io<R>(
        &self,
        direction: Direction,
        context: &mut Context<'_>,
        mut call: impl FnMut(&T) -> io::Result<R>,
        is_drained: impl Fn(&R) -> bool,
    ) -> Poll<io::Result<R>> {
        let mut call = || call(&self.io);
        loop {
            if let Some(polled) = self.in_runtime.poll_io(direction, context, &mut call, &is_drained) {
                return polled;
            }
            if let Some(result) = attempt(&mut call) {
                return Poll::Ready(result);
            }
            // SAFETY: `io` keeps its one descriptor open until `in_runtime` has been dropped.
            if !unsafe { self.in_runtime.register(&*self.io) } {
                break;
            }
        }
        self.wait_on_thread(direction, context)?;
        Poll::Pending
    }

    /// Has the thread wake the task when a call may not block, at once if that is so already.
    pub(crate) fn wait_on_thread(&self, direction: Direction, context: &Context<'_>) -> io::Result<()> {
        let mut slot = self.on_thread.lock();
        let registration = match &mut *slot {
            Some(registration) => registration,
            // SAFETY: `io` keeps its one descriptor open until `on_thread` has been dropped.
            None => slot.insert(Registration::new(unsafe { os::Alias::of(&*self.io) })?),
        };
        registration.wait(direction, context.waker())
    }
}

impl<T: Source> std::ops::Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.io
    }
}

impl<T: Source + fmt::Debug> fmt::Debug for Watched<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.io.fmt(f)
    }
}

/// Has `mio` watch a descriptor that it does not own.
macro_rules! forward_source {
    ($this:ident => $inner:expr) => {
        impl mio::event::Source for Alias {
            fn register(&mut $this, registry: &Registry, token: Token, interest: Interest) -> std::io::Result<()> {
                $inner.register(registry, token, interest)
            }

            fn reregister(&mut $this, registry: &Registry, token: Token, interest: Interest) -> std::io::Result<()> {
                $inner.reregister(registry, token, interest)
            }

            fn deregister(&mut $this, registry: &Registry) -> std::io::Result<()> {
                $inner.deregister(registry)
            }
        }
    };
}

#[cfg(unix)]
mod os {
    use std::os::fd::{AsFd, AsRawFd, RawFd};

    use mio::{Interest, Registry, Token};

    /// Anything that has a descriptor.
    pub trait Source: AsFd {}
    impl<T: AsFd> Source for T {}

    pub struct Alias(RawFd);

    impl Alias {
        /// # Safety
        ///
        /// The descriptor stays open while this lives.
        pub unsafe fn of(io: &impl Source) -> Self {
            Self(io.as_fd().as_raw_fd())
        }
    }

    forward_source!(self => mio::unix::SourceFd(&self.0));
}

#[cfg(windows)]
mod os {
    use std::mem::ManuallyDrop;
    use std::os::windows::io::{AsRawSocket, AsSocket, FromRawSocket, IntoRawSocket};

    use mio::net::TcpStream;
    use mio::{Interest, Registry, Token};

    /// Any socket.
    pub trait Source: AsSocket {}
    impl<T: AsSocket> Source for T {}

    /// `mio` watches a listening socket as it does a stream.
    pub struct Alias(ManuallyDrop<TcpStream>);

    impl Alias {
        /// # Safety
        ///
        /// The socket stays open while this lives.
        pub unsafe fn of(io: &impl Source) -> Self {
            // SAFETY: the caller's promise, and `drop` does not close it.
            Self(ManuallyDrop::new(unsafe { TcpStream::from_raw_socket(io.as_socket().as_raw_socket()) }))
        }
    }

    impl Drop for Alias {
        fn drop(&mut self) {
            // SAFETY: this is the stream's last use.
            let _open = unsafe { ManuallyDrop::take(&mut self.0) }.into_raw_socket();
        }
    }

    forward_source!(self => self.0);
}
