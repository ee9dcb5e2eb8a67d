//! One side of a connection: the requester, the responder, and the frames that they share a link for.
//!
//! Requests are numbered implicitly, and every frame acknowledges those that its sender has carried out. A message
//! that finds no receive stays in the link if nothing behind it is needed. Otherwise it gets an RNR NAK, as from a card,
//! and is sent again later, so that it never blocks an acknowledgement, a response or the link's end.

mod inbound;
mod lists;
mod outbound;
mod peer_polls;
mod receives;

use std::collections::VecDeque;
use std::sync::Weak;

use dat_core::provider::{End, Ring, Rings, Segment, Side, WorkEntry};
use dat_core::{DtoStatus, Limits, Op};
use inbound::Inbound;
use outbound::Outbound;
pub(crate) use outbound::Reply;
use peer_polls::PeerPolls;

use crate::keys::{Dependant, KeyCache};
use crate::shared_queue::SharedQueue;
use crate::{CloseFrame, Down, Frame, Link, STREAM_DEPTH};

/// Acknowledgement waits for a reply to ride on, but not past this many requests or half of those in flight: each costs
/// the peer a cache miss, and with half of its window left it is not waiting.
const ACK_EVERY: u32 = 8;
/// A stream is taken to have paused, and is acknowledged in full, after this many polls that found nothing.
const STREAM_PAUSE_POLLS: u32 = 32;

/// How far a request has got. It is kept in its entry, whose tag is then the number that must be acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum Stage {
    Queued,
    /// A write with immediate data whose bytes are in place, so that only the immediate data must be sent.
    Placed,
    /// Begun on the link.
    Sent,
    /// The same for one that was placed.
    SentImmediate,
    /// Over without the link, or answered. It waits only for earlier requests.
    Ended,
    /// A read or an atomic that awaits its response.
    Asked,
}

impl Stage {
    #[inline(always)]
    fn is(self, entry: &WorkEntry) -> bool {
        entry.stage == self as u8
    }

    #[inline(always)]
    fn set(self, entry: &mut WorkEntry, number: u32) {
        entry.stage = self as u8;
        entry.tag = number;
    }

    /// Whether it has been begun on the link, and is not over.
    fn has_left(entry: &WorkEntry) -> bool {
        [Self::Sent, Self::SentImmediate, Self::Asked].iter().any(|stage| stage.is(entry))
    }
}

/// Whether a response answers it.
fn is_answered(entry: &WorkEntry) -> bool {
    matches!(entry.op(), Op::Read | Op::FetchAdd | Op::CompareSwap)
}

/// The numbers from `first` up to `end`, modulo 2^32.
pub(crate) fn numbers(first: u32, end: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..end.wrapping_sub(first)).map(move |offset| first.wrapping_add(offset))
}

/// Why a connection stops.
pub(crate) struct Stop {
    pub end: End,
    /// What the peer's next request is told.
    pub fault: Option<DtoStatus>,
}

type Step<T> = Result<T, Box<Stop>>;

#[cold]
fn broken<T>(cause: impl Into<String>, fault: Option<DtoStatus>) -> Step<T> {
    Err(Box::new(Stop { end: End::Broken(cause.into()), fault }))
}

#[cold]
#[inline(never)]
fn nonsense<T>(what: &str) -> Step<T> {
    broken(format!("the peer broke the protocol: {what}"), None)
}

pub(crate) struct Shared {
    pub queue: SharedQueue,
    pub waiter: Weak<dyn Dependant>,
    pub waiting: bool,
}

/// The datagrams that have come along a route, each with its queue pair's number, until the route's lock is released.
pub(crate) type Arrivals = Vec<(u32, Vec<u8>)>;

pub(crate) struct Engine {
    pub keys: KeyCache,
    /// Nothing is queued, held, owed or unanswered but acknowledgements, and polls run the link. Whatever may end that
    /// clears this, and the queue pair sets it again, so that the usual post and the usual poll make one test.
    pub is_plain: bool,
    /// Whether the queue pair's rule left the link to pollers when it was last applied. Of the rule's conditions, only
    /// blocked work can arise without its being applied again.
    pub attended: bool,

