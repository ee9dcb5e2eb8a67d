//! What can be posted, and how it can end.

use crate::RemoteMemory;

/// A datagram's payload starts this far into the receive, and the completion's length counts these bytes too.
pub const DATAGRAM_HEADER_LEN: usize = 40;

/// An operation for an endpoint's request queue. The posted buffers are its local side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// Fills the peer's next receive. With [`WAITING_SENDS`](crate::Abilities::WAITING_SENDS), it waits without limit
    /// until there is one.
    Send,
    /// A send that also revokes the peer's window with this key.
    SendWithInvalidate(u32),
    /// Sends one datagram of at most [`mtu`](crate::Limits::mtu) bytes. It is dropped if the peer has no receive.
    SendTo(DatagramPeer),
    /// Copies the buffers to the peer's memory. With [`ORDERED_WRITES`](crate::Abilities::ORDERED_WRITES), the last
    /// byte lands last.
    Write(RemoteMemory),
    /// A write that then uses up one of the peer's receives to deliver this value.
    WriteWithImmediate(RemoteMemory, u32),
    /// Fills the buffers from the peer's memory.
    Read(RemoteMemory),
    /// Adds to 8 aligned bytes of the peer's memory. The old value lands in the one 8-byte buffer.
    FetchAdd(RemoteMemory, u64),
    /// Replaces 8 aligned bytes if they hold `expected`. The old value lands in the one 8-byte buffer.
    CompareSwap {
        /// The peer's word.
        at: RemoteMemory,
        /// The value that it must hold.
        expected: u64,
        /// The value to store.
        new: u64,
    },
}

impl Work {
    /// The kind of operation, as its completion reports it.
    #[inline]
    pub fn op(&self) -> Op {
        match self {
            Self::Send | Self::SendWithInvalidate(_) => Op::Send,
            Self::SendTo(_) => Op::DatagramSend,
            Self::Write(_) => Op::Write,
            Self::WriteWithImmediate(..) => Op::WriteWithImmediate,
            Self::Read(_) => Op::Read,
            Self::FetchAdd(..) => Op::FetchAdd,
            Self::CompareSwap { .. } => Op::CompareSwap,
        }
    }
}

/// A kind of operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// A send, with or without invalidation.
    #[default]
    Send,
    /// An RDMA write.
    Write,
    /// An RDMA read.
    Read,
    /// A receive.
    Receive,
    /// An RDMA write with immediate data.
    WriteWithImmediate,
    /// A receive that a peer's write with immediate data used up. Its buffers are untouched.
    ReceiveImmediate,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// A datagram send.
    DatagramSend,
    /// A receive on a datagram endpoint.
    DatagramReceive,
    /// Binding or unbinding a window.
    Bind,
}

impl Op {
    pub(crate) const COUNT: usize = Self::Bind as usize + 1;
}

bitflags::bitflags! {
    /// Options for one request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct PostFlags: u32 {
        /// Post no event on success, and drop the buffers then: those of a [`Pool`](crate::Pool) return to it.
        const SUPPRESS = 1;
        /// Mark the message as solicited.
        const SOLICITED = 1 << 1;
        /// Start only when earlier reads and atomics have finished.
        const FENCE = 1 << 3;
    }
}

impl PostFlags {
    /// Marks what [`Endpoint::inject`](crate::Endpoint::inject) posts. It is cleared from a consumer's own flags.
    pub(crate) const INJECTED: Self = Self::from_bits_retain(1 << 7);
    /// Marks a read or write whose bytes may land in any order, among themselves and those of its marked neighbours.
    #[doc(hidden)]
    pub const UNORDERED: Self = Self::from_bits_retain(1 << 6);
}

/// Why an operation failed. Any cause but [`Flushed`](Self::Flushed) also breaks the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum DtoStatus {
    /// The connection ended first. The peer may still have seen the operation.
    #[error("the connection ended before the operation finished")]
    Flushed,
    /// The receive was too small.
    #[error("the message did not fit the receive")]
    LocalLength,
    /// The endpoint could not carry out the operation.
    #[error("the endpoint could not carry out the operation")]
    LocalEndpoint,
    /// A local key, range, right or zone was wrong.
    #[error("the local memory is not registered for this use in the endpoint's zone")]
    LocalProtection,
    /// The peer's answer made no sense.
    #[error("the peer's response made no sense")]
    BadResponse,
    /// A remote key, range, right or zone was wrong.
    #[error("the peer refused the remote key, range or right")]
    RemoteAccess,
    /// The peer could not carry out the operation.
    #[error("the peer could not carry out the operation; its receive may be too small")]
    RemoteResponder,
    /// The transport gave up.
    #[error("the peer did not answer")]
    Transport,
    /// The peer posted no receive within a retry limit.
    #[error("the peer posted no receive in time")]
    ReceiverNotReady,
    /// A window could not be bound.
    #[error("the window could not be bound")]
    BindFailed,
}

/// Where datagrams go. It comes in a [`DatagramLink`](crate::DatagramLink), and works from any datagram endpoint in
/// the same zone until the adapter closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DatagramPeer {
    /// The provider's name for the path to the peer. It is never 0, and a send along one that it does not know
    /// is refused or dropped.
    pub route: u64,
    /// The peer endpoint's number.
    pub queue_pair: u32,
}

/// A range of registered memory, laid out as `DAT_LMR_TRIPLET` is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// The first byte's address.
    pub address: u64,
    /// The number of bytes.
    pub len: u32,
    /// The region's local key.
    pub key: u32,
}

impl Segment {
    /// The bytes in a list of segments.
    #[inline(always)]
    pub fn total(segments: &[Self]) -> u64 {
        match segments {
            // The compiler's loop is made for long lists.
            [only] => only.len.into(),
            _ => segments.iter().map(|segment| u64::from(segment.len)).sum(),
        }
    }
}
