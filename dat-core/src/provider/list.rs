//! Lists of work, as the core hands them to a provider.

use super::{Segment, WorkId};
use crate::{Error, Op, PostFlags, Result, Work};

/// The most entries in one list. The core posts a longer one in parts.
pub const MAX_LIST: usize = 32;

/// One entry of a list of requests. The fields are the arguments of [`Ep::post`](super::Ep::post).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendEntry<'a> {
    /// What its completion carries.
    pub id: WorkId,
    /// The operation.
    pub work: &'a Work,
    /// Its local memory.
    pub segments: &'a [Segment],
    /// The bytes in `segments`.
    pub len: u32,
    /// Its options. Ignore the bits that have no name.
    pub flags: PostFlags,
    pub(crate) op: Op,
}

impl<'a> SendEntry<'a> {
    /// Describes a request.
    #[inline(always)]
    pub fn new(id: WorkId, work: &'a Work, segments: &'a [Segment], flags: PostFlags) -> Self {
        Self { id, work, segments, len: Segment::total(segments) as u32, flags, op: work.op() }
    }

    /// One that the core has yet to check, measure and number.
    #[inline(always)]
    pub(crate) fn unchecked(work: &'a Work, segments: &'a [Segment], flags: PostFlags) -> Self {
        Self { id: WorkId::default(), work, segments, len: 0, flags, op: work.op() }
    }
}

/// One entry of a list of receives.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RecvEntry<'a> {
    /// What its completion carries.
    pub id: WorkId,
    /// Where the message goes.
    pub segments: &'a [Segment],
}

impl<'a> RecvEntry<'a> {
    /// Describes a receive.
    #[inline(always)]
    pub fn new(id: WorkId, segments: &'a [Segment]) -> Self {
        Self { id, segments }
    }
}

/// The first entry that was not queued, by its index, and why. Those before it were queued, and none after it.
pub type ListResult = Result<(), (usize, Error)>;

/// Posts a list one entry at a time.
#[inline(always)]
pub fn post_each<T>(list: impl IntoIterator<Item = T>, mut post: impl FnMut(T) -> Result<()>) -> ListResult {
    list.into_iter().enumerate().try_for_each(|(index, entry)| post(entry).map_err(|why| (index, why)))
}