    /// The requests before this one may start. On a simulated card it lags behind the ring's posts.
    pub admitted: u32,
    /// All the requests from this one on are sends.
    sends_from: u32,
    /// A request that is to fail, once those before it are done.
    failing: Option<(u32, DtoStatus)>,
    /// The number of the next request to be sent, and of the oldest that is not acknowledged.
    sent: u32,
    acked: u32,
    /// The requests before this number must be acknowledged before one may bypass the link.
    barrier: u32,
    reads_out: usize,
    pub max_reads_out: usize,
    /// The requests before this number have had their wake-up.
    pub woken_through: Option<u32>,
    /// The peer is discarding our requests.
    paused: bool,
    must_restart: bool,
    /// The connection is closing, so no further request starts.
    pub frozen: bool,
    outbound: Outbound,

    /// With this, the ring's one unfinished receive was taken from there for the message that is arriving.
    pub shared: Option<Shared>,
    inbound: Inbound,
    /// The peer's requests that have been carried out, and how many it has been told of.
    executed: u32,
    told: u32,
    /// The requests that the peer had in flight at its last message, if the link says.
    pub peer_in_flight: u32,
    pub owes_ack: bool,
    /// What `sent` was at the last acknowledgement that left alone. While it is still that, no reply is worth waiting for.
    sent_at_bare_ack: Option<u32>,
    rnr: Rnr,
    /// Whether the request that was last refused needs a receive. If not, it was only its payload that was out of reach.
    rnr_needs_receive: bool,
    /// Where the peer's requests stood at the last tick, if a shared receive was claimed then.
    at_last_tick: Option<(u32, usize)>,
    pub replies: VecDeque<Reply>,
    /// The unanswered reads and atomics that a card would take, until the consumer has been warned of more.
    pub max_reads_in: Option<usize>,

    /// Present if it carries datagrams for an adapter, and nothing else.
    pub route: Option<Arrivals>,
    datagram_in: Vec<u8>,

    /// It has carried out a read, a write or an atomic since this was cleared.
    pub has_served: bool,
    /// Whether the peer must act on what was written, even with no call from its consumer.
    pub urgent: bool,
    pub peer_polls: PeerPolls,
    /// It has left a request to the peer's polls since this was cleared.
    pub needs_watchdog: bool,
    /// The link has had no room for something, and only the peer can make some.
    pub found_link_full: bool,
    /// Sends have waited too long for room since the last acknowledgement, so the peer's consumer is not polling.
    pub peer_is_absent: bool,
}

/// How far the receiver-not-ready exchange for a refused request has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Rnr {
    #[default]
    None,
    AwaitsRestart,
    AwaitsReceive,
    OwesNotReady,
    OwesReady,
}

/// A pass for a consumer. It will soon poll again or post a reply, so acknowledging and refusing can be put off.
#[derive(Clone, Copy)]
pub(crate) struct Poll {
    /// Whether its polls alone run the link, so that a pass may leave frames for the next.
    pub may_stop: bool,
}

/// What a pass over the link achieved.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pass {
    pub moved: bool,
    /// It stopped for fairness, with more to do.
    pub unfinished: bool,
}

impl Engine {
    pub fn new(keys: KeyCache) -> Self {
        Self {
            keys,
            is_plain: false,
            attended: false,
            admitted: 0,
            sends_from: 0,
            failing: None,
            sent: 0,
            acked: 0,
            barrier: 0,
            reads_out: 0,
            max_reads_out: 0,
            woken_through: None,
            paused: false,
            must_restart: false,
            frozen: false,
            outbound: Outbound::Idle,
            shared: None,
            inbound: Inbound::Idle,
            executed: 0,
            told: 0,
            peer_in_flight: 0,
            owes_ack: false,
            sent_at_bare_ack: None,
            rnr: Rnr::None,
            rnr_needs_receive: false,
            at_last_tick: None,
            replies: VecDeque::new(),
            max_reads_in: None,
            route: None,
            datagram_in: Vec::new(),
            has_served: false,
            urgent: false,
            peer_polls: PeerPolls::default(),
            needs_watchdog: false,
            found_link_full: false,
            peer_is_absent: false,
        }
    }

    /// Lets the requests before `end` start.
    pub fn admit(&mut self, ring: &Ring, end: u32) {
        if let Some(other) = numbers(self.admitted, end).rfind(|number| ring.entry(*number).op() != Op::Send) {
            self.sends_from = other.wrapping_add(1);
        }
        self.admitted = end;
    }

