//! A DAT provider over TCP, for hosts with no RDMA device. Nothing is encrypted or authenticated.
//!
//! A connection is one socket. Small frames pass through a buffer, so that many share a system call, and large
//! payloads go straight between the socket and registered memory. `docs/providers/tcp.md` has the wire format.
//!
//! Linking this crate registers the provider under the name `tcp`.

mod batching;
mod handshake;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod hostile;
mod inbound;
mod linger;
mod link;
mod medium;
mod outbound;
#[cfg(test)]
mod properties;
mod qualifier;
mod stream;
mod watching;
mod wire;

use dat_core::OpenError;
use dat_core::provider::{Entry, Host, Ia, inventory};
use net::Interface;

inventory::submit!(Entry::new("tcp", open, discover));

/// The parameters of plain `tcp`, and of an adapter on each interface that is up.
fn discover() -> Vec<String> {
    [String::new()].into_iter().chain(net::interfaces().iter().map(|interface| interface.name().into())).collect()
}

/// Opens an adapter on an interface, a local or wildcard address or a name of this host, or with no parameter on 127.0.0.1.
pub fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    let name = match parameters.split_whitespace().collect::<Vec<_>>()[..] {
        [] => None,
        // dat.conf entries for other providers name a port too, and it means nothing here.
        [name] | [name, "0" | "1"] => Some(name),
        _ => {
            let expected = "an interface or a local address, such as `eth0` or `192.0.2.1`".into();
            return Err(OpenError::BadParameters { given: parameters.into(), expected });
        }
    };
    let interface = name.map_or_else(|| Ok(Interface::loopback()), Interface::find)?;
    Ok(soft::sockets::open(medium::Tcp { interface, dead_peer_time: host.dead_peer_time() }, host)?)
}
