//! A connection as a stream of bytes, for code that is written against tokio's I/O traits.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use dat_core::Buffer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Connection, Error, Operation};

/// Writes wait once this many messages are unfinished.
const WINDOW: usize = 8;

/// Reads and writes a connection as a TCP stream would be. Both sides need the same
/// [`message_len`](crate::Options::message_len). Shutting it down ends both directions.
#[derive(Debug)]
pub struct ByteStream {
    connection: Connection,
    /// A message, and how much of it has been read.
    reading: Option<(Buffer, usize)>,
    writing: VecDeque<Operation<()>>,
}

impl ByteStream {
    /// Wraps a connection.
    pub fn new(connection: Connection) -> Self {
        Self { connection, reading: None, writing: VecDeque::new() }
    }

    fn poll_writes(&mut self, context: &mut Context<'_>, allowed: usize) -> Poll<io::Result<()>> {
        while self.writing.len() > allowed {
            let outcome = ready!(Pin::new(&mut self.writing[0]).poll(context));
            self.writing.pop_front();
            outcome.map_err(|failure| io_error(failure.why))?;
        }
        Poll::Ready(Ok(()))
    }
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
            let Some(message) = ready!(self.connection.poll_recv(context)).map_err(io_error)? else {
                return Poll::Ready(Ok(()));
            };
            self.reading = Some((message, 0));
        }
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_writes(context, WINDOW - 1))?;
        let len = bytes.len().min(self.connection.message_len);
        if len > 0 {
            let sending = self.connection.send_bytes(&bytes[..len]);
            self.writing.push_back(sending);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_writes(context, 0)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_writes(context, 0))?;
        self.connection.poll_close(context).map_err(io_error)
    }
}
