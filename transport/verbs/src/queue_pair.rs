//! An endpoint's queue pair, as its connection manager sees it.

use std::any::Any;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use dat_core::provider::{ConnSink, End, EpConfig, FaultSink, WorkId, downcast};
use dat_core::{DatagramPeer, EndpointShape, Error, Result};
use ibverbs_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys::{
    ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_cap, ibv_qp_state, ibv_send_flags, ibv_send_wr, ibv_wr_opcode,
};
use locks::Mutex;

use crate::adapter::EndpointCm;
use crate::data_path::DataPath;
use crate::device::Device;
use crate::error::check;
use crate::evd::Attachment;
use crate::port::{Mtu, Route};
use crate::posting::posted;
use crate::quirks::Quirks;
use crate::raw::{Qp, QpParents};
use crate::read_sinks::ReadSinks;
use crate::srq::SharedReceives;
use crate::window::Carried;
use crate::work_id;
use crate::zone::{Peers, ProtectionZone};

/// Send slots beyond the consumer's: one for the probe, the rest for the invalidations that precede rebinds and unbinds.
pub(crate) const SPARE_REQUESTS: u32 = 17;

/// How many RDMA reads and atomics can be in progress on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadDepths {
    /// Those that this side serves.
    pub incoming: u8,
    /// Those that it asks for.
    pub outgoing: u8,
}

impl Device {
    /// The most that the device allows. 255 is left out, as rdma_cm gives it another meaning.
    pub fn max_reads(&self) -> ReadDepths {
        let depth = |limit: i32| limit.clamp(0, 254) as u8;
        ReadDepths { incoming: depth(self.limits.max_qp_rd_atom), outgoing: depth(self.limits.max_qp_init_rd_atom) }
    }
}

/// The other end of a reliable connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The way to its port.
    pub route: Route,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// The MTU that both agreed on. It is lowered to the port's if it is more.
    pub mtu: Mtu,
    /// The read depths that both agreed on.
    pub reads: ReadDepths,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unconnected,
    /// On iWARP the side that accepts must not be the first to send, so it lets one probe's turn pass.
    Accepted,
    Connected,
    Probing,
    Stopped,
}

/// The queue pair of one endpoint, for the life of one connection.
pub struct QueuePair {
    pub(crate) qp: Qp,
    pub(crate) shape: EndpointShape,
    pub(crate) max_inline: AtomicU32,
    /// Whether it may have taken a shared receive whose completion is still to come.
    pub(crate) holds_shared_receive: AtomicBool,
    pub(crate) peers: Arc<Peers>,
    pub(crate) read_sinks: Option<Arc<ReadSinks>>,
    pub(crate) requests: Arc<Attachment>,
    receives: Arc<Attachment>,
    shared_id: WorkId,
    phase: Mutex<Phase>,
    pub(crate) windows: Carried,
    pub(crate) sink: OnceLock<ConnSink>,
    /// Set on the passive side only.
    pub(crate) acceptor: OnceLock<Weak<dyn EndpointCm>>,
    faults: FaultSink,
    path: Arc<DataPath>,
}

fn attachment(evd: Arc<dyn Any + Send + Sync>) -> Result<Arc<Attachment>> {
    evd.downcast().map_err(|_| Error::Provider("the event queue comes from another provider".into()))
}

fn sizes_for(shape: &EndpointShape, shared: bool, max_inline_data: u32) -> ibv_qp_cap {
    ibv_qp_cap {
        max_send_wr: shape.max_requests + SPARE_REQUESTS.min(shape.max_requests + 1),
        max_send_sge: shape.max_request_segments.max(1),
        max_recv_wr: if shared { 0 } else { shape.max_receives.max(1) },
        max_recv_sge: if shared { 0 } else { shape.max_recv_segments.max(1) },
        max_inline_data,
    }
}

