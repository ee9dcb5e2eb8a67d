//! A heap that owes nothing to the program's allocator.
//!
//! An MPI library replaces `malloc`, and calls `dat_lmr_free` from inside it. That call would deadlock if we had
//! called `malloc` under a lock. glibc's `__libc_malloc` is no way out: other allocators replace it too, before 2.34
//! it runs the program's hooks, and its `sbrk` would race with theirs. So this is dlmalloc, over mappings that are
//! made by system calls, which no hook on `mmap` or `munmap` sees.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use dlmalloc::{Allocator, Dlmalloc};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, munmap};

/// Keeps this crate, a `cdylib` or `staticlib`, from calling the program's allocator.
///
/// It sets the global allocator. So leave it out of a crate that Rust programs also link, or put it behind a feature.
///
/// ```
/// udapl_plugin::private_heap!();
/// assert_eq!(vec![7; 1 << 20].len(), 1 << 20);
/// ```
#[macro_export]
macro_rules! private_heap {
    () => {
        #[global_allocator]
        static PRIVATE_HEAP: $crate::__private::Heap = $crate::__private::Heap;

        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64"))]
        mod private_thread_exit {
            // The standard library binds to this in place of glibc's, and nothing outside the library does.
            ::std::arch::global_asm!(".hidden __cxa_thread_atexit_impl");

            #[unsafe(no_mangle)]
            unsafe extern "C" fn __cxa_thread_atexit_impl(
                destructor: $crate::__private::Destructor,
                value: *mut ::std::ffi::c_void,
                _library: *mut ::std::ffi::c_void,
            ) -> ::std::ffi::c_int {
                // SAFETY: the caller asks for just this.
                unsafe { $crate::__private::at_thread_exit(destructor, value) }
            }
        }
    };
}

/// Blocks from this size up are mappings of their own, so that they are zero untouched and go back when freed.
const MAPPED: usize = 128 << 10;
/// Every mapping is aligned to this at least.
const LEAST_PAGE: usize = 4096;

/// The allocator that [`private_heap!`] installs.
pub struct Heap;

enum Source {
    Program,
    Mapping,
    Arena,
}

impl Source {
    fn of(layout: Layout) -> Self {
        static USES_PROGRAMS: OnceLock<bool> = OnceLock::new();
        if *USES_PROGRAMS.get_or_init(start) {
            Self::Program
        } else if layout.size() >= MAPPED && layout.align() <= LEAST_PAGE {
            Self::Mapping
        } else {
            Self::Arena
        }
    }
}

/// Runs at the first allocation. Returns whether to use `malloc` after all, which is what memory checkers watch.
fn start() -> bool {
    // SAFETY: the handlers are sound at any fork, and `getenv` gives null or a string. `std::env` would allocate.
    unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork));
        let setting = libc::getenv(c"UDAPL_USE_MALLOC".as_ptr());
        !setting.is_null() && CStr::from_ptr(setting) == c"1"
    }
}

// SAFETY: a block's source follows from its layout and from a setting that never changes, so each goes back to where
// it came from, and each source honours the layout.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe {
            match Source::of(layout) {
                Source::Program => System.alloc(layout),
                Source::Mapping => Pages.alloc(layout.size()).0,
                Source::Arena => ARENA.with(|arena| arena.malloc(layout.size(), layout.align())),
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe {
            match Source::of(layout) {
                Source::Program => System.alloc_zeroed(layout),
                Source::Mapping => Pages.alloc(layout.size()).0,
                Source::Arena => ARENA.with(|arena| arena.calloc(layout.size(), layout.align())),
            }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            match Source::of(layout) {
                Source::Program => System.dealloc(block, layout),
                // This fails only at the limit on mappings, and the pages then stay.
                Source::Mapping => _ = Pages.free(block, layout.size()),
                Source::Arena => ARENA.with(|arena| arena.free(block, layout.size(), layout.align())),
            }
        }
    }
}

struct Pages;

// SAFETY: these are private anonymous mappings, and each range that is passed in is one that `alloc` gave out.
unsafe impl Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        // SAFETY: a new mapping at an address of the kernel's choice touches nothing.
        let mapped = unsafe { mmap_anonymous(null_mut(), size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
        (mapped.unwrap_or(null_mut()).cast(), size, 0)
    }

    fn remap(&self, start: *mut u8, old: usize, new: usize, can_move: bool) -> *mut u8 {
        let flags = if can_move { MremapFlags::MAYMOVE } else { MremapFlags::empty() };
        // SAFETY: the caller owns the range.
        unsafe { mremap(start.cast(), old, new, flags) }.unwrap_or(null_mut()).cast()
    }

    fn free_part(&self, start: *mut u8, old: usize, new: usize) -> bool {
        self.free(start.wrapping_add(new), old - new)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: the caller owns the range, and has done with it.
        unsafe { munmap(start.cast(), size) }.is_ok()
    }

    fn can_release_part(&self, _flags: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

struct Arena {
    /// It is glibc's, because ours allocate, and because a fork's handlers cannot pass a guard on.
    lock: UnsafeCell<libc::pthread_mutex_t>,
    /// The thread that holds the lock across a fork, so that the child gets a whole heap, or 0.
    forking: AtomicUsize,
    blocks: UnsafeCell<Dlmalloc<Pages>>,
}

// SAFETY: `blocks` is reached only by the thread that holds `lock`.
unsafe impl Sync for Arena {}

static ARENA: Arena = Arena {
    lock: UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    forking: AtomicUsize::new(0),
    blocks: UnsafeCell::new(Dlmalloc::new_with_allocator(Pages)),
};

impl Arena {
    fn with<T>(&'static self, action: impl FnOnce(&mut Dlmalloc<Pages>) -> T) -> T {
        // SAFETY: this thread holds the lock meanwhile, and no action allocates.
        unsafe {
            // The program's own fork handlers run between ours, and may call us.
            if self.forking.load(Relaxed) == libc::pthread_self() as usize {
                return action(&mut *self.blocks.get());
            }
            libc::pthread_mutex_lock(self.lock.get());
            let result = action(&mut *self.blocks.get());
            libc::pthread_mutex_unlock(self.lock.get());
            result
        }
    }
}

extern "C" fn before_fork() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe {
        libc::pthread_mutex_lock(ARENA.lock.get());
        ARENA.forking.store(libc::pthread_self() as usize, Relaxed);
    }
}

extern "C" fn after_fork() {
    ARENA.forking.store(0, Relaxed);
    // SAFETY: this thread, or the one that it is the child's copy of, locked it in `before_fork`.
    unsafe { libc::pthread_mutex_unlock(ARENA.lock.get()) };
}
