//! Connecting by name.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use dat_core::provider::fork::PerProcess;
use dat_core::{Address, ConnChange};
use locks::Mutex;
use zerocopy::IntoBytes;

use super::adapters::SharedAdapter;
use super::reactor::Runtime;
use super::transport::Transports;
use super::wire::{ACCEPTED, Answer, BACKLOG_FULL, Hello, MAGIC, Offer};
use super::{Route, Transport, adapters, failure, qualifier, resolve, unblock};
use crate::{Connection, Error, Options};

/// A fabric that drops the request says nothing. While tcp remains, RDMA gets this long, or so many times what the
/// offer took.
const RDMA_TIME: Duration = Duration::from_millis(250);
const RDMA_TIME_PER_OFFER: u32 = 50;
const LONGEST_RDMA_TIME: Duration = Duration::from_secs(2);
/// An RDMA address that has not answered is then left out for this long.
const SILENCE_TIME: Duration = Duration::from_secs(60);
const MOST_SILENT: usize = 1024;
const NOT_TAKEN_ON_SHM: &str =
    "the server is another user's, is in another network namespace, or is out of descriptors";
static SILENT: PerProcess<Mutex<VecDeque<(SocketAddr, Instant)>>> = PerProcess::new();

/// One of a name's addresses, and what has been found out about reaching it.
struct Target {
    server: SocketAddr,
    tcp: SharedAdapter,
    shm: Option<SharedAdapter>,
    /// Those that may still work.
    transports: Transports,
    /// Why the others do not.
    reasons: Vec<String>,
}

enum Reply {
    Accepted(Connection, Answer),
    Offer(Answer, Offer),
}

pub(super) async fn connect(name: String, options: &Options) -> Result<Connection, Error> {
    let (allowed, looked_up) = (Transports::allowed(&options.transports)?, name.clone());
    let targets = unblock(move |runtime| {
        resolve(&looked_up)?.into_iter().map(|it| Ok((it, Target::new(runtime, it, allowed)))).collect()
    });
    let (mut kind, mut causes) = (ErrorKind::Other, Vec::new());
    let targets: Vec<(SocketAddr, Result<Target, Error>)> = targets.await?;
    for (address, target) in targets {
        let error = match async { target?.connect(options).await }.await {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        kind = error.kind();
        let place = if address.to_string() == name { String::new() } else { format!("at {address}, ") };
        causes.push(place + &describe(&error));
    }
    Err(failure(kind, format_args!("cannot connect to {name}: {}", causes.join("; "))))
}

/// How long RDMA gets to connect, given what the first call took.
pub(crate) fn rdma_time(first_call: Duration) -> Duration {
    (first_call * RDMA_TIME_PER_OFFER).clamp(RDMA_TIME, LONGEST_RDMA_TIME)
}

fn describe(error: &Error) -> String {
    match error {
        Error::Ended { change: ConnChange::NonPeerRejected, .. } => "no udapl listener is there".into(),
        Error::Ended { cause, .. } => cause.clone(),
        other => other.to_string(),
    }
}

fn any_address_like(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { IpAddr::from(Ipv6Addr::UNSPECIFIED) },
        0,
    )
}

