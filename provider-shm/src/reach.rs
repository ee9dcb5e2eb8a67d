//! The side that copies: writes, reads and atomics under the peer's grants, and fetches of rendezvous payloads.
//!
//! It goes through a mapping of the peer's arena, or through the kernel's copy calls. A path that fails, for whatever
//! reason, is given up for the rest of the connection, and the peer is told to use the ring in its place.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use smallvec::SmallVec;
use soft::{Frame, Kind, Placement, Spans};

use crate::access::{Accessor, FETCH, MAX_ACCESS, Vector};
use crate::descriptor::Descriptor;
use crate::grants::Offer;
use crate::peer::{Mapped, Peer, Views};
use crate::polling_peer::{self, PollingPeer};
use crate::segment::{ARMED, COPY_CALLS, MAPPING, NOT_IN_ARENA, Segment};

pub struct Reach {
    pub peer: Arc<Peer>,
    views: Views,
    accessor: Accessor,
    /// What [`Status::paths`](crate::segment::Status::paths) says.
    paths: u32,
    /// The last grant that was used, if all of it lies in one mapping.
    last: Option<(Offer, Mapped)>,
    /// The last key that was found to lead to the heap. While the peer polls, its grant need not be looked up.
    heap_key: Option<u32>,
    pub polling_peer: PollingPeer,
}

fn is_atomic(request: &Frame) -> bool {
    matches!(request.kind, Kind::FetchAdd | Kind::CompareSwap)
}

/// Whether the peer still lets its payloads be fetched.
#[inline(always)]
fn is_open(segment: &Segment) -> bool {
    segment.their_close_frame() == 0
}

impl Reach {
    pub fn new(segment: &Segment, peer: Arc<Peer>) -> Self {
        let paths = MAPPING | if peer.allows_copy_calls() { COPY_CALLS } else { 0 };
        segment.ours().paths.0.store(paths, Relaxed);
        Self {
            views: Views::new(peer.clone()),
            accessor: Accessor::new(peer.identity),
            peer,
            paths,
            last: None,
            heap_key: None,
            polling_peer: PollingPeer::default(),
        }
    }

    /// Whether the peer has cancelled a write or an atomic too late for this side to know if it took effect. Any other
    /// cancelled copy is repeated through the ring, since the peer may have cancelled it only to fence another.
    #[inline(always)]
    pub fn is_fenced(&self) -> bool {
        self.accessor.is_in_doubt
    }

    /// No copy follows a cancelled one.
    #[inline(always)]
    fn has_path(&mut self, segment: &Segment, path: u32) -> bool {
        if self.accessor.is_cancelled && self.paths != 0 {
            self.give_up(segment, MAPPING | COPY_CALLS, format_args!("the peer cancelled a copy"));
        }
        self.paths & path != 0
    }

    #[cold]
    fn give_up(&mut self, segment: &Segment, path: u32, why: std::fmt::Arguments<'_>) {
        log::info!("an shm connection falls back to its ring: {why}");
        self.paths &= !path;
        segment.ours().paths.0.store(self.paths, Relaxed);
    }

    #[inline(always)]
    fn map(&mut self, segment: &Segment, offset: u64, len: usize) -> Option<*mut u8> {
        if offset == NOT_IN_ARENA || !self.has_path(segment, MAPPING) {
            return None;
        }
        let start = self.views.map(offset, len as u64);
        if start.is_none() {
            self.give_up(segment, MAPPING, format_args!("the peer's buffers cannot be mapped"));
        }
        start
    }

    /// Makes a copy call, if `is_allowed` holds once the mark is set. Returns whether it copied all.
    fn call(
        &mut self,
        segment: &Segment,
        (key, address, len): (u32, u64, usize),
        is_allowed: impl FnOnce() -> bool,
        copy: impl FnOnce(&Peer, &[Vector]) -> io::Result<()>,
    ) -> bool {
        if !self.has_path(segment, COPY_CALLS) {
            return false;
        }
        let remote = self.accessor.begin_call(segment, key, address, len);
        let copied = is_allowed().then(|| copy(&self.peer, remote));
        self.end_call(segment, copied)
    }

    /// Clears the mark of a copy call, if one was made. Returns whether it copied all.
    fn end_call(&mut self, segment: &Segment, copied: Option<io::Result<()>>) -> bool {
        match (self.accessor.end(segment), copied) {
            // The peer's fence waits for a call that has begun, so one that copied all did so in time.
            (_, Some(Ok(()))) => return true,
            (true, Some(Err(error))) => self.give_up(segment, COPY_CALLS, format_args!("a copy call failed: {error}")),
            _ => {}
        }
        false
    }

    /// Clears the mark, whatever it holds by now.
    pub fn close(&mut self, segment: &Segment) {
        self.accessor.end(segment);
    }

