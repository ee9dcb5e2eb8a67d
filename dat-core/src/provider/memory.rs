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

/// Allocates on the heap, as adapters do by default.
pub fn heap_memory(len: usize) -> Result<Box<dyn Memory>> {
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
