//! Non-blocking TCP, with limits on what peers can hold before their handshake.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use dat_core::provider::fork::CloseOnFork;
use dat_core::provider::{End, ProgressThread};
use dat_core::{Address, Error, Result};
use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Token};
use net::Admission;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::FIRST_SOCKET;
use crate::socket::Stop;

/// More than a peer may send in all. The rest is left unread, so that no peer can hold the thread.
const READ_LIMIT: usize = 512;

/// The TCP port of a qualifier.
pub fn tcp_port(qualifier: u64) -> Result<u16> {
    match (qualifier as u16).wrapping_add(1000) {
        0 => Err(Error::Invalid { name: "qualifier", why: format!("{qualifier} + 1000 is TCP port 0") }),
        port => Ok(port),
    }
}

/// Whether an error means that the peer's host answered, or that it did not.
pub fn stop_of(error: &io::Error) -> Stop {
    use ErrorKind::*;
    match error.kind() {
        UnexpectedEof | ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe => Stop::Closed,
        _ => Stop::Silent,
    }
}

/// Sorts a failure of [`SocketFactory::dial`]: the network's answer is an event, and a lack of resources fails the call.
pub fn dial_failure(target: SocketAddr, error: io::Error) -> Result<End> {
    use ErrorKind::*;
    match error.kind() {
        ConnectionRefused => Ok(End::NoListener),
        HostUnreachable | NetworkUnreachable | NetworkDown | PermissionDenied | InvalidInput => {
            Ok(End::Unreachable(format!("{target}: {error}")))
        }
        _ => Err(Error::os("connecting a socket", error)),
    }
}

/// A connected or connecting socket.
pub struct Stream {
    socket: CloseOnFork<TcpStream>,
    token: Token,
    thread: ProgressThread,
    interest: Option<Interest>,
}

impl Stream {
    /// The token of its events, which is never used again.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether the peer's host has answered.
    pub fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    /// Our end's address.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Passes on what has arrived. The end of the stream is an error.
    pub fn read(&mut self, mut take: impl FnMut(&[u8])) -> io::Result<()> {
        let (mut buffer, mut total) = ([0; READ_LIMIT], 0);
        while total < READ_LIMIT {
            match (&*self.socket).read(&mut buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => {
                    total += count;
                    take(&buffer[..count]);
                }
                Err(error) => return self.unless_blocked(error),
            }
        }
        Ok(())
    }

    /// Writes what it can, and returns how much. If that is not all, an event says when to write again.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = match bytes {
            [] => 0,
            _ => (&*self.socket).write(bytes).or_else(|error| self.unless_blocked(error).map(|()| 0))?,
        };
        // A socket is watched only from its first write on, and for writing only if need be, which saves a wake-up.
        let wanted = if count < bytes.len() { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        match self.interest.replace(wanted) {
            None => self.thread.registry().register(&mut self.socket, self.token, wanted)?,
            Some(old) if old != wanted => self.thread.registry().reregister(&mut self.socket, self.token, wanted)?,
            Some(_) => {}
        }
        Ok(count)
    }

    fn unless_blocked(&self, error: io::Error) -> io::Result<()> {
        match error.kind() {
            ErrorKind::WouldBlock => Ok(()),
            ErrorKind::NotConnected => self.socket.take_error()?.map_or(Ok(()), Err),
            _ => Err(error),
        }
    }

    /// Closes it even if a forked child still holds the descriptor.
    pub fn close(self) {
        // It fails only if the peer has already gone.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// The source of an adapter's sockets, which needs no lock.
#[derive(Clone)]
pub struct SocketFactory {
    thread: ProgressThread,
    keepalive: TcpKeepalive,
    last_token: Arc<AtomicUsize>,
}

impl SocketFactory {
    /// Accepted sockets inherit these options from their listener.
    fn socket(&self, address: SocketAddr) -> io::Result<CloseOnFork<Socket>> {
        #[cfg(target_os = "linux")]
        let socket = CloseOnFork::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))?;
        #[cfg(not(target_os = "linux"))]
        let socket = CloseOnFork::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))
            .and_then(|socket| socket.set_nonblocking(true).map(|()| socket))?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&self.keepalive)?;
        // Programs choose qualifiers among the ephemeral ports, and can bind one only if our outgoing sockets allow
        // it too. On Windows the option would let another program take over a listener.
        socket.set_reuse_address(cfg!(unix))?;
        Ok(socket)
    }

    fn new_token(&self) -> Token {
        Token(self.last_token.fetch_add(1, Ordering::Relaxed) + 1)
    }

    fn stream(&self, socket: CloseOnFork<TcpStream>) -> Stream {
        Stream { socket, token: self.new_token(), thread: self.thread.clone(), interest: None }
    }

    /// Takes a socket that was [handed over](net::hand_over), and returns it with its peer's address.
    pub fn take_over(&self, qualifier: u64) -> Result<Option<(Stream, SocketAddr)>> {
        let Some(socket) = net::take_over(qualifier) else { return Ok(None) };
        let socket = socket.map(|socket| TcpStream::from_std(socket.into()));
        let peer = socket.peer_addr().map_err(|error| Error::os("taking over a socket", error))?;
        Ok(Some((self.stream(socket), peer)))
    }

    /// Starts connecting, and returns the socket with its local address. Write to it next, if only no bytes.
    pub fn dial(&self, target: SocketAddr) -> io::Result<(Stream, SocketAddr)> {
        let socket = self.socket(target)?;
        if let Err(error) = socket.connect(&target.into())
            && error.kind() != ErrorKind::WouldBlock
            && !is_in_progress(&error)
        {
            return Err(error);
        }
        let socket = socket.map(|socket| TcpStream::from_std(socket.into()));
        let local = socket.local_addr()?;
        // With no listener on an ephemeral port, the kernel may pick that very port and connect it to itself.
        if local == target {
            SockRef::from(&*socket).set_linger(Some(Duration::ZERO))?;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        Ok((self.stream(socket), local))
    }
}

