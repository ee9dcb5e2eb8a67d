//! Moves a connection's events to the futures that await them, and its waiting requests to the endpoint.
//!
//! The pump is the queue's only reader. Tasks run it in their calls, and while it is not [polled](crate::polling) it is also
//! the queue's waker, so no future depends on another being polled. Calls into the library can run that waker, so they are
//! made with the state unlocked, by one thread at a time.

mod exit;
#[cfg(all(feature = "tokio", target_os = "linux"))]
mod helper;
mod pass;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use connect::Device;
use dat_core::provider::fork::Process;
use dat_core::{
    Abilities, Buffer, Close, ConnRequest, Endpoint, EndpointConfig, EndpointShape, EpState, Event, EventQueue, Zone,
};
use locks::{Mutex, MutexGuard};

use crate::polling::{self, Listing, Source};
use crate::protocol::frame::{RECEIVES, resize};
use crate::protocol::{Inbound, Interest, Outbound, Pools, State};
use crate::signal::{self, Signal, Wait};
use crate::{Error, Options};

/// The large buffers for arriving frames, of which a window's worth can be unread, and those for frames that leave.
const LARGE_IN: usize = 2 * RECEIVES as usize;
const LARGE_OUT: usize = 12;

pub(crate) struct Pump {
    pub endpoint: Endpoint,
    queue: EventQueue,
    pub zone: Zone,
    /// As the consumer gave it.
    pub shape: EndpointShape,
    /// The qualifier that a node accepted it on.
    pub qualifier: Option<u64>,
    /// Whether the adapter reaches other processes. The mock does not, and its clock may stand still.
    is_real: bool,
    process: Process,
    this: Weak<Self>,
    waker: Waker,
    listing: Listing,
    /// By [`Interest`].
    signals: [Signal; 2],
    guarded: Mutex<Guarded>,
    _at_exit: Option<exit::Entry>,
    /// If it was made by name. It must outlast the endpoint.
    #[cfg_attr(not(all(feature = "tokio", target_os = "linux")), allow(dead_code))]
    device: Option<Device>,
}

/// The protocol's state, and the pump's own under the same lock.
pub(crate) struct Guarded {
    state: State,
    /// Absent while a thread runs the pump.
    pass: Option<Box<pass::Pass>>,
    /// Whether the queue has called its waker since the last pass began.
    is_woken: bool,
    is_trimming: bool,
    /// Keeps the connection while it finishes the requests of a consumer who has dropped it.
    lingering: Option<Arc<Pump>>,
    #[cfg(all(feature = "tokio", target_os = "linux"))]
    helper: Option<Arc<helper::Helper>>,
}

pub(crate) type Locked<'a> = MutexGuard<'a, Guarded>;

