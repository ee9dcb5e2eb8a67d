//! What a completion queue asks of its queue pairs.

use dat_core::provider::Completions;

use super::{QueuePair, State};
use crate::Link;
use crate::completion_queue::CqHandle;
use crate::engine::{Engine, RECEIVES, REQUESTS, Steady};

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
        let state = &mut *self.state.lock_habitually();
        state.polled = true;
        if state.steady
            && let Some(link) = &mut state.link
        {
            // A look would take a cache line from a peer that is about to answer. Every other poll must look, though.
            state.spared_link = hand_over(&mut state.engine, polling, out) && !state.spared_link;
            if state.spared_link {
                return true;
            }
            match state.engine.poll_steady(link, out, polling, state.idle) {
                Steady::Moved => {
                    state.idle = 0;
                    return true;
                }
                Steady::Idle if state.idle < idle_limit => {
                    state.idle += 1;
                    if state.ack_timer.is_spent::<L>(&mut state.engine) {
                        link.flush(true);
                    }
                    return true;
                }
                _ => {}
            }
        }
        self.poll_in_general(state, slot, out, idle_limit)
    }

    #[inline(never)]
    fn poll_in_general(
        &self,
        state: &mut State<L>,
        slot: &CqHandle<L>,
        out: &mut Completions,
        idle_limit: u32,
    ) -> bool {
        (state.unpolled, state.idle) = (false, state.idle.saturating_add(1));
        self.run(state, true);
        state.engine.urgent |= state.ack_timer.is_spent::<L>(&mut state.engine);
        self.settle(state, Some(slot));
        hand_over(&mut state.engine, [self.feeds(0, slot), self.feeds(1, slot)], out);
        let stays = state.idle <= idle_limit && state.link.is_some();
        if !stays {
            self.leave(state, slot);
        }
        stays
    }

    /// Settles it for a completion queue that has been armed, and returns whether it stays listed there.
    pub(crate) fn arm(&self, slot: &CqHandle<L>, idle_limit: u32) -> bool {
        let state = &mut *self.state.lock();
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
    fn leave(&self, state: &mut State<L>, slot: &CqHandle<L>) {
        self.mark(state, slot, false);
        self.settle(state, None);
    }
}
