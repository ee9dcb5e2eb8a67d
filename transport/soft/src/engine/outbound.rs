//! Writing: control frames first, then responses, then requests in order.

use std::time::Instant;

use dat_core::provider::{Ring, Rings, Side, WorkEntry};
use dat_core::{Access, DtoStatus, Op, PostFlags};

use super::{Engine, Rnr, Stage, Step, broken, numbers, remote_segment};
use crate::spans::keyless;
use crate::{Frame, Kind, Link, Spans};

/// The frame whose payload is partly written, and how much of it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outbound {
    Idle,
    Request(usize),
    Reply(usize),
}

/// A frame that is not one of this side's requests.
pub(crate) enum Reply {
    /// The request, whose key is checked again for each piece, since it may be revoked in between.
    Read(Frame),
    Atomic([u8; 8]),
    /// On a route, which carries nothing else: a datagram, with its queue pair's number.
    Datagram(u32, Vec<u8>),
}

/// How far one frame got.
#[derive(Clone, Copy)]
pub(super) enum Written {
    Nothing,
    Part(usize),
    All,
}

#[inline(always)]
fn write<L: Link>(link: &mut L, frame: &Frame, payload: Spans<'_>, done: Option<usize>, lasting: bool) -> Written {
    let done = match done {
        Some(done) => Some(done + link.resume(payload.after(done))),
        None => link.begin(frame, payload, lasting),
    };
    match done {
        None => Written::Nothing,
        Some(done) if done < payload.len() => Written::Part(done),
        Some(_) => Written::All,
    }
}

/// Gives `None` for a bind, which no frame carries.
pub(super) fn frame_of(ring: &Ring, number: u32) -> Option<Frame> {
    let entry = ring.entry(number);
    let frame = Frame::for_work(&ring.work(number)?, entry.byte_len())?;
    let is_placed = Stage::Placed.is(entry) || Stage::SentImmediate.is(entry);
    Some(if is_placed { Frame { kind: Kind::Immediate, ..frame } } else { frame })
}

impl Engine {
    /// Starts the sends that have just been posted on a [plain](Self::is_plain) queue pair. Returns false if it leaves
    /// any request for [`transmit`](Self::transmit).
    #[inline(always)]
    pub fn start_sends<L: Link>(&mut self, link: &mut L, ring: &mut Ring) -> bool {
        if ring.started() == ring.posted() {
            return false;
        }
        loop {
            let entry = ring.entry_mut(ring.started());
            let Some(&segment) = entry.only_segment().filter(|_| entry.is_plain_send()) else { return false };
            if !self.keys.allows_segment(&segment, Access::empty()) {
                return false;
            }
            // SAFETY: the segment's key was just checked.
            let payload = unsafe { Spans::of(&segment, segment.len) };
            let written = self.write_request(link, Frame::new(Kind::Send, segment.len), payload, None);
            if !self.record_request(entry, Kind::Send, written, true) {
                return false;
            }
            ring.start();
            if ring.started() == ring.posted() {
                self.admitted = ring.posted();
                return true;
            }
        }
    }

    /// Writes all that can leave, and returns whether any frame did.
    #[inline(never)]
    pub fn transmit<L: Link>(&mut self, link: &mut L, rings: &mut Rings) -> Step<bool> {
        let mut moved = false;
        if self.outbound != Outbound::Idle || self.owes_frames() {
            moved = self.write_owed(link, rings)?;
            if self.outbound != Outbound::Idle || self.owes_frames() {
                return Ok(moved);
            }
        }
        while rings.requests.started() != self.admitted && self.start_request(link, rings)? {
            moved = true;
        }
        Ok(moved | (self.owes_ack && self.outbound == Outbound::Idle && self.write_bare(link, Kind::Ack)))
    }

    /// Writes what fits of the responses that are owed, so that reads before a faulty request still succeed.
    pub fn answer_before_closing<L: Link>(&mut self, link: &mut L, rings: &mut Rings) {
        self.frozen = true;
        if !self.replies.is_empty() {
            // The connection is stopping whatever this finds.
            let _ = self.transmit(link, rings);
        }
    }

    /// Finishes the frame that is partly written, and writes those that come before any request.
    #[inline(never)]
    fn write_owed<L: Link>(&mut self, link: &mut L, rings: &mut Rings) -> Step<bool> {
        let mut moved = false;
        while match self.outbound {
            Outbound::Request(done) => self.resume_request(link, rings, done)?,
            Outbound::Reply(done) => self.write_reply(link, Some(done))?,
            Outbound::Idle if self.must_restart || matches!(self.rnr, Rnr::OwesNotReady | Rnr::OwesReady) => {
                self.write_flow_control(link, rings)
            }
            Outbound::Idle => {
                let is_list = !L::LISTED_LENS.is_empty() && self.replies.len() > 1;
                is_list && self.write_response_list(link) || !self.replies.is_empty() && self.write_reply(link, None)?
            }
        } {
            moved = true;
        }
        Ok(moved)
    }

    #[inline]
    fn stamped(&self, frame: Frame) -> Frame {
        Frame { ack: self.executed, ..frame }
    }

