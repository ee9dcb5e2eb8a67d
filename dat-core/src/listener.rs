//! Listening for connection requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use locks::Mutex;

use crate::object::{Handle, Header, Hold, Object, identity};
use crate::provider::{self, Incoming, ListenerSink, Reporter};
use crate::queue::QueueCore;
use crate::request::Named;
use crate::{Adapter, ConnRequest, Endpoint, EpState, Error, Event, EventQueue, ObjectKind, Result, Streams};

/// The qualifiers that are picked from. Every transport maps each of these to an unprivileged port of its own.
const ANY_QUALIFIERS: std::ops::Range<u64> = 1024..64_536;

/// Posts an [`Event::Request`] for each peer that connects to its qualifier, which is like a port number.
/// Ending it leaves the requests and connections that it made alone.
#[derive(Clone)]
#[doc(alias = "PSP", alias = "RSP")]
pub struct Listener(Handle<ListenerCore>);
identity!(Listener);

pub(crate) struct ListenerCore {
    pub header: Header,
    pub qualifier: u64,
    state: Mutex<Option<State>>,
}

struct State {
    /// Gone once a reserved listener has had its one request.
    provider: Option<Box<dyn provider::Listener>>,
    queue: Hold<QueueCore>,
    mode: Mode,
}

#[derive(Clone)]
enum Mode {
    Public,
    MakesEndpoints,
    Reserved(Endpoint),
}

impl Adapter {
    /// Listens on a qualifier, or with `None` on a free one, counting up from 1024.
    pub fn listen(&self, qualifier: impl Into<Option<u64>>, queue: &EventQueue) -> Result<Listener> {
        self.listen_as(&Mode::Public, qualifier.into(), queue)
    }

    /// Like [`listen`](Self::listen), but each request comes with a new [endpoint](ConnRequest::endpoint). Give that
    /// a zone and queues with [`Endpoint::modify`] before accepting.
    pub fn listen_with_endpoints(&self, qualifier: impl Into<Option<u64>>, queue: &EventQueue) -> Result<Listener> {
        self.listen_as(&Mode::MakesEndpoints, qualifier.into(), queue)
    }

    /// Listens for one request, and reserves an unconnected endpoint for it.
    pub fn listen_once(
        &self,
        qualifier: impl Into<Option<u64>>,
        endpoint: &Endpoint,
        queue: &EventQueue,
    ) -> Result<Listener> {
        endpoint.0.header.check_adapter(&self.0)?;
        endpoint.0.step("reserve it", EpState::Unconnected, EpState::Reserved)?;
        self.listen_as(&Mode::Reserved(endpoint.clone()), qualifier.into(), queue).inspect_err(|_| unreserve(endpoint))
    }

    fn listen_as(&self, mode: &Mode, qualifier: Option<u64>, queue: &EventQueue) -> Result<Listener> {
        static PICKED: AtomicU64 = AtomicU64::new(0);
        if let Some(qualifier) = qualifier {
            return self.0.settled(self.listen_on(mode, qualifier, queue));
        }
        let (first, count) = (ANY_QUALIFIERS.start, ANY_QUALIFIERS.end - ANY_QUALIFIERS.start);
        (0..count)
            .map(|_| {
                self.0.settled(self.listen_on(mode, first + PICKED.fetch_add(1, Ordering::Relaxed) % count, queue))
            })
            .find(|result| !matches!(result, Err(Error::QualifierInUse(_))))
            .unwrap_or_else(|| {
                Err(Error::Exhausted { resource: "qualifiers", detail: format!("all of {ANY_QUALIFIERS:?} are taken") })
            })
    }

    fn listen_on(&self, mode: &Mode, qualifier: u64, queue: &EventQueue) -> Result<Listener> {
        let queue = queue.hold_for(Streams::REQUESTS, &self.0)?;
        let header = Header::new(ObjectKind::Listener, &self.0);
        let core = Arc::new(ListenerCore { header, qualifier, state: Mutex::new(None) });
        // The lock makes a request that arrives at once wait for the state.
        let mut state = core.state.lock();
        let provider =
            self.0.provider()?.listen(qualifier, ListenerSink(Reporter::new(&self.0, Arc::downgrade(&core))))?;
        *state = Some(State { provider: Some(provider), queue, mode: mode.clone() });
        drop(state);
        self.0.listeners.lock().insert(qualifier, Arc::downgrade(&core));
        Handle::adopt(core).map(Listener)
    }
}

fn unreserve(endpoint: &Endpoint) {
    // In any other state, the endpoint has had its request and belongs to that.
    let _ = endpoint.0.step("release it", EpState::Reserved, EpState::Unconnected);
}

impl Listener {
    /// The qualifier that it listens on.
    pub fn qualifier(&self) -> u64 {
        self.0.qualifier
    }

    /// The queue that takes its requests.
    pub fn queue(&self) -> Result<EventQueue> {
        let state = self.0.state.lock();
        state.as_ref().map(|state| EventQueue(state.queue.handle())).ok_or_else(|| self.0.header.freed())
    }

    /// Stops listening now.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }
}

impl ListenerCore {
    pub fn on_request(&self, incoming: Incoming) {
        if let Err(error) = self.offer(&mut Some(incoming)) {
            log::warn!("refusing a request for qualifier {}: {error}", self.qualifier);
        }
    }

    /// Takes the request and posts it. It stays with the caller if this listener is not taking any.
    pub fn offer(&self, incoming: &mut Option<Incoming>) -> Result<()> {
        let mut guard = self.state.lock();
        let state = guard.as_mut().filter(|state| state.provider.is_some()).ok_or_else(|| self.header.freed())?;
        let (queue, mode) = (Arc::clone(&state.queue), state.mode.clone());
        let finished = if matches!(mode, Mode::Reserved(_)) { state.provider.take() } else { None };
        drop(guard);
        self.stop(finished);

        let Some(incoming) = incoming.take() else { return Ok(()) };
        let named = match mode {
            Mode::Public => Named::None,
            Mode::MakesEndpoints => Named::Made(Endpoint::tentative(&self.header.adapter, incoming.datagram)?),
            Mode::Reserved(endpoint) => {
                endpoint.0.step("give it a request", EpState::Reserved, EpState::PassivePending)?;
                Named::Reserved(Arc::downgrade(&endpoint.0))
            }
        };
        queue.post(Event::Request(ConnRequest::new(self, incoming, named)?))
    }

    fn stop(&self, provider: Option<Box<dyn provider::Listener>>) {
        if provider.is_some() {
            self.header.adapter.listeners.lock().remove(&self.qualifier);
        }
    }
}

impl Object for ListenerCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn destroy(&self) {
        let Some(State { provider, mode, .. }) = self.state.lock().take() else { return };
        if let (Mode::Reserved(endpoint), Some(_)) = (&mode, &provider) {
            unreserve(endpoint);
        }
        self.stop(provider);
    }
}
