//! Turning the provider's completions into events.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Health, QueueCore, State};
use crate::endpoint::{EndpointCore, Side};
use crate::provider::{self, Completions, Reporter, Success, WorkId};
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

#[derive(Clone, Copy)]
pub(super) struct Owners<'a>(&'a [Place]);

impl<'a> Owners<'a> {
    /// The work queue that `id` may belong to.
    #[inline(always)]
    pub fn get(self, id: WorkId) -> Option<&'a (Arc<EndpointCore>, Side)> {
        self.0.get(id.place())?.queue.as_ref()
    }
}

impl Sources {
    pub fn has_provider(&self) -> bool {
        self.provider.is_some()
    }

    /// Whether the oldest completion is the backlog's or the provider's, and only pollers need it.
    #[inline]
    pub fn is_only_polled(&self) -> bool {
        !self.armed && self.draining == 0 && self.indexed.is_empty()
    }

    /// Whether there is a completion, polling if none is left from before.
    #[inline]
    fn has_completion(&mut self) -> bool {
        !self.backlog.is_empty() || !self.indexed.is_empty() || self.poll()
    }

    /// Moves the backlog into the index, but for the completions of work queues that have gone.
    fn index_backlog(&mut self) {
        while let Some(completion) = self.backlog.pop() {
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

    /// Takes the next completion if it is a plain success. Any other is left at the front of the backlog.
    #[inline(always)]
    pub fn take_success(&mut self) -> Option<Success> {
        if self.backlog.is_empty()
            && let Some(success) = self.provider.as_mut()?.poll_first(&mut self.backlog).get()
        {
            return Some(success);
        }
        self.backlog.pop_success()
    }

    /// The backlog, and the work queues that it is for.
    #[inline(always)]
    pub fn split(&mut self) -> (&mut Completions, Owners<'_>) {
        (&mut self.backlog, Owners(&self.places))
    }

    /// Returns whether the provider had anything.
    #[inline]
    fn poll(&mut self) -> bool {
        let before = self.backlog.len();
        if let Some(provider) = &mut self.provider {
            provider.poll(&mut self.backlog);
        }
        self.backlog.len() > before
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
            work.retire(endpoint, &completion, &mut deliver);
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
    #[inline]
    pub(super) fn harvest(&self, state: &mut State) -> bool {
        let before = state.events.len();
        // Suppressed work makes no event, so a poll that found only that does not show that the provider is empty.
        while state.events.len() == before && !state.is_full() {
            if !state.sources.has_completion() {
                return false;
            }
            if state.sources.indexed.is_empty() { Self::retire_backlog(state) } else { Self::retire_indexed(state) }
        }
        state.events.len() > before
    }

    #[cold]
    fn retire_indexed(state: &mut State) {
        let State { events, capacity, sources, .. } = state;
        while events.len() < *capacity
            && let Some((_, completion)) = sources.indexed.pop_first()
        {
            let place = &mut sources.places[completion.id.place()];
            place.indexed.pop_front();
            let Some((endpoint, side)) = &place.queue else { continue };
            let mut work = endpoint.work_queue(*side).lock();
            if work.owns(completion.id) {
                work.retire(endpoint, &completion, &mut |event| events.push_back(event));
            }
        }
    }

    fn retire_backlog(state: &mut State) {
        let State { events, capacity, sources, .. } = state;
        let (backlog, owners) = sources.split();
        while events.len() < *capacity
            && let Some(first) = backlog.next_id()
        {
            let Some((endpoint, side)) = owners.get(first) else {
                backlog.pop();
                continue;
            };
            let mut work = endpoint.work_queue(*side).lock();
            let ours = work.owns(first);
            while events.len() < *capacity
                && backlog.next_id().is_some_and(|id| id.queue() == first.queue())
                && let Some(completion) = backlog.pop()
            {
                if ours {
                    work.retire(endpoint, &completion, &mut |event| events.push_back(event));
                }
            }
        }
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
