//! Dialing and accepting rails, through [`connect`].

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{io, mem};

use connect::{Connector, Remote, Request, Task};
use rustc_hash::FxHashMap;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Peer;
use super::core::{Identity, PeerCore, State};
use super::polling::Link;
use super::wire::{self, Wire};
use crate::agent::AgentCore;
use crate::listener::Server;
use crate::session::{Dial, PathInfo, RailId};
use crate::{Call, Error, ErrorKind, Path, PathState, Result, Transport};

/// The last byte is the version of this and of the session's frames.
const MAGIC: [u8; 4] = *b"uDB\x04";
/// A listener's refusal of a rail whose session it does not have.
pub(crate) const UNKNOWN_PEER: &str = "the listener does not know this peer";
const MOST_PATHS: usize = 256;
/// How long a client gets to try its paths. Its own timeout is what should end a connect.
const READY_TIME: Duration = Duration::from_secs(120);
/// A later attempt is given up sooner than the first, since its own resends grow far apart while a link is down.
const RETRY_TIME: Duration = Duration::from_secs(3);
/// The threads that copy one batch on shm, each on a rail of its own.
const MOST_COPIERS: usize = 4;
/// A connection stays on one port of a bond, and a cloud limits each flow.
const RDMA_LANES: u8 = 2;
const TCP_LANES: u8 = 4;

/// What each dial says. The client's name follows it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Fields {
    magic: [u8; 4],
    session: U64,
    agent: U64,
    rail: U32,
    path: U16,
    lane: u8,
    lanes: u8,
    rank: u8,
    carries_data: u8,
    spares_first_lane: u8,
}

pub(crate) struct Hello {
    fields: Fields,
    name: String,
}

impl Hello {
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (fields, name) = Fields::read_from_prefix(bytes).ok()?;
        let is_sound =
            fields.magic == MAGIC && usize::from(fields.path.get()) < MOST_PATHS && fields.lane < fields.lanes;
        is_sound.then(|| Self { fields, name: String::from_utf8_lossy(name).into() })
    }

    pub fn server_key(&self) -> u64 {
        self.fields.session.get() | 1
    }

    pub fn is_first(&self) -> bool {
        self.fields.rail.get() == 1
    }
}

/// A peer's part in connects.
#[derive(Default)]
pub(super) struct Connecting {
    /// The client's, once the listener has answered.
    remote: Option<Remote>,
    paths: Vec<PathInfo>,
    /// What is under way: the dials by their rails, and the first call or a refresh by 0.
    tasks: FxHashMap<RailId, Task>,
    /// The paths that the hosts should have had, with the causes.
    pub unusable: Vec<Path>,
    /// This side's, by path.
    pub interfaces: FxHashMap<usize, String>,
}

impl Connecting {
    /// Returns what is to be dropped with no lock held.
    pub fn stop(&mut self) -> impl Sized + use<> {
        struct Aborted(FxHashMap<RailId, Task>);

        impl Drop for Aborted {
            fn drop(&mut self) {
                self.0.drain().for_each(|(_, task)| task.abort());
            }
        }

        (Aborted(mem::take(&mut self.tasks)), self.remote.take())
    }
}

fn describe(index: usize, path: &connect::Path, remote: &Remote, agent: &AgentCore) -> PathInfo {
    let is_given = !agent.options.connect.adapters.is_empty();
    let carries_data = path.carries_data && !(index == 0 && is_given);
    let data_lanes = match path.transport {
        _ if is_given => 1,
        Transport::Shm => agent.pools.cpus.min(MOST_COPIERS) as u8,
        Transport::Rdma => RDMA_LANES,
        _ if remote.is_on_this_host() => 1,
        _ => TCP_LANES,
    };
    // On shm, a copy cannot pass a message that the peer has not yet taken.
    let spares_first_lane = index == 0 || path.transport == Transport::Shm && !is_given;
    PathInfo {
        name: path.name.clone(),
        transport: path.transport,
        rank: 2 * path.transport as u8 + u8::from(path.is_management && path.transport == Transport::Rdma),
        carries_data,
        lanes: if carries_data { data_lanes + u8::from(spares_first_lane) } else { 1 },
        spares_first_lane,
    }
}

/// Gives `None` at the deadline, if there is one.
async fn before<T>(deadline: Option<Instant>, future: impl Future<Output = T>) -> Option<T> {
    let Some(deadline) = deadline else { return Some(future.await) };
    let (mut future, mut sleep) = (pin!(future), pin!(connect::sleep_until(deadline)));
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => sleep.as_mut().poll(context).map(|_| None),
    })
    .await
}

