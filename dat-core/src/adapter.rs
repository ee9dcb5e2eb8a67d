//! Opening and closing an adapter, and what its objects share.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use locks::{Mutex, RwLock};

use crate::dispatch::DeferredCalls;
use crate::listener::ListenerCore;
use crate::object::{self, Header, Hold, Object};
use crate::provider::fork::Process;
use crate::provider::{self, Host, TimerKey, Timers};
use crate::queue::QueueCore;
use crate::responders::Responders;
use crate::{
    Address, AsyncError, AsyncKind, Attributes, Close, Counters, Error, Event, EventQueue, Limits, ObjectId,
    ObjectKind, OpenError, Origin, Result, Streams,
};

/// Work ids have 24 bits for an entry's number.
const MAX_DEPTH: u32 = 1 << 22;

/// Settings for opening an adapter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterOptions {
    /// The capacity of the async queue; 256 by default.
    pub async_capacity: u32,
    /// Another adapter's async queue, to share in place of a new one.
    pub async_queue: Option<EventQueue>,
    /// How long a silent peer takes to break its connections. The default is `UDAPL_DEAD_PEER_MS`, else 30 s.
    pub dead_peer_time: Duration,
}

impl Default for AdapterOptions {
    fn default() -> Self {
        let dead_peer_ms = provider::env_number("UDAPL_DEAD_PEER_MS", 100..=86_400_000).unwrap_or(30_000);
        Self { async_capacity: 256, async_queue: None, dead_peer_time: Duration::from_millis(dead_peer_ms) }
    }
}

/// An open transport. It closes when it and every object made from it have been dropped.
#[doc(alias = "IA")]
pub struct Adapter(pub(crate) Arc<AdapterCore>);

type Alarm = Box<dyn FnOnce() + Send>;

pub(crate) struct AdapterCore {
    id: ObjectId,
    name: String,
    context: AtomicU64,
    users: AtomicUsize,
    process: Process,
    pub dead_peer_time: Duration,
    attributes: OnceLock<Attributes>,
    provider: RwLock<Option<Arc<dyn provider::Ia>>>,
    async_queue: Mutex<Option<Hold<QueueCore>>>,
    objects: Mutex<Objects>,
    alarms: Mutex<Timers<Alarm>>,
    pub listeners: Mutex<HashMap<u64, Weak<ListenerCore>>>,
    pub deferred: Arc<DeferredCalls>,
    pub responders: Responders,
}

#[derive(Default)]
struct Objects {
    phase: Phase,
    live: BTreeMap<(ObjectKind, ObjectId), Weak<dyn Object>>,
    /// Those of the live ones that nothing uses, but that have not been revoked yet.
    abandoned: BTreeMap<(ObjectKind, ObjectId), Arc<dyn Object>>,
    is_retry_planned: bool,
    /// The totals of objects that have ended.
    past: Counters,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Open,
    /// A close has succeeded, or is under way.
    Closed,
    /// The provider is closed, but some objects could not be revoked.
    Unrevoked,
}

impl Adapter {
    /// Opens an adapter on the provider that `open` makes. Programs call `udapl::open` instead.
    pub fn from_provider(
        name: &str,
        options: &AdapterOptions,
        open: impl FnOnce(Host) -> Result<Box<dyn provider::Ia>, OpenError>,
    ) -> Result<Self, OpenError> {
        // This is quick only while the process has one thread, so it comes before the provider's.
        locks::allow_bias();
        let adapter = Self::of(&Arc::new(AdapterCore {
            id: ObjectId::next(),
            name: name.into(),
            context: AtomicU64::new(0),
            users: AtomicUsize::new(0),
            process: Process::current(),
            dead_peer_time: options.dead_peer_time,
            attributes: OnceLock::new(),
            provider: RwLock::new(None),
            async_queue: Mutex::new(None),
            objects: Mutex::default(),
            alarms: Mutex::default(),
            listeners: Mutex::default(),
            deferred: Arc::new(DeferredCalls::new()),
            responders: Responders::default(),
        }));
        let core = &adapter.0;
        // The queue comes first, because the provider's thread may report as soon as it runs.
        let queue = match &options.async_queue {
            Some(shared) if shared.streams().contains(Streams::ASYNC) => shared.clone(),
            Some(_) => return Err(Error::NeedsQueue(Streams::ASYNC).into()),
            None => EventQueue::for_async_errors(core, options.async_capacity)?,
        };
        *core.async_queue.lock() = Some(queue.0.hold()?);

        let provider = open(Host::new(core))?;
        let mut attributes = provider.attributes();
        attributes.limits.max_depth = attributes.limits.max_depth.min(MAX_DEPTH);
        attributes.limits.max_shared_depth = attributes.limits.max_shared_depth.min(MAX_DEPTH);
        attributes.limits.max_read_segments = attributes.limits.max_read_segments.min(attributes.limits.max_segments);
        core.attributes.get_or_init(|| attributes);
        *core.provider.write() = Some(provider.into());
        Ok(adapter)
    }

