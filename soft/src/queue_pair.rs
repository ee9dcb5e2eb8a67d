//! An engine with its link and its completion queues, and the rule for who runs it.
//!
//! The link is left unarmed only while the queue pair is listed in all its completion queues, none of those is armed,
//! and no work is blocked. Then pollers run it, and the peer needs no system call to reach it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::provider::{Completions, ConnSink, End, Segment, WorkId};
use dat_core::{DATAGRAM_HEADER_LEN, DtoStatus, Work};
use parking_lot::Mutex;

use crate::completion_queue::Mailslot;
use crate::engine::{Engine, Pass, REQUESTS, Request, Stage, Steady, Stop};
use crate::keys::{Dependant, KeyRing, Keys};
use crate::shared_queue::{Receive, own};
use crate::spans::Spans;
use crate::{Frame, Kind, Link};

/// The datagrams that may wait for room in a link. Past that they are dropped, as on any fabric.
const MAX_WAITING_DATAGRAMS: usize = 4096;

/// One side of a connection, a datagram endpoint, or the route that datagrams take to one peer.
pub struct QueuePair<L> {
    number: u32,
    datagram: bool,
    /// For requests and receives. One queue that serves both is in both places.
    queues: [Option<Arc<Mailslot<L>>>; 2],
    pub(crate) state: Mutex<State<L>>,
    this: Weak<Self>,
}

pub(crate) struct State<L> {
    pub engine: Engine,
    link: Option<L>,
    /// A closed link whose peer was still using a grant.
    stuck_link: Option<L>,
    pub sink: Option<ConnSink>,
    stopped: bool,
    listed: [bool; 2],
    link_armed: bool,
    /// The link is unarmed and the engine steady, so that a short cut needs no settling.
    steady: bool,
    /// Polls since anything happened.
    idle: u32,
    polled: bool,
    /// The consumer was found to have stopped polling.
    neglected: bool,
    patience: Patience,
}

/// Decides when a requester stops waiting for the peer's consumer to poll, and wakes the peer's thread.
#[derive(Default)]
struct Patience {
    /// The oldest unacknowledged request when the wait began.
    oldest: u32,
    polls: u32,
    since: Option<Instant>,
    /// The requests below this number have had their wake-up.
    urged: Option<u32>,
}

impl Patience {
    /// Counts a poll, and returns whether the peer should now be woken.
    #[inline]
    fn is_spent<L: Link>(&mut self, engine: &Engine) -> bool {
        let Some((oldest, newest)) = engine.awaited().filter(|(_, newest)| self.urged != Some(*newest)) else {
            return false;
        };
        if oldest != self.oldest {
            (self.oldest, self.polls, self.since) = (oldest, 0, None);
        }
        self.polls = self.polls.wrapping_add(1);
        // Reading the clock at growing intervals serves a consumer that polls seldom, and costs a spinning one little.
        let looks = matches!(self.polls, 2 | 4 | 16) || self.polls.is_multiple_of(64);
        let spent = L::PATIENCE.is_zero() || (looks && self.has_waited(L::PATIENCE, engine));
        if spent {
            (self.urged, self.polls, self.since) = (Some(newest), 0, None);
        }
        spent
    }

    #[cold]
    fn has_waited(&mut self, patience: Duration, engine: &Engine) -> bool {
        // The peer may be busy copying the oldest request, at no less than 4 bytes a nanosecond.
        let copying = Duration::from_nanos(engine.requests.front().map_or(0, |first| first.frame.len / 4).into());
        let now = Instant::now();
        now - *self.since.get_or_insert(now) >= patience + copying
    }
}

/// Moves the completions of the sides that are being polled.
#[inline(always)]
fn hand_over(engine: &mut Engine, polling: [bool; 2], out: &mut Completions) {
    for (done, polled) in engine.done.iter_mut().zip(polling) {
        if polled {
            out.append(done);
        }
    }
}

