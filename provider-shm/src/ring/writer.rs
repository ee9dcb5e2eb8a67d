//! The side that fills a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use soft::{Frame, Kind, Spans};

use super::{EXTENDED, EXTENDED_HEADER, IN_FLIGHT_SHIFT, KIND_SHIFT, LEN_SHIFT, MAX_IN_FLIGHT, MAX_RECORD_PAYLOAD};
use super::{Position, RENDEZVOUS, RING_BYTES, STAMP_SHIFT, WORD, payload_of};
use crate::atomic::AtomicU64;
use crate::segment::Segment;

/// The reader's cache has the lines of the last lap. Each post ends with a fence, which would wait for every line to come
/// back, so they are asked for this far ahead. Each is asked for many times, since the reader's prefetcher takes some back.
const PREFETCH_AHEAD: usize = 512;
/// A longer payload is copied by whole lines, which the processor takes without reading them. Asking first only slows that.
const PREFETCH_UP_TO: usize = 2048;

/// Asks for the [`PREFETCH_AHEAD`] bytes that follow the line of `word`.
#[inline(always)]
fn prefetch_for_writing(word: *const AtomicU64) {
    // SAFETY: a prefetch changes nothing that a program can see. The x86-64 processors that lack this one ignore it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            ".irp line, 1, 2, 3, 4, 5, 6, 7, 8", "prefetchw [{} + 64 * \\line]", ".endr",
            in(reg) word, options(nostack, readonly, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            ".irp line, 1, 2, 3, 4, 5, 6, 7, 8", "prfm pstl1keep, [{}, #(64 * \\line)]", ".endr",
            in(reg) word, options(nostack, readonly, preserves_flags),
        );
    }
}

/// The same for as much as a long payload takes.
#[inline(never)]
fn prefetch_long(record: &[AtomicU64], len: usize) {
    if len <= PREFETCH_UP_TO {
        record
            .chunks_exact(PREFETCH_AHEAD / WORD)
            .take(len / PREFETCH_AHEAD + 1)
            .for_each(|part| prefetch_for_writing(part.as_ptr()));
    }
}

#[derive(Default)]
pub struct Writer {
    position: Position,
    /// The bytes that the reader had taken when that was last read.
    consumed: u64,
    pub corrupt: bool,
}

impl Writer {
    /// The records written, ever.
    #[inline(always)]
    pub fn records(&self) -> u64 {
        self.position.records
    }

    /// Takes the next record's line from the reader, so that the fence after that record need not wait for it.
    #[inline(always)]
    pub fn prefetch(&self, segment: &Segment) {
        let word = segment.our_ring().record(self.position.bytes).as_ptr();
        // SAFETY: as in `prefetch_for_writing`.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) word, options(nostack, readonly, preserves_flags));
        }
    }

    /// Whether `len` more bytes fit, looking at the reader only if that is not known.
    #[inline(always)]
    pub fn has_room(&mut self, segment: &Segment, len: usize) -> bool {
        let end = self.position.bytes + len as u64;
        end <= self.consumed + RING_BYTES as u64 || end <= self.look_at_reader(segment) + RING_BYTES as u64
    }

    #[cold]
    #[inline(never)]
    fn look_at_reader(&mut self, segment: &Segment) -> u64 {
        match segment.theirs().consumed.0.load(Acquire) {
            consumed if (self.consumed..=self.position.bytes).contains(&consumed) => self.consumed = consumed,
            _ => self.corrupt = true,
        }
        self.consumed
    }

    /// Writes one record, if there is room, and returns how much of the payload it took. With no frame, it continues the
    /// last. A payload of rendezvous descriptors must fit one record.
    #[inline(always)]
    pub fn write(
        &mut self,
        segment: &Segment,
        frame: Option<&Frame>,
        payload: Spans<'_>,
        rendezvous: bool,
    ) -> Option<usize> {
        let len = payload.len().min(MAX_RECORD_PAYLOAD);
        let extension = frame.filter(|frame| rendezvous || !frame.kind.is_short() || frame.len as usize != len);
        let lead = self.position.lead(if extension.is_some() { EXTENDED_HEADER } else { WORD }, len);
        let next = self.position.after(lead, len);
        if !self.has_room(segment, (next.bytes - self.position.bytes) as usize + WORD) {
            return None;
        }
        let ring = segment.our_ring();
        let record = ring.record(self.position.bytes);
        // SAFETY: any record has room for a header and this much payload.
        unsafe { payload.first(len).copy_to(payload_of(record, lead)) };
        let mut first = self.position.stamp() << STAMP_SHIFT | (len as u64) << LEN_SHIFT;
        if let Some(frame) = frame {
            let in_flight = if frame.kind == Kind::Send { frame.operand.min(MAX_IN_FLIGHT) } else { 0 };
            first |= in_flight << IN_FLIGHT_SHIFT | (frame.kind as u64) << KIND_SHIFT | u64::from(frame.ack);
        }
        if let Some(frame) = extension {
            let fields = [u64::from(frame.len) | u64::from(frame.key) << 32, frame.address, frame.operand, frame.swap];
            (0..fields.len()).for_each(|index| record[1 + index].store(fields[index], Relaxed));
            first |= EXTENDED | if rendezvous { RENDEZVOUS } else { 0 };
        }
        ring.record(next.bytes)[0].store(0, Relaxed);
        record[0].store(first, Release);
        let following = ring.record(next.bytes);
        if len < PREFETCH_AHEAD {
            prefetch_for_writing(following.as_ptr())
        } else {
            prefetch_long(following, len)
        }
        self.position = next;
        Some(len)
    }
}
