//! Agents, which keep track of all that they make.

use std::collections::HashMap;
use std::sync::Arc;

use locks::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use udapl::bulk::{self, Descriptor, Options};
use udapl::provider::fork::PerProcess;
use udapl::task::Transport;

use crate::arguments::{self, duration, size};
use crate::borrowed::Borrowed;
use crate::error::{Result, invalid};
use crate::listener::Listener;
use crate::loan::LoanState;
use crate::memory::{Allocation, Memory};
use crate::peer::{Peer, PeerState};
use crate::resource::{Close, Members, Resource, Stopping};
use crate::waiting::{Coroutine, Making, Outcome, Wait, reserve_descriptor};
use crate::{dlpack, exit};

/// Those of all agents.
static PEERS: PerProcess<Members<PeerState>> = PerProcess::new();

#[derive(Default)]
pub struct AgentState {
    open: Mutex<Option<bulk::Agent>>,
    members: Members<dyn Close>,
    /// A loan needs no variable to keep it alive.
    pub loans: Mutex<HashMap<Descriptor, Arc<LoanState>>>,
}

impl AgentState {
    fn get(&self) -> Result<bulk::Agent> {
        self.open.lock().clone().ok_or_else(|| invalid("the agent is closed"))
    }

    /// It fails if another thread or task has closed the agent while the member was being made.
    pub fn adopt(&self, member: Arc<dyn Close>) -> Result<Resource> {
        self.get()?;
        self.members.add(&member);
        Ok(Resource::of(member))
    }

    pub fn adopt_peer(&self, peer: &Arc<PeerState>) -> Result<Resource> {
        PEERS.get().add(peer);
        self.adopt(peer.clone())
    }

    fn listen(self: Arc<Self>, address: &str) -> Result<Wait> {
        let call = self.get()?.listen(address);
        Ok(Wait::new(Making(call, move |py: Python<'_>, listener| Listener::object(py, &self, listener))))
    }

    fn connect(self: Arc<Self>, address: &str) -> Result<Wait> {
        let call = self.get()?.connect(address);
        Ok(Wait::new(Making(call, move |py: Python<'_>, peer| Peer::object(py, &self, peer))))
    }
}

impl Close for AgentState {
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        let _agent = self.open.lock().take();
        self.members.stop(py, stopping);
    }

    fn release(&self, py: Python<'_>) -> Result<()> {
        self.members.release(py)
    }
}

fn transport(name: &str) -> Result<Transport> {
    let known = [Transport::Shm, Transport::Rdma, Transport::Tcp].into_iter().find(|it| it.to_string() == name);
    known.ok_or_else(|| invalid(format_args!("there is no transport '{name}'; there are 'shm', 'rdma' and 'tcp'")))
}

/// The base of `udapl.Agent`, which opens it.
#[pyclass(frozen, subclass, extends = Resource)]
pub struct Agent(Arc<AgentState>);

#[pymethods]
impl Agent {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> PyClassInitializer<Self> {
        let state = Arc::<AgentState>::default();
        PyClassInitializer::from(Resource::of(state.clone())).add_subclass(Self(state))
    }

    fn _open(
        &self,
        py: Python<'_>,
        secret: Option<&[u8]>,
        insecure: bool,
        transports: Vec<String>,
        connect_timeout: f64,
    ) -> Result<()> {
        let transports: Vec<_> = transports.iter().map(|name| transport(name)).collect::<Result<_>>()?;
        let options =
            secret.into_iter().fold(Options::default(), Options::secret).insecure(insecure).transports(transports);
        let options = options.connect_timeout(duration(connect_timeout)?);
        reserve_descriptor()?;
        let agent = py.detach(|| bulk::Agent::new(options))?;
        *self.0.open.lock() = Some(agent);
        Ok(())
    }

    /// Takes a DLPack capsule or anything with the buffer protocol, and keeps `guards` for as long as it keeps that.
    fn _register(&self, exporter: &Bound<'_, PyAny>, guards: Py<PyAny>) -> Result<Py<Memory>> {
        let (py, agent) = (exporter.py(), self.0.get()?);
        let bytes =
            exporter.cast::<PyCapsule>().map_or_else(|_| Ok(Borrowed::from_buffer(exporter)?), dlpack::borrow)?;
        let is_writable = bytes.is_writable();
        Memory::object(py, &self.0, py.detach(|| bytes.register(&agent, guards)), is_writable)
    }

    /// Allocates zeros that peers on shm can map, which is faster for the side that lends.
    fn allocate(&self, nbytes: &Bound<'_, PyAny>) -> Result<Py<Allocation>> {
        let (py, agent, len) = (nbytes.py(), self.0.get()?, size("nbytes", nbytes)?);
        Allocation::object(py, &self.0, py.detach(|| agent.allocate(len))?)
    }

    /// Listens at an address such as '0.0.0.0:7000', on every path that can serve it. Port 0 takes a free one.
    fn listen(&self, address: &Bound<'_, PyAny>) -> Outcome {
        Ok(self.0.clone().listen(&arguments::address(address)?)?.block(address.py())?)
    }

    /// The asyncio form of `listen`.
    fn listen_async(&self, address: &Bound<'_, PyAny>) -> Result<Coroutine> {
        let (state, address) = (self.0.clone(), arguments::address(address)?);
        Ok(Coroutine::new(move |_| state.listen(&address)))
    }

    /// Connects to the listener at an address such as 'host:7000', by every path that reaches it.
    fn connect(&self, address: &Bound<'_, PyAny>) -> Outcome {
        Ok(self.0.clone().connect(&arguments::address(address)?)?.block(address.py())?)
    }

    /// The asyncio form of `connect`.
    fn connect_async(&self, address: &Bound<'_, PyAny>) -> Result<Coroutine> {
        let (state, address) = (self.0.clone(), arguments::address(address)?);
        Ok(Coroutine::new(move |_| state.connect(&address)))
    }
}

struct AllPeers;

impl Close for AllPeers {
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        PEERS.get().stop(py, stopping);
    }
}

/// Memory needs nothing: each object is held for as long as a batch or a peer can reach it.
#[pyfunction]
pub fn close_peers_for_exit(py: Python<'_>) -> PyResult<()> {
    exit::begin(py);
    Resource::of(Arc::new(AllPeers)).close(py)
}
