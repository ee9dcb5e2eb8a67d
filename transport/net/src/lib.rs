//! Which IP address an adapter has, and which one it reaches a peer from. The answers are those of a plain socket.
//! Also, how many sockets its peers can make a process hold.
//!
//! This crate is a part of the providers and of the async API, and has no use by itself. It sends no packet.

mod admission;
mod handover;
mod host;
mod interface;
mod names;
mod peers;
#[cfg(target_os = "linux")]
mod routes;
#[cfg(not(target_os = "linux"))]
mod routes {
    /// Routing tables are read only on Linux.
    pub fn default_interface() -> Option<u32> {
        None
    }

    /// Routing tables are read only on Linux.
    pub fn route_interface(_source: std::net::IpAddr, _destination: std::net::IpAddr) -> Option<u32> {
        None
    }
}

pub use admission::{Admission, SocketQuota};
pub use handover::{hand_over, take_over};
pub use host::{LocalAddress, addresses, unsorted_addresses};
pub use interface::{Interface, interfaces};
pub use names::look_up;
pub use peers::route_source;
pub use routes::{default_interface, route_interface};

/// On tcp, this plus a number from 1 to 1023 is the qualifier of that very port.
pub const PRIVILEGED_PORTS: u64 = 0x7544_4154_706f_0000;
