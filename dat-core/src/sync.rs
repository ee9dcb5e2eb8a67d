//! The primitives that posting, waiting and waking rest on, so that loom can stand in for them.

#[cfg(not(all(test, feature = "loom")))]
mod real {
    pub(crate) use std::sync::atomic::AtomicBool;

    use std::time::Instant;

    use locks::Condvar;
    pub(crate) use locks::{Mutex, MutexGuard};

    /// Whether a waiter polls for a while before it sleeps.
    pub(crate) const SPINS: bool = true;

    /// Whether an endpoint's lock may go to a later endpoint.
    pub(crate) const REUSES_LOCKS: bool = true;

    /// A mutex with a condition variable.
    #[derive(Default)]
    pub(crate) struct Monitor<T>(Mutex<T>, Condvar);

    impl<T> Monitor<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(Mutex::new(value), Condvar::new())
        }

        #[inline(always)]
        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock()
        }

        /// Returns when woken, or at the deadline.
        pub(crate) fn sleep<'a>(
            &'a self,
            mut guard: MutexGuard<'a, T>,
            deadline: Option<Instant>,
        ) -> MutexGuard<'a, T> {
            match deadline {
                Some(deadline) => {
                    self.1.wait_until(&mut guard, deadline);
                }
                None => self.1.wait(&mut guard),
            }
            guard
        }

        pub(crate) fn wake_one(&self) {
            self.1.notify_one();
        }

        pub(crate) fn wake_all(&self) {
            self.1.notify_all();
        }
    }
}
#[cfg(not(all(test, feature = "loom")))]
pub(crate) use real::*;

#[cfg(all(test, feature = "loom"))]
mod modelled {
    use std::time::Instant;

    use loom::sync::Condvar;
    pub(crate) use loom::sync::MutexGuard;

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

    #[derive(Default)]
    pub(crate) struct Monitor<T>(Mutex<T>, Condvar);

    impl<T> Monitor<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(Mutex::new(value), Condvar::new())
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock()
        }

        pub(crate) fn sleep<'a>(&'a self, guard: MutexGuard<'a, T>, _: Option<Instant>) -> MutexGuard<'a, T> {
            self.1.wait(guard).unwrap()
        }

        pub(crate) fn wake_one(&self) {
            self.1.notify_one();
        }

        pub(crate) fn wake_all(&self) {
            self.1.notify_all();
        }
    }
}
#[cfg(all(test, feature = "loom"))]
pub(crate) use modelled::*;
