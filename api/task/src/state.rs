//! What a connection knows of its requests, its messages and its end. Nothing here calls the library.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use dat_core::{Buffers, Completion, ConnChange, ConnEvent, DtoStatus, Event, Op, PostFlags, RemoteMemory, Work};
use slab::Slab;

use crate::marks::Mark;
use crate::pump::Pump;
use crate::{Error, Failure};

/// The cookies of receives: into a buffer of the connection's own, or into one that the consumer offered.
pub(crate) const OWN_BUFFER: u64 = 0;
pub(crate) const OFFERED_BUFFER: u64 = 1;

/// Where a side writes to tell its peer of a loss. No process has memory there, so every peer refuses the write.
pub(crate) const NOWHERE: RemoteMemory = RemoteMemory { address: 0xdead_dead_dead_dead, len: 1, key: 0 };

/// A place in the order of requests that is ahead of all that wait.
const FRONT: u64 = 0;

pub(crate) type Outcome = Result<Completion, Failure>;

/// Who gets a request's outcome.
pub(crate) enum Slot {
    Awaited(Option<Waker>),
    Done(Outcome),
    Unclaimed,
    Detached,
    /// The connection's own request. Its failure loses nothing of the consumer's.
    Internal,
}

/// Names a request.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub slot: usize,
    /// Its place in the order of requests.
    place: u64,
}

pub(crate) struct Waiting {
    pub ticket: Ticket,
    pub work: Work,
    pub buffers: Buffers,
    pub flags: PostFlags,
}

pub(crate) struct Ending {
    change: ConnChange,
    cause: String,
    private_data: Vec<u8>,
}

impl Ending {
    pub fn broken(cause: String) -> Self {
        Self { change: ConnChange::Broken, cause, private_data: Vec::new() }
    }

    pub fn error(&self) -> Error {
        Error::Ended { change: self.change, cause: self.cause.clone(), private_data: self.private_data.clone() }
    }
}

impl From<ConnEvent> for Ending {
    fn from(event: ConnEvent) -> Self {
        // A transport that quotes the refused address lets this side say what the peer meant by it.
        if event.cause.contains(&format!("{:#x}", NOWHERE.address)) {
            return Self::broken(
                "the peer could not post a request that it did not await; its `close` says why".into(),
            );
        }
        Self { change: event.change, cause: event.cause.into(), private_data: event.private_data }
    }
}

#[derive(Default)]
pub(crate) struct State {
    /// Requests, by cookie.
    pub slots: Slab<Slot>,
    last_place: u64,
    waiting: VecDeque<Waiting>,
    /// The slots of posted requests, which complete in this order.
    posted: VecDeque<usize>,
    /// Flushed requests, kept until the event that says why.
    flushed: Vec<(usize, Buffers)>,
    pub unclaimed: VecDeque<Outcome>,
    pub messages: VecDeque<Completion>,
    pub receives_posted: u32,
    pub established: bool,
    pub peer_data: Vec<u8>,
    pub ending: Option<Ending>,
    /// Whether something has shown that the connection is over, before or after the event that says why.
    pub is_over: bool,
    /// Whether this side disconnected before the peer was seen to.
    pub left_first: bool,
    /// A request that nobody awaited was refused. Only those ahead of it are still posted.
    pub loss: Option<Ending>,
    /// Whether the request that shows the loss to the peer has been made.
    pub loss_is_signalled: bool,
    /// The first failure of a request that nobody awaited.
    unseen_failure: Option<Ending>,
    pub own_mark: Mark,
    pub peer_mark: Mark,
    /// Tasks that await a message or a change in the connection.
    pub readers: Vec<Waker>,
    /// Tasks that await the end of a request or of the connection.
    pub writers: Vec<Waker>,
    pub to_wake: Vec<Waker>,
    /// Dropping a buffer can call the library, so it waits until the state is unlocked.
    pub to_drop: Vec<Buffers>,
    /// Keeps the connection while it finishes the requests of a consumer who has dropped it.
    pub lingering: Option<Arc<Pump>>,
    pub pumping: bool,
    pub again: bool,
}

