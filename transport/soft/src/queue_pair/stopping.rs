//! Ending a connection, or its use of one key.

use std::sync::Arc;

use dat_core::Result;
use dat_core::provider::End;

use super::{QueuePair, State};
use crate::engine::{Engine, Stop};
use crate::{Link, PendingAccess};

/// Bounds what is read from a peer that keeps writing.
const FINAL_PASSES: usize = 64;

/// Leaves the peer's copy with the zone, where every later revocation finds it.
fn record_access(engine: &Engine, link: &mut impl Link) -> Option<Arc<dyn PendingAccess>> {
    link.pending_access().inspect(|access| engine.keys.zone.unfenced.add(access.clone()))
}

impl<L: Link> QueuePair<L> {
    #[cold]
    #[inline(never)]
    pub(super) fn stop(&self, state: &mut State<L>, stop: Stop) {
        (state.stopped, state.attended) = (true, false);
        if let Some(mut link) = state.link.take() {
            if stop.fault.is_some() {
                state.engine.answer_before_closing(&mut link);
            }
            if !link.close(state.engine.close_frame(stop.fault)) {
                state.pending_access = record_access(&state.engine, &mut link);
            }
        }
        // Dropping this takes a route out of its adapter's table.
        state.engine.delivery = None;
        if let Some(sink) = state.sink.take() {
            sink.ended(stop.end);
        }
    }

    fn take_what_has_arrived(&self, state: &mut State<L>) {
        for _ in 0..FINAL_PASSES {
            if !self.run(state).unfinished {
                break;
            }
        }
    }

    /// Stops it for good on the consumer's behalf.
    pub(crate) fn disconnect(&self) {
        let mut state = self.state.lock();
        state.sink = None;
        // Work whose acknowledgement has arrived did finish, and should not be reported as flushed.
        state.engine.frozen = true;
        self.take_what_has_arrived(&mut state);
        self.stop(&mut state, Stop { end: End::Disconnected, fault: None });
        self.announce(&mut state, None);
        let unused = state.engine.release_shared();
        state.engine.discard_work();
        drop(state);
        if let Some((queue, receive)) = unused {
            queue.restore(receive);
        }
    }

    /// Follows [`disconnect`](Self::disconnect). On success the peer reaches no memory through this connection.
    pub(crate) fn fence_peer(&self) -> Result<()> {
        let state = self.state.lock();
        let (zone, access) = (state.engine.keys.zone.clone(), state.pending_access.clone());
        drop(state);
        access.map_or(Ok(()), |access| zone.unfenced.fence(&access))
    }

    pub(super) fn revoke(&self, state: &mut State<L>, key: u32) {
        if state.link.is_some() && state.engine.may_be_fetched::<L>() {
            self.take_what_has_arrived(state);
            if state.engine.is_fetched_under::<L>(key) {
                let end = End::Broken("memory was freed while it was being sent".into());
                self.stop(state, Stop { end, fault: None });
            }
            self.settle(state, None);
        }
        state.engine.keys.forget(key);
        if let Some(link) = &mut state.link
            && !link.revoke(key)
        {
            record_access(&state.engine, link);
        }
    }
}
