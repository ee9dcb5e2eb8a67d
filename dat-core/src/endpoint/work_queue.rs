//! An endpoint's posted work: the cookies and buffers of one direction, oldest first.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::EndpointCore;
use super::config::Parts;
use crate::error::at_most;
use crate::memory::{PendingBind, ZoneCore};
use crate::provider::{self, Fifo, WorkId};
use crate::shared_recv::SharedCore;
use crate::{
    BindCompletion, Buffer, Buffers, Completion, Counters, DtoStatus, Error, Event, Op, Origin, PostFlags, Result,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Requests,
    Receives,
}

impl Side {
    /// In the order in which they are flushed.
    pub const BOTH: [Self; 2] = [Self::Requests, Self::Receives];
}

/// When the end of some work makes an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Report {
    Always,
    OnFailure,
    Never,
}

impl Report {
    #[inline(always)]
    pub fn of(flags: PostFlags) -> Self {
        match flags {
            _ if flags.contains(PostFlags::INJECTED) => Self::Never,
            _ if flags.contains(PostFlags::SUPPRESS) => Self::OnFailure,
            _ => Self::Always,
        }
    }
}

pub(super) struct Slot {
    pub cookie: u64,
    pub buffers: Buffers,
    /// The bytes in its segments.
    pub len: u32,
    pub op: Op,
    pub report: Report,
}

/// What harvesting finds out about the connection.
#[derive(Clone, Copy, Debug)]
pub(super) enum Finding {
    Failed,
    OutOfOrder,
    /// The provider has begun to flush by itself, and should soon say why.
    Flushing,
    DataArrived,
    Drained,
}

#[derive(Default)]
pub(crate) struct WorkQueue {
    /// The provider's endpoint while the connection is established. Otherwise posts take the endpoint's control lock.
    open: Option<Arc<dyn provider::Ep>>,
    /// The slots that posts may fill without that lock: `depth` while it is open, but for the time of a bind.
    open_depth: usize,
    pub(super) slots: Fifo<Slot>,
    /// One for each slot that is a bind.
    binds: VecDeque<PendingBind>,
    /// The base of this queue's ids, while it is attached to an event queue.
    base: WorkId,
    attached: bool,
    /// Whether a success with the oldest slot's id ends that slot. It does not if receives are shared, nor once work has
    /// failed or come out of order: then only a flush ends slots.
    in_order: bool,
    epoch: u64,
    depth: u32,
    max_segments: u32,
    pub(super) datagram: bool,
    pub(super) may_read: bool,
    zone: Option<Arc<ZoneCore>>,
    shared: Option<Arc<SharedCore>>,
    pub(super) draining: bool,
    pub(super) saw_data: bool,
    /// The first operation on this transport that failed by itself. Unless it was a shared receive, it has the oldest
    /// slot until the flush.
    pub(super) failure: Option<(Op, DtoStatus)>,
    /// Shared receives that the provider has failed, which wait for the flush.
    pub(super) failed_shared: Vec<(Slot, DtoStatus)>,
    /// The buffers of flushed work that a provider's endpoint has not let go of.
    pub(super) withheld: Vec<ManuallyDrop<Buffers>>,
    /// Those of injected messages that have ended, for later ones.
    pub(super) inject_buffers: Vec<Buffer>,
    /// The injected messages that have been flushed, until the connection's last event tells of them.
    pub(super) flushed_injects: usize,
    pub(super) counters: Counters,
}

impl WorkQueue {
    /// Points the queue at new parts and a new transport, keeping its slots.
    pub(super) fn configure(&mut self, side: Side, parts: &Parts, base: Option<WorkId>, epoch: u64) {
        let shape = &parts.shape;
        (self.depth, self.max_segments, self.shared) = match side {
            Side::Requests => (shape.max_requests, shape.max_request_segments, None),
            Side::Receives => (shape.max_receives, shape.max_recv_segments, parts.shared.as_deref().cloned()),
        };
        (self.datagram, self.may_read) = (shape.datagram, shape.max_reads_out > 0);
        self.zone = parts.zone.as_deref().cloned();
        (self.base, self.attached, self.epoch) = (base.unwrap_or_default(), base.is_some(), epoch);
        self.in_order = self.attached && self.shared.is_none();
        (self.draining, self.saw_data, self.failure) = (false, false, None);
        self.inject_buffers.drain(..).for_each(Buffer::release_later);
        self.set_open(None);
    }

