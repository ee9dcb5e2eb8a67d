//! Runs of batches.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk;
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

enum State {
    Running(bulk::Transfer),
    Done(std::result::Result<(), bulk::Error>),
}

/// Dropping it cancels it.
pub struct Run {
    state: Mutex<State>,
    waiters: Arc<Waiters>,
    process: Process,
}

impl Run {
    fn outcome(&self, waker: Option<&Waker>) -> Poll<Result<()>> {
        check_process(self.process)?;
        let mut state = self.state.lock();
        let transfer = match &mut *state {
            State::Running(transfer) => transfer,
            State::Done(outcome) => return Poll::Ready(Ok(outcome.clone()?)),
        };
        let mut waiters = self.waiters.0.lock();
        let new = waker.filter(|waker| !waiters.iter().any(|known| known.will_wake(waker)));
        waiters.extend(new.cloned());
        drop(waiters);
        let all = Waker::from(self.waiters.clone());
        let outcome = std::task::ready!(Pin::new(transfer).poll(&mut Context::from_waker(&all)));
        *state = State::Done(outcome.clone());
        // Finishing takes the future's waker away, perhaps before it has been used.
        all.wake();
        Poll::Ready(Ok(outcome?))
    }

    fn cancel(&self) {
        if let State::Running(transfer) = &*self.state.lock() {
            transfer.cancel();
        }
    }

    pub fn new(transfer: bulk::Transfer) -> Arc<Self> {
        let (state, waiters) = (Mutex::new(State::Running(transfer)), Arc::default());
        Arc::new(Self { state, waiters, process: Process::current() })
    }

    pub fn is_done(&self) -> bool {
        self.outcome(None).is_ready()
    }
}

impl Operation for Arc<Run> {
    fn poll(&mut self, py: Python<'_>, waiter: &Waiter) -> Poll<Outcome> {
        self.outcome(Some(&waiter.waker)).map_ok(|()| py.None())
    }

    fn abort(&mut self) -> bool {
        self.cancel();
        true
    }
}

impl Close for Run {
    fn stop(self: Arc<Self>, _: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.cancel();
        stopping.push(Box::new(move |waker| self.outcome(Some(waker)).map(drop)));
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
    /// Whether it has an outcome, which `wait` then gives at once.
    fn done(&self) -> bool {
        self.0.is_done()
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
