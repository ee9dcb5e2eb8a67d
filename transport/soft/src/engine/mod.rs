//! One side of a connection: the requester, the responder, and the frames that they share a link for.
//!
//! Requests are numbered implicitly, and every frame acknowledges those that its sender has carried out. A message
//! that finds no receive stays in the link if nothing behind it is needed. Otherwise it gets an RNR NAK, as from a card,
//! and is sent again later, so that it never blocks an acknowledgement, a response or the link's end.

mod inbound;
mod lists;
mod outbound;
mod receives;

use std::collections::VecDeque;
use std::sync::Weak;

use dat_core::provider::{Completion, Completions, End, Fifo, Segment, WorkId};
use dat_core::{DtoStatus, Limits};
use inbound::Inbound;
use outbound::Outbound;
pub(crate) use outbound::Reply;

use crate::keys::{Dependant, KeyCache};
use crate::shared_queue::{Receive, SharedQueue};
use crate::spans::Segments;
use crate::{CloseFrame, Down, Frame, Link, STREAM_DEPTH};

/// Indexes the two directions of a queue pair.
pub(crate) const REQUESTS: usize = 0;
pub(crate) const RECEIVES: usize = 1;

/// The most reads and atomics that may be unanswered. A peer that asks for more is broken.
const MAX_READS: usize = 64;
/// A stream is taken to have paused, and is acknowledged in full, after this many polls that found nothing.
const STREAM_PAUSE_POLLS: u32 = 32;

pub(crate) struct Request {
    id: WorkId,
    pub frame: Frame,
    segments: Segments,
    fenced: bool,
    /// Whether its bytes may land in any order.
    is_unordered: bool,
    stage: Stage,
}

impl Request {
    #[inline(always)]
    pub fn new(id: WorkId, frame: Frame, segments: &[Segment], fenced: bool, stage: Stage) -> Self {
        Self { id, frame, segments: segments.into(), fenced, is_unordered: false, stage }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Queued,
    /// Begun on the link, under this number.
    Sent(u32),
    /// Over, and waiting only for earlier requests.
    Ended(Result<(), DtoStatus>),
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
fn request_failed(status: DtoStatus) -> Step<()> {
    broken(format!("a request failed: {status}"), None)
}

#[cold]
#[inline(never)]
fn nonsense<T>(what: &str) -> Step<T> {
    broken(format!("the peer broke the protocol: {what}"), None)
}

pub(crate) struct Shared {
    pub queue: SharedQueue,
    pub base: WorkId,
    pub waiter: Weak<dyn Dependant>,
    pub waiting: bool,
}

/// Where a route hands the datagrams that arrive on it.
pub(crate) type Delivery = Box<dyn Fn(u32, &[u8]) + Send>;

pub(crate) struct Engine {
    pub keys: KeyCache,
    pub done: [Completions; 2],

    pub requests: Fifo<Request>,
    /// How many of `requests` have left, or needed not to.
    started: usize,
    /// How many of the newest are sends.
    newest_sends: usize,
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

    /// The oldest is for the message that is arriving, or for the next. With a shared queue it is the only one, and was
    /// taken from there for that message.
    pub receives: Fifo<Receive>,
    pub shared: Option<Shared>,
    inbound: Inbound,
    /// The peer's requests that have been carried out, and how many it has been told of.
    executed: u32,
    told: u32,
    /// The requests that the peer had in flight at its last message, if the link says.
    pub peer_in_flight: u32,
    pub owes_ack: bool,
    rnr: Rnr,
    /// Whether the request that was last refused needs a receive. If not, it was only its payload that was out of reach.
    rnr_needs_receive: bool,
    /// Where the peer's requests stood at the last tick, if a shared receive was claimed then.
    at_last_tick: Option<(u32, usize)>,
    pub replies: VecDeque<Reply>,
    /// The unanswered reads and atomics that a card would take, until the consumer has been warned of more.
    pub max_reads_in: Option<usize>,

    pub delivery: Option<Delivery>,
    datagram_in: Vec<u8>,

    /// Whether the peer must act on what was written, even with no call from its consumer.
    pub urgent: bool,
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
pub(crate) struct Poll<'a> {
    /// Where the completions of the `sides` that it polls go.
    pub out: &'a mut Completions,
    pub sides: [bool; 2],
    /// How many of its polls in a row have found nothing.
    pub idle: u32,
    /// Whether its polls alone run the link, so that a pass may leave frames for the next.
    pub may_stop: bool,
    pub has_found: bool,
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
            done: Default::default(),
            requests: Fifo::default(),
            started: 0,
            newest_sends: 0,
            sent: 0,
            acked: 0,
            barrier: 0,
            reads_out: 0,
            max_reads_out: MAX_READS,
            woken_through: None,
            paused: false,
            must_restart: false,
            frozen: false,
            outbound: Outbound::Idle,
            receives: Fifo::default(),
            shared: None,
            inbound: Inbound::Idle,
            executed: 0,
            told: 0,
            peer_in_flight: 0,
            owes_ack: false,
            rnr: Rnr::None,
            rnr_needs_receive: false,
            at_last_tick: None,
            replies: VecDeque::new(),
            max_reads_in: None,
            delivery: None,
            datagram_in: Vec::new(),
            urgent: false,
            found_link_full: false,
            peer_is_absent: false,
        }
    }

    /// Passes on a completion, behind any that wait.
    #[inline(always)]
    fn report(&mut self, side: usize, completion: Completion, poll: &mut Option<&mut Poll<'_>>) {
        match poll {
            Some(poll) if poll.sides[side] && self.done[side].is_empty() => {
                poll.out.push(completion);
                poll.has_found = true;
            }
            _ => self.done[side].push(completion),
        }
    }

