//! Keeps a peer's disconnect behind the confirmations that it sent earlier.
//!
//! A requester that confirms one connection and then ends another expects the listener's consumer to hear of the two in
//! that order, and the original's `dtestcm` relies on it. But each connection recovers from loss by itself, and nothing
//! acknowledges a confirmation. So the listener holds a disconnect while it awaits confirmations from the same peer.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::time::{Duration, Instant};

/// The longest that a disconnect is held. It covers four retransmissions by TCP, and seven resends of a reply by ucm. A
/// requester that has abandoned its attempt may never answer.
pub const LONGEST_HOLD: Duration = Duration::from_secs(4);

#[derive(Debug)]
struct Peer<K> {
    unconfirmed: BTreeSet<K>,
    /// Disconnects in the order of their arrival, each with the newest connection that it waits for.
    waiting: VecDeque<(K, K)>,
}

/// Disconnects that have yet to be reported. `P` names a peer. `K` names a connection, and is greater for a newer one.
#[derive(Debug)]
pub struct DisconnectOrder<P, K> {
    /// Only those from which a confirmation is awaited.
    peers: HashMap<P, Peer<K>>,
    held: BTreeMap<K, Instant>,
    deadlines: BTreeSet<(Instant, K)>,
    released: VecDeque<K>,
}

impl<P, K> Default for DisconnectOrder<P, K> {
    fn default() -> Self {
        Self { peers: HashMap::new(), held: BTreeMap::new(), deadlines: BTreeSet::new(), released: VecDeque::new() }
    }
}

impl<P: Eq + Hash, K: Copy + Ord> DisconnectOrder<P, K> {
    /// Notes that the connection has been accepted, and that its confirmation is awaited.
    pub fn await_confirmation(&mut self, peer: P, connection: K) {
        let new = || Peer { unconfirmed: BTreeSet::new(), waiting: VecDeque::new() };
        self.peers.entry(peer).or_insert_with(new).unconfirmed.insert(connection);
    }

    /// Notes that the connection has been confirmed, or has failed. Report that before the next [`poll`](Self::poll).
    pub fn stop_awaiting(&mut self, peer: &P, connection: K) {
        let Some(Peer { unconfirmed, waiting }) = self.peers.get_mut(peer) else { return };
        unconfirmed.remove(&connection);
        while let Some(&(ended, awaited)) = waiting.front()
            && unconfirmed.first().is_none_or(|oldest| *oldest > awaited)
        {
            waiting.pop_front();
            if let Some(deadline) = self.held.remove(&ended) {
                self.deadlines.remove(&(deadline, ended));
                self.released.push_back(ended);
            }
        }
        if unconfirmed.is_empty() {
            self.peers.remove(peer);
        }
    }

    /// Notes that the peer has ended the connection. [`poll`](Self::poll) says when to report that.
    pub fn handle_disconnect(&mut self, peer: &P, connection: K, now: Instant) {
        if let Some(Peer { unconfirmed, waiting }) = self.peers.get_mut(peer)
            && let Some(&newest) = unconfirmed.last()
        {
            waiting.push_back((connection, newest));
            self.held.insert(connection, now + LONGEST_HOLD);
            self.deadlines.insert((now + LONGEST_HOLD, connection));
        } else {
            self.released.push_back(connection);
        }
    }

    /// Drops the connection's disconnect, if it is held.
    pub fn cancel(&mut self, connection: K) {
        if let Some(deadline) = self.held.remove(&connection) {
            self.deadlines.remove(&(deadline, connection));
        }
    }

    /// Releases the disconnects that have been held for long enough.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(_, connection)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.cancel(connection);
            self.released.push_back(connection);
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// The next connection whose disconnect is to be reported.
    pub fn poll(&mut self) -> Option<K> {
        self.released.pop_front()
    }

    pub(crate) fn entries(&self) -> usize {
        self.peers.len() + self.held.len() + self.deadlines.len() + self.released.len()
    }
}
