//! Memory windows.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use dat_core::provider::{Bind, Window, WorkId, downcast};
use dat_core::{Error, ObjectKind, Result};
use ibverbs_sys::ibv_wr_opcode::{IBV_WR_BIND_MW, IBV_WR_LOCAL_INV, IBV_WR_RDMA_WRITE};
use ibverbs_sys::{ibv_mw_bind_info, ibv_send_flags, ibv_send_wr};
use locks::Mutex;

use crate::queue_pair::QueuePair;
use crate::raw::{Mr, Mw, Pd};
use crate::work_id;
use crate::zone::{Registration, remote_rights};

/// What one queue pair knows of the windows that it has carried work for.
#[derive(Default)]
pub(crate) struct Carried {
    windows: Mutex<Vec<Weak<Mutex<State>>>>,
    /// Invalidations, which finish in order.
    posted: Mutex<u64>,
    finished: AtomicU64,
    valid_keys: Arc<Mutex<HashSet<u32>>>,
}

/// A window's key, which its queue pair lists as valid until this is dropped or the peer invalidates it.
struct Binding {
    key: u32,
    valid_keys: Arc<Mutex<HashSet<u32>>>,
}

impl Drop for Binding {
    fn drop(&mut self) {
        self.valid_keys.lock().remove(&self.key);
    }
}

impl Carried {
    pub fn invalidated_by_peer(&self, key: u32) {
        self.valid_keys.lock().remove(&key);
    }

    fn bound(&self, key: u32) -> Binding {
        self.valid_keys.lock().insert(key);
        Binding { key, valid_keys: self.valid_keys.clone() }
    }

    pub fn invalidation_finished(&self) {
        self.finished.fetch_add(1, Ordering::Relaxed);
    }

    fn add(&self, window: &Arc<Mutex<State>>) {
        let mut windows = self.windows.lock();
        if windows.len() == windows.capacity() {
            windows.retain(|window| window.strong_count() > 0);
            // Room for as many again keeps the sweeps from coming at every call.
            let kept = windows.len();
            windows.reserve(kept);
        }
        windows.push(Arc::downgrade(window));
    }

    /// Ends the queue pair's bindings. They serve no other, and would keep it from being destroyed.
    pub fn release(&self) {
        let windows = std::mem::take(&mut *self.windows.lock());
        for window in windows.iter().filter_map(Weak::upgrade) {
            if let Err(error) = window.lock().vacate() {
                log::warn!("cannot unbind the window of a closed endpoint: {error}");
            }
        }
    }
}

pub(crate) struct MemoryWindow(Arc<Mutex<State>>);

struct State {
    // First, so that it lets go of the fences before they are dropped.
    mw: Mw,
    /// Whether it is listed with its one queue pair.
    carried: bool,
    binding: Option<Binding>,
    /// Whether the device [ignores a window's bounds](crate::quirks::Quirks::ignores_window_bounds).
    needs_fence: bool,
    fence: Option<Mr>,
    /// Earlier fences, each with the number of the invalidation that frees it.
    retired: VecDeque<(u64, Mr)>,
}

impl State {
    fn vacate(&mut self) -> Result<()> {
        self.mw.vacate()?;
        (self.binding, self.fence, self.retired) = (None, None, VecDeque::new());
        Ok(())
    }

    fn invalidate(&mut self, queue_pair: &QueuePair) -> Result<()> {
        let finished = queue_pair.windows.finished.load(Ordering::Relaxed);
        self.retired.drain(..self.retired.partition_point(|(number, _)| *number <= finished));
        let Some(Binding { key, valid_keys }) = &self.binding else { return Ok(()) };
        let mut posted = queue_pair.windows.posted.lock();
        // mlx5 checks that a window belongs to the queue pair, and one that the peer has invalidated belongs to none.
        if valid_keys.lock().contains(key) {
            let send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
            let mut request =
                ibv_send_wr { wr_id: work_id::UNBIND, opcode: IBV_WR_LOCAL_INV, send_flags, ..Default::default() };
            request.__bindgen_anon_1.invalidate_rkey = *key;
            // SAFETY: the request names no memory.
            unsafe { queue_pair.send(&mut request) }?;
            *posted += 1;
        }
        self.retired.extend(self.fence.take().map(|fence| (*posted, fence)));
        self.binding = None;
        Ok(())
    }
}

impl MemoryWindow {
    pub fn new(pd: &Arc<Pd>) -> Result<Self> {
        let (mut mw, needs_fence) = (Mw::vacant(pd), pd.device.quirks.ignores_window_bounds);
        mw.allocated()?;
        let state = State { mw, carried: false, binding: None, needs_fence, fence: None, retired: VecDeque::new() };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    /// Posts what ends the present binding and makes the new one, with one completion. Returns the new key, or 0.
    pub fn rebind(&self, queue_pair: &QueuePair, id: WorkId, bind: Option<Bind<'_>>, send_flags: u32) -> Result<u32> {
        let state = &mut *self.0.lock();
        let mw = state.mw.allocated()?;
        if !std::mem::replace(&mut state.carried, true) {
            queue_pair.windows.add(&self.0);
        }
        // SAFETY: the window is allocated, and the lock is held.
        let old_key = unsafe { (*mw).rkey };
        let mut request = ibv_send_wr { wr_id: id.0, send_flags, opcode: IBV_WR_RDMA_WRITE, ..Default::default() };

        let Some(bind) = bind else {
            state.invalidate(queue_pair)?;
            // An empty write gives the completion its place in the order, whether or not the window was bound.
            // SAFETY: the request names no memory.
            return unsafe { queue_pair.send(&mut request) }.map(|()| 0);
        };
        let region = downcast::<Registration>(bind.region)?.local.lock();
        if !region.takes_windows() {
            return Err(Error::Invalid { name: "region", why: "a device binds no window to read-only pages".into() });
        }
        // SAFETY: the range is in the region, which the core keeps until the binding ends or its connection does.
        let fence = state.needs_fence.then(|| unsafe { region.part(bind.address, bind.len) }).transpose()?;
        let mr = fence.as_ref().unwrap_or(&region).as_ptr().ok_or(Error::Freed(ObjectKind::Region))?;
        state.invalidate(queue_pair)?;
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
        (state.binding, state.fence) = (Some(queue_pair.windows.bound(key)), fence);
        Ok(key)
    }
}

impl Window for MemoryWindow {
    fn revoke(&self) -> Result<()> {
        self.0.lock().vacate()
    }
}
