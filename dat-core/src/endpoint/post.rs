//! The consumer's posts. Each is a list for [`EndpointCore::post`], most of them a list of one.

use std::mem::MaybeUninit;

use super::posting::{Entry, Owned};
use super::work_queue::{Report, Slot};
use super::{Endpoint, Side};
use crate::error::at_most;
use crate::provider::{MAX_LIST, RecvEntry, Segment, SendEntry, WorkId};
use crate::{Binding, Buffers, Error, Op, PostFlags, Refused, RemoteMemory, Result, Streams, Window, Work};

/// One request of a list for [`Endpoint::post_list`]. The fields are the arguments of [`Endpoint::post`].
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_send_wr")]
pub struct WorkRequest {
    /// The operation.
    pub work: Work,
    /// Its local side.
    pub buffers: Buffers,
    /// What its completion carries.
    pub cookie: u64,
    /// Its options: none at first.
    pub flags: PostFlags,
}

impl WorkRequest {
    /// Describes a request.
    #[inline]
    pub fn new(work: Work, buffers: impl Into<Buffers>, cookie: u64) -> Self {
        Self { work, buffers: buffers.into(), cookie, flags: PostFlags::empty() }
    }
}

/// One receive of a list for [`Endpoint::post_recv_list`].
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_recv_wr")]
pub struct RecvRequest {
    /// Where the message goes.
    pub buffers: Buffers,
    /// What its completion carries.
    pub cookie: u64,
}

impl RecvRequest {
    /// Describes a receive.
    #[inline]
    pub fn new(buffers: impl Into<Buffers>, cookie: u64) -> Self {
        Self { buffers: buffers.into(), cookie }
    }
}

/// Work that owns its buffers. It is reached by pointer, since its entry refers to it while the buffers are taken.
trait WithBuffers {
    type Entry<'a>: Entry;

    /// # Safety
    ///
    /// `this` is the only way to the value while the entry is used. Its segments are not read after [`take`](Self::take).
    unsafe fn entry<'a>(this: *mut Self) -> Self::Entry<'a>;

    /// # Safety
    ///
    /// `this` is the only way to the value.
    unsafe fn take(this: *mut Self) -> Owned;
}

impl WithBuffers for WorkRequest {
    type Entry<'a> = SendEntry<'a>;

    #[inline(always)]
    unsafe fn entry<'a>(this: *mut Self) -> SendEntry<'a> {
        // SAFETY: the caller's promise.
        unsafe { SendEntry::unchecked(&(*this).work, (*this).buffers.segments(false), (*this).flags) }
    }

    #[inline(always)]
    unsafe fn take(this: *mut Self) -> Owned {
        // SAFETY: the caller's promise.
        unsafe { Owned { cookie: (*this).cookie, buffers: std::mem::take(&mut (*this).buffers) } }
    }
}

impl WithBuffers for RecvRequest {
    type Entry<'a> = RecvEntry<'a>;

    #[inline(always)]
    unsafe fn entry<'a>(this: *mut Self) -> RecvEntry<'a> {
        // SAFETY: the caller's promise.
        RecvEntry::new(WorkId::default(), unsafe { (*this).buffers.segments(true) })
    }

    #[inline(always)]
    unsafe fn take(this: *mut Self) -> Owned {
        // SAFETY: the caller's promise.
        unsafe { Owned { cookie: (*this).cookie, buffers: std::mem::take(&mut (*this).buffers) } }
    }
}

/// Posts that take buffers. Each that succeeds gets exactly one completion, with its cookie and its buffers.
///
/// Receives can be posted in any state. Requests need a connected endpoint, or a disconnected one, which flushes them.
impl Endpoint {
    /// The longest message that [`inject`](Self::inject) takes.
    pub const MAX_INJECT: usize = 256;

    /// Posts a receive, which the peer's next send fills.
    #[inline(always)]
    pub fn post_recv(&self, buffers: impl Into<Buffers>, cookie: u64) -> Result<(), Refused> {
        self.post_one(RecvRequest::new(buffers, cookie))
    }

    /// Posts a [`Work::Send`].
    #[inline(always)]
    pub fn post_send(&self, buffers: impl Into<Buffers>, cookie: u64) -> Result<(), Refused> {
        self.post(Work::Send, buffers, cookie, PostFlags::empty())
    }

