//! A thread's wait. It sleeps on a futex, which needs no descriptor and which a signal interrupts.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Poll, Wake};
use std::time::Duration;

use pyo3::prelude::*;
use rustix::thread::futex;
use udapl::bulk::Spin;

use super::{Wait, Waiter};
use crate::exit;

/// A signal that comes just before a sleep, or to another thread, does not end the sleep. It is handled this much later.
const LONGEST_MAIN_SLEEP: Duration = Duration::from_millis(250);

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;
const WOKEN: u32 = 2;

struct Futex(AtomicU32);

impl Futex {
    fn sleep(&self, timeout: Option<Duration>) {
        if self.0.compare_exchange(AWAKE, ASLEEP, Acquire, Acquire).is_ok() {
            let timeout = timeout.and_then(|timeout| futex::Timespec::try_from(timeout).ok());
            // However it ends, the caller looks again.
            let _ = futex::wait(&self.0, futex::Flags::PRIVATE, ASLEEP, timeout.as_ref());
        }
        self.0.swap(AWAKE, Acquire);
    }
}

impl Wake for Futex {
    fn wake(self: Arc<Self>) {
        if self.0.swap(WOKEN, Release) == ASLEEP {
            // It fails only for a bad address.
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
        }
    }
}

impl Wait {
    /// A thread that wants a result does the work, for as long as there is some.
    fn poll_for_a_while(&mut self, py: Python<'_>) -> Option<PyResult<Py<PyAny>>> {
        while self.interruption.is_none() {
            if let Err(exception) = py.check_signals() {
                return self.interrupt(exception, false).err().map(Err);
            }
            if let Some(outcome) = self.operation.try_now(py) {
                return Some(self.conclude(py, outcome));
            }
            if self.time_left() == Some(Duration::ZERO) || self.operation.spin(py) == Spin::Idle {
                break;
            }
        }
        None
    }

    /// Releases the GIL while it waits.
    pub fn block(mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if let Some(outcome) = self.poll_for_a_while(py) {
            return exit::check_thread().and(outcome);
        }
        let is_main = rustix::thread::gettid() == rustix::process::getpid();
        let futex = Arc::new(Futex(AWAKE.into()));
        // The main thread can be in a signal's handler for any time, so no other must depend on it.
        let waiter = Waiter { waker: futex.clone().into(), group: is_main.into() };
        loop {
            if let Poll::Ready(outcome) = self.step(py, &waiter) {
                return exit::check_thread().and(outcome);
            }
            let timeout = self.time_left().into_iter().chain(is_main.then_some(LONGEST_MAIN_SLEEP)).min();
            py.detach(|| futex.sleep(timeout));
        }
    }
}
