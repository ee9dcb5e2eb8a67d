//! One idle TCP connection to each peer adapter that is known by its IP address.
//!
//! It does two things that datagrams cannot. It turns an IP address and a qualifier, which is all that many programs
//! pass around, into the queue pair that takes the peer's messages. And the peer's kernel closes it when the process
//! ends, whereas a destroyed queue pair just goes quiet.
//!
//! The listener greets first, and the caller greets back only if it keeps the line. Any further byte ends the line
//! without meaning that its sender has gone.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cm::provider::{Doors, Site, Stream, dial_failure, earliest, stop_of};
use cm::socket::Stop;
use cm::wire::{self, Address};
use dat_core::provider::{Admission, End, TimerKey, Timers};
use mio::Token;

/// TCP would wait a second before it repeated a lost SYN, so we dial again sooner, doubling this each time.
const FIRST_REDIAL: Duration = Duration::from_millis(50);
/// A peer's last datagrams may be just behind the end of its line.
const LAST_WORDS: Duration = Duration::from_millis(50);

/// What a look-up finds.
#[derive(Clone, Copy)]
pub struct Listening {
    pub adapter: Address,
    /// The listener's own port, if its greeting names it.
    pub port: Option<u16>,
}

pub enum News {
    /// The outcome of [`Lifelines::look_up`].
    LookedUp(SocketAddr, Result<Listening, End>),
    /// An adapter has closed, or its process has ended.
    Lost(Address),
}

enum Stage {
    Calling { target: SocketAddr, patience: Duration, timer: TimerKey },
    Called,
    Holding(Address),
}

struct Line {
    stream: Stream,
    stage: Stage,
    heard: Vec<u8>,
    unsent: Vec<u8>,
}

impl Line {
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
    /// A peer is lost only with its last line, so a stranger who takes its name and hangs up does no harm.
    lines: usize,
    listeners: Vec<SocketAddr>,
}

pub struct Lifelines {
    site: Arc<Site>,
    pub number: u32,
    doors: Doors,
    /// The port of each door's listener.
    ports: HashMap<Token, u16>,
    lines: HashMap<Token, Line>,
    /// The look-ups under way.
    calls: HashMap<SocketAddr, Token>,
    peers: HashMap<Address, Peer>,
    listeners: HashMap<SocketAddr, Listening>,
    timers: Timers<Due>,
    news: VecDeque<News>,
}

impl Lifelines {
    /// `number` is the queue pair that takes this adapter's messages.
    pub fn new(site: Arc<Site>, number: u32) -> Lifelines {
        Lifelines {
            doors: Doors::new(site.thread.clone(), site.dead_peer_time),
            site,
            number,
            ports: HashMap::new(),
            lines: HashMap::new(),
            calls: HashMap::new(),
            peers: HashMap::new(),
            listeners: HashMap::new(),
            timers: Timers::default(),
            news: VecDeque::new(),
        }
    }

    /// Takes calls for the listener on `qualifier`.
    pub fn open_door(&mut self, address: dat_core::Address, qualifier: u64) -> dat_core::Result<Token> {
        self.doors.open(address, qualifier).inspect(|door| _ = self.ports.insert(*door, qualifier as u16))
    }

    pub fn close_door(&mut self, door: Token) {
        self.doors.close(door);
        self.ports.remove(&door);
    }

    /// The adapter that listened at `target` when it was looked up, if that adapter still lives.
    pub fn known(&self, target: SocketAddr) -> Option<Listening> {
        self.listeners.get(&target).copied()
    }

    /// Notes that the adapter no longer listens there.
    pub fn forget(&mut self, target: SocketAddr) {
        if let Some(peer) = self.listeners.remove(&target).and_then(|found| self.peers.get_mut(&found.adapter)) {
            peer.listeners.retain(|listener| *listener != target);
        }
    }

    pub fn look_up(&mut self, target: SocketAddr, now: Instant) -> dat_core::Result<()> {
        self.dial(target, FIRST_REDIAL, now)
    }

    /// Gives up a look-up.
    pub fn cancel(&mut self, target: SocketAddr) {
        if let Some(Line { stage: Stage::Calling { timer, .. }, .. }) =
            self.calls.remove(&target).and_then(|token| self.lines.remove(&token))
        {
            self.timers.cancel(timer);
        }
    }

    fn dial(&mut self, target: SocketAddr, patience: Duration, now: Instant) -> dat_core::Result<()> {
        match self.doors.dialler.dial(target).and_then(|(mut stream, _)| stream.write(&[]).map(|_| stream)) {
            Ok(stream) => {
                let timer = self.timers.insert(now + patience, Due::Redial(stream.token()));
                let stage = Stage::Calling { target, patience, timer };
                self.calls.insert(target, stream.token());
                self.lines.insert(stream.token(), Line { stream, stage, heard: Vec::new(), unsent: Vec::new() });
            }
            Err(error) => self.news.push_back(News::LookedUp(target, Err(dial_failure(target, error)?))),
        }
        Ok(())
    }