impl Peer {
    pub(crate) fn connect(agent: &Arc<AgentCore>, connector: Connector, name: String) -> Call<Self> {
        let started = agent.check_process().and_then(|()| agent.pools.workers.start()).and_then(|()| agent.ids.draw());
        let peer = started.map(|id| {
            // The call has the same timeout, and its error says more.
            let core = PeerCore::new(agent, id & !1, None, agent.connect_timeout() + Duration::from_millis(200));
            let peer = core.handle();
            core.start_task(0, core.clone().survey(connector, name.clone()), |error| {
                core.tell(|session| session.end(error))
            });
            peer
        });
        Call::new(async move {
            let peer = peer?;
            match peer.connected().await {
                Ok(()) => Ok(peer),
                // The first call's error names it already.
                Err(error) if peer.core().address.get().is_none() => Err(error),
                Err(error) => Err(error.about(format_args!("cannot connect to {name}"))),
            }
        })
    }

    pub(super) async fn connected(&self) -> Result<()> {
        let outcome = |state: &mut State| match state.session.ending() {
            _ if state.session.has_been_open() => Some(Ok(())),
            ending => ending.map(|(error, _)| Err(error.clone())),
        };
        self.core().until(outcome).await?
    }
}

impl PeerCore {
    fn start_task(&self, id: RailId, task: impl Future<Output = ()> + Send + 'static, fail: impl FnOnce(Error)) {
        let task = match connect::spawn(task) {
            Ok(task) => task,
            Err(error) => return fail(error.into()),
        };
        let mut state = self.state.lock();
        if state.has_ended {
            drop(state);
            return task.abort();
        }
        // A dial that has finished already has nothing to abort.
        if id == 0 || state.session.is_dialing(id) {
            state.connecting.tasks.insert(id, task);
        }
    }

    async fn survey(self: Arc<Self>, connector: Connector, name: String) {
        let remote = match connector.survey(&name).await {
            Ok(remote) => remote,
            Err(error) => return self.tell(|session| session.end(error.into())),
        };
        self.address.get_or_init(|| remote.peer_addr());
        let unused = remote.unused();
        if !remote.paths().iter().any(|path| path.carries_data) {
            let causes: Vec<_> = unused.iter().map(|(transport, why)| format!("{transport}: {why}")).collect();
            let why = format!("the two sides have no transport in common ({})", causes.join("; "));
            return self.tell(|session| session.end(Error::io(io::ErrorKind::NetworkUnreachable, why)));
        }
        let expects_shm = remote.is_on_this_host() && self.agent.expects_shm();
        let unusable = unused.into_iter().filter(|(transport, _)| *transport == Transport::Shm && expects_shm);
        self.state.lock().connecting.unusable =
            unusable.map(|(transport, cause)| unusable_path(transport, cause)).collect();
        self.take_paths(remote);
    }

    fn take_paths(self: &Arc<Self>, remote: Remote) {
        let paths = remote.paths().into_iter().take(MOST_PATHS).enumerate();
        let paths: Vec<_> =
            paths.map(|(at, path)| (describe(at, &path, &remote, &self.agent), path.interface)).collect();
        self.change(|state, _| {
            for (index, (info, interface)) in paths.into_iter().enumerate().skip(state.connecting.paths.len()) {
                state.connecting.interfaces.extend(interface.map(|interface| (index, interface)));
                state.connecting.paths.push(info.clone());
                state.session.add_path(index, info);
            }
            if !state.has_ended {
                state.connecting.remote.get_or_insert_with(|| remote.clone());
            }
        });
    }

    pub(super) fn refresh(self: &Arc<Self>) {
        let Some(remote) = self.state.lock().connecting.remote.clone() else { return };
        let core = self.clone();
        let refresh = async move {
            if remote.refresh().await.is_ok() {
                core.take_paths(remote);
            }
        };
        self.start_task(0, refresh, drop);
    }

