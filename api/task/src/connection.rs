//! A reliable connection whose operations are awaited.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use dat_core::{Buffer, Buffers, Completion, Endpoint, Op, PostFlags, RemoteMemory, Work, Zone};

use crate::marks::Mark;
use crate::pump::Handle;
use crate::state::State;
use crate::{Error, Failure, Operation, Options};

/// One end of a connection. Clones share it.
///
/// When the last clone and the last [`Operation`] have been dropped, its requests finish in the background and then it
/// disconnects. [`close`](Self::close) waits for that, and says whether they all did.
#[derive(Clone)]
pub struct Connection {
    pub(crate) pump: Arc<Handle>,
}

impl Connection {
    pub(crate) fn new(zone: &Zone, options: &Options, request_data: Option<&[u8]>) -> Result<Self, Error> {
        let pump = Arc::new(Handle::new(zone, options, request_data.unwrap_or_default().to_vec())?);
        pump.replenish()?;
        // From now on events run the pump, even if the consumer makes no call.
        pump.run();
        Ok(Self { pump })
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.pump.endpoint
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
        let look = |state: &mut State| {
            if state.established { Some(Ok(())) } else { state.ending.as_ref().map(|ending| Err(ending.error())) }
        };
        poll_fn(|context| self.pump.watch_messages(context, look)).await
    }

    /// Waits for the next message, or for `None` once either side has disconnected. A write with immediate data
    /// gives an empty one; [`recv_completion`](Self::recv_completion) has its value.
    ///
    /// A peer that aborts or dies also gives `None`, since transports report all three alike.
    pub async fn recv(&self) -> Result<Option<Buffer>, Error> {
        poll_fn(|context| self.poll_recv(context, State::end_of_messages)).await
    }

    /// Like [`recv`](Self::recv), with all that is known of the message.
    pub async fn recv_completion(&self) -> Result<Option<Completion>, Error> {
        poll_fn(|context| self.poll_completion(context, State::end_of_messages)).await
    }

    pub(crate) fn poll_recv(&self, context: &Context<'_>, end: End) -> Poll<Result<Option<Buffer>, Error>> {
        self.poll_completion(context, end).map(|message| {
            let Some(mut done) = message? else { return Ok(None) };
            let mut buffer = only(&mut done);
            if done.op == Op::ReceiveImmediate {
                buffer.set_len(0)?;
            }
            Ok(Some(buffer))
        })
    }

    fn poll_completion(&self, context: &Context<'_>, end: End) -> Poll<Result<Option<Completion>, Error>> {
        let mut dry = false;
        let mut look = |state: &mut State| {
            dry = state.receives_posted == 0;
            state
                .messages
                .pop_front()
                .map(|message| Ok(Some(message)))
                .or_else(|| end(state).map(|end| end.map(|()| None)))
        };
        self.pump.replenish()?;
        let polled = self.pump.watch_messages(context, &mut look);
        // Another task may have taken the last message since the top-up, and no other would come to wake this one.
        if polled.is_pending() && dry {
            self.pump.replenish()?;
        }
        polled
    }

    /// Posts a receive of the consumer's, behind those that are posted already. If it is never filled, it comes back
    /// through [`take_unclaimed`](Self::take_unclaimed).
    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        self.pump.offer(buffer)
    }

    /// Sends a buffer, and gives it back.
    pub fn send(&self, buffer: Buffer) -> Operation<Buffer> {
        self.post_one(Work::Send, buffer)
    }

    /// Sends a copy of `bytes`.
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
        Operation::start(&self.pump, work, buffers.into(), flags, |done| done)
    }

    fn post_one(&self, work: Work, buffer: Buffer) -> Operation<Buffer> {
        Operation::start(&self.pump, work, buffer.into(), PostFlags::empty(), |mut done| only(&mut done))
    }

    fn post_copy<T>(&self, work: Work, bytes: &[u8], extract: fn(Completion) -> T) -> Operation<T> {
        match self.buffer(bytes.len()) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(bytes);
                Operation::start(&self.pump, work, buffer.into(), PostFlags::empty(), extract)
            }
            Err(why) => Operation::failed(&self.pump, why, extract),
        }
    }

    /// Takes the oldest outcome, with its buffers, of a dropped [`Operation`] or an unfilled [`offer`](Self::offer).
    pub fn take_unclaimed(&self) -> Option<Result<Completion, Failure>> {
        self.pump.run();
        self.pump.state.lock().unclaimed.pop_front()
    }

    /// Waits for every request to finish, and then disconnects. It fails as [`closed`](Self::closed) does.
    pub async fn close(&self) -> Result<(), Error> {
        poll_fn(|context| self.poll_close(context)).await
    }

    pub(crate) fn poll_close(&self, context: &Context<'_>) -> Poll<Result<(), Error>> {
        let finished = || self.pump.watch_requests(context, |state| state.may_disconnect().then_some(()));
        // A peer may exit as soon as it has a stream's end, so the acknowledgements of the bytes must be here first.
        ready!(finished());
        self.pump.state.lock().mark(Mark::Open, Mark::End);
        ready!(finished());
        self.abort();
        self.pump.watch_requests(context, |state| state.end_of_requests())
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
        poll_fn(|context| self.pump.watch_requests(context, |state| state.end_of_requests())).await
    }
}

/// Says what follows the last message, once that is known.
type End = fn(&State) -> Option<Result<(), Error>>;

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
