//! Which of a listener's places a client uses, and from which of its adapters.

use std::net::SocketAddr;
use std::sync::Arc;

use dat_core::Address;
use net::LocalAddress;

use crate::Result;
use crate::Transport;
use crate::device::{Device, Devices, transport_of};
use crate::message::Place;
use crate::names::{is_on_this_host, tcp_address_for};

pub(super) struct Route {
    pub place: Place,
    pub source: Source,
}

pub(super) enum Source {
    Device(Arc<Device>),
    /// An adapter's parameters. It is looked up for each attempt, since one that has failed is opened anew.
    Named(Transport, String),
}

impl Source {
    pub fn open(&self, devices: &Devices) -> Result<Arc<Device>> {
        match self {
            Self::Device(device) => Ok(device.clone()),
            Self::Named(transport, parameters) => devices.open(*transport, parameters),
        }
    }
}

impl Route {
    /// Whether both lead to the same adapter. Those of the program's nodes never move, and may share an address.
    pub fn leads_like(&self, other: &Self) -> bool {
        let is_fixed = matches!(self.source, Source::Device(_));
        (&self.place.provider, self.place.address) == (&other.place.provider, other.place.address)
            && (!is_fixed || self.place.qualifier == other.place.qualifier)
    }
}

/// `called` is the place of the `server`'s name.
pub(super) fn choose(devices: &Devices, (server, called): (SocketAddr, &Place), places: Vec<Place>) -> Vec<Route> {
    let mut held = net::unsorted_addresses().unwrap_or_default();
    held.retain(LocalAddress::is_up);
    let (rdma_interfaces, mut tcp_links, mut routes) = (devices.rdma_interfaces(), Vec::new(), Vec::<Route>::new());
    for place in places {
        let (transport, is_called) = (transport_of(&place.provider), place.qualifier == 0);
        let place = if is_called { called.clone() } else { place };
        // Where several adapters can reach the same places, they take them in turn.
        let turn = routes.iter().filter(|route| route.place.provider == place.provider).count();
        let given: Vec<_> = devices.given.iter().filter(|device| device.provider() == place.provider).collect();
        let socket = place.address.socket(0).filter(|_| devices.may_open(transport));
        let source = match (&*place.provider, socket) {
            _ if !given.is_empty() => Some(Source::Device(given[turn % given.len()].clone())),
            ("shm", Some(_)) => is_on_this_host(server).then(|| Source::Named(transport, String::new())),
            ("cma", Some(peer)) => rdma_source(peer, &held, &rdma_interfaces, turn),
            ("tcp", Some(peer)) => tcp_source(peer, is_called, &held, &mut tcp_links),
            _ => None,
        };
        routes.extend(source.map(|source| Route { place, source }));
    }
    routes
}

/// An interface on the peer's subnet, or else the address that the route to it leaves from.
fn rdma_source(peer: SocketAddr, held: &[LocalAddress], interfaces: &[String], turn: usize) -> Option<Source> {
    let is_near = |name: &&String| held.iter().any(|own| own.interface() == *name && own.shares_subnet_with(peer.ip()));
    let near: Vec<_> = interfaces.iter().filter(is_near).collect();
    let routed =
        || net::route_source(peer).filter(|_| !interfaces.is_empty()).map(|own| Address::from(own).to_string());
    let parameters = near.get(turn % near.len().max(1)).map(|name| name.to_string()).or_else(routed);
    parameters.map(|parameters| Source::Named(Transport::Rdma, parameters))
}

/// Beside the address that was called, it takes one on each further link that the hosts share. Any other may be a
/// stranger's, as a container bridge's often is. `links` has the interfaces that are taken.
fn tcp_source(mut peer: SocketAddr, is_called: bool, held: &[LocalAddress], links: &mut Vec<u32>) -> Option<Source> {
    let own = net::route_source(peer).and_then(|source| held.iter().find(|own| own.matches(source)));
    let is_new_link = |own: &LocalAddress| {
        let is_near = own.shares_subnet_with(peer.ip()) && !own.needs_scope();
        is_near && !links.contains(&own.index()) && (links.is_empty() || !is_on_this_host(peer))
    };
    if !is_called && !own.is_some_and(is_new_link) {
        return None;
    }
    links.push(own.map_or(0, LocalAddress::index));
    Some(Source::Named(Transport::Tcp, Address::from(tcp_address_for(&mut peer)).to_string()))
}
