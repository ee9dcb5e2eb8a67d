//! What is sent next, and what time does to a record.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::pacing::Bucket;
use super::table::{Record, State};
use super::{Config, DatagramCm, Id, Schedule, Transmit};
use crate::Ending;
use crate::wire::{Address, Message, Op, PrivateData};

/// Past this many queued messages, those that the peer will ask for again are dropped.
const OPTIONAL_LIMIT: usize = 1024;
/// Timewait may run over by this much, so that records expire in batches and the thread wakes rarely.
const EXPIRY_SLACK: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Urgent {
    /// Sent once.
    Loose(Message),
    /// What a record sends in this state until it is answered.
    Tracked(Id, State),
}

/// The transmit queues, in the order that they are served.
#[derive(Debug)]
pub(super) struct Outbox {
    /// Answers. They end work at the peer, so they never wait.
    urgent: VecDeque<Urgent>,
    /// Resends and disconnects.
    paced: VecDeque<(Id, State)>,
    /// Peers with a new request and room for it.
    turns: VecDeque<Address>,
    bucket: Bucket,
}

impl Outbox {
    pub fn new(now: Instant) -> Outbox {
        Outbox { urgent: VecDeque::new(), paced: VecDeque::new(), turns: VecDeque::new(), bucket: Bucket::new(now) }
    }

    pub fn len(&self) -> usize {
        self.urgent.len() + self.paced.len() + self.turns.len()
    }

    pub fn urgent_len(&self) -> usize {
        self.urgent.len()
    }

    pub fn push_optional(&mut self, message: Message) {
        if self.urgent.len() < OPTIONAL_LIMIT {
            self.urgent.push_back(Urgent::Loose(message));
        }
    }
}

impl Record {
    fn says(&self, op: Op) -> Message {
        let has_data = matches!(op, Op::Request | Op::Reply | Op::Reject);
        Message { op, data: if has_data { self.message.data } else { PrivateData::EMPTY }, ..self.message }
    }

    fn resending(&self, config: &Config) -> Option<(Op, Schedule)> {
        match self.state {
            State::AwaitingReply => Some((Op::Request, config.request())),
            State::AwaitingReady => Some((Op::Reply, config.reply())),
            State::Disconnecting => Some((Op::Disconnect, config.disconnect())),
            _ => None,
        }
    }
}

impl DatagramCm {
    /// The next message to send. Its timer starts now, so call this only when there is room to send it.
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Transmit> {
        let message = self.next_urgent(now).or_else(|| self.next_paced(now))?;
        Some(Transmit { to: Address { qpn: message.to.qpn, ..message.destination.address() }, message })
    }

