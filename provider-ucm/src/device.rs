//! ucm on a verbs device.

use std::os::fd::AsRawFd;

use cm::path::GidEntry;
use cm::provider::{CM_QUEUE_PAIR, Parameters, device};
use cm::wire::{self, Address};
use dat_core::provider::{Entry, Host, Ia, inventory};
use dat_core::{Error, OpenError, Result};
use mio::Interest;
use mio::unix::SourceFd;
use net::Interface;

use crate::io::DatagramPort;
use crate::manager::DatagramManager;
use crate::settings::Settings;

const DEFAULT_INLINE: u32 = 64;
/// Asks for a `GID/LID/QPN` address, and so for no socket, where the adapter could have an IP address.
const FABRIC: &str = "fabric";

/// Opens an adapter. `parameters` is `DEVICE [PORT] [gid=INDEX] [fabric]`, with blanks or colons between the words.
pub fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    let parameters = Parameters::parse(parameters, &[FABRIC])?;
    device::open("ucm", &parameters, DEFAULT_INLINE, host, |site, device| {
        let interface = site.paths.own_address().map(Interface::from);
        // Whoever picks a link-local GID by its index gets a fabric address, which needs no scope.
        let fabric = parameters.flags.contains(&FABRIC)
            || parameters.gid.is_some() && site.port.best().gid.is_unicast_link_local();
        let by_ip = interface.is_some() && !fabric;
        let interface = interface.map_or_else(|| Ok(Interface::loopback()), Interface::when_ready)?;
        let settings = Settings::from_environment(site.dead_peer_time);
        let queue_pair = verbs::CmQueuePair::new(device, settings.ring, wire::MAX_LEN)?;
        let watched =
            site.thread.registry().register(&mut SourceFd(&queue_pair.as_raw_fd()), CM_QUEUE_PAIR, Interest::READABLE);
        watched.map_err(|error| Error::os("watching the connection manager's queue pair", error))?;
        Ok(DatagramManager::new(site, Box::new(queue_pair), settings.protocol, interface, by_ip))
    })
}

inventory::submit!(Entry::new("ucm", open, device::discover));

impl DatagramPort for verbs::CmQueuePair {
    fn number(&self) -> u32 {
        self.number()
    }

    fn send(&mut self, from: GidEntry, to: Address, bytes: &[u8]) -> Result<bool> {
        self.send(&device::route(from, to), to.qpn, bytes)
    }

    fn receive(&mut self, deliver: &mut dyn FnMut(Address, &[u8])) -> bool {
        self.receive(|datagram| {
            deliver(
                Address { lid: datagram.route.lid, gid: datagram.route.gid.into(), qpn: datagram.queue_pair },
                datagram.bytes,
            )
        })
    }
}
