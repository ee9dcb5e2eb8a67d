//! The addresses that a connection has on an adapter's device.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Weak;

use dat_core::{Address, Error, Result};
pub(crate) use net::Interface;
use net::LocalAddress;
use verbs::Device;

/// The source and the destination of a connection to `port` at `peer`.
pub(crate) fn ends(
    interface: &Interface,
    device: &Weak<Device>,
    peer: Address,
    port: u16,
) -> Result<(SocketAddr, SocketAddr)> {
    let destination = interface.destination(peer, port)?;
    let source = interface.source(destination, || usable(interface, device)).ok_or_else(|| {
        Error::InvalidAddress(format!("{} has no address of the same kind as {peer}", interface.name()))
    })?;
    Ok((source, destination))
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
