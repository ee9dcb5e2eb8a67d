//! Reading: carrying out the peer's requests, and taking in its responses.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use dat_core::provider::{Rings, Segment, Side};
use dat_core::{Access, DtoStatus, Limits, Op};

use super::outbound::Reply;
use super::{Engine, Pass, Poll, Rnr, Stage, Step, broken, max_message, nonsense, remote_segment};
use crate::spans::keyless;
use crate::{Arrival, Down, Frame, Kind, Link, STREAM_DEPTH, Spans};

/// One pass takes at most this many frames, or about this many bytes, before other connections get a turn.
const PASS_FRAMES: u32 = 32;
const PASS_BYTES: usize = 1 << 20;
/// The acknowledgement of a message of this size does not wait for a reply to ride on.
const ACK_AT_ONCE_BYTES: u32 = 4096;
/// A longer copy may use stores that only a full fence orders.
const LONGEST_ORDERED_COPY: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Inbound {
    Idle,
    /// It needs a receive.
    Held(Frame),
    /// This much of its payload is in place.
    Filling(Frame, usize),
    /// This much of a refused payload is left.
    Skipping(usize),
}

/// Reads into `target` from `done` on, and returns the new `done`.
#[inline(always)]
fn fill<L: Link>(link: &mut L, target: Spans<'_>, done: usize) -> Result<usize, Down> {
    let rest = if done == 0 { target } else { target.after(done) };
    Ok(if rest.is_empty() { done } else { done + link.read(rest)? })
}

/// The same for a write. Consumers spin on its last byte, so that lands last.
fn fill_in_order<L: Link>(link: &mut L, target: Spans<'_>, done: usize) -> Result<usize, Down> {
    let body = target.len().saturating_sub(1);
    let done = fill(link, target.first(body), done)?;
    if done < body {
        return Ok(done);
    }
    fence(Ordering::Release);
    if body > LONGEST_ORDERED_COPY {
        fence(Ordering::SeqCst);
    }
    fill(link, target, done)
}

impl Engine {
    #[inline(always)]
    pub(super) fn receive<L: Link>(&mut self, link: &mut L, rings: &mut Rings, poll: Option<Poll>) -> Step<Pass> {
        let (mut steps, mut bytes) = (0, 0);
        while steps < PASS_FRAMES && bytes < PASS_BYTES {
            let moved = match if self.inbound == Inbound::Idle { link.next_send() } else { Arrival::Unknown } {
                Arrival::Nothing => None,
                Arrival::Send { ack, len, in_flight } => {
                    let frame = Frame { ack, operand: in_flight.into(), ..Frame::new(Kind::Send, len) };
                    Some(self.arrived(link, rings, frame)?)
                }
                Arrival::Unknown => self.step(link, rings)?,
            };
            let Some(moved) = moved else { return Ok(Pass { moved: steps > 0, unfinished: false }) };
            steps += 1;
            bytes += moved;
            if L::COUNTS_IN_FLIGHT && poll.is_some_and(|poll| poll.may_stop) && self.is_last_expected(link, rings) {
                return Ok(Pass { moved: true, unfinished: false });
            }
        }
        Ok(Pass { moved: true, unfinished: true })
    }

    /// Whether a poll should end with what it has, since looking for another frame would only cost a cache miss.
    #[inline(always)]
    fn is_last_expected<L: Link>(&self, link: &L, rings: &Rings) -> bool {
        let is_last = match self.peer_in_flight {
            0 => true,
            1..STREAM_DEPTH => rings.idle_polls() > 1,
            _ => link.has_caught_up(),
        };
        is_last && rings.has_events()
    }

    /// Takes any frame, or goes on with one that had to wait. Returns how much payload it took in, or `None` if it must wait.
    #[inline(never)]
    fn step<L: Link>(&mut self, link: &mut L, rings: &mut Rings) -> Step<Option<usize>> {
        let inbound = self.inbound;
        Ok(match inbound {
            Inbound::Idle => match link.next().map_err(|down| self.link_down(rings, down))? {
                Some(frame) => Some(self.arrived(link, rings, frame)?),
                None => None,
            },
            Inbound::Held(frame) if self.claim(rings) => {
                // The requester has been waiting, and may have spent its one wake-up.
                self.owes_ack = true;
                Some(self.continue_frame(link, rings, &frame, 0)?)
            }
            Inbound::Held(_) => None,
            Inbound::Filling(frame, done) => match self.continue_frame(link, rings, &frame, done)? {
                0 => link.needs_resend().then(|| self.refuse()).map(|()| 0),
                moved => Some(moved),
            },
            Inbound::Skipping(left) => {
                let skipped = link.skip(left).map_err(|down| self.link_down(rings, down))?;
                self.skip(left - skipped);
                Some(skipped).filter(|skipped| *skipped > 0)
            }
        })
    }

    pub(super) fn skip(&mut self, left: usize) {
        self.inbound = if left == 0 { Inbound::Idle } else { Inbound::Skipping(left) };
    }

