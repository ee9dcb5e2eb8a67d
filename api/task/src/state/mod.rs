//! What a connection knows of its requests, its messages and its end. Nothing here calls the library.

mod inbound;
mod outbound;
mod requests;
mod unread;

use std::sync::Arc;
use std::task::Waker;

use dat_core::{Buffers, Completion, ConnChange, ConnEvent, Event, Op, RemoteMemory};
pub(crate) use inbound::{Inbound, RESERVED_RECEIVES, Receive, append};
pub(crate) use outbound::Outbound;
pub(crate) use requests::{Requests, Slot, Ticket, Unawaited, Waiting};
pub(crate) use unread::Message;

use crate::marks::{Phase, WINDOW};
use crate::pump::{Pace, Pass, Pump};
use crate::waiters::Waiters;
use crate::{Error, Failure};

/// Where a side writes to tell its peer of a loss. No process has memory there, so every peer refuses the write.
pub(crate) const NOWHERE: RemoteMemory = RemoteMemory { address: 0xdead_dead_dead_dead, len: 1, key: 0 };

const NOT_CLOSED: &str = "the peer aborted or exited without closing the connection";

pub(crate) type Outcome = Result<Completion, Failure>;

pub(crate) struct Ending {
    pub change: ConnChange,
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
            let cause = "the peer could not post a request that it did not await, or could not take a message; its \
                         `close` says why";
            return Self::broken(cause.into());
        }
        Self { change: event.change, cause: event.cause.into(), private_data: event.private_data }
    }
}

/// What a future waits for.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    /// A message, or a change in the connection.
    Messages,
    /// The end of any request or of the connection, or credit.
    Requests,
    /// The end of the request whose slot has the future's key.
    Outcome,
}

#[derive(Default)]
pub(crate) struct State {
    /// Whether it was made by name, and so has used marks from the start.
    pub is_named: bool,
    /// Whether it waits in a listener's backlog, or is on its way there.
    pub is_unaccepted: bool,
    pub requests: Requests,
    pub inbound: Inbound,
    pub outbound: Outbound,
    pub established: bool,
    pub peer_data: Vec<u8>,
    pub ending: Option<Ending>,
    /// Whether something has shown that the connection is over, before or after the event that says why.
    pub is_over: bool,
    /// Whether this side disconnected before the peer was seen to.
    pub left_first: bool,
    /// A request that nobody awaited was refused, or a message could not be taken. Only earlier requests are still posted.
    pub loss: Option<Ending>,
    /// Whether the request that shows the loss to the peer has been made.
    pub loss_is_signalled: bool,
    /// The first failure of a request that nobody awaited.
    pub unseen_failure: Option<Ending>,
    /// The calls of `close` that are waiting, and whether one has seen the requests before it finish.
    pub closers: usize,
    pub has_closed: bool,
    waiters: [Waiters; 3],
    pub to_wake: Vec<Waker>,
    /// Dropping a buffer can call the library, so it waits until the state is unlocked.
    pub to_drop: Vec<Buffers>,
    /// Keeps the connection while it finishes the requests of a consumer who has dropped it.
    pub lingering: Option<Arc<Pump>>,
    pub pace: Pace,
    /// Absent while a thread runs the pump.
    pub pass: Option<Box<Pass>>,
    pub again: bool,
    /// Whether the queue has called its waker since the last pass began.
    pub is_woken: bool,
}

impl State {
    pub fn new(is_named: bool, message_len: usize, peer_data: Vec<u8>) -> Self {
        let mut state = Self { is_named, peer_data, pass: Some(Box::default()), ..Self::default() };
        state.inbound.message_len = message_len;
        if is_named {
            (state.outbound.limit, state.inbound.announced) = (Some(WINDOW), Some(WINDOW));
        }
        state
    }

    pub fn waiters(&mut self, interest: Interest) -> &mut Waiters {
        &mut self.waiters[interest as usize]
    }

    pub fn waiter_count(&self) -> usize {
        self.waiters.iter().map(Waiters::len).sum()
    }

    pub fn wake(&mut self, interest: Interest) {
        self.waiters[interest as usize].move_to(&mut self.to_wake);
    }

    pub fn wake_all(&mut self) {
        self.waiters.iter_mut().for_each(|waiters| waiters.move_to(&mut self.to_wake));
    }

