//! The `ucm` provider: an RDMA device opened by name and port, which connects through one datagram queue pair.
//!
//! Programs reach it through the `udapl` crate, as `ucm:DEVICE:PORT`. Only the device needs Unix: the protocol and
//! the thread's work make no Unix call.

#![cfg_attr(not(unix), allow(dead_code))]

#[cfg(unix)]
mod device;
mod io;
mod liveness;
mod manager;
mod settings;
mod state;
#[cfg(test)]
mod tests;

#[cfg(unix)]
pub use device::open;
