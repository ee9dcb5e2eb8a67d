//! Endpoints: their life and their connections.

mod post;

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dat_abi::*;
use dat_core::provider::{self, ConnSink, End, EpConfig, FaultSink, WorkId, downcast};
use dat_core::{Address, EndpointShape, Limits, ObjectKind, Result};

use crate::datagram::Attempt;
use crate::events;
use crate::listener::Request;
use crate::memory::{SharedQueue, Zone};
use crate::queue::Queue;
use crate::session::{Object, Session, State};
use crate::table::{self, Handle, Status, call, lend};

/// Room for each endpoint's two connection events twice over, and for a datagram endpoint's burst.
const EVENTS_PER_ENDPOINT: usize = 4;
const LEAST_CONNECTION_EVENTS: usize = 1024;
/// How long a library's flush is waited for before its endpoint is freed all the same.
const FLUSH_TIME: Duration = Duration::from_millis(100);

pub struct Endpoint {
    object: Object,
    _queues: [Option<Arc<dyn Any + Send + Sync>>; 2],
}

#[repr(C, align(8))]
struct SocketAddress(udapl_plugin::SocketBytes);

/// What the thread needs to know of an endpoint.
pub struct Link {
    pub datagram: bool,
    pub accepted: bool,
    pub shared_id: WorkId,
    /// A datagram endpoint's. A reliable one has `sink`.
    pub attempts: Vec<Attempt>,
    sink: Option<ConnSink>,
    phase: Phase,
    faults: FaultSink,
    evds: Evds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Established,
    Ended,
}

/// The EVDs that an endpoint has joined.
#[derive(Clone, Copy, Default)]
struct Evds {
    /// For requests and receives, each with its queue's number.
    work: [Option<(u64, Handle)>; 2],
    connection: Handle,
}

impl Evds {
    fn join(&mut self, state: &mut State, queues: [Option<u64>; 2], limits: &Limits) -> Status {
        for (joined, number) in self.work.iter_mut().zip(queues) {
            if let Some((number, queue)) = number.and_then(|number| Some((number, state.queues.get_mut(&number)?))) {
                *joined = Some((number, queue.lanes.join(&state.ia, queue.capacity)?));
            }
        }
        let events =
            ((state.endpoints.len() + 1) * EVENTS_PER_ENDPOINT).next_power_of_two().max(LEAST_CONNECTION_EVENTS);
        self.connection = state.connection_evds.join(&state.ia, events.min(limits.max_events as usize) as u32)?;
        Ok(())
    }

    fn fetch(&self, state: &mut State) {
        for (number, _) in self.work.iter().flatten() {
            if let Some(queue) = state.queues.get_mut(number) {
                queue.fetch(&state.ia, &state.endpoints, queue.capacity as usize);
            }
        }
    }

    fn leave(self, state: &mut State) {
        for (number, evd) in self.work.into_iter().flatten() {
            if let Some(queue) = state.queues.get_mut(&number) {
                queue.lanes.leave(&state.ia, evd);
            }
        }
        state.connection_evds.leave(&state.ia, self.connection);
    }
}

