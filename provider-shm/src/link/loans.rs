//! Payloads that stay where they are, for the peer to fetch in one copy.

use std::sync::atomic::Ordering::Relaxed;

use soft::{Down, Spans};

use super::ShmLink;
use crate::access::MAX_ACCESS;
use crate::arena::Locator;
use crate::loan::Loan;
use crate::ring::Corrupt;
use crate::segment::{COPY_CALLS, MAPPING, NOT_IN_ARENA};

/// Below this, two copies through the ring beat the system call that fetches from the heap, even with a wait for room.
pub(super) const FETCH_HEAP_FROM: usize = 16 * 1024;

/// The place in the arena, or `NOT_IN_ARENA`, at which a peer with these paths reaches some memory, if it can.
#[inline(always)]
pub(super) fn locate(locator: &mut Locator, paths: u32, address: u64, len: u64) -> Option<u64> {
    let offset = if paths & MAPPING == 0 { None } else { locator.locate(address, len) };
    offset.or((paths & COPY_CALLS != 0).then_some(NOT_IN_ARENA))
}

impl ShmLink {
    /// The ways in which the peer may reach this side's memory. A copy call can be fenced only if its process can be seen.
    #[inline(always)]
    pub(super) fn peer_paths(&self) -> u32 {
        let allowed = if self.reach.peer.process.is_visible() { MAPPING | COPY_CALLS } else { MAPPING };
        self.segment.theirs().paths.0.load(Relaxed) & allowed
    }

    /// Describes a payload in `lending`, if the peer had better fetch it.
    pub(super) fn describe(&mut self, payload: Spans<'_>) -> bool {
        let paths = self.peer_paths() & if payload.len() < FETCH_HEAP_FROM { MAPPING } else { MAPPING | COPY_CALLS };
        self.lending.clear();
        payload.pieces().all(|(start, len)| {
            let (address, len) = (start.addr() as u64, len as u64);
            let offset = locate(&mut self.locator, paths, address, len);
            offset.inspect(|&offset| self.lending.extend(Loan { address, offset, len }.encode())).is_some()
        })
    }

    pub(super) fn take_loans(&mut self) -> Result<(), Corrupt> {
        let mut total = 0u64;
        while self.reader.unread() > 0 {
            let mut word = || self.reader.read_word(&self.segment);
            let loan = Loan::decode([word()?, word()?, word()?, word()?])?;
            total = total.saturating_add(loan.len);
            self.borrowed.push_back(loan);
        }
        if total == self.owed as u64 { Ok(()) } else { Err(Corrupt) }
    }

    /// Uses up `len` bytes of the loans, and returns how many that was.
    pub(super) fn skip_loans(&mut self, len: usize) -> usize {
        let mut done = 0;
        while let Some(loan) = self.borrowed.front_mut().filter(|_| done < len) {
            let part = loan.len.min((len - done) as u64);
            *loan = loan.after(part);
            if loan.len == 0 {
                self.borrowed.pop_front();
            }
            done += part as usize;
        }
        self.owed -= done;
        done
    }

    pub(super) fn fetch(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        let mut done = 0;
        while let Some(&loan) = self.borrowed.front().filter(|_| done < into.len() && !self.out_of_reach) {
            self.check_open()?;
            let part = into.after(done).first(loan.len.min(MAX_ACCESS as u64) as usize);
            if self.reach.fetch(&self.segment, Loan { len: part.len() as u64, ..loan }, part) {
                done += self.skip_loans(part.len());
            } else {
                self.check_open()?;
                self.out_of_reach = true;
            }
        }
        Ok(done)
    }

    /// Ends the fetch that a glance began. Returns whether what was read counts.
    #[inline(always)]
    pub(super) fn end_shown_loan(&mut self) -> bool {
        std::mem::take(&mut self.shows_loan) && self.reach.end_fetch(&self.segment)
    }
}
