//! From pairs of descriptors to one batch.

use std::collections::BTreeMap;
use std::sync::Arc;

use udapl::bulk::{Batch, BatchBuilder, Descriptor, Span};

use super::error::{Result, Status};
use super::list::List;
use super::regions::Region;

#[derive(Clone, Copy)]
struct Piece<'a> {
    region: &'a Arc<Region>,
    loan: &'a Descriptor,
    span: Span,
    /// The address that it writes to, on either side.
    target: usize,
}

impl Piece<'_> {
    #[inline]
    fn has_regions_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.region, other.region) && self.loan == other.loan
    }

    /// Those of its bytes that go to `start..end`.
    fn part(&self, start: usize, end: usize) -> Self {
        let skipped = start - self.target;
        let span = Span { local: self.span.local + skipped, remote: self.span.remote + skipped, len: end - start };
        Self { span, target: start, ..*self }
    }
}

pub struct Built {
    pub batch: Batch,
    /// The addresses of the [`Region`]s that it uses on this side.
    pub regions: Vec<usize>,
    /// Its pairs of descriptors, once neighbours have been joined.
    pub spans: usize,
}

pub fn build(
    is_write: bool,
    (local, remote): (&List<Arc<Region>>, &List<Descriptor>),
    indices: impl ExactSizeIterator<Item = (usize, usize)>,
) -> Result<Built> {
    let (mut pieces, mut local_place, mut remote_place) = (Vec::<Piece<'_>>::with_capacity(indices.len()), 0, 0);
    for (pair, (local_index, remote_index)) in indices.enumerate() {
        let outside = |side, index: usize, count| {
            let index = index as isize;
            Status::InvalidParam
                .because(format_args!("pair {pair} has index {index}, and the {side} list {count} entries"))
        };
        let ours =
            local.get(local_index, &mut local_place).ok_or_else(|| outside("local", local_index, local.count))?;
        let theirs =
            remote.get(remote_index, &mut remote_place).ok_or_else(|| outside("remote", remote_index, remote.count))?;
        if ours.len != theirs.len {
            let why = format!("pair {pair} has {} local bytes and {} remote ones", ours.len, theirs.len);
            return Err(Status::InvalidParam.because(why));
        }
        let span = Span { local: ours.offset, remote: theirs.offset, len: ours.len };
        let target = if is_write { theirs.address } else { ours.address };
        let piece = Piece { region: ours.region, loan: theirs.region, span, target };
        let is_followed = |Span { local, remote, len }: Span| (local + len, remote + len) == (span.local, span.remote);
        match pieces.last_mut() {
            Some(last) if is_followed(last.span) && last.has_regions_of(&piece) => last.span.len += span.len,
            _ => pieces.push(piece),
        }
    }
    let batch = match gather(is_write, &pieces)?.build() {
        Ok(batch) => batch,
        Err(_) => gather(is_write, &without_overwritten(&pieces))?.build()?,
    };
    let mut regions: Vec<_> = pieces.iter().map(|piece| Arc::as_ptr(piece.region).addr()).collect();
    regions.dedup();
    Ok(Built { batch, regions, spans: pieces.len() })
}

fn gather(is_write: bool, pieces: &[Piece<'_>]) -> Result<BatchBuilder> {
    let mut builder = if is_write { Batch::writes() } else { Batch::reads() };
    for alike in pieces.chunk_by(Piece::has_regions_of) {
        builder.add(&alike[0].region.memory, alike[0].loan, alike.iter().map(|piece| piece.span))?;
    }
    Ok(builder)
}

/// NIXL lets a transfer write a byte twice, as when a padding page is named often, and a batch does not. This leaves what a copy
/// in the order of the list would.
fn without_overwritten<'a>(pieces: &[Piece<'a>]) -> Vec<Piece<'a>> {
    // The starts of the ranges that later pieces write, by their ends. They lie apart.
    let (mut written, mut kept) = (BTreeMap::<usize, usize>::new(), Vec::new());
    for piece in pieces.iter().rev().filter(|piece| piece.span.len > 0) {
        let end = piece.target + piece.span.len;
        let (mut next, mut joined) = (piece.target, piece.target..end);
        while let Some((&later_end, &later_start)) = written.range(piece.target + 1..).next().filter(|it| *it.1 < end) {
            if next < later_start {
                kept.push(piece.part(next, later_start));
            }
            next = later_end;
            joined = joined.start.min(later_start)..joined.end.max(later_end);
            written.remove(&later_end);
        }
        if next < end {
            kept.push(piece.part(next, end));
        }
        written.insert(joined.end, joined.start);
    }
    kept
}
