//! What an endpoint's lock covers: its rings, the provider's queue pair, and all that a post or an event needs.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::EndpointCore;
use super::config::Parts;
use crate::memory::{PendingBind, ZoneCore};
use crate::provider::{Attention, Completion, Qp, Rings, Side, Sides, WorkId};
use crate::shared_recv::SharedCore;
use crate::sync::BiasedGuard;
use crate::{Buffer, Buffers, Counters, DtoStatus, EndpointShape, Op, Result};

/// What the data path finds out about the connection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Finding {
    Failed,
    OutOfOrder,
    Refused,
    /// The device has begun to flush by itself, and the provider should soon say why.
    Flushing,
    DataArrived,
    Drained,
}

/// Stands in while there is no provider's endpoint. Receives wait in the ring for one.
struct NoQp;

impl Qp for NoQp {
    fn post_requests(&mut self, _: &mut Rings) -> Result<(), Box<crate::Error>> {
        Ok(())
    }
}

#[repr(C)]
pub(crate) struct DataPath {
    pub qp: Box<dyn Qp>,
    pub rings: Rings,
    pub(super) shape: EndpointShape,
    pub(super) max_message: u32,
    /// Whether the connection is established, or the consumer has had a message on it.
    pub(super) is_confirmed: bool,
    /// The sides on which the device has flushed, failed or skipped work. Only the core's flush ends the rest.
    halted: Sides,
    pub(super) counters: Counters,
    /// One for each entry that is a bind.
    pub(super) binds: VecDeque<PendingBind>,
    pub(super) zone: Option<Arc<ZoneCore>>,
    pub(super) shared: Option<Arc<SharedCore>>,
    /// The buffers of flushed work that a provider's endpoint has not let go of.
    pub(super) withheld: Vec<ManuallyDrop<Buffers>>,
    /// Those of injected messages that have ended, for later ones.
    pub(super) inject_buffers: Vec<Buffer>,
    /// The injected messages that have been flushed, until the connection's last event tells of them.
    pub(super) flushed_injects: usize,
}

impl Default for DataPath {
    fn default() -> Self {
        Self {
            qp: Box::new(NoQp),
            rings: Rings::default(),
            shape: EndpointShape::default(),
            max_message: 0,
            is_confirmed: false,
            halted: Sides::empty(),
            counters: Counters::default(),
            binds: VecDeque::new(),
            zone: None,
            shared: None,
            withheld: Vec::new(),
            inject_buffers: Vec::new(),
            flushed_injects: 0,
        }
    }
}

/// A provider's queue pair, and where its work completes.
pub(super) struct Installation {
    pub qp: Box<dyn Qp>,
    pub epoch: u64,
    pub bases: [WorkId; 2],
    /// Whether its work ends through completion queues, which need not be told of it.
    pub has_evd: bool,
}

impl DataPath {
    /// Takes new parts and a new queue pair, or none, and keeps the posted receives for it. Returns the old queue pair,
    /// to be dropped once the lock is released.
    pub(super) fn install(
        &mut self,
        endpoint: &Arc<EndpointCore>,
        parts: &Parts,
        new: Option<Installation>,
    ) -> Box<dyn Qp> {
        let rings = &mut self.rings;
        for side in Side::BOTH {
            rings.queues[side as usize] = parts.queue(side).filter(|_| new.is_some()).cloned();
            let ring = rings.side_mut(side);
            ring.base = new.as_ref().map(|new| new.bases[side as usize]).unwrap_or_default();
            ring.open_depth = 0;
            ring.failure = None;
            ring.set_started(ring.done());
        }
        rings.epoch = new.as_ref().map_or(0, |new| new.epoch);
        rings.endpoint = Some(endpoint.clone());
        rings.receive_op = if parts.shape.datagram { Op::DatagramReceive } else { Op::Receive };
        let has_evd = new.as_ref().is_some_and(|new| new.has_evd);
        rings.attention = if has_evd { Attention::empty() } else { Attention::UNATTENDED };
        rings.listed = if has_evd { Sides::all() } else { Sides::empty() };
        rings.wants_receives = true;
        self.shape = parts.shape;
        self.max_message = endpoint.header.adapter.limits().max_message;
        self.is_confirmed = false;
        self.halted = Sides::empty();
        self.zone = parts.zone.as_deref().cloned();
        self.shared = parts.shared.as_deref().cloned();
        self.inject_buffers.drain(..).for_each(Buffer::release_later);
        std::mem::replace(&mut self.qp, new.map_or_else(|| Box::new(NoQp) as _, |new| new.qp))
    }

    pub(super) fn depth(&self, side: Side) -> u32 {
        match side {
            Side::Requests => self.shape.max_requests,
            Side::Receives => self.shape.max_receives,
        }
    }

    /// Lets posts on one side do without the control lock, as far as its ring has grown.
    pub(super) fn open(&mut self, side: Side) {
        let is_usable = self.rings.queues[side as usize].is_some() && (side == Side::Requests || self.shared.is_none());
        let depth = if is_usable { self.depth(side) } else { 0 };
        let ring = self.rings.side_mut(side);
        ring.open_depth = depth.min(ring.capacity());
    }