    /// Posts a [`Work::Write`].
    #[inline(always)]
    pub fn post_write(&self, buffers: impl Into<Buffers>, to: RemoteMemory, cookie: u64) -> Result<(), Refused> {
        self.post(Work::Write(to), buffers, cookie, PostFlags::empty())
    }

    /// Posts a [`Work::Read`].
    #[inline(always)]
    pub fn post_read(&self, buffers: impl Into<Buffers>, from: RemoteMemory, cookie: u64) -> Result<(), Refused> {
        self.post(Work::Read(from), buffers, cookie, PostFlags::empty())
    }

    /// Posts any request. A bad key, range or right fails in the completion, not here.
    #[inline(always)]
    pub fn post(&self, work: Work, buffers: impl Into<Buffers>, cookie: u64, flags: PostFlags) -> Result<(), Refused> {
        self.post_one(WorkRequest { work, buffers: buffers.into(), cookie, flags: flags & PostFlags::all() })
    }

    /// Posts requests in order, and removes those that it posted. After an error, the one that was refused is first in
    /// `requests`, with the later ones behind it.
    ///
    /// Each 32 cost one lock and one doorbell. Another thread's posts may come between two such parts.
    pub fn post_list(&self, requests: &mut Vec<WorkRequest>) -> Result<()> {
        requests.iter_mut().for_each(|request| request.flags &= PostFlags::all());
        self.post_many(requests)
    }

    /// As [`post_list`](Self::post_list), for receives.
    pub fn post_recv_list(&self, receives: &mut Vec<RecvRequest>) -> Result<()> {
        self.post_many(receives)
    }

    /// Sends a copy of up to [`MAX_INJECT`](Self::MAX_INJECT) bytes, in order with the other requests. It has no
    /// completion, whether it succeeds or not: if it fails, the connection ends, and that event's cause counts the
    /// messages that may not have arrived. A graceful disconnect that cannot deliver them all ends as
    /// [`Broken`](crate::ConnChange::Broken).
    ///
    /// It takes one of the request queue's slots until the peer has it. While all are taken, the call fails with
    /// [`Error::QueueFull`], and can be repeated. That needs no poll, unless the completions of earlier requests have
    /// filled the event queue. On an endpoint that is not connected it fails too.
    pub fn inject(&self, message: &[u8]) -> Result<()> {
        at_most("the injected message", message.len() as u64, Self::MAX_INJECT as u64)?;
        let requests = self.0.work_queue(Side::Requests);
        let spare = requests.lock().inject_buffers.pop();
        let mut buffer = match spare {
            Some(buffer) => buffer,
            None => self.config()?.zone.ok_or(Error::NeedsZone)?.buffer(Self::MAX_INJECT)?,
        };
        buffer.assign(message)?;
        let request = WorkRequest { flags: PostFlags::INJECTED, ..WorkRequest::new(Work::Send, buffer, 0) };
        self.post_one(request).map_err(|Refused { why, mut buffers }| {
            if matches!(why, Error::QueueFull { .. }) {
                requests.lock().inject_buffers.extend(buffers.pop());
            }
            why
        })
    }

    #[inline(always)]
    fn post_one<R: WithBuffers>(&self, mut request: R) -> Result<(), Refused> {
        let request = &raw mut request;
        // SAFETY: the request is reached only through this pointer, and `post` reads no segment after it has taken the
        // buffers. The work queue then owns them until the completion.
        unsafe {
            let posted = self.0.post(&mut [R::entry(request)], move |_| R::take(request));
            posted.map_err(|(_, why)| Refused { why, buffers: R::take(request).buffers })
        }
    }

