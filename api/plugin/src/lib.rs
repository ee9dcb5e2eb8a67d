//! Serves a provider through the standard's provider table, which is how C programs reach it.
//!
//! A vendor needs one item, [`export_provider!`]. It makes a shared library that any `libdat2`, the original included,
//! loads from a dat.conf entry. [`private_heap!`] makes that library safe under an MPI library's `malloc`. Our own
//! `libdat2` is built on the rest.

mod address;
mod arguments;
mod attributes;
mod calls;
mod counters;
mod events;
mod export;
mod failure;
mod handle;
mod heap;
mod instance;
mod logger;
mod objects;
mod table;
mod threads;

#[doc(hidden)]
pub use address::{SocketBytes, encode as encode_address, read as read_address};
#[doc(hidden)]
pub use failure::classify_entries;
pub use logger::start_log;
pub use table::{Opener, provider_table, serve};

/// What the macros expand to.
#[doc(hidden)]
pub mod __private {
    pub use dat_abi::DAT_PROVIDER_INFO;

    pub use crate::export::{provider_fini, provider_init};
    pub use crate::heap::Heap;
    pub use crate::threads::{Destructor, at_thread_exit};
}
