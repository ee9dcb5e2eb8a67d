//! Who runs a queue pair.
//!
//! Its link is left unarmed only while both its sides [are polled](Rings::is_polled), and blocked work can count on
//! the watchdog, or on the reader's waking it. Then pollers run it, and the peer needs no system call to reach it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dat_core::provider::{Rings, Side};

use super::State;
use crate::Link;
use crate::engine::{Pass, Poll};

/// After a poll has [caught up](Link::has_caught_up) with a stream, the next waits this long for each request in flight.
/// That is less than those take to send.
const HOLD_OFF: Duration = Duration::from_nanos(20);
const LONGEST_HOLD_OFF: Duration = Duration::from_nanos(2500);

impl<L: Link> State<L> {
    /// Runs it for a consumer.
    #[inline(always)]
    pub(super) fn poll(&mut self, rings: &mut Rings) {
        self.consumer_is_absent = false;
        if self.hold_off.is_some() && self.holds_off() || !self.engine.is_plain && self.is_late() {
            return;
        }
        if self.run_for(rings, Some(Poll { may_stop: self.engine.attended })).moved {
            self.has_polled.store(self.engine.attended, Relaxed);
            if self.link.as_ref().is_some_and(L::has_caught_up) {
                self.begin_hold_off();
            }
        } else if self.ack_timer.is_due() {
            self.check_ack_timer(rings);
        }
        self.settle(rings);
    }

    /// Polls that are too rare to come here between two checks of the watchdog do not count for it.
    #[inline(never)]
    fn check_ack_timer(&mut self, rings: &Rings) {
        self.has_polled.store(self.engine.attended, Relaxed);
        if self.ack_timer.is_spent::<L>(&mut self.engine, rings) {
            self.engine.urgent = true;
            self.engine.is_plain = false;
        }
    }

    #[inline(never)]
    fn begin_hold_off(&mut self) {
        self.hold_off = Some(Instant::now() + LONGEST_HOLD_OFF.min(HOLD_OFF * self.engine.peer_in_flight));
    }

    #[inline(never)]
    fn holds_off(&mut self) -> bool {
        self.hold_off = self.hold_off.filter(|until| self.engine.attended && Instant::now() < *until);
        self.hold_off.is_some()
    }

    /// Runs it for the provider's thread.
    pub(super) fn service(&mut self, rings: &mut Rings) {
        let Some(link) = &mut self.link else { return };
        link.woken();
        self.link_armed = false;
        self.engine.attended = false;
        self.engine.is_plain = false;
        // The reader has given up waiting for this side's consumer.
        if self.engine.awaits_reader::<L>(&rings.requests) {
            self.consumer_is_absent = true;
        }
        self.serve(rings, |state, rings| {
            state.run(rings);
            state.settle(rings);
        });
    }

    pub(super) fn check_progress(&mut self, rings: &mut Rings) -> bool {
        if !self.link_armed {
            if self.engine.awaited().is_some() {
                self.engine.peer_polls.distrust(Instant::now());
            }
            self.consumer_is_absent = true;
            self.engine.attended = false;
            self.engine.is_plain = false;
            self.serve(rings, Self::settle);
        }
        self.is_watched = self.link.is_some() && !self.link_armed;
        self.is_watched
    }

    /// If the thread has to serve one-sided requests, the consumer may be polling some other queue.
    fn serve(&mut self, rings: &mut Rings, pass: impl FnOnce(&mut Self, &mut Rings)) {
        self.engine.has_served = false;
        pass(self, rings);
        if self.engine.has_served {
            rings.share_with_all_polls();
        }
    }

    #[inline(never)]
    pub(super) fn run(&mut self, rings: &mut Rings) -> Pass {
        self.run_for(rings, None)
    }

    #[inline(always)]
    fn run_for(&mut self, rings: &mut Rings, poll: Option<Poll>) -> Pass {
        let Some(link) = &mut self.link else { return Pass::default() };
        let pass = self.engine.run(link, rings, poll).unwrap_or_else(|stop| {
            self.stop(rings, *stop);
            Pass::default()
        });
        if pass.moved {
            rings.keep_polling();
        }
        // What is left has had its wake-up already, and will cause no other.
        if pass.unfinished && (self.link_armed || poll.is_none()) {
            self.link.iter_mut().for_each(L::recall);
        }
        pass
    }

    /// Restores the module's rule after any change, and flushes the link.
    #[inline(always)]
    pub(super) fn settle(&mut self, rings: &mut Rings) {
        if !self.engine.is_plain {
            self.review(rings);
        } else if let Some(link) = &mut self.link {
            link.flush(false);
        }
    }

    #[inline(never)]
    fn review(&mut self, rings: &mut Rings) {
        self.start_watchdog_if_needed();
        if !self.engine.attended || self.engine.is_blocked(&rings.requests) {
            self.apply_rule(rings);
        }
        if let Some(link) = &mut self.link {
            link.flush(std::mem::take(&mut self.engine.urgent));
        }
        self.engine.is_plain =
            self.engine.attended && self.simulation.is_none() && self.engine.has_nothing_unusual(&rings.requests);
    }

    #[inline(always)]
    pub(super) fn start_watchdog_if_needed(&mut self) {
        if std::mem::take(&mut self.engine.needs_watchdog) && !std::mem::replace(&mut self.is_watched, true) {
            self.has_polled.store(true, Relaxed);
            self.link.iter_mut().for_each(L::start_watchdog);
        }
    }

    fn apply_rule(&mut self, rings: &mut Rings) {
        let attended = !self.consumer_is_absent
            && self.engine.route.is_none()
            && !self.is_late()
            && !self.needs_thread(rings)
            && Side::BOTH.into_iter().all(|side| rings.is_polled(side));
        if attended == self.link_armed {
            self.set_armed(rings, !attended);
        }
        if let Some(newest) = self.engine.awaited()
            && self.engine.woken_through != Some(newest)
            && (self.consumer_is_absent || self.needs_thread(rings) || !rings.is_polled(Side::Requests))
            && (rings.awaits_requests() || self.engine.is_blocked(&rings.requests))
        {
            self.engine.urgent = true;
            self.engine.woken_through = Some(newest);
        }
        self.engine.urgent |= std::mem::take(&mut self.engine.found_link_full) && !(attended && L::READER_WAKES_WRITER);
        self.engine.attended = attended && self.link.is_some();
    }

    pub(super) fn has_watchdog(&self) -> bool {
        L::HAS_WATCHDOG || self.is_watched
    }

    fn needs_thread(&self, rings: &Rings) -> bool {
        !self.has_watchdog()
            && self.engine.is_blocked(&rings.requests)
            && !self.engine.awaits_reader::<L>(&rings.requests)
    }

    #[cold]
    fn set_armed(&mut self, rings: &mut Rings, armed: bool) {
        let Some(link) = &mut self.link else { return };
        link.set_armed(armed);
        self.link_armed = armed;
        self.has_polled.store(!armed, Relaxed);
        if armed {
            // Arming covers only later frames.
            self.run(rings);
        }
    }
}
