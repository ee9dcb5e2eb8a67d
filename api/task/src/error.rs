//! How awaited work fails.

use std::io::{self, ErrorKind};

use dat_core::{Buffers, ConnChange, DtoStatus};

/// Why a connect, a receive or an operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library refused a call.
    #[error(transparent)]
    Call(#[from] dat_core::Error),
    /// The operation itself failed, which also broke the connection.
    #[error(transparent)]
    Transfer(DtoStatus),
    /// The connection ended, or was never made.
    #[error("{change:?}: {cause}")]
    #[non_exhaustive]
    Ended {
        /// How.
        change: ConnChange,
        /// Why, in words.
        cause: String,
        /// What a peer that rejected the request sent with that.
        private_data: Vec<u8>,
    },
    /// A name could not be listened on or connected to, or this side has closed. It has the kind that a socket would give.
    #[error(transparent)]
    Io(io::Error),
}

impl Error {
    /// The kind of error that a socket would give.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Call(error) => connect::kind_of(error),
            Self::Transfer(DtoStatus::Transport) | Self::Ended { change: ConnChange::TimedOut, .. } => {
                ErrorKind::TimedOut
            }
            Self::Transfer(DtoStatus::RemoteAccess) => ErrorKind::PermissionDenied,
            Self::Ended { change: ConnChange::PeerRejected | ConnChange::NonPeerRejected, .. } => {
                ErrorKind::ConnectionRefused
            }
            Self::Ended { change: ConnChange::Unreachable, .. } => ErrorKind::HostUnreachable,
            Self::Ended { change: ConnChange::Disconnected, .. } => ErrorKind::BrokenPipe,
            Self::Transfer(_) | Self::Ended { .. } => ErrorKind::ConnectionReset,
            Self::Io(error) => error.kind(),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            error => Self::new(error.kind(), error),
        }
    }
}

impl From<connect::Error> for Error {
    fn from(error: connect::Error) -> Self {
        Self::Io(error.into())
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        failure.why.into()
    }
}

/// An operation's error, with the buffers that it was given.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
#[non_exhaustive]
pub struct Failure {
    /// The cause.
    pub why: Error,
    /// The buffers.
    pub buffers: Buffers,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.why
    }
}

impl From<dat_core::Refused> for Failure {
    fn from(refused: dat_core::Refused) -> Self {
        Self { why: refused.why.into(), buffers: refused.buffers }
    }
}
