//! The one rule for a task that has to wait.
//!
//! A source of events is either *armed*, so that its peer or its adapter wakes the task with a system call, or *polled*,
//! so that nobody makes one. Each thread has a list of the sources that it polls, whatever their peers.
//!
//! - Polling is paid from a budget, which only flowing traffic earns. So it adds a bounded time to each wait, and an idle
//!   program uses none.
//! - Under tokio a task scans the list when its worker has nothing else to run. A thread that keeps waiting for one source,
//!   or that is no tokio worker, polls in the call.
//! - A watchdog arms the sources of a list that nobody scans, so nothing depends on a task being run.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dat_core::provider::fork::Process;
use dat_core::provider::yield_processor;
use locks::{Mutex, MutexGuard};

/// Waits are a flow while each begins within this of the thread's last one.
const FLOW_GAP: Duration = Duration::from_micros(120);
/// The first so many waits of a flow earn nothing, so that the short bursts of a paced service cost no polling.
const UNPAID_WAITS: u32 = 16;
/// Each later one earns this much more than the last, up to about what a sleep and a wake-up cost.
const RAISE: Duration = Duration::from_nanos(500);
const LONGEST_FLOW: u32 = 64;
/// A wait also earns for the bytes moved since the last.
const BYTES_PER_EARNED_NANOSECOND: usize = 8;
/// Polling begins with a budget that lets a sleeping peer wake and answer.
const LEAST_BUDGET: Duration = Duration::from_micros(25);
const MOST_BUDGET: Duration = Duration::from_micros(100);
/// After this long, polling lets other threads run, in case one of them is the peer.
const SPIN: Duration = Duration::from_micros(10);
/// The most that a yield is charged. The rest of its time is another thread's.
const YIELD_COST: Duration = Duration::from_micros(2);
/// A yield that takes this long has lost a time slice, which sleeping would not have.
const LOST_SLICE: Duration = Duration::from_micros(1400);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A source that no task has begun to wait for in this time is armed, so that idle ones cost a scan nothing.
const LISTED_TIME: Duration = Duration::from_millis(2);
/// Those two, and the watchdog's period, grow by this for each listed source, since a peer takes a time to serve them all.
const TIME_PER_SOURCE: Duration = Duration::from_micros(5);
const WATCHDOG_PERIOD: Duration = Duration::from_millis(4);
/// After so many waits in a row for one source, a tokio task polls in its call.
const LONE_WAITS: u32 = 16;
/// The most waits before a tokio task tries polling in its call again.
const LONGEST_BACK_OFF: u32 = 4096;
/// A task that is always served within its call still lets others run after calls that cost this much, in bytes. Time that
/// is spent polling counts as the bytes that would earn it.
const TURN_COST: usize = 4 << 20;
const CALL_COST: usize = 16 << 10;

pub(crate) trait Source: Send + Sync + 'static {
    fn listing(&self) -> &Listing;

    /// Wakes the tasks that can go on, and returns whether there were any.
    fn look(&self) -> bool;

    /// Whether a task waits for it.
    fn is_awaited(&self) -> bool;

    /// It has just left its list.
    fn arm(&self);
}

/// Which list has a source.
#[derive(Default)]
pub(crate) struct Listing {
    /// The list's address, or 0.
    list: AtomicUsize,
    /// Whether a wait has begun since the last scan.
    is_fresh: AtomicBool,
}

impl Listing {
    pub fn is_polled(&self) -> bool {
        self.list.load(SeqCst) != 0
    }

    /// Leaves any list. The source must then arm itself.
    pub fn leave(&self) {
        self.list.store(0, SeqCst);
    }
}

thread_local! {
    static LIST: RefCell<Arc<List>> = RefCell::new(List::new());
    /// The bytes moved since the last wait, and the cost of the calls since a task last returned `Pending`.
    static MOVED: Cell<usize> = const { Cell::new(0) };
    static COST: Cell<usize> = const { Cell::new(0) };
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `block`, which keeps any runtime of this thread from running its tasks.
pub(crate) fn blocking<T>(block: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BLOCKING.set(self.0);
        }
    }

    let _restore = Restore(IS_BLOCKING.replace(true));
    block()
}

pub(crate) fn note_moved(bytes: usize) {
    MOVED.set(MOVED.get().saturating_add(bytes));
    COST.set(COST.get().saturating_add(bytes));
}

