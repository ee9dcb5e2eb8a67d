//! An engine with its link, and the ways in for the provider's thread.

mod ack_timer;
mod datagrams;
mod posting;
mod progress;
mod stopping;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ack_timer::AckTimer;
use dat_core::provider::{self, Bind, ConnSink, End, QpLock, Rings, downcast};
use dat_core::{Error, Result};
use locks::Mutex;

use crate::engine::{Engine, Stop};
use crate::keys::{Dependant, KeyCache, Keys};
use crate::nic::RouteEnd;
use crate::{Link, Nic, PendingAccess, Simulation};

/// One side of a connection, a datagram endpoint, or the route that datagrams take to one peer.
pub struct QueuePair<L> {
    number: u32,
    datagram: bool,
    lock: QpLock<State<L>>,
    zone: Arc<Keys>,
    /// The copy that the peer was making when the link closed. It is kept here because it can outlast the state.
    pending_access: Mutex<Option<Arc<dyn PendingAccess>>>,
    has_polled: Arc<AtomicBool>,
}

/// What the endpoint's lock covers.
pub(crate) struct State<L> {
    pub engine: Engine,
    link: Option<L>,
    /// The copy that the peer was making when the link closed.
    pending_access: Option<Arc<dyn PendingAccess>>,
    sink: Option<ConnSink>,
    stopped: bool,
    link_armed: bool,
    /// Whether polls have run the unarmed link since the watchdog's last check, which reads this with no lock.
    has_polled: Arc<AtomicBool>,
    /// The consumer was found to have stopped polling.
    consumer_is_absent: bool,
    /// The watchdog has been started, and has yet to find the link armed.
    is_watched: bool,
    /// Until when polls leave the link alone, to let a streaming peer get ahead.
    hold_off: Option<Instant>,
    ack_timer: AckTimer,
    /// Present in a datagram endpoint.
    pub datagram_nic: Option<Arc<Nic<L>>>,
    /// Present in a route, until it stops.
    pub route_end: Option<Arc<RouteEnd<L>>>,
    pub simulation: Option<Box<dyn Simulation>>,
    /// The requests before this one have been shown to the simulation.
    simulated: u32,
    this: Weak<QueuePair<L>>,
}

impl<L: Link> QueuePair<L> {
    /// `place` completes the state, and puts it under a lock.
    pub(crate) fn new(
        number: u32,
        zone: Arc<Keys>,
        datagram: bool,
        place: impl FnOnce(State<L>, Weak<dyn Dependant>) -> QpLock<State<L>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let has_polled = Arc::<AtomicBool>::default();
            let state = State {
                engine: Engine::new(KeyCache::new(zone.clone(), number, this.clone())),
                link: None,
                pending_access: None,
                sink: None,
                stopped: false,
                link_armed: false,
                has_polled: has_polled.clone(),
                consumer_is_absent: false,
                is_watched: false,
                hold_off: None,
                ack_timer: AckTimer::default(),
                datagram_nic: None,
                route_end: None,
                simulation: None,
                simulated: 0,
                this: this.clone(),
            };
            Self {
                number,
                datagram,
                lock: place(state, this.clone()),
                zone,
                pending_access: Mutex::default(),
                has_polled,
            }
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
        self.lock.enter(|state, _| state.stopped).unwrap_or(true)
    }

    /// Gives it its link, and reports the connection established before anything can arrive on it. If it has been
    /// disconnected meanwhile, it closes the link.
    pub fn start(&self, link: L, sink: Option<ConnSink>, private_data: &[u8]) {
        let mut link = Some(link);
        self.lock.enter(|state, rings| {
            if !state.stopped {
                sink.iter().for_each(|sink| sink.established(private_data));
                state.link = link.take();
                state.sink = sink;
                state.settle(rings);
                state.recall_for_arrivals();
            }
        });
        if let Some(mut link) = link {
            self.zone.unfenced.add(link.close(Default::default()));
        }
    }

    /// Runs it from the provider's thread, because its link is ready.
    pub fn service(&self) {
        let arrivals = self.lock.enter(|state, rings| {
            let route_end = state.route_end.clone();
            state.service(rings);
            route_end.zip(state.engine.route.as_mut().map(std::mem::take))
        });
        if let Some((route_end, arrivals)) = arrivals.flatten() {
            arrivals.iter().for_each(|(number, bytes)| route_end.deliver(*number, bytes));
        }
    }

    /// Passes the time to its link, and runs it if the link asks.
    pub fn tick(&self, now: Instant) {
        let Some((is_due, released)) = self.lock.enter(|state, rings| {
            let is_due = state.link.as_mut().is_some_and(|link| link.tick(now)) | state.engine.refuse_held();
            if !state.engine.stalls_shared_queue(rings) {
                return (is_due, None);
            }
            state.engine.refuse_stalled();
            (true, state.engine.release_shared(rings))
        }) else {
            return;
        };
        if let Some((queue, receive)) = released {
            queue.restore(receive);
        }
        if is_due {
            self.service();
        }
    }

    /// For links whose peer cannot wake them while they are unarmed: arms the link if no poll has come since the last
    /// check. Returns whether it is still unarmed, and so needs another.
    pub fn check_progress(&self) -> bool {
        // A lock that is held shows a consumer at work too, and taking it would only slow that consumer. A queue pair
        // that has been closed is dropped soon.
        self.has_polled.swap(false, Relaxed) || self.lock.try_enter(State::check_progress).unwrap_or(true)
    }

    /// Ends the connection from outside, as a fault of the transport would.
    pub fn abort(&self, end: End) {
        self.lock.enter(|state, rings| state.stop(rings, Stop { end, fault: None }));
    }
}

impl<L: Link> Dependant for QueuePair<L> {
    fn forget(&self, key: u32) {
        self.lock.enter(|state, rings| state.revoke(rings, key));
    }

    fn receive_posted(&self) {
        self.lock.enter(|state, rings| {
            state.engine.shared.iter_mut().for_each(|shared| shared.waiting = false);
            state.now_or_soon(rings, State::use_receive);
        });
    }
}

impl<L: Link> provider::Qp for State<L> {
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        self.post(rings)
    }

    fn post_receives(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        if self.engine.wants_receive() {
            self.now_or_soon(rings, State::use_receive);
        }
        rings.wants_receives = self.engine.wants_receive();
        Ok(())
    }

    fn bind(&mut self, rings: &mut Rings, window: &dyn provider::Window, bind: Option<Bind<'_>>) -> Result<u32> {
        let key = self.add_window(downcast(window)?, bind);
        self.post(rings).map_err(|error| *error).map(|()| key)
    }

    fn progress(&mut self, rings: &mut Rings) {
        self.poll(rings);
    }

    fn prefetch(&self) {
        self.link.iter().for_each(L::prefetch);
    }

    fn arm(&mut self, rings: &mut Rings) {
        self.engine.attended = false;
        self.engine.is_plain = false;
        self.settle(rings);
    }
}
