//! The adapters that connections by name share. Each is opened when it is first needed, and closes soon after its last use.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dat_core::provider::{Entry, inventory};
use dat_core::{Abilities, Adapter, AdapterOptions, Address, AsyncKind, Event, OpenError, Zone};
use parking_lot::Mutex;

use super::{Transport, failure};
use crate::Error;
use crate::error::kind_of;

/// By process, since a forked child cannot use its parent's, and by name.
static OPEN: Mutex<BTreeMap<(u32, String), Weak<Zone>>> = Mutex::new(BTreeMap::new());

/// Long enough that a client which connects for each request opens its adapters once.
const UNUSED_TIME: Duration = Duration::from_secs(2);

/// The one zone of a shared adapter.
#[derive(Clone)]
pub(crate) struct SharedZone(Arc<Zone>);

impl std::ops::Deref for SharedZone {
    type Target = Zone;

    fn deref(&self) -> &Zone {
        &self.0
    }
}

impl Drop for SharedZone {
    /// Closing an adapter can block, so that is left to its own thread.
    fn drop(&mut self) {
        if Arc::strong_count(&self.0) == 1 {
            let last = self.0.clone();
            self.adapter().call_after(UNUSED_TIME, move || drop(last));
        }
    }
}

fn provider(transport: Transport) -> Result<&'static Entry, Error> {
    let (name, absence) = match transport {
        Transport::Shm => ("shm", "this system has no shm provider"),
        Transport::Rdma => ("cma", "this program was built without the cargo feature `rdma`"),
        Transport::Tcp => ("tcp", "the tcp provider is not linked; use this crate through `udapl`"),
    };
    let entry = inventory::iter::<Entry>.into_iter().find(|entry| entry.name == name);
    entry.ok_or_else(|| failure(ErrorKind::Unsupported, absence))
}

/// The interfaces that have an RDMA device. There is at least one.
pub(super) fn rdma_interfaces() -> Result<Vec<String>, Error> {
    let interfaces = (provider(Transport::Rdma)?.discover)();
    if interfaces.is_empty() {
        Err(failure(ErrorKind::Unsupported, "this host has no RDMA device"))
    } else {
        Ok(interfaces)
    }
}

pub(super) fn zone_at(transport: Transport, address: SocketAddr) -> Result<SharedZone, Error> {
    zone(transport, &Address::from(address).to_string())
}

pub(super) fn zone(transport: Transport, parameters: &str) -> Result<SharedZone, Error> {
    let entry = provider(transport)?;
    let name = if parameters.is_empty() { entry.name.into() } else { format!("{}:{parameters}", entry.name) };
    let key = (std::process::id(), name);
    let known = OPEN.lock().get(&key).and_then(Weak::upgrade).map(SharedZone);
    if let Some(zone) = known.filter(|zone| !has_failed(&zone.adapter())) {
        return Ok(zone);
    }
    OPEN.lock().remove(&key);
    let opened = Adapter::from_provider(&key.1, &AdapterOptions::default(), |host| (entry.open)(parameters, host));
    let adapter = opened.map_err(|error| failure(kind_of_open(&error), error))?;
    if !adapter.attributes().abilities.contains(Abilities::IMMEDIATE | Abilities::WAITING_SENDS) {
        return Err(failure(ErrorKind::Unsupported, format_args!("{} has no immediate data, as on iWARP", key.1)));
    }
    let zone = SharedZone(Arc::new(adapter.create_zone()?));
    let mut open = OPEN.lock();
    open.retain(|_, zone| zone.strong_count() > 0);
    // Another thread may have opened it meanwhile.
    let first = open.entry(key).or_insert_with(|| Arc::downgrade(&zone.0)).upgrade();
    drop(open);
    Ok(first.map_or(zone, SharedZone))
}

/// Nobody else reads the async queue. Each of its other errors also ends a connection, which reports it.
fn has_failed(adapter: &Adapter) -> bool {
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
