//! Requests, from the consumer's call to their outcome.

use std::collections::VecDeque;
use std::io;
use std::task::Waker;

use dat_core::{Buffer, Buffers, Completion, DtoStatus, ObjectKind, PostFlags, Work};
use slab::Slab;

use super::frame::{Kind, MESSAGE_OVERHEAD, Payload, SMALL, TRAILER_LEN, resize};
use super::{COOKIE, Ending, Interest, KEPT_ROOM, State};
use crate::{Error, Failure};

/// New requests are refused while those that nobody awaits cost this much.
const UNAWAITED_LIMIT: usize = 64 << 20;
/// What a request costs beside its buffers.
const OVERHEAD: usize = 512;

type Outcome = Result<Completion, Failure>;

/// How a request came to have nobody who awaits it.
#[derive(Clone, Copy)]
pub(crate) enum Unawaited {
    Dropped,
    Detached,
}

impl Unawaited {
    /// Its share of [`UNAWAITED_LIMIT`]. A few long requests must not take it all.
    fn cost(self, len: usize) -> usize {
        // A program that detaches means to queue.
        let discount = if matches!(self, Self::Detached) { 16 } else { 1 };
        (len.saturating_add(OVERHEAD) / discount).min(UNAWAITED_LIMIT / 4)
    }
}

/// Who gets a request's outcome.
pub(crate) enum Slot {
    Awaited(Option<Waker>),
    Done(Outcome),
    /// Nobody. It has its share of [`UNAWAITED_LIMIT`].
    Unawaited(usize),
    /// The connection's own request. Its failure loses nothing of the consumer's.
    Internal,
}

/// Names a request.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    slot: usize,
    /// Requests are numbered in their order.
    number: u64,
}

/// A request that has not been posted, or not all of it.
pub(crate) struct Request {
    pub ticket: Ticket,
    /// Absent for one-sided work, which is posted as it is.
    pub kind: Option<Kind>,
    pub work: Work,
    pub flags: PostFlags,
    pub payload: Payload,
    pub is_in_zone: bool,
    /// The bytes that have left.
    pub framed: usize,
}

impl Request {
    pub fn new(ticket: Ticket, kind: Option<Kind>, payload: Payload) -> Self {
        Self { ticket, kind, work: Work::Send, flags: PostFlags::empty(), payload, is_in_zone: false, framed: 0 }
    }

    pub(super) fn takes_receive(&self) -> bool {
        self.kind.is_some() || matches!(self.work, Work::WriteWithImmediate(..))
    }

    /// What it takes of the peer's window.
    pub(super) fn cost(&self) -> u64 {
        match self.kind {
            Some(Kind::Message) => self.payload.len() as u64 + MESSAGE_OVERHEAD,
            Some(Kind::Bytes) => self.payload.len() as u64,
            None if self.takes_receive() => MESSAGE_OVERHEAD,
            _ => 0,
        }
    }

    /// The bytes that a stream may still add to it.
    #[cfg(feature = "tokio")]
    pub(super) fn room(&self) -> usize {
        match &self.payload {
            _ if self.kind != Some(Kind::Bytes) || self.framed > 0 => 0,
            Payload::Registered(buffers) => buffers[0].capacity() - TRAILER_LEN - buffers[0].len(),
            Payload::Heap(bytes) => super::frame::LARGE - bytes.len(),
        }
    }

    /// Its one buffer, if that can be the frame for a receive of `room` bytes.
    pub(super) fn take_whole(&mut self, room: usize) -> Option<Buffer> {
        let Payload::Registered(buffers) = &mut self.payload else { return None };
        let fits = matches!(&**buffers, [it] if it.len() <= room && it.len() + TRAILER_LEN <= it.capacity());
        (fits && self.is_in_zone && self.framed == 0).then(|| buffers.pop())?
    }
}

/// How a post's buffers came from its request's.
pub(super) enum Origin {
    /// They are the same. It has taken this much of the peer's window.
    Transfer { cost: u64 },
    /// The trailer has been added, over these bytes.
    Extended([u8; TRAILER_LEN]),
    /// It is a copy. A request's last frame has the originals.
    Copied(Option<Buffers>),
}

pub(super) struct Posted {
    /// Absent unless this post ends a request.
    pub ticket: Option<Ticket>,
    pub len: usize,
    pub origin: Origin,
}

#[derive(Default)]
pub(crate) struct Requests {
    slots: Slab<Slot>,
    last_number: u64,
    pub(super) waiting: VecDeque<Request>,
    /// They complete in this order.
    pub(super) posted: VecDeque<Posted>,
    /// Flushed requests, kept until the event that says why.
    flushed: Vec<(Ticket, Buffers)>,
    /// How many posts have succeeded, apart from credit.
    pub completed: u64,
    unawaited_cost: usize,
    /// The slots that have a waker.
    pub(super) wakers: usize,
}

