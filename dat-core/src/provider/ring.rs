//! A work queue: the only record of each piece of work, from its post to its event.

use std::mem::ManuallyDrop;

use super::{Segment, WorkId};
use crate::{Buffers, DatagramPeer, DtoStatus, Op, PostFlags, RemoteMemory, Work};

/// One of an endpoint's two work queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Sends, writes, reads, atomics and binds.
    Requests,
    /// Receives.
    Receives,
}

impl Side {
    /// In the order in which their events are delivered.
    pub const BOTH: [Self; 2] = [Self::Requests, Self::Receives];
}

bitflags::bitflags! {
    /// The low byte is an entry's [`PostFlags`].
    #[derive(Clone, Copy, Default)]
    pub(crate) struct EntryFlags: u16 {
        const SUPPRESS = PostFlags::SUPPRESS.bits() as u16;
        const INJECTED = PostFlags::INJECTED.bits() as u16;
        /// It has more than one segment, or none.
        const LIST = 1 << 8;
        /// Its key is that of a window which the message revokes.
        const INVALIDATES = 1 << 9;
        /// Its cookie is its slot in a shared receive queue.
        const SHARED = 1 << 10;
        /// A bind, or a receive that has immediate data.
        const RARE_OP = 1 << 11;
    }
}

/// One piece of posted work. [`Ring::work`] and [`Ring::segments`] describe it in full.
#[derive(Default)]
#[repr(C, align(64))]
pub struct WorkEntry {
    /// With a list, only its length counts: that of them all.
    pub(crate) segment: Segment,
    pub(crate) cookie: u64,
    /// Empty but between the post and the event.
    pub(crate) buffers: ManuallyDrop<Buffers>,
    pub(crate) remote_address: u64,
    pub(crate) key: u32,
    pub(crate) immediate: u32,
    /// For the provider's own use.
    pub tag: u32,
    pub(crate) flags: EntryFlags,
    pub(crate) op: Op,
    /// For the provider's own use. A post sets it to 0.
    pub stage: u8,
}

const _: () = assert!(size_of::<WorkEntry>() == 64);

impl WorkEntry {
    /// The kind of operation.
    #[inline(always)]
    pub fn op(&self) -> Op {
        self.op
    }

    /// The bytes in its segments, up to `u32::MAX`.
    #[inline(always)]
    pub fn byte_len(&self) -> u32 {
        self.segment.len
    }

    /// Its options. Ignore the bits that have no name.
    #[inline(always)]
    pub fn flags(&self) -> PostFlags {
        PostFlags::from_bits_retain(u32::from(self.flags.bits() as u8))
    }

    /// Whether its success makes an event. If not, the completion of later work may stand for its own.
    #[inline(always)]
    pub fn wants_event(&self) -> bool {
        !self.flags.intersects(EntryFlags::SUPPRESS | EntryFlags::INJECTED)
    }

    /// Its segment, if it has exactly one.
    #[inline(always)]
    pub fn only_segment(&self) -> Option<&Segment> {
        (!self.flags.contains(EntryFlags::LIST)).then_some(&self.segment)
    }

    /// Whether it is a [`Work::Send`] of one segment, with no fence.
    #[inline(always)]
    pub fn is_plain_send(&self) -> bool {
        let fence = EntryFlags::from_bits_retain(PostFlags::FENCE.bits() as u16);
        self.op == Op::Send && !self.flags.intersects(EntryFlags::LIST | EntryFlags::INVALIDATES | fence)
    }

    /// The peer's memory, for a write, a read or an atomic.
    #[inline(always)]
    pub fn remote(&self) -> RemoteMemory {
        RemoteMemory { address: self.remote_address, len: self.segment.len.into(), key: self.key }
    }

    #[inline(always)]
    pub(crate) fn take_buffers(&mut self) -> Buffers {
        std::mem::take(&mut *self.buffers)
    }
}

/// What only some entries have, and no entry has room for.
#[derive(Default)]
struct Details {
    segments: Vec<Segment>,
    operands: [u64; 2],
}

/// An endpoint's requests, or its receives, in the order of posting.
///
/// Entries are numbered modulo 2³², a connection's requests from 0, and three cursors divide them: `done ≤ started ≤ posted`. The core moves
/// [`posted`](Self::posted). A provider moves [`started`](Self::started) as it hands work to its transport, and
/// [`done`](Self::done) as that work succeeds. To send work again, it moves `started` back.
pub struct Ring {
    /// A power of two of them. They grow with the work that is in flight, so a deep queue that holds little stays in the cache.
    entries: Box<[WorkEntry]>,
    mask: u32,
    posted: u32,
    started: u32,
    done: u32,
    /// Where `done` stood when the endpoint's turn in its event queue began.
    pub(crate) turn_end: u32,
    /// The entries before this one have been turned into events.
    pub(crate) retired: u32,
    /// The entries that posts may fill with no other lock: none unless the endpoint is connected.
    pub(crate) open_depth: u32,
    /// One for each entry, from when the first needs one.
    details: Vec<Details>,
    pub(crate) base: WorkId,
    /// Why the entry at `done` failed.
    pub(crate) failure: Option<DtoStatus>,
}

