//! Posting work. On a connected endpoint a post takes one lock of the core's, and allocates nothing.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::work_queue::{NOT_PLAIN, Slot, WorkQueue};
use super::{Control, Endpoint, EndpointCore, EpState, PlainPost, Side};
use crate::error::at_most;
use crate::provider::{self, Segment};
use crate::queue::QueueCore;
use crate::{
    Abilities, Attributes, Binding, Buffers, DtoStatus, Error, Op, PostFlags, Refused, RemoteMemory, Result, Streams,
    Window, Work,
};

/// Posts that take buffers. Each that succeeds gets exactly one completion, with its cookie and its buffers.
///
/// Receives can be posted in any state. Requests need a connected endpoint, or a disconnected one, which flushes them.
impl Endpoint {
    /// Posts a receive, which the peer's next send fills.
    #[inline(always)]
    pub fn post_recv(&self, buffers: impl Into<Buffers>, cookie: u64) -> Result<(), Refused> {
        self.post_buffers(buffers.into(), cookie, Job::Receive)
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
        self.post_buffers(buffers.into(), cookie, Job::Request(&work, flags))
    }

    #[inline(always)]
    fn post_buffers(&self, buffers: Buffers, cookie: u64, job: Job<'_>) -> Result<(), Refused> {
        let unposted = match (job.plain(), buffers.into_only()) {
            (Some((post, suppress)), Ok(buffer)) => {
                let buffer = ManuallyDrop::new(buffer);
                let segment = buffer.segment(matches!(job, Job::Receive));
                if let Some(mut queue) = self.0.work_queue(post.side()).lock_quickly(false)
                    // SAFETY: the segment is the buffer, which the work queue owns from a successful post to its
                    // completion. It is not dropped here in that case.
                    && unsafe { queue.post_plain(post, segment, Some(&buffer), cookie, suppress) }
                {
                    return Ok(());
                }
                ManuallyDrop::into_inner(buffer).into()
            }
            (None, Ok(buffer)) => buffer.into(),
            (_, Err(buffers)) => buffers,
        };
        self.post_any_buffers(unposted, cookie, job)
    }

    #[inline(never)]
    fn post_any_buffers(&self, mut buffers: Buffers, cookie: u64, job: Job<'_>) -> Result<(), Refused> {
        let segments = buffers.segments(matches!(job, Job::Receive));
        // SAFETY: the segments are the buffers, which the work queue owns until the completion.
        let posted = unsafe { self.0.submit(&mut Post::new(job, &segments, &mut buffers, cookie)) };
        posted.map_err(|why| Refused { why, buffers })
    }

    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    unsafe fn post_segments(&self, job: Job<'_>, segments: &[Segment], cookie: u64) -> Result<()> {
        if let (Some((post, suppress)), [segment]) = (job.plain(), segments)
            && let Some(mut queue) = self.0.work_queue(post.side()).lock_quickly(false)
            // SAFETY: the caller vouches for the segment.
            && unsafe { queue.post_plain(post, segment, None, cookie, suppress) }
        {
            return Ok(());
        }
        // SAFETY: the caller vouches for the segments.
        unsafe { self.0.submit(&mut Post::new(job, segments, &mut Buffers::none(), cookie)) }
    }

    /// Posts a request on the consumer's own memory. The segment list can be reused at once.
    ///
    /// # Safety
    ///
    /// Until the work completes or its region is freed, each segment is valid memory, no reference to it exists if the
    /// work writes to it, and nothing else writes to it.
    #[inline]
    pub unsafe fn post_raw(&self, work: &Work, segments: &[Segment], cookie: u64, flags: PostFlags) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.post_segments(Job::Request(work, flags), segments, cookie) }
    }

    /// Posts a receive into the consumer's own memory.
    ///
    /// # Safety
    ///
    /// As for [`post_raw`](Self::post_raw).
    #[inline]
    pub unsafe fn post_recv_raw(&self, segments: &[Segment], cookie: u64) -> Result<()> {
        // SAFETY: the caller vouches for the segments.
        unsafe { self.post_segments(Job::Receive, segments, cookie) }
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
            if requests.lock().admit(0).is_err() {
                self.0.reap_suppressed(Side::Requests, events);
            }
            let mut queue = requests.lock();
            let id = queue.admit(0)?;
            let bind = window.pending_bind(&transport.connection, queue.counters.work[Op::Bind as usize].posted);
            queue.begin_bind(Slot {
                plain_id: NOT_PLAIN,
                cookie,
                buffers: Buffers::none(),
                bind: Some(Box::new(bind.clone())),
                len: 0,
                op: Op::Bind,
                suppress: flags.contains(PostFlags::SUPPRESS),
            });
            drop(queue);
            let granted = bind.post((&*transport.provider, zone), id, binding, flags);
            requests.lock().end_bind(granted.is_ok());
            granted
        })
    }
}

