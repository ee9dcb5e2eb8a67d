//! The sources that one thread polls.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use dat_core::provider::fork::Process;
use dat_core::provider::yield_processor;
use locks::{Mutex, MutexGuard};

use super::{Budget, Runtime, Source};

/// After this long, polling lets other threads run, in case one of them is the peer.
const SPIN: Duration = Duration::from_micros(10);
/// The most that a yield is charged. The rest of its time is another thread's.
const YIELD_COST: Duration = Duration::from_micros(2);
/// A yield that takes this long has lost a time slice, which sleeping would not have.
const LOST_SLICE: Duration = Duration::from_micros(1400);
/// A source that no task has begun to wait for in this time is armed, so that idle ones cost a scan nothing.
const LISTED_TIME: Duration = Duration::from_millis(2);
/// Those two, and the watchdog's period, grow by this for each listed source, since a peer takes a time to serve them all.
const TIME_PER_SOURCE: Duration = Duration::from_micros(5);
const WATCHDOG_PERIOD: Duration = Duration::from_millis(4);

thread_local!(static LIST: RefCell<Arc<List>> = RefCell::new(List::new()));

pub(super) struct List {
    process: Process,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// With the time that a wait last began.
    sources: Vec<(Arc<dyn Source>, Instant)>,
    pub budget: Budget,
    /// Whether the last yield ran another thread. If that is the peer, spinning only keeps it from answering.
    shares_core: bool,
    pub has_task: bool,
    has_watchdog: bool,
    /// Whether it has been used since the watchdog last looked.
    is_attended: bool,
}

fn round_time(sources: usize) -> Duration {
    TIME_PER_SOURCE * sources.min(4096) as u32
}

impl List {
    fn new() -> Arc<Self> {
        Arc::new(Self { process: Process::current(), state: Mutex::default() })
    }

    /// A thread that is ending has none.
    pub fn current() -> Option<Arc<Self>> {
        let list = LIST.try_with(|list| {
            if list.borrow().process.is_inherited() {
                std::mem::forget(list.replace(Self::new()));
            }
            list.borrow().clone()
        });
        list.ok()
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether it is scanned when this thread's task is not running.
    pub fn is_scanned(&self) -> bool {
        !connect::is_blocked() && self.state.lock().has_task
    }

    pub fn add<S: Source>(self: &Arc<Self>, mut state: MutexGuard<'_, State>, source: &Arc<S>, now: Instant) {
        source.listing().is_fresh.store(true, Relaxed);
        if source.listing().list.swap(self.address(), SeqCst) != self.address() {
            state.sources.push((source.clone(), now));
        }
        self.attend(state);
    }

    /// Scans until `attempt` finds something, a task is woken, or the budget is spent. `attempt` is told whether a scan has
    /// just woken a task. It also gives the time taken.
    pub fn spin<T>(self: &Arc<Self>, mut attempt: impl FnMut(bool) -> Option<T>) -> (Option<T>, Duration) {
        let start = Instant::now();
        let (mut now, mut shares_core) = (start, self.state.lock().shares_core);
        loop {
            let yields = shares_core || now - start > SPIN;
            if yields {
                shares_core = yield_processor();
            }
            let before = std::mem::replace(&mut now, Instant::now());
            let woke_task = self.scan(now);
            let mut state = self.state.lock();
            let (taken, has_given_way) = (now - before, yields && shares_core);
            state.budget.left =
                state.budget.left.saturating_sub(if has_given_way { taken.min(YIELD_COST) } else { taken });
            state.shares_core = shares_core;
            if has_given_way && taken >= LOST_SLICE + round_time(state.sources.len()) {
                state.budget.pause(now);
            }
            let is_spent = state.budget.left.is_zero();
            drop(state);
            let found = attempt(woke_task);
            if found.is_some() || woke_task || is_spent {
                return (found, now - start);
            }
            std::hint::spin_loop();
        }
    }

    /// Looks at each source once, and returns whether that woke a task. A look runs wakers, so the list is not locked.
    fn scan(self: &Arc<Self>, now: Instant) -> bool {
        let (mut sources, mut woke_task) = (std::mem::take(&mut self.state.lock().sources), false);
        if sources.is_empty() {
            return false;
        }
        let listed_time = LISTED_TIME + round_time(sources.len());
        sources.retain_mut(|(source, since)| {
            let listing = source.listing();
            if listing.is_fresh.load(Relaxed) {
                listing.is_fresh.store(false, Relaxed);
                *since = now;
            }
            if listing.list.load(SeqCst) != self.address() || now - *since > listed_time {
                self.arm(&**source);
                return false;
            }
            woke_task |= source.look();
            true
        });
        let mut state = self.state.lock();
        sources.append(&mut state.sources);
        state.sources = sources;
        self.attend(state);
        woke_task
    }

    /// It does nothing to a source that has left, or has moved to another list.
    pub fn arm(&self, source: &dyn Source) {
        if source.listing().list.compare_exchange(self.address(), 0, SeqCst, SeqCst).is_ok() {
            source.arm();
        }
    }

    pub fn arm_all(&self) {
        let sources = std::mem::take(&mut self.state.lock().sources);
        sources.iter().for_each(|(source, _)| self.arm(&**source));
    }

    /// Tells the watchdog that the list is in use, and starts one if need be.
    fn attend(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        state.is_attended = true;
        if std::mem::replace(&mut state.has_watchdog, true) {
            return;
        }
        drop(state);
        if connect::spawn(self.clone().watch()).is_err() {
            self.end_watch(self.state.lock());
        }
    }

    async fn watch(self: Arc<Self>) {
        loop {
            let period = WATCHDOG_PERIOD + round_time(self.state.lock().sources.len());
            let has_slept = connect::sleep_until(Instant::now() + period).await.is_ok();
            let mut state = self.state.lock();
            if !std::mem::take(&mut state.is_attended) || !has_slept {
                return self.end_watch(state);
            }
        }
    }

    fn end_watch(&self, mut state: MutexGuard<'_, State>) {
        state.has_watchdog = false;
        // A task that has not run all this time has a worker that is blocked or overloaded.
        if std::mem::take(&mut state.has_task) {
            state.budget.pause(Instant::now());
        }
        drop(state);
        self.arm_all();
    }

    /// Has a task scan the list whenever the worker has run its other tasks, for as long as that pays.
    pub fn scan_later(self: &Arc<Self>, runtime: &Runtime) {
        /// It also serves a runtime that shuts down.
        struct Scanning(Arc<List>);

        impl Drop for Scanning {
            fn drop(&mut self) {
                if !self.0.process.is_inherited() {
                    self.0.state.lock().has_task = false;
                    self.0.arm_all();
                }
            }
        }

        if !std::mem::replace(&mut self.state.lock().has_task, true) {
            let (scanning, mut seen_wait) = (Scanning(self.clone()), None);
            runtime.repeat(move || scanning.0.take_turn(&mut seen_wait));
        }
    }

    /// Returns whether the task should go on.
    fn take_turn(self: &Arc<Self>, seen_wait: &mut Option<Instant>) -> bool {
        if self.scan(Instant::now()) {
            return true;
        }
        let state = self.state.lock();
        // A worker also gives this task a turn now and then while others have work. Further waits show that.
        let is_busy = std::mem::replace(seen_wait, state.budget.last_wait) != state.budget.last_wait;
        let is_awaited = state.sources.iter().any(|(source, _)| source.is_awaited());
        drop(state);
        is_awaited && (is_busy || self.spin(|woke_task| woke_task.then_some(())).0.is_some())
    }
}
