//! One endpoint's ties to the fabric.

use std::any::Any;
use std::sync::Arc;

use dat_core::provider::{self, ConnSink, End};
use dat_core::{DtoStatus, Error, Result};
use locks::Mutex;
use soft::{Connector, Dial, Nic, Simulation};

use crate::handshake::{Handshake, Party, Pending};
use crate::link::MockLink;
use crate::port::Port;
use crate::wire::Pair;

pub struct MockConnector {
    port: Arc<Port>,
    nic: Arc<Nic<MockLink>>,
    handshakes: Mutex<Vec<Arc<Handshake>>>,
}

impl MockConnector {
    pub fn new(port: Arc<Port>, nic: Arc<Nic<MockLink>>) -> Self {
        Self { port, nic, handshakes: Mutex::default() }
    }

    fn join(&self, pair: &Arc<Pair>, sink: ConnSink, handshake: impl FnOnce(Party) -> Arc<Handshake>) {
        let mut handshakes = self.handshakes.lock();
        handshakes.retain(|handshake| handshake.is_awaited_by(pair));
        handshakes.push(handshake(Party { nic: self.nic.clone(), pair: pair.clone(), sink }));
    }
}

impl Connector<MockLink> for MockConnector {
    fn connect(&self, pair: &Arc<Pair>, dial: Dial<'_>, sink: ConnSink) -> Result<()> {
        self.port.network.check_usable(&self.port)?;
        if dial.address.socket(0).is_none() {
            return Err(Error::InvalidAddress(format!("the mock needs an IP address, not {}", dial.address)));
        }
        self.join(pair, sink, |party| Handshake::begin(&self.port, party, dial));
        Ok(())
    }

    fn accept(&self, pair: &Arc<Pair>, request: Box<dyn provider::Request>, private_data: &[u8], sink: ConnSink) {
        match (request as Box<dyn Any>).downcast::<Pending>() {
            Ok(pending) => self.join(pair, sink, |party| pending.accept(&self.port, party, private_data)),
            Err(_) => sink.ended(End::Broken("the request comes from another provider".into())),
        }
    }

    fn abandon(&self, pair: &Arc<Pair>) {
        let handshakes = std::mem::take(&mut *self.handshakes.lock());
        handshakes.iter().for_each(|handshake| handshake.abandon(pair));
    }

    fn simulation(&self) -> Option<Box<dyn Simulation>> {
        Some(Box::new(Hardware(self.port.clone())))
    }
}

struct Hardware(Arc<Port>);

impl Simulation for Hardware {
    fn next_failure(&self) -> Option<DtoStatus> {
        self.0.take_failure()
    }

    /// On a test's clock, so that a consumer can count on nothing happening inside its own calls.
    fn is_late(&self) -> bool {
        !self.0.clock().is_real()
    }

    fn soon(&self, task: Box<dyn FnOnce() + Send>) {
        self.0.soon(task);
    }
}
