//! How much a path keeps in flight. Rails take pieces as their windows allow, which spreads a batch by their speeds.

use std::time::Duration;

/// A window holds what the path moves in this time and two round trips. A small batch waits behind no more than that.
const WINDOW_TIME: f64 = 0.002;
const SMALLEST_WINDOW: usize = 256 << 10;
const LARGEST_WINDOW: usize = 32 << 20;
const LONGEST_PIECE: usize = 1 << 20;
/// The busy time that the speed is measured over, in seconds.
const MEMORY: f64 = 0.02;
/// A rail that has answered nothing for this long, while another has, is taken to be dead.
const STALL_TIME: Duration = Duration::from_millis(400);
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(super) struct Pace {
    bytes: f64,
    seconds: f64,
    /// The shortest time that a piece has taken.
    round_trip: Option<Duration>,
    /// The rails in a row that stalled before their first piece had ended. The path may only be slow.
    pub stalls: u32,
}

impl Pace {
    /// In bytes per second.
    pub fn speed(&self) -> f64 {
        if self.seconds > 0.0 { self.bytes / self.seconds } else { 0.0 }
    }

    /// `busy` is the time since the piece was posted, or since the one before it ended if that is less.
    pub fn note_piece(&mut self, bytes: usize, busy: Duration, latency: Duration) {
        let kept = if self.seconds > MEMORY { 0.5 } else { 1.0 };
        (self.bytes, self.seconds) = (self.bytes * kept + bytes as f64, self.seconds * kept + busy.as_secs_f64());
        (self.round_trip, self.stalls) = (Some(self.round_trip.map_or(latency, |least| least.min(latency))), 0);
    }

    pub fn window(&self) -> usize {
        let time = WINDOW_TIME + 2.0 * self.round_trip.unwrap_or_default().as_secs_f64();
        ((self.speed() * time) as usize).clamp(SMALLEST_WINDOW, LARGEST_WINDOW)
    }

    pub fn piece_len(&self) -> usize {
        1 << (self.window() / 4).min(LONGEST_PIECE).ilog2()
    }

    /// How long a rail may be silent, whose oldest piece has this many bytes.
    pub fn stall_time(&self, bytes: Option<usize>) -> Duration {
        let Some(bytes) = bytes else { return STALL_TIME };
        // Small pieces measure the round trip, not the speed, so a long one is not held to what they showed.
        let expected = Duration::try_from_secs_f64((bytes as f64).min(self.bytes) / self.speed()).unwrap_or_default();
        (STALL_TIME * (1 << self.stalls.min(MOST_DOUBLINGS))).max(4 * expected)
    }
}
