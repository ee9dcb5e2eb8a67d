//! Registered memory and its loans.

use std::ffi::c_int;

use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use udapl::{Access, bulk};

use crate::borrowed::Borrowed;
use crate::error::{Result, invalid};

/// Any other failure to close means that another thread has done it, or that this is a forked child's copy.
fn fail_if_busy<T>(closed: std::result::Result<T, bulk::Error>) -> Result<()> {
    closed.err().filter(|error| error.kind() == bulk::ErrorKind::Busy).map_or(Ok(()), |error| Err(error.into()))
}

#[pyclass(frozen)]
pub struct Memory {
    open: Mutex<Option<bulk::Memory>>,
    is_allocated: bool,
    #[pyo3(get)]
    nbytes: usize,
    #[pyo3(get)]
    readonly: bool,
}

impl Memory {
    pub fn register(py: Python<'_>, agent: &bulk::Agent, bytes: Borrowed) -> Self {
        let readonly = !bytes.is_writable;
        let memory = py.detach(|| if readonly { agent.register_read_only(bytes) } else { agent.register(bytes) });
        Self { is_allocated: false, readonly, ..Self::allocated(memory) }
    }

    pub fn allocated(memory: bulk::Memory) -> Self {
        Self { nbytes: memory.size(), open: Mutex::new(Some(memory)), is_allocated: true, readonly: false }
    }

    pub fn get(&self) -> Result<bulk::Memory> {
        self.open.lock().clone().ok_or_else(|| invalid("the memory is closed"))
    }
}

#[pymethods]
impl Memory {
    fn lend(&self, py: Python<'_>, offset: usize, len: usize, readable: bool, writable: bool) -> Result<Loan> {
        let (memory, mut access) = (self.get()?, Access::empty());
        access.set(Access::REMOTE_READ, readable);
        access.set(Access::REMOTE_WRITE, writable);
        let loan = py.detach(|| memory.lend(offset..offset.saturating_add(len), access))?;
        Ok(Loan { descriptor: loan.descriptor().to_bytes().into(), open: Mutex::new(Some(loan.into())) })
    }

    fn pages(&self) -> Result<Pages> {
        if self.is_allocated { self.get().map(Pages) } else { Err(invalid("it was not allocated")) }
    }

    /// Lets go of a registered object at once, though batches that were prepared for it remain.
    fn close(&self, py: Python<'_>) -> Result<()> {
        let Ok(memory) = self.get() else { return Ok(()) };
        fail_if_busy(py.detach(|| (!self.is_allocated).then(|| memory.unregister::<Borrowed>()).transpose()))?;
        self.open.lock().take();
        Ok(())
    }
}

/// Exports an allocation, and keeps it for as long as any array refers to it.
#[pyclass(frozen)]
pub struct Pages(bulk::Memory);

#[pymethods]
impl Pages {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (start, len) = (this.get().0.as_ptr().cast(), this.get().0.size() as isize);
        // SAFETY: Python gives a valid view, which gets a reference to this object. An allocation is never unregistered.
        let status = unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

#[pyclass(frozen)]
pub struct Loan {
    #[pyo3(get)]
    descriptor: Vec<u8>,
    /// No lock is held while the GIL is given up, since a thread that has the GIL may want it.
    open: Mutex<Option<std::sync::Arc<bulk::Loan>>>,
}

#[pymethods]
impl Loan {
    fn revoke(&self, py: Python<'_>) -> Result<()> {
        let loan = self.open.lock().clone();
        fail_if_busy(py.detach(|| loan.as_deref().map(bulk::Loan::revoke).transpose()))?;
        self.open.lock().take();
        Ok(())
    }
}
