//! A rail's endpoint, with its queue and its buffers.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use dat_core::raw::Segment;
use dat_core::{
    Access, Completion, ConnChange, DtoStatus, Endpoint, EndpointConfig, Event, EventQueue, Op, PostFlags, Work,
};

use super::posting::Posted;
use crate::device::{Device, Scratch};
use crate::session::{Ending, FRAME_LEN, FRAMES, LONGEST_PIECE, RailId, RailInfo, Session};
use crate::{Result, Transport};

const DEPTH: u32 = 1024;
/// Only one frame in so many reports that it has left.
const FRAMES_PER_REPORT: u32 = FRAMES / 2;
/// A slow socket shows that it is moving by the requests that it finishes.
const LONGEST_TCP_REQUEST: usize = 128 << 10;

/// The endpoint comes first, so that it is dropped before the memory of its requests.
pub(super) struct Wire {
    pub endpoint: Endpoint,
    queue: EventQueue,
    /// A ring of [`FRAMES`] frames.
    frames: Scratch,
    /// How many have been filled, and how many posted.
    filled: u32,
    sent: u32,
    lens: [usize; FRAMES as usize],
    /// One for each piece in flight.
    pub posted: VecDeque<Option<Posted>>,
    pub requests: Vec<(Work, [Segment; 1])>,
    pub request_len: usize,
    depth: u32,
    /// Those that the session has yet to hear of.
    pub events: Vec<Event>,
    pub failure: Option<(Ending, String)>,
    pub device: Arc<Device>,
}

impl connect::Prepared for Wire {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn queue(&self) -> &EventQueue {
        &self.queue
    }

    fn keep(&mut self, event: Event) {
        self.events.push(event);
    }
}

impl Wire {
    /// Makes one that is ready to connect or accept.
    pub fn new(device: Arc<Device>) -> Result<Self> {
        let (adapter, limits) = (&device.adapter, device.adapter.attributes().limits);
        let depth = DEPTH.min(limits.max_depth).min(limits.max_events / 2).max(2 * FRAMES);
        let queue = adapter.create_queue(depth + FRAMES + 2)?;
        let mut config = EndpointConfig::new(&device.zone, &queue);
        config.shape.max_requests = depth;
        config.shape.max_receives = FRAMES;
        config.shape.max_request_segments = 1;
        config.shape.max_recv_segments = 1;
        // A session cannot tell a rail that waits seconds for its card to resend from one that is dead.
        config.shape.resends_early = true;
        config.shape.max_reads_in = limits.max_reads_in;
        config.shape.max_reads_out = limits.max_reads_out;
        let (endpoint, pool) = (adapter.create_endpoint(&config)?, device.zone.pool(FRAMES as usize, FRAME_LEN)?);
        for buffer in std::iter::from_fn(|| pool.take()) {
            endpoint.post_recv(buffer, 0).map_err(|refused| refused.why)?;
        }
        device.scratch()?;
        let longest = if device.transport == Transport::Tcp { LONGEST_TCP_REQUEST } else { LONGEST_PIECE as usize };
        Ok(Self {
            endpoint,
            queue,
            frames: Scratch::new(&device.zone, FRAMES as usize * FRAME_LEN, Access::empty())?,
            filled: 0,
            sent: 0,
            lens: [0; FRAMES as usize],
            posted: VecDeque::new(),
            requests: Vec::new(),
            request_len: longest.min(limits.max_message as usize),
            depth,
            events: Vec::new(),
            failure: None,
            device,
        })
    }

    pub fn info(&self, id: RailId, path: usize, lane: u8) -> Result<RailInfo> {
        let (requests, scratch) = ((self.depth - FRAMES) as usize, self.device.scratch()?.remote());
        Ok(RailInfo { id, path, lane, requests, request_len: self.request_len, scratch })
    }

    pub fn fail(&mut self, error: impl Into<crate::Error>) {
        self.failure.get_or_insert_with(|| (Ending::Broken, error.into().to_string()));
    }

    /// Takes back the waker, so that polls alone run the transport.
    pub fn disarm(&self, waker: &Waker) {
        self.queue.forget_task(waker);
    }

    #[inline]
    pub fn poll(&mut self) {
        if let Err(error) = self.queue.try_next_many(&mut self.events) {
            self.fail(error);
        }
    }

    /// Takes all the events, and has the next wake the waker. This ends, since nothing is posted meanwhile.
    pub fn arm(&mut self, waker: &Waker) {
        loop {
            match self.queue.poll_next(&mut Context::from_waker(waker)) {
                Poll::Ready(Ok(event)) => self.events.push(event),
                Poll::Ready(Err(error)) => return self.fail(error),
                Poll::Pending => return,
            }
        }
    }

    /// Finds whether the events end the connection, and why.
    #[inline]
    pub fn check_events(&mut self) {
        if !self.events.iter().all(|event| matches!(event, Event::Completion(done) if done.result.is_ok())) {
            self.find_cause();
        }
    }

