//! An agent's adapters. Each has a zone of the agent's own, so that only peers which it has admitted reach its memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dat_core::{Abilities, Adapter, Close, Zone};
use locks::Mutex;

use super::{Error, Options, Result};
use crate::Transport;
use crate::names::{self, Transports};

pub(super) struct Device {
    pub transport: Transport,
    pub zone: Zone,
    pub adapter: Adapter,
    is_closed: AtomicBool,
}

impl Device {
    fn new(transport: Transport, adapter: Adapter) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { transport, zone: adapter.create_zone()?, adapter, is_closed: AtomicBool::new(false) }))
    }

    pub fn provider(&self) -> &str {
        &self.adapter.attributes().provider
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}

pub(super) fn transport_of(provider: &str) -> Transport {
    match provider {
        "shm" => Transport::Shm,
        "tcp" => Transport::Tcp,
        _ => Transport::Rdma,
    }
}

pub(super) struct Devices {
    /// Those of the program's nodes. If there are any, no other carries data.
    pub given: Vec<Arc<Device>>,
    opened: Mutex<Vec<Arc<Device>>>,
    allowed: Transports,
}

impl Devices {
    /// Opens those that memory is registered with at once. One that fails is tried again when a path needs it.
    pub fn new(options: &Options) -> Result<Self> {
        let given = options.nodes.iter().map(|node| node.zone().adapter()).map(|adapter| {
            if !adapter.attributes().abilities.contains(Abilities::WAITING_SENDS) {
                return Err(Error::invalid(format_args!("{} lacks the ability WAITING_SENDS", adapter.name())));
            }
            Device::new(transport_of(&adapter.attributes().provider), adapter)
        });
        let given: Vec<_> = given.collect::<Result<_>>()?;
        let allowed = if given.is_empty() { Transports::allowed(&options.transports)? } else { Transports::default() };
        let devices = Self { given, opened: Mutex::default(), allowed };
        let shm = devices.may_open(Transport::Shm).then(|| (Transport::Shm, String::new()));
        let rdma = devices.rdma_interfaces().into_iter().map(|interface| (Transport::Rdma, interface));
        for (transport, parameters) in shm.into_iter().chain(rdma) {
            if let Err(error) = devices.open(transport, &parameters) {
                log::debug!("no {transport} for bulk transfers: {error}");
            }
        }
        Ok(devices)
    }

    /// Whether adapters that the agent opens may carry data on this transport.
    pub fn may_open(&self, transport: Transport) -> bool {
        self.allowed.has(transport)
    }

    pub fn rdma_interfaces(&self) -> Vec<String> {
        self.may_open(Transport::Rdma).then(names::rdma_interfaces).and_then(Result::ok).unwrap_or_default()
    }

    pub fn all(&self) -> Vec<Arc<Device>> {
        [&self.given[..], &self.opened.lock()].concat()
    }

    /// Closes the RDMA adapters that have lost their link or their device, so that they are opened anew.
    pub fn close_failed(&self) {
        let has_failed =
            |device: &mut Arc<Device>| names::has_failed(&device.adapter) && device.transport == Transport::Rdma;
        let failed: Vec<_> = self.opened.lock().extract_if(.., has_failed).collect();
        for device in failed {
            device.is_closed.store(true, Relaxed);
            if let Err(error) = device.adapter.close(Close::Abrupt) {
                log::warn!("closing {}, which has failed: {error}", device.adapter.name());
            }
        }
    }

    /// Finds an adapter by its parameters, or opens it. It may block.
    pub fn open(&self, transport: Transport, parameters: &str) -> Result<Arc<Device>> {
        self.close_failed();
        let name = names::name(transport, parameters)?;
        // A second adapter at an RDMA address would lock every registered page again.
        let is_it = |device: &&Arc<Device>| {
            let is_at_address = device.transport == transport && device.adapter.address().to_string() == parameters;
            device.adapter.name() == name || transport == Transport::Rdma && is_at_address
        };
        let known = self.opened.lock().iter().find(is_it).cloned();
        known.map(Ok).unwrap_or_else(|| {
            let device = Device::new(transport, names::open(transport, parameters)?)?;
            let mut opened = self.opened.lock();
            // Another thread may have opened it meanwhile.
            let first = opened.iter().find(is_it).cloned();
            Ok(first.unwrap_or_else(|| {
                opened.push(device.clone());
                device
            }))
        })
    }
}
