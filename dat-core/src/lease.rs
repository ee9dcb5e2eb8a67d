//! The locks of endpoints and event queues, whose memory is reused but never freed.
//!
//! So an event queue or a C handle can keep a plain pointer to one, take it with no reference count, and check under it
//! whose it is.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::provider::fork::Inherited;
use crate::sync::{self, BiasedMutex};

/// Each has cache lines of its own, so that threads with objects of their own share nothing.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Reusable<T> {
    mutex: BiasedMutex<T>,
    next_unused: AtomicPtr<Self>,
}

impl<T> std::ops::Deref for Reusable<T> {
    type Target = BiasedMutex<T>;

    #[inline(always)]
    fn deref(&self) -> &BiasedMutex<T> {
        &self.mutex
    }
}

/// The first of the locks of one type that nothing leases.
pub(crate) type Unused<T> = Inherited<Option<&'static Reusable<T>>>;

/// Keeps a lock from being reused. Its value begins as the default.
pub(crate) struct Lease<T: Default + 'static> {
    pub lock: &'static Reusable<T>,
    unused: &'static Unused<T>,
}

impl<T: Default> Lease<T> {
    pub fn new(unused: &'static Unused<T>) -> Self {
        let mut first = unused.lock();
        let lock = *first;
        // SAFETY: a link is null or leads to another of these, which are never freed.
        *first = lock.and_then(|lock| unsafe { lock.next_unused.load(Relaxed).as_ref() });
        drop(first);
        Self { lock: lock.unwrap_or_else(|| Box::leak(Box::default())), unused }
    }
}

impl<T: Default> Drop for Lease<T> {
    fn drop(&mut self) {
        let contents = std::mem::take(&mut *self.lock.lock());
        drop(contents);
        if sync::REUSES_LOCKS {
            let mut first = self.unused.lock();
            let next = first.replace(self.lock).map_or(ptr::null(), ptr::from_ref);
            self.lock.next_unused.store(next.cast_mut(), Relaxed);
        }
    }
}
