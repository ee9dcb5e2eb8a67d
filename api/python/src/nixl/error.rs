//! Failures as NIXL's statuses, which `udapl.nixl._bindings` turns into its exceptions.

use std::fmt::Display;
use std::io;

use pyo3::prelude::*;
use udapl::bulk::{self, ErrorKind};

use crate::package;

pub type Result<T> = std::result::Result<T, Error>;

/// With NIXL's own numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    NotPosted = -1,
    InvalidParam = -2,
    Backend = -3,
    NotFound = -4,
    Mismatch = -5,
    NotAllowed = -6,
    RepostActive = -7,
    RemoteDisconnect = -10,
    Cancelled = -11,
    NoTelemetry = -12,
}

#[derive(Clone)]
pub struct Error {
    pub status: Status,
    reason: String,
}

impl Status {
    pub fn because(self, reason: impl Display) -> Error {
        Error { status: self, reason: reason.to_string() }
    }
}

impl From<bulk::Error> for Error {
    fn from(error: bulk::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => Status::InvalidParam,
            ErrorKind::Cancelled => Status::Cancelled,
            ErrorKind::PeerLost => Status::RemoteDisconnect,
            ErrorKind::Stale => {
                return Status::Backend.because(format_args!("the owner has deregistered that memory ({error})"));
            }
            _ => Status::Backend,
        };
        status.because(error)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Status::Backend.because(error)
    }
}

impl From<Error> for PyErr {
    fn from(Error { status, reason }: Error) -> Self {
        let made = Python::attach(|py| {
            package::module(py, "nixl._errors")?
                .call_method1("of_status", (status as i32, reason))
                .map(Self::from_value)
        });
        made.unwrap_or_else(|error| error)
    }
}
