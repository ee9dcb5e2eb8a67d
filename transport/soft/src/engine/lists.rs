//! Reads, writes and responses that a link takes many at a time, to save system calls.

use dat_core::Access;
use dat_core::provider::{MAX_LIST, Segment};
use smallvec::SmallVec;

use super::{Engine, MAX_READS, Reply, Stage, remote_segment};
use crate::spans::Segments;
use crate::{Frame, Kind, Link, Placement, Spans};

type FrameList<'a> = SmallVec<[(Frame, Spans<'a>); MAX_READS]>;

impl Engine {
    /// The next requests that are unordered, and have one segment and the first's kind and key. Their keys are good.
    fn alike_requests(&mut self) -> impl Iterator<Item = (Frame, &Segment)> {
        let (first, keys, requests) = (self.requests[self.started].frame, &mut self.keys, &self.requests);
        let right = if first.kind == Kind::Read { Access::LOCAL_WRITE } else { Access::empty() };
        (self.started..requests.len()).map_while(move |index| {
            let request = &requests[index];
            let Segments::One(segment) = &request.segments else { return None };
            let is_alike = request.is_unordered && (request.frame.kind, request.frame.key) == (first.kind, first.key);
            let is_ready = request.stage == Stage::Queued && segment.len > 0;
            (is_alike && is_ready && keys.allows_segment(segment, right)).then_some((request.frame, segment))
        })
    }

    /// Has the link carry out unordered reads or writes without the peer. Returns whether it did any.
    #[inline(never)]
    pub(super) fn place_list<L: Link>(&mut self, link: &mut L) -> bool {
        let (first, mut list) = (self.requests[self.started].frame, SmallVec::<[_; MAX_LIST]>::new());
        for (frame, segment) in self.alike_requests().take(L::MAX_PLACEMENTS) {
            // SAFETY: the segment's key was just checked.
            list.push(Placement { address: frame.address, local: unsafe { Spans::of(segment, segment.len) } });
        }
        let placed = link.place_list(&first, &list);
        drop(list);
        (self.started..self.started + placed).for_each(|index| self.requests[index].stage = Stage::Ended(Ok(())));
        self.started += placed;
        placed > 0
    }

    /// Sends unordered writes. Returns whether any left.
    #[inline(never)]
    pub(super) fn write_request_list<L: Link>(&mut self, link: &mut L) -> bool {
        let (ack, mut list) = (self.executed, FrameList::new());
        let is_listed = |(frame, _): &(Frame, _)| frame.kind == Kind::Write && L::LISTED_LENS.contains(&frame.len);
        for (frame, segment) in self.alike_requests().take_while(is_listed).take(MAX_READS) {
            // SAFETY: the segment's key was just checked.
            list.push((Frame { ack, ..frame }, unsafe { Spans::of(segment, segment.len) }));
        }
        let written = if list.len() > 1 { link.begin_list(&list) } else { 0 };
        drop(list);
        for _ in 0..written {
            self.requests[self.started].stage = Stage::Sent(self.sent);
            (self.started, self.sent) = (self.started + 1, self.sent.wrapping_add(1));
            (self.barrier, self.urgent, self.told, self.owes_ack) = (self.sent, true, ack, false);
        }
        written > 0
    }

    /// Sends the responses to the oldest reads. Returns whether any left.
    #[inline(never)]
    pub(super) fn write_response_list<L: Link>(&mut self, link: &mut L) -> bool {
        let (ack, mut list) = (self.executed, FrameList::new());
        for reply in &self.replies {
            let Reply::Read(read) = reply else { break };
            let is_listed = L::LISTED_LENS.contains(&read.len);
            if !is_listed || self.keys.remote(read.key, read.address, read.len, Access::REMOTE_READ).is_none() {
                break;
            }
            // SAFETY: the key was just checked.
            let payload = unsafe { Spans::of(&remote_segment(read)[0], read.len) };
            list.push((Frame { ack, ..Frame::new(Kind::Response, read.len) }, payload));
        }
        let written = link.begin_list(&list);
        if written > 0 {
            self.replies.drain(..written);
            (self.told, self.owes_ack) = (ack, false);
        }
        written > 0
    }
}