    /// When to call [`handle_timeout`](Self::handle_timeout) and [`poll_transmit`](Self::poll_transmit) again.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let crowded = self.table.len() > self.config.max_records;
        let expiry = self.expiries.front().map(|(expiry, _)| if crowded { now } else { *expiry + EXPIRY_SLACK });
        let paced = !self.outbox.paced.is_empty() || (!self.outbox.turns.is_empty() && self.window.has_room());
        let token = paced.then(|| self.outbox.bucket.next_token());
        [self.table.next_deadline(), self.disconnects.poll_timeout(), expiry, token].into_iter().flatten().min()
    }

    /// Resends, gives up on and destroys whatever is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(id) = self.table.pop_due(now) {
            self.on_deadline(id, now);
        }
        self.disconnects.handle_timeout(now);
        while let Some(&(_, id)) = self.expiries.front().filter(|(expiry, _)| *expiry <= now) {
            self.expiries.pop_front();
            self.table.remove(id);
        }
        self.make_room();
    }

    /// Cuts timewait short rather than turn a connection away.
    pub(super) fn make_room(&mut self) {
        while (self.table.len() >= self.config.max_records || self.expiries.len() > self.config.max_records)
            && let Some((_, id)) = self.expiries.pop_front()
        {
            self.table.remove(id);
        }
    }

    fn on_deadline(&mut self, id: Id, now: Instant) {
        let Some((record, peer)) = self.table.with_peer(id) else { return };
        let (Some((_, schedule)), Some(sent)) = (record.resending(&self.config), record.exchange.first_sent) else {
            return;
        };
        if now - sent >= schedule.give_up {
            return match record.state {
                State::AwaitingReply => self.end(id, Ending::Unreachable, now),
                State::AwaitingReady => self.end(id, Ending::Broken, now),
                _ => self.retire(id, now),
            };
        }
        if record.exchange.timeouts == 0 {
            peer.round_trip.back_off();
        }
        if record.exchange.in_window {
            peer.window.halve(sent, now);
            self.window.halve(sent, now);
        }
        record.exchange.timeouts += 1;
        self.queue_paced(id);
        // The listener may be collecting requests before it answers any, so a late one must not hold up the rest.
        self.leave_window(id);
    }

    fn next_urgent(&mut self, now: Instant) -> Option<Message> {
        loop {
            match self.outbox.urgent.pop_front()? {
                Urgent::Loose(message) => return Some(message),
                Urgent::Tracked(id, state) => {
                    if let Some(message) = self.send_tracked(id, state, now) {
                        return Some(message);
                    }
                }
            }
        }
    }

    fn next_paced(&mut self, now: Instant) -> Option<Message> {
        while self.outbox.bucket.next_token() <= now {
            let (id, state) = self.outbox.paced.pop_front().or_else(|| self.admit_request())?;
            if let Some(message) = self.send_tracked(id, state, now) {
                self.outbox.bucket.take(now);
                return Some(message);
            }
        }
        None
    }

    /// Takes a new request from the peer whose turn it is, and counts it against the windows.
    fn admit_request(&mut self) -> Option<(Id, State)> {
        while self.window.has_room() {
            let address = self.outbox.turns.pop_front()?;
            let Some(peer) = self.table.peer(address) else { continue };
            peer.has_turn = false;
            let next = if peer.window.has_room() { peer.waiting.pop_front() } else { None };
            let mut admitted = None;
            if let Some(id) = next
                && let Some((record, peer)) = self.table.with_peer(id)
                && record.state == State::Queued
            {
                record.state = State::AwaitingReply;
                record.exchange.in_window = true;
                peer.window.take();
                self.window.take();
                admitted = Some((id, record.state));
            }
            self.offer_turn(address);
            if admitted.is_some() {
                return admitted;
            }
        }
        None
    }

    /// Gives `None` if the record has moved on since it was queued.
    fn send_tracked(&mut self, id: Id, state: State, now: Instant) -> Option<Message> {
        let (record, peer) = self.table.with_peer(id).filter(|(record, _)| record.state == state)?;
        let (op, schedule) = record.resending(&self.config)?;
        let message = Message { resends: record.exchange.sends, ..record.says(op) };
        let exchange = &mut record.exchange;
        exchange.queued = false;
        exchange.sends = exchange.sends.saturating_add(1);
        let elapsed = now - *exchange.first_sent.get_or_insert(now);
        if record.deadline.is_none() {
            let wait = schedule.wait(elapsed, exchange.timeouts, peer.round_trip.timeout(), self.random.f64());
            self.table.set_deadline(id, Some(now + wait));
        }
        Some(message)
    }

    pub(super) fn offer_turn(&mut self, address: Address) {
        if let Some(peer) = self.table.peer(address)
            && !peer.has_turn
            && !peer.waiting.is_empty()
            && peer.window.has_room()
        {
            peer.has_turn = true;
            self.outbox.turns.push_back(address);
        }
    }

    pub(super) fn leave_window(&mut self, id: Id) {
        if let Some((record, peer)) = self.table.with_peer(id)
            && std::mem::take(&mut record.exchange.in_window)
        {
            peer.window.release();
            self.window.release();
            let address = record.key.peer;
            self.offer_turn(address);
        }
    }

    /// Learns from the answer to a record's tracked message.
    pub(super) fn note_answer(&mut self, id: Id, now: Instant) {
        let Some((record, peer)) = self.table.with_peer(id) else { return };
        if let (1, Some(sent)) = (record.exchange.sends, record.exchange.first_sent) {
            peer.round_trip.sample(now - sent);
            self.round_trip.sample(now - sent);
        }
        if record.exchange.in_window {
            peer.window.grow();
            self.window.grow();
        }
    }

    /// Queues the record's tracked message ahead of the paced ones.
    pub(super) fn queue_urgent(&mut self, id: Id) {
        if let Some(record) = self.table.get(id)
            && !std::mem::replace(&mut record.exchange.queued, true)
        {
            self.outbox.urgent.push_back(Urgent::Tracked(id, record.state));
        }
    }

    /// Queues the record's tracked message for a token.
    pub(super) fn queue_paced(&mut self, id: Id) {
        if let Some(record) = self.table.get(id)
            && !std::mem::replace(&mut record.exchange.queued, true)
        {
            self.outbox.paced.push_back((id, record.state));
        }
    }

    /// Queues an answer that the consumer has just given.
    pub(super) fn answer(&mut self, id: Id, op: Op) {
        if let Some(record) = self.table.get(id) {
            self.outbox.urgent.push_back(Urgent::Loose(record.says(op)));
        }
    }

    /// Queues an answer that a peer can draw from us as often as it likes.
    pub(super) fn repeat(&mut self, id: Id, op: Op) {
        if let Some(record) = self.table.get(id) {
            self.outbox.push_optional(record.says(op));
        }
    }
}