impl Requests {
    fn oldest(&self) -> Option<Ticket> {
        let posted = self.posted.iter().find_map(|posted| posted.ticket);
        self.flushed.first().map(|(ticket, _)| *ticket).or(posted).or(self.waiting.front().map(|it| it.ticket))
    }

    pub fn is_empty(&self) -> bool {
        self.oldest().is_none()
    }

    pub fn oldest_len(&self) -> usize {
        self.posted.front().map_or(0, |oldest| oldest.len)
    }

    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    /// Whether every request up to that number has finished.
    pub fn has_finished(&self, number: u64) -> bool {
        self.oldest().is_none_or(|oldest| oldest.number > number)
    }

    pub fn ticket(&mut self, slot: Slot) -> Ticket {
        self.last_number += 1;
        Ticket { slot: self.slots.insert(slot), number: self.last_number }
    }

    /// Returns the waker that it replaces, to be dropped with no lock held.
    pub fn register(&mut self, ticket: Ticket, waker: &Waker) -> Option<Waker> {
        let Slot::Awaited(place) = &mut self.slots[ticket.slot] else { return None };
        self.wakers += usize::from(place.is_none());
        place.replace(waker.clone())
    }

    pub fn take_waker(&mut self, ticket: Ticket) -> Option<Waker> {
        let Slot::Awaited(place) = &mut self.slots[ticket.slot] else { return None };
        self.wakers -= usize::from(place.is_some());
        place.take()
    }

    pub fn take_outcome(&mut self, ticket: Ticket) -> Option<Outcome> {
        let is_done = matches!(self.slots[ticket.slot], Slot::Done(_));
        let Slot::Done(outcome) = is_done.then(|| self.remove(ticket))? else { return None };
        Some(outcome)
    }

    fn remove(&mut self, ticket: Ticket) -> Slot {
        let removed = self.slots.remove(ticket.slot);
        if let Slot::Unawaited(cost) = removed {
            self.unawaited_cost -= cost;
        }
        if self.slots.is_empty() && self.slots.capacity() > KEPT_ROOM {
            self.slots = Slab::new();
            self.waiting.shrink_to(KEPT_ROOM);
        }
        removed
    }
}

impl State {
    /// Queues a request of the consumer's behind the others, or fails it if it cannot be sent.
    pub fn enqueue(&mut self, request: Request) {
        let why = if request.takes_receive() && self.outbound.has_ended {
            Error::Io(io::Error::new(io::ErrorKind::BrokenPipe, "this side has closed the connection"))
        } else if self.requests.unawaited_cost >= UNAWAITED_LIMIT && self.obstacle().is_none() {
            let detail = "64 MiB of dropped requests, or 1 GiB of detached ones, still wait for the peer".into();
            dat_core::Error::Exhausted { resource: "room for requests", detail }.into()
        } else {
            return self.queue(request);
        };
        self.settle(request.ticket, Err(Failure { why, buffers: request.payload.into_buffers() }));
    }

    pub(super) fn queue(&mut self, request: Request) {
        if self.obstacle().is_some() {
            return self.fail(request.ticket, request.payload.into_buffers());
        }
        self.outbound.queued += request.cost();
        self.outbound.pools.want(request.kind.map_or(0, |_| request.payload.len()));
        self.requests.waiting.push_back(request);
    }

    /// Notes that nobody will await a request that holds `len` bytes, and says whether it had ended already.
    pub fn abandon(&mut self, ticket: Ticket, how: Unawaited, len: usize) -> bool {
        let cost = how.cost(len);
        self.requests.unawaited_cost += cost;
        let before = std::mem::replace(&mut self.requests.slots[ticket.slot], Slot::Unawaited(cost));
        let Slot::Done(outcome) = before else { return false };
        self.settle(ticket, outcome);
        true
    }

    /// Gives the request that a post ends, if any, with its buffers as they were.
    fn recover(&mut self, posted: Posted, mut buffers: Buffers) -> Option<(Ticket, Buffers)> {
        match posted.origin {
            Origin::Transfer { .. } => {}
            Origin::Extended(covered) => buffers.iter_mut().for_each(|buffer| {
                buffer[posted.len..].copy_from_slice(&covered);
                resize(buffer, posted.len);
            }),
            Origin::Copied(originals) => {
                self.to_drop.push(std::mem::replace(&mut buffers, originals.unwrap_or_default()))
            }
        }
        Some((posted.ticket?, buffers))
    }

