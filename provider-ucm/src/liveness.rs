//! One idle TCP connection to each peer adapter that is known by its IP address.
//!
//! It does two things that datagrams cannot. It turns an IP address and a qualifier, which is all that many programs
//! pass around, into the queue pair that takes the peer's messages. And the peer's kernel closes it when the process
//! ends, whereas a destroyed queue pair just goes quiet.
//!
//! The listener sends its handshake first, and the other side answers only if it keeps the socket. Any further byte
//! closes the socket without meaning that its sender has gone, and its value says why.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cm::provider::{Listeners, Site, Stream, dial_failure, earliest, stop_of};
use cm::socket::Stop;
use cm::wire::{self, Address};
use dat_core::provider::{End, TimerKey, Timers};
use mio::Token;
use net::Admission;

/// TCP would wait a second before it repeated a lost SYN, so we dial again sooner, doubling this each time.
const FIRST_REDIAL: Duration = Duration::from_millis(50);
/// A peer's last datagrams may be just behind the end of its socket.
const LOSS_DELAY: Duration = Duration::from_millis(50);

/// The last byte on a socket whose handshake was too slow in coming.
const EVICTED: u8 = 0;
/// The last byte on a socket whose handshake names a queue pair that has been replaced.
const RENUMBERED: u8 = 1;

/// What a look-up finds.
#[derive(Clone, Copy)]
pub struct Listening {
    pub adapter: Address,
    /// The listener's own port, if its handshake names it.
    pub port: Option<u16>,
}

pub enum LivenessEvent {
    /// The outcome of [`LivenessSockets::look_up`].
    LookedUp(SocketAddr, Result<Listening, End>),
    /// An adapter has closed, or its process has ended.
    Lost(Address),
    /// An adapter's queue pair has a new number, so it no longer has this address.
    PeerRenumbered(Address),
    /// Our own has.
    Renumbered,
}

enum Stage {
    Connecting { target: SocketAddr, timeout: Duration, timer: TimerKey },
    Accepted,
    Established(Address),
}

struct LivenessSocket {
    stream: Stream,
    stage: Stage,
    received: Vec<u8>,
    unsent: Vec<u8>,
}

impl LivenessSocket {
    fn write(&mut self) -> io::Result<()> {
        self.stream.write(&self.unsent).map(|count| drop(self.unsent.drain(..count)))
    }
}

enum Due {
    Redial(Token),
    Loss(Address),
}

#[derive(Default)]
struct Peer {
    /// A peer is lost only with its last socket, so another that takes its name and closes does no harm.
    sockets: usize,
    targets: Vec<SocketAddr>,
}

pub struct LivenessSockets {
    site: Arc<Site>,
    number: u32,
    listeners: Listeners,
    /// Each listener's port.
    ports: HashMap<Token, u16>,
    sockets: HashMap<Token, LivenessSocket>,
    /// The look-ups under way.
    look_ups: HashMap<SocketAddr, Token>,
    peers: HashMap<Address, Peer>,
    targets: HashMap<SocketAddr, Listening>,
    timers: Timers<Due>,
    events: VecDeque<LivenessEvent>,
}

