//! The functions that `libdat2.so.2` exports. `make lib` links them into that library.
//!
//! Each has the contract that the DAT standard gives it. Those that take a handle pass the call on to the provider
//! table that its first word points to.

mod dispatch;
mod registry;

use std::ffi::c_char;
use std::fmt::Display;

use dat_abi::*;

udapl_plugin::private_heap!();

/// The code of a failed call of the registry's own. The cause goes to the log.
fn refuse(call: &str, kind: DAT_RETURN_TYPE, subtype: DAT_RETURN_SUBTYPE, cause: impl Display) -> DAT_RETURN {
    udapl_plugin::start_log();
    log::warn!("{call}: {}: {cause}", name_of(names::DAT_RETURN_TYPE, kind).unwrap_or_default().to_string_lossy());
    dat_error(kind, subtype)
}

/// Programs print both strings unchecked, so both are set even for a code that has no name.
#[unsafe(no_mangle)]
unsafe extern "C" fn dat_strerror(
    code: DAT_RETURN,
    major: *mut *const c_char,
    minor: *mut *const c_char,
) -> DAT_RETURN {
    let (kind, subtype) = return_names(code);
    for (out, name) in [(major, kind.unwrap_or(c"unknown type")), (minor, subtype.unwrap_or(c"unknown subtype"))] {
        if !out.is_null() {
            // SAFETY: the consumer passes null or room for a pointer.
            unsafe { out.write_unaligned(name.as_ptr()) };
        }
    }
    match (kind, subtype) {
        (Some(_), Some(_)) => DAT_SUCCESS,
        _ => dat_error(DAT_INVALID_PARAMETER, DAT_INVALID_ARG1),
    }
}
