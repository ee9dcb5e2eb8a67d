//! How work gets into a ring. On a connected endpoint that takes one lock, and allocates nothing.

use std::sync::Arc;

use super::{Control, DataPath, EndpointCore, EpState};
use crate::error::at_most;
use crate::memory::PendingBind;
use crate::provider::{self, Bind, EntryFlags, Segment, Side};
use crate::queue::QueueCore;
use crate::{Abilities, Buffers, DtoStatus, Error, Op, PostFlags, Result, Streams, Work};

/// One request or receive.
#[derive(Clone, Copy)]
pub(super) struct Post<'a> {
    /// Absent for a receive.
    pub work: Option<&'a Work>,
    pub segments: &'a [Segment],
    pub cookie: u64,
    pub flags: PostFlags,
}

/// Work for one ring.
pub(super) trait PostList {
    const SIDE: Side;

    fn count(&self) -> usize;

    fn get(&mut self, index: usize) -> Post<'_>;

    /// What holds a post's memory, unless the consumer vouches for it.
    fn buffers(&mut self, _index: usize) -> Option<&mut Buffers> {
        None
    }
}

/// The first post that was not queued, by its index, and why. Those before it were queued, and none after it.
pub(super) type ListResult = Result<(), (usize, Error)>;

/// The same in two registers, for the errors that are rare enough to be boxed.
type RingResult = Result<(), (usize, Box<Error>)>;

#[cold]
#[inline(never)]
fn unboxed((index, why): (usize, Box<Error>)) -> (usize, Error) {
    (index, *why)
}

#[inline(always)]
fn at_most_boxed(what: &'static str, size: u64, limit: u32) -> Result<(), Box<Error>> {
    #[cold]
    #[inline(never)]
    fn too_large(what: &'static str, size: u64, limit: u32) -> Box<Error> {
        Box::new(Error::TooLarge { what, size, limit: limit.into() })
    }
    if size > limit.into() { Err(too_large(what, size, limit)) } else { Ok(()) }
}

impl DataPath {
    /// Whether `count` posts, at least 1, can do without the control lock.
    #[inline(always)]
    pub(super) fn is_open_to(&self, side: Side, count: usize) -> bool {
        let ring = self.rings.side(side);
        ring.len() as usize + count.max(1) <= ring.open_depth as usize
    }

    /// Writes the first `count` of a list in their ring, which has room, and rings the doorbell once.
    ///
    /// # Safety
    ///
    /// The segments are as [`Ring::segments`](crate::provider::Ring::segments) promises.
    #[inline(always)]
    pub(super) unsafe fn post<L: PostList + ?Sized>(&mut self, list: &mut L, count: usize) -> RingResult {
        let mut queued = 0;
        // An iterator's fold would not be inlined, and a list of one would then pay for a loop.
        while queued < count {
            if let Err(why) = self.push(list, queued) {
                return self.start(list, queued).and(Err((queued, why)));
            }
            queued += 1;
        }
        self.start(list, queued)
    }

    #[inline(always)]
    fn push<L: PostList + ?Sized>(&mut self, list: &mut L, index: usize) -> Result<(), Box<Error>> {
        let Post { work, segments, cookie, flags } = list.get(index);
        let entry = if let Some(work) = work {
            self.check_request(work, segments)?;
            self.rings.requests.push_request(work, segments, cookie, flags)
        } else {
            at_most_boxed("the segment count", segments.len() as u64, self.shape.max_recv_segments)?;
            self.rings.receives.push(self.rings.receive_op, segments, cookie, EntryFlags::empty())
        };
        self.counters.work[entry.op as usize].posted += 1;
        if let Some(buffers) = list.buffers(index) {
            entry.buffers = std::mem::ManuallyDrop::new(std::mem::take(buffers));
        }
        Ok(())
    }

    /// Rings the doorbell for the first `queued` of a list, and takes back those that the provider refuses.
    #[inline(always)]
    fn start<L: PostList + ?Sized>(&mut self, list: &mut L, mut queued: usize) -> RingResult {
        if queued == 0 {
            return Ok(());
        }
        let Err(why) = self.ring_doorbell(L::SIDE) else { return Ok(()) };
        while queued > 0
            && let Some(buffers) = self.take_back(L::SIDE)
        {
            queued -= 1;
            list.buffers(queued).into_iter().zip([buffers]).for_each(|(place, buffers)| *place = buffers);
        }
        Err((queued, why))
    }

