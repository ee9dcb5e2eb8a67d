//! Declarations for librdmacm, the RDMA connection manager, loaded at run time.
//!
//! Nothing here links against the library, so a program that uses this crate still starts on a host without it.
//! [`Library::load`] finds the functions. Names are those of `<rdma/rdma_cma.h>`, whose manual pages describe them.
//! Only connected (not datagram or multicast) use with the caller's own queue pairs is declared.

#![allow(non_camel_case_types)]

mod library;
mod types;

pub use library::{Library, SONAME};
pub use types::*;
