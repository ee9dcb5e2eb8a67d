//! Random schedules between two processes, on endpoints and on batches, and an all-to-all between many.
//!
//! `generate` makes a `plan` from a seed. Two workers each `execute` one side of it, and `check` what they see. The
//! coordinator, which is the process that the user started, keeps each `pair` of workers and watches for a hang.
//!
//! A schedule fails unless all of this holds:
//!
//! - Each cookie completes once and in order. Work fails, or a connection ends, only after a step that can cause that.
//! - Every byte is right, and a send that succeeded was received.
//! - Nothing changes in memory that has been revoked or handed back. The test fills such memory with poison at once,
//!   and that must reach no receive, read or write, not even one that failed.
//! - A `free` or an unbind fails only while the peer is stopped, and succeeds once it has resumed or died.
//! - Some side takes a step every `UDAPL_KIT_PATIENCE` seconds. The sides await work with no timeout, and set a
//!   dead-peer time of an hour, so that nothing makes up for a lost wake-up.
//!
//! A seed fixes the steps but not their timing, so a failure is rerun with `--repeat`. A run ends with counts of what
//! it exercised, and one of 2,000 schedules or more fails if any count is zero. The API does not show resends, so it
//! counts the receives that were posted after their message.
//!
//! To add a kind of step, describe it in `plan`, choose it in `generate`, take it in `execute`, and say what must
//! follow in `check`.

pub(crate) mod aborts;
#[cfg(target_os = "linux")]
mod all_to_all;
#[cfg(target_os = "linux")]
mod board;
#[cfg(target_os = "linux")]
mod check;
#[cfg(target_os = "linux")]
mod coordinator;
#[cfg(target_os = "linux")]
mod counts;
#[cfg(target_os = "linux")]
mod execute;
#[cfg(target_os = "linux")]
mod generate;
#[cfg(target_os = "linux")]
mod host;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod pair;
#[cfg(target_os = "linux")]
mod plan;
#[cfg(target_os = "linux")]
mod shared;
#[cfg(target_os = "linux")]
mod signals;

#[cfg(target_os = "linux")]
pub(crate) use {
    all_to_all::coordinate as all_to_all,
    coordinator::{coordinate, work},
};

#[cfg(not(target_os = "linux"))]
pub(crate) use elsewhere::{coordinate, coordinate as all_to_all, work};

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use crate::Subject;
    use crate::outcome::Outcome;

    pub fn coordinate<T>(_: &Subject, _options: T) -> Outcome<String> {
        fail!("it needs Linux, for its signals and its shared memory")
    }

    pub fn work(_role: &str, _: &Subject) -> Option<Outcome> {
        None
    }
}

/// Which schedules [`schedules`](crate::schedules) runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedules {
    /// How many.
    pub count: u64,
    /// The first one's seed, which is random at first. The others count up from it.
    pub seed: u64,
    /// How often each is run, which is once at first. A seed fixes the steps, but not their timing.
    pub repeat: u64,
    /// Whether the run goes on after a failure, which at first it does not.
    pub keep_going: bool,
}

impl Schedules {
    /// That many schedules.
    pub fn new(count: u64) -> Self {
        Self { count, seed: fastrand::u32(..).into(), repeat: 1, keep_going: false }
    }
}
