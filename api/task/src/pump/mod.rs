//! Moves a connection's events to the futures that await them, and its waiting requests to the endpoint.
//!
//! The pump is the queue's only reader. Tasks run it in their calls, and while none is polling it is also the queue's
//! waker, so no future depends on another being polled. Calls into the library can run that waker, so they are made with
//! the state unlocked, by one thread at a time.

mod closing;
mod exit;
mod pace;
mod pass;
mod receives;
mod waiting;

use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use dat_core::provider::fork::Process;
use dat_core::{
    Abilities, Close, ConnRequest, Endpoint, EndpointConfig, EndpointShape, EpState, EventQueue, Pool, Zone,
};
use locks::Mutex;
pub(crate) use pace::Pace;
pub(crate) use pass::Pass;

use crate::marks::{SHORTEST_RECEIVE, WINDOW};
use crate::named::{Route, SharedAdapter};
use crate::state::{RESERVED_RECEIVES, State};
use crate::{Error, Options};

pub(crate) struct Pump {
    pub endpoint: Endpoint,
    queue: EventQueue,
    pub zone: Zone,
    /// Serves receives of the message length, and copies to be sent. Absent if that length is 0.
    pool: Option<Pool>,
    /// As the consumer gave it.
    shape: EndpointShape,
    pub is_named: bool,
    shared: Option<SharedAdapter>,
    pub route: OnceLock<Route>,
    /// The qualifier that it was accepted on.
    pub qualifier: Option<u64>,
    message_len: usize,
    receives_ahead: u32,
    /// Whether the adapter reaches other processes. The mock does not, and its clock may stand still.
    is_real: bool,
    pub has_immediate_data: bool,
    process: Process,
    this: Weak<Self>,
    waker: Waker,
    idle_waker: Waker,
    _at_exit: Option<exit::Entry>,
    pub state: Mutex<State>,
}

/// The consumer's hold on a pump, which its connections and operations share.
pub(crate) struct Handle(Arc<Pump>);

impl Handle {
    pub fn new(
        zone: &Zone,
        options: &Options,
        shared: Option<SharedAdapter>,
        request: Option<&ConnRequest>,
    ) -> Result<Self, Error> {
        let (adapter, mut shape, is_named) = (zone.adapter(), options.shape, shared.is_some());
        let (message_len, receives_ahead) =
            if is_named { (0, 0) } else { (options.message_len, options.receives_ahead) };
        let receives_ahead = receives_ahead.max(1);
        (shape.datagram, shape.max_receives) = (false, shape.max_receives.max(receives_ahead));
        let mut actual = shape;
        // Any connection may become a stream.
        actual.max_receives =
            shape.max_receives.max((WINDOW + RESERVED_RECEIVES).min(adapter.attributes().limits.max_depth));
        // Room for every slot, and for the two connection events.
        let queue = adapter.create_queue(actual.max_requests.saturating_add(actual.max_receives).saturating_add(2))?;
        let mut config = EndpointConfig::new(zone, &queue);
        config.shape = actual;
        let endpoint = adapter.create_endpoint(&config)?;
        // As many for sends as for receives, one for the message that is being read, and one for a stream's end.
        let count = 2 * receives_ahead as usize + 2;
        let pool = (message_len > 0).then(|| zone.pool(count, message_len.max(SHORTEST_RECEIVE))).transpose()?;
        let peer_data = request.map(|request| request.private_data().to_vec()).unwrap_or_default();
        let abilities = adapter.attributes().abilities;
        let is_real = abilities.contains(Abilities::CROSS_PROCESS);
        Ok(Self(Arc::new_cyclic(|this| Pump {
            endpoint,
            queue,
            zone: zone.clone(),
            pool,
            shape,
            is_named,
            shared,
            route: OnceLock::new(),
            qualifier: request.map(|request| request.qualifier()),
            message_len,
            receives_ahead,
            is_real,
            has_immediate_data: abilities.contains(Abilities::IMMEDIATE),
            process: Process::current(),
            this: this.clone(),
            waker: Arc::new(QueueWaker(this.clone())).into(),
            idle_waker: Arc::new(IdleWaker(this.clone())).into(),
            _at_exit: is_real.then(|| exit::Entry::new(this.clone())),
            state: Mutex::new(State::new(is_named, message_len, peer_data)),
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
        // The peer of a node that has accepted may have the connection already, and is owed its end.
        let has_accepted = !self.is_named && self.qualifier.is_some() && self.endpoint.state() != EpState::Unconnected;
        let mut state = self.state.lock();
        if !state.established && !has_accepted && state.is_drained() {
            // The attempt is abandoned. Nobody has had the connection, or it has nothing to deliver.
            drop(state);
            return self.disconnect();
        }
        state.end_outbound();
        state.lingering = Some(self.0.clone());
        state.pace.stop_polling();
        // Nobody will read again. A peer that sends before it reads must not wait for this side for ever.
        state.inbound.is_discarding = true;
        while let Some(unread) = state.inbound.unread.pop() {
            state.to_drop.push(unread.done.buffers);
        }
        self.run_locked(state);
    }
}

struct QueueWaker(Weak<Pump>);

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        if let Some(pump) = self.0.upgrade() {
            let mut state = pump.state.lock();
            state.is_woken = true;
            pump.run_locked(state);
        }
    }
}

struct IdleWaker(Weak<Pump>);

impl Wake for IdleWaker {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|pump| pump.poll_while_idle());
    }
}

impl Pump {
    /// Whether this is a forked child, whose drops must send nothing on its parent's connection.
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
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

    /// Has the adapter's thread make a call after a delay, if the connection still exists then.
    fn after(&self, delay: Duration, call: impl FnOnce(&Self) + Send + 'static) {
        let this = self.this.clone();
        self.zone.adapter().call_after(delay, move || this.upgrade().map_or((), |pump| call(&pump)));
    }
}
