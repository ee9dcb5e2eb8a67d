//! Lists of ranges, checked and merged once so that they can be run many times.

mod builder;
pub(crate) mod layout;
mod overlap;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::BatchBuilder;
use layout::{Layout, Run};
use smallvec::SmallVec;

use crate::memory::{Extent, Ticket, Use};
use crate::session::Notice;
use crate::{Descriptor, Memory, Result};

/// One range of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// Its offset in this side's memory.
    pub local: usize,
    /// Its offset in the peer's loan.
    pub remote: usize,
    /// Its length in bytes.
    pub len: usize,
}

/// Ranges of one length at even distances, such as one head of every token. A batch keeps it as it is, and counts it as one
/// span.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Strided {
    /// The first range's offset in this side's memory.
    pub local: usize,
    /// The first range's offset in the peer's loan.
    pub remote: usize,
    /// The length of each, in bytes.
    pub len: usize,
    /// How many there are.
    pub count: usize,
    /// From the start of one to the start of the next, in this side's memory.
    pub local_stride: usize,
    /// The same in the peer's loan.
    pub remote_stride: usize,
}

impl From<Span> for Strided {
    fn from(Span { local, remote, len }: Span) -> Self {
        Self { local, remote, len, count: 1, local_stride: 0, remote_stride: 0 }
    }
}

/// Reads or writes, ready to be [run](super::Peer::run) any number of times. Clones share the list.
///
/// Its spans move in any order, so none may write a byte that another writes or reads.
#[derive(Clone)]
#[must_use = "`Peer::run` runs it"]
pub struct Batch {
    /// Absent if it moves no byte.
    pub(crate) plan: Option<Arc<Plan>>,
    pub(crate) notice: Option<Notice>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) events: Vec<Arc<dyn gpu::Event>>,
}

/// A layout, and the memories that it names.
#[derive(Clone)]
pub(crate) struct Plan {
    pub layout: Arc<Layout>,
    pub memories: Vec<Memory>,
    pub has_files: bool,
    pub has_gpus: bool,
    /// The bytes that it uses of each memory.
    extents: Vec<Extent>,
}

/// One run's hold on a plan's bytes.
pub(crate) struct Claims {
    pub plan: Arc<Plan>,
    tickets: SmallVec<[Ticket; 1]>,
}

impl Plan {
    /// The runs are in the order of their memories, each of which has some.
    fn new(layout: Layout, memories: Vec<Memory>) -> Self {
        let by_memory = layout.runs.chunk_by(|one, other| one.memory == other.memory).zip(&memories);
        let extents = by_memory.map(|(runs, memory)| memory.extent(runs.iter().map(Run::local_side))).collect();
        let (has_files, has_gpus) =
            (memories.iter().any(Memory::is_file), memories.iter().any(|it| it.gpu().is_some()));
        Self { layout: Arc::new(layout), has_files, has_gpus, memories, extents }
    }

    pub fn claim(self: &Arc<Self>) -> Result<Claims> {
        let usage = if self.layout.is_write { Use::Source } else { Use::Target };
        let mut claims = Claims { plan: self.clone(), tickets: SmallVec::with_capacity(self.memories.len()) };
        for (memory, extent) in self.memories.iter().zip(&self.extents) {
            claims.tickets.push(memory.take(usage, extent)?);
        }
        Ok(claims)
    }

    /// See [`Memory::check_file`].
    pub fn check_files(&self, is_suspect: bool) -> Result<()> {
        self.memories.iter().try_for_each(|memory| memory.check_file(is_suspect))
    }
}

impl Claims {
    /// Frees the bytes. Unlike a drop, this cannot end a memory, so the caller may hold a lock.
    pub fn release(&mut self) {
        self.plan.memories.iter().zip(self.tickets.drain(..)).for_each(|(memory, ticket)| memory.give_back(ticket));
    }
}

impl Drop for Claims {
    fn drop(&mut self) {
        self.release();
    }
}

impl Batch {
    /// The most spans in one batch.
    pub const MAX_SPANS: usize = 1 << 20;
    /// The most loans in one batch.
    pub const MAX_LOANS: usize = 1 << 16;
    /// The most bytes in a notification.
    pub const MAX_NOTIFICATION: usize = 1 << 20;

    /// It moves nothing, and can carry a notification with a deadline.
    pub const EMPTY: Self = Self { plan: None, notice: None, timeout: None, events: Vec::new() };

    /// Fills spans of `memory` from a peer's loan. It fails if any lies outside either, or if their targets overlap.
    pub fn read(memory: &Memory, from: &Descriptor, spans: impl IntoIterator<Item = Span>) -> Result<Self> {
        let mut builder = Self::reads();
        builder.add(memory, from, spans)?;
        builder.build()
    }

    /// Copies spans of `memory` to a peer's loan. It fails if any lies outside either, or if their targets overlap.
    pub fn write(memory: &Memory, to: &Descriptor, spans: impl IntoIterator<Item = Span>) -> Result<Self> {
        let mut builder = Self::writes();
        builder.add(memory, to, spans)?;
        builder.build()
    }

    /// Begins a batch that fills many memories from many of one peer's loans, or that has [`Strided`] spans.
    pub fn reads() -> BatchBuilder {
        BatchBuilder::new(false)
    }

    /// The same for one that writes.
    pub fn writes() -> BatchBuilder {
        BatchBuilder::new(true)
    }

    /// Has each run end with a notification, which the peer gets once, after all the data. The run succeeds when the peer's
    /// library has it.
    pub fn notify(self, notification: &[u8]) -> Self {
        Self { notice: Some(Notice { bytes: notification.into(), is_confirmed: true }), ..self }
    }

    /// As [`notify`](Self::notify), but the run succeeds as soon as the notification is on its way, which saves a round
    /// trip. It then arrives unless the peer is lost.
    pub fn send(self, notification: &[u8]) -> Self {
        Self { notice: Some(Notice { bytes: notification.into(), is_confirmed: false }), ..self }
    }

    /// Has each run move nothing, and send no notification, until an event has happened, such as the end of the kernels that fill
    /// its source or still use its target. Later batches pass it meanwhile. It can have several.
    pub fn after(mut self, event: Arc<dyn gpu::Event>) -> Self {
        self.events.push(event);
        self
    }

    /// Gives each run a deadline, this long after its start. It then fails within another 0.1 s, unless this side's driver
    /// is still closing a connection, or its GPU is still copying.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The bytes that each run moves.
    pub fn bytes(&self) -> u64 {
        self.plan.as_ref().map_or(0, |plan| plan.layout.bytes)
    }

    /// Moves each plain span so many times, for tests that need a long batch in little memory.
    #[doc(hidden)]
    pub fn repeated(mut self, times: usize) -> Self {
        if let Some(plan) = self.plan.as_mut().map(Arc::make_mut) {
            let layout = Arc::make_mut(&mut plan.layout);
            for run in layout.runs.iter_mut().filter(|run| run.count == 1) {
                *run = Run { count: times.clamp(1, Self::MAX_SPANS), local_stride: 0, remote_stride: 0, ..*run };
            }
            layout.bytes = layout.runs.iter().map(Run::bytes).sum();
        }
        self
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans = self.plan.as_ref().map_or(0, |plan| plan.layout.runs.len());
        let mut fields = f.debug_struct("Batch");
        fields.field("spans", &spans).field("bytes", &self.bytes());
        fields.field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
