//! An endpoint's posted work: the cookies and buffers of one direction, oldest first.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::EndpointCore;
use super::config::Parts;
use super::short_cut::ShortCut;
use crate::error::at_most;
use crate::memory::{PendingBind, ZoneCore};
use crate::object::Header;
use crate::provider::{self, Fifo, Success, WorkId};
use crate::queue::PlainCompletion;
use crate::shared_recv::SharedCore;
use crate::{BindCompletion, Buffers, Completion, Counters, DtoStatus, Error, Event, Op, Origin, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Requests,
    Receives,
}

impl Side {
    /// In the order in which they are flushed.
    pub const BOTH: [Self; 2] = [Self::Requests, Self::Receives];
}

/// No completion that [`WorkQueue::retire_plain`] is given has this id.
pub(super) const NOT_PLAIN: WorkId = WorkId(u64::MAX);

pub(super) struct Slot {
    /// Its id, if its success needs only to be counted and handed to the consumer.
    pub plain_id: WorkId,
    pub cookie: u64,
    pub buffers: Buffers,
    pub bind: Option<Box<PendingBind>>,
    /// The bytes in its segments.
    pub len: u32,
    pub op: Op,
    pub suppress: bool,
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
    /// The provider's endpoint while posts may go straight to it. Otherwise they take the endpoint's control lock.
    open: Option<Arc<dyn provider::Ep>>,
    pub(super) short_cut: ShortCut,
    pub(super) slots: Fifo<Slot>,
    /// The base of this queue's ids, while it is attached to an event queue.
    base: WorkId,
    attached: bool,
    epoch: u64,
    depth: u32,
    max_segments: u32,
    pub(super) max_message: u32,
    pub(super) datagram: bool,
    pub(super) may_read: bool,
    pub(super) zone: Option<Arc<ZoneCore>>,
    shared: Option<Arc<SharedCore>>,
    pub(super) draining: bool,
    pub(super) saw_data: bool,
    /// The first operation on this transport that failed by itself. Unless it was a shared receive, it has the oldest
    /// slot until the flush.
    pub(super) failure: Option<(Op, DtoStatus)>,
    /// Set once work has failed or completions have stopped being in order, after which only a flush ends slots.
    halted: bool,
    /// Set while a bind is with the provider and this queue's lock is not held. Other posts then wait for the
    /// endpoint's control lock, which keeps them in order.
    binding: bool,
    /// Shared receives that the provider has failed, which wait for the flush.
    pub(super) failed_shared: Vec<(Slot, DtoStatus)>,
    /// The buffers of flushed work that a provider's endpoint has not let go of.
    pub(super) withheld: Vec<ManuallyDrop<Buffers>>,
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
        self.max_message = self.zone.as_ref().map_or(0, |zone| zone.header.adapter.limits().max_message);
        (self.draining, self.saw_data, self.halted, self.failure) = (false, false, false, None);
        self.set_open(None);
    }

    #[inline]
    pub(super) fn open(&self) -> Option<&dyn provider::Ep> {
        self.open.as_deref().filter(|_| !self.binding)
    }

    pub(super) fn set_open(&mut self, provider: Option<Arc<dyn provider::Ep>>) {
        self.open = provider;
        self.review_short_cuts();
    }

    fn review_short_cuts(&mut self) {
        let takes_posts = !self.halted && !self.datagram && self.max_segments > 0;
        self.short_cut = ShortCut::new(self.open.as_ref().filter(|_| takes_posts), self.depth, &self.slots);
        for index in 0..self.slots.len() {
            self.slots[index].plain_id = self.plain_id(&self.slots[index], index);
        }
    }

    #[inline]
    fn plain_id(&self, slot: &Slot, index: usize) -> WorkId {
        // A queue that is open is attached, has no shared receives, and is not draining.
        let plain = (self.open.is_some() && !self.halted && !slot.suppress && !slot.buffers.is_list())
            && matches!(slot.op, Op::Send | Op::Write | Op::Read | Op::Receive);
        if plain { self.id(index) } else { NOT_PLAIN }
    }

    #[inline]
    pub fn owns(&self, id: WorkId) -> bool {
        self.attached && self.base == id.queue()
    }

    /// Its place in its event queue.
    pub fn place(&self) -> Option<usize> {
        self.attached.then(|| self.base.place())
    }

    /// The id of the slot at `index`.
    #[inline]
    pub(super) fn id(&self, index: usize) -> WorkId {
        self.base.numbered(self.slots.number(index))
    }

    /// What [`retire`](Self::retire) does, if `done` ends the oldest slot and that is plain.
    #[inline(always)]
    pub fn retire_plain(&mut self, endpoint: &Header, done: Success) -> Option<PlainCompletion> {
        self.slots.front().filter(|slot| slot.plain_id == done.id)?;
        // A plain slot owns nothing but its one buffer.
        let mut slot = ManuallyDrop::new(self.slots.pop_front()?);
        let (cookie, op, mut len, mut buffer) = (slot.cookie, slot.op, slot.len, slot.buffers.take_only());
        // SAFETY: only slots of the first four kinds have a plain id, and a `Success` never has the id `NOT_PLAIN`.
        unsafe { std::hint::assert_unchecked(op as u8 <= Op::Receive as u8) };
        if op == Op::Receive {
            len = done.len;
            buffer.as_mut().map(|buffer| buffer.filled(len));
        }
        self.count(op, len);
        Some(PlainCompletion { endpoint: endpoint.origin(), cookie, op, len, buffer: ManuallyDrop::new(buffer) })
    }

    #[inline]
    fn count(&mut self, op: Op, len: u32) {
        let traffic = &mut self.counters.work[op as usize];
        traffic.completed += 1;
        traffic.bytes += u64::from(len);
    }

    /// The id for the next post, if there is room for it.
    #[inline]
    pub(super) fn admit(&self, segments: usize) -> Result<WorkId> {
        at_most("the segment count", segments as u64, self.max_segments)?;
        if self.slots.len() >= self.depth as usize {
            return Err(Error::QueueFull { depth: self.depth });
        }
        Ok(self.id(self.slots.len()))
    }

    #[inline]
    pub(super) fn push(&mut self, mut slot: Slot) {
        self.counters.work[slot.op as usize].posted += 1;
        slot.plain_id = self.plain_id(&slot, self.slots.len());
        self.slots.push_back(slot);
        self.short_cut.make_room(&self.slots);
    }

    /// Queues a bind before the provider has it, since its completion may be harvested as soon as the provider does.
    pub(super) fn begin_bind(&mut self, slot: Slot) {
        self.push(slot);
        self.binding = true;
        self.short_cut.suspend();
    }

    /// Lets other posts in again, and takes the bind back unless the provider `accepted` it.
    pub(super) fn end_bind(&mut self, accepted: bool) {
        if !accepted && self.slots.pop_back().is_some() {
            self.counters.work[Op::Bind as usize].posted -= 1;
        }
        self.binding = false;
        self.short_cut.make_room(&self.slots);
    }

    #[inline]
    pub(super) fn receive_op(&self) -> Op {
        if self.datagram { Op::DatagramReceive } else { Op::Receive }
    }

    /// Ends the slot that a completion names, and delivers its event unless that is suppressed.
    #[inline]
    pub fn retire(
        &mut self,
        endpoint: &Arc<EndpointCore>,
        done: &provider::Completion,
        deliver: &mut impl FnMut(Event),
    ) {
        if let Err(status) = done.result {
            return self.note_failure(endpoint, done.id, status);
        }
        let Some(mut slot) = self.take(endpoint, done.id) else { return };
        if matches!(slot.op, Op::Receive | Op::DatagramReceive) {
            self.received(endpoint, &mut slot, done);
        } else if self.draining && self.slots.is_empty() {
            endpoint.report(self.epoch, Finding::Drained);
        }
        self.count(slot.op, slot.len);
        if slot.suppress {
            slot.bind.map(|bind| bind.finish(true));
            slot.buffers.release_later();
        } else {
            deliver(slot.into_event(endpoint.header.origin(), done));
        }
    }

    #[inline]
    fn take(&mut self, endpoint: &Arc<EndpointCore>, id: WorkId) -> Option<Slot> {
        if let Some(shared) = &self.shared {
            let (cookie, buffers, len) = shared.take(id.slot())?;
            let len = len.try_into().unwrap_or(u32::MAX);
            let op = self.receive_op();
            return Some(Slot { plain_id: NOT_PLAIN, cookie, buffers, bind: None, len, op, suppress: false });
        }
        if !self.is_next(id) {
            self.halt(endpoint, Finding::OutOfOrder);
            return None;
        }
        self.slots.pop_front()
    }

    #[inline]
    fn is_next(&self, id: WorkId) -> bool {
        !self.halted && id == self.id(0) && !self.slots.is_empty()
    }

    #[cold]
    fn halt(&mut self, endpoint: &EndpointCore, finding: Finding) {
        if !std::mem::replace(&mut self.halted, true) {
            self.review_short_cuts();
            endpoint.report(self.epoch, finding);
        }
    }

    /// Has the connection ended, and leaves the work for the flush: a peer may use its buffers until the provider's
    /// endpoint has closed. Flushed work may even be posted again, if this was a refused connect.
    #[cold]
    fn note_failure(&mut self, endpoint: &Arc<EndpointCore>, id: WorkId, status: DtoStatus) {
        let finding = if status == DtoStatus::Flushed { Finding::Flushing } else { Finding::Failed };
        if self.shared.is_some() {
            let Some(slot) = self.take(endpoint, id) else { return };
            if status != DtoStatus::Flushed {
                self.failure.get_or_insert((slot.op, status));
            }
            self.failed_shared.push((slot, status));
            endpoint.report(self.epoch, finding);
        } else if status == DtoStatus::Flushed {
            self.halt(endpoint, finding);
        } else if self.is_next(id) {
            self.failure = Some((self.slots[0].op, status));
            self.halt(endpoint, finding);
        } else {
            self.halt(endpoint, Finding::OutOfOrder);
        }
    }

    #[inline]
    fn received(&mut self, endpoint: &Arc<EndpointCore>, slot: &mut Slot, done: &provider::Completion) {
        if done.immediate.is_some() {
            (slot.op, slot.len) = (Op::ReceiveImmediate, done.len);
        } else {
            slot.len = done.len;
            slot.buffers.filled(done.len);
        }
        if let (Some(key), Some(zone)) = (done.invalidated, &self.zone) {
            zone.invalidated(key);
        }
        if self.open.is_none() && !std::mem::replace(&mut self.saw_data, true) {
            endpoint.report(self.epoch, Finding::DataArrived);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, endpoint: Origin, mut slot: Slot, status: DtoStatus) -> Event {
        *if status == DtoStatus::Flushed { &mut self.counters.flushed } else { &mut self.counters.failed } += 1;
        slot.len = 0;
        slot.into_event(endpoint, &provider::Completion::new(WorkId::default(), Err(status)))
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
            deliver(self.fail(endpoint.header.origin(), slot, status));
        }
        self.attached = false;
    }
}

impl Slot {
    #[inline]
    fn into_event(self, endpoint: Origin, done: &provider::Completion) -> Event {
        let Self { cookie, buffers, bind, len, op, .. } = self;
        let &provider::Completion { result, immediate, invalidated, .. } = done;
        match bind {
            Some(bind) => {
                Event::Bound(BindCompletion { endpoint, window: bind.finish(result.is_ok()), cookie, result })
            }
            None => {
                let len = len as usize;
                Event::Completion(Completion { endpoint, cookie, op, result, len, immediate, invalidated, buffers })
            }
        }
    }
}
