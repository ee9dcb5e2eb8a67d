//! Waiting for events. The waiter does the work, by [the one rule](crate::waiting).

use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::{EventQueue, Health, QueueCore, State, Waiter};
use crate::error::one_to;
use crate::sync::BiasedGuard;
use crate::{Error, Event, Result, waiting};

impl EventQueue {
    /// Removes the oldest event, waiting for one if need be. With no `timeout` it waits without limit.
    ///
    /// One thread may wait at a time; others get [`Error::HasWaiter`] meanwhile.
    #[inline]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Event> {
        self.wait_for(1, timeout).map(|(event, _)| event)
    }

    /// Waits until `threshold` events are queued. Removes the oldest, and says how many remain.
    pub fn wait_for(&self, threshold: u32, timeout: Option<Duration>) -> Result<(Event, u32)> {
        let result = self.0.wait(threshold as usize, timeout);
        self.0.header.adapter.settled(result)
    }

    /// Removes the oldest event, or has the task woken when there may be one. It works under any executor, and takes
    /// nothing from the queue unless it returns it.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Result<Event>> {
        let result = self.0.poll_next(context);
        self.0.header.adapter.settled(result).transpose().map_or(Poll::Pending, Poll::Ready)
    }

    /// Takes back the waker that [`poll_next`](Self::poll_next) was given, so that polls alone can run the transport.
    #[doc(hidden)]
    pub fn forget_task(&self, waker: &Waker) {
        let mut state = self.0.lock();
        let place = state.tasks.iter().position(|task| task.will_wake(waker));
        let _forgotten = place.map(|place| state.tasks.swap_remove(place));
        self.0.watch(&mut state);
        drop(state);
        self.0.header.adapter.dispatch();
    }
}

impl QueueCore {
    #[inline]
    pub(super) fn check_readable(&self, state: &State) -> Result<()> {
        match state.health {
            Health::Sound if state.waiter.is_none() => Ok(()),
            Health::Sound => Err(Error::HasWaiter),
            Health::Catastrophic => Err(Error::Catastrophic),
            Health::Freed => Err(self.header.freed()),
        }
    }

    #[inline]
    fn check_waitable(&self, state: &State) -> Result<()> {
        self.check_readable(state)?;
        if state.unwaitable { Err(Error::Unwaitable) } else { Ok(()) }
    }

    fn poll_next(&self, context: &mut Context<'_>) -> Result<Option<Event>> {
        // Cloning a waker runs the executor's code, which must not happen under the lock.
        let mut waker = Some(context.waker().clone());
        let mut state = self.lock();
        self.check_waitable(&state)?;
        if let Some(event) = self.dequeue(&mut state) {
            return Ok(Some(event));
        }
        if !state.tasks.iter().any(|task| task.will_wake(context.waker())) {
            state.tasks.extend(waker.take());
        }
        self.watch(&mut state);
        Ok(self.pop(&mut state))
    }

    #[inline]
    fn gather(&self, state: &mut State, threshold: usize) -> bool {
        while state.events.len() < threshold && self.harvest(state) {}
        state.events.len() >= threshold
    }

    fn wait(&self, threshold: usize, timeout: Option<Duration>) -> Result<(Event, u32)> {
        let mut state = self.lock();
        self.check_waitable(&state)?;
        one_to("the threshold", threshold as u64, state.capacity as u64)?;
        if !self.gather(&mut state, threshold) {
            if timeout == Some(Duration::ZERO) {
                return Err(Error::TimedOut);
            }
            state.waiter = Some(Waiter { threshold, asleep: false, dismissed: None });
            state = self.block(state, threshold, timeout);
            let dismissed = state.waiter.take().and_then(|waiter| waiter.dismissed);
            // The events of a failed adapter say more than the failure does, so they come first.
            let served = state.events.len() >= threshold && matches!(dismissed, None | Some(Error::AdapterFailed(_)));
            if !served {
                self.watch(&mut state);
                return Err(dismissed.unwrap_or(Error::TimedOut));
            }
        }
        let event = self.pop(&mut state).ok_or(Error::TimedOut)?;
        Ok((event, state.events.len() as u32))
    }

    /// Returns when the threshold is met, the waiter is dismissed, or the time is up.
    fn block<'a>(
        &'a self,
        mut state: BiasedGuard<'a, State>,
        threshold: usize,
        timeout: Option<Duration>,
    ) -> BiasedGuard<'a, State> {
        let deferred = &self.deferred;
        let start = Instant::now();
        let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
        let polls = state.sources.has_endpoints();
        let mut start_time = Some(start);
        loop {
            let now = start_time.take().unwrap_or_else(Instant::now);
            let dismissed = state.waiter.as_ref().is_none_or(|waiter| waiter.dismissed.is_some());
            if self.gather(&mut state, threshold) || dismissed || deadline.is_some_and(|deadline| now >= deadline) {
                state.waits.ended_after(now - start);
                return state;
            }
            if let Some(pause) = state.waits.pause_after(now - start).filter(|_| polls) {
                drop(state);
                deferred.dispatch();
                let shares_core = pause.make();
                state = self.lock();
                state.waits.paused(shares_core);
                continue;
            }
            state.waiter.iter_mut().for_each(|waiter| waiter.asleep = true);
            self.watch(&mut state);
            if deferred.is_unattended() {
                drop(state);
                deferred.dispatch();
                state = self.lock();
            } else if state.events.len() < threshold {
                state.counters.sleeps += 1;
                state = waiting::sleep(&self.header.adapter, self.state.lock, state, deadline);
            }
        }
    }
}
