//! The datagram protocol of `ucm`: all of an adapter's connections, over one lossy queue pair.
//!
//! Any thread may make the consumer's calls. Only [`DatagramCm::handle_message`] and [`DatagramCm::handle_timeout`]
//! destroy records, so the thread that makes those two calls is the only one that does.

mod config;
mod inbound;
mod outbound;
mod pacing;
mod table;
mod timing;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Instant;

pub use config::Config;
use outbound::Outbox;
use pacing::Window;
use table::{Exchange, Key, Record, State, Table};
use timing::{RoundTrip, Schedule};

use crate::Ending;
use crate::order::DisconnectOrder;
use crate::wire::{Address, Block, Message, Offer, Op, Party, PrivateData, Service};

/// An initiator's port is its record's id. These lie above every listener's port.
const RECORD_IDS: std::ops::Range<u32> = 1 << 16..1 << 24;

/// Names a connection, or a request for one. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u64);

/// What the owner of a [`DatagramCm`] has to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Answer with [`DatagramCm::accept`], [`DatagramCm::reject`] or [`DatagramCm::close`].
    Requested {
        /// The listener.
        port: u16,
        /// The requester's adapter.
        from: Address,
        /// Our adapter, as the requester knows it. The reply must come from this GID.
        to: Address,
        /// The requester's endpoint.
        offer: Offer,
    },
    /// Make the queue pair ready, then call [`DatagramCm::confirm`] or [`DatagramCm::close`].
    Replied(Offer),
    /// The requester has confirmed our reply.
    Established,
    /// Nothing follows.
    Ended(Ending),
}

/// A message to send.
#[derive(Clone, Copy, Debug)]
pub struct Transmit {
    /// The adapter that it is for.
    pub to: Address,
    /// The message. Its source block has the GID to send from.
    pub message: Message,
}

/// The adapter holds as many connection records as it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("all {0} connection records are in use; raise DAPL_UCM_ARRAY_BITS")]
pub struct TableFull(pub usize);

/// How much a [`DatagramCm`] holds, and has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// Connection records.
    pub records: usize,
    /// Entries in every table and queue, but for the listeners.
    pub entries: usize,
    /// Times that a record or a peer was looked at.
    pub visits: u64,
    /// Messages waiting to be sent, and disconnects waiting for an answer.
    pub unfinished: usize,
}

/// One adapter's side of the protocol.
#[derive(Debug)]
pub struct DatagramCm {
    config: Config,
    local: Address,
    by_gid: bool,
    random: fastrand::Rng,
    next_id: u64,
    table: Table,
    listeners: HashSet<u16>,
    /// For each port, the requests that await a decision.
    undecided: HashMap<u32, usize>,
    /// Records in timewait. All stay equally long, so the oldest is first.
    expiries: VecDeque<(Instant, Id)>,
    disconnecting: usize,
    round_trip: RoundTrip,
    window: Window,
    outbox: Outbox,
    events: VecDeque<(Id, Event)>,
    disconnects: DisconnectOrder<Address, Id>,
}

impl DatagramCm {
    /// `local` is the queue pair that carries the messages. Unless `by_gid`, peers are told apart by LID.
    pub fn new(config: Config, local: Address, by_gid: bool, seed: u64, now: Instant) -> DatagramCm {
        let mut random = fastrand::Rng::with_seed(seed);
        DatagramCm {
            config,
            local,
            by_gid,
            // A new process may inherit a QPN, and its requests must not look like the old one's.
            next_id: random.u32(RECORD_IDS).into(),
            random,
            table: Table::default(),
            listeners: HashSet::new(),
            undecided: HashMap::new(),
            expiries: VecDeque::new(),
            disconnecting: 0,
            round_trip: RoundTrip::default(),
            window: Window::for_adapter(),
            outbox: Outbox::new(now),
            events: VecDeque::new(),
            disconnects: DisconnectOrder::default(),
        }
    }

    /// Follows the port's LID, which a subnet manager can change.
    pub fn set_lid(&mut self, lid: u16) {
        self.local.lid = lid;
    }

    /// Follows the queue pair that carries the messages, which is replaced if it fails for good.
    pub fn set_qpn(&mut self, qpn: u32) {
        self.local.qpn = qpn;
    }

