//! Taking peers at a name. A thread checks each rail's request, and passes it to its peer's session.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};
use std::{fmt, io};

use dat_core::provider::fork;
use dat_core::{Address, ConnRequest, Event, EventQueue};
use locks::Mutex;
use zerocopy::IntoBytes;

use super::admission::Gate;
use super::agent::AgentCore;
use super::backlog::Backlog;
use super::device::Device;
use super::handshake::{Answer, Hello, NO_RESOURCES, NO_SESSION, Request, WRONG_SECRET};
use super::message::{MAX_PATHS, Place};
use super::peer::{Command, Shared};
use super::session::{self, Signal};
use super::{Call, Error, Peer, Result};
use crate::Transport;
use crate::names::{failure, unblock};
use crate::names::{listen_at_first, listen_on, listen_on_tcp, random};
use crate::waiters::{Waiters, poll_with_key};

/// The challenges that may be unanswered. The oldest gives way.
const CHALLENGES: usize = 16 * 1024;
/// How long the list of places is taken to hold.
const PLACES_TIME: Duration = Duration::from_millis(200);

/// Takes peers at a name. They reconnect through its port, which stays in use until it and all of them have gone.
pub struct Listener(Arc<Server>);

pub(super) struct Server {
    agent: Arc<AgentCore>,
    address: SocketAddr,
    gate: Gate,
    thread: OnceLock<Thread>,
    /// The first is at the name's TCP port. There are none once it has ended.
    services: Mutex<Vec<Service>>,
    state: Mutex<State>,
}

/// One adapter's listener.
struct Service {
    device: Arc<Device>,
    listener: dat_core::Listener,
    queue: EventQueue,
}

#[derive(Default)]
struct State {
    challenges: VecDeque<u64>,
    sessions: HashMap<u64, Arc<Shared>>,
    backlog: Backlog,
    /// The sessions that want the list of places.
    asking: Vec<u64>,
    tasks: Waiters,
    is_closed: bool,
}

impl Service {
    fn new(device: Arc<Device>, qualifier: Option<u64>) -> Result<Self, Error> {
        listen_on(&device.adapter, qualifier).map(|(listener, queue)| Self { device, listener, queue })
    }

    fn place(&self) -> Place {
        let (provider, qualifier) = (self.device.provider().into(), self.listener.qualifier());
        Place { provider, address: self.device.adapter.address(), qualifier }
    }
}

impl Listener {
    pub(super) fn start(agent: Arc<AgentCore>, name: String) -> Call<Self> {
        Call::new(async move {
            agent.check_process()?;
            unblock(move || listen_at_first(&name, |address| Self::at(&agent, address))).await
        })
    }

