//! From an adapter's name to local addresses.

use std::ffi::CString;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use dat_core::{Address, Error, OpenError, Result};

/// The network interface of an adapter. Its addresses have port 0.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub index: u32,
    /// The adapter's address.
    pub address: SocketAddr,
    /// Every address, the preferred ones first.
    all: Vec<SocketAddr>,
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn socket_address(entry: &if_addrs::Interface) -> SocketAddr {
    match entry.ip() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, 0, 0, entry.index.unwrap_or(0)).into(),
        ip => SocketAddr::new(ip, 0),
    }
}

/// The interfaces that have an address, loopback left out.
pub(crate) fn names() -> Vec<String> {
    let entries = if_addrs::get_if_addrs().unwrap_or_default();
    let mut names: Vec<_> = entries.into_iter().filter(|entry| !entry.is_loopback()).map(|entry| entry.name).collect();
    names.sort();
    names.dedup();
    names
}

/// The addresses that `name` stands for. Only this host's own name is looked up, so a misspelt one fails at once.
fn addresses_named(name: &str) -> Vec<Address> {
    if let Ok(address) = name.parse() {
        return vec![address];
    }
    let own = std::fs::read_to_string("/proc/sys/kernel/hostname").is_ok_and(|host| host.trim() == name);
    own.then(|| (name, 0).to_socket_addrs().ok()).flatten().into_iter().flatten().map(Address::from).collect()
}

fn exists(name: &str) -> bool {
    // SAFETY: the argument is a C string.
    CString::new(name).is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}

impl Interface {
    /// Tries `name` as an interface, as a numeric address, then as this host's name.
    pub fn find(name: &str) -> Result<Self, OpenError> {
        let mut entries = if_addrs::get_if_addrs().map_err(|cause| Error::os("listing network interfaces", cause))?;
        entries.sort_by_key(|entry| (entry.is_loopback(), entry.ip().is_ipv6(), is_link_local(entry.ip())));
        let chosen = entries.iter().find(|entry| entry.name == name).or_else(|| {
            let wanted = addresses_named(name);
            entries
                .iter()
                .find(|entry| wanted.contains(&entry.ip().into()) || wanted.contains(&socket_address(entry).into()))
        });
        let Some(chosen) = chosen else {
            return Err(if exists(name) {
                let remedy = format!("interface {name} has no IP address; give it one, and bring it up, with `ip`");
                Error::InvalidAddress(remedy).into()
            } else {
                OpenError::NoSuchInterface { name: name.into() }
            });
        };
        if !chosen.is_oper_up() {
            return Err(OpenError::PortDown { device: chosen.name.clone(), port: 1 });
        }
        let all = entries.iter().filter(|entry| entry.name == chosen.name).map(socket_address).collect();
        Ok(Self { name: chosen.name.clone(), index: chosen.index.unwrap_or(0), address: socket_address(chosen), all })
    }

    /// The source and the destination of a connection to `port` at `address`.
    pub fn ends(&self, address: Address, port: u16) -> Result<(SocketAddr, SocketAddr)> {
        let Some(mut destination) = address.socket(port) else {
            return Err(Error::InvalidAddress(format!("cma connects by IP address, and {address} is not one")));
        };
        destination.set_ip(destination.ip().to_canonical());
        // No RDMA device serves loopback, so programs that name it mean this adapter.
        if destination.ip().is_loopback() {
            destination.set_ip(self.address.ip());
        }
        let kind = |address: &SocketAddr| (address.is_ipv6(), is_link_local(address.ip()));
        let Some(&source) = [&self.address].into_iter().chain(&self.all).find(|own| kind(own) == kind(&destination))
        else {
            return Err(Error::InvalidAddress(format!("{} has no address of the same kind as {address}", self.name)));
        };
        // A peer's scope is an index on its own host. Here only one link can be meant.
        if let (SocketAddr::V6(source), SocketAddr::V6(destination)) = (&source, &mut destination) {
            destination.set_scope_id(source.scope_id());
        }
        Ok((source, destination))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(own: &[&str], peer: &str) -> Result<String> {
        let all: Vec<_> = own.iter().map(|text| text.parse::<Address>().unwrap().socket(0).unwrap()).collect();
        let (source, destination) =
            Interface { name: "eth0".into(), index: 2, address: all[0], all }.ends(peer.parse()?, 7)?;
        Ok(format!("{source} {destination}"))
    }

    #[test]
    fn the_source_is_of_the_destinations_kind() {
        let own = ["192.0.2.1", "2001:db8::1", "fe80::1%2"];
        assert_eq!(ends(&own, "192.0.2.2").unwrap(), "192.0.2.1:0 192.0.2.2:7");
        assert_eq!(ends(&own, "::ffff:192.0.2.2").unwrap(), "192.0.2.1:0 192.0.2.2:7");
        assert_eq!(ends(&own, "2001:db8::2").unwrap(), "[2001:db8::1]:0 [2001:db8::2]:7");
        assert_eq!(ends(&own, "fe80::2%9").unwrap(), "[fe80::1%2]:0 [fe80::2%2]:7");
        assert_eq!(ends(&own, "::1").unwrap(), "192.0.2.1:0 192.0.2.1:7");
    }

    #[test]
    fn other_kinds_of_address_are_refused() {
        for peer in ["2001:db8::2", "fe80::1/0/17"] {
            assert!(matches!(ends(&["192.0.2.1"], peer), Err(Error::InvalidAddress(_))), "{peer}");
        }
    }

    #[test]
    fn names_are_interfaces_or_local_addresses() {
        assert_eq!(Interface::find("lo").unwrap().address.to_string(), "127.0.0.1:0");
        assert_eq!(Interface::find("127.0.0.1").unwrap().name, "lo");
        for name in ["nosuch0", "203.0.113.77", "a\0b"] {
            assert!(matches!(Interface::find(name), Err(OpenError::NoSuchInterface { .. })), "{name}");
        }
    }
}
