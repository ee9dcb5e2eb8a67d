//! How connecting and listening fail.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use dat_core::OpenError;

/// The result of connecting or listening.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a name could not be listened on or connected to.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    pub(crate) cause: Cause,
    message: String,
}

/// What callers tell apart, beyond an error's kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Other,
    WrongSecret,
    OtherListener,
    /// By the listener's program, in these words.
    Refused(String),
    /// The listener does not allow the transport.
    NotOffered,
    /// Two cards do not reach each other, or one does not open.
    Unpaired,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, cause: Cause::Other, message: message.to_string() }
    }

    pub(crate) fn refused(message: impl Display) -> Self {
        Self::new(ErrorKind::ConnectionRefused, message)
    }

    /// A refusal that no other transport would escape.
    pub(crate) fn declined(why: &str) -> Self {
        Self::refused(why).because(Cause::Refused(why.into()))
    }

    /// A failed system call, with the limit that it met if it met one.
    pub(crate) fn os(call: &'static str, error: io::Error) -> Self {
        Self::new(error.kind(), dat_core::Error::os(call, error))
    }

    pub(crate) fn because(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    /// The same error in other words.
    pub(crate) fn reworded(&self, message: impl Display) -> Self {
        Self { kind: self.kind, cause: self.cause.clone(), message: message.to_string() }
    }

    /// Whether another transport to the same listener would fare no better.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self.cause, Cause::WrongSecret | Cause::Refused(_))
    }

    /// The kind of error that a socket would give.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the two sides did not admit each other.
    pub fn is_wrong_secret(&self) -> bool {
        self.cause == Cause::WrongSecret
    }

    /// Whether the listener that answered is not the one that was surveyed.
    pub fn is_other_listener(&self) -> bool {
        self.cause == Cause::OtherListener
    }

    /// The words that the listener gave to [`Request::refuse`](crate::Request::refuse).
    pub fn refusal(&self) -> Option<&str> {
        if let Cause::Refused(words) = &self.cause { Some(words) } else { None }
    }
}

/// The kind of error that a socket would give.
pub fn kind_of(error: &dat_core::Error) -> ErrorKind {
    use dat_core::Error::*;
    match error {
        Invalid { .. } | TooLarge { .. } | Foreign(_) => ErrorKind::InvalidInput,
        QualifierInUse(_) => ErrorKind::AddrInUse,
        InvalidAddress(_) => ErrorKind::AddrNotAvailable,
        Unsupported(_) => ErrorKind::Unsupported,
        TimedOut => ErrorKind::TimedOut,
        LockedMemory { .. } | Exhausted { resource: "memory", .. } => ErrorKind::OutOfMemory,
        AdapterFailed(_) => ErrorKind::NetworkDown,
        Os { source, .. } => source.kind(),
        _ => ErrorKind::Other,
    }
}

impl From<dat_core::Error> for Error {
    fn from(error: dat_core::Error) -> Self {
        Self::new(kind_of(&error), error)
    }
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        let kind = match &error {
            OpenError::PortDown { .. } => ErrorKind::NetworkDown,
            OpenError::NoPermission { .. } => ErrorKind::PermissionDenied,
            OpenError::Unsupported { .. } => ErrorKind::Unsupported,
            OpenError::Other(error) => kind_of(error),
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind, error)
    }
}