/// Gives what `attempt` finds. That is told when it is the last, and must then leave the task's waker with the source.
pub(crate) fn poll<S: Source, T>(
    source: &Arc<S>,
    context: &Context<'_>,
    mut attempt: impl FnMut(bool) -> Option<T>,
) -> Poll<T> {
    if COST.replace(COST.get().saturating_add(CALL_COST)) >= TURN_COST {
        COST.set(0);
        Runtime::current().map_or_else(|| context.waker().wake_by_ref(), |runtime| runtime.defer(context.waker()));
        return Poll::Pending;
    }
    if let Some(found) = attempt(false) {
        return Poll::Ready(found);
    }
    let list = List::current();
    let plan = list.as_ref().map_or(Plan::Arm, |list| list.plan(source));
    if let (Some(list), Plan::InCall(runtime)) = (&list, &plan)
        && let Some(found) = list.poll_in_call(runtime.is_some(), || attempt(false))
    {
        // This thread may not scan again, and another task must not wait for the watchdog.
        if source.is_awaited() && !list.is_scanned() {
            list.arm(&**source);
        }
        return Poll::Ready(found);
    }
    if let Some(found) = attempt(true) {
        return Poll::Ready(found);
    }
    COST.set(0);
    match (list, plan) {
        // The source may have left the list while it had no waker.
        (Some(list), Plan::InCall(Some(runtime)) | Plan::Later(runtime)) if source.listing().is_polled() => {
            list.scan_later(&runtime);
        }
        (list, _) => {
            source.listing().leave();
            source.arm();
            list.filter(|list| !list.is_scanned()).inspect(|list| list.arm_all());
        }
    }
    Poll::Pending
}

/// For a socket that a reactor already watches, and that only a system call can poll: tries `attempt` for a time, if it is
/// all that this thread waits for.
pub(crate) fn poll_socket<S, T>(socket: &S, attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let list = List::current()?;
    let mut state = list.state.lock();
    let may_poll = state.begin_wait(std::ptr::from_ref(socket).addr(), Instant::now()) && state.is_alone();
    drop(state);
    let has_turn = COST.replace(COST.get().saturating_add(CALL_COST)) < TURN_COST;
    let found = (may_poll && has_turn).then(|| list.poll_in_call(true, attempt)).flatten();
    if found.is_none() {
        COST.set(0);
    }
    found
}

enum Plan {
    Arm,
    /// Then, if there is a runtime, later.
    InCall(Option<Runtime>),
    Later(Runtime),
}

struct List {
    process: Process,
    state: Mutex<State>,
}

struct State {
    /// With the time that a wait last began.
    sources: Vec<(Arc<dyn Source>, Instant)>,
    budget: Duration,
    last_wait: Instant,
    /// The waits in the present flow. A gap halves it.
    flow: u32,
    /// The address of the source that the last wait was for, and how many waits in a row were.
    last_source: usize,
    repeats: u32,
    /// For polling in a tokio task's call: the last back-off, and what is left of it, in waits.
    back_off: u32,
    back_off_left: u32,
    /// Whether the last yield ran another thread. If that is the peer, spinning only keeps it from answering.
    shares_core: bool,
    pause: Duration,
    paused_until: Instant,
    has_task: bool,
    has_watchdog: bool,
    /// Whether it has been used since the watchdog last looked.
    is_attended: bool,
}

impl State {
    /// Notes that a wait begins for the source at this address, and returns whether there is budget to poll for it.
    fn begin_wait(&mut self, source: usize, now: Instant) -> bool {
        let for_bytes = Duration::from_nanos((MOVED.take() / BYTES_PER_EARNED_NANOSECOND) as u64);
        if now - self.last_wait > FLOW_GAP + for_bytes || now < self.paused_until {
            self.flow /= 2;
            self.budget /= 2;
        } else {
            self.flow = LONGEST_FLOW.min(self.flow + 1);
        }
        if self.flow > UNPAID_WAITS {
            self.budget = MOST_BUDGET.min(self.budget + RAISE * (self.flow - UNPAID_WAITS) + for_bytes);
        }
        self.last_wait = now;
        self.repeats = if self.last_source == source { self.repeats.saturating_add(1) } else { 0 };
        self.last_source = source;
        self.back_off_left = self.back_off_left.saturating_sub(1);
        self.budget >= LEAST_BUDGET
    }

    /// Whether a tokio task seems to have its thread to itself.
    fn is_alone(&self) -> bool {
        self.repeats >= LONE_WAITS && self.back_off_left == 0
    }

    /// Stops polling for a time, which grows while there is cause again and again.
    fn pause(&mut self, now: Instant) {
        let is_again = now < self.paused_until + self.pause + 2 * WATCHDOG_PERIOD;
        self.pause = if is_again { LONGEST_PAUSE.min(4 * self.pause) } else { LOST_SLICE };
        self.paused_until = now + self.pause;
        self.budget = Duration::ZERO;
    }
}

fn round_time(sources: usize) -> Duration {
    TIME_PER_SOURCE * sources.min(4096) as u32
}

/// How polling ended.
enum Polled<T> {
    Found(T),
    WokeTask,
    InVain,
}

