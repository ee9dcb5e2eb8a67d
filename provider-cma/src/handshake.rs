//! The life of one connection, from its first message to its last.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use dat_core::provider::fork;
use dat_core::provider::{ConnSink, End, env_number};
use dat_core::{Error, Result};
use rdma_cm_sys::*;
use verbs::{QueuePair, ReadDepths};

use crate::channel::Event;
use crate::id::Id;
use crate::wire;

/// How long one look-up may take, and how often it is tried again.
#[derive(Clone, Copy)]
struct Retries {
    timeout_ms: c_int,
    retries: u32,
}

impl Retries {
    fn from_environment(timeout: &str, retries: &str) -> Self {
        Self {
            timeout_ms: env_number(timeout, 1..=c_int::MAX as u64).unwrap_or(4000) as c_int,
            retries: env_number(retries, 0..=u32::MAX.into()).unwrap_or(15) as u32,
        }
    }

    /// Whether to try again after a look-up ended with `status`.
    fn lasts(&mut self, status: i32) -> bool {
        let again = status == -libc::ETIMEDOUT && self.retries > 0;
        self.retries -= u32::from(again);
        again
    }
}

/// The `DAPL_CM_*` variables.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    address: Retries,
    route: Retries,
    type_of_service: u8,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self {
            address: Retries::from_environment("DAPL_CM_ARP_TIMEOUT_MS", "DAPL_CM_ARP_RETRY_COUNT"),
            route: Retries::from_environment("DAPL_CM_ROUTE_TIMEOUT_MS", "DAPL_CM_ROUTE_RETRY_COUNT"),
            type_of_service: env_number("DAPL_CM_TOS", 0..=255).unwrap_or(0) as u8,
        }
    }

    pub fn apply(&self, id: &Id) -> Result<()> {
        if self.type_of_service == 0 {
            return Ok(());
        }
        id.set_type_of_service(self.type_of_service).map_err(|cause| Error::os("setting DAPL_CM_TOS", cause))
    }
}

/// What a requester needs until its request has left.
pub(crate) struct Attempt {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub private_data: Vec<u8>,
    pub settings: Settings,
    pub is_iwarp: bool,
}

enum Stage {
    Resolving(Box<Attempt>),
    Requested,
    Accepted,
    Connected,
}

pub(crate) struct Connection {
    stage: Stage,
    queue_pair: Arc<QueuePair>,
    sink: ConnSink,
}

fn broken(step: &str, cause: impl std::fmt::Display) -> End {
    End::Broken(format!("cannot {step}: {cause}"))
}

/// What InfiniBand reports in an event, an iWARP driver may return from the call.
fn request_failed(cause: io::Error) -> End {
    match cause.raw_os_error() {
        Some(libc::ECONNREFUSED) => End::NoListener,
        Some(libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH) => {
            End::Unreachable(format!("the request was not answered: {cause}"))
        }
        _ => broken("send the request", cause),
    }
}

fn describe(status: i32) -> String {
    if status < 0 { io::Error::from_raw_os_error(-status).to_string() } else { format!("status {status}") }
}

impl Connection {
    /// Starts the active side. The error is for the sink.
    pub fn request(id: &Id, attempt: Attempt, queue_pair: Arc<QueuePair>, sink: ConnSink) -> Result<Self, End> {
        attempt.resolve_address(id)?;
        Ok(Self { stage: Stage::Resolving(Box::new(attempt)), queue_pair, sink })
    }