    /// Fills `into` from a descriptor of the same length, which is at most [`MAX_ACCESS`]. Returns whether it could.
    pub fn fetch(&mut self, segment: &Segment, descriptor: Descriptor, into: Spans<'_>) -> bool {
        if let Some(source) = self.map(segment, descriptor.offset, descriptor.len as usize) {
            self.accessor.begin(segment, FETCH, descriptor.address, descriptor.len as usize);
            // SAFETY: that many bytes are mapped at `source`, and `into` was given to be filled.
            let copied = is_open(segment).then(|| unsafe { into.copy_from(source) });
            return self.accessor.end(segment) && copied.is_some();
        }
        let read = |peer: &Peer, remote: &[Vector]| peer.read(remote, into);
        is_open(segment) && self.call(segment, (FETCH, descriptor.address, into.len()), || is_open(segment), read)
    }

    /// Whether the peer's consumer is likely to take a request of this length from the ring at once. It may be, though its
    /// thread has been signalled: that thread can wait milliseconds for a CPU beside a consumer that polls.
    pub fn expects_poll(&self, segment: &Segment, len: u32) -> bool {
        len <= polling_peer::MAX_LEN
            && self.polling_peer.is_likely()
            && segment.theirs().wake_state.0.load(Relaxed) != ARMED
    }

    /// The grant under which [`place`](Self::place) would carry out a request.
    pub fn find_grant(&self, segment: &Segment, request: &Frame) -> Option<Offer> {
        let offer = Offer::find(segment, request.key);
        let offer = offer.filter(|offer| offer.allows(request) && !self.accessor.is_cancelled)?;
        let is_usable = match offer.offset_of(request.address) {
            NOT_IN_ARENA => {
                self.paths & COPY_CALLS != 0 && !is_atomic(request) && !self.expects_poll(segment, request.len)
            }
            offset => {
                self.paths & MAPPING != 0 && (!is_atomic(request) || (request.len == 8 && offset.is_multiple_of(8)))
            }
        };
        is_usable.then_some(offer)
    }

    /// Carries out a request on the peer's memory, if a grant allows it. `local` has the request's length.
    #[inline(always)]
    pub fn place(&mut self, segment: &Segment, request: &Frame, local: Spans<'_>) -> bool {
        if let Some((offer, mapped)) = &self.last
            && !is_atomic(request)
            && local.len() <= MAX_ACCESS
            && offer.allows(request)
        {
            let start = mapped.start().wrapping_add((request.address - offer.grant.address) as usize);
            // SAFETY: all of the grant is mapped, and it covers the request.
            if unsafe { place_mapped(&mut self.accessor, segment, offer, request, local, start) } {
                return true;
            }
        }
        // Copies made here keep the branch above from putting these in memory.
        self.place_anew(segment, Frame { ..*request }, local.first(local.len()))
    }

    /// If it gives up part of the way, the last byte has not landed, so the whole request can still go through the ring.
    #[inline(never)]
    fn place_anew(&mut self, segment: &Segment, request: Frame, local: Spans<'_>) -> bool {
        self.last = None;
        // An atomic on the heap has no copy call to count.
        if is_atomic(&request) {
            self.polling_peer.count_copy_call();
        }
        if self.heap_key == Some(request.key) && self.expects_poll(segment, request.len) {
            return false;
        }
        let Some(offer) = self.find_grant(segment, &request) else {
            self.heap_key = Offer::on_heap(segment, request.key).map(|_| request.key);
            return false;
        };
        let placed = (0..local.len()).step_by(MAX_ACCESS).all(|done| {
            let (address, local) = (request.address.wrapping_add(done as u64), local.after(done).first(MAX_ACCESS));
            self.place_part(segment, &offer, &Frame { address, ..request }, local)
        });
        self.last = self.views.keep(offer.offset, offer.grant.len).filter(|_| placed).map(|mapped| (offer, mapped));
        placed
    }

    /// Carries out as much of a list as one mark covers, and returns how many requests that was.
    pub fn place_list(&mut self, segment: &Segment, first: &Frame, list: &[Placement<'_>]) -> usize {
        let Some(offer) = Offer::find(segment, first.key) else { return 0 };
        let (mut bytes, mut offers) = (0, SmallVec::<[Offer; 8]>::from_iter([offer]));
        let is_covered = |Placement { key, address, local, .. }: &&Placement<'_>| {
            // One copy call takes any of the heap, but a mapping is of one grant.
            if offer.offset == NOT_IN_ARENA && offers.last().is_some_and(|last| last.grant.key != *key) {
                offers.extend(Offer::on_heap(segment, *key));
            }
            bytes += local.len();
            let request = Frame { key: *key, address: *address, len: local.len() as u32, ..*first };
            bytes <= MAX_ACCESS && offers.last().is_some_and(|last| last.allows(&request))
        };
        let (list, is_read) = (&list[..list.iter().take_while(is_covered).count()], first.kind == Kind::Read);
        let is_placed = if list.is_empty() {
            false
        } else if offer.offset == NOT_IN_ARENA {
            self.has_path(segment, COPY_CALLS) && {
                let remote = self.accessor.begin_list(segment, first.key, list, true);
                let copied = offers
                    .iter()
                    .all(|offer| offer.stands(segment))
                    .then(|| self.peer.copy_list(is_read, remote, list));
                self.end_call(segment, copied)
            }
        } else {
            self.copy_list(segment, &offer, list, is_read)
        };
        // No copy may follow one that was cancelled.
        self.last.take_if(|_| !is_placed);
        if is_placed { list.len() } else { 0 }
    }

