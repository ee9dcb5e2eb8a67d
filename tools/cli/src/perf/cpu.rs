//! Pinning, and polling that gives way when the CPU is shared.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Some tens of microseconds of polling: longer than a small message's round trip, which so makes no system call.
const MOST_POLLS_PER_YIELD: u32 = 2000;

/// Keeps the calling thread on one CPU.
pub fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    let absent = || anyhow!("CPU {cpu} is not one that this process may use; see `lscpu` and `taskset -p`");
    ensure!(cpu < CpuSet::MAX_CPU, absent());
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).map_err(|_| absent())
}

/// Decides what to do after a poll that found nothing.
pub struct Spinner {
    time_limit: Option<Duration>,
    polls: u32,
    polls_per_yield: u32,
    preemptions: libc::c_long,
    first_yield: Option<Instant>,
}

impl Spinner {
    pub fn new(time_limit: Option<Duration>) -> Self {
        Self { time_limit, polls: 0, polls_per_yield: 0, preemptions: 0, first_yield: None }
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
        std::thread::yield_now();
        // If another thread ran here, it may be the one that we wait for, and spinning would only delay it.
        let before = std::mem::replace(&mut self.preemptions, preemptions());
        // One yield that runs nothing proves little, since the scheduler may decline, so spinning returns by steps.
        let longer = (2 * self.polls_per_yield + 1).min(MOST_POLLS_PER_YIELD);
        self.polls_per_yield = if before == self.preemptions { longer } else { 0 };
        self.polls = 0;
        let now = Instant::now();
        self.time_limit.is_none_or(|time_limit| now - *self.first_yield.get_or_insert(now) < time_limit)
    }
}

/// How often this thread has lost its CPU while it could run.
fn preemptions() -> libc::c_long {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a whole `rusage`, which holds only integers, and so is valid even if the call fails.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw
    }
}
