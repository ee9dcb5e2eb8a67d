//! A fabric's time, and the seeded chance that goes with a test's clock.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use locks::Mutex;

/// A test's clock stops here, about a century in, so that no sum of it and a delay overflows.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// How many nanoseconds each step of the simulated hardware takes. It is never 0, so all steps wait for the clock.
const STEP_NANOS: RangeInclusive<u64> = 500..=10_000;

pub struct Clock {
    start: Instant,
    /// Absent in real time.
    test: Option<TestClock>,
}

struct TestClock {
    nanos: AtomicU64,
    chance: Mutex<Rng>,
}

impl Clock {
    /// A test's clock, or with no seed the real one.
    pub fn new(seed: Option<u64>) -> Self {
        let test = seed.map(|seed| TestClock { nanos: AtomicU64::new(0), chance: Mutex::new(Rng::with_seed(seed)) });
        Self { start: Instant::now(), test }
    }

    #[inline]
    pub fn is_real(&self) -> bool {
        self.test.is_none()
    }

    pub fn elapsed(&self) -> Duration {
        match &self.test {
            Some(test) => Duration::from_nanos(test.nanos.load(Ordering::Acquire)),
            None => self.start.elapsed(),
        }
    }

    pub fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    pub fn after(&self, delay: Duration) -> Instant {
        self.now() + delay.min(FOREVER)
    }

    pub fn has_run_out(&self) -> bool {
        self.elapsed() >= FOREVER
    }

    /// Moves a test's clock forward to `at`.
    pub fn reach(&self, at: Instant) {
        if let Some(test) = &self.test {
            test.nanos
                .fetch_max(at.saturating_duration_since(self.start).min(FOREVER).as_nanos() as u64, Ordering::AcqRel);
        }
    }

    /// A seeded number, or `None` in real time.
    pub fn draw(&self, range: RangeInclusive<u64>) -> Option<u64> {
        self.test.as_ref().map(|test| test.chance.lock().u64(range))
    }

    /// The time that one step of the hardware takes.
    pub fn step(&self) -> Duration {
        Duration::from_nanos(self.draw(STEP_NANOS).unwrap_or(0))
    }
}
