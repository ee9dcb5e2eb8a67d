//! The two ends of a connection to a peer.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use dat_core::{Address, Error, Result};
use socket2::{Domain, Socket, Type};

use crate::host::{LocalAddress, needs_scope};
use crate::interface::{Binding, Interface};

impl Interface {
    /// The socket address of `port` at a peer. A loopback address means this adapter.
    pub fn destination(&self, peer: Address, port: u16) -> Result<SocketAddr> {
        let mut destination = self.as_given(peer, port)?;
        if means_this_host(destination) {
            destination = self.address();
            destination.set_port(port);
        }
        Ok(destination)
    }

    /// The same for a TCP port. A tunnel or another adapter may really be at a loopback address, so it means this
    /// adapter only if a listener has the port there, and none has it at the address given.
    pub fn tcp_destination(&self, peer: Address, port: u16) -> Result<SocketAddr> {
        let (given, meant) = (self.as_given(peer, port)?, self.destination(peer, port)?);
        let is_meant = given != meant && (given.ip().is_unspecified() || is_taken(meant) && !is_taken(given));
        Ok(if is_meant { meant } else { given })
    }

    fn as_given(&self, peer: Address, port: u16) -> Result<SocketAddr> {
        let not_ip = || Error::InvalidAddress(format!("this adapter connects by IP address, and {peer} is not one"));
        let mut destination = peer.socket(port).ok_or_else(not_ip)?;
        destination.set_ip(destination.ip().to_canonical());
        // A peer's scope is an index on its own host. Here only one link can be meant, if the adapter has one.
        if let SocketAddr::V6(destination) = &mut destination
            && destination.ip().is_unicast_link_local()
            && !self.own.ip.is_loopback()
            && !(self.is_wildcard() && destination.scope_id() != 0)
        {
            destination.set_scope_id(self.index());
        }
        Ok(destination)
    }

    /// The address to send to `destination` from, with port 0, or `None` if the adapter has none of its kind.
    ///
    /// An adapter that was named by an address keeps to it. For any other it is the source of the kernel's route, so
    /// long as that is among the addresses that the adapter can use. `usable` lists those, and is called only if the
    /// source is not the adapter's own address.
    pub fn source(&self, destination: SocketAddr, usable: impl FnOnce() -> Vec<LocalAddress>) -> Option<SocketAddr> {
        if self.binding == Binding::Address && can_talk(self.own.ip, destination.ip()) {
            return Some(self.address());
        }
        match route_source(destination) {
            Some(routed) if self.own.matches(routed) => Some(self.address()),
            routed => self.pick(destination.ip(), routed, &usable()).map(LocalAddress::socket),
        }
    }

    fn pick<'a>(
        &'a self,
        peer: IpAddr,
        routed: Option<SocketAddr>,
        usable: &'a [LocalAddress],
    ) -> Option<&'a LocalAddress> {
        let candidates = [&self.own].into_iter().chain(usable).filter(|address| can_talk(address.ip, peer));
        let ranked = candidates.filter_map(|address| {
            let is_routed = routed.is_some_and(|routed| address.matches(routed));
            // Where two cards share a subnet the kernel routes through one of them, and the user has named the other.
            let rank = match (address.index == self.index(), is_routed, address.shares_subnet_with(peer)) {
                (true, true, _) => 0,
                (true, _, true) => 1,
                (false, true, _) => 2,
                (false, _, true) if !address.needs_scope() => 3,
                (true, ..) => 4,
                (false, ..) => return None,
            };
            Some((rank, address))
        });
        ranked.min_by_key(|(rank, _)| *rank).map(|(_, address)| address)
    }
}

fn means_this_host(destination: SocketAddr) -> bool {
    destination.ip().is_loopback() || destination.ip().is_unspecified()
}

fn can_talk(one: IpAddr, other: IpAddr) -> bool {
    let kind = |ip: IpAddr| (ip.is_ipv6(), ip.is_loopback(), needs_scope(ip));
    kind(one) == kind(other)
}

/// The address that the kernel would send to `destination` from. Connecting a UDP socket finds it, and sends nothing.
pub fn route_source(mut destination: SocketAddr) -> Option<SocketAddr> {
    // Some systems refuse to connect to port 0.
    destination.set_port(destination.port().max(1));
    let socket = Socket::new(Domain::for_address(destination), Type::DGRAM, None).ok()?;
    socket.connect(&destination.into()).and_then(|()| socket.local_addr()).ok()?.as_socket()
}

/// Whether a TCP listener has the address. With `SO_REUSEADDR`, our own closed connections do not count.
fn is_taken(address: SocketAddr) -> bool {
    let bound = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(|socket| {
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&address.into())
    });
    bound.is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::held;

    #[test]
    fn a_destination_is_on_the_adapters_own_link() {
        let interface = Interface::from(held(2, "192.0.2.1/24"));
        let destination = |text: &str| interface.destination(text.parse()?, 7).map(|it| it.to_string());
        for (given, meant) in [
            ("fe80::2%9", "[fe80::2%2]:7"),
            ("fe80::2", "[fe80::2%2]:7"),
            ("2001:db8::2", "[2001:db8::2]:7"),
            ("::ffff:192.0.2.9", "192.0.2.9:7"),
            ("127.0.1.1", "192.0.2.1:7"),
            ("::1", "192.0.2.1:7"),
        ] {
            assert_eq!(destination(given).unwrap(), meant);
        }
        assert!(matches!(destination("fe80::1/0/17"), Err(Error::InvalidAddress(_))));
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_listener_at_the_loopback_address_given_comes_before_the_adapter() {
        let (interface, given) = (Interface::find("127.0.0.90").unwrap(), "127.0.0.91".parse().unwrap());
        let own = std::net::TcpListener::bind(interface.address()).unwrap();
        let port = own.local_addr().unwrap().port();
        let dialled = || interface.tcp_destination(given, port).unwrap().ip().to_string();
        assert_eq!(dialled(), "127.0.0.90");
        let _other = std::net::TcpListener::bind(("127.0.0.91", port)).unwrap();
        assert_eq!(dialled(), "127.0.0.91");
    }

    #[test]
    fn the_source_is_the_routes_unless_the_named_interface_is_on_the_peers_subnet() {
        let usable = [
            held(2, "192.0.2.1/24"),
            held(2, "198.51.100.1/24"),
            held(2, "fe80::1/64"),
            held(3, "192.0.2.3/24"),
            held(4, "203.0.113.1/25"),
        ];
        let interface = Interface::from(usable[0].clone());
        let source = |peer: &str, routed: &str| {
            let routed = routed.parse().ok().map(|ip| SocketAddr::new(ip, 0));
            interface.pick(peer.parse().unwrap(), routed, &usable).map_or(String::new(), |it| it.ip.to_string())
        };
        assert_eq!(source("198.51.100.2", "198.51.100.1"), "198.51.100.1", "a second subnet");
        assert_eq!(source("203.0.113.2", "203.0.113.1"), "203.0.113.1", "a VLAN");
        assert_eq!(source("203.0.113.200", "203.0.113.1"), "203.0.113.1", "a router on that VLAN");
        assert_eq!(source("192.0.2.2", "192.0.2.3"), "192.0.2.1", "two cards on one subnet");
        assert_eq!(source("203.0.113.200", "203.0.113.129"), "192.0.2.1", "a route that the device cannot use");
        assert_eq!(source("fe80::2", ""), "fe80::1");
        assert_eq!(source("2001:db8::2", ""), "");
    }
}
