//! A whole adapter for transports that connect through sockets: listeners, the handshake, and the progress thread.
//!
//! The requester sends a [`HandshakeMessage`], the listening consumer answers with one, and the socket becomes a [`Link`].
//! The accepting side is established before its answer leaves, so none of its connections can end before the last
//! one that the requester knows of has begun.

mod adapter;
mod connector;
mod handle;
mod handshake;
mod reactor;
mod watchdog;

use std::io;
use std::time::Duration;

pub use adapter::open;
use dat_core::provider::{End, Memory};
use dat_core::{Address, Attributes, Result};
pub use handle::{Linger, ReactorHandle};
pub use handshake::{HandshakeMessage, Verb};
use mio::Interest;
use mio::event::Source;

use crate::Link;

/// A kind of socket, and the link that it turns into. No method blocks.
///
/// # Safety
///
/// [`open`] makes an [`Ia`](dat_core::provider::Ia) of it, whose promises rest on these:
///
/// - The memory that [`allocate`](Self::allocate) returns was allocated for at least the `len` of that call.
/// - Its links keep no address of a [`Spans`](crate::Spans) past the call, but as [`Link::begin`] allows. A peer of theirs
///   reaches this process's memory only within a [grant](Link::grant), and only until they say that it has stopped.
pub unsafe trait Medium: Send + Sync + 'static {
    /// A listening socket.
    type Listener: Source + Send;
    /// A socket that is exchanging handshakes. Dropping it closes it.
    type Socket: Source + Send;
    /// An established one. It starts registered under its [`ReactorHandle`], and gives that up in [`Link::close`].
    type Link: Link;

    /// What a socket is first registered for.
    const INTEREST: Interest;

    /// Describes the adapter.
    fn attributes(&self) -> Attributes;

    /// Allocates buffer memory, if this medium has a faster kind than the heap.
    fn allocate(&self, _len: usize) -> Option<Result<Box<dyn Memory>>> {
        None
    }

    /// How often each link gets a [`Link::tick`].
    fn tick_period(&self) -> Duration;

    /// Looks at the device under the adapter, at first and then after each pause that it returns. An error fails the
    /// adapter, with that cause.
    fn inspect(&self) -> Result<Option<Duration>, String> {
        Ok(None)
    }

    /// Starts listening.
    fn listen(&self, qualifier: u64) -> Result<Self::Listener>;

    /// Takes the next connection, with the requester's address and port. `WouldBlock` says that there is none.
    fn accept(&self, listener: &Self::Listener) -> io::Result<(Self::Socket, Address, u64)>;

    /// The same for a connection that was [handed over](net::hand_over), if the qualifier stands for one.
    fn take_over(&self, _qualifier: u64) -> Option<io::Result<(Self::Socket, Address, u64)>> {
        None
    }

    /// Whether a request for the qualifier `requested`, which has reached the listener on `listening`, is meant for it.
    fn serves(&self, listening: u64, requested: u64) -> bool {
        requested == listening
    }

    /// Starts connecting. The outer error fails the consumer's call, and the inner one becomes its connection event.
    fn dial(&self, address: Address, qualifier: u64) -> Result<Result<Self::Socket, End>>;

    /// Sends a handshake, or keeps it to send from [`receive`](Self::receive) if the socket is still connecting.
    fn send(&self, socket: &mut Self::Socket, handshake: &HandshakeMessage) -> Result<(), End>;

    /// Whether a handshake is kept. Until it has left, the socket is watched for room as well.
    fn is_sending(&self, _socket: &Self::Socket) -> bool {
        false
    }

    /// Reads the peer's handshake, if it has come. A closed socket gives [`End::Refused`].
    fn receive(&self, socket: &mut Self::Socket) -> Result<Option<HandshakeMessage>, End>;

    /// Makes the link, on the side that has read the accept or is about to `answer` with one. In the latter case
    /// `established` is called when nothing can fail but the peer, just before the answer leaves.
    fn link(&self, socket: Self::Socket, handle: ReactorHandle, answer: Option<Answer<'_>>) -> Result<Self::Link, End>;
}

/// An accept that [`Medium::link`] must send.
pub struct Answer<'a> {
    /// The accept.
    pub handshake: &'a HandshakeMessage,
    /// What to call just before it leaves.
    pub established: &'a dyn Fn(),
}