    pub fn handle_event(&mut self, token: Token, now: Instant) {
        if self.doors.knock(token) {
            return;
        }
        let Some(mut line) = self.lines.remove(&token) else { return };
        match self.converse(&mut line) {
            Ok(true) => drop(self.lines.insert(token, line)),
            Ok(false) => line.stream.hang_up(),
            Err(error) => self.drop_line(line, &error, now),
        }
    }

    /// Returns whether the line is worth keeping.
    fn converse(&mut self, line: &mut Line) -> io::Result<bool> {
        let nonsense = |why: String| io::Error::new(io::ErrorKind::InvalidData, format!("not a ucm adapter: {why}"));
        let open = line.stream.read(|bytes| line.heard.extend_from_slice(bytes));
        if !matches!(line.stage, Stage::Holding(_))
            && let Some((adapter, port)) =
                wire::read_listeners_greeting(&line.heard).map_err(|error| nonsense(error.to_string()))?
        {
            line.heard = line.heard.split_off(wire::HEADER_LEN);
            // The greeting names the GID that requests will come from, so that the peer ties them to this line.
            let own = self.site.paths.between(None, adapter.gid.to_canonical()).map_err(io::Error::other)?;
            let local = own.address(own.towards(adapter.gid).map_err(io::Error::other)?, self.number);
            let peer = self.peers.entry(adapter).or_default();
            if let Stage::Calling { target, timer, .. } = line.stage {
                self.timers.cancel(timer);
                self.calls.remove(&target);
                peer.listeners.push(target);
                self.listeners.insert(target, Listening { adapter, port });
                self.news.push_back(News::LookedUp(target, Ok(Listening { adapter, port })));
                if peer.lines > 0 {
                    return Ok(false);
                }
                line.unsent = wire::greeting(local);
            }
            peer.lines += 1;
            line.stage = Stage::Holding(adapter);
            self.doors.forget(line.stream.token());
        }
        if matches!(line.stage, Stage::Holding(_)) && !line.heard.is_empty() {
            return Err(nonsense("bytes follow its greeting".into()));
        }
        open.and_then(|()| line.write()).map(|()| true)
    }

    fn drop_line(&mut self, line: Line, error: &io::Error, now: Instant) {
        let closed = stop_of(error) == Stop::Closed;
        match line.stage {
            Stage::Calling { target, timer, .. } => {
                self.timers.cancel(timer);
                self.calls.remove(&target);
                let end = if closed { End::NoListener } else { End::Unreachable(format!("{target}: {error}")) };
                self.news.push_back(News::LookedUp(target, Err(end)));
            }
            Stage::Called => self.doors.forget(line.stream.token()),
            Stage::Holding(adapter) => self.release(adapter, closed, now),
        }
        line.stream.hang_up();
    }

    fn release(&mut self, adapter: Address, closed: bool, now: Instant) {
        let Some(peer) = self.peers.get_mut(&adapter) else { return };
        peer.lines -= 1;
        if peer.lines == 0 {
            peer.listeners.iter().for_each(|target| _ = self.listeners.remove(target));
            self.peers.remove(&adapter);
            // A line that went silent proves nothing about the fabric, which has its own probes.
            if closed {
                self.timers.insert(now + LAST_WORDS, Due::Loss(adapter));
            }
        }
    }

    fn make_room(&mut self, now: Instant) {
        while let Some(token) = self.doors.next_overdue(now) {
            // Its greeting may have come, with an event that is still to be served.
            self.handle_event(token, now);
            if self.doors.evict(token, now)
                && let Some(mut line) = self.lines.remove(&token)
            {
                // Its greeting may only be slow, and then it must not take a bare hang-up for our death.
                let _ = line.stream.write(&[0]);
            }
        }
    }

    /// Lets callers in, and does what is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.make_room(now);
        for _ in 0..Admission::PER_PASS {
            let Some((door, stream, _)) = self.doors.accept(now) else { break };
            let (token, port) = (stream.token(), &self.site.port);
            // Every door is on the address of the GID that was best at the open.
            let listener = self.ports.get(&door).copied().unwrap_or(0);
            let unsent = wire::listeners_greeting(port.address(port.best(), self.number), listener);
            self.lines.insert(token, Line { stream, stage: Stage::Called, heard: Vec::new(), unsent });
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
                Due::Loss(adapter) => self.news.push_back(News::Lost(adapter)),
            }
        }
    }

    fn redial(&mut self, token: Token, now: Instant) {
        if let Some(Line { stream, stage: Stage::Calling { target, patience, .. }, .. }) = self.lines.get(&token)
            && !stream.is_connected()
        {
            let (target, patience) = (*target, *patience * 2);
            self.cancel(target);
            if let Err(error) = self.dial(target, patience, now) {
                self.news.push_back(News::LookedUp(target, Err(End::Broken(error.to_string()))));
            }
        }
    }

    pub fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    pub fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        earliest([self.timers.next_deadline(), self.doors.poll_timeout(now)])
    }

    pub fn hang_up(&mut self) {
        self.lines.drain().for_each(|(_, line)| line.stream.hang_up());
    }
}
