//! An engine with its link and its completion queues, and the rule for who runs it.
//!
//! The link is left unarmed only while the queue pair is listed in all its completion queues, none of those is armed,
//! and no work is blocked but for sends that the reader will wake it for. Then pollers run it, and the peer needs no system call to reach it.

mod ack_timer;
mod datagrams;
mod polling;
mod posting;
mod stopping;

use std::sync::{Arc, Weak};
use std::time::Instant;

use ack_timer::AckTimer;
use dat_core::provider::{ConnSink, End};
use parking_lot::Mutex;

use crate::completion_queue::{CqHandle, Listed};
use crate::engine::{Engine, Pass, Poll, REQUESTS, Stop};
use crate::keys::{Dependant, KeyCache, Keys};
use crate::{Link, PendingAccess};

/// One side of a connection, a datagram endpoint, or the route that datagrams take to one peer.
pub struct QueuePair<L> {
    number: u32,
    datagram: bool,
    /// For requests and receives. One queue that serves both is in both places.
    queues: [Option<Arc<CqHandle<L>>>; 2],
    pub(crate) state: Mutex<State<L>>,
    this: Weak<Self>,
}

pub(crate) struct State<L> {
    pub engine: Engine,
    link: Option<L>,
    /// The copy that the peer was making when the link closed.
    pending_access: Option<Arc<dyn PendingAccess>>,
    pub sink: Option<ConnSink>,
    stopped: bool,
    listed: [bool; 2],
    link_armed: bool,
    /// Whether the module's rule left the link to pollers when it was last applied. Of the rule's conditions, only
    /// blocked work can arise without its being applied again.
    attended: bool,
    /// Polls since anything happened.
    idle: u32,
    polled: bool,
    /// The last poll had completions waiting, and left the link alone.
    spared_link: bool,
    /// Until when polls leave the link alone, to let a streaming peer get ahead.
    hold_off: Option<Instant>,
    /// The consumer was found to have stopped polling.
    unpolled: bool,
    ack_timer: AckTimer,
}

