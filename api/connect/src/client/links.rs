//! The IP links that this host shares with a listener's.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use net::LocalAddress;

use super::call::Way;
use super::pairing::common_bits;
use crate::Connector;
use crate::host::Host;
use crate::wire::Offer;

/// Two addresses that share fewer bits are not taken to be on one routed network.
const FEWEST_COMMON_BITS: u32 = 8;

/// An interface at each end.
pub(super) struct SharedLink {
    pub own: String,
    pub theirs: String,
    pub way: Way,
}

/// The links beside those that are `taken`, each given as this side's interface and the listener's. No interface is on two.
///
/// An address that no interface leads to may be a stranger's, as a container bridge's often is, and is never called.
pub(super) fn further(connector: &Connector, offer: &Offer, mut taken: Vec<(String, String)>) -> Vec<SharedLink> {
    let host = Host::now();
    let mut candidates = Vec::new();
    for own in host.link_addresses().filter(|own| connector.0.interfaces.allows(&[own.interface()])) {
        for port in &offer.links {
            let near = port.addresses.iter().filter_map(|ip| Some((*ip, common_bits(own.ip(), *ip)?)));
            let near = near.filter(|(ip, bits)| own.shares_subnet_with(*ip) || *bits >= FEWEST_COMMON_BITS);
            candidates.extend(near.map(|(ip, bits)| (own, port, ip, bits)));
        }
    }
    candidates.sort_by_key(|(own, port, ip, bits)| {
        (!own.shares_subnet_with(*ip), ip.is_ipv6(), own.interface() != port.name, Reverse(*bits))
    });
    let mut links = Vec::new();
    for (own, port, ip, _) in candidates {
        let is_free = taken.iter().all(|(near, far)| near != own.interface() && *far != port.name);
        if is_free && !host.holds(ip) && leads_to(&host, own, ip) {
            taken.push((own.interface().into(), port.name.clone()));
            // Where two cards share a subnet, only the source address says which is meant.
            let way = Way::Direct(SocketAddr::new(ip, offer.direct.port()), Some(own.socket()));
            links.push(SharedLink { own: own.interface().into(), theirs: port.name.clone(), way });
        }
    }
    links
}

/// A rail may have a subnet and a routing table of its own at each host. The default route leads anywhere, and says nothing.
fn leads_to(host: &Host, own: &LocalAddress, peer: IpAddr) -> bool {
    own.shares_subnet_with(peer)
        || net::route_interface(own.ip(), peer) == Some(own.index()) && !host.has_default_route(own)
}
