//! Taking events without waiting. A completion goes from its ring straight to the caller, unless an event is ahead of it.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{self, Break, Continue};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{EventQueue, Health, QueueCore, State};
use crate::endpoint::{DataPath, PathLock};
use crate::provider::{Side, Sides};
use crate::sync::MutexGuard;
use crate::{Event, Result};

/// The one endpoint that a queue polls, and its sides there. While a queue has no other source, no event of its own and
/// no listener, that endpoint's lock is all that a dequeue takes. Taking the queue's lock ends that.
///
/// It may be stale, so [`dequeue_with`](Self::dequeue_with) checks it under the lock.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SoleEndpoint(usize);

impl SoleEndpoint {
    /// There is none.
    pub const NONE: Self = Self(0);
    const SIDES: usize = Sides::all().bits() as usize;

    fn new(path: &'static PathLock, sides: Sides) -> Self {
        Self(ptr::from_ref(path).expose_provenance() | usize::from(sides.bits()))
    }

    /// As a word, to keep in an atomic.
    #[inline(always)]
    pub fn to_word(self) -> usize {
        self.0
    }

    /// # Safety
    ///
    /// `word` came from [`to_word`](Self::to_word).
    #[inline(always)]
    pub unsafe fn from_word(word: usize) -> Self {
        Self(word)
    }

    /// As [`EventQueue::try_next_with`], on the queue that has this context. It gives `None` if that queue must be asked.
    #[inline(always)]
    pub fn dequeue_with<T>(self, context: u64, convert: impl FnMut(Event) -> T) -> Option<Option<T>> {
        let found = self.take_turn(|queue| queue.header.origin().context == context, one_event(convert))?;
        Some(found.break_value().map(ManuallyDrop::into_inner))
    }

    #[inline(always)]
    fn take_turn<T>(
        self,
        is_meant: impl FnOnce(&QueueCore) -> bool,
        mut deliver: impl FnMut(Event) -> ControlFlow<T>,
    ) -> Option<ControlFlow<T>> {
        // SAFETY: the word is 0 or came from `new`, and such a lock is never freed.
        let mut path = unsafe { ptr::with_exposed_provenance::<PathLock>(self.0 & !Self::SIDES).as_ref() }?.lock();
        let sides = Sides::from_bits_retain((self.0 & Self::SIDES) as u8);
        let side = if sides.contains(Sides::REQUESTS) { Side::Requests } else { Side::Receives };
        let queue: &QueueCore = path.rings.queues[side as usize].as_deref()?;
        if !is_meant(queue) || queue.sole.load(Relaxed) != self.0 || queue.has_added.load(SeqCst) {
            return None;
        }
        // SAFETY: the rings keep their queue until they are given another, which needs the lock that is held here.
        let queue = unsafe { &*ptr::from_ref(queue) };
        let mut count = 0;
        let flow = path.take_turn(
            sides,
            true,
            #[inline(always)]
            |event| {
                count += 1;
                deliver(event)
            },
        );
        queue.count_dequeued(count);
        if count == 0 {
            queue.found_nothing();
        }
        if queue.deferred.is_pending() {
            DataPath::dispatch(path);
        }
        Some(flow)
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
    #[inline(always)]
    pub fn try_next(&self) -> Result<Option<Event>> {
        let core = &**self.0;
        match self.sole_endpoint().take_turn(|queue| ptr::eq(queue, core), one_event(|event| event)) {
            Some(found) => Ok(found.break_value().map(ManuallyDrop::into_inner)),
            None => self.try_next_with(|event| event),
        }
    }

    /// As [`try_next`](Self::try_next), but `convert` takes the event. It gets an [`Event::Completion`] or an
    /// [`Event::Bound`] under a lock, and must then neither call the library nor drop a buffer.
    #[doc(hidden)]
    #[inline(never)]
    pub fn try_next_with<T>(&self, convert: impl FnMut(Event) -> T) -> Result<Option<T>> {
        let core = &**self.0;
        let mut state = core.lock();
        if !state.is_pass_through() {
            return core.dequeue_now(state).map(|event| event.map(convert));
        }
        let found = core.retire(&mut state.sources, one_event(convert));
        state.counters.events += u64::from(found.is_break());
        core.end_poll(state);
        Ok(found.break_value().map(ManuallyDrop::into_inner))
    }

    /// Removes some of the oldest events, at least one if there is one, and adds them to `events`. It never blocks. With
    /// much work in flight, this costs less for each event than [`try_next`](Self::try_next).
    pub fn try_next_many(&self, events: &mut Vec<Event>) -> Result<()> {
        let (core, before) = (&**self.0, events.len());
        if self.sole_endpoint().take_turn(|queue| ptr::eq(queue, core), all_events(events)).is_some() {
            return Ok(());
        }
        let mut state = core.lock();
        if !state.is_pass_through() {
            return core.dequeue_all(state, events);
        }
        _ = core.retire(&mut state.sources, all_events(events));
        state.counters.events += (events.len() - before) as u64;
        core.end_poll(state);
        Ok(())
    }

    /// What the last dequeue found.
    #[doc(hidden)]
    #[inline(always)]
    pub fn sole_endpoint(&self) -> SoleEndpoint {
        SoleEndpoint(self.0.sole.load(Relaxed))
    }
}

impl State {
    /// Whether completions can go straight to a poller: no event is ahead of them, and nobody else must hear of them.
    #[inline(always)]
    fn is_pass_through(&self) -> bool {
        self.events.is_empty() && self.health == Health::Sound && self.waiter.is_none() && !self.is_armed
    }
}

impl QueueCore {
    #[inline(always)]
    fn end_poll(&self, state: MutexGuard<'_, State>) {
        if let Some(only) = state.sources.sole() {
            self.sole.store(SoleEndpoint::new(only.path, only.sides).0, Relaxed);
        }
        drop(state);
        self.deferred.dispatch();
    }

    /// The caller holds the sole endpoint's lock, so nobody else is adding.
    #[inline(always)]
    fn count_dequeued(&self, count: u64) {
        self.dequeued_from_sole.store(self.dequeued_from_sole.load(Relaxed) + count, Relaxed);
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