impl<L: Link> QueuePair<L> {
    pub(crate) fn new(
        number: u32,
        zone: Arc<Keys>,
        queues: [Option<Arc<CqHandle<L>>>; 2],
        datagram: bool,
        set_up: impl FnOnce(&mut Engine, Weak<dyn Dependant>),
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let mut engine = Engine::new(KeyCache::new(zone, number, this.clone()));
            set_up(&mut engine, this.clone());
            let state = State {
                engine,
                link: None,
                pending_access: None,
                sink: None,
                stopped: false,
                listed: [false; 2],
                link_armed: false,
                attended: false,
                idle: 0,
                polled: false,
                spared_link: false,
                hold_off: None,
                unpolled: false,
                ack_timer: AckTimer::default(),
            };
            Self { number, datagram, queues, state: Mutex::new(state), this: this.clone() }
        })
    }

    /// Its number on its adapter.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Whether it is a datagram endpoint, which never has a link of its own.
    pub fn is_datagram(&self) -> bool {
        self.datagram
    }

    /// Whether it has been disconnected, or its connection has ended.
    pub fn is_stopped(&self) -> bool {
        self.state.lock().stopped
    }

    /// Gives it its link, and reports the connection established before anything can arrive on it. If it has been
    /// disconnected meanwhile, it closes the link.
    pub fn start(&self, mut link: L, sink: Option<ConnSink>, private_data: &[u8]) {
        let state = &mut *self.state.lock();
        if state.stopped {
            link.close(state.engine.close_frame(None));
            return;
        }
        sink.iter().for_each(|sink| sink.established(private_data));
        (state.link, state.sink) = (Some(link), sink);
        self.settle(state, None);
    }

    /// Runs it from the provider's thread, because its link is ready.
    pub fn service(&self) {
        let state = &mut *self.state.lock();
        let Some(link) = &mut state.link else { return };
        link.woken();
        (state.link_armed, state.attended) = (false, false);
        // The reader has given up waiting for this side's consumer.
        state.unpolled |= state.engine.awaits_reader::<L>();
        self.run(state);
        self.settle(state, None);
    }

    /// Passes the time to its link, and runs it if the link asks.
    pub fn tick(&self, now: Instant) {
        let mut state = self.state.lock();
        let due = state.link.as_mut().is_some_and(|link| link.tick(now)) | state.engine.refuse_held();
        let stalled = state.engine.stalls_shared_queue().then(|| {
            state.engine.refuse_stalled();
            state.engine.release_shared()
        });
        drop(state);
        let due = due || stalled.is_some();
        if let Some((queue, receive)) = stalled.flatten() {
            queue.restore(receive);
        }
        if due {
            self.service();
        }
    }

    /// For links whose peer cannot wake them while they are unarmed: arms the link if no poll has come since the last
    /// check. Returns whether it is still unarmed, and so needs another.
    pub fn check_progress(&self) -> bool {
        // A lock that is held shows a consumer at work, and waiting for it would only slow that consumer.
        let Some(mut state) = self.state.try_lock() else { return true };
        if !std::mem::take(&mut state.polled) {
            (state.unpolled, state.attended) = (true, false);
            self.settle(&mut state, None);
        }
        state.link.is_some() && !state.link_armed
    }

    /// Ends the connection from outside, as a fault of the transport would.
    pub fn abort(&self, end: End) {
        let state = &mut *self.state.lock();
        self.stop(state, Stop { end, fault: None });
        self.settle(state, None);
    }

    #[inline(never)]
    fn run(&self, state: &mut State<L>) -> Pass {
        self.run_for(state, None)
    }

    #[inline(always)]
    fn run_for(&self, state: &mut State<L>, poll: Option<&mut Poll<'_>>) -> Pass {
        let is_poll = poll.is_some();
        let Some(link) = &mut state.link else { return Pass::default() };
        let pass = state.engine.run(link, poll).unwrap_or_else(|stop| {
            self.stop(state, *stop);
            Pass::default()
        });
        if pass.moved {
            self.wake_up(state);
        }
        // What is left has had its wake-up already, and will cause no other.
        if pass.unfinished && (state.link_armed || !is_poll) {
            state.link.iter_mut().for_each(L::recall);
        }
        pass
    }

    /// Lists it in all its completion queues.
    #[inline(always)]
    fn wake_up(&self, state: &mut State<L>) {
        state.idle = 0;
        if state.listed != [true; 2] && !state.stopped {
            (0..2).for_each(|side| self.list(state, side));
        }
    }

    #[cold]
    fn list(&self, state: &mut State<L>, side: usize) {
        match (&self.queues[side], self.this.upgrade()) {
            (Some(slot), Some(this)) if !state.listed[side] => {
                self.mark(state, slot, true);
                slot.list(Listed { polling: [0, 1].map(|side| self.feeds(side, slot)), pair: this });
            }
            _ => state.listed[side] = true,
        }
    }

    #[inline]
    fn feeds(&self, side: usize, slot: &CqHandle<L>) -> bool {
        self.queues[side].as_deref().is_some_and(|own| std::ptr::eq(own, slot))
    }

    fn mark(&self, state: &mut State<L>, slot: &CqHandle<L>, listed: bool) {
        (0..2).filter(|side| self.feeds(*side, slot)).for_each(|side| state.listed[side] = listed);
        state.attended = false;
    }

    #[inline]
    fn is_polled(&self, state: &State<L>, side: usize) -> bool {
        self.queues[side].as_ref().is_none_or(|slot| state.listed[side] && !slot.is_armed())
    }

    /// Tells the completion queues of completions, but for the one that is being `polled`.
    #[inline]
    fn announce(&self, state: &mut State<L>, polled: Option<&CqHandle<L>>) {
        for side in 0..2 {
            if let Some(slot) = &self.queues[side]
                && !state.engine.done[side].is_empty()
                && !polled.is_some_and(|polled| self.feeds(side, polled))
            {
                if !state.listed[side] {
                    self.list(state, side);
                }
                slot.notify();
            }
        }
    }

    /// Restores the module's rule after any change, and flushes the link.
    #[inline(always)]
    fn settle(&self, state: &mut State<L>, polled: Option<&CqHandle<L>>) {
        if !state.attended || state.engine.is_blocked() {
            self.apply_rule(state, polled);
        }
        if let Some(link) = &mut state.link {
            link.flush(std::mem::take(&mut state.engine.urgent));
        }
    }

    #[inline(never)]
    fn apply_rule(&self, state: &mut State<L>, polled: Option<&CqHandle<L>>) {
        self.announce(state, polled);
        let needs_thread = |engine: &Engine| engine.is_blocked() && !engine.awaits_reader::<L>();
        let attended = !state.unpolled
            && state.engine.delivery.is_none()
            && (L::HAS_WATCHDOG || !needs_thread(&state.engine))
            && (0..2).all(|side| self.is_polled(state, side));
        if attended == state.link_armed {
            self.set_armed(state, !attended, polled);
        }
        if let Some(newest) = state.engine.awaited()
            && state.engine.woken_through != Some(newest)
            && (state.unpolled || needs_thread(&state.engine) || !self.is_polled(state, REQUESTS))
        {
            (state.engine.urgent, state.engine.woken_through) = (true, Some(newest));
        }
        state.engine.urgent |=
            std::mem::take(&mut state.engine.found_link_full) && !(attended && L::READER_WAKES_WRITER);
        state.attended = attended && state.link.is_some();
    }

    #[cold]
    fn set_armed(&self, state: &mut State<L>, armed: bool, polled: Option<&CqHandle<L>>) {
        let Some(link) = &mut state.link else { return };
        link.set_armed(armed);
        state.link_armed = armed;
        if armed {
            // Arming covers only later frames.
            self.run(state);
            self.announce(state, polled);
        }
    }

    pub(crate) fn dependant(&self) -> Weak<dyn Dependant> {
        self.this.clone()
    }
}

impl<L: Link> Dependant for QueuePair<L> {
    fn forget(&self, key: u32) {
        self.revoke(&mut self.state.lock(), key);
    }

    fn receive_posted(&self) {
        let state = &mut *self.state.lock();
        state.engine.shared.iter_mut().for_each(|shared| shared.waiting = false);
        if state.link.is_some() {
            self.use_receive(state);
        }
    }
}
