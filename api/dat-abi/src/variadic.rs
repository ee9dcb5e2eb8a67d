//! The `va_list` that carries the arguments of an extension call.
//!
//! Stable Rust cannot name a `va_list`. Every argument of the extensions is an integer or a pointer of at most 64
//! bits, and for those the calling conventions are short enough to follow here.

use std::ffi::c_void;

/// A `va_list` as a function receives it.
#[repr(transparent)]
#[derive(Debug)]
pub struct va_list(*mut c_void);

impl va_list {
    /// Takes the next argument, which is a 64-bit integer, a pointer or a [`DAT_CONTEXT`](crate::DAT_CONTEXT).
    ///
    /// # Safety
    /// The list is live, and its next argument has such a type.
    #[inline]
    pub unsafe fn next_u64(&mut self) -> u64 {
        // SAFETY: the caller promises another argument, and each has an aligned 8-byte slot.
        unsafe { convention::next_slot(&mut self.0).read() }
    }

    /// Takes the next argument, which is an `int` or an enumeration.
    ///
    /// # Safety
    /// The list is live, and its next argument has such a type.
    #[inline]
    pub unsafe fn next_u32(&mut self) -> u32 {
        // SAFETY: as in `next_u64`. Every supported target is little-endian, and the slot's upper half is undefined.
        unsafe { convention::next_slot(&mut self.0).cast::<u32>().read() }
    }

    /// Takes the next argument, which is a pointer.
    ///
    /// # Safety
    /// The list is live, and its next argument is a pointer.
    #[inline]
    pub unsafe fn next_ptr<T>(&mut self) -> *mut T {
        // SAFETY: the caller's promise.
        std::ptr::with_exposed_provenance_mut(unsafe { self.next_u64() } as usize)
    }

    /// Lends `call` a list of `arguments`, each widened to 64 bits.
    pub fn with<R>(arguments: &[u64], call: impl FnOnce(va_list) -> R) -> R {
        convention::with(arguments.as_ptr(), |list| call(va_list(list)))
    }
}

#[cfg(all(target_arch = "x86_64", not(windows)))]
mod convention {
    use std::ffi::c_void;

    const INTEGER_REGISTER_BYTES: u32 = 48;
    const ALL_REGISTER_BYTES: u32 = 176;

    #[repr(C)]
    struct List {
        integer_offset: u32,
        float_offset: u32,
        stack: *const u64,
        registers: *const u8,
    }

    #[inline]
    pub unsafe fn next_slot(list: &mut *mut c_void) -> *const u64 {
        // SAFETY: a live `va_list` parameter points to this structure.
        let list = unsafe { &mut *list.cast::<List>() };
        if list.integer_offset < INTEGER_REGISTER_BYTES {
            list.integer_offset += 8;
            return list.registers.wrapping_add(list.integer_offset as usize - 8).cast();
        }
        list.stack = list.stack.wrapping_add(1);
        list.stack.wrapping_sub(1)
    }

    pub fn with<R>(stack: *const u64, call: impl FnOnce(*mut c_void) -> R) -> R {
        let registers = std::ptr::null();
        let mut list =
            List { integer_offset: INTEGER_REGISTER_BYTES, float_offset: ALL_REGISTER_BYTES, stack, registers };
        call((&raw mut list).cast())
    }
}

#[cfg(all(target_arch = "aarch64", target_os = "linux"))]
mod convention {
    use std::ffi::c_void;
    use std::ptr::null;

    #[repr(C)]
    struct List {
        stack: *const u64,
        integer_top: *const u8,
        float_top: *const u8,
        integer_offset: i32,
        float_offset: i32,
    }

    #[inline]
    pub unsafe fn next_slot(list: &mut *mut c_void) -> *const u64 {
        // SAFETY: a `va_list` is too large for registers, so a live one arrives as a pointer to this structure.
        let list = unsafe { &mut *list.cast::<List>() };
        if list.integer_offset < 0 {
            list.integer_offset += 8;
            return list.integer_top.wrapping_offset(list.integer_offset as isize - 8).cast();
        }
        list.stack = list.stack.wrapping_add(1);
        list.stack.wrapping_sub(1)
    }

    pub fn with<R>(stack: *const u64, call: impl FnOnce(*mut c_void) -> R) -> R {
        let mut list = List { stack, integer_top: null(), float_top: null(), integer_offset: 0, float_offset: 0 };
        call((&raw mut list).cast())
    }
}

/// On the other 64-bit targets (POWER, RISC-V, Windows) a `va_list` is the address of the next argument.
#[cfg(not(any(all(target_arch = "x86_64", not(windows)), all(target_arch = "aarch64", target_os = "linux"))))]
mod convention {
    use std::ffi::c_void;

    #[inline]
    pub unsafe fn next_slot(list: &mut *mut c_void) -> *const u64 {
        std::mem::replace(list, list.wrapping_byte_add(8)).cast()
    }

    pub fn with<R>(stack: *const u64, call: impl FnOnce(*mut c_void) -> R) -> R {
        call(stack.cast_mut().cast())
    }
}

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("the DAT C interface is supported on little-endian 64-bit targets only");

#[cfg(test)]
mod tests {
    use std::ffi::{CStr, c_char, c_int};

    use super::va_list;

    unsafe extern "C" {
        fn vsnprintf(text: *mut c_char, room: usize, format: *const c_char, arguments: va_list) -> c_int;
    }

    #[test]
    fn c_reads_a_list_made_here() {
        let mut text = [0u8; 64];
        va_list::with(&[7, u64::MAX, c"word".as_ptr() as u64], |list| {
            // SAFETY: the format matches the three arguments, and the length is the buffer's.
            unsafe { vsnprintf(text.as_mut_ptr().cast(), text.len(), c"%d %lx %s".as_ptr(), list) }
        });
        assert_eq!(CStr::from_bytes_until_nul(&text).unwrap(), c"7 ffffffffffffffff word");
    }
}
