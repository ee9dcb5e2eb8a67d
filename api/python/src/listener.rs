//! Listeners.

use std::sync::Arc;

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk;

use crate::agent::AgentState;
use crate::error::{Result, invalid};
use crate::peer::{Keeper, Peer};
use crate::resource::{Close, Resource, Stopping};
use crate::waiting::{Coroutine, Deadline, Line, Outcome, Source, Turn, Wait};

struct ListenerState {
    open: Mutex<Option<bulk::Listener>>,
    peers: Line<bulk::Peer>,
    agent: Arc<AgentState>,
}

impl ListenerState {
    fn accept(self: Arc<Self>, timeout: Option<f64>) -> Result<Wait> {
        Ok(Wait::new(Turn::new(self)).until(Deadline::after(timeout, "peer")?))
    }
}

impl Source for ListenerState {
    type Item = bulk::Peer;

    fn line(&self) -> &Line<bulk::Peer> {
        &self.peers
    }

    fn ask(&self) -> Result<bulk::Call<bulk::Peer>> {
        self.open.lock().as_ref().map(bulk::Listener::accept).ok_or_else(|| invalid("the listener is closed"))
    }

    fn to_object(&self, py: Python<'_>, peer: bulk::Peer) -> Outcome {
        Peer::object(py, &self.agent, peer, Keeper::Program)
    }
}

impl Close for ListenerState {
    fn stop(self: Arc<Self>, py: Python<'_>, _: &mut Vec<Stopping>) {
        let listener = self.open.lock().take();
        self.peers.clear();
        py.detach(|| drop(listener));
    }
}

/// Takes peers at an address. Closing it ends any `accept`, and leaves the peers that it gave connected.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Listener {
    state: Arc<ListenerState>,
    /// The address that it listens on, with the port that it took.
    #[pyo3(get)]
    address: String,
}

impl Listener {
    pub fn object(py: Python<'_>, agent: &Arc<AgentState>, listener: bulk::Listener) -> Outcome {
        let (address, open) = (listener.local_addr().to_string(), Mutex::new(Some(listener)));
        let state = Arc::new(ListenerState { open, peers: Line::new(), agent: agent.clone() });
        let resource = PyClassInitializer::from(agent.adopt(state.clone())?);
        Ok(Py::new(py, resource.add_subclass(Self { state, address }))?.into_any())
    }
}

#[pymethods]
impl Listener {
    /// Waits for a peer. Up to 1,024 can connect while nothing is waiting.
    ///
    /// A wait that times out or is interrupted loses none.
    #[pyo3(signature = (*, timeout = None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Outcome {
        Ok(self.state.clone().accept(timeout)?.block(py)?)
    }

    /// The asyncio form of `accept`.
    #[pyo3(signature = (*, timeout = None))]
    fn accept_async(&self, timeout: Option<f64>) -> Coroutine {
        let state = self.state.clone();
        Coroutine::new(move |_| state.accept(timeout))
    }

    /// Has it keep any number of peers, for a program that never accepts and meets them in `Agent.notification`.
    fn accept_all(&self) -> Result<()> {
        self.state.open.lock().as_ref().map(bulk::Listener::accept_all).ok_or_else(|| invalid("the listener is closed"))
    }

    fn __repr__(&self) -> String {
        format!("<udapl.Listener at {}>", self.address)
    }
}
