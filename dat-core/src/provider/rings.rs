//! What a provider has while it holds an endpoint's lock: the two rings, and who is polling them.

use std::sync::Arc;

use super::ring::EntryFlags;
use super::{Ring, Segment, Side};
use crate::endpoint::{EndpointCore, Finding};
use crate::queue::QueueCore;
use crate::{DtoStatus, Op};

bitflags::bitflags! {
    /// Some of an endpoint's two rings.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Sides: u8 {
        const REQUESTS = 1;
        const RECEIVES = 1 << 1;
    }

    /// Every state that needs a step after a call into the provider, so that the usual case is one test.
    #[derive(Clone, Copy, Default)]
    pub(crate) struct Attention: u8 {
        /// An event queue may be armed, or may not be polling the endpoint, and so must be told of finished work.
        const UNATTENDED = 1;
        /// Work has failed, and the connection has yet to be ended.
        const FAILED = 1 << 1;
        /// A graceful disconnect awaits the last request.
        const DRAINING = 1 << 2;
    }
}

impl From<Side> for Sides {
    #[inline(always)]
    fn from(side: Side) -> Self {
        Self::from_bits_retain(1 << side as u8)
    }
}

/// An endpoint's two work queues.
///
/// The endpoint is either *polled*, by the consumer's calls on its event queues, or *armed*. While it is armed, only
/// the provider's thread can be counted on to move its work. The core tells a sleeping consumer of finished work when
/// the lock is released.
#[derive(Default)]
#[repr(C)]
pub struct Rings {
    /// Sends, writes, reads, atomics and binds.
    pub requests: Ring,
    /// Receives.
    pub receives: Ring,
    /// Whether a posted receive calls [`Qp::post_receives`](super::Qp::post_receives), as it does at first. A provider
    /// that looks at the ring when a message arrives needs that only while a message is waiting.
    pub wants_receives: bool,
    pub(crate) attention: Attention,
    /// The sides whose event queues poll this endpoint.
    pub(crate) listed: Sides,
    /// The polls since anything moved.
    pub(crate) idle: u32,
    pub(crate) queues: [Option<Arc<QueueCore>>; 2],
    pub(crate) receive_op: Op,
    /// Numbers the provider's endpoint, so that a report on an earlier one is ignored.
    pub(crate) epoch: u64,
    pub(crate) endpoint: Option<Arc<EndpointCore>>,
}

impl Rings {
    /// One of the two.
    #[inline(always)]
    pub fn side(&self, side: Side) -> &Ring {
        match side {
            Side::Requests => &self.requests,
            Side::Receives => &self.receives,
        }
    }

    /// One of the two.
    #[inline(always)]
    pub fn side_mut(&mut self, side: Side) -> &mut Ring {
        match side {
            Side::Requests => &mut self.requests,
            Side::Receives => &mut self.receives,
        }
    }

    /// The entry at [`done`](Ring::done), if there is one, has failed. Complete no more on that side: the core ends the
    /// connection, and flushes the rest.
    #[cold]
    pub fn fail(&mut self, side: Side, status: DtoStatus) {
        let ring = self.side_mut(side);
        if ring.has_work() && ring.failure.is_none() {
            ring.failure = Some(status);
            self.attention |= Attention::FAILED;
        }
    }

    /// Adds a receive that this endpoint has taken from its shared queue, where it has this slot.
    pub fn take_shared(&mut self, slot: u32, segments: &[Segment]) {
        self.receives.reserve(self.receives.len() + 1);
        self.receives.push(self.receive_op, segments, slot.into(), EntryFlags::SHARED);
    }

    /// Undoes [`take_shared`](Self::take_shared) for a receive that has neither finished nor failed.
    pub fn return_shared(&mut self) -> Option<(u32, Vec<Segment>)> {
        let ring = &mut self.receives;
        let newest = ring.posted().wrapping_sub(1);
        let is_unused = ring.has_work() && ring.failure.is_none();
        (is_unused && ring.entry(newest).flags.contains(EntryFlags::SHARED)).then(|| {
            let segments = ring.segments(newest).to_vec();
            (ring.pop().cookie as u32, segments)
        })
    }

