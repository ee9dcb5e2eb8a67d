//! How fast a path is, and so how much it keeps in flight.

use std::time::{Duration, Instant};

/// A window holds what the path moves in this time and two round trips. A short batch waits behind no more than that.
const WINDOW_TIME: f64 = 0.002;
const SMALLEST_WINDOW: u64 = 256 << 10;
const LARGEST_WINDOW: u64 = 32 << 20;
/// The busy time that the speed is measured over, in seconds.
const MEMORY: f64 = 0.02;
/// A measurement is out of date after 20 times as long as a probe takes, within these limits.
const SHORTEST_LIFETIME: Duration = Duration::from_millis(200);
const LONGEST_LIFETIME: Duration = Duration::from_secs(1);
/// A piece that is shorter than this, and had its path to itself, shows the round trip and not the speed.
const SHORTEST_SAMPLE: u64 = 16 << 10;
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub(super) struct Pace {
    bytes: f64,
    seconds: f64,
    /// The shortest time that a piece or a ping has taken.
    round_trip: Option<Duration>,
    /// When its last piece ended, and when the last one did that showed its speed.
    moved_at: Option<Instant>,
    sampled_at: Option<Instant>,
    /// The rails that have been cut for silence since it last moved a long piece. It may only be slow.
    stalls: u32,
}

impl Pace {
    /// In bytes per second, and 0 until it has been measured.
    pub fn speed(&self) -> f64 {
        if self.seconds > 0.0 { self.bytes / self.seconds } else { 0.0 }
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trip.unwrap_or_default()
    }

    pub fn note_round_trip(&mut self, time: Duration) {
        self.round_trip = Some(self.round_trip.map_or(time, |least| least.min(time)));
    }

    pub fn note_piece(&mut self, bytes: u64, posted_at: Instant, now: Instant) {
        self.note_round_trip(now - posted_at);
        let busy_since = self.moved_at.replace(now).filter(|moved_at| *moved_at > posted_at);
        if bytes < SHORTEST_SAMPLE && busy_since.is_none() {
            return;
        }
        let busy = (now - busy_since.unwrap_or(posted_at)).as_secs_f64();
        let kept = if self.is_stale(posted_at) {
            (bytes as f64 / self.bytes).min(busy / self.seconds).min(1.0) / 4.0
        } else if self.seconds > MEMORY {
            0.5
        } else {
            1.0
        };
        self.bytes = self.bytes * kept + bytes as f64;
        self.seconds = self.seconds * kept + busy;
        self.sampled_at = Some(now);
        if bytes >= SHORTEST_SAMPLE {
            self.stalls = 0;
        }
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        let age = self.sampled_at.map_or(Duration::MAX, |at| now.saturating_duration_since(at));
        age > SHORTEST_LIFETIME && age > LONGEST_LIFETIME.min(20 * self.usual_time(2 * super::PROBE_LEN as u64))
    }

    pub fn note_stall(&mut self) {
        self.stalls += 1;
    }

    /// The factor by which its rails may be silent for longer than others.
    pub fn patience(&self) -> u32 {
        1 << self.stalls.min(MOST_DOUBLINGS)
    }

    #[inline]
    pub fn window(&self) -> u64 {
        let time = WINDOW_TIME + 2.0 * self.round_trip().as_secs_f64();
        ((self.speed() * time) as u64).clamp(SMALLEST_WINDOW, LARGEST_WINDOW)
    }

    /// The seconds that so many bytes take, if its speed is known.
    pub fn time_for(&self, bytes: u64) -> f64 {
        self.round_trip().as_secs_f64() + bytes as f64 / self.speed().max(1.0)
    }

    /// How long a piece has usually taken. A long one is not held to what shorter ones showed.
    pub fn usual_time(&self, bytes: u64) -> Duration {
        let moving = Duration::try_from_secs_f64((bytes as f64).min(self.bytes) / self.speed()).unwrap_or_default();
        self.round_trip() + moving
    }
}
