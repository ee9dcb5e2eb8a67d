//! Sends and acknowledgements that pass whole: through the hatch, in one record, or as one loan from the arena.

use std::ptr::NonNull;

use soft::{Frame, Glance, Kind, NeedsMore, Put, STREAM_DEPTH, Spans};

use super::ShmLink;
use super::loans::{FETCH_HEAP_FROM, locate};
use crate::hatch::{self, Note};
use crate::loan::{LOAN_WORDS, Loan};
use crate::ring::{Corrupt, MAX_RECORD_PAYLOAD, SLOT_PAYLOAD, Whole};
use crate::segment::MAPPING;

/// The marks of a glance that are not a number of cells.
const IN_HATCH: u32 = u32::MAX - 1;
const BORROWED: u32 = u32::MAX;

impl From<Corrupt> for NeedsMore {
    #[inline(always)]
    fn from(_: Corrupt) -> Self {
        Self
    }
}

impl ShmLink {
    #[inline(always)]
    pub(super) fn put_whole(&mut self, ack: u32, payload: Spans<'_>, in_flight: u32) -> Put {
        let put = if in_flight == 0 && payload.len() <= hatch::MAX_PAYLOAD {
            self.hatch.put(&self.segment, self.writer.records(), ack, payload);
            Put::Copied
        } else if payload.len() > SLOT_PAYLOAD {
            // A copy made here keeps the other branches from putting the payload in memory.
            self.put_longer(ack, payload.first(payload.len()), in_flight)
        } else if self.writer.write_in_slot(&self.segment, ack, payload, None, in_flight) {
            Put::Copied
        } else {
            Put::Nothing
        };
        if put != Put::Nothing {
            self.wrote();
        }
        put
    }

    #[inline(always)]
    pub(super) fn show_whole(&mut self) -> Result<Option<Glance>, NeedsMore> {
        let look = self.reader.look(&self.segment);
        if let Some(Note { ack, start, len }) = self.hatch.peek(&self.segment, self.reader.records())? {
            return Ok(Some(Glance { ack, message: Some((start, len)), in_flight: 0, mark: IN_HATCH }));
        }
        if !look.is_written()? {
            return if self.is_open() { Ok(None) } else { Err(NeedsMore) };
        }
        let (ack, in_flight, short) = (look.ack(), look.in_flight(), look.short_send());
        // Only a stream is far enough ahead for slots to be fetched early.
        if in_flight >= STREAM_DEPTH {
            self.reader.fetch_ahead(&self.segment, short.map_or(0, |(_, len)| len as usize));
        }
        if short.is_some() {
            return Ok(Some(Glance { ack, message: short, in_flight, mark: 0 }));
        }
        let (message, mark) = match self.reader.whole(&self.segment, &look) {
            Whole::Send { start, len, cells } => (Some((start, len)), cells),
            Whole::Ack => (None, 0),
            Whole::Lent { loan, len } => (Some((self.borrow(loan, len).ok_or(NeedsMore)?, len)), BORROWED),
            Whole::Other => return Err(NeedsMore),
        };
        Ok(Some(Glance { ack, message, in_flight, mark }))
    }

    #[inline(always)]
    pub(super) fn take_whole(&mut self, mark: u32) -> bool {
        match mark {
            IN_HATCH => self.hatch.take(),
            BORROWED => {
                if !self.end_shown_loan() {
                    return false;
                }
                self.reader.pass_over(&self.segment, 0);
            }
            cells => self.reader.pass_over(&self.segment, cells),
        }
        true
    }

    /// Writes a send that is too long for a slot.
    #[inline(never)]
    fn put_longer(&mut self, ack: u32, payload: Spans<'_>, in_flight: u32) -> Put {
        let (len, paths) = (payload.len(), self.peer_paths() & MAPPING);
        if len <= MAX_RECORD_PAYLOAD
            && let Some(address) = payload.address()
            && let Some(offset) = locate(&mut self.locator, paths, address, len as u64)
        {
            let loan = Loan { address, offset, len: len as u64 }.encode();
            let written = Spans::with_words(&loan, |loan| {
                self.writer.write_in_slot(&self.segment, ack, loan, Some(len as u32), in_flight)
            });
            return if written { Put::Lent } else { Put::Nothing };
        }
        let frame = Frame { ack, ..Frame::new(Kind::Send, len as u32) };
        let whole = len < FETCH_HEAP_FROM && self.writer.takes_whole(&self.segment, len);
        if whole && self.writer.write(&self.segment, Some(&frame), payload, false).is_some() {
            Put::Copied
        } else {
            Put::Nothing
        }
    }

    /// Where a send that is lent in one piece can be read, if it lies in the arena.
    #[inline(always)]
    fn borrow(&mut self, loan: [u64; LOAN_WORDS], len: u32) -> Option<NonNull<u8>> {
        let loan = Loan::decode(loan).ok().filter(|loan| loan.len == u64::from(len) && self.is_open())?;
        let start = self.reach.begin_fetch(&self.segment, loan)?;
        self.shows_loan = true;
        NonNull::new(start)
    }
}
