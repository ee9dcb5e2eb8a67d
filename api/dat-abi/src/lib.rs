//! Types and constants of the DAT 2.0 C interface and its InfiniBand extensions.
//!
//! Every item has the name that it has in C, so the standard is its reference. A C enumeration is an integer
//! type and a set of constants, because C code may pass any value. The tests compare each size, offset, constant
//! and function signature with the system's `dat2` headers.
#![allow(non_camel_case_types)]

mod constants;
#[cfg(test)]
mod header_check;
mod status;
mod structs;
mod table;
mod unaligned;
mod variadic;

pub use constants::*;
pub use status::*;
pub use structs::*;
pub use table::*;
#[doc(hidden)]
pub use unaligned::*;
pub use variadic::*;
