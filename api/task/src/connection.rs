//! A reliable connection whose operations are awaited.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use dat_core::{
    Abilities, Address, Buffer, Buffers, Completion, Counters, Endpoint, Op, PostFlags, RemoteMemory, Work, Zone,
};

use crate::link::Link;
use crate::protocol::frame::{Payload, append, resize};
use crate::protocol::{Ending, Interest, Message};
use crate::pump::{Handle, Prepared, Role};
use crate::{Error, Failure, Operation, Options, Route, polling};

const STREAM_ONLY: &str = "this connection carries only a byte stream, since one of its ends was made by \
                           `ByteStream::connect` or a `StreamListener`; wrap it with `ByteStream::new`";

/// One end of a connection. Clones share it.
///
/// When the last clone and the last [`Operation`] have been dropped, its requests finish in the background and then it
/// disconnects. [`close`](Self::close) waits for that, and says whether they all did.
///
/// By name on shm and tcp, a connection with a `ByteStream::connect` or a `StreamListener` at either end has no endpoint.
/// It gives its route and addresses, and can be closed or aborted, but its messages and operations fail.
#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    /// A link has none unless the program asks for what only an endpoint has.
    pump: OnceLock<Arc<Handle>>,
    link: Option<Link>,
    route: Option<Route>,
}

impl Connection {
    /// The longest message: 256 MiB.
    pub const MAX_MESSAGE: usize = 256 << 20;

    pub(crate) fn new(pump: Handle, route: Option<Route>) -> Self {
        Self(Arc::new(Shared { pump: Arc::new(pump).into(), link: None, route }))
    }

    pub(crate) fn on_link(link: Link, route: Route) -> Self {
        Self(Arc::new(Shared { pump: OnceLock::new(), link: Some(link), route: Some(route) }))
    }

    pub(crate) fn link(&self) -> Option<&Link> {
        self.0.link.as_ref()
    }

    /// A link gets one on the mock, which needs nothing of the system, and which refuses all work with the reason.
    pub(crate) fn pump(&self) -> &Arc<Handle> {
        self.0.pump.get_or_init(|| {
            let zone = provider_mock::Fabric::new(0).open().ok().and_then(|adapter| adapter.create_zone().ok());
            let prepared = zone.and_then(|zone| Prepared::new(&zone, &Options::default(), Role::Node(None)).ok());
            let pump = prepared.expect("the mock needs only memory").start();
            pump.change(|state| state.end(Ending::broken(STREAM_ONLY.into())));
            Arc::new(pump)
        })
    }

    /// Its endpoint, to look at. Posting on it directly breaks the connection.
    pub fn endpoint(&self) -> &Endpoint {
        &self.pump().endpoint
    }

    /// Its endpoint's totals. They count frames, with their trailers, and not messages.
    pub fn counters(&self) -> Counters {
        self.endpoint().counters()
    }

    /// Which transport it uses and why, if it was made by name.
    pub fn route(&self) -> Option<&Route> {
        self.0.route.as_ref()
    }

