//! Moves a connection's events to the futures that await them, and its waiting requests to the endpoint.
//!
//! The pump is the queue's only reader and also its waker, so no future depends on another being polled. Calls into
//! the library can run that waker, so they are made with the state unlocked, by one thread at a time.

use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};

use dat_core::{Close, Endpoint, EndpointConfig, EndpointShape, EpState, EventQueue, Pool, Work, Zone};
use parking_lot::Mutex;

use crate::marks::Mark;
use crate::state::{Ending, NOWHERE, State, Waiting};
use crate::{Error, Options};

pub(crate) struct Pump {
    pub endpoint: Endpoint,
    queue: EventQueue,
    pub zone: Zone,
    /// Serves receives, and copies to be sent. Absent if the consumer offers every receive.
    pub pool: Option<Pool>,
    pub shape: EndpointShape,
    pub message_len: usize,
    pub receives_ahead: u32,
    process: u32,
    waker: Waker,
    pub state: Mutex<State>,
}

/// The consumer's hold on a pump, which its connections and operations share.
pub(crate) struct Handle(Arc<Pump>);

impl Handle {
    pub fn new(zone: &Zone, options: &Options, peer_data: Vec<u8>) -> Result<Self, Error> {
        let (adapter, mut shape) = (zone.adapter(), options.shape);
        let (message_len, receives_ahead) = (options.message_len, options.receives_ahead.max(1));
        (shape.datagram, shape.max_receives) = (false, shape.max_receives.max(receives_ahead));
        // Room for every slot, and for the two connection events.
        let queue = adapter.create_queue(shape.max_requests.saturating_add(shape.max_receives).saturating_add(2))?;
        let mut config = EndpointConfig::new(zone, &queue);
        config.shape = shape;
        let endpoint = adapter.create_endpoint(&config)?;
        // As many for sends as for receives, one for the message that is being read, and one for a stream's end.
        let pool = (message_len > 0).then(|| zone.pool(2 * receives_ahead as usize + 2, message_len)).transpose()?;
        let mut state = State::default();
        state.peer_data = peer_data;
        Ok(Self(Arc::new_cyclic(|this| Pump {
            endpoint,
            queue,
            zone: zone.clone(),
            pool,
            shape,
            message_len,
            receives_ahead,
            process: std::process::id(),
            waker: Arc::new(Rouser(this.clone())).into(),
            state: Mutex::new(state),
        })))
    }
}

impl Deref for Handle {
    type Target = Pump;

    fn deref(&self) -> &Pump {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        let mut state = self.state.lock();
        state.mark(Mark::Open, Mark::End);
        state.lingering = Some(self.0.clone());
        drop(state);
        self.run();
    }
}

struct Rouser(Weak<Pump>);

impl Wake for Rouser {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|pump| pump.run());
    }
}

impl Pump {
    /// Whether this is a forked child, whose drops must send nothing on its parent's connection.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Returns what `look` finds, or has the task woken at the next message or change in the connection.
    pub fn watch_messages<T>(&self, context: &Context<'_>, look: impl FnOnce(&mut State) -> Option<T>) -> Poll<T> {
        self.watch(context, look, |state| &mut state.readers)
    }

    /// Returns what `look` finds, or has the task woken when a request or the connection ends.
    pub fn watch_requests<T>(&self, context: &Context<'_>, look: impl FnOnce(&mut State) -> Option<T>) -> Poll<T> {
        self.watch(context, look, |state| &mut state.writers)
    }

    fn watch<T>(
        &self,
        context: &Context<'_>,
        look: impl FnOnce(&mut State) -> Option<T>,
        watchers: fn(&mut State) -> &mut Vec<Waker>,
    ) -> Poll<T> {
        self.run();
        let mut state = self.state.lock();
        let found = look(&mut state);
        let watchers = watchers(&mut state);
        if found.is_none() && !watchers.iter().any(|watcher| watcher.will_wake(context.waker())) {
            watchers.push(context.waker().clone());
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
        if state.may_disconnect() {
            // The caller has a reference too. Dropping the last frees the endpoint, which disconnects it.
            state.lingering = None;
        }
    }

    pub fn disconnect(&self) {
        let mut state = self.state.lock();
        state.left_first |= state.ending.is_none();
        drop(state);
        // It fails only once the adapter is closed, which has ended the connection anyway.
        let _ = self.endpoint.disconnect(Close::Abrupt);
        let mut state = self.state.lock();
        (state.is_over, state.again) = (true, true);
    }

    fn pass(&self) {
        self.read_events();
        if self.state.lock().awaits_ending() {
            // A disconnect posts its event before its state can be read, and a fault of the device posts none.
            let disconnected = self.endpoint.state() == EpState::Disconnected;
            self.read_events();
            if disconnected {
                self.state.lock().end(Ending::broken("the device failed the endpoint".into()));
            }
        }
        self.post_waiting();
        let mut state = self.state.lock();
        let (to_drop, to_wake) = (std::mem::take(&mut state.to_drop), std::mem::take(&mut state.to_wake));
        drop(state);
        drop(to_drop);
        self.tend_receives();
        self.signal_loss();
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

    fn post_waiting(&self) {
        let next = || self.state.lock().next_to_post(self.shape.max_requests);
        while let Some(Waiting { ticket, work, buffers, flags }) = next() {
            if let Err(refused) = self.endpoint.post(work, buffers, ticket.slot as u64, flags) {
                self.state.lock().refused(refused.into());
            }
        }
    }

    /// Ends the connection after a loss, once the requests ahead of the lost one have finished.
    ///
    /// The peer would take a disconnect for a clean end. A write that it must refuse breaks its side instead, whatever
    /// its release, and gives it no message that the consumer did not send.
    fn signal_loss(&self) {
        let mut state = self.state.lock();
        if state.loss.is_none() || state.ending.is_some() || !state.has_at_most(0) {
            return;
        }
        let was_tried = std::mem::replace(&mut state.loss_is_signalled, true);
        drop(state);
        let Some(Ok(byte)) = (!was_tried).then(|| self.buffer(1)) else { return self.disconnect() };
        let mut state = self.state.lock();
        state.enqueue_at_front(Work::Write(NOWHERE), byte.into());
        state.again = true;
    }
}
