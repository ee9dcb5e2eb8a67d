//! Objects that close together.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::error::Result;
use crate::resource::{Close, Resource, Stopping};

struct All(Vec<Arc<dyn Close>>);

impl Close for All {
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.0.iter().for_each(|member| member.clone().stop(py, stopping));
    }

    /// Goes on past one that is busy, and then gives its error.
    fn release(&self, py: Python<'_>) -> Result<()> {
        Vec::from_iter(self.0.iter().map(|member| member.release(py))).into_iter().collect()
    }
}

/// The base of `udapl.MemorySet` and `udapl.LoanSet`. Closing it closes all its members, in one call.
#[pyclass(frozen, subclass, extends = Resource)]
pub struct Group;

#[pymethods]
impl Group {
    #[new]
    fn new(members: Vec<PyRef<'_, Resource>>) -> PyClassInitializer<Self> {
        let all = All(members.iter().map(|member| member.state()).collect());
        PyClassInitializer::from(Resource::of(Arc::new(all))).add_subclass(Self)
    }
}
