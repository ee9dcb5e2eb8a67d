//! Runs a [`Protocol`] on a verbs device.

use std::net::Ipv6Addr;
use std::sync::Arc;

use dat_core::provider::{ConnSink, End, Host, Ia, Listener, ListenerSink, Poller, ProgressThread, Request};
use dat_core::{Abilities, Address, DatagramPeer, Error, OpenError, Result};
use mio::Token;
use verbs::{DataPath, Device, GidKind, ReadDepths, Route, Tunables};

use super::paths::{PortReader, Reading};
use super::{Attempt, Parameters, Path, Paths, Protocol, QueuePair, Site, start_thread};
use crate::path::{GidEntry, Link, Mtu, Port};
use crate::wire::{self, MAX_PRIVATE_DATA, PrivateData, Service};

/// Every port of this host, as adapter parameters. RoCE ports are in the order of their interfaces, so the default
/// route's is the first of them. InfiniBand ports, which have no interface of their own, come before them.
pub fn discover() -> Vec<String> {
    let (mut ports, interfaces) = (verbs::device_ports().unwrap_or_default(), net::interfaces());
    ports.sort_by_cached_key(|(device, port)| {
        let name = std::fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/{port}/gid_attrs/ndevs/0"));
        name.ok().map(|name| interfaces.iter().position(|it| it.name() == name.trim()).unwrap_or(usize::MAX))
    });
    ports.iter().map(|(device, port)| format!("{device}:{port}")).collect()
}

/// Opens an adapter on the protocol that `start` makes. `default_inline` stands for an unset `DAPL_MAX_INLINE`.
pub fn open<P: Protocol>(
    provider: &str,
    parameters: &Parameters,
    default_inline: u32,
    host: Host,
    start: impl FnOnce(Site, &Arc<Device>) -> Result<Arc<P>, OpenError>,
) -> Result<Box<dyn Ia>, OpenError> {
    let name = match &parameters.device {
        Some(name) => name.clone(),
        None => verbs::device_ports()?.into_iter().next().map_or("at all".into(), |(name, _)| name),
    };
    let device = Device::open(&name, parameters.port, Tunables::from_environment(default_inline))?;
    let unusable = |why: String| OpenError::Unsupported { name: format!("{provider}:{name}:{}", parameters.port), why };
    if device.is_iwarp() {
        return Err(unusable("an iWARP device connects only through rdma_cm; use the cma provider".into()));
    }
    let paths = Paths::new(DevicePort { device: device.clone(), only_gid: parameters.gid }).map_err(unusable)?;
    let port = Port::clone(&paths.current());
    if !port.best().on_interface && parameters.gid.is_none() {
        let why = format!("the interface of {name} has no IP address; give it one with `ip address add`");
        return Err(Error::InvalidAddress(why).into());
    }

    let poller = Poller::new()?;
    let thread = poller.thread();
    let site = Site { port, paths, thread: thread.clone(), dead_peer_time: host.dead_peer_time() };
    let protocol = start(site, &device)?;
    let mut attributes = device.attributes(provider, protocol.address());
    attributes.abilities |= Abilities::DATAGRAMS;
    let limits = &mut attributes.limits;
    [limits.max_request_data, limits.max_accept_data, limits.max_reject_data] = [MAX_PRIVATE_DATA as u32; 3];

    let data_path = DataPath::new(device, host)?;
    data_path.register(thread.registry(), Token(0))?;
    let served = data_path.clone();
    start_thread(poller, &format!("udapl-{provider}"), protocol.clone(), move |events, now| served.serve(events, now))?;
    Ok(data_path.into_ia(attributes, ProtocolCm { protocol, thread }))
}

struct DevicePort {
    device: Arc<Device>,
    only_gid: Option<u8>,
}

impl PortReader for DevicePort {
    fn changes(&self) -> u64 {
        self.device.address_changes()
    }

    fn holds(&self, entry: GidEntry) -> bool {
        let now = self.device.gid(entry.index);
        now.is_some_and(|now| now.gid == entry.gid.octets() && (now.kind == GidKind::RoceV2) == entry.roce_v2)
    }

