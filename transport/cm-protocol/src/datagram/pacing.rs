//! Limits on how fast requests leave, so that a burst does not overflow the receiver's ring.

use std::time::{Duration, Instant};

/// How many requests may be unanswered at once.
#[derive(Debug)]
pub(super) struct Window {
    size: u32,
    used: u32,
    least: u32,
    most: u32,
    halved_at: Option<Instant>,
}

impl Window {
    pub fn for_peer() -> Window {
        Window { size: 32, used: 0, least: 8, most: 128, halved_at: None }
    }

    /// At most half of the default receive ring, which the replies must fit in.
    pub fn for_adapter() -> Window {
        Window { size: 250, used: 0, least: 64, most: 250, halved_at: None }
    }

    pub fn has_room(&self) -> bool {
        self.used < self.size
    }

    pub fn take(&mut self) {
        self.used += 1;
    }

    pub fn release(&mut self) {
        self.used -= 1;
    }

    pub fn grow(&mut self) {
        self.size = (self.size + 1).min(self.most);
    }

    /// Answers a timeout. Requests sent before the last halving were lost to the same overflow, and do not count.
    pub fn halve(&mut self, sent: Instant, now: Instant) {
        if self.halved_at.is_none_or(|halved| halved <= sent) {
            self.size = (self.size / 2).max(self.least);
            self.halved_at = Some(now);
        }
    }
}

/// A token bucket, kept as the time at which it will be full again.
#[derive(Debug)]
pub(super) struct Bucket {
    full_at: Instant,
    next_token: Instant,
}

impl Bucket {
    const BURST: u32 = 64;
    const TOKEN_TIME: Duration = Duration::from_micros(20);

    pub fn new(now: Instant) -> Bucket {
        Bucket { full_at: now, next_token: now }
    }

    pub fn next_token(&self) -> Instant {
        self.next_token
    }

    pub fn take(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now) + Bucket::TOKEN_TIME;
        let missing = self.full_at - now;
        self.next_token = now + missing.saturating_sub(Bucket::TOKEN_TIME * (Bucket::BURST - 1));
    }
}
