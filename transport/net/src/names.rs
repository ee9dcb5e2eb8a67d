//! From text to addresses.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use dat_core::Address;

use crate::host::{self, LocalAddress};

/// The address that `text` stands for: one as [`Address`] prints it, `fe80::1%eth0`, or a host's name, which may take
/// a name server's time. IPv4 comes first, as it does for an interface.
pub fn look_up(text: &str) -> Option<Address> {
    numeric(text, &host::unsorted_addresses().unwrap_or_default()).or_else(|| Some((*resolve(text).first()?).into()))
}

/// The addresses that an adapter's name may stand for. Only this host's own names are looked up, so a misspelt
/// interface, or one in a stock dat.conf that this host lacks, fails at once.
pub(crate) fn local_meanings(name: &str, held: &[LocalAddress]) -> Vec<SocketAddr> {
    match numeric(name, held) {
        Some(address) => address.socket(0).into_iter().collect(),
        None if name == "localhost" || own_name().is_some_and(|own| is_alias(name, own.trim())) => resolve(name),
        None => Vec::new(),
    }
}

fn numeric(text: &str, held: &[LocalAddress]) -> Option<Address> {
    text.parse().ok().or_else(|| {
        let (ip, interface) = text.trim_start_matches('[').trim_end_matches(']').split_once('%')?;
        let scope = held.iter().find(|address| address.interface == interface)?.index;
        Some(Address::Ip { ip: IpAddr::V6(ip.parse().ok()?), scope })
    })
}

fn resolve(name: &str) -> Vec<SocketAddr> {
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-._".contains(c));
    let mut found: Vec<_> = is_name.then(|| (name, 0).to_socket_addrs().ok()).flatten().into_iter().flatten().collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    found
}

fn own_name() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/hostname").ok().or_else(|| std::env::var("COMPUTERNAME").ok())
}

/// Clusters call a host's other interfaces `node1-ib` or `node1.fabric`.
fn is_alias(name: &str, own: &str) -> bool {
    let short = own.split_once('.').map_or(own, |(short, _)| short);
    name.strip_prefix(short).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-']))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::tests::held;

    #[test]
    fn a_scope_may_be_an_interfaces_name() {
        let read = |text| numeric(text, &[held(3, "fe80::1/64")]).map(|address| address.to_string());
        for text in ["fe80::2%eth3", "[fe80::2%eth3]", "fe80::2%3"] {
            assert_eq!(read(text).as_deref(), Some("fe80::2%3"));
        }
        assert_eq!(["fe80::2%eth4", "192.0.2.1%eth3", "eth3"].map(read), [None, None, None]);
    }

    #[test]
    fn only_this_hosts_names_are_looked_up() {
        let is_own = |name| is_alias(name, "node1.example");
        assert_eq!(
            ["node1", "node1.example", "node1-ib", "node10", "ib0"].map(is_own),
            [true, true, true, false, false]
        );
    }
}
