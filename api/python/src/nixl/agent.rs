//! An agent that listens from its start, and keeps its peers by name.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use locks::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use udapl::bulk::{self, Batch, Descriptor, ErrorKind, Listener, Options, PathState};
use udapl::provider::fork::{PerProcess, Process};

use super::arguments::{self, extents, message};
use super::batch::{self, Built};
use super::error::{Error, Result, Status};
use super::link::{AgentId, Contact, Link};
use super::list::{List, NixlList, Side, Table};
use super::regions::{Region, Regions};
use super::remote::{Remote, Snapshot};
use super::request::{NixlRequest, Request};
use crate::resource::Members;

/// NIXL keeps any number of notifications, and some programs never take those that they are sent. Past this much from one
/// peer, that peer's transfers wait.
const MOST_UNREAD: usize = 1 << 30;
/// How long a notification waits for a peer that takes none of the 64 MiB before it.
const FULL_QUEUE_TIME: Duration = Duration::from_secs(30);

static AGENTS: PerProcess<Members<AgentState>> = PerProcess::new();

#[derive(Default)]
struct Remotes {
    by_name: HashMap<String, Arc<Remote>>,
    /// Also of agents that have been removed, while their connections last.
    links: HashMap<AgentId, Weak<Link>>,
}

/// Its handles keep it alive.
pub struct AgentState {
    pub bulk: bulk::Agent,
    pub has_telemetry: bool,
    /// Those that have been seen running.
    pub requests: Members<Request>,
    port: u16,
    listener: Mutex<Option<Listener>>,
    regions: Mutex<Regions>,
    itself: Arc<Remote>,
    remotes: Mutex<Remotes>,
    process: Process,
}

impl AgentState {
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        match self.process.is_inherited() {
            true => Err(Status::NotAllowed.because("a forked child must make an agent of its own")),
            false => Ok(()),
        }
    }

    fn remote(&self, name: &str) -> Result<Arc<Remote>> {
        self.check_process()?;
        if name == self.itself.name {
            return Ok(self.itself.clone());
        }
        let remote = self.remotes.lock().by_name.get(name).cloned();
        remote.ok_or_else(|| Status::NotFound.because(format_args!("no metadata of agent '{name}' is loaded")))
    }

    fn forget(&self, remote: &Arc<Remote>) {
        if !Arc::ptr_eq(remote, &self.itself) && !remote.is_removed.swap(true, Relaxed) {
            let by_name = &mut self.remotes.lock().by_name;
            if by_name.get(&remote.name).is_some_and(|loaded| Arc::ptr_eq(loaded, remote)) {
                by_name.remove(&remote.name);
            }
        }
    }

    /// A disconnect erases the agent's metadata, which is how programs tell it from other failures.
    pub fn note_failure(&self, remote: &Arc<Remote>, error: Error) -> Error {
        if error.status == Status::RemoteDisconnect {
            self.forget(remote);
        }
        error
    }

    /// Returns the agent, and whether a connect was tried. It blocks for that.
    fn meet(&self, name: &str, id: AgentId, contact: Option<Contact>) -> Result<(Arc<Remote>, bool)> {
        if name == self.itself.name {
            return Err(Status::InvalidParam.because(format_args!("'{name}' is this agent's own name")));
        }
        match self.remote(name) {
            Ok(remote) if remote.link.id == id => return Ok((remote, false)),
            Ok(remote) if remote.link.is_open() => {
                let why = format!("another agent named '{name}' is loaded; call remove_remote_agent first");
                return Err(Status::NotAllowed.because(why));
            }
            Ok(lost) => self.forget(&lost),
            Err(_) => {}
        }
        let unknown =
            || Status::NotFound.because(format_args!("the metadata of '{name}' has no connection information"));
        let contact = contact.ok_or_else(unknown)?;
        let kept = self.remotes.lock().links.get(&id).and_then(Weak::upgrade).filter(|link| link.is_open());
        let is_new = kept.is_none();
        let link = kept.unwrap_or_else(|| Link::connect(&self.bulk, id, contact));
        let mut remotes = self.remotes.lock();
        if remotes.by_name.contains_key(name) {
            // Another thread has been quicker.
            drop(remotes);
            return self.meet(name, id, Some(link.contact.clone()));
        }
        if is_new {
            remotes.links.retain(|_, link| link.strong_count() > 0);
            remotes.links.insert(id, Arc::downgrade(&link));
        }
        let remote = Remote::new(name, link);
        remotes.by_name.insert(name.into(), remote.clone());
        Ok((remote, is_new))
    }

    fn local_list(&self, table: Table<'_>) -> Result<List<Arc<Region>>> {
        self.check_process()?;
        let regions = self.regions.lock();
        List::new(table, "this agent", |wanted| regions.registered.find(wanted).map(|(at, it)| (at, it.clone())))
    }

    fn remote_list(&self, remote: &Arc<Remote>, table: Table<'_>) -> Result<List<Descriptor>> {
        let owner = format_args!("agent '{}', by the metadata that is loaded", remote.name);
        if Arc::ptr_eq(remote, &self.itself) {
            let own = &self.regions.lock().registered;
            List::new(table, owner, |wanted| own.find(wanted).map(|(at, region)| (at, region.lent.descriptor)))
        } else {
            let known = &remote.known.lock().regions;
            List::new(table, owner, |wanted| known.find(wanted).map(|(at, lent)| (at, lent.descriptor)))
        }
    }

    fn stop_users(&self, region: &Arc<Region>) {
        self.requests.list().iter().for_each(|request| request.leave(region));
    }

    /// Takes all its memory back, which the program is about to free, and lets the notifications that it has sent leave.
    fn close(&self) {
        let closing: Vec<_> = self.bulk.peers().iter().map(bulk::Peer::close).collect();
        self.regions.lock().end_all(&|region| self.stop_users(region));
        // Peers take a refused call to mean that their writes can land no more.
        *self.listener.lock() = None;
        closing.into_iter().for_each(|closed| drop(closed.wait()));
    }
}

