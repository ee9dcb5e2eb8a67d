//! What one thread may spend on polling. It is told the time.

use std::time::{Duration, Instant};

/// Waits are a flow while each begins within this of the last.
const FLOW_GAP: Duration = Duration::from_micros(120);
/// The first so many waits of a flow earn nothing, so that the short bursts of a paced service cost no polling.
const UNPAID_WAITS: u32 = 16;
/// Each later one earns this much more than the last, up to about what a sleep and a wake-up cost.
const RAISE: Duration = Duration::from_nanos(500);
const LONGEST_FLOW: u32 = 64;
/// A wait also earns for the bytes moved since the last.
pub(super) const BYTES_PER_NANOSECOND: usize = 8;
/// Polling begins with a budget that lets a sleeping peer wake and answer.
const LEAST: Duration = Duration::from_micros(25);
const MOST: Duration = Duration::from_micros(100);
const SHORTEST_PAUSE: Duration = Duration::from_micros(1400);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A cause that comes within this of a pause's end makes the next pause longer.
const RECURRENCE: Duration = Duration::from_millis(8);
/// After so many waits in a row for one source, a tokio task polls in its call.
pub(super) const LONE_WAITS: u32 = 16;
/// The most waits before it tries that again.
const LONGEST_BACK_OFF: u32 = 4096;

#[derive(Default)]
pub(super) struct Budget {
    pub left: Duration,
    pub last_wait: Option<Instant>,
    /// The waits in the present flow. A gap halves it.
    flow: u32,
    /// The address of the source that the last wait was for, and how many waits in a row were.
    last_source: usize,
    repeats: u32,
    /// For polling in a tokio task's call: the last back-off, and what is left of it, in waits.
    back_off: u32,
    back_off_left: u32,
    pause: Duration,
    paused_until: Option<Instant>,
}

impl Budget {
    /// Notes that a wait begins for the source at this address, and returns whether there is enough to poll for it.
    pub fn begin_wait(&mut self, source: usize, moved: usize, now: Instant) -> bool {
        let for_bytes = Duration::from_nanos((moved / BYTES_PER_NANOSECOND) as u64);
        let is_flowing = self.last_wait.replace(now).is_some_and(|last| now - last <= FLOW_GAP + for_bytes);
        if is_flowing && self.paused_until.is_none_or(|until| until <= now) {
            self.flow = LONGEST_FLOW.min(self.flow + 1);
        } else {
            self.flow /= 2;
            self.left /= 2;
        }
        if self.flow > UNPAID_WAITS {
            self.left = MOST.min(self.left + RAISE * (self.flow - UNPAID_WAITS) + for_bytes);
        }
        self.repeats = if self.last_source == source { self.repeats.saturating_add(1) } else { 0 };
        self.last_source = source;
        self.back_off_left = self.back_off_left.saturating_sub(1);
        self.left >= LEAST
    }

    /// Whether a tokio task seems to have its thread to itself.
    pub fn is_alone(&self) -> bool {
        self.repeats >= LONE_WAITS && self.back_off_left == 0
    }

    /// Polling in a tokio task's call may hold up the very work that it waits for, as in HTTP/2, whose tasks read while they
    /// have a request in hand. So it backs off when it finds nothing.
    pub fn note_call(&mut self, has_found: bool) {
        if has_found {
            self.back_off -= self.back_off.div_ceil(16);
        } else {
            self.back_off = LONGEST_BACK_OFF.min(4 * self.back_off + 4);
            self.back_off_left = self.back_off;
        }
    }

    /// Stops polling for a time, which grows while there is cause again and again.
    pub fn pause(&mut self, now: Instant) {
        let is_again = self.paused_until.is_some_and(|until| now < until + self.pause + RECURRENCE);
        self.pause = if is_again { LONGEST_PAUSE.min(4 * self.pause) } else { SHORTEST_PAUSE };
        self.paused_until = Some(now + self.pause);
        self.left = Duration::ZERO;
    }
}

#[test]
fn a_flow_is_polled_for_and_paced_bursts_are_not() {
    let (mut budget, mut now) = (Budget::default(), Instant::now());
    let mut wait = |budget: &mut Budget, gap| {
        now += gap;
        (budget.begin_wait(0, 256, now), now)
    };
    let paced = (0..800).map(|number| if number % 8 == 0 { 10 * FLOW_GAP } else { Duration::ZERO });
    assert!(!paced.into_iter().any(|gap| wait(&mut budget, gap).0));
    assert!((0..LONGEST_FLOW).any(|_| wait(&mut budget, FLOW_GAP).0));
    let (_, last) = wait(&mut budget, FLOW_GAP);
    budget.pause(last);
    assert!(!(0..LONGEST_FLOW).any(|_| wait(&mut budget, Duration::ZERO).0));
}
