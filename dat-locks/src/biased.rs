//! A mutex that costs no locked instruction while one thread alone uses it.
//!
//! A locked instruction takes as long as a hundred others, and a message passes several locks. So a thread that has had a
//! lock to itself for a while is given a *bias*: it then marks the lock as held with a plain store, and looks whether the
//! bias still stands. Another thread revokes the bias, and then looks for that mark. Each needs a fence between its two
//! steps, and the revoking thread makes both, with `membarrier`.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use lock_api::RawMutex as _;
use rustix::thread::{MembarrierCommand, futex, membarrier};

use crate::{RawMutex, thread_id};

/// The clock is read once in so many uses by one thread.
const USES_PER_LOOK: u32 = 128;
/// How long a thread must have had the lock to itself. Revoking takes a few microseconds.
const SHORTEST_PROBATION: Duration = Duration::from_micros(50);
/// A bias that is revoked sooner than this doubles that time, so threads that take turns soon stop paying for it.
const WORTHWHILE_BIAS: Duration = Duration::from_millis(5);

static MAY_BIAS: AtomicBool = AtomicBool::new(false);

/// Lets [`BiasedMutex`]es be biased from now on, if the kernel allows it. The first call in a process that has other
/// threads waits some milliseconds for the kernel.
pub fn allow_bias() {
    if !MAY_BIAS.load(Relaxed) && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() {
        MAY_BIAS.store(true, Relaxed);
    }
}

/// Has every thread of the process pass a full fence.
fn fence_all_threads() {
    let fence = || membarrier(MembarrierCommand::PrivateExpedited);
    // Not every kernel lets a forked child inherit the registration.
    if let Err(error) =
        fence().or_else(|_| membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| fence()))
    {
        eprintln!(
            "udapl: membarrier has been forbidden since the first adapter was opened, and its locks need it: {error}"
        );
        std::process::abort();
    }
}

/// One thread's way into one lock. It is never given to another thread, since its own may be about to write to it however
/// long ago it was revoked.
#[repr(align(64))]
struct Bias {
    thread: usize,
    /// The same, or [`HELD`] while that thread holds the lock by this.
    mark: AtomicUsize,
    is_revoked: AtomicBool,
}

const HELD: usize = 0;
/// A lock that is not biased has a revoked bias to this, so that every unlock takes the same first steps.
const NO_THREAD: usize = 1;

impl Bias {
    /// A revoked one, as a leaked box.
    fn new(thread: usize) -> *mut Self {
        Box::into_raw(Box::new(Self { thread, mark: thread.into(), is_revoked: true.into() }))
    }

    fn is_none(&self) -> bool {
        self.thread == NO_THREAD
    }
}

/// What the ordinary mutex covers.
struct History {
    /// The last thread to use the lock, its uses in a row, and when they were first timed or won it the bias.
    thread: usize,
    uses: u32,
    since: Option<Instant>,
    probation: Duration,
    /// All that it has made, each a leaked box. The first is to [`NO_THREAD`].
    biases: Vec<*mut Bias>,
    /// How many of them have been put to use. One is made ahead, so that a lock with one user never allocates.
    used: usize,
}

#[repr(C)]
struct Lock {
    /// Changed only under the ordinary mutex, while no thread holds the lock by it.
    bias: AtomicPtr<Bias>,
    ordinary: RawMutex,
    /// Counts the releases of revoked biases, for the revoking thread to sleep on.
    releases: AtomicU32,
    history: UnsafeCell<History>,
}

/// A mutex for data that one thread usually has to itself. A panic does not poison it.
#[repr(C)]
pub struct BiasedMutex<T> {
    lock: Lock,
    value: UnsafeCell<T>,
}

// SAFETY: the lock owns its biases, which belong to no thread, and lends the value to one thread at a time.
unsafe impl<T: Send> Send for BiasedMutex<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

/// A [`BiasedMutex`] that is held.
#[must_use]
pub struct BiasedGuard<'a, T> {
    mutex: &'a BiasedMutex<T>,
    /// Only the thread that has a bias may write to it.
    stays_on_thread: PhantomData<*mut T>,
}

