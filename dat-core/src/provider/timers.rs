//! Deadlines in order.

use std::collections::BTreeMap;
use std::time::Instant;

/// Names a timer, to cancel it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TimerKey(Instant, u64);

/// Values that fall due. Equal deadlines fall due in the order of insertion.
#[derive(Debug)]
pub struct Timers<T> {
    pending: BTreeMap<TimerKey, T>,
    inserted: u64,
}

impl<T> Default for Timers<T> {
    fn default() -> Self {
        Self { pending: BTreeMap::new(), inserted: 0 }
    }
}

impl<T> Timers<T> {
    /// Adds a value that falls due at `at`.
    pub fn insert(&mut self, at: Instant, value: T) -> TimerKey {
        self.inserted += 1;
        let key = TimerKey(at, self.inserted);
        self.pending.insert(key, value);
        key
    }

    /// Removes a value that has not fallen due.
    pub fn cancel(&mut self, key: TimerKey) -> Option<T> {
        self.pending.remove(&key)
    }

    /// The earliest deadline.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.pending.first_key_value().map(|(key, _)| key.0)
    }

    /// The earliest value, with its deadline.
    pub fn first(&self) -> Option<(Instant, &T)> {
        self.pending.first_key_value().map(|(key, value)| (key.0, value))
    }

    /// Removes the earliest value, if it is due at `now`.
    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        self.pending.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }
}
