//! Peers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Context;

use locks::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use udapl::bulk::{self, PathState, Spin};

use crate::agent::AgentState;
use crate::arguments::{self, duration, wrong_type};
use crate::batch::Batch;
use crate::cuda::Earlier;
use crate::error::{Result, fail_if_busy, invalid};
use crate::exit::call_python;
use crate::package;
use crate::resource::{Close, Resource, Stopping, push_pruning};
use crate::transfer::{Run, Transfer};
use crate::waiting::{Coroutine, Deadline, Line, Outcome, Source, Turn, Wait};

/// Who keeps a peer connected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    Program,
    /// The program has only met it, and may let go of it.
    Listener,
}

pub struct PeerState {
    pub peer: bulk::Peer,
    notifications: Line<Option<Vec<u8>>>,
    /// The runs of `start`, which would otherwise be cancelled with their `Transfer`.
    started: Mutex<Vec<Arc<Run>>>,
    keeper: Keeper,
    /// It holds the loans that this peer may use.
    agent: Arc<AgentState>,
}

/// The checked arguments of `run`.
struct Request {
    batch: Py<Batch>,
    /// The batch with its notification, its timeout and its events, if it has any.
    extended: Option<bulk::Batch>,
}

type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

impl Request {
    fn new(
        batch: &Bound<'_, PyAny>,
        notify: Given<'_, '_>,
        send: Given<'_, '_>,
        timeout: Option<f64>,
        earlier: Earlier<'_, '_>,
    ) -> Result<Self> {
        let batch = batch.cast::<Batch>().map_err(|_| wrong_type("batch must be a udapl.Batch", batch))?;
        let plain = || batch.get().spans.clone();
        let mut extended = match (notify, send) {
            (None, None) => None,
            (Some(text), None) => Some(arguments::notification(text, |bytes| plain().notify(bytes))?),
            (None, Some(text)) => Some(arguments::notification(text, |bytes| plain().send(bytes))?),
            (Some(_), Some(_)) => return Err(invalid("a batch has one notification: give `notify` or `send`")),
        };
        if let Some(timeout) = timeout {
            extended = Some(extended.unwrap_or_else(plain).timeout(duration(timeout)?));
        }
        for event in earlier.events(batch.py(), &batch.get().gpus)? {
            extended = Some(extended.unwrap_or_else(plain).after(event));
        }
        Ok(Self { batch: batch.clone().unbind(), extended })
    }

    /// Lets the closing of any of its memories find a run.
    fn track(&self, transfer: bulk::Transfer) -> Arc<Run> {
        let run = Run::new(transfer);
        if !run.is_done() {
            self.batch.get().memories.iter().for_each(|memory| memory.runs.add(&run));
        }
        run
    }
}

/// A notification with a deadline and events.
fn confirmed(notification: &Bound<'_, PyAny>, timeout: Option<f64>, earlier: Earlier<'_, '_>) -> Result<bulk::Batch> {
    let batch = arguments::notification(notification, |bytes| bulk::Batch::EMPTY.notify(bytes))?;
    let batch = earlier.events(notification.py(), &[])?.into_iter().fold(batch, bulk::Batch::after);
    Ok(timeout.map(duration).transpose()?.into_iter().fold(batch, bulk::Batch::timeout))
}

impl PeerState {
    fn run(&self, request: &Request) -> Result<bulk::Transfer> {
        let Batch { spans, memories, .. } = request.batch.get();
        memories.iter().try_for_each(|memory| memory.check_open())?;
        Ok(self.peer.run(request.extended.as_ref().unwrap_or(spans)))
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

    fn try_take(&self) -> Option<Result<Self::Item>> {
        self.peer.try_notification().map(|taken| Ok(taken?))
    }

    fn spin(&self) -> Spin {
        self.peer.spin()
    }

    fn to_object(&self, py: Python<'_>, notification: Self::Item) -> Outcome {
        Ok(notification.into_py_any(py)?)
    }
}

impl Close for PeerState {
    fn stop(self: Arc<Self>, _: Python<'_>, stopping: &mut Vec<Stopping>) {
        stopping.push(close(&self.peer));
    }

    fn release(&self, py: Python<'_>) -> Result<()> {
        fail_if_busy(py.detach(|| self.peer.close().wait()))
    }
}

pub fn close(peer: &bulk::Peer) -> Stopping {
    let mut close = peer.close();
    Box::new(move |waker| Pin::new(&mut close).poll(&mut Context::from_waker(waker)).map(drop))
}

/// Another agent, and all the paths to it. Either side can run batches.
///
/// Closing it aborts its running batches, tells the peer, and disconnects. That takes about a second at most. It raises
/// `BusyError` only while a GPU does not finish a copy; call it again.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Peer(pub Arc<PeerState>);

impl Peer {
    pub fn object(py: Python<'_>, agent: &Arc<AgentState>, peer: bulk::Peer, keeper: Keeper) -> Outcome {
        let state = agent.adopt_peer(peer.id(), || {
            let (notifications, started) = (Line::new(), Mutex::default());
            Arc::new(PeerState { peer, notifications, started, keeper, agent: agent.clone() })
        })?;
        let resource = PyClassInitializer::from(Resource::of(state.clone()));
        Ok(Py::new(py, resource.add_subclass(Self(state)))?.into_any())
    }
}

#[pymethods]
impl Peer {
    /// The name that its agent has given itself, or ''.
    #[getter]
    fn name(&self) -> &str {
        self.0.peer.name()
    }

    /// The address that was called, or that it called from.
    #[getter]
    fn address(&self) -> String {
        self.0.peer.address().to_string()
    }

