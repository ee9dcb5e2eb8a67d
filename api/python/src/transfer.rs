//! Runs of batches.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk::{self, Spin};
use udapl::provider::fork::Process;

use crate::error::{Result, check_process};
use crate::resource::{Close, Resource, Stopping};
use crate::waiting::{Coroutine, Operation, Outcome, Wait, Waiter};

/// A future has one waker, and several threads and tasks may wait for a run.
#[derive(Default)]
struct Waiters(Mutex<Vec<Waker>>);

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let waiters = std::mem::take(&mut *self.0.lock());
        waiters.into_iter().for_each(Waker::wake);
    }
}

/// Dropping it cancels it.
pub struct Run {
    transfer: Mutex<bulk::Transfer>,
    waiters: Arc<Waiters>,
    process: Process,
}

impl Run {
    fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        check_process(self.process)?;
        let mut waiters = self.waiters.0.lock();
        if !waiters.iter().any(|known| known.will_wake(waker)) {
            waiters.push(waker.clone());
        }
        drop(waiters);
        let all = Waker::from(self.waiters.clone());
        Pin::new(&mut *self.transfer.lock()).poll(&mut Context::from_waker(&all)).map_err(Into::into)
    }

    fn outcome(&self) -> Option<Result<()>> {
        if let Err(error) = check_process(self.process) {
            return Some(Err(error));
        }
        self.transfer.lock().outcome().map(|outcome| Ok(outcome?))
    }

    fn cancel(&self) {
        if !self.process.is_inherited() {
            self.transfer.lock().cancel();
        }
    }

    pub fn new(transfer: bulk::Transfer) -> Arc<Self> {
        Arc::new(Self { transfer: Mutex::new(transfer), waiters: Arc::default(), process: Process::current() })
    }

    pub fn is_done(&self) -> bool {
        self.outcome().is_some()
    }
}

impl Operation for Arc<Run> {
    fn poll(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<Outcome> {
        Run::poll(self, &waiter.waker).map_ok(|()| py.None())
    }

    fn try_now(&mut self, py: Python<'_>) -> Option<Outcome> {
        Some(self.outcome()?.map(|()| py.None()))
    }

    fn spin(&mut self, py: Python<'_>) -> Spin {
        let spinner = self.transfer.lock().spinner();
        spinner.map_or(Spin::Done, |spin| py.detach(spin))
    }

    fn abort(&mut self) -> bool {
        self.cancel();
        true
    }
}

impl Close for Run {
    fn stop(self: Arc<Self>, _: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.cancel();
        stopping.push(Box::new(move |waker| Run::poll(&self, waker).map(drop)));
    }
}

/// One run of a batch, from `Peer.start`. It goes on whether or not anything refers to it.
///
/// Closing it aborts it if it is still running, waits until it has stopped, and raises nothing.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Transfer(Arc<Run>);

impl Transfer {
    pub fn object(py: Python<'_>, run: Arc<Run>) -> PyResult<Py<Self>> {
        Py::new(py, PyClassInitializer::from(Resource::of(run.clone())).add_subclass(Self(run)))
    }
}

#[pymethods]
impl Transfer {
    /// Whether it has an outcome, which `wait` then gives at once. A loop that keeps asking does the library's work itself.
    fn done(&self) -> bool {
        self.0.process.is_inherited() || self.0.transfer.lock().try_wait().is_some()
    }

    /// Has it stop. `wait` then ends within 0.1 s, with `AbortedError` unless it had finished first.
    fn cancel(&self) {
        self.0.cancel();
    }

    /// Waits for its outcome. Ctrl-C aborts it.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        Wait::new(self.0.clone()).block(py)
    }

    /// The asyncio form of `wait`. Cancelling the task aborts it.
    fn wait_async(&self) -> Coroutine {
        Coroutine::started(Wait::new(self.0.clone()))
    }
}
