//! The I/O of the `openib` and `ucm` providers' connection managers.
//!
//! This crate is a part of those two providers, and has no use by itself. Its `provider` feature joins the protocols of
//! `udapl-cm-protocol`, which it re-exports, to sockets, to a device and to the core.

#[cfg(feature = "provider")]
pub mod provider;

pub use cm_protocol::{BACKLOG, Ending, datagram, order, path, socket, wire};
