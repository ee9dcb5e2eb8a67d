//! What datagram endpoints add: many attempts at once, and the address handles that they yield.

use std::collections::BTreeMap;

use dat_abi::*;
use dat_core::provider::ConnSink;
use dat_core::{Address, DatagramPeer, Error, Result};

use crate::table::Handle;

/// A connect or an accept that awaits its event.
pub struct Attempt {
    pub sink: ConnSink,
    /// Absent for an accept.
    pub address: Option<Address>,
    /// The request's private data, for an accept.
    pub request_data: Vec<u8>,
}

/// Takes the attempt that an event most likely answers, since events name only their endpoint.
///
/// Attempts that look alike are interchangeable, but the core does not say when it times one out. So the newest is
/// taken, and a forgotten one never takes the answer of one that is still awaited.
pub fn take_attempt(
    attempts: &mut Vec<Attempt>,
    passive: Option<bool>,
    address: Option<Address>,
    data: &[u8],
) -> Option<ConnSink> {
    let on_side = |attempt: &Attempt| passive.is_none_or(|passive| passive == attempt.address.is_none());
    let likeness = |attempt: &Attempt| match attempt.address {
        Some(asked) => 2 * u8::from(Some(asked) == address),
        None => u8::from(passive.is_some() && attempt.request_data == data),
    };
    let candidates = attempts.iter().enumerate().filter(|(_, attempt)| on_side(attempt));
    let (index, _) = candidates.max_by_key(|(_, attempt)| likeness(attempt))?;
    Some(attempts.remove(index).sink)
}

/// The library follows the pointer in an address handle, so a consumer gets only a number that stands for one.
#[derive(Default)]
pub struct Routes {
    made: u64,
    routes: BTreeMap<u64, Route>,
}

struct Route {
    path: Handle,
    address: [u8; 28],
    /// The endpoint that resolved it. The original destroys the handle with that endpoint.
    owner: Handle,
}

impl Routes {
    pub fn add(&mut self, owner: Handle, resolved: &DAT_IB_ADDR_HANDLE) -> DatagramPeer {
        self.made += 1;
        self.routes.insert(self.made, Route { path: Handle(resolved.ah), address: resolved.ia_addr, owner });
        DatagramPeer { route: self.made, queue_pair: resolved.qpn }
    }

    pub fn get(&self, peer: DatagramPeer) -> Result<DAT_IB_ADDR_HANDLE> {
        let route = self.routes.get(&peer.route).ok_or_else(|| Error::Invalid {
            name: "peer",
            why: "this adapter did not resolve it, or the endpoint that did has been freed".into(),
        })?;
        Ok(DAT_IB_ADDR_HANDLE { ah: route.path.0, qpn: peer.queue_pair, ia_addr: route.address })
    }

    pub fn forget(&mut self, owner: Handle) {
        self.routes.retain(|_, route| route.owner != owner);
    }
}
