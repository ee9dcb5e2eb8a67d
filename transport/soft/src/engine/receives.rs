//! Matching requests with receives, and refusing those that find none.
//!
//! A shared receive is claimed only for a request that has arrived. None is kept for a refused request, since its
//! sender may be stopped. So every waiting peer is told of a new receive, and those that come too late are refused again.

use dat_core::provider::{Rings, Side};
use dat_core::{Access, DtoStatus};

use super::inbound::Inbound;
use super::{Engine, Rnr, Step, broken};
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

    /// Discards the rest of the request that is arriving, and all after it until the peer sends them again.
    #[cold]
    pub(super) fn refuse(&mut self) {
        let (frame, done) = match self.inbound {
            Inbound::Held(frame) => (frame, 0),
            Inbound::Filling(frame, done) => (frame, done),
            Inbound::Idle | Inbound::Skipping(_) => return,
        };
        self.rnr = Rnr::OwesNotReady;
        self.rnr_needs_receive = frame.kind.takes_receive();
        self.is_plain = false;
        self.skip(frame.payload_len() as usize - done);
    }

    /// Asks for the refused request again, if it has a chance now.
    pub fn review_rnr(&mut self, rings: &Rings) {
        if self.rnr != Rnr::AwaitsReceive {
            return;
        }
        let is_ready = match &mut self.shared {
            _ if !self.rnr_needs_receive || rings.receives.has_work() => true,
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
    pub fn claim(&mut self, rings: &mut Rings) -> bool {
        rings.receives.has_work() || self.claim_shared(rings)
    }

    #[inline(never)]
    fn claim_shared(&mut self, rings: &mut Rings) -> bool {
        let Some(shared) = &mut self.shared else { return false };
        let receive = shared.queue.take((!shared.waiting).then_some(&shared.waiter));
        shared.waiting |= receive.is_none();
        receive.map(|receive| rings.take_shared(receive.slot, &receive.segments)).is_some()
    }

    /// Gives up the claimed receive, if it is a shared one. The caller restores it once it holds no lock.
    pub fn release_shared(&mut self, rings: &mut Rings) -> Option<(SharedQueue, Receive)> {
        let queue = self.shared.as_ref()?.queue.clone();
        let (slot, segments) = rings.return_shared()?;
        Some((queue, Receive { slot, segments: segments.into() }))
    }

    /// Counts a tick. Returns whether a request has held a shared receive since the last one, with no headway, while
    /// other connections have none.
    pub fn stalls_shared_queue(&mut self, rings: &Rings) -> bool {
        let Some(shared) = &self.shared else { return false };
        let filled = match self.inbound {
            Inbound::Filling(frame, done) if frame.kind.takes_receive() => done,
            _ => 0,
        };
        let now = rings.receives.has_work().then_some((self.executed, filled));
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
    pub fn check_receive(&mut self, rings: &mut Rings, len: u32) -> Step<()> {
        let ring = &rings.receives;
        let room = ring.entry(ring.done()).byte_len();
        let (status, cause) = if room < len {
            (DtoStatus::LocalLength, format!("a message of {len} bytes did not fit a receive of {room}"))
        } else if !self.keys.allows_local(ring.segments(ring.done()), Access::LOCAL_WRITE) {
            (DtoStatus::LocalProtection, format!("a receive failed: {}", DtoStatus::LocalProtection))
        } else {
            return Ok(());
        };
        rings.fail(Side::Receives, status);
        broken(cause, Some(DtoStatus::RemoteResponder))
    }
}
