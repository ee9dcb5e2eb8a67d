//! Pinning, and polling that gives way when the CPU is shared.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use udapl::provider::yield_processor;

/// Some tens of microseconds of polling: longer than a small message's round trip, which so makes no system call.
const MOST_POLLS_PER_YIELD: u32 = 2000;

/// Keeps the calling thread on one CPU.
pub fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    ensure!(system::pin(cpu), "CPU {cpu} is not one that this process may use; see {}", system::LISTS_CPUS);
    Ok(())
}

/// Decides what to do after a poll that found nothing.
pub struct Spinner {
    time_limit: Option<Duration>,
    polls: u32,
    polls_per_yield: u32,
    first_yield: Option<Instant>,
}

impl Spinner {
    pub fn new(time_limit: Option<Duration>) -> Self {
        Self { time_limit, polls: 0, polls_per_yield: 0, first_yield: None }
    }

    #[inline]
    pub fn found_something(&mut self) {
        (self.polls, self.first_yield) = (0, None);
    }

    /// Returns whether there is time left.
    #[inline]
    pub fn found_nothing(&mut self) -> bool {
        self.polls += 1;
        self.polls < self.polls_per_yield || self.give_way()
    }

    #[cold]
    fn give_way(&mut self) -> bool {
        // If another thread ran here, it may be the one that we wait for, and spinning would only delay it.
        let is_shared = yield_processor();
        // One yield that runs nothing proves little, since the scheduler may decline, so spinning returns by steps.
        let longer = (2 * self.polls_per_yield + 1).min(MOST_POLLS_PER_YIELD);
        self.polls_per_yield = if is_shared { 0 } else { longer };
        self.polls = 0;
        let now = Instant::now();
        self.time_limit.is_none_or(|time_limit| now - *self.first_yield.get_or_insert(now) < time_limit)
    }
}

#[cfg(not(windows))]
mod system {
    use rustix::thread::{CpuSet, sched_setaffinity};

    pub const LISTS_CPUS: &str = "`lscpu` and `taskset -p`";

    pub fn pin(cpu: usize) -> bool {
        let mut set = CpuSet::new();
        (cpu < CpuSet::MAX_CPU).then(|| set.set(cpu)).is_some() && sched_setaffinity(None, &set).is_ok()
    }
}

#[cfg(windows)]
mod system {
    use windows_sys::Win32::System::Threading::{GetCurrentThread, SetThreadAffinityMask};

    pub const LISTS_CPUS: &str = "Task Manager";

    pub fn pin(cpu: usize) -> bool {
        // SAFETY: the handle is always valid.
        cpu < usize::BITS as usize && unsafe { SetThreadAffinityMask(GetCurrentThread(), 1 << cpu) } != 0
    }
}
