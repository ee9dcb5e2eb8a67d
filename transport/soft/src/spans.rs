//! A stretch of bytes that is scattered over segments.

use std::ptr;

use dat_core::raw::Segment;

/// Memory whose keys have been checked. It stays valid for the call that it is passed to, and may be written only by
/// calls that fill it.
#[derive(Clone, Copy, Debug)]
pub struct Spans<'a> {
    /// What is left of the current segment. Nearly all work lies within one, and never looks at the rest.
    start: *mut u8,
    contiguous: usize,
    rest: &'a [Segment],
    len: usize,
}

impl<'a> Spans<'a> {
    pub(crate) const EMPTY: Spans<'static> = Spans { start: ptr::dangling_mut(), contiguous: 0, rest: &[], len: 0 };

    /// The first `len` bytes of the segments.
    ///
    /// # Safety
    ///
    /// Those bytes are valid while this value is used.
    #[inline]
    pub(crate) unsafe fn new(segments: &'a [Segment], len: u32) -> Self {
        Self { rest: segments, len: len as usize, ..Spans::EMPTY }.next_segment()
    }

    /// The first `len` bytes of one segment, which has at least that many.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub(crate) unsafe fn of(segment: &Segment, len: u32) -> Self {
        let (start, len) = (ptr::with_exposed_provenance_mut(segment.address as usize), len as usize);
        Self { start, contiguous: len, rest: &[], len }
    }

    /// The address of the first byte, if the rest follow it.
    #[inline(always)]
    pub fn address(&self) -> Option<u64> {
        (self.len <= self.contiguous).then_some(self.start.addr() as u64)
    }

    #[inline]
    fn next_segment(self) -> Self {
        let Some((first, rest)) = self.rest.split_first() else { return Spans::EMPTY };
        let start = ptr::with_exposed_provenance_mut(first.address as usize);
        Self { start, contiguous: first.len as usize, rest, len: self.len }
    }

    /// Passes the bytes of a link's own words, to be read.
    pub fn with_words<T>(words: &[u64], read: impl FnOnce(Spans<'_>) -> T) -> T {
        let segments = keyless(words.as_ptr().cast(), size_of_val(words));
        // SAFETY: the segment is `words`, which is borrowed for the whole call.
        read(unsafe { Spans::new(&segments, segments[0].len) })
    }

    /// Passes bytes of a link's own, fewer than 4 GiB, to be filled.
    pub fn with_bytes<T>(bytes: &mut [u8], fill: impl FnOnce(Spans<'_>) -> T) -> T {
        let segments = keyless(bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the segment lies in `bytes`, which is borrowed for the whole call.
        fill(unsafe { Spans::new(&segments, segments[0].len) })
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
    pub fn after(mut self, count: usize) -> Self {
        let mut count = self.len.min(count);
        while count > self.contiguous && self.len > 0 {
            (count, self.len) = (count - self.contiguous, self.len - self.contiguous);
            self = self.next_segment();
        }
        let count = count.min(self.len);
        Self {
            start: self.start.wrapping_add(count),
            contiguous: self.contiguous - count,
            len: self.len - count,
            ..self
        }
    }

    /// Its contiguous pieces, none of them empty.
    #[inline]
    pub fn pieces(mut self) -> impl Iterator<Item = (*mut u8, usize)> + Clone + 'a {
        std::iter::from_fn(move || {
            while self.contiguous == 0 && self.len > 0 {
                self = self.next_segment();
            }
            let piece = (self.start, self.contiguous.min(self.len));
            (self.contiguous, self.len) = (0, self.len - piece.1);
            (piece.1 > 0).then_some(piece)
        })
    }

    /// Visits each piece with the number of bytes before it.
    #[inline(always)]
    fn each_piece(self, mut visit: impl FnMut(*mut u8, usize, usize)) {
        if self.len > self.contiguous {
            // A copy that is made here keeps the other branch from putting this value in memory.
            Self::each_of_many(Self { len: self.len, ..self }, visit);
        } else {
            visit(self.start, self.len, 0);
        }
    }

    #[inline(never)]
    fn each_of_many(self, mut visit: impl FnMut(*mut u8, usize, usize)) {
        self.pieces().fold(0, |before, (start, len)| {
            visit(start, len, before);
            before + len
        });
    }

    /// Copies all the bytes out.
    ///
    /// # Safety
    ///
    /// `to` is valid for that many writes.
    #[inline(always)]
    pub unsafe fn copy_to(self, to: *mut u8) {
        // SAFETY: the piece is valid by this type's promise, and `to` by the caller's.
        self.each_piece(move |piece, len, before| unsafe { copy(piece, to.add(before), len) });
    }

    /// Fills all the bytes.
    ///
    /// # Safety
    ///
    /// `from` is valid for that many reads, and these spans were given to be filled.
    #[inline(always)]
    pub unsafe fn copy_from(self, from: *const u8) {
        // SAFETY: the piece is valid by this type's promise, and `from` by the caller's.
        self.each_piece(move |piece, len, before| unsafe { copy(from.add(before), piece, len) });
    }

    /// The last `N` bytes, followed by zeros if there are fewer.
    #[inline(always)]
    pub fn last<const N: usize>(self) -> [u8; N] {
        if (N..=self.contiguous).contains(&self.len) {
            // SAFETY: those bytes lie in the current segment.
            return unsafe { self.start.add(self.len - N).cast::<[u8; N]>().read() };
        }
        let mut last = [0; N];
        // SAFETY: at most `N` bytes are left to copy.
        unsafe { self.after(self.len.saturating_sub(N)).copy_to(last.as_mut_ptr()) };
        last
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

/// As [`ptr::copy`], but the smallest messages are spared the call.
///
/// # Safety
///
/// Both are valid for `len` bytes.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each of the two words lies within `len` bytes.
    unsafe {
        if (8..=16).contains(&len) {
            let [head, tail] = [0, len - 8].map(|at| from.add(at).cast::<u64>().read_unaligned());
            to.add(len - 8).cast::<u64>().write_unaligned(tail);
            to.cast::<u64>().write_unaligned(head);
        } else if len > 0 {
            ptr::copy(from, to, len);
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
