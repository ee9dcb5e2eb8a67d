//! The peers that a listener has and its program has not accepted.
//!
//! One that has left holds no place. It can still be accepted, as a closed socket can, but is forgotten in time unless it
//! left notifications: their sender has been told that they arrived.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Peer;

/// The live peers that may wait, and also the departed ones that are remembered though they left nothing.
const PLACES: usize = 1024;
/// The memory that departed peers with unread notifications may take before new peers are refused.
const MOST_UNREAD: usize = 64 << 20;
/// About what a peer and a notification take beside their text.
const PEER_SIZE: usize = 1024;
const NOTIFICATION_SIZE: usize = 64;

#[derive(Default)]
pub(super) struct Backlog {
    /// By session, those whose clients are still trying their paths.
    connecting: HashMap<u64, Peer>,
    /// By their numbers, which are in the order of arrival.
    waiting: BTreeMap<u64, Waiting>,
    last_number: u64,
    /// The numbers of those that are alive, by session, and of those that have gone and left nothing.
    alive: HashMap<u64, u64>,
    forgettable: BTreeSet<u64>,
    /// The numbers of those that have gone and left notifications, by session.
    unread: HashMap<u64, u64>,
    unread_size: usize,
    /// Whether the program takes no peer, so that any number may live here.
    pub keeps_all: bool,
}

struct Waiting {
    session: u64,
    peer: Peer,
    /// Its part of the backlog's.
    unread_size: usize,
}

impl Backlog {
    /// Fails with the words that refuse a further peer.
    pub fn check_room(&self) -> Result<(), &'static str> {
        if self.connecting.len() + if self.keeps_all { 0 } else { self.alive.len() } >= PLACES {
            return Err("the listener's backlog is full");
        }
        if self.unread_size >= MOST_UNREAD {
            return Err("the listener's backlog is full of notifications from peers that it never accepted");
        }
        Ok(())
    }

    pub fn add(&mut self, session: u64, peer: Peer) {
        self.connecting.insert(session, peer);
    }

    pub fn note_ready(&mut self, session: u64) {
        let Some(peer) = self.connecting.remove(&session) else { return };
        self.last_number += 1;
        self.alive.insert(session, self.last_number);
        self.waiting.insert(self.last_number, Waiting { session, peer, unread_size: 0 });
    }

    /// Returns a peer that is no longer kept.
    pub fn note_end(&mut self, session: u64) -> Option<Peer> {
        let Some(number) = self.alive.remove(&session) else { return self.connecting.remove(&session) };
        let departed = self.waiting.get_mut(&number)?;
        let (count, bytes) = departed.peer.unread();
        if count > 0 {
            departed.unread_size = PEER_SIZE + count * NOTIFICATION_SIZE + bytes;
            self.unread_size += departed.unread_size;
            self.unread.insert(session, number);
            return None;
        }
        self.make_forgettable(number)
    }

    /// The agent's queue has given the last notification of one that has gone. Returns a peer that is no longer kept.
    pub fn note_read(&mut self, session: u64) -> Option<Peer> {
        let number = self.unread.remove(&session)?;
        self.unread_size -= std::mem::take(&mut self.waiting.get_mut(&number)?.unread_size);
        self.make_forgettable(number)
    }

    fn make_forgettable(&mut self, number: u64) -> Option<Peer> {
        self.forgettable.insert(number);
        let remembered = if self.keeps_all { 0 } else { PLACES };
        let oldest = (self.forgettable.len() > remembered).then(|| self.forgettable.pop_first())??;
        self.waiting.remove(&oldest).map(|forgotten| forgotten.peer)
    }

    pub fn take(&mut self) -> Option<Peer> {
        let (number, first) = self.waiting.pop_first()?;
        self.alive.remove(&first.session);
        self.unread.remove(&first.session);
        self.forgettable.remove(&number);
        self.unread_size -= first.unread_size;
        Some(first.peer)
    }

    pub fn unread_notifications(&self) -> usize {
        self.waiting.values().map(|waiting| waiting.peer.unread().0).sum()
    }
}
