//! Event queues: their settings, and how events get in.
//!
//! Locks nest in this order: an endpoint's control, an event queue, an endpoint, then the provider's own. Events are
//! dropped outside them all, since dropping a request calls the provider and may end an endpoint.

mod dequeue;
mod harvest;
mod sources;
mod turns;
mod wait;

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::Waker;

pub use dequeue::Dequeuer;
use sources::Sources;
pub use turns::Completions;

use crate::adapter::AdapterCore;
use crate::dispatch::DeferredCalls;
use crate::error::one_to;
use crate::lease::{Lease, Unused};
use crate::notifier::NotifierCore;
use crate::object::{Handle, Header, Hold, Object, identity};
use crate::provider::WorkId;
use crate::sync::{AtomicBool, BiasedGuard, Mutex};
use crate::waiting::Waits;
use crate::{
    Adapter, AsyncError, AsyncKind, ConnEvent, Counters, Error, Event, Limits, Notifier, ObjectKind, Result, Streams,
};

/// A bounded queue of [`Event`]s, first in, first out.
///
/// A completion waits in its endpoint until there is room for it. Connection events, and the work that a disconnect
/// flushes, are queued even past the capacity. A software event or a connection request that finds the queue full is
/// refused, and reported on the async queue as an [`AsyncKind::Overflow`].
#[derive(Clone)]
#[doc(alias = "EVD")]
pub struct EventQueue(pub(crate) Handle<QueueCore>);
identity!(EventQueue);

/// An event queue's settings and contents at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The events that it can hold.
    pub capacity: u32,
    /// The events that it holds, not counting completions that are still in their endpoints.
    pub queued: u32,
    /// Whether it triggers its notifier.
    pub enabled: bool,
    /// Whether it can be waited on.
    pub waitable: bool,
    /// Its notifier.
    pub notifier: Option<Notifier>,
}

pub(crate) struct QueueCore {
    pub header: Header,
    this: Weak<Self>,
    /// The adapter's, one step nearer for each poll.
    deferred: Arc<DeferredCalls>,
    streams: Streams,
    state: Lease<State>,
    /// What endpoints use under their own locks: whether they must tell of their next completion, and those that ask to be
    /// polled.
    armed: AtomicBool,
    has_added: AtomicBool,
    added: Mutex<Vec<WorkId>>,
}

#[derive(Default)]
struct State {
    /// Set once a dequeue has found that completions can go straight to a poller: no event is ahead of them, and nobody
    /// else must hear of them. Any other use of the lock clears it.
    is_pass_through: bool,
    /// The queue itself, from when it has a [`Dequeuer`] until it ends.
    queue: Option<Arc<QueueCore>>,
    events: VecDeque<Event>,
    capacity: usize,
    /// The most events that it has held after a flush.
    longest_flush: usize,
    health: Health,
    unwaitable: bool,
    disabled: bool,
    waiter: Option<Waiter>,
    tasks: Vec<Waker>,
    notifier: Option<Hold<NotifierCore>>,
    /// Its notifier's calls poll it, so it need not be armed for that.
    is_polled_by_notifier: bool,
    waits: Waits,
    /// Whether it has been armed, and has not heard of a completion since.
    is_armed: bool,
    sources: Sources,
    counters: Counters,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Health {
    #[default]
    Sound,
    Catastrophic,
    Freed,
}

struct Waiter {
    threshold: usize,
    asleep: bool,
    /// Why it must leave. This is kept here so that a cause which is gone again by the time it wakes still counts.
    dismissed: Option<Error>,
}

impl Adapter {
    /// Makes a queue for `capacity` events of any kind but async errors.
    pub fn create_queue(&self, capacity: u32) -> Result<EventQueue> {
        self.create_queue_for(Streams::all() - Streams::ASYNC, capacity)
    }

    /// Makes a queue that takes only some kinds of event.
    pub fn create_queue_for(&self, streams: Streams, capacity: u32) -> Result<EventQueue> {
        check_capacity(capacity, self.0.limits())?;
        if streams.is_empty() {
            return Err(Error::invalid("streams", "a queue must take at least one kind of event"));
        }
        Handle::adopt(QueueCore::new(&self.0, streams, capacity)).map(EventQueue)
    }
}

fn check_capacity(capacity: u32, limits: &Limits) -> Result<()> {
    one_to("the queue's capacity", capacity, limits.max_events)
}

impl EventQueue {
    /// An async queue belongs to no adapter's list, because several adapters may share it.
    pub(crate) fn for_async_errors(adapter: &Arc<AdapterCore>, capacity: u32) -> Result<Self> {
        check_capacity(capacity, &Limits::default())?;
        Ok(Self(Handle::new(QueueCore::new(adapter, Streams::ASYNC, capacity))))
    }

