//! Writes, reads and atomics that bypass the target.
//!
//! The first use of a key travels through the ring, and the target checks it. The target then publishes what the key
//! allows in the connection's segment, and the requester copies for itself. The requester marks the slot as in use and
//! then reads its key; the target clears the key and then waits for the mark to go. So one of them sees the other.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use dat_core::Access;
use soft::{Frame, Grant, Kind, Spans};

use crate::peer::{Mapped, Peer, Reach};
use crate::segment::{GRANT_SLOTS, NOT_IN_ARENA, Segment, checksum};

/// A key may lie in this many slots.
const WAYS: usize = 4;
/// Longer than the largest copy takes. A peer that needs more has been stopped.
const REVOKE_PATIENCE: Duration = Duration::from_secs(5);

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
        let evicted = slot.key.swap(0, SeqCst);
        if is_in_use(segment, index) {
            return slot.key.store(evicted, SeqCst);
        }
        let key = u64::from(grant.key) | u64::from(grant.access.bits()) << 32;
        slot.address.store(grant.address, Relaxed);
        slot.len.store(grant.len, Relaxed);
        slot.offset.store(offset, Relaxed);
        slot.check.store(checksum(&[key, grant.address, grant.len, offset]), Relaxed);
        slot.key.store(key, Release);
        keys[index] = grant.key;
    }

    /// Returns whether the peer has stopped using the key.
    pub fn revoke(&mut self, segment: &Segment, peer: &Peer, key: u32) -> bool {
        self.find(key).is_none_or(|index| self.revoke_slot(segment, peer, index))
    }

    pub fn revoke_all(&mut self, segment: &Segment, peer: &Peer) -> bool {
        let taken: Vec<usize> =
            self.keys.iter().flat_map(|keys| (0..GRANT_SLOTS).filter(|slot| keys[*slot] != 0)).collect();
        taken.into_iter().filter(|index| !self.revoke_slot(segment, peer, *index)).count() == 0
    }

    fn revoke_slot(&mut self, segment: &Segment, peer: &Peer, index: usize) -> bool {
        segment.our_grants()[index].key.store(0, SeqCst);
        let start = Instant::now();
        while is_in_use(segment, index) && !peer.has_exited(Instant::now()) {
            match start.elapsed() {
                waited if waited > REVOKE_PATIENCE => return false,
                waited => std::thread::sleep((waited / 4).min(Duration::from_millis(10))),
            }
        }
        self.keys.iter_mut().for_each(|keys| keys[index] = 0);
        true
    }
}

fn is_in_use(segment: &Segment, index: usize) -> bool {
    segment.theirs().using.0.load(SeqCst) == index as u32 + 1
}

/// A grant of the peer's, as its slot held it.
#[derive(Clone, Copy, Default)]
struct Offer {
    grant: Grant,
    index: usize,
    /// The slot's first and last words. While it holds both, it holds this grant.
    seal: [u64; 2],
    offset: u64,
}

impl Offer {
    fn find(segment: &Segment, key: u32) -> Option<Self> {
        let slots = segment.their_grants();
        let index = slots_for(key).find(|slot| slots[*slot].key.load(Acquire) as u32 == key && key != 0)?;
        let slot = &slots[index];
        let [word, address, len, offset, check] =
            [&slot.key, &slot.address, &slot.len, &slot.offset, &slot.check].map(|word| word.load(Acquire));
        let grant = Grant { key: word as u32, access: Access::from_bits_truncate((word >> 32) as u32), address, len };
        let intact = grant.key == key && check == checksum(&[word, address, len, offset]);
        intact.then_some(Self { grant, index, seal: [word, check], offset })
    }

    #[inline(always)]
    fn allows(&self, request: &Frame) -> bool {
        let allows = |right| self.grant.allows(request.address, request.len, right);
        self.grant.key == request.key && request.len > 0 && request.kind.right().is_some_and(allows)
    }

    /// Runs `access` unless the peer has taken the grant back, and keeps the peer from finishing that meanwhile.
    #[inline(always)]
    fn while_held(&self, segment: &Segment, access: impl FnOnce() -> bool) -> bool {
        let (using, slot) = (&segment.ours().using.0, &segment.their_grants()[self.index % GRANT_SLOTS]);
        using.store(self.index as u32 + 1, SeqCst);
        let done = slot.key.load(SeqCst) == self.seal[0] && slot.check.load(Relaxed) == self.seal[1] && access();
        using.store(0, Release);
        done
    }
}

