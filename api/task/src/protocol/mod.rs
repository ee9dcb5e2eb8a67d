//! What a connection knows of its requests, its messages and its end. Nothing here calls the library or reads a clock.

pub(crate) mod frame;
mod inbound;
mod outbound;
mod pools;
mod requests;

use std::task::Waker;

use dat_core::{Buffers, ConnChange, ConnEvent, Event, Pool};
pub(crate) use inbound::{Inbound, Message};
pub(crate) use outbound::{Outbound, Post};
pub(crate) use pools::Pools;
pub(crate) use requests::{Request, Requests, Slot, Ticket, Unawaited};

use crate::Error;

/// Of every post. Another shows work that the program has posted past the connection.
pub(crate) const COOKIE: u64 = u64::from_be_bytes(*b"udaplown");
/// The room for requests, or for unread messages, that is kept after a burst.
const KEPT_ROOM: usize = 32;
const NOT_CLOSED: &str = "the peer aborted or exited without closing the connection";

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

/// What a future waits for, unless it is one request's outcome.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    /// A message, or a change in the connection.
    Messages,
    /// The end of any request or of the connection, or room in the peer's window.
    Requests,
}

pub(crate) struct State {
    pub requests: Requests,
    pub inbound: Inbound,
    pub outbound: Outbound,
    max_requests: usize,
    pub established: bool,
    pub peer_data: Vec<u8>,
    pub ending: Option<Ending>,
    /// Whether something has shown that the connection is over, before or after the event that says why.
    pub is_over: bool,
    /// Whether this side disconnected before the peer was seen to.
    pub left_first: bool,
    /// A request that nobody awaited was refused, or a frame could not be taken. Only earlier requests are still posted.
    loss: Option<Ending>,
    /// Whether no frame can be trusted or sent any more, so that the connection must end at once.
    is_faulty: bool,
    /// The first failure of a request that nobody awaited.
    pub unseen_failure: Option<Ending>,
    /// The calls of `close` that are waiting, and whether one has seen the requests before it finish.
    pub closers: usize,
    pub has_closed: bool,
    /// Whether the pump has something to do.
    pub again: bool,
    /// By [`Interest`]: whether tasks wait, and whether they are to be woken.
    pub is_waiting: [bool; 2],
    pub to_notify: [bool; 2],
    pub to_wake: Vec<Waker>,
    /// How often tasks have been woken.
    pub wakes: u64,
    /// Dropping a buffer can call the library, so it waits until the state is unlocked.
    pub to_drop: Vec<Buffers>,
}

impl State {
    pub fn new(inbound: Inbound, outbound: Outbound, max_requests: usize) -> Self {
        Self {
            requests: Requests::default(),
            inbound,
            outbound,
            max_requests,
            established: false,
            peer_data: Vec::new(),
            ending: None,
            is_over: false,
            left_first: false,
            loss: None,
            is_faulty: false,
            unseen_failure: None,
            closers: 0,
            has_closed: false,
            again: false,
            is_waiting: [false; 2],
            to_notify: [false; 2],
            to_wake: Vec::new(),
            wakes: 0,
            to_drop: Vec::new(),
        }
    }

    pub fn is_awaited(&self) -> bool {
        self.requests.wakers > 0 || self.is_waiting.contains(&true)
    }

    fn wake(&mut self, interest: Interest) {
        if std::mem::take(&mut self.is_waiting[interest as usize]) {
            self.to_notify[interest as usize] = true;
            self.wakes += 1;
        }
    }

    fn wake_all(&mut self) {
        self.wake(Interest::Messages);
        self.wake(Interest::Requests);
    }

