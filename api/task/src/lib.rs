//! Connections and operations as futures.
//!
//! [`listen`] and [`connect()`] take a name such as `"host:7000"`, and use the best transport that reaches the peer. A
//! [`Node`] makes connections on an adapter of the program's choice. The feature `tokio` adds `ByteStream`, which takes the
//! place of a `TcpStream`. All work under any executor, and an idle task uses no CPU. A program without one calls
//! [`block_on`].
//!
//! # Dropping a future
//!
//! | Future | If it is dropped |
//! |---|---|
//! | [`Connection::recv`], an `accept`, [`Events::next`] | Nothing is taken; the next call gets it |
//! | [`Operation`] | The work goes on. Its buffers are released when it ends |
//! | A `connect` | The attempt is abandoned |
//!
//! If an operation that was dropped or detached fails, so does [`Connection::close`]. A [`Connection`] that is dropped
//! finishes its requests in the background.

mod acceptor;
mod backlog;
mod connection;
mod error;
mod events;
#[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "only a `ByteStream` reads and writes a link"))]
mod link;
mod named;
mod node;
mod operation;
mod options;
mod polling;
mod protocol;
mod pump;
mod signal;
#[cfg(feature = "tokio")]
mod stream;

pub use acceptor::Acceptor;
pub use connect::{Route, Transport, block_on};
pub use connection::Connection;
pub use error::{Error, Failure};
pub use events::Events;
pub use named::{Listener, connect, listen};
pub use node::Node;
pub use operation::Operation;
pub use options::Options;
#[cfg(feature = "tokio")]
pub use stream::{ByteStream, OwnedReadHalf, OwnedWriteHalf, StreamListener};
