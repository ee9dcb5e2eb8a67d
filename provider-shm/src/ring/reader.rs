//! The side that empties the rings.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use soft::{Frame, Kind, Spans};

use super::{Corrupt, LONG_HEADER, MAX_RECORD_PAYLOAD, Place, Position, SHORT_HEADER, SLOT_PAYLOAD, Slot};
use super::{IN_FLIGHT_SHIFT, MAX_IN_FLIGHT, cells_for, description, slot, stamp};
use crate::loan::LOAN_WORDS;
use crate::segment::{CELL, CELLS, SLOTS, Segment};

/// The reader reports its position this many times in a lap of either ring.
const REPORTS_PER_LAP: u64 = 8;

/// The records between two fetches ahead.
const FETCH: u64 = 8;

#[inline(always)]
fn prefetch(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(word.as_ptr().cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    word.load(Relaxed);
}

/// A record's header.
pub struct Record {
    /// Absent if it continues a frame.
    pub frame: Option<Frame>,
    pub lent: bool,
}

/// The slot of the next record, and its first word at one moment.
#[derive(Clone, Copy)]
pub struct Look<'a> {
    first: u64,
    words: &'a Slot,
    position: u64,
}

/// What a record holds, if it is a whole frame of the commonest kinds.
pub enum Whole {
    Ack,
    Send {
        start: NonNull<u8>,
        len: u32,
        cells: u32,
    },
    /// A send that is lent in one piece.
    Lent {
        loan: [u64; LOAN_WORDS],
        len: u32,
    },
    Other,
}

impl Look<'_> {
    #[inline(always)]
    pub fn ack(&self) -> u32 {
        self.words[1].load(Relaxed) as u32
    }

    #[inline(always)]
    fn len(&self) -> u32 {
        (self.words[1].load(Relaxed) >> 32) as u32
    }

    #[inline(always)]
    fn describes(&self, kind: Kind, lent: bool, payload: usize) -> bool {
        (self.first & !(u64::from(MAX_IN_FLIGHT) << IN_FLIGHT_SHIFT)) >> 32
            == description(kind as u8, lent, payload) >> 32
    }

    /// The payload of a record that is written, if it is a whole send that lies in its slot.
    #[inline(always)]
    pub fn short_send(&self) -> Option<(NonNull<u8>, u32)> {
        let len = self.len();
        (len as usize <= SLOT_PAYLOAD && self.describes(Kind::Send, false, len as usize))
            .then(|| (NonNull::from(&self.words[SHORT_HEADER / 8..]).cast(), len))
    }

    #[inline(always)]
    pub fn in_flight(&self) -> u32 {
        (self.first >> IN_FLIGHT_SHIFT) as u32 & MAX_IN_FLIGHT
    }

    #[inline(always)]
    pub fn is_written(&self) -> Result<bool, Corrupt> {
        match self.first {
            first if first as u32 == stamp(self.position) => Ok(true),
            first if first as u32 == stamp(self.position.wrapping_sub(SLOTS)) || first == 0 => Ok(false),
            _ => Err(Corrupt),
        }
    }
}

#[derive(Default)]
pub struct Reader {
    /// Of the next record.
    position: Position,
    reported: Position,
    /// Where the unread payload of the current record starts, and its length.
    at: Place,
    left: usize,
    /// Room has been reported that the writer may be waiting for.
    pub made_room: bool,
}

impl Reader {
    #[inline]
    pub fn unread(&self) -> usize {
        self.left
    }

    /// The records taken, ever.
    #[inline(always)]
    pub fn records(&self) -> u64 {
        self.position.slots
    }

