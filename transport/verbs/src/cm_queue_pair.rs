//! A private datagram queue pair, for a connection manager's own messages.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;

use dat_core::provider::Segment;
use dat_core::{DATAGRAM_HEADER_LEN, Error, Result};
use ibverbs_sys::*;

use crate::device::Device;
use crate::port::Route;
use crate::posting::posted;
use crate::raw::{Ah, Channel, Cq, Mr, Pd, QUEUE_KEY, Qp, QpParents};

const BATCH: usize = 16;
/// The largest MTU.
const SPILL_BYTES: usize = 4096;
/// Senders are not trusted, so the handles kept for answering them are bounded.
const MAX_CACHED_ROUTES: usize = 16_384;

/// A message that has arrived.
#[non_exhaustive]
pub struct CmDatagram<'a> {
    /// Its content.
    pub bytes: &'a [u8],
    /// The way back to the port that sent it, from the GID that it was sent to.
    pub route: Route,
    /// The number of the queue pair that sent it.
    pub queue_pair: u32,
}

/// All of an arrival that its way back depends on.
#[derive(PartialEq, Eq, Hash)]
struct Sender {
    lid: u16,
    /// The header, with the fields that vary from one message to the next cleared.
    header: Option<[u8; DATAGRAM_HEADER_LEN]>,
}

impl Sender {
    fn of(entry: &ibv_wc, header: &[u8; DATAGRAM_HEADER_LEN]) -> Self {
        let mut kept = *header;
        if header[0] >> 4 == 6 {
            // The traffic class, flow label and length of a global route header.
            kept[1..6].fill(0);
        } else {
            // An IPv4 header lies in the second half, and ends with its two addresses.
            kept[..32].fill(0);
        }
        Self { lid: entry.slid, header: ((entry.wc_flags & ibv_wc_flags::IBV_WC_GRH).0 != 0).then_some(kept) }
    }
}

/// Registered slots of one size. The device uses some while we use others, so no reference to the whole exists.
struct Slots {
    memory: NonNull<[u8]>,
    size: usize,
    mr: ManuallyDrop<Mr>,
}

// SAFETY: the memory is plain bytes that belong to no thread.
unsafe impl Send for Slots {}

impl Slots {
    fn new(pd: &Arc<Pd>, count: usize, size: usize) -> Result<Self> {
        let memory = NonNull::from(Box::leak(vec![0_u8; count * size].into_boxed_slice()));
        // SAFETY: `drop` frees the memory only once it is deregistered.
        match unsafe { Mr::new(pd, memory.as_ptr().cast(), memory.len(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE) } {
            Ok(mr) => Ok(Self { memory, size, mr: ManuallyDrop::new(mr) }),
            Err(error) => {
                // SAFETY: it was leaked above, and the device never had it.
                drop(unsafe { Box::from_raw(memory.as_ptr()) });
                Err(error)
            }
        }
    }

    fn start(&self, slot: usize) -> *mut u8 {
        assert!(slot < self.memory.len() / self.size, "ids of work are slot numbers");
        self.memory.as_ptr().cast::<u8>().wrapping_add(slot * self.size)
    }

    fn segment(&self, slot: usize, len: usize) -> Segment {
        Segment { address: self.start(slot).expose_provenance() as u64, len: len as u32, key: self.mr.local_key }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut mr = unsafe { ManuallyDrop::take(&mut self.mr) };
        if mr.revoke().is_ok() {
            // SAFETY: `new` leaked it, and the device has lost access.
            drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
        }
    }
}

/// Sends and receives small datagrams, which may be lost, repeated or reordered. Its descriptor is readable when
/// [`receive`](Self::receive) has something to do.
pub struct CmQueuePair {
    // First, so that it is destroyed before the memory and the handles that its work names.
    qp: Qp,
    /// The receive slots, then the send slots.
    slots: Slots,
    depth: usize,
    free_sends: Vec<usize>,
    /// The handle that each send slot's message needs until it has left.
    in_flight: Vec<Option<Arc<Ah>>>,
    routes: HashMap<Route, Arc<Ah>>,
    senders: HashMap<Sender, Route>,
    channel: Arc<Channel>,
}

fn create_qp(parents: &QpParents, depth: usize) -> Result<Qp> {
    let depth = depth as u32;
    let sizes =
        ibv_qp_cap { max_send_wr: depth, max_recv_wr: depth, max_send_sge: 1, max_recv_sge: 2, max_inline_data: 0 };
    Qp::new(parents, true, sizes)
}

impl CmQueuePair {
    /// Makes a CM queue pair with room for `depth` messages each way (less if the device allows less), of up to `max_len`
    /// bytes. Longer ones, up to the port's MTU, are dropped on arrival.
    pub fn new(device: &Arc<Device>, depth: u32, max_len: usize) -> Result<Self> {
        let depth = depth.min(device.capabilities().max_depth).max(1);
        let (pd, channel) = (Pd::new(device)?, Channel::new(device)?);
        let queue = || Cq::new(&channel, depth, 0).map(Arc::new);
        let parents = QpParents { pd, send_cq: queue()?, recv_cq: queue()?, shared: None };
        let depth = depth as usize;
        let size = DATAGRAM_HEADER_LEN + max_len.min(device.port().mtu.bytes() as usize);
        let cm_queue_pair = Self {
            qp: create_qp(&parents, depth)?,
            slots: Slots::new(&parents.pd, 2 * depth + SPILL_BYTES.div_ceil(size), size)?,
            depth,
            free_sends: (depth..2 * depth).collect(),
            in_flight: vec![None; depth],
            routes: HashMap::new(),
            senders: HashMap::new(),
            channel,
        };
        cm_queue_pair.start_receiving()?;
        Ok(cm_queue_pair)
    }

