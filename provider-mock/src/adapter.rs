//! The core's adapter trait, over a port and a software card.

use std::sync::Arc;
use std::time::Instant;

use dat_core::provider::{self, EpConfig, Host, ListenerSink, Poller};
use dat_core::{Attributes, Result};
use soft::Nic;

use crate::connector::MockConnector;
use crate::link::MockLink;
use crate::network::Network;
use crate::port::Port;

struct MockAdapter {
    port: Arc<Port>,
    nic: Arc<Nic<MockLink>>,
}

/// Opens an adapter, which in real time has a thread of its own.
pub fn open(network: &Arc<Network>, host: Host) -> Result<Box<dyn provider::Ia>> {
    let poller = network.clock.is_real().then(Poller::new).transpose()?;
    let port = network.add_port(host, poller.as_ref().map(Poller::thread));
    if let Some(poller) = poller {
        let served = port.clone();
        poller.spawn("udapl-mock", move |_| served.pass()).inspect_err(|_| network.remove_port(&port))?;
    }
    Ok(Box::new(MockAdapter { port, nic: Nic::new(network.clock.draw(0..=u64::MAX)) }))
}

struct Listening(Arc<Port>, u64);

impl provider::Listener for Listening {}

impl Drop for Listening {
    fn drop(&mut self) {
        self.0.network.stop_listening(&self.0, self.1);
    }
}

// SAFETY: only the software card touches segments and registered memory, and it keeps these promises. A link copies
// payloads during the card's calls, and keeps no pointer.
unsafe impl provider::Ia for MockAdapter {
    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::new("mock", self.port.address);
        (attributes.device, attributes.abilities) = (self.port.device(), soft::ABILITIES);
        attributes
    }

    fn create_zone(&self) -> Result<Arc<dyn provider::Zone>> {
        Ok(self.nic.create_zone())
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
        self.nic.create_ep(config, MockConnector::new(self.port.clone(), self.nic.clone()))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn provider::Listener>> {
        self.port.network.listen(&self.port, qualifier, sink)?;
        Ok(Box::new(Listening(self.port.clone(), qualifier)))
    }

    fn now(&self) -> Instant {
        self.port.clock().now()
    }

    fn wake(&self) {
        self.port.wake();
    }

    fn close(&self) {
        self.nic.close();
        self.port.network.remove_port(&self.port);
        self.port.close();
    }
}
