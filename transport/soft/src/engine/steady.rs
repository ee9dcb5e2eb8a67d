//! Short cuts for a connection in its steady state: nothing is queued, partly moved, refused or awaiting a response.
//!
//! Each does exactly what the general code would, or nothing, and leaves the connection steady.

use dat_core::Access;
use dat_core::provider::{Completion, Completions, Segment, WorkId};

use super::inbound::{ACK_EVERY, Inbound, PASS_FRAMES};
use super::{Engine, RECEIVES, REQUESTS, Request, Rnr, Stage};
use crate::shared_queue::Receive;
use crate::spans::Segments;
use crate::{Frame, Glance, Kind, Link, Put, STREAM_DEPTH, Spans};

/// A stream is taken to have paused, and is acknowledged in full, after this many polls that found nothing.
const STREAM_LULL: u32 = 32;

/// How a steady pass ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Steady {
    Idle,
    Moved,
    /// It met something that takes the general code.
    Interrupted,
}

impl Engine {
    pub fn is_steady(&self) -> bool {
        !self.is_blocked()
            && !self.paused
            && self.rnr == Rnr::None
            && self.claimed.is_none()
            && matches!(self.inbound, Inbound::Idle)
    }

    /// Carries out a write or read without the peer, and returns whether it did.
    #[inline(always)]
    pub fn place_steady<L: Link>(&mut self, link: &mut L, id: WorkId, request: &Frame, segment: &Segment) -> bool {
        let right = if request.kind.is_answered() { Access::LOCAL_WRITE } else { Access::empty() };
        let placed = self.requests.is_empty()
            && self.keys.recently_allowed(segment, right)
            // SAFETY: the segment's key was just checked.
            && link.place(request, unsafe { Spans::of(segment, segment.len) });
        if placed {
            self.done[REQUESTS].push(Completion::new(id, Ok(())));
        }
        placed
    }

    /// Starts a send, and returns whether it did.
    #[inline(always)]
    pub fn send_steady<L: Link>(&mut self, link: &mut L, id: WorkId, segment: &Segment) -> bool {
        let segment = &{ *segment };
        if !self.keys.recently_allowed(segment, Access::empty()) {
            return false;
        }
        // SAFETY: the segment's key was just checked.
        let payload = unsafe { Spans::of(segment, segment.len) };
        let put = link.put_message(self.executed, payload, self.sent.wrapping_sub(self.acked));
        if put == Put::Nothing {
            return false;
        }
        let (frame, segments, stage) =
            (Frame::new(Kind::Send, segment.len), Segments::One(*segment), Stage::Sent(self.sent));
        self.requests.push_back(Request { id, frame, segments, fenced: false, lent: put == Put::Lent, stage });
        self.started += 1;
        self.sent = self.sent.wrapping_add(1);
        (self.barrier, self.told) = (self.sent, self.executed);
        link.flush(false);
        true
    }

    /// Takes in acknowledgements and whole messages for a consumer that is polling, and whose last `idle` polls found
    /// none. The completions of the sides that it is `polling` go straight to `out`, which already has their earlier ones.
    #[inline(always)]
    pub fn poll_steady<L: Link>(
        &mut self,
        link: &mut L,
        out: &mut Completions,
        polling: [bool; 2],
        idle: u32,
    ) -> Steady {
        match link.glance() {
            Ok(Some(glance)) if self.take_frame(link, glance, out, polling) => {
                // A consumer gets a lone message at once: looking for a second would cost a cache miss.
                if glance.in_flight > 0 && (idle == 0 || glance.in_flight >= STREAM_DEPTH) {
                    return self.take_more_frames(link, out, polling);
                }
                self.end_pass(link)
            }
            Ok(None) if self.executed == self.told || (idle < STREAM_LULL && self.peer_in_flight >= STREAM_DEPTH) => {
                Steady::Idle
            }
            Ok(None) if self.acknowledge(link) => Steady::Idle,
            _ => Steady::Interrupted,
        }
    }

    #[inline(never)]
    fn take_more_frames<L: Link>(&mut self, link: &mut L, out: &mut Completions, polling: [bool; 2]) -> Steady {
        for _ in 1..PASS_FRAMES {
            match link.glance() {
                Ok(Some(glance)) if self.take_frame(link, glance, out, polling) => {}
                Ok(None) => break,
                _ => return Steady::Interrupted,
            }
        }
        self.end_pass(link)
    }

    #[inline(always)]
    fn end_pass<L: Link>(&mut self, link: &mut L) -> Steady {
        // Each acknowledgement costs the peer a cache miss, and with half of its window left it is not waiting for one.
        if self.executed.wrapping_sub(self.told) < ACK_EVERY.max(self.peer_in_flight / 2) {
            link.flush(false);
        } else if !self.acknowledge(link) {
            return Steady::Interrupted;
        }
        Steady::Moved
    }

    /// Returns whether it could.
    #[inline(always)]
    fn take_frame<L: Link>(&mut self, link: &mut L, glance: Glance, out: &mut Completions, polling: [bool; 2]) -> bool {
        let Glance { ack, message, in_flight, mark } = glance;
        if ack != self.acked && !self.take_ack_steady(ack, polling[REQUESTS].then_some(&mut *out)) {
            return false;
        }
        let Some((start, len)) = message else { return link.pass_over(mark) };
        let Some(&Receive { id, segments: Segments::One(segment) }) = self.receives.front() else { return false };
        if len > segment.len || !self.keys.recently_allowed(&segment, Access::LOCAL_WRITE) {
            return false;
        }
        // SAFETY: the receive's key and size were just checked, and the link has `len` bytes at `start`.
        unsafe { Spans::of(&segment, len).copy_from(start.as_ptr()) };
        if !link.pass_over(mark) {
            return false;
        }
        // It has one segment, and so nothing to drop.
        std::mem::forget(self.receives.pop_front());
        if polling[RECEIVES] { out } else { &mut self.done[RECEIVES] }.push(Completion::received(id, len));
        (self.executed, self.peer_in_flight) = (self.executed.wrapping_add(1), in_flight);
        true
    }

    #[inline(never)]
    fn acknowledge<L: Link>(&mut self, link: &mut L) -> bool {
        self.owes_ack = !self.write_bare(link, Kind::Ack);
        link.flush(false);
        !self.owes_ack
    }

    /// Completes the requests that `ack` covers, and returns whether it could.
    #[inline(always)]
    fn take_ack_steady(&mut self, ack: u32, out: Option<&mut Completions>) -> bool {
        // With as many requests as unacknowledged numbers, none of them ended without being sent.
        let (covered, awaited) = (ack.wrapping_sub(self.acked), self.sent.wrapping_sub(self.acked));
        if covered > awaited || self.requests.len() != awaited as usize {
            return false;
        }
        let done = out.unwrap_or(&mut self.done[REQUESTS]);
        for _ in 0..covered {
            if let Some(request) = self.requests.pop_front() {
                done.push(Completion::new(request.id, Ok(())));
            }
        }
        (self.acked, self.started) = (ack, self.requests.len());
        true
    }
}
