//! The calls that go straight to the table of their first argument.

use std::ffi::{c_int, c_void};

use dat_abi::*;

use crate::{refuse, registry};

/// Nothing is mapped below this address, where null and the special values of handles lie.
const FIRST_ADDRESS: usize = 4096;

/// A provider's table, wherever the program that added it put it.
#[repr(C, packed)]
pub struct Table(pub DAT_PROVIDER);

/// # Safety
/// `handle` is no address at all, or was once a handle. Our own handles can be read for ever.
#[inline(always)]
pub unsafe fn table_of<'a>(handle: DAT_HANDLE) -> Option<&'a Table> {
    let first_word = handle.cast::<*const Table>();
    // SAFETY: every provider's objects start with a pointer to its table.
    (handle.addr() >= FIRST_ADDRESS && first_word.is_aligned()).then(|| unsafe { (*first_word).as_ref() })?
}

#[cold]
pub fn not_a_handle(call: &str, handle: DAT_HANDLE, subtype: DAT_RETURN_SUBTYPE) -> DAT_RETURN {
    refuse(call, DAT_INVALID_HANDLE, subtype, format_args!("{handle:p} is not a handle"))
}

#[cold]
pub fn not_implemented(call: &str) -> DAT_RETURN {
    refuse(call, DAT_NOT_IMPLEMENTED, DAT_NO_SUBTYPE, "the provider's table lacks this function")
}

macro_rules! export {
    ($field:ident _ $($signature:tt)*) => {};
    ($field:ident $name:ident $subtype:ident ($handle:ident: $handle_type:ty $(, $argument:ident: $type:ty)*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($handle: $handle_type $(, $argument: $type)*) -> DAT_RETURN {
            /// It is a call of its own so that the function around it needs no frame.
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn refuse(handle: DAT_HANDLE) -> DAT_RETURN {
                let call = stringify!($name);
                // SAFETY: the consumer passes a handle.
                if unsafe { table_of(handle) }.is_some() { not_implemented(call) } else { not_a_handle(call, handle, $subtype) }
            }
            // SAFETY: the consumer passes a handle, and the other arguments that the table's function asks for.
            unsafe {
                match table_of($handle).and_then(|table| table.0.$field) {
                    Some(function) => function($handle $(, $argument)*),
                    None => refuse($handle),
                }
            }
        }
    };
}

macro_rules! exports {
    ($($field:ident $name:tt $subtype:ident $signature:tt;)*) => { $(export!($field $name $subtype $signature);)* };
}

provider_functions!(exports);

/// The body of `dat_extension_op`, whose variadic entry is in `variadic.c`.
#[unsafe(no_mangle)]
unsafe extern "C" fn udapl_extension_op(handle: DAT_HANDLE, operation: c_int, mut arguments: va_list) -> DAT_RETURN {
    const CALL: &str = "dat_extension_op";
    // SAFETY: the consumer passes a handle, or none and an adapter's name, and then the operation's own arguments.
    unsafe {
        let (table, handle) = match operation.cast_unsigned() {
            DAT_IB_OPEN_QUERY_OP => {
                let name = arguments.next_ptr();
                (Some(registry::table_for(name)), name.cast())
            }
            _ => (table_of(handle), handle),
        };
        match table.map(|table| table.0.handle_extendedop_func) {
            Some(Some(function)) => function(handle, operation, arguments),
            Some(None) => not_implemented(CALL),
            None => not_a_handle(CALL, handle, DAT_INVALID_HANDLE1),
        }
    }
}
