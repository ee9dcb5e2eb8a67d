//! Connections and operations as futures, with defaults for the zone, the queues and the receive buffers.
//!
//! The adapter's own thread wakes tasks, so these work under any executor, and an idle task uses no CPU. A program
//! without one calls [`block_on`]. The feature `tokio` adds a byte stream for tokio's I/O traits.
//!
//! # Dropping a future
//!
//! | Future | If it is dropped |
//! |---|---|
//! | [`Connection::recv`], [`Acceptor::accept`], [`Events::next`] | Nothing is taken; the next call gets it |
//! | [`Operation`] | The work goes on, and its outcome and buffers wait in [`Connection::take_unclaimed`] |
//! | [`Node::connect`] | The attempt is abandoned |
//!
//! If an operation that was dropped or detached fails, so does [`Connection::close`]. A [`Connection`] that is dropped
//! finishes its requests in the background.

#[cfg(feature = "tokio")]
mod byte_stream;
mod connection;
mod error;
mod events;
mod marks;
mod node;
mod operation;
mod pump;
mod receives;
mod state;

#[cfg(feature = "tokio")]
pub use byte_stream::ByteStream;
pub use connection::Connection;
pub use error::{Error, Failure};
pub use events::Events;
pub use node::{Acceptor, Node, Options};
pub use operation::Operation;

/// Runs a future to its end on this thread.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    pollster::block_on(future.into_future())
}