    /// Records how far a frame got, and returns whether it is whole.
    #[inline(always)]
    fn record(&mut self, written: Written, fresh: bool, part: fn(usize) -> Outbound) -> bool {
        if fresh && !matches!(written, Written::Nothing) {
            self.told = self.executed;
            self.owes_ack = false;
        }
        match written {
            Written::All if fresh => return true,
            Written::All => {
                self.outbound = Outbound::Idle;
                return true;
            }
            Written::Part(done) => self.outbound = part(done),
            Written::Nothing => {}
        }
        self.found_link_full = true;
        self.is_plain = false;
        false
    }

    #[inline(never)]
    fn write_bare<L: Link>(&mut self, link: &mut L, kind: Kind) -> bool {
        self.sent_at_bare_ack = Some(self.sent);
        let written = write(link, &self.stamped(Frame::new(kind, 0)), Spans::EMPTY, None, false);
        self.record(written, true, |_| Outbound::Idle)
    }

    #[cold]
    fn write_flow_control<L: Link>(&mut self, link: &mut L, rings: &mut Rings) -> bool {
        let (kind, next) = match self.rnr {
            Rnr::OwesNotReady => (Kind::NotReady, Rnr::AwaitsReceive),
            Rnr::OwesReady => (Kind::Ready, Rnr::AwaitsRestart),
            other => (Kind::Restart, other),
        };
        if !self.write_bare(link, kind) {
            return false;
        }
        self.rnr = next;
        self.review_rnr(rings);
        self.urgent |= kind == Kind::Ready;
        if kind == Kind::Restart {
            self.rewind(&mut rings.requests);
        }
        true
    }

    /// Queues again every request that the peer discarded.
    fn rewind(&mut self, ring: &mut Ring) {
        for number in numbers(ring.done(), ring.started()).rev() {
            let entry = ring.entry_mut(number);
            if Stage::has_left(entry) && !self.is_acked(entry.tag) {
                self.reads_out -= usize::from(Stage::Asked.is(entry));
                if Stage::SentImmediate.is(entry) { Stage::Placed } else { Stage::Queued }.set(entry, 0);
                ring.set_started(number);
            }
        }
        (self.sent, self.barrier) = (self.acked, self.acked);
        (self.paused, self.must_restart) = (false, false);
        // They keep their numbers, but the wake-up that they had was spent on refusing them.
        self.woken_through = None;
    }

    fn write_reply<L: Link>(&mut self, link: &mut L, done: Option<usize>) -> Step<bool> {
        let (kind, key, source) = match self.replies.front() {
            Some(Reply::Read(read))
                if read.len == 0
                    || self.keys.remote(read.key, read.address, read.len, Access::REMOTE_READ).is_some() =>
            {
                (Kind::Response, 0, remote_segment(read))
            }
            Some(Reply::Atomic(old)) => (Kind::Response, 0, keyless(old.as_ptr(), old.len())),
            Some(Reply::Datagram(number, bytes)) => (Kind::Datagram, *number, keyless(bytes.as_ptr(), bytes.len())),
            _ => return broken("memory was revoked while the peer was reading it", Some(DtoStatus::BadResponse)),
        };
        // SAFETY: the source is memory whose key was just checked, or the queued value itself.
        let payload = unsafe { Spans::new(&source, source[0].len) };
        let written =
            write(link, &self.stamped(Frame { key, ..Frame::new(kind, source[0].len) }), payload, done, false);
        let whole = self.record(written, done.is_none(), Outbound::Reply);
        if whole {
            self.replies.pop_front();
        }
        Ok(whole)
    }

    /// Starts the next request, and returns whether the one after it may follow.
    fn start_request<L: Link>(&mut self, link: &mut L, rings: &mut Rings) -> Step<bool> {
        let (ring, may_bypass) = (&mut rings.requests, self.reads_out == 0 && !self.is_before_barrier());
        let number = ring.started();
        let flags = ring.entry(number).flags();
        if self.frozen || self.is_failing(number) {
            return self.complete(rings).map(|()| false);
        }
        let Some(mut frame) = frame_of(ring, number).filter(|_| !Stage::Ended.is(ring.entry(number))) else {
            return self.end_request(rings);
        };
        if self.paused || (flags.contains(PostFlags::FENCE) && self.reads_out > 0) {
            return Ok(false);
        }
        if flags.contains(PostFlags::UNORDERED) {
            if L::MAX_PLACEMENTS > 0 && may_bypass && self.place_list(link, ring, &frame) {
                return self.complete(rings).map(|()| true);
            }
            if !L::LISTED_LENS.is_empty() && self.write_request_list(link, ring, &frame) {
                return Ok(true);
            }
        }
        let (kind, segments) = (frame.kind, ring.segments(number));
        let right = if kind.is_answered() { Access::LOCAL_WRITE } else { Access::empty() };
        if !self.keys.allows_local(segments, right) {
            return self.fail_request(rings, DtoStatus::LocalProtection);
        }
        if kind.right().is_some() {
            // SAFETY: the segments' keys were just checked.
            if may_bypass && link.place(&frame, unsafe { Spans::new(segments, frame.len) }) {
                if kind != Kind::WriteImmediate {
                    return self.end_request(rings);
                }
                Stage::Placed.set(ring.entry_mut(number), 0);
                frame.kind = Kind::Immediate;
            } else if link.is_fenced() {
                return self.fail_request(rings, DtoStatus::RemoteAccess);
            } else if !may_bypass && link.reaches(&frame) {
                // Sending it would keep the link busy, and so keep every later request from the direct path as well.
                return Ok(false);
            }
        }
        Ok(!(kind.is_answered() && self.reads_out >= self.max_reads_out) && self.write_queued(link, ring, frame, None))
    }

