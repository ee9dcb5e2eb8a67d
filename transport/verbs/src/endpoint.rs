//! An endpoint, as the core sees it: posts go to the device, and the rest to the connection manager.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dat_core::provider::{
    Bind, ConnSink, Ep, ListResult, MAX_LIST, RecvEntry, Request, Segment, SendEntry, Window, WorkId, downcast,
    post_each,
};
use dat_core::{Address, Error, PostFlags, RemoteMemory, Result, Work};
use ibverbs_sys::ibv_wr_opcode::*;
use ibverbs_sys::{ibv_recv_wr, ibv_send_flags, ibv_send_wr};

use crate::adapter::EndpointCm;
use crate::error::check;
use crate::queue_pair::QueuePair;
use crate::raw::{NOTHING, Poster, QUEUE_KEY, has_empty, receive_request, without_empty};
use crate::read_sinks::ReadSinks;
use crate::window::MemoryWindow;

pub(crate) struct Endpoint {
    /// Valid until the endpoint is closed, because `queue_pair` is held.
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

    /// Fills in the fields of a request that its opcode gives a meaning. Only the driver reads it.
    ///
    /// # Safety
    /// `request` can be written.
    #[inline(always)]
    unsafe fn describe(&self, entry: &SendEntry<'_>, request: *mut ibv_send_wr) -> Result<()> {
        let SendEntry { id, work, segments, len, flags, .. } = *entry;
        let has_options = flags.intersects(PostFlags::SOLICITED | PostFlags::FENCE);
        let mut send_flags = if has_options { self.optional_flags(flags) } else { send_flags(PostFlags::empty()) };
        // SAFETY: each line only writes a field.
        let (opcode, sends_data) = unsafe {
            let aim =
                |at: &RemoteMemory| ((*request).wr.rdma.remote_addr, (*request).wr.rdma.rkey) = (at.address, at.key);
            let aim_atomic = |at: &RemoteMemory, compare_or_add, swap| {
                ((*request).wr.atomic.remote_addr, (*request).wr.atomic.rkey) = (at.address, at.key);
                ((*request).wr.atomic.compare_add, (*request).wr.atomic.swap) = (compare_or_add, swap);
            };
            match work {
                Work::Send => (IBV_WR_SEND, true),
                Work::SendWithInvalidate(key) => {
                    (*request).__bindgen_anon_1.invalidate_rkey = *key;
                    (IBV_WR_SEND_WITH_INV, true)
                }
                Work::SendTo(peer) => {
                    (*request).wr.ud.ah = self.queue_pair.peers.handle(peer.route)?;
                    ((*request).wr.ud.remote_qpn, (*request).wr.ud.remote_qkey) = (peer.queue_pair, QUEUE_KEY);
                    (IBV_WR_SEND, true)
                }
                Work::Write(target) => {
                    aim(target);
                    (IBV_WR_RDMA_WRITE, true)
                }
                Work::WriteWithImmediate(target, value) => {
                    aim(target);
                    // Not in network order: the original uDAPL sends it as it lies in a little-endian host's memory.
                    (*request).__bindgen_anon_1.imm_data = value.to_le();
                    (IBV_WR_RDMA_WRITE_WITH_IMM, true)
                }
                Work::Read(source) => {
                    aim(source);
                    (IBV_WR_RDMA_READ, false)
                }
                Work::FetchAdd(word, addend) => {
                    aim_atomic(word, *addend, 0);
                    (IBV_WR_ATOMIC_FETCH_AND_ADD, false)
                }
                Work::CompareSwap { at, expected, new } => {
                    aim_atomic(at, *expected, *new);
                    (IBV_WR_ATOMIC_CMP_AND_SWP, false)
                }
                _ => return Err(Error::Unsupported("this operation")),
            }
        };
        if sends_data && self.goes_inline(len) {
            send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        let list = if segments.is_empty() { &NOTHING } else { segments }.as_ptr().cast_mut().cast();
        // SAFETY: as above.
        unsafe {
            ((*request).wr_id, (*request).opcode, (*request).send_flags) = (id.0, opcode, send_flags);
            ((*request).sg_list, (*request).num_sge) = (list, segments.len() as c_int);
        }
        Ok(())
    }

    #[inline(never)]
    fn optional_flags(&self, flags: PostFlags) -> u32 {
        if flags.contains(PostFlags::FENCE) {
            self.queue_pair.quirks().warn_of_fence();
        }
        send_flags(flags)
    }

    /// Posts one at a time a list that has an empty segment, a read that needs a sink, or a request that cannot be
    /// described.
    ///
    /// # Safety
    /// As for [`Ep::post`].
    #[cold]
    #[inline(never)]
    unsafe fn post_singly(&self, list: &[SendEntry<'_>]) -> ListResult {
        post_each(list, |entry| {
            let (mut segments, mut request) = (without_empty(entry.segments), ibv_send_wr::default());
            let (sinks, mut id) = (self.sinks_for(entry), entry.id);
            if let Some(sinks) = sinks {
                id = sinks.begin(self.queue_pair.number(), id, segments.to_mut())?;
            }
            // SAFETY: the queue pair is held, its zone holds any address handle, and the caller vouches for the segments.
            let posted = unsafe {
                self.describe(&SendEntry::new(id, entry.work, &segments, entry.flags), &mut request)
                    .and_then(|()| self.queue_pair.send(&mut request))
            };
            if let (Err(_), Some(sinks)) = (&posted, sinks) {
                // The peer never saw the keys. If they cannot be ended now, they are with the endpoint.
                let _ = sinks.end(id.0);
            }
            posted
        })
    }

    #[inline(always)]
    fn sinks_for(&self, entry: &SendEntry<'_>) -> Option<&ReadSinks> {
        if matches!(entry.work, Work::Read(_)) { self.queue_pair.read_sinks.as_deref() } else { None }
    }

    /// The same for receives with an empty segment, or with none.
    ///
    /// # Safety
    /// As for [`Ep::post`].
    #[cold]
    #[inline(never)]
    unsafe fn post_recv_singly(&self, list: &[RecvEntry<'_>]) -> ListResult {
        // SAFETY: the caller's promise.
        post_each(list, |entry| unsafe { self.post_recv(entry.id, entry.segments) })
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
        // SAFETY: the caller's promise.
        unsafe { self.post_list(&[SendEntry::new(id, work, segments, flags)]) }.map_err(|(_, why)| why)
    }

    unsafe fn post_list(&self, list: &[SendEntry<'_>]) -> ListResult {
        assert!((1..=MAX_LIST).contains(&list.len()));
        let mut room = MaybeUninit::<[ibv_send_wr; MAX_LIST]>::uninit();
        let first = room.as_mut_ptr().cast::<ibv_send_wr>();
        // SAFETY: there is room for the list. The queue pair is held, its zone holds any address handle, and the caller
        // vouches for the segments.
        let posted = unsafe {
            let mut request = first;
            for entry in list {
                if has_empty(entry.segments)
                    || self.sinks_for(entry).is_some()
                    || self.describe(entry, request).is_err()
                {
                    return self.post_singly(list);
                }
                (*request).next = request.add(1);
                request = request.add(1);
            }
            (*request.sub(1)).next = std::ptr::null_mut();
            self.poster.send_chain(first, list.len())
        };
        posted.or_else(|(index, code)| self.queue_pair.send_refused(code).map_err(|why| (index, why)))
    }

    unsafe fn post_recv_list(&self, list: &[RecvEntry<'_>]) -> ListResult {
        assert!((1..=MAX_LIST).contains(&list.len()));
        let mut room = MaybeUninit::<[ibv_recv_wr; MAX_LIST]>::uninit();
        let first = room.as_mut_ptr().cast::<ibv_recv_wr>();
        // SAFETY: there is room for the list, the queue pair is held, and the caller vouches for the segments.
        let result = unsafe {
            let mut request = first;
            for entry in list {
                if entry.segments.is_empty() || has_empty(entry.segments) {
                    return self.post_recv_singly(list);
                }
                request.write(ibv_recv_wr { next: request.add(1), ..receive_request(entry.id.0, entry.segments) });
                request = request.add(1);
            }
            (*request.sub(1)).next = std::ptr::null_mut();
            self.poster.receive_chain(first, list.len())
        };
        result.or_else(|(index, code)| posted(code, || self.queue_pair.shape.max_receives).map_err(|why| (index, why)))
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
        // SAFETY: the core has stopped posting on an endpoint before it closes it.
        unsafe { self.queue_pair.destroy() }
    }
}