/// An adapter's listening sockets.
pub struct Listeners {
    /// Where they come from.
    pub factory: SocketFactory,
    listeners: HashMap<Token, CloseOnFork<TcpListener>>,
    admission: Admission,
}

impl Listeners {
    /// Sockets whose peer has been silent for `dead_peer_time` are probed, so that none is held for ever.
    pub fn new(thread: ProgressThread, dead_peer_time: Duration) -> Listeners {
        let idle = dead_peer_time.clamp(Duration::from_secs(4), Duration::from_secs(3600));
        Listeners {
            factory: SocketFactory {
                thread,
                keepalive: TcpKeepalive::new().with_time(idle).with_interval(idle / 4),
                last_token: Arc::new(FIRST_SOCKET.0.into()),
            },
            listeners: HashMap::new(),
            admission: Admission::default(),
        }
    }

    /// Listens on the qualifier's port of `address`.
    pub fn open(&mut self, address: Address, qualifier: u64) -> Result<Token> {
        let port = tcp_port(qualifier)?;
        let address = address.socket(port).ok_or_else(|| Error::InvalidAddress(format!("{address} is not IP")))?;
        let token = self.factory.new_token();
        let listen = || {
            let socket = self.factory.socket(address)?;
            socket.bind(&address.into())?;
            socket.listen(crate::BACKLOG as i32)?;
            let mut listener = socket.map(|socket| TcpListener::from_std(socket.into()));
            self.factory.thread.registry().register(&mut listener, token, Interest::READABLE)?;
            Ok(listener)
        };
        let listener = listen().map_err(|error: io::Error| match error.kind() {
            ErrorKind::AddrInUse => Error::QualifierInUse(qualifier),
            ErrorKind::PermissionDenied => Error::Invalid {
                name: "qualifier",
                why: format!("{qualifier} is TCP port {port}, which is privileged"),
            },
            _ => Error::os("listening on a socket", error),
        })?;
        self.listeners.insert(token, listener);
        Ok(token)
    }

    /// Stops listening, even if a forked child still holds the descriptor.
    pub fn close(&mut self, listener: Token) {
        if let Some(listener) = self.listeners.remove(&listener) {
            // Where a listener cannot be shut down, closing it is all that there is to do.
            let _ = SockRef::from(&*listener).shutdown(Shutdown::Both);
        }
    }

    /// Notes an event, and returns whether it was a listener's.
    pub fn mark_ready(&mut self, token: Token) -> bool {
        let listens = self.listeners.contains_key(&token);
        if listens {
            self.admission.mark_ready(token);
        }
        listens
    }