/// The address of the tcp adapter that calls `server`, which it makes specific.
pub(crate) fn tcp_address_for(server: &mut SocketAddr) -> SocketAddr {
    if server.ip().is_unspecified() {
        server.set_ip(if server.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    // Any other adapter might take a loopback address to mean its own.
    if server.ip().is_loopback() { *server } else { any_address_like(*server) }
}

pub(crate) fn is_on_this_host(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_ok()
}

pub(crate) fn source_for(peer: SocketAddr) -> Result<SocketAddr, Error> {
    net::route_source(peer).ok_or_else(|| failure(ErrorKind::NetworkUnreachable, "no route leads there"))
}

impl Target {
    /// It may block.
    fn new(runtime: &Runtime, mut server: SocketAddr, allowed: Transports) -> Result<Self, Error> {
        let tcp = adapters::shared_at(runtime, Transport::Tcp, tcp_address_for(&mut server))?;
        let mut target = Self { server, tcp, shm: None, transports: allowed, reasons: Vec::new() };
        for transport in Transport::ALL.into_iter().filter(|transport| !allowed.has(*transport)) {
            target.rule_out(transport, "not allowed here");
        }
        let open_shm = || is_on_this_host(server).then(|| adapters::shared(runtime, Transport::Shm, ""));
        match allowed.has(Transport::Shm).then(open_shm) {
            Some(Some(Ok(adapter))) => target.shm = Some(adapter),
            Some(Some(Err(error))) => target.rule_out(Transport::Shm, error),
            Some(None) => target.rule_out(Transport::Shm, "the server is on another host"),
            None => {}
        }
        // With no offer to ask for, one request makes the connection.
        if target.shm.is_none()
            && allowed.has(Transport::Rdma)
            && let Err(error) = adapters::rdma_interfaces()
        {
            target.rule_out(Transport::Rdma, error);
        }
        Ok(target)
    }

    fn rule_out(&mut self, transport: Transport, why: impl std::fmt::Display) {
        self.transports = self.transports.without(transport);
        self.reasons.push(format!("no {transport}: {why}"));
    }

    async fn connect(&mut self, options: &Options) -> Result<Connection, Error> {
        let (start, timeout) = (Instant::now(), options.connect_timeout);
        let mut hello =
            Hello { magic: MAGIC, transports: self.transports.0, server: self.server.into(), ..Hello::default() };
        let port = (self.server.into(), qualifier(self.server.port()));
        let (answer, offer) = match request(&self.tcp, options, port, &hello, timeout).await? {
            Reply::Accepted(connection, answer) => {
                self.rule_out_unserved(&answer);
                return Ok(self.finish(Transport::Tcp, (connection, answer)));
            }
            Reply::Offer(answer, offer) => (answer, offer),
        };
        let brief = rdma_time(start.elapsed());
        self.rule_out_unserved(&answer);
        (hello.token, hello.client) = (offer.token, answer.client);
        let mut kind = ErrorKind::ConnectionRefused;
        if let Some(adapter) = self.shm.clone().filter(|_| self.transports.has(Transport::Shm)) {
            let listener = (Address::LOOPBACK, offer.shm_qualifier.get());
            match request(&adapter, options, listener, &hello, timeout).await.and_then(accepted) {
                Ok(made) => return Ok(self.finish(Transport::Shm, made)),
                Err(Error::Ended { change: ConnChange::NonPeerRejected, .. }) => {
                    self.rule_out(Transport::Shm, NOT_TAKEN_ON_SHM);
                }
                Err(error) => {
                    kind = error.kind();
                    self.rule_out(Transport::Shm, describe(&error));
                }
            }
        }
        let has_fallback = self.transports.has(Transport::Tcp);
        let places = offer.rdma.into_iter().map(SocketAddr::from).filter(|place| place.port() != 0);
        for place in places.take(if self.transports.has(Transport::Rdma) { usize::MAX } else { 0 }) {
            let limit = has_fallback.then(|| timeout.map_or(brief, |timeout| timeout.min(brief)));
            match try_rdma(place, options, &hello, limit).await {
                Ok(made) => return Ok(self.finish(Transport::Rdma, made)),
                Err(error) => {
                    kind = error.kind();
                    self.reasons.push(format!("no rdma to {}: {}", place.ip(), describe(&error)));
                }
            }
        }
        if !has_fallback {
            return Err(failure(kind, self.reasons.join("; ")));
        }
        let made = request(&self.tcp, options, port, &hello, timeout).await.and_then(accepted)?;
        Ok(self.finish(Transport::Tcp, made))
    }

    fn rule_out_unserved(&mut self, answer: &Answer) {
        for transport in Transport::ALL {
            if self.transports.has(transport) && !Transports(answer.transports).has(transport) {
                self.rule_out(transport, "the server does not offer it at that address");
            }
        }
    }

    fn finish(&self, transport: Transport, (connection, answer): (Connection, Answer)) -> Connection {
        let why = match transport {
            Transport::Shm => "the server is on this host".into(),
            _ => self.reasons.join("; "),
        };
        connection.pump.state.lock().peer_data.clear();
        connection.pump.route.get_or_init(|| Route { transport, why, local: answer.client.into(), peer: self.server });
        connection
    }
}

/// With a `limit`, tcp remains to be tried.
async fn try_rdma(
    place: SocketAddr,
    options: &Options,
    hello: &Hello,
    limit: Option<Duration>,
) -> Result<(Connection, Answer), Error> {
    let is_recent = |(silent, since): &(SocketAddr, Instant)| *silent == place && since.elapsed() < SILENCE_TIME;
    if limit.is_some() && SILENT.get().lock().iter().any(is_recent) {
        return Err(failure(ErrorKind::TimedOut, "it did not answer within the last minute"));
    }
    let adapter = unblock(move |runtime| {
        adapters::rdma_interfaces()?;
        adapters::shared_at(runtime, Transport::Rdma, source_for(place)?)
    });
    let (adapter, listener) = (adapter.await?, (place.into(), place.port().into()));
    let made = request(&adapter, options, listener, hello, limit.or(options.connect_timeout)).await.and_then(accepted);
    if matches!(made, Err(Error::Ended { change: ConnChange::TimedOut | ConnChange::Unreachable, .. })) {
        let mut silent = SILENT.get().lock();
        silent.truncate(MOST_SILENT - 1);
        silent.push_front((place, Instant::now()));
    }
    made
}

async fn request(
    adapter: &SharedAdapter,
    options: &Options,
    listener: (Address, u64),
    hello: &Hello,
    timeout: Option<Duration>,
) -> Result<Reply, Error> {
    let connection = Connection::named(adapter, options, None)?;
    connection.endpoint().connect_once(listener, hello.as_bytes(), timeout)?;
    let (data, is_accepted) = match connection.established().await {
        Ok(()) => (connection.peer_data(), true),
        Err(Error::Ended { change: ConnChange::PeerRejected, private_data, .. }) => (private_data, false),
        Err(error) => return Err(error),
    };
    let why = match Answer::decode(&data) {
        Some((answer, _)) if is_accepted && answer.verdict == ACCEPTED => {
            return Ok(Reply::Accepted(connection, answer));
        }
        Some((answer, Some(offer))) if !is_accepted => return Ok(Reply::Offer(answer, offer)),
        Some((answer, _)) if answer.verdict == BACKLOG_FULL => "the server's backlog is full",
        Some(_) => "the server could not set up a connection; its log says why",
        None => "what listens there is not this version's listener by name",
    };
    connection.abort();
    Err(failure(ErrorKind::ConnectionRefused, why))
}

fn accepted(reply: Reply) -> Result<(Connection, Answer), Error> {
    match reply {
        Reply::Accepted(connection, answer) => Ok((connection, answer)),
        Reply::Offer(..) => Err(failure(ErrorKind::ConnectionRefused, "the server no longer offers that transport")),
    }
}
