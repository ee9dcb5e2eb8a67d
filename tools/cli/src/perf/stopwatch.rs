//! Times each round trip. The system's clock would take a quarter of a small one, so this counts the processor's ticks.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

const LONGEST_LAP: u64 = 1 << 42;
/// Some milliseconds: how often the system's clock is read, to see whether the time is up. In an emulated guest
/// that takes microseconds.
const TICKS_PER_LOOK: u64 = 1 << 24;

#[inline(always)]
fn ticks(_start: Instant) -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, which reads no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    return _start.elapsed().as_nanos() as u64;
}

pub struct Stopwatch {
    laps: Histogram<u64>,
    start: Instant,
    /// The ticks at the start, at the end of the last lap, and at the last look at the clock.
    first: u64,
    previous: u64,
    looked: u64,
    elapsed: Duration,
    paused: u64,
}

impl Stopwatch {
    pub fn start() -> Result<Self> {
        let (laps, start) = (Histogram::new_with_max(LONGEST_LAP, 3)?, Instant::now());
        let first = ticks(start);
        Ok(Self { laps, start, first, previous: first, looked: first, elapsed: Duration::ZERO, paused: 0 })
    }

    /// Ends a lap, and returns roughly how long it has been running.
    #[inline(always)]
    pub fn lap(&mut self) -> Duration {
        let now = ticks(self.start);
        self.laps.saturating_record(now.saturating_sub(std::mem::replace(&mut self.previous, now)));
        if now.wrapping_sub(self.looked) >= TICKS_PER_LOOK {
            (self.looked, self.elapsed) = (now, self.start.elapsed());
        }
        self.elapsed
    }

    /// Leaves the time that `work` takes out of the lap, and out of the total.
    pub fn pause<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (before, result) = (ticks(self.start), work());
        let length = ticks(self.start).saturating_sub(before);
        (self.previous, self.paused) = (self.previous + length, self.paused + length);
        result
    }

    /// Returns how long it ran, and the nanoseconds of the laps at these quantiles.
    pub fn stop<const N: usize>(self, quantiles: [f64; N]) -> (Duration, [f64; N]) {
        let elapsed = self.start.elapsed();
        let tick = elapsed.as_nanos() as f64 / ticks(self.start).saturating_sub(self.first).max(1) as f64;
        let elapsed = elapsed.saturating_sub(Duration::from_nanos((self.paused as f64 * tick) as u64));
        (elapsed, quantiles.map(|quantile| self.laps.value_at_quantile(quantile) as f64 * tick))
    }
}

#[test]
fn laps_are_given_in_the_clocks_own_time() {
    let mut watch = Stopwatch::start().unwrap();
    std::thread::sleep(Duration::from_millis(50));
    let running = watch.lap();
    let (elapsed, [lap]) = watch.stop([0.5]);
    assert!((Duration::from_millis(50)..=elapsed).contains(&running));
    assert!((25e6..=1.01 * elapsed.as_nanos() as f64).contains(&lap), "{lap} of {elapsed:?}");
}
