//! From frames to a stream of bytes. It makes no system call of its own.
//!
//! A record that has begun to leave is always finished from the buffer, so a close frame can follow at any time without
//! another look at the consumer's memory.

use std::io::IoSlice;
use std::{ptr, slice};

use smallvec::SmallVec;
use soft::Frame;

use crate::wire::{LONG_LEN, MORE, PIECE_LEN, Record};

/// A payload up to this size is copied, so that it can share a system call.
const COPY_UP_TO: usize = 8 * 1024;
/// No more is copied once this much waits.
const BATCH_LEN: usize = 64 * 1024;
/// The most pieces that one direct write offers.
const DIRECT_PIECES: usize = 16;

/// Where bytes go.
pub trait Sink {
    /// Takes the start of `slices`, and returns how much.
    fn send(&mut self, slices: &[IoSlice<'_>]) -> usize;
}

#[derive(Default)]
pub struct Outbound {
    buffer: Vec<u8>,
    sent: usize,
    /// The bytes of the current payload that have not been taken.
    owed: usize,
}

impl Outbound {
    /// Starts with the unsent part of a handshake.
    pub fn new(buffer: Vec<u8>) -> Self {
        Self { buffer, ..Self::default() }
    }

    #[inline]
    fn waiting(&self) -> &[u8] {
        &self.buffer[self.sent..]
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Whether a record other than a close frame may be appended.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.owed == 0 && self.buffer.len() < BATCH_LEN
    }

    /// Frees the buffer, if nothing waits in it.
    pub fn shrink(&mut self) {
        if self.is_empty() {
            self.buffer = Vec::new();
        }
    }

    /// Adds a header to what waits.
    #[inline]
    pub fn append(&mut self, record: &Record) {
        self.buffer.extend_from_slice(record.encode(&mut [0; LONG_LEN]));
    }

    /// Offers what waits to the sink, and returns whether it took all.
    #[inline]
    pub fn push(&mut self, sink: &mut impl Sink) -> bool {
        if !self.is_empty() {
            let count = sink.send(&[IoSlice::new(self.waiting())]);
            self.count_sent(count);
        }
        self.is_empty()
    }

    #[inline]
    fn count_sent(&mut self, count: usize) {
        self.sent += count;
        if self.sent == self.buffer.len() {
            self.buffer.clear();
            self.sent = 0;
        }
    }

    /// Takes a header and the start of its payload, and returns how much payload, or `None` if it took nothing.
    ///
    /// # Safety
    ///
    /// Each part is valid for reads, and together they are the frame's payload.
    #[inline]
    pub unsafe fn begin(
        &mut self,
        sink: &mut impl Sink,
        frame: &Frame,
        parts: impl Iterator<Item = (*mut u8, usize)>,
    ) -> Option<usize> {
        let (record, len) = (Record::Frame(*frame), frame.payload_len() as usize);
        if len > COPY_UP_TO {
            // SAFETY: the caller's promise.
            let taken = unsafe { self.write_directly(sink, record.encode(&mut [0; LONG_LEN]), parts, len) };
            return (taken > 0).then(|| self.count_taken(len, taken));
        }
        if !self.has_room() && !self.push(sink) {
            return None;
        }
        self.append(&record);
        self.buffer.reserve(len);
        for (part, len) in parts {
            // SAFETY: the part is valid, and the room reserved above covers all the parts.
            unsafe {
                ptr::copy_nonoverlapping(part, self.buffer.as_mut_ptr().add(self.buffer.len()), len);
                self.buffer.set_len(self.buffer.len() + len);
            }
        }
        Some(len)
    }

    /// Takes more of a payload, and returns how much.
    ///
    /// # Safety
    ///
    /// Each part is valid for reads, and together they are the rest of the payload.
    pub unsafe fn resume(&mut self, sink: &mut impl Sink, parts: impl Iterator<Item = (*mut u8, usize)>) -> usize {
        // SAFETY: the caller's promise.
        let taken = unsafe { self.write_directly(sink, &MORE, parts, self.owed) };
        self.count_taken(self.owed, taken)
    }

    fn count_taken(&mut self, owed: usize, taken: usize) -> usize {
        self.owed = owed - taken;
        taken
    }

    /// Offers what waits and some pieces of payload in one call. Returns the length of the pieces that began to leave.
    ///
    /// # Safety
    ///
    /// Each part is valid for reads, and together they have `len` bytes.
    unsafe fn write_directly(
        &mut self,
        sink: &mut impl Sink,
        header: &[u8],
        parts: impl Iterator<Item = (*mut u8, usize)>,
        len: usize,
    ) -> usize {
        let offered = len.min(DIRECT_PIECES * PIECE_LEN);
        // The buffer is set aside, since the slices borrow it for as long as they live.
        let earlier = std::mem::take(&mut self.buffer);
        let waiting = &earlier[self.sent..];
        let mut slices = SmallVec::<[IoSlice<'_>; 2 * DIRECT_PIECES + 4]>::new();
        slices.extend([waiting, header].map(IoSlice::new));
        let mut planned = 0;
        for (mut part, mut left) in parts {
            while left > 0 && planned < offered {
                if planned > 0 && planned.is_multiple_of(PIECE_LEN) {
                    slices.push(IoSlice::new(&MORE));
                }
                let count = left.min(PIECE_LEN - planned % PIECE_LEN);
                // SAFETY: these bytes lie in the part, and are only copied from.
                slices.push(IoSlice::new(unsafe { slice::from_raw_parts(part, count) }));
                (part, left, planned) = (part.wrapping_add(count), left - count, planned + count);
            }
        }
        let count = sink.send(&slices);
        if count <= waiting.len() {
            drop(slices);
            self.buffer = earlier;
            self.count_sent(count);
            return 0;
        }

        let fresh = count - waiting.len();
        let pieces = (fresh + MORE.len()).saturating_sub(header.len()).div_ceil(MORE.len() + PIECE_LEN).max(1);
        let taken = offered.min(pieces * PIECE_LEN);
        let mut unsent = header.len() + (pieces - 1) * MORE.len() + taken - fresh;
        let (mut rest, mut tail) = (&mut slices[..], Vec::with_capacity(unsent));
        IoSlice::advance_slices(&mut rest, count);
        for slice in rest {
            let part = &slice[..slice.len().min(unsent)];
            tail.extend_from_slice(part);
            unsent -= part.len();
        }
        (self.buffer, self.sent) = (tail, 0);
        taken
    }
}
