//! The data path of the DAT providers that run on libibverbs. Each of them adds only a connection manager.
//!
//! | A provider | With |
//! |---|---|
//! | Opens a port | [`Device::open`], [`DataPath::new`] |
//! | Implements listening and connecting | [`ConnectionManager`], [`EndpointCm`], and a [`QueuePair`] for each endpoint |
//! | Lends its thread | [`DataPath::register`], [`DataPath::serve`] |
//! | Gets the [`Ia`](dat_core::provider::Ia) for the core | [`DataPath::into_ia`] |
//! | May send its own messages over the fabric | [`CmQueuePair`] |
//!
//! libibverbs is loaded when the first device is opened, and is never linked.

mod adapter;
mod capabilities;
mod cm_queue_pair;
mod data_path;
mod device;
mod endpoint;
mod error;
mod evd;
mod events;
mod library;
mod liveness;
mod port;
mod posting;
mod queue_pair;
mod quirks;
mod raw;
mod read_sinks;
mod srq;
mod tunables;
mod window;
mod zone;

pub use adapter::{ConnectionManager, EndpointCm};
pub use cm_queue_pair::{CmDatagram, CmQueuePair};
pub use data_path::DataPath;
pub use device::{Device, close_orphan, device_name_of, device_ports};
pub use error::{check_descriptors, denied_device_node};
pub use port::{Gid, GidEntry, GidKind, Mtu, Port, Route};
pub use queue_pair::{Peer, QueuePair, ReadDepths};
pub use tunables::Tunables;

/// The ids of work requests that the core did not make. The core's own have the top bit clear.
mod work_id {
    /// Marks a shared receive; the rest of the id is its slot.
    pub const SHARED: u64 = 1 << 63;
    /// The first id of the reads that have [registrations of their own](crate::read_sinks).
    pub const READ_INTO_SINK: u64 = SHARED | 1 << 62;
    /// A liveness probe.
    pub const PROBE: u64 = u64::MAX;
    /// The invalidation that precedes a bind or an unbind.
    pub const UNBIND: u64 = u64::MAX - 1;
}
