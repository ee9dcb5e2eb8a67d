//! What an adapter is, what it can do, and its limits.

use crate::{Address, Error, Result};

bitflags::bitflags! {
    /// What an adapter offers beyond sends, receives, writes and reads.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Abilities: u32 {
        /// Fetch-and-add and compare-and-swap.
        const ATOMICS = 1;
        /// Writes with immediate data.
        const IMMEDIATE = 1 << 1;
        /// Unreliable datagram endpoints.
        const DATAGRAMS = 1 << 2;
        /// Shared receive queues.
        const SHARED_RECEIVES = 1 << 3;
        /// Memory windows, and sends that invalidate them.
        const WINDOWS = 1 << 4;
        /// Peers in other processes.
        const CROSS_PROCESS = 1 << 5;
        /// The last byte of a peer's write lands last, so a program can spin on it.
        const ORDERED_WRITES = 1 << 6;
        /// A send waits without limit for the peer to post a receive. Otherwise one that finds none may break the
        /// connection.
        const WAITING_SENDS = 1 << 7;
        /// It may [register](crate::Zone::register_device) the memory of a GPU or another device.
        const DEVICE_MEMORY = 1 << 8;
    }
}

/// An open adapter's description. A provider starts from [`Attributes::new`] and fills in the rest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attributes {
    /// The provider, such as `shm`.
    pub provider: String,
    /// The device or interface.
    pub device: String,
    /// The device's maker.
    pub vendor: String,
    /// The device's hardware version.
    pub hardware_version: u32,
    /// What peers connect to.
    pub address: Address,
    /// The optional operations that work.
    pub abilities: Abilities,
    /// The largest sizes that work.
    pub limits: Limits,
}

impl Attributes {
    /// An adapter with no optional ability and the default limits.
    pub fn new(provider: &str, address: Address) -> Self {
        Self {
            provider: provider.into(),
            device: provider.into(),
            vendor: "udapl".into(),
            hardware_version: 0,
            address,
            abilities: Abilities::empty(),
            limits: Limits::default(),
        }
    }

    #[inline]
    pub(crate) fn require(&self, ability: Abilities, name: &'static str) -> Result<()> {
        if self.abilities.contains(ability) { Ok(()) } else { Err(Error::Unsupported(name)) }
    }
}

/// An adapter's limits. A call that asks for more is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Endpoints on one adapter, if memory and descriptors last.
    pub max_endpoints: u32,
    /// Events in one event queue.
    pub max_events: u32,
    /// Posted requests, or posted receives, on one endpoint.
    pub max_depth: u32,
    /// Receives in one shared queue.
    pub max_shared_depth: u32,
    /// Buffers in one operation.
    pub max_segments: u32,
    /// Buffers in one read. It is at most `max_segments`, and is 1 on many cards.
    pub max_read_segments: u32,
    /// Bytes in one send, write or read.
    pub max_message: u32,
    /// Bytes in one datagram.
    pub mtu: u32,
    /// Bytes in one registered region.
    pub max_region: u64,
    /// Reads and atomics that one endpoint serves at a time.
    pub max_reads_in: u32,
    /// Reads and atomics that one endpoint has in flight; later ones wait their turn.
    pub max_reads_out: u32,
    /// Bytes of private data in a connection request.
    pub max_request_data: u32,
    /// Bytes of private data in an accept.
    pub max_accept_data: u32,
    /// Bytes of private data in a reject.
    pub max_reject_data: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_endpoints: 1 << 20,
            max_events: 1 << 20,
            max_depth: 1 << 16,
            max_shared_depth: 1 << 20,
            max_segments: 32,
            max_read_segments: u32::MAX,
            max_message: 1 << 30,
            mtu: 4096,
            max_region: 1 << 40,
            max_reads_in: 64,
            max_reads_out: 64,
            max_request_data: 256,
            max_accept_data: 256,
            max_reject_data: 256,
        }
    }
}
