//! The mutex of the data path, which is free for a thread that has it to itself.
//!
//! A locked instruction waits for the thread's earlier stores, so with an ordinary mutex each message would wait for the
//! last to reach its peer's cache. Here a thread that keeps taking a lock is given a seat at it, and then enters with
//! plain loads and stores: it marks its seat, and checks that the seat is still the favoured one. Any other thread takes
//! the mutex beneath, withdraws the favour, has the kernel run a barrier on every thread of the process, and waits for
//! the mark to go. So one of the two sees the other.

mod system;
#[cfg(test)]
mod tests;

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize, compiler_fence};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
pub(crate) use system::prepare;

/// The turns in a row that earn the favour. Each withdrawal quadruples them up to the second number, which keeps its
/// cost, a few microseconds, far below that of the turns.
const FIRST_PRICE: u32 = 64;
const HIGHEST_PRICE: u32 = 4096;
/// The threads that one lock can ever favour.
const MAX_SEATS: usize = 64;

/// One thread's place at one lock. Only that thread writes to it, even after it has lost the favour.
#[repr(align(64))]
struct Seat {
    /// `thread`, or `INSIDE` while that thread holds the lock by favour or is about to find out whether it may.
    mark: AtomicUsize,
    thread: usize,
}

/// No thread has this identity.
const INSIDE: usize = 0;
static NO_SEAT: Seat = Seat { mark: AtomicUsize::new(INSIDE), thread: INSIDE };

#[derive(Default)]
struct Ledger {
    seats: Vec<Arc<Seat>>,
    /// The thread that took the mutex last, and how many turns in a row have counted for it.
    latest: usize,
    streak: u32,
    price: u32,
}

/// Who may enter.
struct Door {
    /// `NO_SEAT`, or one of the ledger's. It changes only under the mutex.
    favoured: AtomicPtr<Seat>,
    mutex: Mutex<Ledger>,
}

/// A mutex that is never poisoned, and that can favour the thread that uses it most.
pub struct Lock<T> {
    door: Door,
    value: UnsafeCell<T>,
}

// SAFETY: one guard at a time gives access to the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Holds a [`Lock`].
pub struct LockGuard<'a, T> {
    lock: &'a Lock<T>,
    /// With none, it holds the mutex.
    seat: Option<&'a Seat>,
    _stays_on_its_thread: PhantomData<*mut T>,
}

impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Lock<T> {
    /// Makes one that favours nobody.
    pub fn new(value: T) -> Self {
        let ledger = Ledger { price: FIRST_PRICE, ..Ledger::default() };
        let door = Door { favoured: AtomicPtr::new(ptr::from_ref(&NO_SEAT).cast_mut()), mutex: Mutex::new(ledger) };
        Self { door, value: UnsafeCell::new(value) }
    }

    /// Takes it.
    #[inline]
    pub fn lock(&self) -> LockGuard<'_, T> {
        self.guard(self.door.enter_by_favour().or_else(|| self.door.enter(false)))
    }

    /// Takes it for a post or a poll, which counts towards the favour.
    #[inline(always)]
    pub fn lock_biased(&self) -> LockGuard<'_, T> {
        self.guard(match self.door.enter_by_favour() {
            Some(seat) => Some(seat),
            None => self.door.enter(true),
        })
    }

    /// Takes it unless another thread is seen to hold it.
    pub fn try_lock(&self) -> Option<LockGuard<'_, T>> {
        let mut ledger = self.door.mutex.try_lock()?;
        if self.door.favourite().is_some_and(|seat| seat.mark.load(Relaxed) == INSIDE) {
            return None;
        }
        self.door.withdraw_favour(&mut ledger);
        std::mem::forget(ledger);
        Some(self.guard(None))
    }

    #[inline(always)]
    fn guard<'a>(&'a self, seat: Option<&'a Seat>) -> LockGuard<'a, T> {
        LockGuard { lock: self, seat, _stays_on_its_thread: PhantomData }
    }
}

impl Door {
    #[inline(always)]
    fn seat(&self) -> &Seat {
        // SAFETY: it is the static seat or one of the ledger's, which are kept as long as the lock is.
        unsafe { &*self.favoured.load(Acquire) }
    }

    fn favourite(&self) -> Option<&Seat> {
        Some(self.seat()).filter(|seat| seat.thread != INSIDE)
    }