    /// Returns the window's new key.
    pub(super) fn post_bind(
        &mut self,
        pending: PendingBind,
        cookie: u64,
        flags: EntryFlags,
        window: &dyn provider::Window,
        bind: Option<Bind<'_>>,
    ) -> Result<u32> {
        if self.make_room(Side::Requests, 1) == 0 {
            return Err(Error::QueueFull { depth: self.depth(Side::Requests) });
        }
        self.rings.requests.push(Op::Bind, &[], cookie, flags);
        self.counters.work[Op::Bind as usize].posted += 1;
        let key = self.qp.bind(&mut self.rings, window, bind);
        if key.is_ok() || self.take_back(Side::Requests).is_none() {
            self.binds.push_back(pending);
        }
        self.rings.settle(provider::Sides::empty());
        key
    }

    /// Removes the newest entry, unless it has been started, and returns its buffers.
    #[cold]
    fn take_back(&mut self, side: Side) -> Option<Buffers> {
        let ring = self.rings.side_mut(side);
        let entry = (ring.started() != ring.posted() && ring.has_work()).then(|| ring.pop())?;
        self.counters.work[entry.op as usize].posted -= 1;
        Some(entry.take_buffers())
    }

    #[inline(always)]
    fn check_request(&self, work: &Work, segments: &[Segment]) -> Result<(), Box<Error>> {
        // A C consumer's count may be wrong, so the segments are read only after this.
        at_most_boxed("the segment count", segments.len() as u64, self.shape.max_request_segments)?;
        let len = Segment::total(segments);
        at_most_boxed("the message", len, self.max_message)?;
        // A datagram endpoint refuses both usual kinds alike, so neither need be put in memory for the call.
        match *work {
            Work::Send | Work::Write(_) if !self.shape.datagram => Ok(()),
            // Every adapter reads into one segment.
            Work::Read(_) if segments.len() == 1 && self.shape.max_reads_out > 0 && !self.shape.datagram => Ok(()),
            Work::Send | Work::Write(_) => self.check_rarer_boxed(&Work::Send, segments.len(), len),
            _ => self.check_rarer_boxed(work, segments.len(), len),
        }
    }

    #[inline(never)]
    fn check_rarer_boxed(&self, work: &Work, segments: usize, len: u64) -> Result<(), Box<Error>> {
        Ok(self.check_rarer_request(*work, segments, len)?)
    }

    fn check_rarer_request(&self, work: Work, segments: usize, len: u64) -> Result<()> {
        let attributes = self.rings.endpoint.as_ref().ok_or(Error::NeedsZone)?.header.adapter.attributes();
        if self.shape.datagram != matches!(work, Work::SendTo(_)) {
            return Err(Error::invalid("work", "datagram endpoints take `SendTo` alone, and reliable ones all else"));
        }
        match work {
            Work::Send | Work::Write(_) => Ok(()),
            Work::SendTo(_) => at_most("the datagram", len, attributes.limits.mtu),
            Work::SendWithInvalidate(_) => attributes.require(Abilities::WINDOWS, "sends that invalidate"),
            Work::WriteWithImmediate(..) => attributes.require(Abilities::IMMEDIATE, "immediate data"),
            Work::Read(_) | Work::FetchAdd(..) | Work::CompareSwap { .. } if self.shape.max_reads_out == 0 => {
                Err(Error::TooLarge { what: "the number of reads in flight", size: 1, limit: 0 })
            }
            Work::Read(_) => {
                at_most("the segment count of a read", segments as u64, attributes.limits.max_read_segments)
            }
            Work::FetchAdd(at, _) | Work::CompareSwap { at, .. } => {
                attributes.require(Abilities::ATOMICS, "atomics")?;
                if segments != 1 || len != 8 {
                    return Err(Error::invalid("buffers", "an atomic needs one buffer of 8 bytes"));
                }
                if !at.address.is_multiple_of(8) {
                    return Err(Error::invalid("remote address", "an atomic needs a multiple of 8"));
                }
                Ok(())
            }
        }
    }

    /// Grows a ring for up to `wanted` more entries, and returns how many its depth allows.
    fn make_room(&mut self, side: Side, wanted: usize) -> usize {
        self.retire_unreported(side);
        let depth = self.depth(side);
        let ring = self.rings.side_mut(side);
        let room = wanted.min(depth.saturating_sub(ring.len()) as usize);
        ring.reserve(ring.len() + room as u32);
        room
    }
}

