//! The one rule for a consumer that waits, on a queue or on a notifier.
//!
//! While its recent waits were short, it polls for a while, and yields between the later polls. Then it arms its queues
//! and sleeps, where it can on the adapter's own descriptor, so that the kernel wakes it with no thread in between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::adapter::AdapterCore;
use crate::dispatch::DeferredCalls;
#[cfg(target_os = "linux")]
use crate::provider::ProgressThread;
use crate::provider::yield_processor;
use crate::sync::{self, BiasedGuard, BiasedMutex, Sleepers};

/// Longer than a small message's round trip between cores, so that a ping-pong makes no system call.
const SPIN: Duration = Duration::from_micros(10);
/// Longer than a sleeping peer takes to wake and answer, so that two waiters find their way back to spinning.
const YIELD: Duration = Duration::from_micros(100);
/// A wait that ends within this would have been spared its sleep, or nearly: the sleep itself makes it longer.
const SHORT_WAIT: Duration = Duration::from_micros(300);
/// So many short waits in a row show flowing traffic. A paced request makes up to two: for its send, and for the answer.
const SHORT_WAITS_IN_FLOW: u8 = 3;

/// What an object knows of its waits. It lies under the object's lock.
pub(crate) struct Waits {
    /// Whether the last yield ran another thread. If that is the peer, spinning only keeps it from answering.
    shares_core: bool,
    short_in_a_row: u8,
    /// The waiters that are in [`sleep`].
    pub asleep: usize,
    /// Whether one of them is sure to be woken, and has yet to return.
    is_waking: bool,
    sleepers: Arc<Sleepers>,
    /// Set while a waiter sleeps on the adapter's descriptor, and not among the [`Sleepers`].
    #[cfg(target_os = "linux")]
    on_descriptor: Option<ProgressThread>,
}

impl Default for Waits {
    fn default() -> Self {
        Self {
            shares_core: false,
            short_in_a_row: SHORT_WAITS_IN_FLOW,
            asleep: 0,
            is_waking: false,
            sleepers: Arc::default(),
            #[cfg(target_os = "linux")]
            on_descriptor: None,
        }
    }
}

/// What a waiter does between two polls, with no lock held.
#[derive(Clone, Copy)]
pub(crate) enum Pause {
    Spin,
    Yield,
}

impl Pause {
    /// Returns what [`Waits::paused`] needs.
    pub fn make(self) -> Option<bool> {
        matches!(self, Self::Yield).then(yield_processor)
    }
}

impl Waits {
    /// Gives `None` once a wait that has lasted so long should sleep.
    pub fn pause_after(&self, waited: Duration) -> Option<Pause> {
        let limit = if self.short_in_a_row >= SHORT_WAITS_IN_FLOW { YIELD } else { Duration::ZERO };
        (sync::SPINS && waited < limit).then_some(if waited < SPIN && !self.shares_core {
            Pause::Spin
        } else {
            Pause::Yield
        })
    }

    pub fn paused(&mut self, shares_core: Option<bool>) {
        self.shares_core = shares_core.unwrap_or(self.shares_core);
    }

    pub fn ended_after(&mut self, waited: Duration) {
        self.short_in_a_row = if waited < SHORT_WAIT { self.short_in_a_row.saturating_add(1) } else { 0 };
    }

    /// Wakes one waiter, once the steps that are queued have run. If it woke now it could take this thread's processor,
    /// only to wait for the locks that this thread holds, and would do so again for each event of a burst.
    pub fn wake_one(&mut self, deferred: &DeferredCalls) {
        if self.asleep > 0 && !std::mem::replace(&mut self.is_waking, true) {
            deferred.step(self.waker(false));
        }
    }

    pub fn wake_all(&self) {
        self.waker(true)();
    }

    fn waker(&self, all: bool) -> impl FnOnce() + Send + use<> {
        #[cfg(target_os = "linux")]
        let on_descriptor = self.on_descriptor.clone();
        let sleepers = self.sleepers.clone();
        move || {
            #[cfg(target_os = "linux")]
            on_descriptor.iter().for_each(ProgressThread::wake_stand_in);
            sleepers.wake(all);
        }
    }

    fn note_woken(&mut self) {
        self.asleep -= 1;
        self.is_waking = false;
    }
}

/// Returns when woken, at the deadline, or for no reason.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "only Linux has stand-ins"))]
pub(crate) fn sleep<'a, T: AsMut<Waits>>(
    adapter: &AdapterCore,
    lock: &'a BiasedMutex<T>,
    mut state: BiasedGuard<'a, T>,
    deadline: Option<Instant>,
) -> BiasedGuard<'a, T> {
    state.as_mut().asleep += 1;
    // A forked child would take its parent's events.
    #[cfg(target_os = "linux")]
    if let Some(thread) = adapter.provider().ok().and_then(|provider| provider.progress_thread())
        && !adapter.inherited()
        && let Some(stand_in) = thread.stand_in(deadline)
    {
        state.as_mut().on_descriptor = Some(thread.clone());
        drop(state);
        let stand_in = stand_in.wait();
        state = lock.lock();
        state.as_mut().on_descriptor = None;
        state.as_mut().note_woken();
        drop(stand_in);
        return state;
    }
    let sleepers = state.as_mut().sleepers.clone();
    sleepers.sleep(state, deadline);
    state = lock.lock();
    state.as_mut().note_woken();
    state
}
