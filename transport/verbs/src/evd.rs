//! Completion queues, as the core polls them.

use std::any::Any;
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::Arc;

use dat_core::provider::{Cno, Completion, Completions, Evd, WorkId};
use dat_core::{DtoStatus, Result};
use ibverbs_sys::ibv_wc_status::*;
use ibverbs_sys::{ibv_wc, ibv_wc_flags};
use locks::Mutex;

use crate::data_path::DataPath;
use crate::quirks::KERNEL_WC_WITH_INV;
use crate::raw::Cq;
use crate::work_id;

const BATCH: usize = 16;

/// What a queue pair needs of the completion queue that it reports to.
pub(crate) struct Attachment {
    pub cq: Arc<Cq>,
    /// The base of the ids of each attached queue pair's shared receives.
    pub shared_ids: Mutex<HashMap<u32, WorkId>>,
    /// None for a queue that the core does not know of, which gets only probes.
    cno: Option<Arc<dyn Cno>>,
    path: Arc<DataPath>,
}

impl Attachment {
    fn new(path: &Arc<DataPath>, entries: u32, key: usize, cno: Option<Arc<dyn Cno>>) -> Result<Arc<Self>> {
        let cq = Arc::new(Cq::new(&path.channel, entries, key)?);
        Ok(Arc::new(Self { cq, shared_ids: Mutex::default(), cno, path: path.clone() }))
    }

    /// A queue for the probes of one endpoint that posts no requests.
    pub fn for_probes(path: &Arc<DataPath>) -> Result<Arc<Self>> {
        Self::new(path, 2, 0, None)
    }

    /// Has the queue polled soon, even if its consumer never does.
    pub fn have_polled(&self) {
        match &self.cno {
            Some(cno) => cno.notify(),
            None => {
                for probe in self.cq.poll::<2>(&mut MaybeUninit::uninit()) {
                    self.unusual(probe);
                }
            }
        }
    }

    /// Polls once. Returns the number of entries, and whether the core has heard of any.
    #[inline(always)]
    fn poll_batch(&self, cq: &Cq, out: &mut Completions<'_>) -> (usize, bool) {
        let (mut room, mut has_reported) = (MaybeUninit::uninit(), false);
        let entries = cq.poll::<BATCH>(&mut room);
        for entry in entries {
            if is_plain(entry) {
                out.push(Completion::received(WorkId(entry.wr_id()), entry.len() as u32));
                has_reported = true;
            } else {
                has_reported |= self.push_unusual(entry, out);
            }
        }
        (entries.len(), has_reported)
    }

    /// Returns whether the core must hear of it.
    #[inline(never)]
    fn push_unusual(&self, entry: &ibv_wc, out: &mut Completions<'_>) -> bool {
        self.unusual(entry).map(|completion| out.push(completion)).is_some()
    }

    /// Handles all but a plain success of the core's own work.
    fn unusual(&self, entry: &ibv_wc) -> Option<Completion> {
        let status = entry.error().map(|(status, _)| status);
        let id = match entry.wr_id() {
            work_id::PROBE | work_id::UNBIND => {
                let queue_pair = self.path.queue_pair(entry.qp_num)?;
                match status {
                    None if entry.wr_id() == work_id::UNBIND => queue_pair.windows.invalidation_finished(),
                    None => queue_pair.probe_answered(),
                    Some(IBV_WC_RETRY_EXC_ERR) => queue_pair.broke("the peer went silent"),
                    Some(status) => queue_pair.broke(&format!("the queue pair failed with status {status}")),
                }
                return None;
            }
            posted_id @ work_id::READ_INTO_SINK.. => {
                let queue_pair = self.path.queue_pair(entry.qp_num)?;
                let (id, ended) = queue_pair.read_sinks.as_ref()?.end(posted_id)?;
                if let Err(cause) = ended {
                    // A success, of this read or of a later request, would hand back a buffer that the peer can still write.
                    queue_pair.broke(&format!("cannot deregister a read's target: {cause}"));
                    return Some(Completion::new(id, Err(DtoStatus::LocalProtection)));
                }
                id
            }
            slot @ work_id::SHARED.. => self.shared_ids.lock().get(&entry.qp_num)?.with_slot(slot as u32),
            id => WorkId(id),
        };
        let Some((status, vendor_status)) = entry.error() else {
            // Drivers leave the other fields undefined unless a flag says otherwise.
            let flagged = |flag: ibv_wc_flags| ((entry.wc_flags & flag).0 != 0).then_some(entry.imm_data);
            let mut completion = Completion::received(id, entry.len() as u32);
            completion.immediate = flagged(ibv_wc_flags::IBV_WC_WITH_IMM).map(u32::from_le);
            completion.invalidated = flagged(if self.path.device.quirks.passes_kernel_flags {
                KERNEL_WC_WITH_INV | ibv_wc_flags::IBV_WC_WITH_INV
            } else {
                ibv_wc_flags::IBV_WC_WITH_INV
            });
            if let Some(key) = completion.invalidated {
                self.path.queue_pair(entry.qp_num).inspect(|queue_pair| queue_pair.windows.invalidated_by_peer(key));
            }
            return Some(completion);
        };
        if status != IBV_WC_WR_FLUSH_ERR {
            log::debug!("queue pair {}: work failed with status {status} (vendor's {vendor_status:#x})", entry.qp_num);
        }
        Some(Completion::new(id, Err(dto_status(status))))
    }
}