impl Drop for AgentState {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            self.close();
        }
    }
}

/// The native part of `nixl_agent`. Tables have a row of 64-bit words for each descriptor.
#[pyclass(frozen)]
pub struct NixlAgent(Arc<AgentState>);

#[pymethods]
impl NixlAgent {
    #[new]
    fn new(py: Python<'_>, name: &str, id: AgentId, secret: &[u8], address: &str, has_telemetry: bool) -> Result<Self> {
        py.detach(|| {
            let bulk =
                bulk::Agent::new(Options::default().name(name).secret(secret).unread_notifications(MOST_UNREAD))?;
            let listener = bulk.listen(address).wait()?;
            listener.accept_all();
            let state = Arc::new(AgentState {
                itself: Remote::new(name, Link::to_self(&bulk, id)?),
                bulk,
                has_telemetry,
                requests: Members::default(),
                port: listener.local_addr().port(),
                listener: Mutex::new(Some(listener)),
                regions: Mutex::default(),
                remotes: Mutex::default(),
                process: Process::current(),
            });
            AGENTS.get().add(&state);
            Ok(Self(state))
        })
    }

    #[getter]
    fn port(&self) -> u16 {
        self.0.port
    }

    fn register(&self, py: Python<'_>, table: &[u8]) -> Result<()> {
        self.0.check_process()?;
        py.detach(|| self.0.regions.lock().add(&self.0.bulk, extents(table)))
    }

    fn deregister(&self, py: Python<'_>, table: &[u8]) -> Result<()> {
        self.0.check_process()?;
        py.detach(|| {
            let mut regions = self.0.regions.lock();
            // A call that a frozen peer has made fail can be repeated.
            let is_repeated = extents(table).any(|extent| regions.is_ending(extent));
            if !is_repeated {
                regions.remove(extents(table))?;
            }
            let ended = regions.end_retired(&|region| self.0.stop_users(region));
            if extents(table).any(|extent| regions.is_ending(extent)) { ended } else { Ok(()) }
        })
    }

    /// The metadata of those regions, or else of all.
    fn describe(&self, table: Option<&[u8]>) -> Result<Vec<u8>> {
        self.0.check_process()?;
        let own = self.0.regions.lock();
        let find = |extent| {
            let missing = || Status::NotFound.because(format_args!("the {extent} are not registered as such"));
            own.registered.get(extent).map(|region| region.lent).ok_or_else(missing)
        };
        let regions = match table {
            Some(table) => extents(table).map(find).collect::<Result<_>>()?,
            None => own.registered.values().map(|region| region.lent).collect(),
        };
        Ok(Snapshot { version: own.version, is_complete: table.is_none(), regions }.encode())
    }

    /// Takes what another agent has described. Returns whether it tried to connect.
    fn load(&self, py: Python<'_>, name: &str, id: AgentId, contact: Option<Contact>, regions: &[u8]) -> Result<bool> {
        self.0.check_process()?;
        py.detach(|| {
            let snapshot = Snapshot::decode(regions)?;
            let (remote, is_new) = self.0.meet(name, id, contact)?;
            remote.known.lock().load(snapshot);
            Ok(is_new)
        })
    }

    fn remove(&self, name: &Bound<'_, PyAny>) -> PyResult<()> {
        if let Ok(remote) = self.0.remote(&arguments::name(name)?) {
            remote.link.linger();
            self.0.forget(&remote);
        }
        Ok(())
    }

    /// Whether that agent is loaded, with regions that hold those descriptors.
    fn knows(&self, name: &Bound<'_, PyAny>, table: &[u8]) -> PyResult<bool> {
        let has_all = |remote| table.is_empty() || self.0.remote_list(&remote, Table::Plain(table)).is_ok();
        Ok(self.0.remote(&arguments::name(name)?).is_ok_and(has_all))
    }

