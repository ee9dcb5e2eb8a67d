//! Protection zones, their registered memory, and the datagram peers known in them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use dat_core::provider::{DeviceRange, FaultSink, Region, Srq, Window, Zone};
use dat_core::{Access, Error, Result};
use ibverbs_sys::{ibv_access_flags, ibv_ah};
use locks::{Mutex, RwLock};

use crate::data_path::DataPath;
use crate::port::Route;
use crate::raw::{Ah, Mr, Pd};
use crate::read_sinks::ReadSinks;
use crate::srq::SharedReceives;
use crate::window::MemoryWindow;

pub(crate) struct ProtectionZone {
    pub pd: Arc<Pd>,
    pub peers: Arc<Peers>,
    /// Only on iWARP.
    pub read_sinks: Option<Arc<ReadSinks>>,
    /// It is read and set under the lock of the adapter's objects.
    pub has_device_memory: AtomicBool,
    is_relaxed: AtomicBool,
    path: Arc<DataPath>,
}

impl ProtectionZone {
    pub fn new(path: &Arc<DataPath>) -> Result<Self> {
        let pd = Pd::new(&path.device)?;
        let peers = Peers { pd: pd.clone(), zone_key: DataPath::new_key() as u32, known: RwLock::default() };
        let read_sinks = path.device.is_iwarp().then(|| ReadSinks::new(&pd));
        let (has_device_memory, is_relaxed) = Default::default();
        Ok(Self { pd, peers: Arc::new(peers), read_sinks, has_device_memory, is_relaxed, path: path.clone() })
    }
}

pub(crate) fn remote_rights(access: Access) -> ibv_access_flags {
    [
        (Access::REMOTE_READ, ibv_access_flags::IBV_ACCESS_REMOTE_READ),
        (Access::REMOTE_WRITE, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE),
        (Access::REMOTE_ATOMIC, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC),
    ]
    .into_iter()
    .filter(|(right, _)| access.contains(*right))
    .fold(ibv_access_flags(0), |all, (_, flag)| all | flag)
}

/// Verbs grants no remote write without the local one.
fn is_writable(access: Access) -> bool {
    access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
}

impl ProtectionZone {
    /// libibverbs drops the flag for relaxed ordering if the kernel or the driver does not know it.
    fn flags(&self, access: Access) -> ibv_access_flags {
        let flag = |is_set, flag| if is_set { flag } else { ibv_access_flags(0) };
        remote_rights(access)
            | flag(is_writable(access), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
            | flag(self.is_relaxed.load(Ordering::Relaxed), ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING)
    }

    /// The driver would copy inline data with the processor. Looking at each post's key instead would slow every zone.
    fn stop_inlining(&self) {
        let objects = self.path.objects.lock();
        self.has_device_memory.store(true, Ordering::Relaxed);
        let all: Vec<_> = objects.queue_pairs.values().cloned().collect();
        drop(objects);
        for own in all.iter().filter_map(Weak::upgrade).filter(|it| Arc::ptr_eq(&it.peers, &self.peers)) {
            own.max_inline.store(0, Ordering::Relaxed);
        }
    }

    /// # Safety
    /// As for [`Mr::new`].
    unsafe fn register_with(&self, address: *mut u8, len: usize, rights: ibv_access_flags) -> Result<Mr> {
        // SAFETY: the caller's promise.
        let register = |rights| unsafe { Mr::new(&self.pd, address, len, rights) };
        if !self.path.device.capabilities().has_windows {
            return register(rights);
        }
        match register(rights | ibv_access_flags::IBV_ACCESS_MW_BIND) {
            // That right pins the pages for writing, which read-only memory does not allow.
            Err(Error::Invalid { .. }) if (rights & ibv_access_flags::IBV_ACCESS_LOCAL_WRITE).0 == 0 => {
                register(rights)
            }
            other => other,
        }
    }
}

impl Zone for ProtectionZone {
    unsafe fn register(&self, address: *mut u8, len: usize, access: Access) -> Result<Arc<dyn Region>> {
        // SAFETY: the caller keeps the memory valid until `revoke` succeeds.
        let mr = unsafe { self.register_with(address, len, self.flags(access)) }?;
        let read_sinks = self.read_sinks.clone().filter(|_| is_writable(access));
        if let Some(read_sinks) = &read_sinks {
            let start = address.addr() as u64;
            // SAFETY: as above, and revoking removes the region.
            unsafe { read_sinks.add_region(mr.local_key, start..start + len as u64) };
        }
        Ok(Arc::new(Registration { local: mr.into(), read_sinks }))
    }

