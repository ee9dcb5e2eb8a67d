//! Requests, from the consumer's call to their outcome.

use std::collections::VecDeque;
use std::io;

use dat_core::{Buffers, Completion, DtoStatus, ObjectKind, PostFlags, Work};
use slab::Slab;

use super::{Ending, Interest, Outcome, State};
use crate::marks::Phase;
use crate::waiters::Key;
use crate::{Error, Failure};

/// A place in the order of requests that is ahead of all that wait.
const FRONT: u64 = 0;
/// The room for requests that is kept after a larger backlog has gone.
const KEPT_ROOM: usize = 1024;
/// New requests are refused while those that nobody awaits cost this much.
const UNAWAITED_LIMIT: usize = 64 << 20;
/// What a request costs beside its buffers.
const OVERHEAD: usize = 512;

/// How a request came to have nobody who awaits it.
#[derive(Clone, Copy)]
pub(crate) enum Unawaited {
    Dropped,
    Detached,
}

impl Unawaited {
    /// Its share of [`UNAWAITED_LIMIT`]. A few long requests must not take it all.
    fn cost(self, capacity: usize) -> usize {
        // A program that detaches means to queue.
        let discount = if matches!(self, Self::Detached) { 16 } else { 1 };
        (capacity.saturating_add(OVERHEAD) / discount).min(UNAWAITED_LIMIT / 4)
    }
}

/// Who gets a request's outcome.
pub(crate) enum Slot {
    Awaited(Key),
    Done(Outcome),
    /// Nobody. It has its share of [`UNAWAITED_LIMIT`].
    Unawaited(usize),
    /// The connection's own request. Its failure loses nothing of the consumer's.
    Internal,
}

/// Names a request.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub slot: usize,
    /// Its place in the order of requests.
    pub(super) place: u64,
}

pub(crate) struct Waiting {
    pub ticket: Ticket,
    pub work: Work,
    pub buffers: Buffers,
    pub flags: PostFlags,
    /// Whether it needs a credit, where credits are in use.
    pub is_counted: bool,
    /// The bytes that a stream may still add to it.
    pub(super) room: usize,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.len()).sum()
    }
}

pub(super) fn takes_receive(work: Work) -> bool {
    matches!(work, Work::Send | Work::SendWithInvalidate(_) | Work::WriteWithImmediate(..))
}

pub(super) struct Posted {
    ticket: Ticket,
    /// Of its buffers.
    count: usize,
    len: usize,
    /// For the last chunk of a long message: the consumer's buffers.
    source: Option<Buffers>,
}

#[derive(Default)]
pub(crate) struct Requests {
    /// By cookie.
    slots: Slab<Slot>,
    last_place: u64,
    pub(super) waiting: VecDeque<Waiting>,
    /// They complete in this order.
    pub(super) posted: VecDeque<Posted>,
    /// Flushed requests, kept until the event that says why.
    flushed: Vec<(usize, Buffers)>,
    /// How many have succeeded, apart from marks.
    pub completed: u64,
    unawaited_cost: usize,
}

impl Requests {
    pub fn unfinished(&self) -> usize {
        self.waiting.len() + self.posted.len()
    }

    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    pub fn oldest_len(&self) -> usize {
        self.posted.front().map_or(0, |oldest| oldest.len)
    }

    /// The place of the latest request in their order.
    pub fn last_place(&self) -> u64 {
        self.last_place
    }

    /// Whether every request up to that place has finished.
    pub fn has_finished(&self, place: u64) -> bool {
        let tickets = self.posted.iter().map(|it| it.ticket).chain(self.waiting.iter().map(|it| it.ticket));
        tickets.map(|ticket| ticket.place).find(|place| *place != FRONT).is_none_or(|oldest| oldest > place)
    }

    pub fn ticket(&mut self, slot: Slot) -> Ticket {
        self.last_place += 1;
        Ticket { slot: self.slots.insert(slot), place: self.last_place }
    }

    /// A request of the connection's own, which does not wait its turn.
    pub(super) fn internal(&mut self, work: Work, buffers: Buffers) -> Waiting {
        let ticket = Ticket { slot: self.slots.insert(Slot::Internal), place: FRONT };
        Waiting { ticket, work, buffers, flags: PostFlags::empty(), is_counted: false, room: 0 }
    }

