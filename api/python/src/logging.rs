//! Passes the library's log to a socket that Python reads. It takes no lock, so a fork can come at any moment.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::prelude::*;
use rustix::net::{SendFlags, send};

static SOCKET: AtomicI32 = AtomicI32::new(-1);
static LOST: AtomicUsize = AtomicUsize::new(0);

struct ToSocket;

impl Log for ToSocket {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Debug
    }

    /// Each packet is the number of Python's level in one byte, and then the text.
    fn log(&self, record: &Record<'_>) {
        let socket = SOCKET.load(Relaxed);
        if socket < 0 || !self.enabled(record.metadata()) {
            return;
        }
        let packet = format!("{}{}", char::from(50 - 10 * record.level() as u8), record.args());
        // SAFETY: the package never closes a socket that it has given to `log_to`.
        let socket = unsafe { BorrowedFd::borrow_raw(socket) };
        // A slow handler must not hold up transfers.
        if send(socket, packet.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_err() {
            LOST.fetch_add(1, Relaxed);
        }
    }

    fn flush(&self) {}
}

/// Takes a packet socket that stays open for good, or -1 for none.
#[pyfunction]
pub fn log_to(socket: RawFd) {
    SOCKET.store(socket, Relaxed);
    if log::set_logger(&ToSocket).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

/// How many records have found the socket full since the last call.
#[pyfunction]
pub fn take_lost_records() -> usize {
    LOST.swap(0, Relaxed)
}
