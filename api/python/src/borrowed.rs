//! The bytes of a Python object.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// Python code may write to these bytes at any time, as a peer may. So the library is never asked for a slice of them.
pub struct Borrowed {
    bytes: NonNull<[u8]>,
    pub is_writable: bool,
    _owner: Py<PyAny>,
}

// SAFETY: the bytes belong to no thread, and a `Py` may be dropped on any.
unsafe impl Send for Borrowed {}

impl Borrowed {
    /// # Safety
    ///
    /// The bytes are valid while `owner` lives, and for writes too if `is_writable`.
    pub unsafe fn new(start: *mut u8, len: usize, is_writable: bool, owner: &Bound<'_, PyAny>) -> Self {
        let empty = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        let bytes = NonNull::new(start).map_or(empty, |start| NonNull::slice_from_raw_parts(start, len));
        Self { bytes, is_writable, _owner: owner.clone().unbind() }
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

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes valid. Registering takes only their address and length.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsMut<[u8]> for Borrowed {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable);
        // SAFETY: as for `as_ref`, and they are writable.
        unsafe { self.bytes.as_mut() }
    }
}