    /// The names of the paths that would carry a transfer now, and a line on each of all.
    fn paths(&self, name: &Bound<'_, PyAny>) -> PyResult<(Vec<String>, Vec<String>)> {
        let paths = self.0.remote(&arguments::name(name)?)?.link.peer()?.paths();
        let up = paths.iter().filter(|path| path.state == PathState::Up);
        let best = up.clone().map(|path| path.transport).min();
        let carrying = up.filter(|path| Some(path.transport) == best).map(|path| path.name.clone());
        Ok((carrying.collect(), paths.iter().map(ToString::to_string).collect()))
    }

    /// With no name, the list is for this side of a transfer.
    fn prepare(&self, name: &Bound<'_, PyAny>, table: &[u8], is_strided: bool) -> PyResult<NixlList> {
        let table = if is_strided { Table::Strided(table) } else { Table::Plain(table) };
        let side = match &*arguments::name(name)? {
            "" | "NIXL_INIT_AGENT" => Side::Local(self.0.local_list(table)?),
            name => {
                let remote = self.0.remote(name)?;
                let list = self.0.remote_list(&remote, table)?;
                Side::Remote(remote, list)
            }
        };
        Ok(NixlList::new(&self.0, side))
    }

    fn request(
        &self,
        operation: &str,
        local: &[u8],
        remote: &[u8],
        name: &Bound<'_, PyAny>,
        notification: &Bound<'_, PyAny>,
    ) -> PyResult<NixlRequest> {
        let (is_write, ours, theirs) = (arguments::is_write(operation)?, extents(local), extents(remote));
        if ours.len() != theirs.len() {
            let why = format!("there are {} local descriptors and {} remote ones", ours.len(), theirs.len());
            return Err(Status::InvalidParam.because(why).into());
        }
        if let Some(pair) = ours.zip(theirs).position(|(ours, theirs)| ours.len != theirs.len) {
            return Err(Status::InvalidParam.because(format_args!("pair {pair} has two different lengths")).into());
        }
        let owner = self.0.remote(&arguments::name(name)?)?;
        let (local, remote) =
            (self.0.local_list(Table::Plain(local))?, self.0.remote_list(&owner, Table::Plain(remote))?);
        let built = batch::build(is_write, (&local, &remote), (0..local.count).map(|index| (index, index)))?;
        Ok(NixlRequest::new(&self.0, owner, Built { spans: local.count, ..built }, &message(notification)?))
    }

    /// It waits only if the program is so far ahead of the peer that the queue is full, which NIXL's never is.
    fn notify(&self, name: &Bound<'_, PyAny>, notification: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, remote, notification) = (name.py(), self.0.remote(&arguments::name(name)?)?, message(notification)?);
        let sent = remote.link.peer().and_then(|peer| match peer.send(&notification) {
            Err(error) if error.kind() == ErrorKind::Busy => {
                let confirmed = Batch::EMPTY.notify(&notification).timeout(FULL_QUEUE_TIME);
                Ok(py.detach(|| peer.run(&confirmed).wait())?)
            }
            sent => Ok(sent?),
        });
        Ok(sent.map_err(|error| self.0.note_failure(&remote, error))?)
    }

    /// Adds those that have arrived to lists, by their senders' names. A caller may spin on this, so other threads get the GIL.
    fn take_notifications<'py>(&self, lists: Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
        let (py, mut arrived) = (lists.py(), Vec::new());
        py.detach(|| self.0.bulk.try_notifications(&mut arrived)).map_err(Error::from)?;
        arrived.retain(|notification| notification.bytes != self.0.itself.link.id);
        for from_one in arrived.chunk_by(|one, other| one.peer == other.peer) {
            let (name, texts) = (from_one[0].peer.name(), from_one.iter().map(|it| PyBytes::new(py, &it.bytes)));
            match lists.get_item(name)? {
                Some(list) => list.call_method1("extend", (PyList::new(py, texts)?,)).map(drop)?,
                None => lists.set_item(name, PyList::new(py, texts)?)?,
            }
        }
        Ok(lists)
    }
}

/// The addresses by which another host might call this one, best first.
#[pyfunction]
pub fn host_addresses() -> Result<Vec<String>> {
    let all = net::addresses().map_err(|error| Status::Backend.because(error))?;
    let usable = all.iter().filter(|it| it.is_up() && !it.ip().is_loopback() && !it.needs_scope());
    Ok(usable.map(|address| address.ip().to_string()).collect())
}

/// The interpreter frees registered memory as it exits, and peers must have lost it by then.
#[pyfunction]
pub fn close_nixl_agents(py: Python<'_>) {
    py.detach(|| AGENTS.get().list().iter().for_each(|agent| agent.close()));
}