pub fn create(session: &Arc<Session>, config: EpConfig<'_>) -> Result<(Arc<dyn provider::Ep>, Box<dyn provider::Qp>)> {
    let queues = [config.request_evd, config.recv_evd];
    let [requests, receives] =
        queues.each_ref().map(|queue| queue.as_deref().map(|queue| downcast::<Queue>(queue).map(|queue| queue.number)));
    let numbers = [requests.transpose()?, receives.transpose()?];
    let Zone(zone) = downcast(config.zone)?;
    let shared = config.srq.map(|shared| downcast::<SharedQueue>(shared)).transpose()?;
    let limits = &session.attributes.limits;
    let wanted = attributes(config.shape, numbers.map(|number| number.is_some()), limits);

    let mut state = session.lock()?;
    let pz = zone.live(session, &state)?.0;
    let shared = shared.map(|shared| shared.0.live(session, &state)).transpose()?;
    let mut evds = Evds::default();
    let created = evds.join(&mut state, numbers, limits).and_then(|()| {
        let [requests, receives] = evds.work.map(|joined| joined.unwrap_or_default().1.0);
        let (table, ia, changes) = (state.ia.table, state.ia.handle.0, evds.connection.0);
        // SAFETY: each handle is live, or null where the standard allows that.
        table::create(|ep| unsafe {
            match shared {
                Some(srq) => {
                    call!(table, ep_create_with_srq_func(ia, pz, receives, requests, changes, srq.0, &wanted, ep))
                }
                None => call!(table, ep_create_func(ia, pz, receives, requests, changes, &wanted, ep)),
            }
        })
    });
    let handle = created.inspect_err(|_| evds.leave(&mut state))?;
    let link = Link {
        datagram: config.shape.datagram,
        accepted: false,
        shared_id: config.shared_id,
        attempts: Vec::new(),
        sink: None,
        phase: Phase::Connecting,
        faults: config.faults,
        evds,
    };
    state.endpoints.insert(handle, link);
    // SAFETY: the new handle has this one owner.
    let object = unsafe { Object::new(session, ObjectKind::Endpoint, handle, free) }.within(zone);
    let endpoint = Arc::new(Endpoint { object, _queues: queues });
    Ok((endpoint.clone(), Box::new(post::WorkQueues(endpoint))))
}

fn attributes(shape: EndpointShape, [requests, receives]: [bool; 2], limits: &Limits) -> DAT_EP_ATTR {
    let at_least_one = |count: u32| count.max(1) as DAT_COUNT;
    // A depth must be 0 with no EVD, and must not be with one.
    let depth = |has_evd, count| if has_evd { at_least_one(count) } else { 0 };
    let segments = at_least_one(shape.max_request_segments);
    DAT_EP_ATTR {
        service_type: if shape.datagram { DAT_IB_SERVICE_TYPE_UD } else { DAT_SERVICE_TYPE_RC },
        max_message_size: if shape.datagram { limits.mtu } else { limits.max_message },
        max_rdma_size: limits.max_message,
        max_request_dtos: depth(requests, shape.max_requests),
        max_recv_dtos: depth(receives, shape.max_receives),
        max_request_iov: segments,
        max_rdma_read_iov: segments,
        max_rdma_write_iov: segments,
        max_recv_iov: at_least_one(shape.max_recv_segments),
        max_rdma_read_in: shape.max_reads_in as DAT_COUNT,
        max_rdma_read_out: shape.max_reads_out as DAT_COUNT,
        ..Default::default()
    }
}

/// # Safety
///
/// The endpoint is live.
unsafe fn free(session: &Arc<Session>, state: &mut State, handle: Handle) -> Status {
    let (evds, deadline) = (state.endpoints.get(&handle).map(|link| link.evds), Instant::now() + FLUSH_TIME);
    // The original crashes on a completion of an endpoint that it has freed, and Soft-RoCE flushes late.
    // SAFETY: the caller's promise.
    while unsafe { is_flushing(state, handle) } && Instant::now() < deadline {
        std::thread::yield_now();
        evds.inspect(|evds| evds.fetch(state));
    }
    // SAFETY: the caller's promise.
    unsafe { call!(state.ia.table, ep_free_func(handle.0)) }?;
    let Some(evds) = evds else { return Ok(()) };
    // Its last completions need room no longer, and those of shared receives need the link for their ids.
    evds.fetch(state);
    if state.endpoints.remove(&handle).is_some_and(|link| link.datagram) {
        state.routes.forget(handle);
    }
    events::forget_freed(session, state);
    evds.leave(state);
    Ok(())
}

/// Whether it has been disconnected, and has work whose completions have not been dequeued.
///
/// # Safety
///
/// The endpoint is live.
unsafe fn is_flushing(state: &State, handle: Handle) -> bool {
    let (mut phase, mut receives_idle, mut requests_idle) = (DAT_EP_STATE_UNCONNECTED, DAT_TRUE, DAT_TRUE);
    // SAFETY: the caller's promise, and the library only writes the three values.
    let status = unsafe {
        call!(state.ia.table, ep_get_status_func(handle.0, &mut phase, &mut receives_idle, &mut requests_idle))
    };
    let is_ending = matches!(phase, DAT_EP_STATE_DISCONNECTED | DAT_EP_STATE_DISCONNECT_PENDING);
    status.is_ok() && is_ending && (receives_idle == DAT_FALSE || requests_idle == DAT_FALSE)
}

