//! Writing: control frames first, then responses, then requests in order.

use dat_core::provider::{Segment, SendEntry};
use dat_core::{Access, DtoStatus, PostFlags, Work};

use super::{Engine, Request, Rnr, Stage, Step, broken, remote_segment};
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
enum Written {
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

impl Engine {
    /// Adds a request, which is to fail if it has a `failure`. A send that nothing holds up starts at once, and the rest
    /// is left for [`transmit`](Self::transmit).
    #[inline(always)]
    pub fn post<L: Link>(&mut self, link: &mut L, entry: &SendEntry<'_>, failure: Option<DtoStatus>) {
        let is_clear = !(self.has_output() | self.paused | self.frozen | entry.flags.contains(PostFlags::FENCE));
        if let (Work::Send, [segment], None, true) = (entry.work, entry.segments, failure, is_clear) {
            let segment = *segment;
            let stage = self.start_send(link, &segment);
            self.requests.push_back(Request::new(
                entry.id,
                Frame::new(Kind::Send, segment.len),
                &[segment],
                false,
                stage,
            ));
            self.newest_sends = if matches!(stage, Stage::Ended(_)) { 0 } else { self.newest_sends + 1 };
        } else {
            self.queue_entry(entry, failure);
        }
    }

    #[inline(never)]
    fn queue_entry(&mut self, entry: &SendEntry<'_>, failure: Option<DtoStatus>) {
        let frame = Frame::for_work(entry.work, entry.len);
        let failure = failure.or(frame.is_none().then_some(DtoStatus::LocalEndpoint));
        let (frame, stage) =
            (frame.unwrap_or(Frame::new(Kind::Ack, 0)), failure.map_or(Stage::Queued, |it| Stage::Ended(Err(it))));
        let request = Request::new(entry.id, frame, entry.segments, entry.flags.contains(PostFlags::FENCE), stage);
        self.queue(Request { is_unordered: entry.flags.contains(PostFlags::UNORDERED), ..request });
    }

    #[inline]
    pub fn queue(&mut self, request: Request) {
        let is_send = request.frame.kind == Kind::Send && request.stage == Stage::Queued;
        self.newest_sends = if is_send { self.newest_sends + 1 } else { 0 };
        self.requests.push_back(request);
    }

    /// Writes all that can leave, and returns whether any frame did.
    #[inline(never)]
    pub fn transmit<L: Link>(&mut self, link: &mut L) -> Step<bool> {
        let mut moved = false;
        if self.outbound != Outbound::Idle || self.owes_frames() {
            moved = self.write_owed(link)?;
            if self.outbound != Outbound::Idle || self.owes_frames() {
                return Ok(moved);
            }
        }
        while self.started < self.requests.len() && self.start_request(link)? {
            moved = true;
        }
        Ok(moved | (self.owes_ack && self.outbound == Outbound::Idle && self.write_bare(link, Kind::Ack)))
    }

    /// Writes what fits of the responses that are owed, so that reads before a faulty request still succeed.
    pub fn answer_before_closing<L: Link>(&mut self, link: &mut L) {
        self.frozen = true;
        if !self.replies.is_empty() {
            // The connection is stopping whatever this finds.
            let _ = self.transmit(link);
        }
    }

