//! Everything that an event queue can deliver.

use std::fmt;

use crate::{Address, Buffers, ConnRequest, DatagramPeer, DtoStatus, Op, Origin};

bitflags::bitflags! {
    /// The kinds of event that a queue takes. Any mix works.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Streams: u32 {
        /// [`Event::Completion`] and [`Event::Bound`].
        const COMPLETIONS = 1;
        /// [`Event::Connection`].
        const CONNECTIONS = 1 << 1;
        /// [`Event::Request`].
        const REQUESTS = 1 << 2;
        /// [`Event::Software`].
        const SOFTWARE = 1 << 3;
        /// [`Event::Async`].
        const ASYNC = 1 << 4;
    }
}

impl fmt::Display for Streams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// Something that happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// Posted work finished.
    Completion(Completion),
    /// A window's bind or unbind finished.
    Bound(BindCompletion),
    /// A peer wants to connect.
    Request(ConnRequest),
    /// A connection began or ended.
    Connection(ConnEvent),
    /// Something went wrong outside any call.
    Async(AsyncError),
    /// A value from [`EventQueue::post`](crate::EventQueue::post).
    Software(u64),
}

/// The end of one posted operation. An endpoint's requests complete in order, and so do its receives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The endpoint, for a shared receive too.
    pub endpoint: Origin,
    /// The value given to the post.
    pub cookie: u64,
    /// What finished.
    pub op: Op,
    /// How it finished.
    pub result: Result<(), DtoStatus>,
    /// The bytes moved; 0 on failure.
    pub len: usize,
    /// The value that came with [`Op::ReceiveImmediate`].
    pub immediate: Option<u32>,
    /// The key of the window that the message revoked.
    pub invalidated: Option<u32>,
    /// The posted buffers. After a receive, their lengths say what each now holds.
    pub buffers: Buffers,
}

/// The end of a bind or unbind, in order with the endpoint's other requests.
#[derive(Debug)]
#[non_exhaustive]
pub struct BindCompletion {
    /// The endpoint that carried it.
    pub endpoint: Origin,
    /// The window.
    pub window: Origin,
    /// The value given to the call.
    pub cookie: u64,
    /// How it finished.
    pub result: Result<(), DtoStatus>,
}

/// A change in an endpoint's connection.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConnEvent {
    /// The endpoint.
    pub endpoint: Origin,
    /// What happened.
    pub change: ConnChange,
    /// The peer's accept or reject data; on a datagram endpoint that accepted, its request data. A transport may pad
    /// it with zeros.
    pub private_data: Vec<u8>,
    /// Why the connection ended, in words. It is empty for [`ConnChange::Established`].
    pub cause: Box<str>,
    /// The peer that a datagram endpoint can now reach.
    pub datagram: Option<Box<DatagramLink>>,
}

/// What happened to a connection. All but the first leave a reliable endpoint disconnected, with its work flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConnChange {
    /// The connection is ready.
    Established,
    /// The listening consumer rejected the request.
    PeerRejected,
    /// Nobody listens, the listener's queue is full, or the requester has gone.
    NonPeerRejected,
    /// There is no route, or no reply.
    Unreachable,
    /// The connect timeout passed.
    TimedOut,
    /// An accept found the requester's address unusable.
    AcceptFailed,
    /// Either side disconnected, or the peer process ended.
    Disconnected,
    /// An operation, the transport or the device failed.
    Broken,
}

/// The result of connecting a datagram endpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DatagramLink {
    /// What to give [`Work::SendTo`](crate::Work::SendTo).
    pub peer: DatagramPeer,
    /// The peer adapter's address.
    pub address: Address,
    /// Whether this side accepted.
    pub passive: bool,
}

/// A report on the adapter's async queue.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
#[non_exhaustive]
pub struct AsyncError {
    /// What happened.
    pub kind: AsyncKind,
    /// The object that it concerns.
    pub object: Origin,
    /// That object's adapter.
    pub adapter: Origin,
    /// The same in words.
    pub cause: Box<str>,
    /// The events that an overflow kept out of their queue, buffers included.
    pub lost: Vec<Event>,
}

/// The kinds of [`AsyncError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AsyncKind {
    /// An event queue was full.
    Overflow,
    /// The device failed an endpoint. It is now disconnected and flushed, with no connection event.
    EndpointBroken,
    /// A disconnected endpoint will take nothing more from its shared receive queue. See
    /// [`EndpointShape::report_release`](crate::EndpointShape::report_release).
    EndpointReleased,
    /// The device failed a shared receive queue.
    SharedQueueBroken,
    /// A shared receive queue fell below its low watermark.
    LowWatermark,
    /// The device, its port or the subnet failed or changed.
    AdapterCatastrophic,
}
