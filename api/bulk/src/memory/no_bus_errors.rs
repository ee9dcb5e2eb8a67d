//! Windows has no `SIGBUS`, and does not let a file shrink while it is mapped.

use std::fs::File;
use std::ops::Range;

pub(super) struct Watch;

impl Watch {
    pub unsafe fn new(_mapping: Range<usize>) -> Self {
        Self
    }

    pub fn has_faulted(&self) -> bool {
        false
    }

    pub fn discard_replacements(&self, _file: &File, _is_writable: bool) {}
}

pub(crate) fn with_bus_errors<T>(call: impl FnOnce() -> T) -> T {
    call()
}

pub(crate) use with_bus_errors as with_bus_errors_if_needed;
