//! Registered and allocated memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use locks::Mutex;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use udapl::bulk;

use crate::agent::AgentState;
use crate::arguments::{self, Truth, size};
use crate::borrowed::Owners;
use crate::cuda::{Earlier, GpuUse, StreamSource};
use crate::dlpack;
use crate::error::{Result, fail_if_busy, invalid};
use crate::exit::call_python;
use crate::loan::{Loan, LoanState};
use crate::package;
use crate::resource::{Close, Members, Resource, Stopping};
use crate::transfer::Run;

pub struct MemoryState {
    open: Mutex<Option<bulk::Memory>>,
    /// Set as closing begins, so that nothing new holds that up.
    is_closed: AtomicBool,
    is_allocated: bool,
    is_writable: bool,
    len: usize,
    stream: Option<StreamSource>,
    pub agent: Weak<AgentState>,
    pub loans: Members<LoanState>,
    pub runs: Arc<Members<Run>>,
}

impl MemoryState {
    fn new(agent: &Arc<AgentState>, memory: bulk::Memory) -> Self {
        let (len, agent, (is_closed, loans, runs)) = (memory.size(), Arc::downgrade(agent), Default::default());
        let open = Mutex::new(Some(memory));
        Self { open, is_closed, is_allocated: true, is_writable: true, len, stream: None, agent, loans, runs }
    }

    fn adopted(self, agent: &AgentState) -> Result<PyClassInitializer<Memory>> {
        let state = Arc::new(self);
        Ok(PyClassInitializer::from(agent.adopt(state.clone())?).add_subclass(Memory(state)))
    }

    pub fn gpu_use(&self) -> Option<GpuUse> {
        Some(GpuUse { gpu: self.open.lock().as_ref()?.gpu()?.clone(), stream: self.stream.clone() })
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) { Err(invalid("the memory is closed")) } else { Ok(()) }
    }

    pub fn get(&self) -> Result<bulk::Memory> {
        self.open.lock().clone().ok_or_else(|| invalid("the memory is closed"))
    }
}

impl Close for MemoryState {
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.is_closed.store(true, Relaxed);
        self.runs.stop(py, stopping);
    }

    /// Lets go of a registered object at once, though batches that were prepared for it remain.
    fn release(&self, py: Python<'_>) -> Result<()> {
        self.loans.release(py)?;
        let Ok(memory) = self.get() else { return Ok(()) };
        fail_if_busy(py.detach(|| (!self.is_allocated).then(|| memory.unregister::<Owners>()).transpose()))?;
        *self.open.lock() = None;
        Ok(())
    }
}

/// Bytes that any number of batches and loans can use at once. `Agent.register` makes it.
///
/// Closing it aborts its running batches, closes its loans, and lets go of the registered object.
#[pyclass(frozen, subclass, extends = Resource, module = "udapl")]
pub struct Memory(pub Arc<MemoryState>);

impl Memory {
    pub fn object(
        py: Python<'_>,
        agent: &Arc<AgentState>,
        memory: bulk::Memory,
        is_writable: bool,
        stream: Option<StreamSource>,
    ) -> Result<Py<Self>> {
        let state = MemoryState { is_allocated: false, is_writable, stream, ..MemoryState::new(agent, memory) };
        Ok(Py::new(py, state.adopted(agent)?)?)
    }
}

