//! From an endpoint's rings to the device's work queues.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dat_core::provider::{Bind, Qp, Ring, Rings, Segment, Window, WorkEntry, downcast};
use dat_core::{Error, Op, PostFlags, RemoteMemory, Result, Work};
use ibverbs_sys::ibv_wr_opcode::{self, *};
use ibverbs_sys::{ibv_recv_wr, ibv_send_flags, ibv_send_wr};

use crate::error::check;
use crate::queue_pair::QueuePair;
use crate::raw::{NOTHING, Poster, QUEUE_KEY, has_empty, receive_request, without_empty};
use crate::read_sinks::ReadSinks;
use crate::window::MemoryWindow;

/// The most requests in one call to the driver.
const MAX_CHAIN: usize = 32;
const SIGNALED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;

/// The core makes no post once it has disconnected the endpoint, which it does before the queue pair is destroyed.
pub(crate) struct WorkQueues {
    /// Valid until then, because `queue_pair` is held.
    poster: Poster,
    queue_pair: Arc<QueuePair>,
}

/// The result of a post that returned `code`, to a queue of that depth.
#[inline]
pub(crate) fn posted(code: c_int, depth: impl FnOnce() -> u32) -> Result<()> {
    #[cold]
    fn refusal(code: c_int, depth: u32) -> Result<()> {
        check(code).map_err(|cause| match cause.raw_os_error() {
            Some(libc::ENOMEM) => Error::QueueFull { depth },
            _ => Error::os("posting work", cause),
        })
    }
    if code == 0 { Ok(()) } else { refusal(code, depth()) }
}

impl WorkQueues {
    pub fn new(queue_pair: Arc<QueuePair>) -> Self {
        Self { poster: queue_pair.qp.copy_poster(), queue_pair }
    }

    /// Whether `len` is from 1 to the inline limit. Zero wraps around, so one comparison checks both ends.
    #[inline(always)]
    fn goes_inline(&self, len: u32) -> bool {
        len.wrapping_sub(1) < self.queue_pair.max_inline.load(Ordering::Relaxed)
    }

    #[inline(always)]
    fn send_flags(&self, flags: PostFlags) -> u32 {
        if flags.intersects(PostFlags::SOLICITED | PostFlags::FENCE) { self.optional_flags(flags) } else { 0 }
    }

    #[inline(never)]
    fn optional_flags(&self, flags: PostFlags) -> u32 {
        if flags.contains(PostFlags::FENCE) {
            self.queue_pair.quirks().warn_of_fence();
        }
        let flag = |ours, theirs: ibv_send_flags| if flags.contains(ours) { theirs.0 } else { 0 };
        flag(PostFlags::SOLICITED, ibv_send_flags::IBV_SEND_SOLICITED)
            | flag(PostFlags::FENCE, ibv_send_flags::IBV_SEND_FENCE)
    }