    fn at(agent: &Arc<AgentCore>, mut address: SocketAddr) -> Result<Self, Error> {
        let device = agent.devices.open(Transport::Tcp, &Address::from(address).to_string())?;
        let first = listen_on_tcp(&mut address, |qualifier| Service::new(device.clone(), Some(qualifier)))?;
        let gate = Gate::new()?;
        let (agent, services) = (agent.clone(), Mutex::new(vec![first]));
        let server =
            Arc::new(Server { agent, address, gate, thread: OnceLock::new(), services, state: Mutex::default() });
        let own = server.clone();
        let thread = fork::spawn("udapl-listen", move || own.serve());
        let thread = thread.map_err(|error| failure(error.kind(), format_args!("starting a thread: {error}")))?;
        server.thread.get_or_init(|| thread.thread().clone());
        Ok(Self(server))
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// Waits for a peer. As with a socket, peers connect whether or not this is waiting, up to 1,024 of them. Those
    /// that have left do not count, and still come out of this with their notifications.
    pub fn accept(&self) -> Call<Peer> {
        let server = self.0.clone();
        Call::new(async move {
            server.agent.check_process()?;
            let poll = |key, context: &mut Context<'_>| {
                let mut state = server.state.lock();
                let closed = || Err(Error::io(io::ErrorKind::NotConnected, "the listener has been closed"));
                let found = state.backlog.take().map(Ok).or_else(|| state.is_closed.then(closed));
                let _replaced = found.is_none().then(|| state.tasks.insert(key, context.waker()));
                drop(state);
                found.map_or(Poll::Pending, Poll::Ready)
            };
            let forget = |key| {
                let _waker = (!server.agent.is_inherited()).then(|| server.state.lock().tasks.remove(key));
            };
            poll_with_key(poll, forget).await
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.0.agent.is_inherited() {
            let backlog = self.0.change(|state| {
                state.is_closed = true;
                std::mem::take(&mut state.backlog)
            });
            if let count @ 1.. = backlog.unread_notifications() {
                log::warn!("closing {} with {count} notifications from peers that were never accepted", self.0.address);
            }
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.0.address).finish()
    }
}

impl Server {
    /// Makes a change, wakes whoever waits, and frees the port if nothing needs it. What it gives can be dropped unlocked.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let (mut state, mut to_wake) = (self.state.lock(), Vec::new());
        let given = change(&mut state);
        state.tasks.move_to(&mut to_wake);
        let has_ended = state.is_closed && state.sessions.is_empty();
        drop(state);
        if has_ended {
            self.services.lock().clear();
        }
        self.thread.get().inspect(|thread| thread.unpark());
        to_wake.into_iter().for_each(crate::waiters::wake);
        given
    }

    pub fn ask_places(&self, session: u64) {
        self.change(|state| state.asking.push(session));
    }

    pub fn note_ready(&self, session: u64) {
        self.change(|state| state.backlog.note_ready(session));
    }

    pub fn note_end(&self, session: u64) {
        self.change(|state| (state.sessions.remove(&session), state.backlog.note_end(session)));
    }

    fn serve(self: Arc<Self>) {
        let (waker, mut known) = (Waker::from(Signal::new()), None::<(Instant, Vec<Place>)>);
        loop {
            let mut services = self.services.lock();
            if services.is_empty() {
                return;
            }
            for (index, service) in services.iter().enumerate() {
                // An adapter that has closed gives errors until its service is replaced. Dropping a request refuses it.
                while let Poll::Ready(Ok(event)) = service.queue.poll_next(&mut Context::from_waker(&waker)) {
                    let Event::Request(request) = event else { continue };
                    if let Some(refusal) = self.take(&request, &service.device, index == 0) {
                        // It fails only if the requester has gone.
                        let _ = request.reject(refusal.as_bytes());
                    }
                }
            }
            let asking = std::mem::take(&mut self.state.lock().asking);
            if asking.is_empty() {
                drop(services);
                std::thread::park();
                continue;
            }
            known.take_if(|(since, _)| since.elapsed() > PLACES_TIME);
            let (_, places) = known.get_or_insert_with(|| (Instant::now(), self.places(&mut services)));
            let state = self.state.lock();
            asking
                .iter()
                .filter_map(|it| state.sessions.get(it))
                .for_each(|it| it.send(Command::Places(places.clone())));
        }
    }

    /// Passes a request on, or returns the answer that rejects it.
    fn take(self: &Arc<Self>, request: &ConnRequest, device: &Arc<Device>, is_first: bool) -> Option<Answer> {
        let signed = Request::decode(request.private_data()).filter(|_| !request.is_datagram())?;
        let (hello, mut state) = (signed.hello, self.state.lock());
        let (id, path) = (hello.session.get(), usize::from(hello.path.get()));
        let may_begin = is_first && path == 0 && !state.is_closed;
        if id == 0 {
            let challenge = random().ok().filter(|_| may_begin)?;
            state.challenges.truncate(CHALLENGES - 1);
            state.challenges.push_front(challenge);
            drop(state);
            let may_answer = self.gate.greet(&self.agent.admission, &hello, challenge, self.address);
            return Some(if may_answer { Answer::challenge(challenge) } else { Answer::new(NO_RESOURCES) });
        }
        // The peer of an earlier listener at this port is no stranger, though its secret may have gone with that one.
        if !state.sessions.contains_key(&id) && !state.challenges.contains(&id) {
            return Some(Answer::new(NO_SESSION));
        }
        let Some(acceptance) = self.gate.check(&self.agent.admission, &signed) else {
            drop(state);
            log::warn!("refusing {} at {}: {}", request.peer().0, self.address, self.agent.admission.refusal());
            return Some(Answer::new(WRONG_SECRET));
        };
        let carries_data = !is_first || self.agent.devices.may_open(Transport::Tcp);
        if path >= MAX_PATHS || !(if path == 0 { is_first } else { carries_data }) {
            return None;
        }
        let session = match state.sessions.get(&id).cloned() {
            Some(session) => session,
            None if !may_begin => return Some(Answer::new(NO_SESSION)),
            None => match self.begin(&mut state, &hello) {
                Ok(session) => session,
                Err(verdict) => return Some(Answer::new(verdict)),
            },
        };
        drop(state);
        session.send(Command::Accept(request.clone(), device.clone(), hello, acceptance));
        None
    }

    fn begin(self: &Arc<Self>, state: &mut State, hello: &Hello) -> Result<Arc<Shared>, u8> {
        let id = hello.session.get();
        state.challenges.remove(state.challenges.iter().position(|challenge| *challenge == id).ok_or(NO_SESSION)?);
        state.backlog.check_room()?;
        let shared = Shared::new(&self.agent);
        let started = session::start_server(&shared, self.clone(), id);
        started.inspect_err(|error| log::warn!("refusing a peer: {error}")).map_err(|_| NO_RESOURCES)?;
        state.sessions.insert(id, shared.clone());
        state.backlog.add(id, Peer::new(shared.clone()));
        state.asking.push(id);
        Ok(shared)
    }

    /// The devices, other than the name's own, that should take rails now.
    fn devices(&self) -> Vec<Arc<Device>> {
        let (devices, own) = (&self.agent.devices, self.address.ip());
        let mut interfaces = devices.rdma_interfaces();
        if !own.is_unspecified() {
            let has_address = !own.is_loopback() && !interfaces.is_empty();
            interfaces = has_address.then(|| Address::from(self.address).to_string()).into_iter().collect();
        }
        let shm = devices.may_open(Transport::Shm).then(|| devices.open(Transport::Shm, ""));
        let opened = shm.into_iter().chain(interfaces.iter().map(|name| devices.open(Transport::Rdma, name)));
        let opened = opened.filter_map(|it| it.inspect_err(|error| log::debug!("at {}: {error}", self.address)).ok());
        let is_covered =
            |device: &Arc<Device>| device.adapter.address().socket(0).is_some_and(|it| self.covers(it.ip()));
        opened.filter(is_covered).chain(devices.given.iter().cloned()).collect()
    }

    /// `0.0.0.0` does not stand for IPv6 addresses.
    fn covers(&self, ip: IpAddr) -> bool {
        ip.is_ipv4() || self.address.is_ipv6()
    }

    /// Listens on devices that have come or come back, and lists where rails are taken.
    fn places(&self, services: &mut Vec<Service>) -> Vec<Place> {
        let devices = self.devices();
        services.retain(|service| !service.device.is_closed());
        for device in devices {
            if !services.iter().any(|service| Arc::ptr_eq(&service.device, &device)) {
                let qualifier = (device.transport == Transport::Shm).then(random).transpose();
                let service = qualifier.and_then(|qualifier| Service::new(device, qualifier));
                services.extend(service.inspect_err(|error| log::warn!("at {}: {error}", self.address)));
            }
        }
        let mut places: Vec<_> = services[1..].iter().map(Service::place).collect();
        if self.agent.devices.may_open(Transport::Tcp) {
            let called = services[0].place();
            let others = self.address.ip().is_unspecified().then(net::interfaces).into_iter().flatten();
            let others = others.map(|interface| interface.address()).filter(|address| self.covers(address.ip()));
            places.push(Place { qualifier: 0, ..called.clone() });
            places.extend(others.map(|address| Place { address: address.into(), ..called.clone() }));
        }
        places.truncate(MAX_PATHS - 1);
        places
    }
}
