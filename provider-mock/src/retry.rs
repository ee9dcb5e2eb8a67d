//! When an unanswered connection message is sent again, and when its sender gives up.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);

/// Pauses double up to a quarter of the dead-peer time. Silence is the sum of the pauses, not the time on a clock, so
/// a process that was stopped for a while does not give up on waking.
#[derive(Clone, Copy, Default)]
pub struct Retry {
    pause: Duration,
    silence: Duration,
}

impl Retry {
    /// How long to wait for an answer to the next try, or `None` if the peer has been silent for too long.
    pub fn next_pause(&mut self, dead_peer_time: Duration) -> Option<Duration> {
        let longest = (dead_peer_time / 4).max(Duration::from_millis(1));
        let left = dead_peer_time.max(longest).saturating_sub(self.silence);
        self.pause = self.pause.saturating_mul(2).max(FIRST_PAUSE).min(longest);
        let pause = self.pause.min(left);
        self.silence += pause;
        (!pause.is_zero()).then_some(pause)
    }

    /// The peer is alive, and asks for more time.
    pub fn heard(&mut self) {
        self.silence = Duration::ZERO;
    }
}
