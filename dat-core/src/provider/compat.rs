//! What providers could implement in release 1 to make single posts and completions cheaper. The core calls none of it.

use super::{Segment, WorkId};

/// Superseded by [`Ep::post_list`](super::Ep::post_list) and [`Ep::post_recv_list`](super::Ep::post_recv_list).
#[allow(missing_docs, clippy::missing_safety_doc, reason = "nothing calls these")]
pub trait ShortCuts: Send + Sync {
    unsafe fn receive(&self, id: WorkId, segment: &Segment) -> bool;
    unsafe fn send(&self, id: WorkId, segment: &Segment) -> bool;
    unsafe fn write(&self, id: WorkId, segment: &Segment, address: u64, key: u32) -> bool;
    unsafe fn read(&self, id: WorkId, segment: &Segment, address: u64, key: u32) -> bool;
}

/// The result of [`Evd::poll_first`](super::Evd::poll_first).
#[derive(Clone, Copy, Debug)]
pub struct First(#[allow(dead_code, reason = "only `Debug` shows it")] Option<(WorkId, u32)>);

impl First {
    /// Nothing.
    pub const NONE: Self = Self(None);

    /// A success with no extra data.
    pub fn success(id: WorkId, len: u32) -> Self {
        Self(Some((id, len)))
    }
}
