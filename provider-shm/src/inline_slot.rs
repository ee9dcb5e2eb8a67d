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
//! | 37 to 52 | The number, modulo 65536, of the ring's record that the message comes before |
//! | 53 to 63 | The number of messages that this half has held, modulo 2048 |

use std::sync::atomic::Ordering::{Acquire, Release};

use soft::Spans;

use crate::ring::{Corrupt, RING_BYTES};
use crate::segment::{InlineHalf, Segment};

pub const MAX_PAYLOAD: usize = size_of::<InlineHalf>() - 8;

const RECORDS: u64 = 1 << 16;
const RECORD_SHIFT: u32 = 37;
const COUNT_SHIFT: u32 = 53;
const ONE_MESSAGE: u64 = 1 << COUNT_SHIFT;
const _: () = assert!(RING_BYTES as u64 / 8 < RECORDS, "a reader is less than one ring behind");

/// The upper two fields of a header.
#[inline(always)]
fn label(count: u64, record: u64) -> u64 {
    count | (record % RECORDS) << RECORD_SHIFT
}

#[inline(always)]
fn payload(half: &InlineHalf) -> *mut u8 {
    half[1..].as_ptr().cast_mut().cast()
}

/// Counts the messages as headers do.
#[derive(Default)]
pub struct InlineWriter(u64);

#[derive(Default)]
pub struct InlineReader(u64);

impl InlineWriter {
    /// Writes a message, which must fit. The peer has finished with the last, and our ring has had `records`.
    #[inline(always)]
    pub fn write(&mut self, segment: &Segment, records: u64, ack: u32, message: Spans<'_>) {
        assert!(message.len() <= MAX_PAYLOAD);
        let half = segment.our_inline_slot();
        self.0 = self.0.wrapping_add(ONE_MESSAGE);
        let header = label(self.0, records) | (message.len() as u64) << 32 | u64::from(ack);
        // SAFETY: the half has room for that many bytes after its header.
        unsafe { message.copy_to(payload(half)) };
        half[0].store(header, Release);
    }
}

impl InlineReader {
    /// Takes the message that follows the ring's first `records`, if there is one: its acknowledgement, its payload and
    /// that payload's length. The payload stays until the message is acknowledged or refused.
    #[inline(always)]
    pub fn take(&mut self, segment: &Segment, records: u64) -> Result<Option<(u32, *const u8, u32)>, Corrupt> {
        let half = segment.their_inline_slot();
        let header = half[0].load(Acquire);
        if (header ^ self.0) >> COUNT_SHIFT == 0 {
            return Ok(None);
        }
        let count = self.0.wrapping_add(ONE_MESSAGE);
        let (mismatch, len) = (header ^ label(count, records), (header >> 32) as u32 % 32);
        if mismatch >> COUNT_SHIFT != 0 || len as usize > MAX_PAYLOAD {
            return Err(Corrupt);
        }
        Ok((mismatch >> RECORD_SHIFT == 0).then(|| {
            self.0 = count;
            (header as u32, payload(half).cast_const(), len)
        }))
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
        const FULL: u64 = RING_BYTES as u64 / 8;
        let ([near, far], mut writer, mut reader) = (sides(), InlineWriter::default(), InlineReader::default());
        for number in 0..70_000u64 {
            let records = 3 * number + FULL;
            Spans::with_words(&[number; 3], |message| writer.write(&near, records, number as u32, message));
            assert!([1, FULL].iter().all(|behind| reader.take(&far, records - behind).unwrap().is_none()));
            let (ack, _, len) = reader.take(&far, records).unwrap().unwrap();
            assert_eq!((ack, len, far.their_inline_slot()[3].load(Relaxed)), (number as u32, 24, number));
            assert!(reader.take(&far, records).unwrap().is_none());
        }
        assert!(InlineReader::default().take(&near, 0).unwrap().is_none());
    }

    #[test]
    fn a_skipped_count_or_an_overlong_message_is_corruption() {
        let [near, far] = sides();
        for header in [2 * ONE_MESSAGE, ONE_MESSAGE | 25 << 32] {
            near.our_inline_slot()[0].store(header, Relaxed);
            assert!(InlineReader::default().take(&far, 0).is_err());
        }
    }
}
