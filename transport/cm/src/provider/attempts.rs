//! The endpoint's side of a handshake: its queue pair, and where its events go.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use dat_core::provider::{ConnSink, End};
use dat_core::{DatagramPeer, Result};

use crate::Ending;
use crate::path::{GidEntry, Mtu, Port};
use crate::wire::{Address, Offer, PrivateData, Service};

/// The way to a peer's endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// The GID to send from.
    pub local: GidEntry,
    /// The peer's queue pair.
    pub peer: Address,
    /// The MTU that both agreed on.
    pub mtu: Mtu,
    /// How many RDMA reads the peer serves at once.
    pub peer_reads_in: u8,
}

/// An endpoint's queue pair.
pub trait QueuePair: Send + Sync {
    /// Its number.
    fn number(&self) -> u32;

    /// Its kind.
    fn service(&self) -> Service;

    /// How many RDMA reads it serves at once.
    fn reads_in(&self) -> u8;

    /// Makes a reliable one ready to send and receive, or gives a datagram one its name for the peer. It can block
    /// while the peer's link address is looked up.
    fn join(&self, path: &Path) -> Result<Option<DatagramPeer>>;
}

/// One connect or accept, and the connection that follows.
pub struct Attempt {
    queue_pair: Arc<dyn QueuePair>,
    sink: ConnSink,
    datagram_peer: Option<DatagramPeer>,
    offered: Option<Box<Port>>,
}

impl Attempt {
    /// An attempt that has sent nothing yet.
    pub fn new(queue_pair: Arc<dyn QueuePair>, sink: ConnSink) -> Attempt {
        Attempt { queue_pair, sink, datagram_peer: None, offered: None }
    }

    /// Keeps the port that a request was made from. Its reply is for those GIDs, whatever the routes are by then.
    pub fn keep_port(&mut self, port: Port) {
        self.offered = Some(Box::new(port));
    }

    /// The port that the request was made from. Only one reply needs it.
    pub fn take_port(&mut self) -> Result<Port, String> {
        self.offered.take().map(|port| *port).ok_or_else(|| "the reply follows no request".into())
    }

    /// Describes the endpoint for a request, or for the reply to `request`.
    pub fn offer(&self, port: &Port, local: GidEntry, request: Option<&Offer>, data: PrivateData) -> Offer {
        Offer {
            address: port.address(local, self.queue_pair.number()),
            service: self.queue_pair.service(),
            reads_in: self.queue_pair.reads_in(),
            mtu: Some(request.map_or(port.mtu(), |request| port.path_mtu(request.mtu))),
            preferred_gid: None,
            data,
        }
    }

    /// Joins the endpoint to the one that the peer offers, or says why not.
    pub fn join(&mut self, port: &Port, local: GidEntry, theirs: &Offer) -> Result<(), String> {
        port.check_path(local, theirs.address).map_err(|error| error.to_string())?;
        let path = Path { local, peer: theirs.address, mtu: port.path_mtu(theirs.mtu), peer_reads_in: theirs.reads_in };
        let joined = self.queue_pair.join(&path);
        self.datagram_peer = joined.map_err(|error| format!("cannot reach GID {}: {error}", theirs.address.gid))?;
        Ok(())
    }

    /// Reports the end.
    pub fn end(self, end: End) {
        self.sink.ended(end);
    }
}

/// An ending in the core's terms. `cause` is what the transport had to add, if anything.
pub fn end_of(ending: Ending, cause: Option<String>) -> End {
    match ending {
        Ending::Rejected(data) => End::Rejected(data.to_vec()),
        Ending::NoListener => End::NoListener,
        Ending::Refused => End::Refused,
        Ending::Disconnected => End::Disconnected,
        Ending::Unreachable => End::Unreachable(cause.unwrap_or_else(|| "the request was never answered".into())),
        Ending::Broken => End::Broken(cause.unwrap_or_else(|| "the peer did not follow the handshake".into())),
    }
}

/// Attempts, found by the protocol's key or by their endpoint. A datagram endpoint can have many.
pub struct Attempts<K> {
    by_key: BTreeMap<K, Attempt>,
    by_endpoint: HashMap<u32, BTreeSet<K>>,
}

impl<K> Default for Attempts<K> {
    fn default() -> Self {
        Attempts { by_key: BTreeMap::new(), by_endpoint: HashMap::new() }
    }
}

impl<K: Copy + Ord> Attempts<K> {
    /// Adds one.
    pub fn insert(&mut self, key: K, attempt: Attempt) {
        self.by_endpoint.entry(attempt.queue_pair.number()).or_default().insert(key);
        self.by_key.insert(key, attempt);
    }

    /// Finds one.
    pub fn get_mut(&mut self, key: K) -> Option<&mut Attempt> {
        self.by_key.get_mut(&key)
    }

    /// Removes one.
    pub fn remove(&mut self, key: K) -> Option<Attempt> {
        let attempt = self.by_key.remove(&key)?;
        let endpoint = attempt.queue_pair.number();
        if self.by_endpoint.get_mut(&endpoint).is_some_and(|keys| keys.remove(&key) && keys.is_empty()) {
            self.by_endpoint.remove(&endpoint);
        }
        Some(attempt)
    }

    /// The key of a reliable endpoint's one attempt.
    pub fn key_of(&self, endpoint: u32) -> Option<K> {
        self.by_endpoint.get(&endpoint)?.first().copied()
    }

    /// Removes all of an endpoint's, and returns their keys.
    pub fn remove_endpoint(&mut self, endpoint: u32) -> BTreeSet<K> {
        let keys = self.by_endpoint.remove(&endpoint).unwrap_or_default();
        keys.iter().for_each(|key| drop(self.by_key.remove(key)));
        keys
    }

    /// Reports success, with the reply's private data. A datagram endpoint's attempt is then over.
    pub fn establish(&mut self, key: K, data: &[u8]) {
        let Some(attempt) = self.by_key.get(&key) else { return };
        match attempt.datagram_peer {
            None => attempt.sink.established(data),
            Some(peer) => {
                attempt.sink.resolved(peer, data);
                self.remove(key);
            }
        }
    }

    /// Removes one, and reports its end.
    pub fn end(&mut self, key: K, end: End) {
        if let Some(attempt) = self.remove(key) {
            attempt.end(end);
        }
    }
}
