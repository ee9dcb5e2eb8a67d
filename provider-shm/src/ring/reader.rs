//! The side that empties a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use soft::{Frame, Kind, STREAM_DEPTH, Spans};

use super::{Corrupt, EXTENDED, EXTENDED_HEADER, IN_FLIGHT_SHIFT, KIND_SHIFT, LEN_SHIFT, LINE, MAX_IN_FLIGHT};
use super::{MAX_RECORD_PAYLOAD, Position, RENDEZVOUS, RING_BYTES, STAMP_SHIFT, WORD, payload_of};
use crate::inline_slot::InlineReader;
use crate::segment::Segment;

/// The reader reports its position whenever it has taken this much more.
const REPORT_EVERY: u64 = RING_BYTES as u64 / 8;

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

    /// Takes the next record, or the inline slot's message if that comes first. The last payload has been used up.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Record>, Corrupt> {
        if self.position.bytes - self.reported >= REPORT_EVERY {
            self.segment.ours().consumed.0.store(self.position.bytes, Release);
            (self.reported, self.made_room) = (self.position.bytes, true);
        }
        let record = self.segment.their_ring().record(self.position.bytes);
        // This load comes first, so that an inline message that was written before the record is sure to be seen.
        let first = record[0].load(Acquire);
        // A record that spills into the next line then costs one wait for both lines, not one for each.
        std::hint::black_box(record[LINE / WORD].load(Relaxed));
        if let Some((ack, start, len)) = self.inline.take(&self.segment, self.position.records)? {
            (self.at, self.left, self.has_caught_up) = (start, len as usize, false);
            return Ok(Some(Record { frame: Some(Frame { ack, ..Frame::new(Kind::Send, len) }), rendezvous: false }));
        }
        if first == 0 {
            return Ok(None);
        }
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
        (self.at, self.left) = (payload_of(record, header), len);
        self.position = self.position.after(header, len);
        // A later look would find the next record written whenever the reader is in step with the writer.
        self.has_caught_up = first >> IN_FLIGHT_SHIFT & MAX_IN_FLIGHT >= STREAM_DEPTH.into()
            && self.segment.their_ring().record(self.position.bytes)[0].load(Relaxed) == 0;
        Ok(Some(Record { frame, rendezvous: first & RENDEZVOUS != 0 }))
    }

    /// Fills the start of `into` from the current record, and returns how much.
    #[inline(always)]
    pub fn read(&mut self, into: Spans<'_>) -> usize {
        let into = into.first(self.left);
        // SAFETY: the segment has `left` bytes at `at`, and `into` was given to be filled.
        unsafe { into.copy_from(self.at) };
        self.skip(into.len())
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
