//! The socket protocol of `openib`: one byte stream for each connection, open for its whole life.
//!
//! A request is answered by a reply or a reject, each of which is a [`Message`]. The requester confirms a reply with
//! the bytes `00 09 00 05`, and either side ends the connection with `00 00 de ad`. Datagram endpoints close the
//! socket after the confirmation.
//!
//! After a refused connect, the original sends its next request with two bytes too many, which no version 9 listener
//! can read.

use std::time::Instant;

use crate::Ending;
use crate::wire::{self, Message, Offer, Op, PrivateData, Service};

const READY: [u8; 4] = [0, wire::VERSION as u8, 0, Op::Ready as u8];
const GOODBYE: [u8; 4] = [0, 0, 0xde, 0xad];
/// More than a peer may send in all, so bytes past it cannot change the outcome.
const INBOX_LIMIT: usize = 2 * wire::MAX_LEN;

/// What the owner of a [`Handshake`] has to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Answer with [`Handshake::accept`], [`Handshake::reject`] or [`Handshake::close`].
    Requested(Offer),
    /// Make the queue pair ready, then call [`Handshake::confirm`] or [`Handshake::close`].
    Replied(Offer),
    /// The requester has confirmed our reply.
    Established,
    /// Nothing follows.
    Ended(Ending),
}

/// How a stream stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The peer's host closed or reset it.
    Closed,
    /// The peer's host stopped answering.
    Silent,
}

#[derive(Clone, Copy, Debug)]
enum State {
    AwaitingReply,
    Replied,
    AwaitingRequest,
    Deciding(Message),
    AwaitingReady { established: bool },
    Connected,
    Finished,
}

/// One side of one connection.
#[derive(Debug)]
pub struct Handshake {
    state: State,
    service: Service,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    stop: Option<Stop>,
    deadline: Option<Instant>,
}

impl Handshake {
    /// Starts the active side. The consumer's connect timeout bounds its wait for a reply.
    pub fn initiate(request: &Message) -> Handshake {
        let service = request.source.service().unwrap_or(Service::Reliable);
        Handshake { service, outbox: request.encode(), ..Handshake::new(State::AwaitingReply) }
    }

    /// Starts the passive side. Its listener bounds the wait for a request.
    pub fn respond() -> Handshake {
        Handshake::new(State::AwaitingRequest)
    }

    fn new(state: State) -> Handshake {
        Handshake {
            state,
            service: Service::Reliable,
            inbox: Vec::new(),
            outbox: Vec::new(),
            stop: None,
            deadline: None,
        }
    }