fn dto_status(status: Type) -> DtoStatus {
    match status {
        IBV_WC_WR_FLUSH_ERR => DtoStatus::Flushed,
        IBV_WC_LOC_LEN_ERR => DtoStatus::LocalLength,
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => DtoStatus::LocalProtection,
        IBV_WC_MW_BIND_ERR => DtoStatus::BindFailed,
        IBV_WC_BAD_RESP_ERR => DtoStatus::BadResponse,
        IBV_WC_REM_ACCESS_ERR => DtoStatus::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR | IBV_WC_REM_ABORT_ERR => DtoStatus::RemoteResponder,
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => DtoStatus::Transport,
        IBV_WC_RNR_RETRY_EXC_ERR => DtoStatus::ReceiverNotReady,
        _ => DtoStatus::LocalEndpoint,
    }
}

pub(crate) struct CompletionQueue {
    cq: Arc<Cq>,
    attachment: Arc<Attachment>,
    /// Many devices cannot resize a queue. New queue pairs then get a larger one, and the old keep theirs.
    outgrown: Vec<Arc<Attachment>>,
    entries: u32,
    key: usize,
}

impl CompletionQueue {
    pub fn new(path: &Arc<DataPath>, capacity: u32, cno: Arc<dyn Cno>) -> Result<Self> {
        let (entries, key) = (entries_for(path, capacity), DataPath::new_key());
        let attachment = Attachment::new(path, entries, key, Some(cno.clone()))?;
        path.objects.lock().completion_queues.insert(key, cno);
        Ok(Self { cq: attachment.cq.clone(), attachment, outgrown: Vec::new(), entries, key })
    }

    /// Passes on what the outgrown queues have, and destroys those that will get no more.
    #[cold]
    #[inline(never)]
    fn poll_outgrown(&mut self, out: &mut Completions<'_>) {
        self.outgrown.retain_mut(|attachment| {
            let is_unused = Arc::get_mut(attachment).is_some();
            while attachment.poll_batch(&attachment.cq, out).0 == BATCH {}
            !is_unused
        });
    }
}

/// Whether it is a success of the core's own work, with no extra data.
#[inline(always)]
fn is_plain(entry: &ibv_wc) -> bool {
    const EXTRAS: u32 = ibv_wc_flags::IBV_WC_WITH_IMM.0 | ibv_wc_flags::IBV_WC_WITH_INV.0 | KERNEL_WC_WITH_INV.0;
    entry.is_valid() && entry.wc_flags.0 & EXTRAS == 0 && entry.wr_id() < work_id::SHARED
}

/// An overrun is fatal, and the core counts neither probes nor the flushed work of an endpoint that has just closed.
fn entries_for(path: &DataPath, capacity: u32) -> u32 {
    capacity.saturating_add(8).saturating_mul(2).min(path.device.limits.max_cqe as u32)
}

impl Evd for CompletionQueue {
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        self.attachment.clone()
    }

    fn poll(&mut self, out: &mut Completions<'_>) {
        if !self.outgrown.is_empty() {
            self.poll_outgrown(out);
        }
        // A batch that is full of our own work does not show that the queue is empty.
        while self.attachment.poll_batch(&self.cq, out) == (BATCH, false) {}
    }

    fn arm(&mut self) {
        self.cq.arm();
        self.outgrown.iter().for_each(|attachment| attachment.cq.arm());
    }

    fn resize(&mut self, capacity: u32) -> Result<()> {
        let entries = entries_for(&self.attachment.path, capacity);
        if entries > self.entries && self.cq.resize(entries).is_err() {
            let larger = Attachment::new(&self.attachment.path, entries, self.key, self.attachment.cno.clone())?;
            // The core may take the whole for armed.
            larger.cq.arm();
            self.cq = larger.cq.clone();
            self.outgrown.push(std::mem::replace(&mut self.attachment, larger));
        }
        self.entries = self.entries.max(entries);
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let cno = self.attachment.path.objects.lock().completion_queues.remove(&self.key);
        // Outside the lock, as it may own events that own queue pairs.
        drop(cno);
    }
}
