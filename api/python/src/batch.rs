//! Batches from columns of integers.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyInt, PyList};
use udapl::bulk::{self, BatchBuilder, Strided};

use crate::arguments::{self, size};
use crate::cuda::GpuUse;
use crate::descriptor::Descriptor;
use crate::error::{Result, invalid};
use crate::memory::{Memory, MemoryState};

/// The columns, in the order in which `udapl.Batch` passes them.
const NAMES: [&str; 6] = ["local", "remote", "length", "count", "local_stride", "remote_stride"];
/// A batch of more spans than this is built with the GIL released.
const MOST_QUICK_SPANS: usize = 1024;

/// Integers in the host's byte order: their bytes, their width, whether they are signed, and how many there are.
#[derive(FromPyObject)]
struct Integers(PyBackedBytes, usize, bool, usize);

enum Column {
    Absent,
    /// It stands for every span.
    One(usize),
    Many(Integers),
}

impl Column {
    fn new(name: &str, given: &Bound<'_, PyAny>) -> Result<Self> {
        if given.is_none() {
            Ok(Self::Absent)
        } else if given.is_instance_of::<PyInt>() {
            size(name, given).map(Self::One)
        } else {
            Ok(Self::Many(given.extract()?))
        }
    }

    /// `unit` is the bytes that each stands for.
    fn at(&self, name: &str, index: usize, unit: usize) -> Result<Option<usize>> {
        let value = match self {
            Self::Absent => return Ok(None),
            Self::One(value) => *value as i128,
            Self::Many(Integers(data, width, is_signed, _)) => {
                match (data.get(index * width..(index + 1) * width), is_signed) {
                    (Some(&[a]), true) => i128::from(i8::from_ne_bytes([a])),
                    (Some(&[a]), false) => a.into(),
                    (Some(&[a, b]), true) => i16::from_ne_bytes([a, b]).into(),
                    (Some(&[a, b]), false) => u16::from_ne_bytes([a, b]).into(),
                    (Some(&[a, b, c, d]), true) => i32::from_ne_bytes([a, b, c, d]).into(),
                    (Some(&[a, b, c, d]), false) => u32::from_ne_bytes([a, b, c, d]).into(),
                    (Some(&[a, b, c, d, e, f, g, h]), true) => i64::from_ne_bytes([a, b, c, d, e, f, g, h]).into(),
                    (Some(&[a, b, c, d, e, f, g, h]), false) => u64::from_ne_bytes([a, b, c, d, e, f, g, h]).into(),
                    _ => return Err(invalid(format_args!("{name} has no integer for span {index}"))),
                }
            }
        };
        let bytes = usize::try_from(value).ok().and_then(|value| value.checked_mul(unit));
        let why = if value < 0 { "negative" } else { "too large" };
        bytes.map(Some).ok_or_else(|| invalid(format_args!("{name} is {why} for span {index}: {value}")))
    }
}

/// The spans that a batch has in each of its memories.
struct Table {
    columns: Vec<Column>,
    rows: usize,
    unit: usize,
    /// Whether a length that is left out is one page, and not the whole loan.
    is_paged: bool,
}

