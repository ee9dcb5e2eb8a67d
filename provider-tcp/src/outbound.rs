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
/// The most frames that one offers.
const LISTED_FRAMES: usize = 256;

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
        let ends = (1..=offered.div_ceil(PIECE_LEN))
            .map(|pieces| header.len() + (pieces - 1) * MORE.len() + offered.min(pieces * PIECE_LEN));
        let begun = self.send_records(sink, &mut slices, ends);
        drop(slices);
        self.restore(earlier, begun);
        offered.min(begun.unwrap_or(0) * PIECE_LEN)
    }

    /// Offers what waits and whole frames in one call. Returns how many began to leave.
    ///
    /// # Safety
    ///
    /// Each payload is valid for reads, and has its frame's length, which is not 0.
    pub unsafe fn begin_list(&mut self, sink: &mut impl Sink, list: impl Iterator<Item = (Frame, *const u8)>) -> usize {
        let (mut rooms, earlier) = ([[0; LONG_LEN]; LISTED_FRAMES], std::mem::take(&mut self.buffer));
        let mut slices = Vec::with_capacity(2 * LISTED_FRAMES + 1);
        let (mut ends, mut end) = (SmallVec::<[usize; LISTED_FRAMES]>::new(), 0);
        slices.push(IoSlice::new(&earlier[self.sent..]));
        for ((frame, payload), room) in list.zip(&mut rooms) {
            // SAFETY: the caller's promise, and the bytes are only copied from.
            let payload = unsafe { slice::from_raw_parts(payload, frame.len as usize) };
            let mut header = Record::Frame(frame).encode(room);
            for piece in payload.chunks(PIECE_LEN) {
                slices.extend([header, piece].map(IoSlice::new));
                end += header.len() + piece.len();
                header = &MORE;
            }
            ends.push(end);
            if end >= DIRECT_PIECES * PIECE_LEN {
                break;
            }
        }
        let begun = self.send_records(sink, &mut slices, ends.into_iter());
        drop(slices);
        self.restore(earlier, begun);
        begun.unwrap_or(0)
    }

    /// Sends `slices`: what was waiting, which has been set aside, and then records that end at these offsets. Returns how
    /// many records began to leave, and keeps the rest of the last. If none did, it fails with the bytes that were sent.
    fn send_records(
        &mut self,
        sink: &mut impl Sink,
        mut slices: &mut [IoSlice<'_>],
        ends: impl Iterator<Item = usize>,
    ) -> Result<usize, usize> {
        let count = sink.send(slices);
        let fresh = count.checked_sub(slices[0].len()).filter(|fresh| *fresh > 0).ok_or(count)?;
        let (index, end) = ends.enumerate().find(|(_, end)| *end >= fresh).ok_or(count)?;
        (self.buffer, self.sent) = (Vec::with_capacity(end - fresh), 0);
        IoSlice::advance_slices(&mut slices, count);
        for slice in slices {
            self.buffer.extend_from_slice(&slice[..slice.len().min(end - fresh - self.buffer.len())]);
        }
        Ok(index + 1)
    }

    /// Puts back the buffer that was set aside, if nothing behind it began to leave.
    fn restore(&mut self, earlier: Vec<u8>, begun: Result<usize, usize>) {
        if let Err(count) = begun {
            self.buffer = earlier;
            self.count_sent(count);
        }
    }
}