impl<L: Link> QueuePair<L> {
    pub(crate) fn new(
        number: u32,
        zone: Arc<Keys>,
        queues: [Option<Arc<Mailslot<L>>>; 2],
        datagram: bool,
        set_up: impl FnOnce(&mut Engine, Weak<dyn Dependant>),
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let mut engine = Engine::new(KeyRing::new(zone, number, this.clone()));
            set_up(&mut engine, this.clone());
            let state = State {
                engine,
                link: None,
                stuck_link: None,
                sink: None,
                stopped: false,
                listed: [false; 2],
                link_armed: false,
                steady: false,
                idle: 0,
                polled: false,
                neglected: false,
                patience: Patience::default(),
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
            link.close(state.engine.farewell(None));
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
        state.link_armed = false;
        self.run(state, false);
        self.settle(state, None);
    }

    /// Passes the time to its link, and runs it if the link asks.
    pub fn tick(&self, now: Instant) {
        let due = self.state.lock().link.as_mut().is_some_and(|link| link.tick(now));
        if due {
            self.service();
        }
    }

    /// For links whose peer cannot wake them while they are unarmed: arms the link if no poll has come since the last
    /// audit. Returns whether it is still unarmed, and so needs another.
    pub fn audit(&self) -> bool {
        // A lock that is held shows a consumer at work, and waiting for it would only slow that consumer.
        let Some(mut state) = self.state.try_lock() else { return true };
        if !std::mem::take(&mut state.polled) {
            state.neglected = true;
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

    #[inline]
    fn run(&self, state: &mut State<L>, polling: bool) -> Pass {
        let Some(link) = &mut state.link else { return Pass::default() };
        let pass = state.engine.run(link, polling).unwrap_or_else(|stop| {
            self.stop(state, *stop);
            Pass::default()
        });
        if pass.moved {
            self.wake_up(state);
        }
        // What is left has had its wake-up already, and will cause no other.
        if pass.unfinished && (state.link_armed || !polling) {
            state.link.iter_mut().for_each(L::recall);
        }
        pass
    }

    /// Lists it in all its completion queues.
    #[inline]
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
                slot.list(this);
            }
            _ => state.listed[side] = true,
        }
    }

    #[inline]
    fn feeds(&self, side: usize, slot: &Mailslot<L>) -> bool {
        self.queues[side].as_deref().is_some_and(|own| std::ptr::eq(own, slot))
    }

    fn mark(&self, state: &mut State<L>, slot: &Mailslot<L>, listed: bool) {
        (0..2).filter(|side| self.feeds(*side, slot)).for_each(|side| state.listed[side] = listed);
    }

    #[inline]
    fn is_polled(&self, state: &State<L>, side: usize) -> bool {
        self.queues[side].as_ref().is_none_or(|slot| state.listed[side] && !slot.is_armed())
    }

