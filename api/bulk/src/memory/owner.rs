//! The value that some bytes belong to.

use std::any::{Any, TypeId};

/// It is boxed, and held by a raw pointer, since moving a `Box` would end the borrow of the bytes.
pub(super) struct Owner(*mut (dyn Any + Send), TypeId);

// SAFETY: it owns a value that is `Send`.
unsafe impl Send for Owner {}

impl Owner {
    /// Returns it with what `bytes` finds in the value, which nothing then touches until it is taken back or dropped.
    pub fn new<T: Send + 'static>(value: T, bytes: impl FnOnce(&mut T) -> *mut [u8]) -> (Self, *mut [u8]) {
        let value = Box::into_raw(Box::new(value));
        let owner = Self(value, TypeId::of::<T>());
        // SAFETY: the box was just made, and nothing else refers to it.
        (owner, bytes(unsafe { &mut *value }))
    }

    pub fn is<T: 'static>(&self) -> bool {
        self.1 == TypeId::of::<T>()
    }

    pub fn into_inner<T: 'static>(self) -> Option<T> {
        // SAFETY: the pointer is a box's, and `drop` will not run.
        let value = unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0) };
        value.downcast().ok().map(|value| *value)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer is a box's, and this is its last use.
        let value = unsafe { Box::from_raw(self.0) };
        // A peer's thread may be the last to let go of it.
        log::contain_panic(|| drop(value));
    }
}
