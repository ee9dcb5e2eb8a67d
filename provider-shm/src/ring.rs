//! A ring with one writer and one reader, in cells of one cache line.
//!
//! A record starts on a cell. Its first word holds a stamp made from its position, and is written last, so the reader
//! polls the very line that brings it a small message. Payload follows the header, and may wrap around.
//!
//! | Word | Low half | High half |
//! |---|---|---|
//! | 0 | stamp | kind (8 bits; 0 continues a frame), whether it is lent (8), payload bytes in this record (16) |
//! | 1 | ack | length |
//! | 2 to 5, unless the kind is short | key, address, operand, swap | |

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use soft::{Frame, Glance, Kind, Spans};

use crate::segment::{CELL, CELLS, RING_BYTES, Ring, Segment};

const SHORT_HEADER: usize = 16;
const LONG_HEADER: usize = 48;
/// Small enough that the reader copies one record out while the writer copies the next in.
const MAX_RECORD_PAYLOAD: usize = 16 * 1024;
/// In cells: beyond those that the reader's own prefetching takes.
const PREFETCH_AHEAD: u64 = 8;
/// The reader reports its position this often, in cells.
const REPORT_EVERY: u64 = CELLS / 8;

/// The ring holds what no writer could have put there.
#[derive(Debug)]
pub struct Corrupt;

#[inline]
fn stamp(position: u64) -> u32 {
    position as u32 | 1 << 31
}

#[inline]
fn byte_at(position: u64) -> usize {
    (position % CELLS) as usize * CELL
}

#[inline]
fn cell(ring: &Ring, position: u64) -> &[AtomicU64; CELL / 8] {
    &ring.0.as_chunks().0[(position % CELLS) as usize]
}

/// The two stretches that `len` bytes at `at` occupy, where `len` is at most the ring's size.
#[inline]
fn stretches(ring: &Ring, at: usize, len: usize) -> (*mut u8, usize, *mut u8) {
    let (start, at) = (ring.0.as_ptr().cast::<u8>().cast_mut(), at % RING_BYTES);
    (start.wrapping_add(at), len.min(RING_BYTES - at), start)
}

#[derive(Default)]
pub struct Writer {
    /// In cells, ever.
    pub position: u64,
    /// The reader's position when it was last read.
    consumed: u64,
    /// Up to here, a cell may start with old payload that could pass for a stamp.
    stale_until: u64,
    pub corrupt: bool,
}

impl Writer {
    /// The cells that can be written, looking at the reader only if fewer than `wanted` are known to be. One is always
    /// kept back, to be cleared.
    #[inline]
    pub fn room(&mut self, segment: &Segment, wanted: u64) -> u64 {
        if CELLS - 1 - (self.position - self.consumed) < wanted {
            let consumed = segment.theirs().consumed.0.load(Acquire);
            if (self.consumed..=self.position).contains(&consumed) {
                self.consumed = consumed
            } else {
                self.corrupt = true
            }
        }
        CELLS - 1 - (self.position - self.consumed)
    }

    /// Writes one record with as much payload as fits, or with all of it or nothing if it is `lent`. With no frame, it
    /// continues the last.
    #[inline]
    pub fn write(&mut self, segment: &Segment, frame: Option<&Frame>, payload: Spans<'_>, lent: bool) -> Option<usize> {
        let long = frame.filter(|frame| !frame.kind.is_short());
        let header = if long.is_some() { LONG_HEADER } else { SHORT_HEADER };
        let wanted = payload.len().min(MAX_RECORD_PAYLOAD);
        let room = self.room(segment, (header + wanted).div_ceil(CELL) as u64) as usize * CELL;
        let len = wanted.min(room.checked_sub(header)?);
        if lent && len < payload.len() {
            return None;
        }
        let (ring, cells) = (segment.our_ring(), (header + len).div_ceil(CELL) as u64);
        let (first, first_len, second) = stretches(ring, byte_at(self.position) + header, len);
        // SAFETY: the two stretches lie in the ring and add up to `len`.
        unsafe {
            payload.first(first_len).copy_to(first);
            if first_len < len {
                payload.first(len).after(first_len).copy_to(second);
            }
        }
        let words = cell(ring, self.position);
        if let Some(frame) = long {
            let fields = [frame.key.into(), frame.address, frame.operand, frame.swap];
            words[2..6].iter().zip(fields).for_each(|(word, field)| word.store(field, Relaxed));
        }
        let (kind, ack, total) = frame.map_or((0, 0, 0), |frame| (frame.kind as u64, frame.ack, frame.len));
        self.publish(
            ring,
            cells,
            kind << 32 | u64::from(lent) << 40 | (len as u64) << 48,
            u64::from(ack) | u64::from(total) << 32,
        );
        Some(len)
    }

    /// Writes a whole send, unless it would wrap or there is no room.
    #[inline(always)]
    pub fn write_message(&mut self, segment: &Segment, ack: u32, payload: Spans<'_>) -> bool {
        let (ring, at, len) = (segment.our_ring(), byte_at(self.position) + SHORT_HEADER, payload.len());
        let cells = (SHORT_HEADER + len).div_ceil(CELL) as u64;
        if at + len > RING_BYTES || self.room(segment, cells) < cells {
            return false;
        }
        // SAFETY: the stretch ends inside the ring.
        unsafe { payload.copy_to(stretches(ring, at, len).0) };
        self.publish(ring, cells, (Kind::Send as u64) << 32 | (len as u64) << 48, u64::from(ack) | (len as u64) << 32);
        true
    }

