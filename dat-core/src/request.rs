//! Connection requests, and the ways to answer one.

use std::sync::{Arc, Weak};

use locks::Mutex;

use crate::endpoint::EndpointCore;
use crate::error::at_most;
use crate::listener::ListenerCore;
use crate::object::{self, Handle, Header, Object, identity};
use crate::provider::Incoming;
use crate::{Address, Endpoint, EpState, Error, ObjectKind, Origin, Result};

/// A peer's wish to connect. Dropping it unanswered gives the peer
/// [`NonPeerRejected`](crate::ConnChange::NonPeerRejected). An answer that fails its checks leaves it unanswered.
#[derive(Clone)]
#[doc(alias = "CR")]
pub struct ConnRequest(Handle<RequestCore>);
identity!(ConnRequest);

/// The endpoint that a request came with.
pub(crate) enum Named {
    None,
    Made(Endpoint),
    /// Weak, because the request may lie in one of that endpoint's own queues.
    Reserved(Weak<EndpointCore>),
}

struct RequestCore {
    header: Header,
    listener: Origin,
    qualifier: u64,
    address: Address,
    port: u64,
    private_data: Vec<u8>,
    datagram: bool,
    incoming: Mutex<Option<Incoming>>,
    named: Mutex<Named>,
}

impl ConnRequest {
    pub(crate) fn new(listener: &ListenerCore, incoming: Incoming, named: Named) -> Result<Self> {
        let core = RequestCore {
            header: Header::new(ObjectKind::ConnRequest, &listener.header.adapter),
            listener: listener.header.origin(),
            qualifier: listener.qualifier,
            address: incoming.address,
            port: incoming.port,
            private_data: incoming.private_data.clone(),
            datagram: incoming.datagram,
            incoming: Mutex::new(Some(incoming)),
            named: Mutex::new(named),
        };
        Handle::adopt(Arc::new(core)).map(Self)
    }

    /// The listener that it reached.
    pub fn listener(&self) -> Origin {
        self.0.listener
    }

    /// That listener's qualifier.
    pub fn qualifier(&self) -> u64 {
        self.0.qualifier
    }

    /// The requester's adapter, and its port if the transport has one.
    pub fn peer(&self) -> (Address, u64) {
        (self.0.address, self.0.port)
    }

    /// The requester's private data. A transport may pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Whether it comes from a datagram endpoint, and so needs one to accept it.
    pub fn is_datagram(&self) -> bool {
        self.0.datagram
    }

    /// Whether the requester is known to have given up, so that an accept would fail. Not every transport can tell.
    pub fn is_withdrawn(&self) -> bool {
        self.0.incoming.lock().as_ref().is_some_and(|incoming| incoming.request.is_withdrawn())
    }

    /// The endpoint that was reserved or made for it, until it is answered.
    pub fn endpoint(&self) -> Option<Endpoint> {
        match &*self.0.named.lock() {
            Named::None => None,
            Named::Made(endpoint) => Some(endpoint.clone()),
            Named::Reserved(endpoint) => Handle::revive(endpoint).map(Endpoint),
        }
    }

    /// Connects `endpoint` to the requester; a connection event follows. If the request came with an
    /// [endpoint](Self::endpoint), it must be that one, and otherwise an unconnected one.
    pub fn accept(&self, endpoint: &Endpoint, private_data: &[u8]) -> Result<()> {
        let adapter = &self.0.header.adapter;
        self.0.header.check_live()?;
        at_most("the private data", private_data.len() as u64, adapter.limits().max_accept_data)?;
        endpoint.0.header.check_adapter(adapter)?;
        let named = self.endpoint();
        if named.as_ref().is_some_and(|named| named != endpoint) {
            return Err(Error::invalid("endpoint", "the request came with an endpoint of its own"));
        }
        self.answer(|incoming| endpoint.0.accept(incoming, named.is_some(), private_data))
    }

    /// Gives the requester [`PeerRejected`](crate::ConnChange::PeerRejected), with `private_data`.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        at_most("the private data", private_data.len() as u64, self.0.header.adapter.limits().max_reject_data)?;
        self.answer(|incoming| {
            incoming.take().into_iter().for_each(|incoming| incoming.request.reject(private_data));
            Ok(())
        })
    }

    /// Passes it to the adapter's listener on another qualifier, where it arrives as a new request.
    pub fn hand_off(&self, qualifier: u64) -> Result<()> {
        let listener = self.0.header.adapter.listeners.lock().get(&qualifier).and_then(Weak::upgrade);
        let listener =
            listener.ok_or_else(|| Error::invalid("qualifier", format!("nothing listens on {qualifier}")))?;
        self.answer(|incoming| listener.offer(incoming))
    }

    /// Lends the request to `answer`, with no lock held, and ends it if that takes it.
    fn answer(&self, answer: impl FnOnce(&mut Option<Incoming>) -> Result<()>) -> Result<()> {
        let mut incoming = Some(self.0.incoming.lock().take().ok_or_else(|| self.0.header.freed())?);
        let result = answer(&mut incoming);
        match incoming {
            Some(_) => *self.0.incoming.lock() = incoming,
            None => object::end_or_abandon(&**self.0),
        }
        self.0.header.adapter.settled(result)
    }
}

impl Object for RequestCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn destroy(&self) {
        let incoming = self.incoming.lock().take();
        drop(incoming);
        let named = std::mem::replace(&mut *self.named.lock(), Named::None);
        // An endpoint that accepted has left these states, and stays as it is.
        match named {
            Named::Made(endpoint) if endpoint.state() == EpState::TentativePending => {
                object::end_or_abandon(&**endpoint.0)
            }
            Named::Reserved(endpoint) => drop(
                endpoint
                    .upgrade()
                    .map(|endpoint| endpoint.step("release it", EpState::PassivePending, EpState::Unconnected)),
            ),
            _ => {}
        }
    }
}
