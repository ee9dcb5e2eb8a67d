//! Queue pairs and shared receive queues.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use dat_core::provider::Segment;
use dat_core::{Error, Result};
use ibverbs_sys::*;

use super::segments::{post_receive, receive_request};
use super::{Cq, Handle, Pd, provided};
use crate::error::{check, created};

/// The queue key of every datagram queue pair, the original uDAPL's included.
pub(crate) const QUEUE_KEY: u32 = 0x7865_4321;

/// What one work request takes in a device's queue, roughly, for reporting the locked-memory limit.
const REQUEST_BYTES: usize = 128;

/// The driver's two post functions, copied next to the queue pair's address to save loads on every post.
///
/// It is valid for as long as its [`Qp`]. Posts return 0 or a code for [`check`].
pub(crate) struct Poster {
    queue_pair: Handle<ibv_qp>,
    send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    receive: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
}

/// The index of the request that a driver refused, and its code.
pub(crate) type Refused = (usize, c_int);

/// Has `post` post a chain of requests that lie in a row. A driver that names none of them has refused them all.
#[inline(always)]
fn post_chain<T>(first: *mut T, len: usize, post: impl FnOnce(*mut T, &mut *mut T) -> c_int) -> Result<(), Refused> {
    let mut refused = first;
    match post(first, &mut refused) {
        0 => Ok(()),
        code => Err((
            Some(refused.addr().wrapping_sub(first.addr()) / size_of::<T>()).filter(|at| *at < len).unwrap_or(0),
            code,
        )),
    }
}

impl Poster {
    /// # Safety
    /// The queue pair is alive, `first` starts a chain of `len` requests that lie in a row, and the device may use what
    /// they name until they complete.
    #[inline(always)]
    pub unsafe fn send_chain(&self, first: *mut ibv_send_wr, len: usize) -> Result<(), Refused> {
        // SAFETY: the caller's promise.
        post_chain(first, len, |first, refused| unsafe { (self.send)(self.queue_pair.as_ptr(), first, refused) })
    }

    /// # Safety
    /// As for [`Poster::send_chain`].
    #[inline(always)]
    pub unsafe fn receive_chain(&self, first: *mut ibv_recv_wr, len: usize) -> Result<(), Refused> {
        // SAFETY: the caller's promise.
        post_chain(first, len, |first, refused| unsafe { (self.receive)(self.queue_pair.as_ptr(), first, refused) })
    }

    /// Returns 0 or a code for [`check`].
    ///
    /// # Safety
    /// As for [`Poster::send_chain`], with a chain of one.
    pub unsafe fn send(&self, request: *mut ibv_send_wr) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { self.send_chain(request, 1) }.map_or_else(|(_, code)| code, |()| 0)
    }

    /// The same for a receive, whose segments may be empty.
    ///
    /// # Safety
    /// The queue pair is alive, and the device may write to the segments until the receive completes.
    pub unsafe fn receive(&self, id: u64, segments: &[Segment]) -> c_int {
        post_receive(segments, |segments| {
            // SAFETY: the caller's promise.
            unsafe { self.receive_chain(&mut receive_request(id, segments), 1) }.map_or_else(|(_, code)| code, |()| 0)
        })
    }
}

pub(crate) struct QpParents {
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub shared: Option<Arc<SharedQueue>>,
}

pub(crate) struct Qp {
    pub poster: Poster,
    pub number: u32,
    /// What was asked for, unless the driver gave less.
    pub max_inline: u32,
    pub parents: QpParents,
    is_destroyed: AtomicBool,
}

impl Qp {
    /// Makes a queue pair that takes receives: a reliable one in state INIT, a datagram one ready to send.
    pub fn new(parents: &QpParents, datagram: bool, sizes: ibv_qp_cap) -> Result<Self> {
        let QpParents { pd, send_cq, recv_cq, shared } = parents;
        let context = &pd.device.context;
        let send = provided(context.operations().post_send, "sends")?;
        let receive = provided(context.operations().post_recv, "receives")?;
        let mut wanted = ibv_qp_init_attr {
            send_cq: send_cq.raw.as_ptr(),
            recv_cq: recv_cq.raw.as_ptr(),
            srq: shared.as_ref().map_or(ptr::null_mut(), |shared| shared.raw.as_ptr()),
            cap: sizes,
            qp_type: if datagram { ibv_qp_type::IBV_QPT_UD } else { ibv_qp_type::IBV_QPT_RC },
            ..Default::default()
        };
        let locked = (sizes.max_send_wr + sizes.max_recv_wr) as usize * REQUEST_BYTES;
        // SAFETY: all the parents are alive.
        let raw = created("ibv_create_qp", locked, || unsafe {
            (context.library.ibv_create_qp)(pd.raw.as_ptr(), &mut wanted)
        })?;
        let queue_pair = Self {
            poster: Poster { queue_pair: Handle(raw), send, receive },
            // SAFETY: the queue pair has just been made.
            number: unsafe { raw.as_ref() }.qp_num,
            max_inline: wanted.cap.max_inline_data.min(sizes.max_inline_data),
            parents: QpParents {
                pd: pd.clone(),
                send_cq: send_cq.clone(),
                recv_cq: recv_cq.clone(),
                shared: shared.clone(),
            },
            is_destroyed: AtomicBool::new(false),
        };
        queue_pair.initialise(datagram).map_err(|cause| Error::os("initialising a queue pair", cause))?;
        Ok(queue_pair)
    }

