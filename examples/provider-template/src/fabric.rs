//! Everything that the adapters of this process share, under one lock. An endpoint's lock comes before it.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dat_core::provider::{ConnSink, End, ListenerSink, ProgressThread, QpLock};

use crate::memory::Regions;
use crate::transfer::QueuePair;

static FABRIC: Mutex<Fabric> =
    Mutex::new(Fabric { last_id: 0, regions: Regions::new(), endpoints: BTreeMap::new(), listeners: BTreeMap::new() });

/// Names a zone or an endpoint. None is used twice, so a late reference finds nothing.
pub type Id = u64;

pub struct Fabric {
    last_id: Id,
    pub regions: Regions,
    pub endpoints: BTreeMap<Id, EndpointState>,
    pub listeners: BTreeMap<u64, (ListenerSink, ProgressThread)>,
}

pub struct EndpointState {
    pub lock: QpLock<QueuePair>,
    /// Set while it is connected.
    pub peer: Option<Id>,
    /// Set from its connect or accept until the connection ends.
    pub sink: Option<ConnSink>,
    pub thread: ProgressThread,
    /// Tells that thread of an endpoint with work.
    pub doorbells: Sender<Id>,
}

pub fn lock() -> MutexGuard<'static, Fabric> {
    FABRIC.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Fabric {
    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn peer_of(&self, id: Id) -> Option<Id> {
        self.endpoints.get(&id)?.peer
    }

    /// A connected endpoint's peer, and the locks of the two.
    pub fn connection(&self, id: Id) -> Option<(Id, QpLock<QueuePair>, QpLock<QueuePair>)> {
        let peer = self.peer_of(id)?;
        Some((peer, self.endpoints.get(&id)?.lock.clone(), self.endpoints.get(&peer)?.lock.clone()))
    }

    /// Has an endpoint's thread run its requests.
    pub fn ring_doorbell(&self, id: Id) {
        // It fails only if that adapter has closed.
        let _ = self.endpoints.get(&id).map(|endpoint| endpoint.doorbells.send(id));
        self.wake(id);
    }

    /// Has an endpoint's thread run the core, which tells a sleeping consumer of finished work.
    pub fn wake(&self, id: Id) {
        self.endpoints.get(&id).inspect(|endpoint| endpoint.thread.wake());
    }

    /// Connects one side to `peer`, and tells its consumer.
    pub fn establish(&mut self, id: Id, peer: Id, private_data: &[u8]) {
        if let Some(endpoint) = self.endpoints.get_mut(&id) {
            endpoint.peer = Some(peer);
            // A sink only queues the event, so it may be called under a lock. The adapter's thread acts on it.
            endpoint.sink.iter().for_each(|sink| sink.established(private_data));
            endpoint.thread.wake();
        }
    }

    /// Ends one side's connection or attempt, and tells its consumer. The core flushes the work that is left.
    pub fn end(&mut self, id: Id, why: End) {
        if let Some(endpoint) = self.endpoints.get_mut(&id)
            && let Some(sink) = endpoint.sink.take()
        {
            endpoint.peer = None;
            sink.ended(why);
            endpoint.thread.wake();
        }
    }
}
