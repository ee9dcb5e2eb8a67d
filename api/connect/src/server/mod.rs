//! Listening. As with a socket, calls are answered whether or not the program is waiting for one.

mod request;

use std::collections::HashMap;
use std::fmt;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::mem::ManuallyDrop;
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use dat_core::provider::fork::Process;
use locks::Mutex;
use mio::Token;
pub use request::Request;

use crate::admission::{Admission, Key, random};
use crate::error::Cause;
use crate::host::{Card, Host};
use crate::local::Presence;
use crate::names::resolve;
use crate::route::Ports;
use crate::waiting::set_timer;
use crate::wire::{Offer, Port, Reason};
use crate::{Connector, Direction, Error, Result, Service, Socket, Task, Transport, sockets, spawn};

/// The reason for a transport that the listener's settings leave out.
pub(crate) const NOT_OFFERED: &str = "the server does not offer it";

/// Takes calls at a name. Dropping it frees the port.
pub struct Listener {
    server: ManuallyDrop<Arc<Server>>,
    tasks: Vec<Task>,
    process: Process,
}

type Handler = Box<dyn Fn(Request) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

struct Server {
    connector: Connector,
    address: SocketAddr,
    id: u64,
    user_key: Key,
    ports: Arc<Ports>,
    handler: Handler,
    /// Absent once the listener has been dropped.
    open: Mutex<Option<Open>>,
}

struct Open {
    /// They close in this order, so that the Unix socket's name is free when the port is.
    sockets: Vec<Socket>,
    presence: Result<Presence>,
}

/// The calls on one socket that have yet to say who they are and what they want.
#[derive(Default)]
struct Callers {
    admission: net::Admission,
    tasks: HashMap<Token, Task>,
    last_token: usize,
}

/// A call's place among them, which it gives up when this is dropped.
struct Unknown(Arc<Mutex<Callers>>, Token);

impl Drop for Unknown {
    fn drop(&mut self) {
        let mut callers = self.0.lock();
        callers.admission.handshaking.remove(self.1);
        callers.tasks.remove(&self.1);
    }
}

impl Connector {
    /// Listens at the first of a name's addresses that works. Port 0 takes a free one.
    ///
    /// `handler` gets each request of a caller that has been admitted. It and its future run on the thread that serves all
    /// the process's listeners, and must not block.
    pub async fn listen<F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &str,
        handler: impl Fn(Request) -> F + Send + Sync + 'static,
    ) -> Result<Listener> {
        let listen = async {
            let socket = bind_first(&resolve(name).await?)?;
            Listener::start(self, socket, Box::new(move |request| Box::pin(handler(request))))
        };
        listen.await.map_err(|error| error.reworded(format_args!("cannot listen on {name}: {error}")))
    }
}

fn bind_first(addresses: &[SocketAddr]) -> Result<Socket> {
    let (mut kind, mut causes) = (ErrorKind::Other, Vec::new());
    for address in addresses {
        match sockets::listen(*address) {
            Ok(socket) => return Ok(socket),
            // At another of the name's addresses, it would share the name with whoever has this one.
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                return Err(error.reworded(format_args!("{address} is in use")));
            }
            Err(error) => {
                kind = error.kind();
                causes.push(format!("at {address}, {error}"));
            }
        }
    }
    Err(Error::new(kind, causes.join("; ")))
}

impl Listener {
    fn start(connector: &Connector, socket: Socket, handler: Handler) -> Result<Self> {
        let (address, user_key) = (sockets::local_address(&socket)?, random()?);
        let knows_users =
            connector.0.service == Service::Bulk && !matches!(connector.0.admission, Admission::Secret(_));
        let (presence, local) = match Presence::announce(address, knows_users.then_some(user_key)) {
            Ok((presence, local)) => (Ok(presence), local),
            Err(error) if matches!(connector.0.admission, Admission::SameUser) => {
                return Err(error.reworded(format_args!("it has no secret, and could not know its own user: {error}")));
            }
            Err(error) => (Err(error), None),
        };
        if let (Err(error), true) = (&presence, connector.allows(Transport::Shm)) {
            log::warn!("listening on {address} with no shm: {error}");
        }
        let sockets: Vec<_> = local.into_iter().chain([socket]).collect();
        let count = sockets.len();
        let server = Arc::new(Server {
            connector: connector.clone(),
            address,
            id: u64::from_le_bytes(random()?).max(1),
            user_key,
            ports: Ports::new(),
            handler,
            open: Mutex::new(Some(Open { sockets, presence })),
        });
        let mut listener =
            Self { server: ManuallyDrop::new(server.clone()), tasks: Vec::new(), process: Process::current() };
        if !connector.allows(Transport::Tcp) && connector.0.given.is_empty() {
            let withheld = server.withheld();
            if withheld.len() == Transport::ALL.len() {
                let each: Vec<_> = withheld.iter().map(|it| format!("no {}: {}", it.transport, it.why)).collect();
                return Err(Error::new(ErrorKind::Unsupported, each.join("; ")));
            }
        }
        for index in 0..count {
            listener.tasks.push(spawn(server.clone().serve(index))?);
        }
        Ok(listener)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.server.address
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A forked child may find the server locked, and has none of its sockets.
        if self.process.is_inherited() {
            return;
        }
        let open = self.server.open.lock().take();
        // A child that is about to run another program may have the sockets for a moment longer.
        open.iter().flat_map(|open| &open.sockets).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        drop(open);
        self.tasks.iter().for_each(Task::abort);
        // SAFETY: this is its last use.
        unsafe { ManuallyDrop::drop(&mut self.server) }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.server.address).finish()
    }
}

