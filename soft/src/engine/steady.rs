//! Short cuts for a connection in its steady state: nothing is queued, partly moved, refused or awaiting a response.
//!
//! Each does exactly what the general code would, or nothing, and leaves the connection steady.

use dat_core::provider::{Completion, Completions, Segment, WorkId};
use dat_core::{Access, Work};

use super::inbound::{ACK_EVERY, Inbound, PASS_FRAMES};
use super::{Engine, RECEIVES, REQUESTS, Refusal, Request, Stage};
use crate::shared_queue::Segments;
use crate::{Frame, Glance, Kind, Link, Spans};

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
            && self.refusal == Refusal::None
            && self.claimed.is_none()
            && matches!(self.inbound, Inbound::Idle)
    }

    /// Starts a request with one segment, and returns whether it did.
    #[inline(always)]
    pub fn post_steady<L: Link>(&mut self, link: &mut L, id: WorkId, work: &Work, segments: &[Segment; 1]) -> bool {
        let [segment] = segments;
        let (kind, memory, right) = match work {
            Work::Send => return self.send_steady(link, id, segments),
            Work::Write(to) => (Kind::Write, to, Access::empty()),
            Work::Read(from) => (Kind::Read, from, Access::LOCAL_WRITE),
            _ => return false,
        };
        let frame = Frame { key: memory.key, address: memory.address, ..Frame::new(kind, segment.len) };
        let placed = self.requests.is_empty()
            && self.keys.recently_allowed(segment, right)
            // SAFETY: the segment's key was just checked.
            && link.place(&frame, unsafe { Spans::new(segments, segment.len) });
        if placed {
            self.done[REQUESTS].push(Completion::new(id, Ok(())));
        }
        placed
    }

    #[inline(always)]
    fn send_steady<L: Link>(&mut self, link: &mut L, id: WorkId, segments: &[Segment; 1]) -> bool {
        let [segment] = segments;
        let sent = self.keys.recently_allowed(segment, Access::empty())
            // SAFETY: the segment's key was just checked.
            && link.put_message(self.executed, unsafe { Spans::new(segments, segment.len) });
        if sent {
            let (frame, segments) = (Frame::new(Kind::Send, segment.len), Segments::from_buf(*segments));
            self.requests.push_back(Request { id, frame, segments, fenced: false, stage: Stage::Sent(self.sent) });
            self.started += 1;
            self.sent = self.sent.wrapping_add(1);
            (self.barrier, self.told) = (self.sent, self.executed);
            link.flush(false);
        }
        sent
    }

    /// Takes in acknowledgements and whole messages for a consumer that is polling. The completions of the sides
    /// that it is `polling` go straight to `out`, which already has their earlier ones.
    ///
    /// A consumer that `was_idle` gets its first completion at once: looking for a second would cost a cache miss.
    #[inline(always)]
    pub fn poll_steady<L: Link>(
        &mut self,
        link: &mut L,
        out: &mut Completions,
        polling: [bool; 2],
        was_idle: bool,
    ) -> Steady {
        let mut frames = 0;
        while frames < PASS_FRAMES && (frames == 0 || !was_idle || out.is_empty()) {
            let (ack, message) = match link.glance() {
                Glance::Nothing => break,
                Glance::Ack(ack) => (ack, None),
                Glance::Message { ack, start, len } => (ack, Some((start, len))),
                Glance::Other => return Steady::Interrupted,
            };
            if ack != self.acked && !self.take_ack_steady(ack, polling[REQUESTS].then_some(&mut *out)) {
                return Steady::Interrupted;
            }
            if let Some((start, len)) = message {
                let fits =
                    |segment: &Segment| len <= segment.len && self.keys.recently_allowed(segment, Access::LOCAL_WRITE);
                let Some(receive) = self.receives.front().filter(|it| matches!(&it.segments[..], [only] if fits(only)))
                else {
                    return Steady::Interrupted;
                };
                // SAFETY: the receive's key and size were just checked, and the link has `len` bytes at `start`.
                unsafe { Spans::new(&receive.segments[..1], len).copy_from(start) };
                let done = if polling[RECEIVES] { &mut *out } else { &mut self.done[RECEIVES] };
                done.push(Completion::received(receive.id, len));
                self.receives.pop_front();
                self.executed = self.executed.wrapping_add(1);
            }
            link.pass_over(message.map_or(0, |(_, len)| len));
            frames += 1;
        }
        let untold = self.executed.wrapping_sub(self.told);
        if untold >= if frames == 0 { 1 } else { ACK_EVERY } && !self.write_bare(link, Kind::Ack) {
            self.owes_ack = true;
            return Steady::Interrupted;
        }
        if frames > 0 || untold > 0 {
            link.flush(false);
        }
        if frames == 0 { Steady::Idle } else { Steady::Moved }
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
            if let Some(request) = self.requests.front() {
                done.push(Completion::new(request.id, Ok(())));
            }
            self.requests.pop_front();
        }
        (self.acked, self.started) = (ack, self.requests.len());
        true
    }
}
