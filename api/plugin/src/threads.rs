//! Keeps glibc from calling the program's allocator for our thread-local values while we hold a lock.
//!
//! A thread first needs some of them when it has to wait for a lock, and it may hold another by then.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

/// Has glibc allocate what it keeps for this library in the calling thread. Call it with no lock held.
///
/// That is the thread's block of values if the library came by `dlopen`, and room for the key of [`at_thread_exit`].
#[inline]
pub fn prepare() {
    struct Registered;
    impl Drop for Registered {
        fn drop(&mut self) {}
    }
    thread_local! {
        static PREPARED: Registered = const { Registered };
    }
    // It fails only in a thread that is ending, which has been prepared.
    let _ = PREPARED.try_with(|_| ());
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
