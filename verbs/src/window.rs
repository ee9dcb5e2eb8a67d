//! Memory windows.

use std::sync::Arc;

use dat_core::provider::{Bind, Window, WorkId, downcast};
use dat_core::{Error, ObjectKind, Result};
use ibverbs_sys::ibv_wr_opcode::{IBV_WR_BIND_MW, IBV_WR_LOCAL_INV, IBV_WR_RDMA_WRITE};
use ibverbs_sys::{ibv_mw_bind_info, ibv_send_wr};
use parking_lot::Mutex;

use crate::queue_pair::QueuePair;
use crate::raw::{Mw, Pd};
use crate::work_id;
use crate::zone::{Registration, remote_rights};

pub(crate) struct MemoryWindow(Mutex<State>);

struct State {
    mw: Mw,
    /// The key of the queue pair that last carried work for the window.
    carrier: Option<usize>,
    bound: bool,
}

impl MemoryWindow {
    pub fn new(pd: &Arc<Pd>) -> Result<Self> {
        let mut mw = Mw::vacant(pd);
        mw.allocated()?;
        Ok(Self(Mutex::new(State { mw, carrier: None, bound: false })))
    }

    /// Posts what ends the present binding and makes the new one, with one completion. Returns the new key, or 0.
    pub fn rebind(&self, queue_pair: &QueuePair, id: WorkId, bind: Option<Bind<'_>>, send_flags: u32) -> Result<u32> {
        let state = &mut *self.0.lock();
        // Work on another queue pair may have been flushed, so the window's state is unknown. A new one's is known.
        if state.carrier.is_some_and(|carrier| carrier != queue_pair.key) {
            state.mw.vacate()?;
            state.bound = false;
        }
        let mw = state.mw.allocated()?;
        state.carrier = Some(queue_pair.key);
        // SAFETY: the window is allocated, and the lock is held.
        let old_key = unsafe { (*mw).rkey };
        let mut request = ibv_send_wr { wr_id: id.0, send_flags, opcode: IBV_WR_LOCAL_INV, ..Default::default() };
        let mut invalidation = request;
        invalidation.__bindgen_anon_1.invalidate_rkey = old_key;

        let Some(bind) = bind else {
            // With nothing to undo, an empty write gives the completion its place in the order.
            request = if state.bound { invalidation } else { ibv_send_wr { opcode: IBV_WR_RDMA_WRITE, ..request } };
            // SAFETY: neither request names memory.
            unsafe { queue_pair.send(&mut request) }?;
            state.bound = false;
            return Ok(0);
        };
        let region = downcast::<Registration>(bind.region)?.0.lock();
        let mr = region.as_ptr().ok_or(Error::Freed(ObjectKind::Region))?;
        if state.bound {
            // SAFETY: the request names no memory.
            unsafe { queue_pair.send(&mut ibv_send_wr { wr_id: work_id::UNBIND, send_flags: 0, ..invalidation }) }?;
            state.bound = false;
        }
        // The low byte of a key is the consumer's to choose, and changing it retires the old key.
        let key = old_key & !0xff | old_key.wrapping_add(1) & 0xff;
        request.opcode = IBV_WR_BIND_MW;
        request.__bindgen_anon_2.bind_mw.mw = mw;
        request.__bindgen_anon_2.bind_mw.rkey = key;
        request.__bindgen_anon_2.bind_mw.bind_info = ibv_mw_bind_info {
            mr,
            addr: bind.address,
            length: bind.len,
            mw_access_flags: remote_rights(bind.access).0,
        };
        // SAFETY: both locks are held, so the window and the region are alive. The device checks the range.
        unsafe {
            queue_pair.send(&mut request)?;
            (*mw).rkey = key;
        }
        state.bound = true;
        Ok(key)
    }
}

impl Window for MemoryWindow {
    fn revoke(&self) -> Result<()> {
        let mut state = self.0.lock();
        state.mw.vacate()?;
        state.bound = false;
        Ok(())
    }
}