    fn read(&self) -> Result<Reading, String> {
        let (port, tunables) = (self.device.port(), self.device.tunables());
        let (link, addresses) = match port.ethernet {
            true => (Link::Ethernet, net::addresses().map_err(|error| error.to_string())?),
            false => {
                let lid = self.device.lid().map_err(|error| error.to_string())?;
                (Link::InfiniBand { lid, global: port.sends_grh(tunables) }, Vec::new())
            }
        };
        let (mut gids, mut held) = (Vec::new(), Vec::new());
        for entry in self.device.gids().into_iter().filter(|it| self.only_gid.is_none_or(|only| only == it.index)) {
            let (gid, roce_v2) = (Ipv6Addr::from(entry.gid), entry.kind == GidKind::RoceV2);
            // An interface and its VLANs have the same link-local address.
            let address = addresses.iter().position(|it| {
                it.ip() == gid.to_canonical() && (!it.needs_scope() || it.index() == entry.interface_index)
            });
            // Every other GID is made from an address of the interface, and RoCE v1 needs none.
            let on_interface = !(roce_v2 && gid.is_unicast_link_local()) || address.is_some();
            gids.push(GidEntry { index: entry.index, gid, roce_v2, on_interface });
            held.extend(address.map(|place| (place, entry.index)));
        }
        held.sort_unstable();
        let held = held.into_iter().map(|(place, index)| (index, addresses[place].clone())).collect();
        let mtu = Mtu::from_code(port.mtu.code()).ok_or("the port's MTU is unknown")?;
        let port = Port::new(link, gids, self.only_gid, mtu, tunables.mtu.map(|_| mtu));
        Ok(Reading { port: port.map_err(|error| error.to_string())?, held })
    }
}

/// The address vector from a local GID to a peer.
pub fn route(local: GidEntry, peer: wire::Address) -> Route {
    Route { gid: peer.gid.octets(), lid: peer.lid, source_index: local.index }
}

impl QueuePair for verbs::QueuePair {
    fn number(&self) -> u32 {
        self.number()
    }

    fn service(&self) -> Service {
        if self.is_datagram() { Service::Datagram } else { Service::Reliable }
    }

    fn reads_in(&self) -> u8 {
        self.reads().incoming
    }

    fn join(&self, path: &Path) -> Result<Option<DatagramPeer>> {
        let route = route(path.local, path.peer);
        if self.is_datagram() {
            return self.datagram_peer(&route, path.peer.qpn).map(Some);
        }
        let mtu = verbs::Mtu::from_code(path.mtu.code()).unwrap_or(verbs::Mtu::Bytes256);
        let reads = ReadDepths { outgoing: self.reads().outgoing.min(path.peer_reads_in), ..self.reads() };
        self.connect(&verbs::Peer { route, queue_pair: path.peer.qpn, mtu, reads }).map(|()| None)
    }
}

struct ProtocolCm<P> {
    protocol: Arc<P>,
    thread: ProgressThread,
}

impl<P: Protocol> verbs::ConnectionManager for ProtocolCm<P> {
    fn connector(&self, queue_pair: Arc<verbs::QueuePair>) -> Result<Arc<dyn verbs::EndpointCm>> {
        Ok(Arc::new(ProtocolEndpointCm { protocol: self.protocol.clone(), queue_pair }))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        self.protocol.listen(qualifier, sink)
    }

    fn wake(&self) {
        self.thread.wake();
    }

    fn close(&self) {
        self.thread.stop();
        self.protocol.close();
    }
}

struct ProtocolEndpointCm<P> {
    protocol: Arc<P>,
    queue_pair: Arc<verbs::QueuePair>,
}

impl<P: Protocol> verbs::EndpointCm for ProtocolEndpointCm<P> {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        let data = PrivateData::new(private_data).map_err(|error| Error::Provider(error.to_string()))?;
        self.protocol.connect(Attempt::new(self.queue_pair.clone(), sink), address, qualifier, data)
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        match PrivateData::new(private_data) {
            Ok(data) => self.protocol.accept(Attempt::new(self.queue_pair.clone(), sink), request, data),
            Err(error) => sink.ended(End::AcceptFailed(error.to_string())),
        }
    }

    fn confirm(&self) {
        self.protocol.confirm(self.queue_pair.number());
    }

    fn disconnect(&self) {
        self.protocol.disconnect(self.queue_pair.number());
    }
}
