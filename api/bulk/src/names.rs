//! Names, ports and the adapters that they need.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use dat_core::provider::{Entry, fork, inventory};
use dat_core::{Abilities, Adapter, AdapterOptions, AsyncKind, Event, EventQueue, OpenError, Streams};
use net::PRIVILEGED_PORTS;

use crate::{Error, Transport};

const VARIABLE: &str = "UDAPL_TRANSPORTS";
pub(crate) const ALL: [Transport; 3] = [Transport::Shm, Transport::Rdma, Transport::Tcp];
const REQUESTS: u32 = 4096;
const RDMA_TIME: Duration = Duration::from_millis(250);
const RDMA_TIME_PER_OFFER: u32 = 50;
const LONGEST_RDMA_TIME: Duration = Duration::from_secs(2);

pub(crate) fn failure(kind: ErrorKind, message: impl Display) -> Error {
    match kind {
        ErrorKind::InvalidInput => Error::invalid(message),
        ErrorKind::TimedOut => Error::new(crate::ErrorKind::TimedOut, message),
        kind => Error::io(kind, message),
    }
}

fn io_kind(error: &Error) -> ErrorKind {
    io::Error::from(error.clone()).kind()
}

/// Looking up a name and opening an adapter can take milliseconds, so they are done on a thread of their own.
pub(crate) async fn unblock<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = futures_channel::oneshot::channel();
    // Sending fails only if the future has been dropped.
    let spawned = fork::spawn("udapl-setup", move || drop(sender.send(job())));
    spawned.map_err(|error| dat_core::Error::os("starting a thread", error))?;
    receiver.await.unwrap_or_else(|_| Err(failure(ErrorKind::Other, "the thread that set it up panicked")))
}

/// At least one address.
pub(crate) fn resolve(name: &str) -> Result<Vec<SocketAddr>, Error> {
    let found = name.to_socket_addrs();
    let found = found.map_err(|error| failure(error.kind(), format_args!("`{name}` is no HOST:PORT here: {error}")))?;
    let addresses: Vec<_> = found.map(canonical).collect();
    if addresses.is_empty() {
        Err(failure(ErrorKind::NotFound, format_args!("`{name}` has no address")))
    } else {
        Ok(addresses)
    }
}

fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// The qualifier that tcp maps to a port.
pub(crate) fn qualifier(port: u16) -> u64 {
    u64::from(port) + if port < 1024 { PRIVILEGED_PORTS } else { 0 }
}

pub(crate) fn listen_on(adapter: &Adapter, qualifier: Option<u64>) -> Result<(dat_core::Listener, EventQueue), Error> {
    let queue = adapter.create_queue_for(Streams::REQUESTS, REQUESTS.min(adapter.attributes().limits.max_events))?;
    Ok((adapter.listen(qualifier, &queue)?, queue))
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
        let port = if address.port() == 0 {
            picked().map_err(|error| failure(error.kind(), error))?.port()
        } else {
            address.port()
        };
        match listen(qualifier(port)) {
            // Another program has just taken it.
            Err(error) if io_kind(&error) == ErrorKind::AddrInUse && address.port() == 0 => {}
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
        kind = io_kind(&error);
        causes.push(if kind == ErrorKind::AddrInUse { format!("{address} is in use") } else { error.to_string() });
    }
    Err(failure(kind, format_args!("cannot listen on {name}: {}", causes.join("; "))))
}

/// How long RDMA gets to connect, given what the first call took.
pub(crate) fn rdma_time(first_call: Duration) -> Duration {
    (first_call * RDMA_TIME_PER_OFFER).clamp(RDMA_TIME, LONGEST_RDMA_TIME)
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

fn provider(transport: Transport) -> Result<&'static Entry, Error> {
    let (name, absence) = match transport {
        Transport::Shm => ("shm", "this system has no shm provider"),
        Transport::Rdma if cfg!(windows) => ("cma", "RDMA devices work only on Linux"),
        Transport::Rdma => ("cma", "this program was built without the cargo feature `rdma`"),
        _ => ("tcp", "the tcp provider is not linked; use this crate through `udapl`"),
    };
    let entry = inventory::iter::<Entry>.into_iter().find(|entry| entry.name == name);
    entry.ok_or_else(|| failure(ErrorKind::Unsupported, absence))
}