impl EndpointCore {
    /// # Safety
    ///
    /// As for [`DataPath::post`].
    #[inline(always)]
    pub(super) unsafe fn post<L: PostList + ?Sized>(self: &Arc<Self>, list: &mut L) -> ListResult {
        let (mut path, count) = (self.path.lock(), list.count());
        if !path.is_open_to(L::SIDE, count) {
            drop(path);
            // SAFETY: the caller's promise.
            return unsafe { self.post_under_control(list) };
        }
        // SAFETY: the caller's promise.
        let result = unsafe { path.post(list, count) };
        drop(path);
        self.deferred.dispatch();
        result.map_err(unboxed)
    }

    /// Handles a ring with too little room, and every state but connected. Those need locks that come before the
    /// endpoint's.
    ///
    /// # Safety
    ///
    /// As for [`DataPath::post`].
    #[cold]
    #[inline(never)]
    unsafe fn post_under_control<L: PostList + ?Sized>(self: &Arc<Self>, list: &mut L) -> ListResult {
        self.header.adapter.dispatch();
        let count = list.count();
        let is_injected = count > 0 && list.get(0).flags.contains(PostFlags::INJECTED);
        let posted = self.control(|control| {
            if L::SIDE == Side::Receives && control.parts.shared.is_some() {
                return Err(Error::ReceivesAreShared);
            }
            if L::SIDE == Side::Requests {
                self.check_takes_requests(control, is_injected)?;
            }
            let events = control.parts.queue(L::SIDE).ok_or(Error::NeedsQueue(Streams::COMPLETIONS))?;
            if control.state == EpState::Disconnected {
                return Ok((0..count)
                    .try_for_each(|index| self.flush_at_once(list, index, events).map_err(|why| (index, why))));
            }
            let room = self.make_room(control, L::SIDE, count, is_injected);
            let mut path = self.path.lock();
            // Posts that did without the control lock may have taken some of it.
            let room = path.make_room(L::SIDE, room);
            // SAFETY: the caller's promise.
            let result = unsafe { path.post(list, room) }.map_err(unboxed);
            Ok(result.and_then(|()| {
                if room < count { Err((room, Error::QueueFull { depth: path.depth(L::SIDE) })) } else { Ok(()) }
            }))
        });
        posted.map_err(|why| (0, why))?
    }

    fn flush_at_once<L: PostList + ?Sized>(&self, list: &mut L, index: usize, events: &QueueCore) -> Result<()> {
        let depth = self.path.lock().depth(L::SIDE);
        events.post_flushed(depth, || {
            let mut path = self.path.lock();
            let Post { work, cookie, .. } = list.get(index);
            let op = work.map_or(path.rings.receive_op, Work::op);
            path.counters.work[op as usize].posted += 1;
            path.failed(op, cookie, list.buffers(index).map(std::mem::take).unwrap_or_default(), DtoStatus::Flushed)
        })
    }

    /// Returns how many of `wanted` posts there is room for. Finished work that has no event gives the consumer no
    /// reason to poll, and one who injects is told to repeat the call, so this polls for them.
    pub(super) fn make_room(&self, control: &Control, side: Side, wanted: usize, is_injected: bool) -> usize {
        let mut path = self.path.lock();
        let mut room = path.make_room(side, wanted);
        let ring = path.rings.side(side);
        if room < wanted && (is_injected || ring.len() > 0 && !ring.entry(ring.retired).wants_event()) {
            drop(path);
            control.parts.queue(side).inspect(|events| events.reap());
            path = self.path.lock();
            room = path.make_room(side, wanted);
        }
        if control.state == EpState::Connected {
            path.open(side);
        }
        room
    }

    pub(super) fn takes_requests(&self, control: &Control) -> bool {
        match control.state {
            EpState::Connected => true,
            // The consumer has a message from the peer, so it may answer while the connection event is on its way.
            EpState::ActivePending | EpState::CompletionPending => self.path.lock().is_confirmed,
            _ => false,
        }
    }

    fn check_takes_requests(self: &Arc<Self>, control: &mut Control, is_injected: bool) -> Result<()> {
        match control.state {
            // Nothing would tell of an injected message's flush.
            EpState::Disconnected if !is_injected => Ok(()),
            EpState::Unconnected if control.parts.shape.datagram => {
                self.ensure_transport(control)?;
                self.make_ready(control);
                Ok(())
            }
            _ if self.takes_requests(control) => Ok(()),
            state => Err(Error::WrongState { call: "post a request", state }),
        }
    }
}
