//! Connections by name. As with a socket, a listener makes them whether or not the program is waiting for one.

use std::fmt::{self, Display};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use connect::{Adapters, Connector, Device, Request, Service, Transport};
use dat_core::provider::fork::{PerProcess, Process};

use crate::backlog::Backlog;
use crate::link::{Link, Offer};
use crate::pump::{Prepared, Role};
use crate::signal::{Wait, until};
use crate::{Connection, Error, Options};

static ADAPTERS: PerProcess<Adapters> = PerProcess::new();

/// Listens at a name such as `"0.0.0.0:7000"`, on every transport that can serve it. Port 0 takes a free one.
pub async fn listen(name: impl Display) -> Result<Listener, Error> {
    Options::default().listen(name).await
}

/// Connects to the listener at a name such as `"host:7000"`: by shm on the same host, else by RDMA, else by tcp.
pub async fn connect(name: impl Display) -> Result<Connection, Error> {
    Options::default().connect(name).await
}

impl Options {
    /// As [`listen`], with these settings.
    pub async fn listen(&self, name: impl Display) -> Result<Listener, Error> {
        let server = Arc::new(Server {
            options: self.clone(),
            backlog: Backlog::new(self.backlog),
            promises: Arc::default(),
            is_for_streams: AtomicBool::new(false),
            process: Process::current(),
        });
        let (name, answering) = (name.to_string(), server.clone());
        let connector = self.connector(Service::Messages)?;
        let listener = connector.listen(&name, move |request| answering.clone().answer(request)).await?;
        Ok(Listener { listener, server, wait: Wait::default() })
    }

    /// As [`connect()`], with these settings.
    pub async fn connect(&self, name: impl Display) -> Result<Connection, Error> {
        self.connect_for(Service::Messages, name.to_string()).await
    }

    pub(crate) async fn connect_for(&self, service: Service, name: String) -> Result<Connection, Error> {
        let (options, deadline) =
            (self.clone(), self.connect_timeout.and_then(|time| Instant::now().checked_add(time)));
        let prepare = move |device: &Device| options.prepare(device, Role::Client(device));
        Ok(match self.connector(service)?.connect(&name, prepare).await? {
            (connect::Link::Endpoint(prepared), route) => Connection::new(prepared.start(), Some(route)),
            (connect::Link::Socket(socket), route) => {
                let link = Link::join(route.transport, socket, deadline).await;
                let explain =
                    |error: io::Error| io::Error::new(error.kind(), format!("cannot connect to {name}: {error}"));
                Connection::on_link(link.map_err(|error| Error::Io(explain(error)))?, route)
            }
        })
    }

    fn connector(&self, service: Service) -> Result<Connector, Error> {
        Ok(Connector::new(service, &self.for_names(), ADAPTERS.get_or_init(|_| Adapters::lingering()))?)
    }

    /// Anyone may connect by name, so each connection has a zone of its own.
    fn prepare(&self, device: &Device, role: Role<'_>) -> io::Result<Prepared> {
        Ok(Prepared::new(&device.create_zone().map_err(Error::from)?, self, role)?)
    }
}

/// Takes connections at a name, on every transport that can serve it. Dropping it resets those not yet accepted.
pub struct Listener {
    listener: connect::Listener,
    server: Arc<Server>,
    /// That of `poll_accept`.
    wait: Wait,
}

struct Server {
    options: Options,
    backlog: Backlog<Connection>,
    /// Each connection that is being made holds a clone, for its place in the backlog.
    promises: Arc<()>,
    is_for_streams: AtomicBool,
    process: Process,
}

impl Listener {
    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// Waits for a connection.
    pub async fn accept(&self) -> Result<Connection, Error> {
        Ok(until(|wait, context| self.server.poll_accept(wait, context)).await)
    }

    /// As [`accept`](Self::accept), for the one task that owns the listener.
    pub fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<Result<Connection, Error>> {
        self.server.poll_accept(&mut self.wait, context).map(Ok)
    }

    /// Makes later connections for streams, whatever their clients ask for.
    #[cfg(feature = "tokio")]
    pub(crate) fn serve_streams(&self) {
        self.server.is_for_streams.store(true, Relaxed);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.server.reset_unaccepted();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}

impl Server {
    fn poll_accept(&self, wait: &mut Wait, context: &Context<'_>) -> Poll<Connection> {
        let connection = ready!(self.backlog.poll_pop(wait, context));
        if connection.link().is_none() {
            connection.pump().change(|state| state.inbound.is_accepted = true);
        }
        Poll::Ready(connection)
    }

    async fn answer(self: Arc<Self>, mut request: Request) {
        let (others, _promise) = (Arc::strong_count(&self.promises) - 1, self.promises.clone());
        if !self.backlog.has_room(others, Connection::is_deserted) {
            return request.refuse("the server's backlog is full");
        }
        if self.is_for_streams.load(Relaxed) {
            request.service = Service::Stream;
        }
        let (route, server) = (request.route.clone(), self.clone());
        // The memory is ready before the answer leaves, so that the client wakes once for both.
        let offer = match Offer::new(request.service == Service::Stream && route.transport == Transport::Shm) {
            Ok(offer) => offer,
            Err(error) => return request.refuse(&format!("the server cannot make a stream's memory: {error}")),
        };
        let prepare = move |device: &Device| server.options.prepare(device, Role::Server(device));
        let made = match request.accept(&[], prepare).await {
            Ok(connect::Link::Endpoint(prepared)) => Ok(Connection::new(prepared.start(), Some(route))),
            Ok(connect::Link::Socket(socket)) => offer.send(socket).map(|link| Connection::on_link(link, route)),
            Err(error) => Err(error.into()),
        };
        match made {
            Ok(connection) => self.backlog.push(connection),
            Err(error) => log::debug!("a client left before its connection was made: {error}"),
        }
    }

    fn reset_unaccepted(&self) {
        while !self.process.is_inherited()
            && let Some(connection) = self.backlog.pop()
        {
            connection.abort();
        }
    }
}

impl Drop for Server {
    /// Some may have been under way when the listener was dropped.
    fn drop(&mut self) {
        self.reset_unaccepted();
    }
}
