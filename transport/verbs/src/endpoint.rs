//! An endpoint, as the core sees it: posts go to the device, and the rest to the connection manager.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dat_core::provider::{Bind, ConnSink, Ep, Request, Segment, ShortCuts, Window, WorkId, downcast};
use dat_core::{Address, Error, PostFlags, RemoteMemory, Result, Work};
use ibverbs_sys::ibv_wr_opcode::*;
use ibverbs_sys::{ibv_send_flags, ibv_send_wr};

use crate::adapter::EndpointCm;
use crate::error::check;
use crate::queue_pair::QueuePair;
use crate::raw::{NOTHING, Poster, QUEUE_KEY, without_empty};
use crate::window::MemoryWindow;

pub(crate) struct Endpoint {
    /// Valid because `queue_pair` is held.
    poster: Poster,
    queue_pair: Arc<QueuePair>,
    connector: Arc<dyn EndpointCm>,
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

#[inline]
fn send_flags(flags: PostFlags) -> u32 {
    let flag = |ours, theirs: ibv_send_flags| if flags.contains(ours) { theirs.0 } else { 0 };
    ibv_send_flags::IBV_SEND_SIGNALED.0
        | flag(PostFlags::SOLICITED, ibv_send_flags::IBV_SEND_SOLICITED)
        | flag(PostFlags::FENCE, ibv_send_flags::IBV_SEND_FENCE)
}

#[inline]
fn aim(request: &mut ibv_send_wr, target: &RemoteMemory) {
    request.wr.rdma.remote_addr = target.address;
    request.wr.rdma.rkey = target.key;
}

#[inline]
fn aim_atomic(request: &mut ibv_send_wr, target: &RemoteMemory, compare_or_add: u64, swap: u64) {
    request.wr.atomic.remote_addr = target.address;
    request.wr.atomic.rkey = target.key;
    request.wr.atomic.compare_add = compare_or_add;
    request.wr.atomic.swap = swap;
}

impl Endpoint {
    pub fn new(queue_pair: Arc<QueuePair>, connector: Arc<dyn EndpointCm>) -> Self {
        Self { poster: queue_pair.qp.copy_poster(), queue_pair, connector }
    }

    /// A datagram endpoint's sinks each stand for one look-up, so its failures go to the async queue instead.
    fn remember(&self, sink: &ConnSink) {
        if !self.queue_pair.is_datagram() {
            self.queue_pair.sink.get_or_init(|| sink.clone());
        }
    }

    /// Whether `len` is from 1 to the inline limit. Zero wraps around, so one comparison checks both ends.
    #[inline(always)]
    fn goes_inline(&self, len: u32) -> bool {
        len.wrapping_sub(1) < self.queue_pair.max_inline.load(Ordering::Relaxed)
    }