    #[inline(always)]
    fn enter_by_favour(&self) -> Option<&Seat> {
        let seat = self.seat();
        if seat.mark.load(Relaxed) != system::this_thread() {
            return None;
        }
        seat.mark.store(INSIDE, Relaxed);
        // The barrier in `withdraw_favour` makes a full fence of this.
        compiler_fence(SeqCst);
        if ptr::eq(self.seat(), seat) {
            return Some(seat);
        }
        seat.leave();
        None
    }

    /// Returns holding the mutex, or else a seat that has just been favoured. It is `extern "C"` so that callers need no
    /// code for unwinding from it.
    #[cold]
    #[inline(never)]
    extern "C" fn enter(&self, counts: bool) -> Option<&Seat> {
        let (mut ledger, thread) = (self.mutex.lock(), system::this_thread());
        self.withdraw_favour(&mut ledger);
        if std::mem::replace(&mut ledger.latest, thread) != thread {
            ledger.streak = 0;
        }
        ledger.streak += u32::from(counts);
        if ledger.streak >= ledger.price
            && let Some(seat) = ledger.seat_for(thread)
        {
            seat.mark.store(INSIDE, Relaxed);
            self.favoured.store(Arc::as_ptr(seat).cast_mut(), Release);
            return Some(self.seat());
        }
        std::mem::forget(ledger);
        None
    }

    /// Returns when no thread holds the lock by favour, and none can.
    fn withdraw_favour(&self, ledger: &mut Ledger) {
        let Some(seat) = self.favourite() else { return };
        self.favoured.store(ptr::from_ref(&NO_SEAT).cast_mut(), SeqCst);
        if seat.thread != system::this_thread() {
            ledger.price = (4 * ledger.price).min(HIGHEST_PRICE);
            system::fence_all_threads();
        }
        let start = Instant::now();
        while seat.mark.load(Acquire) == INSIDE {
            match start.elapsed() {
                waited if waited < Duration::from_micros(2) => std::hint::spin_loop(),
                waited if waited < Duration::from_micros(100) => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 4).min(Duration::from_millis(1))),
            }
        }
    }

    /// # Safety
    ///
    /// This thread holds the mutex, and has forgotten its guard.
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn leave(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.mutex.force_unlock() };
    }
}

impl Seat {
    #[inline(always)]
    fn leave(&self) {
        self.mark.store(self.thread, Release);
    }
}

impl Ledger {
    fn seat_for(&mut self, thread: usize) -> Option<&Arc<Seat>> {
        self.streak = 0;
        if !system::can_fence_all_threads() {
            return None;
        }
        if self.seats.len() < MAX_SEATS && self.seats.iter().all(|seat| seat.thread != thread) {
            self.seats.push(Arc::new(Seat { mark: AtomicUsize::new(thread), thread }));
        }
        self.seats.iter().find(|seat| seat.thread == thread)
    }
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.seat {
            Some(seat) => seat.leave(),
            // SAFETY: a guard with no seat stands for the mutex's own, on the thread that took it.
            None => unsafe { self.lock.door.leave() },
        }
    }
}

/// A [`Lock`] with a condition variable.
#[derive(Default)]
pub(crate) struct Monitor<T> {
    lock: Lock<T>,
    changed: Condvar,
}

impl<T> Monitor<T> {
    pub fn new(value: T) -> Self {
        Self { lock: Lock::new(value), changed: Condvar::new() }
    }

    /// Returns when woken, at the deadline, or for no reason.
    pub fn sleep<'a>(&'a self, guard: LockGuard<'a, T>, deadline: Option<Instant>) -> LockGuard<'a, T> {
        assert!(ptr::eq(guard.lock, &self.lock));
        let door = &self.lock.door;
        let mut ledger: MutexGuard<'_, Ledger> = if guard.seat.is_some() {
            // Only the mutex can be slept on, and the caller must look again once it has that.
            drop(guard);
            door.mutex.lock()
        } else {
            std::mem::forget(guard);
            // SAFETY: the forgotten guard stood for the mutex's own.
            let mut ledger = unsafe { door.mutex.make_guard_unchecked() };
            match deadline {
                Some(deadline) => drop(self.changed.wait_until(&mut ledger, deadline)),
                None => self.changed.wait(&mut ledger),
            }
            ledger
        };
        door.withdraw_favour(&mut ledger);
        std::mem::forget(ledger);
        self.lock.guard(None)
    }

    pub fn wake_one(&self) {
        self.changed.notify_one();
    }

    pub fn wake_all(&self) {
        self.changed.notify_all();
    }
}

impl<T> Deref for Monitor<T> {
    type Target = Lock<T>;

    #[inline(always)]
    fn deref(&self) -> &Lock<T> {
        &self.lock
    }
}