    /// Starts the passive side, with the read depths of the request. The error is for the sink.
    pub fn accept(
        id: &Id,
        reads: ReadDepths,
        private_data: &[u8],
        queue_pair: Arc<QueuePair>,
        sink: ConnSink,
    ) -> Result<Self, End> {
        // The kernel says nothing when a requester leaves before the accept. These calls then fail.
        let mut requester_left = false;
        let ready =
            queue_pair.connect_with(reads, |state| id.attributes_for(state).inspect_err(|_| requester_left = true));
        ready.map_err(|error| if requester_left { End::Refused } else { End::AcceptFailed(error.to_string()) })?;
        id.accept(&queue_pair, reads, private_data).map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidInput => End::Refused,
            _ => broken("accept", cause),
        })?;
        Ok(Self { stage: Stage::Accepted, queue_pair, sink })
    }

    /// Whether the peer may believe that it is connected, so that ending takes a message.
    pub fn is_known_to_peer(&self) -> bool {
        matches!(self.stage, Stage::Connected)
    }

    pub fn confirm(&mut self, id: &Id) {
        if matches!(self.stage, Stage::Accepted) {
            self.stage = Stage::Connected;
            // It fails if the confirmation has come meanwhile.
            let _ = id.notify_established();
        }
    }

    /// Acts on an event. Returns whether the connection, or the attempt, goes on.
    pub fn handle(&mut self, id: &Arc<Id>, event: &Event) -> bool {
        self.advance(id, event).map_err(|end| self.sink.ended(end)).is_ok()
    }

    fn advance(&mut self, id: &Arc<Id>, event: &Event) -> Result<(), End> {
        let status = event.status;
        match (event.kind, &mut self.stage) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, Stage::Resolving(attempt)) => attempt.resolve_route(id),
            (RDMA_CM_EVENT_ADDR_ERROR, Stage::Resolving(attempt)) => match attempt.settings.address.lasts(status) {
                true => attempt.resolve_address(id),
                false => Err(attempt.unreachable(describe(status))),
            },
            (RDMA_CM_EVENT_ROUTE_ERROR, Stage::Resolving(attempt)) => match attempt.settings.route.lasts(status) {
                true => attempt.resolve_route(id),
                false => Err(attempt.unreachable(describe(status))),
            },
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Stage::Resolving(attempt)) => {
                let (id, queue_pair, sink) = (id.clone(), self.queue_pair.clone(), self.sink.clone());
                let (data, is_iwarp) = (std::mem::take(&mut attempt.private_data), attempt.is_iwarp);
                self.stage = Stage::Requested;
                let send = move || id.connect(&queue_pair, &data).map_err(request_failed);
                if !is_iwarp {
                    return send();
                }
                // siw makes its TCP connection inside the call, which takes minutes if the host is silent.
                let spawned = fork::spawn("udapl-connect", move || send().unwrap_or_else(|end| sink.ended(end)));
                spawned.map(drop).map_err(|cause| broken("send the request", Error::os("starting a thread", cause)))
            }
            (RDMA_CM_EVENT_CONNECT_RESPONSE, Stage::Requested) => {
                let own = self.queue_pair.reads();
                let reads = ReadDepths { outgoing: own.outgoing.min(event.reads.outgoing), ..own };
                self.queue_pair
                    .connect_with(reads, |state| id.attributes_for(state))
                    .map_err(|error| broken("connect", error))?;
                id.establish().map_err(|cause| broken("confirm the connection", cause))?;
                self.establish(&event.private_data);
                Ok(())
            }
            // On iWARP the kernel connects the requester's queue pair by itself.
            (RDMA_CM_EVENT_ESTABLISHED, Stage::Requested) => {
                self.queue_pair.established(true);
                self.establish(&event.private_data);
                Ok(())
            }
            (RDMA_CM_EVENT_ESTABLISHED, stage @ (Stage::Accepted | Stage::Connected)) => {
                let is_new = matches!(stage, Stage::Accepted);
                self.queue_pair.established(false);
                if is_new {
                    self.establish(&[]);
                }
                Ok(())
            }
            (RDMA_CM_EVENT_DISCONNECTED, stage) => {
                // The confirmation was lost, but only a peer that was connected disconnects.
                if matches!(stage, Stage::Accepted) {
                    self.establish(&[]);
                }
                Err(End::Disconnected)
            }
            (RDMA_CM_EVENT_REJECTED, Stage::Requested) => Err(wire::read_rejection(status, &event.private_data)),
            (RDMA_CM_EVENT_REJECTED, Stage::Connected) => Err(End::Disconnected),
            (RDMA_CM_EVENT_REJECTED, _) => Err(End::Refused),
            (RDMA_CM_EVENT_UNREACHABLE, Stage::Connected) => Err(End::Broken("the peer's MAC address changed".into())),
            (RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR, _) => {
                Err(End::Unreachable(format!("the handshake was not answered: {}", describe(status))))
            }
            (RDMA_CM_EVENT_DEVICE_REMOVAL, _) => Err(End::Broken("the device was removed".into())),
            _ => Ok(()),
        }
    }

    fn establish(&mut self, private_data: &[u8]) {
        self.stage = Stage::Connected;
        // The rest is the transport's padding.
        self.sink.established(&private_data[..private_data.len().min(wire::MAX_ACCEPT_DATA)]);
    }
}

impl Attempt {
    fn resolve_address(&self, id: &Id) -> Result<(), End> {
        id.resolve_address(self.source, self.destination, self.settings.address.timeout_ms)
            .map_err(|cause| self.unreachable(cause))
    }

    fn resolve_route(&self, id: &Id) -> Result<(), End> {
        id.resolve_route(self.settings.route.timeout_ms).map_err(|cause| self.unreachable(cause))
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> End {
        End::Unreachable(format!("cannot reach {} from {}: {cause}", self.destination.ip(), self.source.ip()))
    }
}
