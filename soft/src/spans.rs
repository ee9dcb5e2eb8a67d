//! A stretch of bytes that is scattered over segments.

use std::ptr;

use dat_core::raw::Segment;

/// Memory whose keys have been checked. It stays valid for the call that it is passed to, and may be written only by
/// calls that fill it.
#[derive(Clone, Copy, Debug)]
pub struct Spans<'a> {
    segments: &'a [Segment],
    skip: usize,
    len: usize,
}

impl<'a> Spans<'a> {
    pub(crate) const EMPTY: Spans<'static> = Spans { segments: &[], skip: 0, len: 0 };

    /// The first `len` bytes of the segments.
    ///
    /// # Safety
    ///
    /// Those bytes are valid while this value is used.
    #[inline]
    pub(crate) unsafe fn new(segments: &'a [Segment], len: u32) -> Self {
        Self { segments, skip: 0, len: len as usize }
    }

    /// Lends the bytes of a link's own words, to be read.
    pub fn with_words<T>(words: &[u64], read: impl FnOnce(Spans<'_>) -> T) -> T {
        let segments = keyless(words.as_ptr().cast(), size_of_val(words));
        read(Spans { segments: &segments, skip: 0, len: segments[0].len as usize })
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline]
    #[must_use]
    pub fn first(self, count: usize) -> Self {
        Self { len: self.len.min(count), ..self }
    }

    /// What follows the first `count` bytes.
    #[inline]
    #[must_use]
    pub fn after(self, count: usize) -> Self {
        let count = self.len.min(count);
        Self { segments: self.segments, skip: self.skip + count, len: self.len - count }
    }

    /// Its contiguous pieces, none of them empty.
    #[inline]
    pub fn pieces(self) -> impl Iterator<Item = (*mut u8, usize)> + Clone + 'a {
        let (mut skip, mut left) = (self.skip, self.len);
        self.segments.iter().filter_map(move |segment| {
            let skipped = skip.min(segment.len as usize);
            let len = (segment.len as usize - skipped).min(left);
            (skip, left) = (skip - skipped, left - len);
            (len > 0).then(|| (ptr::with_exposed_provenance_mut(segment.address as usize + skipped), len))
        })
    }

    /// Copies all the bytes out.
    ///
    /// # Safety
    ///
    /// `to` is valid for that many writes.
    #[inline]
    pub unsafe fn copy_to(self, mut to: *mut u8) {
        for (piece, len) in self.pieces() {
            // SAFETY: the piece is valid by this type's promise, and `to` by the caller's.
            unsafe {
                ptr::copy(piece, to, len);
                to = to.add(len);
            }
        }
    }

    /// Fills all the bytes.
    ///
    /// # Safety
    ///
    /// `from` is valid for that many reads, and these spans were given to be filled.
    #[inline]
    pub unsafe fn copy_from(self, mut from: *const u8) {
        for (piece, len) in self.pieces() {
            // SAFETY: the piece is valid by this type's promise, and `from` by the caller's.
            unsafe {
                ptr::copy(from, piece, len);
                from = from.add(len);
            }
        }
    }

    /// Appends all the bytes to a vector.
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        for (piece, len) in self.pieces() {
            // SAFETY: the piece is valid, and the vector has room for it and is initialised up to its new length.
            unsafe {
                ptr::copy_nonoverlapping(piece, bytes.as_mut_ptr().add(bytes.len()), len);
                bytes.set_len(bytes.len() + len);
            }
        }
    }
}

/// A segment for memory of the library's own, which needs no key.
pub(crate) fn keyless(start: *const u8, len: usize) -> [Segment; 1] {
    [Segment { address: start.expose_provenance() as u64, len: len as u32, key: 0 }]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stretch_of_scattered_bytes_is_found() {
        let bytes: Vec<u8> = (0..20).collect();
        let segments = [0..3, 3..3, 3..4, 4..20].map(|range| keyless(bytes[range.clone()].as_ptr(), range.len())[0]);
        // SAFETY: the segments cover `bytes`.
        let all = unsafe { Spans::new(&segments, 18) };
        for start in 0..=20 {
            for count in 0..=20 {
                let mut found = Vec::new();
                all.after(start).first(count).append_to(&mut found);
                assert_eq!(found, bytes[start.min(18)..(start + count).min(18)]);
            }
        }
    }
}
