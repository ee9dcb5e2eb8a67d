//! Where an adapter's buffers live: one sparse file that peers map, so that moving them takes a single copy.
//!
//! One file means one descriptor however many buffers there are. Offsets are never reused, so a peer that is late
//! can only touch a hole.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dat_core::Result;
use dat_core::provider::Memory;
use parking_lot::RwLock;
use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::{self, Mapping};

const SIZE: u64 = 1 << 60;

pub struct Arena {
    pub file: OwnedFd,
    size: u64,
    used: AtomicU64,
    /// By address.
    extents: RwLock<BTreeMap<u64, Extent>>,
    /// Counts allocations and frees, after which an address may mean other memory.
    generation: AtomicU64,
    process: u32,
}

#[derive(Clone, Copy, Default)]
struct Extent {
    address: u64,
    len: u64,
    offset: u64,
}

impl Extent {
    #[inline]
    fn locate(&self, address: u64, len: u64) -> Option<u64> {
        let within = address.checked_sub(self.address)?;
        (within < self.len && len <= self.len - within).then(|| self.offset + within)
    }
}

impl Arena {
    pub fn new() -> Result<Arc<Self>> {
        let size = SIZE.min(mapping::file_size_limit());
        let file = mapping::create_file("udapl-buffers", size)?;
        let (used, extents, generation) = Default::default();
        Ok(Arc::new(Self { file, size, used, extents, generation, process: std::process::id() }))
    }

    /// `None` if the file is used up, which takes a low `ulimit -f`.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Result<Box<dyn Memory>>> {
        // SAFETY: the call has no preconditions. rustix's own reads /proc, and panics in a process that changed user.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        let len = len.checked_next_multiple_of(page.try_into().ok()?)?;
        let take = |used: u64| used.checked_add(len as u64).filter(|end| *end <= self.size);
        let offset = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).ok()?;
        Some(Mapping::new(&self.file, offset, len).map(|mapping| {
            let extent = Extent { address: mapping.start().addr().get() as u64, len: len as u64, offset };
            self.extents.write().insert(extent.address, extent);
            self.generation.fetch_add(1, Ordering::Release);
            Box::new(Allocation { arena: self.clone(), extent, mapping }) as Box<dyn Memory>
        }))
    }
}

struct Allocation {
    arena: Arc<Arena>,
    extent: Extent,
    mapping: Mapping,
}

// SAFETY: the mapping is whole pages of a part of the file that was never used before, and so is zero.
unsafe impl Memory for Allocation {
    fn base(&self) -> NonNull<u8> {
        self.mapping.start()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Extent { address, len, offset } = self.extent;
        self.arena.extents.write().remove(&address);
        self.arena.generation.fetch_add(1, Ordering::Release);
        // A forked child shares the file, and must not empty its parent's buffers.
        if self.arena.process == std::process::id()
            && let Err(error) =
                fallocate(&self.arena.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)
        {
            log::warn!("{len} bytes stay in use until the adapter closes: {error}");
        }
    }
}

/// Finds addresses in the arena, remembering the last allocation and the last gap between two that it found.
pub struct Locator {
    arena: Arc<Arena>,
    last: Extent,
    gap: Range<u64>,
    generation: u64,
}

impl Locator {
    pub fn new(arena: Arc<Arena>) -> Self {
        Self { arena, last: Extent::default(), gap: 0..0, generation: 0 }
    }

    /// The place in the file of memory that lies wholly in one allocation.
    #[inline]
    pub fn locate(&mut self, address: u64, len: u64) -> Option<u64> {
        let generation = self.arena.generation.load(Ordering::Acquire);
        if generation == self.generation {
            let offset = self.last.locate(address, len);
            if offset.is_some() || self.gap.contains(&address) {
                return offset;
            }
        }
        self.search(generation, address, len)
    }

    #[cold]
    fn search(&mut self, generation: u64, address: u64, len: u64) -> Option<u64> {
        if std::mem::replace(&mut self.generation, generation) != generation {
            (self.last, self.gap) = (Extent::default(), 0..0);
        }
        let extents = self.arena.extents.read();
        let below = extents.range(..=address).next_back().map_or_else(Extent::default, |(_, extent)| *extent);
        if address - below.address < below.len {
            self.last = below;
        } else {
            self.gap = below.address + below.len..extents.range(address..).next().map_or(u64::MAX, |(next, _)| *next);
        }
        below.locate(address, len)
    }
}
