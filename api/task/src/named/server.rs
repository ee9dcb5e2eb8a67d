//! Listening by name. As with a socket, connections are made whether or not the program is waiting for one.

use std::collections::VecDeque;
use std::fmt;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use dat_core::{Adapter, ConnRequest, Event, EventQueue, Streams};
use locks::Mutex;
use zerocopy::IntoBytes;

use super::adapters::SharedAdapter;
use super::reactor::Runtime;
use super::transport::Transports;
use super::wire::{ACCEPTED, Answer, BACKLOG_FULL, Hello, MAGIC, MAX_PLACES, NO_RESOURCES, OFFER, Offer};
use super::{Route, Transport, adapters, failure, qualifier, resolve};
use crate::waiters::{Key, Waiters, poll_with_key};
use crate::{Connection, Error, Options};

/// The requests that may wait for the adapter's thread, which answers each at once.
const REQUESTS: u32 = 4096;

/// Takes connections at a name, on every transport that can serve it. Dropping it resets those not yet accepted.
pub struct Listener(Arc<Server>);

struct Server {
    address: SocketAddr,
    options: Options,
    /// Those that it makes connections on.
    transports: Transports,
    /// The first is tcp's, which every client calls first.
    services: Vec<Service>,
    token: u64,
    owner: Key,
    waker: Waker,
    /// The wake-ups that have yet to be served. Whoever raises it from 0 serves them all.
    wake_ups: AtomicUsize,
    /// Accepted, and not yet established. A client that has turned to another transport leaves one that never is.
    pending: Mutex<Vec<Establishing>>,
    backlog: Mutex<Backlog>,
}

type Establishing = Pin<Box<dyn Future<Output = Result<Connection, Error>> + Send>>;

#[derive(Default)]
struct Backlog {
    connections: VecDeque<Connection>,
    tasks: Waiters,
    failure: Option<String>,
}

/// One adapter's listener.
struct Service {
    transport: Transport,
    adapter: SharedAdapter,
    listener: dat_core::Listener,
    queue: EventQueue,
}

pub(crate) fn listen_on(adapter: &Adapter, qualifier: Option<u64>) -> Result<(dat_core::Listener, EventQueue), Error> {
    let queue = adapter.create_queue_for(Streams::REQUESTS, REQUESTS.min(adapter.attributes().limits.max_events))?;
    Ok((adapter.listen(qualifier, &queue)?, queue))
}

impl Service {
    fn new(transport: Transport, adapter: SharedAdapter, qualifier: Option<u64>) -> Result<Self, Error> {
        listen_on(&adapter, qualifier).map(|(listener, queue)| Self { transport, adapter, listener, queue })
    }

    fn address(&self) -> Option<SocketAddr> {
        self.adapter.address().socket(self.listener.qualifier().try_into().ok()?)
    }
}

pub(crate) fn random() -> Result<u64, Error> {
    let number =
        getrandom::u64().map_err(|error| failure(ErrorKind::Other, format_args!("no random numbers: {error}")));
    number.map(|number| number.max(1))
}

/// Port 0 is replaced with one that the kernel has picked.
pub(crate) fn listen_on_tcp<T>(address: &mut SocketAddr, listen: impl Fn(u64) -> Result<T, Error>) -> Result<T, Error> {
    loop {
        let picked = || std::net::TcpListener::bind(*address)?.local_addr();
        let port = if address.port() == 0 { picked().map_err(Error::Io)?.port() } else { address.port() };
        match listen(qualifier(port)) {
            // Another program has just taken it.
            Err(error) if error.kind() == ErrorKind::AddrInUse && address.port() == 0 => {}
            result => return result.inspect(|_| address.set_port(port)),
        }
    }
}

/// Listens at the first of a name's addresses that works.
pub(crate) fn listen_at_first<T>(name: &str, listen: impl Fn(SocketAddr) -> Result<T, Error>) -> Result<T, Error> {
    let (mut kind, mut causes) = (ErrorKind::Other, Vec::new());
    for address in resolve(name)? {
        let error = match listen(address) {
            Ok(listener) => return Ok(listener),
            Err(error) => error,
        };
        kind = error.kind();
        causes.push(if kind == ErrorKind::AddrInUse { format!("{address} is in use") } else { error.to_string() });
    }
    Err(failure(kind, format_args!("cannot listen on {name}: {}", causes.join("; "))))
}

/// The RDMA adapters that `address` stands for.
fn rdma_adapters(runtime: &Runtime, address: SocketAddr) -> Result<Vec<Result<SharedAdapter, Error>>, Error> {
    if address.ip().is_loopback() {
        return Err(failure(ErrorKind::AddrNotAvailable, "no RDMA device has a loopback address"));
    }
    let interfaces = adapters::rdma_interfaces()?;
    if !address.ip().is_unspecified() {
        return Ok(vec![adapters::shared_at(runtime, Transport::Rdma, address)]);
    }
    let is_covered =
        |adapter: &SharedAdapter| adapter.address().socket(0).is_some_and(|own| own.is_ipv4() || address.is_ipv6());
    let found = interfaces.iter().map(|interface| adapters::shared(runtime, Transport::Rdma, interface));
    Ok(found.filter(|adapter| adapter.as_ref().map_or(true, is_covered)).collect())
}

