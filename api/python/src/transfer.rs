//! Runs of batches.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk::{self, ErrorKind, Spin};
use udapl::provider::fork::Process;

use crate::error::{Result, check_process};
use crate::resource::{Close, Resource, Stopping};
use crate::waiting::{Coroutine, Deadline, Operation, Outcome, Wait, Waiter};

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
    /// Whether it is a `Transfer`'s, and nothing has waited for it or logged it.
    is_unheeded: AtomicBool,
    is_cancelled: AtomicBool,
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            self.log_if_unheeded();
        }
    }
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
            self.is_cancelled.store(true, Relaxed);
            self.transfer.lock().cancel();
        }
    }

    /// It has an outcome, or is about to be dropped. A cancel or a close is the program's own doing, and no news to it.
    fn log_if_unheeded(&self) {
        if !self.is_unheeded.swap(false, Relaxed) {
            return;
        }
        let (outcome, is_cancelled) = (self.transfer.lock().outcome(), self.is_cancelled.load(Relaxed));
        match outcome {
            Some(Err(error)) if error.kind() != ErrorKind::Cancelled => {
                log::warn!("a transfer that nothing waited for has failed: {error}");
            }
            None if !is_cancelled => log::warn!("aborting a transfer, since nothing refers to it or to its peer"),
            _ => {}
        }
    }

    pub fn new(transfer: bulk::Transfer) -> Arc<Self> {
        let (waiters, is_unheeded, is_cancelled) = Default::default();
        Arc::new(Self {
            transfer: Mutex::new(transfer),
            waiters,
            process: Process::current(),
            is_unheeded,
            is_cancelled,
        })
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

/// One run of a batch, from `Peer.start`. It goes on whether or not anything refers to it, and can be awaited. If
/// it fails and nothing waits for it, that is logged.
///
/// Closing it aborts it if it is still running, waits until it has stopped, and raises nothing.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Transfer(Arc<Run>);

impl Transfer {
    pub fn object(py: Python<'_>, run: Arc<Run>) -> PyResult<Py<Self>> {
        run.is_unheeded.store(true, Relaxed);
        Py::new(py, PyClassInitializer::from(Resource::of(run.clone())).add_subclass(Self(run)))
    }

    fn waiting(&self, timeout: Option<f64>) -> Result<Wait> {
        let deadline = Deadline::after(timeout, "outcome of the transfer")?;
        self.0.is_unheeded.store(false, Relaxed);
        Ok(Wait::new(self.0.clone()).until(deadline))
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

    /// Waits for its outcome. A timeout or Ctrl-C aborts it.
    #[pyo3(signature = (*, timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        self.waiting(timeout)?.block(py)
    }

    /// The asyncio form of `wait`, which awaiting the transfer also calls. Cancelling the task aborts it.
    #[pyo3(signature = (*, timeout = None))]
    fn wait_async(&self, timeout: Option<f64>) -> Result<Coroutine> {
        self.waiting(timeout).map(Coroutine::started)
    }

    fn __await__(&self) -> Result<Coroutine> {
        self.wait_async(None)
    }
}

/// Nothing can wait for the run any more, so its failure is logged when it comes.
impl Drop for Transfer {
    fn drop(&mut self) {
        if self.0.process.is_inherited() || !self.0.is_unheeded.load(Relaxed) {
            return;
        }
        if self.0.is_done() {
            return self.0.log_if_unheeded();
        }
        let run = Arc::downgrade(&self.0);
        // With no task, the failure is logged when the run is dropped.
        let _detached = connect::spawn(poll_fn(move |context| {
            let Some(run) = run.upgrade() else { return Poll::Ready(()) };
            Run::poll(&run, context.waker()).map(|_| run.log_if_unheeded())
        }));
    }
}
