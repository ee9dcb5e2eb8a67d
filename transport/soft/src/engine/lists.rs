//! Reads, writes and responses that a link takes many at a time, to save system calls.

use dat_core::provider::{Ring, Segment};
use dat_core::{Access, Op, PostFlags};
use smallvec::SmallVec;

use super::outbound::Written;
use super::{Engine, Reply, Stage, numbers, remote_segment};
use crate::{Frame, Kind, Link, Placement, Spans};

/// The most frames that a link is offered at once.
const MAX_LISTED: usize = 256;

type FrameList<'a> = SmallVec<[(Frame, Spans<'a>); 32]>;

impl Engine {
    /// The next requests that are unordered, and have one segment and the first's kind, and its key unless they
    /// may have `any_key`. Their local keys are good.
    fn alike_requests<'a>(
        &'a mut self,
        ring: &'a Ring,
        first: &'a Frame,
        any_key: bool,
    ) -> impl Iterator<Item = (Frame, &'a Segment)> {
        let op = ring.entry(ring.started()).op();
        let right = if op == Op::Read { Access::LOCAL_WRITE } else { Access::empty() };
        numbers(ring.started(), self.admitted).map_while(move |number| {
            let entry = ring.entry(number);
            let (segment, remote) = (entry.only_segment()?, entry.remote());
            let is_alike = entry.flags().contains(PostFlags::UNORDERED)
                && entry.op() == op
                && (any_key || remote.key == first.key);
            let is_ready = Stage::Queued.is(entry) && segment.len > 0 && !self.is_failing(number);
            let frame = Frame { key: remote.key, address: remote.address, len: segment.len, ..*first };
            (is_alike && is_ready && self.keys.allows_segment(segment, right)).then_some((frame, segment))
        })
    }

    /// Has the link carry out unordered reads or writes without the peer. Returns whether it did any.
    #[inline(never)]
    pub(super) fn place_list<L: Link>(&mut self, link: &mut L, ring: &mut Ring, first: &Frame) -> bool {
        let mut list = SmallVec::<[_; 32]>::new();
        for (frame, segment) in
            self.alike_requests(ring, first, link.lists_other_keys(first.key)).take(L::MAX_PLACEMENTS)
        {
            // SAFETY: the segment's key was just checked.
            let local = unsafe { Spans::of(segment, segment.len) };
            list.push(Placement { key: frame.key, address: frame.address, local });
        }
        let placed = link.place_list(first, &list);
        drop(list);
        (0..placed).for_each(|_| self.skip_request(ring));
        placed > 0
    }

    /// Sends unordered writes. Returns whether any left.
    #[inline(never)]
    pub(super) fn write_request_list<L: Link>(&mut self, link: &mut L, ring: &mut Ring, first: &Frame) -> bool {
        let (ack, mut list) = (self.executed, FrameList::new());
        let is_listed = |(frame, _): &(Frame, _)| frame.kind == Kind::Write && L::LISTED_LENS.contains(&frame.len);
        for (frame, segment) in self.alike_requests(ring, first, true).take_while(is_listed).take(MAX_LISTED) {
            // SAFETY: the segment's key was just checked.
            list.push((Frame { ack, ..frame }, unsafe { Spans::of(segment, segment.len) }));
        }
        let written = if list.len() > 1 { link.begin_list(&list) } else { 0 };
        drop(list);
        for _ in 0..written {
            self.record_request(ring.entry_mut(ring.started()), Kind::Write, Written::All, true);
            ring.start();
        }
        written > 0
    }

    /// Sends the responses to the oldest reads. Returns whether any left.
    #[inline(never)]
    pub(super) fn write_response_list<L: Link>(&mut self, link: &mut L) -> bool {
        let (ack, mut list) = (self.executed, FrameList::new());
        for reply in self.replies.iter().take(MAX_LISTED) {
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
