//! The memory behind buffers.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;

use crate::error::Demand;
use crate::{Error, Result};

/// An allocation, freed when dropped.
///
/// # Safety
///
/// [`base`](Self::base) always returns the same address, aligned to 64 bytes, of as many zeroed, writable bytes as
/// were asked for, rounded up to a multiple of 8. Nothing else uses them.
pub unsafe trait Memory: Send + Sync {
    /// The first byte.
    fn base(&self) -> NonNull<u8>;
}

const ALIGN: usize = 64;

struct Heap {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the allocation is plain bytes that belong to no thread.
unsafe impl Send for Heap {}
// SAFETY: shared access only reads the address.
unsafe impl Sync for Heap {}

/// Refuses more than the process could ever use. Only Linux would grant that.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn check_possible(len: usize) -> Result<()> {
    #[cfg(target_os = "linux")]
    if let Some(limit) = crate::exhaustion::impossible_allocation(len as u64) {
        return Err(Error::Exhausted { resource: "memory", detail: format!("{len} bytes are above {limit}") });
    }
    Ok(())
}

/// Allocates on the heap, as adapters do by default.
pub fn heap_memory(len: usize) -> Result<Box<dyn Memory>> {
    check_possible(len)?;
    #[cfg(target_os = "linux")]
    if len >= mapped::SHORTEST {
        return mapped::Mapped::new(len).map(|mapped| Box::new(mapped) as _);
    }
    let exhausted = || Error::unmet("allocating a buffer", Demand::Heap(len), io::ErrorKind::OutOfMemory.into());
    // Aligning by hand lets the allocator hand out fresh zero pages untouched, which it does not do when asked to align.
    let layout = Layout::from_size_align(len.saturating_add(2 * ALIGN), 1).map_err(|_| exhausted())?;
    // SAFETY: the layout's size is at least `2 * ALIGN`.
    let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(exhausted)?;
    Ok(Box::new(Heap { start, layout }))
}

// SAFETY: the zeroed allocation has `ALIGN` spare bytes for the alignment and as many again for the rounding.
unsafe impl Memory for Heap {
    fn base(&self) -> NonNull<u8> {
        // SAFETY: the padding is less than `ALIGN`, so it stays inside the allocation.
        unsafe { self.start.add(self.start.addr().get().wrapping_neg() % ALIGN) }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `heap_memory` allocated `start` with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// Once glibc has freed a long block, it takes later ones from its heap, writes every page to zero them, and keeps them
/// when they are freed. A mapping costs only the pages that are used, and only while it lasts.
#[cfg(target_os = "linux")]
mod mapped {
    use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

    use super::{Demand, Error, Memory, NonNull, Result, io};

    pub const SHORTEST: usize = 2 << 20;
    /// Up to this length it is likely to be a pool that is little used, which a huge page would make resident whole.
    const LONGEST_SPARSE: usize = 4 << 20;

    pub struct Mapped(NonNull<u8>, usize);

    // SAFETY: the mapping is plain bytes that belong to no thread.
    unsafe impl Send for Mapped {}
    // SAFETY: shared access only reads the address.
    unsafe impl Sync for Mapped {}

    impl Mapped {
        pub fn new(len: usize) -> Result<Self> {
            let failed = |error| Error::unmet("allocating a buffer", Demand::Heap(len), error);
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: with no address given, it replaces nothing.
            let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE) };
            let start = start.map_err(|error| failed(error.into()))?;
            if len <= LONGEST_SPARSE {
                // SAFETY: the range is the new mapping, and the advice changes no byte. A kernel without huge pages refuses it.
                let _ = unsafe { madvise(start, len, Advice::LinuxNoHugepage) };
            }
            NonNull::new(start.cast())
                .map(|start| Self(start, len))
                .ok_or_else(|| failed(io::ErrorKind::OutOfMemory.into()))
        }
    }

    // SAFETY: a new anonymous mapping is zeroed, and is whole pages.
    unsafe impl Memory for Mapped {
        fn base(&self) -> NonNull<u8> {
            self.0
        }
    }

    impl Drop for Mapped {
        fn drop(&mut self) {
            // SAFETY: this is the mapping that `new` made, and nothing uses it any more.
            if let Err(error) = unsafe { munmap(self.0.as_ptr().cast(), self.1) } {
                log::warn!("cannot unmap a buffer of {} bytes: {error}", self.1);
            }
        }
    }
}
