//! How a side shows that it is copying to or from its peer's memory, so that the peer can take that memory back.
//!
//! The side that copies sets its mark, and then checks that it still has the right. The owner takes the right away, and
//! then reads the mark. So one of them sees the other. If the copy does not end, the owner cancels it, and
//! [fences](crate::fencing) it. The side that copies finds that out when it clears its mark, and copies no more.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use soft::Placement;

use crate::atomic::{AtomicU64, AtomicUsize};
use crate::identity::Identity;
use crate::segment::Segment;

/// The most that is copied under one mark. It bounds what an owner waits for, and what it may have to detach.
pub const MAX_ACCESS: usize = 1 << 20;
/// The most ranges that are copied under one mark.
pub const MAX_VECTORS: usize = 32;
/// Stands for the key in the fetch of a payload. No key is 0.
pub const FETCH: u32 = 0;

/// Which of the vectors of [`Accessor::begin_call`] a call takes. Each part begins with the peer's
/// [spare byte](Identity::spare_byte).
pub const IN_ONE_CALL: Range<usize> = 0..3;
pub const BODY_ALONE: Range<usize> = 0..2;
pub const LAST_BYTE_ALONE: Range<usize> = 3..5;

/// The lowest bits of a mark's state. A sequence number follows, and the key is in the upper half.
const ACTIVE: u64 = 1;
const BY_COPY_CALL: u64 = 2;
const CANCELLED: u64 = 4;
const OF_LIST: u64 = 8;
const UNDER_MANY_KEYS: u64 = 16;
const SEQUENCE_STEP: u32 = 32;

/// An `iovec`. The kernel reads it from the segment when a copy call begins, so the owner can still empty it until then.
#[repr(C)]
pub struct Vector {
    start: AtomicUsize,
    len: AtomicUsize,
}

#[repr(C)]
pub struct AccessMark {
    /// 0 between copies.
    state: AtomicU64,
    address: AtomicU64,
    len: AtomicU64,
    /// The peer's spare byte comes first. For a list, its ranges follow, and then empty ones.
    vectors: [Vector; 1 + MAX_VECTORS],
}

impl AccessMark {
    fn set_vectors(&self, ranges: impl Iterator<Item = (u64, usize)>) {
        for (vector, (start, len)) in self.vectors.iter().zip(ranges) {
            vector.start.store(start as usize, Release);
            vector.len.store(len, Release);
        }
    }
}

/// The side that copies.
#[derive(Default)]
pub struct Accessor {
    sequence: u32,
    spare_byte: u64,
    pub is_cancelled: bool,
    /// Whether the copy that was cancelled may have taken effect all the same.
    pub is_in_doubt: bool,
}

impl Accessor {
    pub fn new(peer: Identity) -> Self {
        Self { spare_byte: peer.spare_byte(), ..Self::default() }
    }

    #[inline(always)]
    fn mark(&mut self, mark: &AccessMark, key: u32, address: u64, len: usize, flags: u64) {
        self.sequence = self.sequence.wrapping_add(SEQUENCE_STEP);
        mark.address.store(address, Release);
        mark.len.store(len as u64, Release);
        mark.state.store(u64::from(key) << 32 | u64::from(self.sequence) | flags, SeqCst);
    }

    /// Sets the mark for a copy through a mapping. Check the right afterwards, with a `SeqCst` load.
    #[inline(always)]
    pub fn begin(&mut self, segment: &Segment, key: u32, address: u64, len: usize) {
        self.mark(&segment.ours().access.0, key, address, len, ACTIVE);
    }