impl Listener {
    /// It may block.
    pub(super) fn new(runtime: &Runtime, name: &str, options: Options) -> Result<Self, Error> {
        let allowed = Transports::allowed(&options.transports)?;
        listen_at_first(name, |address| Self::at(runtime, address, allowed, options.clone()))
    }

    fn at(runtime: &Runtime, mut address: SocketAddr, allowed: Transports, options: Options) -> Result<Self, Error> {
        let adapter = adapters::shared_at(runtime, Transport::Tcp, address)?;
        let tcp =
            listen_on_tcp(&mut address, |qualifier| Service::new(Transport::Tcp, adapter.clone(), Some(qualifier)))?;
        let (mut services, mut faults) = (vec![tcp], Vec::new());
        let mut add = |transport, adapter: Result<SharedAdapter, Error>, qualifier| match adapter
            .and_then(|adapter| Service::new(transport, adapter, qualifier))
        {
            Ok(service) => services.push(service),
            Err(error) => faults.push(format!("no {transport}: {error}")),
        };
        if allowed.has(Transport::Shm) {
            add(Transport::Shm, adapters::shared(runtime, Transport::Shm, ""), Some(random()?));
        }
        if allowed.has(Transport::Rdma) {
            let found = rdma_adapters(runtime, address).unwrap_or_else(|error| vec![Err(error)]);
            found.into_iter().for_each(|adapter| add(Transport::Rdma, adapter, None));
        }
        faults.iter().for_each(|fault| log::debug!("listening on {address} with {fault}"));
        let transports: Transports = services.iter().map(|it| it.transport).filter(|it| allowed.has(*it)).collect();
        if transports.0 == 0 {
            return Err(failure(ErrorKind::Unsupported, format_args!("tcp is not allowed; {}", faults.join("; "))));
        }
        let token = random()?;
        let server = Arc::new_cyclic(|this| Server {
            address,
            options,
            transports,
            services,
            token,
            owner: Key::new(),
            waker: Arc::new(ServerWaker(this.clone())).into(),
            wake_ups: AtomicUsize::new(0),
            pending: Mutex::default(),
            backlog: Mutex::default(),
        });
        server.serve();
        Ok(Self(server))
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.address
    }

    /// Waits for a connection. It fails only if the listener's adapter has been closed.
    pub async fn accept(&self) -> Result<Connection, Error> {
        let forget = |key| {
            let _waker = self.0.backlog.lock().tasks.remove(key);
        };
        poll_with_key(|key, context| self.0.poll_accept(key, context), forget).await
    }

    /// As [`accept`](Self::accept), for the one task that owns the listener.
    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Result<Connection, Error>> {
        self.0.poll_accept(self.0.owner, context)
    }
}

impl Drop for Listener {
    /// The adapter's thread may have the server for a moment longer, and the port must be free when this returns.
    fn drop(&mut self) {
        // It fails only if the adapter is closed.
        self.0.services.iter().for_each(|service| drop(service.listener.free()));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let unaccepted = self.backlog.get_mut().connections.iter();
        unaccepted.filter(|connection| !connection.pump.is_inherited()).for_each(Connection::abort);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.0.address).finish()
    }
}

struct ServerWaker(Weak<Server>);

impl Wake for ServerWaker {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|server| server.serve());
    }
}

impl Server {
    fn poll_accept(&self, key: Key, context: &Context<'_>) -> Poll<Result<Connection, Error>> {
        let mut backlog = self.backlog.lock();
        let failed = backlog.failure.as_ref().map(|cause| Err(failure(ErrorKind::NetworkDown, cause)));
        if let Some(result) = backlog.connections.pop_front().map(Ok).or(failed) {
            drop(backlog);
            result.iter().for_each(|connection| connection.pump.note_accepted());
            return Poll::Ready(result);
        }
        let _replaced = backlog.tasks.insert(key, context.waker());
        drop(backlog);
        Poll::Pending
    }

    fn serve(&self) {
        if self.wake_ups.fetch_add(1, Ordering::AcqRel) > 0 {
            return;
        }
        let (mut served, context) = (1, &mut Context::from_waker(&self.waker));
        while served > 0 {
            // Only this thread takes that lock now.
            let pending = &mut *self.pending.lock();
            self.services.iter().for_each(|service| self.take_requests(service, pending, context));
            self.take_established(pending, context);
            served = self.wake_ups.fetch_sub(served, Ordering::AcqRel) - served;
        }
    }

