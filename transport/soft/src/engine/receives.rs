//! Matching requests with receives, and refusing those that find none.
//!
//! A shared receive is claimed only for a request that has arrived. None is kept for a refused request, since its
//! sender may be stopped. So every waiting peer is told of a new receive, and those that come too late are refused again.

use dat_core::provider::{Completion, Segment};
use dat_core::{Access, DtoStatus};

use super::inbound::Inbound;
use super::{Engine, Poll, RECEIVES, Rnr, Step, broken};
use crate::Link;
use crate::shared_queue::{Receive, SharedQueue};

impl Engine {
    /// Whether a receive would let something go on.
    #[inline]
    pub fn wants_receive(&self) -> bool {
        self.is_holding() || matches!(self.rnr, Rnr::OwesNotReady | Rnr::AwaitsReceive)
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        matches!(self.inbound, Inbound::Held(_))
    }

    #[inline]
    pub(super) fn must_refuse<L: Link>(&self, link: &mut L) -> bool {
        self.is_holding() && (!self.requests.is_empty() || !link.can_hold())
    }

    /// Discards the rest of the request that is arriving, and all after it until the peer sends them again.
    #[cold]
    pub(super) fn refuse(&mut self) {
        let (frame, done) = match self.inbound {
            Inbound::Held(frame) => (frame, 0),
            Inbound::Filling(frame, done) => (frame, done),
            Inbound::Idle | Inbound::Skipping(_) => return,
        };
        (self.rnr, self.rnr_needs_receive) = (Rnr::OwesNotReady, frame.kind.takes_receive());
        self.skip(frame.payload_len() as usize - done);
    }

    /// Asks for the refused request again, if it has a chance now.
    pub fn review_rnr(&mut self) {
        if self.rnr != Rnr::AwaitsReceive {
            return;
        }
        let is_ready = match &mut self.shared {
            _ if !self.rnr_needs_receive || !self.receives.is_empty() => true,
            None => false,
            Some(shared) => {
                let has_receive = shared.queue.has_receive((!shared.waiting).then_some(&shared.waiter));
                shared.waiting |= !has_receive;
                has_receive
            }
        };
        if is_ready {
            self.rnr = Rnr::OwesReady;
        }
    }

    /// Whether there is a receive for the next message. It takes one from the shared queue if need be.
    #[inline(always)]
    pub fn claim(&mut self) -> bool {
        !self.receives.is_empty() || self.claim_shared()
    }

    #[inline(never)]
    fn claim_shared(&mut self) -> bool {
        let Some(shared) = &mut self.shared else { return false };
        let receive = shared.queue.take((!shared.waiting).then_some(&shared.waiter));
        shared.waiting |= receive.is_none();
        receive.map(|it| self.receives.push_back(Receive { id: shared.base.with_slot(it.id.0 as u32), ..it })).is_some()
    }

    /// Gives up the claimed receive, if it is a shared one. The caller restores it once it holds no lock.
    pub fn release_shared(&mut self) -> Option<(SharedQueue, Receive)> {
        let queue = self.shared.as_ref()?.queue.clone();
        Some((queue, self.receives.pop_front()?))
    }

    /// Counts a tick. Returns whether a request has held a shared receive since the last one, with no headway, while
    /// other connections have none.
    pub fn stalls_shared_queue(&mut self) -> bool {
        let Some(shared) = &self.shared else { return false };
        let filled = match self.inbound {
            Inbound::Filling(frame, done) if frame.kind.takes_receive() => done,
            _ => 0,
        };
        let now = (!self.receives.is_empty()).then_some((self.executed, filled));
        std::mem::replace(&mut self.at_last_tick, now) == now && now.is_some() && shared.queue.is_wanted()
    }

    /// Refuses a request that waits in the link for a shared receive, and returns whether there was one. If its sender
    /// has stopped half-way, it would take the next receive only to stall, and so would each such request in turn.
    pub fn refuse_held(&mut self) -> bool {
        let is_held = self.shared.is_some() && self.is_holding();
        if is_held {
            self.refuse();
        }
        is_held
    }

    /// Refuses a stalled request, so that its receive can be [released](Self::release_shared).
    pub fn refuse_stalled(&mut self) {
        if matches!(self.inbound, Inbound::Filling(frame, _) if frame.kind.takes_receive()) {
            self.refuse();
        }
    }

    /// Checks that the claimed receive can take `len` bytes, and fails it if not.
    #[inline(always)]
    pub fn check_receive(&mut self, len: u32) -> Step<()> {
        let segments = &self.receives[0].segments;
        let room = Segment::total(segments);
        if room >= len.into() && self.keys.allows_local(segments, Access::LOCAL_WRITE) {
            return Ok(());
        }
        self.fail_receive(len, room)
    }

    #[cold]
    #[inline(never)]
    fn fail_receive(&mut self, len: u32, room: u64) -> Step<()> {
        let (status, cause) = if room < len.into() {
            (DtoStatus::LocalLength, format!("a message of {len} bytes did not fit a receive of {room}"))
        } else {
            (DtoStatus::LocalProtection, format!("a receive failed: {}", DtoStatus::LocalProtection))
        };
        self.complete_receive(&mut None, |completion| completion.result = Err(status));
        broken(cause, Some(DtoStatus::RemoteResponder))
    }

    #[inline(always)]
    pub fn complete_receive(&mut self, poll: &mut Option<&mut Poll<'_>>, describe: impl FnOnce(&mut Completion)) {
        let Some(receive) = self.receives.pop_front() else { return };
        let mut completion = Completion::new(receive.id, Ok(()));
        describe(&mut completion);
        self.report(RECEIVES, completion, poll);
    }
}