    /// The same for a copy call of at least one byte, which must name the peer's memory by the vectors returned.
    pub fn begin_call<'a>(&mut self, segment: &'a Segment, key: u32, address: u64, len: usize) -> &'a [Vector] {
        let (mark, body) = (&segment.ours().access.0, len - 1);
        let (spare, last) = ((self.spare_byte, 1), (address.wrapping_add(body as u64), 1));
        mark.set_vectors([spare, (address, body), last, spare, last].into_iter());
        self.mark(mark, key, address, len, ACTIVE | BY_COPY_CALL);
        &mark.vectors[..LAST_BYTE_ALONE.end]
    }

    /// The same for up to [`MAX_VECTORS`] ranges, which are not empty, in any order and by either means.
    pub fn begin_list<'a>(
        &mut self,
        segment: &'a Segment,
        key: u32,
        list: &[Placement<'_>],
        is_copy_call: bool,
    ) -> &'a [Vector] {
        let (mark, ranges) = (&segment.ours().access.0, list.iter().map(|it| (it.address, it.local.len())));
        mark.set_vectors(std::iter::once((self.spare_byte, 1)).chain(ranges.clone()).chain(std::iter::repeat((0, 0))));
        let start = ranges.clone().map(|(address, _)| address).min().unwrap_or_default();
        let end = ranges.map(|(address, len)| address + len as u64).max().unwrap_or_default();
        let means = if is_copy_call { BY_COPY_CALL } else { 0 };
        let keys = if list.iter().all(|it| it.key == key) { 0 } else { UNDER_MANY_KEYS };
        self.mark(mark, key, start, (end - start) as usize, ACTIVE | OF_LIST | means | keys);
        &mark.vectors[..=list.len()]
    }

    /// Whether the copy under way has not been cancelled so far.
    #[inline(always)]
    pub fn may_go_on(segment: &Segment) -> bool {
        segment.ours().access.0.state.load(SeqCst) & CANCELLED == 0
    }

    /// Clears the mark, and returns whether the copy counts.
    #[inline(always)]
    pub fn end(&mut self, segment: &Segment) -> bool {
        self.is_cancelled |= segment.ours().access.0.state.swap(0, AcqRel) & CANCELLED != 0;
        !self.is_cancelled
    }
}

/// One copy of the peer's, as its owner saw it.
#[derive(Clone)]
pub struct Access {
    /// Its state, which no recent copy shares.
    pub id: u64,
    /// From its first byte to its last.
    pub range: Range<u64>,
    /// The parts of that which it touches.
    pub parts: Vec<Range<u64>>,
}

impl Access {
    /// The copy that the peer is making now.
    pub fn observe(segment: &Segment) -> Option<Self> {
        let mark = &segment.theirs().access.0;
        let id = Some(mark.state.load(SeqCst) & !CANCELLED).filter(|state| state & ACTIVE != 0)?;
        // If these belong to a later copy, this one is over.
        let (start, len) = (mark.address.load(Acquire), mark.len.load(Acquire));
        let part = |start: u64, len: u64| start..start.saturating_add(len.min(MAX_ACCESS as u64));
        if id & OF_LIST == 0 {
            return Some(Self { id, range: part(start, len), parts: vec![part(start, len)] });
        }
        let parts = mark.vectors[1..].iter().map(|it| part(it.start.load(Acquire) as u64, it.len.load(Acquire) as u64));
        Some(Self { id, range: start..start.saturating_add(len), parts: parts.filter(|it| !it.is_empty()).collect() })
    }

    pub fn key(&self) -> u32 {
        (self.id >> 32) as u32
    }

    /// Whether it may rest on this key.
    pub fn uses(&self, key: u32) -> bool {
        self.key() == key || self.id & UNDER_MANY_KEYS != 0
    }

    pub fn is_copy_call(&self) -> bool {
        self.id & BY_COPY_CALL != 0
    }

    pub fn is_over(&self, segment: &Segment) -> bool {
        segment.theirs().access.0.state.load(SeqCst) & !CANCELLED != self.id
    }

    pub fn is_cancelled(&self, segment: &Segment) -> bool {
        segment.theirs().access.0.state.load(SeqCst) == self.id | CANCELLED
    }

    /// Makes it fail, unless it is over. A copy call that has not begun will copy nothing.
    pub fn cancel(&self, segment: &Segment) {
        let mark = &segment.theirs().access.0;
        let _ = mark.state.compare_exchange(self.id, self.id | CANCELLED, SeqCst, SeqCst);
        // No copy follows a cancelled one, so these cannot be another's. The last byte must not land without the rest.
        if self.is_cancelled(segment) && self.is_copy_call() {
            mark.vectors.iter().rev().for_each(|vector| vector.len.store(0, SeqCst));
        }
    }
}
