//! How a task waits.
//!
//! While traffic is flowing, a future that finds nothing polls for a moment, and then has its task polled again behind
//! the executor's others. The queue is left unarmed, so that neither side makes a system call to wake the other.
//! Otherwise the future leaves its waker, and the queue is armed. If the tasks turn to something else while it is
//! unarmed, a watchdog arms it.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Pump;
use crate::state::{Interest, State};
use crate::waiters::Key;

/// With more futures or queued requests than this, polling them all would hold up the executor's other tasks.
const MOST_WAITERS: usize = 8;
const MOST_BACKLOG: usize = 64;
/// How long one call polls. Yielding to tokio sooner would cost more than a round trip, as it wakes another worker.
const CALL_TIME: Duration = Duration::from_micros(50);
/// After this long with no event, polling lets other threads run, in case one of them is the peer.
const SPIN: Duration = Duration::from_micros(10);
/// Each check takes a processor from a task that polls, so they grow rarer while that goes on.
const FIRST_CHECK: Duration = Duration::from_millis(1);
const LONGEST_CHECK: Duration = Duration::from_millis(4);
/// A task that is always served within its call still lets others run after calls that cost this much, in bytes.
const TURN_COST: usize = 2 << 20;
const CALL_COST: usize = 16 << 10;
const COST_PER_MICROSECOND: usize = 4 << 10;

type Locked<'a> = MutexGuard<'a, State>;

/// Takes a future's waker away when the future is dropped.
struct Registration<'a>(&'a Pump, Interest, Key);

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
        let start = Instant::now();
        let (mut now, mut found) = (start, look(&mut state));
        // Bytes that are there already say nothing of whether more will come soon.
        let may_poll = found.is_some() || !matches!(interest, Interest::Messages) || state.pace.expects_message();
        let mut gap = self.choose_pace(&mut state, may_poll.then_some(now));
        let mut end = start + CALL_TIME;
        while found.is_none() {
            state = self.run_and_lock(state);
            found = look(&mut state);
            if found.is_some() || gap.is_none() || now >= end {
                break;
            }
            now = Instant::now();
            if gap > Some(SPIN) || state.pace.shares_core || state.pass.is_none() {
                MutexGuard::unlocked(&mut state, std::thread::yield_now);
                let before = std::mem::replace(&mut now, Instant::now());
                end += state.pace.note_yield(before, now);
            }
            gap = self.choose_pace(&mut state, Some(now));
        }
        if let Some(found) = found {
            state.pace.cost += CALL_COST + (now - start).as_micros() as usize * COST_PER_MICROSECOND;
            self.run_if_asked(state);
            return Poll::Ready(found);
        }
        state.pace.cost = 0;
        state.pace.has_polled_in_vain |= now > start && matches!(interest, Interest::Messages);
        if gap.is_some() && state.pace.is_polling {
            drop(state);
            return yield_to_executor(context);
        }
        let _replaced = state.waiters(interest).insert(key, context.waker());
        // Another task may have begun to poll while the state was unlocked.
        state.again |= std::mem::take(&mut state.pace.is_polling);
        self.run_if_asked(state);
        self.shared.iter().for_each(|shared| shared.note_wait());
        Poll::Pending
    }

    fn run_if_asked(&self, state: Locked<'_>) {
        if state.again {
            self.run_locked(state);
        }
    }

    /// Decides whether tasks poll, in a call of one that is willing to `now`. If so, it returns the time since the last
    /// event. A change asks for the pump to be run.
    pub fn choose_pace(&self, state: &mut Locked<'_>, now: Option<Instant>) -> Option<Duration> {
        let is_crowded = state.waiter_count() > MOST_WAITERS || state.requests.backlog() > MOST_BACKLOG;
        let gap = now
            .filter(|_| self.is_real && !is_crowded && state.ending.is_none())
            .and_then(|now| state.pace.flow_gap(now));
        state.pace.is_attended = true;
        if std::mem::replace(&mut state.pace.is_polling, gap.is_some()) != gap.is_some() {
            state.again = true;
            if gap.is_some() {
                // Nothing would wake them now, so they poll too.
                state.wake_all();
                self.start_watchdog(state, FIRST_CHECK);
            }
        }
        gap
    }

    fn start_watchdog(&self, state: &mut Locked<'_>, delay: Duration) {
        if !std::mem::replace(&mut state.pace.is_watched, true) {
            MutexGuard::unlocked(state, || self.after(delay, move |pump| pump.check_polling(delay)));
        }
    }

    fn check_polling(&self, delay: Duration) {
        let mut state = self.state.lock();
        state.pace.is_watched = false;
        if std::mem::take(&mut state.pace.is_attended) && state.pace.is_flowing() {
            self.start_watchdog(&mut state, LONGEST_CHECK.min(delay + delay / 8));
        } else if std::mem::take(&mut state.pace.is_polling) {
            self.run_locked(state);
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
