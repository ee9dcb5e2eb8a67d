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

mod budget;
mod list;
mod runtime;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Instant;

use budget::Budget;
use list::List;
use runtime::Runtime;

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
    /// The bytes moved since the last wait, and the cost of the calls since a task last returned `Pending`.
    static MOVED: Cell<usize> = const { Cell::new(0) };
    static COST: Cell<usize> = const { Cell::new(0) };
    /// The address of the last socket that was waited for, and how many waits in a row were.
    static LAST_SOCKET: Cell<(usize, u32)> = const { Cell::new((0, 0)) };
}

pub(crate) fn note_moved(bytes: usize) {
    MOVED.set(MOVED.get().saturating_add(bytes));
    charge(bytes);
}

/// Returns whether the task's turn was over already.
fn charge(cost: usize) -> bool {
    COST.replace(COST.get().saturating_add(cost)) >= TURN_COST
}

/// Gives what `attempt` finds. That is told when it is the last, and must then leave the task's waker with the source.
pub(crate) fn poll<S: Source, T>(
    source: &Arc<S>,
    context: &Context<'_>,
    mut attempt: impl FnMut(bool) -> Option<T>,
) -> Poll<T> {
    if charge(CALL_COST) {
        COST.set(0);
        Runtime::current().map_or_else(|| context.waker().wake_by_ref(), |runtime| runtime.defer(context.waker()));
        return Poll::Pending;
    }
    if let Some(found) = attempt(false) {
        return Poll::Ready(found);
    }
    let (list, mut runtime) = (List::current(), None);
    if let Some(list) = &list {
        let (now, mut state) = (Instant::now(), list.state.lock());
        if state.budget.begin_wait(Arc::as_ptr(source).addr(), MOVED.take(), now) || state.has_task {
            runtime = Runtime::current();
            let is_in_call = runtime.is_none() || state.budget.is_alone();
            list.add(state, source, now);
            if let Some(found) = is_in_call.then(|| poll_in_call(list, || attempt(false))).flatten() {
                // This thread may not scan again, and another task must not wait for the watchdog.
                if source.is_awaited() && !list.is_scanned() {
                    list.arm(&**source);
                }
                return Poll::Ready(found);
            }
        }
    }
    if let Some(found) = attempt(true) {
        return Poll::Ready(found);
    }
    COST.set(0);
    match (list, runtime) {
        // The source may have left the list while it had no waker.
        (Some(list), Some(runtime)) if source.listing().is_polled() => list.scan_later(&runtime),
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
    let (address, (last, repeats)) = (std::ptr::from_ref(socket).addr(), LAST_SOCKET.get());
    let repeats = if address == last { repeats.saturating_add(1) } else { 0 };
    LAST_SOCKET.set((address, repeats));
    let may_poll = |list: &Arc<List>| {
        let budget = &mut list.state.lock().budget;
        budget.begin_wait(address, MOVED.take(), Instant::now()) && budget.is_alone() && !charge(CALL_COST)
    };
    // A thread with several sockets does not even read the clock.
    let list = (repeats >= budget::LONE_WAITS).then(List::current).flatten();
    let found = list.filter(may_poll).and_then(|list| poll_in_call(&list, attempt));
    if found.is_none() {
        COST.set(0);
    }
    found
}

fn poll_in_call<T>(list: &Arc<List>, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let (found, time) = list.spin(|_| attempt());
    charge((time.as_nanos() as usize).saturating_mul(budget::BYTES_PER_NANOSECOND));
    list.state.lock().budget.note_call(found.is_some());
    found
}
