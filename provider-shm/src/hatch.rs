//! One cache line that both sides write, for a tiny message with no request in flight before it.
//!
//! A message in a ring crosses between the cores twice: the writer takes the line from the reader that polls it, and the
//! reader takes it back. Reading a request here brings the line that its answer is written to, so each crosses once.
//!
//! Each side has half of the line: a header, which is written last, and the payload.
//!
//! | Bits of the header | Hold |
//! |---|---|
//! | 0 to 31 | The acknowledgement |
//! | 32 to 36 | The length |
//! | 37 to 48 | The position, modulo 4096, of the ring's record that the message comes before |
//! | 49 to 63 | The number of messages that this half has held, modulo 32768 |

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};

use soft::Spans;

use crate::ring::Corrupt;
use crate::segment::{HatchHalf, SLOTS, Segment};

pub const MAX_PAYLOAD: usize = size_of::<HatchHalf>() - 8;

const POSITIONS: u64 = 1 << 12;
const POSITION_SHIFT: u32 = 37;
const COUNT_SHIFT: u32 = 49;
const ONE_MESSAGE: u64 = 1 << COUNT_SHIFT;
const _: () = assert!(SLOTS <= POSITIONS, "a reader is less than one ring behind");

/// The upper two fields of a header.
#[inline(always)]
fn label(count: u64, position: u64) -> u64 {
    count | (position % POSITIONS) << POSITION_SHIFT
}

#[inline(always)]
fn payload(half: &HatchHalf) -> NonNull<u8> {
    NonNull::from(&half[1..]).cast()
}

/// A message in the peer's half.
#[derive(Clone, Copy)]
pub struct Note {
    pub ack: u32,
    pub start: NonNull<u8>,
    pub len: u32,
}

/// The messages that have gone each way, as headers count them.
#[derive(Default)]
pub struct Hatch {
    put: u64,
    taken: u64,
}

impl Hatch {
    /// Writes a message, which must fit. The peer has taken the last, and our ring is at `position`.
    #[inline(always)]
    pub fn put(&mut self, segment: &Segment, position: u64, ack: u32, message: Spans<'_>) {
        assert!(message.len() <= MAX_PAYLOAD);
        let half = segment.our_hatch();
        self.put = self.put.wrapping_add(ONE_MESSAGE);
        let header = label(self.put, position) | (message.len() as u64) << 32 | u64::from(ack);
        // SAFETY: the half has room for that many bytes after its header.
        unsafe { message.copy_to(payload(half).as_ptr()) };
        half[0].store(header, Release);
    }

    /// Shows the message that comes before the record at `position`, if there is one. Load that record's stamp first: a
    /// message that was written before the record is then sure to be seen.
    #[inline(always)]
    pub fn peek(&self, segment: &Segment, position: u64) -> Result<Option<Note>, Corrupt> {
        let half = segment.their_hatch();
        let header = half[0].load(Acquire);
        if (header ^ self.taken) >> COUNT_SHIFT == 0 {
            return Ok(None);
        }
        let (mismatch, len) =
            (header ^ label(self.taken.wrapping_add(ONE_MESSAGE), position), (header >> 32) as u32 % 32);
        if mismatch >> COUNT_SHIFT != 0 || len as usize > MAX_PAYLOAD {
            return Err(Corrupt);
        }
        Ok((mismatch >> POSITION_SHIFT == 0).then(|| Note { ack: header as u32, start: payload(half), len }))
    }

    /// Takes the message that `peek` has shown. Its payload stays until it is acknowledged.
    #[inline(always)]
    pub fn take(&mut self) {
        self.taken = self.taken.wrapping_add(ONE_MESSAGE);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    fn sides() -> [Segment; 2] {
        let (near, file) = Segment::create().unwrap();
        [near, Segment::join(&file).unwrap()]
    }

    #[test]
    fn a_message_shows_once_and_only_at_its_position_however_the_counts_wrap() {
        let ([near, far], mut writer, mut reader) = (sides(), Hatch::default(), Hatch::default());
        for number in 0..70_000u64 {
            let position = 3 * number + SLOTS;
            Spans::with_words(&[number; 3], |message| writer.put(&near, position, number as u32, message));
            assert!([1, SLOTS].iter().all(|behind| reader.peek(&far, position - behind).unwrap().is_none()));
            let note = reader.peek(&far, position).unwrap().unwrap();
            assert_eq!((note.ack, note.len, far.their_hatch()[3].load(Relaxed)), (number as u32, 24, number));
            reader.take();
            assert!(reader.peek(&far, position).unwrap().is_none() && writer.peek(&near, 0).unwrap().is_none());
        }
    }

    #[test]
    fn a_skipped_count_or_an_overlong_message_is_corruption() {
        let [near, far] = sides();
        for header in [2 * ONE_MESSAGE, ONE_MESSAGE | 25 << 32] {
            near.our_hatch()[0].store(header, Relaxed);
            assert!(Hatch::default().peek(&far, 0).is_err());
        }
    }
}