impl Table {
    fn new(columns: &[Bound<'_, PyAny>; 6], page_size: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        let unit = arguments::unit(page_size)?;
        let columns: Vec<_> =
            NAMES.iter().zip(columns).map(|(name, it)| Column::new(name, it)).collect::<Result<_>>()?;
        let lists = NAMES.iter().zip(&columns).filter_map(|(name, column)| match column {
            Column::Many(Integers(.., rows)) => Some((name, *rows)),
            _ => None,
        });
        let rows = lists.clone().next().map_or(1, |(_, rows)| rows);
        if lists.clone().any(|(_, other)| other != rows) {
            let lens = Vec::from_iter(lists.map(|(name, rows)| format!("{name} has {rows}")));
            return Err(invalid(format_args!("the lists differ in length: {}", lens.join(", "))));
        }
        Ok(Self { columns, rows, unit, is_paged: page_size.is_some() })
    }

    fn spans(&self, loan_size: usize) -> Result<Vec<Strided>> {
        let span = |index| {
            let bytes = |column: usize| self.columns[column].at(NAMES[column], index, self.unit);
            let len = bytes(2)?.unwrap_or(if self.is_paged { self.unit } else { loan_size });
            Ok(Strided {
                local: bytes(0)?.unwrap_or(0),
                remote: bytes(1)?.unwrap_or(0),
                len,
                count: self.columns[3].at(NAMES[3], index, 1)?.unwrap_or(1),
                local_stride: bytes(4)?.unwrap_or(len),
                remote_stride: bytes(5)?.unwrap_or(len),
            })
        };
        (0..self.rows).map(span).collect()
    }

    fn build(&self, is_write: bool, pairs: &[(bulk::Memory, bulk::Descriptor)]) -> Result<bulk::Batch> {
        let (mut builder, mut spans) = (builder(is_write), None);
        let depends_on_loan = !self.is_paged && matches!(self.columns[2], Column::Absent);
        for (memory, loan) in pairs {
            let known = spans.take().filter(|_| !depends_on_loan);
            let spans = spans.insert(known.map_or_else(|| self.spans(loan.size()), Ok)?);
            builder.add(memory, loan, spans.iter().copied())?;
        }
        Ok(builder.build()?)
    }
}

fn builder(is_write: bool) -> BatchBuilder {
    if is_write { bulk::Batch::writes() } else { bulk::Batch::reads() }
}

/// Whether it writes, its memories with their loans, its columns, and its page size.
type Parts<'py> =
    (bool, Vec<(Bound<'py, Memory>, Bound<'py, Descriptor>)>, [Bound<'py, PyAny>; 6], Option<Bound<'py, PyAny>>);

#[pyclass(frozen, subclass)]
pub struct Batch {
    pub spans: bulk::Batch,
    pub memories: Vec<Arc<MemoryState>>,
    pub gpus: Vec<GpuUse>,
    is_write: bool,
}

impl Batch {
    fn of(spans: bulk::Batch, memories: Vec<Arc<MemoryState>>, is_write: bool) -> Self {
        let mut gpus = Vec::<GpuUse>::new();
        for used in memories.iter().filter_map(|memory| memory.gpu_use()) {
            if !gpus.iter().any(|known| Arc::ptr_eq(&known.gpu, &used.gpu) && known.stream == used.stream) {
                gpus.push(used);
            }
        }
        Self { spans, memories, gpus, is_write }
    }

    fn from_parts(py: Python<'_>, (is_write, given, columns, page_size): Parts<'_>) -> Result<Self> {
        let table = Table::new(&columns, page_size.as_ref())?;
        let pairs = given.iter().map(|(memory, loan)| Ok((memory.get().0.get()?, loan.get().0)));
        let pairs: Vec<_> = pairs.collect::<Result<_>>()?;
        let build = || table.build(is_write, &pairs);
        let spans = if table.rows * pairs.len() > MOST_QUICK_SPANS { py.detach(build) } else { build() }?;
        Ok(Self::of(spans, given.iter().map(|(memory, _)| memory.get().0.clone()).collect(), is_write))
    }

    fn join(py: Python<'_>, batches: &[Bound<'_, Self>]) -> Result<Self> {
        let batches: Vec<_> = batches.iter().map(Bound::get).collect();
        let is_write = batches.first().is_some_and(|first| first.is_write);
        let spans = py.detach(|| {
            let mut builder = builder(is_write);
            batches.iter().try_for_each(|batch| builder.add_batch(&batch.spans).map(drop))?;
            builder.build()
        })?;
        let mut memories: Vec<_> = batches.iter().flat_map(|batch| batch.memories.iter().cloned()).collect();
        memories.sort_unstable_by_key(Arc::as_ptr);
        memories.dedup_by_key(|memory| Arc::as_ptr(memory));
        Ok(Self::of(spans, memories, is_write))
    }
}

#[pymethods]
impl Batch {
    /// Takes a list of batches to join, or the tuple that `Parts` describes.
    #[new]
    fn new(parts: &Bound<'_, PyAny>) -> Result<Self> {
        match parts.is_instance_of::<PyList>() {
            true => Self::join(parts.py(), &parts.extract::<Vec<_>>()?),
            false => Self::from_parts(parts.py(), parts.extract()?),
        }
    }

    /// The bytes that each run moves.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.spans.bytes()
    }
}
