//! The endpoints whose peers have lately made reads, writes or atomics that needed the provider's thread.
//!
//! An MPI library gives one-sided work endpoints of its own, and its target spins on another queue. The thread would then
//! compete with that spinning for each request. So a poll of any queue that finds nothing serves one of these.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use locks::Mutex;

use crate::endpoint::PathLock;
use crate::provider::Sides;

/// Past this many, the one that the thread served longest ago is left to the thread again.
const MAX_RESPONDERS: usize = 64;
/// An endpoint is left alone after this many such polls in a row have found nothing: some tens of milliseconds of them.
const IDLE_POLLS: u32 = 1 << 18;

#[derive(Default)]
pub(crate) struct Responders {
    has_any: AtomicBool,
    /// In the order of their next turns, each with the turns since it had work.
    waiting: Mutex<VecDeque<(&'static PathLock, u32)>>,
}

impl Responders {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Relaxed)
    }

    pub fn add(&self, path: &'static PathLock) {
        let mut waiting = self.waiting.lock();
        waiting.retain(|(other, _)| !std::ptr::eq(*other, path));
        waiting.push_front((path, 0));
        waiting.truncate(MAX_RESPONDERS);
        self.has_any.store(true, Relaxed);
    }

    /// Follows the end of the endpoint's connection, since its lock may go to another adapter's endpoint.
    pub fn remove(&self, path: &PathLock) {
        if !self.is_empty() {
            self.waiting.lock().retain(|(other, _)| !std::ptr::eq(*other, path));
        }
    }

    /// It only tries the locks, so the caller may hold a queue's or another endpoint's. One that is held shows that
    /// another thread is doing the same work.
    #[inline(never)]
    pub fn serve_one(&self) {
        let Some(mut waiting) = self.waiting.try_lock() else { return };
        let Some((lock, idle)) = waiting.pop_front() else { return self.has_any.store(false, Relaxed) };
        let path = lock.try_lock();
        let was_busy = path.as_ref().is_some_and(|path| path.rings.idle == 0);
        let idle = if was_busy { 0 } else { idle + 1 };
        if idle < IDLE_POLLS {
            waiting.push_back((lock, idle));
        }
        drop(waiting);
        if let Some(mut path) = path {
            path.progress(Sides::empty());
        }
    }
}