    /// Takes bytes from the stream, split in any way.
    pub fn handle_bytes(&mut self, bytes: &[u8]) {
        let room = INBOX_LIMIT - self.inbox.len();
        self.inbox.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    /// Notes that no more bytes will come. Those already taken still count.
    pub fn handle_stop(&mut self, stop: Stop) {
        self.stop.get_or_insert(stop);
    }

    /// Gives up on a peer whose time has run out.
    pub fn handle_timeout(&mut self, now: Instant) {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            self.handle_stop(Stop::Silent);
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadline
    }

    /// The bytes to write. The original reads a header with one call, so write them in one piece.
    pub fn poll_transmit(&self) -> &[u8] {
        &self.outbox
    }

    /// Notes that the first `count` bytes of [`poll_transmit`](Self::poll_transmit) are written.
    pub fn transmitted(&mut self, count: usize) {
        self.outbox.drain(..count);
    }

    /// Whether the stream can be closed, once nothing is left to write.
    pub fn is_finished(&self) -> bool {
        matches!(self.state, State::Finished)
    }

    /// Whether a request has arrived and waits for its answer.
    pub fn is_deciding(&self) -> bool {
        matches!(self.state, State::Deciding(_))
    }

    /// The next thing to act on. Call it until it returns `None`, after every other call.
    pub fn poll_event(&mut self) -> Option<Event> {
        match self.state {
            State::AwaitingReply => self.read_reply(),
            State::AwaitingRequest => self.read_request(),
            State::AwaitingReady { established } => self.read_ready(established),
            State::Deciding(_) if !self.inbox.is_empty() || self.stop.is_some() => self.end(Ending::Refused),
            State::Connected if !self.inbox.is_empty() => self.end(Ending::Disconnected),
            State::Connected => self.end_if_stopped(Ending::Disconnected, Ending::Broken),
            State::Deciding(_) | State::Replied | State::Finished => None,
        }
    }

    fn read_reply(&mut self) -> Option<Event> {
        // A listener that closes takes the requests in its backlog with it.
        let closed = if self.inbox.is_empty() { Ending::NoListener } else { Ending::Broken };
        let message = match self.read_message() {
            Ok(Some(message)) => message,
            Ok(None) => return self.end_if_stopped(closed, Ending::Unreachable),
            Err(error) => return self.violated(error),
        };
        match (message.op, message.offer()) {
            (Op::Reject, _) => self.end(Ending::Rejected(message.data)),
            (Op::Refuse, _) => self.end(Ending::Refused),
            (Op::Reply, Ok(offer)) if offer.service == self.service => {
                self.state = State::Replied;
                Some(Event::Replied(offer))
            }
            (Op::Reply, Err(error)) => self.violated(error),
            (op, _) => self.violated(format_args!("{op:?} does not answer this request")),
        }
    }

    fn read_request(&mut self) -> Option<Event> {
        let message = match self.read_message() {
            Ok(Some(message)) => message,
            Ok(None) => return self.end_if_stopped(Ending::Refused, Ending::Broken),
            Err(error) => return self.violated(error),
        };
        match (message.op, message.offer()) {
            (Op::Request, Ok(_)) if !self.inbox.is_empty() => self.violated("bytes follow the request"),
            (Op::Request, Ok(offer)) => {
                self.state = State::Deciding(message);
                self.service = offer.service;
                Some(Event::Requested(offer))
            }
            (Op::Request, Err(error)) => self.violated(error),
            (op, _) => self.violated(format_args!("{op:?} came before a request")),
        }
    }

    fn read_ready(&mut self, established: bool) -> Option<Event> {
        let gone = if established { Ending::Disconnected } else { Ending::Refused };
        let Some(&word) = self.inbox.first_chunk() else { return self.end_if_stopped(gone, Ending::Broken) };
        if word == GOODBYE {
            return self.end(gone);
        }
        if Op::from_prefix(word) != Ok(Op::Ready) {
            return self.violated(format_args!("{word:02x?} is not a confirmation"));
        }
        self.inbox.drain(..word.len());
        self.become_connected();
        if established { self.poll_event() } else { Some(Event::Established) }
    }

    fn read_message(&mut self) -> Result<Option<Message>, wire::WireError> {
        let Some((message, len)) = Message::decode_prefix(&self.inbox)? else { return Ok(None) };
        self.inbox.drain(..len);
        Ok(Some(message))
    }

    /// Sends `reply`, which must be confirmed by `deadline`. Returns `false` if the requester has gone.
    pub fn accept(&mut self, reply: &Message, deadline: Instant) -> bool {
        let deciding = self.is_deciding();
        if deciding {
            self.outbox.extend(reply.encode());
            self.state = State::AwaitingReady { established: false };
            self.deadline = Some(deadline);
        }
        deciding
    }

    /// Says no on the consumer's behalf.
    pub fn reject(&mut self, data: PrivateData) {
        if let State::Deciding(request) = self.state {
            self.outbox.extend(Message { op: Op::Reject, data, ..request }.encode());
            self.finish();
        }
    }

    /// Confirms the reply. The connection is then established.
    pub fn confirm(&mut self) {
        if let State::Replied = self.state {
            self.outbox.extend(READY);
            self.become_connected();
        }
    }

    /// Notes that data arrived, which proves that the reply did. Returns whether this established the connection;
    /// if so, [`Event::Established`] will not follow.
    pub fn handle_data(&mut self) -> bool {
        let early = matches!(self.state, State::AwaitingReady { established: false });
        if early {
            self.state = State::AwaitingReady { established: true };
            self.deadline = None;
        }
        early
    }

    /// Ends the connection, the attempt or the request, and tells the peer. No event follows.
    pub fn close(&mut self) {
        match self.state {
            State::Deciding(request) => {
                self.outbox.extend(Message { op: Op::Refuse, data: PrivateData::EMPTY, ..request }.encode());
            }
            State::AwaitingReady { .. } | State::Connected => self.outbox.extend(GOODBYE),
            State::AwaitingReply => self.outbox.clear(),
            State::Replied | State::AwaitingRequest | State::Finished => {}
        }
        self.finish();
    }

    fn become_connected(&mut self) {
        self.deadline = None;
        self.state = match self.service {
            Service::Reliable => State::Connected,
            // Datagram endpoints have only exchanged addresses, and never disconnect.
            Service::Datagram => State::Finished,
        };
    }

    fn violated(&mut self, how: impl std::fmt::Display) -> Option<Event> {
        log::warn!("a peer broke the connection protocol: {how}");
        self.end(Ending::Broken)
    }

    fn end_if_stopped(&mut self, closed: Ending, silent: Ending) -> Option<Event> {
        let ending = if self.stop? == Stop::Closed { closed } else { silent };
        self.end(ending)
    }

    fn end(&mut self, ending: Ending) -> Option<Event> {
        self.outbox.clear();
        self.finish();
        Some(Event::Ended(ending))
    }

    fn finish(&mut self) {
        self.state = State::Finished;
        self.deadline = None;
    }
}