    /// Has a request that has not started fail in its turn, unless an earlier one is to.
    pub fn plan_failure(&mut self, ring: &Ring, number: u32, status: DtoStatus) {
        let position = |number: u32| number.wrapping_sub(ring.done());
        if self.failing.is_none_or(|(other, _)| position(number) < position(other)) {
            self.failing = Some((number, status));
        }
        self.is_plain = false;
    }

    /// The status with which a request is to fail.
    pub fn failure_of(&self, number: u32) -> Option<DtoStatus> {
        self.failing.filter(|(failing, _)| *failing == number).map(|(_, status)| status)
    }

    fn is_failing(&self, number: u32) -> bool {
        self.failure_of(number).is_some()
    }

    /// Works out [`is_plain`](Self::is_plain) for a link that polls run.
    pub fn has_nothing_unusual(&self, ring: &Ring) -> bool {
        let is_flowing = !self.paused && !self.frozen && self.rnr == Rnr::None && self.failing.is_none();
        is_flowing && !self.is_blocked(ring) && self.inbound == Inbound::Idle && self.route.is_none()
    }

    /// Reads what has arrived, and writes what can leave.
    #[inline(always)]
    pub fn run<L: Link>(&mut self, link: &mut L, rings: &mut Rings, poll: Option<Poll>) -> Step<Pass> {
        let mut pass = self.receive(link, rings, poll)?;
        let is_busy = poll.is_some() && pass.moved;
        if !self.is_plain && !is_busy && self.is_holding() {
            pass = self.refuse_what_blocks(link, rings, pass)?;
        }
        if self.executed != self.told {
            let is_stream = self.peer_in_flight >= STREAM_DEPTH;
            self.owes_ack |= if is_busy {
                self.executed.wrapping_sub(self.told) >= ACK_EVERY.max(self.peer_in_flight / 2)
                    || L::COUNTS_IN_FLIGHT && !is_stream && self.sent_at_bare_ack == Some(self.sent)
            } else {
                !(poll.is_some() && is_stream && rings.idle_polls() <= STREAM_PAUSE_POLLS) || self.is_holding()
            };
        }
        if self.owes_ack || !self.is_plain && self.has_output(&rings.requests) {
            pass.moved |= self.transmit(link, rings)?;
        }
        Ok(pass)
    }

    #[cold]
    #[inline(never)]
    fn refuse_what_blocks<L: Link>(&mut self, link: &mut L, rings: &mut Rings, mut pass: Pass) -> Step<Pass> {
        while self.is_holding() && (rings.requests.done() != self.admitted || !link.can_hold()) {
            self.refuse();
            pass = Pass { moved: true, ..self.receive(link, rings, None)? };
        }
        Ok(pass)
    }

    /// Whether a frame must leave before the next request can.
    #[inline(always)]
    fn owes_frames(&self) -> bool {
        self.must_restart | !self.replies.is_empty() | matches!(self.rnr, Rnr::OwesNotReady | Rnr::OwesReady)
    }

    #[inline(always)]
    fn has_output(&self, ring: &Ring) -> bool {
        self.owes_ack | (ring.started() != self.admitted) | self.owes_frames()
    }

    /// Whether work would stall if the consumer made no further call.
    #[inline(always)]
    pub fn is_blocked(&self, ring: &Ring) -> bool {
        self.has_output(ring) | (self.reads_out > 0)
    }

    /// Whether it is blocked only by sends that wait for room, and may count on [`Link::READER_WAKES_WRITER`].
    pub fn awaits_reader<L: Link>(&self, ring: &Ring) -> bool {
        L::READER_WAKES_WRITER
            && (1..=self.admitted.wrapping_sub(self.sends_from)).contains(&self.admitted.wrapping_sub(ring.started()))
            // A send that has failed waits for acknowledgements, of which the reader knows nothing.
            && !self.is_failing(ring.started())
            && !(self.owes_frames() || self.reads_out > 0 || self.paused || self.frozen || self.peer_is_absent)
    }

    /// A number that changes when the peer acknowledges a request, or makes room for more of one.
    pub fn headway(&self) -> u32 {
        let written = if let Outbound::Request(done) = self.outbound { done as u32 } else { 0 };
        self.acked.wrapping_add(written)
    }