    /// Whether finished work awaits the consumer.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.requests.has_events() | self.receives.has_events()
    }

    /// Whether anybody may be waiting for the unfinished requests. Nobody is for a few sends that have no event, so those
    /// are not worth a wake-up. When a disconnect begins to wait for them, the core calls [`Qp::arm`](super::Qp::arm).
    pub fn awaits_requests(&self) -> bool {
        /// More may be about to fill the ring.
        const FEW: u32 = 8;
        let ring = &self.requests;
        let unfinished = ring.posted().wrapping_sub(ring.done());
        let mut entries = (0..unfinished).map(|offset| ring.entry(ring.done().wrapping_add(offset)));
        self.attention.contains(Attention::DRAINING)
            || unfinished > FEW
            || entries.any(|entry| entry.wants_event() || entry.op != Op::Send)
    }

    /// How many polls in a row have found that nothing moved.
    #[inline(always)]
    pub fn idle_polls(&self) -> u32 {
        self.idle
    }

    /// Says that the endpoint is busy, so that its event queues poll it.
    #[inline(always)]
    pub fn keep_polling(&mut self) {
        self.idle = 0;
        if !self.listed.is_all() {
            Side::BOTH.into_iter().for_each(|side| self.list(side));
        }
    }

    /// Says that the provider's thread has had to serve the peer's reads, writes or atomics. For a while, a poll of any
    /// of the adapter's queues then makes [progress](super::Qp::progress) on this endpoint too.
    pub fn share_with_all_polls(&self) {
        if let Some(endpoint) = &self.endpoint {
            endpoint.header.adapter.responders.add(endpoint.path);
        }
    }

    /// Whether the consumer's polls of that side's event queue reach this endpoint, and nobody sleeps on that queue.
    /// When that ends, the core calls [`Qp::arm`](super::Qp::arm).
    #[inline]
    pub fn is_polled(&self, side: Side) -> bool {
        self.queues[side as usize].as_ref().is_none_or(|queue| self.listed.contains(side.into()) && !queue.is_armed())
    }

    /// The sides that share this one's event queue.
    pub(crate) fn sharing_queue_with(&self, side: Side) -> Sides {
        match &self.queues {
            [Some(requests), Some(receives)] if Arc::ptr_eq(requests, receives) => Sides::all(),
            _ => side.into(),
        }
    }

    #[cold]
    fn list(&mut self, side: Side) {
        if !self.listed.contains(side.into()) {
            self.listed |= self.sharing_queue_with(side);
            self.queues[side as usize].iter().for_each(|queue| queue.add_to_polled(self.side(side).base));
        }
    }

    /// Follows each call into the provider. The caller is about to look for the events of the `polled` sides.
    #[inline(always)]
    pub(crate) fn settle(&mut self, polled: Sides) {
        if !self.attention.is_empty() {
            self.attend(polled);
        }
    }

    #[inline(never)]
    fn attend(&mut self, polled: Sides) {
        self.report_if_ended();
        if self.has_events() || self.listed.is_all() {
            self.announce(polled);
        }
    }

    #[inline(never)]
    fn announce(&mut self, polled: Sides) {
        for side in Side::BOTH {
            if self.side(side).has_events() {
                self.list(side);
                if let Some(queue) = self.queues[side as usize].as_ref().filter(|_| !polled.contains(side.into())) {
                    queue.notify_if_armed();
                }
            }
        }
        let is_attended = Side::BOTH.into_iter().all(|side| self.is_polled(side));
        self.attention.set(Attention::UNATTENDED, !is_attended);
    }

    #[inline(always)]
    pub(crate) fn report_if_ended(&mut self) {
        if self.attention.intersects(Attention::FAILED | Attention::DRAINING) {
            self.report_findings();
        }
    }

    #[cold]
    fn report_findings(&mut self) {
        if self.attention.contains(Attention::FAILED) {
            self.attention.remove(Attention::FAILED);
            self.report(Finding::Failed);
        }
        if self.attention.contains(Attention::DRAINING) && !self.requests.has_work() {
            self.attention.remove(Attention::DRAINING);
            self.report(Finding::Drained);
        }
    }

    #[cold]
    pub(crate) fn report(&self, finding: Finding) {
        self.endpoint.iter().for_each(|endpoint| endpoint.report(self.epoch, finding));
    }
}