    pub(super) fn dial(self: &Arc<Self>, dial: Dial) {
        if self.address.get().is_none() {
            return self.dial_locally(dial);
        }
        let state = self.state.lock();
        let Some((remote, info)) = state.connecting.remote.clone().zip(state.connecting.paths.get(dial.path)) else {
            return;
        };
        let fields = Fields {
            magic: MAGIC,
            session: self.key.into(),
            agent: self.agent.id.into(),
            rail: dial.id.into(),
            path: (dial.path as u16).into(),
            lane: dial.lane,
            lanes: info.lanes,
            rank: info.rank,
            carries_data: info.carries_data.into(),
            spares_first_lane: info.spares_first_lane.into(),
        };
        let patience = if info.transport == Transport::Rdma { 2 * RETRY_TIME } else { RETRY_TIME };
        drop(state);
        let (core, hello) = (self.clone(), [fields.as_bytes(), self.agent.options.name.as_bytes()].concat());
        let deadline = dial.is_retry.then(|| Instant::now() + patience);
        let task = async move {
            let dialed = before(deadline, remote.dial(dial.path, &hello, wire::maker(&core.agent))).await;
            let failure = match dialed {
                Some(Ok((wire, answer))) => core.take_dialed(dial, wire, &answer).err().map(|error| (error, false)),
                Some(Err(error)) => {
                    let is_gone = error.is_other_listener()
                        || error.is_wrong_secret()
                        || error.kind() == io::ErrorKind::ConnectionRefused
                            && error.refusal().is_none_or(|it| it == UNKNOWN_PEER);
                    Some((error.into(), is_gone))
                }
                None => Some((Error::new(ErrorKind::TimedOut, "no answer came"), false)),
            };
            core.change(|state, _| {
                failure
                    .into_iter()
                    .for_each(|(error, is_gone)| state.session.handle_dial_failure(dial, error, is_gone));
                state.connecting.tasks.remove(&dial.id)
            });
        };
        self.start_task(dial.id, task, |error| self.tell(|session| session.handle_dial_failure(dial, error, false)));
    }

    /// The answer has the listening agent's id, and then its name.
    fn take_dialed(self: &Arc<Self>, dial: Dial, wire: Wire, answer: &[u8]) -> Result<()> {
        let short = |_| Error::new(ErrorKind::PeerLost, "the listener's answer is short");
        let (agent, name) = U64::read_from_prefix(answer).map_err(short)?;
        self.identity.get_or_init(|| Identity { agent: agent.get(), name: String::from_utf8_lossy(name).into() });
        self.add_rail(wire.info(dial.id, dial.path, dial.lane)?, Link::Wire(Box::new(wire)));
        Ok(())
    }

    pub fn accepted(agent: &Arc<AgentCore>, server: Arc<Server>, hello: &Hello, address: SocketAddr) -> Arc<Self> {
        let core = Self::new(agent, hello.server_key(), Some(server), READY_TIME);
        core.address.get_or_init(|| address);
        core.identity.get_or_init(|| Identity { agent: hello.fields.agent.get(), name: hello.name.clone() });
        core
    }

    pub async fn accept(self: Arc<Self>, request: Request, hello: Hello) {
        /// Until its first rail is up, nothing else would end a session whose handler is dropped.
        struct First(Option<Arc<PeerCore>>);

        impl Drop for First {
            fn drop(&mut self) {
                let why = Error::new(ErrorKind::PeerLost, "the peer gave up its connect");
                self.0.take().inspect(|core| core.tell(|session| session.end(why)));
            }
        }

        let mut first = First(hello.is_first().then(|| self.clone()));
        let Fields { rail, path, lane, lanes, rank, carries_data, spares_first_lane, .. } = hello.fields;
        let (path, transport, interface) =
            (usize::from(path.get()), request.route.transport, request.interface.clone());
        let (carries_data, spares_first_lane) = (carries_data != 0, spares_first_lane != 0);
        let info =
            PathInfo { name: request.path_name.clone(), transport, rank, carries_data, lanes, spares_first_lane };
        let answer = [&self.agent.id.to_le_bytes()[..], self.agent.options.name.as_bytes()].concat();
        let Ok(connect::Link::Endpoint(wire)) = request.accept(&answer, wire::maker(&self.agent)).await else { return };
        let Ok(rail) = wire.info(rail.get(), path, lane) else { return };
        self.change(|state, _| {
            state.connecting.interfaces.extend(interface.map(|interface| (path, interface)));
            state.session.add_path(path, info);
        });
        self.add_rail(rail, Link::Wire(Box::new(wire)));
        first.0 = None;
    }
}

fn unusable_path(transport: Transport, cause: String) -> Path {
    Path {
        name: transport.to_string(),
        transport,
        state: PathState::Down,
        bytes: 0,
        peer_bytes: 0,
        in_flight: 0,
        retries: 0,
        speed: 0.0,
        silence: None,
        cause,
    }
}
