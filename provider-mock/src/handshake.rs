//! Connecting, in three messages as on InfiniBand: request, accept, confirm.
//!
//! Any of them may be lost, late, repeated or out of order. The requester repeats its request until it is answered,
//! and the listener its accept until that is confirmed. Each side acts on a message once, and answers a repeat with
//! what it said before. Every message leads to the [`Handshake`] that it is part of, so even a very late one does.

use std::sync::Arc;

use dat_core::provider::{self, ConnSink, End, Incoming};
use dat_core::{Address, DatagramPeer};
use locks::Mutex;
use soft::{Dial, Nic};

use crate::Message;
use crate::link::MockLink;
use crate::port::Port;
use crate::retry::Retry;
use crate::wire::{Pair, Wire};

const REQUESTER: usize = 0;
const LISTENER: usize = 1;

/// An endpoint that awaits the outcome.
pub struct Party {
    pub nic: Arc<Nic<MockLink>>,
    pub pair: Arc<Pair>,
    pub sink: ConnSink,
}

impl Party {
    fn as_peer(&self) -> DatagramPeer {
        DatagramPeer { route: self.nic.id(), queue_pair: self.pair.number() }
    }

    fn succeed(self, wire: Option<&Arc<Wire>>, side: usize, peer: DatagramPeer, private_data: &[u8]) {
        match wire {
            Some(wire) => self.pair.start(wire.link(side, &self.pair), Some(self.sink), private_data),
            None => self.sink.resolved(peer, private_data),
        }
    }
}

pub struct Handshake {
    port: Arc<Port>,
    nic: Arc<Nic<MockLink>>,
    requester: DatagramPeer,
    datagram: bool,
    address: Address,
    qualifier: u64,
    private_data: Vec<u8>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each side, while it waits.
    parties: [Option<Party>; 2],
    retries: [Retry; 2],
    /// Whether the requester has taken the accept.
    confirmed: bool,
    /// Where the request went.
    answerer: Option<Arc<Port>>,
    answer: Answer,
}

/// The listener's side.
#[derive(Clone, Default)]
enum Answer {
    #[default]
    Unheard,
    Deciding,
    Accepted(Arc<Acceptance>),
    Declined(End),
}

struct Acceptance {
    /// Absent for datagram endpoints.
    wire: Option<Arc<Wire>>,
    listener: DatagramPeer,
    private_data: Vec<u8>,
}

/// A request in the consumer's hands.
pub struct Pending(Arc<Handshake>);

impl provider::Request for Pending {
    fn reject(self: Box<Self>, private_data: &[u8]) {
        self.0.decline(&mut self.0.state.lock(), End::Rejected(private_data.to_vec()));
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.decline(&mut self.0.state.lock(), End::Refused);
    }
}

impl Pending {
    /// Accepts it, and returns what the party must [abandon](Handshake::abandon) if it stops waiting.
    pub fn accept(&self, port: &Arc<Port>, party: Party, private_data: &[u8]) -> Arc<Handshake> {
        let (this, state) = (&self.0, &mut *self.0.state.lock());
        let refusal = match (port.network.check_usable(port), &state.answer) {
            (Err(error), _) => End::Broken(error.to_string()),
            (Ok(()), Answer::Deciding) => {
                let wire = this.lay_wire(port, &party.nic);
                let acceptance = Acceptance { wire, listener: party.as_peer(), private_data: private_data.to_vec() };
                (state.answer, state.parties[LISTENER]) = (Answer::Accepted(Arc::new(acceptance)), Some(party));
                this.repeat(state, LISTENER);
                return this.clone();
            }
            _ => End::Refused,
        };
        port.soon(move || party.sink.ended(refusal));
        this.clone()
    }
}

impl Handshake {
    pub fn begin(port: &Arc<Port>, party: Party, dial: Dial<'_>) -> Arc<Self> {
        let this = Arc::new(Self {
            port: port.clone(),
            nic: party.nic.clone(),
            requester: party.as_peer(),
            datagram: party.pair.is_datagram(),
            address: dial.address,
            qualifier: dial.qualifier,
            private_data: dial.private_data.to_vec(),
            state: Mutex::new(State { parties: [Some(party), None], ..State::default() }),
        });
        port.network.add_handshake(&this);
        this.repeat(&mut this.state.lock(), REQUESTER);
        this
    }

    /// Whether this queue pair still awaits it.
    pub fn is_awaited_by(&self, pair: &Arc<Pair>) -> bool {
        self.state.lock().parties.iter().flatten().any(|party| Arc::ptr_eq(&party.pair, pair))
    }

    /// Takes out a queue pair that has been disconnected.
    pub fn abandon(self: &Arc<Self>, pair: &Arc<Pair>) {
        let state = &mut *self.state.lock();
        for side in [REQUESTER, LISTENER] {
            if state.parties[side].as_ref().is_some_and(|party| Arc::ptr_eq(&party.pair, pair)) {
                self.withdraw(state, side);
            }
        }
    }

    /// Refuses the request, if it lies unanswered with a port whose process has ended.
    pub fn refuse_for(self: &Arc<Self>, port: &Port) {
        let state = &mut *self.state.lock();
        if state.answerer.as_ref().is_some_and(|answerer| answerer.number == port.number) {
            self.decline(state, End::Refused);
        }
    }

