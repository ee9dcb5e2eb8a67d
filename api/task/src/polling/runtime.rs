//! The tokio runtime that will run other tasks on this thread when the present call returns.

use std::task::Waker;

#[cfg(feature = "tokio")]
pub(super) struct Runtime(tokio::runtime::Handle);

#[cfg(feature = "tokio")]
impl Runtime {
    pub fn current() -> Option<Self> {
        let handle = tokio::runtime::Handle::try_current().ok().filter(|_| !connect::is_blocked())?;
        // The main future of a runtime with workers has a thread to itself.
        let is_worker = tokio::task::try_id().is_some();
        (is_worker || handle.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread).then_some(Self(handle))
    }

    /// Wakes a task after the others have run, and the sockets and timers have been looked at.
    pub fn defer(&self, waker: &Waker) {
        if std::pin::pin!(tokio::task::yield_now()).poll(&mut std::task::Context::from_waker(waker)).is_ready() {
            waker.wake_by_ref();
        }
    }

    /// Calls `turn` until it gives false, each time after those too.
    pub fn repeat(&self, mut turn: impl FnMut() -> bool + Send + 'static) {
        self.0.spawn(async move {
            while turn() {
                tokio::task::yield_now().await;
            }
        });
    }
}

#[cfg(not(feature = "tokio"))]
pub(super) enum Runtime {}

#[cfg(not(feature = "tokio"))]
impl Runtime {
    pub fn current() -> Option<Self> {
        None
    }

    pub fn defer(&self, _: &Waker) {}

    pub fn repeat(&self, _: impl FnMut() -> bool) {}
}