    /// This side's address. By name, it is what a TCP socket would have, whatever the transport. On a node it is the
    /// adapter's, with the qualifier that was listened on or with port 0. It fails if that is not an IP address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        let own = || socket_address(self.zone().adapter().address(), self.pump().qualifier.unwrap_or(0));
        self.route().map_or_else(own, |route| Ok(route.local))
    }

    /// The peer's address, likewise. A qualifier that is no port gives port 0.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        let peers = || {
            let (address, port) =
                self.endpoint().status().map_err(Error::from)?.peer.ok_or(io::ErrorKind::NotConnected)?;
            socket_address(address, port)
        };
        self.route().map_or_else(peers, |route| Ok(route.peer))
    }

    /// The zone whose exposed memory its peer can reach. A node's connections share one, and a connection by name has
    /// its own. The buffers of any other zone are copied.
    pub fn zone(&self) -> &Zone {
        &self.pump().zone
    }

    /// The private data of the peer's request or accept. A transport may pad it with zeros.
    pub fn peer_data(&self) -> Vec<u8> {
        self.0.pump.get().map_or(Vec::new(), |pump| pump.lock().peer_data.clone())
    }

    /// A buffer of `len` bytes with any contents: a spare one of the connection's if that fits, else a new one.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.pump().buffer(len)
    }

    /// Waits until it is established.
    pub async fn established(&self) -> Result<(), Error> {
        if self.link().is_some() {
            return Ok(());
        }
        let established = self.pump().until(Interest::Messages, |state| {
            if state.established { Some(Ok(())) } else { state.ending.as_ref().map(|ending| Err(ending.error())) }
        });
        established.await
    }

    /// Waits for the next message, or for `None` once either side has closed or dropped the connection. A write with
    /// immediate data gives an empty one; [`recv_completion`](Self::recv_completion) has its value.
    ///
    /// A peer that aborts, dies or disconnects without closing gives an error.
    pub async fn recv(&self) -> Result<Option<Buffer>, Error> {
        let Some(mut done) = self.recv_completion().await? else { return Ok(None) };
        Ok(Some(only(&mut done)))
    }

    /// Like [`recv`](Self::recv), with all that is known of the message.
    pub async fn recv_completion(&self) -> Result<Option<Completion>, Error> {
        let next = self.pump().until(Interest::Messages, |state| {
            let Some(message) = state.inbound.pop() else {
                let end = state.end_of_messages()?;
                state.to_drop.extend(state.inbound.offered.drain(..).map(Buffers::from));
                state.again = true;
                return Some(end.map(|()| None));
            };
            state.again |= state.inbound.has_news();
            let fits = state.inbound.offered.front().is_some_and(|offered| offered.capacity() >= message.bytes().len());
            Some(Ok(Some((message, fits.then(|| state.inbound.offered.pop_front()).flatten()))))
        });
        next.await?.map(|(message, offered)| self.hand_over(message, offered)).transpose()
    }

    fn hand_over(&self, message: Message, offered: Option<Buffer>) -> Result<Completion, Error> {
        let len = message.bytes().len();
        polling::note_moved(len);
        let buffers = match (offered, &message.payload) {
            (None, Payload::Registered(_)) if message.taken == 0 => None,
            (offered, _) => match offered.map_or_else(|| self.buffer(len), Ok) {
                Ok(mut buffer) => {
                    resize(&mut buffer, len);
                    buffer.copy_from_slice(message.bytes());
                    Some(buffer.into())
                }
                Err(error) => {
                    self.pump().lock().inbound.put_back(message);
                    return Err(error);
                }
            },
        };
        let Message { mut done, payload, .. } = message;
        done.buffers = buffers.unwrap_or_else(|| payload.into_buffers());
        if done.op == Op::Receive {
            done.len = len;
        }
        Ok(done)
    }

    /// Has a later message handed over in this buffer: the first that fits it, after the earlier offers are used. If none
    /// does, it is dropped with the connection.
    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        let (depth, mut state) = (self.pump().shape.max_receives, self.pump().lock());
        if state.inbound.offered.len() >= depth as usize {
            return Err(Failure { why: dat_core::Error::QueueFull { depth }.into(), buffers: buffer.into() });
        }
        state.inbound.offered.push_back(buffer);
        Ok(())
    }

    /// Sends a buffer, and gives it back.
    pub fn send(&self, buffer: Buffer) -> Operation<Buffer> {
        self.post_one(Work::Send, buffer)
    }

    /// Sends a copy of `bytes`. The copy is made in this call, so [`send`](Self::send) suits a long message better.
    pub fn send_bytes(&self, bytes: &[u8]) -> Operation<()> {
        if let Err(why) = self.check_send(Work::Send, &[bytes]) {
            return Operation::failed(self.pump(), why.into(), Buffers::none(), drop);
        }
        let mut payload =
            self.pump().spare(bytes.len()).map_or(Payload::Heap(Vec::new()), |it| Payload::Registered(it.into()));
        payload.extend(bytes);
        Operation::start(self.pump(), Work::Send, payload, PostFlags::empty(), drop)
    }

    /// Writes a buffer to the peer's memory, and gives it back.
    pub fn write(&self, buffer: Buffer, to: RemoteMemory) -> Operation<Buffer> {
        self.post_one(Work::Write(to), buffer)
    }

    /// Fills a buffer, to its length, from the peer's memory.
    pub fn read(&self, buffer: Buffer, from: RemoteMemory) -> Operation<Buffer> {
        self.post_one(Work::Read(from), buffer)
    }

    /// Adds to a word of the peer's memory, and gives its old value.
    pub fn fetch_add(&self, at: RemoteMemory, add: u64) -> Operation<u64> {
        self.post_atomic(Work::FetchAdd(at, add))
    }

    /// Replaces a word of the peer's memory if it holds `expected`, and gives its old value.
    pub fn compare_swap(&self, at: RemoteMemory, expected: u64, new: u64) -> Operation<u64> {
        self.post_atomic(Work::CompareSwap { at, expected, new })
    }

    /// Starts any request. [`PostFlags::SUPPRESS`] is ignored: [`Operation::detach`] does that job.
    pub fn post(&self, work: Work, buffers: impl Into<Buffers>, flags: PostFlags) -> Operation<Completion> {
        self.start(work, buffers.into(), flags, |done| done)
    }

    fn post_one(&self, work: Work, buffer: Buffer) -> Operation<Buffer> {
        self.start(work, buffer.into(), PostFlags::empty(), |mut done| only(&mut done))
    }

    fn post_atomic(&self, work: Work) -> Operation<u64> {
        match self.buffer(8) {
            Ok(word) => self.start(work, word.into(), PostFlags::empty(), old_value),
            Err(why) => Operation::failed(self.pump(), why, Buffers::none(), old_value),
        }
    }

    fn start<T>(&self, work: Work, buffers: Buffers, flags: PostFlags, extract: fn(Completion) -> T) -> Operation<T> {
        let start = |buffers| Operation::start(self.pump(), work, Payload::Registered(buffers), flags, extract);
        let stand_in = match work.op() {
            Op::Send => self.check_send(work, &buffers).map(|()| None).map_err(Error::from),
            _ => self.stand_in(work, &buffers),
        };
        match stand_in {
            Ok(None) => start(buffers),
            Ok(Some(own)) => start(own.into()).in_place_of(buffers),
            Err(why) => Operation::failed(self.pump(), why, buffers, extract),
        }
    }

    /// A buffer of this connection's zone, if one-sided work cannot be posted with its own.
    fn stand_in(&self, work: Work, buffers: &[Buffer]) -> Result<Option<Buffer>, Error> {
        if self.pump().owns(buffers) {
            return Ok(None);
        }
        let mut own = self.buffer(total_len(buffers))?;
        if !matches!(work, Work::Read(_)) {
            resize(&mut own, 0);
            buffers.iter().for_each(|buffer| append(&mut own, buffer));
        }
        Ok(Some(own))
    }

    /// A send is refused whole, before any frame of it has left.
    fn check_send(&self, work: Work, parts: &[impl AsRef<[u8]>]) -> dat_core::Result<()> {
        let at_most = |what, size: usize, limit: usize| {
            if size <= limit {
                Ok(())
            } else {
                Err(dat_core::Error::TooLarge { what, size: size as u64, limit: limit as u64 })
            }
        };
        at_most("the message", total_len(parts), Self::MAX_MESSAGE)?;
        at_most("the segment count", parts.len(), self.pump().shape.max_request_segments.max(1) as usize)?;
        if work != Work::Send && !self.zone().adapter().attributes().abilities.contains(Abilities::WINDOWS) {
            return Err(dat_core::Error::Unsupported("sends that invalidate"));
        }
        Ok(())
    }

    /// Waits for every request to finish, tells the peer that nothing follows, and disconnects. It fails as
    /// [`closed`](Self::closed) does.
    ///
    /// It waits for a slow reader for as long as that lives. To set a limit, drop this future and [`abort`](Self::abort).
    /// If this side's unread messages hold the peer back meanwhile, later ones are discarded, and
    /// [`recv`](Self::recv) gives an error in their place.
    pub async fn close(&self) -> Result<(), Error> {
        if let Some(link) = self.link() {
            return link.shut_down().map_err(Error::Io);
        }
        self.pump().finish().await;
        self.abort();
        self.closed().await
    }

    /// Disconnects now. Unfinished operations fail.
    pub fn abort(&self) {
        if let Some(link) = self.link() {
            return link.abort();
        }
        self.pump().run();
        self.pump().disconnect();
    }

    /// Whether the peer has gone, and has left nothing to read.
    pub(crate) fn is_deserted(&self) -> bool {
        self.link().map_or_else(|| self.pump().lock().is_deserted(), Link::is_deserted)
    }

    /// Waits until it has ended: well if this side disconnected or the peer closed, and no detached or dropped
    /// [`Operation`] failed; otherwise with the cause.
    pub async fn closed(&self) -> Result<(), Error> {
        self.pump().until(Interest::Requests, |state| state.end_of_requests()).await
    }
}

fn socket_address(address: Address, port: u64) -> io::Result<SocketAddr> {
    let not_ip = || io::Error::new(io::ErrorKind::Unsupported, format!("{address} is not an IP address"));
    address.socket(port.try_into().unwrap_or(0)).ok_or_else(not_ip)
}

fn total_len(parts: &[impl AsRef<[u8]>]) -> usize {
    parts.iter().map(|part| part.as_ref().len()).sum()
}

fn only(done: &mut Completion) -> Buffer {
    done.buffers.pop().expect("work that succeeds returns the one buffer that it was posted with")
}

fn old_value(mut done: Completion) -> u64 {
    let mut bytes = [0; 8];
    bytes.copy_from_slice(&only(&mut done));
    u64::from_ne_bytes(bytes)
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoint = self.0.pump.get().map(|pump| &pump.endpoint);
        f.debug_struct("Connection").field("route", &self.route()).field("endpoint", &endpoint).finish()
    }
}
