//! What an RDMA card does, in software: keys, ranges, ordering, receive matching and acknowledgement.
//!
//! It is the one data path of the mock, shm and tcp providers. Each supplies a [`Link`], which carries [`Frame`]s in
//! order between two [`QueuePair`]s, and a way to set links up: a [`Connector`], or just a [`sockets::Medium`].
//!
//! A request completes when the peer has carried it out and says so. Whoever polls an event queue runs the queue
//! pairs that feed it. When nobody can be counted on to poll, the link is armed, and the provider's thread runs it.

mod endpoint;
mod engine;
mod fencing;
mod frame;
mod keys;
mod link;
mod liveness;
mod nic;
mod queue_pair;
mod shared_queue;
pub mod sockets;
mod spans;

pub use endpoint::{Connector, Dial, Simulation};
pub use fencing::PendingAccess;
pub use frame::{Frame, Kind};
pub use keys::Grant;
pub use link::{Arrival, CloseFrame, Down, Link, Placement, STREAM_DEPTH};
pub use liveness::Liveness;
pub use nic::{ABILITIES, Nic};
pub use queue_pair::QueuePair;
pub use spans::Spans;
