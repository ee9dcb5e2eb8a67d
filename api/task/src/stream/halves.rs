//! The reading and the writing of a stream: on its link if it has one, and otherwise in its connection's frames.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::protocol::frame::LARGE;
use crate::protocol::{Interest, State};
use crate::signal::Wait;
use crate::{Connection, polling};

/// The most that one call copies into or out of frames.
const CALL_LEN: usize = LARGE;

/// The reading half of a [`ByteStream`](crate::ByteStream).
#[derive(Debug)]
pub struct OwnedReadHalf {
    connection: Connection,
    wait: Wait,
}

impl OwnedReadHalf {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, wait: Wait::default() }
    }

    /// Its connection, for its route.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Connection::local_addr`].
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.connection.local_addr()
    }

    /// As [`Connection::peer_addr`].
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.connection.peer_addr()
    }
}

impl AsyncRead for OwnedReadHalf {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { connection, wait } = self.get_mut();
        if let Some(link) = connection.link() {
            // SAFETY: a link only ever puts initialised bytes there.
            let len = ready!(link.poll_read(context, unsafe { into.unfilled_mut() }))?;
            // SAFETY: it has put so many at the start.
            unsafe { into.assume_init(len) };
            into.advance(len);
            return Poll::Ready(Ok(()));
        }
        let most = into.remaining().min(CALL_LEN);
        let read = connection.pump().poll_for(Interest::Messages, wait, context, |state| {
            let len = state.read(most, |bytes| into.put_slice(bytes));
            polling::note_moved(len);
            if len > 0 || most == 0 { Some(Ok(())) } else { state.end_of_stream() }
        });
        read.map_err(Into::into)
    }
}

/// The writing half of a [`ByteStream`](crate::ByteStream). Dropping it shuts it down.
#[derive(Debug)]
pub struct OwnedWriteHalf {
    connection: Connection,
    wait: Wait,
    pub(super) shuts_down_on_drop: bool,
}

impl OwnedWriteHalf {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, wait: Wait::default(), shuts_down_on_drop: false }
    }

    /// Its connection, for its route.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Connection::local_addr`].
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.connection.local_addr()
    }

    /// As [`Connection::peer_addr`].
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.connection.peer_addr()
    }

    /// It fails once bytes that were accepted have been lost.
    fn poll<T>(
        &mut self,
        context: &Context<'_>,
        mut look: impl FnMut(&mut State) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        self.connection.pump().poll_for(Interest::Requests, &mut self.wait, context, |state| {
            let Err(why) = state.check_unseen() else { return look(state).transpose() };
            // A peer that has ended its stream has left in order.
            let kind = if state.inbound.has_ended { ErrorKind::BrokenPipe } else { why.kind() };
            let why = state.obstacle().unwrap_or(why);
            Some(Err(io::Error::new(kind, format!("not all that was written has arrived: {why}"))))
        })
    }
}

impl AsyncWrite for OwnedWriteHalf {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(link) = self.connection.link() {
            return link.poll_write(context, slices);
        }
        self.poll(context, |state| {
            if state.outbound.has_ended {
                return Err(io::Error::new(ErrorKind::BrokenPipe, "the stream has been shut down"));
            }
            if let Some(why) = state.obstacle() {
                return Err(io::Error::new(
                    if state.inbound.has_ended { ErrorKind::BrokenPipe } else { why.kind() },
                    why,
                ));
            }
            let mut written = 0;
            for slice in slices {
                let taken = state.write(&slice[..slice.len().min(CALL_LEN - written)]);
                written += taken;
                if taken < slice.len() {
                    break;
                }
            }
            state.again |= written > 0;
            polling::note_moved(written);
            Ok((written > 0 || slices.iter().all(|slice| slice.is_empty())).then_some(written))
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Waits until the bytes would survive this process. On a link they do once they are written.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.connection.link().is_some() {
            return Poll::Ready(Ok(()));
        }
        self.poll(context, |state| Ok(state.requests.has_finished(state.outbound.last_write).then_some(())))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(link) = self.connection.link() {
            return Poll::Ready(link.shut_down());
        }
        self.poll(context, |state| {
            if let (false, Some(Err(why))) = (state.outbound.has_ended, state.end_of_stream()) {
                return Err(io::Error::new(ErrorKind::NotConnected, why));
            }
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
        match self.connection.link() {
            _ if !self.shuts_down_on_drop => {}
            // It fails only if the stream has ended already.
            Some(link) => drop(link.shut_down()),
            None if self.connection.pump().is_inherited() => {}
            None => self.connection.pump().change(State::end_outbound),
        }
    }
}