    #[inline(always)]
    pub(super) fn provider(&self) -> Option<&dyn provider::Ep> {
        self.open.as_deref()
    }

    /// Whether it has a provider, and room for `count` posts, at least 1, that may go straight there.
    #[inline(always)]
    pub(super) fn is_open_to(&self, count: usize) -> bool {
        self.slots.len() + count.max(1) <= self.open_depth
    }

    pub(super) fn set_open(&mut self, provider: Option<Arc<dyn provider::Ep>>) {
        self.open_depth = provider.as_ref().map_or(0, |_| self.depth as usize);
        self.open = provider;
    }

    /// Its place in its event queue.
    pub fn place(&self) -> Option<usize> {
        self.attached.then(|| self.base.place())
    }

    /// The id of the slot at `index`.
    #[inline(always)]
    pub(super) fn id(&self, index: usize) -> WorkId {
        self.base.numbered(self.slots.number(index))
    }

    /// The id for a post that `ahead` others come before, if there is room for it.
    #[inline(always)]
    pub(super) fn admit(&self, ahead: usize, segments: usize) -> Result<WorkId> {
        at_most("the segment count", segments as u64, self.max_segments)?;
        let index = self.slots.len() + ahead;
        if index >= self.depth as usize {
            return Err(Error::QueueFull { depth: self.depth });
        }
        Ok(self.id(index))
    }

    #[inline(always)]
    pub(super) fn push(&mut self, slot: Slot) {
        self.counters.work[slot.op as usize].posted += 1;
        self.slots.push_back(slot);
    }

    /// Queues a bind before the provider has it, since its completion may be harvested as soon as the provider does.
    /// Other posts then wait for the endpoint's control lock, which keeps them in order.
    pub(super) fn begin_bind(&mut self, slot: Slot, bind: PendingBind) {
        self.push(slot);
        self.binds.push_back(bind);
        self.open_depth = 0;
    }

    /// Lets other posts in again, and takes the bind back unless the provider `accepted` it.
    pub(super) fn end_bind(&mut self, accepted: bool) {
        if !accepted && self.binds.pop_back().and(self.slots.pop_back()).is_some() {
            self.counters.work[Op::Bind as usize].posted -= 1;
        }
        let provider = self.open.take();
        self.set_open(provider);
    }

    #[inline(always)]
    pub(super) fn receive_op(&self) -> Op {
        if self.datagram { Op::DatagramReceive } else { Op::Receive }
    }

    #[inline(always)]
    fn is_next(&self, id: WorkId) -> bool {
        self.in_order && id == self.id(0) && !self.slots.is_empty()
    }

    /// Ends the slot that a completion names, and has `deliver` take its event, if it has one.
    #[inline(always)]
    pub fn retire<T>(
        &mut self,
        endpoint: &Arc<EndpointCore>,
        done: provider::Completion,
        deliver: &mut impl FnMut(Event) -> T,
    ) -> Option<T> {
        let provider::Completion { id, result, immediate, invalidated, .. } = done;
        if !(result.is_ok() && self.is_next(id) || self.find_slot(endpoint, id, result)) {
            return None;
        }
        let Slot { cookie, mut buffers, mut len, mut op, report } = self.slots.pop_front()?;
        if matches!(op, Op::Receive | Op::DatagramReceive) {
            len = done.len;
            match immediate {
                Some(_) => op = Op::ReceiveImmediate,
                None => buffers.filled(len),
            }
        }
        if self.open.is_none() || invalidated.is_some() {
            self.note_effects(endpoint, op, invalidated);
        }
        let traffic = &mut self.counters.work[op as usize];
        (traffic.completed, traffic.bytes) = (traffic.completed + 1, traffic.bytes + u64::from(len));
        let (endpoint, result, len) = (endpoint.header.origin(), Ok(()), len as usize);
        if op == Op::Bind {
            let window = self.binds.pop_front()?.finish(true);
            return (report == Report::Always)
                .then(|| deliver(Event::Bound(BindCompletion { endpoint, window, cookie, result })));
        }
        if report != Report::Always {
            self.release(buffers, report);
            return None;
        }
        Some(deliver(Event::Completion(Completion {
            endpoint,
            cookie,
            op,
            result,
            len,
            immediate,
            invalidated,
            buffers,
        })))
    }