/// Where a request's bytes are in the peer.
enum Target {
    Mapped(*mut u8),
    Heap,
}

fn is_atomic(request: &Frame) -> bool {
    matches!(request.kind, Kind::FetchAdd | Kind::CompareSwap)
}

fn resolve(segment: &Segment, reach: &mut Reach, request: &Frame) -> Option<(Offer, Target)> {
    let offer = Offer::find(segment, request.key).filter(|offer| offer.allows(request))?;
    if offer.offset == NOT_IN_ARENA {
        return (!is_atomic(request) && reach.peer.allows_copy_calls()).then_some((offer, Target::Heap));
    }
    let start = reach.map(offer.offset.checked_add(request.address - offer.grant.address)?, request.len.into())?;
    (!is_atomic(request) || start.cast::<u64>().is_aligned()).then_some((offer, Target::Mapped(start)))
}

pub fn reaches(segment: &Segment, reach: &mut Reach, request: &Frame) -> bool {
    resolve(segment, reach, request).is_some()
}

/// The requester's side. It remembers the last grant that it used, if all of that lies in one mapping.
#[derive(Default)]
pub struct Placer {
    last: Offer,
    mapped: Option<Mapped>,
}

impl Placer {
    /// Carries out a request on the peer's memory, if a grant allows it. `local` has the request's length.
    #[inline(always)]
    pub fn place(&mut self, segment: &Segment, reach: &mut Reach, request: &Frame, local: Spans<'_>) -> bool {
        if let Some(mapped) = &self.mapped
            && !is_atomic(request)
            && self.last.allows(request)
        {
            let start = mapped.start().wrapping_add((request.address - self.last.grant.address) as usize);
            if self.last.while_held(
                segment,
                #[inline(always)]
                // SAFETY: all of the grant is mapped, and it covers the request.
                || unsafe { apply(request, local, start) },
            ) {
                return true;
            }
        }
        // Copies made here keep the branch above from putting these in memory.
        self.place_anew(segment, reach, Frame { ..*request }, local.first(local.len()))
    }

    #[inline(never)]
    fn place_anew(&mut self, segment: &Segment, reach: &mut Reach, request: Frame, local: Spans<'_>) -> bool {
        let Some((offer, target)) = resolve(segment, reach, &request) else { return false };
        let placed = offer.while_held(segment, || match target {
            Target::Heap if request.kind == Kind::Read => reach.peer.read(request.address, local).is_ok(),
            Target::Heap => reach.peer.write(request.address, local).is_ok(),
            // SAFETY: `resolve` mapped the request's length at `start`, and aligned if it is an atomic.
            Target::Mapped(start) => unsafe { apply(&request, local, start) },
        });
        if let Some(mapped) = reach.keep(offer.offset, offer.grant.len) {
            (self.last, self.mapped) = (offer, Some(mapped));
        }
        placed
    }
}

/// It always succeeds.
///
/// # Safety
///
/// `remote` is valid for the length of `local`, which is not empty; for an atomic that is 8 aligned bytes.
#[inline(always)]
unsafe fn apply(request: &Frame, local: Spans<'_>, remote: *mut u8) -> bool {
    let len = local.len();
    // SAFETY: every access lies within `len` bytes of `remote`, `local` is written only for reads and atomics, and each
    // atomic is aligned.
    unsafe {
        match request.kind {
            Kind::Read => local.copy_from(remote),
            Kind::FetchAdd | Kind::CompareSwap => {
                local.copy_from(request.apply(AtomicU64::from_ptr(remote.cast())).to_ne_bytes().as_ptr());
            }
            // Consumers spin on the end of a write, so it lands last, and as a whole word where it can.
            _ if len >= 8 && remote.add(len).cast::<u64>().is_aligned() => {
                local.first(len - 8).copy_to(remote);
                AtomicU64::from_ptr(remote.add(len - 8).cast()).store(u64::from_ne_bytes(local.last()), Release);
            }
            _ => {
                local.first(len - 1).copy_to(remote);
                AtomicU8::from_ptr(remote.add(len - 1)).store(u8::from_ne_bytes(local.last()), Release);
            }
        }
    }
    true
}
