//! Where the responses to reads land on iWARP.
//!
//! There a response is a write by the peer, under a key that the request shows it. With a region's key, the peer could
//! write all of that region for as long as it is registered. So each read gets a registration of exactly its own bytes,
//! which ends before the read's completion is reported.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use dat_core::Result;
use dat_core::provider::{Segment, WorkId};
use ibverbs_sys::ibv_access_flags;
use locks::Mutex;

use crate::raw::{Mr, Pd};
use crate::work_id;

/// Those of one zone.
pub(crate) struct ReadSinks {
    pd: Arc<Pd>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The addresses of the regions that can be written locally, by their local keys.
    writable: HashMap<u32, Range<u64>>,
    /// By the ids that they were posted with, which are never used again.
    reads: HashMap<u64, Read>,
    reads_begun: u64,
}

struct Read {
    id: WorkId,
    queue_pair: u32,
    /// Each with the local key of the region that it lies in.
    sinks: Vec<(u32, Mr)>,
}

impl Read {
    fn revoke(&mut self) -> io::Result<()> {
        self.sinks.iter_mut().try_for_each(|(_, sink)| sink.revoke())
    }
}

impl ReadSinks {
    pub fn new(pd: &Arc<Pd>) -> Arc<Self> {
        Arc::new(Self { pd: pd.clone(), state: Mutex::default() })
    }

    /// # Safety
    /// The device may write to `addresses` until [`remove_region`](Self::remove_region) succeeds.
    pub unsafe fn add_region(&self, local_key: u32, addresses: Range<u64>) {
        self.state.lock().writable.insert(local_key, addresses);
    }

    /// Reads into the region that are still posted will fail.
    pub fn remove_region(&self, local_key: u32) -> io::Result<()> {
        let mut state = self.state.lock();
        state.writable.remove(&local_key);
        let sinks = state.reads.values_mut().flat_map(|read| &mut read.sinks);
        sinks.filter(|(region, _)| *region == local_key).try_for_each(|(_, sink)| sink.revoke())
    }

    /// Gives a read's segments keys of their own, and returns the id to post it with. A segment that lies in no writable
    /// region keeps its key, for the device to refuse.
    pub fn begin(&self, queue_pair: u32, id: WorkId, segments: &mut [Segment]) -> Result<WorkId> {
        let (mut state, mut sinks) = (self.state.lock(), Vec::new());
        for segment in segments {
            let (start, end) = (segment.address, segment.address.saturating_add(segment.len.into()));
            if state.writable.get(&segment.key).is_some_and(|region| region.start <= start && end <= region.end) {
                let rights = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
                let start = std::ptr::without_provenance_mut(start as usize);
                // SAFETY: the promise made to `add_region`. Removing the region takes this lock, and revokes the sink.
                let sink = unsafe { Mr::new(&self.pd, start, segment.len as usize, rights) }?;
                sinks.push((std::mem::replace(&mut segment.key, sink.local_key), sink));
            }
        }
        let posted_id = work_id::READ_INTO_SINK + state.reads_begun;
        state.reads_begun += 1;
        state.reads.insert(posted_id, Read { id, queue_pair, sinks });
        Ok(WorkId(posted_id))
    }

    /// Ends a read's registrations, and returns the id that the core gave it. After a failure they are kept for
    /// [`end_all`](Self::end_all).
    pub fn end(&self, posted_id: u64) -> Option<(WorkId, io::Result<()>)> {
        let mut state = self.state.lock();
        let read = state.reads.get_mut(&posted_id)?;
        let ended = (read.id, read.revoke());
        if ended.1.is_ok() {
            state.reads.remove(&posted_id);
        }
        Some(ended)
    }

    /// Ends those of every read of a queue pair. After a failure it can be called again.
    pub fn end_all(&self, queue_pair: u32) -> io::Result<()> {
        let mut state = self.state.lock();
        state.reads.values_mut().filter(|read| read.queue_pair == queue_pair).try_for_each(Read::revoke)?;
        state.reads.retain(|_, read| read.queue_pair != queue_pair);
        Ok(())
    }
}
