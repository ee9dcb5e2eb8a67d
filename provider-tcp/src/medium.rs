//! Making sockets, and turning them into links.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::time::Duration;

use dat_core::provider::End;
use dat_core::provider::fork::CloseOnFork;
use dat_core::{Abilities, Address, Attributes, Error, Result};
use mio::event::Source;
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use net::Interface;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use soft::Link;
use soft::Liveness;
use soft::sockets::{Answer, HandshakeMessage, Medium, ReactorHandle};

use crate::handshake::{PendingSocket, ending};
use crate::inbound::Inbound;
use crate::link::TcpLink;
use crate::outbound::Outbound;
use crate::qualifier::port;
use crate::stream::Stream;

const INSPECTION_PAUSE: Duration = Duration::from_millis(500);
/// The unanswered keepalive probes that end a connect. Windows keeps its default, which Wine 8 refuses to change.
const PROBES: u32 = if cfg!(windows) { 10 } else { 3 };
/// Past this, a time would overflow the clock sooner than it would pass.
const LONGEST_DEAD_PEER_TIME: Duration = Duration::from_secs(365 * 86_400);

pub struct Tcp {
    pub interface: Interface,
    pub dead_peer_time: Duration,
}

impl Tcp {
    fn dead_peer_time(&self) -> Duration {
        self.dead_peer_time.min(LONGEST_DEAD_PEER_TIME)
    }

    /// The address that a connection must be bound to, unless the kernel's own choice is right.
    fn source(&self, destination: SocketAddr) -> Option<SocketAddr> {
        let interface = &self.interface;
        if destination.ip().is_loopback() {
            // Such a listener sees 127.0.0.1 unless the socket is bound.
            let own = interface.address();
            let is_other = interface.is_loopback() && own.is_ipv4() && own.ip() != Ipv4Addr::LOCALHOST;
            return (is_other && destination.is_ipv4()).then_some(own);
        }
        let usable = || net::unsorted_addresses().unwrap_or_default();
        if interface.is_wildcard() { None } else { interface.source(destination, usable) }
    }

    /// Makes the socket for a connection.
    fn dialler(&self, destination: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
        let socket = new_socket(destination)?;
        if !destination.ip().is_loopback() {
            // Heartbeats begin with the accept. Until then, only the kernel can find that the host has gone silent.
            let pause = (self.dead_peer_time / (PROBES + 2)).clamp(Duration::from_secs(1), Duration::from_secs(32_767));
            let keepalive = TcpKeepalive::new().with_time(pause).with_interval(pause);
            socket.set_tcp_keepalive(&if cfg!(windows) { keepalive } else { keepalive.with_retries(PROBES) })?;
        }
        if let Some(source) = self.source(destination) {
            put_off_choosing_a_port(&socket);
            socket.bind(&source.into())?;
        }
        Ok(socket)
    }
}

fn new_socket(address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
    let socket = CloseOnFork::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
    socket.set_nonblocking(true)?;
    // Many qualifiers are ephemeral ports, and a listener can share one with a connection only if both say so. On
    // Windows the option would let a second listener take the port.
    if cfg!(unix) {
        socket.set_reuse_address(true)?;
    }
    // Loopback has no congestion, and a default such as BBR would model and pace it all the same. Any will work, though.
    #[cfg(target_os = "linux")]
    if address.ip().is_loopback() {
        let _ = socket.set_tcp_congestion(b"reno");
    }
    Ok(socket)
}

/// A port chosen at the bind is kept from every other destination, and takes ever longer to find.
#[cfg(target_os = "linux")]
fn put_off_choosing_a_port(socket: &Socket) {
    use std::os::fd::AsRawFd;
    let (on, len): (libc::c_int, _) = (1, size_of::<libc::c_int>() as libc::socklen_t);
    // SAFETY: the call reads `len` bytes of `on`. If it fails, the bind chooses a port, which works too.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, (&raw const on).cast(), len)
    };
}

#[cfg(not(target_os = "linux"))]
fn put_off_choosing_a_port(_: &Socket) {}

fn for_mio(socket: CloseOnFork<Socket>) -> CloseOnFork<TcpStream> {
    socket.map(|socket| TcpStream::from_std(socket.into()))
}

fn accepted(socket: CloseOnFork<TcpStream>, mut peer: SocketAddr) -> (PendingSocket, Address, u64) {
    peer.set_ip(peer.ip().to_canonical());
    (PendingSocket::new(socket), peer.into(), peer.port().into())
}

fn is_under_way(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::EINPROGRESS) {
        return true;
    }
    cfg!(windows) && error.kind() == ErrorKind::WouldBlock
}

/// A listening socket that frees its port when it is dropped, even if a forked child holds a copy.
pub struct Listener(CloseOnFork<TcpListener>);

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.0).shutdown(Shutdown::Both);
    }
}