    /// Tells the completion queues of completions, but for the one that is being `polled`.
    #[inline]
    fn announce(&self, state: &mut State<L>, polled: Option<&Mailslot<L>>) {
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
    #[inline]
    fn settle(&self, state: &mut State<L>, polled: Option<&Mailslot<L>>) {
        self.announce(state, polled);
        let attended = !state.neglected
            && state.engine.delivery.is_none()
            && (L::AUDITED || !state.engine.is_blocked())
            && (0..2).all(|side| self.is_polled(state, side));
        if attended == state.link_armed {
            self.set_armed(state, !attended, polled);
        }
        if let Some((_, newest)) = state.engine.awaited()
            && state.patience.urged != Some(newest)
            && (state.neglected || state.engine.is_blocked() || !self.is_polled(state, REQUESTS))
        {
            (state.engine.urgent, state.patience.urged) = (true, Some(newest));
        }
        if let Some(link) = &mut state.link {
            link.flush(std::mem::take(&mut state.engine.urgent));
        }
        // Arming a completion queue settles each of its queue pairs again, and so ends this.
        state.steady = attended && state.link.is_some() && state.engine.is_steady();
    }

    #[cold]
    fn set_armed(&self, state: &mut State<L>, armed: bool, polled: Option<&Mailslot<L>>) {
        let Some(link) = &mut state.link else { return };
        link.set_armed(armed);
        state.link_armed = armed;
        if armed {
            // Arming covers only later frames.
            self.run(state, false);
            self.announce(state, polled);
        }
    }

    #[cold]
    fn stop(&self, state: &mut State<L>, stop: Stop) {
        (state.stopped, state.steady) = (true, false);
        if let Some(mut link) = state.link.take() {
            if stop.fault.is_some() {
                state.engine.answer_before_closing(&mut link);
            }
            if !link.close(state.engine.farewell(stop.fault)) {
                state.stuck_link = Some(link);
            }
        }
        if let Some(sink) = state.sink.take() {
            sink.ended(stop.end);
        }
    }

    /// Runs it for a poll of `slot`, and returns whether it stays listed there.
    #[inline(always)]
    pub(crate) fn poll(&self, slot: &Mailslot<L>, out: &mut Completions, idle_limit: u32) -> bool {
        let state = &mut *self.state.lock();
        let polling = [self.feeds(0, slot), self.feeds(1, slot)];
        state.polled = true;
        state.idle = state.idle.saturating_add(1);
        if state.steady
            && let Some(link) = &mut state.link
        {
            hand_over(&mut state.engine, polling, out);
            match state.engine.poll_steady(link, out, polling) {
                Steady::Moved => {
                    state.idle = 0;
                    return true;
                }
                Steady::Idle if state.idle <= idle_limit => {
                    if state.patience.is_spent::<L>(&state.engine) {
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
        slot: &Mailslot<L>,
        out: &mut Completions,
        idle_limit: u32,
    ) -> bool {
        state.neglected = false;
        self.run(state, true);
        state.engine.urgent |= state.patience.is_spent::<L>(&state.engine);
        self.settle(state, Some(slot));
        hand_over(&mut state.engine, [self.feeds(0, slot), self.feeds(1, slot)], out);
        let stays = state.idle <= idle_limit && state.link.is_some();
        if !stays {
            self.leave(state, slot);
        }
        stays
    }

    /// Settles it for a completion queue that has been armed, and returns whether it stays listed there.
    pub(crate) fn arm(&self, slot: &Mailslot<L>, idle_limit: u32) -> bool {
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
    fn leave(&self, state: &mut State<L>, slot: &Mailslot<L>) {
        self.mark(state, slot, false);
        self.settle(state, None);
    }

    /// Starts a request by the short cut, and returns whether it did.
    #[inline(always)]
    pub(crate) fn post_steady(&self, state: &mut State<L>, id: WorkId, work: &Work, segments: &[Segment]) -> bool {
        let (true, Some(link), Ok(segments)) = (state.steady, &mut state.link, segments.try_into()) else {
            return false;
        };
        state.idle = 0;
        state.engine.post_steady(link, id, work, segments)
    }

    #[inline(never)]
    pub(crate) fn post(&self, state: &mut State<L>, request: Request) {
        // Without a link the connection has ended, and the core is about to flush this.
        let Some(link) = &mut state.link else { return };
        state.engine.requests.push_back(request);
        if let Err(stop) = state.engine.transmit(link) {
            self.stop(state, *stop);
        } else if state.engine.is_holding() || state.engine.is_blocked() {
            self.run(state, false);
        }
        self.wake_up(state);
        self.settle(state, None);
    }

    /// Queues a request that is over already, to complete in its turn.
    pub(crate) fn post_ended(&self, state: &mut State<L>, id: WorkId, result: Result<(), DtoStatus>) {
        let frame = Frame::new(Kind::Ack, 0);
        self.post(state, Request { id, frame, segments: own(&[]), fenced: false, stage: Stage::Ended(result) });
    }

    #[inline]
    pub(crate) fn post_recv(&self, id: WorkId, segments: &[Segment]) {
        let state = &mut *self.state.lock();
        state.engine.receives.push_back(Receive { id, segments: own(segments) });
        if !state.steady && state.engine.wants_receive() {
            self.use_receive(state);
        }
    }

    #[inline(never)]
    fn use_receive(&self, state: &mut State<L>) {
        state.engine.reconsider_refusal();
        self.run(state, false);
        self.settle(state, None);
    }

    /// Copies a datagram out of its segments and completes it, or fails it.
    pub(crate) fn take_datagram(
        &self,
        id: WorkId,
        segments: &[Segment],
        injected: Option<DtoStatus>,
    ) -> Option<Vec<u8>> {
        let state = &mut *self.state.lock();
        let allowed = state.engine.keys.allows_local(segments, dat_core::Access::empty());
        let result = injected.or((!allowed).then_some(DtoStatus::LocalProtection)).map_or(Ok(()), Err);
        let bytes = result.is_ok().then(|| {
            let mut bytes = Vec::new();
            // SAFETY: the segments' keys were just checked.
            unsafe { Spans::new(segments, Segment::total(segments) as u32) }.append_to(&mut bytes);
            bytes
        });
        state.engine.done[REQUESTS].push(dat_core::provider::Completion::new(id, result));
        self.announce(state, None);
        bytes
    }

    /// Sends a datagram along this route.
    pub(crate) fn forward_datagram(&self, number: u32, bytes: Vec<u8>) {
        let state = &mut *self.state.lock();
        if state.engine.datagrams_out.len() >= MAX_WAITING_DATAGRAMS {
            return log::debug!("dropping a datagram: {MAX_WAITING_DATAGRAMS} are waiting for the peer");
        }
        state.engine.datagrams_out.push_back((number, bytes));
        self.run(state, false);
        self.settle(state, None);
    }

    /// Puts a datagram in the next receive, behind the room for a header, or drops it.
    pub(crate) fn deliver_datagram(&self, bytes: &[u8]) {
        let state = &mut *self.state.lock();
        let (engine, len) = (&mut state.engine, (DATAGRAM_HEADER_LEN + bytes.len()) as u32);
        if state.stopped || !engine.claim() {
            return;
        }
        // A failed receive is enough to make the core break the endpoint.
        if let (Ok(()), Some(receive)) = (engine.check_receive(len), &engine.claimed) {
            // SAFETY: the receive's keys and size were just checked, and each source has the bytes that it is read for.
            unsafe {
                let target = Spans::new(&receive.segments, len);
                target.first(DATAGRAM_HEADER_LEN).copy_from([0; DATAGRAM_HEADER_LEN].as_ptr());
                target.after(DATAGRAM_HEADER_LEN).copy_from(bytes.as_ptr());
            }
            engine.complete_receive(|done| done.len = len);
        }
        self.announce(state, None);
    }

    /// Stops it for good on the consumer's behalf.
    pub(crate) fn disconnect(&self) {
        let mut state = self.state.lock();
        state.sink = None;
        // Work whose acknowledgement has arrived did finish, and should not be reported as flushed.
        state.engine.frozen = true;
        for _ in 0..FINAL_PASSES {
            if !self.run(&mut state, false).unfinished {
                break;
            }
        }
        self.stop(&mut state, Stop { end: End::Disconnected, fault: None });
        self.announce(&mut state, None);
        let engine = &mut state.engine;
        (engine.requests, engine.receives) = Default::default();
        let unused = engine.claimed.take().zip(engine.shared.as_ref().map(|shared| shared.queue.clone()));
        drop(state);
        if let Some((receive, shared)) = unused {
            shared.restore(receive);
        }
    }

    pub(crate) fn dependant(&self) -> Weak<dyn Dependant> {
        self.this.clone()
    }
}

/// Bounds what a disconnect reads from a peer that keeps writing.
const FINAL_PASSES: usize = 64;

impl<L: Link> Dependant for QueuePair<L> {
    fn forget(&self, key: u32) -> bool {
        let state = &mut *self.state.lock();
        if state.engine.has_lent::<L>(key) {
            self.run(state, false);
            if state.engine.has_lent::<L>(key) {
                let end = End::Broken("memory was freed while it was being sent".into());
                self.stop(state, Stop { end, fault: None });
            }
            self.settle(state, None);
        }
        state.engine.keys.forget(key);
        state.link.iter_mut().chain(&mut state.stuck_link).all(|link| link.revoke(key))
    }

    fn receive_posted(&self) {
        let state = &mut *self.state.lock();
        state.engine.shared.iter_mut().for_each(|shared| shared.waiting = false);
        if state.link.is_some() {
            self.use_receive(state);
        }
    }
}
