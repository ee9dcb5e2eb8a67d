//! The side that fills the rings.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use soft::{Frame, Kind, Spans};

use super::{IN_FLIGHT_SHIFT, MAX_IN_FLIGHT, Slot};
use super::{
    LONG_HEADER, MAX_RECORD_PAYLOAD, Place, Position, SHORT_HEADER, SLOT_PAYLOAD, cells_for, description, slot, stamp,
};
use crate::segment::{CELL, CELLS, SLOTS, Segment};

/// The slots that are claimed at once.
const CLAIM: u64 = 8;
/// A payload is not split to fill less room than this.
const SMALLEST_PART: usize = 4 * CELL;

#[derive(Default)]
pub struct Writer {
    position: Position,
    /// The reader's position when it was last read.
    consumed: Position,
    pub corrupt: bool,
}

impl Writer {
    /// The records written, ever.
    #[inline(always)]
    pub fn records(&self) -> u64 {
        self.position.slots
    }

    #[inline(always)]
    fn room(&self) -> Position {
        Position {
            slots: SLOTS - (self.position.slots - self.consumed.slots),
            cells: CELLS - (self.position.cells - self.consumed.cells),
        }
    }

    /// Whether this much is free, looking at the reader only if it is not known to be.
    #[inline(always)]
    fn has_room(&mut self, segment: &Segment, slots: u64, cells: u64) -> bool {
        let suffices = |room: Position| room.slots >= slots && (cells == 0 || room.cells >= cells);
        suffices(self.room()) || suffices(self.look_at_reader(segment))
    }

    #[cold]
    fn look_at_reader(&mut self, segment: &Segment) -> Position {
        let [slots, cells] = segment.theirs().consumed.0.each_ref().map(|count| count.load(Acquire));
        let (known, written) = (self.consumed, self.position);
        if (known.slots..=written.slots).contains(&slots) && (known.cells..=written.cells).contains(&cells) {
            self.consumed = Position { slots, cells };
        } else {
            self.corrupt = true;
        }
        self.room()
    }

    /// Whether a send of `len` bytes would be written as one record.
    pub fn takes_whole(&mut self, segment: &Segment, len: usize) -> bool {
        len <= MAX_RECORD_PAYLOAD && self.has_room(segment, 1, cells_for(SHORT_HEADER, len))
    }

    /// Writes one record with as much payload as fits, or with all of it or nothing if it is `lent`. With no frame, it
    /// continues the last.
    #[inline]
    pub fn write(&mut self, segment: &Segment, frame: Option<&Frame>, payload: Spans<'_>, lent: bool) -> Option<usize> {
        let long = frame.filter(|frame| !frame.kind.is_short());
        let header = if long.is_some() { LONG_HEADER } else { SHORT_HEADER };
        let mut len = payload.len().min(MAX_RECORD_PAYLOAD);
        if !self.has_room(segment, 1, cells_for(header, len)) {
            let room = self.room();
            len = Some(room.cells as usize * CELL).filter(|len| room.slots > 0 && *len >= SMALLEST_PART)?;
        }
        if lent && len < payload.len() {
            return None;
        }
        let rings = segment.our_rings();
        let words = slot(rings, self.position.slots);
        let (first, first_len, second) = Place::of(self.position, header, len).stretches(rings, len);
        // SAFETY: the two stretches lie in the rings and add up to `len`.
        unsafe {
            payload.first(first_len).copy_to(first);
            if first_len < len {
                payload.first(len).after(first_len).copy_to(second);
            }
        }
        if let Some(frame) = long {
            let fields = [frame.key.into(), frame.address, frame.operand, frame.swap];
            words[2..6].iter().zip(fields).for_each(|(word, field)| word.store(field, Relaxed));
        }
        let (kind, ack, total) = frame.map_or((0, 0, 0), |frame| (frame.kind as u8, frame.ack, frame.len));
        self.position.cells += cells_for(header, len);
        self.publish(words, description(kind, lent, len), ack, total);
        Some(len)
    }

    /// Writes a send, if its payload fits a slot and one is free. The payload is a loan if the send has `lent` bytes.
    #[inline(always)]
    pub fn write_in_slot(
        &mut self,
        segment: &Segment,
        ack: u32,
        payload: Spans<'_>,
        lent: Option<u32>,
        in_flight: u32,
    ) -> bool {
        let len = payload.len();
        if len > SLOT_PAYLOAD || !self.has_room(segment, 1, 0) {
            return false;
        }
        let words = slot(segment.our_rings(), self.position.slots);
        // SAFETY: the payload fits the rest of the slot.
        unsafe { payload.copy_to(words[SHORT_HEADER / 8..].as_ptr().cast_mut().cast()) };
        let depth = u64::from(in_flight.min(MAX_IN_FLIGHT)) << IN_FLIGHT_SHIFT;
        self.publish(
            words,
            description(Kind::Send as u8, lent.is_some(), len) | depth,
            ack,
            lent.unwrap_or(len as u32),
        );
        if self.position.slots.is_multiple_of(CLAIM) && in_flight > 0 {
            self.claim_ahead(segment, SHORT_HEADER + len > CELL);
        }
        true
    }

    /// Finishes a record with its first two words.
    #[inline(always)]
    fn publish(&mut self, words: &Slot, description: u64, ack: u32, total: u32) {
        let position = self.position.slots;
        words[1].store(u64::from(ack) | u64::from(total) << 32, Relaxed);
        words[0].store(u64::from(stamp(position)) | description, Release);
        self.position.slots = position + 1;
    }

    /// Takes some later slots back from the reader's cache. Together they cost one wait, where each record of a stream
    /// would otherwise have its own.
    #[inline(never)]
    fn claim_ahead(&mut self, segment: &Segment, both_lines: bool) {
        if !self.has_room(segment, 2 * CLAIM, 0) {
            return;
        }
        for ahead in CLAIM..2 * CLAIM {
            // These words mean nothing until the stamp is written. A prefetch would not always take the line over.
            let words = slot(segment.our_rings(), self.position.slots + ahead);
            words[1].store(0, Relaxed);
            if both_lines {
                words[CELL / 8].store(0, Relaxed);
            }
        }
    }
}