    /// The number that peers send to. It changes if the queue pair fails on a device that cannot restart one.
    pub fn number(&self) -> u32 {
        self.qp.number
    }

    /// Queues a message. Returns false, and makes the descriptor readable once there is room, if every slot is in use.
    ///
    /// On RoCE, a new route blocks until the peer's MAC address is known, and fails if it cannot be learnt.
    pub fn send(&mut self, route: &Route, queue_pair: u32, message: &[u8]) -> Result<bool> {
        let limit = self.slots.size - DATAGRAM_HEADER_LEN;
        if message.len() > limit {
            return Err(Error::TooLarge { what: "the message", size: message.len() as u64, limit: limit as u64 });
        }
        let Some(slot) = self.free_send_slot() else { return Ok(false) };
        let handle = self.handle(route)?;
        let segment = self.slots.segment(slot, message.len());
        let mut request = ibv_send_wr {
            wr_id: slot as u64,
            sg_list: (&raw const segment).cast_mut().cast(),
            num_sge: 1,
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            send_flags: ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        request.wr.ud.ah = handle.raw.as_ptr();
        request.wr.ud.remote_qpn = queue_pair;
        request.wr.ud.remote_qkey = QUEUE_KEY;
        // SAFETY: the slot is free and large enough. It and the handle are kept until the send completes.
        let code = unsafe {
            self.slots.start(slot).copy_from_nonoverlapping(message.as_ptr(), message.len());
            self.qp.poster.send(&mut request)
        };
        posted(code, || self.depth as u32)?;
        self.free_sends.pop();
        self.in_flight[slot - self.depth] = Some(handle);
        Ok(true)
    }

    /// Passes on waiting messages. Returns true if it stopped after a ring's worth, and must be called again.
    pub fn receive(&mut self, mut deliver: impl FnMut(CmDatagram<'_>)) -> bool {
        while self.channel.next().is_some() {}
        // Arming covers only later completions, so it comes before the last poll.
        self.qp.parents.recv_cq.arm();
        let mut room = MaybeUninit::uninit();
        for _ in 0..self.depth.div_ceil(BATCH) {
            let entries = self.qp.parents.recv_cq.poll::<BATCH>(&mut room);
            for entry in entries {
                if let Some((status, _)) = entry.error() {
                    self.restart(status);
                    return false;
                }
                let mut senders = std::mem::take(&mut self.senders);
                self.open(entry, &mut senders).map(&mut deliver);
                self.senders = senders;
                if let Err(error) = self.post_receive(entry.wr_id() as usize) {
                    log::warn!("the connection manager lost a receive slot: {error}");
                }
            }
            if entries.len() < BATCH {
                return false;
            }
        }
        true
    }

    fn open(&self, entry: &ibv_wc, senders: &mut HashMap<Sender, Route>) -> Option<CmDatagram<'_>> {
        if !(DATAGRAM_HEADER_LEN..=self.slots.size).contains(&entry.len()) {
            return None;
        }
        // SAFETY: the receive has completed, so the device has left the slot until it is posted again.
        let datagram = unsafe { std::slice::from_raw_parts(self.slots.start(entry.wr_id() as usize), entry.len()) };
        let (header, bytes) = datagram.split_first_chunk()?;
        if senders.len() >= MAX_CACHED_ROUTES {
            senders.clear();
        }
        let route = match senders.entry(Sender::of(entry, header)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(self.way_back(entry, header)?),
        };
        Some(CmDatagram { bytes, route, queue_pair: entry.src_qp })
    }

    /// It searches the port's GID table, with a system call or two for each entry.
    fn way_back(&self, entry: &ibv_wc, header: &[u8; DATAGRAM_HEADER_LEN]) -> Option<Route> {
        let device = &self.qp.parents.pd.device;
        let (mut entry, mut vector) = (*entry, ibv_ah_attr::default());
        // SAFETY: the context is open, the header has the size of an `ibv_grh`, and any bytes are a valid one or GID.
        let gid = unsafe {
            let mut header = header.as_ptr().cast::<ibv_grh>().read_unaligned();
            let reverse = device.context.library.ibv_init_ah_from_wc;
            if reverse(device.context.as_ptr(), device.port().number, &mut entry, &mut header, &mut vector) != 0 {
                return None;
            }
            vector.grh.dgid.raw
        };
        let lid = if device.port().ethernet { 0 } else { vector.dlid };
        Some(Route { gid, lid, source_index: vector.grh.sgid_index })
    }

    /// A message too long for its receive would fail the whole queue pair, so every receive ends in the same spill area.
    fn post_receive(&self, slot: usize) -> Result<()> {
        let segments = [self.slots.segment(slot, self.slots.size), self.slots.segment(2 * self.depth, SPILL_BYTES)];
        // SAFETY: the slot is not read again until the receive completes, and the spill area is never read.
        posted(unsafe { self.qp.poster.receive(slot as u64, &segments) }, || self.depth as u32)
    }

    fn free_send_slot(&mut self) -> Option<usize> {
        if !self.reclaim_sends() {
            self.qp.parents.send_cq.arm();
            self.reclaim_sends();
        }
        self.free_sends.last().copied()
    }

    /// Returns whether a slot is free.
    fn reclaim_sends(&mut self) -> bool {
        for entry in self.qp.parents.send_cq.poll::<BATCH>(&mut MaybeUninit::uninit()) {
            if let Some((status, _)) = entry.error() {
                self.restart(status);
                break;
            }
            let slot = entry.wr_id() as usize;
            self.in_flight[slot - self.depth] = None;
            self.free_sends.push(slot);
        }
        !self.free_sends.is_empty()
    }

    /// One failure stops the whole queue pair; on Soft-RoCE, a send that finds no route is one. Starting again loses
    /// only what was queued.
    fn restart(&mut self, status: ibv_wc_status::Type) {
        log::debug!("restarting the connection manager's queue pair after status {status}");
        if let Err(error) = self.renew_qp().and_then(|()| self.start_receiving()) {
            log::warn!("the connection manager's queue pair has failed: {error}");
        }
    }

    fn renew_qp(&mut self) -> Result<()> {
        // irdma takes a reset for the error state, and cannot leave that.
        if self.qp.halt(ibv_qp_state::IBV_QPS_RESET).and_then(|()| self.qp.initialise(true)).is_err() {
            self.qp = create_qp(&self.qp.parents, self.depth)?;
            log::warn!("the connection manager's queue pair has failed, and is now number {}", self.qp.number);
        }
        for queue in [&self.qp.parents.send_cq, &self.qp.parents.recv_cq] {
            while !queue.poll::<BATCH>(&mut MaybeUninit::uninit()).is_empty() {}
        }
        self.in_flight.fill(None);
        self.senders.clear();
        self.free_sends = (self.depth..2 * self.depth).collect();
        Ok(())
    }

    fn start_receiving(&self) -> Result<()> {
        self.qp.parents.recv_cq.arm();
        (0..self.depth).try_for_each(|slot| self.post_receive(slot))
    }

    fn handle(&mut self, route: &Route) -> Result<Arc<Ah>> {
        if let Some(handle) = self.routes.get(route) {
            return Ok(handle.clone());
        }
        let device_limit = self.qp.parents.pd.device.limits.max_ah as usize / 2;
        if self.routes.len() >= MAX_CACHED_ROUTES.min(device_limit) {
            self.routes.clear();
        }
        let handle = Arc::new(Ah::new(&self.qp.parents.pd, route)?);
        self.routes.insert(*route, handle.clone());
        Ok(handle)
    }
}

impl AsRawFd for CmQueuePair {
    fn as_raw_fd(&self) -> RawFd {
        self.channel.descriptor()
    }
}
