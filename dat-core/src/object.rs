//! Identity and lifetime, which every kind of object shares.
//!
//! An object ends once: when its last [`Handle`] and [`Hold`] have gone, when it is freed, or when its adapter closes.
//! The `Arc` beneath only keeps its memory, so a provider's thread never decides when an object ends.
//!
//! An object whose access to memory cannot be revoked does not end. If nothing uses it any more, its adapter keeps it,
//! with all that it holds, and tries again when that stands in the way of a `free` or a `close`.

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use locks::Mutex;

use crate::adapter::AdapterCore;
use crate::{Counters, Error, Result};

/// Names an object. No two objects in a process ever share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(u64);

impl ObjectId {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// How an event names an object, which may be gone by the time that the event is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Origin {
    /// The object's identity.
    pub id: ObjectId,
    /// The value last given to the object's `set_context`.
    pub context: u64,
}

/// The kinds of object, in the order in which closing an adapter ends them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is the type of that name")]
pub enum ObjectKind {
    Listener,
    ConnRequest,
    Endpoint,
    Window,
    SharedRecvQueue,
    Region,
    Zone,
    EventQueue,
    Notifier,
    Adapter,
}

impl fmt::Display for ObjectKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Listener => "listener",
            Self::ConnRequest => "connection request",
            Self::Endpoint => "endpoint",
            Self::Window => "window",
            Self::SharedRecvQueue => "shared receive queue",
            Self::Region => "region",
            Self::Zone => "zone",
            Self::EventQueue => "event queue",
            Self::Notifier => "notifier",
            Self::Adapter => "adapter",
        })
    }
}

/// Set in `holders` once the object has ended, and while it is being revoked.
const ENDED: usize = 1 << (usize::BITS - 1);

pub(crate) struct Header {
    pub id: ObjectId,
    pub kind: ObjectKind,
    pub adapter: Arc<AdapterCore>,
    pub context: AtomicU64,
    /// Handles and holds.
    users: AtomicUsize,
    /// Holds alone.
    holders: AtomicUsize,
    /// Held across each call that revokes it, which may wait for a peer. Nothing takes it under a queue's lock.
    pub revoking: Mutex<()>,
}

impl Header {
    pub fn new(kind: ObjectKind, adapter: &Arc<AdapterCore>) -> Self {
        let (context, users, holders, revoking) = Default::default();
        Self { id: ObjectId::next(), kind, adapter: adapter.clone(), context, users, holders, revoking }
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        Origin { id: self.id, context: self.context.load(Ordering::Relaxed) }
    }

    pub fn freed(&self) -> Error {
        Error::Freed(self.kind)
    }

    pub fn check_live(&self) -> Result<()> {
        if self.holders.load(Ordering::Acquire) & ENDED == 0 { Ok(()) } else { Err(self.freed()) }
    }

    pub fn is_held(&self) -> bool {
        self.holders.load(Ordering::Acquire) & !ENDED != 0
    }

    /// Whether one handle is all that refers to the object.
    pub fn has_one_user(&self) -> bool {
        self.users.load(Ordering::Acquire) == 1
    }

    pub fn check_adapter(&self, adapter: &Arc<AdapterCore>) -> Result<()> {
        if Arc::ptr_eq(&self.adapter, adapter) { Ok(()) } else { Err(Error::Foreign(self.kind)) }
    }
}

pub(crate) trait Object: Send + Sync + 'static {
    fn header(&self) -> &Header;

    /// Ends the access to memory that the device and peers have through it. If that fails, the object must stay
    /// usable, since this is called again.
    fn revoke(&self) -> Result<()> {
        Ok(())
    }

    /// Gives up whatever [`revoke`](Self::revoke) left of the provider's resources and the holds on other objects. It
    /// runs once, and may drop events and handles, so the caller holds no queue's or endpoint's lock.
    fn destroy(&self) {}

    fn counters(&self) -> Counters {
        Counters::default()
    }

    /// The device failed this object.
    fn device_fault(&self, _cause: String) {}

    /// The link went down or the device was removed.
    fn adapter_failed(&self, _cause: &str) {}
}

/// Ends an object whatever holds it, unless it has ended already.
pub(crate) fn end(object: &dyn Object) -> Result<()> {
    end_if(object, |holders| Ok(holders.fetch_or(ENDED, Ordering::AcqRel) & ENDED == 0))
}

/// Ends an object for a caller that cannot report a failure, and leaves it to the adapter if that fails.
pub(crate) fn end_or_abandon(object: &dyn Object) {
    let header = object.header();
    if let Err(error) = end(object) {
        log::error!("keeping a {} and its memory, since it cannot be revoked yet: {error}", header.kind);
        header.adapter.abandon(header);
    }
}

/// Ends an object if `claim` sets [`ENDED`]. Whoever finds that set knows that the object has been revoked.
fn end_if(object: &dyn Object, claim: impl FnOnce(&AtomicUsize) -> Result<bool>) -> Result<()> {
    let header = object.header();
    let revoking = header.revoking.lock();
    if !claim(&header.holders)? {
        return Ok(());
    }
    if let Err(error) = object.revoke() {
        header.holders.fetch_and(!ENDED, Ordering::AcqRel);
        return Err(error);
    }
    drop(revoking);
    object.destroy();
    header.adapter.disown(header, &object.counters());
    Ok(())
}

