//! What has arrived, and the credit that the peer is owed.

use std::collections::VecDeque;

use dat_core::{Buffer, Buffers, Completion, Op, RecvRequest};

use super::frame::{Kind, LARGE, MESSAGE_OVERHEAD, Payload, RECEIVES, SMALL, TRAILER_LEN, Trailer, WINDOW};
use super::{COOKIE, Interest, KEPT_ROOM, Pools, State};
use crate::Connection;

/// A sender that has filled the window hears of more room when there is this much.
const LEAST_ROOM: u64 = 16 << 10;

/// A frame that has passed its checks.
#[derive(Clone, Copy)]
pub(crate) struct Frame {
    kind: Kind,
    len: usize,
    rest: usize,
}

/// A message that has not been read, or some of a stream's bytes.
pub(crate) struct Message {
    /// Of its last frame, with no buffers.
    pub done: Completion,
    pub payload: Payload,
    /// The bytes that a stream has read.
    pub taken: usize,
    overhead: u64,
}

impl Message {
    pub fn bytes(&self) -> &[u8] {
        self.payload.at(self.taken)
    }

    fn cost(&self) -> u64 {
        self.bytes().len() as u64 + self.overhead
    }
}

pub(crate) struct Inbound {
    pub pools: Pools,
    /// They are posted before any frame that tells of them.
    pub to_post: Vec<RecvRequest>,
    pub(super) received: u64,
    pub(super) large_receives: u16,
    peer_wants_large: bool,
    /// The window's size, and how much of it has been filled and emptied since the connection began.
    window: u64,
    arrived: u64,
    consumed: u64,
    pub is_accepted: bool,
    /// What the peer was last told.
    told_received: u64,
    told_window_end: u64,
    told_accepted: bool,
    /// The start of a message, and the bytes still to come.
    pub(super) partial: Option<(Payload, usize)>,
    unread: VecDeque<Message>,
    pub offered: VecDeque<Buffer>,
    pub has_ended: bool,
    /// Whether messages are discarded as they come, and whether one has been.
    pub is_discarding: bool,
    pub(super) has_discarded: bool,
}

impl Inbound {
    pub fn new(mut pools: Pools, window: u64, is_accepted: bool) -> Self {
        let to_post = (0..RECEIVES).filter_map(|_| pools.take(SMALL)).map(|it| RecvRequest::new(it, COOKIE)).collect();
        Self {
            pools,
            to_post,
            received: 0,
            large_receives: 0,
            peer_wants_large: false,
            window: window.max(WINDOW),
            arrived: 0,
            consumed: 0,
            is_accepted,
            told_received: 0,
            told_window_end: WINDOW,
            told_accepted: is_accepted,
            partial: None,
            unread: VecDeque::new(),
            offered: VecDeque::new(),
            has_ended: false,
            is_discarding: false,
            has_discarded: false,
        }
    }

    fn window_end(&self) -> u64 {
        let size = if self.is_accepted { self.window } else { WINDOW };
        size.saturating_add(if self.is_discarding { self.arrived } else { self.consumed }).max(self.told_window_end)
    }

    /// Whether the peer's next message has to wait for the program.
    pub(super) fn is_full(&self) -> bool {
        self.arrived >= self.told_window_end
    }

    pub(super) fn owes_receives(&self) -> bool {
        self.received - self.told_received >= RECEIVES / 2
    }

    /// Whether the peer should hear of the window or the accept now, and not with the next frame that leaves anyway.
    pub fn has_news(&self) -> bool {
        let least = if self.is_full() { LEAST_ROOM } else { WINDOW / 4 };
        let room = self.window_end().saturating_sub(self.told_window_end.max(self.arrived));
        !self.has_ended && (room >= least || self.is_accepted != self.told_accepted)
    }

    /// Notes that a trailer is leaving, and gives its window's end.
    pub(super) fn tell(&mut self) -> u64 {
        self.told_received = self.received;
        self.told_accepted = self.is_accepted;
        self.told_window_end = self.window_end();
        self.told_window_end
    }

    /// The length of the buffer that this frame's message must be put together in, if it is too long for the heap.
    pub fn needs_buffer(&self, frame: Frame) -> Option<usize> {
        Some(frame.len + frame.rest).filter(|len| *len > LARGE && self.partial.is_none())
    }

    /// Posts another receive in the place of a used one. That may have to be the same buffer, and otherwise returns it.
    fn replace(&mut self, used: Buffer, is_kept: bool) -> Option<Buffer> {
        let len = if self.peer_wants_large && self.pools.has_large() { LARGE } else { SMALL };
        let will_do = !is_kept && used.capacity() == len + TRAILER_LEN;
        let (next, left) = match (!will_do).then(|| self.pools.take(len)).flatten() {
            Some(fresh) => (fresh, Some(used)),
            None => (used, None),
        };
        let bit = 1 << (self.received % RECEIVES);
        self.large_receives =
            if next.capacity() > LARGE { self.large_receives | bit } else { self.large_receives & !bit };
        self.received += 1;
        self.to_post.push(RecvRequest::new(next, COOKIE));
        left
    }

