//! The side that empties a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use soft::{Arrival, Frame, Kind, STREAM_DEPTH, Spans};

use super::{Corrupt, EXTENDED, EXTENDED_HEADER, IN_FLIGHT_SHIFT, KIND_SHIFT, LEN_SHIFT, LINE, MAX_IN_FLIGHT};
use super::{MAX_RECORD_PAYLOAD, Position, RENDEZVOUS, RING_BYTES, STAMP_SHIFT, WORD};
use crate::atomic::AtomicU64;
use crate::inline_slot::InlineReader;
use crate::segment::Segment;

/// The reader reports its position whenever it has taken this much more.
const REPORT_EVERY: u64 = RING_BYTES as u64 / 8;

#[inline(always)]
fn prefetch(word: &AtomicU64) {
    // SAFETY: a prefetch changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch(std::ptr::from_ref(word).cast(), std::arch::x86_64::_MM_HINT_T0);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
    }
}

/// A record's header.
#[derive(Clone, Copy)]
pub struct Record {
    /// Absent if it continues a frame.
    pub frame: Option<Frame>,
    pub rendezvous: bool,
}

pub struct Reader {
    /// Of the next record.
    position: Position,
    reported: u64,
    inline: InlineReader,
    /// Where the unread payload of the current record starts in the segment, and its length.
    at: *const u8,
    left: usize,
    /// Room has been reported that the writer may be waiting for.
    pub made_room: bool,
    /// The last record was a streamed one with none behind it.
    pub has_caught_up: bool,

    segment: Segment,
}

// SAFETY: the pointer leads into the segment, which belongs to no thread.
unsafe impl Send for Reader {}

impl Reader {
    pub fn new(segment: &Segment) -> Self {
        let (position, inline) = Default::default();
        Self {
            position,
            reported: 0,
            inline,
            at: std::ptr::dangling(),
            left: 0,
            made_room: false,
            has_caught_up: false,
            segment: segment.clone(),
        }
    }

    #[inline(always)]
    pub fn unread(&self) -> usize {
        self.left
    }

    /// The bytes of the ring that have been taken, ever.
    pub fn position(&self) -> u64 {
        self.position.bytes
    }

    /// Takes the next record if it is a whole send, or the inline slot's message if that comes first. The last payload has
    /// been used up.
    #[inline(always)]
    pub fn next_send(&mut self) -> Arrival {
        /// All that makes a record a short send, of less than [`MAX_RECORD_PAYLOAD`].
        const FORM: u64 =
            0xf << STAMP_SHIFT | (MAX_RECORD_PAYLOAD as u64) << LEN_SHIFT | RENDEZVOUS | EXTENDED | 0xf << KIND_SHIFT;
        let (record, first) = self.peek();
        match self.inline.take(&self.segment, self.position.records) {
            Ok(Some((ack, start, len))) => {
                (self.at, self.left, self.has_caught_up) = (start, len as usize, false);
                Arrival::Send { ack, len, in_flight: 0 }
            }
            Ok(None) if first == 0 => Arrival::Nothing,
            Ok(None) if first & FORM == self.position.stamp() << STAMP_SHIFT | (Kind::Send as u64) << KIND_SHIFT => {
                let (len, in_flight) =
                    ((first >> LEN_SHIFT) as usize % MAX_RECORD_PAYLOAD, first >> IN_FLIGHT_SHIFT & MAX_IN_FLIGHT);
                self.enter(record, WORD, len, in_flight);
                Arrival::Send { ack: first as u32, len: len as u32, in_flight: in_flight as u32 }
            }
            _ => Arrival::Unknown,
        }
    }

