//! An endpoint's one lock, and a provider's way to it.

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use super::DataPath;
use crate::lease::{Lease, Reusable, Unused};
use crate::provider::{Qp, Rings, Sides};

pub(crate) type PathLock = Reusable<DataPath>;

pub(super) fn lease() -> Arc<Lease<DataPath>> {
    static UNUSED: Unused<DataPath> = Unused::new(None);
    Arc::new(Lease::new(&UNUSED))
}

/// How a provider's thread, or any code of its that the core has not called, reaches a [`Qp`] and its [`Rings`].
pub struct QpLock<T = ()> {
    lease: Arc<Lease<DataPath>>,
    epoch: u64,
    qp: PhantomData<fn() -> T>,
}

impl QpLock {
    pub(crate) fn new(lease: Arc<Lease<DataPath>>, epoch: u64) -> Self {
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
        let lease = lease();
        lease.lock.lock().qp = Box::new(qp);
        Self { lease, epoch: 0, qp: PhantomData }
    }

    /// Runs `action` under the endpoint's lock. It gives `None` until `create_ep` has returned, and once
    /// [`Ep::disconnect`](crate::provider::Ep::disconnect) has. Have [`Host::run`](crate::provider::Host::run) called afterwards, as for a sink.
    ///
    /// Do not call it from a method of a [`Qp`], nor under a lock that such a method takes.
    pub fn enter<R>(&self, action: impl FnOnce(&mut T, &mut Rings) -> R) -> Option<R> {
        self.run(&mut self.lease.lock.lock(), action)
    }

    /// The same, but it also gives `None` if another thread has the lock.
    pub fn try_enter<R>(&self, action: impl FnOnce(&mut T, &mut Rings) -> R) -> Option<R> {
        self.run(&mut *self.lease.lock.try_lock()?, action)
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
