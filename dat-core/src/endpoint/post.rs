//! The consumer's posts. Each is a list for [`EndpointCore::post`], most of them a list of one.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::posting::{Post, PostList};
use super::{DataPath, Endpoint, PathLock};
use crate::error::at_most;
use crate::provider::{EntryFlags, Segment, Side};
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

impl PostList for [WorkRequest] {
    const SIDE: Side = Side::Requests;

    #[inline(always)]
    fn count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn get(&mut self, index: usize) -> Post<'_> {
        let WorkRequest { work, buffers, cookie, flags } = &mut self[index];
        Post { work: Some(work), segments: buffers.segments(false), cookie: *cookie, flags: *flags }
    }

    #[inline(always)]
    fn buffers(&mut self, index: usize) -> Option<&mut Buffers> {
        Some(&mut self[index].buffers)
    }
}

impl PostList for [RecvRequest] {
    const SIDE: Side = Side::Receives;

    #[inline(always)]
    fn count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn get(&mut self, index: usize) -> Post<'_> {
        let RecvRequest { buffers, cookie } = &mut self[index];
        Post { work: None, segments: buffers.segments(true), cookie: *cookie, flags: PostFlags::empty() }
    }

    #[inline(always)]
    fn buffers(&mut self, index: usize) -> Option<&mut Buffers> {
        Some(&mut self[index].buffers)
    }
}

/// One post on the consumer's own memory.
#[derive(Clone, Copy)]
struct Raw<'a, const IS_REQUEST: bool>(Post<'a>);

impl<'a> Raw<'a, true> {
    #[inline(always)]
    fn request(work: &'a Work, segments: &'a [Segment], cookie: u64, flags: PostFlags) -> Self {
        Self(Post { work: Some(work), segments, cookie, flags: flags & PostFlags::all() })
    }
}

impl<'a> Raw<'a, false> {
    #[inline(always)]
    fn receive(segments: &'a [Segment], cookie: u64) -> Self {
        Self(Post { work: None, segments, cookie, flags: PostFlags::empty() })
    }
}

impl<const IS_REQUEST: bool> PostList for Raw<'_, IS_REQUEST> {
    const SIDE: Side = if IS_REQUEST { Side::Requests } else { Side::Receives };

    #[inline(always)]
    fn count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn get(&mut self, _: usize) -> Post<'_> {
        self.0
    }
}

/// The arguments of [`Endpoint::post_unordered`].
struct Unordered<'a>(&'a [(Work, [Segment; 1])], u64);

impl PostList for Unordered<'_> {
    const SIDE: Side = Side::Requests;

    fn count(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn get(&mut self, index: usize) -> Post<'_> {
        let (work, segments) = &self.0[index];
        let report = if index + 1 == self.0.len() { PostFlags::empty() } else { PostFlags::SUPPRESS };
        Post { work: Some(work), segments, cookie: self.1, flags: PostFlags::UNORDERED | report }
    }
}

/// A way to an endpoint's lock that does not keep the endpoint alive, for a C handle. It may be stale, so each post
/// checks the endpoint's context under the lock, and gives `None` if the [`Endpoint`] must be asked.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Doorbell(usize);

impl Doorbell {
    /// As a word, to keep in an atomic.
    pub fn to_word(self) -> usize {
        self.0
    }

    /// # Safety
    ///
    /// `word` is 0, or came from [`to_word`](Self::to_word).
    #[inline(always)]
    pub unsafe fn from_word(word: usize) -> Self {
        Self(word)
    }

    /// # Safety
    ///
    /// As for [`Endpoint::post_raw`].
    #[inline(always)]
    pub unsafe fn post_raw(
        self,
        context: u64,
        work: &Work,
        segments: &[Segment],
        cookie: u64,
        flags: PostFlags,
    ) -> Option<Result<(), Box<Error>>> {
        // SAFETY: the caller's promise.
        unsafe { self.post(context, Raw::request(work, segments, cookie, flags)) }
    }

    /// # Safety
    ///
    /// As for [`Endpoint::post_raw`].
    #[inline(always)]
    pub unsafe fn post_recv_raw(
        self,
        context: u64,
        segments: &[Segment],
        cookie: u64,
    ) -> Option<Result<(), Box<Error>>> {
        // SAFETY: the caller's promise.
        unsafe { self.post(context, Raw::receive(segments, cookie)) }
    }

