//! A reliable connection whose operations are awaited.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use dat_core::{
    Address, Buffer, Buffers, Completion, ConnRequest, Counters, Endpoint, Op, PostFlags, RemoteMemory, Work, Zone,
};

use crate::marks::{CHUNK, END_MESSAGE, Mark};
use crate::named::SharedAdapter;
use crate::pump::Handle;
use crate::state::{Interest, Message, Receive, append};
use crate::{Error, Failure, Operation, Options, Route};

/// One end of a connection. Clones share it.
///
/// When the last clone and the last [`Operation`] have been dropped, its requests finish in the background and then it
/// disconnects. [`close`](Self::close) waits for that, and says whether they all did.
#[derive(Clone)]
pub struct Connection {
    pub(crate) pump: Arc<Handle>,
}

impl Connection {
    /// The longest message on a connection that was made by name: 256 MiB.
    pub const MAX_MESSAGE: usize = 256 << 20;

    pub(crate) fn new(zone: &Zone, options: &Options, request: Option<&ConnRequest>) -> Result<Self, Error> {
        let pump = Handle::new(zone, options, None, request)?;
        pump.replenish()?;
        Ok(Self::start_pump(pump))
    }

    /// Anyone may connect by name, so each connection has a zone of its own.
    pub(crate) fn named(
        shared: &SharedAdapter,
        options: &Options,
        request: Option<&ConnRequest>,
    ) -> Result<Self, Error> {
        let pump = Handle::new(&shared.create_zone()?, options, Some(shared.clone()), request)?;
        pump.use_chunks()?;
        Ok(Self::start_pump(pump))
    }

    /// From now on events run the pump, even if the consumer makes no call.
    fn start_pump(pump: Handle) -> Self {
        pump.run();
        Self { pump: Arc::new(pump) }
    }

    /// Its endpoint, to look at. Posting on it directly breaks the connection.
    pub fn endpoint(&self) -> &Endpoint {
        &self.pump.endpoint
    }

    /// Its totals. They include the empty writes that give credit and mark the end.
    pub fn counters(&self) -> Counters {
        self.endpoint().counters()
    }

    /// Which transport it uses and why, if it was made by name.
    pub fn route(&self) -> Option<&Route> {
        self.pump.route.get()
    }

    /// This side's address. By name, it is what a TCP socket would have, whatever the transport. On a node it is the
    /// adapter's, with the qualifier that was listened on or with port 0. It fails if that is not an IP address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        let own = || socket_address(self.zone().adapter().address(), self.pump.qualifier.unwrap_or(0));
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

    /// The zone whose exposed memory its peer can reach. A node's connections share one, and their buffers must come from
    /// it. A connection by name has its own, and copies the buffers of any other.
    pub fn zone(&self) -> &Zone {
        &self.pump.zone
    }

    /// The private data of the peer's request or accept. A transport may pad it with zeros.
    pub fn peer_data(&self) -> Vec<u8> {
        self.pump.state.lock().peer_data.clone()
    }

