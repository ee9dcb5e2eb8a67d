//! What joins either protocol to sockets, to a device and to the core.
//!
//! Only the `device` module needs verbs, or Unix. All waiting and waking is in the core's [`Poller`].

mod attempts;
mod combining_lock;
#[cfg(unix)]
pub mod device;
mod handles;
mod parameters;
mod paths;
mod sockets;

use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::provider::{Listener, ListenerSink, Poller, ProgressThread, Request};
use dat_core::{Address, Result};
use mio::Token;

pub use attempts::{Attempt, Attempts, Path, QueuePair, end_of};
pub use combining_lock::{CombiningLock, Settle};
pub use handles::{Pending, listener};
pub use parameters::Parameters;
pub use paths::Paths;
pub use sockets::{Listeners, SocketFactory, Stream, dial_failure, stop_of, tcp_port};

use crate::path::Port;
use crate::wire::PrivateData;

/// Tokens below this one are the device's and ucm's queue pair's.
const FIRST_SOCKET: Token = Token(8);
/// The token of ucm's queue pair.
pub const CM_QUEUE_PAIR: Token = Token(2);

/// What a protocol knows of its adapter.
pub struct Site {
    /// The device's port, as it was at the open.
    pub port: Port,
    /// The port as it is now, for each new connection.
    pub paths: Paths,
    /// The adapter's thread.
    pub thread: ProgressThread,
    /// The time within which a silent peer must be given up.
    pub dead_peer_time: Duration,
}

/// A connection protocol with its I/O. It names an endpoint by the number of its queue pair.
pub trait Protocol: Send + Sync + 'static {
    /// What peers connect to.
    fn address(&self) -> Address;

    /// Starts listening.
    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>>;

    /// Starts connecting.
    fn connect(&self, attempt: Attempt, address: Address, qualifier: u64, data: PrivateData) -> Result<()>;

    /// Accepts a request.
    fn accept(&self, attempt: Attempt, request: Box<dyn Request>, data: PrivateData);

    /// Says that data has established the endpoint's connection.
    fn confirm(&self, endpoint: u32);

    /// Ends the endpoint's connection and attempts.
    fn disconnect(&self, endpoint: u32);

    /// Serves what is ready or due, on the adapter's thread. Returns when it is due again.
    fn serve(&self, ready: &[Token], now: Instant) -> Option<Instant>;

    /// Disconnects from the peers. The thread has stopped.
    fn close(&self);
}

/// Starts the one thread of an adapter. `device` serves completions, async events and the core.
pub fn start_thread(
    poller: Poller,
    name: &str,
    protocol: Arc<impl Protocol>,
    mut device: impl FnMut(&[Token], Instant) -> Option<Instant> + Send + 'static,
) -> Result<()> {
    poller.spawn(name, move |ready| {
        let now = Instant::now();
        earliest([protocol.serve(ready, now), device(ready, now)])
    })
}

/// The first of some deadlines.
pub fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}
