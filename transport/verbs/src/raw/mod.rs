//! Owners of libibverbs's objects. Each keeps alive what it was made from, so they can be dropped in any order.

mod completion;
mod memory;
mod queue_pair;
mod segments;

pub(crate) use completion::{Channel, Cq};
pub(crate) use memory::{Ah, Mr, Mw, Pd};
pub(crate) use queue_pair::{Poster, QUEUE_KEY, Qp, QpParents, SharedQueue};
pub(crate) use segments::{NOTHING, has_empty, receive_request, without_empty};

/// A pointer to an object of libibverbs.
pub(crate) struct Handle<T>(std::ptr::NonNull<T>);

// SAFETY: libibverbs lets any thread use its objects, and locks them itself.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// An entry of a driver's table, which the driver may have left empty.
fn provided<F>(function: Option<F>, what: &'static str) -> dat_core::Result<F> {
    function.ok_or(dat_core::Error::Unsupported(what))
}
