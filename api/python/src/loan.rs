//! Loans.

use std::sync::Arc;

use locks::Mutex;
use pyo3::prelude::*;
use udapl::bulk::{self, Descriptor};

use crate::error::{Result, fail_if_busy};
use crate::exit::call_python;
use crate::memory::MemoryState;
use crate::resource::{Close, Resource};

pub struct LoanState {
    descriptor: Descriptor,
    open: Mutex<Option<Arc<bulk::Loan>>>,
    memory: Arc<MemoryState>,
}

impl Close for LoanState {
    fn release(&self, py: Python<'_>) -> Result<()> {
        let Some(loan) = self.open.lock().clone() else { return Ok(()) };
        fail_if_busy(py.detach(|| loan.revoke()))?;
        *self.open.lock() = None;
        let _kept = self.memory.agent.upgrade().map(|agent| agent.loans.lock().remove(&self.descriptor));
        Ok(())
    }
}

/// A range that the agent's peers can reach if they have its descriptor.
///
/// It lasts until it, its memory or its agent is closed. Once that has returned, no peer reads or changes a byte
/// through it, even one that was stopped half-way and resumes. Closing raises `BusyError` only while a peer on shm is
/// frozen in the middle of a copy; call it again.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Loan(Descriptor);

impl Loan {
    pub fn object(py: Python<'_>, memory: &Arc<MemoryState>, loan: bulk::Loan) -> PyResult<Py<Self>> {
        let (descriptor, open) = (loan.descriptor(), Mutex::new(Some(Arc::new(loan))));
        let state = Arc::new(LoanState { descriptor, open, memory: memory.clone() });
        memory.loans.add(&state);
        if let Some(agent) = memory.agent.upgrade() {
            agent.loans.lock().insert(descriptor, state.clone());
        }
        Py::new(py, PyClassInitializer::from(Resource::of(state)).add_subclass(Self(descriptor)))
    }
}

#[pymethods]
impl Loan {
    /// What a peer needs in order to use it.
    #[getter]
    fn descriptor<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        call_python(|| py.import("udapl._descriptor")?.call_method1("Descriptor", (&self.0.to_bytes()[..],)))
    }

    fn __repr__(&self) -> String {
        format!("<udapl.Loan of {} bytes>", self.0.size())
    }
}
