//! Reading: carrying out the peer's requests, and taking in its responses.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use dat_core::provider::Segment;
use dat_core::{Access, DtoStatus, Limits};

use super::outbound::Response;
use super::{Engine, MAX_READS, Pass, Rnr, Stage, Step, broken, max_message, nonsense, remote_segment};
use crate::spans::keyless;
use crate::{Down, Frame, Kind, Link, Spans};

/// One pass takes at most this many frames, or about this many bytes, before other connections get a turn.
pub(super) const PASS_FRAMES: u32 = 32;
const PASS_BYTES: usize = 1 << 20;
/// Acknowledgement waits for a reply to ride on, but not past this many requests or a message of this size.
pub(super) const ACK_EVERY: u32 = 8;
const ACK_AT_ONCE_BYTES: u32 = 4096;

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
#[inline]
fn fill<L: Link>(link: &mut L, target: Spans<'_>, mut done: usize, last_byte_last: bool) -> Result<usize, Down> {
    let body = target.len().saturating_sub(last_byte_last.into());
    if done < body {
        done += link.read(target.first(body).after(done))?;
    }
    if done == body && done < target.len() {
        // Consumers spin on the last byte, and a large copy may use stores that only a full fence orders.
        fence(Ordering::SeqCst);
        done += link.read(target.after(done))?;
    }
    Ok(done)
}

impl Engine {
    #[inline]
    pub(super) fn receive<L: Link>(&mut self, link: &mut L) -> Step<Pass> {
        let (mut steps, mut bytes) = (0, 0);
        while steps < PASS_FRAMES && bytes < PASS_BYTES {
            let inbound = self.inbound;
            let moved = match inbound {
                Inbound::Idle => match link.next().map_err(|down| self.link_down(down))? {
                    Some(frame) => Some(self.arrived(link, &frame)?),
                    None => None,
                },
                Inbound::Held(frame) if self.claim() => {
                    // The requester has been waiting, and may have spent its one call for attention.
                    self.owes_ack = true;
                    Some(self.start(link, &frame)?)
                }
                Inbound::Held(_) => None,
                Inbound::Filling(frame, done) => match self.continue_frame(link, &frame, done)? {
                    0 => link.needs_resend().then(|| self.refuse()).map(|()| 0),
                    moved => Some(moved),
                },
                Inbound::Skipping(left) => {
                    let skipped = link.skip(left).map_err(|down| self.link_down(down))?;
                    self.skip(left - skipped);
                    Some(skipped).filter(|skipped| *skipped > 0)
                }
            };
            let Some(moved) = moved else { return Ok(Pass { moved: steps > 0, unfinished: false }) };
            (steps, bytes) = (steps + 1, bytes + moved);
        }
        Ok(Pass { moved: true, unfinished: true })
    }

    pub(super) fn skip(&mut self, left: usize) {
        self.inbound = if left == 0 { Inbound::Idle } else { Inbound::Skipping(left) };
    }

    /// Handles a new header, and returns how much payload it took in.
    #[inline]
    fn arrived<L: Link>(&mut self, link: &mut L, frame: &Frame) -> Step<usize> {
        self.take_ack(frame.ack)?;
        if frame.len > max_message() {
            return nonsense("a frame is longer than any message");
        }
        match frame.kind {
            Kind::Ack => {}
            Kind::NotReady => self.paused = true,
            Kind::Ready if self.paused => self.must_restart = true,
            Kind::Restart if self.rnr == Rnr::AwaitsRestart => self.rnr = Rnr::None,
            Kind::Ready | Kind::Restart => return nonsense("it resumed what was not paused"),
            Kind::Response => return self.continue_frame(link, frame, 0),
            kind if (kind == Kind::Datagram) != self.delivery.is_some() => {
                return nonsense("it mixed up datagrams and requests");
            }
            Kind::Datagram if frame.len > Limits::default().mtu => return nonsense("a datagram is too long"),
            Kind::Datagram => return self.continue_frame(link, frame, 0),
            _ if self.rnr != Rnr::None => self.skip(frame.payload_len() as usize),
            kind if kind.takes_receive() && !self.claim() => self.inbound = Inbound::Held(*frame),
            _ => return self.start(link, frame),
        }
        Ok(0)
    }

