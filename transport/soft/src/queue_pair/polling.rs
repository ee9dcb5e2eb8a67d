//! What a completion queue asks of its queue pairs.

use std::time::{Duration, Instant};

use dat_core::provider::Completions;

use super::{QueuePair, State};
use crate::Link;
use crate::completion_queue::CqHandle;
use crate::engine::{Engine, Poll, RECEIVES, REQUESTS};

/// After a poll has [caught up](Link::has_caught_up) with a stream, the next waits this long for each request in flight.
/// That is less than those take to send.
const HOLD_OFF: Duration = Duration::from_nanos(20);
const LONGEST_HOLD_OFF: Duration = Duration::from_nanos(2500);

/// Moves the completions of the sides that are being polled, and returns whether there were any.
#[inline(always)]
fn hand_over(engine: &mut Engine, polling: [bool; 2], out: &mut Completions) -> bool {
    let [requests, receives] = &mut engine.done;
    (polling[REQUESTS] && out.append(requests)) | (polling[RECEIVES] && out.append(receives))
}

impl<L: Link> QueuePair<L> {
    /// Runs it for a poll of `slot`, where the sides that it is `polling` complete. Returns whether it stays listed there.
    #[inline(always)]
    pub(crate) fn poll(&self, slot: &CqHandle<L>, polling: [bool; 2], out: &mut Completions, idle_limit: u32) -> bool {
        let state = &mut *self.state.lock();
        (state.polled, state.unpolled) = (true, false);
        // A look would take a cache line from a peer that is about to answer. Every other poll must look, though.
        state.spared_link = hand_over(&mut state.engine, polling, out) && state.attended && !state.spared_link;
        if state.spared_link || state.hold_off.is_some_and(|until| state.attended && Instant::now() < until) {
            return true;
        }
        let mut poll = Poll { out, sides: polling, idle: state.idle, may_stop: state.attended, has_found: false };
        (state.idle, state.hold_off) = (state.idle.saturating_add(1), None);
        if !self.run_for(state, Some(&mut poll)).moved {
            state.engine.urgent |= state.ack_timer.is_spent::<L>(&mut state.engine);
        } else if state.link.as_ref().is_some_and(L::has_caught_up) {
            state.hold_off = Some(Instant::now() + LONGEST_HOLD_OFF.min(HOLD_OFF * state.engine.peer_in_flight));
        }
        self.settle(state, Some(slot));
        hand_over(&mut state.engine, polling, out);
        let stays = state.idle <= idle_limit && state.link.is_some();
        if !stays {
            self.leave(state, slot);
        }
        stays
    }

    /// Settles it for a completion queue that has been armed, and returns whether it stays listed there.
    pub(crate) fn arm(&self, slot: &CqHandle<L>, idle_limit: u32) -> bool {
        let state = &mut *self.state.lock();
        state.attended = false;
        self.settle(state, Some(slot));
        let waiting = (0..2).any(|side| self.feeds(side, slot) && !state.engine.done[side].is_empty());
        let stays = waiting || state.idle <= idle_limit;
        if !stays {
            self.leave(state, slot);
        }
        stays
    }

    /// Gives up its entry in a list. If arming the link then finds work, it joins the list anew.
    #[cold]
    #[inline(never)]
    fn leave(&self, state: &mut State<L>, slot: &CqHandle<L>) {
        self.mark(state, slot, false);
        self.settle(state, None);
    }
}
