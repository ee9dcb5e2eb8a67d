//! A datagram's way: out of its endpoint, along a route, and into a receive.

use dat_core::provider::{Completion, Segment, WorkId};
use dat_core::{Access, DATAGRAM_HEADER_LEN, DtoStatus};

use super::QueuePair;
use crate::engine::{REQUESTS, Reply};
use crate::{Link, Spans};

/// The datagrams that may wait for room in a link. Past that they are dropped, as on any fabric.
const MAX_WAITING_DATAGRAMS: usize = 4096;

impl<L: Link> QueuePair<L> {
    /// Copies a datagram out of its segments and completes it, or fails it.
    pub(crate) fn take_datagram(
        &self,
        id: WorkId,
        segments: &[Segment],
        injected: Option<DtoStatus>,
    ) -> Option<Vec<u8>> {
        let state = &mut *self.state.lock();
        let allowed = state.engine.keys.allows_all(segments, Access::empty());
        let result = injected.or((!allowed).then_some(DtoStatus::LocalProtection)).map_or(Ok(()), Err);
        let bytes = result.is_ok().then(|| {
            let mut bytes = Vec::new();
            // SAFETY: the segments' keys were just checked.
            unsafe { Spans::new(segments, Segment::total(segments) as u32) }.append_to(&mut bytes);
            bytes
        });
        state.engine.done[REQUESTS].push(Completion::new(id, result));
        self.announce(state, None);
        bytes
    }

    /// Sends a datagram along this route.
    pub(crate) fn forward_datagram(&self, number: u32, bytes: Vec<u8>) {
        let state = &mut *self.state.lock();
        if state.engine.replies.len() >= MAX_WAITING_DATAGRAMS {
            return log::debug!("dropping a datagram: {MAX_WAITING_DATAGRAMS} are waiting for the peer");
        }
        state.engine.replies.push_back(Reply::Datagram(number, bytes));
        self.run(state);
        self.settle(state, None);
    }

    /// Puts a datagram in the next receive, behind the room for a header, or drops it.
    pub(crate) fn deliver_datagram(&self, bytes: &[u8]) {
        let state = &mut *self.state.lock();
        let (engine, len) = (&mut state.engine, (DATAGRAM_HEADER_LEN + bytes.len()) as u32);
        if state.stopped || !engine.claim() {
            return;
        }
        // A failed receive is enough to make the core break the endpoint.
        if let (Ok(()), Some(receive)) = (engine.check_receive(len), engine.receives.front()) {
            // SAFETY: the receive's keys and size were just checked, and each source has the bytes that it is read for.
            unsafe {
                let target = Spans::new(&receive.segments, len);
                target.first(DATAGRAM_HEADER_LEN).copy_from([0; DATAGRAM_HEADER_LEN].as_ptr());
                target.after(DATAGRAM_HEADER_LEN).copy_from(bytes.as_ptr());
            }
            engine.complete_receive(&mut None, |done| done.len = len);
        }
        self.announce(state, None);
    }
}
