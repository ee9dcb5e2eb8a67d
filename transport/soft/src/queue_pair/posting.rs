//! What an endpoint's posts ask of its queue pair.

use std::time::Instant;

use dat_core::provider::{Bind, Rings};
use dat_core::{Error, Result};

use super::State;
use crate::Link;
use crate::engine::numbers;
use crate::keys::{Binding, Window};

/// Reading the clock takes longer than a look at the link.
const LOOKS_PER_CLOCK: u32 = 16;

impl<L: Link> State<L> {
    /// Starts all the requests that can leave, with one flush.
    #[inline(always)]
    pub(super) fn post(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        if self.engine.is_plain
            && let Some(link) = &mut self.link
            && self.engine.start_sends(link, &mut rings.requests)
        {
            link.flush(false);
            rings.keep_polling();
            return Ok(());
        }
        self.post_others(rings)
    }

    #[inline(never)]
    fn post_others(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        self.engine.is_plain = false;
        if self.datagram_nic.is_some() {
            return self.send_datagrams(rings);
        }
        // Without a link the connection has ended, and the core is about to flush these.
        if self.link.is_some() {
            if let Some(simulation) = &self.simulation {
                let posted = rings.requests.posted();
                for number in numbers(std::mem::replace(&mut self.simulated, posted), posted) {
                    simulation
                        .next_failure()
                        .inspect(|status| self.engine.plan_failure(&rings.requests, number, *status));
                }
            }
            let end = rings.requests.posted();
            self.now_or_soon(rings, move |state, rings| state.start_queued(rings, end));
        }
        Ok(())
    }

    pub(super) fn is_late(&self) -> bool {
        self.simulation.as_ref().is_some_and(|simulation| simulation.is_late())
    }

    /// Takes a step that a consumer's call has caused, when the simulated hardware would.
    pub(super) fn now_or_soon(&mut self, rings: &mut Rings, step: impl FnOnce(&mut Self, &mut Rings) + Send + 'static) {
        let Some(simulation) = self.simulation.as_ref().filter(|simulation| simulation.is_late()) else {
            return step(self, rings);
        };
        let this = self.this.clone();
        simulation.soon(Box::new(move || _ = this.upgrade().and_then(|this| this.lock.enter(step))));
    }

    /// Starts the requests before `end`.
    fn start_queued(&mut self, rings: &mut Rings, end: u32) {
        let Some(link) = &mut self.link else { return };
        // Simulated steps may come in any order.
        if end.wrapping_sub(self.engine.admitted) as i32 > 0 {
            self.engine.admit(&rings.requests, end);
        }
        if let Err(stop) = self.engine.transmit(link, rings) {
            return self.stop(rings, *stop);
        }
        self.start_watchdog_if_needed();
        // What has arrived may let blocked requests go on.
        if self.engine.is_holding() || (!self.has_watchdog() && self.engine.is_blocked(&rings.requests)) {
            self.run(rings);
        }
        if self.engine.urgent {
            self.await_poll(rings);
        }
        rings.keep_polling();
        self.settle(rings);
    }

    /// Waits briefly for a peer that seems to be polling to take the newest request, which spares waking its thread.
    fn await_poll(&mut self, rings: &mut Rings) {
        let len = rings.requests.entry(self.engine.admitted.wrapping_sub(1)).byte_len();
        if let Some(link) = self.link.as_mut().filter(|_| rings.requests.has_work())
            && let Some(limit) = link.expects_poll(len)
        {
            link.flush(false);
            self.engine.urgent = false;
            let start = Instant::now();
            let deadline = start + limit;
            let is_over = |state: &Self, rings: &Rings| !rings.requests.has_work() || state.link.is_none();
            while !is_over(self, rings) && Instant::now() < deadline {
                for _ in 0..LOOKS_PER_CLOCK {
                    if !is_over(self, rings) && self.run(rings).moved {
                        self.link.iter_mut().for_each(|link| link.flush(false));
                    }
                }
            }
            let was_polled = is_over(self, rings);
            self.engine.urgent |= !was_polled;
            if was_polled {
                self.engine.peer_polls.prove(start);
            }
            self.link.iter_mut().for_each(|link| link.note_poll(was_polled));
        }
    }

    /// Returns the new key, or 0.
    pub(super) fn add_window(&mut self, window: &Window, bind: Option<Bind<'_>>) -> u32 {
        let binding = bind.map(|Bind { address, len, access, .. }| Binding {
            user: self.engine.keys.owner(),
            key: self.engine.keys.add_window(address, len, access),
            memory: address..address + len,
        });
        let key = binding.as_ref().map_or(0, |binding| binding.key);
        *window.bound.lock() = binding;
        key
    }

    pub(super) fn use_receive(&mut self, rings: &mut Rings) {
        if self.link.is_some() {
            self.engine.is_plain = false;
            self.engine.review_rnr(rings);
            self.run(rings);
            self.settle(rings);
        }
    }
}