    fn post_many<R: WithBuffers>(&self, requests: &mut Vec<R>) -> Result<()> {
        let (mut posted, mut room) = (0, [const { MaybeUninit::uninit() }; MAX_LIST]);
        let result = requests.chunks_mut(MAX_LIST).try_for_each(|part| {
            let (first, len) = (part.as_mut_ptr(), part.len());
            // SAFETY: as in `post_one`, for each of the part's requests. The first `len` entries are written.
            let result = unsafe {
                (0..len).for_each(|index| _ = room[index].write(R::entry(first.add(index))));
                let list: &mut [R::Entry<'_>] = std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), len);
                self.0.post(list, move |index| R::take(first.add(index)))
            };
            posted += result.as_ref().map_or_else(|(index, _)| *index, |()| len);
            result
        });
        requests.drain(..posted);
        result.map_err(|(_, why)| why)
    }

    /// Posts a request on the consumer's own memory. The segment list can be reused at once.
    ///
    /// # Safety
    ///
    /// Until the work completes or its region is freed, each segment is valid memory, no reference to it exists if the
    /// work writes to it, and nothing else writes to it.
    #[inline(always)]
    pub unsafe fn post_raw(&self, work: &Work, segments: &[Segment], cookie: u64, flags: PostFlags) -> Result<()> {
        let list = &mut [SendEntry::unchecked(work, segments, flags & PostFlags::all())];
        // SAFETY: the caller vouches for the segments.
        unsafe { self.0.post(list, move |_| Owned { cookie, buffers: Buffers::none() }) }.map_err(|(_, why)| why)
    }

    /// Posts reads or writes whose bytes may land in any order. Only the last reports a success. After an error, some
    /// may have been posted.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[doc(hidden)]
    pub unsafe fn post_unordered(&self, requests: &[(Work, [Segment; 1])], cookie: u64) -> Result<()> {
        let mut left = requests.len();
        requests.chunks(MAX_LIST).try_for_each(|part| {
            let mut list: [_; MAX_LIST] = std::array::from_fn(|index| {
                let (work, segment) = part.get(index).unwrap_or(&part[0]);
                let report = if index + 1 == left { PostFlags::empty() } else { PostFlags::SUPPRESS };
                SendEntry::unchecked(work, segment, PostFlags::UNORDERED | report)
            });
            left -= part.len();
            // SAFETY: the caller vouches for the segments.
            unsafe { self.0.post(&mut list[..part.len()], move |_| Owned { cookie, buffers: Buffers::none() }) }
                .map_err(|(_, why)| why)
        })
    }

    /// Posts a receive into the consumer's own memory.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    pub unsafe fn post_recv_raw(&self, segments: &[Segment], cookie: u64) -> Result<()> {
        let list = &mut [RecvEntry::new(WorkId::default(), segments)];
        // SAFETY: the caller vouches for the segments.
        unsafe { self.0.post(list, move |_| Owned { cookie, buffers: Buffers::none() }) }.map_err(|(_, why)| why)
    }

    /// Binds a window for this endpoint's peer, under a new key that revokes its old one, and posts an
    /// [`Event::Bound`](crate::Event::Bound). Later requests follow the bind, so the next send can carry the result.
    pub fn bind(&self, window: &Window, binding: &Binding, cookie: u64, flags: PostFlags) -> Result<RemoteMemory> {
        self.post_bind(window, Some(binding), cookie, flags)
    }

    /// Revokes a window's key, and posts an [`Event::Bound`](crate::Event::Bound). If the provider cannot yet revoke the
    /// key, this and [`bind`](Self::bind) fail and leave the window as it was.
    pub fn unbind(&self, window: &Window, cookie: u64, flags: PostFlags) -> Result<()> {
        self.post_bind(window, None, cookie, flags).map(drop)
    }

    /// The provider may wait for a peer here. Pollers take the work queue's lock under their event queue's, so the call
    /// is made under the control lock alone.
    fn post_bind(
        &self,
        window: &Window,
        binding: Option<&Binding>,
        cookie: u64,
        flags: PostFlags,
    ) -> Result<RemoteMemory> {
        self.0.header.adapter.dispatch();
        self.0.control(|control| {
            if !self.0.takes_requests(control) {
                return Err(Error::WrongState { call: "bind a window", state: control.state });
            }
            let events = control.parts.queue(Side::Requests).ok_or(Error::NeedsQueue(Streams::COMPLETIONS))?;
            if control.parts.shape.datagram {
                return Err(Error::Unsupported("windows on a datagram endpoint"));
            }
            let (transport, zone) =
                control.transport.as_ref().zip(control.parts.zone.as_ref()).ok_or(Error::NeedsZone)?;
            let requests = self.0.work_queue(Side::Requests);
            if requests.lock().admit(0, 0).is_err() {
                self.0.reap_unreported(Side::Requests, events);
            }
            let mut queue = requests.lock();
            let id = queue.admit(0, 0)?;
            let bind = window.pending_bind(&transport.connection, queue.counters.work[Op::Bind as usize].posted);
            let report = Report::of(flags & PostFlags::all());
            queue.begin_bind(Slot { cookie, buffers: Buffers::none(), len: 0, op: Op::Bind, report }, bind.clone());
            drop(queue);
            let granted = bind.post((&*transport.provider, zone), id, binding, flags);
            requests.lock().end_bind(granted.is_ok());
            granted
        })
    }
}