    /// Devices do not say how much they can inline, nor agree on the error for too much, and it competes with depth. So
    /// this halves the size until one works.
    pub fn with_most_inline(parents: &QpParents, datagram: bool, mut sizes: ibv_qp_cap) -> Result<Self> {
        loop {
            match Self::new(parents, datagram, sizes) {
                Err(_) if sizes.max_inline_data > 0 => sizes.max_inline_data /= 2,
                other => return other,
            }
        }
    }

    /// Whether the device promises that the last byte of a peer's write lands last.
    pub fn places_writes_in_order(&self) -> bool {
        let query = self.parents.pd.device.context.library.ibv_query_qp_data_in_order;
        // SAFETY: the queue pair is alive.
        query.is_some_and(|query| unsafe {
            query(self.poster.queue_pair.as_ptr(), ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0) == 1
        })
    }

    /// Leaves the reset state.
    pub fn initialise(&self, datagram: bool) -> io::Result<()> {
        use {ibv_access_flags as access, ibv_qp_attr_mask as mask, ibv_qp_state::*};
        let device = &self.parents.pd.device;
        let mut rights =
            access::IBV_ACCESS_LOCAL_WRITE | access::IBV_ACCESS_REMOTE_WRITE | access::IBV_ACCESS_REMOTE_READ;
        if device.limits.atomic_cap != IBV_ATOMIC_NONE {
            rights |= access::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: device.port().number,
            pkey_index: device.partition_index,
            qkey: QUEUE_KEY,
            qp_access_flags: rights.0,
            sq_psn: 1,
            ..Default::default()
        };
        let common = mask::IBV_QP_STATE | mask::IBV_QP_PORT | mask::IBV_QP_PKEY_INDEX;
        if !datagram {
            return self.modify(attributes, common | mask::IBV_QP_ACCESS_FLAGS);
        }
        self.modify(attributes, common | mask::IBV_QP_QKEY)?;
        self.enter(IBV_QPS_RTR)?;
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes }, mask::IBV_QP_STATE | mask::IBV_QP_SQ_PSN)
    }

    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        let modify = self.parents.pd.device.context.library.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe { modify(self.poster.queue_pair.as_ptr(), &mut attributes, mask.0 as c_int) })
    }

    fn enter(&self, state: ibv_qp_state::Type) -> io::Result<()> {
        self.modify(ibv_qp_attr { qp_state: state, ..Default::default() }, ibv_qp_attr_mask::IBV_QP_STATE)
    }

    /// Enters the error or the reset state. A removed device has stopped anyway, and a parent process's must not.
    pub fn halt(&self, state: ibv_qp_state::Type) -> io::Result<()> {
        let context = &self.parents.pd.device.context;
        context.try_release(|_| {
            self.enter(state).map_or_else(|cause| cause.raw_os_error().unwrap_or(libc::EINVAL), |()| 0)
        })
    }

    /// Destroys it before it is dropped. If that fails, it is as it was.
    ///
    /// # Safety
    /// Nothing else is using it or its posters, and after a success nothing does, but for this call and the drop.
    pub unsafe fn destroy(&self) -> io::Result<()> {
        if !self.is_destroyed.load(Ordering::Relaxed) {
            let context = &self.parents.pd.device.context;
            // SAFETY: the queue pair is alive, and the caller has it alone.
            context.try_release(|library| unsafe { (library.ibv_destroy_qp)(self.poster.queue_pair.as_ptr()) })?;
            self.is_destroyed.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// A second [`Poster`], which must not outlive this queue pair.
    pub fn copy_poster(&self) -> Poster {
        Poster { queue_pair: Handle(self.poster.queue_pair.0), ..self.poster }
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        if let Err(cause) = unsafe { self.destroy() } {
            log::warn!("cannot destroy a queue pair: {cause}");
        }
    }
}

pub(crate) struct SharedQueue {
    raw: Handle<ibv_srq>,
    post: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    pd: Arc<Pd>,
}

impl SharedQueue {
    /// `key` names the queue in asynchronous events.
    pub fn new(pd: &Arc<Pd>, depth: u32, max_segments: u32, key: usize) -> Result<Self> {
        let context = &pd.device.context;
        let post = provided(context.operations().post_srq_recv, "shared receive queues")?;
        let mut wanted = ibv_srq_init_attr {
            srq_context: ptr::without_provenance_mut(key),
            attr: ibv_srq_attr { max_wr: depth, max_sge: max_segments, srq_limit: 0 },
        };
        // SAFETY: the domain is alive, and the library never dereferences the key.
        let create = || unsafe { (context.library.ibv_create_srq)(pd.raw.as_ptr(), &mut wanted) };
        Ok(Self {
            raw: Handle(created("ibv_create_srq", depth as usize * REQUEST_BYTES, create)?),
            post,
            pd: pd.clone(),
        })
    }

    /// Returns 0 or a code for [`check`].
    ///
    /// # Safety
    /// The device may write to the segments until the receive completes.
    #[inline]
    pub unsafe fn post(&self, id: u64, segments: &[Segment]) -> c_int {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the queue is alive, and the caller vouches for the segments.
        post_receive(segments, |segments| unsafe {
            (self.post)(self.raw.as_ptr(), &mut receive_request(id, segments), refused.as_mut_ptr())
        })
    }

    pub fn modify(&self, mut attributes: ibv_srq_attr, mask: ibv_srq_attr_mask) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe {
            (self.pd.device.context.library.ibv_modify_srq)(self.raw.as_ptr(), &mut attributes, mask as c_int)
        })
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: each queue pair holds its shared queue, so none uses this one.
        self.pd
            .device
            .context
            .release("a shared receive queue", |library| unsafe { (library.ibv_destroy_srq)(self.raw.as_ptr()) });
    }
}