    /// Fills in the fields of a request that its opcode gives a meaning, but for `next`. Only the driver reads it.
    ///
    /// # Safety
    /// `request` can be written.
    #[inline(always)]
    unsafe fn describe(
        &self,
        ring: &Ring,
        number: u32,
        segments: &[Segment],
        request: *mut ibv_send_wr,
    ) -> Result<(), Box<Error>> {
        let entry = ring.entry(number);
        let inline = if self.goes_inline(entry.byte_len()) { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        // SAFETY: the caller's promise.
        let (opcode, inline) = unsafe {
            match entry.op() {
                Op::Write => (aim(request, entry.remote(), IBV_WR_RDMA_WRITE), inline),
                Op::Read => (aim(request, entry.remote(), IBV_WR_RDMA_READ), 0),
                _ if entry.is_plain_send() => (IBV_WR_SEND, inline),
                Op::FetchAdd | Op::CompareSwap => (self.describe_rarer(ring.work(number), request)?, 0),
                _ => (self.describe_rarer(ring.work(number), request)?, inline),
            }
        };
        let flags = self.send_flags(entry.flags()) | inline | if entry.wants_event() { SIGNALED } else { 0 };
        // SAFETY: each line only writes fields.
        unsafe {
            ((*request).wr_id, (*request).opcode, (*request).send_flags) = (ring.id(number).0, opcode, flags);
            (*request).sg_list = if segments.is_empty() { &NOTHING } else { segments }.as_ptr().cast_mut().cast();
            (*request).num_sge = segments.len() as c_int;
        }
        Ok(())
    }

    /// # Safety
    /// `request` can be written.
    #[inline(never)]
    unsafe fn describe_rarer(
        &self,
        work: Option<Work>,
        request: *mut ibv_send_wr,
    ) -> Result<ibv_wr_opcode::Type, Box<Error>> {
        // SAFETY: each line only writes fields.
        unsafe {
            let aim_atomic = |at: RemoteMemory, compare_or_add, swap, opcode| {
                ((*request).wr.atomic.remote_addr, (*request).wr.atomic.rkey) = (at.address, at.key);
                ((*request).wr.atomic.compare_add, (*request).wr.atomic.swap) = (compare_or_add, swap);
                opcode
            };
            Ok(match work {
                Some(Work::Send) => IBV_WR_SEND,
                Some(Work::SendWithInvalidate(key)) => {
                    (*request).__bindgen_anon_1.invalidate_rkey = key;
                    IBV_WR_SEND_WITH_INV
                }
                Some(Work::SendTo(peer)) => {
                    (*request).wr.ud.ah = self.queue_pair.peers.handle(peer.route)?;
                    ((*request).wr.ud.remote_qpn, (*request).wr.ud.remote_qkey) = (peer.queue_pair, QUEUE_KEY);
                    IBV_WR_SEND
                }
                Some(Work::WriteWithImmediate(target, value)) => {
                    // Not in network order: the original uDAPL sends it as it lies in a little-endian host's memory.
                    (*request).__bindgen_anon_1.imm_data = value.to_le();
                    aim(request, target, IBV_WR_RDMA_WRITE_WITH_IMM)
                }
                Some(Work::FetchAdd(word, addend)) => aim_atomic(word, addend, 0, IBV_WR_ATOMIC_FETCH_AND_ADD),
                Some(Work::CompareSwap { at, expected, new }) => {
                    aim_atomic(at, expected, new, IBV_WR_ATOMIC_CMP_AND_SWP)
                }
                _ => return Err(Error::Unsupported("this operation").into()),
            })
        }
    }

    #[inline(always)]
    fn sinks_for(&self, entry: &WorkEntry) -> Option<&ReadSinks> {
        if entry.op() == Op::Read { self.queue_pair.read_sinks.as_deref() } else { None }
    }

    /// Describes a request, unless it must be [posted alone](Self::post_singly).
    ///
    /// # Safety
    /// `request` can be written.
    #[inline(always)]
    unsafe fn chain(&self, ring: &Ring, number: u32, segments: &[Segment], request: *mut ibv_send_wr) -> bool {
        // SAFETY: the caller's promise.
        !has_empty(segments)
            && self.sinks_for(ring.entry(number)).is_none()
            && unsafe { self.describe(ring, number, segments, request) }.is_ok()
    }

    /// Posts the next request alone, since it has an empty segment, is a read that needs a sink, or cannot be described.
    #[cold]
    #[inline(never)]
    fn post_singly(&self, ring: &mut Ring) -> Result<(), Box<Error>> {
        let (number, mut request) = (ring.started(), ibv_send_wr::default());
        let mut segments = without_empty(ring.segments(number));
        let (sinks, mut id) = (self.sinks_for(ring.entry(number)), ring.id(number));
        if let Some(sinks) = sinks {
            id = sinks.begin(self.queue_pair.number(), id, segments.to_mut())?;
        }
        // SAFETY: the queue pair is held, its zone holds any address handle, and the core vouches for the segments.
        let posted = unsafe {
            self.describe(ring, number, &segments, &mut request).and_then(|()| {
                request.wr_id = id.0;
                request.send_flags |= SIGNALED;
                Ok(self.queue_pair.send(&mut request)?)
            })
        };
        if let (Err(_), Some(sinks)) = (&posted, sinks) {
            // The peer never saw the keys. If they cannot be ended now, they are with the endpoint.
            let _ = sinks.end(id.0);
        }
        posted.map(|()| ring.start())
    }

    #[inline(never)]
    fn post_chains(&self, ring: &mut Ring) -> Result<(), Box<Error>> {
        while ring.started() != ring.posted() {
            self.post_chain::<MAX_CHAIN>(ring)?;
        }
        Ok(())
    }

    /// Posts from 1 to `MOST` requests. Only one that wants an event is signalled, and the last, so that none stays
    /// unreported.
    #[inline(always)]
    fn post_chain<const MOST: usize>(&self, ring: &mut Ring) -> Result<(), Box<Error>> {
        let mut room = MaybeUninit::<[ibv_send_wr; MOST]>::uninit();
        let (first, started) = (room.as_mut_ptr().cast::<ibv_send_wr>(), ring.started());
        let (most, mut count) = (MOST.min(ring.posted().wrapping_sub(started) as usize), 0);
        // SAFETY: there is room for the chain. The queue pair is held, its zone holds any address handle, and the core
        // vouches for the segments.
        unsafe {
            while count < most {
                let (number, request) = (started.wrapping_add(count as u32), first.add(count));
                // The first arm is the second for a list whose length is known.
                let is_chained = match ring.entry(number).only_segment() {
                    Some(only) => self.chain(ring, number, std::slice::from_ref(only), request),
                    None => self.chain(ring, number, ring.segments(number), request),
                };
                if !is_chained {
                    break;
                }
                (*request).next = request.add(1);
                count += 1;
            }
            let Some(last) = count.checked_sub(1).map(|last| first.add(last)) else { return self.post_singly(ring) };
            (*last).next = std::ptr::null_mut();
            (*last).send_flags |= SIGNALED;
            if let Err(refused) = self.poster.send_chain(first, count) {
                return self.refused(ring, refused);
            }
        }
        ring.set_started(started.wrapping_add(count as u32));
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn refused(&self, ring: &mut Ring, (index, code): (usize, c_int)) -> Result<(), Box<Error>> {
        ring.set_started(ring.started().wrapping_add(index as u32));
        Ok(self.queue_pair.send_refused(code)?)
    }
}

/// # Safety
/// `request` can be written.
#[inline(always)]
unsafe fn aim(request: *mut ibv_send_wr, at: RemoteMemory, opcode: ibv_wr_opcode::Type) -> ibv_wr_opcode::Type {
    // SAFETY: the caller's promise.
    unsafe { ((*request).wr.rdma.remote_addr, (*request).wr.rdma.rkey) = (at.address, at.key) };
    opcode
}

/// The end of the next chain.
#[inline(always)]
fn chain_end(ring: &Ring) -> u32 {
    ring.started().wrapping_add(ring.posted().wrapping_sub(ring.started()).min(MAX_CHAIN as u32))
}

impl Qp for WorkQueues {
    fn post_requests(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        // A lone request is spared the loops and the room for a chain.
        let ring = &mut rings.requests;
        if ring.posted().wrapping_sub(ring.started()) == 1 {
            self.post_chain::<1>(ring)
        } else {
            self.post_chains(ring)
        }
    }

    fn post_receives(&mut self, rings: &mut Rings) -> Result<(), Box<Error>> {
        let (ring, mut room) = (&mut rings.receives, MaybeUninit::<[ibv_recv_wr; MAX_CHAIN]>::uninit());
        let first = room.as_mut_ptr().cast::<ibv_recv_wr>();
        while ring.started() != ring.posted() {
            let (mut number, end, mut request) = (ring.started(), chain_end(ring), first);
            // SAFETY: there is room for the chain, the queue pair is held, and the core vouches for the segments.
            let (count, code) = unsafe {
                while number != end && !ring.segments(number).is_empty() && !has_empty(ring.segments(number)) {
                    let described = receive_request(ring.id(number).0, ring.segments(number));
                    request.write(ibv_recv_wr { next: request.add(1), ..described });
                    request = request.add(1);
                    number = number.wrapping_add(1);
                }
                if request == first {
                    let code = self.poster.receive(ring.id(number).0, ring.segments(number));
                    (usize::from(code == 0), code)
                } else {
                    let len = request.offset_from_unsigned(first);
                    (*request.sub(1)).next = std::ptr::null_mut();
                    self.poster.receive_chain(first, len).err().unwrap_or((len, 0))
                }
            };
            ring.set_started(ring.started().wrapping_add(count as u32));
            posted(code, || self.queue_pair.shape.max_receives)?;
        }
        Ok(())
    }

    fn bind(&mut self, rings: &mut Rings, window: &dyn Window, bind: Option<Bind<'_>>) -> Result<u32> {
        let (number, ring) = (rings.requests.started(), &mut rings.requests);
        let flags = SIGNALED | self.send_flags(ring.entry(number).flags());
        downcast::<MemoryWindow>(window)?
            .rebind(&self.queue_pair, ring.id(number), bind, flags)
            .inspect(|_| ring.start())
    }
}
