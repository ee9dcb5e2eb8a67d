//! Who has which bytes of one memory. This is what keeps slices apart from batches and loans.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::Memory;
use crate::batch::layout::Ranges;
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
    /// Those of a batch.
    parts: Option<Arc<Parts>>,
}

#[derive(Default)]
struct Parts {
    /// In order, and apart.
    plain: Vec<Range<usize>>,
    strided: Vec<Ranges>,
}

impl Extent {
    pub fn of(range: Range<usize>) -> Self {
        Self { range, parts: None }
    }

    /// The first of its bytes that lie in `range`, or some of them.
    fn within(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let plain = self.parts.as_ref().map_or(std::slice::from_ref(&self.range), |parts| &parts.plain);
        let part = plain.get(plain.partition_point(|part| part.end <= range.start));
        let common = part.map(|part| part.start.max(range.start)..part.end.min(range.end));
        let in_strided = || self.parts.as_ref()?.strided.iter().find_map(|ranges| ranges.within(range));
        common.filter(|common| !common.is_empty()).or_else(in_strided)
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
    /// The claims on a memory that is never a slice. They exclude nothing but its end, and so are only counted.
    counted: usize,
    is_closed: bool,
}

impl Claims {
    /// Refuses all later claims, unless something has any of the `len` bytes.
    pub fn close(&mut self, len: usize) -> Result<()> {
        if self.is_closed {
            return Err(Error::invalid("the memory has been unregistered"));
        }
        if self.counted > 0 {
            return Err(Error::new(ErrorKind::Busy, "the memory is lent, or a batch is using it"));
        }
        self.check(Use::SliceMut, &Extent::of(0..len))?;
        self.is_closed = true;
        Ok(())
    }

    pub fn reopen(&mut self) {
        self.is_closed = false;
    }

    fn check(&self, usage: Use, extent: &Extent) -> Result<()> {
        for other in usage.excludes() {
            if let Some(bytes) = self.find(*other, extent) {
                return Err(Error::new(ErrorKind::Busy, format_args!("bytes {bytes:?} {}", other.describe())));
            }
        }
        Ok(())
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

/// One use of some bytes, for whoever keeps their memory alive to give back.
pub(crate) struct Ticket {
    usage: Use,
    /// Absent if it is only counted.
    key: Option<(u32, usize, u64)>,
}

/// One use of some bytes. It keeps the memory alive.
pub(super) struct Claim {
    pub memory: Memory,
    ticket: Option<Ticket>,
}

impl Memory {
    /// The bytes of some runs, which come in the order of their starts and may overlap.
    pub(crate) fn extent(&self, runs: impl Iterator<Item = Ranges>) -> Extent {
        if !self.can_be_sliced() {
            return Extent::of(0..self.size());
        }
        let (mut parts, mut all) = (Parts::default(), None::<Range<usize>>);
        for ranges in runs {
            let hull = ranges.hull();
            all = Some(all.map_or(hull.clone(), |all| all.start..all.end.max(hull.end)));
            match parts.plain.last_mut() {
                _ if ranges.count > 1 && ranges.stride > ranges.len => parts.strided.push(ranges),
                Some(last) if hull.start <= last.end => last.end = last.end.max(hull.end),
                _ => parts.plain.push(hull),
            }
        }
        Extent { range: all.unwrap_or_default(), parts: Some(Arc::new(parts)) }
    }

    #[inline]
    pub(crate) fn take(&self, usage: Use, extent: &Extent) -> Result<Ticket> {
        let mut claims = self.0.claims.lock();
        if claims.is_closed {
            return Err(Error::invalid("the memory has been unregistered"));
        }
        if !self.can_be_sliced() {
            claims.counted += 1;
            return Ok(Ticket { usage, key: None });
        }
        claims.check(usage, extent)?;
        claims.last_number += 1;
        let key = (usize::BITS - extent.range.len().leading_zeros(), extent.range.start, claims.last_number);
        claims.held[usage as usize].insert(key, extent.clone());
        Ok(Ticket { usage, key: Some(key) })
    }

    #[inline]
    pub(crate) fn give_back(&self, ticket: Ticket) {
        let mut claims = self.0.claims.lock();
        match ticket.key {
            Some(key) => _ = claims.held[ticket.usage as usize].remove(&key),
            None => claims.counted -= 1,
        }
    }

    pub(super) fn claim(&self, usage: Use, range: Range<usize>) -> Result<Claim> {
        Ok(Claim { ticket: Some(self.take(usage, &Extent::of(range))?), memory: self.clone() })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            self.memory.give_back(ticket);
        }
    }
}
