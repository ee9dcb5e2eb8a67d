//! From an adapter's name to its address.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use dat_core::{Error, OpenError};

use crate::host::{self, LocalAddress};
use crate::names;

/// With Linux's defaults, duplicate address detection takes up to 2 s.
const TENTATIVE_TIMEOUT: Duration = Duration::from_secs(3);
const TENTATIVE_PAUSE: Duration = Duration::from_millis(50);

/// What an adapter's name has fixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binding {
    /// An interface. The route to a peer picks among its addresses.
    Interface,
    /// One address, as for a bound socket.
    Address,
    /// Nothing: it listens on this wildcard address.
    Wildcard(IpAddr),
}

/// Where an adapter is on the IP network.
#[derive(Clone, Debug)]
pub struct Interface {
    pub(crate) own: LocalAddress,
    pub(crate) binding: Binding,
}

/// The interfaces that are up and have an address, loopback left out. The default route's comes first, and the rest in
/// the order of their indices, which puts cards before the bridges that were made later.
pub fn interfaces() -> Vec<Interface> {
    best_of_each(host::addresses().unwrap_or_default()).into_iter().map(Interface::from).collect()
}

fn best_of_each(mut all: Vec<LocalAddress>) -> Vec<LocalAddress> {
    // On Windows an interface has an index for each family, so only its name tells which addresses are its own.
    let mut seen = HashSet::new();
    all.retain(|address| address.is_up && !address.ip.is_loopback() && seen.insert(address.interface.clone()));
    all.sort_by_key(|address| (!address.has_default_route, address.index, address.interface.clone()));
    all
}

impl From<LocalAddress> for Interface {
    /// The interface that holds an address, to be known by that address.
    fn from(own: LocalAddress) -> Self {
        Self { own, binding: Binding::Interface }
    }
}

impl Interface {
    /// 127.0.0.1.
    pub fn loopback() -> Self {
        Self::on_loopback(Ipv4Addr::LOCALHOST.into())
    }

    fn on_loopback(ip: IpAddr) -> Self {
        let interface = "loopback".into();
        let own = LocalAddress { interface, index: 0, ip, prefix_len: 8, is_up: true, has_default_route: false };
        Self { own, binding: if ip == Ipv4Addr::LOCALHOST { Binding::Interface } else { Binding::Address } }
    }

    /// Takes `name` as an interface, a local address, a wildcard address or a name of this host. It waits briefly
    /// for an address that is still tentative.
    pub fn find(name: &str) -> Result<Self, OpenError> {
        // This needs no list of interfaces, which a sandbox may withhold.
        if let Some(ip) = name.parse().ok().filter(Ipv4Addr::is_loopback) {
            return Ok(Self::on_loopback(ip.into()));
        }
        let found = Self::choose(name, &host::addresses()?)?;
        if !found.own.is_up {
            return Err(OpenError::PortDown { device: found.own.interface, port: 1 });
        }
        found.when_ready()
    }

    fn choose(name: &str, held: &[LocalAddress]) -> Result<Self, OpenError> {
        let named = held.iter().filter(|address| address.interface == name);
        if let Some(best) = named.min_by_key(|address| (address.rank(), is_tentative(address))) {
            return Ok(best.clone().into());
        }
        let meanings = names::local_meanings(name, held);
        if let Some(wildcard) = meanings.iter().map(SocketAddr::ip).find(IpAddr::is_unspecified) {
            // Peers need an address that they can dial. `::` takes IPv4 connections too.
            let dialled = |it: &&LocalAddress| it.is_up && (wildcard.is_ipv6() || it.ip.is_ipv4()) && !is_tentative(it);
            let own = held.iter().find(dialled).cloned().unwrap_or(Self::loopback().own);
            return Ok(Self { own, binding: Binding::Wildcard(wildcard) });
        }
        if let Some(own) = held.iter().find(|address| meanings.iter().any(|meaning| address.matches(*meaning))) {
            return Ok(Self { own: own.clone(), binding: Binding::Address });
        }
        // No interface lists all of 127.0.0.0/8.
        match meanings.iter().map(SocketAddr::ip).find(|ip| ip.is_ipv4() && ip.is_loopback()) {
            Some(ip) => Ok(Self::on_loopback(ip)),
            None if host::has_interface(name) => {
                let why = format!("interface {name} has no IP address; give it one, and bring it up, with `ip`");
                Err(Error::InvalidAddress(why).into())
            }
            None => Err(OpenError::NoSuchInterface { name: name.into() }),
        }
    }