/// Ends the calls that are still unknown when their listener goes.
struct Serving(Arc<Mutex<Callers>>);

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.lock().tasks.values().for_each(Task::abort);
    }
}

impl Server {
    /// Accepts on one of its sockets.
    async fn serve(self: Arc<Self>, index: usize) {
        let (serving, mut alarm) = (Serving(Arc::default()), None);
        poll_fn(|context| {
            let due = self.take_caller(index, &serving.0, context);
            alarm = due.map(|due| set_timer(due, context.waker()));
            Poll::Pending
        })
        .await
    }

    /// Takes at most one, which is then answered before the next is looked for. Returns when to call this again unwoken.
    fn take_caller(
        self: &Arc<Self>,
        index: usize,
        shared: &Arc<Mutex<Callers>>,
        context: &Context<'_>,
    ) -> Option<Instant> {
        let (now, callers, open) = (Instant::now(), &mut *shared.lock(), self.open.lock());
        let listener = &open.as_ref()?.sockets[index];
        while let Some(token) = callers.admission.overdue(now) {
            callers.admission.handshaking.evict(token, now);
            callers.tasks.remove(&token).inspect(Task::abort);
        }
        let wait = || listener.wait_on_thread(Direction::Read, context).and(Err(ErrorKind::WouldBlock.into()));
        let accept = |_| match sockets::accept(listener) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Some(wait()),
            accepted => Some(accepted),
        };
        callers.admission.mark_ready(Token(index));
        if let Some((socket, peer)) = callers.admission.accept(now, accept) {
            callers.last_token += 1;
            let token = Token(callers.last_token);
            // It cannot fail, since the thread that it needs is this one.
            if let Ok(task) = spawn(self.clone().answer(socket, peer, Unknown(shared.clone(), token))) {
                callers.admission.handshaking.insert(token, now);
                callers.tasks.insert(token, task);
            }
            // An accept that finds nobody costs almost as much as any other, so the kernel is asked to report the next.
            callers.admission.accept(now, |_| Some(wait()));
        }
        callers.admission.next_deadline(now)
    }

    /// Fails if the settings leave a transport out.
    fn check_allowed(&self, transport: Transport) -> Result<()> {
        if self.connector.allows(transport) {
            Ok(())
        } else {
            Err(Error::refused(NOT_OFFERED).because(Cause::NotOffered))
        }
    }

    /// A listener on an address of a card's keeps to that card. One on another, such as a management link's, has them all.
    fn cards(&self) -> Result<Vec<Card>> {
        self.check_allowed(Transport::Rdma)?;
        let (mut cards, ip) = (self.connector.cards("the server")?, self.address.ip());
        if ip.is_loopback() {
            return Err(Error::refused("the server listens on loopback, which no RDMA device serves"));
        }
        let is_its_own = |card: &Card| card.port.addresses.contains(&ip) && !card.port.is_management;
        if cards.iter().any(is_its_own) {
            cards.retain(is_its_own);
        }
        Ok(cards)
    }

    fn withheld(&self) -> Vec<Reason> {
        let has_local_socket = || match &*self.open.lock() {
            Some(Open { presence: Err(error), .. }) => Err(error.clone()),
            Some(Open { sockets, .. }) if sockets.len() == 1 => Err(Error::refused("shm works only on Linux")),
            _ => Ok(()),
        };
        let shm = self.check_allowed(Transport::Shm).and_then(|()| has_local_socket());
        let each = Transport::ALL.into_iter().zip([shm, self.cards().map(drop), self.check_allowed(Transport::Tcp)]);
        each.filter_map(|(transport, usable)| Some(Reason { transport, why: usable.err()?.to_string() })).collect()
    }

    /// Only a listener on a wildcard is at further links, and `0.0.0.0` does not stand for IPv6 addresses.
    fn links(&self) -> Vec<Port> {
        let (host, mut links) = (Host::now(), Vec::<Port>::new());
        let covered = host.link_addresses().filter(|own| own.ip().is_ipv4() || self.address.is_ipv6());
        for own in covered.filter(|own| self.connector.0.interfaces.allows(&[own.interface()])) {
            match links.iter_mut().find(|link| link.name == own.interface()) {
                Some(link) => link.addresses.push(own.ip()),
                None => links.push(Port { addresses: vec![own.ip()], ..Port::named(own.interface(), "") }),
            }
        }
        links
    }

    fn offer(&self, service: Service, direct: SocketAddr, is_local: bool) -> Offer {
        let takes_links = matches!(service, Service::Bulk | Service::Probe) && self.address.ip().is_unspecified();
        let given = self.connector.0.given.iter();
        Offer {
            listener: self.id,
            user_key: is_local.then_some(self.user_key),
            direct,
            links: if takes_links { self.links() } else { Vec::new() },
            cards: self.cards().unwrap_or_default().into_iter().map(|card| card.port).collect(),
            adapters: given.map(|device| Port::named(device.provider(), &device.address().to_string())).collect(),
            withheld: self.withheld(),
            idle_cards: self.connector.idle_cards(),
        }
    }
}
