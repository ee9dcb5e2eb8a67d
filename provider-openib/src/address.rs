//! The IP address that the adapter listens on.

use std::net::IpAddr;

use cm::path::{Link, Port};
use dat_core::{Address, Error, OpenError};

pub fn choose(port: &Port) -> Result<Address, OpenError> {
    let interfaces = if_addrs::get_if_addrs().map_err(|error| Error::os("listing interfaces", error))?;
    let addresses: Vec<_> = interfaces.iter().map(|interface| (interface.name.as_str(), interface.ip())).collect();
    let named = std::env::var("DAPL_SCM_NETDEV").ok().filter(|name| !name.is_empty());
    let own: Vec<_> = match port.link() {
        Link::Ethernet => port.gids().iter().map(|entry| entry.gid.to_canonical()).collect(),
        Link::InfiniBand { .. } => Vec::new(),
    };
    match pick(&addresses, named.as_deref(), &own) {
        Some(ip) => Ok(ip.into()),
        None => named.map_or(Ok(Address::LOOPBACK), |name| Err(OpenError::NoSuchInterface { name })),
    }
}

/// `own` are the addresses of the device's own interface. The original knows only IPv4, so that comes first.
fn pick(addresses: &[(&str, IpAddr)], named: Option<&str>, own: &[IpAddr]) -> Option<IpAddr> {
    let usable = |(name, ip): &&(&str, IpAddr)| {
        named.map_or(!ip.is_loopback(), |named| named == *name)
            && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    };
    let rank = |(name, ip): &&(&str, IpAddr)| (!own.contains(ip), ip.is_ipv6(), name.starts_with("ib"));
    addresses.iter().filter(usable).min_by_key(rank).map(|(_, ip)| *ip)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_variable_wins_then_the_devices_own_interface_then_any() {
        let ip = |text: &str| text.parse().unwrap();
        let host = [
            ("lo", "127.0.0.1"),
            ("ib0", "203.0.113.1"),
            ("eth0", "198.51.100.1"),
            ("eth1", "fe80::1"),
            ("eth1", "2001:db8::1"),
            ("eth1", "192.0.2.1"),
        ]
        .map(|(name, address)| (name, ip(address)));
        let own = ["fe80::1", "2001:db8::1", "192.0.2.1"].map(ip);
        assert_eq!(super::pick(&host, Some("lo"), &own), Some(ip("127.0.0.1")));
        assert_eq!(super::pick(&host, Some("eth9"), &own), None);
        assert_eq!(super::pick(&host, None, &own), Some(ip("192.0.2.1")));
        assert_eq!(super::pick(&host[..5], None, &own), Some(ip("2001:db8::1")));
        assert_eq!(super::pick(&host, None, &[]), Some(ip("198.51.100.1")));
        assert_eq!(super::pick(&host[..2], None, &[]), Some(ip("203.0.113.1")));
    }
}
