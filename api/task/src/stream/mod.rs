//! A connection as a stream of bytes, for code that is written against tokio's I/O traits.

mod halves;

use std::fmt::Display;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

pub use halves::{OwnedReadHalf, OwnedWriteHalf};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Connection, Listener};

/// Reads and writes a connection as a TCP stream would be. Its two ends need not agree on any setting.
///
/// A write is accepted once the peer has room for it, which by name is for at least 1 MiB that it has not read, however
/// small the writes. Shutting down ends only this side's writing.
///
/// Dropping it, and every clone of its connection, delivers what was written in the background. A read gives the end
/// of the stream only after all that the peer wrote, and any other end is an error.
#[derive(Debug)]
pub struct ByteStream {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
}

impl ByteStream {
    /// Wraps a connection. On an adapter that has no immediate data, every read and write fails.
    pub fn new(connection: Connection) -> Self {
        let prepared = match connection.pump.has_immediate_data {
            true => {
                connection.pump.use_chunks().map_err(|error| format!("cannot allocate a stream's buffers: {error}"))
            }
            false => Err("a stream needs an adapter with the ability IMMEDIATE".into()),
        };
        let mut state = connection.pump.state.lock();
        match prepared {
            Ok(()) => state.open_stream(),
            Err(cause) => state.lose(cause),
        }
        connection.pump.run_locked(state);
        Self { reader: OwnedReadHalf::new(connection.clone()), writer: OwnedWriteHalf::new(connection) }
    }

    /// [Connects by name](crate::connect), as `TcpStream::connect` does.
    pub async fn connect(name: impl Display) -> io::Result<Self> {
        Ok(Self::new(crate::connect(name).await?))
    }

    /// Its connection, for its route, its counters and one-sided operations.
    pub fn connection(&self) -> &Connection {
        self.reader.connection()
    }

    /// As [`Connection::local_addr`].
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.connection().local_addr()
    }

    /// As [`Connection::peer_addr`].
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.connection().peer_addr()
    }

    /// Splits it into halves that different tasks can own. Dropping the writing half shuts it down.
    pub fn into_split(mut self) -> (OwnedReadHalf, OwnedWriteHalf) {
        self.writer.shuts_down_on_drop = true;
        (self.reader, self.writer)
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, into)
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}

/// A [`Listener`] with the calls of tokio's `TcpListener`.
#[derive(Debug)]
pub struct StreamListener(Listener);

impl StreamListener {
    /// [Listens by name](crate::listen).
    pub async fn bind(name: impl Display) -> io::Result<Self> {
        Ok(Self(crate::listen(name).await?))
    }

    /// Waits for a connection, and gives it with the peer's address.
    pub async fn accept(&self) -> io::Result<(ByteStream, SocketAddr)> {
        let stream = ByteStream::new(self.0.accept().await?);
        stream.peer_addr().map(|peer| (stream, peer))
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_addr())
    }
}

/// Its connections, for a server that takes a stream of them.
impl futures_core::Stream for StreamListener {
    type Item = io::Result<ByteStream>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_accept(context).map(|accepted| Some(accepted.map(ByteStream::new).map_err(Into::into)))
    }
}

#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for ByteStream {
    type ConnectInfo = tonic::transport::server::TcpConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        Self::ConnectInfo { local_addr: self.local_addr().ok(), remote_addr: self.peer_addr().ok() }
    }
}

impl From<Listener> for StreamListener {
    fn from(listener: Listener) -> Self {
        Self(listener)
    }
}
