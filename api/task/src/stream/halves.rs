//! The reading and the writing of a stream.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Connection;
use crate::marks::{CHUNK, Phase};
use crate::state::{Interest, Message, State};
use crate::waiters::Key;

/// The most that one call copies.
const CALL_LEN: usize = CHUNK;

/// The reading half of a [`ByteStream`](crate::ByteStream).
#[derive(Debug)]
pub struct OwnedReadHalf {
    /// A message, and how much of it has been read.
    reading: Option<(Message, usize)>,
    connection: Connection,
    key: Key,
}

impl OwnedReadHalf {
    pub(super) fn new(connection: Connection) -> Self {
        Self { reading: None, connection, key: Key::new() }
    }

    /// Its connection, for its addresses.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Copies from the current message, and gives it up if that is all of it.
    fn copy(&mut self, into: &mut ReadBuf<'_>) {
        let Some((message, read)) = &mut self.reading else { return };
        let len = into.remaining().min(message.bytes().len() - *read).min(CALL_LEN);
        into.put_slice(&message.bytes()[*read..][..len]);
        *read += len;
        self.reading.take_if(|(message, read)| *read == message.bytes().len());
    }
}

/// Takes the next message that has bytes.
fn next_bytes(state: &mut State) -> Option<Message> {
    loop {
        let message = state.inbound.unread.pop()?;
        state.again |= state.inbound.has_made_room();
        if !message.bytes().is_empty() {
            state.pace.cost += message.bytes().len();
            return Some(message);
        }
        state.to_drop.push(message.done.buffers);
        state.again = true;
    }
}

impl AsyncRead for OwnedReadHalf {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.reading.is_none() && into.remaining() > 0 {
            let next = ready!(self.connection.pump.poll(context, Interest::Messages, self.key, |state| {
                next_bytes(state)
                    .map(|message| Ok(Some(message)))
                    .or_else(|| Some(state.end_of_stream()?.map(|()| None)))
            }));
            self.reading = next?.map(|message| (message, 0));
        }
        self.copy(into);
        Poll::Ready(Ok(()))
    }
}

impl Drop for OwnedReadHalf {
    fn drop(&mut self) {
        self.connection.pump.forget(Interest::Messages, self.key);
    }
}

/// The writing half of a [`ByteStream`](crate::ByteStream). Dropping it shuts it down.
#[derive(Debug)]
pub struct OwnedWriteHalf {
    connection: Connection,
    key: Key,
    pub(super) shuts_down_on_drop: bool,
}

impl OwnedWriteHalf {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, key: Key::new(), shuts_down_on_drop: false }
    }

    /// Its connection, for its addresses.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    fn poll<T>(
        &self,
        context: &mut Context<'_>,
        mut look: impl FnMut(&mut State) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        self.connection.pump.poll(context, Interest::Requests, self.key, |state| look(state).transpose())
    }
}

/// Fails if bytes that were accepted have been lost.
fn check_delivery(state: &State) -> io::Result<()> {
    let Err(why) = state.check_unseen() else { return Ok(()) };
    // A peer that has ended its stream has left in order.
    let kind = if state.inbound.phase == Phase::Ended { ErrorKind::BrokenPipe } else { why.kind() };
    Err(io::Error::new(kind, format!("not all that was written has arrived: {}", state.obstacle().unwrap_or(why))))
}

fn check_writable(state: &State) -> io::Result<()> {
    if state.outbound.phase == Phase::Ended {
        return Err(io::Error::new(ErrorKind::BrokenPipe, "the stream has been shut down"));
    }
    check_delivery(state)?;
    state.obstacle().map_or(Ok(()), |why| Err(why.into()))
}

impl AsyncWrite for OwnedWriteHalf {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, |state| {
            check_writable(state)?;
            let mut written = 0;
            for slice in slices {
                let taken = state.write(&slice[..slice.len().min(CALL_LEN - written)]);
                written += taken;
                if taken < slice.len() {
                    break;
                }
            }
            (state.again, state.pace.cost) = (state.again || written > 0, state.pace.cost + written);
            Ok((written > 0 || slices.iter().all(|slice| slice.is_empty())).then_some(written))
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Waits until the peer's connection has the bytes, read or not. They then survive this process.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |state| {
            check_delivery(state)?;
            state.seal_chunk();
            Ok((state.requests.has_finished(state.outbound.last_chunk) && !state.awaits_ending()).then_some(()))
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |state| {
            check_delivery(state)?;
            if let (Phase::Stream, Some(Err(why))) = (state.outbound.phase, state.end_of_stream()) {
                return Err(io::Error::new(ErrorKind::NotConnected, why));
            }
            state.seal_chunk();
            // A peer may exit as soon as it has the end, so the acknowledgements of the bytes must be here first.
            if state.is_drained() {
                state.end_outbound();
                state.again |= !state.is_drained();
            }
            Ok(state.is_drained().then_some(()))
        })
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        let pump = &self.connection.pump;
        pump.forget(Interest::Requests, self.key);
        if self.shuts_down_on_drop && !pump.is_inherited() {
            let mut state = pump.state.lock();
            state.end_outbound();
            pump.run_locked(state);
        }
    }
}
