//! What an endpoint's posts ask of its queue pair.

use dat_core::DtoStatus;
use dat_core::provider::{Segment, WorkId};

use super::{QueuePair, State};
use crate::engine::{Engine, Request, Stage};
use crate::shared_queue::Receive;
use crate::spans::Segments;
use crate::{Frame, Kind, Link};

impl<L: Link> QueuePair<L> {
    /// Starts a request by a short cut, and returns whether it did.
    #[inline(always)]
    pub(crate) fn post_steady(&self, start: impl FnOnce(&mut Engine, &mut L) -> bool) -> bool {
        let state = &mut *self.state.lock_habitually();
        let (true, Some(link)) = (state.steady, &mut state.link) else { return false };
        state.idle = 0;
        start(&mut state.engine, link)
    }

    pub(crate) fn post(&self, state: &mut State<L>, request: Request) {
        // Without a link the connection has ended, and the core is about to flush this.
        let Some(link) = &mut state.link else { return };
        state.engine.requests.push_back(request);
        if let Err(stop) = state.engine.transmit(link) {
            self.stop(state, *stop);
        } else if state.engine.is_holding() || (!L::HAS_WATCHDOG && state.engine.is_blocked()) {
            self.run(state, false);
        }
        self.wake_up(state);
        self.settle(state, None);
    }

    /// Queues a request that is over already, to complete in its turn.
    pub(crate) fn post_ended(&self, state: &mut State<L>, id: WorkId, result: Result<(), DtoStatus>) {
        self.post(state, Request::new(id, Frame::new(Kind::Ack, 0), &[], false, Stage::Ended(result)));
    }

    /// Queues a receive that no message is waiting for, and returns whether it did.
    #[inline(always)]
    pub(crate) fn post_spare_recv(&self, id: WorkId, segment: &Segment) -> bool {
        let state = &mut *self.state.lock_habitually();
        let spare = state.steady || !state.engine.wants_receive();
        if spare {
            state.engine.receives.push_back(Receive { id, segments: Segments::One(*segment) });
        }
        spare
    }

    pub(crate) fn post_recv(&self, id: WorkId, segments: &[Segment]) {
        let state = &mut *self.state.lock();
        state.engine.receives.push_back(Receive { id, segments: segments.into() });
        if state.engine.wants_receive() {
            self.use_receive(state);
        }
    }

    pub(super) fn use_receive(&self, state: &mut State<L>) {
        state.engine.review_rnr();
        self.run(state, false);
        self.settle(state, None);
    }
}
