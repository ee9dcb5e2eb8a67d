//! From an adapter's name to its address, and from a qualifier to a port.

use std::net::{IpAddr, SocketAddr};

use dat_core::{Address, Error, OpenError, Result};

/// Qualifiers that are no unprivileged port share this many ports from this one on, below the ephemeral ranges.
const FOLDED_PORTS: u16 = 16384;

/// The port that a qualifier listens on.
pub fn port(qualifier: u64) -> u16 {
    let folded = || FOLDED_PORTS + (qualifier % u64::from(FOLDED_PORTS)) as u16;
    u16::try_from(qualifier).ok().filter(|port| *port >= 1024).unwrap_or_else(folded)
}

/// The parameters of plain `tcp`, and of an adapter on each interface that is up.
pub fn discover() -> Vec<String> {
    let usable = if_addrs::get_if_addrs().into_iter().flatten().filter(|one| one.is_oper_up() && !one.is_loopback());
    let mut names: Vec<_> = usable.map(|entry| entry.name).chain([String::new()]).collect();
    names.sort();
    names.dedup();
    names
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn address_of(entry: &if_addrs::Interface) -> Address {
    Address::Ip { ip: entry.ip(), scope: entry.index.filter(|_| is_link_local(entry.ip())).unwrap_or(0) }
}

/// Where an adapter listens.
pub struct Interface {
    pub name: String,
    /// Its port is 0.
    pub local: SocketAddr,
}

impl Interface {
    pub fn loopback() -> Self {
        Self { name: "loopback".into(), local: ([127, 0, 0, 1], 0).into() }
    }

    /// Finds a local address, or an interface's best one: IPv4, else global IPv6, else link-local.
    pub fn find(name: &str) -> Result<Self, OpenError> {
        let wanted = name.parse::<Address>().ok();
        // No interface lists all of 127.0.0.0/8.
        if let Some(local) = wanted.and_then(|address| address.socket(0))
            && local.is_ipv4()
            && local.ip().is_loopback()
        {
            return Ok(Self { local, ..Self::loopback() });
        }
        let entries = if_addrs::get_if_addrs().map_err(|error| Error::os("listing network interfaces", error))?;
        let matching = entries.into_iter().filter(|entry| {
            entry.name == name || wanted.is_some_and(|wanted| [entry.ip().into(), address_of(entry)].contains(&wanted))
        });
        let best = matching.min_by_key(|entry| (entry.ip().is_ipv6(), is_link_local(entry.ip())));
        match best.and_then(|entry| Some((address_of(&entry).socket(0)?, entry))) {
            Some((local, entry)) if entry.is_oper_up() => Ok(Self { name: entry.name, local }),
            Some((_, entry)) => Err(OpenError::PortDown { device: entry.name, port: 1 }),
            None => Err(OpenError::NoSuchInterface { name: name.into() }),
        }
    }

    /// Why it can no longer be used, if that is so. A list that cannot be read, for lack of descriptors, proves nothing.
    pub fn fault(&self) -> Option<String> {
        let (name, ip) = (&self.name, self.local.ip());
        match if_addrs::get_if_addrs().ok()?.iter().find(|entry| entry.name == *name && entry.ip() == ip) {
            Some(entry) => (!entry.is_oper_up()).then(|| format!("the link of {name} is down")),
            None => Some(format!("{name} is down or gone, or has lost the address {ip}")),
        }
    }

    /// The socket address of a peer's listener.
    pub fn destination(&self, address: Address, qualifier: u64) -> Result<SocketAddr> {
        let mut destination = address
            .socket(port(qualifier))
            .ok_or_else(|| Error::InvalidAddress(format!("tcp connects by IP address, and {address} is not one")))?;
        destination.set_ip(destination.ip().to_canonical());
        // A peer's scope is an index on its own host. Here only one link can be meant.
        if let (SocketAddr::V6(local), SocketAddr::V6(destination)) = (self.local, &mut destination)
            && local.scope_id() != 0
            && destination.ip().is_unicast_link_local()
        {
            destination.set_scope_id(local.scope_id());
        }
        Ok(destination)
    }

    /// The address that a connection must be bound to, so that the listener sees this adapter's.
    pub fn source(&self, destination: SocketAddr) -> Option<SocketAddr> {
        let kind = |ip: IpAddr| (ip.is_ipv6(), ip.is_loopback(), is_link_local(ip));
        let is_default = self.local == Self::loopback().local;
        (!is_default && kind(self.local.ip()) == kind(destination.ip())).then_some(self.local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_qualifier_has_an_unprivileged_port() {
        let qualifiers = [0, 1023, 1024, 45248, 65535, 65536, 0xAFF_AB1E, u64::MAX];
        assert_eq!(qualifiers.map(port), [16384, 17407, 1024, 45248, 65535, 16384, 27422, 32767]);
    }

    #[test]
    fn a_destination_is_on_the_adapters_own_link() {
        let interface = Interface { name: "eth0".into(), local: "[fe80::1%2]:0".parse().unwrap() };
        let ends = |text: &str| {
            let destination = interface.destination(text.parse().unwrap(), 2000).unwrap();
            (interface.source(destination).is_some(), destination.to_string())
        };
        assert_eq!(ends("fe80::2%9"), (true, "[fe80::2%2]:2000".into()));
        assert_eq!(ends("2001:db8::2"), (false, "[2001:db8::2]:2000".into()));
        assert_eq!(ends("::ffff:192.0.2.9"), (false, "192.0.2.9:2000".into()));
    }
}
