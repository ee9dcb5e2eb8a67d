//! A complete udapl provider, to copy and change. It connects the adapters of one process, by copying memory.
//!
//! Read it in this order, and replace the fabric with your transport:
//!
//! | File | Shows |
//! |---|---|
//! | `lib.rs` | Opening an adapter, its thread, and the two ways to reach users |
//! | `fabric.rs` | What stands in for a device and a network |
//! | `memory.rs` | Zones, keys, and the check on every access |
//! | `connection.rs` | Listening, connecting and disconnecting |
//! | `transfer.rs` | Sends, writes and reads |
//!
//! Work queues, endpoint states, cookies, flushing, timeouts, overflow and waiting are not here, because the core has them.

mod connection;
mod fabric;
mod memory;
mod transfer;

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use dat_core::provider::{
    Entry, Ep, EpConfig, Host, Ia, Listener, ListenerSink, Poller, ProgressThread, Qp, Zone, inventory,
};
use dat_core::{Address, Attributes, OpenError, Result};

/// The name that programs open.
const NAME: &str = "template";

// Linked in: the registry finds this entry. The last argument lists this host's adapters by their parameters.
inventory::submit!(Entry::new(NAME, open, || vec![String::new()]));

// As a shared library: this defines the entry points that a dat.conf line leads to.
#[cfg(feature = "plugin")]
udapl_plugin::export_provider!(open);

/// `parameters` is the text after `template:`, or the parameter field of the dat.conf line.
fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    if !parameters.is_empty() {
        return Err(OpenError::BadParameters { given: parameters.into(), expected: "none".into() });
    }
    // Each adapter lends the core a thread, for the events that come while the consumer makes no call. A real
    // transport registers its descriptors with the poller, and serves the ready ones before `run`.
    let poller = Poller::new()?;
    let thread = poller.thread();
    let (doorbells, rung) = mpsc::channel();
    poller.spawn(NAME, move |_ready| {
        rung.try_iter().for_each(|id| _ = transfer::run_requests(id));
        host.run(Instant::now())
    })?;
    Ok(Box::new(Adapter { thread, doorbells }))
}

struct Adapter {
    thread: ProgressThread,
    doorbells: Sender<fabric::Id>,
}

// SAFETY: memory is touched only in `memory.rs`, under the fabric's lock, which revoking takes too, and after
// `Regions::check` has found its key, zone, range and right. A posted segment is touched only under its endpoint's lock.
unsafe impl Ia for Adapter {
    fn attributes(&self) -> Attributes {
        // The core refuses whatever is past a limit, or needs an ability that is not declared here.
        let mut attributes = Attributes::new(NAME, Address::LOOPBACK);
        attributes.vendor = "example".into();
        attributes.limits.max_message = 16 << 20;
        attributes
    }

    fn create_zone(&self) -> Result<Arc<dyn Zone>> {
        Ok(Arc::new(memory::ProtectionZone::new()))
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn Ep>, Box<dyn Qp>)> {
        let (endpoint, queue_pair) = connection::Endpoint::new(&config, self.thread.clone(), self.doorbells.clone())?;
        Ok((Arc::new(endpoint), Box::new(queue_pair)))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        Ok(Box::new(connection::Listening::new(qualifier, sink, self.thread.clone())?))
    }

    fn wake(&self) {
        self.thread.wake();
    }

    fn close(&self) {
        self.thread.stop();
    }
}
