//! Checks on what C passes. A `position` counts the call's arguments from 1, and goes into the return code.
//!
//! No pointer need be aligned: MPI libraries keep what they pass in packed messages and in pools of their own.

use std::borrow::Cow;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::time::Duration;

use dat_abi::*;
use dat_core::{Access, Close};

use crate::failure::{Failure, Result};

/// Where a call must put a result. It is checked before the call does anything.
pub struct Output<T>(NonNull<T>);

impl<T> Output<T> {
    /// # Safety
    /// `pointer` is null or can be written until the call returns.
    #[inline(always)]
    pub unsafe fn new(pointer: *mut T, position: u32) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::unless_null(pointer) }.ok_or_else(|| null(position))
    }

    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub unsafe fn unless_null(pointer: *mut T) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.write_unaligned(value) }
    }

    /// It may be misaligned.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Writes a result that the caller may have declined.
///
/// # Safety
/// `pointer` is null or can be written.
pub unsafe fn offer<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: the caller's promise.
        unsafe { pointer.write_unaligned(value) }
    }
}

/// # Safety
/// `pointer` is null or can be read.
#[inline(always)]
pub unsafe fn input<T: Copy>(pointer: *const T, position: u32) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { read_optional(pointer) }.ok_or_else(|| null(position))
}

/// An array whose length is the argument at `position`, and whose address is the next. A misaligned one is copied.
///
/// # Safety
/// `items` is null or points to `length` values that outlast the call.
#[inline(always)]
pub unsafe fn array<'a, T: Copy>(length: DAT_COUNT, items: *const T, position: u32) -> Result<Cow<'a, [T]>> {
    match count(length, position)? as usize {
        0 => Ok(Cow::Borrowed(&[])),
        _ if items.is_null() => Err(null(position + 1)),
        // SAFETY: the caller's promise.
        length if items.is_aligned() => Ok(Cow::Borrowed(unsafe { std::slice::from_raw_parts(items, length) })),
        // SAFETY: the caller's promise.
        length => Ok(Cow::Owned(unsafe { read_list(items, length) })),
    }
}

/// # Safety
/// As for [`array()`].
pub unsafe fn private_data<'a>(size: DAT_COUNT, data: *mut c_void, position: u32) -> Result<Cow<'a, [u8]>> {
    // SAFETY: the caller's promise.
    unsafe { array(size, data.cast(), position) }
}

#[cold]
pub fn null(position: u32) -> Failure {
    Failure::argument(position, format_args!("argument {position} is a null pointer"))
}

#[inline(always)]
pub fn count(value: DAT_COUNT, position: u32) -> Result<u32> {
    u32::try_from(value)
        .map_err(|_| Failure::argument(position, format_args!("a count in argument {position} is negative")))
}

/// A size as C reports it, which has no room for the largest.
pub fn to_count(value: impl TryInto<DAT_COUNT>) -> DAT_COUNT {
    value.try_into().unwrap_or(DAT_COUNT::MAX)
}

#[inline(always)]
pub fn timeout(microseconds: DAT_TIMEOUT) -> Option<Duration> {
    (microseconds != DAT_TIMEOUT_INFINITE).then(|| Duration::from_micros(microseconds.into()))
}

pub fn close(flags: DAT_CLOSE_FLAGS, position: u32) -> Result<Close> {
    match flags {
        DAT_CLOSE_ABRUPT_FLAG => Ok(Close::Abrupt),
        DAT_CLOSE_GRACEFUL_FLAG => Ok(Close::Graceful),
        _ => Err(Failure::argument(position, format_args!("{flags:#x} is neither abrupt nor graceful"))),
    }
}

/// Local reading is always allowed, and has no counterpart.
pub fn access(privileges: DAT_MEM_PRIV_FLAGS) -> Access {
    let rights = [
        (DAT_MEM_PRIV_LOCAL_WRITE_FLAG, Access::LOCAL_WRITE),
        (DAT_MEM_PRIV_REMOTE_READ_FLAG, Access::REMOTE_READ),
        (DAT_MEM_PRIV_REMOTE_WRITE_FLAG, Access::REMOTE_WRITE),
        (DAT_IB_MEM_PRIV_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
    ];
    rights.into_iter().filter(|(flag, _)| privileges & flag != 0).map(|(_, right)| right).collect()
}
