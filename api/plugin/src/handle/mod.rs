//! C handles: slots that are never unmapped, so that a stale handle can be looked at and refused.
//!
//! A call pins its slot with one atomic addition. Freeing only marks the slot, and whoever unpins it last drops the
//! object, so a call that races with a free never sees freed memory. The usual post and dequeue need no pin: see
//! [`Unpinned`].

mod state;
mod unpinned;

use std::any::Any;
use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use dat_abi::*;
use dat_core::provider::fork::PerProcess;
use locks::Mutex;
use slab::Slab;
use state::{FIRST_KIND, State};
pub use unpinned::Unpinned;

use crate::failure::{Failure, Result};
use crate::instance::Instance;

/// A freed slot waits behind this many others, so that its old handle stays invalid for a long time.
const QUARANTINE: usize = 1024;
const SLOTS_PER_BLOCK: usize = 256;
/// Nothing is mapped below this address, where null and the special values of handles lie.
const FIRST_ADDRESS: usize = 4096;

/// A type of object that handles name.
pub trait Kind: Any + Send + Sync {
    /// No two types share one: a slot's object is cast on the strength of it.
    const TYPE: DAT_HANDLE_TYPE;
    /// The subtype for a handle that is not one of these.
    const INVALID: DAT_RETURN_SUBTYPE;
    const NAME: &'static str;
}

/// Each slot has cache lines of its own, so that threads with objects of their own share nothing.
#[repr(C, align(64))]
struct Slot {
    /// Consumers and registries read this word. It stays in place when the slot is freed.
    table: AtomicPtr<DAT_PROVIDER>,
    state: State,
    consumer_context: AtomicU64,
    unpinned: Unpinned,
    content: UnsafeCell<Option<Content>>,
}

struct Content {
    object: Box<dyn Any + Send + Sync>,
    instance: Arc<Instance>,
    /// Its place in the instance's [`LiveHandles`].
    place: usize,
}

/// The handles of one adapter, so that its close costs nothing for those of others.
#[derive(Default)]
pub struct LiveHandles(Mutex<Slab<&'static Slot>>);

// SAFETY: `content` is written only while the slot is vacant, by the one thread that owns the slot then, and read
// only under a pin that saw a kind's tag.
unsafe impl Sync for Slot {}

static VACANT_SLOTS: PerProcess<Mutex<VecDeque<&'static Slot>>> = PerProcess::new();

#[cold]
fn no_slot() -> Option<&'static Slot> {
    None
}

impl Slot {
    fn vacant() -> Self {
        let (table, consumer_context, unpinned, content) = Default::default();
        Self { table, state: State::vacant(), consumer_context, unpinned, content }
    }

    /// # Safety
    /// `handle` is null, a small number or was once a handle.
    #[inline(always)]
    unsafe fn at(handle: DAT_HANDLE) -> Option<&'static Self> {
        if handle.addr() < FIRST_ADDRESS || !handle.cast::<Self>().is_aligned() {
            // Marking this as rare makes it two branches, which are shorter than combining the two tests.
            return no_slot();
        }
        // SAFETY: it was a handle, and slots are never unmapped.
        Some(unsafe { &*handle.cast() })
    }

    fn take_vacant() -> &'static Self {
        let mut vacant = VACANT_SLOTS.get().lock();
        while vacant.len() <= QUARANTINE {
            let block: &[Self] = Box::leak((0..SLOTS_PER_BLOCK).map(|_| Self::vacant()).collect());
            vacant.extend(block);
        }
        vacant.pop_front().expect("more than `QUARANTINE` are vacant")
    }

    #[cold]
    #[inline(never)]
    fn vacate(&'static self) {
        if self.state.vacate() {
            // SAFETY: the slot is vacant with no earlier pin left, and is not yet on the list.
            let content = unsafe { (*self.content.get()).take() };
            VACANT_SLOTS.get().lock().push_back(self);
            drop(content);
        }
    }
}