/// The attributes that a reliable queue pair needs in order to enter RTR, or else RTS.
pub(crate) fn step_mask(state: ibv_qp_state::Type) -> ibv_qp_attr_mask {
    use ibv_qp_attr_mask as mask;
    let receiving = mask::IBV_QP_AV
        | mask::IBV_QP_PATH_MTU
        | mask::IBV_QP_DEST_QPN
        | mask::IBV_QP_RQ_PSN
        | mask::IBV_QP_MAX_DEST_RD_ATOMIC
        | mask::IBV_QP_MIN_RNR_TIMER;
    let sending = mask::IBV_QP_SQ_PSN
        | mask::IBV_QP_TIMEOUT
        | mask::IBV_QP_RETRY_CNT
        | mask::IBV_QP_RNR_RETRY
        | mask::IBV_QP_MAX_QP_RD_ATOMIC;
    mask::IBV_QP_STATE | if state == IBV_QPS_RTR { receiving } else { sending }
}

impl QueuePair {
    pub(crate) fn new(path: &Arc<DataPath>, config: EpConfig<'_>) -> Result<Arc<Self>> {
        let zone = downcast::<ProtectionZone>(config.zone)?;
        let requests = config.request_evd.map_or_else(|| Attachment::for_probes(path), attachment)?;
        let receives = config.recv_evd.map_or_else(|| Ok(requests.clone()), attachment)?;
        let shared = config.srq.map(|srq| downcast::<SharedReceives>(srq)).transpose()?;
        let parents = QpParents {
            pd: zone.pd.clone(),
            send_cq: requests.cq.clone(),
            recv_cq: receives.cq.clone(),
            shared: shared.map(|shared| shared.queue.clone()),
        };
        let sizes = sizes_for(&config.shape, shared.is_some(), path.device.capabilities().max_inline);
        let qp = Qp::with_most_inline(&parents, config.shape.datagram, sizes)?;
        if shared.is_some() {
            receives.shared_ids.lock().insert(qp.number, config.shared_id);
        }
        let queue_pair = Arc::new(Self {
            max_inline: qp.max_inline.into(),
            // A datagram queue pair receives from the start.
            holds_shared_receive: (shared.is_some() && config.shape.datagram).into(),
            qp,
            shape: config.shape,
            peers: zone.peers.clone(),
            read_sinks: zone.read_sinks.clone(),
            requests,
            receives,
            shared_id: config.shared_id,
            phase: Mutex::new(Phase::Unconnected),
            windows: Carried::default(),
            sink: OnceLock::new(),
            acceptor: OnceLock::new(),
            faults: config.faults,
            path: path.clone(),
        });
        let mut objects = path.objects.lock();
        objects.queue_pairs.insert(queue_pair.number(), Arc::downgrade(&queue_pair));
        if zone.has_device_memory.load(Ordering::Relaxed) {
            queue_pair.max_inline.store(0, Ordering::Relaxed);
        }
        drop(objects);
        Ok(queue_pair)
    }

    /// Its number on the device.
    pub fn number(&self) -> u32 {
        self.qp.number
    }

    pub(crate) fn quirks(&self) -> &Quirks {
        &self.path.device.quirks
    }

    /// Whether it carries datagrams. If so it is ready to send from the start.
    pub fn is_datagram(&self) -> bool {
        self.shape.datagram
    }

    /// Whether it takes its receives from a shared queue.
    pub fn shares_receives(&self) -> bool {
        self.qp.parents.shared.is_some()
    }

    /// The read depths that its consumer asked for, but at least 1: with none, a read would wait for ever.
    pub fn reads(&self) -> ReadDepths {
        let most = self.path.device.max_reads();
        let depth = |wanted: u32, most: u8| wanted.max(1).min(most.into()) as u8;
        ReadDepths {
            incoming: depth(self.shape.max_reads_in, most.incoming),
            outgoing: depth(self.shape.max_reads_out, most.outgoing),
        }
    }

    /// Names a peer's datagram queue pair for [`ConnSink::resolved`]. Address handles are cached, one for each route.
    ///
    /// On RoCE, a new route blocks until the peer's MAC address is known.
    pub fn datagram_peer(&self, route: &Route, queue_pair: u32) -> Result<DatagramPeer> {
        Ok(DatagramPeer { route: self.peers.name(route)?, queue_pair })
    }

