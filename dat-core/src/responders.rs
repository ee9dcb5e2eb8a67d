//! The endpoints whose peers have lately made reads, writes or atomics that needed the provider's thread.
//!
//! An MPI library gives one-sided work endpoints of its own, and its target spins on another queue. The thread would then
//! compete with that spinning for each request. So a poll of any queue that finds nothing serves one of these.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use locks::BiasedMutex;

use crate::endpoint::PathLock;
use crate::provider::Sides;

/// Past this many, the one that the thread served longest ago is left to the thread again.
const MAX_RESPONDERS: usize = 64;
/// An endpoint is left alone after this many such polls in a row have found nothing: some tens of milliseconds of them.
const IDLE_POLLS: u32 = 1 << 18;
/// One that its own queue has polled since its last turn misses this many.
const TURNS_MISSED: u32 = 32;

struct Responder {
    path: &'static PathLock,
    /// The turns since it had work, and those that it is still to miss.
    idle_turns: u32,
    to_miss: u32,
    /// Its own count of idle polls at the end of its last turn.
    idle_polls: u32,
}

#[derive(Default)]
pub(crate) struct Responders {
    has_any: AtomicBool,
    /// In the order of their next turns.
    waiting: BiasedMutex<VecDeque<Responder>>,
}

impl Responders {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Relaxed)
    }

    pub fn add(&self, path: &'static PathLock) {
        let mut waiting = self.waiting.lock();
        waiting.retain(|other| !std::ptr::eq(other.path, path));
        waiting.push_front(Responder { path, idle_turns: 0, to_miss: 0, idle_polls: 0 });
        waiting.truncate(MAX_RESPONDERS);
        self.has_any.store(true, Relaxed);
    }

    /// Follows the end of the endpoint's connection, since its lock may go to another adapter's endpoint.
    pub fn remove(&self, path: &PathLock) {
        if !self.is_empty() {
            self.waiting.lock().retain(|other| !std::ptr::eq(other.path, path));
        }
    }

    /// It only tries the locks, so the caller may hold a queue's or another endpoint's. One that is held shows that
    /// another thread is doing the same work.
    #[inline(never)]
    pub fn serve_one(&self) {
        let Some(mut waiting) = self.waiting.try_lock() else { return };
        let Some(mut next) = waiting.pop_front() else { return self.has_any.store(false, Relaxed) };
        next.idle_turns += 1;
        let mut path = None;
        match next.to_miss.checked_sub(1) {
            Some(left) => next.to_miss = left,
            None => path = next.path.try_lock(),
        }
        if let Some(path) = &path {
            let idle = path.rings.idle;
            next.idle_turns = if idle == 0 { 0 } else { next.idle_turns };
            next.to_miss = if idle > next.idle_polls { TURNS_MISSED } else { 0 };
            next.idle_polls = idle.saturating_add(1);
        }
        if next.idle_turns < IDLE_POLLS {
            waiting.push_back(next);
        }
        drop(waiting);
        if let Some(mut path) = path {
            path.progress(Sides::empty());
        }
    }
}