#[derive(Clone, Copy)]
enum Job<'a> {
    Receive,
    Request(&'a Work, PostFlags),
}

impl Job<'_> {
    /// Its form for the short cut, if it has one, and whether it is suppressed.
    #[inline(always)]
    fn plain(self) -> Option<(PlainPost, bool)> {
        let (work, flags) = match self {
            Job::Receive => return Some((PlainPost::Receive, false)),
            Job::Request(work, flags) if PostFlags::SUPPRESS.contains(flags) => (work, flags),
            _ => return None,
        };
        let post = match *work {
            Work::Send => PlainPost::Send,
            Work::Write(to) => PlainPost::Write(to),
            Work::Read(from) => PlainPost::Read(from),
            _ => return None,
        };
        Some((post, !flags.is_empty()))
    }
}

struct Post<'a> {
    job: Job<'a>,
    segments: &'a [Segment],
    /// Emptied only when the work is queued.
    buffers: &'a mut Buffers,
    cookie: u64,
}

impl<'a> Post<'a> {
    #[inline(always)]
    fn new(job: Job<'a>, segments: &'a [Segment], buffers: &'a mut Buffers, cookie: u64) -> Self {
        Self { job, segments, buffers, cookie }
    }

    fn side(&self) -> Side {
        if matches!(self.job, Job::Receive) { Side::Receives } else { Side::Requests }
    }

    fn slot(&mut self, queue: &WorkQueue, len: u64) -> Slot {
        let (op, flags) = match self.job {
            Job::Receive => (queue.receive_op(), PostFlags::empty()),
            Job::Request(work, flags) => (work.op(), flags),
        };
        let (buffers, suppress) = (std::mem::take(self.buffers), flags.contains(PostFlags::SUPPRESS));
        Slot { plain_id: NOT_PLAIN, cookie: self.cookie, buffers, bind: None, len: len as u32, op, suppress }
    }

    /// Checks the work and hands it to the provider. Returns the slot that the caller must queue.
    ///
    /// # Safety
    ///
    /// As for [`provider::Ep::post`].
    unsafe fn hand_over(
        &mut self,
        queue: &WorkQueue,
        provider: &dyn provider::Ep,
        attributes: &Attributes,
    ) -> Result<Slot> {
        let id = queue.admit(self.segments.len())?;
        match self.job {
            Job::Receive => {
                // SAFETY: the caller vouches for the segments.
                unsafe { provider.post_recv(id, self.segments) }?;
                Ok(self.slot(queue, 0))
            }
            Job::Request(work, flags) => {
                let len = check_request(work, self.segments, queue, attributes)?;
                // SAFETY: the caller vouches for the segments.
                unsafe { provider.post(id, work, self.segments, flags) }?;
                Ok(self.slot(queue, len))
            }
        }
    }
}

/// Returns the request's length.
fn check_request(work: &Work, segments: &[Segment], queue: &WorkQueue, attributes: &Attributes) -> Result<u64> {
    let len = Segment::total(segments);
    at_most("the message", len, attributes.limits.max_message)?;
    if queue.datagram != matches!(work, Work::SendTo(_)) {
        return Err(Error::invalid("work", "datagram endpoints take `SendTo` alone, and reliable ones all else"));
    }
    match work {
        Work::Send | Work::Write(_) => {}
        Work::SendTo(_) => at_most("the datagram", len, attributes.limits.mtu)?,
        Work::SendWithInvalidate(_) => attributes.require(Abilities::WINDOWS, "sends that invalidate")?,
        Work::WriteWithImmediate(..) => attributes.require(Abilities::IMMEDIATE, "immediate data")?,
        Work::Read(_) | Work::FetchAdd(..) | Work::CompareSwap { .. } if !queue.may_read => {
            return Err(Error::TooLarge { what: "the number of reads in flight", size: 1, limit: 0 });
        }
        Work::Read(_) => {
            at_most("the segment count of a read", segments.len() as u64, attributes.limits.max_read_segments)?
        }
        Work::FetchAdd(at, _) | Work::CompareSwap { at, .. } => {
            attributes.require(Abilities::ATOMICS, "atomics")?;
            if segments.len() != 1 || len != 8 {
                return Err(Error::invalid("buffers", "an atomic needs one buffer of 8 bytes"));
            }
            if !at.address.is_multiple_of(8) {
                return Err(Error::invalid("remote address", "an atomic needs a multiple of 8"));
            }
        }
    }
    Ok(len)
}

