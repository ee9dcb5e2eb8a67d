//! How long a thread that waits polls before it sleeps.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use dat_core::provider::yield_processor;

/// A thread polls for this long after it last found work. That is longer than a sleeping peer takes to answer, and than a
/// piece takes on a fast path.
pub(crate) const SPIN_TIME: Duration = Duration::from_micros(200);
/// After this long it yields between its polls.
const YIELD_AFTER: Duration = Duration::from_micros(5);
/// A yield that ran other threads counts as no more than this, which is about what it cost. Where many clients share a few
/// processors, taking turns so is several times cheaper than a sleep and a wake-up for each answer.
const YIELD_COST: Duration = Duration::from_micros(4);
/// A thread that keeps finding work returns after this, so that its caller can look at signals.
const LONGEST_SPIN: Duration = Duration::from_millis(10);
/// After so many waits in a row have ended in a sleep, only one in `RETRY_PERIOD` polls.
const MISSES: u32 = 3;
const RETRY_PERIOD: u32 = 16;
/// So many calls in a row, each this soon after the last, show that more will follow.
pub(crate) const FLOW_CALLS: u32 = 8;
const FLOW_GAP: Duration = Duration::from_micros(100);

/// How a spell of polling ended. This serves the bindings of other languages, which have their own ways to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// What it waited for has come.
    Done,
    /// It is still finding work, and should be called again.
    Busy,
    /// The caller should sleep on the future.
    Idle,
}

/// What one poll found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Found {
    Outcome,
    Work,
    Nothing,
}

/// What is known of the recent waits for one kind of thing.
#[derive(Default)]
pub(crate) struct Spinner {
    misses: AtomicU32,
    /// Whether the last yield ran another thread. If that is the peer, spinning only keeps it from answering.
    shares_processor: AtomicBool,
}

impl Spinner {
    /// `poll` is told the time.
    pub fn spin(&self, mut poll: impl FnMut(Instant) -> Found) -> Spin {
        let misses = self.misses.load(Relaxed);
        let patience = if misses < MISSES || misses.is_multiple_of(RETRY_PERIOD) { SPIN_TIME } else { Duration::ZERO };
        let start = Instant::now();
        let (mut now, mut idle) = (start, Duration::ZERO);
        loop {
            let found = poll(now);
            if found == Found::Outcome {
                self.misses.store(0, Relaxed);
                return Spin::Done;
            }
            if found == Found::Nothing && (idle >= patience || now - start >= LONGEST_SPIN) {
                self.misses.store(misses.wrapping_add(1), Relaxed);
                return Spin::Idle;
            }
            if found == Found::Nothing && (idle >= YIELD_AFTER || self.shares_processor.load(Relaxed)) {
                self.shares_processor.store(yield_processor(), Relaxed);
            }
            let before = std::mem::replace(&mut now, Instant::now());
            idle = if found == Found::Work { Duration::ZERO } else { idle + (now - before).min(YIELD_COST) };
            if found == Found::Work && now - start >= LONGEST_SPIN {
                return Spin::Busy;
            }
        }
    }
}

thread_local! {
    /// When this thread last left the library, and how many of its calls in a row have come soon after the one before.
    static CALLS: Cell<(Option<Instant>, u32)> = const { Cell::new((None, 0)) };
}

#[inline]
pub(crate) fn note_call(now: Instant) {
    let (left_at, count) = CALLS.get();
    let is_soon = left_at.is_some_and(|left_at| now < left_at + FLOW_GAP);
    CALLS.set((left_at, if is_soon { count.saturating_add(1) } else { 0 }));
}

#[inline]
pub(crate) fn note_return(now: Instant) {
    CALLS.set((Some(now), CALLS.get().1));
}

/// Whether this thread's calls have followed each other so closely that it will be back at once.
#[inline]
pub(crate) fn is_flowing() -> bool {
    CALLS.get().1 >= FLOW_CALLS
}