impl Default for Ring {
    fn default() -> Self {
        Self {
            entries: Box::new([WorkEntry::default()]),
            mask: 0,
            posted: 0,
            started: 0,
            done: 0,
            turn_end: 0,
            retired: 0,
            open_depth: 0,
            details: Vec::new(),
            base: WorkId::default(),
            failure: None,
        }
    }
}

impl Ring {
    /// The number that the next post will get.
    #[inline(always)]
    pub fn posted(&self) -> u32 {
        self.posted
    }

    /// The number of the oldest entry that the provider has not started.
    #[inline(always)]
    pub fn started(&self) -> u32 {
        self.started
    }

    /// The number of the oldest entry that has not finished.
    #[inline(always)]
    pub fn done(&self) -> u32 {
        self.done
    }

    /// Whether any entry has not finished.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.done != self.posted
    }

    /// Moves [`started`](Self::started), to between `done` and `posted`.
    #[inline(always)]
    pub fn set_started(&mut self, number: u32) {
        debug_assert!(number.wrapping_sub(self.done) <= self.posted.wrapping_sub(self.done));
        self.started = number;
    }

    /// Moves [`started`](Self::started) past one more entry.
    #[inline(always)]
    pub fn start(&mut self) {
        self.set_started(self.started.wrapping_add(1));
    }

    #[inline(always)]
    fn index(&self, number: u32) -> usize {
        (number & self.mask) as usize
    }

    /// The entry with a number from `done` up to `posted`.
    #[inline(always)]
    pub fn entry(&self, number: u32) -> &WorkEntry {
        // SAFETY: the mask is one less than the number of entries.
        unsafe { self.entries.get_unchecked(self.index(number)) }
    }

    /// The same, to set the fields that are the provider's.
    #[inline(always)]
    pub fn entry_mut(&mut self, number: u32) -> &mut WorkEntry {
        let index = self.index(number);
        // SAFETY: the mask is one less than the number of entries.
        unsafe { self.entries.get_unchecked_mut(index) }
    }

    /// An entry's local memory.
    ///
    /// Until the entry is done, those of its segments that lie in a live region of the zone, and all that are small
    /// enough to be copied inline, are valid memory that the consumer leaves alone.
    #[inline(always)]
    pub fn segments(&self, number: u32) -> &[Segment] {
        match self.entry(number).only_segment() {
            Some(only) => std::slice::from_ref(only),
            None => self.details.get(self.index(number)).map_or(&[], |details| &details.segments),
        }
    }

    /// What a request is to do. A bind and a receive give `None`.
    #[inline(always)]
    pub fn work(&self, number: u32) -> Option<Work> {
        let entry = self.entry(number);
        let operands = || self.details.get(self.index(number)).map_or([0; 2], |details| details.operands);
        Some(match entry.op {
            Op::Send if entry.flags.contains(EntryFlags::INVALIDATES) => Work::SendWithInvalidate(entry.key),
            Op::Send => Work::Send,
            Op::Write => Work::Write(entry.remote()),
            Op::Read => Work::Read(entry.remote()),
            Op::WriteWithImmediate => Work::WriteWithImmediate(entry.remote(), entry.immediate),
            Op::FetchAdd => Work::FetchAdd(entry.remote(), operands()[0]),
            Op::CompareSwap => {
                let [expected, new] = operands();
                Work::CompareSwap { at: entry.remote(), expected, new }
            }
            Op::DatagramSend => Work::SendTo(DatagramPeer { route: entry.remote_address, queue_pair: entry.key }),
            Op::Receive | Op::ReceiveImmediate | Op::DatagramReceive | Op::Bind => return None,
        })
    }

    /// What a device's [`Completion`](super::Completion) names an entry by.
    #[inline(always)]
    pub fn id(&self, number: u32) -> WorkId {
        self.base.numbered(number)
    }

    /// The request at `done`, which has been started, has succeeded.
    #[inline(always)]
    pub fn complete(&mut self) {
        assert!(self.has_work(), "a provider completed work that was not posted");
        self.done = self.done.wrapping_add(1);
    }

    /// The requests that have been started have succeeded, up to the first for which `is_over` does not hold.
    #[inline(always)]
    pub fn complete_while(&mut self, is_over: impl Fn(&WorkEntry) -> bool) {
        let mut done = self.done;
        while done != self.started && is_over(self.entry(done)) {
            done = done.wrapping_add(1);
        }
        self.done = done;
    }

    /// The receive at `done` holds a message of `len` bytes.
    #[inline(always)]
    pub fn complete_receive(&mut self, len: u32) {
        let entry = self.entry_mut(self.done);
        entry.segment.len = len;
        entry.buffers.filled(len);
        self.complete();
    }

    /// The same for a message that has revoked the window with this key.
    pub fn complete_invalidating(&mut self, len: u32, key: u32) {
        let entry = self.entry_mut(self.done);
        entry.flags |= EntryFlags::INVALIDATES;
        entry.key = key;
        self.complete_receive(len);
    }

    /// A write of `len` bytes has used up the receive at `done`, to deliver `immediate`.
    pub fn complete_immediate(&mut self, len: u32, immediate: u32) {
        let entry = self.entry_mut(self.done);
        entry.flags |= EntryFlags::RARE_OP;
        entry.op = Op::ReceiveImmediate;
        entry.segment.len = len;
        entry.immediate = immediate;
        self.complete();
    }

    /// The entries that are posted and not retired.
    #[inline(always)]
    pub(crate) fn len(&self) -> u32 {
        self.posted.wrapping_sub(self.retired)
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.mask + 1
    }

    #[inline(always)]
    pub(crate) fn has_events(&self) -> bool {
        self.retired != self.done
    }

    /// Every entry before `number` has succeeded.
    #[inline(always)]
    pub(crate) fn set_done(&mut self, number: u32) {
        self.done = number;
    }

    /// Makes room for `len` entries in all.
    pub(crate) fn reserve(&mut self, len: u32) {
        if len <= self.capacity() {
            return;
        }
        let capacity = len.next_power_of_two().max(4);
        let mut entries: Box<[WorkEntry]> = (0..capacity).map(|_| WorkEntry::default()).collect();
        let mut details = Vec::new();
        details.resize_with(if self.details.is_empty() { 0 } else { capacity as usize }, Details::default);
        for number in (0..self.len()).map(|offset| self.retired.wrapping_add(offset)) {
            let (from, to) = (self.index(number), (number % capacity) as usize);
            std::mem::swap(&mut entries[to], &mut self.entries[from]);
            if let Some(old) = self.details.get_mut(from) {
                std::mem::swap(&mut details[to], old);
            }
        }
        self.entries = entries;
        self.details = details;
        self.mask = capacity - 1;
    }

    /// Adds an entry with no buffers. The caller has made room.
    #[inline(always)]
    pub(crate) fn push(&mut self, op: Op, segments: &[Segment], cookie: u64, mut flags: EntryFlags) -> &mut WorkEntry {
        debug_assert!(self.len() < self.capacity());
        let number = self.posted;
        let segment = if let [only] = segments {
            *only
        } else {
            flags |= EntryFlags::LIST;
            Segment { len: self.store_list(number, segments), ..Segment::default() }
        };
        self.posted = number.wrapping_add(1);
        let entry = self.entry_mut(number);
        entry.segment = segment;
        entry.cookie = cookie;
        entry.flags = flags;
        entry.op = op;
        entry.stage = 0;
        entry
    }

    /// The same for a request.
    #[inline(always)]
    pub(crate) fn push_request(
        &mut self,
        work: &Work,
        segments: &[Segment],
        cookie: u64,
        flags: PostFlags,
    ) -> &mut WorkEntry {
        let number = self.posted;
        match *work {
            Work::FetchAdd(_, addend) => self.details_mut(number).operands = [addend, 0],
            Work::CompareSwap { expected, new, .. } => self.details_mut(number).operands = [expected, new],
            _ => {}
        }
        let entry = self.push(work.op(), segments, cookie, EntryFlags::from_bits_retain(flags.bits() as u16));
        match *work {
            Work::Send => {}
            Work::SendWithInvalidate(key) => {
                entry.flags |= EntryFlags::INVALIDATES;
                entry.key = key;
            }
            Work::SendTo(peer) => (entry.remote_address, entry.key) = (peer.route, peer.queue_pair),
            Work::WriteWithImmediate(at, immediate) => {
                (entry.remote_address, entry.key) = (at.address, at.key);
                entry.immediate = immediate;
            }
            Work::Write(at) | Work::Read(at) | Work::FetchAdd(at, _) | Work::CompareSwap { at, .. } => {
                (entry.remote_address, entry.key) = (at.address, at.key);
            }
        }
        entry
    }

    /// Takes back the newest entry, which has not been started.
    pub(crate) fn pop(&mut self) -> &mut WorkEntry {
        self.posted = self.posted.wrapping_sub(1);
        self.entry_mut(self.posted)
    }

    /// Keeps an entry's segments, and returns their length.
    #[inline(never)]
    fn store_list(&mut self, number: u32, segments: &[Segment]) -> u32 {
        if !(segments.is_empty() && self.details.is_empty()) {
            segments.clone_into(&mut self.details_mut(number).segments);
        }
        u32::try_from(Segment::total(segments)).unwrap_or(u32::MAX)
    }

    #[inline(never)]
    fn details_mut(&mut self, number: u32) -> &mut Details {
        let index = self.index(number);
        self.details.resize_with(self.entries.len(), Details::default);
        &mut self.details[index]
    }

    /// Retires the oldest entry, which the caller turns into an event.
    #[inline(always)]
    pub(crate) fn retire(&mut self) -> &mut WorkEntry {
        let number = self.retired;
        self.retired = number.wrapping_add(1);
        self.entry_mut(number)
    }

    /// Follows the retiring of every entry, finished or not.
    pub(crate) fn flushed(&mut self) {
        [self.posted, self.started, self.done, self.turn_end, self.retired] = [0; 5];
    }
}