    /// Starts on a request that has its receive, if it needs one.
    #[inline]
    fn start<L: Link>(&mut self, link: &mut L, frame: &Frame) -> Step<usize> {
        if !frame.kind.is_answered() {
            return self.continue_frame(link, frame, 0);
        }
        if self.responses.len() >= MAX_READS {
            return nonsense("it has too many reads in flight");
        }
        if let Some(limit) = self.max_reads_in.take_if(|limit| self.responses.len() >= *limit) {
            log::warn!(
                "the peer has more reads and atomics in flight than this endpoint's max_reads_in of {limit}; that works \
                 here, but would break the connection on an RDMA card"
            );
        }
        if frame.kind != Kind::Read && (frame.len != 8 || !frame.address.is_multiple_of(8)) {
            return nonsense("an atomic is not on 8 aligned bytes");
        }
        self.check_remote(link, frame)?;
        self.responses.push_back(if frame.kind == Kind::Read {
            Response::Read(*frame)
        } else {
            // SAFETY: the word is aligned, and lies in registered memory that grants atomics.
            let word = unsafe { AtomicU64::from_ptr(std::ptr::with_exposed_provenance_mut(frame.address as usize)) };
            Response::Atomic(frame.apply(word).to_ne_bytes())
        });
        self.executed = self.executed.wrapping_add(1);
        Ok(0)
    }

    fn check_remote<L: Link>(&mut self, link: &mut L, frame: &Frame) -> Step<()> {
        let Some(right) = frame.kind.right().filter(|_| frame.len > 0) else { return Ok(()) };
        let Some(grant) = self.keys.remote(frame.key, frame.address, frame.len, right) else {
            let Frame { kind, len, address, key, .. } = frame;
            let cause = format!("refused the peer's {kind:?} of {len} bytes at {address:#x} with key {key:#x}");
            return broken(cause, Some(DtoStatus::RemoteAccess));
        };
        link.grant(&grant);
        Ok(())
    }

    /// Takes in more of a frame's payload, and finishes the frame if that is all of it. Keys are checked each time,
    /// since they may be revoked in between.
    #[inline]
    fn continue_frame<L: Link>(&mut self, link: &mut L, frame: &Frame, before: usize) -> Step<usize> {
        let single;
        let (segments, last_byte_last): (&[Segment], bool) = match frame.kind {
            Kind::Send | Kind::SendInvalidate => {
                self.check_receive(frame.len)?;
                (self.claimed.as_ref().map_or(&[], |receive| &receive.segments), false)
            }
            Kind::Response => {
                self.check_response(frame.len)?;
                (&self.requests[0].segments, false)
            }
            Kind::Datagram => {
                self.datagram_in.resize(frame.len as usize, 0);
                single = keyless(self.datagram_in.as_mut_ptr(), self.datagram_in.len());
                (&single, false)
            }
            _ => {
                self.check_remote(link, frame)?;
                single = remote_segment(frame);
                (&single, true)
            }
        };
        // SAFETY: each arm has checked that the segments are writable and hold the payload.
        let target = unsafe { Spans::new(segments, frame.payload_len()) };
        let done = fill(link, target, before, last_byte_last).map_err(|down| self.link_down(down))?;
        if done < frame.payload_len() as usize {
            self.inbound = Inbound::Filling(*frame, done);
        } else {
            self.inbound = Inbound::Idle;
            self.finish(link, frame)?;
        }
        Ok(done - before)
    }

    /// A response acknowledges its own request, so by now that request is the oldest.
    fn check_response(&mut self, len: u32) -> Step<()> {
        let oldest = self.requests.front().filter(|request| {
            request.frame.kind.is_answered()
                && request.frame.len == len
                && matches!(request.stage, Stage::Sent(number) if self.is_acked(number))
        });
        let Some(request) = oldest else { return nonsense("a response matches no request") };
        if self.keys.allows_local(&request.segments, Access::LOCAL_WRITE) {
            return Ok(());
        }
        self.fail_oldest(DtoStatus::LocalProtection);
        broken("memory was freed while it was being read into", None)
    }

    #[inline]
    fn finish<L: Link>(&mut self, link: &mut L, frame: &Frame) -> Step<()> {
        match frame.kind {
            Kind::Response => {
                self.requests[0].stage = Stage::Ended(Ok(()));
                self.reads_out -= 1;
                return self.complete();
            }
            Kind::Datagram => {
                self.delivery.iter().for_each(|deliver| deliver(frame.key, &self.datagram_in));
                return Ok(());
            }
            Kind::Send => self.complete_receive(|done| done.len = frame.len),
            Kind::SendInvalidate => {
                if !self.keys.has_window(frame.key) || !link.revoke(frame.key) {
                    let cause = format!("the peer tried to invalidate key {:#x}, which is no window of its", frame.key);
                    return broken(cause, Some(DtoStatus::RemoteAccess));
                }
                self.keys.forget(frame.key);
                self.complete_receive(|done| (done.len, done.invalidated) = (frame.len, Some(frame.key)));
            }
            Kind::WriteImmediate | Kind::Immediate => {
                self.complete_receive(|done| (done.len, done.immediate) = (frame.len, Some(frame.operand as u32)));
            }
            _ => {}
        }
        self.executed = self.executed.wrapping_add(1);
        self.owes_ack |= frame.len >= ACK_AT_ONCE_BYTES || self.executed.wrapping_sub(self.told) >= ACK_EVERY;
        Ok(())
    }
}