    /// The grant covers the list.
    fn copy_list(&mut self, segment: &Segment, offer: &Offer, list: &[Placement<'_>], is_read: bool) -> bool {
        let mapped = self.has_path(segment, MAPPING).then(|| self.views.map(offer.offset, offer.grant.len));
        let Some(base) = mapped.flatten() else { return false };
        self.accessor.begin_list(segment, offer.grant.key, list, false);
        let stands = offer.stands(segment);
        let start = |placement: &Placement<'_>| base.wrapping_add((placement.address - offer.grant.address) as usize);
        let ranges = list.iter().filter(|_| stands).map(|placement| (placement.local, start(placement)));
        // Touching each range first has the processor look up their pages at the same time, and not one after another.
        // SAFETY: all of the grant is mapped at `base`, and no range is empty.
        ranges.clone().for_each(|(_, remote)| _ = unsafe { remote.read_volatile() });
        for (local, remote) in ranges {
            // SAFETY: as above, and `local` was given to be filled if this is a read.
            unsafe { if is_read { local.copy_from(remote) } else { local.copy_to(remote) } }
        }
        self.accessor.end(segment) && stands
    }

    fn place_part(&mut self, segment: &Segment, offer: &Offer, request: &Frame, local: Spans<'_>) -> bool {
        if offer.offset == NOT_IN_ARENA {
            let copy = if request.kind == Kind::Read { Peer::read } else { Peer::write };
            self.polling_peer.count_copy_call();
            let range = (request.key, request.address, local.len());
            return self.call(segment, range, || offer.stands(segment), |peer, remote| copy(peer, remote, local));
        }
        self.map(segment, offer.offset_of(request.address), local.len()).is_some_and(|start| {
            // SAFETY: that many bytes are mapped at `start`, which is aligned if the request is an atomic.
            unsafe { place_mapped(&mut self.accessor, segment, offer, request, local, start) }
        })
    }
}

/// # Safety
///
/// As for [`apply`].
#[inline(always)]
unsafe fn place_mapped(
    accessor: &mut Accessor,
    segment: &Segment,
    offer: &Offer,
    request: &Frame,
    local: Spans<'_>,
    remote: *mut u8,
) -> bool {
    accessor.begin(segment, request.key, request.address, local.len());
    // SAFETY: the caller's promise.
    let applied = offer.stands(segment) && unsafe { apply(request, local, remote, || Accessor::may_go_on(segment)) };
    if accessor.end(segment) {
        return applied;
    }
    accessor.is_in_doubt |= applied && request.kind != Kind::Read;
    false
}

/// Asks `may_go_on` before the one step that cannot be repeated, and returns whether it did all.
///
/// # Safety
///
/// `remote` is valid for the length of `local`, which is not empty; for an atomic that is 8 aligned bytes.
#[inline(always)]
unsafe fn apply(request: &Frame, local: Spans<'_>, remote: *mut u8, may_go_on: impl FnOnce() -> bool) -> bool {
    let len = local.len();
    // SAFETY: every access lies within `len` bytes of `remote`, `local` is written only for reads and atomics, and each
    // atomic is aligned.
    unsafe {
        match request.kind {
            Kind::Read => {
                local.copy_from(remote);
                Some(())
            }
            Kind::FetchAdd | Kind::CompareSwap => may_go_on().then(|| {
                local.copy_from(request.apply(AtomicU64::from_ptr(remote.cast())).to_ne_bytes().as_ptr());
            }),
            // Consumers spin on the end of a write, so it lands last, and as a whole word where it can.
            _ if len >= 8 && remote.add(len).cast::<u64>().is_aligned() => {
                local.first(len - 8).copy_to(remote);
                let end = AtomicU64::from_ptr(remote.add(len - 8).cast());
                may_go_on().then(|| end.store(u64::from_ne_bytes(local.last()), Release))
            }
            _ => {
                local.first(len - 1).copy_to(remote);
                let end = AtomicU8::from_ptr(remote.add(len - 1));
                may_go_on().then(|| end.store(u8::from_ne_bytes(local.last()), Release))
            }
        }
        .is_some()
    }
}

#[test]
fn a_cancelled_write_leaves_its_end_alone_and_a_cancelled_atomic_its_word() {
    for (kind, len, changed) in [(Kind::Write, 16, 8), (Kind::Write, 5, 4), (Kind::FetchAdd, 8, 0)] {
        let (request, mut remote) = (Frame { operand: 1, ..Frame::new(kind, len as u32) }, [0u64; 2]);
        // SAFETY: `remote` is aligned, and at least as long as the local bytes.
        let cancelled = |local: Spans<'_>| unsafe { apply(&request, local, remote.as_mut_ptr().cast(), || false) };
        assert!(!Spans::with_bytes(&mut vec![1; len], cancelled));
        assert_eq!(remote.map(u64::to_ne_bytes).concat(), [vec![1; changed], vec![0; 16 - changed]].concat());
    }
}
