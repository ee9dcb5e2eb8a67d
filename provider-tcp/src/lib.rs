//! A DAT provider over TCP, for hosts with no RDMA device. Nothing is encrypted or authenticated.
//!
//! A connection is one socket. Small frames pass through a buffer, so that many share a system call, and large
//! payloads go straight between the socket and registered memory. `wire.rs` has the wire format.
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
    let is_interface =
        |name: &str| net::unsorted_addresses().is_ok_and(|all| all.iter().any(|it| it.interface() == name));
    let name = name_in(parameters, is_interface)?;
    let interface = name.map_or_else(|| Ok(Interface::loopback()), Interface::find)?;
    Ok(soft::sockets::open(medium::Tcp { interface, dead_peer_time: host.dead_peer_time() }, host)?)
}

/// Windows has interfaces with names such as `Ethernet 1`.
fn name_in(parameters: &str, is_interface: impl Fn(&str) -> bool) -> Result<Option<&str>, OpenError> {
    let whole = parameters.trim();
    // dat.conf entries for other providers name a port too, and it means nothing here.
    let without_port = whole.rsplit_once(char::is_whitespace).filter(|(_, port)| ["0", "1"].contains(port));
    let mut readings = [whole].into_iter().chain(without_port.map(|(name, _)| name.trim_end()));
    match readings.find(|name| !name.contains(char::is_whitespace) || is_interface(name)) {
        Some(name) => Ok((!name.is_empty()).then_some(name)),
        None => {
            let expected = "an interface or a local address, such as `eth0` or `192.0.2.1`".into();
            Err(OpenError::BadParameters { given: parameters.into(), expected })
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_interfaces_name_may_have_spaces_and_be_followed_by_a_port() {
        let read = |parameters| super::name_in(parameters, |name| ["Ethernet 1", "Local Area"].contains(&name));
        for (parameters, name) in [
            (" ", None),
            ("eth0", Some("eth0")),
            (" eth0 \t1 ", Some("eth0")),
            ("Ethernet 0", Some("Ethernet")),
            ("Ethernet 1", Some("Ethernet 1")),
            ("Ethernet 1 0", Some("Ethernet 1")),
            ("Local Area", Some("Local Area")),
        ] {
            assert_eq!(read(parameters).unwrap(), name, "`{parameters}`");
        }
        assert!(["eth0 2", "eth0 0 0", "Wide Area"].into_iter().all(|parameters| read(parameters).is_err()));
    }
}
