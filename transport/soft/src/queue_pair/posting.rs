//! What an endpoint's posts ask of its queue pair.

use std::time::Instant;

use dat_core::DtoStatus;
use dat_core::provider::{RecvEntry, WorkId};

use super::{QueuePair, State};
use crate::engine::{Engine, Request, Stage};
use crate::shared_queue::Receive;
use crate::{Frame, Kind, Link};

/// Reading the clock takes longer than a look at the link.
const LOOKS_PER_CLOCK: u32 = 16;

impl<L: Link> QueuePair<L> {
    /// Has `queue` add requests, and then starts all that can leave, under one lock and with one flush.
    #[inline(always)]
    pub(crate) fn post(&self, state: &mut State<L>, queue: impl FnOnce(&mut Engine)) {
        // Without a link the connection has ended, and the core is about to flush these.
        let Some(link) = &mut state.link else { return };
        queue(&mut state.engine);
        if let Err(stop) = state.engine.transmit(link) {
            self.stop(state, *stop);
        } else if state.engine.urgent || state.engine.is_holding() || state.engine.is_blocked() {
            self.follow_post(state);
        }
        self.wake_up(state);
        self.settle(state, None);
    }

    /// What has arrived may let blocked requests go on, or make it needless to wake the peer.
    #[inline(never)]
    fn follow_post(&self, state: &mut State<L>) {
        if state.engine.is_holding() || (!L::HAS_WATCHDOG && state.engine.is_blocked()) {
            self.run(state);
        }
        let len = state.engine.requests.back().map_or(u32::MAX, |newest| newest.frame.len);
        if state.engine.urgent
            && let Some(link) = &mut state.link
            && let Some(limit) = link.expects_poll(len)
        {
            link.flush(false);
            state.engine.urgent = false;
            let deadline = Instant::now() + limit;
            let is_over = |state: &State<L>| state.engine.requests.is_empty() || state.link.is_none();
            while !is_over(state) && Instant::now() < deadline {
                for _ in 0..LOOKS_PER_CLOCK {
                    if !is_over(state) && self.run(state).moved {
                        state.link.iter_mut().for_each(|link| link.flush(false));
                    }
                }
            }
            let was_polled = is_over(state);
            state.engine.urgent |= !was_polled;
            state.link.iter_mut().for_each(|link| link.note_poll(was_polled));
        }
    }

    /// Queues a request that is over already, to complete in its turn.
    pub(crate) fn post_ended(&self, state: &mut State<L>, id: WorkId, result: Result<(), DtoStatus>) {
        let request = Request::new(id, Frame::new(Kind::Ack, 0), &[], false, Stage::Ended(result));
        self.post(state, |engine| engine.requests.push_back(request));
    }

    #[inline(always)]
    pub(crate) fn post_receives(&self, list: &[RecvEntry<'_>]) {
        let state = &mut *self.state.lock_biased();
        for entry in list {
            state.engine.receives.push_back(Receive { id: entry.id, segments: entry.segments.into() });
        }
        if state.engine.wants_receive() {
            self.use_receive(state);
        }
    }

    #[inline(never)]
    pub(super) fn use_receive(&self, state: &mut State<L>) {
        state.engine.review_rnr();
        self.run(state);
        self.settle(state, None);
    }
}
