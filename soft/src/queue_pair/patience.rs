//! When a polling requester stops counting on the peer's consumer.

use std::time::{Duration, Instant};

use crate::Link;
use crate::engine::Engine;

const POLLS_PER_LOOK: u32 = 8;

/// Decides when a requester stops waiting for the peer's consumer to poll, and wakes the peer's thread.
#[derive(Default)]
pub(super) struct Patience {
    /// The oldest unacknowledged request when the wait began.
    oldest: u32,
    polls: u32,
    since: Option<Instant>,
    /// Whether the last wait showed a consumer that is not spinning.
    polls_seldom: bool,
    /// The requests below this number have had their wake-up.
    pub urged: Option<u32>,
}

impl Patience {
    /// Counts a poll, and returns whether the peer should now be woken.
    #[inline]
    pub fn is_spent<L: Link>(&mut self, engine: &Engine) -> bool {
        let Some((oldest, newest)) = engine.awaited().filter(|(_, newest)| self.urged != Some(*newest)) else {
            return false;
        };
        if oldest != self.oldest {
            (self.oldest, self.polls, self.since) = (oldest, 0, None);
        }
        self.polls = self.polls.wrapping_add(1);
        // A spinning consumer should not be reading the clock when a quick answer comes.
        let looks = self.polls_seldom || self.polls.is_multiple_of(POLLS_PER_LOOK);
        let spent = L::PATIENCE.is_zero() || (looks && self.has_waited(L::PATIENCE, engine));
        if spent {
            (self.urged, self.polls, self.since) = (Some(newest), 0, None);
        }
        spent
    }

    #[cold]
    fn has_waited(&mut self, patience: Duration, engine: &Engine) -> bool {
        // The peer may be busy copying the oldest request, at no less than 4 bytes a nanosecond.
        let copying = Duration::from_nanos(engine.requests.front().map_or(0, |first| first.frame.len / 4).into());
        let now = Instant::now();
        let Some(since) = self.since else {
            self.since = Some(now);
            return false;
        };
        self.polls_seldom = now - since > patience * self.polls / POLLS_PER_LOOK;
        now - since >= patience + copying
    }
}
