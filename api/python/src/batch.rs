//! Batches from columns of integers.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use udapl::bulk::{self, Descriptor, Span};

use crate::error::{Result, invalid};
use crate::memory::{Memory, MemoryState};

#[pyfunction]
pub fn descriptor_size(bytes: &[u8]) -> Result<usize> {
    Ok(Descriptor::from_bytes(bytes)?.size())
}

/// Integers in the host's byte order. A single one stands for every span.
#[derive(FromPyObject)]
struct Column {
    name: String,
    data: PyBackedBytes,
    width: usize,
    is_signed: bool,
    /// The bytes that each unit stands for.
    unit: usize,
}

impl Column {
    fn at(&self, index: usize) -> Result<usize> {
        let start = if self.data.len() == self.width { 0 } else { index * self.width };
        let value = match (self.data.get(start..start + self.width), self.is_signed) {
            (Some(&[a]), true) => i128::from(i8::from_ne_bytes([a])),
            (Some(&[a]), false) => a.into(),
            (Some(&[a, b]), true) => i16::from_ne_bytes([a, b]).into(),
            (Some(&[a, b]), false) => u16::from_ne_bytes([a, b]).into(),
            (Some(&[a, b, c, d]), true) => i32::from_ne_bytes([a, b, c, d]).into(),
            (Some(&[a, b, c, d]), false) => u32::from_ne_bytes([a, b, c, d]).into(),
            (Some(&[a, b, c, d, e, f, g, h]), true) => i64::from_ne_bytes([a, b, c, d, e, f, g, h]).into(),
            (Some(&[a, b, c, d, e, f, g, h]), false) => u64::from_ne_bytes([a, b, c, d, e, f, g, h]).into(),
            _ => return Err(invalid(format_args!("{} has no integer for span {index}", self.name))),
        };
        let bytes = usize::try_from(value).ok().and_then(|value| value.checked_mul(self.unit));
        let why = if value < 0 { "negative" } else { "too large" };
        bytes.ok_or_else(|| invalid(format_args!("{} is {why} for span {index}: {value}", self.name)))
    }
}

#[pyclass(frozen, subclass)]
pub struct Batch {
    pub spans: bulk::Batch,
    pub memory: Arc<MemoryState>,
}

#[pymethods]
impl Batch {
    #[new]
    fn new(
        py: Python<'_>,
        is_write: bool,
        memory: &Memory,
        descriptor: &[u8],
        columns: [Column; 3],
        count: usize,
    ) -> Result<Self> {
        let state = memory.0.clone();
        let (memory, theirs, [local, remote, len]) = (state.get()?, Descriptor::from_bytes(descriptor)?, &columns);
        let span = |index| Ok(Span { local: local.at(index)?, remote: remote.at(index)?, len: len.at(index)? });
        py.detach(|| {
            let spans: Vec<_> = (0..count).map(span).collect::<Result<_>>()?;
            let spans = if is_write { bulk::Batch::write } else { bulk::Batch::read }(&memory, &theirs, spans)?;
            Ok(Self { spans, memory: state })
        })
    }
}
