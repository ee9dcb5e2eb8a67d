//! The exchange of handshakes, on both sides.

use std::any::Any;
use std::sync::Arc;

use dat_core::provider::{self, ConnSink, End, Incoming};
use dat_core::{DatagramPeer, Result};
use locks::Mutex;
use mio::{Interest, Token};

use super::reactor::{Entry, Reactor, Table};
use super::{Answer, HandshakeMessage, Medium, Verb};
use crate::{Connector, Dial, QueuePair};

type Pair<M> = Arc<QueuePair<<M as Medium>::Link>>;

/// A request that awaits its answer.
pub(super) struct Connecting<M: Medium> {
    socket: M::Socket,
    pair: Pair<M>,
    sink: ConnSink,
}

/// The socket of a request that awaits the consumer, or why it has been closed.
pub(super) struct PendingRequest<M: Medium>(Mutex<Result<M::Socket, End>>);

impl<M: Medium> PendingRequest<M> {
    /// Closes the socket if the requester has gone, so that it holds no descriptor until the consumer answers.
    pub fn check(&self, medium: &M) {
        let mut held = self.0.lock();
        match held.as_mut().map(|socket| medium.receive(socket)) {
            Ok(Ok(Some(_))) => *held = Err(End::Broken("the peer sent a second request".into())),
            Ok(Err(end)) => *held = Err(end),
            Ok(Ok(None)) | Err(_) => {}
        }
    }

    fn take(&self) -> Result<M::Socket, End> {
        std::mem::replace(&mut self.0.lock(), Err(End::Refused))
    }
}

/// A request that awaits the consumer.
struct Pending<M: Medium> {
    reactor: Arc<Reactor<M>>,
    socket: Arc<PendingRequest<M>>,
    token: Token,
    request: HandshakeMessage,
    /// A link has taken over the token.
    linked: bool,
}

impl<M: Medium> provider::Request for Pending<M> {
    fn reject(self: Box<Self>, private_data: &[u8]) {
        // It fails only if the requester has gone.
        let reject = HandshakeMessage::new(Verb::Reject, private_data);
        let _ = self.socket.take().and_then(|mut socket| self.reactor.medium.send(&mut socket, &reject));
    }

    fn is_withdrawn(&self) -> bool {
        self.socket.0.lock().is_err()
    }
}

impl<M: Medium> Drop for Pending<M> {
    fn drop(&mut self) {
        if !self.linked {
            self.reactor.handle(self.token).release();
        }
    }
}

pub(super) struct SocketConnector<M: Medium> {
    pub reactor: Arc<Reactor<M>>,
    pub attempts: Mutex<Vec<Token>>,
}

impl<M: Medium> Reactor<M> {
    fn handshake(&self, verb: Verb, pair: &Pair<M>, private_data: &[u8]) -> HandshakeMessage {
        let (datagram, queue_pair) = (pair.is_datagram(), pair.number());
        HandshakeMessage { datagram, queue_pair, adapter: self.nic.id(), ..HandshakeMessage::new(verb, private_data) }
    }

    pub(super) fn hear_request(self: &Arc<Self>, table: &mut Table<M>, token: Token) {
        let Some(Entry::Handshaking(handshaking)) = table.entries.get_mut(&token) else { return };
        let Some(heard) = self.medium.receive(&mut handshaking.socket).transpose() else { return };
        let Some(mut handshaking) = table.take_handshaking(token) else { return };
        let (address, port) = handshaking.peer;
        match heard {
            Ok(request)
                if request.verb == Verb::Request && self.medium.serves(handshaking.qualifier, request.qualifier) =>
            {
                let (datagram, data) = (request.datagram, request.private_data.clone());
                let socket = Arc::new(PendingRequest(Mutex::new(Ok(handshaking.socket))));
                // The event that brought the request may also have been the one for the socket's end.
                socket.check(&self.medium);
                table.entries.insert(token, Entry::PendingRequest(Arc::downgrade(&socket)));
                let pending = Pending { reactor: self.clone(), socket, token, request, linked: false };
                let mut incoming = Incoming::new(Box::new(pending), address, &data);
                (incoming.port, incoming.datagram) = (port, datagram);
                handshaking.sink.request(incoming);
            }
            Ok(_) => drop(self.medium.send(&mut handshaking.socket, &HandshakeMessage::new(Verb::NoListener, &[]))),
            Err(End::Broken(cause)) => log::warn!("dropping a connection from {address}: {cause}"),
            Err(_) => {}
        }
    }

    pub(super) fn hear_answer(&self, table: &mut Table<M>, token: Token) {
        let Some(Entry::Connecting(dialling)) = table.entries.get_mut(&token) else { return };
        let was_sending = self.medium.is_sending(&dialling.socket);
        let mut heard = self.medium.receive(&mut dialling.socket);
        if was_sending
            && !self.medium.is_sending(&dialling.socket)
            && let Err(error) = self.thread.registry().reregister(&mut dialling.socket, token, M::INTEREST)
        {
            heard = Err(End::Broken(format!("cannot watch the socket: {error}")));
        }
        let Some(heard) = heard.transpose() else { return };
        let Some(Entry::Connecting(Connecting { socket, pair, sink })) = table.entries.remove(&token) else { return };
        let linked = heard.and_then(|answer| match answer.verb {
            Verb::Accept if answer.datagram == pair.is_datagram() => {
                self.finish_dial(table, (token, socket), &pair, &answer, &sink)
            }
            Verb::Reject => Err(End::Rejected(answer.private_data)),
            Verb::NoListener => Err(End::NoListener),
            _ => Err(End::Broken("the peer's answer does not fit the request".into())),
        });
        linked.unwrap_or_else(|end| sink.ended(end));
    }

