//! A protocol's state, which the consumer's threads share with the adapter's own.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use dat_core::provider::ProgressThread;
use locks::{Mutex, MutexGuard};

use super::earliest;

/// What a [`CombiningLock`] holds.
pub trait Settle: Send {
    /// Finishes what a change has begun, and says when the adapter's thread is next needed.
    fn settle(&mut self, now: Instant) -> Option<Instant>;
}

type DeferredOp<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A lock, and a channel for the changes that need not wait for it. Its holder makes system calls that wake peers, and
/// may lose its processor to them, so a consumer that waited for it would run in step with those peers.
pub struct CombiningLock<T> {
    thread: ProgressThread,
    state: Mutex<State<T>>,
    deferred: Sender<DeferredOp<T>>,
}

struct State<T> {
    value: T,
    deferred: Receiver<DeferredOp<T>>,
    /// When the thread will wake by itself. It is never put back, so a run of short-lived timers costs one wake-up and
    /// not one each.
    alarm: Option<Instant>,
}

impl<T> State<T> {
    fn run_deferred(&mut self) {
        // Those that are deferred meanwhile wait for the next pass, so that a busy consumer cannot keep the holder here.
        let deferred: Vec<_> = self.deferred.try_iter().collect();
        deferred.into_iter().for_each(|operation| operation(&mut self.value));
    }
}

impl<T: Settle> CombiningLock<T> {
    /// `thread` is the one that calls [`serve`](Self::serve).
    pub fn new(value: T, thread: ProgressThread) -> Self {
        let (sender, deferred) = mpsc::channel();
        Self { thread, state: Mutex::new(State { value, deferred, alarm: None }), deferred: sender }
    }

    /// Makes a change, after all that were deferred before.
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        self.change_locked(self.state.lock(), change)
    }

    /// Makes a change now if the lock is free, and otherwise sends it to the adapter's thread.
    pub fn defer(&self, operation: impl FnOnce(&mut T) + Send + 'static) {
        if let Some(state) = self.state.try_lock() {
            return self.change_locked(state, operation);
        }
        self.deferred.send(Box::new(operation)).expect("the state holds the receiver");
        self.thread.wake();
    }

    /// Runs a pass of the thread, and returns until when that can sleep.
    pub fn serve(&self, now: Instant, pass: impl FnOnce(&mut T)) -> Option<Instant> {
        let mut state = self.state.lock();
        state.run_deferred();
        pass(&mut state.value);
        state.alarm = earliest([state.alarm.filter(|at| *at > now), state.value.settle(Instant::now())]);
        state.alarm
    }

    fn change_locked<R>(&self, mut state: MutexGuard<'_, State<T>>, change: impl FnOnce(&mut T) -> R) -> R {
        state.run_deferred();
        let result = change(&mut state.value);
        let sooner = earliest([state.alarm, state.value.settle(Instant::now())]);
        let moved = std::mem::replace(&mut state.alarm, sooner) != sooner;
        drop(state);
        if moved {
            self.thread.wake();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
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
