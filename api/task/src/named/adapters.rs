//! The adapters that connections by name share. Each is opened when it is first needed, and closes soon after its last use.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dat_core::provider::fork::PerProcess;
use dat_core::provider::{Entry, inventory};
use dat_core::{Abilities, Adapter, AdapterOptions, Address, AsyncKind, Event, OpenError};
use locks::Mutex;

use super::reactor::{Helper, Runtime, RuntimeId};
use super::{Transport, failure};
use crate::Error;
use crate::error::kind_of;

/// The runtime that waits on an adapter, and its name.
type Identity = (Option<RuntimeId>, String);

type Open = Vec<(Identity, Weak<Shared>)>;

static OPEN: PerProcess<Mutex<Open>> = PerProcess::new();

/// Long enough that a client which connects for each request opens its adapters once.
const UNUSED_TIME: Duration = Duration::from_secs(2);

/// An adapter that connections share.
#[derive(Clone)]
pub(crate) struct SharedAdapter(Arc<Shared>);

struct Shared {
    helper: Option<Helper>,
    adapter: Adapter,
}

impl SharedAdapter {
    /// Says that a task is about to wait for one of the adapter's connections.
    pub fn note_wait(&self) {
        self.0.helper.iter().for_each(Helper::note_wait);
    }
}

impl std::ops::Deref for SharedAdapter {
    type Target = Adapter;

    fn deref(&self) -> &Adapter {
        &self.0.adapter
    }
}

impl Drop for SharedAdapter {
    /// Closing an adapter can block, so that is left to its own thread.
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 1 {
            let last = self.0.clone();
            self.call_after(UNUSED_TIME, move || drop(last));
        }
    }
}

fn provider(transport: Transport) -> Result<&'static Entry, Error> {
    let (name, absence) = match transport {
        Transport::Shm => ("shm", "this system has no shm provider"),
        Transport::Rdma if cfg!(windows) => ("cma", "RDMA devices work only on Linux"),
        Transport::Rdma => ("cma", "this program was built without the cargo feature `rdma`"),
        Transport::Tcp => ("tcp", "the tcp provider is not linked; use this crate through `udapl`"),
    };
    let entry = inventory::iter::<Entry>.into_iter().find(|entry| entry.name == name);
    entry.ok_or_else(|| failure(ErrorKind::Unsupported, absence))
}

/// The interfaces that have an RDMA device. There is at least one.
pub(crate) fn rdma_interfaces() -> Result<Vec<String>, Error> {
    let interfaces = (provider(Transport::Rdma)?.discover)();
    if interfaces.is_empty() {
        Err(failure(ErrorKind::Unsupported, "this host has no RDMA device"))
    } else {
        Ok(interfaces)
    }
}

pub(super) fn shared_at(runtime: &Runtime, transport: Transport, address: SocketAddr) -> Result<SharedAdapter, Error> {
    shared(runtime, transport, &Address::from(address).to_string())
}

pub(super) fn shared(runtime: &Runtime, transport: Transport, parameters: &str) -> Result<SharedAdapter, Error> {
    let identity = (runtime.id(), name(transport, parameters)?);
    let find =
        |open: &[(Identity, Weak<Shared>)]| open.iter().find(|it| it.0 == identity)?.1.upgrade().map(SharedAdapter);
    let known = find(&OPEN.get().lock());
    match known {
        Some(shared) if has_failed(&shared) => OPEN.get().lock().retain(|it| it.0 != identity),
        Some(shared) => return Ok(shared),
        None => {}
    }
    let adapter = open(transport, parameters)?;
    let shared = SharedAdapter(Arc::new(Shared { helper: runtime.help(&adapter), adapter }));
    let mut open = OPEN.get().lock();
    open.retain(|(_, shared)| shared.strong_count() > 0);
    // Another thread may have opened it meanwhile.
    let first = find(&open);
    if first.is_none() {
        open.push((identity.clone(), Arc::downgrade(&shared.0)));
    }
    drop(open);
    Ok(first.unwrap_or(shared))
}

pub(crate) fn name(transport: Transport, parameters: &str) -> Result<String, Error> {
    let provider = provider(transport)?.name;
    Ok(if parameters.is_empty() { provider.into() } else { format!("{provider}:{parameters}") })
}

pub(crate) fn open(transport: Transport, parameters: &str) -> Result<Adapter, Error> {
    let (entry, name) = (provider(transport)?, name(transport, parameters)?);
    let opened = Adapter::from_provider(&name, &AdapterOptions::default(), |host| (entry.open)(parameters, host));
    let adapter = opened.map_err(|error| failure(kind_of_open(&error), error))?;
    if !adapter.attributes().abilities.contains(Abilities::IMMEDIATE | Abilities::WAITING_SENDS) {
        return Err(failure(ErrorKind::Unsupported, format_args!("{name} has no immediate data, as on iWARP")));
    }
    Ok(adapter)
}

/// Nobody else reads the async queue. Each of its other errors also ends a connection, which reports it.
pub(crate) fn has_failed(adapter: &Adapter) -> bool {
    let Ok(queue) = adapter.async_queue() else { return true };
    std::iter::from_fn(|| queue.try_next().transpose())
        .any(|event| !matches!(event, Ok(Event::Async(error)) if error.kind != AsyncKind::AdapterCatastrophic))
}

fn kind_of_open(error: &OpenError) -> ErrorKind {
    match error {
        OpenError::NoSuchInterface { .. } | OpenError::PortDown { .. } => ErrorKind::AddrNotAvailable,
        OpenError::NoPermission { .. } => ErrorKind::PermissionDenied,
        OpenError::Other(error) => kind_of(error),
        _ => ErrorKind::Other,
    }
}
