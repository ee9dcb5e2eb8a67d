//! When the progress thread looks for unarmed links that are no longer polled.
//!
//! Each look takes the CPU from a consumer that is polling on it, for longer than a message takes. So looks grow rarer
//! while polling goes on, and what a consumer can lose by stopping stays a small part of the time that it polled.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use mio::Token;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(4);
/// Between those, a pause is this many times shorter than the newest link has been unarmed.
const AGE_PER_PAUSE: u32 = 32;

pub(super) struct Watchdog {
    unarmed: HashSet<Token>,
    last_joined: Instant,
    next: Option<Instant>,
}

impl Watchdog {
    pub fn new(now: Instant) -> Self {
        Self { unarmed: HashSet::new(), last_joined: now, next: None }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next
    }

    /// Looks at each link if that is due, and keeps those for which `is_unarmed` holds.
    pub fn run(&mut self, now: Instant, is_unarmed: impl FnMut(&Token) -> bool) {
        if self.next.take_if(|at| *at <= now).is_some() {
            self.unarmed.retain(is_unarmed);
        }
    }

    /// Adds links, and plans the next look. Returns whether that is soon enough for any others that join meanwhile.
    pub fn plan(&mut self, now: Instant, joined: impl IntoIterator<Item = Token>) -> bool {
        for token in joined {
            self.unarmed.insert(token);
            self.last_joined = now;
        }
        if self.unarmed.is_empty() {
            return false;
        }
        let due = now + ((now - self.last_joined) / AGE_PER_PAUSE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        *self.next.insert(self.next.map_or(due, |planned| planned.min(due))) <= now + SHORTEST_PAUSE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the check that is due next on links that stay unarmed. Returns its time, and the pause after it.
    fn look(watchdog: &mut Watchdog) -> (Instant, Duration) {
        let now = watchdog.next_deadline().unwrap();
        watchdog.run(now, |_| true);
        let soon = watchdog.plan(now, []);
        let pause = watchdog.next_deadline().unwrap() - now;
        assert_eq!(soon, pause == SHORTEST_PAUSE);
        (now, pause)
    }

    #[test]
    fn pauses_grow_with_the_polling_and_start_again_for_a_new_link() {
        let start = Instant::now();
        let mut watchdog = Watchdog::new(start);
        assert!(watchdog.plan(start, [Token(1)]));
        let looks: Vec<_> = (0..100).map(|_| look(&mut watchdog)).collect();
        assert!(looks.iter().all(|&(now, pause)| pause <= SHORTEST_PAUSE.max((now - start) / 32)));
        let (now, pause) = looks[99];
        assert_eq!(pause, LONGEST_PAUSE);

        assert!(watchdog.plan(now, [Token(2)]));
        assert_eq!(look(&mut watchdog), (now + SHORTEST_PAUSE, SHORTEST_PAUSE));
    }

    #[test]
    fn looks_come_only_when_due_and_end_with_the_last_unarmed_link() {
        let start = Instant::now();
        let mut watchdog = Watchdog::new(start);
        watchdog.plan(start, [Token(1)]);
        watchdog.run(start, |_| panic!("it is not due"));
        watchdog.run(start + SHORTEST_PAUSE, |_| false);
        assert!(!watchdog.plan(start + SHORTEST_PAUSE, []));
        assert_eq!(watchdog.next_deadline(), None);
    }
}