    /// Waits briefly while the address is tentative, as it is in a container that has just started.
    pub fn when_ready(self) -> Result<Self, OpenError> {
        let deadline = Instant::now() + TENTATIVE_TIMEOUT;
        while is_tentative(&self.own) {
            if Instant::now() >= deadline {
                let LocalAddress { ip, interface, .. } = self.own;
                let why = format!(
                    "{ip} on {interface} is not ready: duplicate address detection is still running, or has failed; \
                     `ip address` shows which"
                );
                return Err(Error::InvalidAddress(why).into());
            }
            std::thread::sleep(TENTATIVE_PAUSE);
        }
        Ok(self)
    }

    /// The interface's name.
    pub fn name(&self) -> &str {
        &self.own.interface
    }

    /// The interface's index.
    pub fn index(&self) -> u32 {
        self.own.index
    }

    /// The adapter's address, with port 0.
    pub fn address(&self) -> SocketAddr {
        self.own.socket()
    }

    /// Whether it was named by `0.0.0.0` or `::`.
    pub fn is_wildcard(&self) -> bool {
        matches!(self.binding, Binding::Wildcard(_))
    }

    /// Whether it can reach only this host.
    pub fn is_loopback(&self) -> bool {
        self.own.ip.is_loopback() && !self.is_wildcard()
    }

    /// What a listener on `port` binds to.
    pub fn listening_at(&self, port: u16) -> SocketAddr {
        let mut address = if let Binding::Wildcard(ip) = self.binding { (ip, 0).into() } else { self.address() };
        address.set_port(port);
        address
    }

    /// Why it can no longer be used, if that is so. A list that cannot be read, for lack of descriptors, proves nothing.
    pub fn fault(&self) -> Option<String> {
        let (name, ip) = (self.name(), self.own.ip);
        match host::unsorted_addresses().ok()?.iter().find(|address| address.interface == name && address.ip == ip) {
            Some(address) => (!address.is_up).then(|| format!("the link of {name} is down")),
            None => Some(format!("{name} is down or gone, or has lost the address {ip}")),
        }
    }
}

/// The system lists a tentative address like any other, but lets no socket bind to it.
fn is_tentative(address: &LocalAddress) -> bool {
    !address.ip.is_loopback()
        && UdpSocket::bind(address.socket()).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn names_are_interfaces_or_local_addresses() {
        for name in ["lo", "localhost"] {
            let found = Interface::find(name).unwrap();
            assert_eq!((found.name(), found.address().to_string().as_str()), ("lo", "127.0.0.1:0"), "{name}");
        }
        assert_eq!(Interface::find("127.0.1.1").unwrap().address().to_string(), "127.0.1.1:0");
        for name in ["nosuch0", "203.0.113.77", "fe80::1%nosuch0", "fe80::1/0/17", "a\0b"] {
            assert!(matches!(Interface::find(name), Err(OpenError::NoSuchInterface { .. })), "{name}");
        }
    }

    #[test]
    fn an_interface_is_known_by_its_best_address_whatever_index_its_others_have() {
        let [best, other] = [host::tests::held(2, "192.0.2.1/24"), host::tests::held(3, "198.51.100.1/24")];
        let worse = LocalAddress { index: 1, ..host::tests::held(3, "2001:db8::1/64") };
        assert_eq!(best_of_each(vec![other.clone(), best.clone(), worse]), [best, other]);
    }

    #[test]
    fn a_wildcard_on_a_host_with_no_address_is_known_by_loopback() {
        let found = Interface::choose("::", &[]).unwrap();
        assert_eq!([found.address(), found.listening_at(7)].map(|it| it.to_string()), ["127.0.0.1:0", "[::]:7"]);
        assert!(!found.is_loopback());
    }
}
