//! Endpoints, and how two find each other. The core makes a new endpoint for each connection, and keeps the time.

use std::any::Any;
use std::collections::btree_map::Entry;
use std::sync::mpsc::Sender;

use dat_core::provider::{
    ConnSink, End, Ep, EpConfig, Incoming, Listener, ListenerSink, ProgressThread, Request, downcast,
};
use dat_core::{Address, Error, Result};

use crate::fabric::{self, EndpointState, Id};
use crate::memory::ProtectionZone;
use crate::transfer::QueuePair;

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
    pub fn new(config: &EpConfig<'_>, thread: ProgressThread, doorbells: Sender<Id>) -> Result<(Self, QueuePair)> {
        // The core hands back this provider's own objects, and `downcast` recovers their types.
        let zone = downcast::<ProtectionZone>(config.zone)?.0;
        let mut fabric = fabric::lock();
        let id = fabric.new_id();
        fabric
            .endpoints
            .insert(id, EndpointState { lock: config.lock.of(), peer: None, sink: None, thread, doorbells });
        Ok((Self(id), QueuePair { id, zone }))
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

    /// The core flushes the work that is left.
    fn disconnect(&self) {
        let mut fabric = fabric::lock();
        if let Some(peer) = fabric.endpoints.remove(&self.0).and_then(|endpoint| endpoint.peer) {
            fabric.end(peer, End::Disconnected);
        }
    }
}
