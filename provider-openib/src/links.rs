//! An adapter's sockets, each with its handshake.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Instant;

use cm::Ending;
use cm::order::DisconnectOrder;
use cm::provider::{Attempt, Attempts, Listeners, Pending, Settle, Site, Stream, earliest, end_of, stop_of};
use cm::socket::{Event, Handshake};
use cm::wire::{Message, Offer, Service};
use dat_core::provider::{End, Incoming, ListenerSink, TimerKey, Timers};
use dat_core::{Address, Result};
use mio::Token;
use net::Admission;

use crate::manager::SocketManager;

/// A request that the consumer has yet to answer.
pub struct PendingRequest {
    pub token: Token,
    pub offer: Offer,
    /// The two ends of its socket.
    pub local: Option<SocketAddr>,
    pub peer: SocketAddr,
}

struct Link {
    stream: Stream,
    handshake: Handshake,
    peer: SocketAddr,
    /// On the passive side, the listener that accepted it.
    listener: Option<Token>,
    /// Whether it counts among that listener's unanswered requests.
    unanswered: bool,
    timer: Option<TimerKey>,
    error: Option<io::Error>,
}

impl Link {
    fn note<T>(&mut self, result: io::Result<T>) -> Option<T> {
        result
            .map_err(|error| {
                self.handshake.handle_stop(stop_of(&error));
                self.error.get_or_insert(error);
            })
            .ok()
    }

    fn read(&mut self) {
        let result = self.stream.read(|bytes| self.handshake.handle_bytes(bytes));
        self.note(result);
    }

    fn write(&mut self) {
        let result = self.stream.write(self.handshake.poll_transmit());
        let written = self.note(result).unwrap_or(self.handshake.poll_transmit().len());
        self.handshake.transmitted(written);
    }
}

struct ListenerState {
    sink: ListenerSink,
    unanswered: usize,
}

pub struct Links {
    site: Arc<Site>,
    manager: Weak<SocketManager>,
    pub listeners: Listeners,
    pub attempts: Attempts<Token>,
    listener_states: HashMap<Token, ListenerState>,
    links: HashMap<Token, Box<Link>>,
    /// One for each reply that has not been confirmed.
    timers: Timers<Token>,
    /// A peer goes by its host, since nothing in a request names its adapter.
    disconnects: DisconnectOrder<IpAddr, Token>,
}

impl Settle for Links {
    fn settle(&mut self, now: Instant) -> Option<Instant> {
        while let Some(token) = self.disconnects.poll() {
            self.attempts.end(token, End::Disconnected);
        }
        earliest([self.timers.next_deadline(), self.listeners.poll_timeout(now), self.disconnects.poll_timeout()])
    }
}

impl Links {
    pub fn new(site: Arc<Site>, manager: Weak<SocketManager>) -> Links {
        Links {
            listeners: Listeners::new(site.thread.clone(), site.dead_peer_time),
            site,
            manager,
            attempts: Attempts::default(),
            listener_states: HashMap::new(),
            links: HashMap::new(),
            timers: Timers::default(),
            disconnects: DisconnectOrder::default(),
        }
    }

    pub fn listen(&mut self, address: Address, qualifier: u64, sink: ListenerSink) -> Result<Token> {
        let state = ListenerState { sink, unanswered: 0 };
        let Some((stream, peer)) = self.listeners.factory.take_over(qualifier)? else {
            let listener = self.listeners.open(address, qualifier)?;
            self.listener_states.insert(listener, state);
            return Ok(listener);
        };
        // A socket that was handed over is its own listener.
        let token = stream.token();
        self.listener_states.insert(token, state);
        self.listeners.count(&stream, Instant::now());
        self.insert(stream, Handshake::respond(), peer, Some(token));
        self.read(token);
        Ok(token)
    }

    pub fn unlisten(&mut self, listener: Token) {
        self.listeners.close(listener);
        self.listener_states.remove(&listener);
    }

    pub fn initiate(&mut self, stream: Stream, peer: SocketAddr, request: &Message, attempt: Attempt) {
        self.attempts.insert(stream.token(), attempt);
        let token = self.insert(stream, Handshake::initiate(request), peer, None);
        self.advance(token);
    }

    pub fn accept(&mut self, token: Token, reply: &Message, attempt: Attempt) {
        let deadline = Instant::now() + self.site.dead_peer_time;
        if self.links.get_mut(&token).is_some_and(|link| link.handshake.accept(reply, deadline)) {
            self.attempts.insert(token, attempt);
            self.advance(token);
        } else {
            attempt.end(End::Refused);
        }
    }

    /// Acts on a handshake, if its socket is still open.
    pub fn update(&mut self, token: Token, change: impl FnOnce(&mut Handshake)) {
        if let Some(link) = self.links.get_mut(&token) {
            change(&mut link.handshake);
            self.advance(token);
        }
    }

