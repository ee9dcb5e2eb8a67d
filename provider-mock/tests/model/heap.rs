//! Counts each thread's allocations. A fabric on a test's clock has no other thread, so a leak shows exactly.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

pub fn held_by_this_thread() -> isize {
    HELD.get()
}

/// Endpoints' locks and their empty rings are kept for later endpoints, of any thread. Only they are aligned to cache
/// lines. One that is not given up keeps its endpoint's lease too, which is counted.
fn counted(layout: Layout) -> isize {
    if layout.align() < 64 { layout.size() as isize } else { 0 }
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + counted(layout));
        // SAFETY: the caller's promise is the one that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - counted(layout));
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(start, layout) }
    }
}
