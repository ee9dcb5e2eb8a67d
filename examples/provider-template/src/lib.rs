//! A complete udapl provider, to copy and change. It connects the adapters of one process, by copying memory.
//!
//! Read it in this order, and replace the fabric with your transport:
//!
//! | File | Shows |
//! |---|---|
//! | `lib.rs` | Opening an adapter, its thread, and the two ways to reach users |
//! | `fabric.rs` | What stands in for a device and a network |
//! | `memory.rs` | Zones, keys, and the check on every access |
//! | `queue.rs` | Completion queues, and waking a consumer |
//! | `connection.rs` | Listening, connecting and disconnecting |
//! | `transfer.rs` | Sends, writes and reads |
//!
//! Endpoint states, cookies, flushing, timeouts, overflow and waiting are not here, because the core has them.

mod connection;
mod fabric;
mod memory;
mod queue;
mod transfer;

use std::sync::Arc;
use std::time::Instant;

use dat_core::provider::{
    Cno, Entry, Ep, EpConfig, Evd, Host, Ia, Listener, ListenerSink, Poller, ProgressThread, Zone, inventory,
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
    poller.spawn(NAME, move |_ready| host.run(Instant::now()))?;
    Ok(Box::new(Adapter { thread }))
}

struct Adapter {
    thread: ProgressThread,
}

// SAFETY: memory is touched only in `transfer.rs`, under the fabric's lock, after `Regions::check` has found its key,
// zone, range and right. Completing work, disconnecting and revoking take the same lock, so each ends that access.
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

    fn create_evd(&self, _capacity: u32, cno: Arc<dyn Cno>) -> Result<Box<dyn Evd>> {
        Ok(Box::new(queue::CompletionQueue::new(cno, self.thread.clone())))
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<Arc<dyn Ep>> {
        Ok(Arc::new(connection::Endpoint::new(&config, self.thread.clone())?))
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