    /// The kinds of event that it takes.
    pub fn streams(&self) -> Streams {
        self.0.streams
    }

    /// Its settings and contents.
    pub fn status(&self) -> Result<QueueStatus> {
        self.change(|state| {
            Ok(QueueStatus {
                capacity: state.capacity as u32,
                queued: state.events.len() as u32,
                enabled: !state.disabled,
                waitable: !state.unwaitable,
                notifier: state.notifier.as_ref().map(|notifier| Notifier(notifier.handle())),
            })
        })
    }

    /// Its totals.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// Queues an [`Event::Software`].
    pub fn post(&self, value: u64) -> Result<()> {
        self.0.require(Streams::SOFTWARE)?;
        self.0.harvest_before_software();
        self.0.header.adapter.settled(self.0.post(Event::Software(value)))
    }

    /// Changes the capacity, to no less than is queued, and keeps the events. It fails while a thread waits on the queue.
    pub fn resize(&self, capacity: u32) -> Result<()> {
        check_capacity(capacity, self.0.header.adapter.limits())?;
        self.change(|state| {
            if state.waiter.is_some() {
                return Err(Error::HasWaiter);
            }
            if (capacity as usize) < state.events.len() {
                return Err(Error::InUse(ObjectKind::EventQueue));
            }
            state.capacity = capacity as usize;
            self.0.watch(state);
            Ok(())
        })
    }

    /// Attaches it to a notifier, or to none. Events that are queued already do not trigger it.
    pub fn set_notifier(&self, notifier: Option<&Notifier>) -> Result<()> {
        let mut hold = notifier.map(|notifier| notifier.0.hold()).transpose()?;
        hold.iter().try_for_each(|notifier| notifier.header.check_adapter(&self.0.header.adapter))?;
        self.change(|state| {
            self.0.leave_notifier_polls(state);
            hold.iter().for_each(|new| new.attach());
            std::mem::swap(&mut state.notifier, &mut hold);
            hold.iter().for_each(|old| old.detach(false));
            self.0.watch(state);
            Ok(())
        })
    }

    /// Sets whether new events trigger its notifier, as they do at first.
    pub fn set_enabled(&self, enabled: bool) -> Result<()> {
        self.change(|state| {
            self.0.leave_notifier_polls(state);
            state.disabled = !enabled;
            self.0.watch(state);
            Ok(())
        })
    }

    /// Sets whether it can be waited on. Making it unwaitable wakes its waiter with [`Error::Unwaitable`]; posting and
    /// [`try_next`](Self::try_next) go on.
    pub fn set_waitable(&self, waitable: bool) -> Result<()> {
        self.change(|state| {
            state.unwaitable = !waitable;
            if !waitable {
                self.0.dismiss(state, Error::Unwaitable);
            }
            Ok(())
        })
    }

    /// Ends it now, with its events, unless an endpoint, a listener or (for an async queue) an adapter uses it.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.0.lock();
        let result = if state.health == Health::Freed { Err(self.0.header.freed()) } else { change(&mut state) };
        drop(state);
        self.0.header.adapter.settled(result)
    }

    /// Takes a hold for an object of `adapter` that will post events of this kind.
    pub(crate) fn hold_for(&self, streams: Streams, adapter: &Arc<AdapterCore>) -> Result<Hold<QueueCore>> {
        self.0.header.check_adapter(adapter)?;
        self.0.require(streams)?;
        self.0.hold()
    }
}

impl QueueCore {
    fn new(adapter: &Arc<AdapterCore>, streams: Streams, capacity: u32) -> Arc<Self> {
        static UNUSED: Unused<State> = Unused::new(None);
        let state = Lease::new(&UNUSED);
        state.lock.lock().capacity = capacity as usize;
        Arc::new_cyclic(|this| Self {
            header: Header::new(ObjectKind::EventQueue, adapter),
            this: this.clone(),
            deferred: adapter.deferred.clone(),
            streams,
            state,
            armed: AtomicBool::default(),
            has_added: AtomicBool::default(),
            added: Mutex::default(),
        })
    }