    /// Finishes a record with its first two words, but for the stamp.
    #[inline(always)]
    fn publish(&mut self, ring: &Ring, cells: u64, first: u64, second: u64) {
        let next = self.position + cells;
        if next < self.stale_until {
            cell(ring, next)[0].store(0, Relaxed);
        }
        if cells > 1 {
            self.stale_until = next + CELLS;
        }
        let words = cell(ring, self.position);
        words[1].store(second, Relaxed);
        words[0].store(u64::from(stamp(self.position)) | first, Release);
        self.position = next;
        prefetch_for_writing(cell(ring, next + PREFETCH_AHEAD));
    }
}

/// Takes a cell back from the reader's cache early, so that the fence after a later record does not wait for that.
#[inline(always)]
fn prefetch_for_writing(cell: &[AtomicU64; CELL / 8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) cell, options(nostack, preserves_flags, readonly));
    }
    let _ = cell;
}

/// A record's header.
pub struct Record {
    /// Absent if it continues a frame.
    pub frame: Option<Frame>,
    pub lent: bool,
}

#[derive(Default)]
pub struct Reader {
    /// Of the next record, in cells.
    position: u64,
    reported: u64,
    /// Where the unread payload of the current record starts, and its length.
    at: usize,
    left: usize,
    /// Room has been reported that the writer may be waiting for.
    pub made_room: bool,
}

impl Reader {
    #[inline]
    pub fn unread(&self) -> usize {
        self.left
    }

    /// Shows the next record if it is a whole send or an acknowledgement. `Nothing` speaks only of the ring.
    #[inline(always)]
    pub fn glance(&self, segment: &Segment) -> Glance {
        let words = cell(segment.their_ring(), self.position);
        let first = words[0].load(Acquire);
        if first as u32 != stamp(self.position) {
            return if self.is_unwritten(first) { Glance::Nothing } else { Glance::Other };
        }
        let second = words[1].load(Relaxed);
        let (ack, len, at) = (second as u32, (second >> 32) as usize, byte_at(self.position) + SHORT_HEADER);
        if first >> 32 == Kind::Send as u64 | (len as u64) << 16 && len <= MAX_RECORD_PAYLOAD && at + len <= RING_BYTES
        {
            Glance::Message { ack, start: stretches(segment.their_ring(), at, len).0, len: len as u32 }
        } else if first >> 32 == Kind::Ack as u64 {
            Glance::Ack(ack)
        } else {
            Glance::Other
        }
    }

    /// Takes the record that `glance` has shown.
    #[inline(always)]
    pub fn pass_over(&mut self, segment: &Segment, len: usize) {
        self.position += (SHORT_HEADER + len).div_ceil(CELL) as u64;
        self.report(segment);
    }

    #[inline(always)]
    fn is_unwritten(&self, first: u64) -> bool {
        first as u32 == stamp(self.position.wrapping_sub(CELLS)) || first == 0
    }

    #[inline(always)]
    fn report(&mut self, segment: &Segment) {
        if self.position - self.reported >= REPORT_EVERY {
            segment.ours().consumed.0.store(self.position, Release);
            (self.reported, self.made_room) = (self.position, true);
        }
    }

    /// Takes the next record. The last one's payload has been used up.
    #[inline]
    pub fn next(&mut self, segment: &Segment) -> Result<Option<Record>, Corrupt> {
        let words = cell(segment.their_ring(), self.position);
        let first = words[0].load(Acquire);
        if first as u32 != stamp(self.position) {
            return if self.is_unwritten(first) { Ok(None) } else { Err(Corrupt) };
        }
        let (kind, lent, len) = ((first >> 32) as u8, (first >> 40) as u8 != 0, (first >> 48) as usize);
        let mut header = SHORT_HEADER;
        let mut frame = None;
        if kind != 0 {
            let second = words[1].load(Relaxed);
            let kind = Kind::from_number(kind).ok_or(Corrupt)?;
            let frame = frame.insert(Frame { ack: second as u32, ..Frame::new(kind, (second >> 32) as u32) });
            if !kind.is_short() {
                header = LONG_HEADER;
                frame.key = words[2].load(Relaxed) as u32;
                [frame.address, frame.operand, frame.swap] = [3, 4, 5].map(|index| words[index].load(Relaxed));
            }
        }
        if len > MAX_RECORD_PAYLOAD {
            return Err(Corrupt);
        }
        (self.at, self.left) = (byte_at(self.position) + header, len);
        self.position += (header + len).div_ceil(CELL) as u64;
        self.advance(segment, 0);
        Ok(Some(Record { frame, lent }))
    }

    /// Fills the start of `into` from the current record, and returns how much.
    #[inline]
    pub fn read(&mut self, segment: &Segment, into: Spans<'_>) -> usize {
        let len = into.len().min(self.left);
        let (first, first_len, second) = stretches(segment.their_ring(), self.at, len);
        // SAFETY: the two stretches lie in the ring and add up to `len`, and `into` was given to be filled.
        unsafe {
            into.first(first_len).copy_from(first);
            if first_len < len {
                into.first(len).after(first_len).copy_from(second);
            }
        }
        self.advance(segment, len)
    }

    /// Takes one word of the current record's payload.
    pub fn read_word(&mut self, segment: &Segment) -> Result<u64, Corrupt> {
        if self.left < 8 {
            return Err(Corrupt);
        }
        let word = segment.their_ring().0[self.at % RING_BYTES / 8].load(Relaxed);
        self.advance(segment, 8);
        Ok(word)
    }

    /// Passes over up to `len` bytes of the current record, and returns how many.
    #[inline]
    pub fn advance(&mut self, segment: &Segment, len: usize) -> usize {
        let len = len.min(self.left);
        (self.at, self.left) = (self.at + len, self.left - len);
        if self.left == 0 {
            self.report(segment);
        }
        len
    }
}