    /// Has the provider start what is posted on one side.
    #[inline(always)]
    pub(super) fn ring_doorbell(&mut self, side: Side) -> Result<(), Box<crate::Error>> {
        let started = match side {
            Side::Requests => self.qp.post_requests(&mut self.rings),
            Side::Receives if self.rings.wants_receives => self.qp.post_receives(&mut self.rings),
            Side::Receives => return Ok(()),
        };
        self.rings.settle(Sides::empty());
        started
    }

    /// Has the provider move what it can, for a poll that will then take the events of the `polled` sides.
    #[inline(always)]
    pub fn progress(&mut self, polled: Sides) {
        self.rings.idle = self.rings.idle.saturating_add(1);
        self.qp.progress(&mut self.rings);
        self.rings.settle(polled);
    }

    /// Tells the provider that the queue of the `polled` sides no longer polls the endpoint, or is armed.
    pub fn arm(&mut self, polled: Sides) {
        self.rings.attention |= Attention::UNATTENDED;
        self.qp.arm(&mut self.rings);
        self.rings.settle(polled);
    }

    /// Moves a ring's `done` for a device's completion.
    #[inline(always)]
    pub fn take_completion(&mut self, completion: Completion) {
        // With the side a constant, its ring lies at a fixed place.
        match completion.id.side() {
            Side::Requests => self.take_completion_on(Side::Requests, completion),
            Side::Receives => self.take_completion_on(Side::Receives, completion),
        }
    }

    #[inline(always)]
    fn take_completion_on(&mut self, side: Side, completion: Completion) {
        let ring = self.rings.side_mut(side);
        let ahead = completion.id.number().wrapping_sub(ring.done()) & WorkId::NUMBER_MASK;
        let is_plain = completion.result.is_ok() && completion.immediate.is_none() && completion.invalidated.is_none();
        let is_posted = ahead < ring.posted().wrapping_sub(ring.done()) && ring.base == completion.id.ring();
        // A copy that is made here keeps the other arms from putting the completion in memory.
        let copy = || Completion { id: completion.id, ..completion };
        match side {
            _ if !is_plain || !is_posted || !self.halted.is_empty() => self.take_unusual_completion(&copy()),
            Side::Requests => ring.set_done(ring.done().wrapping_add(ahead + 1)),
            Side::Receives if ahead == 0 && self.shared.is_none() => ring.complete_receive(completion.len),
            Side::Receives => self.take_unusual_completion(&copy()),
        }
    }

    /// A failure has the connection ended, and leaves the work for the flush: a peer may use its buffers until the
    /// provider's endpoint has closed. Flushed work may even be posted again, if this was a refused connect.
    #[cold]
    #[inline(never)]
    fn take_unusual_completion(&mut self, completion: &Completion) {
        let Completion { id, result, len, immediate, invalidated } = *completion;
        let side = id.side();
        if self.rings.queues[side as usize].is_none() || self.rings.side(side).base != id.ring() {
            return;
        }
        let is_shared = side == Side::Receives && self.shared.is_some();
        if is_shared {
            self.rings.take_shared(id.number(), &[]);
        }
        if self.halted.contains(side.into()) {
            return;
        }
        let ring = self.rings.side_mut(side);
        let ahead = if is_shared { 0 } else { id.number().wrapping_sub(ring.done()) & WorkId::NUMBER_MASK };
        let is_in_order = ahead < ring.posted().wrapping_sub(ring.done()) && (side == Side::Requests || ahead == 0);
        if result == Err(DtoStatus::Flushed) || !is_in_order {
            self.halted |= side.into();
            return self.rings.report(if result == Err(DtoStatus::Flushed) {
                Finding::Flushing
            } else {
                Finding::OutOfOrder
            });
        }
        ring.set_done(ring.done().wrapping_add(ahead));
        match (result, side, immediate, invalidated) {
            (Err(status), ..) => {
                self.halted |= side.into();
                self.rings.fail(side, status);
            }
            (Ok(()), Side::Requests, ..) => ring.complete(),
            (Ok(()), Side::Receives, Some(immediate), _) => ring.complete_immediate(len, immediate),
            (Ok(()), Side::Receives, None, Some(key)) => ring.complete_invalidating(len, key),
            (Ok(()), Side::Receives, None, None) => ring.complete_receive(len),
        }
    }

    /// The first operation on this connection that failed by itself.
    pub(super) fn failure(&self) -> Option<(Op, DtoStatus)> {
        Side::BOTH.into_iter().find_map(|side| {
            let ring = self.rings.side(side);
            ring.failure.map(|status| (ring.entry(ring.done()).op(), status))
        })
    }

    #[inline(always)]
    pub fn has_events(&self, sides: Sides) -> bool {
        Side::BOTH.into_iter().any(|side| self.rings.side(side).has_events() && sides.contains(side.into()))
    }

    /// Releases the lock, and runs what was deferred under it, for a caller that does not keep the adapter alive.
    #[cold]
    #[inline(never)]
    pub fn dispatch(path: BiasedGuard<'_, Self>) {
        let adapter = path.rings.endpoint.as_ref().map(|endpoint| endpoint.header.adapter.clone());
        drop(path);
        adapter.inspect(|adapter| adapter.dispatch());
    }
}