    /// # Safety
    /// As for [`Ep::post`].
    unsafe fn submit(&self, id: WorkId, work: &Work, segments: &[Segment], flags: PostFlags) -> Result<()> {
        // SAFETY: zero is valid for every field. `Default` gives the same, but through a call and a copy.
        let mut request: ibv_send_wr = unsafe { std::mem::zeroed() };
        request.wr_id = id.0;
        let segments = &*without_empty(segments);
        request.sg_list = if segments.is_empty() { &NOTHING } else { segments }.as_ptr().cast_mut().cast();
        request.num_sge = segments.len() as c_int;
        request.send_flags = send_flags(flags);
        if flags.contains(PostFlags::FENCE) {
            self.queue_pair.quirks().warn_of_fence();
        }
        let sends_data;
        (request.opcode, sends_data) = match work {
            Work::Send => (IBV_WR_SEND, true),
            Work::SendWithInvalidate(key) => {
                request.__bindgen_anon_1.invalidate_rkey = *key;
                (IBV_WR_SEND_WITH_INV, true)
            }
            Work::SendTo(peer) => {
                request.wr.ud.ah = self.queue_pair.peers.handle(peer.route)?;
                request.wr.ud.remote_qpn = peer.queue_pair;
                request.wr.ud.remote_qkey = QUEUE_KEY;
                (IBV_WR_SEND, true)
            }
            Work::Write(target) => {
                aim(&mut request, target);
                (IBV_WR_RDMA_WRITE, true)
            }
            Work::WriteWithImmediate(target, value) => {
                aim(&mut request, target);
                // Not in network order: the original uDAPL sends it as it lies in memory.
                request.__bindgen_anon_1.imm_data = *value;
                (IBV_WR_RDMA_WRITE_WITH_IMM, true)
            }
            Work::Read(source) => {
                aim(&mut request, source);
                (IBV_WR_RDMA_READ, false)
            }
            Work::FetchAdd(word, addend) => {
                aim_atomic(&mut request, word, *addend, 0);
                (IBV_WR_ATOMIC_FETCH_AND_ADD, false)
            }
            Work::CompareSwap { at, expected, new } => {
                aim_atomic(&mut request, at, *expected, *new);
                (IBV_WR_ATOMIC_CMP_AND_SWP, false)
            }
            _ => return Err(Error::Unsupported("this operation")),
        };
        if sends_data && u32::try_from(Segment::total(segments)).is_ok_and(|len| self.goes_inline(len)) {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        // SAFETY: the queue pair is held, its zone holds any address handle, and the caller vouches for the segments.
        match unsafe { self.poster.send(&mut request) } {
            0 => Ok(()),
            code => self.queue_pair.send_refused(code),
        }
    }

    /// # Safety
    /// As for [`Ep::post`].
    #[inline(always)]
    unsafe fn submit_plain(&self, id: WorkId, opcode: Type, segment: &Segment, target: Option<(u64, u32)>) -> bool {
        if segment.len == 0 {
            return false;
        }
        let inline = opcode != IBV_WR_RDMA_READ && self.goes_inline(segment.len);
        let flags = ibv_send_flags::IBV_SEND_SIGNALED.0 | if inline { ibv_send_flags::IBV_SEND_INLINE.0 } else { 0 };
        let mut room = MaybeUninit::<ibv_send_wr>::uninit();
        let request = room.as_mut_ptr();
        // SAFETY: the fields that are left out mean nothing for these opcodes on a reliable queue pair, and only the driver
        // reads the request. The queue pair is held, and the caller vouches for the segment.
        let code = unsafe {
            ((*request).wr_id, (*request).next) = (id.0, std::ptr::null_mut());
            ((*request).sg_list, (*request).num_sge) = (std::ptr::from_ref(segment).cast_mut().cast(), 1);
            ((*request).opcode, (*request).send_flags) = (opcode, flags);
            if let Some(target) = target {
                ((*request).wr.rdma.remote_addr, (*request).wr.rdma.rkey) = target;
            }
            self.poster.send(request)
        };
        code == 0 || self.plain_post_refused(code)
    }

    /// The core then posts again, and so finds the error.
    #[cold]
    #[inline(never)]
    fn plain_post_refused(&self, code: c_int) -> bool {
        self.queue_pair.send_refused(code).is_ok()
    }
}

impl ShortCuts for Endpoint {
    unsafe fn receive(&self, id: WorkId, segment: &Segment) -> bool {
        // SAFETY: the queue pair is held, and the caller vouches for the segment, which is not empty.
        segment.len > 0 && unsafe { self.poster.receive_as_given(id.0, std::slice::from_ref(segment)) == 0 }
    }

    unsafe fn send(&self, id: WorkId, segment: &Segment) -> bool {
        // SAFETY: the caller vouches for the segment.
        unsafe { self.submit_plain(id, IBV_WR_SEND, segment, None) }
    }

    unsafe fn write(&self, id: WorkId, segment: &Segment, address: u64, key: u32) -> bool {
        // SAFETY: the caller vouches for the segment.
        unsafe { self.submit_plain(id, IBV_WR_RDMA_WRITE, segment, Some((address, key))) }
    }

    unsafe fn read(&self, id: WorkId, segment: &Segment, address: u64, key: u32) -> bool {
        // SAFETY: the caller vouches for the segment.
        unsafe { self.submit_plain(id, IBV_WR_RDMA_READ, segment, Some((address, key))) }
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

    unsafe fn post(&self, id: WorkId, work: &Work, segments: &[Segment], flags: PostFlags) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.submit(id, work, segments, flags) }
    }

    fn short_cuts(&self) -> Option<&dyn ShortCuts> {
        Some(self)
    }

    unsafe fn post_recv(&self, id: WorkId, segments: &[Segment]) -> Result<()> {
        // SAFETY: the queue pair is held, and the caller vouches for the segments.
        posted(unsafe { self.poster.receive(id.0, segments) }, || self.queue_pair.shape.max_receives)
    }

    fn bind(&self, id: WorkId, window: &dyn Window, bind: Option<Bind<'_>>, flags: PostFlags) -> Result<u32> {
        downcast::<MemoryWindow>(window)?.rebind(&self.queue_pair, id, bind, send_flags(flags))
    }

    fn disconnect(&self) {
        self.queue_pair.stop();
        self.connector.disconnect();
        self.queue_pair.await_last_shared_receive();
    }

    fn close(&self) -> Result<()> {
        self.queue_pair.reset()
    }
}
