//! How a task waits.
//!
//! While traffic is flowing, a future that finds nothing polls for a moment: in its call if that has been paying, and then
//! when the executor has run its other tasks. The queue is left unarmed, so that neither side makes a system call to wake the other.
//! Otherwise the queue is armed. If the tasks turn to something else while it is
//! unarmed, a watchdog arms it.

use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dat_core::provider::yield_processor;
use locks::MutexGuard;

use super::Pump;
use super::pass::Locked;
use crate::state::{Interest, State};
use crate::waiters::{Key, poll_with_key};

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

impl Pump {
    /// Waits until `look` finds something.
    pub async fn until<T>(&self, interest: Interest, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        poll_with_key(|key, context| self.poll(context, interest, key, &mut look), |key| self.forget(interest, key))
            .await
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
            return self.end_turn(state, context, interest, key);
        }
        // A waker that an earlier call left would only wake the task that is running now.
        let _earlier = state.waiters(interest).remove(key);
        let (start, mut found) = (Instant::now(), look(&mut state));
        let is_flowing = self.choose_pace(&mut state, start).is_some();
        let polls = is_flowing && (!matches!(interest, Interest::Messages) || state.pace.expects_message());
        let mut is_found = |state: &mut State| {
            found = found.take().or_else(|| look(state));
            found.is_some()
        };
        if !is_found(&mut state) {
            let polled;
            (state, polled) = self.poll_until(state, start, if polls { CALL_TIME } else { Duration::ZERO }, is_found);
            state.pace.cost += polled.as_micros() as usize * COST_PER_MICROSECOND;
        }
        if let Some(found) = found {
            state.pace.cost += CALL_COST;
            self.run_if_asked(state);
            return Poll::Ready(found);
        }
        state.pace.cost = 0;
        state.pace.has_polled_in_vain |= polls && matches!(interest, Interest::Messages);
        let _replaced = state.waiters(interest).insert(key, context.waker());
        if state.pace.is_polling {
            self.call_when_idle(state);
        } else {
            self.run_if_asked(state);
            self.shared.iter().for_each(|shared| shared.note_wait());
        }
        Poll::Pending
    }

    /// Lets the executor run its other tasks.
    fn end_turn<T>(&self, mut state: Locked<'_>, context: &Context<'_>, interest: Interest, key: Key) -> Poll<T> {
        state.pace.cost = 0;
        if state.pace.is_polling {
            let _replaced = state.waiters(interest).insert(key, context.waker());
            state.pace.has_ended_turn = true;
            self.call_when_idle(state);
        } else {
            drop(state);
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Has [`poll_while_idle`](Self::poll_while_idle) called. A tokio worker never does that while it is blocked, as in
    /// a nested `block_on`, so this is only for times when the watchdog is running.
    fn call_when_idle(&self, mut state: Locked<'_>) {
        state.pace.deferring = Some(std::thread::current().id());
        drop(state);
        defer(&self.idle_waker);
        self.state.lock().pace.deferring = None;
    }

    /// Runs the pump at least once, and until `is_done`, the flow ends or `time` has passed. Returns how long that took.
    fn poll_until<'a>(
        &'a self,
        mut state: Locked<'a>,
        start: Instant,
        time: Duration,
        mut is_done: impl FnMut(&mut State) -> bool,
    ) -> (Locked<'a>, Duration) {
        let (mut now, mut end) = (start, start + time);
        // A peer on the same processor cannot have answered yet.
        let mut lets_peer_run = !time.is_zero() && state.pace.shares_core && state.pace.has_posted;
        loop {
            if lets_peer_run {
                state.pace.shares_core = MutexGuard::unlocked(&mut state, yield_processor);
                let before = std::mem::replace(&mut now, Instant::now());
                end += state.pace.note_yield(before, now);
            }
            state = self.run_and_lock(state);
            if is_done(&mut state) || !state.pace.is_polling || now >= end {
                return (state, now - start);
            }
            now = Instant::now();
            let gap = self.choose_pace(&mut state, now);
            lets_peer_run = gap.is_some_and(|gap| gap > SPIN || state.pace.shares_core || state.pass.is_none());
        }
    }

    /// Polls for the tasks that wait, in a worker that has nothing else to run. Then they all look again.
    pub(super) fn poll_while_idle(&self) {
        let mut state = self.state.lock();
        // Outside a tokio worker this is called at once, and the executor may well have other tasks.
        let is_idle = state.pace.deferring != Some(std::thread::current().id());
        let waiting = state.waiter_count();
        let has_work = std::mem::take(&mut state.pace.has_ended_turn);
        if is_idle && !has_work && waiting > 0 && state.pace.is_polling {
            let is_done = |state: &mut State| state.waiter_count() < waiting;
            state = self.poll_until(state, Instant::now(), CALL_TIME, is_done).0;
        }
        if has_work || state.pace.is_polling {
            state.wake_all();
        }
        let to_wake = std::mem::take(&mut state.to_wake);
        self.run_if_asked(state);
        to_wake.into_iter().for_each(crate::waiters::wake);
    }

    fn run_if_asked(&self, state: Locked<'_>) {
        if state.again {
            self.run_locked(state);
        }
    }

    /// Decides whether tasks poll, in a call of one. If so, it returns the time since the last
    /// event. A change asks for the pump to be run.
    pub fn choose_pace(&self, state: &mut Locked<'_>, now: Instant) -> Option<Duration> {
        let is_crowded = state.waiter_count() > MOST_WAITERS || state.requests.backlog() > MOST_BACKLOG;
        let gap = state.pace.flow_gap(now).filter(|_| self.is_real && !is_crowded && state.ending.is_none());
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
        } else {
            state.again |= std::mem::take(&mut state.pace.is_polling);
        }
        // A task that has ended its turn waits for no event.
        if std::mem::take(&mut state.pace.has_ended_turn) {
            state.wake_all();
            state.again = true;
        }
        self.run_if_asked(state);
    }
}

/// Has a tokio worker call `waker` when it has run its other tasks, and looked at its sockets and timers. Anywhere else it
/// is called at once.
fn defer(waker: &Waker) {
    #[cfg(feature = "tokio")]
    if std::pin::pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker)).is_pending() {
        return;
    }
    waker.wake_by_ref();
}