    /// The next request is over without the link.
    pub(super) fn skip_request(&self, ring: &mut Ring) {
        Stage::Ended.set(ring.entry_mut(ring.started()), self.sent.wrapping_sub(1));
        ring.start();
    }

    fn end_request(&mut self, rings: &mut Rings) -> Step<bool> {
        self.skip_request(&mut rings.requests);
        self.complete(rings).map(|()| true)
    }

    fn fail_request(&mut self, rings: &mut Rings, status: DtoStatus) -> Step<bool> {
        self.plan_failure(&rings.requests, rings.requests.started(), status);
        self.complete(rings).map(|()| false)
    }

    #[inline]
    fn is_before_barrier(&self) -> bool {
        // Only requests in flight can lie between the two, so a barrier outside that range is an old one.
        self.barrier.wrapping_sub(self.acked).wrapping_sub(1) < self.sent.wrapping_sub(self.acked)
    }

    fn resume_request<L: Link>(&mut self, link: &mut L, rings: &mut Rings, done: usize) -> Step<bool> {
        let (number, ring) = (rings.requests.started(), &mut rings.requests);
        match frame_of(ring, number) {
            Some(frame) if self.keys.allows_local(ring.segments(number), Access::empty()) => {
                Ok(self.write_queued(link, ring, frame, Some(done)))
            }
            _ => {
                if number == ring.done() {
                    rings.fail(Side::Requests, DtoStatus::LocalProtection);
                }
                broken("memory was freed while it was being sent", None)
            }
        }
    }

    /// Returns whether all of the next request is written. Its keys have just been checked.
    #[inline(never)]
    fn write_queued<L: Link>(&mut self, link: &mut L, ring: &mut Ring, mut frame: Frame, done: Option<usize>) -> bool {
        let expects_poll = frame.kind.right().is_some() && self.attended && link.expects_poll(frame.len).is_some();
        let (number, is_answered) = (self.sent, frame.kind.is_answered());
        let is_proven = |engine: &mut Self| engine.peer_polls.are_proven(number, engine.acked, Instant::now());
        let mut is_left_to_polls = expects_poll && !is_answered && is_proven(self);
        if is_left_to_polls {
            frame.swap = 1 + u64::from(self.sent.wrapping_sub(self.acked));
        }
        let was_urgent = self.urgent;
        // SAFETY: the segments' keys were checked under the lock that is still held.
        let payload = unsafe { Spans::new(ring.segments(ring.started()), frame.payload_len()) };
        let written = self.write_request(link, frame, payload, done);
        let is_whole = self.record_request(ring.entry_mut(ring.started()), frame.kind, written, done.is_none());
        if is_whole {
            ring.start();
        }
        // The frame of a read or an atomic is the same either way, so it need not wait for the clock.
        is_left_to_polls |= expects_poll && is_answered && is_proven(self);
        if is_left_to_polls {
            (self.urgent, self.needs_watchdog) = (was_urgent, true);
            link.note_poll(true);
        }
        is_whole
    }

    /// Writes what fits of the next request.
    #[inline(always)]
    fn write_request<L: Link>(&self, link: &mut L, frame: Frame, payload: Spans<'_>, done: Option<usize>) -> Written {
        let mut frame = self.stamped(frame);
        if frame.kind == Kind::Send {
            frame.operand = self.sent.wrapping_sub(self.acked).into();
        }
        write(link, &frame, payload, done, true)
    }

    /// Records how far the next request got, and returns whether it is whole.
    #[inline(always)]
    pub(super) fn record_request(&mut self, entry: &mut WorkEntry, kind: Kind, written: Written, fresh: bool) -> bool {
        match kind {
            _ if matches!(written, Written::Nothing) => {}
            Kind::Immediate => Stage::SentImmediate.set(entry, self.sent),
            _ if kind.is_answered() => Stage::Asked.set(entry, self.sent),
            _ => Stage::Sent.set(entry, self.sent),
        }
        if !self.record(written, fresh, Outbound::Request) {
            return false;
        }
        self.sent = self.sent.wrapping_add(1);
        if kind != Kind::Immediate {
            self.barrier = self.sent;
        }
        // Immediate data alone changes no memory, so like a send it can wait for the peer's next poll.
        if kind.right().is_some() && (entry.op(), entry.byte_len()) != (Op::WriteWithImmediate, 0) {
            self.reads_out += usize::from(kind.is_answered());
            self.urgent = true;
            self.is_plain = false;
        }
        true
    }
}