impl List {
    fn new() -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            sources: Vec::new(),
            budget: Duration::ZERO,
            last_wait: now,
            flow: 0,
            last_source: 0,
            repeats: 0,
            back_off: 0,
            back_off_left: 0,
            shares_core: false,
            pause: LOST_SLICE / 4,
            paused_until: now,
            has_task: false,
            has_watchdog: false,
            is_attended: false,
        };
        Arc::new(Self { process: Process::current(), state: Mutex::new(state) })
    }

    /// A thread that is ending has none.
    fn current() -> Option<Arc<Self>> {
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
    fn is_scanned(&self) -> bool {
        !IS_BLOCKING.get() && self.state.lock().has_task
    }

    /// Notes that a wait begins, and lists its source unless that is to be armed.
    fn plan<S: Source>(self: &Arc<Self>, source: &Arc<S>) -> Plan {
        let (now, mut state) = (Instant::now(), self.state.lock());
        if !state.begin_wait(Arc::as_ptr(source).addr(), now) && !state.has_task {
            return Plan::Arm;
        }
        let plan = match Runtime::current() {
            Some(runtime) if !state.is_alone() => Plan::Later(runtime),
            runtime => Plan::InCall(runtime),
        };
        source.listing().is_fresh.store(true, Relaxed);
        if source.listing().list.swap(self.address(), SeqCst) != self.address() {
            state.sources.push((source.clone(), now));
        }
        self.attend(state);
        plan
    }

    /// A vain attempt in a tokio task may have held up the very work that it waited for, as in HTTP/2, whose tasks read
    /// while they have a request in hand. So those back off.
    fn poll_in_call<T>(self: &Arc<Self>, is_in_task: bool, attempt: impl FnMut() -> Option<T>) -> Option<T> {
        let (polled, time) = self.spin(attempt);
        COST.set(COST.get().saturating_add(time.as_nanos() as usize * BYTES_PER_EARNED_NANOSECOND));
        let mut state = self.state.lock();
        if let Polled::Found(found) = polled {
            state.back_off -= state.back_off.div_ceil(16);
            return Some(found);
        }
        if is_in_task {
            state.back_off = LONGEST_BACK_OFF.min(4 * state.back_off + 4);
            state.back_off_left = state.back_off;
        }
        None
    }

    /// Scans until `attempt` finds something, a task is woken, or the budget is spent. It also gives the time taken.
    fn spin<T>(self: &Arc<Self>, mut attempt: impl FnMut() -> Option<T>) -> (Polled<T>, Duration) {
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
            let taken = now - before;
            state.budget =
                state.budget.saturating_sub(if yields && shares_core { taken.min(YIELD_COST) } else { taken });
            state.shares_core = shares_core;
            if yields && shares_core && taken >= LOST_SLICE + round_time(state.sources.len()) {
                state.pause(now);
            }
            let is_spent = state.budget.is_zero();
            drop(state);
            match attempt() {
                Some(found) => return (Polled::Found(found), now - start),
                None if woke_task => return (Polled::WokeTask, now - start),
                None if is_spent => return (Polled::InVain, now - start),
                None => std::hint::spin_loop(),
            }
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
    fn arm(&self, source: &dyn Source) {
        if source.listing().list.compare_exchange(self.address(), 0, SeqCst, SeqCst).is_ok() {
            source.arm();
        }
    }

    fn arm_all(&self) {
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
            state.pause(Instant::now());
        }
        drop(state);
        self.arm_all();
    }

    /// Has a task scan the list whenever the worker has run its other tasks, for as long as that pays.
    fn scan_later(self: &Arc<Self>, runtime: &Runtime) {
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
        let is_busy = seen_wait.replace(state.last_wait) != Some(state.last_wait);
        let is_awaited = state.sources.iter().any(|(source, _)| source.is_awaited());
        drop(state);
        is_awaited && (is_busy || matches!(self.spin(|| None::<()>).0, Polled::WokeTask))
    }
}

/// The runtime that will run other tasks on this thread when the present call returns.
#[cfg(feature = "tokio")]
struct Runtime(tokio::runtime::Handle);

#[cfg(feature = "tokio")]
impl Runtime {
    fn current() -> Option<Self> {
        let handle = tokio::runtime::Handle::try_current().ok().filter(|_| !IS_BLOCKING.get())?;
        // The main future of a runtime with workers has a thread to itself.
        let is_worker = tokio::task::try_id().is_some();
        (is_worker || handle.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread).then_some(Self(handle))
    }

    /// Wakes a task after the others have run, and the sockets and timers have been looked at.
    fn defer(&self, waker: &Waker) {
        if std::pin::pin!(tokio::task::yield_now()).poll(&mut Context::from_waker(waker)).is_ready() {
            waker.wake_by_ref();
        }
    }

    /// Calls `turn` until it gives false, each time after the other tasks, and the sockets and timers.
    fn repeat(&self, mut turn: impl FnMut() -> bool + Send + 'static) {
        self.0.spawn(async move {
            while turn() {
                tokio::task::yield_now().await;
            }
        });
    }
}

#[cfg(not(feature = "tokio"))]
enum Runtime {}

#[cfg(not(feature = "tokio"))]
impl Runtime {
    fn current() -> Option<Self> {
        None
    }

    fn defer(&self, _: &Waker) {}

    fn repeat(&self, _: impl FnMut() -> bool) {}
}