    fn take_requests(&self, service: &Service, pending: &mut Vec<Establishing>, context: &mut Context<'_>) {
        while let Poll::Ready(event) = service.queue.poll_next(context) {
            match event {
                // Dropping a request refuses it.
                Ok(Event::Request(request)) => pending.extend(self.answer(service, &request, pending.len())),
                Ok(_) => {}
                Err(error) if service.transport == Transport::Tcp => {
                    return self.tell_tasks(|backlog| backlog.failure = Some(error.to_string()));
                }
                Err(_) => return,
            }
        }
    }

    fn take_established(&self, pending: &mut Vec<Establishing>, context: &mut Context<'_>) {
        pending.retain_mut(|establishing| {
            let Poll::Ready(result) = establishing.as_mut().poll(context) else { return true };
            result.into_iter().for_each(|made| self.tell_tasks(|backlog| backlog.connections.push_back(made)));
            false
        });
    }

    fn tell_tasks(&self, change: impl FnOnce(&mut Backlog)) {
        let (mut backlog, mut to_wake) = (self.backlog.lock(), Vec::new());
        change(&mut backlog);
        backlog.tasks.move_to(&mut to_wake);
        drop(backlog);
        to_wake.into_iter().for_each(crate::waiters::wake);
    }

    /// Whether the backlog has room for one more. Peers that have gone and have left no data give up their places.
    fn has_place(&self, pending: usize) -> bool {
        let has_place = |backlog: &Backlog| backlog.connections.len() + pending < self.options.backlog.max(1) as usize;
        // Dropping a connection calls the library, so it waits until the backlog is unlocked.
        let _deserted: VecDeque<_>;
        let mut backlog = self.backlog.lock();
        if !has_place(&backlog) {
            (_deserted, backlog.connections) =
                backlog.connections.drain(..).partition(|connection| connection.pump.state.lock().is_deserted());
        }
        has_place(&backlog)
    }

    /// A reject fails only if the requester has gone.
    fn answer(&self, service: &Service, request: &ConnRequest, pending: usize) -> Option<Establishing> {
        let (hello, transport) = (Hello::decode(request.private_data())?, service.transport);
        // Behind a load balancer, a client may come back on tcp with another server's token.
        if transport != Transport::Tcp && hello.token.get() != self.token {
            return None;
        }
        let (peer, port) = request.peer();
        let peer = if transport == Transport::Shm { hello.client.into() } else { peer.socket(port as u16)? };
        let answer = |verdict| Answer { magic: MAGIC, verdict, transports: self.transports.0, client: peer.into() };
        let has_better = Transports(self.transports.0 & hello.transports).without(Transport::Tcp).0 != 0;
        let may_stay = self.transports.has(transport) && Transports(hello.transports).has(transport);
        if !self.has_place(pending) {
            return request.reject(answer(BACKLOG_FULL).as_bytes()).ok().and(None);
        }
        if transport == Transport::Tcp && (!may_stay || has_better && hello.token.get() == 0) {
            let offer = self.offer(hello.server.into());
            return request.reject(&[answer(OFFER).as_bytes(), offer.as_bytes()].concat()).ok().and(None);
        }
        let mut local = if self.address.ip().is_unspecified() { hello.server.into() } else { self.address };
        local.set_port(self.address.port());
        let why = "it is the best that the client found to work".into();
        let accepted = Connection::named(&service.adapter, &self.options, Some(request)).and_then(|connection| {
            let mut state = connection.pump.state.lock();
            (state.peer_data, state.is_unaccepted) = (Vec::new(), true);
            drop(state);
            connection.pump.route.get_or_init(|| Route { transport, why, local, peer });
            request.accept(connection.endpoint(), answer(ACCEPTED).as_bytes()).inspect_err(|_| connection.abort())?;
            Ok(connection)
        });
        match accepted {
            Ok(connection) => Some(Box::pin(async move { connection.established().await.map(|()| connection) })),
            Err(error) => {
                log::warn!("refusing {peer} on {transport}: {error}");
                request.reject(answer(NO_RESOURCES).as_bytes()).ok().and(None)
            }
        }
    }

    /// The RDMA address that the client called comes first.
    fn offer(&self, called: SocketAddr) -> Offer {
        let on = |transport| self.services.iter().filter(move |service| service.transport == transport);
        let mut places: Vec<_> = on(Transport::Rdma).filter_map(Service::address).collect();
        places.sort_by_key(|place| place.ip() != called.ip());
        Offer {
            token: self.token.into(),
            shm_qualifier: on(Transport::Shm).next().map_or(0, |service| service.listener.qualifier()).into(),
            rdma: std::array::from_fn::<_, MAX_PLACES, _>(|index| {
                places.get(index).map_or_else(Default::default, |it| (*it).into())
            }),
        }
    }
}
