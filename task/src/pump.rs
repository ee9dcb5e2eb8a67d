//! Moves a connection's events to the futures that await them, and its waiting requests to the endpoint.
//!
//! The pump is the queue's only reader and also its waker, so no future depends on another being polled. Calls into
//! the library can run that waker, so they are made with the state unlocked, by one thread at a time.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use dat_core::{Buffers, Completion, ConnChange, DtoStatus, Endpoint, Event, EventQueue, Op, PostFlags, Work};
use parking_lot::Mutex;
use slab::Slab;

use crate::{Error, Failure};

/// The cookies of receives: into a buffer of the connection's own, or into one that the consumer offered.
pub(crate) const OWN_BUFFER: u64 = 0;
pub(crate) const OFFERED_BUFFER: u64 = 1;

pub(crate) type Outcome = Result<Completion, Failure>;

pub(crate) enum Slot {
    Awaited(Option<Waker>),
    Done(Outcome),
    Unclaimed,
    Detached,
}

pub(crate) struct Waiting {
    pub slot: usize,
    pub work: Work,
    pub buffers: Buffers,
    pub flags: PostFlags,
}

pub(crate) struct Ending {
    pub change: ConnChange,
    cause: String,
    private_data: Vec<u8>,
}

impl Ending {
    fn broken(cause: String) -> Self {
        Self { change: ConnChange::Broken, cause, private_data: Vec::new() }
    }

    pub fn error(&self) -> Error {
        Error::Ended { change: self.change, cause: self.cause.clone(), private_data: self.private_data.clone() }
    }
}

#[derive(Default)]
pub(crate) struct State {
    /// Requests, by cookie.
    pub slots: Slab<Slot>,
    pub waiting: VecDeque<Waiting>,
    pub in_flight: u32,
    pub unclaimed: VecDeque<Outcome>,
    pub messages: VecDeque<Completion>,
    pub receives_posted: u32,
    pub established: bool,
    pub peer_data: Vec<u8>,
    pub ending: Option<Ending>,
    /// Flushed requests, kept until the event that says why.
    flushed: Vec<(usize, Buffers)>,
    saw_flush: bool,
    /// Tasks that await a message, a change in the connection or the end of its last request.
    watchers: Vec<Waker>,
    to_wake: Vec<Waker>,
    pumping: bool,
    again: bool,
}

pub(crate) struct Pump {
    pub endpoint: Endpoint,
    queue: EventQueue,
    max_requests: u32,
    waker: Waker,
    pub state: Mutex<State>,
}

struct Rouser(Weak<Pump>);

impl Wake for Rouser {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|pump| pump.run());
    }
}

impl Pump {
    pub fn new(endpoint: Endpoint, queue: EventQueue, max_requests: u32, peer_data: Vec<u8>) -> Arc<Self> {
        let state = Mutex::new(State { peer_data, ..State::default() });
        Arc::new_cyclic(|this| Self {
            endpoint,
            queue,
            max_requests,
            waker: Arc::new(Rouser(this.clone())).into(),
            state,
        })
    }

    /// Returns what `look` finds, or has the task woken at the next message or change in the connection.
    pub fn watch<T>(&self, context: &Context<'_>, mut look: impl FnMut(&mut State) -> Option<T>) -> Poll<T> {
        self.run();
        let mut state = self.state.lock();
        let found = look(&mut state);
        if found.is_none() && !state.watchers.iter().any(|watcher| watcher.will_wake(context.waker())) {
            state.watchers.push(context.waker().clone());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }

    pub fn run(&self) {
        let mut state = self.state.lock();
        state.again = true;
        if std::mem::replace(&mut state.pumping, true) {
            return;
        }
        while std::mem::take(&mut state.again) {
            drop(state);
            self.pass();
            state = self.state.lock();
        }
        state.pumping = false;
    }

    fn pass(&self) {
        self.read_events();
        if self.state.lock().awaits_ending() {
            // A disconnect posts its event before its state can be read, and a fault of the device posts none.
            let disconnected = self.endpoint.state() == dat_core::EpState::Disconnected;
            self.read_events();
            if disconnected {
                self.state.lock().end(Ending::broken("the device failed the endpoint".into()));
            }
        }
        while let Some(Waiting { slot, work, buffers, flags }) = self.next_to_post() {
            if let Err(refused) = self.endpoint.post(work, buffers, slot as u64, flags) {
                let mut state = self.state.lock();
                state.in_flight -= 1;
                state.settle(slot, Err(refused.into()));
            }
        }
        let to_wake = std::mem::take(&mut self.state.lock().to_wake);
        to_wake.into_iter().for_each(Waker::wake);
    }

    fn read_events(&self) {
        while let Poll::Ready(event) = self.queue.poll_next(&mut Context::from_waker(&self.waker)) {
            let mut state = self.state.lock();
            match event {
                Ok(event) => state.take_in(event),
                Err(error) => return state.lose_queue(Ending::broken(error.to_string())),
            }
        }
    }

    fn next_to_post(&self) -> Option<Waiting> {
        let mut state = self.state.lock();
        while let Some(why) = state.ending.as_ref().map(Ending::error) {
            let Waiting { slot, buffers, .. } = state.waiting.pop_front()?;
            state.settle(slot, Err(Failure { why, buffers }));
        }
        // With no request slot at all, the post is made so that the library refuses it.
        if !state.established || state.in_flight >= self.max_requests.max(1) {
            return None;
        }
        let next = state.waiting.pop_front()?;
        state.in_flight += 1;
        Some(next)
    }
}

impl State {
    fn awaits_ending(&self) -> bool {
        self.saw_flush && self.ending.is_none()
    }

