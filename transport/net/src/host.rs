//! This host's addresses.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use dat_core::{Error, Result};
use if_addrs::IfAddr;

use crate::routes::default_interface;

/// An address that one of this host's interfaces holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalAddress {
    pub(crate) interface: String,
    pub(crate) index: u32,
    pub(crate) ip: IpAddr,
    pub(crate) prefix_len: u8,
    pub(crate) is_up: bool,
    pub(crate) has_default_route: bool,
}

impl LocalAddress {
    /// The name of its interface.
    pub fn interface(&self) -> &str {
        &self.interface
    }

    /// The index of its interface.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The address.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// The address with port 0, and with its scope if it needs one.
    pub fn socket(&self) -> SocketAddr {
        match self.ip {
            IpAddr::V6(ip) if self.needs_scope() => SocketAddrV6::new(ip, 0, 0, self.index).into(),
            ip => SocketAddr::new(ip, 0),
        }
    }

    /// Whether it is a link-local IPv6 address, which other interfaces may hold too.
    pub fn needs_scope(&self) -> bool {
        needs_scope(self.ip)
    }

    /// Whether no router forwards it, in either family.
    pub fn is_link_local(&self) -> bool {
        self.needs_scope() || matches!(self.ip, IpAddr::V4(ip) if ip.is_link_local())
    }

    /// Whether `socket` is on this address. One with no scope may be on any interface.
    pub fn matches(&self, socket: SocketAddr) -> bool {
        let elsewhere = matches!(socket, SocketAddr::V6(it) if ![0, self.index].contains(&it.scope_id()));
        self.ip == socket.ip().to_canonical() && !(self.needs_scope() && elsewhere)
    }

    /// Whether its interface is up.
    pub fn is_up(&self) -> bool {
        self.is_up
    }

    /// Whether `peer` is on its subnet.
    pub fn shares_subnet_with(&self, peer: IpAddr) -> bool {
        let common_bits = match (self.ip, peer) {
            (IpAddr::V4(own), IpAddr::V4(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(peer)) => (own.to_bits() ^ peer.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix_len.into()
    }

    /// Less is better: routable before link-local, and then IPv4, which is all that the original uDAPL knows.
    pub(crate) fn rank(&self) -> (bool, bool, bool) {
        (self.ip.is_loopback(), self.is_link_local(), self.ip.is_ipv6())
    }
}

pub(crate) fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// This host's addresses, best first: IPv4, global IPv6, 169.254/16, link-local IPv6, loopback. Within each kind, the
/// default route's interface comes first.
pub fn addresses() -> Result<Vec<LocalAddress>> {
    let (mut all, routed) = (unsorted_addresses()?, default_interface());
    all.iter_mut().for_each(|address| address.has_default_route = routed == Some(address.index));
    all.sort_by_key(|address| (address.rank(), !address.has_default_route));
    Ok(all)
}

/// The same in the system's order. It reads no routing table, which on a router is long, so it suits a connect.
pub fn unsorted_addresses() -> Result<Vec<LocalAddress>> {
    let entries = if_addrs::get_if_addrs().map_err(|error| Error::os("listing network interfaces", error))?;
    let convert = |entry: if_addrs::Interface| LocalAddress {
        index: entry.index.unwrap_or(0),
        ip: entry.ip(),
        prefix_len: match &entry.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        },
        is_up: entry.is_oper_up(),
        has_default_route: false,
        interface: entry.name,
    };
    Ok(entries.into_iter().map(convert).collect())
}

#[cfg(unix)]
pub(crate) fn has_interface(name: &str) -> bool {
    // SAFETY: the argument is a C string, which outlives the call.
    std::ffi::CString::new(name).is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}

#[cfg(not(unix))]
pub(crate) fn has_interface(_: &str) -> bool {
    false
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// From `192.0.2.1/24`.
    pub fn held(index: u32, text: &str) -> LocalAddress {
        let (ip, prefix_len) = text.split_once('/').unwrap();
        let (interface, ip, prefix_len) = (format!("eth{index}"), ip.parse().unwrap(), prefix_len.parse().unwrap());
        LocalAddress { interface, index, ip, prefix_len, is_up: true, has_default_route: false }
    }

    #[test]
    fn routable_addresses_come_first() {
        let order = ["192.0.2.1/24", "2001:db8::1/64", "169.254.7.1/16", "fe80::1/64", "127.0.0.1/8", "::1/128"];
        assert!(order.map(|text| held(2, text).rank()).is_sorted_by(|one, next| one < next));
    }
}
