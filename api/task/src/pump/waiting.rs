//! How a task waits.
//!
//! While traffic is flowing, a future that finds nothing has its task polled again behind the executor's others, and the
//! queue is left unarmed, so that neither side makes a system call to wake the other. Otherwise it leaves its waker, and
//! the queue is armed. If the tasks turn to something else while it is unarmed, a watchdog arms it.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Pump;
use crate::state::{Interest, State};
use crate::waiters::Key;

/// Events count as a flow while they are no further apart than this. It is several times what it takes to wake a peer.
const FLOW_GAP: Duration = Duration::from_micros(200);
/// Polling starts after this many such events. A lone request and its answer have fewer, and cost no polling.
const FLOW_EVENTS: u32 = 8;
const MOST_FLOW_EVENTS: u32 = 4 * FLOW_EVENTS;
/// With more futures or queued requests than this, polling them all would hold up the executor's other tasks.
const MOST_WAITERS: usize = 8;
const MOST_BACKLOG: usize = 64;
/// After this long, a poll lets other threads run, in case one of them is the peer.
const SPIN: Duration = Duration::from_micros(10);
/// A yield that takes this long has run another thread.
const CONTENDED_YIELD: Duration = Duration::from_nanos(1500);
/// One that takes this long has lost a time slice, which sleeping would not have. Polling then pauses for many times that.
const LOST_SLICE: Duration = Duration::from_micros(700);
const PAUSE_PER_LOST_SLICE: u32 = 32;
const WATCHDOG_PERIOD: Duration = Duration::from_millis(1);
/// A task that never has to wait still lets others run after calls that cost this much, counted in bytes.
const TURN_COST: usize = 1 << 20;
const CALL_COST: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Pace {
    last_event: Option<Instant>,
    flow_events: u32,
    is_polling: bool,
    /// Whether a task has called since the watchdog's last check, and whether another check is due.
    is_attended: bool,
    is_watched: bool,
    shares_core: bool,
    paused_until: Option<Instant>,
    /// A poll could have to copy a whole message into one, so polls are left to the adapter's thread.
    pub has_long_receives: bool,
    /// Since a future last returned `Pending`.
    pub cost: usize,
}

impl Pace {
    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    /// The next pass arms the queue.
    pub fn stop_polling(&mut self) {
        self.is_polling = false;
    }

    pub(super) fn note_events(&mut self) {
        let now = Instant::now();
        let is_flow = self.last_event.replace(now).is_some_and(|last| now - last <= FLOW_GAP);
        self.flow_events = if is_flow { MOST_FLOW_EVENTS.min(self.flow_events + 1) } else { self.flow_events / 2 };
    }

    /// The time since the last event, if traffic is flowing.
    fn flow_gap(&self) -> Option<Duration> {
        let last = self.last_event.filter(|_| self.flow_events >= FLOW_EVENTS && !self.has_long_receives)?;
        let now = Instant::now();
        Some(now - last).filter(|gap| *gap <= FLOW_GAP && self.paused_until.is_none_or(|until| until <= now))
    }
}

/// Takes a future's waker away when the future is dropped.
pub(crate) struct Registration<'a>(&'a Pump, Interest, Key);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.forget(self.1, self.2);
    }
}

impl Pump {
    /// Waits until `look` finds something.
    pub async fn until<T>(&self, interest: Interest, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        let registration = Registration(self, interest, Key::new());
        poll_fn(|context| self.poll(context, interest, registration.2, &mut look)).await
    }

    pub fn forget(&self, interest: Interest, key: Key) {
        let _waker = self.state.lock().waiters(interest).remove(key);
    }

    /// Returns what `look` finds, or has the task polled again when there may be something. If `look` sets the state's
    /// `again`, the pump runs after it.
    pub fn poll<T>(
        &self,
        context: &mut Context<'_>,
        interest: Interest,
        key: Key,
        mut look: impl FnMut(&mut State) -> Option<T>,
    ) -> Poll<T> {
        let mut state = self.state.lock();
        if state.pace.cost >= TURN_COST {
            state.pace.cost = 0;
            drop(state);
            return yield_to_executor(context);
        }
        // A waker that an earlier call left would only wake the task that is running now.
        let _earlier = state.waiters(interest).remove(key);
        let gap = self.choose_pace(&mut state);
        let mut found = look(&mut state);
        if found.is_none() {
            state = self.run_and_lock(state);
            found = look(&mut state);
        }
        if let Some(found) = found {
            state.pace.cost += CALL_COST;
            if state.again {
                self.run_locked(state)
            } else {
                drop(state)
            }
            return Poll::Ready(found);
        }
        state.pace.cost = 0;
        let Some(gap) = gap.filter(|_| state.pace.is_polling) else {
            let _replaced = state.waiters(interest).insert(key, context.waker());
            // Another task may have begun to poll while the state was unlocked.
            state.again |= std::mem::take(&mut state.pace.is_polling);
            if state.again {
                self.run_locked(state)
            } else {
                drop(state)
            }
            return Poll::Pending;
        };
        let lets_peer_run = gap > SPIN || state.pace.shares_core;
        drop(state);
        if lets_peer_run {
            self.yield_to_threads();
        }
        yield_to_executor(context)
    }

    /// Decides whether tasks poll, at the start of a call of one. If so, it returns the time since the last event.
    pub fn choose_pace(&self, state: &mut MutexGuard<'_, State>) -> Option<Duration> {
        let is_crowded = state.waiter_count() > MOST_WAITERS || state.requests.backlog() > MOST_BACKLOG;
        let gap = state.pace.flow_gap().filter(|_| self.is_real && !is_crowded && state.ending.is_none());
        state.pace.is_attended = true;
        if std::mem::replace(&mut state.pace.is_polling, gap.is_some()) != gap.is_some() {
            state.again = true;
            if gap.is_some() {
                // Nothing would wake them now, so they poll too.
                state.wake_all();
                self.start_watchdog(state);
            }
        }
        gap
    }

    fn start_watchdog(&self, state: &mut MutexGuard<'_, State>) {
        if !std::mem::replace(&mut state.pace.is_watched, true) {
            MutexGuard::unlocked(state, || self.after(WATCHDOG_PERIOD, Self::check_polling));
        }
    }

    fn check_polling(&self) {
        let mut state = self.state.lock();
        state.pace.is_watched = false;
        if state.pace.is_polling && std::mem::take(&mut state.pace.is_attended) {
            self.start_watchdog(&mut state);
        } else if std::mem::take(&mut state.pace.is_polling) {
            self.run_locked(state);
        }
    }

    fn yield_to_threads(&self) {
        let start = Instant::now();
        std::thread::yield_now();
        let taken = start.elapsed();
        let pace = &mut self.state.lock().pace;
        pace.shares_core = taken >= CONTENDED_YIELD;
        if taken >= LOST_SLICE {
            pace.paused_until = Some(start + taken.min(10 * LOST_SLICE) * PAUSE_PER_LOST_SLICE);
        }
    }
}

/// Has the task polled again after the executor's others. tokio's own yield also lets its sockets and timers run, and
/// outside a runtime it is a plain wake-up.
fn yield_to_executor<T>(context: &mut Context<'_>) -> Poll<T> {
    #[cfg(feature = "tokio")]
    if std::pin::pin!(tokio::task::yield_now()).poll(context).is_pending() {
        return Poll::Pending;
    }
    context.waker().wake_by_ref();
    Poll::Pending
}
