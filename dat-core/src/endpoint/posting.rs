//! How a list gets from the consumer to the provider. On a connected endpoint that takes one lock of the core's, and
//! allocates nothing.

use std::sync::Arc;

use super::work_queue::{Report, Slot, WorkQueue};
use super::{Control, EndpointCore, EpState, Side};
use crate::error::at_most;
use crate::provider::{Ep, ListResult, RecvEntry, Segment, SendEntry, post_each};
use crate::queue::QueueCore;
use crate::{Abilities, Attributes, Buffers, DtoStatus, Error, PostFlags, Result, Streams, Work};

/// What the core keeps of an entry until its completion.
pub(super) struct Owned {
    pub cookie: u64,
    pub buffers: Buffers,
}

/// A request or a receive.
pub(super) trait Entry: Copy {
    const SIDE: Side;

    fn segments(&self) -> &[Segment];

    /// Checks it, and gives it its id. `ahead` entries of its list are not in the queue yet.
    fn admit(&mut self, queue: &WorkQueue, ahead: usize, attributes: &Attributes) -> Result<()>;

    /// # Safety
    ///
    /// As for [`Ep::post`].
    unsafe fn hand_over(list: &[Self], provider: &dyn Ep) -> ListResult;

    fn slot(&self, queue: &WorkQueue, owned: Owned) -> Slot;

    fn is_injected(&self) -> bool {
        false
    }
}

impl Entry for RecvEntry<'_> {
    const SIDE: Side = Side::Receives;

    fn segments(&self) -> &[Segment] {
        self.segments
    }

    #[inline(always)]
    fn admit(&mut self, queue: &WorkQueue, ahead: usize, _: &Attributes) -> Result<()> {
        queue.admit(ahead, self.segments.len()).map(|id| self.id = id)
    }

    #[inline(always)]
    unsafe fn hand_over(list: &[Self], provider: &dyn Ep) -> ListResult {
        // SAFETY: the caller's promise.
        unsafe { provider.post_recv_list(list) }
    }

    #[inline(always)]
    fn slot(&self, queue: &WorkQueue, Owned { cookie, buffers }: Owned) -> Slot {
        Slot { cookie, buffers, len: 0, op: queue.receive_op(), report: Report::Always }
    }
}

impl Entry for SendEntry<'_> {
    const SIDE: Side = Side::Requests;

    fn segments(&self) -> &[Segment] {
        self.segments
    }

    #[inline(always)]
    fn admit(&mut self, queue: &WorkQueue, ahead: usize, attributes: &Attributes) -> Result<()> {
        self.id = queue.admit(ahead, self.segments.len())?;
        // A C consumer's count may be wrong, so the segments are read only now.
        let len = Segment::total(self.segments);
        self.len = len as u32;
        check_request(self.work, self.segments, len, queue, attributes)
    }

    #[inline(always)]
    unsafe fn hand_over(list: &[Self], provider: &dyn Ep) -> ListResult {
        // SAFETY: the caller's promise.
        unsafe { provider.post_list(list) }
    }

    #[inline(always)]
    fn slot(&self, _: &WorkQueue, Owned { cookie, buffers }: Owned) -> Slot {
        Slot { cookie, buffers, len: self.len, op: self.op, report: Report::of(self.flags) }
    }

    fn is_injected(&self) -> bool {
        self.flags.contains(PostFlags::INJECTED)
    }
}

#[inline(always)]
fn check_request(
    work: &Work,
    segments: &[Segment],
    len: u64,
    queue: &WorkQueue,
    attributes: &Attributes,
) -> Result<()> {
    at_most("the message", len, attributes.limits.max_message)?;
    if queue.datagram != matches!(work, Work::SendTo(_)) {
        return Err(Error::invalid("work", "datagram endpoints take `SendTo` alone, and reliable ones all else"));
    }
    if matches!(work, Work::Send | Work::Write(_)) {
        Ok(())
    } else {
        check_rarer_request(work, segments, len, queue, attributes)
    }
}

#[inline(never)]
fn check_rarer_request(
    work: &Work,
    segments: &[Segment],
    len: u64,
    queue: &WorkQueue,
    attributes: &Attributes,
) -> Result<()> {
    match work {
        Work::Send | Work::Write(_) => Ok(()),
        Work::SendTo(_) => at_most("the datagram", len, attributes.limits.mtu),
        Work::SendWithInvalidate(_) => attributes.require(Abilities::WINDOWS, "sends that invalidate"),
        Work::WriteWithImmediate(..) => attributes.require(Abilities::IMMEDIATE, "immediate data"),
        Work::Read(_) | Work::FetchAdd(..) | Work::CompareSwap { .. } if !queue.may_read => {
            Err(Error::TooLarge { what: "the number of reads in flight", size: 1, limit: 0 })
        }
        Work::Read(_) => {
            at_most("the segment count of a read", segments.len() as u64, attributes.limits.max_read_segments)
        }
        Work::FetchAdd(at, _) | Work::CompareSwap { at, .. } => {
            attributes.require(Abilities::ATOMICS, "atomics")?;
            if segments.len() != 1 || len != 8 {
                return Err(Error::invalid("buffers", "an atomic needs one buffer of 8 bytes"));
            }
            if !at.address.is_multiple_of(8) {
                return Err(Error::invalid("remote address", "an atomic needs a multiple of 8"));
            }
            Ok(())
        }
    }
}

/// How many of `len` entries were queued.
#[inline(always)]
fn queued(result: &ListResult, len: usize) -> usize {
    result.as_ref().map_or_else(|(index, _)| len.min(*index), |()| len)
}