impl LivenessSockets {
    /// `number` is the queue pair that takes this adapter's messages.
    pub fn new(site: Arc<Site>, number: u32) -> LivenessSockets {
        LivenessSockets {
            listeners: Listeners::new(site.thread.clone(), site.dead_peer_time),
            site,
            number,
            ports: HashMap::new(),
            sockets: HashMap::new(),
            look_ups: HashMap::new(),
            peers: HashMap::new(),
            targets: HashMap::new(),
            timers: Timers::default(),
            events: VecDeque::new(),
        }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    /// Follows the queue pair to a new number, and tells every peer that has had the old one.
    pub fn set_number(&mut self, number: u32) {
        if std::mem::replace(&mut self.number, number) == number {
            return;
        }
        for (token, mut socket) in self.sockets.extract_if(|_, it| !matches!(it.stage, Stage::Connecting { .. })) {
            self.listeners.forget(token);
            socket.unsent.push(RENUMBERED);
            // It fails only if the peer has gone.
            let _ = socket.write();
            socket.stream.close();
        }
        self.peers.clear();
        self.targets.clear();
        self.events.push_back(LivenessEvent::Renumbered);
    }

    /// Takes connections for the listener on `qualifier`.
    pub fn listen(&mut self, address: dat_core::Address, qualifier: u64) -> dat_core::Result<Token> {
        self.listeners.open(address, qualifier).inspect(|listener| _ = self.ports.insert(*listener, qualifier as u16))
    }

    pub fn unlisten(&mut self, listener: Token) {
        self.listeners.close(listener);
        self.ports.remove(&listener);
    }

    /// The adapter that listened at `target` when it was looked up, if that adapter still lives.
    pub fn known(&self, target: SocketAddr) -> Option<Listening> {
        self.targets.get(&target).copied()
    }

    /// Notes that the adapter no longer listens there.
    pub fn forget(&mut self, target: SocketAddr) {
        if let Some(peer) = self.targets.remove(&target).and_then(|found| self.peers.get_mut(&found.adapter)) {
            peer.targets.retain(|listener| *listener != target);
        }
    }

    pub fn look_up(&mut self, target: SocketAddr, now: Instant) -> dat_core::Result<()> {
        self.dial(target, FIRST_REDIAL, now)
    }

    /// Gives up a look-up.
    pub fn cancel(&mut self, target: SocketAddr) {
        if let Some(LivenessSocket { stage: Stage::Connecting { timer, .. }, .. }) =
            self.look_ups.remove(&target).and_then(|token| self.sockets.remove(&token))
        {
            self.timers.cancel(timer);
        }
    }

    fn dial(&mut self, target: SocketAddr, timeout: Duration, now: Instant) -> dat_core::Result<()> {
        match self.listeners.factory.dial(target).and_then(|(mut stream, _)| stream.write(&[]).map(|_| stream)) {
            Ok(stream) => {
                let timer = self.timers.insert(now + timeout, Due::Redial(stream.token()));
                let stage = Stage::Connecting { target, timeout, timer };
                self.look_ups.insert(target, stream.token());
                self.sockets
                    .insert(stream.token(), LivenessSocket { stream, stage, received: Vec::new(), unsent: Vec::new() });
            }
            Err(error) => self.events.push_back(LivenessEvent::LookedUp(target, Err(dial_failure(target, error)?))),
        }
        Ok(())
    }

    pub fn handle_event(&mut self, token: Token, now: Instant) {
        if self.listeners.mark_ready(token) {
            return;
        }
        let Some(mut socket) = self.sockets.remove(&token) else { return };
        match self.advance(&mut socket) {
            Ok(true) => drop(self.sockets.insert(token, socket)),
            Ok(false) => socket.stream.close(),
            Err(error) => self.drop_socket(socket, &error, now),
        }
    }

    /// Returns whether the socket is worth keeping.
    fn advance(&mut self, socket: &mut LivenessSocket) -> io::Result<bool> {
        let nonsense = |why: String| io::Error::new(io::ErrorKind::InvalidData, format!("not a ucm adapter: {why}"));
        let open = socket.stream.read(|bytes| socket.received.extend_from_slice(bytes));
        if !matches!(socket.stage, Stage::Established(_))
            && let Some((adapter, port)) =
                wire::read_listeners_handshake(&socket.received).map_err(|error| nonsense(error.to_string()))?
        {
            socket.received = socket.received.split_off(wire::HEADER_LEN);
            // The handshake names the GID that requests will come from, so that the peer ties them to this socket.
            let own = self.site.paths.between(None, adapter.gid.to_canonical()).map_err(io::Error::other)?;
            let local = own.address(own.towards(adapter.gid).map_err(io::Error::other)?, self.number);
            let peer = self.peers.entry(adapter).or_default();
            if let Stage::Connecting { target, timer, .. } = socket.stage {
                self.timers.cancel(timer);
                self.look_ups.remove(&target);
                peer.targets.push(target);
                self.targets.insert(target, Listening { adapter, port });
                self.events.push_back(LivenessEvent::LookedUp(target, Ok(Listening { adapter, port })));
                if peer.sockets > 0 {
                    return Ok(false);
                }
                socket.unsent = wire::handshake(local);
            }
            peer.sockets += 1;
            socket.stage = Stage::Established(adapter);
            self.listeners.forget(socket.stream.token());
        }
        if let (Stage::Established(adapter), Some(last)) = (&socket.stage, socket.received.first()) {
            self.events.extend((*last == RENUMBERED).then_some(LivenessEvent::PeerRenumbered(*adapter)));
            return Err(nonsense("bytes follow its handshake".into()));
        }
        open.and_then(|()| socket.write()).map(|()| true)
    }

    fn drop_socket(&mut self, socket: LivenessSocket, error: &io::Error, now: Instant) {
        let closed = stop_of(error) == Stop::Closed;
        match socket.stage {
            Stage::Connecting { target, timer, .. } => {
                self.timers.cancel(timer);
                self.look_ups.remove(&target);
                let end = if closed { End::NoListener } else { End::Unreachable(format!("{target}: {error}")) };
                self.events.push_back(LivenessEvent::LookedUp(target, Err(end)));
            }
            Stage::Accepted => self.listeners.forget(socket.stream.token()),
            Stage::Established(adapter) => self.release(adapter, closed, now),
        }
        socket.stream.close();
    }

    fn release(&mut self, adapter: Address, closed: bool, now: Instant) {
        let Some(peer) = self.peers.get_mut(&adapter) else { return };
        peer.sockets -= 1;
        if peer.sockets == 0 {
            peer.targets.iter().for_each(|target| _ = self.targets.remove(target));
            self.peers.remove(&adapter);
            // A socket that went silent proves nothing about the fabric, which has its own probes.
            if closed {
                self.timers.insert(now + LOSS_DELAY, Due::Loss(adapter));
            }
        }
    }

    fn make_room(&mut self, now: Instant) {
        while let Some(token) = self.listeners.next_overdue(now) {
            // Its handshake may have come, with an event that is still to be served.
            self.handle_event(token, now);
            if self.listeners.evict(token, now)
                && let Some(mut socket) = self.sockets.remove(&token)
            {
                // Its handshake may only be slow, and then it must not take a bare close for our death.
                let _ = socket.stream.write(&[EVICTED]);
            }
        }
    }

    /// Accepts connections, and does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.make_room(now);
        for _ in 0..Admission::PER_PASS {
            let Some((listener, stream, _)) = self.listeners.accept(now) else { break };
            let (token, port) = (stream.token(), &self.site.port);
            // Every listener is on the address of the GID that was best at the open.
            let listener = self.ports.get(&listener).copied().unwrap_or(0);
            let unsent = wire::listeners_handshake(port.address(port.best(), self.number), listener);
            self.sockets.insert(token, LivenessSocket { stream, stage: Stage::Accepted, received: Vec::new(), unsent });
            self.handle_event(token, now);
            self.make_room(now);
        }
        // A failed accept has asked for more room.
        self.make_room(now);
        while let Some(due) = self.timers.pop_due(now) {
            match due {
                Due::Redial(token) => self.redial(token, now),
                // Another process has its number by now. The probes will tell the old connections from the new.
                Due::Loss(adapter) if self.peers.contains_key(&adapter) => {}
                Due::Loss(adapter) => self.events.push_back(LivenessEvent::Lost(adapter)),
            }
        }
    }

    fn redial(&mut self, token: Token, now: Instant) {
        if let Some(LivenessSocket { stream, stage: Stage::Connecting { target, timeout, .. }, .. }) =
            self.sockets.get(&token)
            && !stream.is_connected()
        {
            let (target, timeout) = (*target, *timeout * 2);
            self.cancel(target);
            if let Err(error) = self.dial(target, timeout, now) {
                self.events.push_back(LivenessEvent::LookedUp(target, Err(End::Broken(error.to_string()))));
            }
        }
    }

    pub fn poll_event(&mut self) -> Option<LivenessEvent> {
        self.events.pop_front()
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        earliest([self.timers.next_deadline(), self.listeners.poll_timeout(now)])
    }

    pub fn close(&mut self) {
        self.sockets.drain().for_each(|(_, socket)| socket.stream.close());
    }
}
