//! The few threads that serve all of an agent's peers.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_core::provider::fork;
use locks::{Condvar, Mutex, MutexGuard};

use crate::Result;
use crate::memory::with_bus_errors;

/// More threads than this add little to the speed of a copy.
const MOST_WORKERS: usize = 8;
/// For the calls of a driver that can take seconds.
const MOST_HELPERS: usize = 4;
/// A thread that has had no work for this long ends, unless it is the last worker.
const IDLE_TIME: Duration = Duration::from_secs(1);

type Job = Box<dyn FnOnce() + Send>;
/// Names a timer.
pub(crate) type Timer = (Instant, u64);

pub(crate) struct Pools {
    pub cpus: usize,
    /// They keep deadlines, and so never wait for a card.
    pub workers: Arc<Pool>,
    /// These register memory on cards, and those free a card's endpoints, which an abort waits for.
    pub registrars: Arc<Pool>,
    pub closers: Arc<Pool>,
    /// It starts copies on GPUs, and polls their events. A driver can keep any call waiting while it serves the program.
    pub gpu: Arc<Pool>,
}

impl Pools {
    pub fn new() -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            cpus,
            // A caller that waits is one more.
            workers: Pool::new("udapl-worker", 1, (cpus - 1).clamp(1, MOST_WORKERS)),
            registrars: Pool::new("udapl-register", 0, MOST_HELPERS),
            closers: Pool::new("udapl-close", 0, MOST_HELPERS),
            gpu: Pool::new("udapl-gpu", 1, 1),
        }
    }

    pub fn stop(&self) {
        for pool in [&self.workers, &self.registrars, &self.closers, &self.gpu] {
            pool.state.lock().is_stopped = true;
            pool.wakeup.notify_all();
        }
    }
}

/// Threads that are started when there is work for them.
pub(crate) struct Pool {
    name: &'static str,
    fewest: usize,
    most: usize,
    state: Mutex<State>,
    wakeup: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    timers: BTreeMap<Timer, Job>,
    last_timer: u64,
    threads: usize,
    idle: usize,
    /// When a sleeping thread will wake for the timers. The others need not.
    watched_at: Option<Instant>,
    is_stopped: bool,
}

impl Pool {
    fn new(name: &'static str, fewest: usize, most: usize) -> Arc<Self> {
        Arc::new(Self { name, fewest, most, state: Mutex::default(), wakeup: Condvar::new() })
    }

    /// After a success, it has a thread for as long as its agent lives.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let state = self.state.lock();
        if state.threads == 0 { self.spawn(state) } else { Ok(()) }
    }

    fn spawn(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> Result<()> {
        state.threads += 1;
        drop(state);
        let pool = self.clone();
        let spawned = fork::spawn(self.name, move || with_bus_errors(|| pool.serve()));
        spawned.map(drop).map_err(|error| {
            self.state.lock().threads -= 1;
            dat_core::Error::os("starting a thread", error).into()
        })
    }

    /// If the pool has no thread and can start none, the caller does its work.
    pub fn run(self: &Arc<Self>, job: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        state.jobs.push_back(Box::new(job));
        if state.jobs.len() <= state.idle || state.threads == self.most {
            drop(state);
            self.wakeup.notify_one();
            return;
        }
        if self.spawn(state).is_err() {
            self.wakeup.notify_one();
            let orphan = || Some(self.state.lock()).filter(|state| state.threads == 0)?.jobs.pop_front();
            std::iter::from_fn(orphan).for_each(|job| job());
        }
    }

    /// Has a job run at a time, in place of the one that `replaced` names.
    pub fn run_at(&self, at: Instant, replaced: Option<Timer>, job: impl FnOnce() + Send + 'static) -> Timer {
        let mut state = self.state.lock();
        if let Some(replaced) = replaced {
            state.timers.remove(&replaced);
        }
        state.last_timer += 1;
        let timer = (at, state.last_timer);
        state.timers.insert(timer, Box::new(job));
        let is_watched = state.watched_at.is_some_and(|watched_at| watched_at <= at);
        drop(state);
        if !is_watched {
            self.wakeup.notify_one();
        }
        timer
    }

    /// Whether a job that could go on should make way.
    pub fn has_waiting(&self, now: Instant) -> bool {
        let state = self.state.lock();
        state.jobs.len() > state.idle || state.timers.first_key_value().is_some_and(|((at, _), _)| *at <= now)
    }

    fn serve(&self) {
        let (mut state, mut idle_since) = (self.state.lock(), None);
        loop {
            let now = Instant::now();
            let due = state.timers.first_entry().filter(|timer| timer.key().0 <= now).map(|timer| timer.remove());
            if let Some(job) = due.or_else(|| state.jobs.pop_front()) {
                MutexGuard::unlocked(&mut state, || log::contain_panic(job));
                idle_since = None;
                continue;
            }
            let end_at = (state.threads > self.fewest).then(|| *idle_since.get_or_insert(now) + IDLE_TIME);
            if state.is_stopped || end_at.is_some_and(|at| at <= now) {
                state.threads -= 1;
                // Another takes over the timers.
                self.wakeup.notify_one();
                return;
            }
            let first_timer = state.timers.first_key_value().map(|((at, _), _)| *at);
            let watched_at = first_timer.filter(|at| state.watched_at.is_none_or(|watched_at| *at < watched_at));
            state.watched_at = watched_at.or(state.watched_at);
            state.idle += 1;
            if let Some(at) = watched_at.into_iter().chain(end_at).min() {
                self.wakeup.wait_until(&mut state, at);
            } else {
                self.wakeup.wait(&mut state);
            }
            state.idle -= 1;
            state.watched_at.take_if(|at| Some(*at) == watched_at);
        }
    }
}
