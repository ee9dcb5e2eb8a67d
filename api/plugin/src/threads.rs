//! Keeps glibc from calling the program's allocator for our thread-local values while we hold a lock.
//!
//! A thread first needs some of them when it has to wait for a lock, and it may hold another by then.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Some of the living threads that have been prepared. Reaching a thread-local value from a shared library takes a call.
static KNOWN: [AtomicUsize; 128] = [const { AtomicUsize::new(0) }; 128];

/// Threads' stacks lie whole pages apart.
#[inline(always)]
fn place_of(thread: usize) -> &'static AtomicUsize {
    &KNOWN[(thread >> 12) % KNOWN.len()]
}

/// Has glibc allocate what it keeps for this library in the calling thread. Call it with no lock held.
///
/// That is the thread's block of values if the library came by `dlopen`, and room for the key of [`at_thread_exit`].
#[inline(always)]
pub fn prepare() {
    let thread = locks::thread_id();
    if place_of(thread).load(Relaxed) != thread {
        prepare_unknown();
    }
}

#[cold]
#[inline(never)]
fn prepare_unknown() {
    /// A later thread may get this one's number.
    struct Registered;
    impl Drop for Registered {
        fn drop(&mut self) {
            let _ = place_of(locks::thread_id()).compare_exchange(locks::thread_id(), 0, Relaxed, Relaxed);
        }
    }
    thread_local! {
        static PREPARED: Registered = const { Registered };
    }
    extern "C" fn forget_all() {
        KNOWN.iter().for_each(|place| place.store(0, Relaxed));
    }
    static HAS_FORK_HANDLER: AtomicBool = AtomicBool::new(false);

    let place = place_of(locks::thread_id());
    // It fails only in a thread that is ending, which has been prepared.
    if PREPARED.try_with(|_| ()).is_ok() && place.load(Relaxed) == 0 {
        if !HAS_FORK_HANDLER.swap(true, Relaxed) {
            // SAFETY: the handler only stores to atomics, and stays mapped, as the library does once used.
            unsafe { libc::pthread_atfork(None, None, Some(forget_all)) };
        }
        place.store(locks::thread_id(), Relaxed);
    }
}

/// Ends a thread-local value.
pub type Destructor = unsafe extern "C" fn(*mut c_void);

struct Pending {
    destructor: Destructor,
    value: *mut c_void,
    earlier: *mut c_void,
}

/// Stands in for glibc's `__cxa_thread_atexit_impl`, which calls `calloc`. Returns 0 on success.
///
/// # Safety
/// `destructor` can be called with `value` when this thread ends.
pub unsafe fn at_thread_exit(destructor: Destructor, value: *mut c_void) -> c_int {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let create = || {
        let mut key = 0;
        // SAFETY: the key only ever holds lists of `Pending`, and `run` stays mapped, as the library does once used.
        (unsafe { libc::pthread_key_create(&mut key, Some(run)) } == 0).then_some(key)
    };
    let Some(key) = *KEY.get_or_init(create) else { return libc::EAGAIN };
    // SAFETY: the key is never deleted.
    unsafe {
        let pending = Box::new(Pending { destructor, value, earlier: libc::pthread_getspecific(key) });
        libc::pthread_setspecific(key, Box::into_raw(pending).cast())
    }
}

/// A destructor that registers another starts a new list, which glibc then passes here too.
unsafe extern "C" fn run(mut list: *mut c_void) {
    while !list.is_null() {
        // SAFETY: glibc has taken the list from the key, and the thread is ending.
        unsafe {
            let pending = Box::from_raw(list.cast::<Pending>());
            (pending.destructor)(pending.value);
            list = pending.earlier;
        }
    }
}
