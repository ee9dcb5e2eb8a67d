//! A DAT provider over shared memory, between processes of one user on one Linux host.
//!
//! A connection is a Unix socket and a memory segment with rings in each direction. The socket carries the handshake,
//! descriptors and wake-ups, and its end shows a dead peer. Nothing is left in the file system.
//!
//! Linking this crate registers the provider under the name `shm`.
#![cfg(target_os = "linux")]

mod access;
mod arena;
mod descriptor;
mod fencing;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod grants;
mod identity;
mod inline_slot;
mod link;
#[cfg(test)]
mod loom_models;
mod mapping;
mod medium;
mod name;
mod peer;
mod polling_peer;
mod process;
mod reach;
mod ring;
mod segment;
mod socket;
mod wake_state;

#[cfg(not(test))]
use std::sync::atomic;

use dat_core::OpenError;
use dat_core::provider::{Entry, Host, Ia, inventory};
#[cfg(test)]
use weak_memory as atomic;

inventory::submit!(Entry::new("shm", open, || vec![String::new()]));

/// Opens an adapter. It takes no parameters.
pub fn open(parameters: &str, host: Host) -> Result<Box<dyn Ia>, OpenError> {
    if !parameters.trim().is_empty() {
        return Err(OpenError::BadParameters { given: parameters.into(), expected: "none for shm".into() });
    }
    Ok(soft::sockets::open(medium::SharedMemory::new(host.dead_peer_time())?, host)?)
}
