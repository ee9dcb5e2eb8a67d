//! Agents, which keep track of all that they make.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use locks::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyDict, PyTuple};
use udapl::bulk::{self, Descriptor, Notification, Options, Spin, Transport};
use udapl::provider::fork::{PerProcess, Process};

use crate::arguments::{self, duration, size};
use crate::cuda::StreamSource;
use crate::error::{Result, check_process, invalid};
use crate::listener::Listener;
use crate::loan::LoanState;
use crate::memory::{Allocation, Memory};
use crate::peer::{self, Keeper, Peer, PeerState};
use crate::resource::{Close, Members, Resource, Stopping};
use crate::transfer::Run;
use crate::waiting::{Coroutine, Deadline, Line, Making, Outcome, Source, Turn, Wait, reserve_descriptor};
use crate::{buffer, cuda, dlpack, exit};

/// Those of all agents.
static PEERS: PerProcess<Members<PeerState>> = PerProcess::new();

pub struct AgentState {
    open: Mutex<Option<bulk::Agent>>,
    members: Members<dyn Close>,
    /// A loan needs no variable to keep it alive.
    loans: Mutex<HashMap<Descriptor, Arc<LoanState>>>,
    /// By their ids, so that a peer has one state however the program meets it.
    peers: Mutex<HashMap<u64, Weak<PeerState>>>,
    /// The runs of `start` on peers that a listener keeps.
    pub started: Mutex<Vec<Arc<Run>>>,
    notifications: Line<Notification>,
    this: Weak<Self>,
    process: Process,
}

/// A map that is full first loses what is no longer wanted, and gets room for as many again as are left. Returns what it lost.
fn make_room<K: Eq + Hash, V>(map: &mut HashMap<K, V>, is_wanted: impl Fn(&V) -> bool) -> Vec<(K, V)> {
    if map.len() < map.capacity() {
        return Vec::new();
    }
    let lost = map.extract_if(|_, value| !is_wanted(value)).collect();
    map.reserve(map.len());
    lost
}

