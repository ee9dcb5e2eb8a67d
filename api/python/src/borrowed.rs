//! The bytes of a Python object.

use std::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use udapl::gpu::cuda;
use udapl::provider::fork;
use udapl::{Access, bulk};

use crate::error::Result;

/// Python code may write to these bytes at any time, as a peer may. So no reference to them is ever made.
pub struct Borrowed {
    bytes: NonNull<[u8]>,
    is_writable: bool,
    is_on_gpu: bool,
    owners: Owners,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Borrowed {}

/// The objects that keep registered bytes in place.
pub struct Owners(pub Vec<Py<PyAny>>);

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
        Self { bytes, is_writable, is_on_gpu: false, owners: Owners(vec![owner.clone().unbind()]) }
    }

    /// Says that they are a CUDA GPU's. An empty tensor has no address there.
    pub fn on_gpu(self, is_on_gpu: bool) -> Self {
        Self { is_on_gpu: is_on_gpu && !self.bytes.is_empty(), ..self }
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// `guards` lives as long as the owner does. Unregistering gives both back as [`Owners`].
    pub fn register(mut self, agent: &bulk::Agent, guards: Py<PyAny>) -> Result<bulk::Memory> {
        self.owners.0.push(guards);
        let access = if self.is_writable { Access::LOCAL_WRITE } else { Access::empty() };
        // SAFETY: the promise made to `new`. Memory that is valid has its context.
        unsafe {
            if !self.is_on_gpu {
                return Ok(agent.register_raw(self.bytes.as_ptr(), access, self.owners));
            }
            let bytes = cuda::find(self.bytes.addr().get(), self.bytes.len()).map_err(bulk::Error::from)?;
            Ok(agent.register_gpu(bytes, access, self.owners)?)
        }
    }
}
