//! Endpoints, and how two find each other. The core makes a new endpoint for each connection, and keeps the time.

use std::any::Any;
use std::collections::VecDeque;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use dat_core::provider::{
    ConnSink, End, Ep, EpConfig, Incoming, Listener, ListenerSink, ProgressThread, Request, Segment, WorkId, downcast,
};
use dat_core::{Address, Error, PostFlags, Result, Work};

use crate::fabric::{self, EndpointState, Id, Posted};
use crate::memory::ProtectionZone;
use crate::queue::CompletionQueue;

pub struct Listening {
    qualifier: u64,
}

impl Listening {
    pub fn new(qualifier: u64, sink: ListenerSink, thread: ProgressThread) -> Result<Self> {
        match fabric::lock().listeners.entry(qualifier) {
            Entry::Occupied(_) => return Err(Error::QualifierInUse(qualifier)),
            Entry::Vacant(place) => place.insert((sink, thread)),
        };
        Ok(Self { qualifier })
    }
}

impl Listener for Listening {}

impl Drop for Listening {
    fn drop(&mut self) {
        fabric::lock().listeners.remove(&self.qualifier);
    }
}

/// A request that awaits its answer.
struct Knock {
    /// Taken by the answer.
    requester: Option<Id>,
}

impl Knock {
    fn turn_away(&mut self, why: End) {
        if let Some(requester) = self.requester.take() {
            fabric::lock().end(requester, why);
        }
    }
}

impl Request for Knock {
    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        self.turn_away(End::Rejected(private_data.to_vec()));
    }
}

impl Drop for Knock {
    fn drop(&mut self) {
        self.turn_away(End::Refused);
    }
}

pub struct Endpoint(Id);

impl Endpoint {
    pub fn new(config: &EpConfig<'_>, thread: ProgressThread) -> Result<Self> {
        // The core hands back this provider's own objects, and `downcast` recovers their types.
        let queue = |attachment: &Option<Arc<dyn Any + Send + Sync>>| {
            attachment.as_deref().map(|queue| downcast::<CompletionQueue>(queue).cloned()).transpose()
        };
        let state = EndpointState {
            zone: downcast::<ProtectionZone>(config.zone)?.0,
            peer: None,
            sink: None,
            thread,
            requests: VecDeque::new(),
            receives: VecDeque::new(),
            request_queue: queue(&config.request_evd)?,
            recv_queue: queue(&config.recv_evd)?,
        };
        let mut fabric = fabric::lock();
        let id = fabric.new_id();
        fabric.endpoints.insert(id, state);
        Ok(Self(id))
    }
}

impl Ep for Endpoint {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        if address.socket(0).is_none() {
            return Err(Error::InvalidAddress(format!("{address} is not an IP address")));
        }
        let mut fabric = fabric::lock();
        fabric.endpoints.entry(self.0).and_modify(|endpoint| endpoint.sink = Some(sink));
        match fabric.listeners.get(&qualifier) {
            _ if address != Address::LOOPBACK => fabric.end(self.0, End::Unreachable(format!("no route to {address}"))),
            None => fabric.end(self.0, End::NoListener),
            Some((listener, thread)) => {
                let request = Box::new(Knock { requester: Some(self.0) });
                listener.request(Incoming::new(request, Address::LOOPBACK, private_data));
                thread.wake();
            }
        }
        Ok(())
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        let request: Box<dyn Any> = request;
        let requester = request.downcast::<Knock>().ok().and_then(|mut knock| knock.requester.take());
        let mut fabric = fabric::lock();
        fabric.endpoints.entry(self.0).and_modify(|endpoint| endpoint.sink = Some(sink));
        // The requester may have timed out or left while the consumer decided.
        match requester.filter(|requester| fabric.endpoints.contains_key(requester)) {
            Some(requester) => {
                fabric.establish(self.0, requester, &[]);
                fabric.establish(requester, self.0, private_data);
            }
            None => fabric.end(self.0, End::Refused),
        }
    }

    /// Work runs strictly in order here, so a fence asks for nothing more, and the core handles suppression.
    unsafe fn post(&self, id: WorkId, work: &Work, segments: &[Segment], _flags: PostFlags) -> Result<()> {
        let mut fabric = fabric::lock();
        let posted = Posted { id, segments: segments.to_vec() };
        fabric.endpoints.entry(self.0).and_modify(|endpoint| endpoint.requests.push_back((*work, posted)));
        fabric.run_requests(self.0);
        Ok(())
    }

    unsafe fn post_recv(&self, id: WorkId, segments: &[Segment]) -> Result<()> {
        let mut fabric = fabric::lock();
        let Some(endpoint) = fabric.endpoints.get_mut(&self.0) else { return Ok(()) };
        endpoint.receives.push_back(Posted { id, segments: segments.to_vec() });
        // The peer may have a send that waits for this.
        if let Some(peer) = endpoint.peer {
            fabric.run_requests(peer);
        }
        Ok(())
    }

    /// Forgetting the posted work is all that is needed: the core flushes it.
    fn disconnect(&self) {
        let mut fabric = fabric::lock();
        if let Some(peer) = fabric.endpoints.remove(&self.0).and_then(|endpoint| endpoint.peer) {
            fabric.end(peer, End::Disconnected);
        }
    }
}