    #[cold]
    fn find_cause(&mut self) {
        // A disconnect has posted the event that gives its cause by the time that its state can be read.
        self.endpoint.state();
        self.arm(Waker::noop());
        let status = self.events.iter().find_map(|event| match event {
            Event::Completion(done) => done.result.err().filter(|status| *status != DtoStatus::Flushed),
            _ => None,
        });
        let end = self.events.iter().find_map(|event| match event {
            Event::Connection(event) if event.change != ConnChange::Established => Some(event),
            _ => None,
        });
        let is_flushed =
            self.events.iter().any(|event| matches!(event, Event::Completion(done) if done.result.is_err()));
        let how = match (status, end.map(|end| end.change)) {
            (Some(DtoStatus::Transport), _) => Ending::Unreachable,
            (_, Some(ConnChange::Disconnected)) => Ending::Disconnected,
            _ => Ending::Broken,
        };
        let cause = end.map(|end| end.cause.to_string()).or(status.map(|status| status.to_string()));
        if let Some(cause) = cause.or_else(|| is_flushed.then(|| "the device failed the endpoint".into())) {
            self.failure = Some((how, cause));
        }
        self.events.retain(|event| matches!(event, Event::Completion(done) if done.result.is_ok()));
    }

    /// Tells the session of the events, which are all successes.
    #[inline]
    pub fn report(&self, id: RailId, session: &mut Session) {
        for event in &self.events {
            match event {
                Event::Completion(Completion { op: Op::Receive, buffers, .. }) => {
                    session.handle_frame(id, buffers.first().map_or(&[], |buffer| &buffer[..]));
                }
                Event::Completion(Completion { op: Op::Send, .. }) => session.handle_frames_sent(id, FRAMES_PER_REPORT),
                _ => session.handle_piece_done(id),
            }
        }
        if let Some((how, cause)) = &self.failure {
            session.handle_ended(id, *how, cause);
        }
    }

    /// Follows [`report`](Self::report), with no lock held.
    #[inline]
    pub fn repost_receives(&mut self) {
        let mut refusal = None;
        for event in self.events.drain(..) {
            if let Event::Completion(Completion { op: Op::Receive, buffers, .. }) = event {
                refusal = self.endpoint.post_recv(buffers, 0).err().or(refusal);
            }
        }
        if let Some(refused) = refusal {
            self.fail(refused.why);
        }
    }

    /// Takes the frames that the session has for this rail.
    #[inline]
    pub fn fill_frames(&mut self, id: RailId, session: &mut Session) {
        while session.has_frame(id) {
            let slot = (self.filled % FRAMES) as usize;
            // SAFETY: the slot lies in the ring. The session has room for a frame only once the one that was there has left.
            let frame = unsafe { &mut *self.frames.at(slot * FRAME_LEN).cast::<[u8; FRAME_LEN]>() };
            let Some(len) = session.fill_frame(id, frame) else { return };
            self.lens[slot] = len;
            self.filled = self.filled.wrapping_add(1);
        }
    }

    pub fn has_unposted_frames(&self) -> bool {
        self.sent != self.filled
    }

    /// Returns whether there were any.
    #[inline]
    pub fn post_frames(&mut self) -> bool {
        let has_any = self.has_unposted_frames();
        while self.has_unposted_frames() {
            let slot = (self.sent % FRAMES) as usize;
            self.sent = self.sent.wrapping_add(1);
            let flags =
                if self.sent.is_multiple_of(FRAMES_PER_REPORT) { PostFlags::empty() } else { PostFlags::SUPPRESS };
            let segment = self.frames.segment(slot * FRAME_LEN, self.lens[slot]);
            // SAFETY: the ring outlives the endpoint, and the slot is not filled again until a later send has completed.
            if let Err(error) = unsafe { self.endpoint.post_raw(&Work::Send, &[segment], 0, flags) } {
                self.fail(error);
            }
        }
        has_any
    }

    /// The bytes of the reads and writes that have finished.
    pub fn progress(&self) -> u64 {
        let counters = self.endpoint.counters();
        counters.bytes(Op::Read) + counters.bytes(Op::Write)
    }

    /// An endpoint has also ended if its adapter has closed.
    pub fn free(&self) -> bool {
        let is_freed = matches!(self.endpoint.free(), Ok(()) | Err(dat_core::Error::Freed(_)));
        // What it wrote last must not appear in a GPU later. One that cannot flush runs no kernel either.
        let _ = self.device.flush();
        is_freed
    }
}

/// For [`connect`], which asks for an endpoint once it has chosen the adapter.
pub(super) fn maker(agent: &Arc<crate::agent::AgentCore>) -> impl Fn(&connect::Device) -> io::Result<Wire> + use<> {
    let agent = agent.clone();
    move |adapter| Ok(Wire::new(agent.devices.get(adapter)?)?)
}
