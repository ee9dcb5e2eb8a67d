//! Keys that the requester may use without the target.
//!
//! The first use of a key travels through the ring, and the target checks it. The target then publishes what the key
//! allows in the connection's segment, and the requester [copies for itself](crate::reach).

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use dat_core::Access;
use soft::{Frame, Grant};

use crate::segment::{GRANT_SLOTS, NOT_IN_ARENA, Segment, checksum};

/// A key may lie in this many slots.
const WAYS: usize = 4;

#[inline(always)]
fn slots_for(key: u32) -> impl Iterator<Item = usize> {
    (0..WAYS).map(move |way| (key as usize % GRANT_SLOTS + way) % GRANT_SLOTS)
}

/// The target's own record of the key in each slot.
#[derive(Default)]
pub struct Granted {
    keys: Option<Box<[u32; GRANT_SLOTS]>>,
    evictions: usize,
}

impl Granted {
    fn find(&self, key: u32) -> Option<usize> {
        let keys = self.keys.as_ref()?;
        slots_for(key).find(|slot| keys[*slot] == key)
    }

    pub fn has(&self, key: u32) -> bool {
        self.find(key).is_some()
    }

    pub fn publish(&mut self, segment: &Segment, grant: &Grant, offset: u64) {
        let keys = self.keys.get_or_insert_with(|| Box::new([0; GRANT_SLOTS]));
        let vacant = slots_for(grant.key).find(|slot| keys[*slot] == 0);
        self.evictions += usize::from(vacant.is_none());
        let Some(index) = vacant.or_else(|| slots_for(grant.key).nth(self.evictions % WAYS)) else { return };
        let slot = &segment.our_grants()[index];
        slot.key.store(0, SeqCst);
        let key = u64::from(grant.key) | u64::from(grant.access.bits()) << 32;
        slot.address.store(grant.address, Relaxed);
        slot.len.store(grant.len, Relaxed);
        slot.offset.store(offset, Relaxed);
        slot.check.store(checksum(&[key, grant.address, grant.len, offset]), Relaxed);
        slot.key.store(key, Release);
        keys[index] = grant.key;
    }

    /// Keeps the peer from beginning another copy under the key.
    pub fn withdraw(&mut self, segment: &Segment, key: u32) {
        if let Some((index, keys)) = self.find(key).zip(self.keys.as_mut()) {
            segment.our_grants()[index].key.store(0, SeqCst);
            keys[index] = 0;
        }
    }

    pub fn withdraw_all(&mut self, segment: &Segment) {
        for (key, slot) in self.keys.take().iter().flat_map(|keys| keys.iter()).zip(segment.our_grants()) {
            if *key != 0 {
                slot.key.store(0, SeqCst);
            }
        }
    }
}

/// A grant of the peer's, as its slot held it.
#[derive(Clone, Copy)]
pub struct Offer {
    pub grant: Grant,
    /// The place in the arena, or `NOT_IN_ARENA`.
    pub offset: u64,
    index: usize,
    /// The slot's first and last words. While it holds both, it holds this grant.
    seal: [u64; 2],
}

impl Offer {
    pub fn find(segment: &Segment, key: u32) -> Option<Self> {
        let slots = segment.their_grants();
        let index = slots_for(key).find(|slot| slots[*slot].key.load(Acquire) as u32 == key && key != 0)?;
        let slot = &slots[index];
        let [word, address, len, offset, check] =
            [&slot.key, &slot.address, &slot.len, &slot.offset, &slot.check].map(|word| word.load(Acquire));
        let grant = Grant { key: word as u32, access: Access::from_bits_truncate((word >> 32) as u32), address, len };
        let intact = grant.key == key && check == checksum(&[word, address, len, offset]);
        intact.then_some(Self { grant, index, seal: [word, check], offset })
    }

    /// The same, if it is of memory that only copy calls reach.
    pub fn on_heap(segment: &Segment, key: u32) -> Option<Self> {
        Self::find(segment, key).filter(|offer| offer.offset == NOT_IN_ARENA)
    }

    #[inline(always)]
    pub fn allows(&self, request: &Frame) -> bool {
        let allows = |right| self.grant.allows(request.address, request.len, right);
        self.grant.key == request.key && request.len > 0 && request.kind.right().is_some_and(allows)
    }

    /// The place in the arena of an address that it covers, or `NOT_IN_ARENA`.
    pub fn offset_of(&self, address: u64) -> u64 {
        const _: () = assert!(NOT_IN_ARENA == u64::MAX);
        self.offset.saturating_add(address.wrapping_sub(self.grant.address))
    }

    /// Whether the peer has not withdrawn it.
    #[inline(always)]
    pub fn stands(&self, segment: &Segment) -> bool {
        let slot = &segment.their_grants()[self.index % GRANT_SLOTS];
        slot.key.load(SeqCst) == self.seal[0] && slot.check.load(Relaxed) == self.seal[1]
    }
}
