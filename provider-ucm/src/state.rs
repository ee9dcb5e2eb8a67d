//! Joins the protocol to its endpoints, its listeners, its queue pair and its liveness sockets.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cm::Ending;
use cm::datagram::{Config, DatagramCm, Event, Id};
use cm::provider::{Attempt, Attempts, CM_QUEUE_PAIR, Pending, Settle, Site, earliest, end_of};
use cm::wire::{Address, Offer, PrivateData, Service};
use dat_core::provider::{End, Incoming, ListenerSink};
use dat_core::{Error, Result};
use mio::Token;

use crate::io::{DatagramPort, MessageIo};
use crate::liveness::{Listening, LivenessEvent, LivenessSockets};
use crate::manager::DatagramManager;

/// While the send ring is full, nothing is due sooner than this.
const BLOCKED_PAUSE: Duration = Duration::from_millis(1);
/// How often a request is made again because a queue pair was replaced. The request may be what fails it.
const MAX_REPEATS: u8 = 3;

/// A request that the consumer has yet to answer.
#[derive(Clone, Copy)]
pub struct PendingRequest {
    pub id: Id,
    /// This adapter, as the requester knows it.
    pub to: Address,
    pub offer: Offer,
}

/// What a connect asks for.
#[derive(Clone, Copy)]
pub struct ConnectParams {
    port: u16,
    data: PrivateData,
    repeats: u8,
}

impl ConnectParams {
    pub fn new(port: u16, data: PrivateData) -> ConnectParams {
        ConnectParams { port, data, repeats: 0 }
    }

    /// A tunnel may have led to a listener on another port than the one that was dialled.
    fn at(self, found: Listening) -> ConnectParams {
        ConnectParams { port: found.port.unwrap_or(self.port), ..self }
    }
}

/// A request that the listener has yet to answer.
#[derive(Clone, Copy)]
struct Unanswered {
    to: Address,
    /// What was looked up to find that adapter.
    target: Option<SocketAddr>,
    params: ConnectParams,
}

pub struct CmState {
    site: Arc<Site>,
    manager: Weak<DatagramManager>,
    pub protocol: DatagramCm,
    pub liveness: LivenessSockets,
    pub listeners: HashMap<u16, ListenerSink>,
    pub attempts: Attempts<Id>,
    io: MessageIo,
    /// Connects that wait for a look-up, by serial number, and those that wait for each.
    on_hold: Attempts<(SocketAddr, u64)>,
    look_ups: HashMap<SocketAddr, BTreeMap<u64, ConnectParams>>,
    last_serial: u64,
    unanswered: BTreeMap<Id, Unanswered>,
}

/// The consumer's call has returned, so the error becomes an event.
fn end_broken((attempt, error): (Attempt, Error)) {
    attempt.end(End::Broken(error.to_string()));
}

impl Settle for CmState {
    fn settle(&mut self, now: Instant) -> Option<Instant> {
        self.flush(now);
        self.poll_timeout(now)
    }
}

impl CmState {
    pub fn new(
        site: Arc<Site>,
        datagrams: Box<dyn DatagramPort>,
        config: Config,
        manager: Weak<DatagramManager>,
    ) -> Self {
        let local = site.port.address(site.port.best(), datagrams.number());
        CmState {
            protocol: DatagramCm::new(config, local, site.port.routes_by_gid(), fastrand::u64(..), Instant::now()),
            liveness: LivenessSockets::new(site.clone(), local.qpn),
            site,
            manager,
            listeners: HashMap::new(),
            attempts: Attempts::default(),
            io: MessageIo::new(datagrams),
            on_hold: Attempts::default(),
            look_ups: HashMap::new(),
            last_serial: 0,
            unanswered: BTreeMap::new(),
        }
    }

