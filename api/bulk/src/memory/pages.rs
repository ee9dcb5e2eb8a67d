//! Allocations that no peer maps.

use dat_core::provider::{Memory, heap_memory};

use crate::Result;

pub(super) enum Pages {
    Heap(Box<dyn Memory>),
    #[cfg(target_os = "linux")]
    Unforked(memmap2::MmapRaw),
}

impl Pages {
    /// `len` zeros. A fork copies at once every private page that a card has pinned, so those that `may_be_pinned` are left out
    /// of a child, which sees zeros.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn new(len: usize, may_be_pinned: bool) -> Result<Self> {
        // This refuses more than the host has, and touches no page of a long allocation.
        let heap = heap_memory(len)?;
        #[cfg(target_os = "linux")]
        if may_be_pinned && len >= 1 << 20 {
            drop(heap);
            let mapping = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(len)?);
            // SAFETY: the range is the new mapping, and the advice changes no byte of this process. Old kernels refuse it.
            unsafe { libc::madvise(mapping.as_mut_ptr().cast(), len, libc::MADV_WIPEONFORK) };
            return Ok(Self::Unforked(mapping));
        }
        Ok(Self::Heap(heap))
    }

    pub fn start(&self) -> *mut u8 {
        match self {
            Self::Heap(heap) => heap.base().as_ptr(),
            #[cfg(target_os = "linux")]
            Self::Unforked(mapping) => mapping.as_mut_ptr(),
        }
    }
}
