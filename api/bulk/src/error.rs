//! How a call or a batch fails.

use std::fmt::{self, Display};
use std::io;

/// Why a call or a batch failed. It prints the cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    is_in_doubt: bool,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument makes no sense, or is past a limit. Nothing has moved.
    Invalid,
    /// A slice, a loan or a batch has some of that memory, or too many notifications are waiting. The call can be repeated.
    Busy,
    /// The peer has no such loan: it has been taken back, or is another peer's.
    Stale,
    /// The time ran out.
    TimedOut,
    /// This side cancelled the batch, or closed the peer.
    Cancelled,
    /// The peer has closed, has exited or cannot be reached any more.
    PeerLost,
    /// The two sides do not admit each other: their secrets differ, or they have none and are not one user on one host.
    WrongSecret,
    /// The system, the network or a device failed, with the kind that a socket would give.
    Io(io::ErrorKind),
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), is_in_doubt: false }
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(super) fn io(kind: io::ErrorKind, message: impl Display) -> Self {
        let kind = match kind {
            io::ErrorKind::InvalidInput => ErrorKind::Invalid,
            io::ErrorKind::TimedOut => ErrorKind::TimedOut,
            kind => ErrorKind::Io(kind),
        };
        Self::new(kind, message)
    }

    pub(super) fn stuck_copies() -> Self {
        Self::new(ErrorKind::Busy, "a copy on that memory has not ended in a second, as when its GPU is hung")
    }

    /// Says whom or what it is about.
    pub(super) fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub(super) fn in_doubt(self, is_in_doubt: bool) -> Self {
        Self { is_in_doubt, ..self }
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the peer has not confirmed the end of a batch, so that writes or a notification which had been sent may
    /// still arrive. Neither can once a later notification to that peer has succeeded. The writes never land after a later
    /// batch of this agent's, through whichever peer, or after the peer has taken its memory back. This side's memory is never in doubt.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let doubt = if self.is_in_doubt { "; what had been sent may still reach the peer" } else { "" };
        write!(f, "{}{doubt}", self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::io(error.kind(), error)
    }
}

impl From<dat_core::Error> for Error {
    fn from(error: dat_core::Error) -> Self {
        Self::io(connect::kind_of(&error), error)
    }
}

impl From<gpu::Error> for Error {
    fn from(error: gpu::Error) -> Self {
        let kind = match error {
            gpu::Error::Invalid(_) => io::ErrorKind::InvalidInput,
            gpu::Error::Unsupported(_) => io::ErrorKind::Unsupported,
            gpu::Error::OutOfMemory(_) => io::ErrorKind::OutOfMemory,
            _ => io::ErrorKind::Other,
        };
        Self::io(kind, error)
    }
}

impl From<connect::Error> for Error {
    fn from(error: connect::Error) -> Self {
        if error.is_wrong_secret() { Self::new(ErrorKind::WrongSecret, error) } else { Self::io(error.kind(), error) }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::Invalid => io::ErrorKind::InvalidInput,
            ErrorKind::Busy => io::ErrorKind::ResourceBusy,
            ErrorKind::Stale => io::ErrorKind::NotFound,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Cancelled => io::ErrorKind::ConnectionAborted,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::WrongSecret => io::ErrorKind::PermissionDenied,
            ErrorKind::Io(kind) => kind,
        };
        Self::new(kind, error)
    }
}