    /// Connects to whichever adapter listens at `target`.
    pub fn connect_by_ip(
        &mut self,
        attempt: Attempt,
        target: SocketAddr,
        params: ConnectParams,
    ) -> Result<(), (Attempt, Error)> {
        if let Some(found) = self.liveness.known(target) {
            return self.request(attempt, found.adapter, params.at(found), Some(target));
        }
        let waiting = match self.look_ups.entry(target) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => match self.liveness.look_up(target, Instant::now()) {
                Ok(()) => entry.insert(BTreeMap::new()),
                Err(error) => return Err((attempt, error)),
            },
        };
        self.last_serial += 1;
        waiting.insert(self.last_serial, params);
        self.on_hold.insert((target, self.last_serial), attempt);
        Ok(())
    }

    pub fn request(
        &mut self,
        mut attempt: Attempt,
        to: Address,
        params: ConnectParams,
        target: Option<SocketAddr>,
    ) -> Result<(), (Attempt, Error)> {
        let path = self.site.paths.between(None, to.gid.to_canonical()).and_then(|port| {
            let local = port.towards(to.gid).and_then(|local| port.check_path(local, to).map(|()| local));
            Ok((local.map_err(|error| error.to_string())?, port))
        });
        let (local, port) = match path {
            Ok(path) => path,
            Err(cause) => {
                attempt.end(End::Unreachable(cause));
                return Ok(());
            }
        };
        match self.protocol.connect(to, params.port, &attempt.offer(&port, local, None, params.data)) {
            Ok(id) => {
                attempt.keep_port(port);
                self.attempts.insert(id, attempt);
                self.unanswered.insert(id, Unanswered { to, target, params });
                Ok(())
            }
            Err(full) => Err((attempt, Error::Exhausted { resource: "connection records", detail: full.to_string() })),
        }
    }

    pub fn disconnect(&mut self, endpoint: u32) {
        for (target, serial) in self.on_hold.remove_endpoint(endpoint) {
            // A look-up that nobody waits for would go on backing off, and hold up the next connect.
            if self.look_ups.get_mut(&target).is_some_and(|it| it.remove(&serial).is_some() && it.is_empty()) {
                self.look_ups.remove(&target);
                self.liveness.cancel(target);
            }
        }
        for id in self.attempts.remove_endpoint(endpoint) {
            self.close(id);
        }
    }

    fn close(&mut self, id: Id) {
        // A request that is given up unanswered may have gone to a queue pair that has been replaced.
        self.unanswered.remove(&id).and_then(|it| it.target).inspect(|target| self.liveness.forget(*target));
        self.protocol.close(id, Instant::now());
    }

    /// A request names both queue pairs, so once either has been replaced it can never be answered.
    fn repeat_requests(&mut self, is_stale: impl Fn(Address) -> bool) {
        let stale = self.unanswered.iter().filter(|(_, request)| is_stale(request.to));
        for (id, Unanswered { to, target, params }) in stale.map(|(id, request)| (*id, *request)).collect::<Vec<_>>() {
            self.close(id);
            let Some(attempt) = self.attempts.remove(id) else { continue };
            if params.repeats == MAX_REPEATS {
                attempt.end(End::Unreachable("a connection manager's queue pair keeps failing".into()));
                continue;
            }
            let params = ConnectParams { repeats: params.repeats + 1, ..params };
            let repeated = match target {
                Some(target) => self.connect_by_ip(attempt, target, params),
                None => self.request(attempt, to, params, None),
            };
            repeated.unwrap_or_else(end_broken);
        }
    }

    /// The thread's work, which [`flush`](Self::flush) finishes. `ready` is `None` when nothing says what is ready.
    pub fn serve(&mut self, ready: Option<&[Token]>, now: Instant) {
        let mut is_readable = ready.is_none() || self.io.has_more();
        for &token in ready.into_iter().flatten() {
            match token {
                CM_QUEUE_PAIR => is_readable = true,
                token => self.liveness.handle_event(token, now),
            }
        }
        // An answer that is already here must be read before its timer fires.
        if is_readable || self.poll_timeout(now).is_some_and(|due| due <= now) {
            let port = self.site.paths.current();
            self.protocol.set_lid(port.address(port.best(), 0).lid);
            // The caller's time is from before it waited for the lock, and would shorten the measured round trips.
            self.io.receive(&port, &mut self.protocol, Instant::now());
            self.report(now);
        }
        self.liveness.handle_timeout(now);
        self.protocol.handle_timeout(now);
    }

    /// Acts on all events, and sends what there is to send.
    pub fn flush(&mut self, now: Instant) {
        self.liveness.set_number(self.io.number());
        self.protocol.set_qpn(self.io.number());
        while let Some(event) = self.liveness.poll_event() {
            match event {
                LivenessEvent::LookedUp(target, outcome) => self.on_look_up(target, &outcome),
                LivenessEvent::Lost(adapter) => self.protocol.handle_peer_lost(adapter, now),
                LivenessEvent::PeerRenumbered(adapter) => self.repeat_requests(|to| to == adapter),
                LivenessEvent::Renumbered => self.repeat_requests(|_| true),
            }
        }
        self.report(now);
        while let Err((id, cause)) = self.io.send(&self.site.paths.current(), &mut self.protocol, now) {
            self.close(id);
            self.attempts.end(id, End::Unreachable(cause));
        }
    }

    fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let soonest = if self.io.is_blocked() { now + BLOCKED_PAUSE } else { now };
        let protocol = self.protocol.poll_timeout(now).map(|due| due.max(soonest));
        // A send may have found that the queue pair had failed.
        let has_work = self.io.has_more() || self.io.number() != self.liveness.number();
        earliest([protocol, self.liveness.poll_timeout(now), has_work.then_some(now)])
    }

    /// Messages that have yet to leave, and disconnects that have yet to be answered.
    pub fn unfinished(&self) -> usize {
        self.protocol.load().unfinished + usize::from(self.io.is_blocked())
    }

    fn on_look_up(&mut self, target: SocketAddr, outcome: &Result<Listening, End>) {
        for (serial, params) in self.look_ups.remove(&target).unwrap_or_default() {
            let Some(attempt) = self.on_hold.remove((target, serial)) else { continue };
            match outcome {
                Ok(found) => {
                    self.request(attempt, found.adapter, params.at(*found), Some(target)).unwrap_or_else(end_broken)
                }
                Err(end) => attempt.end(end.clone()),
            }
        }
    }

    fn report(&mut self, now: Instant) {
        while let Some((id, event)) = self.protocol.poll_event() {
            let target = self.unanswered.remove(&id).and_then(|request| request.target);
            match event {
                Event::Requested { port, from, to, offer } => {
                    self.on_request(port, from, PendingRequest { id, to, offer })
                }
                Event::Replied(offer) => self.on_reply(id, &offer, now),
                Event::Established => self.attempts.establish(id, &[]),
                Event::Ended(ending) => {
                    // Another adapter may listen there by now, and the core's next try will find it.
                    if let (Ending::NoListener | Ending::Unreachable, Some(target)) = (ending, target) {
                        self.liveness.forget(target);
                    }
                    self.attempts.end(id, end_of(ending, None));
                }
            }
        }
    }

    fn on_request(&mut self, port: u16, from: Address, request: PendingRequest) {
        let (PendingRequest { id, offer, .. }, manager) = (request, self.manager.clone());
        let (Some(sink), Some(address)) = (self.listeners.get(&port), manager.upgrade().map(|it| it.name(from))) else {
            return self.close(id);
        };
        let reject = move |data| manager.upgrade().map_or((), |manager| manager.reject(id, data));
        let mut incoming = Incoming::new(Pending::boxed(request, reject), address, &offer.data);
        incoming.datagram = offer.service == Service::Datagram;
        sink.request(incoming);
    }

    fn on_reply(&mut self, id: Id, reply: &Offer, now: Instant) {
        let Some(attempt) = self.attempts.get_mut(id) else { return self.close(id) };
        let joined = attempt.take_port().and_then(|port| {
            let local = port.towards(reply.address.gid).map_err(|error| error.to_string())?;
            attempt.join(&port, local, reply)
        });
        match joined {
            Ok(()) => {
                self.protocol.confirm(id, now);
                self.attempts.establish(id, &reply.data);
            }
            Err(cause) => {
                self.close(id);
                self.attempts.end(id, End::Unreachable(cause));
            }
        }
    }
}
