//! What the core calls to listen, connect, accept and reject.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dat_core::provider::{ConnSink, End, Listener, ListenerSink, Request};
use dat_core::{Address, Error, Result};
use locks::Mutex;
use verbs::{ConnectionManager, Device, EndpointCm, QueuePair, ReadDepths};

use crate::connections::{Connections, Role};
use crate::handshake::{Attempt, Connection, Settings};
use crate::id::Id;
use crate::interface::{Addresses, Interface};
use crate::service::Lease;
use crate::wire;

/// What an adapter's endpoints need of it.
struct Shared {
    connections: Arc<Connections>,
    adapter: usize,
    addresses: Addresses,
    settings: Settings,
    is_iwarp: bool,
}

impl Shared {
    fn new_id(&self) -> Result<Arc<Id>> {
        let id = Id::new(&self.connections.channel()?)?;
        self.settings.apply(&id)?;
        Ok(id.into())
    }
}

pub(crate) struct CmaManager {
    lease: Mutex<Option<Lease>>,
    shared: Arc<Shared>,
    max_reads: ReadDepths,
}

impl CmaManager {
    pub fn new(lease: Lease, interface: Interface, device: &Arc<Device>) -> Self {
        let (max_reads, is_iwarp, addresses) =
            (device.max_reads(), device.is_iwarp(), Addresses::new(interface, device));
        let (connections, settings) = (lease.connections().clone(), Settings::from_environment());
        let shared = Arc::new(Shared { connections, adapter: lease.adapter(), addresses, settings, is_iwarp });
        Self { lease: Mutex::new(Some(lease)), shared, max_reads }
    }
}

fn port(qualifier: u64) -> Result<u16> {
    match wire::port(qualifier) {
        0 => Err(Error::Invalid { name: "qualifier", why: "cma has no port 0".into() }),
        port => Ok(port),
    }
}

impl ConnectionManager for CmaManager {
    fn connector(&self, queue_pair: Arc<QueuePair>) -> Result<Arc<dyn EndpointCm>> {
        Ok(Arc::new(CmaEndpointCm { shared: self.shared.clone(), queue_pair, key: AtomicUsize::new(0) }))
    }

    fn listen(&self, qualifier: u64, sink: ListenerSink) -> Result<Box<dyn Listener>> {
        let Shared { connections, adapter, addresses: Addresses { interface, .. }, .. } = &*self.shared;
        let address = interface.listening_at(port(qualifier)?);
        let id = self.shared.new_id()?;
        let key = id.key;
        let role = || Role::Listener { sink: sink.clone(), max_reads: self.max_reads, scope: interface.index() };
        connections.start(id, *adapter, |id| id.bind(address).and_then(|()| id.listen()).map(|()| role())).map_err(
            |cause| match cause.raw_os_error() {
                Some(libc::EADDRINUSE | libc::EBUSY | libc::EADDRNOTAVAIL) => Error::QualifierInUse(qualifier),
                Some(libc::EACCES) => {
                    Error::Invalid { name: "qualifier", why: format!("port {qualifier} needs CAP_NET_BIND_SERVICE") }
                }
                _ => Error::os("listening", cause),
            },
        )?;
        Ok(Box::new(CmaListener { key, connections: connections.clone() }))
    }

    fn wake(&self) {
        self.lease.lock().as_ref().inspect(|lease| lease.wake());
    }

    fn close(&self) {
        let lease = self.lease.lock().take();
        // Outside the lock, as it waits for the thread, which may be about to wake itself.
        drop(lease);
    }
}

struct CmaListener {
    key: usize,
    connections: Arc<Connections>,
}

impl Listener for CmaListener {}

impl Drop for CmaListener {
    fn drop(&mut self) {
        self.connections.remove(self.key);
    }
}

pub(crate) struct CmaRequest {
    /// 0 once an endpoint has taken the id over.
    pub key: usize,
    /// What the requester asked for, within the device's limits.
    pub reads: ReadDepths,
    pub connections: Arc<Connections>,
}

impl CmaRequest {
    /// Does nothing once the request has been answered.
    fn send_rejection(&mut self, data: &[u8]) {
        if let Some(record) = self.connections.remove(std::mem::take(&mut self.key))
            && let Err(cause) = record.id.reject(data)
        {
            log::debug!("the requester left before its rejection: {cause}");
        }
    }
}

impl Request for CmaRequest {
    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        self.send_rejection(&wire::rejection(private_data));
    }

    fn is_withdrawn(&self) -> bool {
        self.connections.is_withdrawn(self.key)
    }
}

impl Drop for CmaRequest {
    fn drop(&mut self) {
        self.send_rejection(&wire::UNANSWERED);
    }
}

struct CmaEndpointCm {
    shared: Arc<Shared>,
    queue_pair: Arc<QueuePair>,
    /// The key of its id, or 0. It has none until it connects or accepts.
    key: AtomicUsize,
}

impl CmaEndpointCm {
    fn start(&self, id: Arc<Id>, sink: &ConnSink, start: impl FnOnce(&Id) -> Result<Connection, End>) {
        self.key.store(id.key, Ordering::Relaxed);
        if let Err(end) = self.shared.connections.start(id, self.shared.adapter, |id| start(id).map(Role::Connection)) {
            sink.ended(end);
        }
    }
}

impl EndpointCm for CmaEndpointCm {
    fn connect(&self, address: Address, qualifier: u64, private_data: &[u8], sink: ConnSink) -> Result<()> {
        let (source, destination) = self.shared.addresses.ends(address, port(qualifier)?)?;
        let Shared { settings, is_iwarp, .. } = *self.shared;
        let attempt = Attempt { source, destination, private_data: private_data.into(), settings, is_iwarp };
        self.start(self.shared.new_id()?, &sink, |id| {
            Connection::request(id, attempt, self.queue_pair.clone(), sink.clone())
        });
        Ok(())
    }

    fn accept(&self, request: Box<dyn Request>, private_data: &[u8], sink: ConnSink) {
        let Ok(mut request) = (request as Box<dyn Any>).downcast::<CmaRequest>() else {
            return sink.ended(End::AcceptFailed("the request comes from another provider".into()));
        };
        let Some(record) = self.shared.connections.remove(std::mem::take(&mut request.key)) else {
            return sink.ended(End::Refused);
        };
        self.start(record.id, &sink, |id| {
            Connection::accept(id, request.reads, private_data, self.queue_pair.clone(), sink.clone())
        });
    }

    fn confirm(&self) {
        self.shared.connections.confirm(self.key.load(Ordering::Relaxed));
    }

    fn disconnect(&self) {
        self.shared.connections.disconnect(self.key.load(Ordering::Relaxed));
    }
}
