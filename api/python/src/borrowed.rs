//! The bytes of a Python object.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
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

    /// A `Py_buffer` can be released only under the GIL, so a memoryview holds the export instead.
    pub fn from_buffer(exporter: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (view, mut buffer) = (PyMemoryView::from(exporter)?, MaybeUninit::uninit());
        // SAFETY: this thread is attached, and the call fills `buffer` if it succeeds. A simple buffer is contiguous,
        // and stays valid while the view does, which nothing else refers to and so cannot release.
        unsafe {
            if ffi::PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), ffi::PyBUF_SIMPLE) != 0 {
                return Err(PyErr::fetch(exporter.py()));
            }
            let buffer = buffer.assume_init_mut();
            let borrowed = Self::new(buffer.buf.cast(), buffer.len as usize, buffer.readonly == 0, &view);
            ffi::PyBuffer_Release(buffer);
            Ok(borrowed)
        }
    }
}
