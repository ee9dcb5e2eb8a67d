//! Writing: control frames first, then responses, then requests in order.

use dat_core::{Access, DtoStatus};

use super::{Engine, Rnr, Stage, Step, broken, remote_segment};
use crate::spans::keyless;
use crate::{Frame, Kind, Link, Spans};

/// The frame whose payload is partly written, and how much of it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outbound {
    Idle,
    Request(usize),
    Response(usize),
    Datagram(usize),
}

pub(super) enum Response {
    /// The request, whose key is checked again for each piece, since it may be revoked in between.
    Read(Frame),
    Atomic([u8; 8]),
}

/// How far one frame got.
#[derive(Clone, Copy)]
enum Written {
    Nothing,
    Part(usize),
    All,
}

#[inline]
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
    /// Writes all that can leave, and returns whether any frame did.
    #[inline]
    pub fn transmit<L: Link>(&mut self, link: &mut L) -> Step<bool> {
        let mut moved = false;
        while self.has_output() && self.write_one(link)? {
            moved = true;
        }
        Ok(moved)
    }

    /// Writes what fits of the responses that are owed, so that reads before a faulty request still succeed.
    pub fn answer_before_closing<L: Link>(&mut self, link: &mut L) {
        self.frozen = true;
        if !self.responses.is_empty() {
            // The connection is stopping whatever this finds.
            let _ = self.transmit(link);
        }
    }

    #[inline]
    fn write_one<L: Link>(&mut self, link: &mut L) -> Step<bool> {
        match self.outbound {
            Outbound::Request(done) => return self.write_request(link, Some(done)),
            Outbound::Response(done) => return self.write_response(link, Some(done)),
            Outbound::Datagram(done) => return Ok(self.write_datagram(link, Some(done))),
            Outbound::Idle => {}
        }
        if self.must_restart || matches!(self.rnr, Rnr::OwesNotReady | Rnr::OwesReady) {
            return Ok(self.write_flow_control(link));
        }
        if !self.responses.is_empty() {
            return self.write_response(link, None);
        }
        if !self.datagrams_out.is_empty() {
            return Ok(self.write_datagram(link, None));
        }
        if self.started < self.requests.len() && !self.frozen && self.start_request(link)? {
            return Ok(true);
        }
        Ok(self.owes_ack && self.outbound == Outbound::Idle && self.write_bare(link, Kind::Ack))
    }

    #[inline]
    fn stamped(&self, frame: Frame) -> Frame {
        Frame { ack: self.executed, ..frame }
    }

    /// Records how far a frame got, and returns whether it is whole. If it is not, only the peer can make room.
    #[inline]
    fn record(&mut self, written: Written, fresh: bool, part: fn(usize) -> Outbound) -> bool {
        self.outbound = match written {
            Written::Nothing => {
                self.urgent = true;
                return false;
            }
            Written::Part(done) => part(done),
            Written::All => Outbound::Idle,
        };
        if fresh {
            (self.told, self.owes_ack) = (self.executed, false);
        }
        self.urgent |= self.outbound != Outbound::Idle;
        self.outbound == Outbound::Idle
    }

    pub(super) fn write_bare<L: Link>(&mut self, link: &mut L, kind: Kind) -> bool {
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

    fn write_response<L: Link>(&mut self, link: &mut L, done: Option<usize>) -> Step<bool> {
        let source = match self.responses.front() {
            Some(Response::Read(read))
                if read.len == 0
                    || self.keys.remote(read.key, read.address, read.len, Access::REMOTE_READ).is_some() =>
            {
                remote_segment(read)
            }
            Some(Response::Atomic(old)) => keyless(old.as_ptr(), old.len()),
            _ => return broken("memory was revoked while the peer was reading it", Some(DtoStatus::BadResponse)),
        };
        // SAFETY: the source is memory whose key was just checked, or the queued value itself.
        let payload = unsafe { Spans::new(&source, source[0].len) };
        let written = write(link, &self.stamped(Frame::new(Kind::Response, source[0].len)), payload, done, false);
        let whole = self.record(written, done.is_none(), Outbound::Response);
        if whole {
            self.responses.pop_front();
        }
        Ok(whole)
    }

    fn write_datagram<L: Link>(&mut self, link: &mut L, done: Option<usize>) -> bool {
        let Some((key, bytes)) = self.datagrams_out.front() else { return false };
        let source = keyless(bytes.as_ptr(), bytes.len());
        // SAFETY: the source is the queued datagram.
        let payload = unsafe { Spans::new(&source, source[0].len) };
        let frame = self.stamped(Frame { key: *key, ..Frame::new(Kind::Datagram, source[0].len) });
        let whole = self.record(write(link, &frame, payload, done, false), done.is_none(), Outbound::Datagram);
        if whole {
            self.datagrams_out.pop_front();
        }
        whole
    }

    /// Starts the next request, or finds that it must wait.
    #[inline]
    fn start_request<L: Link>(&mut self, link: &mut L) -> Step<bool> {
        let may_bypass = self.reads_out == 0 && !self.is_before_barrier();
        let request = &mut self.requests[self.started];
        let kind = request.frame.kind;
        match request.stage {
            Stage::Ended(Ok(())) => return self.advance(),
            Stage::Ended(Err(_)) => return self.complete().map(|()| false),
            _ if self.paused || (request.fenced && self.reads_out > 0) => return Ok(false),
            _ => {}
        }
        let right = if kind.is_answered() { Access::LOCAL_WRITE } else { Access::empty() };
        if !self.keys.allows_local(&request.segments, right) {
            request.stage = Stage::Ended(Err(DtoStatus::LocalProtection));
            return self.complete().map(|()| false);
        }
        if kind.right().is_some() {
            // SAFETY: the segments' keys were just checked.
            let local = unsafe { Spans::new(&request.segments, request.frame.len) };
            if may_bypass && link.place(&request.frame, local) {
                if kind != Kind::WriteImmediate {
                    request.stage = Stage::Ended(Ok(()));
                    return self.advance();
                }
                request.frame.kind = Kind::Immediate;
            } else if link.is_fenced() {
                request.stage = Stage::Ended(Err(DtoStatus::RemoteAccess));
                return self.complete().map(|()| false);
            } else if !may_bypass && link.reaches(&request.frame) {
                // Sending it would keep the link busy, and so keep every later request from the direct path as well.
                return Ok(false);
            }
        }
        if kind.is_answered() && self.reads_out >= self.max_reads_out {
            return Ok(false);
        }
        self.write_request(link, None)
    }

    #[inline]
    fn is_before_barrier(&self) -> bool {
        // Only requests in flight can lie between the two, so a barrier outside that range is an old one.
        self.barrier.wrapping_sub(self.acked).wrapping_sub(1) < self.sent.wrapping_sub(self.acked)
    }

    #[inline]
    fn advance(&mut self) -> Step<bool> {
        self.started += 1;
        self.complete().map(|()| true)
    }

    #[inline]
    fn write_request<L: Link>(&mut self, link: &mut L, done: Option<usize>) -> Step<bool> {
        let executed = self.executed;
        let request = &mut self.requests[self.started];
        if done.is_some() && !self.keys.allows_local(&request.segments, Access::empty()) {
            if self.started == 0 {
                self.fail_oldest(DtoStatus::LocalProtection);
            }
            return broken("memory was freed while it was being sent", None);
        }
        request.frame.ack = executed;
        // SAFETY: the segments' keys were checked above or in `start_request`, under the lock that is still held.
        let payload = unsafe { Spans::new(&request.segments, request.frame.payload_len()) };
        let written = write(link, &request.frame, payload, done, true);
        let kind = request.frame.kind;
        if !matches!(written, Written::Nothing) {
            request.stage = Stage::Sent(self.sent);
        }
        if !self.record(written, done.is_none(), Outbound::Request) {
            return Ok(false);
        }
        self.started += 1;
        self.sent = self.sent.wrapping_add(1);
        if kind != Kind::Immediate {
            self.barrier = self.sent;
        }
        self.reads_out += usize::from(kind.is_answered());
        self.urgent |= kind.right().is_some();
        Ok(true)
    }
}