    pub fn serve(&mut self, ready: &[Token], now: Instant) {
        for &token in ready {
            if !self.listeners.mark_ready(token) {
                self.read(token);
            }
        }
        self.make_room(now);
        for _ in 0..Admission::PER_PASS {
            let Some((listener, stream, peer)) = self.listeners.accept(now) else { break };
            let token = self.insert(stream, Handshake::respond(), peer, Some(listener));
            self.read(token);
            self.make_room(now);
        }
        // A failed accept has asked for more room.
        self.make_room(now);
        while let Some(token) = self.timers.pop_due(now) {
            self.update(token, |handshake| handshake.handle_timeout(now));
        }
        self.disconnects.handle_timeout(now);
    }

    fn make_room(&mut self, now: Instant) {
        while let Some(token) = self.listeners.next_overdue(now) {
            // Its request may have come, with an event that is still to be served.
            self.read(token);
            if self.listeners.evict(token, now) {
                self.update(token, Handshake::close);
            }
        }
    }

    fn insert(&mut self, stream: Stream, handshake: Handshake, peer: SocketAddr, listener: Option<Token>) -> Token {
        let token = stream.token();
        let link = Link { stream, handshake, peer, listener, unanswered: false, timer: None, error: None };
        self.links.insert(token, Box::new(link));
        token
    }

    fn read(&mut self, token: Token) {
        if let Some(link) = self.links.get_mut(&token) {
            link.read();
            self.advance(token);
        }
    }

    /// Carries out what the handshake asks for, and closes the socket once it is finished.
    fn advance(&mut self, token: Token) {
        let Some(mut link) = self.links.remove(&token) else { return };
        loop {
            link.write();
            match link.handshake.poll_event() {
                Some(event) => self.on_event(&mut link, event),
                None => break,
            }
        }
        if link.unanswered && !link.handshake.is_deciding() {
            link.unanswered = false;
            if let Some(listener) = link.listener.and_then(|listener| self.listener_states.get_mut(&listener)) {
                listener.unanswered -= 1;
            }
        }
        if let Some(timer) = link.timer.take() {
            self.timers.cancel(timer);
        }
        link.timer = link.handshake.poll_timeout().map(|deadline| self.timers.insert(deadline, token));
        match link.timer {
            Some(_) => self.disconnects.await_confirmation(link.peer.ip(), token),
            None => self.disconnects.stop_awaiting(&link.peer.ip(), token),
        }

        if link.handshake.is_finished() && link.handshake.poll_transmit().is_empty() {
            self.listeners.forget(token);
            link.stream.close();
        } else {
            self.links.insert(token, link);
        }
    }

    fn on_event(&mut self, link: &mut Link, event: Event) {
        let token = link.stream.token();
        match event {
            Event::Requested(offer) => self.on_request(link, offer),
            Event::Replied(offer) => self.on_reply(link, &offer),
            Event::Established => self.attempts.establish(token, &[]),
            Event::Ended(Ending::Disconnected) => {
                self.disconnects.handle_disconnect(&link.peer.ip(), token, Instant::now())
            }
            Event::Ended(ending) => {
                let cause = link.error.as_ref().map(|error| format!("{}: {error}", link.peer));
                self.attempts.end(token, end_of(ending, cause));
            }
        }
    }

    fn on_request(&mut self, link: &mut Link, offer: Offer) {
        let token = link.stream.token();
        self.listeners.forget(token);
        let Some(listener) = link.listener.and_then(|listener| self.listener_states.get_mut(&listener)) else {
            return link.handshake.close();
        };
        if listener.unanswered >= cm::BACKLOG {
            log::warn!("refusing a request from {}: {} are unanswered", link.peer, listener.unanswered);
            return link.handshake.close();
        }
        listener.unanswered += 1;
        link.unanswered = true;

        let manager = self.manager.clone();
        let reject = move |data| manager.upgrade().map_or((), |manager| manager.reject(token, data));
        let request = PendingRequest { token, offer, local: link.stream.local_address().ok(), peer: link.peer };
        let mut incoming = Incoming::new(Pending::boxed(request, reject), link.peer.into(), &offer.data);
        incoming.port = link.peer.port().into();
        incoming.datagram = offer.service == Service::Datagram;
        listener.sink.request(incoming);
    }

    fn on_reply(&mut self, link: &mut Link, reply: &Offer) {
        let token = link.stream.token();
        let join = |attempt: &mut Attempt| {
            let port = attempt.take_port()?;
            let (first, preferred) = port.to_offer();
            let local = port.match_version(reply.preferred_gid.and(preferred).unwrap_or(first), reply);
            attempt.join(&port, local.map_err(|error| error.to_string())?, reply)
        };
        match self.attempts.get_mut(token).map(join) {
            Some(Ok(())) => {
                link.handshake.confirm();
                // The consumer may act the moment it hears, and the confirmation must be ahead of that.
                link.write();
                self.attempts.establish(token, &reply.data);
            }
            Some(Err(cause)) => {
                link.handshake.close();
                self.attempts.end(token, End::Unreachable(cause));
            }
            None => link.handshake.close(),
        }
    }
}
