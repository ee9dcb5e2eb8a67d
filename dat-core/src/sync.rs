//! The primitives that posting, waiting and waking rest on, so that loom can stand in for them.

#[cfg(not(all(test, feature = "loom")))]
mod real {
    use std::time::Instant;

    pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
    pub(crate) use std::sync::atomic::AtomicBool;

    /// Whether a waiter polls for a while before it sleeps.
    pub(crate) const SPINS: bool = true;

    /// Returns when notified, at the deadline, or for no reason.
    pub(crate) fn sleep<'a, T>(
        condvar: &Condvar,
        mut guard: MutexGuard<'a, T>,
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, T> {
        match deadline {
            Some(deadline) => drop(condvar.wait_until(&mut guard, deadline)),
            None => condvar.wait(&mut guard),
        }
        guard
    }
}
#[cfg(not(all(test, feature = "loom")))]
pub(crate) use real::*;

#[cfg(all(test, feature = "loom"))]
mod modelled {
    use std::time::Instant;

    pub(crate) use loom::sync::{Condvar, MutexGuard};

    pub(crate) const SPINS: bool = false;

    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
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

    pub(crate) fn sleep<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>, _: Option<Instant>) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }
}
#[cfg(all(test, feature = "loom"))]
pub(crate) use modelled::*;