    /// The next connection, with its listener. It counts as handshaking until [`forget`](Self::forget). Write to it next,
    /// if only no bytes.
    pub fn accept(&mut self, now: Instant) -> Option<(Token, Stream, SocketAddr)> {
        let (listener, (socket, peer)) = self.admission.accept(now, |token| {
            let listener = self.listeners.get(&token)?;
            Some(CloseOnFork::open_with(|| listener.accept()).map(|peer| (token, peer)))
        })?;
        let stream = self.factory.stream(socket);
        self.count(&stream, now);
        Some((listener, stream, peer))
    }

    /// Counts a socket as handshaking.
    pub fn count(&mut self, stream: &Stream, now: Instant) {
        self.admission.handshaking.insert(stream.token, now);
    }

    /// Notes that a socket's handshake has come, or that it has been closed.
    pub fn forget(&mut self, token: Token) {
        self.admission.handshaking.remove(token);
    }

    /// The handshaking socket that must make room next. Read it once more, and then [`evict`](Self::evict) it.
    pub fn next_overdue(&mut self, now: Instant) -> Option<Token> {
        self.admission.overdue(now)
    }

    /// Returns whether the socket was still handshaking. If so, it must be closed.
    pub fn evict(&mut self, token: Token, now: Instant) -> bool {
        self.admission.handshaking.evict(token, now)
    }

    /// A socket whose handshake is overdue, and must be closed.
    pub fn overdue(&mut self, now: Instant) -> Option<Token> {
        self.next_overdue(now).filter(|token| self.evict(*token, now))
    }

    /// When to call [`overdue`](Self::overdue) and [`accept`](Self::accept) again.
    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        self.admission.next_deadline(now)
    }
}

#[cfg(unix)]
fn is_in_progress(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINPROGRESS)
}

#[cfg(not(unix))]
fn is_in_progress(_: &io::Error) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use dat_core::provider::Poller;

    use super::*;

    fn listening() -> (Listeners, Token, u64) {
        let mut listeners = Listeners::new(Poller::new().unwrap().thread(), Duration::from_secs(30));
        let mut free = (20_000..30_000).filter_map(|it| Some((listeners.open(Address::LOOPBACK, it).ok()?, it)));
        let (listener, qualifier) = free.next().unwrap();
        (listeners, listener, qualifier)
    }

    fn mark_ready(listeners: &mut Listeners, listener: Token, qualifier: u64) -> std::net::TcpStream {
        let peer = std::net::TcpStream::connect(("127.0.0.1", tcp_port(qualifier).unwrap())).unwrap();
        assert!(listeners.mark_ready(listener));
        peer
    }

    /// The kernel may finish a connection a moment after `connect` returns.
    fn accept(listeners: &mut Listeners, listener: Token, now: Instant) -> Stream {
        let mut tries = (0..10_000).map(|_| {
            listeners.mark_ready(listener);
            listeners.accept(now).or_else(|| {
                std::thread::sleep(Duration::from_millis(1));
                None
            })
        });
        tries.find_map(|accepted| accepted).unwrap().1
    }

    #[test]
    fn qualifiers_map_to_ports_in_sixteen_bits() {
        assert_eq!([45_248, 65_000, 0xAFF_AB1E].map(|qualifier| tcp_port(qualifier).unwrap()), [46_248, 464, 44_806]);
        assert!(tcp_port(64_536).is_err());
        let (mut listeners, _, qualifier) = listening();
        assert!(
            matches!(listeners.open(Address::LOOPBACK, qualifier), Err(Error::QualifierInUse(it)) if it == qualifier)
        );
    }

    #[test]
    fn a_peer_that_sends_no_handshake_is_timed_out() {
        let ((mut listeners, listener, qualifier), now) = (listening(), Instant::now());
        let _peers = [(); 2].map(|()| mark_ready(&mut listeners, listener, qualifier));
        let [talker, silent] = [(); 2].map(|()| accept(&mut listeners, listener, now).token());
        assert!(listeners.accept(now).is_none());
        listeners.forget(talker);
        const TIME_LIMIT: Duration = Duration::from_secs(10);
        assert!(listeners.poll_timeout(now).is_some_and(|due| due > now && due <= now + TIME_LIMIT));
        assert_eq!(listeners.overdue(now + TIME_LIMIT / 2), None);
        assert_eq!([(); 2].map(|()| listeners.overdue(now + TIME_LIMIT)), [Some(silent), None]);
    }
}
