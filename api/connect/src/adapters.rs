//! The adapters that connections share. Each is opened when it is first needed.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use dat_core::provider::{Entry, inventory};
use dat_core::{Adapter, AdapterOptions, AsyncKind, Close, Event};
use locks::Mutex;

use crate::host::Card;
use crate::{Error, Result, Transport};

/// Long enough that a client which connects for each request opens its adapters once.
const UNUSED_TIME: Duration = Duration::from_secs(2);

/// A pool of adapters. Clones share it.
#[derive(Clone)]
pub struct Adapters(Arc<Pool>);

struct Pool {
    keeps: bool,
    /// By name. A slot is locked while its adapter opens, so that no card is opened twice.
    slots: Mutex<HashMap<String, Arc<Mutex<Slot>>>>,
}

#[derive(Default)]
struct Slot {
    device: Weak<Shared>,
    _kept: Option<Device>,
}

/// An adapter of a pool. It stays open while this lives.
#[derive(Clone, Debug)]
pub struct Device(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    adapter: Adapter,
    is_given: bool,
    lingers: bool,
    is_closed: AtomicBool,
}

impl Device {
    /// One that the program has opened.
    pub(crate) fn given(adapter: Adapter) -> Self {
        Self(Arc::new(Shared { adapter, is_given: true, lingers: false, is_closed: false.into() }))
    }

    /// What it counts as. Any provider but shm and tcp is RDMA.
    pub fn transport(&self) -> Transport {
        Transport::of_provider(self.provider())
    }

    /// Whether it has failed, and another has taken its place.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed.load(Relaxed)
    }

    pub(crate) fn provider(&self) -> &str {
        &self.attributes().provider
    }

    /// Whether its endpoints connect through a socket that is [handed over](net::hand_over).
    pub(crate) fn takes_sockets(&self) -> bool {
        !self.0.is_given && matches!(self.provider(), "tcp" | "openib")
    }

    /// Nobody else reads the async queue. Each of its other errors also ends a connection, which reports it.
    fn has_failed(&self) -> bool {
        let Ok(queue) = self.async_queue() else { return true };
        std::iter::from_fn(|| queue.try_next().transpose())
            .any(|event| !matches!(event, Ok(Event::Async(error)) if error.kind != AsyncKind::AdapterCatastrophic))
    }
}

impl std::ops::Deref for Device {
    type Target = Adapter;

    fn deref(&self) -> &Adapter {
        &self.0.adapter
    }
}

impl Drop for Device {
    /// Closing an adapter can block, so that is left to its own thread.
    fn drop(&mut self) {
        if self.0.lingers && Arc::strong_count(&self.0) == 1 {
            let last = self.0.clone();
            self.call_after(UNUSED_TIME, move || drop(last));
        }
    }
}

/// A provider that is linked in.
pub(crate) fn provider(name: &str) -> Option<&'static Entry> {
    inventory::iter::<Entry>.into_iter().find(|entry| entry.name == name)
}

fn open(name: &str) -> Result<Adapter> {
    let (provider_name, parameters) = name.split_once(':').unwrap_or((name, ""));
    let absent = || Error::new(ErrorKind::Other, format_args!("the {provider_name} provider is not in this program"));
    let entry = provider(provider_name).ok_or_else(absent)?;
    Ok(Adapter::from_provider(name, &AdapterOptions::default(), |host| (entry.open)(parameters, host))?)
}

impl Adapters {
    /// A pool whose adapters stay open as long as it does.
    pub fn kept() -> Self {
        Self(Arc::new(Pool { keeps: true, slots: Mutex::default() }))
    }

    /// A pool whose adapters close within two seconds of their last use.
    pub fn lingering() -> Self {
        Self(Arc::new(Pool { keeps: false, slots: Mutex::default() }))
    }

    fn find_or(&self, name: &str, open: impl FnOnce() -> Result<Adapter>) -> Result<Device> {
        let slot = self.0.slots.lock().entry(name.into()).or_default().clone();
        let mut slot = slot.lock();
        if let Some(known) = slot.device.upgrade() {
            return Ok(Device(known));
        }
        let shared = Shared { adapter: open()?, is_given: false, lingers: !self.0.keeps, is_closed: false.into() };
        let device = Device(Arc::new(shared));
        *slot = Slot { device: Arc::downgrade(&device.0), _kept: self.0.keeps.then(|| device.clone()) };
        Ok(device)
    }

    /// The one adapter of shm or of tcp. A tcp adapter that is handed its sockets serves every interface.
    pub(crate) fn software(&self, transport: Transport) -> Result<Device> {
        let name = transport.to_string();
        self.find_or(&name, || open(&name))
    }

    /// It may block.
    pub(crate) fn card(&self, card: &Card) -> Result<Device> {
        self.close_failed();
        self.find_or(&card.port.name, || match (open(&format!("openib:{}", card.port.name)), card.interfaces.first()) {
            // Only rdma_cm connects iWARP.
            (Err(error), Some(interface)) if error.kind() == ErrorKind::Unsupported => {
                open(&format!("cma:{interface}"))
            }
            (opened, _) => opened,
        })
    }

    /// Gives up the cards that have lost their link or their device, so that they are opened anew. It may block.
    ///
    /// A pool that keeps its adapters closes those, since the memory that is registered there stays locked until then.
    pub fn close_failed(&self) {
        let slots: Vec<_> = self.0.slots.lock().values().cloned().collect();
        for slot in slots {
            // One that is locked is being opened, or checked by another thread.
            let Some(mut slot) = slot.try_lock() else { continue };
            let Some(device) = slot.device.upgrade().map(Device) else { continue };
            if device.has_failed() && device.transport() == Transport::Rdma {
                *slot = Slot::default();
                drop(slot);
                device.0.is_closed.store(true, Relaxed);
                if let Some(Err(error)) = self.0.keeps.then(|| device.close(Close::Abrupt)) {
                    log::warn!("closing {}, which has failed: {error}", device.name());
                }
            }
        }
    }
}
