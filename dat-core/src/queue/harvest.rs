//! Turning the provider's completions into events.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use super::{Health, QueueCore, State};
use crate::endpoint::{EndpointCore, Side};
use crate::provider::{self, Completions, Reporter, WorkId};
use crate::{AsyncKind, Error, Event, Result};

/// The provider's completion queue, and the work queues that feed it.
#[derive(Default)]
pub(super) struct Sources {
    provider: Option<Box<dyn provider::Evd>>,
    provider_capacity: u32,
    armed: bool,
    /// Polled, but not yet events. Their slots are still taken, which bounds this.
    backlog: Completions,
    /// Completions that are older than the backlog, by their number in the order of arrival. A flush moves the backlog
    /// here, so that it and later flushes find their own without searching through all the others.
    indexed: BTreeMap<u64, provider::Completion>,
    next_number: u64,
    places: Vec<Place>,
    vacant: Vec<usize>,
    /// The sum of the attached queues' depths.
    demand: u64,
    /// Graceful disconnects that need completions harvested with no call from the consumer.
    draining: usize,
}

#[derive(Default)]
struct Place {
    generation: u16,
    depth: u32,
    queue: Option<(Arc<EndpointCore>, Side)>,
    /// The numbers of its completions in [`Sources::indexed`], in order.
    indexed: VecDeque<u64>,
}

impl Sources {
    pub fn has_provider(&self) -> bool {
        self.provider.is_some()
    }

    /// Whether someone who is not polling needs the completions.
    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.armed
    }

    /// Moves the backlog into the index, but for the completions of work queues that have gone.
    fn index_backlog(&mut self) {
        while let Some(completion) = self.backlog.0.pop_front() {
            let index = completion.id.place();
            if let Some(place) = self.places.get_mut(index)
                && place.queue.is_some()
                && completion.id.queue() == WorkId::for_queue(index, place.generation)
            {
                place.indexed.push_back(self.next_number);
                self.indexed.insert(self.next_number, completion);
                self.next_number += 1;
            }
        }
    }

    /// Takes the oldest indexed completion of the work queue at `place`.
    fn take_indexed(&mut self, place: usize) -> Option<provider::Completion> {
        self.indexed.remove(&self.places.get_mut(place)?.indexed.pop_front()?)
    }

    /// Puts the oldest indexed completion back at the front of the backlog.
    #[cold]
    #[inline(never)]
    fn restore_indexed(&mut self) {
        if let Some((_, completion)) = self.indexed.pop_first() {
            self.places[completion.id.place()].indexed.pop_front();
            self.backlog.0.push_front(completion);
        }
    }

    /// Returns whether the provider had anything.
    #[inline(always)]
    fn poll(&mut self) -> bool {
        let before = self.backlog.0.len();
        if let Some(provider) = &mut self.provider {
            provider.poll(&mut self.backlog);
        }
        self.backlog.0.len() > before
    }

    /// Turns completions into events for `deliver`, oldest first, until it breaks or there are no more.
    ///
    /// Once it has delivered any, it does not poll again. Until then it does, since suppressed work makes no event.
    #[inline(always)]
    pub fn retire<T>(&mut self, mut deliver: impl FnMut(Event) -> ControlFlow<T>) -> ControlFlow<T> {
        let mut has_delivered = false;
        loop {
            let has_indexed = !self.indexed.is_empty();
            if has_indexed {
                self.restore_indexed();
            } else if self.backlog.is_empty() && !has_delivered {
                self.poll();
            }
            let Some(mut done) = self.backlog.0.pop_front() else { return Continue(()) };
            let Some(Place { queue: Some((endpoint, side)), .. }) = self.places.get(done.id.place()) else { continue };
            let mut work = endpoint.work_queue(*side).lock();
            loop {
                if let Some(flow) = work.retire(endpoint, done, &mut deliver) {
                    flow?;
                    has_delivered = true;
                }
                let follows = self.backlog.0.front().is_some_and(|next| next.id.queue() == done.id.queue());
                let Some(next) = (follows && !has_indexed).then(|| self.backlog.0.pop_front()).flatten() else { break };
                done = next;
            }
        }
    }
}

struct CompletionNotifier(Reporter<QueueCore>);

impl provider::Cno for CompletionNotifier {
    fn notify(&self) {
        self.0.send(|queue| {
            let mut state = queue.lock();
            state.sources.armed = false;
            // A provider may need its queue read for its own sake, even while there is no room for events.
            while state.sources.poll() {}
            queue.harvest_and_announce(&mut state);
            queue.watch(&mut state);
        });
    }

    fn overrun(&self) {
        self.0.send(|queue| {
            let cause = "the device overran a completion queue".into();
            queue.header.adapter.raise_now(AsyncKind::Overflow, queue.header.origin(), cause, Vec::new());
        });
    }
}

impl QueueCore {
    /// Makes room for a work queue's completions. Returns the base of its ids, and the provider's attachment.
    pub fn attach(
        &self,
        endpoint: &Arc<EndpointCore>,
        side: Side,
        depth: u32,
    ) -> Result<(WorkId, Arc<dyn Any + Send + Sync>)> {
        let mut state = self.lock();
        if state.health == Health::Freed {
            return Err(self.header.freed());
        }
        if state.sources.vacant.is_empty() && state.sources.places.len() == WorkId::MAX_PLACES {
            let detail = format!("one event queue serves at most {} work queues", WorkId::MAX_PLACES);
            return Err(Error::Exhausted { resource: "places in the event queue", detail });
        }
        let attachment = self.reserve(&mut state, depth)?.attachment();
        let sources = &mut state.sources;
        let index = sources.vacant.pop().unwrap_or_else(|| {
            sources.places.push(Place::default());
            sources.places.len() - 1
        });
        let place = &mut sources.places[index];
        (place.generation, place.depth) = (place.generation.wrapping_add(1), depth);
        place.queue = Some((endpoint.clone(), side));
        let id = WorkId::for_queue(index, place.generation);
        sources.demand += u64::from(depth);
        self.watch(&mut state);
        Ok((id, attachment))
    }