    pub(super) fn count_posted(&mut self, request: Waiting, source: Option<Buffers>) -> Waiting {
        let (ticket, count, len) = (request.ticket, request.buffers.len(), request.len());
        self.posted.push_back(Posted { ticket, count, len, source });
        request
    }

    /// Notes that the request which was last counted as posted goes with other buffers.
    pub fn replace_buffers(&mut self, count: usize, len: usize) {
        self.posted.back_mut().into_iter().for_each(|last| (last.count, last.len) = (count, len));
    }

    pub fn take_outcome(&mut self, ticket: Ticket) -> Option<Outcome> {
        if !matches!(self.slots[ticket.slot], Slot::Done(_)) {
            return None;
        }
        let Slot::Done(outcome) = self.remove(ticket.slot) else { return None };
        Some(outcome)
    }

    fn remove(&mut self, slot: usize) -> Slot {
        let removed = self.slots.remove(slot);
        if let Slot::Unawaited(cost) = removed {
            self.unawaited_cost -= cost;
        }
        if self.slots.is_empty() && self.slots.capacity() > KEPT_ROOM {
            (self.slots, self.waiting) = Default::default();
        }
        removed
    }
}

impl State {
    /// Queues a request behind the others, or fails it if nothing more can be sent.
    pub fn enqueue(&mut self, slot: Slot, work: Work, buffers: Buffers, flags: PostFlags) -> Ticket {
        let ticket = self.requests.ticket(slot);
        let takes_receive = takes_receive(work);
        let is_counted = takes_receive && self.counts_own_messages();
        match self.check_room(takes_receive) {
            Ok(()) => self.queue(Waiting { ticket, work, buffers, flags, is_counted, room: 0 }),
            Err(why) => self.settle(ticket.slot, Err(Failure { why, buffers })),
        }
        ticket
    }

    fn check_room(&self, takes_receive: bool) -> Result<(), Error> {
        if takes_receive && self.outbound.phase == Phase::Ended {
            return Err(Error::Io(io::Error::new(io::ErrorKind::BrokenPipe, "this side has closed the connection")));
        }
        if self.requests.unawaited_cost >= UNAWAITED_LIMIT && self.obstacle().is_none() {
            let detail = "64 MiB of dropped requests, or 1 GiB of detached ones, still wait for the peer".into();
            return Err(dat_core::Error::Exhausted { resource: "room for requests", detail }.into());
        }
        Ok(())
    }

    pub(super) fn queue(&mut self, request: Waiting) {
        match self.obstacle() {
            Some(why) => self.settle(request.ticket.slot, Err(Failure { why, buffers: request.buffers })),
            None => {
                self.outbound.count_queued(&request);
                self.requests.waiting.push_back(request);
            }
        }
    }

    /// Queues a request of the connection's own that a loss does not stop.
    pub fn enqueue_at_front(&mut self, work: Work, buffers: Buffers) {
        let request = self.requests.internal(work, buffers);
        self.requests.waiting.push_front(request);
    }

    /// Fails the request that [`next_to_post`](Self::next_to_post) last gave.
    pub fn refused(&mut self, mut failure: Failure, is_counted: bool) {
        let Some(Posted { ticket: Ticket { slot, .. }, source, .. }) = self.requests.posted.pop_back() else { return };
        if is_counted {
            self.outbound.uncount();
        }
        // Closing the adapter has ended the connection, between the consumer's call and this post.
        if matches!(failure.why, Error::Call(dat_core::Error::Freed(ObjectKind::Endpoint))) {
            self.to_drop.extend(source.map(|source| std::mem::replace(&mut failure.buffers, source)));
            self.requests.flushed.push((slot, failure.buffers));
            (self.is_over, self.again) = (true, true);
            if self.ending.is_some() {
                self.fail_unfinished();
            }
            return;
        }
        if matches!(self.requests.slots[slot], Slot::Internal) || source.is_some() {
            // The peer would wait for ever for a mark, or for a part of a message.
            self.loss.get_or_insert_with(|| Ending::broken(format!("a request was refused: {failure}")));
            self.fail_waiting(0);
        }
        self.to_drop.extend(source.map(|source| std::mem::replace(&mut failure.buffers, source)));
        self.settle(slot, Err(failure));
    }

