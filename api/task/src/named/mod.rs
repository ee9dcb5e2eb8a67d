//! Connections by name.
//!
//! A client first calls the name's TCP port, so it reaches the very server that a socket would. If both have a better
//! transport, the server rejects that request with an offer: where it listens on the others, and a random token. The
//! client tries those in turn, and last tcp again. Only the server that made the offer knows the token.

pub(crate) mod adapters;
pub(crate) mod client;
#[cfg(all(feature = "tokio", target_os = "linux"))]
mod reactor;
#[cfg(not(all(feature = "tokio", target_os = "linux")))]
#[path = "no_reactor.rs"]
mod reactor;
pub(crate) mod server;
mod transport;
mod wire;

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};

pub(crate) use adapters::SharedAdapter;
use dat_core::provider::fork;
use net::PRIVILEGED_PORTS;
use reactor::Runtime;
pub use server::Listener;
pub use transport::Transport;

use crate::{Connection, Error, Options};

/// Listens at a name such as `"0.0.0.0:7000"`, on every transport that can serve it. Port 0 takes a free one.
pub async fn listen(name: impl Display) -> Result<Listener, Error> {
    Options::default().listen(name).await
}

/// Connects to the listener at a name such as `"host:7000"`: by shm on the same host, else by RDMA, else by tcp.
pub async fn connect(name: impl Display) -> Result<Connection, Error> {
    Options::default().connect(name).await
}

impl Options {
    /// As [`listen`], with these settings.
    pub async fn listen(&self, name: impl Display) -> Result<Listener, Error> {
        let (name, options) = (name.to_string(), self.clone());
        unblock(move |runtime| Listener::new(runtime, &name, options)).await
    }

    /// As [`connect`], with these settings.
    pub async fn connect(&self, name: impl Display) -> Result<Connection, Error> {
        client::connect(name.to_string(), self).await
    }
}

/// The transport that a connection made by name uses. It prints with the reason.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Which.
    pub transport: Transport,
    /// Why, and why no better one. The client knows more of this than the server.
    pub why: String,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

impl Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.transport, self.why)
    }
}

pub(crate) fn failure(kind: ErrorKind, message: impl Display) -> Error {
    Error::Io(io::Error::new(kind, message.to_string()))
}

/// Looking up a name and opening an adapter can take milliseconds, so they are done on a thread of their own.
pub(crate) async fn unblock<T: Send + 'static>(
    job: impl FnOnce(&Runtime) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let ((sender, receiver), runtime) = (futures_channel::oneshot::channel(), Runtime::current());
    // Sending fails only if the future has been dropped.
    let spawned = fork::spawn("udapl-setup", move || drop(sender.send(job(&runtime))));
    spawned.map_err(|error| dat_core::Error::os("starting a thread", error))?;
    receiver.await.unwrap_or_else(|_| Err(failure(ErrorKind::Other, "the thread that set it up panicked")))
}

/// At least one address.
pub(crate) fn resolve(name: &str) -> Result<Vec<SocketAddr>, Error> {
    let found = name.to_socket_addrs();
    let found = found.map_err(|error| failure(error.kind(), format_args!("`{name}` is no HOST:PORT here: {error}")))?;
    let addresses: Vec<_> = found.map(canonical).collect();
    if addresses.is_empty() {
        Err(failure(ErrorKind::NotFound, format_args!("`{name}` has no address")))
    } else {
        Ok(addresses)
    }
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// The qualifier that tcp maps to a port.
pub(crate) fn qualifier(port: u16) -> u64 {
    u64::from(port) + if port < 1024 { PRIVILEGED_PORTS } else { 0 }
}
