//! The DAT object model: what a consumer calls, what a provider implements, and the logic between them.
//!
//! | Type | DAT's name | Job |
//! |---|---|---|
//! | [`Adapter`] | IA | One open transport; creates everything else |
//! | [`Zone`] | PZ | Scopes memory and endpoints |
//! | [`Buffer`], [`Exposed`], [`raw::Region`] | LMR | Registered memory |
//! | [`Window`] | RMR | Revocable remote access to part of a region |
//! | [`Endpoint`] | EP | Carries sends, receives, writes, reads and atomics |
//! | [`Listener`], [`ConnRequest`] | PSP, RSP, CR | Takes connections |
//! | [`SharedRecvQueue`] | SRQ | Receives for many endpoints |
//! | [`EventQueue`] | EVD | Delivers everything that happens |
//! | [`Notifier`] | CNO | Wakes one thread for many queues |
//!
//! Objects are cheap handles: clone them and share them between threads. An object lives while a handle to it, or
//! an object that uses it, does, so any drop order is sound. Each also has a `free` method, which ends it at once
//! or says what still uses it.
//!
//! Programs depend on the `udapl` crate, which opens adapters by name. Transports implement [`provider`].

mod adapter;
mod address;
mod attributes;
mod counters;
mod dispatch;
mod endpoint;
mod error;
mod event;
#[cfg(target_os = "linux")]
mod exhaustion;
mod lease;
mod listener;
#[cfg(all(test, feature = "loom"))]
mod loom_models;
mod memory;
mod notifier;
mod object;
pub mod provider;
mod queue;
mod request;
mod responders;
mod shared_recv;
mod sync;
mod waiting;
mod work;

pub use adapter::{Adapter, AdapterOptions};
pub use address::{Address, FabricAddress};
pub use attributes::{Abilities, Attributes, Limits};
pub use counters::Counters;
pub use endpoint::{Close, Endpoint, EndpointConfig, EndpointShape, EndpointStatus, EpState, RecvRequest, WorkRequest};
pub use error::{Error, OpenError, Refused, Result};
pub use event::{
    AsyncError, AsyncKind, BindCompletion, Completion, ConnChange, ConnEvent, DatagramLink, Event, Streams,
};
pub use listener::Listener;
pub use memory::{Access, Binding, Buffer, Buffers, Exposed, Pool, RemoteMemory, Window, Zone};
pub use notifier::Notifier;
pub use object::{ObjectId, ObjectKind, Origin};
pub use queue::{EventQueue, QueueStatus};
pub use request::ConnRequest;
pub use shared_recv::{SharedRecvQueue, SharedRecvStatus};
pub use work::{DATAGRAM_HEADER_LEN, DatagramPeer, DtoStatus, Op, PostFlags, Work};

/// For memory that the consumer owns. These serve the `unsafe` methods, which the C library is built on.
pub mod raw {
    #[doc(hidden)]
    pub use crate::endpoint::Doorbell;
    pub use crate::memory::{DeviceRange, Region};
    #[doc(hidden)]
    pub use crate::queue::Dequeuer;
    pub use crate::work::Segment;
}
