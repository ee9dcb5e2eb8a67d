//! Shared receive queues.

use std::sync::Arc;

use dat_core::provider::{FaultSink, Segment, Srq};
use dat_core::{Error, Result};
use ibverbs_sys::{IBV_DEVICE_SRQ_RESIZE, IBV_SRQ_LIMIT, IBV_SRQ_MAX_WR, ibv_srq_attr};
use locks::Mutex;

use crate::data_path::DataPath;
use crate::posting::posted;
use crate::raw::{Pd, SharedQueue};
use crate::work_id;

pub(crate) struct SharedReceives {
    pub queue: Arc<SharedQueue>,
    /// The depth of the device's queue, which never shrinks.
    depth: Mutex<u32>,
    key: usize,
    path: Arc<DataPath>,
}

impl SharedReceives {
    pub fn new(path: &Arc<DataPath>, pd: &Arc<Pd>, depth: u32, max_segments: u32, sink: FaultSink) -> Result<Self> {
        let limit = path.device.limits.max_srq_sge as u32;
        if max_segments > limit {
            return Err(Error::TooLarge {
                what: "the segment count of a shared receive",
                size: max_segments.into(),
                limit: limit.into(),
            });
        }
        let key = DataPath::new_key();
        let queue = Arc::new(SharedQueue::new(pd, depth.max(1), max_segments.max(1), key)?);
        path.objects.lock().shared_queues.insert(key, sink);
        Ok(Self { queue, depth: Mutex::new(depth), key, path: path.clone() })
    }
}

impl Srq for SharedReceives {
    unsafe fn post(&self, slot: u32, segments: &[Segment]) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        let code = unsafe { self.queue.post(work_id::SHARED | u64::from(slot), segments) };
        posted(code, || *self.depth.lock())
    }

    fn resize(&self, wanted: u32) -> Result<()> {
        let mut depth = self.depth.lock();
        if wanted > *depth {
            if self.path.device.limits.device_cap_flags & IBV_DEVICE_SRQ_RESIZE == 0 {
                return Err(Error::Unsupported("growing a shared receive queue"));
            }
            let attributes = ibv_srq_attr { max_wr: wanted, ..Default::default() };
            self.queue.modify(attributes, IBV_SRQ_MAX_WR).map_err(|cause| Error::os("ibv_modify_srq", cause))?;
            *depth = wanted;
        }
        Ok(())
    }

    fn set_low_watermark(&self, mark: u32) -> Result<()> {
        let attributes = ibv_srq_attr { srq_limit: mark, ..Default::default() };
        self.queue.modify(attributes, IBV_SRQ_LIMIT).map_err(|cause| Error::os("ibv_modify_srq", cause))
    }

    fn close(&self) -> Result<()> {
        // Only a queue pair takes receives from it, and each has been destroyed.
        Ok(())
    }
}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        let sink = self.path.objects.lock().shared_queues.remove(&self.key);
        // Outside the lock, as it may own events that own queue pairs.
        drop(sink);
    }
}