    /// Handles a new header, and returns how much payload it took in.
    #[inline(always)]
    fn arrived<L: Link>(&mut self, link: &mut L, rings: &mut Rings, frame: Frame) -> Step<usize> {
        self.take_ack(frame.ack, rings)?;
        match frame.kind {
            Kind::Ack => Ok(0),
            Kind::Send if self.rnr == Rnr::None && rings.receives.has_work() => {
                self.peer_in_flight = frame.operand as u32;
                self.take_message(link, rings, frame.len, None, 0)
            }
            // A copy that is made here keeps the other arms from putting the frame in memory.
            _ => self.dispatch(link, rings, &Frame { kind: frame.kind, ..frame }),
        }
    }

    #[inline(never)]
    fn dispatch<L: Link>(&mut self, link: &mut L, rings: &mut Rings, frame: &Frame) -> Step<usize> {
        self.is_plain = false;
        if frame.len > max_message() {
            return nonsense("a frame is longer than any message");
        }
        if frame.kind == Kind::Send {
            self.peer_in_flight = frame.operand as u32;
        }
        match frame.kind {
            Kind::NotReady => self.paused = true,
            Kind::Ready if self.paused => self.must_restart = true,
            Kind::Restart if self.rnr == Rnr::AwaitsRestart => self.rnr = Rnr::None,
            Kind::Ready | Kind::Restart => return nonsense("it resumed what was not paused"),
            Kind::Response => return self.continue_frame(link, rings, frame, 0),
            kind if (kind == Kind::Datagram) != self.route.is_some() => {
                return nonsense("it mixed up datagrams and requests");
            }
            Kind::Datagram if frame.len > Limits::default().mtu => return nonsense("a datagram is too long"),
            Kind::Datagram => return self.continue_frame(link, rings, frame, 0),
            _ if self.rnr != Rnr::None => self.skip(frame.payload_len() as usize),
            kind if kind.takes_receive() && !self.claim(rings) => {
                self.inbound = Inbound::Held(*frame);
                rings.wants_receives = true;
            }
            kind if kind.is_answered() => self.answer(link, frame)?,
            _ => return self.continue_frame(link, rings, frame, 0),
        }
        Ok(0)
    }