impl WorkQueue {
    /// Checks a list, has `hand_over` give it to the provider, and queues a slot for each entry that was taken.
    #[inline(always)]
    fn post<E: Entry>(
        &mut self,
        list: &mut [E],
        attributes: &Attributes,
        hand_over: impl FnOnce(&Self, &[E]) -> ListResult,
        mut own: impl FnMut(usize) -> Owned,
    ) -> ListResult {
        let (mut admitted, mut refusal) = (0, None);
        // An iterator's fold would not be inlined, and a list of one would then pay for a loop.
        while let Some(entry) = list.get_mut(admitted) {
            if let Err(why) = entry.admit(self, admitted, attributes) {
                refusal = Some((admitted, why));
                break;
            }
            admitted += 1;
        }
        let mut list = &list[..admitted];
        if !list.is_empty()
            && let Err((index, why)) = hand_over(self, list)
        {
            (list, refusal) = (&list[..index.min(admitted)], Some((index, why)));
        }
        for (index, entry) in list.iter().enumerate() {
            self.push(entry.slot(self, own(index)));
        }
        refusal.map_or(Ok(()), Err)
    }
}

impl EndpointCore {
    /// Posts up to [`MAX_LIST`](crate::provider::MAX_LIST) entries. `own` is called for each that is queued, once its
    /// segments have been read for the last time.
    ///
    /// # Safety
    ///
    /// As for [`Ep::post`].
    #[inline(always)]
    pub(super) unsafe fn post<E: Entry>(
        self: &Arc<Self>,
        list: &mut [E],
        mut own: impl FnMut(usize) -> Owned,
    ) -> ListResult {
        let mut queue = self.work_queue(E::SIDE).lock();
        if !queue.is_open_to(list.len()) {
            drop(queue);
            // SAFETY: the caller's promise.
            return unsafe { self.post_under_control(list, &mut own) };
        }
        // SAFETY: the caller's promise, and a queue that is open has a provider.
        let hand_over =
            |queue: &WorkQueue, list: &[E]| unsafe { E::hand_over(list, queue.provider().unwrap_unchecked()) };
        if let Err(refusal) = queue.post(list, self.header.adapter.attributes(), hand_over, own) {
            drop(queue);
            return self.header.adapter.settled(Err(refusal));
        }
        drop(queue);
        self.header.adapter.dispatch();
        Ok(())
    }

    /// Handles a queue with too little room, and every state but connected. Those need locks that come before the work
    /// queue's.
    ///
    /// # Safety
    ///
    /// As for [`Ep::post`].
    #[cold]
    #[inline(never)]
    unsafe fn post_under_control<E: Entry>(
        self: &Arc<Self>,
        list: &mut [E],
        own: &mut dyn FnMut(usize) -> Owned,
    ) -> ListResult {
        self.header.adapter.dispatch();
        let posted = self.control(|control| {
            if E::SIDE == Side::Receives && control.parts.shared.is_some() {
                return Err(Error::ReceivesAreShared);
            }
            if E::SIDE == Side::Requests {
                self.check_takes_requests(control, list.iter().any(E::is_injected))?;
            }
            let events = control.parts.queue(E::SIDE).ok_or(Error::NeedsQueue(Streams::COMPLETIONS))?;
            if control.state == EpState::Disconnected {
                return Ok(post_each(list.iter().enumerate(), |(index, entry)| {
                    events.post_with(|| {
                        let mut queue = self.work_queue(E::SIDE).lock();
                        let slot = entry.slot(&queue, own(index));
                        queue.counters.work[slot.op as usize].posted += 1;
                        queue.fail(self.header.origin(), slot, DtoStatus::Flushed)
                    })
                }));
            }
            // One who injects is told to repeat the call, and so may never poll.
            if list.iter().any(E::is_injected) {
                events.reap()
            } else {
                self.reap_unreported(E::SIDE, events)
            }
            let Control { transport, early_receives, .. } = control;
            let hand_over = |queue: &WorkQueue, list: &[E]| {
                // SAFETY: the caller's promise.
                let taken = transport.as_ref().map_or(Ok(()), |it| unsafe { E::hand_over(list, &*it.provider) });
                if E::SIDE == Side::Receives && queue.provider().is_none() {
                    early_receives.extend(list[..queued(&taken, list.len())].iter().map(|it| it.segments().into()));
                }
                taken
            };
            Ok(self.work_queue(E::SIDE).lock().post(list, self.header.adapter.attributes(), hand_over, own))
        });
        posted.map_err(|why| (0, why))?
    }

    /// Finished work that has no event gives the consumer no reason to harvest.
    pub(super) fn reap_unreported(&self, side: Side, events: &QueueCore) {
        if self.work_queue(side).lock().slots.front().is_some_and(|slot| slot.report != Report::Always) {
            events.reap();
        }
    }

    pub(super) fn takes_requests(&self, control: &Control) -> bool {
        match control.state {
            EpState::Connected => true,
            // The consumer has a message from the peer, so it may answer while the connection event is on its way.
            EpState::ActivePending | EpState::CompletionPending => self.work_queue(Side::Receives).lock().saw_data,
            _ => false,
        }
    }

    fn check_takes_requests(self: &Arc<Self>, control: &mut Control, is_injected: bool) -> Result<()> {
        match control.state {
            // Nothing would tell of an injected message's flush.
            EpState::Disconnected if !is_injected => Ok(()),
            EpState::Unconnected if control.parts.shape.datagram => {
                self.ensure_transport(control)?;
                self.make_ready(control);
                Ok(())
            }
            _ if self.takes_requests(control) => Ok(()),
            state => Err(Error::WrongState { call: "post a request", state }),
        }
    }
}
