//! Peers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;

use locks::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use udapl::bulk::{self, PathState};

use crate::agent::AgentState;
use crate::arguments::{self, duration, wrong_type};
use crate::batch::Batch;
use crate::error::Result;
use crate::exit::call_python;
use crate::resource::{Close, Resource, Stopping, push_pruning};
use crate::transfer::{Run, Transfer};
use crate::waiting::{Coroutine, Deadline, Line, Outcome, Source, Turn, Wait};

pub struct PeerState {
    peer: bulk::Peer,
    notifications: Line<Option<Vec<u8>>>,
    /// The runs of `start`, which would otherwise be cancelled with their `Transfer`.
    started: Mutex<Vec<Arc<Run>>>,
    /// It holds the loans that this peer may use.
    _agent: Arc<AgentState>,
}

/// The checked arguments of `run`.
struct Request {
    batch: Py<Batch>,
    notification: Option<Vec<u8>>,
    timeout: Option<f64>,
}

impl Request {
    fn new(batch: &Bound<'_, PyAny>, notify: Option<&Bound<'_, PyAny>>, timeout: Option<f64>) -> Result<Self> {
        let batch = batch.cast::<Batch>().map_err(|_| wrong_type("batch must be a udapl.Batch", batch))?;
        Ok(Self {
            batch: batch.clone().unbind(),
            notification: notify.map(arguments::notification).transpose()?,
            timeout,
        })
    }
}

impl PeerState {
    fn run(&self, request: &Request) -> Result<Arc<Run>> {
        let Batch { spans, memory } = request.batch.get();
        let batch = request.notification.as_deref().into_iter().fold(spans.clone(), bulk::Batch::notify);
        let batch = request.timeout.map(duration).transpose()?.into_iter().fold(batch, bulk::Batch::timeout);
        memory.check_open()?;
        let run = Run::new(self.peer.run(&batch));
        memory.runs.add(&run);
        Ok(run)
    }

    fn notify(&self, notification: &[u8], timeout: Option<f64>) -> Result<Wait> {
        let deadline = Deadline::after(timeout, "confirmation")?;
        Ok(Wait::new(Run::new(self.peer.notify(notification))).until(deadline))
    }

    fn notification(self: Arc<Self>, timeout: Option<f64>) -> Result<Wait> {
        Ok(Wait::new(Turn::new(self)).until(Deadline::after(timeout, "notification")?))
    }
}

impl Source for PeerState {
    type Item = Option<Vec<u8>>;

    fn line(&self) -> &Line<Self::Item> {
        &self.notifications
    }

    fn ask(&self) -> Result<bulk::Call<Self::Item>> {
        Ok(self.peer.notification())
    }

    fn to_object(&self, py: Python<'_>, notification: Self::Item) -> Outcome {
        Ok(notification.into_py_any(py)?)
    }
}

impl Close for PeerState {
    fn stop(self: Arc<Self>, _: Python<'_>, stopping: &mut Vec<Stopping>) {
        let mut close = self.peer.close();
        stopping.push(Box::new(move |waker| Pin::new(&mut close).poll(&mut Context::from_waker(waker)).map(drop)));
    }
}

/// Another agent, and all the paths to it. Either side can run batches.
///
/// Closing it aborts its running batches, tells the peer, and disconnects. That takes about a second at most.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Peer(Arc<PeerState>);

impl Peer {
    pub fn object(py: Python<'_>, agent: &Arc<AgentState>, peer: bulk::Peer) -> Outcome {
        let (notifications, started) = (Line::new(), Mutex::default());
        let state = Arc::new(PeerState { peer, notifications, started, _agent: agent.clone() });
        let resource = PyClassInitializer::from(agent.adopt_peer(&state)?);
        Ok(Py::new(py, resource.add_subclass(Self(state)))?.into_any())
    }
}

#[pymethods]
impl Peer {
    /// Runs a batch to its end. The peer gets `notify`, of up to 4,096 bytes, once and after all the data.
    ///
    /// A timeout or Ctrl-C aborts it. However this call ends, the batch no longer touches this side's memory.
    #[pyo3(signature = (batch, *, notify = None, timeout = None))]
    fn run(&self, batch: &Bound<'_, PyAny>, notify: Option<&Bound<'_, PyAny>>, timeout: Option<f64>) -> Outcome {
        Ok(Wait::new(self.0.run(&Request::new(batch, notify, timeout)?)?).block(batch.py())?)
    }

    /// The asyncio form of `run`. Cancelling the task aborts the batch, which has stopped when the task ends.
    #[pyo3(signature = (batch, *, notify = None, timeout = None))]
    fn run_async(
        &self,
        batch: &Bound<'_, PyAny>,
        notify: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Result<Coroutine> {
        let (state, request) = (self.0.clone(), Request::new(batch, notify, timeout)?);
        Ok(Coroutine::new(move |_| state.run(&request).map(Wait::new)))
    }

    /// Starts a batch as `run` does, and returns at once.
    #[pyo3(signature = (batch, *, notify = None, timeout = None))]
    fn start(
        &self,
        batch: &Bound<'_, PyAny>,
        notify: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> Result<Py<Transfer>> {
        let run = self.0.run(&Request::new(batch, notify, timeout)?)?;
        push_pruning(&mut self.0.started.lock(), run.clone(), |run| !run.is_done());
        Ok(Transfer::object(batch.py(), run)?)
    }

    /// Sends up to 4,096 bytes, and waits until the peer's library has them. These keep their order.
    #[pyo3(signature = (notification, *, timeout = None))]
    fn notify(&self, notification: &Bound<'_, PyAny>, timeout: Option<f64>) -> Outcome {
        Ok(self.0.notify(&arguments::notification(notification)?, timeout)?.block(notification.py())?)
    }

    /// The asyncio form of `notify`.
    #[pyo3(signature = (notification, *, timeout = None))]
    fn notify_async(&self, notification: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<Coroutine> {
        let (state, notification) = (self.0.clone(), arguments::notification(notification)?);
        Ok(Coroutine::new(move |_| state.notify(&notification, timeout)))
    }

    /// Waits for the peer's next notification, or for None once either side has closed.
    ///
    /// A wait that times out or is interrupted loses none.
    #[pyo3(signature = (*, timeout = None))]
    fn notification(&self, py: Python<'_>, timeout: Option<f64>) -> Outcome {
        Ok(self.0.clone().notification(timeout)?.block(py)?)
    }

    /// The asyncio form of `notification`.
    #[pyo3(signature = (*, timeout = None))]
    fn notification_async(&self, timeout: Option<f64>) -> Coroutine {
        let state = self.0.clone();
        Coroutine::new(move |_| state.notification(timeout))
    }

    /// Its paths, with their states and counters.
    fn paths<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let object = |path: bulk::Path| {
            let bulk::Path { name, transport, state, bytes, retries, speed, cause, .. } = path;
            let fields = (name, transport.to_string(), state == PathState::Up, bytes, retries, speed, cause);
            py.import("udapl._path")?.call_method1("Path", fields)
        };
        call_python(|| self.0.peer.paths().into_iter().map(object).collect())
    }

    fn __repr__(&self) -> String {
        let up = self.0.peer.paths().into_iter().filter(|path| path.state == PathState::Up);
        let names = Vec::from_iter(up.map(|path| path.name)).join(", ");
        format!("<udapl.Peer by {}>", if names.is_empty() { "no path" } else { &names })
    }
}
