//! Moving finished work into the queue itself, for a consumer that is not polling, and knowing when there is such a one.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::Ordering::SeqCst;

use super::{QueueCore, State};
use crate::endpoint::PathLock;
use crate::provider::Side;

impl QueueCore {
    /// Follows the first completion after [arming](Self::arm).
    pub(super) fn on_notified(&self) {
        let mut state = self.lock();
        self.armed.store(false, SeqCst);
        state.is_armed = false;
        // A device may need its queue read for its own sake, even while there is no room for events.
        while state.sources.poll_device() {}
        self.harvest_and_announce(&mut state);
        if !state.is_polled_by_notifier && state.waiter.is_none() {
            state.is_polled_by_notifier = state.notifier.as_ref().is_some_and(|notifier| notifier.adopt(&self.this));
        }
        self.watch(&mut state);
    }

    /// Has it armed for its notifier again.
    pub fn arm_for_notifier(&self) {
        let mut state = self.lock();
        state.is_polled_by_notifier = false;
        self.watch(&mut state);
    }

    /// Comes before a change to its notifier, which what has finished by now must still trigger.
    pub(super) fn leave_notifier_polls(&self, state: &mut State) {
        if std::mem::take(&mut state.is_polled_by_notifier) {
            self.harvest_and_announce(state);
        }
    }

    /// Counts a graceful disconnect in or out.
    pub fn set_draining(&self, draining: bool) {
        let mut state = self.lock();
        state.sources.draining = state.sources.draining.saturating_add_signed(if draining { 1 } else { -1 });
        self.watch(&mut state);
    }

    /// Harvests for its notifier, or for a post that found its ring full, perhaps of suppressed work that has finished.
    pub fn reap(&self) {
        self.harvest_and_announce(&mut self.lock());
    }

    /// Empties the device's queue into the rings, since closing an endpoint may purge its entries.
    pub fn collect(&self) {
        let sources = &mut self.lock().sources;
        while sources.poll_device() {}
    }

    /// Moves all of an endpoint's rings into this queue, past its capacity if need be: first what finished, then the rest as
    /// flushed. The buffers of the rest are withheld unless the provider has `released` them.
    pub fn flush(&self, path: &PathLock, sides: &[Side], released: bool) {
        let state = &mut *self.lock();
        while state.sources.poll_device() {}
        let before = state.events.len();
        path.lock().flush(sides, released, &mut |event| state.events.push_back(event));
        state.longest_flush = state.longest_flush.max(state.events.len());
        if state.events.len() > before {
            self.announce(state);
        }
        self.watch(state);
    }

    /// Queues completions as events while there is room, and returns whether it queued any.
    pub(super) fn harvest(&self, state: &mut State) -> bool {
        self.harvest_up_to(state.capacity, state)
    }

    fn harvest_up_to(&self, len: usize, State { events, sources, .. }: &mut State) -> bool {
        let before = events.len();
        if before < len {
            _ = self.retire(sources, |event| {
                events.push_back(event);
                if events.len() < len { Continue(()) } else { Break(()) }
            });
        }
        events.len() > before
    }

    /// Puts what has finished ahead of a software event, which it would otherwise wait behind for as long as those keep
    /// coming. It leaves half the queue for them, since they cannot wait for room.
    pub(super) fn harvest_before_software(&self) {
        let state = &mut *self.lock();
        self.harvest_and_announce_up_to(state.capacity / 2, state);
    }

    pub(super) fn harvest_and_announce(&self, state: &mut State) {
        self.harvest_and_announce_up_to(state.capacity, state);
    }

    fn harvest_and_announce_up_to(&self, len: usize, state: &mut State) {
        let before = state.events.len();
        while self.harvest_up_to(len, state) {}
        if state.events.len() > before {
            self.announce(state);
        }
    }

    /// Keeps the queue armed exactly while someone who is not polling needs its completions.
    #[inline]
    pub(super) fn watch(&self, state: &mut State) {
        if state.is_armed != Self::is_watched(state) {
            self.rearm(state);
        }
    }

    #[inline]
    fn is_watched(state: &State) -> bool {
        let listening = match &state.waiter {
            Some(waiter) => waiter.asleep && state.events.len() < waiter.threshold,
            None => state.notifier.is_some() && !state.disabled && !state.is_polled_by_notifier,
        };
        // A full queue is watched again when an event leaves it.
        (listening || !state.tasks.is_empty() || state.sources.draining > 0) && !state.is_full()
    }

    #[cold]
    fn rearm(&self, state: &mut State) {
        state.is_armed = !state.is_armed;
        if state.is_armed {
            self.arm(&mut state.sources);
            // Arming covers only later completions. One that landed just before it would never be announced.
            self.harvest_and_announce(state);
            // If that filled the queue, it must be seen as unarmed when there is room again.
            self.watch(state);
        } else {
            self.armed.store(false, SeqCst);
            state.sources.disarm();
        }
    }
}