    /// Starts to take requests on `port`. Returns `false` if it is taken.
    pub fn listen(&mut self, port: u16) -> bool {
        self.listeners.insert(port)
    }

    /// Stops taking requests on `port`. Those already reported can still be answered.
    pub fn unlisten(&mut self, port: u16) {
        self.listeners.remove(&port);
    }

    /// Asks the listener on `port` of the adapter `to` for a connection.
    pub fn connect(&mut self, to: Address, port: u16, offer: &Offer) -> Result<Id, TableFull> {
        // Records in timewait give way, but not on this thread.
        if self.table.len().saturating_sub(self.expiries.len()) >= self.config.max_records {
            return Err(TableFull(self.config.max_records));
        }
        let (id, key) = loop {
            let (id, local_port) = self.new_id();
            let key = Key { peer: self.identity(to), peer_port: port.into(), local_port };
            if self.table.find(&key).is_none() {
                break (id, key);
            }
        };
        let message = Message {
            from: Party { port: key.local_port, qpn: self.local.qpn, record: key.local_port },
            to: Party { port: key.peer_port, qpn: to.qpn, record: 0 },
            ..Message::new(Op::Request, offer, Block::target(to))
        };
        self.insert(id, key, State::Queued, message);
        if let Some(peer) = self.table.peer(key.peer) {
            peer.waiting.push_back(id);
        }
        self.offer_turn(key.peer);
        Ok(id)
    }

    /// Sends the reply. Returns `false` if the requester has gone.
    pub fn accept(&mut self, id: Id, offer: &Offer, now: Instant) -> bool {
        let Some(record) = self.table.get(id).filter(|record| record.state == State::Deciding) else { return false };
        let Message { from, to, destination, .. } = record.message;
        record.message = Message { from, to, ..Message::new(Op::Reply, offer, destination) };
        self.enter(id, State::AwaitingReady, now);
        self.queue_urgent(id);
        true
    }

    /// Says no on the consumer's behalf.
    pub fn reject(&mut self, id: Id, data: PrivateData, now: Instant) {
        if let Some(record) = self.table.get(id).filter(|record| record.state == State::Deciding) {
            record.message.data = data;
            self.enter(id, State::Timewait(Some(Op::Reject)), now);
            self.answer(id, Op::Reject);
        }
    }

    /// Confirms the reply. The connection is then established.
    pub fn confirm(&mut self, id: Id, now: Instant) {
        if self.table.state(id) == Some(State::Replied) {
            self.become_connected(id, now);
            self.answer(id, Op::Ready);
        }
    }

    /// Notes that data arrived, which proves that the reply did. Returns whether this established the connection;
    /// if so, [`Event::Established`] will not follow.
    pub fn handle_data(&mut self, id: Id, now: Instant) -> bool {
        let early = self.table.state(id) == Some(State::AwaitingReady);
        if early {
            self.become_connected(id, now);
        }
        early
    }

    /// Ends the connection, the attempt or the request, and tells the peer. No new event follows.
    pub fn close(&mut self, id: Id, now: Instant) {
        match self.table.state(id) {
            // The listener hears of it only if it accepts.
            Some(State::Queued | State::AwaitingReply) => self.enter(id, State::Timewait(Some(Op::Refuse)), now),
            Some(State::Deciding | State::Replied) => {
                self.enter(id, State::Timewait(Some(Op::Refuse)), now);
                self.answer(id, Op::Refuse);
            }
            Some(State::AwaitingReady | State::Connected) => {
                self.enter(id, State::Disconnecting, now);
                self.queue_paced(id);
            }
            Some(State::Disconnecting | State::Timewait(_)) | None => self.disconnects.cancel(id),
        }
    }

    /// Ends everything shared with an adapter that is known to have closed.
    pub fn handle_peer_lost(&mut self, peer: Address, now: Instant) {
        let Some(peer) = self.table.peer(self.identity(peer)) else { return };
        for id in peer.records.clone() {
            let ending = match self.table.state(id) {
                Some(State::Timewait(_)) | None => continue,
                Some(State::Disconnecting) => {
                    self.retire(id, now);
                    continue;
                }
                Some(State::Queued | State::AwaitingReply) => Ending::NoListener,
                Some(State::Connected) => Ending::Disconnected,
                Some(State::Deciding | State::Replied | State::AwaitingReady) => Ending::Refused,
            };
            self.end(id, ending, now);
        }
    }

