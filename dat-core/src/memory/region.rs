//! Registration, and the rule that memory outlives all access to it.

use std::sync::{Arc, Weak};

use locks::Mutex;

use super::window::WindowCore;
use super::{Binding, RemoteMemory, Zone, ZoneCore};
use crate::error::one_to;
use crate::object::{Handle, Header, Hold, Object, identity};
use crate::provider::{self, Memory};
use crate::{Abilities, Error, ObjectKind, Result};

bitflags::bitflags! {
    /// What may be done to registered memory. It can always be read locally.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, reads and atomics may land in it.
        const LOCAL_WRITE = 1;
        /// Peers may write it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

/// Memory of a GPU or another device, which the processor cannot touch.
#[derive(Clone, Copy, Debug)]
pub struct DeviceRange {
    /// The device's address for it, which segments and peers then use.
    pub address: u64,
    /// Its length.
    pub len: usize,
    /// The descriptor of a dma-buf that holds it, and its offset there. With none, the card's driver asks a peer-memory
    /// module for the address.
    pub dma_buf: Option<(i32, u64)>,
}

/// The registration of memory that the consumer owns.
#[derive(Clone)]
#[doc(alias = "LMR")]
pub struct Region(pub(crate) Handle<RegionCore>);
identity!(Region);

pub(crate) struct RegionCore {
    pub header: Header,
    pub address: u64,
    pub len: usize,
    pub access: Access,
    pub local_key: u32,
    pub remote_key: u32,
    state: Mutex<State>,
    /// The windows that hold it, once for each binding.
    pub(super) windows: Mutex<slab::Slab<Weak<WindowCore>>>,
}

struct State {
    /// Gone once it has been revoked.
    live: Option<(Arc<dyn provider::Region>, Hold<ZoneCore>)>,
    /// The memory, if the library allocated it. It outlives the registration, for the buffers that point into it.
    memory: Option<Box<dyn Memory>>,
}

impl Zone {
    /// Registers exactly `len` bytes of the consumer's memory.
    ///
    /// # Safety
    ///
    /// The memory stays valid until [`Region::free`] or [`Adapter::close`](crate::Adapter::close) succeeds. Until
    /// then peers may change it at any time, if `access` or a window lets them.
    pub unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Region> {
        self.check_region_len(len)?;
        if address.is_null() || address.addr().checked_add(len).is_none() {
            return Err(Error::invalid("address", format!("{len} bytes at {address:p} are not memory")));
        }
        // SAFETY: the caller keeps the memory valid.
        let register = |zone: &dyn provider::Zone| unsafe { zone.register(address, len, access) };
        self.adopt_region((address.expose_provenance() as u64, len), access, None, register).map(Region)
    }

    /// The same for a device's memory, on an adapter that has [`DEVICE_MEMORY`](Abilities::DEVICE_MEMORY). The zone's
    /// endpoints send nothing inline from then on.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register). Only reads and writes are posted on it, since a driver may copy a short
    /// message to its receive with the processor.
    pub unsafe fn register_device(&self, range: DeviceRange, access: Access) -> Result<Region> {
        self.0.header.adapter.attributes().require(Abilities::DEVICE_MEMORY, "device memory")?;
        self.check_region_len(range.len)?;
        // SAFETY: the caller keeps the memory valid.
        let register = |zone: &dyn provider::Zone| unsafe { zone.register_device(range, access) };
        self.adopt_region((range.address, range.len), access, None, register).map(Region)
    }

    /// Lets a card write the bytes of its later regions in any order, which is faster on some hosts. They are all there by a later
    /// completion or read, but [`ORDERED_WRITES`](Abilities::ORDERED_WRITES) no longer holds for them.
    pub fn relax_ordering(&self) -> Result<()> {
        self.0.provider().map(|zone| zone.relax_ordering())
    }

    /// Allocates and registers `len` zeroed bytes, which stay valid as long as the `RegionCore` does.
    pub(super) fn allocate(&self, len: usize, access: Access) -> Result<Handle<RegionCore>> {
        self.check_region_len(len)?;
        provider::check_possible(len)?;
        let memory = self.0.header.adapter.provider()?.allocate(len)?;
        let (base, access) = (memory.base().as_ptr(), access | Access::LOCAL_WRITE);
        // SAFETY: the region owns the memory, and frees it only after revoking it.
        let register = |zone: &dyn provider::Zone| unsafe { zone.register(base, len, access) };
        self.adopt_region((base.expose_provenance() as u64, len), access, Some(memory), register)
    }

    fn check_region_len(&self, len: usize) -> Result<()> {
        one_to("the region's length", len as u64, self.0.header.adapter.limits().max_region)
    }

    fn adopt_region(
        &self,
        (address, len): (u64, usize),
        access: Access,
        memory: Option<Box<dyn Memory>>,
        register: impl FnOnce(&dyn provider::Zone) -> Result<Arc<dyn provider::Region>>,
    ) -> Result<Handle<RegionCore>> {
        let zone = self.0.hold()?;
        let registration = register(&*zone.provider()?)?;
        Handle::adopt(Arc::new(RegionCore {
            header: Header::new(ObjectKind::Region, &zone.header.adapter),
            address,
            len,
            access,
            local_key: registration.local_key(),
            remote_key: registration.remote_key(),
            state: Mutex::new(State { live: Some((registration, zone)), memory }),
            windows: Mutex::default(),
        }))
    }
}

impl Region {
    /// The key for [`Segment`](crate::raw::Segment)s.
    pub fn local_key(&self) -> u32 {
        self.0.local_key
    }

    /// Its address, its length, and the key that peers use.
    pub fn remote(&self) -> RemoteMemory {
        RemoteMemory { address: self.0.address, len: self.0.len as u64, key: self.0.remote_key }
    }

    /// The rights that it was registered with.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// Its zone.
    pub fn zone(&self) -> Result<Zone> {
        let state = self.0.state.lock();
        state.live.as_ref().map(|(_, zone)| Zone(zone.handle())).ok_or_else(|| self.0.header.freed())
    }

    /// Describes `len` bytes from `offset`, for [`Endpoint::bind`](crate::Endpoint::bind).
    pub fn binding(&self, offset: usize, len: usize, access: Access) -> Result<Binding> {
        self.0.check_range(offset, len)?;
        if len == 0 {
            return Err(Error::invalid("the window's length", "it must be at least 1; `unbind` ends a binding"));
        }
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
            && !self.0.access.contains(Access::LOCAL_WRITE)
        {
            return Err(Error::invalid("access", "a writable window needs a region with the local write right"));
        }
        Ok(Binding { region: self.clone(), address: self.0.address + offset as u64, len: len as u64, access })
    }

    /// Ends it now, unless a window is bound to it. Work that is still posted on it will fail without touching it.
    ///
    /// If the provider cannot yet assure that no peer reaches the memory, it fails and the region stays. Call it again.
    pub fn free(&self) -> Result<()> {
        if !self.0.header.adapter.inherited() {
            self.revoke_lapsed_windows()?;
        }
        self.0.free()
    }

    pub(super) fn revoke_lapsed_windows(&self) -> Result<()> {
        let windows: Vec<_> = self.0.windows.lock().iter().filter_map(|(_, window)| window.upgrade()).collect();
        self.0.header.adapter.settled(windows.iter().try_for_each(|window| window.revoke_if_lapsed()))
    }
}

impl RegionCore {
    #[inline(always)]
    pub fn check_range(&self, offset: usize, len: usize) -> Result<()> {
        crate::error::at_most("the end of the range", offset.saturating_add(len) as u64, self.len as u64)
    }

    /// The provider's region, if this one lies in `zone`.
    pub fn provider_in(&self, zone: &Arc<ZoneCore>) -> Result<Arc<dyn provider::Region>> {
        match &self.state.lock().live {
            Some((region, own)) if Arc::ptr_eq(own, zone) => Ok(region.clone()),
            Some(_) => Err(Error::Foreign(ObjectKind::Region)),
            None => Err(self.header.freed()),
        }
    }
}

impl Object for RegionCore {
    fn header(&self) -> &Header {
        &self.header
    }

    fn revoke(&self) -> Result<()> {
        let registration = self.state.lock().live.as_ref().map(|(registration, _)| registration.clone());
        registration.map_or(Ok(()), |registration| registration.revoke())?;
        let live = self.state.lock().live.take();
        drop(live);
        Ok(())
    }
}

impl Drop for RegionCore {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        if state.live.is_some() && state.memory.is_some() {
            // A peer may still write here, so these pages can never be reused.
            log::error!("leaking {} registered bytes whose access could not be revoked", self.len);
            std::mem::forget(state.memory.take());
        }
    }
}