/// Counts a user out, and returns whether the object must now end.
fn release<T: Object>(object: &Arc<T>) -> bool {
    if object.header().users.fetch_sub(1, Ordering::AcqRel) != 1 {
        return false;
    }
    if object.header().adapter.inherited() {
        // Tearing down in a forked child would end the parent's connections.
        std::mem::forget(object.clone());
        return false;
    }
    true
}

/// A consumer's reference. It keeps the object and its adapter open.
pub(crate) struct Handle<T: Object>(Arc<T>);

impl<T: Object> Handle<T> {
    pub fn new(object: Arc<T>) -> Self {
        object.header().users.fetch_add(1, Ordering::Relaxed);
        object.header().adapter.retain();
        Self(object)
    }

    /// The first handle to an object, which closing the adapter will end.
    pub fn adopt(object: Arc<T>) -> Result<Self> {
        let handle = Self::new(object);
        handle.header().adapter.adopt(handle.header(), Arc::downgrade(&handle.0) as Weak<dyn Object>)?;
        Ok(handle)
    }

    /// A handle to an object that has not ended.
    pub fn revive(object: &Weak<T>) -> Option<Self> {
        let object = object.upgrade()?;
        let header = object.header();
        header.check_live().ok()?;
        header
            .users
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, |users| (users > 0).then_some(users + 1))
            .ok()?;
        header.adapter.retain();
        Some(Self(object))
    }

    pub fn hold(&self) -> Result<Hold<T>> {
        let header = self.header();
        header.users.fetch_add(1, Ordering::Relaxed);
        header.holders.fetch_add(1, Ordering::AcqRel);
        let hold = Hold(self.0.clone());
        header.check_live().map(|()| hold)
    }

    /// Ends the object now, unless something holds it.
    pub fn free(&self) -> Result<()> {
        let header = self.header();
        if header.adapter.inherited() {
            return Ok(());
        }
        if header.is_held() {
            // What holds it may be an object that nobody can free. A failure leaves it in use, which is reported below.
            let _ = header.adapter.end_abandoned();
        }
        let claim =
            |holders: &AtomicUsize| match holders.compare_exchange(0, ENDED, Ordering::AcqRel, Ordering::Acquire) {
                Ok(_) => Ok(true),
                Err(holders) if holders & ENDED == 0 => Err(Error::InUse(header.kind)),
                Err(_) => Err(header.freed()),
            };
        header.adapter.settled(end_if(&*self.0, claim))
    }
}

impl<T: Object> Clone for Handle<T> {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl<T: Object> Drop for Handle<T> {
    fn drop(&mut self) {
        if release(&self.0) {
            end_or_abandon(&*self.0);
            self.header().adapter.dispatch();
        }
        self.header().adapter.release();
    }
}

impl<T: Object> Deref for Handle<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

/// One object's use of another, which cannot be freed meanwhile. It does not keep the adapter open: buffers lie in
/// the adapter's own async queue after an overflow, and would then keep it open for ever.
pub(crate) struct Hold<T: Object>(Arc<T>);

impl<T: Object> Hold<T> {
    pub fn handle(&self) -> Handle<T> {
        Handle::new(self.0.clone())
    }

    /// Lets go, and ends the object if nothing else holds it, whatever handles remain.
    pub fn free_if_last(self) {
        let object = self.0.clone();
        drop(self);
        if object.header().holders.load(Ordering::Acquire) == 0 {
            end_or_abandon(&*object);
            object.header().adapter.dispatch();
        }
    }

    /// Lets go under a queue's lock. If that ends the object, it is revoked once no lock is held.
    pub fn release_later(self) {
        let object = self.0.clone();
        let header = object.header();
        // Counting as a user here keeps the drop from ending it.
        header.users.fetch_add(1, Ordering::Relaxed);
        drop(self);
        if release(&object) {
            header.adapter.abandon(header);
            let object = Arc::downgrade(&object);
            header.adapter.deferred.callback(move || object.upgrade().map_or((), |object| end_or_abandon(&*object)));
        }
    }
}

impl<T: Object> Drop for Hold<T> {
    fn drop(&mut self) {
        self.header().holders.fetch_sub(1, Ordering::AcqRel);
        if release(&self.0) {
            end_or_abandon(&*self.0);
        }
    }
}

impl<T: Object> Deref for Hold<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

/// Gives a newtype over a [`Handle`] the methods that all objects have.
macro_rules! identity {
    ($name:ident) => {
        impl $name {
            /// The identity by which events name this object.
            pub fn id(&self) -> $crate::ObjectId {
                self.0.header.id
            }

            /// The value last given to [`set_context`](Self::set_context), at first 0.
            pub fn context(&self) -> u64 {
                self.0.header.origin().context
            }

            /// Attaches a value of the consumer's, which later events about this object carry.
            pub fn set_context(&self, context: u64) {
                self.0.header.context.store(context, std::sync::atomic::Ordering::Relaxed);
            }

            /// The adapter that this object belongs to.
            pub fn adapter(&self) -> $crate::Adapter {
                $crate::Adapter::of(&self.0.header.adapter)
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.id() == other.id()
            }
        }

        impl Eq for $name {}

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.id()).finish()
            }
        }
    };
}
pub(crate) use identity;