    /// Has `call` run, with no lock held, once `delay` has passed on the adapter's clock. It may never run if the adapter
    /// closes first.
    #[doc(hidden)]
    pub fn call_after(&self, delay: Duration, call: impl FnOnce() + Send + 'static) {
        let deferred = self.0.deferred.clone();
        self.0.set_alarm(self.0.now() + delay, move || deferred.callback(call));
    }

    /// See [`provider::Ia::progress_thread`].
    #[doc(hidden)]
    pub fn progress_thread(&self) -> Option<provider::ProgressThread> {
        self.0.provider().ok()?.progress_thread()
    }

    pub(crate) fn of(core: &Arc<AdapterCore>) -> Self {
        core.retain();
        Self(core.clone())
    }

    /// Whether the caller is a forked child of the process that opened it. Such a child may only drop, free or close what
    /// it has inherited, which leaves the parent's connections alone.
    pub fn is_inherited(&self) -> bool {
        self.0.inherited()
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its address, abilities and limits.
    pub fn attributes(&self) -> &Attributes {
        self.0.attributes()
    }

    /// What peers connect to.
    pub fn address(&self) -> Address {
        self.attributes().address
    }

    /// The identity by which events name this adapter.
    pub fn id(&self) -> ObjectId {
        self.0.id
    }

    /// The value last given to [`set_context`](Self::set_context), at first 0.
    pub fn context(&self) -> u64 {
        self.0.origin().context
    }

    /// Attaches a value of the consumer's, which later async errors carry.
    pub fn set_context(&self, context: u64) {
        self.0.context.store(context, Ordering::Relaxed);
    }

    /// The queue that takes this adapter's [`AsyncError`]s.
    pub fn async_queue(&self) -> Result<EventQueue> {
        let queue = self.0.async_queue.lock();
        queue.as_ref().map(|queue| EventQueue(queue.handle())).ok_or(Error::Freed(ObjectKind::Adapter))
    }

    /// The totals of every endpoint and event queue that it has had.
    pub fn counters(&self) -> Counters {
        let (mut total, live) = {
            let objects = self.0.objects.lock();
            (objects.past.clone(), objects.snapshot())
        };
        live.iter().for_each(|object| total += &object.counters());
        total
    }

    /// Closes it now. An abrupt close ends every object first; a graceful one fails, changing nothing, while any
    /// object but a connection request exists. Buffers stay readable either way.
    ///
    /// It also fails while a peer's or the device's access to some memory cannot be revoked, even if the object that
    /// gave that access was dropped. An abrupt close has then ended all else, and each later one tries again.
    pub fn close(&self, how: Close) -> Result<()> {
        self.0.close(how)
    }
}

impl Clone for Adapter {
    fn clone(&self) -> Self {
        Self::of(&self.0)
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adapter").field(&self.0.name).finish()
    }
}

impl Objects {
    fn snapshot(&self) -> Vec<Arc<dyn Object>> {
        self.live.values().filter_map(Weak::upgrade).collect()
    }
}

/// Ends as many as it can of `objects`, which are in the order of their kinds, and returns the first failure.
fn end_all(objects: &[Arc<dyn Object>]) -> Result<()> {
    let mut outcome = Ok(());
    for object in objects {
        let header = object.header();
        // Memory stays within reach of an endpoint or a window that holds it and could not be revoked.
        let reachable = outcome.is_err()
            && matches!(header.kind, ObjectKind::SharedRecvQueue | ObjectKind::Region)
            && header.is_held();
        if !reachable {
            outcome = outcome.and(object::end(&**object));
        }
    }
    outcome
}

impl AdapterCore {
    #[inline]
    pub fn attributes(&self) -> &Attributes {
        self.attributes.get().expect("set before any handle leaves `from_provider`")
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.attributes().limits
    }

