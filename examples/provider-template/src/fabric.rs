//! Everything that the adapters of this process share, under one lock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use dat_core::Work;
use dat_core::provider::{ConnSink, End, ListenerSink, ProgressThread, Segment, WorkId};

use crate::memory::Regions;
use crate::queue::CompletionQueue;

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
    pub zone: Id,
    /// Set while it is connected.
    pub peer: Option<Id>,
    /// Set from its connect or accept until the connection ends.
    pub sink: Option<ConnSink>,
    pub thread: ProgressThread,
    /// Posted and not finished, oldest first.
    pub requests: VecDeque<(Work, Posted)>,
    pub receives: VecDeque<Posted>,
    pub request_queue: Option<CompletionQueue>,
    pub recv_queue: Option<CompletionQueue>,
}

pub struct Posted {
    pub id: WorkId,
    pub segments: Vec<Segment>,
}

pub fn lock() -> MutexGuard<'static, Fabric> {
    FABRIC.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Fabric {
    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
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