/// Requests.
impl State {
    /// Queues a request behind the others, or fails it if nothing more can be sent.
    pub fn enqueue(&mut self, slot: Slot, work: Work, buffers: Buffers, flags: PostFlags) -> Ticket {
        let ticket = self.ticket(slot);
        match self.obstacle() {
            Some(why) => self.settle(ticket.slot, Err(Failure { why, buffers })),
            None => self.waiting.push_back(Waiting { ticket, work, buffers, flags }),
        }
        ticket
    }

    /// Queues a request of the connection's own that a loss does not stop.
    pub fn enqueue_at_front(&mut self, work: Work, buffers: Buffers) {
        let ticket = Ticket { slot: self.slots.insert(Slot::Internal), place: FRONT };
        self.waiting.push_front(Waiting { ticket, work, buffers, flags: PostFlags::empty() });
    }

    pub fn ticket(&mut self, slot: Slot) -> Ticket {
        self.last_place += 1;
        Ticket { slot: self.slots.insert(slot), place: self.last_place }
    }

    /// Queues the mark `next` if the last one that this side sent is `last`.
    pub fn mark(&mut self, last: Mark, next: Mark) {
        if self.own_mark == last {
            self.own_mark = next;
            self.enqueue(Slot::Internal, next.work(), Buffers::none(), PostFlags::empty());
        }
    }

    pub fn next_to_post(&mut self, max_requests: u32) -> Option<Waiting> {
        // With no request slot at all, the post is made so that the library refuses it.
        if !self.established || self.posted.len() >= max_requests.max(1) as usize {
            return None;
        }
        self.waiting.pop_front().inspect(|next| self.posted.push_back(next.ticket.slot))
    }

    /// Fails the request that [`next_to_post`](Self::next_to_post) last gave.
    pub fn refused(&mut self, failure: Failure) {
        if let Some(slot) = self.posted.pop_back() {
            self.settle(slot, Err(failure));
        }
    }

    /// Passes a request that nobody will await to `heir`, and says whether it had ended already.
    pub fn abandon(&mut self, ticket: Ticket, heir: Slot) -> bool {
        let Slot::Done(outcome) = std::mem::replace(&mut self.slots[ticket.slot], heir) else { return false };
        self.settle_unseen(ticket, outcome);
        true
    }

    /// Whether at most `count` requests are unfinished, and every failure so far has its cause.
    pub fn has_at_most(&self, count: usize) -> bool {
        self.waiting.len() + self.posted.len() <= count && !self.awaits_ending()
    }

    fn settle(&mut self, slot: usize, outcome: Outcome) {
        self.to_wake.append(&mut self.writers);
        if let Slot::Awaited(waker) = &mut self.slots[slot] {
            self.to_wake.extend(waker.take());
            self.slots[slot] = Slot::Done(outcome);
        } else {
            self.settle_unseen(Ticket { slot, place: FRONT }, outcome);
        }
    }

    fn settle_unseen(&mut self, ticket: Ticket, outcome: Outcome) {
        let slot = self.slots.remove(ticket.slot);
        let why = outcome.as_ref().err().filter(|_| !matches!(slot, Slot::Internal)).map(|failure| &failure.why);
        let is_refusal = matches!(why, Some(Error::Call(_)));
        if let Some(why) = why {
            let (record, what) =
                if is_refusal { (&mut self.loss, "was refused") } else { (&mut self.unseen_failure, "failed") };
            record.get_or_insert_with(|| Ending::broken(format!("a request that nobody awaited {what}: {why}")));
        }
        match slot {
            Slot::Unclaimed => self.unclaimed.push_back(outcome),
            _ => self.to_drop.push(outcome.map_or_else(|failure| failure.buffers, |done| done.buffers)),
        }
        if is_refusal {
            self.fail_waiting(self.waiting.partition_point(|waiting| waiting.ticket.place <= ticket.place));
            self.to_wake.append(&mut self.writers);
        }
    }

    /// Fails the requests that wait, except for the first `spared`.
    fn fail_waiting(&mut self, spared: usize) {
        for Waiting { ticket, buffers, .. } in self.waiting.split_off(spared) {
            self.fail(ticket.slot, buffers);
        }
    }

