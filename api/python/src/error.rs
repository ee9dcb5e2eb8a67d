//! The library's errors as the exceptions of `udapl._errors`.

use std::fmt::Display;
use std::io;

use pyo3::prelude::*;
use rustix::io::Errno;
use udapl::bulk::{self, ErrorKind};
use udapl::provider::fork::Process;

use crate::package;

pub type Result<T> = std::result::Result<T, Error>;

/// It needs no GIL until it is raised.
pub enum Error {
    Library(bulk::Error),
    Invalid(String),
    TimedOut(String),
    System(String),
    Python(PyErr),
}

pub fn invalid(message: impl Display) -> Error {
    Error::Invalid(message.to_string())
}

pub fn check_process(maker: Process) -> Result<()> {
    if maker.is_inherited() { Err(invalid("a forked child must make an agent of its own")) } else { Ok(()) }
}

/// Does what the method of that name does from 3.11 on. Python 3.10 keeps the note, and does not print it.
#[pyfunction]
pub fn add_note(exception: &Bound<'_, PyAny>, note: String) -> PyResult<()> {
    let mut notes: Vec<String> = exception.getattr_opt("__notes__")?.map_or(Ok(Vec::new()), |notes| notes.extract())?;
    notes.push(note);
    exception.setattr("__notes__", notes)
}

/// Any other failure to close means that another thread has done it.
pub fn fail_if_busy<T>(closed: std::result::Result<T, bulk::Error>) -> Result<()> {
    closed.err().filter(|error| error.kind() == ErrorKind::Busy).map_or(Ok(()), |error| Err(error.into()))
}

impl From<bulk::Error> for Error {
    fn from(error: bulk::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

fn class_of(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Invalid => "InvalidError",
        ErrorKind::Busy => "BusyError",
        ErrorKind::Stale => "StaleError",
        ErrorKind::TimedOut => "TimedOutError",
        ErrorKind::Cancelled => "AbortedError",
        ErrorKind::PeerLost => "PeerLostError",
        ErrorKind::WrongSecret => "WrongSecretError",
        ErrorKind::Io(io::ErrorKind::ConnectionRefused) => "RefusedError",
        ErrorKind::Io(io::ErrorKind::OutOfMemory) => "OutOfMemoryError",
        ErrorKind::Io(
            io::ErrorKind::ConnectionReset
            | io::ErrorKind::ConnectionAborted
            | io::ErrorKind::HostUnreachable
            | io::ErrorKind::NetworkUnreachable,
        ) => "PeerLostError",
        _ => "SystemCallError",
    }
}

/// For the failures that a server tells apart.
fn errno_of(kind: ErrorKind) -> Option<Errno> {
    match kind {
        ErrorKind::Io(io::ErrorKind::AddrInUse) => Some(Errno::ADDRINUSE),
        ErrorKind::Io(io::ErrorKind::AddrNotAvailable) => Some(Errno::ADDRNOTAVAIL),
        ErrorKind::Io(io::ErrorKind::ConnectionRefused) => Some(Errno::CONNREFUSED),
        _ => None,
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let (kind, message, is_in_doubt) = match error {
            Error::Library(error) => (error.kind(), error.to_string(), error.is_in_doubt()),
            Error::Invalid(message) => (ErrorKind::Invalid, message, false),
            Error::TimedOut(message) => (ErrorKind::TimedOut, message, false),
            Error::System(message) => (ErrorKind::Io(io::ErrorKind::Other), message, false),
            Error::Python(error) => return error,
        };
        let made = Python::attach(|py| {
            let exception = package::module(py, "_errors")?.call_method1(class_of(kind), (message,))?;
            if let Some(errno) = errno_of(kind) {
                exception.setattr("errno", errno.raw_os_error())?;
            }
            exception.setattr("in_doubt", is_in_doubt).map(|()| Self::from_value(exception))
        });
        made.unwrap_or_else(|error| error)
    }
}
