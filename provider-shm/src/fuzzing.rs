//! What must hold for the ring's reader, whatever is in the segment. The seeded test and the fuzz target run this.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use soft::{Frame, Kind, Spans};

use crate::hatch::{self, Hatch};
use crate::loan::Loan;
use crate::ring::{Corrupt, MAX_RECORD_PAYLOAD, Reader, Whole, Writer};
use crate::segment::Segment;

struct Sides {
    near: Segment,
    far: Segment,
    writer: Writer,
    reader: Reader,
    hatches: [Hatch; 2],
    /// What has been written and not read, until the segment is corrupted.
    expected: Option<VecDeque<(Frame, Vec<u8>)>>,
}

/// Runs the script that `input` describes, in steps of four bytes: the peer writes a record or any byte, or this side
/// reads. Until a byte has been corrupted, the reader gets exactly what was written. It never leaves the segment.
///
/// # Panics
///
/// If either promise is broken, or no segment can be made.
pub fn ring(input: &[u8]) {
    let (near, file) = Segment::create().expect("a segment");
    let far = Segment::join(&file).expect("a segment");
    let (writer, reader, hatches) = Default::default();
    let mut sides = Sides { near, far, writer, reader, hatches, expected: Some(VecDeque::new()) };
    for &[step, value, low, high] in input.as_chunks().0 {
        let number = usize::from(u16::from_le_bytes([low, high]));
        match step % 16 {
            0..=4 => sides.write(value, number >> (step >> 4)),
            5 => sides.write_in_hatch(value),
            6 => sides.corrupt(step >> 4, number, value),
            _ if sides.read(step & 1 == 0).is_ok() => {}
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

    fn write_in_hatch(&mut self, seed: u8) {
        if self.expected.as_ref().is_none_or(VecDeque::is_empty) {
            let len = usize::from(seed) % (hatch::MAX_PAYLOAD + 1);
            Spans::with_words(&words(seed, len), |payload| {
                self.hatches[0].put(&self.near, self.writer.records(), 0, payload.first(len));
                self.expect(Frame::new(Kind::Send, len as u32), payload.first(len));
            });
        }
    }

    /// Changes a byte of the hatch, of the reader's position, of the cells, or most often of the slot that is read next.
    fn corrupt(&mut self, target: u8, at: usize, value: u8) {
        let words: &[AtomicU64] = match target {
            0 => self.near.our_hatch(),
            1 => &self.far.ours().consumed.0,
            2 => &self.near.our_rings().cells.0,
            _ => crate::ring::slot(self.near.our_rings(), self.reader.records()),
        };
        words[at / 8 % words.len()].fetch_xor(u64::from(value) << (at % 8 * 8), Relaxed);
        self.expected = None;
    }

    /// Copies out bytes that the reader has shown.
    fn shown(&self, start: NonNull<u8>, len: u32) -> Vec<u8> {
        let (rings, hatch) = (self.far.their_rings(), self.far.their_hatch());
        let within = |area: &[AtomicU64]| {
            let range = area.as_ptr_range();
            range.start.addr() <= start.addr().get() && start.addr().get() + len as usize <= range.end.addr()
        };
        assert!(within(&rings.slots.0) || within(&rings.cells.0) || within(hatch), "a payload lies outside the rings");
        // SAFETY: the bytes lie in the segment, as was just checked, and no other thread has it.
        unsafe { std::slice::from_raw_parts(start.as_ptr(), len as usize) }.to_vec()
    }

    /// Takes one record: where it lies if `in_place` and it is whole, and otherwise by copying.
    fn take(&mut self, in_place: bool) -> Result<Option<(Frame, Vec<u8>)>, Corrupt> {
        let far = self.far.clone();
        let look = self.reader.look(&far);
        let send = |ack, len| Frame { ack, ..Frame::new(Kind::Send, len) };
        if let Some(note) = self.hatches[1].peek(&far, self.reader.records())? {
            self.hatches[1].take();
            return Ok(Some((send(note.ack, note.len), self.shown(note.start, note.len))));
        }
        if in_place && look.is_written()? {
            let whole = look.short_send().map(|(start, len)| Whole::Send { start, len, cells: 0 });
            match whole.unwrap_or_else(|| self.reader.whole(&far, &look)) {
                Whole::Send { start, len, cells } => {
                    let bytes = self.shown(start, len);
                    self.reader.pass_over(&far, cells);
                    return Ok(Some((send(look.ack(), len), bytes)));
                }
                Whole::Lent { loan, .. } => drop(Loan::decode(loan)?),
                Whole::Ack | Whole::Other => {}
            }
        }
        let Some(record) = self.reader.next(&far, &look)? else { return Ok(None) };
        while record.lent && self.reader.unread() > 0 {
            self.reader.read_word(&far)?;
        }
        let mut bytes = vec![0; self.reader.unread()];
        let len = Spans::with_bytes(&mut bytes, |into| self.reader.read(&far, into));
        assert_eq!((len, self.reader.unread()), (bytes.len(), 0));
        Ok(Some((record.frame.ok_or(Corrupt)?, bytes)))
    }

    fn read(&mut self, in_place: bool) -> Result<(), Corrupt> {
        let taken = self.take(in_place)?;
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
