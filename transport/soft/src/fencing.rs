//! Copies that a peer had begun when its access was revoked.
//!
//! Only a link whose peer copies for itself has them. The queue pair records one under its lock, and whoever revoked
//! the access fences it afterwards with no lock held, so that a stopped peer holds up no other connection.

use std::ops::Range;
use std::sync::Arc;

use dat_core::Result;
use locks::Mutex;

/// A peer's copy to or from this process's memory.
pub trait PendingAccess: Send + Sync {
    /// The addresses that it may touch.
    fn range(&self) -> Range<u64>;

    /// Succeeds once the copy has ended, or can no longer reach the memory. It may wait for a peer that is running, and
    /// may be called again.
    fn fence(&self) -> Result<()>;
}

/// A zone's pending accesses. They are kept here because they can outlast their queue pairs.
#[derive(Default)]
pub(crate) struct Unfenced(Mutex<Vec<Arc<dyn PendingAccess>>>);

impl Unfenced {
    /// Leaves a peer's copy, if there is one, where every later revocation finds it.
    pub fn add(&self, access: Option<Arc<dyn PendingAccess>>) -> Option<Arc<dyn PendingAccess>> {
        access.inspect(|access| self.0.lock().push(access.clone()))
    }

    pub fn fence(&self, access: &Arc<dyn PendingAccess>) -> Result<()> {
        access.fence()?;
        self.0.lock().retain(|other| !Arc::ptr_eq(other, access));
        Ok(())
    }

    /// Fences all that may touch `memory`, whatever happens with the others.
    pub fn fence_all(&self, memory: &Range<u64>) -> Result<()> {
        let overlaps = |range: Range<u64>| range.start < memory.end && memory.start < range.end;
        let accesses: Vec<_> = self.0.lock().iter().filter(|access| overlaps(access.range())).cloned().collect();
        accesses.iter().map(|access| self.fence(access)).fold(Ok(()), Result::and)
    }
}
