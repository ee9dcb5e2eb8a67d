//! An endpoint's connecting and closing, which go to its connection manager and its queue pair.

use std::sync::Arc;

use dat_core::provider::{ConnSink, Ep, Request};
use dat_core::{Address, Result};

use crate::adapter::EndpointCm;
use crate::queue_pair::QueuePair;

pub(crate) struct Endpoint {
    pub queue_pair: Arc<QueuePair>,
    pub connector: Arc<dyn EndpointCm>,
}

impl Endpoint {
    /// A datagram endpoint's sinks each stand for one look-up, so its failures go to the async queue instead.
    fn remember(&self, sink: &ConnSink) {
        if !self.queue_pair.is_datagram() {
            self.queue_pair.sink.get_or_init(|| sink.clone());
        }
    }
}

impl Ep for Endpoint {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        // A call that fails leaves the endpoint unused, so its sink must not be kept.
        self.connector.connect(address, qualifier, private_data, sink.clone())?;
        self.remember(&sink);
        Ok(())
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        self.remember(&sink);
        self.queue_pair.acceptor.get_or_init(|| Arc::downgrade(&self.connector));
        self.connector.accept(request, private_data, sink);
    }

    fn confirm(&self) {
        self.connector.confirm();
    }

    fn disconnect(&self) {
        self.queue_pair.stop();
        self.connector.disconnect();
        self.queue_pair.await_last_shared_receive();
    }

    fn close(&self) -> Result<()> {
        // SAFETY: the core has stopped posting on an endpoint before it closes it.
        unsafe { self.queue_pair.destroy() }
    }
}