    pub fn take_in(&mut self, event: Event) {
        match event {
            Event::Completion(done) if matches!(done.op, Op::Receive | Op::ReceiveImmediate) => self.received(done),
            Event::Completion(done) => self.completed(done),
            Event::Connection(event) if event.change == ConnChange::Established => {
                self.established = true;
                if !event.private_data.is_empty() {
                    self.peer_data = event.private_data;
                }
                self.wake(Interest::Messages);
            }
            Event::Connection(event) => self.end(event.into()),
            _ => {}
        }
    }

    pub fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.fail_unfinished();
        self.to_drop.extend(self.inbound.abandon_long());
        self.wake_all();
    }

    /// Has the connection broken at both ends, for a message that this side cannot take.
    pub fn lose(&mut self, cause: String) {
        self.loss.get_or_insert(Ending::broken(cause));
        self.inbound.has_gap = true;
        self.fail_waiting(0);
        self.wake_all();
    }

    pub fn awaits_ending(&self) -> bool {
        self.is_over && self.ending.is_none()
    }

    /// Whether every request has finished, and every failure has its cause.
    pub fn is_drained(&self) -> bool {
        self.requests.unfinished() == 0 && !self.awaits_ending()
    }

    /// Whether disconnecting now would lose nothing more, and hide no loss from the peer.
    pub fn may_disconnect(&self) -> bool {
        self.ending.is_some() || (self.is_drained() && self.loss.is_none())
    }

    /// As [`may_disconnect`](Self::may_disconnect), for the requests up to a place in their order.
    pub fn has_delivered(&self, place: u64) -> bool {
        self.ending.is_some() || (self.requests.has_finished(place) && !self.is_over && self.loss.is_none())
    }

    /// Whether the peer has gone, and has left nothing to read.
    pub fn is_deserted(&self) -> bool {
        self.ending.is_some() && self.inbound.unread.is_empty()
    }

    /// Why no further request can be sent.
    pub fn obstacle(&self) -> Option<Error> {
        self.loss.as_ref().or(self.ending.as_ref()).map(Ending::error)
    }

    /// Fails if a request that nobody awaited has failed.
    pub fn check_unseen(&self) -> Result<(), Error> {
        self.loss.as_ref().or(self.unseen_failure.as_ref()).map_or(Ok(()), |failure| Err(failure.error()))
    }

    /// How the connection ended, if it has. `unmarked` is the cause if the peer left with no end mark.
    fn end_of_connection(&self, unmarked: &str) -> Option<Result<(), Error>> {
        let ending = self.ending.as_ref()?;
        Some(match &self.loss {
            Some(loss) => Err(loss.error()),
            // The peer may leave, or may fail to take the end mark, once it has everything.
            None if self.has_closed => Ok(()),
            None if ending.change != ConnChange::Disconnected => Err(ending.error()),
            None if self.left_first || self.inbound.phase == Phase::Ended => Ok(()),
            None => Err(reset(unmarked)),
        })
    }

    /// What follows the last message, once that is known.
    pub fn end_of_messages(&self) -> Option<Result<(), Error>> {
        self.end_of_inbound().or_else(|| self.end_of_connection(NOT_CLOSED))
    }

    /// What follows the last byte of a stream, once that is known.
    #[cfg(feature = "tokio")]
    pub fn end_of_stream(&self) -> Option<Result<(), Error>> {
        self.end_of_inbound().or_else(|| {
            let end = self.end_of_connection("the peer aborted or exited before the end of its stream")?;
            Some(end.and_then(|()| Err(reset("this side disconnected before the peer had ended its stream"))))
        })
    }

    /// The end of what can be read, if that does not depend on how the connection ends.
    fn end_of_inbound(&self) -> Option<Result<(), Error>> {
        if self.inbound.has_discarded {
            return Some(Err(reset("this side was closing with its window full, and discarded the later messages")));
        }
        (self.inbound.phase == Phase::Ended).then_some(Ok(()))
    }

    /// How the connection ended, once every request has.
    pub fn end_of_requests(&self) -> Option<Result<(), Error>> {
        let end = self.end_of_connection(NOT_CLOSED).filter(|_| self.is_drained())?;
        // A failure that followed from a disconnect says more than the disconnect does.
        let is_disconnected = self.ending.as_ref().is_some_and(|ending| ending.change == ConnChange::Disconnected);
        Some(if is_disconnected { self.check_unseen().and(end) } else { end.and_then(|()| self.check_unseen()) })
    }
}

fn reset(cause: &str) -> Error {
    Ending::broken(cause.into()).error()
}