impl Deref for Guarded {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Guarded {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// How a connection comes to be.
#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    /// With the request that it accepts, if any.
    Node(Option<&'a ConnRequest>),
    Client(&'a Device),
    /// It waits in a backlog before the program has it.
    Server(&'a Device),
}

/// A pump that has its receives posted, and does not read its queue yet.
pub(crate) struct Prepared {
    pump: Arc<Pump>,
    /// What was taken from the queue meanwhile.
    early: Vec<Event>,
}

impl Prepared {
    pub fn new(zone: &Zone, options: &Options, role: Role<'_>) -> Result<Self, Error> {
        let (adapter, mut config_shape) = (zone.adapter(), options.shape);
        config_shape.datagram = false;
        config_shape.max_receives = RECEIVES as u32;
        config_shape.max_requests = config_shape.max_requests.max(1);
        // Room for every slot, and for the two connection events.
        let queue = adapter.create_queue(config_shape.max_requests.saturating_add(RECEIVES as u32 + 2))?;
        let mut config = EndpointConfig::new(zone, &queue);
        config.shape = config_shape;
        let endpoint = adapter.create_endpoint(&config)?;

        let window = (options.message_len as u64).saturating_mul(options.receives_ahead.into());
        let mut inbound = Inbound::new(Pools::new(zone, LARGE_IN)?, window, !matches!(role, Role::Server(_)));
        endpoint.post_recv_list(&mut inbound.to_post)?;
        let outbound = Outbound::new(Pools::new(zone, LARGE_OUT)?, !matches!(role, Role::Client(_)));
        let mut state = State::new(inbound, outbound, config_shape.max_requests as usize);
        let (request, device) = match role {
            Role::Node(request) => (request, None),
            Role::Client(device) | Role::Server(device) => (None, Some(device.clone())),
        };
        // By name, it is started only once it is established.
        state.established = device.is_some();
        state.peer_data = request.map_or(Vec::new(), |request| request.private_data().into());
        let is_real = adapter.attributes().abilities.contains(Abilities::CROSS_PROCESS);
        let pump = Arc::new_cyclic(|this| Pump {
            endpoint,
            queue,
            zone: zone.clone(),
            shape: options.shape,
            qualifier: request.map(ConnRequest::qualifier),
            is_real,
            process: Process::current(),
            this: this.clone(),
            waker: Arc::new(QueueWaker(this.clone())).into(),
            listing: Listing::default(),
            signals: Default::default(),
            guarded: Mutex::new(Guarded {
                state,
                pass: None,
                is_woken: false,
                is_trimming: false,
                lingering: None,
                #[cfg(all(feature = "tokio", target_os = "linux"))]
                helper: None,
            }),
            _at_exit: is_real.then(|| exit::Entry::new(this.clone())),
            device,
        });
        Ok(Self { pump, early: Vec::new() })
    }

    /// From now on events run the pump, even if the consumer makes no call.
    pub fn start(self) -> Handle {
        let mut state = self.pump.lock();
        state.pass = Some(pass::Pass::new(self.early));
        self.pump.run_locked(state);
        Handle(self.pump)
    }
}

impl connect::Prepared for Prepared {
    fn endpoint(&self) -> &Endpoint {
        &self.pump.endpoint
    }

    fn queue(&self) -> &EventQueue {
        &self.pump.queue
    }

    fn keep(&mut self, event: Event) {
        self.early.push(event);
    }
}

/// The consumer's hold on a pump, which its connections and operations share.
pub(crate) struct Handle(Arc<Pump>);

impl Deref for Handle {
    type Target = Arc<Pump>;

    fn deref(&self) -> &Arc<Pump> {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        self.listing.leave();
        // The peer of a node that has accepted may have the connection already, and is owed its end.
        let has_accepted = self.qualifier.is_some() && self.endpoint.state() != EpState::Unconnected;
        let mut state = self.lock();
        if !state.established && !has_accepted && state.is_drained() {
            // The attempt is abandoned. Nobody has had the connection, or it has nothing to deliver.
            drop(state);
            return self.disconnect();
        }
        state.end_outbound();
        state.lingering = Some(self.0.clone());
        // Nobody will read again. A peer that sends before it reads must not wait for this side for ever.
        state.inbound.is_discarding = true;
        while let Some(unread) = state.inbound.pop() {
            state.to_drop.push(unread.payload.into_buffers());
        }
        self.run_locked(state);
    }
}

struct QueueWaker(Weak<Pump>);

impl Wake for QueueWaker {
    fn wake(self: Arc<Self>) {
        if let Some(pump) = self.0.upgrade() {
            let mut state = pump.lock();
            state.is_woken = true;
            pump.run_locked(state);
        }
    }
}

impl Source for Pump {
    fn listing(&self) -> &Listing {
        &self.listing
    }

    fn look(&self) -> bool {
        let state = self.lock();
        let before = state.wakes;
        self.run_and_lock(state).wakes != before
    }

    fn is_awaited(&self) -> bool {
        self.lock().is_awaited()
    }

    fn arm(&self) {
        self.run();
        #[cfg(all(feature = "tokio", target_os = "linux"))]
        self.expect_help();
    }
}

impl Pump {
    pub fn lock(&self) -> Locked<'_> {
        self.guarded.lock()
    }

    /// Whether this is a forked child, whose drops must send nothing on its parent's connection.
    pub fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    pub fn owns(&self, buffers: &[Buffer]) -> bool {
        buffers.iter().all(|buffer| buffer.is_in(&self.zone))
    }

    /// An empty buffer with room for `len` bytes and a trailer, if one is spare.
    pub fn spare(&self, len: usize) -> Option<Buffer> {
        self.lock().outbound.pools.take_spare(len)
    }

    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        let mut buffer = self.spare(len).map_or_else(|| self.zone.buffer(len), Ok)?;
        resize(&mut buffer, len);
        Ok(buffer)
    }

    pub fn disconnect(&self) {
        let mut state = self.lock();
        state.left_first |= state.ending.is_none();
        drop(state);
        // It fails only once the adapter is closed, which has ended the connection anyway.
        let _ = self.endpoint.disconnect(Close::Abrupt);
        let mut state = self.lock();
        state.is_over = true;
        self.run_locked(state);
    }

    /// Has the adapter's thread make a call after a delay, if the connection still exists then.
    fn after(&self, delay: Duration, call: impl FnOnce(&Self) + Send + 'static) {
        let this = self.this.clone();
        self.zone.adapter().call_after(delay, move || this.upgrade().map_or((), |pump| call(&pump)));
    }

    /// Gives what `look` finds, or has `register` leave the task's waker. If `look` sets the state's `again`, the pump
    /// runs after it.
    pub fn poll<T>(
        self: &Arc<Self>,
        context: &Context<'_>,
        mut look: impl FnMut(&mut State) -> Option<T>,
        register: impl FnOnce(&mut State),
    ) -> Poll<T> {
        let mut register = Some(register);
        let mut attempt = |is_last: bool| {
            let mut state = self.lock();
            let found = look(&mut state);
            register.take_if(|_| is_last && found.is_none()).into_iter().for_each(|register| register(&mut state));
            if state.again {
                self.run_locked(state);
            }
            found
        };
        if self.is_real {
            return polling::poll(self, context, attempt);
        }
        attempt(true).map_or(Poll::Pending, Poll::Ready)
    }

    pub fn poll_for<T>(
        self: &Arc<Self>,
        interest: Interest,
        wait: &mut Wait,
        context: &Context<'_>,
        look: impl FnMut(&mut State) -> Option<T>,
    ) -> Poll<T> {
        wait.cancel();
        self.poll(context, look, |state| {
            state.is_waiting[interest as usize] = true;
            self.signals[interest as usize].register(wait, context.waker());
        })
    }

    /// Waits until `look` finds something.
    pub async fn until<T>(self: &Arc<Self>, interest: Interest, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        signal::until(|wait, context| self.poll_for(interest, wait, context, &mut look)).await
    }

    /// Waits until the requests up to this number have finished, or the connection has ended.
    async fn delivered(self: &Arc<Self>, number: u64) {
        self.until(Interest::Requests, |state| state.has_delivered(number).then_some(())).await;
    }

    /// Waits until the requests that have been made so far have finished, and the peer has the end.
    pub async fn finish(self: &Arc<Self>) {
        /// Counts the call until it ends or is dropped.
        struct Closing<'a>(&'a Pump);

        impl Drop for Closing<'_> {
            fn drop(&mut self) {
                self.0.lock().closers -= 1;
            }
        }

        let (_closing, last) = self.change(|state| {
            state.closers += 1;
            (Closing(self), state.requests.last_number())
        });
        // A peer may exit as soon as it has the end, so the acknowledgements of the bytes must be here first.
        self.delivered(last).await;
        let last = self.change(|state| {
            state.has_closed |= state.ending.is_none();
            state.end_outbound();
            state.requests.last_number()
        });
        self.delivered(last).await;
    }

    /// Changes the state, and then runs the pump.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        self.run_locked(state);
        result
    }
}
