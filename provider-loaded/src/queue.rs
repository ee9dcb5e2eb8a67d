//! Completion queues.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dat_abi::*;
use dat_core::provider::{Cno, Completion, Completions, Evd, WorkId};
use dat_core::{Abilities, DtoStatus, Result};

use crate::endpoint::Link;
use crate::lanes::Lanes;
use crate::session::{OpenIa, Session, State};
use crate::table::Handle;

/// Marks the cookie of a shared receive, which holds its slot. A work id never has this bit.
pub const SHARED_RECEIVE: u64 = 1 << 63;
const POLL_BATCH: usize = 32;

/// Names a [`QueueState`], for as long as the core or an endpoint needs it.
pub struct Queue {
    session: Arc<Session>,
    pub number: u64,
}

pub struct QueueState {
    pub lanes: Lanes,
    pub capacity: u32,
    has_windows: bool,
    /// Dequeued, and not yet polled by the core.
    held: Vec<Completion>,
    cno: Arc<dyn Cno>,
}

/// With room for what a poll has fetched, since the core must not be given that under the session's lock.
struct Polled(Arc<Queue>, Vec<Completion>);

pub fn create(session: &Arc<Session>, capacity: u32, cno: Arc<dyn Cno>) -> Result<Box<dyn Evd>> {
    static CREATED: AtomicU64 = AtomicU64::new(0);
    let number = CREATED.fetch_add(1, Ordering::Relaxed);
    let has_windows = session.attributes.abilities.contains(Abilities::WINDOWS);
    let lanes = Lanes::new(DAT_EVD_DTO_FLAG | if has_windows { DAT_EVD_RMR_BIND_FLAG } else { 0 }, false);
    session.lock()?.queues.insert(number, QueueState { lanes, capacity, has_windows, held: Vec::new(), cno });
    Ok(Box::new(Polled(Arc::new(Queue { session: session.clone(), number }), Vec::new())))
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Ok(mut state) = self.session.lock()
            && let Some(mut queue) = state.queues.remove(&self.number)
        {
            queue.lanes.prune(&state.ia, 0);
        }
    }
}

impl Polled {
    /// Does nothing once the adapter has closed.
    #[inline]
    fn with(&self, action: impl FnOnce(&mut QueueState, &OpenIa, &BTreeMap<Handle, Link>)) {
        let Ok(mut state) = self.0.session.lock() else { return };
        let State { queues, ia, endpoints, .. } = &mut *state;
        if let Some(queue) = queues.get_mut(&self.0.number) {
            action(queue, ia, endpoints);
        }
    }
}

impl Evd for Polled {
    fn attachment(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    fn poll(&mut self, out: &mut Completions<'_>) {
        let mut fetched = std::mem::take(&mut self.1);
        self.with(|queue, ia, endpoints| {
            queue.fetch(ia, endpoints, POLL_BATCH);
            std::mem::swap(&mut queue.held, &mut fetched);
        });
        fetched.drain(..).for_each(|completion| out.push(completion));
        self.1 = fetched;
    }

    fn arm(&mut self) {
        self.with(|queue, ia, _| queue.lanes.enable(ia, true));
    }

    fn disarm(&mut self) {
        self.with(|queue, ia, _| queue.lanes.enable(ia, false));
    }

    fn resize(&mut self, capacity: u32) -> Result<()> {
        self.with(|queue, _, _| queue.capacity = capacity);
        Ok(())
    }
}

impl QueueState {
    #[inline]
    pub fn fetch(&mut self, ia: &OpenIa, endpoints: &BTreeMap<Handle, Link>, limit: usize) {
        self.lanes.dequeue(ia, limit, |event| self.held.extend(completion(event, endpoints, self.has_windows)));
    }

    /// Tells the core of completions, if it has asked.
    pub fn notify_if_due(&mut self, ia: &OpenIa, endpoints: &BTreeMap<Handle, Link>) {
        if self.lanes.is_enabled() {
            self.fetch(ia, endpoints, POLL_BATCH);
            if !self.held.is_empty() {
                self.lanes.enable(ia, false);
                self.cno.notify();
            }
        }
    }
}

#[inline]
fn completion(event: &DAT_EVENT, endpoints: &BTreeMap<Handle, Link>, has_windows: bool) -> Option<Completion> {
    // SAFETY: every member is plain data, and the event was zeroed before the library filled it in.
    let (transfer, bind) =
        unsafe { (event.event_data.dto_completion_event_data, event.event_data.rmr_completion_event_data) };
    match event.event_number {
        DAT_DTO_COMPLETION_EVENT | DAT_IB_DTO_EVENT => {}
        DAT_RMR_BIND_COMPLETION_EVENT => return Some(Completion::new(WorkId(bind.user_cookie), outcome(bind.status))),
        number => {
            log::warn!("ignoring event {number:#x} on a provider library's completion queue");
            return None;
        }
    }
    let id = match transfer.user_cookie {
        cookie if cookie & SHARED_RECEIVE == 0 => WorkId(cookie),
        cookie => endpoints.get(&Handle(transfer.ep_handle))?.shared_id.with_slot(cookie as u32),
    };
    let mut completion = Completion::new(id, outcome(transfer.status));
    // The other fields of a failure are undefined, and so is `operation` in the original, which has no windows.
    if completion.result.is_ok() {
        let extension = &event.event_extension_data;
        let immediate = event.event_number == DAT_IB_DTO_EVENT && extension.r#type == DAT_IB_RDMA_WRITE_IMMED_DATA;
        let invalidated = has_windows && transfer.operation == DAT_DTO_RECEIVE_WITH_INVALIDATE;
        completion.len = transfer.transfered_length;
        completion.immediate = immediate.then_some(extension.val);
        completion.invalidated = invalidated.then_some(transfer.rmr_context);
    }
    Some(completion)
}

#[inline]
fn outcome(status: DAT_DTO_COMPLETION_STATUS) -> Result<(), DtoStatus> {
    Err(match status {
        DAT_DTO_SUCCESS => return Ok(()),
        DAT_DTO_ERR_FLUSHED => DtoStatus::Flushed,
        DAT_DTO_ERR_LOCAL_LENGTH => DtoStatus::LocalLength,
        DAT_DTO_ERR_LOCAL_PROTECTION | DAT_DTO_ERR_LOCAL_MM_ERROR => DtoStatus::LocalProtection,
        DAT_DTO_ERR_BAD_RESPONSE | DAT_DTO_ERR_PARTIAL_PACKET => DtoStatus::BadResponse,
        DAT_DTO_ERR_REMOTE_ACCESS => DtoStatus::RemoteAccess,
        DAT_DTO_ERR_REMOTE_RESPONDER => DtoStatus::RemoteResponder,
        DAT_DTO_ERR_TRANSPORT => DtoStatus::Transport,
        DAT_DTO_ERR_RECEIVER_NOT_READY => DtoStatus::ReceiverNotReady,
        DAT_RMR_OPERATION_FAILED => DtoStatus::BindFailed,
        _ => DtoStatus::LocalEndpoint,
    })
}