    #[inline(always)]
    fn lock(&self) -> BiasedGuard<'_, State> {
        let mut state = self.state.lock.lock();
        state.is_pass_through = false;
        state
    }

    fn require(&self, streams: Streams) -> Result<()> {
        if self.streams.contains(streams) { Ok(()) } else { Err(Error::NeedsQueue(streams)) }
    }

    /// Queues the flush of work that was posted after its connection ended. Until it reads of that end, a consumer may
    /// post for each completion that it takes, and a ring's `depth` besides.
    pub fn post_flushed(&self, depth: u32, make: impl FnOnce() -> Event) -> Result<()> {
        self.post_with(|state| state.capacity.max(state.longest_flush) + depth as usize, make)
    }

    /// Queues the event that `make` gives, or fails without calling it if the queue has its `limit` of events.
    fn post_with(&self, limit: impl FnOnce(&State) -> usize, make: impl FnOnce() -> Event) -> Result<()> {
        let mut state = self.lock();
        if state.health == Health::Freed {
            return Err(self.header.freed());
        }
        if state.events.len() >= limit(&state) {
            return Err(Error::EventQueueFull { capacity: state.capacity as u32 });
        }
        state.events.push_back(make());
        self.announce(&mut state);
        Ok(())
    }

    /// Queues it whatever the capacity, since the consumer has no other way to learn of the change. Each needs a connect
    /// or an accept of the consumer's, so they cannot pile up unasked.
    pub fn post_connection(&self, event: ConnEvent) {
        let mut state = self.lock();
        if state.health != Health::Freed {
            state.events.push_back(Event::Connection(event));
            self.announce(&mut state);
        }
    }

    /// Queues an event, or reports its overflow.
    pub fn post(&self, event: Event) -> Result<()> {
        let mut event = Some(event);
        let result =
            self.post_with(|state| state.capacity, || event.take().expect("`post_with` calls this at most once"));
        if let Err(Error::EventQueueFull { .. }) = result {
            // A request is refused at once, so that its requester does not wait for someone to read the report.
            let lost = event.filter(|event| !matches!(event, Event::Request(_)));
            let mut state = self.lock();
            state.counters.overflows += 1;
            let cause = format!("an event queue was full at {} events, and turned one away", state.capacity);
            self.header.adapter.raise(AsyncKind::Overflow, self.header.origin(), cause, lost.into_iter().collect());
        }
        result
    }

    pub fn post_async(&self, error: AsyncError) {
        let mut state = self.lock();
        if state.health == Health::Sound {
            if state.is_full() {
                log::error!("the async queue overflowed at {} events, and is now unusable", state.capacity);
                state.counters.overflows += 1;
                state.health = Health::Catastrophic;
                self.dismiss(&mut state, Error::Catastrophic);
            } else {
                state.events.push_back(Event::Async(error));
            }
            self.announce(&mut state);
        }
        drop(state);
        // The reporting adapter may only share this queue, and so would not run what has just been deferred on its owner.
        self.header.adapter.dispatch();
    }

    /// Tells whoever is listening that events were queued.
    #[inline]
    fn announce(&self, state: &mut State) {
        match (&state.waiter, &state.notifier) {
            (Some(waiter), _) if state.events.len() >= waiter.threshold => state.waits.wake_one(&self.deferred),
            (None, Some(notifier)) if !state.disabled => notifier.trigger(&self.this),
            _ => {}
        }
        if !state.tasks.is_empty() {
            self.wake_tasks(state);
        }
    }

    fn wake_tasks(&self, state: &mut State) {
        for task in state.tasks.drain(..) {
            self.deferred.callback(|| task.wake());
        }
    }

    fn dismiss(&self, state: &mut State, why: Error) {
        if let Some(waiter) = &mut state.waiter {
            waiter.dismissed = Some(why);
            state.waits.wake_all();
        }
        self.wake_tasks(state);
    }
}

impl AsMut<Waits> for State {
    fn as_mut(&mut self) -> &mut Waits {
        &mut self.waits
    }
}

impl State {
    #[inline]
    fn is_full(&self) -> bool {
        self.events.len() >= self.capacity
    }
}

impl Object for QueueCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn destroy(&self) {
        let mut state = self.lock();
        state.health = Health::Freed;
        self.dismiss(&mut state, self.header.freed());
        let contents = (std::mem::take(&mut state.events), std::mem::take(&mut state.sources), state.queue.take());
        let notifier = state.notifier.take();
        drop(state);
        drop(contents);
        notifier.inspect(|notifier| notifier.detach(true));
    }

    fn counters(&self) -> Counters {
        self.lock().counters.clone()
    }

    fn adapter_failed(&self, cause: &str) {
        self.dismiss(&mut self.lock(), Error::AdapterFailed(cause.into()));
    }
}
