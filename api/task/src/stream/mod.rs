//! A connection as a stream of bytes, for code that is written against tokio's I/O traits.

mod halves;

use std::fmt::Display;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use connect::Service;
pub use halves::{OwnedReadHalf, OwnedWriteHalf};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Connection, Listener, Options};

/// Reads and writes a connection as a TCP stream would be. Its two ends need not agree on any setting.
///
/// With [`connect`](Self::connect) or a [`StreamListener`] at either end, it uses its link directly: on tcp a socket, and on
/// shm a ring of bytes each way. Otherwise, and on RDMA, its bytes travel in the connection's frames.
///
/// Shutting down ends only this side's writing. Dropping it, and every clone of its connection, delivers what was written.
#[derive(Debug)]
pub struct ByteStream {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
}

impl ByteStream {
    /// Wraps a connection.
    pub fn new(connection: Connection) -> Self {
        Self { reader: OwnedReadHalf::new(connection.clone()), writer: OwnedWriteHalf::new(connection) }
    }

    /// [Connects by name](crate::connect()), as `TcpStream::connect` does.
    pub async fn connect(name: impl Display) -> io::Result<Self> {
        Self::connect_with(name, &Options::default()).await
    }

    /// As [`connect`](Self::connect), with these settings.
    pub async fn connect_with(name: impl Display, options: &Options) -> io::Result<Self> {
        Ok(Self::new(options.connect_for(Service::Stream, name.to_string()).await?))
    }

    /// Its connection, for its route.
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
        Ok(crate::listen(name).await?.into())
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

/// For a listener with settings: `StreamListener::from(options.listen(name).await?)`.
impl From<Listener> for StreamListener {
    fn from(listener: Listener) -> Self {
        listener.serve_streams();
        Self(listener)
    }
}
