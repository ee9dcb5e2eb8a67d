//! A protocol's state, which the consumer's threads share with the adapter's own.

use std::collections::VecDeque;
use std::time::Instant;

use dat_core::provider::ProgressThread;
use parking_lot::{Mutex, MutexGuard};

use super::earliest;

/// What a [`CombiningLock`] holds.
pub trait Settle: Send {
    /// Finishes what a change has begun, and says when the adapter's thread is next needed.
    fn settle(&mut self, now: Instant) -> Option<Instant>;
}

type DeferredOp<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A lock whose holder also runs the operations that others defer to it. Its holder makes system calls that wake peers, and may lose its processor to them, so
/// a consumer that waited for it would run in step with those peers.
pub struct CombiningLock<T> {
    thread: ProgressThread,
    state: Mutex<State<T>>,
    deferred: Mutex<VecDeque<DeferredOp<T>>>,
}

struct State<T> {
    value: T,
    /// When the thread will wake by itself. It is never put back, so a run of short-lived timers costs one wake-up and
    /// not one each.
    alarm: Option<Instant>,
}

impl<T: Settle> CombiningLock<T> {
    /// `thread` is the one that calls [`serve`](Self::serve).
    pub fn new(value: T, thread: ProgressThread) -> Self {
        Self { thread, state: Mutex::new(State { value, alarm: None }), deferred: Mutex::default() }
    }

    /// Makes a change, after all that were deferred before.
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.state.lock();
        self.run_deferred(&mut state);
        let result = change(&mut state.value);
        self.release(state);
        result
    }

    /// Makes a change now if the lock is free, and otherwise has its holder make it.
    pub fn defer(&self, operation: impl FnOnce(&mut T) + Send + 'static) {
        self.deferred.lock().push_back(Box::new(operation));
        self.try_combine();
    }

    /// Runs a pass of the thread, and returns until when that can sleep.
    pub fn serve(&self, now: Instant, pass: impl FnOnce(&mut T)) -> Option<Instant> {
        let mut state = self.state.lock();
        self.run_deferred(&mut state);
        pass(&mut state.value);
        self.run_deferred(&mut state);
        state.alarm = earliest([state.alarm.filter(|at| *at > now), state.value.settle(Instant::now())]);
        let alarm = state.alarm;
        drop(state);
        self.try_combine();
        alarm
    }

    fn run_deferred(&self, state: &mut State<T>) {
        // Those that are deferred meanwhile wait for the next turn, so that a busy consumer cannot keep the holder here.
        let deferred = std::mem::take(&mut *self.deferred.lock());
        deferred.into_iter().for_each(|operation| operation(&mut state.value));
    }

    fn release(&self, mut state: MutexGuard<'_, State<T>>) {
        let sooner = earliest([state.alarm, state.value.settle(Instant::now())]);
        let moved = std::mem::replace(&mut state.alarm, sooner) != sooner;
        drop(state);
        if moved || !self.deferred.lock().is_empty() {
            self.thread.wake();
        }
    }

    /// Follows each new deferred operation and each pass, so that one of the two threads sees the other.
    fn try_combine(&self) {
        if self.deferred.lock().is_empty() {
            return;
        }
        if let Some(mut state) = self.state.try_lock() {
            self.run_deferred(&mut state);
            self.release(state);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::time::Duration;

    use dat_core::provider::Poller;

    use super::*;

    impl Settle for Vec<u32> {
        fn settle(&mut self, _: Instant) -> Option<Instant> {
            None
        }
    }

    #[test]
    fn deferred_operations_run_in_order_with_no_further_call() {
        let poller = Poller::new().unwrap();
        let thread = poller.thread();
        let (lock, (done, result)) = (Arc::new(CombiningLock::new(Vec::new(), thread.clone())), mpsc::channel());
        let served = lock.clone();
        poller.spawn("lock", move |_| served.serve(Instant::now(), |_| ())).unwrap();
        lock.change(|numbers| {
            lock.defer(|numbers| numbers.push(2));
            lock.defer(move |numbers| done.send(numbers.clone()).unwrap());
            numbers.push(1);
        });
        assert_eq!(result.recv_timeout(Duration::from_secs(30)).unwrap(), [1, 2]);
        thread.stop();
    }
}
