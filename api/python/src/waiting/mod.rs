//! Waits, on a thread or in an event loop, and what a timeout, a signal or a cancellation does to them.

mod blocking;
mod coroutine;
mod line;
mod wakeups;

use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub use coroutine::Coroutine;
pub use line::{Line, Source, Turn};
use pyo3::prelude::*;
use udapl::bulk::{self, ErrorKind, Spin};
pub use wakeups::{Sleeper, Wakeups, reserve_descriptor};

use crate::arguments::duration;
use crate::error::{Error, Result, add_note};

pub type Outcome = Result<Py<PyAny>>;

/// A thread or a task.
pub struct Waiter {
    pub waker: Waker,
    /// Waiters of one group can stand in for each other: if one of them is woken and can run, so can any.
    group: usize,
}

/// Anything that takes time.
pub trait Operation: Send {
    /// If it has no outcome yet, the waiter is woken when it may have.
    fn poll(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<Outcome>;

    /// Its outcome, if it can have that with no waker.
    fn try_now(&mut self, _py: Python<'_>) -> Option<Outcome> {
        None
    }

    /// Has this thread do the library's work for a while, with the GIL released, until `try_now` may succeed.
    fn spin(&mut self, _py: Python<'_>) -> Spin {
        Spin::Idle
    }

    /// Says that the wait has been interrupted. Returns whether the outcome must still come before that is raised.
    fn abort(&mut self) -> bool {
        false
    }
}

/// A call of the library, and what makes an object of its value.
pub struct Making<T, F>(pub bulk::Call<T>, pub F);

impl<T, F: Fn(Python<'_>, T) -> Outcome + Send> Operation for Making<T, F> {
    fn poll(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<Outcome> {
        let polled = std::pin::Pin::new(&mut self.0).poll(&mut Context::from_waker(&waiter.waker));
        polled.map(|value| self.1(py, value?))
    }
}

#[derive(Clone, Copy)]
pub struct Deadline {
    at: Instant,
    awaited: &'static str,
}

impl Deadline {
    pub fn after(timeout: Option<f64>, awaited: &'static str) -> Result<Option<Self>> {
        let at = timeout.map(duration).transpose()?.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(at.map(|at| Self { at, awaited }))
    }
}

pub struct Wait {
    operation: Box<dyn Operation>,
    deadline: Option<Deadline>,
    /// What to raise once the operation has stopped, and whether that is this wait's own timeout.
    interruption: Option<(PyErr, bool)>,
}

impl Wait {
    pub fn new(operation: impl Operation + 'static) -> Self {
        Self { operation: Box::new(operation), deadline: None, interruption: None }
    }

    pub fn until(self, deadline: Option<Deadline>) -> Self {
        Self { deadline, ..self }
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.at.saturating_duration_since(Instant::now()))
    }

    /// Gives the exception back if it can be raised at once.
    fn interrupt(&mut self, exception: PyErr, is_timeout: bool) -> PyResult<()> {
        if !self.operation.abort() {
            return Err(exception);
        }
        (self.deadline, self.interruption) = (None, Some((exception, is_timeout)));
        Ok(())
    }

    /// Signals are handled first, so that their exceptions come before an outcome is taken.
    fn step(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<PyResult<Py<PyAny>>> {
        py.check_signals().or_else(|exception| self.interrupt(exception, false))?;
        if let Poll::Ready(outcome) = self.operation.poll(py, waiter) {
            return Poll::Ready(self.conclude(py, outcome));
        }
        if let Some(Deadline { awaited, .. }) = self.deadline.filter(|deadline| deadline.at <= Instant::now()) {
            self.interrupt(Error::TimedOut(format!("no {awaited} came in time")).into(), true)?;
        }
        Poll::Pending
    }

    fn conclude(&mut self, py: Python<'_>, outcome: Outcome) -> PyResult<Py<PyAny>> {
        let Some((exception, is_timeout)) = self.interruption.take() else { return Ok(outcome?) };
        match outcome {
            Ok(value) if is_timeout => return Ok(value),
            // The interruption takes the error's place, and must not hide that memory may still be in use.
            Err(Error::Library(error)) if error.is_in_doubt() || error.kind() == ErrorKind::Busy => {
                add_note(exception.value(py), format!("udapl: {error}"))?;
                if is_timeout {
                    exception.value(py).setattr("in_doubt", error.is_in_doubt())?;
                }
            }
            _ => {}
        }
        Err(exception)
    }
}
