//! A reliable connection whose operations are awaited.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use dat_core::{
    Address, Buffer, Buffers, Completion, ConnRequest, Counters, Endpoint, Op, PostFlags, RemoteMemory, Work, Zone,
};

use crate::marks::{CHUNK, Mark, Phase};
use crate::named::SharedZone;
use crate::pump::{Handle, STALL_TIME};
use crate::state::{Interest, Receive};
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

    pub(crate) fn named(zone: &SharedZone, options: &Options, request: Option<&ConnRequest>) -> Result<Self, Error> {
        let pump = Handle::new(zone, options, Some(zone.clone()), request)?;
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

    /// Its totals. They include the empty writes by which streams and connections made by name give credit.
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

    /// The zone that its buffers must come from.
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
    /// A peer that aborts or dies gives an error on a connection that was made by name. On a node's it gives `None`,
    /// since transports report all three alike.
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
                if let Some(message) = state.inbound.pop() {
                    return Some(Some(Ok((Some(message), can_lend, state.inbound.has_made_room()))));
                }
                let end = state.end_of_messages().map(|end| Some(end.map(|()| (None, true, false))));
                // Another task may have taken the last message since the top-up, and no other would come to wake this one.
                end.or((state.inbound.receives_posted == 0 && self.pump.posts_messages(state)).then_some(None))
            });
            let Some(found) = found.await else { continue };
            let (message, can_lend, has_made_room) = found?;
            let message = message.map(|message| if can_lend { Ok(message) } else { self.copy_out(message) });
            if has_made_room {
                self.pump.run();
            }
            return message.transpose();
        }
    }

    /// Gives a message a buffer of its own size, for a consumer who keeps many.
    fn copy_out(&self, mut message: Completion) -> Result<Completion, Error> {
        if message.cookie != Receive::Chunk as u64 || message.op == Op::Receive && message.len > CHUNK {
            return Ok(message);
        }
        let len = if message.op == Op::Receive { message.len } else { 0 };
        match self.zone().buffer_from(&message.buffers[0][..len]) {
            Ok(copy) => message.buffers = copy.into(),
            Err(error) => {
                self.pump.state.lock().inbound.put_back(message);
                return Err(error.into());
            }
        }
        Ok(message)
    }

    /// Posts a receive of the consumer's, behind those that are posted already. If it is never filled, it comes back
    /// through [`take_unclaimed`](Self::take_unclaimed). Streams, and connections made by name, refuse it.
    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        self.pump.offer(buffer)
    }

    /// Sends a buffer, and gives it back.
    pub fn send(&self, buffer: Buffer) -> Operation<Buffer> {
        self.post_one(Work::Send, buffer)
    }

    /// Sends a copy of `bytes`. The copy is made in this call, so [`send`](Self::send) suits a long message better.
    pub fn send_bytes(&self, bytes: &[u8]) -> Operation<()> {
        self.post_copy(Work::Send, bytes, drop).unclaimable()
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
        match self.check_request(work, bytes.len()).and_then(|()| self.buffer(bytes.len())) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(bytes);
                Operation::start(&self.pump, work, buffer.into(), PostFlags::empty(), extract)
            }
            Err(why) => Operation::without_buffer(&self.pump, why, extract),
        }
    }

    fn start<T>(&self, work: Work, buffers: Buffers, flags: PostFlags, extract: fn(Completion) -> T) -> Operation<T> {
        let len = buffers.iter().map(|buffer| buffer.len()).sum();
        match self.pump.check_zone(&buffers).and_then(|()| self.check_request(work, len)) {
            Ok(()) => Operation::start(&self.pump, work, buffers, flags, extract),
            Err(why) => Operation::failed(&self.pump, Failure { why, buffers }, extract),
        }
    }

    /// Refuses what a connection that was made by name cannot carry.
    fn check_request(&self, work: Work, len: usize) -> Result<(), Error> {
        let too_large = |what, limit: usize| dat_core::Error::TooLarge { what, size: len as u64, limit: limit as u64 };
        let invalid = |name, why: &str| dat_core::Error::Invalid { name, why: why.into() };
        Err(Error::Call(match work {
            _ if !self.pump.is_named => return Ok(()),
            Work::Send if len > Self::MAX_MESSAGE => too_large("the message", Self::MAX_MESSAGE),
            Work::SendWithInvalidate(_) if len > CHUNK => too_large("the message that invalidates", CHUNK),
            Work::WriteWithImmediate(_, value) if len == 0 && Mark::is_reserved(value) => {
                invalid("immediate data", "with no bytes, 0x75440000 to 0x7544ffff are the connection's own")
            }
            Work::Send | Work::SendWithInvalidate(_) | Work::WriteWithImmediate(..)
                if self.pump.state.lock().outbound.phase == Phase::Ended =>
            {
                return Err(Error::Io(io::Error::new(
                    io::ErrorKind::BrokenPipe,
                    "this side has closed the connection",
                )));
            }
            _ => return Ok(()),
        }))
    }

    /// Takes the oldest outcome, with its buffers, of a dropped [`Operation`] or an unfilled [`offer`](Self::offer). A
    /// dropped [`send_bytes`](Self::send_bytes) leaves none, nor does anything on a connection that was made by name.
    ///
    /// It does not wait. Every operation, a refused one too, has its outcome by the time [`closed`](Self::closed) ends.
    pub fn take_unclaimed(&self) -> Option<Result<Completion, Failure>> {
        self.pump.run();
        self.pump.state.lock().unclaimed.pop_front()
    }

    /// Waits for every request to finish, and then disconnects. It fails as [`closed`](Self::closed) does.
    ///
    /// It gives up, and fails, when no request has finished between two checks. Those are a second apart, plus a
    /// second for each megabyte of the oldest request.
    pub async fn close(&self) -> Result<(), Error> {
        let closing = self.pump.start_closing(STALL_TIME);
        // A peer may exit as soon as it has the end, so the acknowledgements of the bytes must be here first.
        closing.drained().await;
        self.pump.state.lock().end_outbound();
        closing.drained().await;
        self.abort();
        self.closed().await
    }

    /// Disconnects now. Unfinished operations fail.
    pub fn abort(&self) {
        self.pump.run();
        self.pump.disconnect();
        self.pump.run();
    }

    /// Waits until it has ended: well if either side disconnected and no detached or dropped [`Operation`] failed, and
    /// otherwise with the cause.
    pub async fn closed(&self) -> Result<(), Error> {
        self.pump.until(Interest::Requests, |state| state.end_of_requests()).await
    }
}

fn socket_address(address: Address, port: u64) -> io::Result<SocketAddr> {
    let not_ip = || io::Error::new(io::ErrorKind::Unsupported, format!("{address} is not an IP address"));
    address.socket(port.try_into().unwrap_or(0)).ok_or_else(not_ip)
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