    /// Whether batches can still be run: neither side has closed, and it has not been lost.
    #[getter]
    fn connected(&self) -> bool {
        self.0.peer.is_open()
    }

    /// Runs a batch to its end. The peer gets `notify`, of up to 1 MiB, once and after all the data, and this waits until its
    /// library has that. With `send` in place of `notify`, it does not wait for the notification.
    ///
    /// It begins after the work that a CUDA `stream` has now, and after an `event`. With neither, a batch on a GPU's memory
    /// waits for PyTorch's current stream, or for other arrays the default one.
    ///
    /// A timeout or Ctrl-C aborts it. However this call ends, the batch no longer touches this side's memory.
    #[pyo3(signature = (batch, *, notify = None, send = None, timeout = None, stream = None, event = None))]
    fn run(
        &self,
        batch: &Bound<'_, PyAny>,
        notify: Given<'_, '_>,
        send: Given<'_, '_>,
        timeout: Option<f64>,
        stream: Given<'_, '_>,
        event: Given<'_, '_>,
    ) -> Outcome {
        let request = Request::new(batch, notify, send, timeout, Earlier(stream, event))?;
        let mut transfer = self.0.run(&request)?;
        match transfer.outcome() {
            Some(outcome) => Ok(outcome.map(|()| batch.py().None())?),
            None => Ok(Wait::new(request.track(transfer)).block(batch.py())?),
        }
    }

    /// The asyncio form of `run`. Cancelling the task aborts the batch, which has stopped when the task ends.
    #[pyo3(signature = (batch, *, notify = None, send = None, timeout = None, stream = None, event = None))]
    fn run_async(
        &self,
        batch: &Bound<'_, PyAny>,
        notify: Given<'_, '_>,
        send: Given<'_, '_>,
        timeout: Option<f64>,
        stream: Given<'_, '_>,
        event: Given<'_, '_>,
    ) -> Result<Coroutine> {
        let (state, request) = (self.0.clone(), Request::new(batch, notify, send, timeout, Earlier(stream, event))?);
        Ok(Coroutine::new(move |_| Ok(Wait::new(request.track(state.run(&request)?)))))
    }

    /// Starts a batch as `run` does, and returns at once.
    #[pyo3(signature = (batch, *, notify = None, send = None, timeout = None, stream = None, event = None))]
    fn start(
        &self,
        batch: &Bound<'_, PyAny>,
        notify: Given<'_, '_>,
        send: Given<'_, '_>,
        timeout: Option<f64>,
        stream: Given<'_, '_>,
        event: Given<'_, '_>,
    ) -> Result<Py<Transfer>> {
        let request = Request::new(batch, notify, send, timeout, Earlier(stream, event))?;
        let run = request.track(self.0.run(&request)?);
        let started = if self.0.keeper == Keeper::Program { &self.0.started } else { &self.0.agent.started };
        push_pruning(&mut started.lock(), run.clone(), |run| !run.is_done());
        Ok(Transfer::object(batch.py(), run)?)
    }

    /// Sends up to 1 MiB, and waits until the peer's library has them. These and those of `send` keep their order, but
    /// for one that first waits for a CUDA `stream` or `event`.
    #[pyo3(signature = (notification, *, timeout = None, stream = None, event = None))]
    fn notify(
        &self,
        notification: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        stream: Given<'_, '_>,
        event: Given<'_, '_>,
    ) -> Outcome {
        Ok(Wait::new(Run::new(self.0.peer.run(&confirmed(notification, timeout, Earlier(stream, event))?)))
            .block(notification.py())?)
    }

    /// The asyncio form of `notify`.
    #[pyo3(signature = (notification, *, timeout = None, stream = None, event = None))]
    fn notify_async(
        &self,
        notification: &Bound<'_, PyAny>,
        timeout: Option<f64>,
        stream: Given<'_, '_>,
        event: Given<'_, '_>,
    ) -> Result<Coroutine> {
        let (state, batch) = (self.0.clone(), confirmed(notification, timeout, Earlier(stream, event))?);
        Ok(Coroutine::new(move |_| Ok(Wait::new(Run::new(state.peer.run(&batch))))))
    }

    /// Sends a notification of up to 1 MiB, and does not wait. It arrives unless the peer is lost first.
    ///
    /// It raises `BusyError` while 64 MiB of them wait for a peer that is not reading.
    fn send(&self, notification: &Bound<'_, PyAny>) -> Result<()> {
        Ok(arguments::notification(notification, |bytes| self.0.peer.send(bytes))??)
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
            let (up, silence) = (state == PathState::Up, path.silence.map(|silence| silence.as_secs_f64()));
            let (transport, peer_bytes, in_flight) = (transport.to_string(), path.peer_bytes, path.in_flight);
            let fields = (name, transport, up, bytes, retries, speed, cause, peer_bytes, in_flight, silence);
            package::module(py, "_path")?.call_method1("Path", fields)
        };
        call_python(|| self.0.peer.paths().into_iter().map(object).collect())
    }

    /// Its totals, and the depths of its queues, by name.
    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.0.peer.counters().named().into_py_dict(py)
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.0.peer == other.0.peer
    }

    fn __hash__(&self) -> u64 {
        self.0.peer.id()
    }

    fn __repr__(&self) -> String {
        let up = self.0.peer.paths().into_iter().filter(|path| path.state == PathState::Up);
        let names = Vec::from_iter(up.map(|path| path.name)).join(", ");
        format!("<udapl.Peer {} by {}>", self.0.peer, if names.is_empty() { "no path" } else { &names })
    }
}
