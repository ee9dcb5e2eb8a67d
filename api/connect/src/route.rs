//! What a connection tells its program of how it was made.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::Transport;

/// The transport that a connection made by name uses. It prints with the reason.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Which.
    pub transport: Transport,
    /// Why, and why no better one. The client knows more of this than the server.
    pub why: String,
    /// This side's address, as a TCP socket would have it.
    pub local: SocketAddr,
    /// The peer's, likewise.
    pub peer: SocketAddr,
    /// A random number that is the same for all the connections of one listener.
    pub listener: u64,
    pub(crate) _port: Option<Arc<LentPort>>,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.transport, self.why)
    }
}

/// A client on a Unix socket has no port, and servers tell their clients apart by address. So its listener lends it one of
/// these, which lie below those that Linux gives to TCP clients.
const PORTS: Range<usize> = 1024..32768;

/// The ports of one listener. They need no lock, which a forked child could find held.
pub(crate) struct Ports {
    is_lent: Box<[AtomicBool]>,
    next: AtomicUsize,
}

/// A port that no other live connection of the listener has.
pub(crate) struct LentPort(Arc<Ports>, usize);

impl Ports {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { is_lent: PORTS.map(|_| false.into()).collect(), next: 0.into() })
    }

    pub fn lend(self: &Arc<Self>) -> Option<LentPort> {
        let mut turns = PORTS.map(|_| self.next.fetch_add(1, Relaxed) % PORTS.len());
        turns.find(|index| !self.is_lent[*index].swap(true, Relaxed)).map(|index| LentPort(self.clone(), index))
    }
}

impl LentPort {
    pub fn number(&self) -> u16 {
        (PORTS.start + self.1) as u16
    }
}

impl Drop for LentPort {
    fn drop(&mut self) {
        self.0.is_lent[self.1].store(false, Relaxed);
    }
}

impl fmt::Debug for LentPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

#[test]
fn a_port_is_not_lent_again_while_its_connection_lives() {
    let ports = Ports::new();
    let kept = ports.lend().unwrap();
    assert!((0..2 * PORTS.len()).all(|_| ports.lend().unwrap().number() != kept.number()));
}