    /// Keeps a frame's bytes: in its buffer if another can be posted, else on the heap.
    fn keep(&mut self, buffer: Buffer) -> Payload {
        match self.replace(buffer, true) {
            Some(buffer) => Payload::Registered(buffer.into()),
            None => Payload::Heap(self.to_post.last().map_or(Vec::new(), |posted| posted.buffers[0].to_vec())),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }

    pub fn pop(&mut self) -> Option<Message> {
        let message = self.unread.pop_front()?;
        self.consumed += message.cost();
        if self.unread.is_empty() {
            self.unread.shrink_to(KEPT_ROOM);
        }
        Some(message)
    }

    pub fn put_back(&mut self, message: Message) {
        self.consumed -= message.cost();
        self.unread.push_front(message);
    }
}

impl State {
    /// Checks a receive's completion, and takes the credit that it brings.
    pub fn open_frame(&mut self, done: &mut Completion) -> Option<Frame> {
        self.is_over |= done.result.is_err();
        let checked = (done.result.is_ok() && !self.is_faulty).then(|| self.check_frame(done))?;
        checked.map_err(|cause| self.fault(cause)).ok()
    }

    fn check_frame(&mut self, done: &mut Completion) -> Result<Frame, String> {
        let ([buffer], COOKIE) = (&mut *done.buffers, done.cookie) else {
            return Err("a receive was posted on the connection's endpoint, past the connection".into());
        };
        let frame = if done.op == Op::ReceiveImmediate {
            super::frame::resize(buffer, 0);
            Frame { kind: Kind::Message, len: 0, rest: 0 }
        } else {
            let trailer = Trailer::strip(buffer).ok_or("the peer is no `Connection`, or one of another version")?;
            self.inbound.peer_wants_large = trailer.wants_large;
            self.inbound.pools.want(if trailer.wants_large { LARGE } else { 0 });
            self.take_credit(&trailer);
            Frame { kind: trailer.kind, len: buffer.len(), rest: trailer.rest.get() as usize }
        };
        let (inbound, whole) = (&self.inbound, frame.len.saturating_add(frame.rest));
        let longest = if inbound.is_accepted { Connection::MAX_MESSAGE } else { WINDOW as usize };
        let offence = match (frame.kind, &inbound.partial) {
            (Kind::Reset, _) => {
                return Err(format!("the peer reset the connection: {}", String::from_utf8_lossy(buffer)));
            }
            (Kind::Message, Some((_, rest))) if whole == *rest => return Ok(frame),
            (Kind::Credit | Kind::Bytes | Kind::End, _) if frame.rest > 0 => {
                "a frame that is no message has more parts"
            }
            (Kind::Credit, _) => return Ok(frame),
            (_, Some(_)) => "a message's parts do not add up",
            _ if inbound.has_ended => "it sent more after its end",
            (Kind::End, _) => return Ok(frame),
            _ if inbound.is_full() => "it sent past the window",
            _ if whole > longest => "it began a message that is too long",
            _ => return Ok(frame),
        };
        Err(format!("the peer broke the protocol: {offence}"))
    }

    /// `whole` is the empty buffer that [`Inbound::needs_buffer`] has asked for.
    pub fn take_frame(&mut self, frame: Frame, mut done: Completion, whole: Option<Buffer>) {
        let (inbound, Some(buffer)) = (&mut self.inbound, done.buffers.pop()) else { return };
        let overhead = if frame.kind == Kind::Message { MESSAGE_OVERHEAD } else { 0 };
        if matches!(frame.kind, Kind::Message | Kind::Bytes) && inbound.partial.is_none() {
            inbound.arrived += (frame.len + frame.rest) as u64 + overhead;
            if frame.rest > 0 {
                let heap = || Payload::Heap(Vec::with_capacity(frame.len + frame.rest));
                inbound.partial = Some((whole.map_or_else(heap, |whole| Payload::Registered(whole.into())), 0));
            } else if frame.len > 0 || frame.kind == Kind::Message {
                let payload = inbound.keep(buffer);
                return self.deliver(Message { done, payload, taken: 0, overhead });
            }
        }
        if let Some((payload, rest)) = inbound.partial.as_mut().filter(|_| frame.kind == Kind::Message) {
            payload.extend(&buffer);
            *rest = frame.rest;
        }
        self.to_drop.extend(inbound.replace(buffer, false).map(Buffers::from));
        if let Some((payload, _)) = inbound.partial.take_if(|(_, rest)| *rest == 0) {
            self.deliver(Message { done, payload, taken: 0, overhead });
        } else if frame.kind == Kind::End {
            inbound.has_ended = true;
            self.wake(Interest::Messages);
        }
    }

    fn deliver(&mut self, message: Message) {
        self.wake(Interest::Messages);
        let inbound = &mut self.inbound;
        inbound.has_discarded |= inbound.is_discarding;
        match (inbound.unread.back_mut(), &message.payload) {
            _ if inbound.is_discarding => self.to_drop.push(message.payload.into_buffers()),
            // However small a stream's writes, they take little more memory than their bytes.
            (Some(Message { payload: Payload::Heap(last), overhead: 0, .. }), Payload::Heap(bytes))
                if message.overhead == 0 && last.len() + bytes.len() <= LARGE =>
            {
                last.extend_from_slice(bytes);
            }
            _ => inbound.unread.push_back(message),
        }
    }

    /// Gives a stream up to `most` bytes, and returns how many that was.
    #[cfg(feature = "tokio")]
    pub fn read(&mut self, most: usize, mut take: impl FnMut(&[u8])) -> usize {
        let mut len = 0;
        while let Some(message) = self.inbound.unread.front_mut().filter(|_| len < most) {
            let part = message.bytes().len().min(most - len);
            take(&message.bytes()[..part]);
            message.taken += part;
            self.inbound.consumed += part as u64;
            len += part;
            if message.bytes().is_empty() {
                self.to_drop.extend(self.inbound.pop().map(|message| message.payload.into_buffers()));
            }
        }
        self.again |= self.inbound.has_news() || !self.to_drop.is_empty();
        len
    }
}
