//! The memory that the two sides of a connection share. [`VERSION`] covers this layout.
//!
//! The peer can change any of it at any time, so it is all atomics or raw bytes, and each value read from it is checked.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use dat_core::{Error, Result};

use crate::access::AccessMark;
use crate::atomic::{AtomicU32, AtomicU64, Ordering};
use crate::mapping::{self, Mapping};
use crate::ring::Ring;

pub const VERSION: u8 = 4;

/// A model's cache has hundreds of tensors, each with a key. Only the pages that are used take memory.
pub const GRANT_SLOTS: usize = 1024;

/// Keeps values with different writers apart, by the pair of lines that processors fetch together.
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// What one side says about itself.
#[repr(C)]
pub struct Status {
    /// Whether it needs waking. The other side reads this after each write, so it changes seldom.
    pub wake_state: Line<AtomicU32>,
    /// The bytes that it has taken from the other side's ring, ever.
    pub consumed: Line<AtomicU64>,
    /// 0 until it closes.
    pub close_frame: Line<AtomicU64>,
    /// The ways into the other side's memory that work for it: [`COPY_CALLS`] and [`MAPPING`].
    pub paths: Line<AtomicU32>,
    /// The copy that it is making to or from that memory.
    pub access: Line<AccessMark>,
    /// Changes whenever its thread looks at the link.
    pub heartbeat: Line<AtomicU32>,
}

/// The values of [`Status::wake_state`].
pub const POLLING: u32 = 0;
pub const ARMED: u32 = 1;
pub const SIGNALLED: u32 = 2;
/// It is polling, or was, and has more to write than the ring had room for.
pub const BLOCKED: u32 = 3;

pub const COPY_CALLS: u32 = 1;
pub const MAPPING: u32 = 2;

#[repr(C)]
pub struct GrantSlot {
    /// The key, and the rights above it; 0 if the slot is empty.
    pub key: AtomicU64,
    pub address: AtomicU64,
    pub len: AtomicU64,
    /// The place in the arena, or `NOT_IN_ARENA`.
    pub offset: AtomicU64,
    pub check: AtomicU64,
}

pub const NOT_IN_ARENA: u64 = u64::MAX;

/// Guards values that name memory, so that a stray write to the segment cannot redirect a copy.
#[inline]
pub fn checksum(words: &[u64]) -> u64 {
    words
        .iter()
        .fold(0x7564_6170_6c21, |sum: u64, word| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

/// One side's half of the [inline slot](crate::inline_slot): a header, and the payload.
pub type InlineHalf = [AtomicU64; 4];

/// Index 0 of each pair belongs to the side that accepted. A side writes its own ring and grants.
#[repr(C)]
struct Layout {
    status: [Status; 2],
    inline_slot: Line<[InlineHalf; 2]>,
    grants: [Grants; 2],
    rings: [Ring; 2],
}

type Grants = [GrantSlot; GRANT_SLOTS];

/// One side's view of the segment. Each pair holds this side's part, then the other's.
#[derive(Clone)]
pub struct Segment {
    status: [NonNull<Status>; 2],
    inline_slot: [NonNull<InlineHalf>; 2],
    grants: [NonNull<Grants>; 2],
    rings: [NonNull<Ring>; 2],
    _mapping: Arc<Mapping>,
}

// SAFETY: the pointers lead to atomics in the mapping, which belongs to no thread.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Makes one for the side that accepts, with the file for the other.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let file = mapping::create_file("udapl-link", size_of::<Layout>() as u64)?;
        let segment = Self::map(&file, [0, 1])?;
        // Messages can leave before the other side has made its link, and only a failure shows that it cannot map.
        segment.theirs().paths.0.store(MAPPING, Ordering::Relaxed);
        Ok((segment, file))
    }

    pub fn join(file: &OwnedFd) -> Result<Self> {
        if mapping::inspect_file(file)?.1 != size_of::<Layout>() as u64 {
            return Err(Error::Provider("the peer's shared segment has the wrong size".into()));
        }
        Self::map(file, [1, 0])
    }

    fn map(file: &OwnedFd, sides: [usize; 2]) -> Result<Self> {
        let mapping = Mapping::new(file, 0, size_of::<Layout>())?;
        // SAFETY: the mapping is page-aligned, has the layout's size and cannot shrink, and atomics take any contents.
        let layout: &Layout = unsafe { mapping.start().cast().as_ref() };
        Ok(Self {
            status: sides.map(|side| NonNull::from(&layout.status[side])),
            inline_slot: sides.map(|side| NonNull::from(&layout.inline_slot.0[side])),
            grants: sides.map(|side| NonNull::from(&layout.grants[side])),
            rings: sides.map(|side| NonNull::from(&layout.rings[side])),
            _mapping: Arc::new(mapping),
        })
    }

    /// The other side's view, at the same addresses.
    #[cfg(test)]
    pub fn mirrored(mut self) -> Self {
        self.status.reverse();
        self.inline_slot.reverse();
        self.grants.reverse();
        self.rings.reverse();
        self
    }

    /// Follows this side's last record, and ends the peer's right to fetch. `word` is not 0.
    pub fn close(&self, word: u64) {
        self.ours().close_frame.0.store(word, Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn their_close_frame(&self) -> u64 {
        self.theirs().close_frame.0.load(Ordering::SeqCst)
    }

    #[inline(always)]
    fn part<T>(&self, part: NonNull<T>) -> &T {
        // SAFETY: it is one of this value's pointers into the mapping, which lives as long as this value.
        unsafe { part.as_ref() }
    }

    #[inline(always)]
    pub fn ours(&self) -> &Status {
        self.part(self.status[0])
    }

    #[inline(always)]
    pub fn theirs(&self) -> &Status {
        self.part(self.status[1])
    }

    #[inline(always)]
    pub fn our_inline_slot(&self) -> &InlineHalf {
        self.part(self.inline_slot[0])
    }

    #[inline(always)]
    pub fn their_inline_slot(&self) -> &InlineHalf {
        self.part(self.inline_slot[1])
    }

    #[inline(always)]
    pub fn our_grants(&self) -> &Grants {
        self.part(self.grants[0])
    }

    #[inline(always)]
    pub fn their_grants(&self) -> &Grants {
        self.part(self.grants[1])
    }

    #[inline(always)]
    pub fn our_ring(&self) -> &Ring {
        self.part(self.rings[0])
    }

    #[inline(always)]
    pub fn their_ring(&self) -> &Ring {
        self.part(self.rings[1])
    }
}
