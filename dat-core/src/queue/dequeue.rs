//! Taking events without waiting. A completion goes from its ring straight to the caller, unless an event is ahead of it.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{self, Break, Continue};
use std::ptr;

use super::{EventQueue, Health, QueueCore, State};
use crate::lease::Reusable;
use crate::sync::BiasedGuard;
use crate::{Event, Result};

/// A way to a queue's lock that does not keep the queue alive, for a C handle. It may be stale, so each dequeue checks the
/// queue's context under the lock.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Dequeuer(usize);

impl Dequeuer {
    /// As a word, to keep in an atomic.
    pub fn to_word(self) -> usize {
        self.0
    }

    /// # Safety
    ///
    /// `word` is 0, or came from [`to_word`](Self::to_word).
    #[inline(always)]
    pub unsafe fn from_word(word: usize) -> Self {
        Self(word)
    }

    /// As [`EventQueue::try_next`], on the queue that has this context, but it gives `None` if that queue must be asked.
    /// `convert` gets an [`Event::Completion`] or an [`Event::Bound`] under a lock, and must neither call the library nor
    /// drop a buffer.
    #[inline(always)]
    pub fn dequeue_with<T>(self, context: u64, convert: impl FnMut(Event) -> T) -> Option<Option<T>> {
        // SAFETY: the word is 0 or a lock's address, and such a lock is never freed.
        let mut state = unsafe { ptr::with_exposed_provenance::<Reusable<State>>(self.0).as_ref() }?.lock();
        let queue = state.queue.as_deref().filter(|queue| queue.header.origin().context == context)?;
        // SAFETY: the state keeps its queue until that ends, which needs the lock that is held here.
        let queue = unsafe { &*ptr::from_ref(queue) };
        let found = queue.pass_through(&mut state, one_event(convert))?;
        if queue.deferred.is_pending() {
            Self::dispatch(state);
        }
        Some(found.break_value().map(ManuallyDrop::into_inner))
    }

    #[cold]
    #[inline(never)]
    fn dispatch(state: BiasedGuard<'_, State>) {
        let adapter = state.queue.as_ref().map(|queue| queue.header.adapter.clone());
        drop(state);
        adapter.inspect(|adapter| adapter.dispatch());
    }
}

/// With nothing to drop on unwinding, the value can stay in registers.
#[inline(always)]
fn one_event<T>(mut convert: impl FnMut(Event) -> T) -> impl FnMut(Event) -> ControlFlow<ManuallyDrop<T>> {
    #[inline(always)]
    move |event| Break(ManuallyDrop::new(convert(event)))
}

/// Room comes first, so that each event is built where it stays.
#[inline(always)]
fn all_events(events: &mut Vec<Event>) -> impl FnMut(Event) -> ControlFlow<()> {
    events.reserve(1);
    #[inline(always)]
    |event| {
        // SAFETY: there is room for one more, which is counted once it is written.
        unsafe {
            events.as_mut_ptr().add(events.len()).write(event);
            events.set_len(events.len() + 1);
        }
        events.reserve(1);
        Continue(())
    }
}

impl EventQueue {
    /// Removes the oldest event, if there is one. It never blocks.
    #[inline]
    pub fn try_next(&self) -> Result<Option<Event>> {
        let core = &**self.0;
        let mut state = core.state.lock.lock();
        let Some(found) = core.pass_through(&mut state, one_event(|event| event)) else {
            return core.dequeue_now(state);
        };
        drop(state);
        core.deferred.dispatch();
        Ok(found.break_value().map(ManuallyDrop::into_inner))
    }

    /// Removes some of the oldest events, at least one if there is one, and adds them to `events`. It never blocks. With
    /// much work in flight, this costs less for each event than [`try_next`](Self::try_next).
    pub fn try_next_many(&self, events: &mut Vec<Event>) -> Result<()> {
        let core = &**self.0;
        let mut state = core.state.lock.lock();
        if core.pass_through(&mut state, all_events(events)).is_none() {
            return core.dequeue_all(state, events);
        }
        drop(state);
        core.deferred.dispatch();
        Ok(())
    }

    /// See [`Dequeuer`].
    #[doc(hidden)]
    pub fn dequeuer(&self) -> Dequeuer {
        let mut state = self.0.lock();
        if state.health != Health::Freed {
            state.queue = Some((*self.0).clone());
        }
        Dequeuer(ptr::from_ref(self.0.state.lock).expose_provenance())
    }
}

impl State {
    #[cold]
    #[inline(never)]
    fn may_pass_through(&mut self) -> bool {
        self.is_pass_through =
            self.events.is_empty() && self.health == Health::Sound && self.waiter.is_none() && !self.is_armed;
        self.is_pass_through
    }
}

impl QueueCore {
    /// Takes completions straight from their rings, or gives `None` if they must go through the queue.
    #[inline(always)]
    fn pass_through<T>(
        &self,
        state: &mut State,
        mut deliver: impl FnMut(Event) -> ControlFlow<T>,
    ) -> Option<ControlFlow<T>> {
        if !state.is_pass_through && !state.may_pass_through() {
            return None;
        }
        let count = &mut state.counters.events;
        Some(self.retire(
            &mut state.sources,
            #[inline(always)]
            |event| {
                *count += 1;
                deliver(event)
            },
        ))
    }

    /// A poll that has nothing of its own to do serves the requests of the adapter's other peers.
    #[inline(always)]
    pub(super) fn found_nothing(&self) {
        let responders = &self.header.adapter.responders;
        if !responders.is_empty() {
            responders.serve_one();
        }
    }

    #[inline(never)]
    fn dequeue_now(&self, mut state: BiasedGuard<'_, State>) -> Result<Option<Event>> {
        let result = self.check_readable(&state).map(|()| self.dequeue(&mut state));
        drop(state);
        self.header.adapter.settled(result)
    }

    #[inline(never)]
    fn dequeue_all(&self, mut state: BiasedGuard<'_, State>, events: &mut Vec<Event>) -> Result<()> {
        let result = self.check_readable(&state).map(|()| {
            events.extend(self.dequeue(&mut state));
            (0..state.events.len()).for_each(|_| events.extend(self.pop(&mut state)));
        });
        drop(state);
        self.header.adapter.settled(result)
    }

    #[inline]
    pub(super) fn dequeue(&self, state: &mut State) -> Option<Event> {
        let harvested = state.events.is_empty() && self.harvest(state);
        if harvested && state.events.len() > 1 {
            self.announce(state);
        }
        self.pop(state)
    }

    #[inline]
    pub(super) fn pop(&self, state: &mut State) -> Option<Event> {
        let event = state.events.pop_front()?;
        state.counters.events += 1;
        self.watch(state);
        Some(event)
    }
}
