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

/// Retires the handle of an object that the core was asked to free, unless the core refused.
fn retire_if_freed<T: Kind>(object: &Ref<T>, freed: Result<(), Error>) -> Result {
    if !matches!(freed, Err(Error::InUse(_) | Error::WrongState { .. })) {
        object.retire();
    }
    Ok(freed?)
}
