//! Waiting for an adapter in tokio's reactor. A task of the runtime's makes the passes of the adapter's thread.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dat_core::Adapter;
use dat_core::provider::ProgressThread;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
pub(super) use tokio::runtime::Id as RuntimeId;
use tokio::task::AbortHandle;

/// The runtime that a name is used from, if there is one.
pub(crate) struct Runtime(Option<Handle>);

/// The task. Without it, the adapter's thread does the work.
pub(super) struct Helper {
    task: AbortHandle,
    runtime: RuntimeId,
    thread: ProgressThread,
    /// It stays false in a runtime that has no I/O driver.
    is_registered: Arc<AtomicBool>,
}

impl Runtime {
    pub fn current() -> Self {
        Self(Handle::try_current().ok())
    }

    pub fn id(&self) -> Option<RuntimeId> {
        self.0.as_ref().map(Handle::id)
    }

    pub(super) fn help(&self, adapter: &Adapter) -> Option<Helper> {
        let (runtime, thread) = self.0.as_ref().zip(adapter.progress_thread())?;
        thread.allow_help().ok()?;
        let (events, is_registered) =
            (thread.registry().as_fd().try_clone_to_owned().ok()?, Arc::<AtomicBool>::default());
        let task = runtime.spawn(serve(events, thread.clone(), is_registered.clone())).abort_handle();
        Some(Helper { task, runtime: runtime.id(), thread, is_registered })
    }
}

async fn serve(events: OwnedFd, thread: ProgressThread, is_registered: Arc<AtomicBool>) -> std::io::Result<()> {
    // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
    let events = unsafe { AsyncFd::register_with_interest(events, Interest::READABLE) }?;
    is_registered.store(true, Ordering::Relaxed);
    loop {
        let mut ready = events.readable().await?;
        if !thread.help() {
            ready.clear_ready();
        }
    }
}

impl Helper {
    pub fn note_wait(&self) {
        if self.is_registered.load(Ordering::Relaxed) && Runtime::current().id() == Some(self.runtime) {
            self.thread.expect_help();
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.task.abort();
    }
}
