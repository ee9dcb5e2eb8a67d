//! Who has which bytes of one memory. This is what keeps slices apart from batches and loans.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::Memory;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Slice,
    SliceMut,
    /// A batch, a peer or a copy reads it.
    Source,
    /// A batch, a peer or a copy writes to it.
    Target,
}

impl Use {
    fn excludes(self) -> &'static [Self] {
        match self {
            Self::Slice => &[Self::SliceMut, Self::Target],
            Self::SliceMut => &[Self::Slice, Self::SliceMut, Self::Source, Self::Target],
            Self::Source => &[Self::SliceMut],
            Self::Target => &[Self::Slice, Self::SliceMut],
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Slice => "are held as a slice",
            Self::SliceMut => "are held as a mutable slice",
            Self::Source => "are lent for reading, or are being sent",
            Self::Target => "are lent for writing, or are being filled",
        }
    }
}

/// Some bytes of a memory.
#[derive(Clone)]
pub(crate) struct Extent {
    range: Range<usize>,
    /// Those of a batch: the parts of that range, in order and apart.
    parts: Option<Arc<Vec<Range<usize>>>>,
}

impl Extent {
    pub fn of(range: Range<usize>) -> Self {
        Self { range, parts: None }
    }

    /// The ranges come in the order of their starts, and may overlap.
    pub fn covering(ranges: impl Iterator<Item = Range<usize>>) -> Self {
        let mut parts: Vec<Range<usize>> = Vec::new();
        for range in ranges {
            match parts.last_mut() {
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => parts.push(range),
            }
        }
        let range = parts.first().zip(parts.last()).map_or(0..0, |(first, last)| first.start..last.end);
        Self { range, parts: Some(Arc::new(parts)) }
    }

    /// The first of its bytes that lie in `range`.
    fn within(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let parts = self.parts.as_deref().map_or(std::slice::from_ref(&self.range), Vec::as_slice);
        let part = parts.get(parts.partition_point(|part| part.end <= range.start))?;
        Some(part.start.max(range.start)..part.end.min(range.end)).filter(|common| !common.is_empty())
    }

    /// One of the two has no parts.
    fn overlap(&self, other: &Self) -> Option<Range<usize>> {
        if self.parts.is_some() { self.within(&other.range) } else { other.within(&self.range) }
    }
}

#[derive(Default)]
pub(super) struct Claims {
    /// For each use, by the order of magnitude of their length, then their start, then their number. So a search looks
    /// only at those which start near enough to overlap.
    held: [BTreeMap<(u32, usize, u64), Extent>; 4],
    last_number: u64,
    is_closed: bool,
}

impl Claims {
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    fn find(&self, usage: Use, wanted: &Extent) -> Option<Range<usize>> {
        let (held, mut next) = (&self.held[usage as usize], 0);
        while let Some((&(order, ..), _)) = held.range((next, 0, 0)..).next() {
            let earliest = wanted.range.start.saturating_sub(1usize.checked_shl(order).unwrap_or(usize::MAX));
            let mut near = held.range((order, earliest, 0)..(order, wanted.range.end, 0));
            if let Some(common) = near.find_map(|(_, extent)| extent.overlap(wanted)) {
                return Some(common);
            }
            next = order + 1;
        }
        None
    }
}

/// One use of some bytes. It keeps the memory alive.
pub(crate) struct Claim {
    pub memory: Memory,
    usage: Use,
    key: (u32, usize, u64),
}

impl Memory {
    pub(crate) fn claim(&self, usage: Use, extent: Extent) -> Result<Claim> {
        let mut claims = self.0.claims.lock();
        if claims.is_closed {
            return Err(Error::invalid("the memory has been unregistered"));
        }
        for other in usage.excludes() {
            if let Some(bytes) = claims.find(*other, &extent) {
                return Err(Error::new(ErrorKind::Busy, format_args!("bytes {bytes:?} {}", other.describe())));
            }
        }
        claims.last_number += 1;
        let key = (usize::BITS - extent.range.len().leading_zeros(), extent.range.start, claims.last_number);
        claims.held[usage as usize].insert(key, extent);
        Ok(Claim { memory: self.clone(), usage, key })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.memory.0.claims.lock().held[self.usage as usize].remove(&self.key);
    }
}
