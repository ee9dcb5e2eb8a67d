//! What the objects of one adapter share, and the work that its provider's thread does for them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::{Cno, FaultSink, Host};
use dat_core::{Error, Result};
use locks::Mutex;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

use crate::device::Device;
use crate::liveness::{self, Timing};
use crate::queue_pair::QueuePair;
use crate::raw::Channel;

/// How often to look for a device that [hides its removal](crate::quirks::Quirks::hides_removal).
const PRESENCE_INTERVAL: Duration = Duration::from_secs(1);

/// The objects that events can name. Events race with destruction, so they carry keys to this table, not pointers.
#[derive(Default)]
pub(crate) struct Objects {
    pub queue_pairs: HashMap<u32, Weak<QueuePair>>,
    pub completion_queues: HashMap<usize, Arc<dyn Cno>>,
    pub shared_queues: HashMap<usize, FaultSink>,
}

#[derive(Default)]
struct Deadlines {
    probe: Option<Instant>,
    presence: Option<Instant>,
}

/// Everything of an adapter but its connection manager.
pub struct DataPath {
    pub(crate) device: Arc<Device>,
    pub(crate) host: Host,
    /// The one channel of all the adapter's completion queues.
    pub(crate) channel: Arc<Channel>,
    pub(crate) objects: Mutex<Objects>,
    pub(crate) timing: Timing,
    first_token: AtomicUsize,
    deadlines: Mutex<Deadlines>,
    failed: AtomicBool,
}

impl DataPath {
    /// Prepares the data path of the adapter that `host` stands for.
    pub fn new(device: Arc<Device>, host: Host) -> Result<Arc<Self>> {
        let presence = device.quirks.hides_removal.then(|| Instant::now() + PRESENCE_INTERVAL);
        let ack_delay = (!device.quirks.has_software_timers).then_some(device.limits.local_ca_ack_delay);
        Ok(Arc::new(Self {
            channel: Channel::new(&device)?,
            objects: Mutex::default(),
            timing: Timing::new(host.dead_peer_time(), device.tunables(), ack_delay),
            first_token: AtomicUsize::new(0),
            deadlines: Mutex::new(Deadlines { probe: None, presence }),
            failed: AtomicBool::new(false),
            device,
            host,
        }))
    }

    /// The device.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Adds the adapter's two descriptors to a poller, under `first_token` and the token after it.
    pub fn register(&self, registry: &Registry, first_token: Token) -> Result<()> {
        self.first_token.store(first_token.0, Ordering::Relaxed);
        [self.channel.descriptor(), self.device.event_descriptor()]
            .iter()
            .zip(first_token.0..)
            .try_for_each(|(descriptor, token)| {
                registry.register(&mut SourceFd(descriptor), Token(token), Interest::READABLE)
            })
            .map_err(|cause| Error::os("watching the device", cause))
    }

    /// Removes them, from a poller that outlives the adapter.
    pub fn deregister(&self, registry: &Registry) {
        for descriptor in [self.channel.descriptor(), self.device.event_descriptor()] {
            // It fails only if the descriptor was never added.
            let _ = registry.deregister(&mut SourceFd(&descriptor));
        }
    }

    /// Serves completion notifications, asynchronous events and liveness probes, then calls [`Host::run`].
    ///
    /// Call it last in every pass of the thread, with no lock held. It returns when the next pass is due.
    pub fn serve(&self, ready: &[Token], now: Instant) -> Option<Instant> {
        let first_token = self.first_token.load(Ordering::Relaxed);
        for &token in ready {
            match token.0.wrapping_sub(first_token) {
                0 => self.notify_completions(),
                1 => self.route_async_events(),
                _ => {}
            }
        }
        let own = self.run_timers(now);
        own.into_iter().chain(self.host.run(now)).min()
    }

    /// Reports, once, that the link is down or the device is gone.
    pub fn fail(&self, cause: &str) {
        if !self.failed.swap(true, Ordering::Relaxed) {
            self.host.failed(format!("{}: {cause}", self.device.name()));
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }

    /// A number that no other object in the process has had.
    pub(crate) fn new_key() -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn queue_pair(&self, number: u32) -> Option<Arc<QueuePair>> {
        self.objects.lock().queue_pairs.get(&number)?.upgrade()
    }

    /// Starts the probe timer for a new queue pair. Returns whether the thread must learn of a new deadline.
    pub(crate) fn start_ticking(&self) -> bool {
        let mut deadlines = self.deadlines.lock();
        let idle = deadlines.probe.is_none();
        deadlines.probe.get_or_insert_with(|| Instant::now() + self.timing.tick);
        idle
    }

    fn notify_completions(&self) {
        while let Some(key) = self.channel.next() {
            let cno = self.objects.lock().completion_queues.get(&key).cloned();
            cno.inspect(|cno| cno.notify());
        }
    }

    fn run_timers(&self, now: Instant) -> Option<Instant> {
        let mut deadlines = self.deadlines.lock();
        if deadlines.presence.is_some_and(|due| due <= now) {
            deadlines.presence = self.device.is_present().then(|| now + PRESENCE_INTERVAL);
            if deadlines.presence.is_none() {
                self.fail("the device was removed");
            }
        }
        let mut due = Vec::new();
        if deadlines.probe.is_some_and(|due| due <= now) {
            due.extend(self.objects.lock().queue_pairs.values().cloned());
            deadlines.probe = (!due.is_empty()).then(|| now + self.timing.tick);
        }
        let next = deadlines.probe.into_iter().chain(deadlines.presence).min();
        drop(deadlines);
        liveness::tick(&due);
        next
    }
}
