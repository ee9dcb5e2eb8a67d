//! Rendezvous descriptors: how a payload that the peer is to fetch is described to it.

use crate::ring::Corrupt;
use crate::segment::checksum;

/// In the ring a descriptor is its three fields and their checksum.
pub const DESCRIPTOR_WORDS: usize = 4;

/// A piece of a payload that stays in its sender's memory.
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub address: u64,
    /// The place in the arena, or `NOT_IN_ARENA`.
    pub offset: u64,
    pub len: u64,
}

impl Descriptor {
    #[inline(always)]
    pub fn encode(self) -> [u64; DESCRIPTOR_WORDS] {
        let Self { address, offset, len } = self;
        [address, offset, len, checksum(&[address, offset, len])]
    }

    #[inline(always)]
    pub fn decode([address, offset, len, check]: [u64; DESCRIPTOR_WORDS]) -> Result<Self, Corrupt> {
        if check == checksum(&[address, offset, len]) && len > 0 {
            Ok(Self { address, offset, len })
        } else {
            Err(Corrupt)
        }
    }

    /// What follows its first `count` bytes.
    pub fn after(self, count: u64) -> Self {
        Self {
            address: self.address.wrapping_add(count),
            offset: self.offset.saturating_add(count),
            len: self.len - count,
        }
    }
}