impl Lock {
    #[inline(always)]
    fn bias(&self) -> &Bias {
        // SAFETY: it is one of the history's, which last as long as the lock.
        unsafe { &*self.bias.load(Acquire) }
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> bool {
        let bias = self.bias();
        if bias.mark.load(Relaxed) != thread_id() {
            return false;
        }
        bias.mark.store(HELD, Relaxed);
        compiler_fence(SeqCst);
        if bias.is_revoked.load(Acquire) {
            self.back_out(bias);
            return false;
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn back_out(&self, bias: &Bias) {
        self.leave(bias);
    }

    #[inline(always)]
    fn leave(&self, bias: &Bias) {
        bias.mark.store(bias.thread, Release);
        compiler_fence(SeqCst);
        if bias.is_revoked.load(Relaxed) {
            self.leave_revoked(bias);
        }
    }

    #[cold]
    #[inline(never)]
    fn leave_revoked(&self, bias: &Bias) {
        if bias.is_none() {
            // SAFETY: a lock with no bias is held by the ordinary mutex.
            return unsafe { self.ordinary.unlock() };
        }
        self.releases.fetch_add(1, Release);
        // It fails only for a bad address.
        let _ = futex::wake(&self.releases, futex::Flags::PRIVATE, 1);
    }

    #[cold]
    #[inline(never)]
    fn enter_slowly(&self) {
        self.ordinary.lock();
        while let Some(seen) = self.revoke() {
            // It returns at once if the holder has left meanwhile.
            let _ = futex::wait(&self.releases, futex::Flags::PRIVATE, seen, None);
        }
        self.count_use();
    }

    #[cold]
    #[inline(never)]
    fn try_enter_slowly(&self) -> bool {
        if self.bias().mark.load(Relaxed) == HELD || !self.ordinary.try_lock() {
            return false;
        }
        if self.revoke().is_some() {
            // SAFETY: it was locked just above.
            unsafe { self.ordinary.unlock() };
            return false;
        }
        self.count_use();
        true
    }

    /// Ends the bias, if there is one. While its thread still holds the lock, this gives the count of releases to sleep
    /// on. The caller holds the ordinary mutex.
    #[inline(always)]
    fn revoke(&self) -> Option<u32> {
        let bias = self.bias();
        if bias.is_none() {
            return None;
        }
        // SAFETY: the caller holds the ordinary mutex.
        let History { since, probation, biases, .. } = unsafe { &mut *self.history.get() };
        if !bias.is_revoked.swap(true, SeqCst) {
            fence_all_threads();
            let was_worthwhile = since.take().is_some_and(|since| since.elapsed() >= WORTHWHILE_BIAS);
            *probation = if was_worthwhile { SHORTEST_PROBATION } else { (2 * *probation).min(2 * WORTHWHILE_BIAS) };
        }
        let seen = self.releases.load(Acquire);
        if bias.mark.load(Acquire) == HELD {
            return Some(seen);
        }
        self.bias.store(biases[0], Release);
        None
    }

    /// Follows the taking of the ordinary mutex, which it may exchange for a bias.
    #[inline(always)]
    fn count_use(&self) {
        // SAFETY: the caller holds the ordinary mutex.
        let (history, thread) = (unsafe { &mut *self.history.get() }, thread_id());
        if history.thread != thread {
            (history.thread, history.uses, history.since) = (thread, 0, None);
        }
        history.uses = history.uses.wrapping_add(1);
        let Some(made) = history.uses.is_multiple_of(USES_PER_LOOK).then(|| history.earned_bias()).flatten() else {
            return;
        };
        // SAFETY: the history's biases last as long as the lock.
        let bias = unsafe { &*made };
        bias.mark.store(HELD, Relaxed);
        bias.is_revoked.store(false, Relaxed);
        self.bias.store(made, Release);
        // SAFETY: the caller has locked it, and holds the lock by the bias from here on.
        unsafe { self.ordinary.unlock() };
    }
}

impl History {
    /// The bias of the thread that has been using the lock, if it has done so for long enough.
    #[inline(never)]
    fn earned_bias(&mut self) -> Option<*mut Bias> {
        let now = MAY_BIAS.load(Relaxed).then(Instant::now)?;
        if now - *self.since.get_or_insert(now) < self.probation {
            return None;
        }
        self.since = Some(now);
        // SAFETY: these last as long as the history.
        let known = self.biases.iter().copied().find(|bias| unsafe { (**bias).thread } == self.thread);
        Some(known.unwrap_or_else(|| {
            if self.used == self.biases.len() {
                self.biases.push(Bias::new(NO_THREAD));
            }
            let unused = self.biases[self.used];
            self.used += 1;
            // SAFETY: no other thread has seen it.
            unsafe { (*unused).thread = self.thread };
            unused
        }))
    }
}

impl Drop for History {
    fn drop(&mut self) {
        // SAFETY: each is a leaked box, and no thread is using the lock.
        self.biases.iter().for_each(|bias| drop(unsafe { Box::from_raw(*bias) }));
    }
}

impl<T> BiasedMutex<T> {
    /// One that is unlocked.
    pub fn new(value: T) -> Self {
        let none = Bias::new(NO_THREAD);
        let history = History {
            thread: 0,
            uses: 0,
            since: None,
            probation: SHORTEST_PROBATION,
            biases: vec![none, Bias::new(NO_THREAD)],
            used: 1,
        };
        let lock = Lock {
            bias: AtomicPtr::new(none),
            ordinary: RawMutex::INIT,
            releases: AtomicU32::new(0),
            history: history.into(),
        };
        Self { lock, value: value.into() }
    }

    /// Waits for its turn.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        if !self.lock.enter_by_bias() {
            self.lock.enter_slowly();
        }
        self.guard()
    }

    /// Gives `None` if it is held, by this thread too.
    #[inline]
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        (self.lock.enter_by_bias() || self.lock.try_enter_slowly()).then(|| self.guard())
    }