    /// Deals with all but a success of the oldest slot. Returns whether it has made that of it, as for a shared receive.
    ///
    /// A failure has the connection ended, and leaves the work for the flush: a peer may use its buffers until the
    /// provider's endpoint has closed. Flushed work may even be posted again, if this was a refused connect.
    #[cold]
    #[inline(never)]
    fn find_slot(&mut self, endpoint: &EndpointCore, id: WorkId, result: Result<(), DtoStatus>) -> bool {
        if !self.attached || self.base != id.queue() {
            return false;
        }
        let finding = match result {
            Err(DtoStatus::Flushed) => Finding::Flushing,
            Err(_) if self.shared.is_some() || self.is_next(id) => Finding::Failed,
            _ => Finding::OutOfOrder,
        };
        let fault = result.err().filter(|_| matches!(finding, Finding::Failed));
        let Some(shared) = &self.shared else {
            if std::mem::take(&mut self.in_order) {
                self.failure = fault.map(|status| (self.slots[0].op, status));
                endpoint.report(self.epoch, finding);
            }
            return false;
        };
        let Some((cookie, buffers)) = shared.take(id.slot()) else { return false };
        let slot = Slot { cookie, buffers, len: 0, op: self.receive_op(), report: Report::Always };
        match result {
            Ok(()) => self.slots.push_front(slot),
            Err(status) => {
                self.failure = self.failure.or(fault.map(|status| (slot.op, status)));
                self.failed_shared.push((slot, status));
                endpoint.report(self.epoch, finding);
            }
        }
        result.is_ok()
    }

    /// What a success means for a window, or for a connection that is not established.
    #[cold]
    #[inline(never)]
    fn note_effects(&mut self, endpoint: &EndpointCore, op: Op, invalidated: Option<u32>) {
        if matches!(op, Op::Receive | Op::DatagramReceive | Op::ReceiveImmediate) {
            invalidated.zip(self.zone.as_ref()).inspect(|(key, zone)| zone.invalidated(*key));
            if self.open.is_none() && !std::mem::replace(&mut self.saw_data, true) {
                endpoint.report(self.epoch, Finding::DataArrived);
            }
        } else if self.draining && self.slots.is_empty() {
            endpoint.report(self.epoch, Finding::Drained);
        }
    }

    /// Takes the buffers of work that ends with no event.
    #[cold]
    #[inline(never)]
    fn release(&mut self, mut buffers: Buffers, report: Report) {
        match report {
            Report::Never => self.inject_buffers.extend(buffers.pop()),
            _ => buffers.release_later(),
        }
    }

    #[cold]
    pub(super) fn fail(
        &mut self,
        endpoint: Origin,
        Slot { cookie, buffers, op, .. }: Slot,
        status: DtoStatus,
    ) -> Event {
        *if status == DtoStatus::Flushed { &mut self.counters.flushed } else { &mut self.counters.failed } += 1;
        let (result, immediate, invalidated) = (Err(status), None, None);
        match (op == Op::Bind).then(|| self.binds.pop_front()).flatten() {
            Some(bind) => Event::Bound(BindCompletion { endpoint, window: bind.finish(false), cookie, result }),
            None => {
                Event::Completion(Completion { endpoint, cookie, op, result, len: 0, immediate, invalidated, buffers })
            }
        }
    }

    /// Ends the work that failed with its own status, and the rest as flushed. Unless the provider has `released` their
    /// buffers, it keeps those.
    pub fn flush(&mut self, endpoint: &EndpointCore, released: bool, deliver: &mut impl FnMut(Event)) {
        let mut failed_shared = std::mem::take(&mut self.failed_shared).into_iter();
        let mut failure = self.failure.map(|(_, status)| status);
        while let Some((mut slot, status)) = failed_shared
            .next()
            .or_else(|| Some((self.slots.pop_front()?, failure.take().unwrap_or(DtoStatus::Flushed))))
        {
            if !released {
                self.withheld.push(ManuallyDrop::new(std::mem::take(&mut slot.buffers)));
            }
            let report = slot.report;
            match self.fail(endpoint.header.origin(), slot, status) {
                Event::Completion(injected) if report == Report::Never => {
                    self.flushed_injects += 1;
                    injected.buffers.release_later();
                }
                event => deliver(event),
            }
        }
        (self.attached, self.in_order) = (false, false);
    }
}