    /// Carries out an atomic, or queues the response to a read.
    fn answer<L: Link>(&mut self, link: &mut L, frame: &Frame) -> Step<()> {
        if self.replies.len() >= L::MAX_READS as usize {
            return nonsense("it has too many reads in flight");
        }
        if let Some(limit) = self.max_reads_in.take_if(|limit| self.replies.len() >= *limit) {
            log::warn!(
                "the peer has more reads and atomics in flight than this endpoint's max_reads_in of {limit}; that works \
                 here, but would break the connection on an RDMA card"
            );
        }
        if frame.kind != Kind::Read && (frame.len != 8 || !frame.address.is_multiple_of(8)) {
            return nonsense("an atomic is not on 8 aligned bytes");
        }
        self.check_remote(link, frame)?;
        self.replies.push_back(if frame.kind == Kind::Read {
            Reply::Read(*frame)
        } else {
            // SAFETY: the word is aligned, and lies in registered memory that grants atomics.
            let word = unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(frame.address as usize)) };
            Reply::Atomic(frame.apply(word).to_le_bytes())
        });
        self.executed = self.executed.wrapping_add(1);
        Ok(())
    }

    fn check_remote<L: Link>(&mut self, link: &mut L, frame: &Frame) -> Step<()> {
        let Some(right) = frame.kind.right().filter(|_| frame.len > 0) else { return Ok(()) };
        let Some(grant) = self.keys.remote(frame.key, frame.address, frame.len, right) else {
            let Frame { kind, len, address, key, .. } = frame;
            let why = self.keys.why_refused(*key, right);
            let cause = format!("refused the peer's {kind:?} of {len} bytes at {address:#x} with key {key:#x}: {why}");
            return broken(cause, Some(DtoStatus::RemoteAccess));
        };
        link.grant(&grant);
        self.has_served = true;
        Ok(())
    }

    /// Takes in more of a send, `before` bytes of which are in the oldest receive, and finishes it if that is all. Keys
    /// are checked each time, since they may be revoked in between.
    #[inline(always)]
    fn take_message<L: Link>(
        &mut self,
        link: &mut L,
        rings: &mut Rings,
        len: u32,
        invalidate: Option<u32>,
        before: usize,
    ) -> Step<usize> {
        let filled = match rings.receives.entry(rings.receives.done()).only_segment() {
            Some(only) if len <= only.len && self.keys.allows_segment(only, Access::LOCAL_WRITE) => {
                // SAFETY: the segment is writable and holds the payload, as was just checked.
                fill(link, unsafe { Spans::of(only, len) }, before)
            }
            _ => self.scatter(link, rings, len, before)?,
        };
        let done = filled.map_err(|down| self.link_down(rings, down))?;
        if done < len as usize {
            let kind = invalidate.map_or(Kind::Send, |_| Kind::SendInvalidate);
            self.inbound = Inbound::Filling(Frame { key: invalidate.unwrap_or(0), ..Frame::new(kind, len) }, done);
            self.is_plain = false;
            return Ok(done - before);
        }
        if let Some(key) = invalidate {
            if !self.keys.has_window(key) || self.keys.zone.unfenced.add(link.revoke(key)).is_some() {
                let cause = format!("the peer tried to invalidate key {key:#x}, which is no window of its");
                return broken(cause, Some(DtoStatus::RemoteAccess));
            }
            self.keys.forget(key);
            rings.receives.complete_invalidating(len, key);
        } else {
            rings.receives.complete_receive(len);
        }
        self.count_executed(len);
        Ok(done - before)
    }

    /// Fills a receive of any number of segments, or fails it.
    #[inline(never)]
    fn scatter<L: Link>(
        &mut self,
        link: &mut L,
        rings: &mut Rings,
        len: u32,
        before: usize,
    ) -> Step<Result<usize, Down>> {
        if len > max_message() {
            return nonsense("a frame is longer than any message");
        }
        self.check_receive(rings, len)?;
        // SAFETY: the receive is writable and holds the payload, as was just checked.
        Ok(fill(link, unsafe { Spans::new(rings.receives.segments(rings.receives.done()), len) }, before))
    }

    /// As [`take_message`](Self::take_message), for any frame that has a payload or takes a receive.
    fn continue_frame<L: Link>(
        &mut self,
        link: &mut L,
        rings: &mut Rings,
        frame: &Frame,
        before: usize,
    ) -> Step<usize> {
        self.inbound = Inbound::Idle;
        let single;
        let segments: &[Segment] = match frame.kind {
            Kind::Send | Kind::SendInvalidate => {
                let invalidate = (frame.kind != Kind::Send).then_some(frame.key);
                return self.take_message(link, rings, frame.len, invalidate, before);
            }
            Kind::Response => {
                self.check_response(rings, frame.len)?;
                rings.requests.segments(rings.requests.done())
            }
            Kind::Datagram => {
                self.datagram_in.resize(frame.len as usize, 0);
                single = keyless(self.datagram_in.as_mut_ptr(), self.datagram_in.len());
                &single
            }
            _ => {
                self.check_remote(link, frame)?;
                single = remote_segment(frame);
                &single
            }
        };
        // SAFETY: each arm has checked that the segments are writable and hold the payload.
        let target = unsafe { Spans::new(segments, frame.payload_len()) };
        let filled =
            if frame.kind.right().is_some() { fill_in_order(link, target, before) } else { fill(link, target, before) };
        let done = filled.map_err(|down| self.link_down(rings, down))?;
        match frame.kind {
            _ if done < frame.payload_len() as usize => self.inbound = Inbound::Filling(*frame, done),
            Kind::Response => {
                let ring = &rings.requests;
                if cfg!(target_endian = "big") && ring.entry(ring.done()).op() != Op::Read {
                    // SAFETY: an atomic's segments have 8 bytes, which were checked above and have just been filled.
                    unsafe {
                        let old = Spans::new(ring.segments(ring.done()), frame.len);
                        old.copy_from(u64::from_le_bytes(old.last()).to_ne_bytes().as_ptr());
                    }
                }
                let oldest = rings.requests.entry_mut(rings.requests.done());
                Stage::Ended.set(oldest, oldest.tag);
                self.reads_out -= 1;
                self.complete(rings)?;
            }
            Kind::Datagram => {
                let datagram = (frame.key, std::mem::take(&mut self.datagram_in));
                self.route.get_or_insert_default().push(datagram);
            }
            kind => {
                if kind.takes_receive() {
                    rings.receives.complete_immediate(frame.len, frame.operand as u32);
                }
                self.count_executed(frame.len);
                match (frame.swap as u32).checked_sub(1) {
                    Some(in_flight) => self.peer_in_flight = in_flight,
                    None => self.owes_ack |= L::COUNTS_IN_FLIGHT,
                }
            }
        }
        Ok(done - before)
    }

    /// A response acknowledges its own request, so by now that request is the oldest.
    fn check_response(&mut self, rings: &mut Rings, len: u32) -> Step<()> {
        let ring = &rings.requests;
        let oldest = ring.entry(ring.done());
        if !(ring.has_work() && Stage::Asked.is(oldest) && oldest.byte_len() == len && self.is_acked(oldest.tag)) {
            return nonsense("a response matches no request");
        }
        if self.keys.allows_local(ring.segments(ring.done()), Access::LOCAL_WRITE) {
            return Ok(());
        }
        rings.fail(Side::Requests, DtoStatus::LocalProtection);
        broken("memory was freed while it was being read into", None)
    }

    #[inline(always)]
    fn count_executed(&mut self, len: u32) {
        self.executed = self.executed.wrapping_add(1);
        self.owes_ack |= len >= ACK_AT_ONCE_BYTES;
    }
}
