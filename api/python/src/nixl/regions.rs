//! An agent's own memory. To register it is to lend it, for reading and writing.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use rustix::mm::{MsyncFlags, msync};
use udapl::Access;
use udapl::bulk::{self, ErrorKind, Loan, Memory};
use udapl::gpu::cuda;

use super::address_map::{AddressMap, Extent, ON_GPU};
use super::error::{Result, Status};
use super::remote::Lent;

/// The most regions that stay lent for the sake of older metadata.
const MOST_RETIRED: usize = 1024;

pub struct Region {
    pub memory: Memory,
    loan: Loan,
    pub lent: Lent,
}

/// Aborts the transfers that use a region, and waits until they have stopped.
pub type StopUsers<'a> = &'a dyn Fn(&Arc<Region>);

impl Region {
    fn new(agent: &bulk::Agent, extent: Extent, version: u64) -> Result<Arc<Self>> {
        let Extent { device, address, len } = extent;
        // SAFETY: NIXL's interface has the program keep these bytes until it deregisters them, and no reference to them is made.
        let memory = unsafe {
            if device & ON_GPU != 0 && len > 0 {
                let bytes = cuda::find(address, len).map_err(|error| Status::Backend.because(error))?;
                agent.register_gpu(bytes, Access::LOCAL_WRITE, ())?
            } else {
                check_mapped(extent)?;
                let bytes = std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(address), len);
                agent.register_raw(bytes, Access::LOCAL_WRITE, ())
            }
        };
        let loan = memory.lend(.., Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        Ok(Arc::new(Self { memory, lent: Lent { extent, descriptor: loan.descriptor(), version }, loan }))
    }

    /// Once this has succeeded, nothing reads or changes a byte through the region. It can be repeated.
    fn end(self: &Arc<Self>, stop_users: StopUsers<'_>) -> Result<()> {
        self.loan.revoke()?;
        while self.memory.unregister::<()>().is_err_and(|error| error.kind() == ErrorKind::Busy) {
            stop_users(self);
            std::thread::yield_now();
        }
        Ok(())
    }
}

/// A wrong address would otherwise crash the program at a peer's first transfer. A GPU's is mapped, but with no rights.
fn check_mapped(extent: Extent) -> Result<()> {
    let start = extent.address - extent.address % rustix::param::page_size();
    // SAFETY: with this flag, Linux only checks that the range is mapped.
    let is_mapped =
        |end: usize| unsafe { msync(std::ptr::without_provenance_mut(start), end - start, MsyncFlags::ASYNC) }.is_ok();
    if extent.len == 0 || extent.address.checked_add(extent.len).is_some_and(is_mapped) && is_readable(extent.address) {
        return Ok(());
    }
    let why = format!("the {extent} are not all the host's memory of this process; a GPU's is registered as VRAM");
    Err(Status::Backend.because(why))
}

/// Has the kernel copy one byte from there.
fn is_readable(address: usize) -> bool {
    let Ok((_reader, writer)) = std::io::pipe() else { return true };
    // SAFETY: only the kernel follows the pointer.
    unsafe { libc::write(writer.as_raw_fd(), std::ptr::without_provenance(address), 1) == 1 }
}

#[derive(Default)]
pub struct Regions {
    pub registered: AddressMap<Arc<Region>>,
    /// How often each has been registered.
    counts: BTreeMap<Extent, usize>,
    /// Those that have been deregistered while a longer one holds all their bytes. A peer's metadata may lead it to them still,
    /// and that memory is still registered. The oldest is first.
    retired: VecDeque<Arc<Region>>,
    /// It rises with each change.
    pub version: u64,
}

impl Regions {
    /// Registers all or none.
    pub fn add(&mut self, agent: &bulk::Agent, extents: impl Iterator<Item = Extent> + Clone) -> Result<()> {
        self.version += 1;
        let unknown = extents.clone().filter(|extent| !self.counts.contains_key(extent));
        let made: Vec<_> = unknown.map(|extent| Region::new(agent, extent, self.version)).collect::<Result<_>>()?;
        for region in made {
            self.registered.insert(region.lent.extent, region);
        }
        for extent in extents {
            *self.counts.entry(extent).or_default() += 1;
        }
        Ok(())
    }

    /// Takes one registration of each away, or none if any is missing. [`end_retired`](Self::end_retired) must follow.
    pub fn remove(&mut self, extents: impl Iterator<Item = Extent>) -> Result<()> {
        let mut left = BTreeMap::new();
        for extent in extents {
            let count = left.entry(extent).or_insert_with(|| self.counts.get(&extent).copied().unwrap_or(0));
            let missing = || Status::NotFound.because(format_args!("the {extent} are not registered as such"));
            *count = count.checked_sub(1).ok_or_else(missing)?;
        }
        self.version += 1;
        for (extent, count) in left {
            if count > 0 {
                self.counts.insert(extent, count);
            } else {
                self.counts.remove(&extent);
                self.retired.extend(self.registered.remove(extent));
            }
        }
        Ok(())
    }

    /// Takes back the retired regions that no longer lie in a registered one. One that a frozen peer holds stays in the list.
    pub fn end_retired(&mut self, stop_users: StopUsers<'_>) -> Result<()> {
        let (mut surplus, mut outcome) = (self.retired.len().saturating_sub(MOST_RETIRED), Ok(()));
        self.retired.retain(|region| {
            let is_surplus = surplus > 0;
            surplus = surplus.saturating_sub(1);
            if !is_surplus && self.registered.find(&region.lent.extent).is_some() {
                return true;
            }
            region.end(stop_users).map_err(|error| outcome = Err(error)).is_err()
        });
        outcome
    }

    /// Whether it has been deregistered, and has yet to be taken back.
    pub fn is_ending(&self, extent: Extent) -> bool {
        self.registered.find(&extent).is_none() && self.retired.iter().any(|region| extent.covers(&region.lent.extent))
    }

    /// They stay listed, so that the program can still deregister them.
    pub fn end_all(&self, stop_users: StopUsers<'_>) {
        for region in self.registered.values().chain(&self.retired) {
            // A peer that is frozen in mid-copy must not keep the program from exiting.
            let _busy = region.end(stop_users);
        }
    }
}
