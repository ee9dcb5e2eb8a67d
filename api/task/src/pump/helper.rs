//! Waiting for an adapter in tokio's reactor. A task of the runtime's makes the passes of the adapter's thread, so that a
//! message wakes one thread and not two.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use dat_core::provider::ProgressThread;
use dat_core::provider::fork::PerProcess;
use dat_core::{Adapter, ObjectId};
use locks::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};
use tokio::task::AbortHandle;

use super::Pump;

/// An adapter has at most one.
type Helpers = Vec<(ObjectId, Weak<Helper>)>;

static HELPERS: PerProcess<Mutex<Helpers>> = PerProcess::new();

/// The task. Without it, the adapter's thread does the work.
pub(super) struct Helper {
    task: AbortHandle,
    runtime: Id,
    thread: ProgressThread,
    /// It stays false in a runtime that has no I/O driver.
    is_registered: Arc<AtomicBool>,
}

impl Pump {
    /// Says that a task is about to sleep.
    pub(super) fn expect_help(&self) {
        let (Some(device), Ok(runtime)) = (&self.device, Handle::try_current()) else { return };
        let known = self.lock().helper.clone();
        let Some(helper) = known.or_else(|| Helper::of(device, &runtime)) else { return };
        if helper.is_registered.load(Ordering::Relaxed) && helper.runtime == runtime.id() {
            helper.thread.expect_help();
        }
        let _replaced = self.lock().helper.replace(helper);
    }
}

impl Helper {
    fn of(adapter: &Adapter, runtime: &Handle) -> Option<Arc<Self>> {
        let (thread, mut helpers) = (adapter.progress_thread()?, HELPERS.get().lock());
        helpers.retain(|(_, helper)| helper.strong_count() > 0);
        if let Some((_, helper)) = helpers.iter().find(|(id, _)| *id == adapter.id()) {
            return helper.upgrade();
        }
        thread.allow_help().ok()?;
        let (events, is_registered) =
            (thread.registry().as_fd().try_clone_to_owned().ok()?, Arc::<AtomicBool>::default());
        let task = runtime.spawn(serve(events, thread.clone(), is_registered.clone())).abort_handle();
        let helper = Arc::new(Self { task, runtime: runtime.id(), thread, is_registered });
        helpers.push((adapter.id(), Arc::downgrade(&helper)));
        Some(helper)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.task.abort();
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