impl EndpointCore {
    /// # Safety
    ///
    /// As for [`provider::Ep::post`].
    #[inline(never)]
    unsafe fn submit(self: &Arc<Self>, post: &mut Post<'_>) -> Result<()> {
        let adapter = &self.header.adapter;
        let mut queue = self.work_queue(post.side()).lock();
        // SAFETY: the caller vouches for the segments.
        let handed = queue.open().map(|provider| unsafe { post.hand_over(&queue, provider, adapter.attributes()) });
        if let Some(Ok(slot)) = handed {
            queue.push(slot);
            drop(queue);
            return adapter.settled(Ok(()));
        }
        drop(queue);
        match handed {
            Some(Err(error)) if !matches!(error, Error::QueueFull { .. }) => adapter.settled(Err(error)),
            // SAFETY: the caller vouches for the segments.
            _ => unsafe { self.submit_slowly(post) },
        }
    }

    /// Handles a full queue, and every state but connected.
    ///
    /// # Safety
    ///
    /// As for [`provider::Ep::post`].
    #[cold]
    unsafe fn submit_slowly(self: &Arc<Self>, post: &mut Post<'_>) -> Result<()> {
        let side = post.side();
        self.header.adapter.dispatch();
        self.control(|control| {
            if side == Side::Receives && control.parts.shared.is_some() {
                return Err(Error::ReceivesAreShared);
            }
            self.check_state(control, post)?;
            let events = control.parts.queue(side).ok_or(Error::NeedsQueue(Streams::COMPLETIONS))?;
            if control.state == EpState::Disconnected {
                return events.post_with(|| {
                    let mut queue = self.work_queue(side).lock();
                    let slot = post.slot(&queue, 0);
                    queue.counters.work[slot.op as usize].posted += 1;
                    queue.fail(self.header.origin(), slot, DtoStatus::Flushed)
                });
            }
            self.reap_suppressed(side, events);
            let mut queue = self.work_queue(side).lock();
            let slot = match &control.transport {
                Some(transport) => {
                    // SAFETY: the caller vouches for the segments.
                    unsafe { post.hand_over(&queue, &*transport.provider, self.header.adapter.attributes()) }?
                }
                None => queue.admit(post.segments.len()).map(|_| post.slot(&queue, 0))?,
            };
            queue.push(slot);
            if side == Side::Receives && queue.open().is_none() {
                control.early_receives.push(post.segments.into());
            }
            Ok(())
        })
    }

    /// Finished work that was suppressed gives the consumer no reason to harvest.
    fn reap_suppressed(&self, side: Side, events: &QueueCore) {
        if self.work_queue(side).lock().slots.front().is_some_and(|slot| slot.suppress) {
            events.reap();
        }
    }

    fn takes_requests(&self, control: &Control) -> bool {
        match control.state {
            EpState::Connected => true,
            // The consumer has a message from the peer, so it may answer while the connection event is on its way.
            EpState::ActivePending | EpState::CompletionPending => self.work_queue(Side::Receives).lock().saw_data,
            _ => false,
        }
    }

    fn check_state(self: &Arc<Self>, control: &mut Control, post: &Post<'_>) -> Result<()> {
        match (post.job, control.state) {
            (Job::Receive, _) | (_, EpState::Disconnected) => Ok(()),
            (_, EpState::Unconnected) if control.parts.shape.datagram => {
                self.ensure_transport(control)?;
                self.make_ready(control);
                Ok(())
            }
            _ if self.takes_requests(control) => Ok(()),
            (_, state) => Err(Error::WrongState { call: "post a request", state }),
        }
    }
}
