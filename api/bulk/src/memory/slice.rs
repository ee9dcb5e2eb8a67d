//! Plain slices of registered memory.

use std::fmt;
use std::ops::{Deref, DerefMut, Range, RangeBounds};

use super::{Claim, Memory, Source, Use};
use crate::{Error, Result};

/// Bytes that nothing writes to while this lives.
pub struct Slice {
    claim: Claim,
    range: Range<usize>,
}

/// Bytes that nothing else reads or writes while this lives.
pub struct SliceMut(Slice);

impl Memory {
    /// Gives a range as a slice, unless something may write to any of it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice> {
        self.hold(Use::Slice, self.range(range)?)
    }

    /// Gives a range as a mutable slice, unless something has any of it.
    pub fn slice_mut(&self, range: impl RangeBounds<usize>) -> Result<SliceMut> {
        self.check_writable()?;
        self.hold(Use::SliceMut, self.range(range)?).map(SliceMut)
    }

    fn hold(&self, usage: Use, range: Range<usize>) -> Result<Slice> {
        // A forked child sees its parent's writes to shareable pages.
        self.0.agent.check_process()?;
        let what = match self.0.source {
            Source::Private | Source::Shareable => {
                return Ok(Slice { claim: self.claim(usage, range.clone())?, range });
            }
            Source::File => "a mapped file is never given as a slice; copy the bytes, or use the file",
            Source::Foreign => "memory from `register_raw` is never given as a slice; copy the bytes",
            Source::Gpu(_) => "a GPU's memory is never given as a slice; copy the bytes",
        };
        Err(Error::invalid(what))
    }
}

impl Slice {
    fn bytes(&self) -> *mut [u8] {
        let start = self.claim.memory.as_ptr().wrapping_add(self.range.start);
        // An empty claim does not keep the memory from being unregistered.
        let start = if self.range.is_empty() { std::ptr::dangling_mut() } else { start };
        std::ptr::slice_from_raw_parts_mut(start, self.range.len())
    }
}

impl Deref for Slice {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the claim keeps these bytes alive, and keeps every writer away.
        unsafe { &*self.bytes() }
    }
}

impl Deref for SliceMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for SliceMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the claim keeps these bytes alive and everything else away, and the memory is writable.
        unsafe { &mut *self.0.bytes() }
    }
}

impl fmt::Debug for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Slice").field(&self.range).finish()
    }
}

impl fmt::Debug for SliceMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SliceMut").field(&self.0.range).finish()
    }
}