impl AgentState {
    fn new() -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            open: Mutex::default(),
            members: Members::default(),
            loans: Mutex::default(),
            peers: Mutex::default(),
            started: Mutex::default(),
            notifications: Line::new(),
            this: this.clone(),
            process: Process::current(),
        })
    }

    fn get(&self) -> Result<bulk::Agent> {
        self.open.lock().clone().ok_or_else(|| invalid("the agent is closed"))
    }

    pub fn keep_loan(&self, descriptor: Descriptor, loan: Arc<LoanState>) {
        let mut loans = self.loans.lock();
        let _lapsed = make_room(&mut loans, |loan| !loan.has_lapsed());
        loans.insert(descriptor, loan);
        drop(loans);
    }

    pub fn forget_loan(&self, descriptor: &Descriptor) {
        let _kept = self.loans.lock().remove(descriptor);
    }

    /// It fails if another thread or task has closed the agent while the member was being made.
    pub fn adopt(&self, member: Arc<dyn Close>) -> Result<Resource> {
        self.get()?;
        self.members.add(&member);
        Ok(Resource::of(member))
    }

    /// The state that a peer has, or else the one that `make` gives.
    pub fn adopt_peer(&self, id: u64, make: impl FnOnce() -> Arc<PeerState>) -> Result<Arc<PeerState>> {
        let known = self.peers.lock().get(&id).and_then(Weak::upgrade);
        known.map(Ok).unwrap_or_else(|| {
            let peer = make();
            PEERS.get().add(&peer);
            self.adopt(peer.clone())?;
            let mut peers = self.peers.lock();
            make_room(&mut peers, |peer| peer.strong_count() > 0);
            peers.insert(id, Arc::downgrade(&peer));
            Ok(peer)
        })
    }

    fn notification(self: Arc<Self>, timeout: Option<f64>) -> Result<Wait> {
        Ok(Wait::new(Turn::new(self)).until(Deadline::after(timeout, "notification")?))
    }

    fn listen(self: Arc<Self>, address: &str) -> Result<Wait> {
        let call = self.get()?.listen(address);
        Ok(Wait::new(Making(call, move |py: Python<'_>, listener| Listener::object(py, &self, listener))))
    }

    fn connect(self: Arc<Self>, address: &str) -> Result<Wait> {
        let call = self.get()?.connect(address);
        Ok(Wait::new(Making(call, move |py: Python<'_>, peer| Peer::object(py, &self, peer, Keeper::Program))))
    }
}

impl Source for AgentState {
    type Item = Notification;

    fn line(&self) -> &Line<Notification> {
        &self.notifications
    }

    fn ask(&self) -> Result<bulk::Call<Notification>> {
        Ok(self.get()?.notification())
    }

    fn try_take(&self) -> Option<Result<Notification>> {
        self.get().and_then(|agent| Ok(agent.try_notification()?)).transpose()
    }

    fn spin(&self) -> Spin {
        self.get().map_or(Spin::Done, |agent| agent.spin())
    }

    fn to_object(&self, py: Python<'_>, notification: Notification) -> Outcome {
        let agent = self.this.upgrade().ok_or_else(|| invalid("the agent is closed"))?;
        Ok((Peer::object(py, &agent, notification.peer, Keeper::Listener)?, notification.bytes).into_py_any(py)?)
    }
}

impl Close for AgentState {
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        let agent = self.open.lock().take();
        // The program may have let go of peers that a listener keeps, with notifications still on their way.
        stopping.extend(agent.iter().flat_map(bulk::Agent::peers).map(|peer| peer::close(&peer)));
        self.notifications.clear();
        self.members.stop(py, stopping);
    }

    fn release(&self, py: Python<'_>) -> Result<()> {
        self.members.release(py)
    }
}

fn transport(name: &str) -> Result<Transport> {
    let known = Transport::ALL.into_iter().find(|it| it.to_string() == name);
    known.ok_or_else(|| invalid(format_args!("there is no transport '{name}'; there are 'shm', 'rdma' and 'tcp'")))
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    name: String,
    secret: Option<Vec<u8>>,
    insecure: bool,
    transports: Vec<String>,
    cards: Vec<String>,
    interfaces: Vec<String>,
    connect_timeout: f64,
}

/// The base of `udapl.Agent`, which opens it.
#[pyclass(frozen, subclass, extends = Resource)]
pub struct Agent(Arc<AgentState>);

#[pymethods]
impl Agent {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> PyClassInitializer<Self> {
        let state = AgentState::new();
        PyClassInitializer::from(Resource::of(state.clone())).add_subclass(Self(state))
    }

    fn _open(&self, py: Python<'_>, settings: Settings) -> Result<()> {
        let Settings { name, secret, insecure, transports, cards, interfaces, connect_timeout } = settings;
        let transports: Vec<_> = transports.iter().map(|name| transport(name)).collect::<Result<_>>()?;
        let options = secret.into_iter().fold(Options::default(), Options::secret).insecure(insecure).name(name);
        let options = options.transports(transports).cards(cards).interfaces(interfaces);
        let options = options.connect_timeout(duration(connect_timeout)?);
        reserve_descriptor()?;
        let agent = py.detach(|| bulk::Agent::new(options))?;
        *self.0.open.lock() = Some(agent);
        Ok(())
    }

    /// Takes a DLPack capsule, a tuple that describes a CUDA array, or anything with the buffer protocol. It keeps `guards` for as
    /// long as it keeps that. `stream` says what its batches wait for by default.
    fn _register(
        &self,
        exporter: &Bound<'_, PyAny>,
        guards: Py<PyAny>,
        stream: Option<StreamSource>,
    ) -> Result<Py<Memory>> {
        let (py, agent) = (exporter.py(), self.0.get()?);
        let bytes = match exporter.cast::<PyCapsule>() {
            Ok(capsule) => dlpack::borrow(capsule),
            Err(_) if exporter.is_instance_of::<PyTuple>() => cuda::borrow(exporter),
            Err(_) => buffer::borrow(exporter),
        }?;
        let is_writable = bytes.is_writable();
        Memory::object(py, &self.0, py.detach(|| bytes.register(&agent, guards))?, is_writable, stream)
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

    /// Makes a peer that is this agent itself. Its batches are plain copies to and from the agent's own loans.
    fn connect_to_self(&self, py: Python<'_>) -> Outcome {
        let agent = self.0.get()?;
        Peer::object(py, &self.0, py.detach(|| agent.connect_to_self())?, Keeper::Program)
    }

    /// What its peers call it.
    #[getter]
    fn name(&self) -> Result<String> {
        Ok(self.0.get()?.name().into())
    }

    /// Its peers that are connected, whether or not they have been accepted.
    fn peers(&self, py: Python<'_>) -> Result<Vec<Py<PyAny>>> {
        self.0.get()?.peers().into_iter().map(|peer| Peer::object(py, &self.0, peer, Keeper::Listener)).collect()
    }

    /// Waits for the next notification of any peer, accepted or not, and gives that peer and the bytes.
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

    /// All the notifications that have arrived, as `notification` gives them. It never waits.
    fn notifications(&self, py: Python<'_>) -> Result<Vec<Py<PyAny>>> {
        check_process(self.0.process)?;
        let agent = self.0.get()?;
        let mut arrived = Vec::from_iter(self.0.notifications.take_ready().transpose()?);
        agent.try_notifications(&mut arrived)?;
        arrived.into_iter().map(|notification| self.0.to_object(py, notification)).collect()
    }

    /// The totals of all the peers that it has had, and the depths of its queues, by name.
    fn counters<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        Ok(self.0.get()?.counters().named().into_py_dict(py)?)
    }

    /// Its counters and those of each peer's paths, in Prometheus's text format.
    fn prometheus(&self) -> Result<String> {
        Ok(self.0.get()?.prometheus())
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