    #[inline(always)]
    fn guard(&self) -> BiasedGuard<'_, T> {
        BiasedGuard { mutex: self, stays_on_thread: PhantomData }
    }
}

impl<T: Default> Default for BiasedMutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.mutex.lock.leave(self.mutex.lock.bias());
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    /// Takes the lock until this thread holds it by a bias, however often that has been revoked.
    fn lock_by_bias<T>(mutex: &BiasedMutex<T>) -> BiasedGuard<'_, T> {
        allow_bias();
        assert!(MAY_BIAS.load(Relaxed), "the kernel refuses membarrier");
        loop {
            let guard = mutex.lock();
            if !mutex.lock.bias().is_none() {
                return guard;
            }
            // SAFETY: the guard holds the ordinary mutex.
            unsafe { (*mutex.lock.history.get()).probation = Duration::ZERO };
        }
    }

    #[test]
    fn a_lock_that_is_held_by_a_bias_is_held_for_every_thread() {
        let mutex = BiasedMutex::new(0);
        let mut guard = lock_by_bias(&mutex);
        assert!(mutex.try_lock().is_none());
        thread::scope(|scope| {
            assert!(scope.spawn(|| mutex.try_lock().is_none()).join().unwrap());
            let waiter = scope.spawn(|| *mutex.lock());
            while !mutex.lock.bias().is_revoked.load(Relaxed) {
                thread::yield_now();
            }
            *guard = 7;
            drop(guard);
            assert_eq!(waiter.join().unwrap(), 7);
        });
    }

    #[test]
    fn threads_that_keep_taking_the_bias_from_each_other_lose_no_update() {
        const THREADS: u64 = 3;
        const BIASES: u64 = 300;
        const USES: u64 = 3000;
        let mutex = BiasedMutex::new(0u64);
        let add = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(|| {
                    for _ in 0..BIASES {
                        add(&mut lock_by_bias(&mutex));
                        (1..USES).for_each(|_| add(&mut mutex.try_lock().unwrap_or_else(|| mutex.lock())));
                    }
                });
            }
        });
        assert_eq!(*mutex.lock(), THREADS * BIASES * USES);
        // SAFETY: no other thread is left.
        assert!(unsafe { (*mutex.lock.history.get()).biases.len() } <= 1 + THREADS as usize);
    }
}