    /// Notes that nobody will await a request whose buffers have this capacity, and says whether it had ended already.
    pub fn abandon(&mut self, ticket: Ticket, how: Unawaited, capacity: usize) -> bool {
        let cost = how.cost(capacity);
        self.requests.unawaited_cost += cost;
        let before = std::mem::replace(&mut self.requests.slots[ticket.slot], Slot::Unawaited(cost));
        let Slot::Done(outcome) = before else { return false };
        self.settle_unseen(ticket, outcome);
        true
    }

    pub(super) fn completed(&mut self, mut done: Completion) {
        let found = (done.cookie, done.buffers.len(), done.buffers.iter().map(|buffer| buffer.len()).sum());
        let is_oldest =
            self.requests.posted.front().is_some_and(|it| (it.ticket.slot as u64, it.count, it.len) == found);
        let Some(Posted { ticket, len, source, .. }) = is_oldest.then(|| self.requests.posted.pop_front()).flatten()
        else {
            self.to_drop.push(done.buffers);
            return self.lose("a request was posted on the connection's endpoint, past the connection".into());
        };
        let slot = ticket.slot;
        if let Some(source) = source {
            done.len = source.iter().map(|buffer| buffer.len()).sum();
            self.to_drop.push(std::mem::replace(&mut done.buffers, source));
        }
        self.is_over |= done.result.is_err();
        self.requests.completed += u64::from(done.result.is_ok() && (ticket.place != FRONT || len > 0));
        match done.result {
            Ok(()) => self.settle(slot, Ok(done)),
            Err(DtoStatus::Flushed) if self.ending.is_none() => self.requests.flushed.push((slot, done.buffers)),
            Err(DtoStatus::Flushed) => self.fail(slot, done.buffers),
            Err(status) => self.settle(slot, Err(Failure { why: Error::Transfer(status), buffers: done.buffers })),
        }
    }

    fn settle(&mut self, slot: usize, outcome: Outcome) {
        self.wake(Interest::Requests);
        if let Slot::Awaited(key) = self.requests.slots[slot] {
            let waker = self.waiters(Interest::Outcome).remove(key);
            self.to_wake.extend(waker);
            self.requests.slots[slot] = Slot::Done(outcome);
        } else {
            self.settle_unseen(Ticket { slot, place: FRONT }, outcome);
        }
    }

    fn settle_unseen(&mut self, ticket: Ticket, outcome: Outcome) {
        let slot = self.requests.remove(ticket.slot);
        let why = outcome.as_ref().err().filter(|_| !matches!(slot, Slot::Internal)).map(|failure| &failure.why);
        let is_refusal = matches!(why, Some(Error::Call(_)));
        if let Some(why) = why {
            let (record, what) =
                if is_refusal { (&mut self.loss, "was refused") } else { (&mut self.unseen_failure, "failed") };
            record.get_or_insert_with(|| Ending::broken(format!("a request that nobody awaited {what}: {why}")));
        }
        self.to_drop.push(outcome.map_or_else(|failure| failure.buffers, |done| done.buffers));
        if is_refusal {
            self.fail_waiting(self.requests.waiting.partition_point(|waiting| waiting.ticket.place <= ticket.place));
            self.wake(Interest::Requests);
        }
    }

    /// Fails the requests that wait, except for the first `spared`.
    pub(super) fn fail_waiting(&mut self, spared: usize) {
        for Waiting { ticket, buffers, .. } in self.requests.waiting.split_off(spared) {
            self.fail(ticket.slot, buffers);
        }
    }

    pub(super) fn fail_unfinished(&mut self) {
        std::mem::take(&mut self.requests.flushed).into_iter().for_each(|(slot, buffers)| self.fail(slot, buffers));
        self.fail_waiting(0);
    }

    fn fail(&mut self, slot: usize, buffers: Buffers) {
        let why = self.obstacle().unwrap_or(Error::Transfer(DtoStatus::Flushed));
        self.settle(slot, Err(Failure { why, buffers }));
    }

    /// The adapter was closed, and took the queue's events with it.
    pub fn lose_queue(&mut self, ending: Ending) {
        let Requests { posted, flushed, .. } = &mut self.requests;
        flushed.extend(posted.drain(..).map(|posted| (posted.ticket.slot, posted.source.unwrap_or_default())));
        self.end(ending);
    }
}
