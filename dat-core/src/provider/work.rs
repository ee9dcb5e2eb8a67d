//! How a device names posted work, and how it reports its end.

use super::Side;
use crate::DtoStatus;

/// Names one post. A provider hands it back unchanged; its top bit is always clear.
///
/// It holds the endpoint's index in its event queue (23 bits), that index's generation (15), the side (1) and the
/// entry's number (24), so a late completion cannot name work that was posted since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WorkId(pub u64);

impl WorkId {
    pub(crate) const NUMBER_MASK: u32 = (1 << 24) - 1;
    pub(crate) const MAX_MEMBERS: usize = 1 << 23;
    const RECEIVES: u64 = 1 << 24;

    pub(crate) fn for_member(index: usize, generation: u16) -> Self {
        Self((index as u64) << 40 | u64::from(generation % (1 << 15)) << 25)
    }

    pub(crate) fn on(self, side: Side) -> Self {
        Self(self.0 | if side == Side::Receives { Self::RECEIVES } else { 0 })
    }

    /// The id of a shared receive, from [`EpConfig::shared_id`](super::EpConfig::shared_id) and the receive's slot.
    #[inline]
    pub fn with_slot(self, slot: u32) -> Self {
        self.ring().numbered(slot)
    }

    #[inline(always)]
    pub(crate) fn numbered(self, number: u32) -> Self {
        Self(self.0 | u64::from(number & Self::NUMBER_MASK))
    }

    /// What the ids of one ring share.
    #[inline(always)]
    pub(crate) fn ring(self) -> Self {
        Self(self.0 & !u64::from(Self::NUMBER_MASK))
    }

    /// What the ids of one endpoint in one queue share.
    #[inline(always)]
    pub(crate) fn member(self) -> Self {
        Self(self.ring().0 & !Self::RECEIVES)
    }

    #[inline(always)]
    pub(crate) fn index(self) -> usize {
        (self.0 >> 40) as usize
    }

    #[inline(always)]
    pub(crate) fn side(self) -> Side {
        if self.0 & Self::RECEIVES == 0 { Side::Requests } else { Side::Receives }
    }

    #[inline(always)]
    pub(crate) fn number(self) -> u32 {
        self.0 as u32 & Self::NUMBER_MASK
    }
}

/// The end of one post, as a device's completion queue reports it.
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