    /// Reads what has arrived, and writes what can leave.
    #[inline(always)]
    pub fn run<L: Link>(&mut self, link: &mut L, mut poll: Option<&mut Poll<'_>>) -> Step<Pass> {
        let mut pass = self.receive(link, &mut poll)?;
        let is_busy = poll.is_some() && pass.moved;
        let is_in_stream =
            poll.is_some_and(|poll| poll.idle < STREAM_PAUSE_POLLS) && self.peer_in_flight >= STREAM_DEPTH;
        if !is_busy && self.is_holding() {
            pass = self.refuse_what_blocks(link, pass)?;
        }
        self.owes_ack |= !(is_busy || is_in_stream && !self.is_holding()) && self.executed != self.told;
        if self.has_output() {
            pass.moved |= self.transmit(link)?;
        }
        Ok(pass)
    }

    #[cold]
    #[inline(never)]
    fn refuse_what_blocks<L: Link>(&mut self, link: &mut L, mut pass: Pass) -> Step<Pass> {
        while self.must_refuse(link) {
            self.refuse();
            pass = Pass { moved: true, ..self.receive(link, &mut None)? };
        }
        Ok(pass)
    }

    /// Whether a frame must leave before the next request can.
    #[inline(always)]
    fn owes_frames(&self) -> bool {
        self.must_restart | !self.replies.is_empty() | matches!(self.rnr, Rnr::OwesNotReady | Rnr::OwesReady)
    }

    #[inline(always)]
    fn has_output(&self) -> bool {
        self.owes_ack | (self.started < self.requests.len()) | self.owes_frames()
    }

    /// Whether work would stall if the consumer made no further call.
    #[inline(always)]
    pub fn is_blocked(&self) -> bool {
        self.has_output() | (self.reads_out > 0)
    }

    /// Whether it is blocked only by sends that wait for room, and may count on [`Link::READER_WAKES_WRITER`].
    pub fn awaits_reader<L: Link>(&self) -> bool {
        L::READER_WAKES_WRITER
            && (1..=self.newest_sends).contains(&(self.requests.len() - self.started))
            // A send that has failed waits for acknowledgements, of which the reader knows nothing.
            && !matches!(self.requests[self.started].stage, Stage::Ended(_))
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
    pub fn is_fetched_under<L: Link>(&self, key: u32) -> bool {
        self.requests.iter().take(self.started).any(|request| {
            matches!(request.stage, Stage::Sent(number) if !self.is_acked(number))
                && request.frame.payload_len() as usize >= L::RENDEZVOUS_FROM
                && request.segments.iter().any(|segment| segment.key == key)
        })
    }

    /// Forgets the work that has not completed, which the core flushes.
    pub fn discard_work(&mut self) {
        (self.requests, self.receives, self.started) = Default::default();
    }

    pub fn close_frame(&self, fault: Option<DtoStatus>) -> CloseFrame {
        CloseFrame { ack: self.executed, fault }
    }

    #[inline]
    fn is_acked(&self, number: u32) -> bool {
        (self.acked.wrapping_sub(number) as i32) > 0
    }

    #[inline(always)]
    fn take_ack(&mut self, ack: u32, poll: &mut Option<&mut Poll<'_>>) -> Step<()> {
        if ack == self.acked {
            return Ok(());
        }
        if ack.wrapping_sub(self.acked) > self.sent.wrapping_sub(self.acked) {
            return nonsense("it acknowledged a request that was not sent");
        }
        (self.acked, self.peer_is_absent) = (ack, false);
        self.complete(poll)
    }

    /// Completes requests that are over, in order.
    #[inline(always)]
    fn complete(&mut self, poll: &mut Option<&mut Poll<'_>>) -> Step<()> {
        while let Some(request) = self.requests.front() {
            let result = match request.stage {
                Stage::Sent(number) if self.is_acked(number) && !request.frame.kind.is_answered() => Ok(()),
                Stage::Ended(result) if self.started > 0 || result.is_err() => result,
                _ => break,
            };
            self.report(REQUESTS, Completion::new(request.id, result), poll);
            self.requests.pop_front();
            self.started = self.started.saturating_sub(1);
            if let Err(status) = result {
                return request_failed(status);
            }
        }
        Ok(())
    }

    /// Fails the oldest request. The caller stops the connection.
    fn fail_oldest(&mut self, status: DtoStatus) {
        if let Some(request) = self.requests.pop_front() {
            self.done[REQUESTS].push(Completion::new(request.id, Err(status)));
            self.started = self.started.saturating_sub(1);
        }
    }

    #[cold]
    #[inline(never)]
    fn link_down(&mut self, down: Down) -> Box<Stop> {
        let end = match down {
            Down::Closed(CloseFrame { ack, fault }) => match (self.take_ack(ack, &mut None), fault) {
                (Err(stop), _) => return stop,
                (Ok(()), None) => End::Disconnected,
                (Ok(()), Some(DtoStatus::BadResponse)) => {
                    if self.requests.front().is_some_and(|request| request.frame.kind.is_answered()) {
                        self.fail_oldest(DtoStatus::RemoteAccess);
                    }
                    End::Broken("the peer revoked memory while it was being read".into())
                }
                (Ok(()), Some(status)) => {
                    if self.requests.front().is_some_and(|request| request.stage == Stage::Sent(ack)) {
                        self.fail_oldest(status);
                    }
                    End::Broken(format!("a request failed: {status}"))
                }
            },
            Down::Gone => End::Disconnected,
            Down::Silent(cause) => {
                self.fail_oldest(DtoStatus::Transport);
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
