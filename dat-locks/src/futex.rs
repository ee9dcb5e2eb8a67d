//! The locks on Linux.

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub use rustix_futex_sync::RwLock;

/// A mutex that a panic does not poison.
pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;
/// A [`Mutex`] that is held.
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;
/// A [`MutexGuard`] for a part of the value.
pub type MappedMutexGuard<'a, T> = lock_api::MappedMutexGuard<'a, RawMutex, T>;
/// A mutex that its holder can lock again.
pub type ReentrantMutex<T> = lock_api::ReentrantMutex<RawMutex, ThreadId, T>;
/// A [`ReentrantMutex`] that is held.
pub type ReentrantMutexGuard<'a, T> = lock_api::ReentrantMutexGuard<'a, RawMutex, ThreadId, T>;

const SPINS: u32 = 3;
const YIELDS: u32 = 7;

/// A futex that is tried for a few microseconds before a sleep, which would cost both threads a system call.
pub struct RawMutex(rustix_futex_sync::RawMutex);

impl RawMutex {
    #[cold]
    fn lock_contended(&self) {
        use lock_api::RawMutex as _;
        for attempt in 0..SPINS + YIELDS {
            if attempt < SPINS {
                (0..2 << attempt).for_each(|_| std::hint::spin_loop());
            } else {
                std::thread::yield_now();
            }
            if self.0.try_lock() {
                return;
            }
        }
        self.0.lock();
    }
}

// SAFETY: it is held exactly while the inner mutex is.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(lock_api::RawMutex::INIT);

    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.0.try_lock() {
            self.lock_contended();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.try_lock()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.0.unlock() }
    }
}

/// An aligned address that no other living thread of the process has. It needs no call, even in a shared library.
#[inline(always)]
pub fn thread_id() -> usize {
    let pointer: usize;
    // SAFETY: this only reads the thread pointer, which the ABI keeps there.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            unsafe extern "C" {
                fn pthread_self() -> usize;
            }
            pointer = pthread_self();
        }
    }
    pointer
}

/// Tells threads apart, by [`thread_id`].
pub struct ThreadId;

// SAFETY: no two living threads have the same number.
unsafe impl lock_api::GetThreadId for ThreadId {
    const INIT: Self = Self;

    fn nonzero_thread_id(&self) -> NonZeroUsize {
        NonZeroUsize::new(thread_id()).expect("a thread pointer is not null")
    }
}

/// A condition variable, whose waits may end for no reason. Notifying it costs no system call while nothing waits.
pub struct Condvar {
    raw: rustix_futex_sync::RawCondvar,
    /// It rises under the mutex, so whoever has since changed the condition sees that.
    sleepers: AtomicU32,
}

impl Condvar {
    /// One that nothing waits for.
    pub const fn new() -> Self {
        Self { raw: rustix_futex_sync::RawCondvar::new(), sleepers: AtomicU32::new(0) }
    }

    /// Sleeps with the mutex unlocked.
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.sleep(guard, None);
    }

    /// The same, until a deadline at most.
    pub fn wait_until<T>(&self, guard: &mut MutexGuard<'_, T>, deadline: Instant) {
        self.sleep(guard, Some(deadline.saturating_duration_since(Instant::now())));
    }

    fn sleep<T>(&self, guard: &mut MutexGuard<'_, T>, timeout: Option<Duration>) {
        self.sleepers.fetch_add(1, Relaxed);
        // SAFETY: the guard holds the mutex, and is borrowed until the wait has locked it again.
        unsafe {
            let mutex = &MutexGuard::mutex(guard).raw().0;
            match timeout {
                Some(timeout) => _ = self.raw.wait_timeout(mutex, timeout),
                None => self.raw.wait(mutex),
            }
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }

    /// Wakes a thread that waits, if any does.
    #[inline]
    pub fn notify_one(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.raw.notify_one();
        }
    }

    /// Wakes all the threads that wait.
    #[inline]
    pub fn notify_all(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.raw.notify_all();
        }
    }
}

impl Default for Condvar {
    fn default() -> Self {
        Self::new()
    }
}
