//! When to send a message again, and when to give up.

use std::time::Duration;

/// Resends that may come before the original's first. Each uses up one of an original listener's ten replies.
const EARLY_RESENDS: u32 = 5;
/// The wait before anything has been measured.
const FIRST_GUESS: Duration = Duration::from_millis(25);
const SHORTEST_WAIT: Duration = Duration::from_millis(4);
const MOST_DOUBLINGS: u32 = 2;

/// The resend times of one kind of message, counted from its first send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// After the early resends, the message goes again at this time, at twice this time, and so on.
    pub base: Duration,
    /// The longest gap between two sends.
    pub longest_gap: Duration,
    /// When to stop.
    pub give_up: Duration,
}

impl Schedule {
    /// The wait after a send made `elapsed` after the first, when the timer has fired `timeouts` times.
    pub(super) fn wait(&self, elapsed: Duration, timeouts: u32, round_trip: Duration, jitter: f64) -> Duration {
        let early = round_trip * (1 << timeouts.min(EARLY_RESENDS));
        let wait = if timeouts < EARLY_RESENDS && elapsed + early < self.base {
            early
        } else {
            let mut mark = self.base.max(SHORTEST_WAIT);
            while mark <= elapsed {
                mark *= 2;
            }
            mark - elapsed
        };
        // Peers that lost their messages together must not come back together.
        let spread = wait.min(self.longest_gap).mul_f64(1.0 + jitter / 4.0);
        spread.min(self.give_up.saturating_sub(elapsed))
    }
}

/// How long an answer takes: a smoothed mean and deviation, as in TCP.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RoundTrip {
    mean_and_deviation: Option<(Duration, Duration)>,
    doublings: u32,
}

impl RoundTrip {
    /// Takes the time of an exchange in which nothing was resent. In any other, the answer could be to either copy.
    pub fn sample(&mut self, time: Duration) {
        self.doublings = 0;
        self.mean_and_deviation = Some(match self.mean_and_deviation {
            None => (time, time / 2),
            Some((mean, deviation)) => ((mean * 7 + time) / 8, (deviation * 3 + mean.abs_diff(time)) / 4),
        });
    }

    /// Lengthens the wait until the next sample, or a path slower than the estimate would never give one.
    pub fn back_off(&mut self) {
        self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
    }

    pub fn timeout(&self) -> Duration {
        let estimate = self.mean_and_deviation.map_or(FIRST_GUESS, |(mean, deviation)| mean + deviation * 4);
        estimate.max(SHORTEST_WAIT) * (1 << self.doublings)
    }
}
