//! A protocol's state, which the consumer's threads and the adapter's own take turns at.

use std::collections::VecDeque;
use std::time::Instant;

use dat_core::provider::ProgressThread;
use parking_lot::{Mutex, MutexGuard};

use super::earliest;

/// What a [`Desk`] holds.
pub trait Business: Send {
    /// Finishes what a change has begun, and says when the adapter's thread is next needed.
    fn settle(&mut self, now: Instant) -> Option<Instant>;
}

type Errand<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A lock at which work can be left. Its holder makes system calls that wake peers, and may lose its processor to them, so
/// a consumer that waited for it would run in step with those peers.
pub struct Desk<T> {
    thread: ProgressThread,
    state: Mutex<State<T>>,
    errands: Mutex<VecDeque<Errand<T>>>,
}

struct State<T> {
    business: T,
    /// When the thread will wake by itself. It is never put back, so a run of short-lived timers costs one wake-up and
    /// not one each.
    alarm: Option<Instant>,
}

impl<T: Business> Desk<T> {
    /// `thread` is the one that calls [`serve`](Self::serve).
    pub fn new(business: T, thread: ProgressThread) -> Self {
        Self { thread, state: Mutex::new(State { business, alarm: None }), errands: Mutex::default() }
    }

    /// Makes a change, after all that were left before.
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut state = self.state.lock();
        self.run_errands(&mut state);
        let result = change(&mut state.business);
        self.release(state);
        result
    }

    /// Makes a change now if nobody is at the desk, and otherwise has the one who is make it.
    pub fn leave(&self, errand: impl FnOnce(&mut T) + Send + 'static) {
        self.errands.lock().push_back(Box::new(errand));
        self.attend();
    }

    /// Runs a pass of the thread, and returns until when that can sleep.
    pub fn serve(&self, now: Instant, pass: impl FnOnce(&mut T)) -> Option<Instant> {
        let mut state = self.state.lock();
        self.run_errands(&mut state);
        pass(&mut state.business);
        self.run_errands(&mut state);
        state.alarm = earliest([state.alarm.filter(|at| *at > now), state.business.settle(now)]);
        let alarm = state.alarm;
        drop(state);
        self.attend();
        alarm
    }

    fn run_errands(&self, state: &mut State<T>) {
        // Those that are left meanwhile wait for the next turn, so that a busy consumer cannot keep the holder here.
        let errands = std::mem::take(&mut *self.errands.lock());
        errands.into_iter().for_each(|errand| errand(&mut state.business));
    }

    fn release(&self, mut state: MutexGuard<'_, State<T>>) {
        let sooner = earliest([state.alarm, state.business.settle(Instant::now())]);
        let moved = std::mem::replace(&mut state.alarm, sooner) != sooner;
        drop(state);
        if moved || !self.errands.lock().is_empty() {
            self.thread.wake();
        }
    }

    /// Follows each new errand and each pass, so that one of the two threads sees the other.
    fn attend(&self) {
        if self.errands.lock().is_empty() {
            return;
        }
        if let Some(mut state) = self.state.try_lock() {
            self.run_errands(&mut state);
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

    impl Business for Vec<u32> {
        fn settle(&mut self, _: Instant) -> Option<Instant> {
            None
        }
    }

    #[test]
    fn work_left_at_a_busy_desk_is_done_in_order_with_no_further_call() {
        let poller = Poller::new().unwrap();
        let thread = poller.thread();
        let (desk, (done, news)) = (Arc::new(Desk::new(Vec::new(), thread.clone())), mpsc::channel());
        let served = desk.clone();
        poller.spawn("desk", move |_| served.serve(Instant::now(), |_| ())).unwrap();
        desk.change(|numbers| {
            desk.leave(|numbers| numbers.push(2));
            desk.leave(move |numbers| done.send(numbers.clone()).unwrap());
            numbers.push(1);
        });
        assert_eq!(news.recv_timeout(Duration::from_secs(30)).unwrap(), [1, 2]);
        thread.stop();
    }
}
