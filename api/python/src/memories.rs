//! The registrations of one object, which must all end before it moves.

use std::sync::Arc;

use locks::Mutex;
use pyo3::prelude::*;

use crate::error::Result;
use crate::memory::{Memory, MemoryState};
use crate::resource::{Close, Members, Resource, Stopping, push_pruning};
use crate::transfer::Run;

#[derive(Default)]
struct Uses {
    memories: Members<MemoryState>,
    /// Those of each memory. A batch that was started can outlive all that refers to its memory.
    runs: Mutex<Vec<Arc<Members<Run>>>>,
}

fn has_running(runs: &Members<Run>) -> bool {
    runs.list().iter().any(|run| !run.is_done())
}

impl Close for Uses {
    fn stop(self: Arc<Self>, py: Python<'_>, stopping: &mut Vec<Stopping>) {
        self.memories.stop(py, stopping);
        self.runs.lock().iter().for_each(|runs| runs.stop(py, stopping));
    }

    fn release(&self, py: Python<'_>) -> Result<()> {
        self.memories.release(py)
    }
}

/// Closing it closes each `Memory` that has been added. It keeps none of them alive.
#[pyclass(frozen, extends = Resource)]
pub struct Memories(Arc<Uses>);

#[pymethods]
impl Memories {
    #[new]
    fn new() -> PyClassInitializer<Self> {
        let uses = Arc::<Uses>::default();
        PyClassInitializer::from(Resource::of(uses.clone())).add_subclass(Self(uses))
    }

    fn add(&self, memory: &Memory) {
        self.0.memories.add(&memory.0);
        let is_wanted = |runs: &Arc<Members<Run>>| Arc::strong_count(runs) > 1 || has_running(runs);
        push_pruning(&mut self.0.runs.lock(), memory.0.runs.clone(), is_wanted);
    }

    /// Whether a batch or a peer can still reach the bytes.
    fn is_in_use(&self) -> bool {
        let is_open = self.0.memories.list().iter().any(|memory| memory.get().is_ok());
        is_open || self.0.runs.lock().iter().any(|runs| has_running(runs))
    }
}