    fn fail(&mut self, slot: usize, buffers: Buffers) {
        let why = self.obstacle().unwrap_or(Error::Transfer(DtoStatus::Flushed));
        self.settle(slot, Err(Failure { why, buffers }));
    }
}

/// Events.
impl State {
    pub fn take_in(&mut self, event: Event) {
        match event {
            Event::Completion(done) if matches!(done.op, Op::Receive | Op::ReceiveImmediate) => self.received(done),
            Event::Completion(done) => self.completed(done),
            Event::Connection(event) if event.change == ConnChange::Established => {
                self.established = true;
                if !event.private_data.is_empty() {
                    self.peer_data = event.private_data;
                }
                self.to_wake.append(&mut self.readers);
            }
            Event::Connection(event) => self.end(event.into()),
            _ => {}
        }
    }

    fn completed(&mut self, done: Completion) {
        let Some(slot) = self.posted.pop_front() else { return self.to_drop.push(done.buffers) };
        debug_assert_eq!(slot as u64, done.cookie);
        self.is_over |= done.result.is_err();
        match done.result {
            Ok(()) => self.settle(slot, Ok(done)),
            Err(DtoStatus::Flushed) if self.ending.is_none() => self.flushed.push((slot, done.buffers)),
            Err(DtoStatus::Flushed) => self.fail(slot, done.buffers),
            Err(status) => self.settle(slot, Err(Failure { why: Error::Transfer(status), buffers: done.buffers })),
        }
    }

    fn received(&mut self, done: Completion) {
        self.receives_posted = self.receives_posted.saturating_sub(1);
        let is_offered = done.cookie == OFFERED_BUFFER;
        if let Err(status) = done.result {
            self.is_over = true;
            if is_offered {
                self.unclaimed.push_back(Err(Failure { why: Error::Transfer(status), buffers: done.buffers }));
            } else {
                self.to_drop.push(done.buffers);
            }
            return;
        }
        // An offered buffer has to go back to the consumer, so a mark in one is also an empty message.
        if self.peer_mark.advance(&done) && !is_offered {
            self.to_drop.push(done.buffers);
        } else {
            self.messages.push_back(done);
        }
        self.to_wake.append(&mut self.readers);
    }

    pub fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        std::mem::take(&mut self.flushed).into_iter().for_each(|(slot, buffers)| self.fail(slot, buffers));
        self.fail_waiting(0);
        self.to_wake.append(&mut self.readers);
        self.to_wake.append(&mut self.writers);
    }

    /// The adapter was closed, and took the queue's events with it.
    pub fn lose_queue(&mut self, ending: Ending) {
        self.flushed.extend(self.posted.drain(..).map(|slot| (slot, Buffers::none())));
        self.end(ending);
    }
}

/// How it ended.
impl State {
    pub fn awaits_ending(&self) -> bool {
        self.is_over && self.ending.is_none()
    }

    /// Whether disconnecting now would lose nothing more, and hide no loss from the peer.
    pub fn may_disconnect(&self) -> bool {
        self.ending.is_some() || (self.has_at_most(0) && self.loss.is_none())
    }

    /// Why no further request can be sent.
    pub fn obstacle(&self) -> Option<Error> {
        self.loss.as_ref().or(self.ending.as_ref()).map(Ending::error)
    }

    /// Fails if a request that nobody awaited has failed.
    pub fn check_unseen(&self) -> Result<(), Error> {
        self.loss.as_ref().or(self.unseen_failure.as_ref()).map_or(Ok(()), |failure| Err(failure.error()))
    }

    /// What follows the last message.
    pub fn end_of_messages(&self) -> Option<Result<(), Error>> {
        let is_clean = self.ending.as_ref()?.change == ConnChange::Disconnected && self.loss.is_none();
        Some(self.obstacle().filter(|_| !is_clean).map_or(Ok(()), Err))
    }

    /// How the connection ended, once every request has.
    pub fn end_of_requests(&self) -> Option<Result<(), Error>> {
        self.end_of_messages().filter(|_| self.has_at_most(0)).map(|end| end.and_then(|()| self.check_unseen()))
    }
}
