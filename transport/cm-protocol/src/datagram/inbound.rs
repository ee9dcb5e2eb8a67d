//! What each message does in each state.

use std::time::Instant;

use super::table::{Key, State};
use super::{DatagramCm, Event, Id};
use crate::Ending;
use crate::wire::{self, Address, Block, Message, Op, Party, PrivateData};

impl DatagramCm {
    /// Takes a message from the network. One that makes no sense is dropped.
    pub fn handle_message(&mut self, message: &Message, now: Instant) {
        if message.to.qpn != self.local.qpn || !wire::is_qpn(message.from.qpn) {
            return log::debug!("dropped a message between queue pairs {:?} and {:?}", message.from, message.to);
        }
        let key =
            Key { peer: self.identity(message.sender()), peer_port: message.from.port, local_port: message.to.port };
        match (self.table.find(&key), message.op) {
            (Some(id), Op::Request) => self.on_repeated_request(id, key, message),
            (Some(id), _) => self.on_known(id, message, now),
            (None, Op::Request) => self.on_request(key, message),
            // Our record has expired, and the peer would otherwise go on asking.
            (None, Op::Disconnect) => self.bounce(message, Op::Disconnected),
            (None, op) => log::debug!("dropped a {op:?} that matches no connection"),
        }
    }

    fn on_request(&mut self, key: Key, request: &Message) {
        let offer = match request.offer() {
            Ok(offer) => offer,
            Err(error) => return log::debug!("dropped a request: {error}"),
        };
        let Some(port) = u16::try_from(key.local_port).ok().filter(|port| self.listeners.contains(port)) else {
            return self.bounce(request, Op::Refuse);
        };
        self.make_room();
        let undecided = self.undecided.get(&key.local_port).copied().unwrap_or(0);
        if undecided >= self.config.backlog || self.table.len() >= self.config.max_records {
            return log::debug!("put off a request: {undecided} are unanswered, of {} records", self.table.len());
        }
        self.undecided.insert(key.local_port, undecided + 1);

        let (id, record) = self.new_id();
        let to =
            if self.by_gid { Address { gid: request.destination.address().gid, ..self.local } } else { self.local };
        let refusal = Message {
            from: Party { record, ..request.to },
            source: Block::new(Address { qpn: 0, ..to }, offer.service),
            to: request.from,
            ..reversed(request, Op::Refuse)
        };
        self.insert(id, key, State::Deciding, refusal);
        self.events.push_back((id, Event::Requested { port, from: request.sender(), to, offer }));
    }

    /// Every request is checked, whatever its resend count: the first copy may be the last to arrive.
    fn on_repeated_request(&mut self, id: Id, key: Key, request: &Message) {
        let Some(record) = self.table.get(id).filter(|record| !record.initiated) else { return };
        let same = record.message.destination == request.source && record.message.to.record == request.from.record;
        match record.state {
            State::AwaitingReady if same => self.queue_urgent(id),
            State::Timewait(Some(op)) if same => self.repeat(id, op),
            // The original gives a port to another endpoint as soon as it is free.
            State::Timewait(_) if !same && request.offer().is_ok() => {
                self.table.remove(id);
                self.on_request(key, request);
            }
            _ => {}
        }
    }

    fn on_known(&mut self, id: Id, message: &Message, now: Instant) {
        let Some(record) = self.table.get(id) else { return };
        let differ = |ours: u32, theirs: u32| ours != 0 && theirs != 0 && ours != theirs;
        if differ(record.message.from.record, message.to.record)
            || differ(record.message.to.record, message.from.record)
        {
            return log::debug!("dropped a {:?} for an earlier connection between the same ports", message.op);
        }
        let initiated = record.initiated;
        match (record.state, message.op) {
            (State::AwaitingReply, Op::Reply) => self.on_reply(id, message, now),
            (State::AwaitingReply, Op::Reject) => self.turned_down(id, Ending::Rejected(message.data), now),
            (State::AwaitingReply, Op::Refuse) if message.from.record == 0 => {
                self.turned_down(id, Ending::NoListener, now);
            }
            (State::AwaitingReply, Op::Refuse) => self.turned_down(id, Ending::Refused, now),
            (State::AwaitingReply | State::Replied | State::Deciding, Op::Disconnect) => {
                self.end(id, Ending::Refused, now);
            }

            (State::AwaitingReady, Op::Ready) => {
                self.note_answer(id, now);
                self.become_connected(id, now);
                self.events.push_back((id, Event::Established));
            }
            (State::AwaitingReady, Op::Refuse) => self.end(id, Ending::Refused, now),
            // Only a connected requester disconnects, so its confirmation was lost.
            (State::AwaitingReady, Op::Disconnect) => {
                self.events.push_back((id, Event::Established));
                self.enter(id, State::Connected, now);
                self.end(id, Ending::Disconnected, now);
            }

            (State::Connected | State::Disconnecting, Op::Reply) if initiated => self.repeat(id, Op::Ready),
            (State::Connected, Op::Disconnect) => self.end(id, Ending::Disconnected, now),
            (State::Disconnecting, Op::Disconnected) => {
                self.note_answer(id, now);
                self.retire(id, now);
            }
            (State::Disconnecting, Op::Disconnect | Op::Refuse) => self.retire(id, now),

            (State::Timewait(Some(op)), Op::Reply) if initiated => self.repeat(id, op),
            _ => {}
        }
        if message.op == Op::Disconnect {
            self.repeat(id, Op::Disconnected);
        }
    }

    fn on_reply(&mut self, id: Id, reply: &Message, now: Instant) {
        let Some(record) = self.table.get(id) else { return };
        let offer = match reply.offer() {
            Ok(offer) if record.message.source.service() == Ok(offer.service) => offer,
            unusable => return log::debug!("dropped a reply that does not fit its request: {unusable:?}"),
        };
        record.message.to.record = reply.from.record;
        record.message.destination = reply.source;
        self.note_answer(id, now);
        self.enter(id, State::Replied, now);
        self.events.push_back((id, Event::Replied(offer)));
    }

    fn turned_down(&mut self, id: Id, ending: Ending, now: Instant) {
        self.note_answer(id, now);
        self.end(id, ending, now);
    }

    /// Answers a message that has no record, and makes none.
    fn bounce(&mut self, message: &Message, op: Op) {
        self.outbox.push_optional(reversed(message, op));
    }
}

/// A message back to the sender of `message`, without record ids.
fn reversed(message: &Message, op: Op) -> Message {
    Message {
        op,
        from: Party { record: 0, ..message.to },
        to: Party { record: 0, ..message.from },
        resends: 0,
        reads_in: 0,
        mtu: None,
        source: message.destination,
        destination: message.source,
        preferred_gid: None,
        data: PrivateData::EMPTY,
    }
}
