//! What a test can do to connection messages.

use std::time::Duration;

/// A kind of connection message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Message {
    /// Asks a listener for a connection. It is repeated until it is accepted or rejected.
    Request,
    /// Answers a repeated request that the listening consumer has not answered yet.
    Wait,
    /// Accepts a request. It is repeated until it is confirmed.
    Accept,
    /// Confirms an accept, which establishes the connection on the side that accepted.
    Confirm,
    /// Rejects a request, or from the requester withdraws it.
    Reject,
    /// Ends a connection. It is repeated until it arrives.
    Disconnect,
}

/// What happens to one connection message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mishap {
    /// It is lost.
    Drop,
    /// It takes this much longer.
    Delay(Duration),
    /// It arrives twice.
    Duplicate,
    /// It arrives just after the next connection message for the same adapter.
    Reorder,
}