    /// Makes a reliable queue pair ready to receive and to send, with packet numbers from 1. Probing starts here.
    ///
    /// On RoCE it blocks until the peer's MAC address is known. It fails once the endpoint has disconnected.
    pub fn connect(&self, peer: &Peer) -> Result<()> {
        let device = &self.path.device;
        let attributes = ibv_qp_attr {
            ah_attr: peer.route.address_vector(device.port(), device.tunables()),
            dest_qp_num: peer.queue_pair,
            path_mtu: peer.mtu.min(device.port().mtu).code().into(),
            rq_psn: 1,
            sq_psn: 1,
            ..Default::default()
        };
        self.transition(peer.reads, &[IBV_QPS_RTR, IBV_QPS_RTS], |state| Ok((attributes, step_mask(state))))
    }

    /// As [`connect`](Self::connect), for a manager that has the attributes of each state and the mask of those to set.
    /// Timers and retry counts are replaced with the adapter's own.
    pub fn connect_with(
        &self,
        reads: ReadDepths,
        attributes_for: impl FnMut(ibv_qp_state::Type) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)>,
    ) -> Result<()> {
        // Only InfiniBand has partitions, which are set in the first state.
        let states = &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS][usize::from(self.path.device.port().ethernet)..];
        self.transition(reads, states, attributes_for)
    }

    fn transition(
        &self,
        reads: ReadDepths,
        states: &[ibv_qp_state::Type],
        mut attributes_for: impl FnMut(ibv_qp_state::Type) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)>,
    ) -> Result<()> {
        let mut phase = self.phase.lock();
        if *phase != Phase::Unconnected {
            return Err(Error::Provider("the endpoint has been connected or disconnected already".into()));
        }
        let (device, timing) = (&self.path.device, &self.path.timing);
        for &state in states {
            let (given, mask) = attributes_for(state)?;
            let attributes = ibv_qp_attr {
                qp_state: state,
                max_dest_rd_atomic: reads.incoming.max(1).min(device.max_reads().incoming),
                max_rd_atomic: reads.outgoing.max(1).min(device.max_reads().outgoing),
                min_rnr_timer: device.tunables().rnr_timer,
                rnr_retry: device.tunables().rnr_retry,
                timeout: if self.shape.resends_early { timing.early_ack_timer } else { timing.ack_timer },
                retry_cnt: timing.ack_retry,
                ..given
            };
            // hns inlines no more than one packet's worth.
            if let Some(mtu) = Mtu::from_code(given.path_mtu as u8) {
                self.max_inline.fetch_min(mtu.bytes(), Ordering::Relaxed);
            }
            // The event for the last shared receive belongs to InfiniBand's verbs, and siw never raises it.
            self.holds_shared_receive.store(self.shares_receives() && !device.is_iwarp(), Ordering::Relaxed);
            self.qp.modify(attributes, mask).map_err(|cause| Error::os("connecting the queue pair", cause))?;
        }
        if !device.is_iwarp() {
            *phase = Phase::Connected;
        }
        Ok(())
    }

    /// Starts probing on iWARP, where the kernel connects the queue pair. The requester probes at once, since its peer
    /// must not be the first to send. On other devices it does nothing.
    pub fn established(&self, is_requester: bool) {
        let mut phase = self.phase.lock();
        if *phase == Phase::Unconnected {
            *phase = if is_requester { Phase::Connected } else { Phase::Accepted };
            drop(phase);
            if is_requester {
                self.probe_unless_waiting();
            }
        }
    }

    /// Enters the error state, which stops transfers and flushes posted work. The endpoint does this by itself when it
    /// disconnects; a manager calls it to stop sooner.
    pub fn stop(&self) {
        let mut phase = self.phase.lock();
        if std::mem::replace(&mut *phase, Phase::Stopped) != Phase::Stopped
            && let Err(cause) = self.qp.halt(IBV_QPS_ERR)
        {
            log::warn!("cannot stop queue pair {}: {cause}", self.number());
        }
    }

    /// Follows [`stop`](Self::stop). Destroying it before Last WQE Reached would lose the shared receives that it has taken.
    pub(crate) fn await_last_shared_receive(&self) {
        let is_over = || !self.holds_shared_receive.load(Ordering::Acquire);
        if !is_over() && !self.quirks().hides_last_wqe && !self.path.route_async_events_until(is_over) {
            log::warn!("queue pair {} raised no Last WQE Reached, and may keep a shared receive", self.number());
        }
        self.holds_shared_receive.store(false, Ordering::Relaxed);
    }

    /// In the error state a device may still be finishing a transfer. Once the queue pair is destroyed it is not.
    ///
    /// A reset would not do: irdma takes it for the error state, and Soft-RoCE in Linux 6.1 frees a packet twice if one
    /// is being received meanwhile.
    ///
    /// # Safety
    /// No work is being posted, and none is afterwards.
    pub(crate) unsafe fn destroy(&self) -> Result<()> {
        *self.phase.lock() = Phase::Stopped;
        self.windows.release();
        // This comes first, since a queue pair that is destroyed gives up its number.
        let ended = self.read_sinks.as_ref().map_or(Ok(()), |sinks| sinks.end_all(self.number()));
        ended.map_err(|cause| Error::os("ibv_dereg_mr", cause))?;
        // SAFETY: the caller's promise. Probes and changes of state are made under `phase`, and never once it is stopped.
        unsafe { self.qp.destroy() }.map_err(|cause| Error::os("destroying the queue pair", cause))
    }

    /// # Safety
    /// The device may use what `request` names until it completes.
    pub(crate) unsafe fn send(&self, request: &mut ibv_send_wr) -> Result<()> {
        // SAFETY: the queue pair is alive, and the caller vouches for the rest.
        match unsafe { self.qp.poster.send(request) } {
            0 => Ok(()),
            code => self.send_refused(code),
        }
    }

    /// A refused request must never run. So on a device that may have queued it, any failure but the two that precede
    /// queueing ends the connection.
    #[cold]
    pub(crate) fn send_refused(&self, code: i32) -> Result<()> {
        let refusal = posted(code, || self.shape.max_requests);
        if let Err(error) = &refusal
            && self.quirks().queues_refused_posts
            && !matches!(code, libc::ENOMEM | libc::EINVAL)
        {
            self.broke(&error.to_string());
            self.qp.halt(IBV_QPS_RESET).map_err(|cause| Error::os("resetting the queue pair", cause))?;
        }
        refusal
    }

    /// Sends a probe if the connection has none in flight. Returns whether it has one from before.
    pub(crate) fn probe_unless_waiting(&self) -> bool {
        let mut phase = self.phase.lock();
        if *phase == Phase::Accepted {
            *phase = Phase::Connected;
            return false;
        }
        if *phase != Phase::Connected {
            return *phase == Phase::Probing;
        }
        let mut probe = ibv_send_wr {
            wr_id: work_id::PROBE,
            opcode: ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            send_flags: ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        // SAFETY: the queue pair is alive, and the request names no memory.
        match check(unsafe { self.qp.poster.send(&mut probe) }) {
            Ok(()) => *phase = Phase::Probing,
            // The work that fills the queue tests the peer as well, if its results are read.
            Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => return true,
            Err(cause) => {
                drop(phase);
                self.broke(&format!("cannot probe the peer: {cause}"));
            }
        }
        false
    }

    pub(crate) fn probe_answered(&self) {
        let mut phase = self.phase.lock();
        if *phase == Phase::Probing {
            *phase = Phase::Connected;
        }
    }

    /// Ends the connection of a queue pair that has failed, unless it was stopped on purpose.
    pub(crate) fn broke(&self, cause: &str) {
        if *self.phase.lock() != Phase::Stopped {
            match self.sink.get() {
                Some(sink) => sink.ended(End::Broken(cause.into())),
                None => self.faults.broken(cause),
            }
        }
    }

    /// As [`broke`](Self::broke), for a failure that is an async error too.
    pub(crate) fn faulted(&self, cause: &str) {
        self.sink.get().inspect(|sink| sink.ended(End::Broken(cause.into())));
        self.faults.broken(cause);
    }

    pub(crate) fn data_came_early(&self) {
        if let (Some(sink), Some(connector)) = (self.sink.get(), self.acceptor.get().and_then(Weak::upgrade)) {
            sink.established(&[]);
            connector.confirm();
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // Since it was destroyed, its number may have gone to another queue pair.
        if let Entry::Occupied(entry) = self.path.objects.lock().queue_pairs.entry(self.number())
            && std::ptr::eq(entry.get().as_ptr(), self)
        {
            entry.remove();
        }
        if let Entry::Occupied(entry) = self.receives.shared_ids.lock().entry(self.number())
            && *entry.get() == self.shared_id
        {
            entry.remove();
        }
    }
}