    /// Asks for the lines that the next look will read.
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch(&self.segment.their_ring().record(self.position.bytes)[0]);
        prefetch(&self.segment.their_inline_slot()[0]);
    }

    /// The next record's start and its header. This comes before a look at the inline slot, so that a message that was
    /// written there before the record is sure to be seen.
    #[inline(always)]
    fn peek(&self) -> (*const AtomicU64, u64) {
        let record = self.segment.their_ring().record(self.position.bytes);
        let first = record[0].load(Acquire);
        // A record that spills into the next line then costs one wait for both lines, not one for each.
        prefetch(&record[LINE / WORD]);
        (record.as_ptr(), first)
    }

    /// Moves past a record whose header has been checked, and makes its payload the current one.
    #[inline(always)]
    fn enter(&mut self, record: *const AtomicU64, header: usize, len: usize, in_flight: u64) {
        let lead = self.position.lead(header, len);
        (self.at, self.left) = (record.cast::<u8>().wrapping_add(lead), len);
        self.position = self.position.after(lead, len);
        // A later look would find the next record written whenever the reader is in step with the writer.
        self.has_caught_up = in_flight >= STREAM_DEPTH.into()
            && self.segment.their_ring().record(self.position.bytes)[0].load(Relaxed) == 0;
    }

    /// Tells the writer of the room that has been made, if that is enough to be worth it. The last payload has been used up.
    #[inline(always)]
    pub fn report(&mut self) {
        if self.position.bytes - self.reported >= REPORT_EVERY {
            self.segment.ours().consumed.0.store(self.position.bytes, Release);
            (self.reported, self.made_room) = (self.position.bytes, true);
        }
    }

    /// Takes the next record of any kind, or the inline slot's message if that comes first.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Record>, Corrupt> {
        self.report();
        let (_, first) = self.peek();
        if let Some((ack, start, len)) = self.inline.take(&self.segment, self.position.records)? {
            (self.at, self.left, self.has_caught_up) = (start, len as usize, false);
            return Ok(Some(Record { frame: Some(Frame { ack, ..Frame::new(Kind::Send, len) }), rendezvous: false }));
        }
        if first == 0 {
            return Ok(None);
        }
        let record = self.segment.their_ring().record(self.position.bytes);
        let (kind, len) = ((first >> KIND_SHIFT) as u8 % 16, (first >> LEN_SHIFT) as usize % (1 << 15));
        if first >> STAMP_SHIFT != self.position.stamp() || len > MAX_RECORD_PAYLOAD {
            return Err(Corrupt);
        }
        let (mut header, mut frame) = (WORD, None);
        if kind != 0 {
            let (kind, operand) = (Kind::from_number(kind).ok_or(Corrupt)?, first >> IN_FLIGHT_SHIFT & MAX_IN_FLIGHT);
            let frame = frame.insert(Frame { ack: first as u32, operand, ..Frame::new(kind, len as u32) });
            if first & EXTENDED != 0 {
                let [sizes, address, operand, swap] = [1, 2, 3, 4].map(|index| record[index].load(Relaxed));
                *frame = Frame { len: sizes as u32, key: (sizes >> 32) as u32, address, operand, swap, ..*frame };
                header = EXTENDED_HEADER;
            }
        }
        let is_write = |frame: &Frame| matches!(frame.kind, Kind::Write | Kind::WriteImmediate);
        let in_flight = frame.filter(is_write).map_or(first >> IN_FLIGHT_SHIFT & MAX_IN_FLIGHT, |write| write.swap);
        self.enter(record.as_ptr(), header, len, in_flight);
        Ok(Some(Record { frame, rendezvous: first & RENDEZVOUS != 0 }))
    }

    /// Fills the start of `into` from the current record, and returns how much.
    #[inline(always)]
    pub fn read(&mut self, into: Spans<'_>) -> usize {
        let into = into.first(self.left);
        let (from, len) = (self.at, self.skip(into.len()));
        // SAFETY: the segment has that many bytes at `from`, and `into` was given to be filled.
        unsafe { into.copy_from(from) };
        len
    }

    /// Takes one word of the current record's payload.
    pub fn read_word(&mut self) -> Result<u64, Corrupt> {
        let mut word = [0; WORD];
        let len = Spans::with_bytes(&mut word, |into| self.read(into));
        if len == WORD { Ok(u64::from_ne_bytes(word)) } else { Err(Corrupt) }
    }

    /// Consumes up to `len` bytes of the current record, and returns how many.
    #[inline(always)]
    pub fn skip(&mut self, len: usize) -> usize {
        let len = len.min(self.left);
        (self.at, self.left) = (self.at.wrapping_add(len), self.left - len);
        len
    }
}