    fn finish_dial(
        &self,
        table: &mut Table<M>,
        (token, socket): (Token, M::Socket),
        pair: &Pair<M>,
        answer: &HandshakeMessage,
        sink: &ConnSink,
    ) -> Result<(), End> {
        if !(pair.is_datagram() && answer.routed && self.nic.has_route(answer.adapter)) {
            let link = self.medium.link(socket, self.handle(token), None)?;
            let carrier = self.carrier(pair, answer);
            self.add_link(table, token, &carrier);
            carrier.start(link, Some(sink.clone()).filter(|_| !pair.is_datagram()), &answer.private_data);
            // The event that brought the answer may also have been the one for frames, or for the socket's end.
            self.handle(token).recall();
        }
        if pair.is_datagram() {
            sink.resolved(datagram_peer(answer), &answer.private_data);
        }
        Ok(())
    }

    /// The queue pair that a new link belongs to.
    fn carrier(&self, pair: &Pair<M>, peer: &HandshakeMessage) -> Pair<M> {
        if pair.is_datagram() { self.nic.add_route(peer.adapter) } else { pair.clone() }
    }

    fn answer(&self, mut pending: Pending<M>, pair: &Pair<M>, private_data: &[u8], sink: &ConnSink) -> Result<(), End> {
        pending.socket.check(&self.medium);
        let (socket, token, request) = (pending.socket.take()?, pending.token, &pending.request);
        let routed = pair.is_datagram() && self.nic.has_route(request.adapter);
        let handshake = HandshakeMessage { routed, ..self.handshake(Verb::Accept, pair, private_data) };
        let established = || {
            if !pair.is_datagram() {
                sink.established(&[])
            }
        };
        let link = self.medium.link(
            socket,
            self.handle(token),
            Some(Answer { handshake: &handshake, established: &established }),
        )?;
        pending.linked = true;
        let carrier = self.carrier(pair, request);
        self.add_link(&mut self.table.lock(), token, &carrier);
        carrier.start(link, Some(sink.clone()).filter(|_| !pair.is_datagram()), &[]);
        // The socket's events went unheard while the link was being made.
        self.handle(token).recall();
        if pair.is_datagram() {
            sink.resolved(datagram_peer(request), &[]);
        }
        Ok(())
    }
}

fn datagram_peer(handshake: &HandshakeMessage) -> DatagramPeer {
    DatagramPeer { route: handshake.adapter, queue_pair: handshake.queue_pair }
}

impl<M: Medium> Connector<M::Link> for SocketConnector<M> {
    fn connect(&self, pair: &Pair<M>, dial: Dial<'_>, sink: ConnSink) -> Result<()> {
        let reactor = &self.reactor;
        let request =
            HandshakeMessage { qualifier: dial.qualifier, ..reactor.handshake(Verb::Request, pair, dial.private_data) };
        let dialled = reactor.medium.dial(dial.address, dial.qualifier)?;
        match dialled.and_then(|mut socket| reactor.medium.send(&mut socket, &request).map(|()| socket)) {
            Ok(mut socket) => {
                // The lock keeps the socket's first event from finding no entry.
                let mut table = reactor.table.lock();
                let interest =
                    if reactor.medium.is_sending(&socket) { M::INTEREST | Interest::WRITABLE } else { M::INTEREST };
                let token = reactor.register(&mut socket, interest)?;
                table.entries.insert(token, Entry::Connecting(Connecting { socket, pair: pair.clone(), sink }));
                let mut attempts = self.attempts.lock();
                // A datagram endpoint can have thousands under way, so they are sifted only when the list would grow.
                if attempts.len() == attempts.capacity() {
                    attempts.retain(|token| matches!(table.entries.get(token), Some(Entry::Connecting(_))));
                    let live = attempts.len();
                    attempts.reserve(live);
                }
                attempts.push(token);
            }
            Err(end) => sink.ended(end),
        }
        Ok(())
    }

    fn accept(&self, pair: &Pair<M>, request: Box<dyn provider::Request>, private_data: &[u8], sink: ConnSink) {
        let pending = (request as Box<dyn Any>).downcast::<Pending<M>>();
        let pending = pending.map_err(|_| End::Broken("the request comes from another provider".into()));
        pending
            .and_then(|pending| self.reactor.answer(*pending, pair, private_data, &sink))
            .unwrap_or_else(|end| sink.ended(end));
    }

    fn abandon(&self, _: &Pair<M>) {
        let attempts = std::mem::take(&mut *self.attempts.lock());
        for token in attempts {
            let mut table = self.reactor.table.lock();
            if matches!(table.entries.get(&token), Some(Entry::Connecting(_))) {
                table.entries.remove(&token);
            }
        }
    }
}
