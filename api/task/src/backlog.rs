//! The peers that wait to be accepted.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use locks::Mutex;

use crate::signal::{Signal, Wait};

pub(crate) struct Backlog<T> {
    places: usize,
    waiting: Mutex<VecDeque<T>>,
    arrivals: Signal,
}

impl<T> Backlog<T> {
    pub fn new(places: u32) -> Self {
        Self { places: places.max(1) as usize, waiting: Mutex::default(), arrivals: Signal::default() }
    }

    /// Whether there is room for one more, beside `promised` others. If need be, peers that have left give up theirs.
    pub fn has_room(&self, promised: usize, has_left: impl Fn(&T) -> bool) -> bool {
        // Dropping a peer calls the library, so it waits until the backlog is unlocked.
        let _gone: VecDeque<T>;
        let mut waiting = self.waiting.lock();
        if waiting.len() + promised >= self.places {
            (_gone, *waiting) = waiting.drain(..).partition(has_left);
        }
        waiting.len() + promised < self.places
    }

    pub fn push(&self, peer: T) {
        self.waiting.lock().push_back(peer);
        self.arrivals.notify();
    }

    pub fn pop(&self) -> Option<T> {
        self.waiting.lock().pop_front()
    }

    pub fn poll_pop(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<T> {
        wait.cancel();
        let mut waiting = self.waiting.lock();
        let oldest = waiting.pop_front();
        if oldest.is_none() {
            self.arrivals.register(wait, context.waker());
        }
        oldest.map_or(Poll::Pending, Poll::Ready)
    }
}
