//! Checking spans, and gathering them in a batch.

use std::fmt;
use std::sync::Arc;

use dat_core::Access;
use rustc_hash::FxHashMap;

use super::layout::{self, Layout, Run};
use super::{Batch, Plan, Strided, overlap};
use crate::session::Offer;
use crate::{Descriptor, Error, Memory, Result};

/// Gathers the spans of many memories and loans in one [`Batch`]. [`Batch::reads`] and [`Batch::writes`] make it.
#[must_use = "`build` makes the batch"]
pub struct BatchBuilder {
    layout: Layout,
    memories: Vec<Memory>,
    /// The places of the memories and the loans in their lists.
    memory_places: FxHashMap<usize, u32>,
    loan_places: FxHashMap<Descriptor, u32>,
    spans: usize,
}

fn check_side(index: usize, spans: &Strided, (start, stride): (usize, usize), what: &str, size: usize) -> Result<()> {
    let last = stride.checked_mul(spans.count.saturating_sub(1)).and_then(|distance| start.checked_add(distance));
    if last.and_then(|last| last.checked_add(spans.len)).is_some_and(|end| end <= size) {
        return Ok(());
    }
    let repeats = if spans.count == 1 { String::new() } else { format!(" and {} times, {stride} apart", spans.count) };
    Err(Error::invalid(format_args!(
        "span {index}, of {} bytes at {start}{repeats}, lies outside the {size} bytes of {what}",
        spans.len
    )))
}

impl BatchBuilder {
    pub(super) fn new(is_write: bool) -> Self {
        Self {
            layout: Layout { runs: Vec::new(), loans: Vec::new(), is_write, bytes: 0 },
            memories: Vec::new(),
            memory_places: FxHashMap::default(),
            loan_places: FxHashMap::default(),
            spans: 0,
        }
    }

    /// Adds [`Span`](super::Span)s, or [`Strided`] ones, between one memory and one of the peer's loans. Either may have
    /// been added before. It fails, and adds none, if any lies outside either.
    pub fn add(
        &mut self,
        memory: &Memory,
        loan: &Descriptor,
        spans: impl IntoIterator<Item = impl Into<Strided>>,
    ) -> Result<&mut Self> {
        let before = (self.layout.runs.len(), self.layout.bytes, self.spans);
        let (memory_place, loan_place) = self.places(memory, loan)?;
        let spans = spans.into_iter();
        self.layout.runs.reserve(spans.size_hint().0.min(Batch::MAX_SPANS));
        for spans in spans {
            if let Err(error) = self.push((memory, memory_place), (loan, loan_place), spans.into()) {
                self.layout.runs.truncate(before.0);
                self.layout.bytes = before.1;
                self.spans = before.2;
                return Err(error);
            }
        }
        if self.layout.runs.len() > before.0 {
            self.remember((memory, memory_place), (loan, loan_place));
        }
        Ok(self)
    }

    /// Adds all the spans of a batch that moves bytes the same way. Its notification, timeout and events are left out.
    pub fn add_batch(&mut self, batch: &Batch) -> Result<&mut Self> {
        let Some(plan) = &batch.plan else { return Ok(self) };
        if plan.layout.is_write != self.layout.is_write {
            return Err(Error::invalid("one batch either reads or writes"));
        }
        for runs in plan.layout.runs.chunk_by(|one, other| (one.memory, one.loan) == (other.memory, other.loan)) {
            let spans = runs.iter().map(|&Run { local, remote, len, count, local_stride, remote_stride, .. }| {
                Strided { local, remote, len, count, local_stride, remote_stride }
            });
            self.add(&plan.memories[runs[0].memory as usize], &plan.layout.loans[runs[0].loan as usize], spans)?;
        }
        Ok(self)
    }

    /// The places that a memory and a loan have, or will have, if the batch may use them.
    fn places(&self, memory: &Memory, loan: &Descriptor) -> Result<(u32, u32)> {
        let (right, purpose) = match self.layout.is_write {
            true => (Access::REMOTE_WRITE, "writing"),
            false => memory.check_writable().map(|()| (Access::REMOTE_READ, "reading"))?,
        };
        if !loan.allows(right) {
            return Err(Error::invalid(format_args!("the peer's memory is not lent for {purpose}")));
        }
        let memory_place = self.memory_places.get(&memory.identity()).copied().unwrap_or(self.memories.len() as u32);
        let loan_place = self.loan_places.get(loan).copied().unwrap_or(self.layout.loans.len() as u32);
        if loan_place as usize == Batch::MAX_LOANS {
            return Err(Error::invalid(format_args!("a batch has at most {loan_place} loans")));
        }
        Ok((memory_place, loan_place))
    }

    fn remember(&mut self, (memory, memory_place): (&Memory, u32), (loan, loan_place): (&Descriptor, u32)) {
        if memory_place as usize == self.memories.len() {
            self.memory_places.insert(memory.identity(), memory_place);
            self.memories.push(memory.clone());
        }
        if loan_place as usize == self.layout.loans.len() {
            self.loan_places.insert(*loan, loan_place);
            self.layout.loans.push(*loan);
        }
    }

    fn push(&mut self, memory: (&Memory, u32), loan: (&Descriptor, u32), spans: Strided) -> Result<()> {
        if self.spans == Batch::MAX_SPANS {
            return Err(Error::invalid(format_args!("a batch has at most {} spans", self.spans)));
        }
        let Strided { local, remote, mut len, mut count, local_stride, remote_stride } = spans;
        check_side(self.spans, &spans, (local, local_stride), "this side's memory", memory.0.size())?;
        check_side(self.spans, &spans, (remote, remote_stride), "the peer's loan", loan.0.size())?;
        let total = (len as u64).checked_mul(count as u64).and_then(|bytes| self.layout.bytes.checked_add(bytes));
        self.layout.bytes = total.ok_or_else(|| Error::invalid("the batch has 2⁶⁴ bytes or more"))?;
        self.spans += 1;
        if local_stride == len && remote_stride == len {
            len *= count;
            count = 1;
        }
        if len > 0 && count > 0 {
            let run = Run { memory: memory.1, loan: loan.1, local, remote, len, count, local_stride, remote_stride };
            self.layout.runs.push(run);
        }
        Ok(())
    }

    /// Makes the batch. It fails if two spans write the same byte or, in a loan of the same agent, one writes a byte that
    /// another reads.
    pub fn build(self) -> Result<Batch> {
        let Self { mut layout, memories, .. } = self;
        if layout.runs.is_empty() {
            return Ok(Batch::EMPTY);
        }
        layout.runs.sort_unstable_by_key(|run| (run.memory, run.local));
        layout::merge(&mut layout.runs, layout.is_write);
        let addresses: Vec<_> = memories.iter().map(|memory| memory.as_ptr().addr()).collect();
        let own_pages: Vec<_> = layout.loans.iter().map(|loan| memories[0].pages_of(loan)).collect();
        let own_pages: Vec<_> = own_pages.iter().map(Option::as_ref).collect();
        let translated = own_pages.iter().any(Option::is_some).then(|| Offer::translate_layout(&layout, &own_pages));
        let checked = translated.as_ref().unwrap_or(&layout);
        let own_loans: Vec<_> = checked.loans.iter().map(|loan| memories[0].address_of(loan)).collect();
        overlap::check(checked, &addresses, &own_loans)?;
        Ok(Batch { plan: Some(Arc::new(Plan::new(layout, memories))), ..Batch::EMPTY })
    }
}

impl fmt::Debug for BatchBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("BatchBuilder");
        fields.field("spans", &self.spans).field("bytes", &self.layout.bytes).finish_non_exhaustive()
    }
}