    #[inline(always)]
    unsafe fn post<L: PostList>(self, context: u64, mut post: L) -> Option<Result<(), Box<Error>>> {
        // SAFETY: the word is 0 or a lock's address, and such a lock is never freed.
        let mut path = unsafe { ptr::with_exposed_provenance::<PathLock>(self.0).as_ref() }?.lock();
        let endpoint = path.rings.endpoint.as_deref()?;
        if endpoint.header.context.load(Relaxed) != context || !path.is_open_to(L::SIDE, 1) {
            return None;
        }
        // SAFETY: the rings keep their endpoint until it ends, which needs the lock that is held here.
        let deferred = unsafe { &*ptr::from_ref(&*endpoint.deferred) };
        // SAFETY: the caller vouches for the segments.
        let result = unsafe { path.post(&mut post, 1) };
        if deferred.is_pending() {
            DataPath::dispatch(path);
        }
        Some(result.map_err(|(_, why)| why))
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
        self.post_one([RecvRequest::new(buffers, cookie)])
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
        self.post_one([WorkRequest { work, buffers: buffers.into(), cookie, flags: flags & PostFlags::all() }])
    }

    /// Posts requests in order, and removes those that it posted. After an error, the one that was refused is first in
    /// `requests`, with the later ones behind it.
    ///
    /// The list costs one lock and one doorbell.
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
        let spare = self.0.path.lock().inject_buffers.pop();
        let mut buffer = match spare {
            Some(buffer) => buffer,
            None => self.config()?.zone.ok_or(Error::NeedsZone)?.buffer(Self::MAX_INJECT)?,
        };
        buffer.assign(message)?;
        let request = WorkRequest { flags: PostFlags::INJECTED, ..WorkRequest::new(Work::Send, buffer, 0) };
        self.post_one([request]).map_err(|Refused { why, mut buffers }| {
            if matches!(why, Error::QueueFull { .. }) {
                self.0.path.lock().inject_buffers.extend(buffers.pop());
            }
            why
        })
    }

    #[inline(always)]
    fn post_one<R>(&self, mut list: [R; 1]) -> Result<(), Refused>
    where
        [R]: PostList,
    {
        // SAFETY: the segments are the buffers, which the ring owns until the completion.
        let posted = unsafe { self.0.post(&mut list[..]) };
        posted.map_err(|(_, why)| Refused { why, buffers: list.buffers(0).map(std::mem::take).unwrap_or_default() })
    }

    fn post_many<R>(&self, list: &mut Vec<R>) -> Result<()>
    where
        [R]: PostList,
    {
        if list.is_empty() {
            return Ok(());
        }
        // SAFETY: as in `post_one`.
        let result = unsafe { self.0.post(&mut list[..]) };
        list.drain(..result.as_ref().map_or_else(|(index, _)| *index, |()| list.len()));
        result.map_err(|(_, why)| why)
    }

    /// See [`Doorbell`].
    #[doc(hidden)]
    pub fn doorbell(&self) -> Doorbell {
        Doorbell(ptr::from_ref(self.0.path).expose_provenance())
    }

    /// Posts a request on the consumer's own memory. The segment list can be reused at once.
    ///
    /// # Safety
    ///
    /// Until the work completes or its region is freed, each segment is valid memory, no reference to it exists if the
    /// work writes to it, and nothing else writes to it.
    #[inline(always)]
    pub unsafe fn post_raw(&self, work: &Work, segments: &[Segment], cookie: u64, flags: PostFlags) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.0.post(&mut Raw::request(work, segments, cookie, flags)) }.map_err(|(_, why)| why)
    }

    /// Posts reads or writes whose bytes may land in any order. Only the last reports a success. After an error, some
    /// may have been posted.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[doc(hidden)]
    pub unsafe fn post_unordered(&self, requests: &[(Work, [Segment; 1])], cookie: u64) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.0.post(&mut Unordered(requests, cookie)) }.map_err(|(_, why)| why)
    }

    /// Posts a receive into the consumer's own memory.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    pub unsafe fn post_recv_raw(&self, segments: &[Segment], cookie: u64) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.0.post(&mut Raw::receive(segments, cookie)) }.map_err(|(_, why)| why)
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
            control.parts.queue(Side::Requests).ok_or(Error::NeedsQueue(Streams::COMPLETIONS))?;
            if control.parts.shape.datagram {
                return Err(Error::Unsupported("windows on a datagram endpoint"));
            }
            let (transport, zone) =
                control.transport.as_ref().zip(control.parts.zone.as_ref()).ok_or(Error::NeedsZone)?;
            if self.0.make_room(control, Side::Requests, 1, false) == 0 {
                return Err(Error::QueueFull { depth: control.parts.shape.max_requests });
            }
            // Other posts wait for the control lock meanwhile, so the room is still there when the window is ready.
            let mut path = self.0.path.lock();
            let open_depth = std::mem::take(&mut path.rings.requests.open_depth);
            let pending = window.pending_bind(&transport.connection, path.counters.work[Op::Bind as usize].posted);
            drop(path);
            let flags = EntryFlags::RARE_OP | EntryFlags::from_bits_retain((flags & PostFlags::all()).bits() as u16);
            let granted = pending.post(zone, binding, |window, bind| {
                self.0.path.lock().post_bind(pending.clone(), cookie, flags, window, bind)
            });
            self.0.path.lock().rings.requests.open_depth = open_depth;
            granted
        })
    }
}