    /// The connection that a message from [`poll_transmit`](Self::poll_transmit) belongs to.
    pub fn owner(&self, transmit: &Transmit) -> Option<Id> {
        let Message { from, to, .. } = transmit.message;
        self.table.find(&Key { peer: self.identity(transmit.to), peer_port: to.port, local_port: from.port })
    }

    /// The next thing to act on.
    pub fn poll_event(&mut self) -> Option<(Id, Event)> {
        self.events.pop_front().or_else(|| Some((self.disconnects.poll()?, Event::Ended(Ending::Disconnected))))
    }

    /// How much is held, and has been done.
    pub fn load(&self) -> Load {
        let queued = self.outbox.len() + self.expiries.len() + self.events.len() + self.disconnects.entries();
        Load {
            records: self.table.len(),
            entries: self.table.entries() + self.undecided.len() + queued,
            visits: self.table.visits,
            unfinished: self.outbox.urgent_len() + self.disconnecting,
        }
    }

    /// An address passed as text loses its GID, so where the LID is enough it alone is compared.
    fn identity(&self, address: Address) -> Address {
        if self.by_gid { address } else { Address { gid: std::net::Ipv6Addr::UNSPECIFIED, ..address } }
    }

    /// The id for our callers, and its form on the wire.
    fn new_id(&mut self) -> (Id, u32) {
        let id = self.next_id;
        self.next_id += 1;
        let span = u64::from(RECORD_IDS.end - RECORD_IDS.start);
        (Id(id), RECORD_IDS.start + (id % span) as u32)
    }

    fn insert(&mut self, id: Id, key: Key, state: State, message: Message) {
        let initiated = state == State::Queued;
        let record = Record { key, state, initiated, message, exchange: Exchange::default(), deadline: None };
        self.table.insert(id, record, self.round_trip);
    }

    /// Every change of state passes here, and gives back what the old state held.
    fn enter(&mut self, id: Id, state: State, now: Instant) {
        self.leave_window(id);
        self.table.set_deadline(id, None);
        let Some(record) = self.table.get(id) else { return };
        record.exchange = Exchange::default();
        match std::mem::replace(&mut record.state, state) {
            State::Deciding => {
                let port = record.key.local_port;
                match self.undecided.get_mut(&port) {
                    Some(count) if *count > 1 => *count -= 1,
                    _ => drop(self.undecided.remove(&port)),
                }
            }
            State::AwaitingReady => self.disconnects.stop_awaiting(&record.key.peer, id),
            State::Disconnecting => self.disconnecting -= 1,
            _ => {}
        }
        match state {
            State::AwaitingReady => self.disconnects.await_confirmation(record.key.peer, id),
            State::Disconnecting => self.disconnecting += 1,
            State::Timewait(_) => self.expiries.push_back((now + self.config.timewait, id)),
            _ => {}
        }
    }

    fn become_connected(&mut self, id: Id, now: Instant) {
        let Some(record) = self.table.get(id) else { return };
        let state = match record.message.source.service() {
            // Datagram endpoints have only exchanged addresses, and never disconnect.
            Ok(Service::Datagram) => State::Timewait(record.initiated.then_some(Op::Ready)),
            _ => State::Connected,
        };
        self.enter(id, state, now);
    }

    /// Moves to timewait, remembering whether a late reply is to be confirmed or refused.
    fn retire(&mut self, id: Id, now: Instant) {
        let Some(record) = self.table.get(id) else { return };
        let answer = match record.state {
            State::Connected | State::Disconnecting => record.initiated.then_some(Op::Ready),
            _ => Some(Op::Refuse),
        };
        self.enter(id, State::Timewait(answer), now);
    }

    fn end(&mut self, id: Id, ending: Ending, now: Instant) {
        self.retire(id, now);
        match self.table.get(id) {
            Some(record) if ending == Ending::Disconnected => {
                self.disconnects.handle_disconnect(&record.key.peer, id, now)
            }
            _ => self.events.push_back((id, Event::Ended(ending))),
        }
    }
}
