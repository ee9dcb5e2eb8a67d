//! Ending a connection, or its use of one key.

use dat_core::Result;
use dat_core::provider::{End, Rings};

use super::{QueuePair, State};
use crate::Link;
use crate::engine::Stop;

/// Bounds what is read from a peer that keeps writing.
const FINAL_PASSES: usize = 64;

impl<L: Link> State<L> {
    #[cold]
    #[inline(never)]
    pub(super) fn stop(&mut self, rings: &mut Rings, stop: Stop) {
        self.stopped = true;
        self.engine.attended = false;
        self.engine.is_plain = false;
        if let Some(mut link) = self.link.take() {
            if stop.fault.is_some() {
                self.engine.answer_before_closing(&mut link, rings);
            }
            self.pending_access = self.engine.keys.zone.unfenced.add(link.close(self.engine.close_frame(stop.fault)));
        }
        // Dropping this takes a route out of its adapter's table.
        self.route_end = None;
        if let Some(sink) = self.sink.take() {
            sink.ended(stop.end);
        }
    }

    fn take_what_has_arrived(&mut self, rings: &mut Rings) {
        self.engine.is_plain = false;
        for _ in 0..FINAL_PASSES {
            if !self.run(rings).unfinished {
                break;
            }
        }
    }

    pub(super) fn revoke(&mut self, rings: &mut Rings, key: u32) {
        if self.link.is_some() && self.engine.may_be_fetched::<L>() {
            self.take_what_has_arrived(rings);
            if self.engine.is_fetched_under::<L>(&rings.requests, key) {
                let end = End::Broken("memory was freed while it was being sent".into());
                self.stop(rings, Stop { end, fault: None });
            }
            self.settle(rings);
        }
        self.engine.keys.forget(key);
        self.engine.keys.zone.unfenced.add(self.link.as_mut().and_then(|link| link.revoke(key)));
    }
}

impl<L: Link> QueuePair<L> {
    /// Stops it for good on the consumer's behalf.
    pub(crate) fn disconnect(&self) {
        let unused = self.lock.enter(|state, rings| {
            state.sink = None;
            // Work whose acknowledgement has arrived did finish, and should not be reported as flushed.
            state.engine.frozen = true;
            state.take_what_has_arrived(rings);
            state.stop(rings, Stop { end: End::Disconnected, fault: None });
            *self.pending_access.lock() = state.pending_access.take();
            state.engine.release_shared(rings)
        });
        if let Some((queue, receive)) = unused.flatten() {
            queue.restore(receive);
        }
    }

    /// Follows [`disconnect`](Self::disconnect). On success the peer reaches no memory through this connection.
    pub(crate) fn fence_peer(&self) -> Result<()> {
        let access = self.pending_access.lock().clone();
        access.map_or(Ok(()), |access| self.zone.unfenced.fence(&access))
    }
}
