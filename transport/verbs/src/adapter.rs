//! Joins the data path and a connection manager into an adapter.

use std::sync::Arc;

use dat_core::provider::{Cno, ConnSink, Ep, EpConfig, Evd, Ia, Listener, ListenerSink, Qp, Request, Zone};
use dat_core::{Abilities, Address, Attributes, Result};
use ibverbs_sys::IBV_ATOMIC_NONE;

use crate::data_path::DataPath;
use crate::device::Device;
use crate::endpoint::Endpoint;
use crate::evd::CompletionQueue;
use crate::posting::WorkQueues;
use crate::queue_pair::QueuePair;
use crate::zone::ProtectionZone;

const UNLIMITED_RNR_RETRY: u8 = 7;

/// A provider's connection manager, for one adapter.
pub trait ConnectionManager: Send + Sync + 'static {
    /// Makes the connecting half of a new endpoint.
    fn connector(&self, queue_pair: Arc<QueuePair>) -> Result<Arc<dyn EndpointCm>>;

    /// As [`Ia::listen`].
    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>>;

    /// Makes the thread call [`DataPath::serve`] again soon.
    fn wake(&self);

    /// As [`Ia::close`].
    fn close(&self);
}

/// The connecting half of one endpoint. The data path reports a failed queue pair to the sink by itself.
pub trait EndpointCm: Send + Sync {
    /// As [`Ep::connect`].
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()>;

    /// As [`Ep::accept`].
    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink);

    /// Data has arrived before the requester's confirmation, and the connection has been reported as established.
    fn confirm(&self);

    /// As [`Ep::disconnect`]. The queue pair is in the error state already.
    fn disconnect(&self);
}

impl Device {
    /// What the device can do. The provider adds [`Abilities::DATAGRAMS`] and its limits on private data.
    pub fn attributes(&self, provider: &str, address: Address) -> Attributes {
        let (device, capabilities) = (&self.limits, self.capabilities());
        let count = |limit: i32| limit.max(0) as u32;
        let mut attributes = Attributes::new(provider, address);
        attributes.device = self.name().into();
        attributes.vendor = self.quirks.vendor.map_or_else(|| format!("{:#08x}", device.vendor_id), String::from);
        attributes.hardware_version = device.hw_ver;

        let abilities = &mut attributes.abilities;
        *abilities = Abilities::CROSS_PROCESS;
        abilities.set(Abilities::ATOMICS, device.atomic_cap != IBV_ATOMIC_NONE);
        abilities.set(Abilities::SHARED_RECEIVES, capabilities.has_shared_receives);
        abilities.set(Abilities::WINDOWS, capabilities.has_windows);
        abilities.set(Abilities::ORDERED_WRITES, capabilities.orders_writes || self.quirks.hides_ordered_writes);
        // On iWARP immediate data is an extension, and no verb says whether this device, or its peer, has it.
        abilities.set(Abilities::IMMEDIATE, !self.is_iwarp());
        // There each read registers its target again, as the host's memory.
        abilities.set(Abilities::DEVICE_MEMORY, !self.is_iwarp());
        abilities.set(Abilities::WAITING_SENDS, !self.is_iwarp() && self.tunables().rnr_retry == UNLIMITED_RNR_RETRY);

        let limits = &mut attributes.limits;
        limits.max_endpoints = count(device.max_qp);
        limits.max_events = count(device.max_cqe);
        limits.max_depth = capabilities.max_depth;
        limits.max_shared_depth = count(device.max_srq_wr.min(device.max_cqe));
        limits.max_segments = capabilities.max_segments;
        limits.max_read_segments = count(device.max_sge_rd).max(1);
        limits.max_message = self.port().max_message;
        limits.mtu = self.port().mtu.bytes();
        limits.max_region = device.max_mr_size;
        limits.max_reads_in = self.max_reads().incoming.into();
        limits.max_reads_out = self.max_reads().outgoing.into();
        attributes
    }
}

impl DataPath {
    /// Makes the adapter that the core uses. `attributes` start from [`Device::attributes`].
    pub fn into_ia(self: Arc<Self>, attributes: Attributes, manager: impl ConnectionManager) -> Box<dyn Ia> {
        Box::new(Adapter { path: self, attributes, manager })
    }
}

struct Adapter<M> {
    path: Arc<DataPath>,
    attributes: Attributes,
    manager: M,
}

// SAFETY: the device checks keys, ranges and rights, and stops using a region when it is deregistered. It uses a posted
// segment only until the completion, or until `Endpoint::close` destroys the queue pair.
unsafe impl<M: ConnectionManager> Ia for Adapter<M> {
    fn attributes(&self) -> Attributes {
        self.attributes.clone()
    }

    fn create_zone(&self) -> Result<Arc<dyn Zone>> {
        Ok(Arc::new(ProtectionZone::new(&self.path)?))
    }

    fn create_evd(&self, capacity: u32, cno: Arc<dyn Cno>) -> Result<Option<Box<dyn Evd>>> {
        Ok(Some(Box::new(CompletionQueue::new(&self.path, capacity, cno)?)))
    }

    fn create_ep(&self, config: EpConfig<'_>) -> Result<(Arc<dyn Ep>, Box<dyn Qp>)> {
        let queue_pair = QueuePair::new(&self.path, config)?;
        let connector = self.manager.connector(queue_pair.clone())?;
        if self.path.start_ticking() {
            self.manager.wake();
        }
        let work_queues = Box::new(WorkQueues::new(queue_pair.clone()));
        Ok((Arc::new(Endpoint { queue_pair, connector }), work_queues))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        self.manager.listen(qualifier, sink)
    }

    fn wake(&self) {
        self.manager.wake();
    }

    fn close(&self) {
        self.manager.close();
    }
}
