//! The Python half of the package, which native code calls.
//!
//! A `__del__` may call the library once the interpreter can no longer import. So its modules are reached as attributes.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

static PACKAGE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

/// The first call comes while the package imports this module.
pub fn get(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    Ok(PACKAGE.get_or_try_init(py, || py.import("udapl").map(Bound::unbind))?.bind(py))
}

/// A module that has been imported, by its name below `udapl`.
pub fn module<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    name.split('.').try_fold(get(py)?.clone().into_any(), |parent, child| parent.getattr(child))
}