    /// Finishes the frame that is partly written, and writes those that come before any request.
    #[inline(never)]
    fn write_owed<L: Link>(&mut self, link: &mut L) -> Step<bool> {
        let mut moved = false;
        while match self.outbound {
            Outbound::Request(done) => self.resume_request(link, done)?,
            Outbound::Reply(done) => self.write_reply(link, Some(done))?,
            Outbound::Idle if self.must_restart || matches!(self.rnr, Rnr::OwesNotReady | Rnr::OwesReady) => {
                self.write_flow_control(link)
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
        self.outbound = match written {
            Written::Nothing => {
                self.found_link_full = true;
                return false;
            }
            Written::Part(done) => part(done),
            Written::All => Outbound::Idle,
        };
        if fresh {
            (self.told, self.owes_ack) = (self.executed, false);
        }
        self.found_link_full |= self.outbound != Outbound::Idle;
        self.outbound == Outbound::Idle
    }

    #[inline(never)]
    fn write_bare<L: Link>(&mut self, link: &mut L, kind: Kind) -> bool {
        let written = write(link, &self.stamped(Frame::new(kind, 0)), Spans::EMPTY, None, false);
        self.record(written, true, |_| Outbound::Idle)
    }

    #[cold]
    fn write_flow_control<L: Link>(&mut self, link: &mut L) -> bool {
        let (kind, next) = match self.rnr {
            Rnr::OwesNotReady => (Kind::NotReady, Rnr::AwaitsReceive),
            Rnr::OwesReady => (Kind::Ready, Rnr::AwaitsRestart),
            other => (Kind::Restart, other),
        };
        if !self.write_bare(link, kind) {
            return false;
        }
        self.rnr = next;
        self.review_rnr();
        self.urgent |= kind == Kind::Ready;
        if kind == Kind::Restart {
            self.rewind();
        }
        true
    }

    /// Queues again every request that the peer discarded.
    fn rewind(&mut self) {
        for index in (0..self.started).rev() {
            if matches!(self.requests[index].stage, Stage::Sent(number) if !self.is_acked(number)) {
                self.requests[index].stage = Stage::Queued;
                self.reads_out -= usize::from(self.requests[index].frame.kind.is_answered());
                self.started = index;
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
    fn start_request<L: Link>(&mut self, link: &mut L) -> Step<bool> {
        let (index, may_bypass) = (self.started, self.reads_out == 0 && !self.is_before_barrier());
        let Request { stage, fenced, is_unordered, .. } = self.requests[index];
        match stage {
            _ if self.frozen => return Ok(false),
            Stage::Ended(result) => return self.end_request(result),
            _ if self.paused || (fenced && self.reads_out > 0) => return Ok(false),
            _ if L::MAX_PLACEMENTS > 0 && is_unordered && may_bypass && self.place_list(link) => {
                return self.complete(&mut None).map(|()| true);
            }
            _ if !L::LISTED_LENS.is_empty() && is_unordered && self.write_request_list(link) => return Ok(true),
            _ => {}
        }
        let request = &mut self.requests[index];
        let kind = request.frame.kind;
        let right = if kind.is_answered() { Access::LOCAL_WRITE } else { Access::empty() };
        if !self.keys.allows_local(&request.segments, right) {
            return self.end_request(Err(DtoStatus::LocalProtection));
        }
        if kind.right().is_some() {
            // SAFETY: the segments' keys were just checked.
            if may_bypass && link.place(&request.frame, unsafe { Spans::new(&request.segments, request.frame.len) }) {
                if kind != Kind::WriteImmediate {
                    return self.end_request(Ok(()));
                }
                request.frame.kind = Kind::Immediate;
            } else if link.is_fenced() {
                return self.end_request(Err(DtoStatus::RemoteAccess));
            } else if !may_bypass && link.reaches(&request.frame) {
                // Sending it would keep the link busy, and so keep every later request from the direct path as well.
                return Ok(false);
            }
        }
        Ok(!(kind.is_answered() && self.reads_out >= self.max_reads_out) && self.write_queued(link, None))
    }

    fn end_request(&mut self, result: Result<(), DtoStatus>) -> Step<bool> {
        self.requests[self.started].stage = Stage::Ended(result);
        self.started += usize::from(result.is_ok());
        self.complete(&mut None).map(|()| result.is_ok())
    }

    #[inline]
    fn is_before_barrier(&self) -> bool {
        // Only requests in flight can lie between the two, so a barrier outside that range is an old one.
        self.barrier.wrapping_sub(self.acked).wrapping_sub(1) < self.sent.wrapping_sub(self.acked)
    }

    fn resume_request<L: Link>(&mut self, link: &mut L, done: usize) -> Step<bool> {
        if !self.keys.allows_local(&self.requests[self.started].segments, Access::empty()) {
            if self.started == 0 {
                self.fail_oldest(DtoStatus::LocalProtection);
            }
            return broken("memory was freed while it was being sent", None);
        }
        Ok(self.write_queued(link, Some(done)))
    }

    /// Returns whether all of the next request is written. Its keys have just been checked.
    #[inline(never)]
    fn write_queued<L: Link>(&mut self, link: &mut L, done: Option<usize>) -> bool {
        let index = self.started;
        let (frame, segments) = (self.requests[index].frame, std::mem::take(&mut self.requests[index].segments));
        // SAFETY: the segments' keys were checked under the lock that is still held.
        let stage = self.write_request(link, frame, unsafe { Spans::new(&segments, frame.payload_len()) }, done);
        let request = &mut self.requests[index];
        (request.segments, request.stage) = (segments, stage);
        self.started > index
    }

    /// Starts a send that is about to be queued, and returns its stage.
    #[inline(always)]
    fn start_send<L: Link>(&mut self, link: &mut L, segment: &Segment) -> Stage {
        if !self.keys.allows_segment(segment, Access::empty()) {
            return Stage::Ended(Err(DtoStatus::LocalProtection));
        }
        // SAFETY: the segment's key was just checked.
        self.write_request(link, Frame::new(Kind::Send, segment.len), unsafe { Spans::of(segment, segment.len) }, None)
    }

    /// Writes what fits of the next request, and returns its stage.
    #[inline(always)]
    fn write_request<L: Link>(&mut self, link: &mut L, frame: Frame, payload: Spans<'_>, done: Option<usize>) -> Stage {
        let (kind, number, mut frame) = (frame.kind, self.sent, self.stamped(frame));
        if kind == Kind::Send {
            frame.operand = number.wrapping_sub(self.acked).into();
        }
        let written = write(link, &frame, payload, done, true);
        if self.record(written, done.is_none(), Outbound::Request) {
            (self.started, self.sent) = (self.started + 1, number.wrapping_add(1));
            if kind != Kind::Immediate {
                self.barrier = self.sent;
            }
            // Immediate data alone changes no memory, so like a send it can wait for the peer's next poll.
            if kind.right().is_some() && (kind, frame.len) != (Kind::WriteImmediate, 0) {
                (self.reads_out, self.urgent) = (self.reads_out + usize::from(kind.is_answered()), true);
            }
        }
        if matches!(written, Written::Nothing) { Stage::Queued } else { Stage::Sent(number) }
    }
}
