//! Reads and writes whose bytes may land in any order, which a link can carry out many at a time.

use dat_core::Access;
use dat_core::provider::MAX_LIST;
use smallvec::SmallVec;

use super::{Engine, Stage};
use crate::spans::Segments;
use crate::{Kind, Link, Placement, Spans};

impl Engine {
    /// Offers the link the next request with those like it that follow. Returns whether it carried out any.
    #[inline(never)]
    pub(super) fn place_unordered<L: Link>(&mut self, link: &mut L) -> bool {
        let first = self.requests[self.started].frame;
        let right = match first.kind {
            Kind::Read => Access::LOCAL_WRITE,
            Kind::Write => Access::empty(),
            _ => return false,
        };
        let mut list = SmallVec::<[Placement<'_>; MAX_LIST]>::new();
        for index in (self.started..self.requests.len()).take(L::MAX_PLACEMENTS) {
            let request = &self.requests[index];
            let Segments::One(segment) = &request.segments else { break };
            let is_alike = request.is_unordered && (request.frame.kind, request.frame.key) == (first.kind, first.key);
            let is_ready = request.stage == Stage::Queued && segment.len > 0;
            if !(is_alike && is_ready && self.keys.allows_segment(segment, right)) {
                break;
            }
            // SAFETY: the segment's key was just checked.
            list.push(Placement { address: request.frame.address, local: unsafe { Spans::of(segment, segment.len) } });
        }
        let placed = link.place_list(&first, &list);
        drop(list);
        (self.started..self.started + placed).for_each(|index| self.requests[index].stage = Stage::Ended(Ok(())));
        self.started += placed;
        placed > 0
    }
}