/// Keeps a live slot's object from being dropped.
pub struct Pinned(&'static Slot);

impl Pinned {
    /// Pins a slot in any state, and returns its tag.
    #[inline(always)]
    fn slot(slot: &'static Slot) -> (Self, u8) {
        (Self(slot), slot.state.pin())
    }

    /// # Safety
    /// `handle` is null, a small number or was once a handle.
    #[inline(always)]
    unsafe fn handle(handle: DAT_HANDLE) -> Option<(Self, u8)> {
        // SAFETY: the caller's promise.
        unsafe { Slot::at(handle) }.map(Self::slot)
    }

    /// Pins a live object of any type.
    ///
    /// # Safety
    /// `handle` is null, a small number or was once a handle.
    pub unsafe fn any(handle: DAT_HANDLE) -> Result<(Self, DAT_HANDLE_TYPE)> {
        // SAFETY: the caller's promise.
        match unsafe { Self::handle(handle) } {
            Some((pinned, tag)) if tag >= FIRST_KIND => Ok((pinned, (tag - FIRST_KIND).into())),
            _ => Err(not_live(handle, "object", DAT_INVALID_HANDLE1)),
        }
    }

    #[inline(always)]
    fn content(&self) -> &Content {
        // SAFETY: only pins that saw a kind's tag get here, and the slot is not vacated while one lasts.
        unsafe { (*self.0.content.get()).as_ref().unwrap_unchecked() }
    }

    pub fn consumer_context(&self) -> &AtomicU64 {
        &self.0.consumer_context
    }

    /// Makes the handle invalid. Returns false if another thread just has.
    fn retire(&self) -> bool {
        let was_live = self.0.state.retire();
        if was_live {
            let Content { instance, place, .. } = self.content();
            instance.handles.0.lock().remove(*place);
        }
        was_live
    }
}

impl Drop for Pinned {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.state.unpin() {
            self.0.vacate();
        }
    }
}

#[cold]
fn not_live(handle: DAT_HANDLE, name: &str, subtype: DAT_RETURN_SUBTYPE) -> Failure {
    Failure::new(DAT_INVALID_HANDLE, subtype, format_args!("{handle:p} is not the handle of a live {name}"))
}

/// A pinned object of a known type.
pub struct Ref<T>(Pinned, PhantomData<T>);

impl<T: Kind> Ref<T> {
    const TAG: u8 = FIRST_KIND + T::TYPE as u8;

    /// Gives `object` a handle, which lasts until it is retired.
    pub fn publish(instance: &Arc<Instance>, object: T) -> Self {
        let slot = Slot::take_vacant();
        slot.table.store(ptr::from_ref(instance.table.as_raw()).cast_mut(), Relaxed);
        slot.consumer_context.store(0, Relaxed);
        slot.unpinned.reset();
        let place = instance.handles.0.lock().insert(slot);
        // SAFETY: the slot is vacant, and this thread took it off the list.
        unsafe { *slot.content.get() = Some(Content { object: Box::new(object), instance: instance.clone(), place }) };
        slot.state.publish(Self::TAG);
        instance.tally.created(T::TYPE);
        Self(Pinned(slot), PhantomData)
    }

    /// # Safety
    /// `handle` is null, a small number or was once a handle.
    #[inline(always)]
    pub unsafe fn get(handle: DAT_HANDLE) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::find(handle) }.ok_or_else(|| not_live(handle, T::NAME, T::INVALID))
    }

    /// As [`get`](Self::get), for a call that ends the object. In a forked child it ends only the handle, and gives `None`:
    /// the object is the parent's, and a thread of the parent's may have held any of its locks at the fork.
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    pub unsafe fn get_to_free(handle: DAT_HANDLE) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        let object = unsafe { Self::get(handle) }?;
        if !object.instance().adapter.is_inherited() {
            return Ok(Some(object));
        }
        object.0.0.state.retire();
        // The end of the last pin would drop the object.
        std::mem::forget(object);
        Ok(None)
    }

    /// # Safety
    /// As for [`get`](Self::get).
    #[inline(always)]
    pub unsafe fn find(handle: DAT_HANDLE) -> Option<Self> {
        // SAFETY: the caller's promise.
        let (pinned, tag) = unsafe { Pinned::handle(handle) }?;
        (tag == Self::TAG).then(|| Self(pinned, PhantomData))
    }

    /// The object whose [`context`](Self::context) this was, if its slot still holds one of this type.
    ///
    /// # Safety
    /// `context` is 0 or came from [`context`](Self::context).
    pub unsafe fn from_context(context: u64) -> Option<Self> {
        // SAFETY: it was a handle, or is null.
        unsafe { Self::find(from_context(context)) }
    }

    pub fn handle(&self) -> DAT_HANDLE {
        ptr::from_ref(self.0.0).cast_mut().cast()
    }

    /// The handle as a number, for the core to copy into events.
    pub fn context(&self) -> u64 {
        self.handle().expose_provenance() as u64
    }

    pub fn unpinned(&self) -> &'static Unpinned {
        &self.0.0.unpinned
    }

    #[inline(always)]
    pub fn instance(&self) -> &Arc<Instance> {
        &self.0.content().instance
    }

    /// Makes the handle invalid, and says whether it was valid. The object is dropped when no call uses it any more.
    pub fn retire(&self) -> bool {
        let retired = self.0.retire();
        if retired {
            self.instance().tally.freed(T::TYPE);
        }
        retired
    }
}

