//! Payloads that stay where they are, for the peer to fetch in one copy.

use std::sync::atomic::Ordering::Relaxed;

use soft::{Down, Frame, Kind, Spans};

use super::ShmLink;
use crate::access::MAX_ACCESS;
use crate::arena::Locator;
use crate::descriptor::Descriptor;
use crate::ring::{Corrupt, MAX_RECORD_PAYLOAD};
use crate::segment::{COPY_CALLS, MAPPING, NOT_IN_ARENA};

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

    /// Writes a frame whose payload the peer is to fetch, and returns whether there was room. It gives `None` if the
    /// payload had better be copied.
    #[inline(never)]
    pub(super) fn write_rendezvous(&mut self, frame: Frame, payload: Spans<'_>) -> Option<bool> {
        (self.describe(frame.kind, payload) && size_of_val(&self.descriptors[..]) <= MAX_RECORD_PAYLOAD).then(|| {
            let write = |words: Spans<'_>| self.writer.write(&self.segment, Some(&frame), words, true);
            Spans::with_words(&self.descriptors, write).is_some()
        })
    }

    fn describe(&mut self, kind: Kind, payload: Spans<'_>) -> bool {
        // Two cores that copy through the ring at once beat the system call that fetches from the heap. They also beat a fetch
        // from the arena, after which the sender must take each line of its buffer back from the receiver's cache.
        if kind == Kind::Send && self.both_sides_poll() {
            return false;
        }
        let paths = self.peer_paths();
        self.descriptors.clear();
        payload.pieces().all(|(start, len)| {
            let (address, len) = (start.addr() as u64, len as u64);
            let offset = locate(&mut self.locator, paths, address, len);
            offset.inspect(|&offset| self.descriptors.extend(Descriptor { address, offset, len }.encode())).is_some()
        })
    }

    #[inline(never)]
    pub(super) fn take_descriptors(&mut self) -> Result<(), Corrupt> {
        let mut total = 0u64;
        while self.reader.unread() > 0 {
            let mut word = || self.reader.read_word();
            let descriptor = Descriptor::decode([word()?, word()?, word()?, word()?])?;
            total = total.saturating_add(descriptor.len);
            self.fetches.push_back(descriptor);
        }
        if total == self.owed as u64 { Ok(()) } else { Err(Corrupt) }
    }

    /// Uses up `len` bytes of the descriptors, and returns how many that was.
    pub(super) fn skip_fetches(&mut self, len: usize) -> usize {
        let mut done = 0;
        while let Some(descriptor) = self.fetches.front_mut().filter(|_| done < len) {
            let part = descriptor.len.min((len - done) as u64);
            *descriptor = descriptor.after(part);
            if descriptor.len == 0 {
                self.fetches.pop_front();
            }
            done += part as usize;
        }
        self.owed -= done;
        done
    }

    #[inline(never)]
    pub(super) fn fetch(&mut self, into: Spans<'_>) -> Result<usize, Down> {
        let mut done = 0;
        while let Some(&descriptor) = self.fetches.front().filter(|_| done < into.len() && !self.out_of_reach) {
            self.check_open()?;
            let part = into.after(done).first(descriptor.len.min(MAX_ACCESS as u64) as usize);
            if self.reach.fetch(&self.segment, Descriptor { len: part.len() as u64, ..descriptor }, part) {
                done += self.skip_fetches(part.len());
            } else {
                self.check_open()?;
                self.out_of_reach = true;
            }
        }
        Ok(done)
    }
}