    /// A buffer of `len` bytes with any contents: a spare one of the connection's if that fits, else a new one.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.pump.buffer(len)
    }

    /// Waits until it is established.
    pub async fn established(&self) -> Result<(), Error> {
        let established = self.pump.until(Interest::Messages, |state| {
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
        let mut buffer = only(&mut done);
        if done.op == Op::ReceiveImmediate {
            buffer.set_len(0)?;
        }
        Ok(Some(buffer))
    }

    /// Like [`recv`](Self::recv), with all that is known of the message.
    pub async fn recv_completion(&self) -> Result<Option<Completion>, Error> {
        loop {
            self.pump.replenish()?;
            let found = self.pump.until(Interest::Messages, |state| {
                let can_lend = state.inbound.can_lend();
                if let Some(message) = state.inbound.unread.pop() {
                    return Some(Some(Ok((Some(message), can_lend, state.inbound.has_made_room()))));
                }
                let end = state.end_of_messages().map(|end| Some(end.map(|()| (None, true, false))));
                // Another task may have taken the last message since the top-up, and no other would come to wake this one.
                end.or((state.inbound.receives_posted == 0 && self.pump.posts_messages(state)).then_some(None))
            });
            let Some(found) = found.await else { continue };
            let (message, can_lend, has_made_room) = found?;
            let message = message.map(|message| self.hand_over(message, can_lend));
            if has_made_room {
                self.pump.run();
            }
            return message.transpose();
        }
    }

    /// Finds a buffer for a message that has spilled, and one of its own size for a consumer who keeps many.
    fn hand_over(&self, mut message: Message, can_lend: bool) -> Result<Completion, Error> {
        let (bytes, is_chunk) = (message.bytes(), message.done.cookie == Receive::Chunk as u64);
        let buffer = match message.spilled {
            Some(_) => self.buffer(bytes.len()),
            None if !can_lend && is_chunk && bytes.len() <= CHUNK => {
                self.zone().buffer(bytes.len()).map_err(Error::from)
            }
            None => return Ok(message.done),
        };
        match buffer {
            Ok(mut buffer) => {
                buffer.copy_from_slice(bytes);
                message.done.buffers = buffer.into();
                Ok(message.done)
            }
            Err(error) => {
                self.pump.state.lock().inbound.unread.put_back(message);
                Err(error)
            }
        }
    }

    /// Posts a receive of the consumer's, behind those that are posted already. If no message fills it, it is dropped when
    /// the connection ends. Streams, and connections made by name, refuse it.
    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        self.pump.offer(buffer)
    }

    /// Sends a buffer, and gives it back.
    pub fn send(&self, buffer: Buffer) -> Operation<Buffer> {
        self.post_one(Work::Send, buffer)
    }

    /// Sends a copy of `bytes`. The copy is made in this call, so [`send`](Self::send) suits a long message better.
    pub fn send_bytes(&self, bytes: &[u8]) -> Operation<()> {
        self.post_copy(Work::Send, bytes, drop)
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
        self.post_copy(Work::FetchAdd(at, add), &[0; 8], old_value)
    }

    /// Replaces a word of the peer's memory if it holds `expected`, and gives its old value.
    pub fn compare_swap(&self, at: RemoteMemory, expected: u64, new: u64) -> Operation<u64> {
        self.post_copy(Work::CompareSwap { at, expected, new }, &[0; 8], old_value)
    }

    /// Starts any request. [`PostFlags::SUPPRESS`] is ignored: [`Operation::detach`] does that job.
    pub fn post(&self, work: Work, buffers: impl Into<Buffers>, flags: PostFlags) -> Operation<Completion> {
        self.start(work, buffers.into(), flags, |done| done)
    }

    fn post_one(&self, work: Work, buffer: Buffer) -> Operation<Buffer> {
        self.start(work, buffer.into(), PostFlags::empty(), |mut done| only(&mut done))
    }

    fn post_copy<T>(&self, work: Work, bytes: &[u8], extract: fn(Completion) -> T) -> Operation<T> {
        match self.check_request(work, &[bytes]).and_then(|()| self.buffer(bytes.len())) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(bytes);
                Operation::start(&self.pump, work, buffer.into(), PostFlags::empty(), extract)
            }
            Err(why) => Operation::without_buffer(&self.pump, why, extract),
        }
    }

    fn start<T>(&self, work: Work, buffers: Buffers, flags: PostFlags, extract: fn(Completion) -> T) -> Operation<T> {
        match self.check_request(work, &buffers).and_then(|()| self.stand_in(work, &buffers)) {
            Ok(None) => Operation::start(&self.pump, work, buffers, flags, extract),
            Ok(Some(own)) => Operation::start(&self.pump, work, own.into(), flags, extract).in_place_of(buffers),
            Err(why) => Operation::failed(&self.pump, Failure { why, buffers }, extract),
        }
    }

    /// A buffer of this connection's zone, if a request cannot be posted with its own.
    fn stand_in(&self, work: Work, buffers: &[Buffer]) -> Result<Option<Buffer>, Error> {
        let Err(foreign) = self.pump.check_zone(buffers) else { return Ok(None) };
        let len = total_len(buffers);
        if !self.pump.is_named {
            return Err(foreign);
        }
        // A long message is copied into chunks anyway.
        if work == Work::Send && len > CHUNK {
            return Ok(None);
        }
        let mut own = self.buffer(len)?;
        if !matches!(work, Work::Read(_)) {
            own.set_len(0)?;
            buffers.iter().for_each(|buffer| append(&mut own, buffer));
        }
        Ok(Some(own))
    }

    /// Refuses what the connection cannot carry.
    fn check_request(&self, work: Work, parts: &[impl AsRef<[u8]>]) -> Result<(), Error> {
        let (len, is_named) = (total_len(parts), self.pump.is_named);
        let too_large = |what, limit: usize| dat_core::Error::TooLarge { what, size: len as u64, limit: limit as u64 };
        let invalid = |name, why: &str| dat_core::Error::Invalid { name, why: why.into() };
        Err(Error::Call(match work {
            Work::Send if is_named && len > Self::MAX_MESSAGE => too_large("the message", Self::MAX_MESSAGE),
            Work::SendWithInvalidate(_) if is_named && len > CHUNK => too_large("the message that invalidates", CHUNK),
            Work::WriteWithImmediate(_, value) if len == 0 && Mark::is_reserved(value) => {
                invalid("immediate data", "with no bytes, 0x75440000 to 0x7544ffff are the connection's own")
            }
            Work::Send | Work::SendWithInvalidate(_)
                if !self.pump.has_immediate_data && parts.iter().flat_map(AsRef::as_ref).eq(END_MESSAGE) =>
            {
                invalid("message", "with no immediate data, these 16 bytes mark the connection's end")
            }
            _ => return Ok(()),
        }))
    }

    /// Waits for every request to finish, tells the peer that nothing follows, and disconnects. It fails as
    /// [`closed`](Self::closed) does.
    ///
    /// It waits for a slow reader for as long as that lives. To set a limit, drop this future and [`abort`](Self::abort).
    /// If this side's unread messages hold the peer back meanwhile, later ones are discarded, and
    /// [`recv`](Self::recv) gives an error in their place.
    pub async fn close(&self) -> Result<(), Error> {
        self.pump.finish().await;
        self.abort();
        self.closed().await
    }

    /// Disconnects now. Unfinished operations fail.
    pub fn abort(&self) {
        self.pump.run();
        self.pump.disconnect();
        self.pump.run();
    }

    /// Waits until it has ended: well if this side disconnected or the peer closed, and no detached or dropped
    /// [`Operation`] failed; otherwise with the cause.
    pub async fn closed(&self) -> Result<(), Error> {
        self.pump.until(Interest::Requests, |state| state.end_of_requests()).await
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
        f.debug_tuple("Connection").field(self.endpoint()).finish()
    }
}
