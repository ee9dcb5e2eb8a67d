//! The core's endpoint trait, over a queue pair and a provider's way of connecting.

use std::sync::Arc;

use dat_core::provider::{self, ConnSink};
use dat_core::{Address, DtoStatus, Result};

use crate::{Link, Nic, QueuePair};

/// Where a connect goes.
#[derive(Clone, Copy, Debug)]
pub struct Dial<'a> {
    /// The peer adapter.
    pub address: Address,
    /// The listener.
    pub qualifier: u64,
    /// The request's private data.
    pub private_data: &'a [u8],
}

/// Sets up one endpoint's links. For a reliable endpoint, success is [`QueuePair::start`]. For a datagram one it is
/// [`ConnSink::resolved`], after [`Nic::add_route`] on both sides unless the requester [has one](Nic::has_route).
pub trait Connector<L>: Send + Sync + 'static {
    /// Serves [`Ep::connect`](provider::Ep::connect).
    fn connect(&self, pair: &Arc<QueuePair<L>>, dial: Dial<'_>, sink: ConnSink) -> Result<()>;

    /// Serves [`Ep::accept`](provider::Ep::accept).
    fn accept(
        &self,
        pair: &Arc<QueuePair<L>>,
        request: Box<dyn provider::Request>,
        private_data: &[u8],
        sink: ConnSink,
    );

    /// Gives up the attempts of a queue pair that has been disconnected.
    fn abandon(&self, pair: &Arc<QueuePair<L>>);

    /// What a provider for tests does to the endpoint's work.
    fn simulation(&self) -> Option<Box<dyn Simulation>> {
        None
    }
}

/// Makes the software card fail, or take time, as hardware would.
pub trait Simulation: Send {
    /// Counts a posted request, and gives the status with which it is to fail.
    fn next_failure(&self) -> Option<DtoStatus>;

    /// Whether work moves only as time passes. Otherwise the card reads a request's memory, and finds a local fault,
    /// inside the call that posts it, and does the rest when it is polled.
    fn is_late(&self) -> bool;

    /// Runs `task` after one step of the hardware, with no lock held.
    fn soon(&self, task: Box<dyn FnOnce() + Send>);
}

pub(crate) struct Endpoint<L, C> {
    pub nic: Arc<Nic<L>>,
    pub pair: Arc<QueuePair<L>>,
    pub connector: C,
}

impl<L: Link, C: Connector<L>> provider::Ep for Endpoint<L, C> {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        self.connector.connect(&self.pair, Dial { address, qualifier, private_data }, sink)
    }

    fn accept(&self, request: Box<dyn provider::Request>, private_data: &[u8], sink: ConnSink) {
        self.connector.accept(&self.pair, request, private_data, sink);
    }

    fn disconnect(&self) {
        self.pair.disconnect();
        if self.pair.is_datagram() {
            self.nic.remove_datagram_pair(self.pair.number());
        }
        self.connector.abandon(&self.pair);
    }

    fn close(&self) -> Result<()> {
        self.pair.fence_peer()
    }
}
