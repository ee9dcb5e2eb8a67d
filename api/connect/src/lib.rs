//! From a name to sockets and endpoints. It is a part of `udapl::task` and `udapl::bulk`, and has no use by itself.
//!
//! Every connection begins as a *call*: a socket to the listener, on which the two sides admit each other and the client
//! picks where the data will go. On the same host that is a Unix socket, and otherwise a TCP one to the name's port. The
//! socket then carries a stream itself, or is handed to the tcp or openib provider for that one's own handshake. So no
//! second port is needed, and RDMA needs no IP address. `wire.rs` has the messages.
//!
//! | To | Use |
//! |---|---|
//! | Connect on the best transport | [`Connector::connect`] |
//! | Connect on every path, and again at any time | [`Connector::survey`], [`Remote::dial`] |
//! | Listen | [`Connector::listen`], [`Request`] |
//! | Wait for a socket or a time under any executor | [`Watched`], [`sleep_until`] |

mod adapters;
mod admission;
mod client;
mod connector;
mod endpoints;
mod error;
mod host;
#[cfg_attr(windows, path = "local/windows.rs")]
#[cfg_attr(not(windows), path = "local/linux.rs")]
mod local;
mod names;
mod options;
mod route;
mod server;
mod sockets;
mod topology;
mod waiting;
mod wire;

pub use adapters::{Adapters, Device};
pub use client::{Path, Remote};
pub use connector::Connector;
pub use endpoints::{Link, PROBE, Prepared};
pub use error::{Error, Result, kind_of};
pub use options::{Options, Service, Transport};
pub use route::Route;
pub use server::{Listener, Request};
pub use sockets::Socket;
pub use waiting::{Direction, Source, Task, Watched, block_on, is_blocked, sleep_until, spawn, unblock};