    #[inline(always)]
    pub fn look<'a>(&self, segment: &'a Segment) -> Look<'a> {
        let position = self.position.slots;
        let words = slot(segment.their_rings(), position);
        Look { first: words[0].load(Acquire), words, position }
    }

    /// The contents of a record that is written, and that is not a [short send](Look::short_send).
    #[inline(always)]
    pub fn whole(&self, segment: &Segment, look: &Look<'_>) -> Whole {
        let len = look.len();
        let is = |kind, lent, payload| look.describes(kind, lent, payload);
        if is(Kind::Ack, false, 0) {
            Whole::Ack
        } else if len as usize > MAX_RECORD_PAYLOAD {
            Whole::Other
        } else if is(Kind::Send, true, 8 * LOAN_WORDS) {
            Whole::Lent { loan: std::array::from_fn(|index| look.words[SHORT_HEADER / 8 + index].load(Relaxed)), len }
        } else if is(Kind::Send, false, len as usize) {
            let place = Place::of(self.position, SHORT_HEADER, len as usize);
            let (start, unbroken, _) = place.stretches(segment.their_rings(), len as usize);
            let cells = cells_for(SHORT_HEADER, len as usize) as u32;
            let start = NonNull::new(start).filter(|_| unbroken == len as usize);
            start.map_or(Whole::Other, |start| Whole::Send { start, len, cells })
        } else {
            Whole::Other
        }
    }

    /// Takes a record that was shown [`whole`](Self::whole), and that has this many cells.
    #[inline(always)]
    pub fn pass_over(&mut self, segment: &Segment, cells: u32) {
        self.position.slots += 1;
        self.position.cells += u64::from(cells);
        if cells > 0 || self.position.slots - self.reported.slots >= SLOTS / REPORTS_PER_LAP {
            self.report(segment);
        }
    }

    /// Now and then has the next slots of a stream fetched together, since the processor cannot guess where they lie.
    /// `payload` is what the current one holds.
    #[inline(always)]
    pub fn fetch_ahead(&self, segment: &Segment, payload: usize) {
        if self.position.slots.is_multiple_of(FETCH) {
            self.fetch(segment, SHORT_HEADER + payload > CELL);
        }
    }

    #[inline(never)]
    fn fetch(&self, segment: &Segment, both_lines: bool) {
        let (rings, here) = (segment.their_rings(), self.position.slots);
        // A reader that is close behind the writer would take from it the slots that it has claimed.
        if slot(rings, here + FETCH)[0].load(Relaxed) as u32 == stamp(here + FETCH) {
            for words in (1..=2 * FETCH).map(|ahead| slot(rings, here + ahead)) {
                prefetch(&words[0]);
                if both_lines {
                    prefetch(&words[CELL / 8]);
                }
            }
        }
    }

    #[inline(never)]
    fn report(&mut self, segment: &Segment) {
        let Position { slots, cells } = self.position;
        if slots - self.reported.slots >= SLOTS / REPORTS_PER_LAP
            || cells - self.reported.cells >= CELLS / REPORTS_PER_LAP
        {
            segment.ours().consumed.0.iter().zip([slots, cells]).for_each(|(word, count)| word.store(count, Release));
            (self.reported, self.made_room) = (self.position, true);
        }
    }

    /// Takes the next record. The last one's payload has been used up.
    #[inline]
    pub fn next(&mut self, segment: &Segment, look: &Look<'_>) -> Result<Option<Record>, Corrupt> {
        if !look.is_written()? {
            return Ok(None);
        }
        let Look { first, words, .. } = *look;
        let (kind, lent, len) = ((first >> 32) as u8, first >> 40 & 1 != 0, (first >> 48) as usize);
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
        (self.at, self.left) = (Place::of(self.position, header, len), len);
        self.position.slots += 1;
        self.position.cells += cells_for(header, len);
        self.advance(segment, 0);
        Ok(Some(Record { frame, lent }))
    }

    /// Fills the start of `into` from the current record, and returns how much.
    #[inline]
    pub fn read(&mut self, segment: &Segment, into: Spans<'_>) -> usize {
        let len = into.len().min(self.left);
        let (first, first_len, second) = self.at.stretches(segment.their_rings(), len);
        // SAFETY: the two stretches lie in the rings and add up to `len`, and `into` was given to be filled.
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
        let (start, 8, _) = self.at.stretches(segment.their_rings(), self.left.min(8)) else { return Err(Corrupt) };
        // SAFETY: the stretch lies in the rings, and has 8 bytes.
        let word = unsafe { start.cast::<u64>().read_unaligned() };
        self.advance(segment, 8);
        Ok(word)
    }

    /// Passes over up to `len` bytes of the current record, and returns how many.
    #[inline]
    pub fn advance(&mut self, segment: &Segment, len: usize) -> usize {
        let len = len.min(self.left);
        (self.at.offset, self.left) = (self.at.offset + len, self.left - len);
        if self.left == 0 {
            self.report(segment);
        }
        len
    }
}
