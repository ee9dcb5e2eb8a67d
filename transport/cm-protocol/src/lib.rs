//! The connection protocols of the `openib` and `ucm` providers: uDAPL's wire version 9.
//!
//! This crate is a part of those two providers, and has no use by itself.
//!
//! | Module | Job |
//! |---|---|
//! | [`wire`] | The message that both protocols send |
//! | [`path`] | Which GID, LID and MTU reach a peer |
//! | [`socket`] | One connection's handshake over a byte stream |
//! | [`datagram`] | All of an adapter's handshakes over lossy datagrams |
//! | [`order`] | Keeps a disconnect behind the same peer's confirmations |
//!
//! The protocols do no I/O and read no clock. `handle_*` methods take input and the time; `poll_*` methods return
//! what to send, what to report and when to call again.

pub mod datagram;
pub mod order;
pub mod path;
pub mod socket;
pub mod wire;

/// The most requests that may await one listener's decision.
pub const BACKLOG: usize = 4096;

/// Why a connection, or an attempt at one, is over. A local disconnect reports nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The listener's consumer said no, with this private data.
    Rejected(wire::PrivateData),
    /// Nothing listens on that qualifier.
    NoListener,
    /// The peer's provider said no, or the requester had gone by the time it was accepted.
    Refused,
    /// The request was never answered.
    Unreachable,
    /// The peer disconnected, or its process ended.
    Disconnected,
    /// The peer went silent, or broke the protocol.
    Broken,
}
