//! An agent's adapters. Each has a zone of the agent's own, so that only peers which it has admitted reach its memory.

use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock, Weak};

use dat_core::provider::{Memory, heap_memory};
use dat_core::raw::{Region, Segment};
use dat_core::{Access, Exposed, RemoteMemory, Zone};
use gpu::Gpu;
use locks::Mutex;

use crate::session::PROBE_LEN;
use crate::{Error, Result, Transport};

/// A card pins this much in about the time that handing the work to another thread takes.
const LONGEST_QUICK_REGISTRATION: usize = 1 << 20;

pub(crate) struct Device {
    pub transport: Transport,
    /// The target of peers' probes and flushes, and the local side of this agent's. Its bytes mean nothing.
    scratch: OnceLock<Scratch>,
    /// The GPUs that it has reached, and whose kernels see its writes only after a flush.
    to_flush: Mutex<Vec<Weak<dyn Gpu>>>,
    /// The names of those that it has failed to reach.
    refused_gpus: Mutex<Vec<String>>,
    pub zone: Zone,
    pub adapter: connect::Device,
}

impl Device {
    pub fn name(&self) -> &str {
        self.adapter.name()
    }

    pub fn is_closed(&self) -> bool {
        self.adapter.is_closed()
    }

    pub fn registers_quickly(&self, len: usize) -> bool {
        self.transport != Transport::Rdma || len <= LONGEST_QUICK_REGISTRATION
    }

    /// Comes before anything of a GPU's is reached through it.
    pub fn note_gpu(&self, gpu: &Arc<dyn Gpu>) {
        let (mut known, weak) = (self.to_flush.lock(), Arc::downgrade(gpu));
        known.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&weak));
        known.extend(gpu.needs_flush().then_some(weak));
    }

    /// Lets kernels see the writes that it has finished.
    pub fn flush(&self) -> Result<()> {
        let gpus: Vec<_> = self.to_flush.lock().iter().filter_map(Weak::upgrade).collect();
        Ok(gpus.iter().map(|gpu| gpu.flush()).fold(Ok(()), Result::and)?)
    }

    /// Warns once for each GPU, since a model has hundreds of tensors.
    pub fn note_refused_gpu(&self, gpu: &dyn Gpu, why: &Error) {
        let mut refused = self.refused_gpus.lock();
        if refused.iter().all(|known| known != gpu.name()) {
            refused.push(gpu.name().into());
            drop(refused);
            log::warn!("{} cannot reach the memory of {}, which is staged instead: {why}", self.name(), gpu.name());
        }
    }

    pub fn scratch(&self) -> Result<&Scratch> {
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch);
        }
        let made = Scratch::new(&self.zone, PROBE_LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        Ok(self.scratch.get_or_init(|| made))
    }
}

#[derive(Default)]
pub(crate) struct Devices(Mutex<Vec<Arc<Device>>>);

impl Devices {
    /// The agent's zone on an adapter, which is made at its first use.
    pub fn get(&self, adapter: &connect::Device) -> Result<Arc<Device>> {
        let mut devices = self.0.lock();
        devices.retain(|device| !device.is_closed());
        if let Some(known) = devices.iter().find(|device| device.adapter.id() == adapter.id()) {
            return Ok(known.clone());
        }
        let (transport, zone) = (adapter.transport(), adapter.create_zone()?);
        // A read follows each piece that is written, so no program sees the order of its bytes.
        zone.relax_ordering()?;
        let (scratch, to_flush, refused_gpus) = Default::default();
        let device = Arc::new(Device { transport, scratch, to_flush, refused_gpus, zone, adapter: adapter.clone() });
        devices.push(device.clone());
        Ok(device)
    }
}

/// A region has also ended if its adapter has closed.
pub(crate) fn free_region(region: &Region) -> dat_core::Result<()> {
    region.free().or_else(|error| if matches!(error, dat_core::Error::Freed(_)) { Ok(()) } else { Err(error) })
}

/// Registered bytes of the library's own, for requests that are posted raw.
pub(crate) struct Scratch {
    region: Region,
    bytes: ManuallyDrop<Pages>,
}

enum Pages {
    Heap(Box<dyn Memory>),
    /// They give peers no right by themselves.
    Shareable(Exposed),
}

impl Pages {
    fn start(&self) -> *mut u8 {
        match self {
            Self::Heap(heap) => heap.base().as_ptr(),
            Self::Shareable(pages) => std::ptr::with_exposed_provenance_mut(pages.remote().address as usize),
        }
    }
}

impl Scratch {
    pub fn new(zone: &Zone, len: usize, access: Access) -> Result<Self> {
        Self::of(Pages::Heap(heap_memory(len)?), zone, len, access)
    }

    /// The same in pages that a peer on shm maps, if it has any right to them.
    pub fn shareable(device: &Device, len: usize, access: Access) -> Result<Self> {
        if device.transport != Transport::Shm || access.is_empty() {
            return Self::new(&device.zone, len, access);
        }
        Self::of(Pages::Shareable(device.zone.expose(len, Access::empty())?), &device.zone, len, access)
    }

    fn of(bytes: Pages, zone: &Zone, len: usize, access: Access) -> Result<Self> {
        // SAFETY: the bytes are dropped only once the region has been freed.
        let region = unsafe { zone.register(bytes.start(), len, access | Access::LOCAL_WRITE) }?;
        Ok(Self { region, bytes: ManuallyDrop::new(bytes) })
    }

    pub fn remote(&self) -> RemoteMemory {
        self.region.remote()
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.bytes.start().wrapping_add(offset)
    }

    pub fn segment(&self, offset: usize, len: usize) -> Segment {
        Segment { address: self.at(offset).expose_provenance() as u64, len: len as u32, key: self.region.local_key() }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if free_region(&self.region).is_ok() {
            // SAFETY: this is their last use, and no device reaches them any more.
            unsafe { ManuallyDrop::drop(&mut self.bytes) };
        }
    }
}