    pub fn origin(&self) -> Origin {
        Origin { id: self.id, context: self.context.load(Ordering::Relaxed) }
    }

    pub fn provider(&self) -> Result<Arc<dyn provider::Ia>> {
        self.provider.read().clone().ok_or(Error::Freed(ObjectKind::Adapter))
    }

    /// Whether this is a forked child of the process that opened the adapter.
    pub fn inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// Runs the deferred calls. The caller holds no lock.
    #[inline]
    pub fn dispatch(&self) {
        self.deferred.dispatch();
    }

    /// Passes on the result of a call that held locks, after running what the call deferred.
    #[inline]
    pub fn settled<T>(&self, result: T) -> T {
        self.dispatch();
        result
    }

    pub fn retain(&self) {
        self.users.fetch_add(1, Ordering::Relaxed);
    }

    pub fn release(self: &Arc<Self>) {
        if self.users.fetch_sub(1, Ordering::AcqRel) == 1 {
            match self.close(Close::Abrupt) {
                Ok(()) | Err(Error::Freed(ObjectKind::Adapter)) => {}
                Err(error) => log::error!("{}: leaking memory whose access cannot be revoked: {error}", self.name),
            }
        }
    }

    pub fn adopt(&self, header: &Header, object: Weak<dyn Object>) -> Result<()> {
        let mut objects = self.objects.lock();
        if objects.phase != Phase::Open {
            return Err(Error::Freed(ObjectKind::Adapter));
        }
        objects.live.insert((header.kind, header.id), object);
        Ok(())
    }

    pub fn disown(&self, header: &Header, counters: &Counters) {
        let mut objects = self.objects.lock();
        objects.live.remove(&(header.kind, header.id));
        // The caller has a reference too, so this drops no object under the lock.
        objects.abandoned.remove(&(header.kind, header.id));
        objects.past += counters;
    }

    /// Keeps an object that has lost its users, until it has been revoked.
    pub fn abandon(self: &Arc<Self>, header: &Header) {
        let (mut objects, key) = (self.objects.lock(), (header.kind, header.id));
        if let Some(object) = objects.live.get(&key).and_then(Weak::upgrade) {
            objects.abandoned.insert(key, object);
        }
        drop(objects);
        self.retry_abandoned_later();
    }

    /// Nothing announces that a frozen peer has resumed, so without this its memory would be kept until the close.
    fn retry_abandoned_later(self: &Arc<Self>) {
        const PAUSE: Duration = Duration::from_secs(1);
        let mut objects = self.objects.lock();
        if objects.abandoned.is_empty() || std::mem::replace(&mut objects.is_retry_planned, true) {
            return;
        }
        drop(objects);
        let (adapter, deferred) = (Arc::downgrade(self), self.deferred.clone());
        let retry = move || {
            let Some(adapter) = adapter.upgrade() else { return };
            // What still cannot be revoked stays abandoned.
            let _ = adapter.end_abandoned();
            adapter.objects.lock().is_retry_planned = false;
            adapter.retry_abandoned_later();
        };
        self.set_alarm(self.now() + PAUSE, move || deferred.callback(retry));
    }

    /// Tries again to end the objects that [`abandon`](Self::abandon) keeps.
    pub fn end_abandoned(&self) -> Result<()> {
        let abandoned: Vec<_> = self.objects.lock().abandoned.values().cloned().collect();
        end_all(&abandoned)
    }

