//! How posted work is named, and how its end is reported.

use super::Fifo;
use crate::DtoStatus;

/// Names one post. A provider hands it back unchanged; its top bit is always clear.
///
/// It holds the work queue's place in its event queue (23 bits), that place's generation (16) and a sequence number
/// (24), so a late completion cannot name work that was posted since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WorkId(pub u64);

impl WorkId {
    const SLOT_MASK: u32 = (1 << 24) - 1;
    pub(crate) const MAX_PLACES: usize = 1 << 23;

    pub(crate) fn for_queue(place: usize, generation: u16) -> Self {
        Self((place as u64) << 40 | u64::from(generation) << 24)
    }

    /// The id of a shared receive, from [`EpConfig::shared_id`](super::EpConfig::shared_id) and the receive's slot.
    #[inline]
    pub fn with_slot(self, slot: u32) -> Self {
        Self(self.queue().0 | u64::from(slot & Self::SLOT_MASK))
    }

    /// The same for an id that [`for_queue`](Self::for_queue) made.
    #[inline(always)]
    pub(crate) fn numbered(self, sequence: usize) -> Self {
        Self(self.0 | u64::from(sequence as u32 & Self::SLOT_MASK))
    }

    #[inline]
    pub(crate) fn queue(self) -> Self {
        Self(self.0 & !u64::from(Self::SLOT_MASK))
    }

    #[inline]
    pub(crate) fn place(self) -> usize {
        (self.0 >> 40) as usize
    }

    #[inline]
    pub(crate) fn slot(self) -> u32 {
        self.0 as u32 & Self::SLOT_MASK
    }
}

/// The end of one post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The post's id.
    pub id: WorkId,
    /// How it ended. A failure makes the core break the connection.
    pub result: Result<(), DtoStatus>,
    /// For a receive: the bytes received, or those written with the immediate data.
    pub len: u32,
    /// For a receive that a write used up: its immediate data.
    pub immediate: Option<u32>,
    /// For a receive: the key that the message invalidated.
    pub invalidated: Option<u32>,
}

impl Completion {
    /// A completion with no length or extra data.
    #[inline]
    pub fn new(id: WorkId, result: Result<(), DtoStatus>) -> Self {
        Self { id, result, len: 0, immediate: None, invalidated: None }
    }

    /// A successful receive.
    #[inline]
    pub fn received(id: WorkId, len: u32) -> Self {
        Self { len, ..Self::new(id, Ok(())) }
    }
}

/// Where a poll puts completions.
#[derive(Debug, Default)]
pub struct Completions(pub(crate) Fifo<Completion>);

impl Completions {
    /// Adds the next completion.
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        self.0.push_back(completion);
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Moves all of `other`'s completions behind these, and returns whether there were any.
    #[inline(always)]
    pub fn append(&mut self, other: &mut Self) -> bool {
        let had_any = !other.is_empty();
        while let Some(completion) = other.0.pop_front() {
            self.push(completion);
        }
        had_any
    }
}
