//! When a polling requester stops counting on the peer's consumer.

use std::time::{Duration, Instant};

use dat_core::provider::{Ring, Rings};

use crate::Link;
use crate::engine::Engine;

/// A spinning consumer should not be reading the clock when a quick answer comes.
const POLLS_PER_LOOK: u32 = 32;
/// Sends that [nobody awaits](Rings::awaits_requests) still hold their buffers, so the peer is woken for them in the end.
/// A consumer that only had to wait for a processor has come by then.
const UNAWAITED_TIMEOUT: Duration = Duration::from_millis(10);

/// Decides when a requester stops waiting for the peer's consumer to poll, and wakes the peer's thread.
#[derive(Default)]
pub(super) struct AckTimer {
    /// The engine's headway at the last look.
    headway: u32,
    /// The polls that are to pass before the next look.
    blind_polls: u32,
    /// When a look first found no headway since the one before, and the polls since.
    wait: Option<(Instant, u32)>,
    /// Whether the last wait showed a consumer that is spinning.
    spins: bool,
}

impl AckTimer {
    /// Counts a poll, and returns whether it is time for a look.
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.blind_polls.checked_sub(1).map(|left| self.blind_polls = left).is_none()
    }

    /// Looks, and returns whether the peer should now be woken.
    pub fn is_spent<L: Link>(&mut self, engine: &mut Engine, rings: &Rings) -> bool {
        let ring = &rings.requests;
        let polls = if self.spins { POLLS_PER_LOOK } else { 1 };
        self.blind_polls = polls - 1;
        let awaits_reader = engine.awaits_reader::<L>(ring);
        if !awaits_reader && engine.awaited().is_none_or(|newest| engine.woken_through == Some(newest)) {
            return false;
        }
        let same = std::mem::replace(&mut self.headway, engine.headway()) == engine.headway();
        self.wait = self.wait.filter(|_| same);
        let is_awaited = || engine.is_blocked(ring) || rings.awaits_requests();
        let spent = L::ACK_TIMEOUT.is_zero() || (same && self.has_waited(L::ACK_TIMEOUT, polls, ring, is_awaited));
        if spent {
            (engine.woken_through, self.wait) = (engine.awaited(), None);
            engine.peer_is_absent |= awaits_reader;
        }
        spent
    }

    fn has_waited(&mut self, timeout: Duration, new_polls: u32, ring: &Ring, is_awaited: impl Fn() -> bool) -> bool {
        let now = Instant::now();
        let Some((since, polls)) = &mut self.wait else {
            self.wait = Some((now, 0));
            return false;
        };
        *polls = polls.saturating_add(new_polls);
        self.spins = now - *since < timeout * *polls / POLLS_PER_LOOK;
        // The peer may be busy copying the oldest request, at no less than 4 bytes a nanosecond.
        let copying = Duration::from_nanos((ring.entry(ring.done()).byte_len() / 4).into());
        now - *since >= timeout + copying && (now - *since >= UNAWAITED_TIMEOUT || is_awaited())
    }
}