    /// Sends a message from one side, and has the other run `arrive`.
    fn send(
        self: &Arc<Self>,
        state: &State,
        from: usize,
        message: Message,
        arrive: impl Fn(&Arc<Self>, &mut State) + Send + Sync + 'static,
    ) {
        let Some(answerer) = &state.answerer else { return };
        let (ports, this) = ([&self.port, answerer], self.clone());
        self.port.network.send(ports[from], ports[1 - from], message, move || arrive(&this, &mut this.state.lock()));
    }

    /// Sends a side's request or accept, now and until that side has its outcome.
    fn repeat(self: &Arc<Self>, state: &mut State, side: usize) {
        if state.parties[side].is_none() {
            return;
        }
        if matches!(state.answer, Answer::Unheard) {
            state.answerer = self.port.network.answerer(&self.port, self.address, self.qualifier);
        }
        let this = self.clone();
        let Some(answerer) = &state.answerer else {
            let end = End::Unreachable(format!("no adapter of this mock fabric has the address {}", self.address));
            return self.port.soon(move || this.fail(&mut this.state.lock(), side, end));
        };
        let port = [&self.port, answerer][side].clone();
        let time_limit = port.host.dead_peer_time();
        let Some(pause) = state.retries[side].next_pause(time_limit) else {
            return self.fail(state, side, End::Unreachable(format!("the peer did not answer for {time_limit:?}")));
        };
        if side == REQUESTER {
            self.send(state, REQUESTER, Message::Request, Self::hear_request);
        } else {
            self.answer(state);
        }
        port.after(pause, move || this.repeat(&mut this.state.lock(), side));
    }

    fn hear_request(self: &Arc<Self>, state: &mut State) {
        let (Answer::Unheard, Some(port)) = (&state.answer, &state.answerer) else { return self.answer(state) };
        let listener = port.network.listener(port, self.qualifier);
        state.answer = Answer::Deciding;
        let Some(listener) = listener else { return self.decline(state, End::NoListener) };
        let mut incoming = Incoming::new(Box::new(Pending(self.clone())), self.port.address, &self.private_data);
        incoming.datagram = self.datagram;
        listener.request(incoming);
    }

    /// Tells the requester where its request stands.
    fn answer(self: &Arc<Self>, state: &State) {
        match state.answer.clone() {
            Answer::Unheard => {}
            Answer::Deciding => self.send(state, LISTENER, Message::Wait, |_, state| state.retries[REQUESTER].heard()),
            Answer::Accepted(acceptance) => {
                self.send(state, LISTENER, Message::Accept, move |this, state| this.hear_accept(state, &acceptance));
            }
            Answer::Declined(end) => self.send(state, LISTENER, Message::Reject, move |_, state| {
                state.parties[REQUESTER].take().inspect(|party| party.sink.ended(end.clone()));
            }),
        }
    }

    fn decline(self: &Arc<Self>, state: &mut State, end: End) {
        if matches!(state.answer, Answer::Deciding) {
            state.answer = Answer::Declined(end);
            self.answer(state);
        }
    }

    fn hear_accept(self: &Arc<Self>, state: &mut State, acceptance: &Acceptance) {
        let party = state.parties[REQUESTER].take();
        state.confirmed |= party.is_some();
        if !state.confirmed {
            return self.send(state, REQUESTER, Message::Reject, Self::hear_withdrawal);
        }
        // The confirmation leaves first, so that it is ahead of whatever the consumer does once it is connected.
        self.send(state, REQUESTER, Message::Confirm, Self::hear_confirmation);
        if let Some(party) = party {
            party.succeed(acceptance.wire.as_ref(), REQUESTER, acceptance.listener, &acceptance.private_data);
        }
    }

    fn hear_confirmation(self: &Arc<Self>, state: &mut State) {
        if let (Answer::Accepted(acceptance), Some(party)) = (&state.answer, state.parties[LISTENER].take()) {
            party.succeed(acceptance.wire.as_ref(), LISTENER, self.requester, &[]);
        }
    }

    fn hear_withdrawal(self: &Arc<Self>, state: &mut State) {
        state.answer = Answer::Declined(End::Refused);
        state.parties[LISTENER].take().inspect(|party| party.sink.ended(End::Refused));
    }

    fn fail(self: &Arc<Self>, state: &mut State, side: usize, end: End) {
        self.withdraw(state, side).inspect(|party| party.sink.ended(end));
    }

    /// Ends one side's wait, and tells the other.
    fn withdraw(self: &Arc<Self>, state: &mut State, side: usize) -> Option<Party> {
        let party = state.parties[side].take()?;
        match &state.answer {
            // Its accept may have arrived, so the requester must hear of a connection's end.
            Answer::Accepted(acceptance) if side == LISTENER => {
                acceptance.wire.iter().for_each(|wire| wire.close(LISTENER, Default::default()));
            }
            _ => self.send(state, REQUESTER, Message::Reject, Self::hear_withdrawal),
        }
        Some(party)
    }

    /// Makes a reliable connection's wire. For datagrams it makes sure of a route between the two adapters.
    fn lay_wire(&self, port: &Arc<Port>, nic: &Arc<Nic<MockLink>>) -> Option<Arc<Wire>> {
        let wire = || Wire::new([self.port.clone(), port.clone()], self.datagram);
        if !self.datagram {
            return Some(wire());
        }
        if !(self.nic.has_route(nic.id()) && nic.has_route(self.nic.id())) {
            let wire = wire();
            for (side, route) in [self.nic.add_route(nic.id()), nic.add_route(self.nic.id())].iter().enumerate() {
                route.start(wire.link(side, route), None, &[]);
            }
        }
        None
    }
}
