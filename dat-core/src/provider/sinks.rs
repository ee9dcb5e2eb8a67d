//! Where a provider reports its events.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Request;
use crate::adapter::AdapterCore;
use crate::dispatch::DeferredCalls;
use crate::endpoint::EndpointCore;
use crate::listener::ListenerCore;
use crate::shared_recv::SharedCore;
use crate::{Address, AsyncKind, DatagramPeer, ObjectId};

/// Runs steps on an object for as long as it exists.
pub(crate) struct Reporter<T> {
    deferred: Arc<DeferredCalls>,
    target: Weak<T>,
}

impl<T: Send + Sync + 'static> Reporter<T> {
    pub fn new(adapter: &AdapterCore, target: Weak<T>) -> Self {
        Self { deferred: adapter.deferred.clone(), target }
    }

    pub fn send(&self, step: impl FnOnce(&Arc<T>) + Send + 'static) {
        let target = self.target.clone();
        self.deferred.step(move || target.upgrade().as_ref().map_or((), step));
    }
}

impl<T> Clone for Reporter<T> {
    fn clone(&self) -> Self {
        Self { deferred: self.deferred.clone(), target: self.target.clone() }
    }
}

/// The core's side of one adapter.
#[derive(Clone)]
pub struct Host {
    reporter: Reporter<AdapterCore>,
    dead_peer_time: Duration,
}

impl Host {
    pub(crate) fn new(core: &Arc<AdapterCore>) -> Self {
        Self { reporter: Reporter::new(core, Arc::downgrade(core)), dead_peer_time: core.dead_peer_time }
    }

    /// Acts on the events that sinks have queued and on timeouts due at `now`, calling back into the provider as
    /// needed. Returns when it must be called again if nothing else happens. Hold no lock.
    pub fn run(&self, now: Instant) -> Option<Instant> {
        self.reporter.target.upgrade()?.run(now)
    }

    /// The time within which a silent peer must break its connections.
    pub fn dead_peer_time(&self) -> Duration {
        self.dead_peer_time
    }

    /// Reports a change in the subnet or the port that connections may survive.
    pub fn disturbed(&self, cause: impl Into<String>) {
        let cause = cause.into();
        self.reporter.send(|core| core.raise_now(AsyncKind::AdapterCatastrophic, core.origin(), cause, Vec::new()));
    }

    /// For providers that inject faults: acts as if the device had reported `kind` for an object of this adapter.
    pub fn inject(&self, kind: AsyncKind, object: ObjectId, cause: impl Into<String>) {
        let cause = cause.into();
        self.reporter.send(move |core| core.inject(kind, object, cause));
    }

    /// Reports that the link is down or the device is gone. Every connection breaks and every waiter wakes.
    pub fn failed(&self, cause: impl Into<String>) {
        let cause = cause.into();
        self.reporter.send(|core| core.fail(cause));
    }
}

/// Why a connection, or an attempt at one, ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum End {
    /// The listening consumer rejected the request, with this private data.
    Rejected(Vec<u8>),
    /// Nobody listens. The core tries again briefly, with a new endpoint, before it tells the consumer.
    NoListener,
    /// The request was dropped unanswered, or the requester left before the accept.
    Refused,
    /// There is no route, or no reply.
    Unreachable(String),
    /// An accept found the requester's address unusable.
    AcceptFailed(String),
    /// The peer disconnected, or its process ended.
    Disconnected,
    /// The transport failed, or the peer went silent or sent nonsense.
    Broken(String),
}

/// Takes the events of one connect or accept, and of the connection that follows. A repeated or late one is ignored.
#[derive(Clone)]
pub struct ConnSink {
    pub(crate) reporter: Reporter<EndpointCore>,
    pub(crate) attempt: u64,
}

impl ConnSink {
    /// A reliable connection is ready. The active side passes the accept's private data, the passive side none.
    pub fn established(&self, private_data: &[u8]) {
        let (attempt, data) = (self.attempt, private_data.to_vec());
        self.reporter.send(move |endpoint| endpoint.on_established(attempt, data, None));
    }

    /// A datagram endpoint can reach its peer. The private data is as for [`established`](Self::established).
    pub fn resolved(&self, peer: DatagramPeer, private_data: &[u8]) {
        let (attempt, data) = (self.attempt, private_data.to_vec());
        self.reporter.send(move |endpoint| endpoint.on_established(attempt, data, Some(peer)));
    }

    /// The attempt failed, or the connection ended.
    pub fn ended(&self, end: End) {
        let attempt = self.attempt;
        self.reporter.send(move |endpoint| endpoint.on_ended(attempt, end));
    }
}

/// A connection request as it arrives.
#[non_exhaustive]
pub struct Incoming {
    /// What answers it.
    pub request: Box<dyn Request>,
    /// The requester's adapter.
    pub address: Address,
    /// The requester's port, if the transport has one.
    pub port: u64,
    /// The requester's private data.
    pub private_data: Vec<u8>,
    /// Whether it comes from a datagram endpoint.
    pub datagram: bool,
}

impl Incoming {
    /// A request from a reliable endpoint with no port.
    pub fn new(request: Box<dyn Request>, address: Address, private_data: &[u8]) -> Self {
        Self { request, address, port: 0, private_data: private_data.to_vec(), datagram: false }
    }
}

/// Takes the requests that reach one listener.
#[derive(Clone)]
pub struct ListenerSink(pub(crate) Reporter<ListenerCore>);

impl ListenerSink {
    /// Passes on a request. If the listener has gone or its queue is full, the core drops it.
    pub fn request(&self, incoming: Incoming) {
        self.0.send(|listener| listener.on_request(incoming));
    }
}

/// Takes the async errors of one endpoint or shared receive queue.
#[derive(Clone)]
pub struct FaultSink(pub(crate) FaultTarget);

#[derive(Clone)]
pub(crate) enum FaultTarget {
    Endpoint { reporter: Reporter<EndpointCore>, epoch: u64 },
    Shared(Reporter<SharedCore>),
}

impl FaultSink {
    /// The device failed the object. An endpoint is disconnected with no connection event, so where the connection's
    /// fate is known, report [`End::Broken`] first.
    pub fn broken(&self, cause: impl Into<String>) {
        let cause = cause.into();
        match &self.0 {
            &FaultTarget::Endpoint { ref reporter, epoch } => {
                reporter.send(move |target| target.on_fault(epoch, cause))
            }
            FaultTarget::Shared(reporter) => reporter.send(|target| target.on_fault(cause)),
        }
    }

    /// A shared receive queue fell below its watermark.
    pub fn low_watermark(&self) {
        if let FaultTarget::Shared(reporter) = &self.0 {
            reporter.send(|target| target.on_low_watermark());
        }
    }
}
