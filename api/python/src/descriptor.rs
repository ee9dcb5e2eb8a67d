//! The name of a loan.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyType};
use udapl::bulk;

use crate::error::Result;

/// Names a `Loan` to a peer, on any path. It pickles, and `bytes(descriptor)` gives what Rust programs read.
///
/// `Descriptor(data)` decodes those bytes.
#[pyclass(frozen, eq, hash, module = "udapl")]
#[derive(PartialEq, Hash)]
pub struct Descriptor(pub bulk::Descriptor);

#[pymethods]
impl Descriptor {
    #[new]
    fn new(data: &Bound<'_, PyAny>) -> Result<Self> {
        let bytes = match data.cast::<PyBytes>() {
            Ok(bytes) => bytes.clone(),
            Err(_) => PyMemoryView::from(data)?.call_method0("tobytes")?.cast_into().map_err(PyErr::from)?,
        };
        Ok(Self(bulk::Descriptor::from_bytes(bytes.as_bytes())?))
    }

    /// The size of the lent range.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.size()
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.to_bytes())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Bound<'py, PyBytes>,)) {
        (py.get_type::<Self>(), (self.__bytes__(py),))
    }

    fn __repr__(&self) -> String {
        format!("<udapl.Descriptor of {} bytes>", self.0.size())
    }
}