/// The interfaces that have an RDMA device. There is at least one.
pub(crate) fn rdma_interfaces() -> Result<Vec<String>, Error> {
    let interfaces = (provider(Transport::Rdma)?.discover)();
    if interfaces.is_empty() {
        Err(failure(ErrorKind::Unsupported, "this host has no RDMA device"))
    } else {
        Ok(interfaces)
    }
}

pub(crate) fn name(transport: Transport, parameters: &str) -> Result<String, Error> {
    let provider = provider(transport)?.name;
    Ok(if parameters.is_empty() { provider.into() } else { format!("{provider}:{parameters}") })
}

pub(crate) fn open(transport: Transport, parameters: &str) -> Result<Adapter, Error> {
    let (entry, name) = (provider(transport)?, name(transport, parameters)?);
    let opened = Adapter::from_provider(&name, &AdapterOptions::default(), |host| (entry.open)(parameters, host));
    let adapter = opened.map_err(|error| failure(kind_of_open(&error), error))?;
    if !adapter.attributes().abilities.contains(Abilities::IMMEDIATE | Abilities::WAITING_SENDS) {
        return Err(failure(ErrorKind::Unsupported, format_args!("{name} has no immediate data, as on iWARP")));
    }
    Ok(adapter)
}

/// Nobody else reads the async queue. Each of its other errors also ends a connection, which reports it.
pub(crate) fn has_failed(adapter: &Adapter) -> bool {
    let Ok(queue) = adapter.async_queue() else { return true };
    std::iter::from_fn(|| queue.try_next().transpose())
        .any(|event| !matches!(event, Ok(Event::Async(error)) if error.kind != AsyncKind::AdapterCatastrophic))
}

fn kind_of_open(error: &OpenError) -> ErrorKind {
    match error {
        OpenError::NoSuchInterface { .. } | OpenError::PortDown { .. } => ErrorKind::AddrNotAvailable,
        OpenError::NoPermission { .. } => ErrorKind::PermissionDenied,
        OpenError::Other(error) => kind_of(error),
        _ => ErrorKind::Other,
    }
}

pub(crate) fn kind_of(error: &dat_core::Error) -> ErrorKind {
    use dat_core::Error::*;
    match error {
        Invalid { .. } | TooLarge { .. } | Foreign(_) => ErrorKind::InvalidInput,
        QualifierInUse(_) => ErrorKind::AddrInUse,
        InvalidAddress(_) => ErrorKind::AddrNotAvailable,
        Unsupported(_) => ErrorKind::Unsupported,
        TimedOut => ErrorKind::TimedOut,
        LockedMemory { .. } | Exhausted { resource: "memory", .. } => ErrorKind::OutOfMemory,
        AdapterFailed(_) => ErrorKind::NetworkDown,
        Os { source, .. } => source.kind(),
        _ => ErrorKind::Other,
    }
}

/// A set of transports, as it travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Transports(pub u8);

impl Transports {
    pub fn has(self, transport: Transport) -> bool {
        self.0 >> transport as u8 & 1 == 1
    }

    /// Those that both the options and the environment allow. There is at least one.
    pub fn allowed(wanted: &[Transport]) -> Result<Self, Error> {
        let text = std::env::var_os(VARIABLE).unwrap_or_default();
        let listed = Self::parse(&text.to_string_lossy())?;
        let allowed: Self = wanted.iter().copied().filter(|transport| listed.has(*transport)).collect();
        let none = format!("no transport is allowed: the options have {wanted:?}, and {VARIABLE} is {text:?}");
        if allowed.0 == 0 { Err(failure(ErrorKind::InvalidInput, none)) } else { Ok(allowed) }
    }

    /// An empty list restricts nothing.
    fn parse(list: &str) -> Result<Self, Error> {
        let words = list.split([',', ' ', '\t', '\r', '\n']).filter(|word| !word.is_empty());
        let find = |word: &str| {
            let unknown = format!("{VARIABLE} has `{word}`; it takes shm, rdma and tcp, with commas between");
            let known = ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(word));
            known.ok_or_else(|| failure(ErrorKind::InvalidInput, unknown))
        };
        let listed: Self = words.map(find).collect::<Result<_, _>>()?;
        Ok(if listed.0 == 0 { ALL.into_iter().collect() } else { listed })
    }
}

impl FromIterator<Transport> for Transports {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> Self {
        Self(transports.into_iter().fold(0, |bits, transport| bits | 1 << transport as u8))
    }
}
