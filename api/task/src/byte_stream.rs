//! A connection as a stream of bytes, for code that is written against tokio's I/O traits.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use dat_core::Buffer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::marks::Mark;
use crate::state::{Ending, State};
use crate::{Connection, Error};

/// Writes wait once this many requests are unfinished.
const WINDOW: usize = 8;

/// Reads and writes a connection as a TCP stream would be. Both sides need the same
/// [`message_len`](crate::Options::message_len). Shutting it down ends both directions.
///
/// Dropping it, and every clone of its connection, delivers what was written in the background. A read gives the end
/// of the stream only after all that the peer wrote, and any other end is an error. So shut it down before the process
/// exits.
#[derive(Debug)]
pub struct ByteStream {
    connection: Connection,
    /// A message, and how much of it has been read.
    reading: Option<(Buffer, usize)>,
    /// Whether the peer has the opening mark. Until then it would take any disconnect for the end of the stream, so no
    /// byte is accepted.
    is_open: bool,
}

impl ByteStream {
    /// Wraps a connection.
    pub fn new(connection: Connection) -> Self {
        connection.pump.state.lock().mark(Mark::None, Mark::Open);
        connection.pump.run();
        Self { connection, reading: None, is_open: false }
    }
}

fn end_of_stream(state: &State) -> Option<Result<(), Error>> {
    if state.peer_mark == Mark::End {
        return Some(Ok(()));
    }
    let cause = match (state.end_of_messages()?, state.peer_mark) {
        (Err(error), _) => return Some(Err(error)),
        _ if state.left_first => "this side disconnected before the peer had ended its stream",
        // The peer has written nothing, or is of release 1, whose disconnect is the only end that it sends.
        (Ok(()), Mark::None) => return Some(Ok(())),
        (Ok(()), _) => "the peer aborted or exited before the end of its stream",
    };
    Some(Err(Ending::broken(cause.into()).error()))
}

fn check_writable(state: &State) -> io::Result<()> {
    state.check_unseen().map_err(io_error)?;
    if state.own_mark == Mark::End {
        return Err(io::Error::new(io::ErrorKind::BrokenPipe, "the stream has been shut down"));
    }
    state.obstacle().map_or(Ok(()), |why| Err(io_error(why)))
}

fn io_error(error: Error) -> io::Error {
    let kind = if matches!(error, Error::Call(_)) { io::ErrorKind::Other } else { io::ErrorKind::ConnectionReset };
    io::Error::new(kind, error)
}

impl AsyncRead for ByteStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            if let Some((message, read)) = self.reading.as_mut().filter(|(message, read)| *read < message.len()) {
                let len = into.remaining().min(message.len() - *read);
                into.put_slice(&message[*read..][..len]);
                *read += len;
                return Poll::Ready(Ok(()));
            }
            self.reading = None;
            let Some(message) = ready!(self.connection.poll_recv(context, end_of_stream)).map_err(io_error)? else {
                return Poll::Ready(Ok(()));
            };
            self.reading = Some((message, 0));
        }
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let allowed = if self.is_open { WINDOW - 1 } else { 0 };
        let room = |state: &mut State| check_writable(state).map(|()| state.has_at_most(allowed).then_some(()));
        ready!(self.connection.pump.watch_requests(context, |state| room(state).transpose()))?;
        self.is_open = true;
        let len = bytes.len().min(self.connection.pump.message_len);
        if len > 0 {
            // A detached send that is refused breaks the connection, so the stream can have no gap.
            self.connection.send_bytes(&bytes[..len]).detach();
        }
        Poll::Ready(self.connection.pump.state.lock().check_unseen().map(|()| len).map_err(io_error))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = |state: &mut State| state.check_unseen().map(|()| state.has_at_most(0).then_some(()));
        self.connection.pump.watch_requests(context, |state| flushed(state).transpose()).map_err(io_error)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.poll_close(context).map_err(io_error)
    }
}
