//! Which IP address an adapter has, and which one it reaches a peer from. The answers are those of a plain socket.
//!
//! This crate is a part of the providers and of the async API, and has no use by itself. It sends no packet.

mod host;
mod interface;
mod names;
mod peers;
#[cfg(target_os = "linux")]
mod routes;

pub use host::{LocalAddress, addresses, unsorted_addresses};
pub use interface::{Interface, interfaces};
pub use names::look_up;
pub use peers::route_source;
