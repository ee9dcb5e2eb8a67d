//! Descriptors that a forked child does not keep open.

use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
#[cfg(target_os = "linux")]
use std::os::fd::{AsFd, AsRawFd};

use mio::event::Source;
use mio::{Interest, Registry, Token};

use super::Hold;

/// Anything that has a descriptor.
#[cfg(target_os = "linux")]
pub trait Descriptor: AsFd {}
#[cfg(target_os = "linux")]
impl<T: AsFd> Descriptor for T {}

/// Anything, since this system has no fork.
#[cfg(not(target_os = "linux"))]
pub trait Descriptor {}
#[cfg(not(target_os = "linux"))]
impl<T> Descriptor for T {}

/// A socket or the like that a forked child does not share. So when this process dies, its peers see that at once, and its
/// ports are free. In the child, every socket call on it fails.
pub struct CloseOnFork<T: Descriptor>(ManuallyDrop<T>);

impl<T: Descriptor> CloseOnFork<T> {
    /// Forks wait while `open` runs, so it must not block.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        Self::open_with(|| Ok((open()?, ()))).map(|(opened, ())| opened)
    }

    /// The same for a call that gives something more, as `accept` does.
    pub fn open_with<U, E>(open: impl FnOnce() -> Result<(T, U), E>) -> Result<(Self, U), E> {
        let _hold = Hold::new();
        let (opened, more) = open()?;
        #[cfg(target_os = "linux")]
        _hold.add(opened.as_fd().as_raw_fd());
        Ok((Self(ManuallyDrop::new(opened)), more))
    }

    /// Gives it another type.
    pub fn map<U: Descriptor>(self, convert: impl FnOnce(T) -> U) -> CloseOnFork<U> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used nor dropped afterwards.
        let Ok(converted) = CloseOnFork::open::<std::convert::Infallible>(|| Ok(convert(unsafe { this.take() })));
        converted
    }

    /// # Safety
    ///
    /// It is not used again.
    unsafe fn take(&mut self) -> T {
        #[cfg(target_os = "linux")]
        Hold::new().remove(self.0.as_fd().as_raw_fd());
        // SAFETY: the caller's promise.
        unsafe { ManuallyDrop::take(&mut self.0) }
    }
}

impl<T: Descriptor> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        super::hold_off(|| drop(unsafe { self.take() }));
    }
}

/// There is no `DerefMut`, through which the descriptor could be closed unnoticed.
impl<T: Descriptor> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Descriptor + Source> Source for CloseOnFork<T> {
    fn register(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.0.register(registry, token, interest)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.0.reregister(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.0.deregister(registry)
    }
}