impl<T: Kind> Deref for Ref<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the pin saw the tag of `T`, which only `publish` of a `T` sets.
        unsafe { &*ptr::from_ref(&*self.0.content().object).cast() }
    }
}

impl Instance {
    /// The object that `handle` names as a further argument of a call on this adapter.
    ///
    /// # Safety
    /// `handle` is null, a small number or was once a handle, perhaps another provider's.
    pub unsafe fn object<T: Kind>(self: &Arc<Self>, handle: DAT_HANDLE, subtype: DAT_RETURN_SUBTYPE) -> Result<Ref<T>> {
        // SAFETY: the caller's promise.
        let object = unsafe { self.sibling::<T>(handle, subtype) }?;
        if !Arc::ptr_eq(object.instance(), self) {
            let cause = format_args!("the {} {handle:p} belongs to another IA", T::NAME);
            return Err(Failure::new(DAT_INVALID_HANDLE, subtype, cause));
        }
        Ok(object)
    }

    /// As [`object`](Self::object), but it may belong to any adapter that was opened by the same name.
    ///
    /// # Safety
    /// As for [`object`](Self::object).
    pub unsafe fn sibling<T: Kind>(&self, handle: DAT_HANDLE, subtype: DAT_RETURN_SUBTYPE) -> Result<Ref<T>> {
        // Another provider's object is no slot, so only its first word may be read.
        let ours = handle.addr() >= FIRST_ADDRESS
            && handle.cast::<Slot>().is_aligned()
            // SAFETY: every provider's objects start with a pointer to its table.
            && ptr::eq(unsafe { AtomicPtr::from_ptr(handle.cast()) }.load(Relaxed), self.table.as_raw());
        // SAFETY: the first word shows that it is a slot.
        match ours.then(|| unsafe { Pinned::handle(handle) }).flatten() {
            Some((pinned, tag)) if tag == Ref::<T>::TAG => Ok(Ref(pinned, PhantomData)),
            _ => Err(not_live(handle, T::NAME, subtype)),
        }
    }

    /// As [`object`](Self::object), where null means none.
    ///
    /// # Safety
    /// As for [`object`](Self::object).
    pub unsafe fn optional<T: Kind>(
        self: &Arc<Self>,
        handle: DAT_HANDLE,
        subtype: DAT_RETURN_SUBTYPE,
    ) -> Result<Option<Ref<T>>> {
        // SAFETY: the caller's promise.
        (!handle.is_null()).then(|| unsafe { self.object(handle, subtype) }).transpose()
    }

    /// Retires every handle of this adapter but `spared`.
    pub fn retire_all(self: &Arc<Self>, spared: DAT_HANDLE) {
        let slots: Vec<_> = self.handles.0.lock().iter().map(|(_, slot)| *slot).collect();
        for slot in slots.into_iter().filter(|slot| !ptr::addr_eq(*slot, spared)) {
            // Another thread may have freed it since, and the slot may even have been used again.
            let (pinned, tag) = Pinned::slot(slot);
            if tag >= FIRST_KIND && Arc::ptr_eq(&pinned.content().instance, self) {
                pinned.retire();
            }
        }
    }
}

/// The handle that [`Ref::context`] made a number of.
#[inline(always)]
pub fn from_context(context: u64) -> DAT_HANDLE {
    ptr::with_exposed_provenance_mut(context as usize)
}
