//! An endpoint's one lock, and the ways to it.
//!
//! The lock's memory is reused for other endpoints but never freed. So an event queue or a C handle can keep a plain
//! pointer to it, take the lock with no reference count, and check under it whose it is.

use std::any::Any;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::DataPath;
use crate::provider::fork::Inherited;
use crate::provider::{Qp, Rings, Sides};
use crate::sync::{self, Mutex, MutexGuard};

/// Each has cache lines of its own, so that threads with endpoints of their own share nothing. The second field
/// links those that are unused.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct PathLock(Mutex<DataPath>, AtomicPtr<PathLock>);

impl PathLock {
    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, DataPath> {
        self.0.lock()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, DataPath>> {
        self.0.try_lock()
    }
}

static UNUSED: Inherited<Option<&'static PathLock>> = Inherited::new(None);

/// Keeps a lock from being reused.
pub(crate) struct Lease(pub &'static PathLock);

impl Lease {
    pub fn new() -> Arc<Self> {
        let mut first = UNUSED.lock();
        let unused = *first;
        // SAFETY: a link is null or leads to another of these, which are never freed.
        *first = unused.and_then(|lock| unsafe { lock.1.load(Relaxed).as_ref() });
        drop(first);
        Arc::new(Self(unused.unwrap_or_else(|| Box::leak(Box::default()))))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let contents = std::mem::take(&mut *self.0.lock());
        drop(contents);
        if sync::REUSES_LOCKS {
            let mut first = UNUSED.lock();
            self.0
                .1
                .store(first.replace(self.0).map_or(ptr::null_mut(), |next| ptr::from_ref(next).cast_mut()), Relaxed);
        }
    }
}

/// How a provider's thread, or any code of its that the core has not called, reaches a [`Qp`] and its [`Rings`].
pub struct QpLock<T = ()> {
    lease: Arc<Lease>,
    epoch: u64,
    qp: PhantomData<fn() -> T>,
}

impl QpLock {
    pub(crate) fn new(lease: Arc<Lease>, epoch: u64) -> Self {
        Self { lease, epoch, qp: PhantomData }
    }

    /// Names the type of the [`Qp`] that [`Ia::create_ep`](crate::provider::Ia::create_ep) is about to return.
    pub fn of<T: Qp>(&self) -> QpLock<T> {
        QpLock { lease: self.lease.clone(), epoch: self.epoch, qp: PhantomData }
    }
}

impl<T: Qp> QpLock<T> {
    /// A lock for a queue pair of the provider's own, which belongs to no endpoint and has no work posted.
    pub fn standalone(qp: T) -> Self {
        let lease = Lease::new();
        lease.0.lock().qp = Box::new(qp);
        Self { lease, epoch: 0, qp: PhantomData }
    }

    /// Runs `action` under the endpoint's lock. It gives `None` until `create_ep` has returned, and once
    /// [`Ep::disconnect`](crate::provider::Ep::disconnect) has. Have [`Host::run`](crate::provider::Host::run) called afterwards, as for a sink.
    ///
    /// Do not call it from a method of a [`Qp`], nor under a lock that such a method takes.
    pub fn enter<R>(&self, action: impl FnOnce(&mut T, &mut Rings) -> R) -> Option<R> {
        self.run(&mut self.lease.0.lock(), action)
    }

    /// The same, but it also gives `None` if another thread has the lock.
    pub fn try_enter<R>(&self, action: impl FnOnce(&mut T, &mut Rings) -> R) -> Option<R> {
        self.run(&mut *self.lease.0.try_lock()?, action)
    }

    fn run<R>(&self, path: &mut DataPath, action: impl FnOnce(&mut T, &mut Rings) -> R) -> Option<R> {
        if path.rings.epoch != self.epoch {
            return None;
        }
        let result = action(find(&mut *path.qp)?, &mut path.rings);
        path.rings.settle(Sides::empty());
        Some(result)
    }
}

fn find<T: Qp>(qp: &mut dyn Qp) -> Option<&mut T> {
    if (qp as &dyn Any).is::<T>() { (qp as &mut dyn Any).downcast_mut() } else { find(qp.wrapped()?) }
}

impl<T> Clone for QpLock<T> {
    fn clone(&self) -> Self {
        Self { lease: self.lease.clone(), epoch: self.epoch, qp: PhantomData }
    }
}
