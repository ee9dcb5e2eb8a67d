//! Records from one writer to one reader, packed densely so that short messages share cache lines.
//!
//! A record is a header word, four more words if it is extended, and its payload, padded to a word. The writer clears
//! the next record's header before it writes this one's, so the reader polls the very line that brings it a message.
//! A long payload starts on a cache line, since the processor's own way of copying is several times slower otherwise.
//! A record never wraps: one that starts near the ring's end runs on into spare room behind it.
//!
//! | Bits of the header | Hold |
//! |---|---|
//! | 0 to 31 | The acknowledgement |
//! | 32 to 35 | The kind; 0 continues a frame's payload |
//! | 36 | Whether it is extended: by the frame's length and key, address, operand and swap |
//! | 37 | Whether the payload is rendezvous descriptors |
//! | 38 to 44 | For a send, the requests in flight before it |
//! | 45 to 59 | The payload's bytes in this record. Unless it is extended, that is the frame's length |
//! | 60 to 63 | A stamp: 8, plus the number of earlier records modulo 8 |

mod reader;
mod writer;

use crate::atomic::AtomicU64;

pub use reader::{Reader, Record};
pub use writer::Writer;

pub const RING_BYTES: usize = 256 * 1024;
/// Small enough that the reader copies one record out while the writer copies the next in.
pub const MAX_RECORD_PAYLOAD: usize = 16 * 1024;
const LINE: usize = 64;
const WORD: usize = 8;
const EXTENDED_HEADER: usize = 5 * WORD;
/// The shortest payload that starts on a line.
const ALIGNED_FROM: usize = 512;
const LONGEST_RECORD: usize = EXTENDED_HEADER + LINE + MAX_RECORD_PAYLOAD;

const KIND_SHIFT: u32 = 32;
const EXTENDED: u64 = 1 << 36;
const RENDEZVOUS: u64 = 1 << 37;
const IN_FLIGHT_SHIFT: u32 = 38;
const MAX_IN_FLIGHT: u64 = 127;
const LEN_SHIFT: u32 = 45;
const STAMP_SHIFT: u32 = 60;

#[repr(C, align(4096))]
pub struct Ring(pub [AtomicU64; (RING_BYTES + LONGEST_RECORD) / WORD]);

impl Ring {
    /// The start of the record that follows `position` bytes. The longest one fits behind it.
    #[inline(always)]
    pub fn record(&self, position: u64) -> &[AtomicU64] {
        &self.0[position as usize % RING_BYTES / WORD..][..LONGEST_RECORD / WORD]
    }
}

/// The ring holds what no writer could have put there.
#[derive(Debug)]
pub struct Corrupt;

/// The bytes and the records that have been used, ever.
#[derive(Clone, Copy, Default)]
struct Position {
    bytes: u64,
    records: u64,
}

impl Position {
    #[inline(always)]
    fn stamp(self) -> u64 {
        8 | (self.records % 8)
    }

    /// The bytes before the payload of a record that starts here.
    #[inline(always)]
    fn lead(self, header: usize, payload: usize) -> usize {
        /// A call that is marked so is a branch, which a short record passes faster than the sum.
        #[cold]
        fn padded(start: u64, header: usize) -> usize {
            header + (start as usize + header).wrapping_neg() % LINE
        }
        if payload < ALIGNED_FROM { header } else { padded(self.bytes, header) }
    }

    #[inline(always)]
    fn after(self, lead: usize, payload: usize) -> Self {
        Self { bytes: self.bytes + ((lead + payload + WORD - 1) & !(WORD - 1)) as u64, records: self.records + 1 }
    }
}

#[inline(always)]
fn payload_of(record: &[AtomicU64], lead: usize) -> *mut u8 {
    record.as_ptr().cast::<u8>().cast_mut().wrapping_add(lead)
}
