//! A reliable connection whose operations are awaited.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use dat_core::{
    Buffer, Buffers, Close, Completion, ConnChange, Endpoint, EndpointConfig, Op, Pool, PostFlags, RemoteMemory, Work,
    Zone,
};

use crate::pump::{OFFERED_BUFFER, OWN_BUFFER, Pump, State};
use crate::{Error, Failure, Operation, Options};

/// One end of a connection. Clones share it. It disconnects abruptly when the last clone and the last [`Operation`]
/// have been dropped; [`close`](Self::close) lets requests finish first.
#[derive(Clone)]
pub struct Connection {
    pump: Arc<Pump>,
    zone: Zone,
    /// Serves receives, and copies to be sent. Absent if the consumer offers every receive.
    pool: Option<Pool>,
    pub(crate) message_len: usize,
    receives_ahead: u32,
}

impl Connection {
    pub(crate) fn new(zone: &Zone, options: &Options, request_data: Option<&[u8]>) -> Result<Self, Error> {
        let (adapter, mut shape) = (zone.adapter(), options.shape);
        let receives_ahead = options.receives_ahead.max(1);
        (shape.datagram, shape.max_receives) = (false, shape.max_receives.max(receives_ahead));
        // Room for every slot, and for the two connection events.
        let queue = adapter.create_queue(shape.max_requests.saturating_add(shape.max_receives).saturating_add(2))?;
        let mut config = EndpointConfig::new(zone, &queue);
        config.shape = shape;
        let endpoint = adapter.create_endpoint(&config)?;
        let message_len = options.message_len;
        let connection = Self {
            pump: Pump::new(endpoint, queue, shape.max_requests, request_data.unwrap_or_default().to_vec()),
            zone: zone.clone(),
            pool: (message_len > 0).then(|| zone.pool(2 * receives_ahead as usize, message_len)).transpose()?,
            message_len,
            receives_ahead,
        };
        connection.replenish()?;
        Ok(connection)
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.pump.endpoint
    }

    /// The zone that its buffers must come from.
    pub fn zone(&self) -> &Zone {
        &self.zone
    }

    /// The private data of the peer's request or accept. A transport may pad it with zeros.
    pub fn peer_data(&self) -> Vec<u8> {
        self.pump.state.lock().peer_data.clone()
    }

    /// A buffer of `len` bytes with any contents: a spare one of the connection's if that fits, else a new one.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let spare = self.pool.as_ref().filter(|_| len <= self.message_len).and_then(Pool::take);
        let mut buffer = spare.map_or_else(|| self.zone.buffer(len), Ok)?;
        buffer.set_len(len)?;
        Ok(buffer)
    }

    /// Waits until it is established.
    pub async fn established(&self) -> Result<(), Error> {
        let look = |state: &mut State| {
            if state.established { Some(Ok(())) } else { state.ending.as_ref().map(|ending| Err(ending.error())) }
        };
        poll_fn(|context| self.pump.watch(context, look)).await
    }

    /// Waits for the next message, or for `None` once either side has disconnected. A write with immediate data
    /// gives an empty one; [`recv_completion`](Self::recv_completion) has its value.
    pub async fn recv(&self) -> Result<Option<Buffer>, Error> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    /// Like [`recv`](Self::recv), with all that is known of the message.
    pub async fn recv_completion(&self) -> Result<Option<Completion>, Error> {
        poll_fn(|context| self.poll_completion(context)).await
    }

    pub(crate) fn poll_recv(&self, context: &Context<'_>) -> Poll<Result<Option<Buffer>, Error>> {
        self.poll_completion(context).map(|message| {
            let Some(mut done) = message? else { return Ok(None) };
            let mut buffer = only(&mut done);
            if done.op == Op::ReceiveImmediate {
                buffer.set_len(0)?;
            }
            Ok(Some(buffer))
        })
    }

    fn poll_completion(&self, context: &Context<'_>) -> Poll<Result<Option<Completion>, Error>> {
        let mut dry = false;
        let mut look = |state: &mut State| {
            dry = state.receives_posted == 0;
            state
                .messages
                .pop_front()
                .map(|message| Ok(Some(message)))
                .or_else(|| outcome(state).map(|end| end.map(|()| None)))
        };
        self.replenish()?;
        let polled = self.pump.watch(context, &mut look);
        // Another task may have taken the last message since the top-up, and no other would come to wake this one.
        if polled.is_pending() && dry {
            self.replenish()?;
        }
        polled
    }

    /// Tops up the connection's own receives, counting unread messages too so that a slow reader pushes back.
    fn replenish(&self) -> Result<(), Error> {
        let Some(pool) = &self.pool else { return Ok(()) };
        loop {
            let mut state = self.pump.state.lock();
            let outstanding = state.receives_posted as usize + state.messages.len();
            if state.ending.is_some() || outstanding >= self.receives_ahead as usize {
                return Ok(());
            }
            // A consumer that keeps every buffer still gets its next message, in a new one.
            let buffer = match pool.take() {
                Some(buffer) => buffer,
                None if outstanding == 0 => self.zone.buffer(self.message_len)?,
                None => return Ok(()),
            };
            state.receives_posted += 1;
            drop(state);
            self.post_counted(buffer, OWN_BUFFER)?;
        }
    }

    /// Posts a receive of the consumer's, behind those that are posted already. If it is never filled, it comes back
    /// through [`take_unclaimed`](Self::take_unclaimed).
    pub fn offer(&self, buffer: Buffer) -> Result<(), Failure> {
        self.pump.state.lock().receives_posted += 1;
        self.post_counted(buffer, OFFERED_BUFFER)
    }

    fn post_counted(&self, buffer: Buffer, cookie: u64) -> Result<(), Failure> {
        let posted = self.endpoint().post_recv(buffer, cookie);
        posted.inspect_err(|_| self.pump.state.lock().receives_posted -= 1).map_err(Failure::from)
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

    /// Waits for every request to finish, and then disconnects.
    pub async fn close(&self) -> Result<(), Error> {
        poll_fn(|context| self.poll_close(context)).await
    }

    pub(crate) fn poll_close(&self, context: &Context<'_>) -> Poll<Result<(), Error>> {
        let idle = |state: &mut State| {
            (state.ending.is_some() || (state.waiting.is_empty() && state.in_flight == 0)).then_some(())
        };
        std::task::ready!(self.pump.watch(context, idle));
        self.abort();
        self.pump.watch(context, outcome)
    }

    /// Disconnects now. Unfinished operations fail.
    pub fn abort(&self) {
        // It fails only once the adapter is closed, which has ended the connection anyway.
        let _ = self.endpoint().disconnect(Close::Abrupt);
    }

    /// Waits until it has ended: well if either side disconnected, and otherwise with the cause.
    pub async fn closed(&self) -> Result<(), Error> {
        poll_fn(|context| self.pump.watch(context, outcome)).await
    }
}

fn outcome(state: &mut State) -> Option<Result<(), Error>> {
    state
        .ending
        .as_ref()
        .map(|ending| if ending.change == ConnChange::Disconnected { Ok(()) } else { Err(ending.error()) })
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
