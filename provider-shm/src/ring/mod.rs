//! Records from one writer to one reader, in a ring of slots, with a ring of cells for payloads that a slot cannot hold.
//!
//! A slot's first word holds a stamp made from its position, and is written last, so the reader polls the very line that
//! brings it a small message. Payload follows the header if all of it fits. If not, it takes the next cells, and may wrap.
//!
//! | Word | Low half | High half |
//! |---|---|---|
//! | 0 | stamp | kind (8 bits; 0 continues a frame), whether it is lent (1), the requests in flight before it (7), payload bytes in this record (16) |
//! | 1 | ack | length |
//! | 2 to 5, unless the kind is short | key, address, operand, swap | |

mod reader;
mod writer;

use std::sync::atomic::AtomicU64;

pub use reader::{Reader, Record, Whole};
pub use writer::Writer;

use crate::segment::{AREA_BYTES, Area, CELL, Rings, SLOT, SLOTS};

const SHORT_HEADER: usize = 16;
const LONG_HEADER: usize = 48;
/// The longest send that lies in its slot.
pub const SLOT_PAYLOAD: usize = SLOT - SHORT_HEADER;
/// Small enough that the reader copies one record out while the writer copies the next in.
pub const MAX_RECORD_PAYLOAD: usize = 16 * 1024;

/// Where a record's first word counts the requests in flight, and the most that it can say.
const IN_FLIGHT_SHIFT: u32 = 41;
const MAX_IN_FLIGHT: u32 = 127;

/// The ring holds what no writer could have put there.
#[derive(Debug)]
pub struct Corrupt;

/// The slots and the cells that have been used, ever.
#[derive(Clone, Copy, Default)]
struct Position {
    slots: u64,
    cells: u64,
}

type Slot = [AtomicU64; SLOT / 8];

#[inline(always)]
fn stamp(position: u64) -> u32 {
    position as u32 | 1 << 31
}

/// Where a slot starts. Neighbours lie pages apart: in a row, the reader's processor would prefetch the slots that the
/// writer has [claimed](Writer::claim_ahead). They are shuffled in groups, so that a quiet connection touches few pages.
#[inline(always)]
fn slot_offset(position: u64) -> usize {
    const GROUP: u64 = 256;
    const STRIDE: u64 = 101;
    (position % SLOTS / GROUP * GROUP + position.wrapping_mul(STRIDE) % GROUP) as usize * SLOT
}

#[inline(always)]
pub fn slot(rings: &Rings, position: u64) -> &Slot {
    &rings.slots.0.as_chunks().0[slot_offset(position) / SLOT]
}

/// The cells that a record takes.
#[inline(always)]
fn cells_for(header: usize, payload: usize) -> u64 {
    if header + payload <= SLOT { 0 } else { payload.div_ceil(CELL) as u64 }
}

/// A record's first word, but for the stamp and the requests in flight.
#[inline(always)]
fn description(kind: u8, lent: bool, payload: usize) -> u64 {
    u64::from(kind) << 32 | u64::from(lent) << 40 | (payload as u64) << 48
}

/// Where a payload starts.
#[derive(Clone, Copy, Default)]
struct Place {
    in_cells: bool,
    offset: usize,
}

impl Place {
    #[inline(always)]
    fn of(position: Position, header: usize, payload: usize) -> Self {
        let in_cells = cells_for(header, payload) > 0;
        let offset =
            if in_cells { (position.cells as usize).wrapping_mul(CELL) } else { slot_offset(position.slots) + header };
        Self { in_cells, offset: offset % AREA_BYTES }
    }

    /// The two stretches that `len` bytes occupy, where `len` is at most an area's size: the first, its length, and the
    /// second.
    #[inline(always)]
    fn stretches(self, rings: &Rings, len: usize) -> (*mut u8, usize, *mut u8) {
        let area: &Area = if self.in_cells { &rings.cells } else { &rings.slots };
        let (start, offset) = (area.0.as_ptr().cast::<u8>().cast_mut(), self.offset % AREA_BYTES);
        (start.wrapping_add(offset), len.min(AREA_BYTES - offset), start)
    }
}

#[test]
fn one_lap_uses_each_slot_once() {
    let mut offsets: Vec<_> = (5..5 + SLOTS).map(slot_offset).collect();
    offsets.sort_unstable();
    assert!(offsets.into_iter().eq((0..AREA_BYTES).step_by(SLOT)));
}
