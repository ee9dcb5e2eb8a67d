//! What must hold for the ring's reader, whatever is in the segment. The seeded test and the fuzz target run this.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use soft::{Frame, Kind, Spans};

use crate::atomic::AtomicU64;
use crate::inline_slot::{self, InlineWriter};
use crate::ring::{Corrupt, MAX_RECORD_PAYLOAD, Reader, Writer};
use crate::segment::Segment;

struct Sides {
    near: Segment,
    far: Segment,
    writer: Writer,
    reader: Reader,
    inline: InlineWriter,
    /// What has been written and not read, until the segment is corrupted.
    expected: Option<VecDeque<(Frame, Vec<u8>)>>,
}

/// Runs the script that `input` describes, in steps of four bytes: the peer writes a record or any byte, or this side
/// reads. Until a byte has been corrupted, the reader gets exactly what was written. After that, it does not crash.
///
/// # Panics
///
/// If either promise is broken, or no segment can be made.
pub fn ring(input: &[u8]) {
    let (near, file) = Segment::create().expect("a segment");
    let far = Segment::join(&file).expect("a segment");
    let (writer, reader, inline) = (Writer::default(), Reader::new(&far), InlineWriter::default());
    let mut sides = Sides { near, far, writer, reader, inline, expected: Some(VecDeque::new()) };
    for &[step, value, low, high] in input.as_chunks().0 {
        let number = usize::from(u16::from_le_bytes([low, high]));
        match step % 16 {
            0..=4 => sides.write(value, number >> (step >> 4)),
            5 => sides.write_inline(value),
            6 => sides.corrupt(step >> 4, number, value),
            _ if sides.read().is_ok() => {}
            _ => return assert!(sides.expected.is_none(), "a sound ring was taken for corrupt"),
        }
    }
}

fn words(seed: u8, len: usize) -> Vec<u64> {
    (0..len.div_ceil(8) as u64).map(|index| (index + 1).wrapping_mul(0x0123_4567_89ab_cdef) ^ u64::from(seed)).collect()
}

impl Sides {
    fn expect(&mut self, frame: Frame, payload: Spans<'_>) {
        let mut bytes = Vec::new();
        payload.append_to(&mut bytes);
        self.expected.iter_mut().for_each(|expected| expected.push_back((frame, bytes.clone())));
    }

    fn write(&mut self, seed: u8, len: usize) {
        let (kind, len) = (if seed & 1 == 0 { Kind::Send } else { Kind::Write }, len.min(MAX_RECORD_PAYLOAD));
        let key = if kind.is_short() { 0 } else { seed.into() };
        let frame = Frame { ack: seed.into(), key, ..Frame::new(kind, len as u32) };
        Spans::with_words(&words(seed, len), |payload| {
            if let Some(written) = self.writer.write(&self.near, Some(&frame), payload.first(len), false) {
                self.expect(frame, payload.first(written));
            }
        });
    }

    fn write_inline(&mut self, seed: u8) {
        if self.expected.as_ref().is_none_or(VecDeque::is_empty) {
            let len = usize::from(seed) % (inline_slot::MAX_PAYLOAD + 1);
            Spans::with_words(&words(seed, len), |payload| {
                self.inline.write(&self.near, self.writer.records(), 0, payload.first(len));
                self.expect(Frame::new(Kind::Send, len as u32), payload.first(len));
            });
        }
    }

    /// Changes a byte of the inline slot, of the reader's position, of the ring, or most often of the next header.
    fn corrupt(&mut self, target: u8, at: usize, value: u8) {
        let words: &[AtomicU64] = match target {
            0 => self.near.our_inline_slot(),
            1 => std::slice::from_ref(&self.far.ours().consumed.0),
            2 => &self.near.our_ring().0,
            _ => &self.near.our_ring().record(self.reader.position())[..2],
        };
        let word = &words[at / 8 % words.len()];
        word.store(word.load(Relaxed) ^ u64::from(value) << (at % 8 * 8), Relaxed);
        self.expected = None;
    }

    fn take(&mut self) -> Result<Option<(Frame, Vec<u8>)>, Corrupt> {
        let Some(record) = self.reader.next()? else { return Ok(None) };
        while record.rendezvous && self.reader.unread() > 0 {
            self.reader.read_word()?;
        }
        let mut bytes = vec![0; self.reader.unread()];
        let len = Spans::with_bytes(&mut bytes, |into| self.reader.read(into));
        assert!(len == bytes.len() && len <= MAX_RECORD_PAYLOAD && self.reader.unread() == 0);
        Ok(Some((record.frame.ok_or(Corrupt)?, bytes)))
    }

    fn read(&mut self) -> Result<(), Corrupt> {
        let taken = self.take()?;
        self.expected.iter_mut().for_each(|expected| assert_eq!(taken, expected.pop_front()));
        Ok(())
    }
}

#[test]
fn any_script_keeps_the_readers_promises() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut script: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4 * 4000).collect();
        // Corruption soon ends a script, so it begins only after a part that may go round the rings.
        let sound = random.usize(..4000);
        script.iter_mut().step_by(4).take(sound).filter(|step| **step % 16 == 6).for_each(|step| *step -= 2);
        ring(&script);
    }
}
