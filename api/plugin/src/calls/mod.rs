//! The body of each function of the provider table, under its field's name.
//!
//! # Safety
//!
//! All of them rest on one contract, the standard's, which the comments below call "the contract": each handle is null
//! or was once a handle; each pointer is null or valid for its type until the call returns; and registered memory
//! stays valid until its region is freed.

mod adapter;
mod dispatchers;
mod endpoints;
mod extensions;
mod memory;
mod notifiers;
mod service_points;
mod shared_queues;
mod transfers;

pub use adapter::*;
use dat_core::Error;
pub use dispatchers::*;
pub use endpoints::*;
pub use extensions::*;
pub use memory::*;
pub use notifiers::*;
pub use service_points::*;
pub use shared_queues::*;
pub use transfers::*;

use crate::failure::Result;
use crate::handle::{Kind, Ref};

/// Whether the object has ended. After any other answer it may live on, and the consumer needs its handle to try again.
fn is_gone(freed: &Result<(), Error>) -> bool {
    matches!(freed, Ok(()) | Err(Error::Freed(_)))
}

/// Retires the handle of an object that the core was asked to free, if it has ended.
fn retire_if_freed<T: Kind>(object: &Ref<T>, freed: Result<(), Error>) -> Result {
    if is_gone(&freed) {
        object.retire();
    }
    Ok(freed?)
}
