//! One range with one set of rights, on each device that needs it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use dat_core::Access;
use dat_core::raw::Region;
use locks::Mutex;

use super::Source;
use crate::Transport;
use crate::agent::AgentCore;
use crate::device::Device;
use crate::{Error, ErrorKind, Result};

pub(super) struct Registration {
    addresses: Range<usize>,
    access: Access,
    source: Source,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    regions: Vec<(Arc<Device>, Region)>,
    is_revoked: bool,
}

/// A region has also ended if its adapter has closed.
fn free(region: &Region) -> dat_core::Result<()> {
    region.free().or_else(|error| if matches!(error, dat_core::Error::Freed(_)) { Ok(()) } else { Err(error) })
}

impl Registration {
    /// Locking pages takes time, so it does that now, for the RDMA devices that are open.
    ///
    /// # Safety
    ///
    /// The memory stays valid until [`revoke`](Self::revoke) has succeeded, and may be used as `access` says.
    pub unsafe fn new(agent: &AgentCore, addresses: Range<usize>, access: Access, source: Source) -> Self {
        let registration = Self { addresses, access, source, state: Mutex::default() };
        let len = registration.addresses.len();
        let devices = if len == 0 || agent.is_inherited() { Vec::new() } else { agent.devices.all() };
        for device in devices.iter().filter(|device| device.transport == Transport::Rdma) {
            if let Err(error) = registration.region_on(device) {
                log::warn!("batches on these {len} bytes will not use {}: {error}", device.adapter.name());
            }
        }
        registration
    }

    pub fn region_on(&self, device: &Arc<Device>) -> Result<Region> {
        let mut state = self.state.lock();
        if state.is_revoked {
            return Err(Error::new(ErrorKind::Stale, "the memory has been taken back"));
        }
        if let Some((_, region)) = state.regions.iter().find(|(own, _)| Arc::ptr_eq(own, device)) {
            return Ok(region.clone());
        }
        // To fence a stopped peer, shm replaces the pages that it is copying, and a device would keep the old ones.
        if self.source == Source::Shareable && device.transport == Transport::Rdma {
            return Err(Error::io(
                io::ErrorKind::Unsupported,
                "the memory was allocated for shm, before it had a device",
            ));
        }
        state.regions.retain(|(device, region)| !(device.is_closed() && free(region).is_ok()));
        let start = std::ptr::with_exposed_provenance_mut(self.addresses.start);
        // SAFETY: the promise made to `new`. Revoking frees the region.
        let region = unsafe { device.zone.register(start, self.addresses.len(), self.access) }?;
        state.regions.push((device.clone(), region.clone()));
        Ok(region)
    }

    /// On success no device and no peer reaches the memory through it. After a failure it can be called again.
    pub fn revoke(&self) -> Result<()> {
        let (mut state, mut outcome) = (self.state.lock(), Ok(()));
        state.is_revoked = true;
        state.regions.retain(|(_, region)| {
            free(region).map_err(|error| outcome = Err(Error::new(ErrorKind::Busy, error))).is_err()
        });
        outcome
    }
}
