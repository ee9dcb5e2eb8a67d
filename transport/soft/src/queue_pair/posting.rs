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
    /// Has `add` post requests, and then starts all that can leave, under one lock and with one flush.
    #[inline(always)]
    pub(crate) fn post(&self, state: &mut State<L>, add: impl FnOnce(&mut Engine, &mut L)) {
        // Without a link the connection has ended, and the core is about to flush these.
        let Some(link) = &mut state.link else { return };
        add(&mut state.engine, link);
        state.idle = 0;
        if state.attended && !state.engine.is_holding() && !state.engine.is_blocked() {
            link.flush(false);
        } else {
            self.start_queued(state);
        }
    }

    #[inline(never)]
    fn start_queued(&self, state: &mut State<L>) {
        if let Some(Err(stop)) = state.link.as_mut().map(|link| state.engine.transmit(link)) {
            self.stop(state, *stop);
        }
        // What has arrived may let blocked requests go on.
        if state.engine.is_holding() || (!L::HAS_WATCHDOG && state.engine.is_blocked()) {
            self.run(state);
        }
        if state.engine.urgent {
            self.await_poll(state);
        }
        self.wake_up(state);
        self.settle(state, None);
    }

    /// Waits briefly for a peer that seems to be polling to take the newest request, which spares waking its thread.
    fn await_poll(&self, state: &mut State<L>) {
        let len = state.engine.requests.back().map_or(u32::MAX, |newest| newest.frame.len);
        if let Some(link) = &mut state.link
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
        self.post(state, |engine, _| engine.queue(request));
    }

    #[inline(always)]
    pub(crate) fn post_receives(&self, list: &[RecvEntry<'_>]) {
        let state = &mut *self.state.lock();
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
