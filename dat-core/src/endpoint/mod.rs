//! Endpoints: creation, settings and the end of their life.

mod config;
mod connect;
mod data_path;
mod lock;
mod post;
mod posting;
mod retiring;
mod transport;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use config::Parts;
pub use config::{EndpointConfig, EndpointShape};
use connect::Attempt;
pub(crate) use data_path::{DataPath, Finding};
pub(crate) use lock::PathLock;
pub use lock::QpLock;
pub use post::{Doorbell, RecvRequest, WorkRequest};
use transport::Transport;

use crate::adapter::AdapterCore;
use crate::dispatch::DeferredCalls;
use crate::error::at_most;
use crate::lease::Lease;
use crate::object::{Handle, Header, Object, identity};
use crate::provider::{self, Side};
use crate::sync::Mutex;
use crate::{Adapter, Address, ConnChange, Counters, Error, ObjectKind, Result, Streams};

/// One end of a connection. Ending it disconnects abruptly, and its flushed work stays readable in its queues.
#[derive(Clone)]
#[doc(alias = "EP")]
pub struct Endpoint(pub(crate) Handle<EndpointCore>);
identity!(Endpoint);

/// Where an endpoint is in its connection's life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EpState {
    /// New or reset: it can connect or accept.
    #[default]
    Unconnected,
    /// Kept for the request of [`Adapter::listen_once`].
    Reserved,
    /// That request has come, and awaits an answer.
    PassivePending,
    /// Made for a request by [`Adapter::listen_with_endpoints`], which awaits an answer.
    TentativePending,
    /// Connecting.
    ActivePending,
    /// It has accepted, and awaits the requester's confirmation.
    CompletionPending,
    /// Ready for requests. A datagram endpoint is in this state from its first connect, accept or send.
    Connected,
    /// A graceful disconnect awaits its last requests.
    DisconnectPending,
    /// The connection is over. Posts are flushed at once, and [`Endpoint::reset`] makes it usable again.
    Disconnected,
}

impl fmt::Display for EpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unconnected => "unconnected",
            Self::Reserved => "reserved by a listener",
            Self::PassivePending | Self::TentativePending => "held by an unanswered request",
            Self::ActivePending => "connecting",
            Self::CompletionPending => "accepting",
            Self::Connected => "connected",
            Self::DisconnectPending => "disconnecting",
            Self::Disconnected => "disconnected",
        })
    }
}

/// How to disconnect an endpoint or close an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Close {
    /// At once, whatever is in progress.
    Abrupt,
    /// An endpoint lets its posted requests finish first. An adapter closes only if its objects have been freed.
    Graceful,
}

/// An endpoint's state at one moment.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Its state.
    pub state: EpState,
    /// The requests that are posted and not yet harvested.
    pub requests: u32,
    /// The receives that are posted on it and not yet harvested.
    pub receives: u32,
    /// Its latest peer's address, and the qualifier that it connected to or the port that it accepted from.
    pub peer: Option<(Address, u64)>,
}

pub(crate) struct EndpointCore {
    pub header: Header,
    this: Weak<Self>,
    pub path: &'static PathLock,
    lease: Arc<Lease<DataPath>>,
    /// The adapter's, one step nearer for each post.
    deferred: Arc<DeferredCalls>,
    control: Mutex<Control>,
}

#[derive(Default)]
struct Control {
    state: EpState,
    freed: bool,
    parts: Parts,
    /// The provider's endpoint: absent with no zone, between tries at connecting, and once disconnected.
    transport: Option<Transport>,
    /// Earlier ones that failed to close, and so may still use the memory that was posted on them.
    unclosed: Vec<Arc<dyn provider::Ep>>,
    /// Numbers transports and attempts, so that a report on an earlier one is ignored.
    serial: u64,
    /// A reliable endpoint has one from its connect or accept to its end; a datagram one has one per pending peer.
    attempts: BTreeMap<u64, Box<Attempt>>,
    peer: Option<(Address, u64)>,
    established: u64,
    ended: u64,
}

impl Adapter {
    /// Makes an unconnected endpoint.
    pub fn create_endpoint(&self, config: &EndpointConfig) -> Result<Endpoint> {
        let endpoint = Endpoint::new(&self.0, Control::default())?;
        endpoint.modify(config)?;
        Ok(endpoint)
    }
}

impl Endpoint {
    fn new(adapter: &Arc<AdapterCore>, control: Control) -> Result<Self> {
        let lease = lock::lease();
        let core = Arc::new_cyclic(|this| EndpointCore {
            header: Header::new(ObjectKind::Endpoint, adapter),
            this: this.clone(),
            path: lease.lock,
            lease,
            deferred: adapter.deferred.clone(),
            control: Mutex::new(control),
        });
        Handle::adopt(core).map(Self)
    }

    pub(crate) fn tentative(adapter: &Arc<AdapterCore>, datagram: bool) -> Result<Self> {
        let parts = Parts { shape: EndpointShape { datagram, ..EndpointShape::default() }, ..Parts::default() };
        Self::new(adapter, Control { state: EpState::TentativePending, parts, ..Control::default() })
    }

    /// Its state.
    pub fn state(&self) -> EpState {
        self.0.control.lock().state
    }

    /// Its state, its posted work and its peer.
    pub fn status(&self) -> Result<EndpointStatus> {
        self.0.control(|control| {
            let path = self.0.path.lock();
            let [requests, receives] = Side::BOTH.map(|side| path.rings.side(side).len());
            Ok(EndpointStatus { state: control.state, requests, receives, peer: control.peer })
        })
    }

