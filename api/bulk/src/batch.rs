//! Lists of ranges, checked and merged once so that they can be run many times.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dat_core::Access;

use super::memory::{Claim, Extent, Use};
use super::{Descriptor, Error, Memory, Result, overlap};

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

/// Reads or writes, ready to be [run](super::Peer::run) any number of times. Clones share the list.
///
/// Its spans move in any order, so none may write a byte that another writes or reads.
#[derive(Clone)]
#[must_use = "`Peer::run` runs it"]
pub struct Batch {
    /// Absent if it moves no byte.
    pub(super) plan: Option<Arc<Plan>>,
    pub(super) notification: Option<Arc<[u8]>>,
    pub(super) timeout: Option<Duration>,
}

#[derive(Clone)]
pub(super) struct Plan {
    pub memory: Memory,
    pub remote: Descriptor,
    pub is_write: bool,
    /// In the order of their local offsets, and none empty.
    pub spans: Vec<Span>,
    pub bytes: u64,
    extent: Extent,
}

impl Plan {
    pub fn claim(&self) -> Result<Claim> {
        self.memory.claim(if self.is_write { Use::Source } else { Use::Target }, self.extent.clone())
    }
}

fn check_span(index: usize, offset: usize, len: usize, (what, size): (&str, usize)) -> Result<()> {
    if offset.checked_add(len).is_some_and(|end| end <= size) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "span {index}, of {len} bytes at {offset}, lies outside the {size} bytes of {what}"
    )))
}

/// Sorts spans, and joins those that follow each other on both sides.
fn merge(spans: &mut Vec<Span>) {
    spans.sort_unstable_by_key(|span| span.local);
    spans.dedup_by(|next, last| {
        let follows = (last.local + last.len, last.remote + last.len) == (next.local, next.remote);
        last.len += if follows { next.len } else { 0 };
        follows
    });
}

impl Batch {
    /// The most spans in one batch.
    pub const MAX_SPANS: usize = 1 << 20;
    /// The most bytes in a notification.
    pub const MAX_NOTIFICATION: usize = 4096;

    pub(super) const EMPTY: Self = Self { plan: None, notification: None, timeout: None };

    /// Fills spans of `memory` from a peer's loan. It fails if any lies outside either, or if their targets overlap.
    pub fn read(memory: &Memory, from: &Descriptor, spans: impl IntoIterator<Item = Span>) -> Result<Self> {
        memory.check_writable()?;
        Self::new(memory, from, false, spans.into_iter())
    }

    /// Copies spans of `memory` to a peer's loan. It fails if any lies outside either, or if their targets overlap.
    pub fn write(memory: &Memory, to: &Descriptor, spans: impl IntoIterator<Item = Span>) -> Result<Self> {
        Self::new(memory, to, true, spans.into_iter())
    }

    fn new(memory: &Memory, remote: &Descriptor, is_write: bool, given: impl Iterator<Item = Span>) -> Result<Self> {
        let (right, purpose) =
            if is_write { (Access::REMOTE_WRITE, "writing") } else { (Access::REMOTE_READ, "reading") };
        if !remote.allows(right) {
            return Err(Error::invalid(format_args!("the peer's memory is not lent for {purpose}")));
        }
        let (mut spans, mut bytes) = (Vec::with_capacity(given.size_hint().0.min(Self::MAX_SPANS)), 0u64);
        for (index, span) in given.enumerate() {
            if index == Self::MAX_SPANS {
                return Err(Error::invalid(format_args!("a batch has at most {index} spans")));
            }
            check_span(index, span.local, span.len, ("this side's memory", memory.size()))?;
            check_span(index, span.remote, span.len, ("the peer's loan", remote.size()))?;
            bytes =
                bytes.checked_add(span.len as u64).ok_or_else(|| Error::invalid("the batch has 2⁶⁴ bytes or more"))?;
            spans.extend((span.len > 0).then_some(span));
        }
        merge(&mut spans);
        overlap::check(&spans, is_write, memory.address_of(remote).map(|loan| (memory.as_ptr().addr(), loan)))?;
        let extent = Extent::covering(spans.iter().map(|span| span.local..span.local + span.len));
        let plan =
            (bytes > 0).then(|| Plan { memory: memory.clone(), remote: *remote, is_write, spans, bytes, extent });
        Ok(Self { plan: plan.map(Arc::new), ..Self::EMPTY })
    }

    /// Has each run end with a notification, which the peer gets once, after all the data.
    pub fn notify(self, notification: &[u8]) -> Self {
        Self { notification: Some(notification.into()), ..self }
    }

    /// Gives each run a deadline, this long after its start. It then fails within another 0.1 s, unless this side's driver
    /// is still closing a connection or registering memory.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Moves each span up to so many times, for tests that need a long batch in little memory.
    #[doc(hidden)]
    pub fn repeated(mut self, times: usize) -> Self {
        if let Some(plan) = self.plan.as_mut().map(Arc::make_mut) {
            let times = times.clamp(1, Self::MAX_SPANS / plan.spans.len());
            plan.spans = plan.spans.iter().flat_map(|span| std::iter::repeat_n(*span, times)).collect();
            plan.bytes *= times as u64;
        }
        self
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (spans, bytes) = self.plan.as_ref().map_or((0, 0), |plan| (plan.spans.len(), plan.bytes));
        let mut fields = f.debug_struct("Batch");
        fields.field("spans", &spans).field("bytes", &bytes).field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

#[test]
fn only_neighbours_on_both_sides_merge_in_whatever_order_they_come() {
    let spans = |list: &[(usize, usize, usize)]| -> Vec<_> {
        list.iter().map(|&(local, remote, len)| Span { local, remote, len }).collect()
    };
    let mut list = spans(&[(8, 108, 4), (0, 100, 4), (12, 0, 4), (4, 104, 4), (17, 4, 1)]);
    merge(&mut list);
    assert_eq!(list, spans(&[(0, 100, 12), (12, 0, 4), (17, 4, 1)]));
}
