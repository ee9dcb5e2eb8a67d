//! When a peer that shows no sign of life is taken for dead.

use std::time::Duration;

use crate::Down;

/// A silent peer is pinged this many times in the dead-peer time.
const PINGS_PER_DEAD_PEER_TIME: u32 = 8;
/// Silence is noticed up to two ticks late, which leaves one ping's time to spare.
const FATAL_PING: u32 = 5;
/// Ticks also find a killed peer whose socket stays open, and a stalled message that holds a shared receive.
const LONGEST_TICK: Duration = Duration::from_secs(1);
const SHORTEST_TICK: Duration = Duration::from_millis(1);

/// Counts the ticks in which a peer was silent. They are counted, not timed, so a process that was itself suspended
/// does not blame its peers.
#[derive(Clone, Copy, Debug)]
pub struct Liveness {
    dead_peer_time: Duration,
    ticks_per_ping: u32,
    silent_ticks: u64,
}

impl Liveness {
    /// Starts with a peer that has just been heard.
    pub fn new(dead_peer_time: Duration) -> Self {
        let ticks = (dead_peer_time / PINGS_PER_DEAD_PEER_TIME).as_nanos().div_ceil(LONGEST_TICK.as_nanos());
        Self { dead_peer_time, ticks_per_ping: ticks.clamp(1, u32::MAX.into()) as u32, silent_ticks: 0 }
    }

    /// How often [`tick`](Self::tick) must be called.
    pub fn tick_period(&self) -> Duration {
        (self.dead_peer_time / PINGS_PER_DEAD_PEER_TIME / self.ticks_per_ping).clamp(SHORTEST_TICK, LONGEST_TICK)
    }

    /// Counts a tick. Returns whether to ask the peer for a sign of life, or that it is dead.
    pub fn tick(&mut self, heard: bool) -> Result<bool, Down> {
        self.silent_ticks = if heard { 0 } else { self.silent_ticks + 1 };
        let ticks_per_ping = u64::from(self.ticks_per_ping);
        if self.silent_ticks < u64::from(FATAL_PING) * ticks_per_ping {
            return Ok(!heard && self.silent_ticks.is_multiple_of(ticks_per_ping));
        }
        let cause = format!(
            "the peer is suspended or cannot be reached, and has stopped answering; the dead-peer time is {:?}",
            self.dead_peer_time
        );
        Err(Down::Silent(cause.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_peer_is_pinged_four_times_and_given_up_within_the_dead_peer_time() {
        for time in [80, 2_000, 8_001, 30_000, 3_600_000].map(Duration::from_millis) {
            let mut liveness = Liveness::new(time);
            assert_eq!((liveness.tick(false).is_ok(), liveness.tick(true)), (true, Ok(false)));
            let pings: Vec<bool> = std::iter::from_fn(|| liveness.tick(false).ok()).collect();
            assert_eq!(pings.iter().filter(|ping| **ping).count(), 4);
            let silence = liveness.tick_period() * (pings.len() as u32 + 1);
            assert!(silence > time / 2 && silence + 2 * liveness.tick_period() < time, "{silence:?} of {time:?}");
        }
    }

    #[test]
    fn any_dead_peer_time_has_a_usable_tick() {
        let periods = [Duration::ZERO, Duration::MAX].map(|time| Liveness::new(time).tick_period());
        assert_eq!(periods, [SHORTEST_TICK, LONGEST_TICK]);
    }
}
