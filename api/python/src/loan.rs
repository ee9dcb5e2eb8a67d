//! Loans of a range, and loans of some pages of those.

use std::sync::Arc;

use locks::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyInt;
use udapl::bulk;

use crate::arguments::{self, Truth, size};
use crate::descriptor::Descriptor;
use crate::error::{Result, fail_if_busy, invalid};
use crate::memory::MemoryState;
use crate::peer::Peer;
use crate::resource::{Close, Members, Resource, Stopping};

enum Lent {
    Range(bulk::Loan),
    Pages(bulk::PageLoan),
}

pub struct LoanState {
    descriptor: bulk::Descriptor,
    open: Mutex<Option<Arc<Lent>>>,
    memory: Arc<MemoryState>,
    /// The loans of its pages.
    parts: Members<LoanState>,
}

impl LoanState {
    fn get(&self) -> Result<Arc<Lent>> {
        self.open.lock().clone().ok_or_else(|| invalid("the loan is closed"))
    }

    /// Whether it is of pages, and their peer has gone.
    pub fn has_lapsed(&self) -> bool {
        self.get().is_ok_and(|lent| matches!(&*lent, Lent::Pages(pages) if pages.has_lapsed()))
    }
}

impl Close for LoanState {
    /// Pages are recalled first, so that many loans share one round trip.
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.parts.stop(py, stopping);
        if let Ok(Lent::Pages(pages)) = self.get().as_deref()
            && pages.try_revoke().is_ok_and(|is_final| is_final)
        {
            self.forget();
        }
    }

    fn release(&self, py: Python<'_>) -> Result<()> {
        let Ok(lent) = self.get() else { return Ok(()) };
        let parts = self.parts.release(py);
        fail_if_busy(py.detach(|| match &*lent {
            Lent::Range(loan) => loan.revoke(),
            Lent::Pages(pages) => pages.revoke(),
        }))?;
        self.forget();
        parts
    }
}

impl LoanState {
    fn forget(&self) {
        let _lent = self.open.lock().take();
        self.memory.agent.upgrade().inspect(|agent| agent.forget_loan(&self.descriptor));
    }
}

/// A range that the agent's peers can reach if they have its descriptor, or some pages of one for a single peer.
///
/// It lasts until it, its memory or its agent is closed. Once that has returned, no peer reads or changes a byte
/// through it, even one that was stopped half-way and resumes. Closing raises `BusyError` only while a peer on shm is
/// frozen in the middle of a copy, or a GPU does not finish one; call it again.
#[pyclass(frozen, extends = Resource, module = "udapl")]
pub struct Loan(Arc<LoanState>);

impl Loan {
    pub fn object(py: Python<'_>, memory: &Arc<MemoryState>, loan: bulk::Loan) -> PyResult<Py<Self>> {
        Self::new(py, memory, &memory.loans, loan.descriptor(), Lent::Range(loan))
    }

    fn new(
        py: Python<'_>,
        memory: &Arc<MemoryState>,
        siblings: &Members<LoanState>,
        descriptor: bulk::Descriptor,
        lent: Lent,
    ) -> PyResult<Py<Self>> {
        let (open, parts) = (Mutex::new(Some(Arc::new(lent))), Members::default());
        let state = Arc::new(LoanState { descriptor, open, memory: memory.clone(), parts });
        siblings.add(&state);
        memory.agent.upgrade().inspect(|agent| agent.keep_loan(descriptor, state.clone()));
        Py::new(py, PyClassInitializer::from(Resource::of(state.clone())).add_subclass(Self(state)))
    }
}

fn offsets_of(given: &Bound<'_, PyAny>) -> Result<Vec<usize>> {
    match (!given.is_instance_of::<PyInt>()).then(|| given.try_iter()) {
        // The library refuses one more than its limit.
        Some(Ok(items)) => items.take(bulk::Batch::MAX_LOANS + 1).map(|item| size("an offset", &item?)).collect(),
        _ => Ok(vec![size("the offset", given)?]),
    }
}

#[pymethods]
impl Loan {
    /// What a peer needs in order to use it.
    #[getter]
    fn descriptor(&self) -> Descriptor {
        Descriptor(self.0.descriptor)
    }

    /// Lends one peer some ranges of this loan, such as one request's pages of a pool, as a loan of their own. Its offsets count
    /// through them in their order. Making it and closing it register nothing.
    ///
    /// `offsets` is one integer or up to 65,536, and `length` is that of each range. They count bytes, or pages if `page_size` is
    /// given, and `length` then defaults to one page.
    #[pyo3(signature = (peer, offsets, length = None, *, page_size = None, readable = Truth(true), writable = Truth(false)))]
    #[pyo3(text_signature = "($self, peer, offsets, length=None, *, page_size=None, readable=True, writable=False)")]
    fn lend(
        &self,
        peer: &Peer,
        offsets: &Bound<'_, PyAny>,
        length: Option<&Bound<'_, PyAny>>,
        page_size: Option<&Bound<'_, PyAny>>,
        readable: Truth,
        writable: Truth,
    ) -> Result<Py<Self>> {
        let (access, unit, starts) =
            (arguments::access(readable, writable)?, arguments::unit(page_size)?, offsets_of(offsets)?);
        let len = match (length, page_size) {
            (Some(length), _) => size("length", length)?.saturating_mul(unit),
            (None, Some(_)) => unit,
            (None, None) => return Err(invalid("a loan of pages needs `length` or `page_size`")),
        };
        let lent = self.0.get()?;
        let Lent::Range(pool) = &*lent else { return Err(invalid("a loan of pages has no loans of its own")) };
        let ranges = starts.iter().map(|start| start.saturating_mul(unit)).map(|at| (pool, at..at.saturating_add(len)));
        let pages = peer.0.peer.lend(ranges, access)?;
        Ok(Self::new(offsets.py(), &self.0.memory, &self.0.parts, pages.descriptor(), Lent::Pages(pages))?)
    }

    /// Registers it now on each RDMA card. Otherwise the first batch that uses it through a card waits for that.
    fn pin(&self, py: Python<'_>) -> Result<()> {
        let lent = self.0.get()?;
        Ok(py.detach(|| if let Lent::Range(loan) = &*lent { loan.pin() } else { Ok(()) })?)
    }

    fn __repr__(&self) -> String {
        format!("<udapl.Loan of {} bytes>", self.0.descriptor.size())
    }
}