    /// Takes back the post that [`next_post`](Self::next_post) last gave.
    pub fn refused(&mut self, why: dat_core::Error, buffers: Buffers) {
        let Some(posted) = self.requests.posted.pop_back() else { return };
        // Closing the adapter has ended the connection, between the consumer's call and this post.
        let is_closed = matches!(why, dat_core::Error::Freed(ObjectKind::Endpoint));
        match posted.origin {
            _ if is_closed => self.is_over = true,
            Origin::Transfer { cost } => {
                self.outbound.sent -= u64::from(cost > 0);
                self.outbound.begun -= cost;
                self.outbound.queued -= cost;
            }
            // The peer would wait for ever for the credit in its trailer.
            _ => self.fault(format!("a frame was refused: {why}")),
        }
        match self.recover(posted, buffers) {
            Some(request) if is_closed => self.flush(request),
            Some((ticket, buffers)) => self.settle(ticket, Err(Failure { why: why.into(), buffers })),
            None => {}
        }
    }

    pub(super) fn completed(&mut self, mut done: Completion) {
        let Some(posted) = (done.cookie == COOKIE).then(|| self.requests.posted.pop_front()).flatten() else {
            self.to_drop.push(done.buffers);
            return self.fault("a request was posted on the connection's endpoint, past the connection".into());
        };
        self.wake(Interest::Requests);
        self.is_over |= done.result.is_err();
        self.requests.completed += u64::from(done.result.is_ok() && (posted.ticket.is_some() || posted.len > 0));
        let is_frame = !matches!(posted.origin, Origin::Transfer { .. });
        let Some((ticket, buffers)) = self.recover(posted, std::mem::take(&mut done.buffers)) else { return };
        match done.result {
            Ok(()) => {
                done.len = if is_frame { buffers.iter().map(|buffer| buffer.len()).sum() } else { done.len };
                done.buffers = buffers;
                self.settle(ticket, Ok(done));
            }
            Err(DtoStatus::Flushed) => self.flush((ticket, buffers)),
            Err(status) => self.settle(ticket, Err(Failure { why: Error::Transfer(status), buffers })),
        }
    }

    fn flush(&mut self, (ticket, buffers): (Ticket, Buffers)) {
        if self.ending.is_some() { self.fail(ticket, buffers) } else { self.requests.flushed.push((ticket, buffers)) }
    }

    fn fail(&mut self, ticket: Ticket, buffers: Buffers) {
        let why = self.obstacle().unwrap_or(Error::Transfer(DtoStatus::Flushed));
        self.settle(ticket, Err(Failure { why, buffers }));
    }

    fn settle(&mut self, ticket: Ticket, outcome: Outcome) {
        self.wake(Interest::Requests);
        if let Slot::Awaited(_) = self.requests.slots[ticket.slot] {
            let waker = self.requests.take_waker(ticket);
            self.wakes += u64::from(waker.is_some());
            self.to_wake.extend(waker);
            self.requests.slots[ticket.slot] = Slot::Done(outcome);
            return;
        }
        let is_internal = matches!(self.requests.remove(ticket), Slot::Internal);
        match &outcome {
            Err(Failure { why: why @ Error::Call(_), .. }) if !is_internal => {
                self.lose(ticket, format!("a request that nobody awaited was refused: {why}"));
            }
            Err(Failure { why, .. }) if !is_internal && self.unseen_failure.is_none() => {
                self.unseen_failure = Some(Ending::broken(format!("a request that nobody awaited failed: {why}")));
            }
            _ => {}
        }
        self.to_drop.push(outcome.map_or_else(|failure| failure.buffers, |done| done.buffers));
    }

    /// Lets the requests before a lost one finish, and then tells the peer.
    fn lose(&mut self, lost: Ticket, cause: String) {
        let told = Payload::Heap(cause.bytes().take(SMALL).collect());
        self.loss.get_or_insert(Ending::broken(cause));
        self.fail_waiting(self.requests.waiting.partition_point(|waiting| waiting.ticket.number < lost.number));
        if self.ending.is_none() && !self.is_faulty {
            let ticket = self.requests.ticket(Slot::Internal);
            self.requests.waiting.push_back(Request::new(ticket, Some(Kind::Reset), told));
        }
    }

    /// Fails the requests that wait, except for the first `spared`.
    pub(super) fn fail_waiting(&mut self, spared: usize) {
        for request in self.requests.waiting.split_off(spared) {
            self.fail(request.ticket, request.payload.into_buffers());
        }
    }

    pub(super) fn fail_unfinished(&mut self) {
        std::mem::take(&mut self.requests.flushed).into_iter().for_each(|(ticket, buffers)| self.fail(ticket, buffers));
        self.fail_waiting(0);
    }

    /// The adapter was closed, and took the queue's events with it.
    pub fn lose_queue(&mut self, ending: Ending) {
        for posted in std::mem::take(&mut self.requests.posted) {
            let request = self.recover(posted, Buffers::none());
            self.requests.flushed.extend(request);
        }
        self.end(ending);
    }
}