#[pymethods]
impl Memory {
    /// Its size.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.len
    }

    /// Whether it can only be a source.
    #[getter]
    fn readonly(&self) -> bool {
        !self.0.is_writable
    }

    /// Where it lies: 'cpu', or a GPU such as 'cuda:0'.
    #[getter]
    fn device(&self) -> Result<String> {
        Ok(self.0.get()?.gpu().map_or("cpu", |gpu| gpu.name()).into())
    }

    /// Lets peers read a range of bytes, write to it, or both. Their offsets count from its start.
    ///
    /// On a GPU, their batches wait for the work that one of this side's would wait for now.
    #[pyo3(signature = (offset = None, length = None, *, readable = Truth(true), writable = Truth(false)))]
    #[pyo3(text_signature = "($self, offset=0, length=None, *, readable=True, writable=False)")]
    fn lend(
        &self,
        py: Python<'_>,
        offset: Option<&Bound<'_, PyAny>>,
        length: Option<&Bound<'_, PyAny>>,
        readable: Truth,
        writable: Truth,
    ) -> Result<Py<Loan>> {
        self.0.check_open()?;
        let (memory, access) = (self.0.get()?, arguments::access(readable, writable)?);
        let offset = offset.map_or(Ok(0), |offset| size("offset", offset))?;
        let len = length.map_or(Ok(self.0.len.saturating_sub(offset)), |length| size("length", length))?;
        let events = Earlier(None, None).events(py, self.0.gpu_use().as_slice())?;
        let lend = || memory.lend(offset..offset.saturating_add(len), access);
        let loan = py.detach(|| events.into_iter().try_fold(lend()?, bulk::Loan::after))?;
        // Another thread may have begun to close it meanwhile.
        self.0.check_open()?;
        Ok(Loan::object(py, &self.0, loan)?)
    }

    /// Registers it now on each RDMA card, for this side's batches. Otherwise the first batch on a card waits for that.
    fn pin(&self, py: Python<'_>) -> Result<()> {
        let memory = self.0.get()?;
        Ok(py.detach(|| memory.pin())?)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        Ok(format!("<udapl.{} of {} bytes>", this.get_type().name()?, this.get().0.len))
    }
}

/// Memory that peers on shm can map. `Agent.allocate` makes it.
///
/// Its buffers and arrays stay valid after it is closed.
#[pyclass(frozen, extends = Memory, module = "udapl")]
pub struct Allocation;

impl Allocation {
    pub fn object(py: Python<'_>, agent: &Arc<AgentState>, memory: bulk::Memory) -> Result<Py<Self>> {
        Ok(Py::new(py, MemoryState::new(agent, memory).adopted(agent)?.add_subclass(Self))?)
    }
}

#[pymethods]
impl Allocation {
    /// Its bytes, for `torch.frombuffer` and the like.
    #[getter]
    fn buffer<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let memory = this.as_super().get().0.get()?;
        let arguments = (memory.as_ptr().expose_provenance(), memory.size(), Pages { _memory: memory });
        call_python(|| package::module(this.py(), "_exporters")?.call_method1("view_of", arguments))
    }

    /// All its bytes as a NumPy array, with no copy.
    #[pyo3(signature = (dtype = None, shape = None), text_signature = "($self, dtype='uint8', shape=-1)")]
    fn array<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        shape: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let buffer = Self::buffer(this)?;
        call_python(|| {
            let numpy = this.py().import("numpy")?;
            let dtype = dtype.map_or_else(|| numpy.getattr("uint8"), |dtype| Ok(dtype.clone()))?;
            let flat = numpy.call_method1("frombuffer", (buffer, dtype))?;
            shape.map_or(Ok(flat.clone()), |shape| flat.call_method1("reshape", (shape,)))
        })
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = Self::array(this, None, None)?;
        let dtype = dtype.map_or_else(|| array.getattr("dtype"), Ok)?;
        let options = [("copy", copy.unwrap_or(false))].into_py_dict(this.py())?;
        call_python(|| array.call_method("astype", (dtype,), Some(&options)))
    }

    /// All its bytes as a tensor of uint8, with no copy, for `torch.from_dlpack` and the like.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        this: &Bound<'py, Self>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if stream.is_some() || copy == Some(true) || dl_device.is_some_and(|device| device != (dlpack::CPU, 0)) {
            return Err(PyBufferError::new_err(
                "an allocation is given in place: on the CPU, with no stream and no copy",
            ));
        }
        dlpack::export(this.py(), this.as_super().get().0.get()?, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (dlpack::CPU, 0)
    }
}

/// Keeps an allocation for as long as any array refers to it.
#[pyclass(frozen)]
pub struct Pages {
    _memory: bulk::Memory,
}
