//! The addresses that a connection has on an adapter's device.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};

use dat_core::{Address, Error, Result};
use locks::Mutex;
pub(crate) use net::Interface;
use net::LocalAddress;
use verbs::Device;

/// Picks the addresses of an adapter's connections.
pub(crate) struct Addresses {
    pub interface: Interface,
    device: Weak<Device>,
    /// The answer of [`has_one_ipv4_address`], and how many changes of address the port had reported by then.
    one_ipv4_address: Mutex<(u64, bool)>,
}

impl Addresses {
    pub fn new(interface: Interface, device: &Arc<Device>) -> Self {
        let one_ipv4_address = Mutex::new((device.address_changes(), has_one_ipv4_address(&interface, device)));
        Self { interface, device: Arc::downgrade(device), one_ipv4_address }
    }

    /// The source and the destination of a connection to `port` at `peer`.
    pub fn ends(&self, peer: Address, port: u16) -> Result<(SocketAddr, SocketAddr)> {
        let Self { interface, device, .. } = self;
        let destination = interface.destination(peer, port)?;
        // Most ports have one, and then there is no route to look up.
        if destination.is_ipv4() && self.has_one_ipv4_address() {
            return Ok((interface.address(), destination));
        }
        let source = interface.source(destination, || usable(interface, device)).ok_or_else(|| {
            Error::InvalidAddress(format!("{} has no address of the same kind as {peer}", interface.name()))
        })?;
        Ok((source, destination))
    }

    fn has_one_ipv4_address(&self) -> bool {
        let Some(device) = self.device.upgrade() else { return false };
        let (mut known, changes) = (self.one_ipv4_address.lock(), device.address_changes());
        if known.0 != changes {
            *known = (changes, has_one_ipv4_address(&self.interface, &device));
        }
        known.1
    }
}

/// Whether the adapter's address is its port's only one in IPv4. Only RoCE has a GID for each, and reports their changes.
fn has_one_ipv4_address(interface: &Interface, device: &Device) -> bool {
    let own = interface.address().ip();
    let is_rival = |gid: Ipv6Addr| gid.to_ipv4_mapped().is_some_and(|ip| ip != own);
    let is_roce = device.port().ethernet && !device.is_iwarp();
    is_roce && own.is_ipv4() && !device.gids().iter().any(|entry| is_rival(entry.gid.into()))
}

/// rdma_cm picks the device by the source address, and the endpoint's queue pair is on this one. On RoCE, the port
/// has a GID for each address of its interface and of the VLANs on that.
fn usable(interface: &Interface, device: &Weak<Device>) -> Vec<LocalAddress> {
    let gids = device.upgrade().filter(|device| device.port().ethernet).map_or_else(Vec::new, |device| device.gids());
    let is_gid = |ip: IpAddr| gids.iter().any(|entry| Ipv6Addr::from(entry.gid).to_canonical() == ip);
    let mut all = net::unsorted_addresses().unwrap_or_default();
    all.retain(|address| address.index() == interface.index() || is_gid(address.ip()));
    all
}
