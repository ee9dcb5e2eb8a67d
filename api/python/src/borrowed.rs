//! The bytes of a Python object.

use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use udapl::provider::fork;
use udapl::{Access, bulk};

/// Python code may write to these bytes at any time, as a peer may. So no reference to them is ever made.
pub struct Borrowed {
    bytes: NonNull<[u8]>,
    is_writable: bool,
    owners: Owners,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Borrowed {}

/// The objects that keep registered bytes in place.
pub struct Owners(Vec<Py<PyAny>>);

impl Drop for Owners {
    fn drop(&mut self) {
        // SAFETY: the call needs no GIL.
        if unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
            // On a thread of the library, PyO3 puts them on a list under a global lock.
            fork::hold_off(|| self.0.clear());
        }
    }
}

impl Borrowed {
    /// # Safety
    ///
    /// The bytes are valid while `owner` lives, and for writes too if `is_writable`.
    pub unsafe fn new(start: *mut u8, len: usize, is_writable: bool, owner: &Bound<'_, PyAny>) -> Self {
        let empty = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        let bytes = NonNull::new(start).map_or(empty, |start| NonNull::slice_from_raw_parts(start, len));
        Self { bytes, is_writable, owners: Owners(vec![owner.clone().unbind()]) }
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// `guards` lives as long as the owner does. Unregistering gives both back as [`Owners`].
    pub fn register(mut self, agent: &bulk::Agent, guards: Py<PyAny>) -> bulk::Memory {
        self.owners.0.push(guards);
        let access = if self.is_writable { Access::LOCAL_WRITE } else { Access::empty() };
        // SAFETY: the promise made to `new`.
        unsafe { agent.register_raw(self.bytes.as_ptr(), access, self.owners) }
    }
}