    unsafe fn register_device(&self, range: DeviceRange, access: Access) -> Result<Arc<dyn Region>> {
        // SAFETY: the caller keeps the memory valid until `revoke` succeeds.
        let mr = unsafe { Mr::on_device(&self.pd, range, self.flags(access)) }?;
        self.stop_inlining();
        Ok(Arc::new(Registration { local: mr.into(), read_sinks: None }))
    }

    fn relax_ordering(&self) {
        self.is_relaxed.store(true, Ordering::Relaxed);
    }

    fn create_window(&self) -> Result<Arc<dyn Window>> {
        Ok(Arc::new(MemoryWindow::new(&self.pd)?))
    }

    fn create_srq(&self, depth: u32, max_segments: u32, sink: FaultSink) -> Result<Arc<dyn Srq>> {
        Ok(Arc::new(SharedReceives::new(&self.path, &self.pd, depth, max_segments, sink)?))
    }
}

pub(crate) struct Registration {
    pub local: Mutex<Mr>,
    /// Set if those know of it.
    read_sinks: Option<Arc<ReadSinks>>,
}

impl Region for Registration {
    fn local_key(&self) -> u32 {
        self.local.lock().local_key
    }

    fn remote_key(&self) -> u32 {
        self.local.lock().remote_key
    }

    fn revoke(&self) -> Result<()> {
        let mut mr = self.local.lock();
        // Once it has been deregistered, its key may be another region's.
        let read_sinks = self.read_sinks.as_ref().filter(|_| mr.as_ptr().is_some());
        let revoked = read_sinks.map_or(Ok(()), |sinks| sinks.remove_region(mr.local_key)).and_then(|()| mr.revoke());
        revoked.map_err(|cause| Error::os("ibv_dereg_mr", cause))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Err(error) = self.revoke() {
            log::warn!("cannot deregister memory: {error}");
        }
    }
}

/// One address handle for each peer port. They last as long as the zone, since consumers copy their names freely.
pub(crate) struct Peers {
    pd: Arc<Pd>,
    zone_key: u32,
    known: RwLock<Known>,
}

#[derive(Default)]
struct Known {
    names: HashMap<Route, u64>,
    handles: Vec<Ah>,
}

impl Peers {
    /// The name of the route's handle: the zone's key, then its place in the list, from 1.
    pub fn name(&self, route: &Route) -> Result<u64> {
        if let Some(&name) = self.known.read().names.get(route) {
            return Ok(name);
        }
        // It can block, so senders must not wait behind it.
        let handle = Ah::new(&self.pd, route)?;
        let Known { names, handles } = &mut *self.known.write();
        Ok(*names.entry(*route).or_insert_with(|| {
            handles.push(handle);
            u64::from(self.zone_key) << 32 | handles.len() as u64
        }))
    }

    pub fn handle(&self, name: u64) -> Result<*mut ibv_ah> {
        let index = (name ^ u64::from(self.zone_key) << 32).wrapping_sub(1);
        let known = self.known.read();
        let handle = usize::try_from(index).ok().and_then(|index| known.handles.get(index));
        handle.map(|handle| handle.raw.as_ptr()).ok_or_else(|| Error::Invalid {
            name: "datagram peer",
            why: "it does not come from a connection made in this endpoint's zone".into(),
        })
    }
}
