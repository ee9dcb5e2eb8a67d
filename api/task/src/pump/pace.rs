//! Decides from a connection's recent past whether its tasks poll or sleep.

use std::time::{Duration, Instant};

/// Events count as a flow while they are no further apart than this. It is several times what it takes to wake a peer.
const FLOW_GAP: Duration = Duration::from_micros(200);
/// Polling starts after this many such events. A lone request and its answer have fewer, and cost no polling.
const FLOW_EVENTS: u32 = 8;
const MOST_FLOW_EVENTS: u32 = 4 * FLOW_EVENTS;
const MOST_RECENT_BYTES: usize = 512 << 10;
/// A yield that takes this long has lost a time slice, which sleeping would not have. Polling then pauses for many times that.
const LOST_SLICE: Duration = Duration::from_micros(1400);
const PAUSE_PER_LOST_SLICE: u32 = 32;
/// The most posts before calls try polling again.
const LONGEST_BACK_OFF: u32 = 4096;

#[derive(Default)]
pub(crate) struct Pace {
    last_event: Option<Instant>,
    flow_events: u32,
    recent_bytes: usize,
    pub(super) is_polling: bool,
    /// Whether a task has called since the watchdog's last check, and whether another check is due.
    pub(super) is_attended: bool,
    pub(super) is_watched: bool,
    pub(super) shares_core: bool,
    /// Whether a task that has work is letting the executor run its others.
    pub(super) has_ended_turn: bool,
    /// The thread that is asking its executor to poll when it is idle.
    pub(super) deferring: Option<std::thread::ThreadId>,
    paused_until: Option<Instant>,
    /// A poll could have to copy a whole message into one, so polls are left to the adapter's thread.
    pub has_long_receives: bool,
    /// The bytes that calls have cost since a future last returned `Pending`.
    pub cost: usize,
    /// Whether this side has posted since the last message came.
    pub(super) has_posted: bool,
    /// Whether a call has polled for a message in vain since the last message or post.
    pub(super) has_polled_in_vain: bool,
    /// The last back-off, and what is left of it, in posts.
    back_off: u32,
    back_off_left: u32,
}

impl Pace {
    pub fn is_polling(&self) -> bool {
        self.is_polling
    }

    /// The next pass arms the queue.
    pub fn stop_polling(&mut self) {
        self.is_polling = false;
    }

    pub(super) fn note_events(&mut self, now: Instant, bytes: usize) {
        self.recent_bytes = MOST_RECENT_BYTES.min(self.recent_bytes - self.recent_bytes / 8 + bytes);
        let is_flow = self.last_event.replace(now).is_some_and(|last| now - last <= self.longest_gap());
        self.flow_events = if is_flow { MOST_FLOW_EVENTS.min(self.flow_events + 1) } else { self.flow_events / 2 };
    }

    /// Programs take time to make and use long messages: here, up to a nanosecond a byte.
    fn longest_gap(&self) -> Duration {
        FLOW_GAP + Duration::from_nanos(self.recent_bytes as u64)
    }

    pub fn note_message(&mut self) {
        (self.has_posted, self.has_polled_in_vain) = (false, false);
    }

    pub(super) fn note_post(&mut self) {
        self.has_posted = true;
        if std::mem::take(&mut self.has_polled_in_vain) {
            self.back_off = LONGEST_BACK_OFF.min(4 * self.back_off + 4);
            self.back_off_left = self.back_off;
        } else if self.back_off_left == 0 {
            self.back_off -= self.back_off.div_ceil(16);
        } else {
            self.back_off_left -= 1;
        }
    }

    /// Whether a call that waits for a message should poll. It should not if that has only held up this side's next post,
    /// as in HTTP/2, whose tasks read while they have a request in hand.
    pub(super) fn expects_message(&self) -> bool {
        self.back_off_left == 0
    }

    /// Whether tasks are polling, or are likely to again soon.
    pub(super) fn is_flowing(&self) -> bool {
        self.is_polling || self.flow_events >= FLOW_EVENTS
    }

    /// The time since the last event, if traffic is flowing.
    pub(super) fn flow_gap(&self, now: Instant) -> Option<Duration> {
        let last = self.last_event.filter(|_| self.flow_events >= FLOW_EVENTS && !self.has_long_receives)?;
        Some(now - last).filter(|gap| *gap <= self.longest_gap() && self.paused_until.is_none_or(|until| until <= now))
    }

    /// Notes that this thread let others run from `start` to `end`. Returns how much of that was not polling.
    pub(super) fn note_yield(&mut self, start: Instant, end: Instant) -> Duration {
        let taken = end - start;
        if taken >= LOST_SLICE {
            self.paused_until = Some(start + taken.min(8 * LOST_SLICE) * PAUSE_PER_LOST_SLICE);
        }
        // A peer on the same processor makes its events only then. Two idle pollers must still come to sleep.
        let given = taken.saturating_sub(FLOW_GAP / 8);
        self.last_event = self.last_event.map(|last| end.min(last + given));
        given
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_is_polled_for_and_sparse_exchanges_are_not() {
        let (mut pace, mut now) = (Pace::default(), Instant::now());
        let mut event = |pace: &mut Pace, gap| {
            now += gap;
            pace.note_events(now, 0);
            now
        };
        for gap in [10 * FLOW_GAP, FLOW_GAP, FLOW_GAP].repeat(100) {
            let now = event(&mut pace, gap);
            assert_eq!(pace.flow_gap(now), None);
        }
        let last = (0..FLOW_EVENTS).map(|_| event(&mut pace, FLOW_GAP)).max().unwrap();
        assert_eq!([FLOW_GAP, 2 * FLOW_GAP].map(|gap| pace.flow_gap(last + gap)), [Some(FLOW_GAP), None]);
        pace.note_yield(last, last + LOST_SLICE);
        assert_eq!(pace.flow_gap(last + LOST_SLICE), None);
    }

    #[test]
    fn calls_stop_polling_where_it_holds_up_posts_and_start_again_where_it_does_not() {
        let (mut pace, mut wasted) = (Pace::default(), 0);
        for _ in 0..1000 {
            pace.note_message();
            pace.has_polled_in_vain = pace.expects_message();
            wasted += u32::from(pace.has_polled_in_vain);
            pace.note_post();
        }
        assert!(wasted <= 5, "{wasted}");
        (0..LONGEST_BACK_OFF).for_each(|_| pace.note_post());
        assert!(pace.expects_message());
    }
}
