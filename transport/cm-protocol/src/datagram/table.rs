//! Connection records, and the ways to reach one without looking at the others.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Instant;

use super::Id;
use super::pacing::Window;
use super::timing::RoundTrip;
use crate::wire::{Address, Message, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// The request waits for room in the windows.
    Queued,
    AwaitingReply,
    /// The owner is making the queue pair ready.
    Replied,
    Deciding,
    AwaitingReady,
    Connected,
    Disconnecting,
    /// Over. A late request or reply gets this answer.
    Timewait(Option<Op>),
}

/// A message that is sent until it is answered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Exchange {
    pub first_sent: Option<Instant>,
    pub sends: u8,
    pub timeouts: u32,
    /// Whether a copy waits in one of the transmit queues.
    pub queued: bool,
    /// Whether it counts against the windows.
    pub in_window: bool,
}

/// What a message must agree on to belong to a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub peer: Address,
    pub peer_port: u32,
    pub local_port: u32,
}

#[derive(Debug)]
pub(super) struct Record {
    pub key: Key,
    pub state: State,
    pub initiated: bool,
    /// Our request, reply or reject. Later messages repeat its header.
    pub message: Message,
    pub exchange: Exchange,
    pub deadline: Option<Instant>,
}

/// What is known of another adapter. It lasts as long as any record names that adapter.
#[derive(Debug)]
pub(super) struct Peer {
    pub records: BTreeSet<Id>,
    pub round_trip: RoundTrip,
    pub window: Window,
    /// Requests that have not been sent yet.
    pub waiting: VecDeque<Id>,
    /// Whether the peer has a place among those that take turns to send.
    pub has_turn: bool,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    records: HashMap<Id, Record>,
    by_key: HashMap<Key, Id>,
    peers: HashMap<Address, Peer>,
    deadlines: BTreeSet<(Instant, Id)>,
    /// Every way to a record counts here, so that a test can show that none is a scan.
    pub visits: u64,
}

impl Table {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Entries of every kind.
    pub fn entries(&self) -> usize {
        self.records.len() + self.by_key.len() + self.peers.len() + self.deadlines.len()
    }

    /// A peer not yet known starts from `round_trip`.
    pub fn insert(&mut self, id: Id, record: Record, round_trip: RoundTrip) {
        let peer = self.peers.entry(record.key.peer).or_insert_with(|| Peer {
            records: BTreeSet::new(),
            round_trip,
            window: Window::for_peer(),
            waiting: VecDeque::new(),
            has_turn: false,
        });
        peer.records.insert(id);
        self.by_key.insert(record.key, id);
        self.records.insert(id, record);
    }

    pub fn remove(&mut self, id: Id) {
        self.set_deadline(id, None);
        let Some(record) = self.records.remove(&id) else { return };
        self.by_key.remove(&record.key);
        if let Some(peer) = self.peers.get_mut(&record.key.peer) {
            peer.records.remove(&id);
            if peer.records.is_empty() {
                self.peers.remove(&record.key.peer);
            }
        }
    }

    pub fn find(&self, key: &Key) -> Option<Id> {
        self.by_key.get(key).copied()
    }

    pub fn get(&mut self, id: Id) -> Option<&mut Record> {
        self.visits += 1;
        self.records.get_mut(&id)
    }

    pub fn state(&mut self, id: Id) -> Option<State> {
        self.get(id).map(|record| record.state)
    }

    pub fn with_peer(&mut self, id: Id) -> Option<(&mut Record, &mut Peer)> {
        self.visits += 1;
        let record = self.records.get_mut(&id)?;
        let peer = self.peers.get_mut(&record.key.peer)?;
        Some((record, peer))
    }

    pub fn peer(&mut self, address: Address) -> Option<&mut Peer> {
        self.visits += 1;
        self.peers.get_mut(&address)
    }

    pub fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        let Some(record) = self.get(id) else { return };
        if let Some(old) = std::mem::replace(&mut record.deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        if let Some(new) = deadline {
            self.deadlines.insert((new, id));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Id> {
        let &(_, id) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        self.set_deadline(id, None);
        Some(id)
    }
}