    fn close(self: &Arc<Self>, how: Close) -> Result<()> {
        if self.inherited() {
            std::mem::forget(self.clone());
            return Ok(());
        }
        if how == Close::Graceful {
            self.settled(self.end_abandoned())?;
        }
        let live = {
            let mut objects = self.objects.lock();
            if objects.phase == Phase::Closed {
                return Err(Error::Freed(ObjectKind::Adapter));
            }
            let is_used = |key: &(_, _)| key.0 != ObjectKind::ConnRequest && !objects.abandoned.contains_key(key);
            if how == Close::Graceful && objects.live.keys().any(is_used) {
                return Err(Error::InUse(ObjectKind::Adapter));
            }
            objects.phase = Phase::Closed;
            objects.snapshot()
        };
        let mut outcome = end_all(&live);
        let provider = self.provider.write().take();
        if let Some(provider) = provider {
            provider.close();
            // A device that has closed may have let go of what it would not give up before.
            outcome = outcome.or_else(|_| end_all(&live));
        }
        if outcome.is_err() {
            self.objects.lock().phase = Phase::Unrevoked;
        }
        self.dispatch();
        let async_queue = self.async_queue.lock().take();
        async_queue.into_iter().for_each(Hold::free_if_last);
        outcome
    }

    pub fn now(&self) -> Instant {
        self.provider().map_or_else(|_| Instant::now(), |provider| provider.now())
    }

    /// Runs `alarm` as a step once the provider's clock reaches `at`.
    pub fn set_alarm(&self, at: Instant, alarm: impl FnOnce() + Send + 'static) -> TimerKey {
        let mut alarms = self.alarms.lock();
        let earliest = alarms.next_deadline().is_none_or(|next| at < next);
        let key = alarms.insert(at, Box::new(alarm));
        drop(alarms);
        if earliest && let Ok(provider) = self.provider() {
            provider.wake();
        }
        key
    }

    pub fn cancel_alarm(&self, key: TimerKey) {
        self.alarms.lock().cancel(key);
    }

    /// Runs due alarms and waiting steps, and returns when the next alarm is due.
    pub fn run(&self, now: Instant) -> Option<Instant> {
        // A report that came before a deadline counts before it.
        self.dispatch();
        let mut alarms = self.alarms.lock();
        while let Some(alarm) = alarms.pop_due(now) {
            self.deferred.step(alarm);
        }
        drop(alarms);
        self.dispatch();
        self.alarms.lock().next_deadline()
    }

    /// Has an async error posted once the caller's locks are released.
    pub fn raise(self: &Arc<Self>, kind: AsyncKind, object: Origin, cause: String, lost: Vec<Event>) {
        let core = self.clone();
        self.deferred.step(move || core.raise_now(kind, object, cause, lost));
    }

    /// Posts an async error. The caller holds no queue's lock.
    pub fn raise_now(&self, kind: AsyncKind, object: Origin, cause: String, lost: Vec<Event>) {
        let routine = matches!(kind, AsyncKind::EndpointReleased | AsyncKind::LowWatermark);
        log::log!(if routine { log::Level::Debug } else { log::Level::Warn }, "{}: {cause}", self.name);
        let queue = self.async_queue.lock().as_deref().cloned();
        if let Some(queue) = queue {
            queue.post_async(AsyncError { kind, object, adapter: self.origin(), cause: cause.into(), lost });
        }
    }

    pub fn inject(&self, kind: AsyncKind, id: ObjectId, cause: String) {
        let live = self.objects.lock().snapshot();
        match live.iter().find(|object| object.header().id == id) {
            Some(object) if matches!(kind, AsyncKind::EndpointBroken | AsyncKind::SharedQueueBroken) => {
                object.device_fault(cause);
            }
            Some(object) => self.raise_now(kind, object.header().origin(), cause, Vec::new()),
            None if id == self.id => self.raise_now(kind, self.origin(), cause, Vec::new()),
            None => {}
        }
    }

    pub fn fail(&self, cause: String) {
        self.raise_now(AsyncKind::AdapterCatastrophic, self.origin(), cause.clone(), Vec::new());
        let live = self.objects.lock().snapshot();
        live.iter().for_each(|object| object.adapter_failed(&cause));
    }
}
