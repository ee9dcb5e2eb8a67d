//! A datagram's way: out of its endpoint, along a route, and into a receive.
//!
//! An endpoint's lock comes before a route's. So a route only gathers what arrives, and the provider's thread delivers
//! that once it has released the route.

use dat_core::provider::{Rings, Side};
use dat_core::{Access, DATAGRAM_HEADER_LEN, DtoStatus, Error, Result, Work};

use super::{QueuePair, State};
use crate::engine::Reply;
use crate::{Link, Spans};

/// The datagrams that may wait for room in a link. Past that they are dropped, as on any fabric.
const MAX_WAITING_DATAGRAMS: usize = 4096;

impl<L: Link> State<L> {
    /// One for a peer that has no route is dropped. A datagram leaves at once even from a simulated card, since it must leave if its endpoint is freed next.
    pub(super) fn send_datagrams(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        let Some(nic) = self.datagram_nic.clone() else { return Ok(()) };
        while rings.requests.started() != rings.requests.posted() {
            let (number, ring) = (rings.requests.started(), &mut rings.requests);
            let Some(Work::SendTo(peer)) = ring.work(number) else {
                return Err(Error::Unsupported("this operation").into());
            };
            let is_allowed = self.engine.keys.allows_local(ring.segments(number), Access::empty());
            let injected = self.simulation.as_ref().and_then(|simulation| simulation.next_failure());
            if let Some(status) = injected.or((!is_allowed).then_some(DtoStatus::LocalProtection)) {
                self.engine.plan_failure(ring, number, status);
            } else if let Some(route) = nic.route_to(peer.route) {
                let mut bytes = Vec::new();
                // SAFETY: the segments' keys were just checked.
                unsafe { Spans::new(ring.segments(number), ring.entry(number).byte_len()) }.append_to(&mut bytes);
                route.forward_datagram(peer.queue_pair, bytes);
            }
            ring.start();
            self.now_or_soon(rings, Self::end_oldest_datagram);
        }
        Ok(())
    }

    fn end_oldest_datagram(&mut self, rings: &mut Rings) {
        match self.engine.failure_of(rings.requests.done()) {
            _ if self.stopped => {}
            // A failed send is enough to make the core break the endpoint.
            Some(status) => rings.fail(Side::Requests, status),
            None => rings.requests.complete(),
        }
    }

    /// Has the provider's thread deliver what a route has read at any other time.
    pub(super) fn recall_for_arrivals(&mut self) {
        if self.engine.route.as_ref().is_some_and(|arrivals| !arrivals.is_empty()) {
            self.link.iter_mut().for_each(L::recall);
        }
    }
}

impl<L: Link> QueuePair<L> {
    /// Sends a datagram along this route.
    fn forward_datagram(&self, number: u32, bytes: Vec<u8>) {
        self.lock.enter(|state, rings| {
            if state.engine.replies.len() >= MAX_WAITING_DATAGRAMS {
                return log::debug!("dropping a datagram: {MAX_WAITING_DATAGRAMS} are waiting for the peer");
            }
            state.engine.replies.push_back(Reply::Datagram(number, bytes));
            state.run(rings);
            state.settle(rings);
            state.recall_for_arrivals();
        });
    }

    /// Puts a datagram in the next receive, behind the room for a header, or drops it.
    pub(crate) fn deliver_datagram(&self, bytes: &[u8]) {
        self.lock.enter(|state, rings| {
            let len = (DATAGRAM_HEADER_LEN + bytes.len()) as u32;
            if state.stopped || !state.engine.claim(rings) {
                return;
            }
            if state.engine.check_receive(rings, len).is_err() {
                // A failed receive is enough to make the core break the endpoint.
                state.stopped = true;
                return;
            }
            // SAFETY: the receive's keys and size were just checked, and each source has the bytes that it is read for.
            unsafe {
                let target = Spans::new(rings.receives.segments(rings.receives.done()), len);
                target.first(DATAGRAM_HEADER_LEN).copy_from([0; DATAGRAM_HEADER_LEN].as_ptr());
                target.after(DATAGRAM_HEADER_LEN).copy_from(bytes.as_ptr());
            }
            rings.receives.complete_receive(len);
        });
    }
}
