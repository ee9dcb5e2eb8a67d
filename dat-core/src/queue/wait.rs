//! How events get out. The waiter does the work: it polls, spins, yields, arms, polls again, and only then sleeps.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{Break, Continue};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::{EventQueue, Health, QueueCore, State, Waiter};
use crate::error::one_to;
use crate::provider::yield_processor;
use crate::sync::{self, MutexGuard};
use crate::{Error, Event, Result};

/// Longer than a small message's round trip between cores, so that a ping-pong makes no system call.
const SPIN: Duration = Duration::from_micros(10);
/// Longer than a sleeping peer takes to wake and answer, so that two waiters find their way back to spinning.
const YIELD: Duration = Duration::from_micros(100);

impl EventQueue {
    /// Removes the oldest event, if there is one. It never blocks.
    #[inline(always)]
    pub fn try_next(&self) -> Result<Option<Event>> {
        self.try_next_with(|event| event)
    }

    /// As [`try_next`](Self::try_next), but `convert` takes the event. It gets an [`Event::Completion`] or an
    /// [`Event::Bound`] under the queue's lock, and must then neither call the library nor drop a buffer.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_next_with<T>(&self, mut convert: impl FnMut(Event) -> T) -> Result<Option<T>> {
        let core = &**self.0;
        let mut state = core.state.lock();
        if !state.is_pass_through() {
            return core.dequeue_now(state).map(|event| event.map(convert));
        }
        let found = state.sources.retire(
            #[inline(always)]
            // With nothing to drop on unwinding, the value can stay in registers.
            |event| Break(ManuallyDrop::new(convert(event))),
        );
        state.counters.events += u64::from(found.is_break());
        drop(state);
        core.deferred.dispatch();
        Ok(found.break_value().map(ManuallyDrop::into_inner))
    }

    /// Removes some of the oldest events, at least one if there is one, and adds them to `events`. It never blocks. With
    /// much work in flight, this costs less for each event than [`try_next`](Self::try_next).
    pub fn try_next_many(&self, events: &mut Vec<Event>) -> Result<()> {
        let (core, before) = (&**self.0, events.len());
        let mut state = core.state.lock();
        if !state.is_pass_through() {
            return core.dequeue_all(state, events);
        }
        // Room comes first, so that each event is built where it stays.
        events.reserve(1);
        _ = state.sources.retire::<()>(
            #[inline(always)]
            |event| {
                // SAFETY: there is room for one more, which is counted once it is written.
                unsafe {
                    events.as_mut_ptr().add(events.len()).write(event);
                    events.set_len(events.len() + 1);
                }
                events.reserve(1);
                Continue(())
            },
        );
        state.counters.events += (events.len() - before) as u64;
        drop(state);
        core.deferred.dispatch();
        Ok(())
    }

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

impl State {
    /// Whether completions can go straight to a poller: no event is ahead of them, and nobody else must hear of them.
    #[inline(always)]
    fn is_pass_through(&self) -> bool {
        self.events.is_empty() && self.health == Health::Sound && self.waiter.is_none() && !self.sources.is_armed()
    }
}

impl QueueCore {
    #[inline(never)]
    fn dequeue_now(&self, mut state: MutexGuard<'_, State>) -> Result<Option<Event>> {
        let result = self.check_readable(&state).map(|()| self.dequeue(&mut state));
        drop(state);
        self.header.adapter.settled(result)
    }

    #[inline(never)]
    fn dequeue_all(&self, mut state: MutexGuard<'_, State>, events: &mut Vec<Event>) -> Result<()> {
        let result = self.check_readable(&state).map(|()| {
            events.extend(self.dequeue(&mut state));
            (0..state.events.len()).for_each(|_| events.extend(self.pop(&mut state)));
        });
        drop(state);
        self.header.adapter.settled(result)
    }

    #[inline]
    fn check_readable(&self, state: &State) -> Result<()> {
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

    #[inline]
    fn dequeue(&self, state: &mut State) -> Option<Event> {
        let harvested = state.events.is_empty() && self.harvest(state);
        if harvested && state.events.len() > 1 {
            self.announce(state);
        }
        self.pop(state)
    }

    #[inline]
    fn pop(&self, state: &mut State) -> Option<Event> {
        let event = state.events.pop_front()?;
        state.counters.events += 1;
        self.watch(state);
        Some(event)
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
        mut state: MutexGuard<'a, State>,
        threshold: usize,
        timeout: Option<Duration>,
    ) -> MutexGuard<'a, State> {
        let deferred = &self.deferred;
        let start = Instant::now();
        let deadline = timeout.and_then(|timeout| start.checked_add(timeout));
        let polls = sync::SPINS && state.sources.has_provider();
        loop {
            let now = Instant::now();
            let dismissed = state.waiter.as_ref().is_none_or(|waiter| waiter.dismissed.is_some());
            if self.gather(&mut state, threshold) || dismissed || deadline.is_some_and(|deadline| now >= deadline) {
                return state;
            }
            if polls && now - start < YIELD {
                let spin = now - start < SPIN && !state.shares_core;
                drop(state);
                deferred.dispatch();
                let contended = (!spin).then(yield_processor);
                state = self.lock();
                state.shares_core = contended.unwrap_or(state.shares_core);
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
                state = self.state.sleep(state, deadline);
            }
        }
    }
}
