//! Protection domains, and the regions, windows and address handles in them.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use dat_core::provider::DeviceRange;
use dat_core::{Error, Result};
use ibverbs_sys::*;

use super::{Handle, provided};
use crate::device::Device;
use crate::error::created;
use crate::port::Route;

pub(crate) struct Pd {
    pub raw: Handle<ibv_pd>,
    pub device: Arc<Device>,
}

impl Pd {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let context = &device.context;
        // SAFETY: the context is open.
        let raw = created("ibv_alloc_pd", 0, || unsafe { (context.library.ibv_alloc_pd)(context.as_ptr()) })?;
        Ok(Arc::new(Self { raw: Handle(raw), device: device.clone() }))
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: everything in the domain holds it, so nothing is left.
        self.device.context.release("a zone", |library| unsafe { (library.ibv_dealloc_pd)(self.raw.as_ptr()) });
    }
}

pub(crate) struct Mr {
    raw: Option<Handle<ibv_mr>>,
    pub local_key: u32,
    pub remote_key: u32,
    access: ibv_access_flags,
    pd: Arc<Pd>,
}

impl Mr {
    /// # Safety
    /// The device may use the memory until [`Mr::revoke`] succeeds.
    pub unsafe fn new(pd: &Arc<Pd>, address: *mut u8, len: usize, access: ibv_access_flags) -> Result<Self> {
        let register = pd.device.context.library.ibv_reg_mr;
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let raw = match created("ibv_reg_mr", len, || unsafe {
            register(pd.raw.as_ptr(), address.cast(), len, access.0 as i32)
        }) {
            Err(Error::Os { source, .. }) if source.raw_os_error() == Some(libc::EFAULT) => {
                let why = format!("the {len} bytes at {address:p} are not all mapped with the rights asked for");
                return Err(Error::Invalid { name: "memory range", why });
            }
            other => other?,
        };
        // SAFETY: the region has just been made.
        Ok(unsafe { Self::adopt(pd, raw, access) })
    }

    /// # Safety
    /// As for [`Mr::new`].
    pub unsafe fn on_device(pd: &Arc<Pd>, range: DeviceRange, access: ibv_access_flags) -> Result<Self> {
        let (library, DeviceRange { address, len, dma_buf }) = (pd.device.context.library, range);
        let (domain, rights) = (pd.raw.as_ptr(), access.0 as i32);
        // SAFETY: the domain is alive, the caller vouches for the memory, and either call gives a new region.
        unsafe {
            let raw = if let Some((descriptor, offset)) = dma_buf {
                let register = provided(library.ibv_reg_dmabuf_mr, "dma-buf, with this libibverbs")?;
                created("ibv_reg_dmabuf_mr", 0, || register(domain, offset, len, address, descriptor, rights))
            } else {
                let start = std::ptr::without_provenance_mut(address as usize);
                created("ibv_reg_mr", 0, || (library.ibv_reg_mr)(domain, start, len, rights))
            };
            Ok(Self::adopt(pd, raw?, access))
        }
    }

    /// # Safety
    /// `raw` is a region in that domain, which nothing else owns.
    unsafe fn adopt(pd: &Arc<Pd>, raw: NonNull<ibv_mr>, access: ibv_access_flags) -> Self {
        // SAFETY: the caller's promise.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Self { raw: Some(Handle(raw)), local_key: lkey, remote_key: rkey, access, pd: pd.clone() }
    }

    /// Registers part of this region again, with no remote right of its own.
    ///
    /// # Safety
    /// The device may use that part for as long as a window is bound to the new region.
    pub unsafe fn part(&self, address: u64, len: u64) -> Result<Self> {
        let local = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_MW_BIND;
        // SAFETY: the caller's promise.
        unsafe {
            Self::new(&self.pd, std::ptr::without_provenance_mut(address as usize), len as usize, self.access & local)
        }
    }

    pub fn takes_windows(&self) -> bool {
        (self.access & ibv_access_flags::IBV_ACCESS_MW_BIND).0 != 0
    }

    pub fn as_ptr(&self) -> Option<*mut ibv_mr> {
        self.raw.as_ref().map(Handle::as_ptr)
    }

    pub fn revoke(&mut self) -> io::Result<()> {
        if let Some(raw) = self.as_ptr() {
            // SAFETY: the region is registered, and is forgotten as soon as this succeeds.
            self.pd.device.context.try_release(|library| unsafe { (library.ibv_dereg_mr)(raw) })?;
            self.raw = None;
        }
        Ok(())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        if let Err(cause) = self.revoke() {
            log::warn!("cannot deregister memory: {cause}");
        }
    }
}

/// A memory window of type 2, which a work request binds.
pub(crate) struct Mw {
    raw: Option<Handle<ibv_mw>>,
    pd: Arc<Pd>,
}

impl Mw {
    /// A place for a window, which [`Mw::allocated`] fills.
    pub fn vacant(pd: &Arc<Pd>) -> Self {
        Self { raw: None, pd: pd.clone() }
    }

    pub fn allocated(&mut self) -> Result<*mut ibv_mw> {
        if let Some(raw) = &self.raw {
            return Ok(raw.as_ptr());
        }
        let allocate = provided(self.pd.device.context.operations().alloc_mw, "windows")?;
        // SAFETY: the domain is alive.
        let raw = created("ibv_alloc_mw", 0, || unsafe { allocate(self.pd.raw.as_ptr(), IBV_MW_TYPE_2) })?;
        Ok(self.raw.insert(Handle(raw)).as_ptr())
    }

    /// Frees the window, which ends its binding at once.
    pub fn vacate(&mut self) -> Result<()> {
        if let Some(raw) = &self.raw {
            let context = &self.pd.device.context;
            let free = provided(context.operations().dealloc_mw, "windows")?;
            // SAFETY: the window is allocated, and is forgotten as soon as this succeeds.
            let freed = context.try_release(|_| unsafe { free(raw.as_ptr()) });
            freed.map_err(|cause| Error::os("ibv_dealloc_mw", cause))?;
            self.raw = None;
        }
        Ok(())
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        if let Err(error) = self.vacate() {
            log::warn!("cannot free a window: {error}");
        }
    }
}

pub(crate) struct Ah {
    pub raw: Handle<ibv_ah>,
    pd: Arc<Pd>,
}

impl Ah {
    /// On RoCE this resolves the peer's MAC address, and blocks for a second or so if nobody answers.
    pub fn new(pd: &Arc<Pd>, route: &Route) -> Result<Self> {
        let device = &pd.device;
        let mut vector = route.address_vector(device.port(), device.tunables());
        // SAFETY: the domain is alive.
        let create = || unsafe { (device.context.library.ibv_create_ah)(pd.raw.as_ptr(), &mut vector) };
        Ok(Self { raw: Handle(created("ibv_create_ah", 0, create)?), pd: pd.clone() })
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and this is its only owner.
        self.pd
            .device
            .context
            .release("an address handle", |library| unsafe { (library.ibv_destroy_ah)(self.raw.as_ptr()) });
    }
}
