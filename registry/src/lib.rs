//! The DAT (uDAPL) RDMA framework. One program runs over RDMA devices, shared memory or TCP, chosen by an adapter's
//! name.
//!
//! ```
//! let adapter = udapl::open_default()?;
//! println!("{} is at {}", adapter.name(), adapter.address());
//! # Ok::<(), udapl::OpenError>(())
//! ```
//!
//! | Name | Adapter |
//! |---|---|
//! | A name in [dat.conf](conf) | What its entry says. These names come first |
//! | `shm` | Shared memory, between processes on one Linux host |
//! | `tcp`, `tcp:<interface or address>` | TCP, on loopback or on that address |
//! | `mock` | An in-process fabric [for tests](mock) |
//! | `cma:<interface or address>` | An RDMA device, connecting through rdma_cm |
//! | `openib:<device>:<port>` | An RDMA device, connecting through a socket |
//! | `ucm:<device>:<port>` | An RDMA device, connecting through datagrams |
//!
//! The last three need the cargo feature `rdma`. [`Adapter`] creates every other object, [`task`] offers connections
//! as futures with little ceremony, [`bulk`] moves a program's own memory in batches, a [`gpu`]'s too, and [`provider`] is for those who
//! write a transport. The library prints nothing; it reports through the `log` crate.

pub mod conf;
mod linked;
mod open;
mod suggest;

#[doc(inline)]
pub use bulk;
pub use dat_core::*;
#[doc(inline)]
pub use gpu;
pub use linked::discover;
pub use open::{DEFAULT_ADAPTER, open, open_default, open_with};
#[doc(inline)]
pub use provider_mock as mock;
#[doc(inline)]
pub use task;

/// Has the samples in the manual compiled and run.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    mod readme {}
    #[cfg(feature = "tokio")]
    #[doc = include_str!("../../docs/async.md")]
    mod async_page {}
    #[doc = include_str!("../../docs/bulk.md")]
    mod bulk_page {}
    #[doc = include_str!("../../docs/concepts.md")]
    mod concepts {}
    #[doc = include_str!("../../docs/configuration.md")]
    mod configuration {}
    #[doc = include_str!("../../docs/connecting.md")]
    mod connecting {}
    #[doc = include_str!("../../docs/gpu.md")]
    mod gpu_page {}
    #[doc = include_str!("../../docs/testing-with-the-mock.md")]
    mod mock_page {}
}
