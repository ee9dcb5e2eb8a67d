//! A provider that runs on a DAT 2.0 provider library: one written in C, or a udapl plug-in.
//!
//! Programs reach it through `udapl::open`, by a dat.conf entry that names the library. Such a library runs inside
//! the process, so it is trusted as any linked library is: the safe API is sound as far as it follows the standard.
//!
//! All calls into one adapter of a library are made under one lock, and none of them waits for an event, so the
//! library need not be thread-safe. One thread per adapter sleeps until the library's CNO calls its agent.
#![cfg(target_os = "linux")]

mod adapter;
mod attributes;
mod datagram;
mod endpoint;
mod events;
mod lanes;
mod library;
mod listener;
mod memory;
mod queue;
mod session;
mod stub;
mod table;

pub use adapter::open;
pub use library::{claim_add, claim_remove};