    /// Grows the provider's queue so that it cannot overrun with `depth` more slots, nor with a full event queue's worth.
    fn reserve<'a>(&self, state: &'a mut State, depth: u32) -> Result<&'a dyn provider::Evd> {
        let (adapter, sources) = (&self.header.adapter, &mut state.sources);
        let wanted = (sources.demand + u64::from(depth)).max(state.capacity as u64).next_power_of_two();
        let wanted = wanted.min(adapter.limits().max_events.into()) as u32;
        let provider = match &mut sources.provider {
            Some(provider) => {
                if wanted > sources.provider_capacity {
                    provider.resize(wanted)?;
                }
                provider
            }
            none => {
                let notifier = Arc::new(CompletionNotifier(Reporter::new(adapter, self.this.clone())));
                none.insert(adapter.provider()?.create_evd(wanted, notifier)?)
            }
        };
        sources.provider_capacity = sources.provider_capacity.max(wanted);
        Ok(&**provider)
    }

    pub fn detach(&self, id: WorkId) {
        let sources = &mut self.lock().sources;
        if let Some(place) = sources.places.get_mut(id.place())
            && place.queue.take().is_some()
        {
            sources.demand -= u64::from(place.depth);
            sources.vacant.push(id.place());
            std::mem::take(&mut place.indexed).iter().for_each(|number| _ = sources.indexed.remove(number));
        }
    }

    /// Counts a graceful disconnect in or out.
    pub fn set_draining(&self, draining: bool) {
        let mut state = self.lock();
        state.sources.draining = state.sources.draining.saturating_add_signed(if draining { 1 } else { -1 });
        self.watch(&mut state);
    }

    /// Harvests for a post that found its work queue full, perhaps of suppressed work that has finished.
    pub fn reap(&self) {
        self.harvest_and_announce(&mut self.lock());
    }

    /// Empties the provider's queue into the backlog, since closing an endpoint may purge its entries.
    pub fn collect(&self) {
        let sources = &mut self.lock().sources;
        while sources.poll() {}
    }

    /// Moves all of one work queue into this queue: first what finished, then the rest as flushed. The buffers of the
    /// rest are withheld unless the provider has `released` them.
    pub fn flush(&self, endpoint: &Arc<EndpointCore>, side: Side, released: bool) {
        let mut guard = self.lock();
        let state = &mut *guard;
        while state.sources.poll() {}
        state.sources.index_backlog();
        let (before, mut lost) = (state.events.len(), Vec::new());
        let mut deliver = |event: Event| {
            if state.events.len() < state.capacity { state.events.push_back(event) } else { lost.push(event) }
        };
        let mut work = endpoint.work_queue(side).lock();
        while let Some(completion) = work.place().and_then(|place| state.sources.take_indexed(place)) {
            work.retire(endpoint, completion, &mut deliver);
        }
        work.flush(endpoint, released, &mut deliver);
        drop(work);
        if state.events.len() > before {
            self.announce(state);
        }
        if !lost.is_empty() {
            self.overflowed(state, lost.len(), lost);
        }
        self.watch(state);
    }

    /// Queues completions as events while there is room, and returns whether it queued any.
    pub(super) fn harvest(&self, state: &mut State) -> bool {
        let State { events, capacity, sources, .. } = state;
        let before = events.len();
        if before < *capacity {
            _ = sources.retire(|event| {
                events.push_back(event);
                if events.len() < *capacity { Continue(()) } else { Break(()) }
            });
        }
        events.len() > before
    }

    fn harvest_and_announce(&self, state: &mut State) {
        let mut any = false;
        while self.harvest(state) {
            any = true;
        }
        if any {
            self.announce(state);
        }
    }

    /// Keeps the provider's queue armed exactly while someone who is not polling needs its completions.
    #[inline]
    pub(super) fn watch(&self, state: &mut State) {
        if state.sources.armed != Self::is_watched(state) {
            self.rearm(state);
        }
    }

    #[inline]
    fn is_watched(state: &State) -> bool {
        let listening = match &state.waiter {
            Some(waiter) => waiter.asleep && state.events.len() < waiter.threshold,
            None => state.notifier.is_some() && !state.disabled,
        };
        // A full queue is watched again when an event leaves it.
        (listening || !state.tasks.is_empty() || state.sources.draining > 0) && !state.is_full()
    }

    #[cold]
    fn rearm(&self, state: &mut State) {
        let watched = Self::is_watched(state);
        let Some(provider) = &mut state.sources.provider else { return };
        match (std::mem::replace(&mut state.sources.armed, watched), watched) {
            (false, true) => {
                provider.arm();
                // Arming covers only later completions. One that landed just before it would never be announced.
                self.harvest_and_announce(state);
                // If that filled the queue, it must be seen as unarmed when there is room again.
                self.watch(state);
            }
            (true, false) => provider.disarm(),
            _ => {}
        }
    }
}
