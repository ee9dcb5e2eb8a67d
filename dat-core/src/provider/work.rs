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

/// A completion that succeeded with no extra data, as nearly all do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Success {
    pub id: WorkId,
    pub len: u32,
}

/// The result of [`Evd::poll_first`](super::Evd::poll_first): a success with no extra data, or nothing.
#[derive(Clone, Copy, Debug)]
pub struct First(Success);

impl First {
    /// Nothing.
    pub const NONE: Self = Self(Success { id: WorkId(u64::MAX), len: 0 });

    /// The same as [`Completion::received`]. For a request, `len` is ignored.
    #[inline(always)]
    pub fn success(id: WorkId, len: u32) -> Self {
        Self(Success { id, len })
    }

    #[inline(always)]
    pub(crate) fn get(self) -> Option<Success> {
        (self.0.id.0.cast_signed() >= 0).then_some(self.0)
    }
}

/// Where a poll puts completions.
#[derive(Debug, Default)]
pub struct Completions {
    /// All of them, in order. Each [`First::NONE`] stands for the next of `unusual`.
    order: Fifo<First>,
    unusual: Fifo<Completion>,
}

impl Completions {
    /// Adds the next completion.
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        let first = First::success(completion.id, completion.len);
        match completion {
            Completion { result: Ok(()), immediate: None, invalidated: None, .. } => self.order.push_back(first),
            _ => self.push_unusual(completion),
        }
    }

    #[inline(never)]
    fn push_unusual(&mut self, completion: Completion) {
        self.order.push_back(First::NONE);
        self.unusual.push_back(completion);
    }

    /// Whether there are none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// Moves all of `other`'s completions behind these, and returns whether there were any.
    #[inline(always)]
    pub fn append(&mut self, other: &mut Self) -> bool {
        let Some(first) = other.order.pop_front() else { return false };
        self.order.push_back(first);
        if !other.is_empty() || first.get().is_none() {
            self.append_rest(other);
        }
        true
    }

    #[inline(never)]
    fn append_rest(&mut self, other: &mut Self) {
        while let Some(first) = other.order.pop_front() {
            self.order.push_back(first);
        }
        while let Some(completion) = other.unusual.pop_front() {
            self.unusual.push_back(completion);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.order.len()
    }

    #[inline]
    pub(crate) fn next_id(&self) -> Option<WorkId> {
        let First(Success { id, .. }) = *self.order.front()?;
        Some(self.unusual.front().filter(|_| id == First::NONE.0.id).map_or(id, |unusual| unusual.id))
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Completion> {
        let First(Success { id, len }) = self.order.pop_front()?;
        let unusual = if id == First::NONE.0.id { self.unusual.pop_front() } else { None };
        unusual.or(Some(Completion::received(id, len)))
    }

    #[inline(always)]
    pub(crate) fn pop_success(&mut self) -> Option<Success> {
        let success = self.order.front()?.get()?;
        self.order.pop_front();
        Some(success)
    }

    #[cold]
    pub(crate) fn put_back(&mut self, success: Success) {
        self.order.push_front(First(success));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_and_unusual_completions_keep_their_order() {
        let all: Vec<_> = (0..40)
            .map(|number| match number % 5 {
                1 => Completion::new(WorkId(number), Err(DtoStatus::Transport)),
                2 => Completion { immediate: Some(7), ..Completion::received(WorkId(number), 1) },
                _ => Completion::received(WorkId(number), number as u32),
            })
            .collect();
        let (mut early, mut late) = (Completions::default(), Completions::default());
        all[..13].iter().for_each(|completion| early.push(*completion));
        all[13..].iter().for_each(|completion| late.push(*completion));
        assert!(early.append(&mut late) && late.is_empty());
        for expected in all {
            let success = early.pop_success();
            assert_eq!(success.is_some(), !matches!(expected.id.0 % 5, 1 | 2));
            success.into_iter().for_each(|success| early.put_back(success));
            assert_eq!((early.next_id(), early.pop()), (Some(expected.id), Some(expected)));
        }
        assert!(early.is_empty());
    }
}
