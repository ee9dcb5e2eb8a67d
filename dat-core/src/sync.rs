//! The primitives that posting, waiting and waking rest on, so that loom can stand in for them.

use std::time::Instant;

/// A condition variable for a [`BiasedMutex`].
#[derive(Default)]
pub(crate) struct Sleepers(Mutex<()>, Condvar);

impl Sleepers {
    /// Releases the lock, and returns when woken, at the deadline, or for no reason.
    pub fn sleep<T>(&self, guard: BiasedGuard<'_, T>, deadline: Option<Instant>) {
        // A waker takes this too, so it cannot come between the release and the sleep.
        let entering = self.0.lock();
        drop(guard);
        wait(&self.1, entering, deadline);
    }

    pub fn wake(&self, all: bool) {
        drop(self.0.lock());
        if all {
            self.1.notify_all();
        } else {
            self.1.notify_one();
        }
    }
}

#[cfg(not(all(test, feature = "loom")))]
mod real {
    pub(crate) use std::sync::atomic::AtomicBool;

    use std::time::Instant;

    pub(crate) use locks::{BiasedGuard, BiasedMutex, Condvar, Mutex};

    /// Whether a waiter polls for a while before it sleeps.
    pub(crate) const SPINS: bool = true;

    /// Whether an object's lock may go to a later object.
    pub(crate) const REUSES_LOCKS: bool = true;

    pub(super) fn wait(condition: &Condvar, mut guard: locks::MutexGuard<'_, ()>, deadline: Option<Instant>) {
        match deadline {
            Some(deadline) => {
                condition.wait_until(&mut guard, deadline);
            }
            None => condition.wait(&mut guard),
        }
    }
}
#[cfg(not(all(test, feature = "loom")))]
pub(crate) use real::*;

#[cfg(all(test, feature = "loom"))]
mod modelled {
    use std::time::Instant;

    pub(crate) use Mutex as BiasedMutex;
    use loom::sync::MutexGuard;
    pub(crate) use loom::sync::{Condvar, MutexGuard as BiasedGuard};

    pub(crate) const SPINS: bool = false;
    pub(crate) const REUSES_LOCKS: bool = false;

    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            self.0.try_lock().ok()
        }
    }

    /// loom treats `SeqCst` loads and stores as merely acquire and release. A lock gives them their one total order.
    #[derive(Default)]
    pub(crate) struct AtomicBool(Mutex<bool>);

    impl AtomicBool {
        pub(crate) fn load(&self, _: std::sync::atomic::Ordering) -> bool {
            *self.0.lock()
        }

        pub(crate) fn store(&self, value: bool, _: std::sync::atomic::Ordering) {
            *self.0.lock() = value;
        }

        pub(crate) fn swap(&self, value: bool, _: std::sync::atomic::Ordering) -> bool {
            std::mem::replace(&mut self.0.lock(), value)
        }
    }

    pub(super) fn wait(condition: &Condvar, guard: MutexGuard<'_, ()>, _: Option<Instant>) {
        drop(condition.wait(guard));
    }
}
#[cfg(all(test, feature = "loom"))]
pub(crate) use modelled::*;