    /// The number of the next request, if earlier ones await acknowledgement.
    #[inline]
    pub fn awaited(&self) -> Option<u32> {
        (self.sent != self.acked && !self.paused).then_some(self.sent)
    }

    /// Whether the peer may still fetch any memory.
    pub fn may_be_fetched<L: Link>(&self) -> bool {
        L::RENDEZVOUS_FROM < usize::MAX && self.sent != self.acked
    }

    /// Whether the peer may still fetch memory under this key. It looks only at requests that have left. Once the
    /// acknowledgements have been read, those are bounded by the link's room, however deep the queue is.
    pub fn is_fetched_under<L: Link>(&self, ring: &Ring, key: u32) -> bool {
        numbers(ring.done(), ring.started()).any(|number| {
            let entry = ring.entry(number);
            Stage::Sent.is(entry)
                && !self.is_acked(entry.tag)
                && entry.byte_len() as usize >= L::RENDEZVOUS_FROM
                && ring.segments(number).iter().any(|segment| segment.key == key)
        })
    }

    pub fn close_frame(&self, fault: Option<DtoStatus>) -> CloseFrame {
        CloseFrame { ack: self.executed, fault }
    }

    #[inline]
    fn is_acked(&self, number: u32) -> bool {
        (self.acked.wrapping_sub(number) as i32) > 0
    }

    #[inline(always)]
    fn take_ack(&mut self, ack: u32, rings: &mut Rings) -> Step<()> {
        if ack == self.acked {
            return Ok(());
        }
        if ack.wrapping_sub(self.acked) > self.sent.wrapping_sub(self.acked) {
            return nonsense("it acknowledged a request that was not sent");
        }
        self.acked = ack;
        self.peer_is_absent = false;
        self.complete(rings)
    }

    /// Completes requests that are over, in order.
    #[inline(always)]
    fn complete(&mut self, rings: &mut Rings) -> Step<()> {
        let is_over = |entry: &WorkEntry| !Stage::Asked.is(entry) && self.is_acked(entry.tag);
        rings.requests.complete_while(is_over);
        if self.failing.is_some() && rings.requests.done() == rings.requests.started() {
            self.fail_if_next(rings)
        } else {
            Ok(())
        }
    }

    #[cold]
    #[inline(never)]
    fn fail_if_next(&mut self, rings: &mut Rings) -> Step<()> {
        let oldest = rings.requests.done();
        let Some(status) = self.failure_of(oldest).filter(|_| oldest != self.admitted) else { return Ok(()) };
        rings.fail(Side::Requests, status);
        broken(format!("a request failed: {status}"), None)
    }

    #[cold]
    #[inline(never)]
    fn link_down(&mut self, rings: &mut Rings, down: Down) -> Box<Stop> {
        let fail_oldest_if = |rings: &mut Rings, status, applies: &dyn Fn(&WorkEntry) -> bool| {
            if rings.requests.has_work() && applies(rings.requests.entry(rings.requests.done())) {
                rings.fail(Side::Requests, status);
            }
        };
        let end = match down {
            Down::Closed(CloseFrame { ack, fault }) => match (self.take_ack(ack, rings), fault) {
                (Err(stop), _) => return stop,
                (Ok(()), None) => End::Disconnected,
                (Ok(()), Some(DtoStatus::BadResponse)) => {
                    fail_oldest_if(rings, DtoStatus::RemoteAccess, &is_answered);
                    End::Broken("the peer revoked memory while it was being read".into())
                }
                (Ok(()), Some(status)) => {
                    fail_oldest_if(rings, status, &|oldest| Stage::has_left(oldest) && oldest.tag == ack);
                    End::Broken(format!("a request failed: {status}"))
                }
            },
            Down::Gone => End::Disconnected,
            Down::Silent(cause) => {
                rings.fail(Side::Requests, DtoStatus::Transport);
                End::Broken(cause.into())
            }
            Down::Broken(cause) => End::Broken(cause.into()),
        };
        Box::new(Stop { end, fault: None })
    }
}

fn max_message() -> u32 {
    Limits::default().max_message
}

fn remote_segment(frame: &Frame) -> [Segment; 1] {
    [Segment { address: frame.address, len: frame.len, key: frame.key }]
}