impl Source for Listener {
    fn register(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.0.register(registry, token, interest)
    }

    fn reregister(&mut self, registry: &Registry, token: Token, interest: Interest) -> io::Result<()> {
        self.0.reregister(registry, token, interest)
    }

    fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
        self.0.deregister(registry)
    }
}

// SAFETY: it allocates nothing, and a link copies what it is given within the call.
unsafe impl Medium for Tcp {
    type Listener = Listener;
    type Socket = PendingSocket;
    type Link = TcpLink;

    const INTEREST: Interest = Interest::READABLE;

    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::new("tcp", self.interface.address().into());
        attributes.device = self.interface.name().into();
        attributes.abilities = soft::ABILITIES | Abilities::CROSS_PROCESS;
        (attributes.limits.max_reads_in, attributes.limits.max_reads_out) = (TcpLink::MAX_READS, TcpLink::MAX_READS);
        attributes
    }

    fn tick_period(&self) -> Duration {
        Liveness::new(self.dead_peer_time()).tick_period()
    }

    fn inspect(&self) -> Result<Option<Duration>, String> {
        if self.interface.is_loopback() || self.interface.is_wildcard() {
            return Ok(None);
        }
        self.interface.fault().map_or(Ok(Some(INSPECTION_PAUSE)), Err)
    }

    fn listen(&self, qualifier: u64) -> Result<Listener> {
        let address = self.interface.listening_at(port(qualifier));
        let listening = new_socket(address).and_then(|socket| {
            // Systems differ in whether `::` takes IPv4 connections by default.
            if address.is_ipv6() && address.ip().is_unspecified() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&address.into())?;
            socket.listen(i32::MAX)?;
            Ok(Listener(socket.map(|socket| TcpListener::from_std(socket.into()))))
        });
        listening.map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Error::QualifierInUse(qualifier),
            _ => Error::os("listening", error),
        })
    }

    fn accept(&self, listener: &Listener) -> io::Result<(PendingSocket, Address, u64)> {
        CloseOnFork::open_with(|| listener.0.accept()).map(|(socket, peer)| accepted(socket, peer))
    }

    fn take_over(&self, qualifier: u64) -> Option<io::Result<(PendingSocket, Address, u64)>> {
        let socket = for_mio(net::take_over(qualifier)?);
        Some(socket.peer_addr().map(|peer| accepted(socket, peer)))
    }

    fn serves(&self, listening: u64, requested: u64) -> bool {
        // A request that was sent to another port has been forwarded here, as by a tunnel.
        requested == listening || port(requested) != port(listening)
    }

    fn dial(&self, address: Address, qualifier: u64) -> Result<Result<PendingSocket, End>> {
        if let Some(socket) = net::take_over(qualifier) {
            return Ok(Ok(PendingSocket::new(for_mio(socket))));
        }
        let destination = self.interface.tcp_destination(address, port(qualifier))?;
        if self.interface.is_loopback() && !destination.ip().is_loopback() {
            let cause = format!("this adapter is on loopback, and {address} is not; open `tcp:<interface or address>`");
            return Ok(Err(End::Unreachable(cause)));
        }
        let socket = self.dialler(destination).map_err(|error| Error::os("making a socket", error))?;
        match socket.connect(&destination.into()) {
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable => Err(Error::Exhausted {
                resource: "local ports",
                detail: format!("none is free for {destination}; widen net.ipv4.ip_local_port_range"),
            }),
            Err(error) if !is_under_way(&error) => Ok(Err(ending("connecting", error))),
            _ => Ok(Ok(PendingSocket::new(for_mio(socket)))),
        }
    }

    fn send(&self, socket: &mut PendingSocket, handshake: &HandshakeMessage) -> Result<(), End> {
        socket.send(handshake)
    }

    fn is_sending(&self, socket: &PendingSocket) -> bool {
        !socket.unsent.is_empty()
    }

    fn receive(&self, socket: &mut PendingSocket) -> Result<Option<HandshakeMessage>, End> {
        socket.receive()
    }

    fn link(
        &self,
        mut pending: PendingSocket,
        handle: ReactorHandle,
        answer: Option<Answer<'_>>,
    ) -> Result<TcpLink, End> {
        pending.socket.0.set_nodelay(true).map_err(|error| ending("setting TCP_NODELAY", error))?;
        if let Some(answer) = answer {
            (answer.established)();
            pending.send(answer.handshake).map_err(|end| if end == End::Refused { End::Disconnected } else { end })?;
        }
        let PendingSocket { socket, unsent, unread } = pending;
        Ok(TcpLink::new(
            Stream::new(socket),
            Inbound::new(unread),
            Outbound::new(unsent),
            handle,
            self.dead_peer_time(),
        ))
    }
}