    fn take_in(&mut self, event: Event) {
        match event {
            Event::Completion(done) if matches!(done.op, Op::Receive | Op::ReceiveImmediate) => self.received(done),
            Event::Completion(done) => {
                self.in_flight = self.in_flight.saturating_sub(1);
                let slot = done.cookie as usize;
                match done.result {
                    Ok(()) => self.settle(slot, Ok(done)),
                    Err(DtoStatus::Flushed) => {
                        self.saw_flush = true;
                        self.flushed.push((slot, done.buffers));
                        self.settle_flushed();
                    }
                    Err(status) => {
                        self.settle(slot, Err(Failure { why: Error::Transfer(status), buffers: done.buffers }))
                    }
                }
            }
            Event::Connection(event) if event.change == ConnChange::Established => {
                self.established = true;
                if !event.private_data.is_empty() {
                    self.peer_data = event.private_data;
                }
                self.to_wake.append(&mut self.watchers);
            }
            Event::Connection(event) => {
                self.end(Ending { change: event.change, cause: event.cause.into(), private_data: event.private_data });
            }
            _ => {}
        }
    }

    fn received(&mut self, done: Completion) {
        self.receives_posted = self.receives_posted.saturating_sub(1);
        let Err(status) = done.result else {
            self.messages.push_back(done);
            return self.to_wake.append(&mut self.watchers);
        };
        self.saw_flush = true;
        if done.cookie == OFFERED_BUFFER {
            self.unclaimed.push_back(Err(Failure { why: Error::Transfer(status), buffers: done.buffers }));
        }
    }

    fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
        self.settle_flushed();
        self.to_wake.append(&mut self.watchers);
    }

    /// The adapter was closed, and took the queue's events with it.
    fn lose_queue(&mut self, ending: Ending) {
        self.end(ending);
        let waiting: Vec<usize> = self.waiting.iter().map(|waiting| waiting.slot).collect();
        let posted = self.slots.iter().filter(|(key, slot)| !matches!(slot, Slot::Done(_)) && !waiting.contains(key));
        self.flushed = posted.map(|(key, _)| (key, Buffers::none())).collect();
        self.settle_flushed();
    }

    fn settle_flushed(&mut self) {
        while let Some(why) = self.ending.as_ref().map(Ending::error).filter(|_| !self.flushed.is_empty()) {
            let (slot, buffers) = self.flushed.remove(0);
            self.settle(slot, Err(Failure { why, buffers }));
        }
    }

    fn settle(&mut self, key: usize, outcome: Outcome) {
        if self.in_flight == 0 {
            self.to_wake.append(&mut self.watchers);
        }
        match self.slots.get_mut(key) {
            Some(Slot::Awaited(waker)) => {
                self.to_wake.extend(waker.take());
                self.slots[key] = Slot::Done(outcome);
            }
            Some(Slot::Detached) => drop(self.slots.remove(key)),
            Some(Slot::Unclaimed) => {
                self.slots.remove(key);
                self.unclaimed.push_back(outcome);
            }
            Some(Slot::Done(_)) | None => self.unclaimed.push_back(outcome),
        }
    }
}