    /// Its totals, across resets.
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// Its zone, queues and shape.
    pub fn config(&self) -> Result<EndpointConfig> {
        self.0.control(|control| Ok(control.parts.config()))
    }

    /// Replaces its configuration before it connects, keeping posted receives. A reserved endpoint keeps its zone.
    pub fn modify(&self, config: &EndpointConfig) -> Result<()> {
        // Whichever parts end up here are dropped after the lock is released.
        let mut parts = Parts::new(config, &self.0.header.adapter)?;
        self.0.control(|control| {
            let zone = |parts: &Parts| parts.zone.as_ref().map(|zone| zone.header.id);
            match control.state {
                EpState::Unconnected | EpState::TentativePending => {}
                EpState::Reserved if zone(&parts) == zone(&control.parts) => {}
                state => return Err(Error::WrongState { call: "modify it", state }),
            }
            self.0.check_early_receives_fit(&parts)?;
            let transport = self.0.open_transport(&parts, &mut control.serial)?;
            self.0.discard_transport(control);
            std::mem::swap(&mut control.parts, &mut parts);
            self.0.install(control, transport);
            Ok(())
        })
    }

    /// Makes a disconnected endpoint unconnected, ready for a new connection that nothing of the old one can reach.
    pub fn reset(&self) -> Result<()> {
        self.0.control(|control| match control.state {
            EpState::Unconnected => Ok(()),
            EpState::Disconnected => {
                self.0.ensure_transport(control)?;
                (control.state, control.peer) = (EpState::Unconnected, None);
                Ok(())
            }
            state => Err(Error::WrongState { call: "reset it", state }),
        })
    }

    /// Ends it now, unless a listener or an unanswered request has it. If the device will not give up the memory that
    /// was posted, it fails and leaves the endpoint disconnected. Call it again.
    pub fn free(&self) -> Result<()> {
        // Another thread of the parent's may have held the lock on its state at the fork.
        if self.0.header.adapter.inherited() {
            return Ok(());
        }
        match self.state() {
            state @ (EpState::Reserved | EpState::PassivePending | EpState::TentativePending) => {
                Err(Error::WrongState { call: "free it", state })
            }
            _ => self.0.free(),
        }
    }
}

impl EndpointCore {
    fn check_early_receives_fit(&self, parts: &Parts) -> Result<()> {
        let path = self.path.lock();
        let (ring, count) = (&path.rings.receives, path.rings.receives.len());
        let widths = (0..count).map(|offset| ring.segments(ring.retired.wrapping_add(offset)).len());
        let Some(widest) = widths.max().filter(|_| path.shared.is_none()) else { return Ok(()) };
        if parts.shared.is_some() {
            return Err(Error::invalid("shared_recv", "receives are already posted on the endpoint"));
        }
        parts.recv_queue.as_ref().ok_or(Error::NeedsQueue(Streams::COMPLETIONS))?;
        at_most("the number of posted receives", count, parts.shape.max_receives)?;
        at_most("a posted receive's segment count", widest as u64, parts.shape.max_recv_segments)
    }

    /// Runs a consumer's call under the control lock, and then what it deferred.
    fn control<T>(&self, call: impl FnOnce(&mut Control) -> Result<T>) -> Result<T> {
        let mut control = self.control.lock();
        let result = if control.freed { Err(self.header.freed()) } else { call(&mut control) };
        drop(control);
        self.header.adapter.settled(result)
    }

    /// Makes a transition that involves no transport.
    pub fn step(&self, call: &'static str, from: EpState, to: EpState) -> Result<()> {
        self.control(|control| match control.state {
            state if state != from => Err(Error::WrongState { call, state }),
            _ => {
                control.state = to;
                Ok(())
            }
        })
    }
}

impl Object for EndpointCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn revoke(&self) -> Result<()> {
        let Some(this) = self.this.upgrade() else { return Ok(()) };
        let mut control = self.control.lock();
        let announce = control.is_live() && !control.parts.shape.datagram;
        this.end(
            &mut control,
            announce.then(|| connect::Ending::new(ConnChange::Disconnected, "the endpoint was freed")),
        );
        self.close_unclosed(&mut control)?;
        control.freed = true;
        Ok(())
    }

    fn destroy(&self) {
        let Some(this) = self.this.upgrade() else { return };
        let mut control = self.control.lock();
        let parts = std::mem::take(&mut control.parts);
        let inject_buffers = std::mem::take(&mut self.path.lock().inject_buffers);
        this.install(&mut control, None);
        self.path.lock().rings.endpoint = None;
        drop(control);
        drop((inject_buffers, parts));
    }

    fn counters(&self) -> Counters {
        let control = self.control.lock();
        let mut total = Counters { established: control.established, ended: control.ended, ..Counters::default() };
        total += &self.path.lock().counters;
        total
    }

    fn device_fault(&self, cause: String) {
        let epoch = self.control.lock().transport.as_ref().map(|transport| transport.epoch);
        if let Some((this, epoch)) = self.this.upgrade().zip(epoch) {
            this.on_fault(epoch, cause);
        }
    }

    fn adapter_failed(&self, cause: &str) {
        let mut control = self.control.lock();
        if let Some(this) = self.this.upgrade().filter(|_| control.is_live()) {
            this.end(&mut control, Some(connect::Ending::new(ConnChange::Broken, cause)));
        }
    }
}