impl Link {
    pub fn established(&mut self, private_data: &[u8]) {
        if self.phase == Phase::Connecting {
            self.phase = Phase::Established;
            self.sink.iter().for_each(|sink| sink.established(if self.accepted { &[] } else { private_data }));
        }
    }

    pub fn end(&mut self, end: End) {
        self.phase = Phase::Ended;
        if let Some(sink) = self.sink.take() {
            sink.ended(end);
        }
    }

    pub fn fault(&mut self, cause: String) {
        // After a disconnect, it only says that the endpoint has left its shared receive queue.
        if self.phase != Phase::Ended || self.sink.is_some() {
            self.end(End::Broken(cause.clone()));
            self.faults.broken(cause);
        }
    }

    fn begin(&mut self, attempt: Attempt) {
        self.accepted = attempt.address.is_none();
        if self.datagram { self.attempts.push(attempt) } else { self.sink = Some(attempt.sink) }
    }
}

impl provider::Ep for Endpoint {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        let (mut state, ep) = self.object.lock()?;
        let (mut peer, (size, data)) = (SocketAddress(udapl_plugin::encode_address(address, 0)), lend(private_data));
        let peer = peer.0.as_mut_ptr().cast();
        // The core keeps the time, and disconnects when it runs out.
        let (timeout, qos, flags) = (DAT_TIMEOUT_INFINITE, DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG);
        // SAFETY: the endpoint is live, and the library copies the address and the data.
        unsafe { call!(state.ia.table, ep_connect_func(ep.0, peer, qualifier, timeout, size, data, qos, flags)) }?;
        if let Some(link) = state.endpoints.get_mut(&ep) {
            link.begin(Attempt { sink, address: Some(address), request_data: Vec::new() });
        }
        Ok(())
    }

    fn accept(&self, request: Box<dyn provider::Request>, private_data: &[u8], sink: ConnSink) {
        let accept = || {
            let Request { object: request, data: request_data } = downcast(&*request)?;
            let (mut state, ep) = self.object.lock()?;
            let (cr, (size, data)) = (request.live(&self.object.session, &state)?, lend(private_data));
            // SAFETY: both handles are live, and the library copies the data.
            let status = unsafe { call!(state.ia.table, cr_accept_func(cr.0, ep.0, size, data)) };
            // The original destroys a request that it fails to accept, whatever code it then returns.
            request.consumed(&state);
            if let Err(failure) = status
                && matches!(failure.kind(), DAT_INVALID_PARAMETER | DAT_INVALID_HANDLE)
            {
                // The core has checked the arguments, so it is the requester that has gone.
                log::info!("{failure}");
                sink.ended(End::Refused);
                return Ok(());
            }
            status?;
            if let Some(link) = state.endpoints.get_mut(&ep) {
                link.begin(Attempt { sink: sink.clone(), address: None, request_data: request_data.clone() });
            }
            Ok(())
        };
        accept().unwrap_or_else(|error: dat_core::Error| sink.ended(End::AcceptFailed(error.to_string())));
    }

    fn disconnect(&self) {
        let Ok((mut state, ep)) = self.object.lock() else { return };
        let Some(link) = state.endpoints.get_mut(&ep) else { return };
        // An endpoint that never began has nothing to stop, and the original refuses the call then.
        let begun = link.sink.take().is_some() || link.phase != Phase::Connecting;
        link.end(End::Disconnected);
        if begun {
            // SAFETY: the endpoint is live.
            table::log_failure(unsafe { call!(state.ia.table, ep_disconnect_func(ep.0, DAT_CLOSE_ABRUPT_FLAG)) });
        }
    }

    fn close(&self) -> Result<()> {
        self.object.free()
    }
}