    /// Takes any event but a receive's completion.
    pub fn take_in(&mut self, event: Event) {
        match event {
            Event::Completion(done) => self.completed(done),
            Event::Connection(ConnEvent { change: ConnChange::Established, private_data, .. }) => {
                self.established = true;
                if !private_data.is_empty() {
                    self.peer_data = private_data;
                }
                self.wake(Interest::Messages);
            }
            Event::Connection(ConnEvent { change, cause, private_data, .. }) => {
                self.end(Ending { change, cause: cause.into(), private_data });
            }
            _ => {}
        }
    }

    pub fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.is_over = true;
        self.fail_unfinished();
        self.to_drop.extend(self.inbound.partial.take().map(|(payload, _)| payload.into_buffers()));
        self.wake_all();
    }

    /// Has the connection ended at once.
    pub fn fault(&mut self, cause: String) {
        self.loss.get_or_insert(Ending::broken(cause));
        self.is_faulty = true;
        self.fail_waiting(0);
        self.wake_all();
    }

    /// Whether the peer has gone, and has left nothing to read.
    pub fn is_deserted(&self) -> bool {
        self.ending.is_some() && self.inbound.is_empty()
    }

    /// Whether a loss has left nothing more to send.
    pub fn must_disconnect(&self) -> bool {
        !self.is_over && self.loss.is_some() && (self.is_faulty || self.requests.is_empty())
    }

    /// The peer may be closing too, or may send before it reads, and then each side would wait for the other.
    pub fn make_room_to_close(&mut self) {
        let is_held_back = || self.requests.waiting.front().is_some_and(|next| self.outbound.holds_back(next));
        self.inbound.is_discarding |= self.closers > 0 && self.inbound.is_full() && is_held_back();
    }

    /// Gives up the large buffers that have not been used since the last call.
    pub fn trim(&mut self) -> [Option<Pool>; 2] {
        let outbound = self.outbound.pools.trim();
        if outbound.is_some() {
            self.outbound.padding = frame::RECEIVES;
        }
        [outbound, self.inbound.pools.trim()]
    }

    pub fn awaits_ending(&self) -> bool {
        self.is_over && self.ending.is_none()
    }

    /// Whether every request has finished, and every failure has its cause.
    pub fn is_drained(&self) -> bool {
        self.requests.is_empty() && !self.awaits_ending()
    }

    /// Whether disconnecting would lose no request up to this number, and hide no loss from the peer.
    pub fn has_delivered(&self, number: u64) -> bool {
        self.ending.is_some() || (self.requests.has_finished(number) && !self.is_over && self.loss.is_none())
    }

    /// Why no further request can be sent.
    pub fn obstacle(&self) -> Option<Error> {
        self.loss.as_ref().or(self.ending.as_ref()).map(Ending::error)
    }

    /// Fails if a request that nobody awaited has failed.
    pub fn check_unseen(&self) -> Result<(), Error> {
        self.loss.as_ref().or(self.unseen_failure.as_ref()).map_or(Ok(()), |failure| Err(failure.error()))
    }

    /// How the connection ended, if it has. `unannounced` is the cause if the peer left without sending its end.
    fn end_of_connection(&self, unannounced: &str) -> Option<Result<(), Error>> {
        let ending = self.ending.as_ref()?;
        Some(match &self.loss {
            Some(loss) => Err(loss.error()),
            // A peer that has everything may leave at any time, also with credit on its way there.
            None if self.has_closed || self.inbound.has_ended => Ok(()),
            None if ending.change != ConnChange::Disconnected => Err(ending.error()),
            None if self.left_first => Ok(()),
            None => Err(reset(unannounced)),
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
            let end = self.end_of_connection(crate::link::NOT_ENDED)?;
            Some(end.and_then(|()| Err(reset("this side disconnected before the peer had ended its stream"))))
        })
    }

    /// The end of what can be read, if that does not depend on how the connection ends.
    fn end_of_inbound(&self) -> Option<Result<(), Error>> {
        if self.inbound.has_discarded {
            return Some(Err(reset("this side was closing with its window full, and discarded the later messages")));
        }
        self.inbound.has_ended.then_some(Ok(()))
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
