//! How awaited work fails.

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
