//! What leaves next: the frames of the oldest request, or credit.

use dat_core::{Buffer, Buffers, PostFlags, Work};
use zerocopy::IntoBytes;

use super::frame::{Kind, LARGE, MAGIC, Payload, RECEIVES, SMALL, TRAILER_LEN, Trailer, WINDOW, append, resize};
use super::requests::{Origin, Posted, Request};
use super::{Interest, Pools, Slot, State};

pub(crate) struct Post {
    pub work: Work,
    pub buffers: Buffers,
    pub flags: PostFlags,
}

pub(crate) struct Outbound {
    pub pools: Pools,
    /// The peer's receives that have been posted to, and those that it has replaced.
    pub(super) sent: u64,
    replaced: u64,
    large_receives: u16,
    /// How much of the peer's window all requests so far take, how much those that have begun take, and where it ends.
    pub(super) queued: u64,
    pub(super) begun: u64,
    window_end: u64,
    peer_is_accepted: bool,
    /// The frames still to be sent so that the peer gets its large receives back. Nothing else can end a posted receive.
    pub(super) padding: u64,
    /// The number of a stream's last request.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub last_write: u64,
    pub has_ended: bool,
}

impl Outbound {
    pub fn new(pools: Pools, peer_is_accepted: bool) -> Self {
        Self {
            pools,
            sent: 0,
            replaced: 0,
            large_receives: 0,
            queued: 0,
            begun: 0,
            window_end: WINDOW,
            peer_is_accepted,
            padding: 0,
            last_write: 0,
            has_ended: false,
        }
    }

    fn credits(&self) -> u64 {
        RECEIVES.saturating_sub(self.sent.saturating_sub(self.replaced))
    }

    /// The last credit is only for a frame that returns the peer's. So two sides never wait for each other.
    fn has_spare_credit(&self) -> bool {
        self.credits() > 1
    }

    /// Whether a request waits for the peer's program.
    pub(super) fn holds_back(&self, request: &Request) -> bool {
        let needs_accept = !self.peer_is_accepted && request.kind.is_some() && request.payload.len() as u64 > WINDOW;
        request.framed == 0 && request.cost() > 0 && (self.begun >= self.window_end || needs_accept)
    }

    fn may_post(&self, request: &Request) -> bool {
        !request.takes_receive() || (self.has_spare_credit() && !self.holds_back(request))
    }
}

impl State {
    pub(super) fn take_credit(&mut self, trailer: &Trailer) {
        let outbound = &mut self.outbound;
        outbound.replaced = trailer.received.get();
        outbound.large_receives = trailer.large_receives.get();
        outbound.peer_is_accepted |= trailer.is_accepted;
        if trailer.window_end.get() > outbound.window_end {
            outbound.window_end = trailer.window_end.get();
            self.wake(Interest::Requests);
        }
    }

    /// Ends this side's stream or messages.
    pub fn end_outbound(&mut self) {
        if !std::mem::replace(&mut self.outbound.has_ended, true) {
            let ticket = self.requests.ticket(Slot::Internal);
            self.queue(Request::new(ticket, Some(Kind::End), Payload::Heap(Vec::new())));
        }
    }

    /// Takes as much of a stream's `bytes` as the peer has room for, so that delivering them needs no reader.
    #[cfg(feature = "tokio")]
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let room = self.outbound.window_end.saturating_sub(self.outbound.queued);
        let mut len = bytes.len().min(room.min(LARGE as u64) as usize);
        if len == 0 {
            return 0;
        }
        // Small writes join one that is waiting anyway.
        if let Some(last) = self.requests.waiting.back_mut().filter(|last| last.room() > 0) {
            len = len.min(last.room());
            last.payload.extend(&bytes[..len]);
            self.outbound.queued += len as u64;
            return len;
        }
        let mut payload = match self.outbound.pools.take_spare(len) {
            Some(buffer) => Payload::Registered(buffer.into()),
            // A buffer will come back sooner than a second copy would pay.
            None if len > SMALL && self.outbound.pools.has_large() && !self.requests.is_empty() => return 0,
            None => Payload::Heap(Vec::new()),
        };
        payload.extend(&bytes[..len]);
        let ticket = self.requests.ticket(Slot::Unawaited(0));
        self.outbound.last_write = self.requests.last_number();
        self.queue(Request { is_in_zone: true, ..Request::new(ticket, Some(Kind::Bytes), payload) });
        len
    }

    fn has_slot(&self) -> bool {
        self.established && !self.is_over && !self.is_faulty && self.requests.posted.len() < self.max_requests
    }

    /// The oldest request, if it can be posted now.
    fn next_request(&self) -> Option<&Request> {
        self.requests.waiting.front().filter(|next| self.has_slot() && self.outbound.may_post(next))
    }

    /// The length of the next post, if it is a read or a write.
    pub fn next_transfer_len(&self) -> usize {
        self.next_request().filter(|next| next.kind.is_none()).map_or(0, |next| next.payload.len())
    }

    /// Counts the next post as made, and gives it. It leaves out a read or a write of over `longest` bytes.
    pub fn next_post(&mut self, longest: usize) -> Option<Post> {
        let kind = self.next_request().map(|next| next.kind);
        if let Some(post) = kind.flatten().and_then(|kind| self.next_frame(kind)).or_else(|| self.next_credit()) {
            return Some(post);
        }
        let is_due = kind == Some(None) && self.next_transfer_len() <= longest;
        let request = is_due.then(|| self.requests.waiting.pop_front())??;
        let (cost, len) = (request.cost(), request.payload.len());
        self.outbound.sent += u64::from(request.takes_receive());
        self.outbound.begun += cost;
        self.requests.posted.push_back(Posted { ticket: Some(request.ticket), len, origin: Origin::Transfer { cost } });
        Some(Post { work: request.work, buffers: request.payload.into_buffers(), flags: request.flags })
    }

    fn next_credit(&mut self) -> Option<Post> {
        let Self { inbound, outbound, .. } = self;
        let has_news = outbound.has_spare_credit() && (inbound.has_news() || outbound.padding > 0);
        let is_due = has_news || (inbound.owes_receives() && outbound.credits() > 0);
        let mut frame = (is_due && self.has_slot()).then(|| self.outbound.pools.take(0))??;
        self.seal(&mut frame, Kind::Credit, 0);
        self.requests.posted.push_back(Posted { ticket: None, len: 0, origin: Origin::Copied(None) });
        Some(Post { work: Work::Send, buffers: frame.into(), flags: PostFlags::empty() })
    }

    fn next_frame(&mut self, kind: Kind) -> Option<Post> {
        let (outbound, request) = (&mut self.outbound, self.requests.waiting.front_mut()?);
        let is_large = outbound.large_receives >> (outbound.sent % RECEIVES) & 1 == 1;
        let (room, left) = (if is_large { LARGE } else { SMALL }, request.payload.len() - request.framed);
        let cost = if request.framed == 0 { request.cost() } else { 0 };
        outbound.pools.want(left);
        let (mut frame, mut origin, rest) = match request.take_whole(room) {
            Some(mut buffer) => {
                resize(&mut buffer, left + TRAILER_LEN);
                let covered = *buffer.last_chunk()?;
                resize(&mut buffer, left);
                (buffer, Origin::Extended(covered), 0)
            }
            None => {
                let len = left.min(if outbound.pools.has_large() { room } else { SMALL });
                let mut frame = outbound.pools.take(len)?;
                while frame.len() < len {
                    let bytes = request.payload.at(request.framed + frame.len());
                    let part = bytes.len().min(len - frame.len());
                    append(&mut frame, &bytes[..part]);
                }
                request.framed += len;
                (frame, Origin::Copied(None), left - len)
            }
        };
        outbound.begun += cost;
        let (mut work, mut ticket, flags) = (Work::Send, None, request.flags);
        if rest == 0 {
            let request = self.requests.waiting.pop_front()?;
            (work, ticket) = (request.work, Some(request.ticket));
            if let Origin::Copied(source) = &mut origin {
                *source = Some(request.payload.into_buffers());
            }
        }
        self.requests.posted.push_back(Posted { ticket, len: frame.len(), origin });
        self.seal(&mut frame, kind, if kind == Kind::Message { rest } else { 0 });
        Some(Post { work, buffers: frame.into(), flags })
    }

    fn seal(&mut self, frame: &mut Buffer, kind: Kind, rest: usize) {
        let trailer = Trailer {
            window_end: self.inbound.tell().into(),
            received: self.inbound.received.into(),
            rest: (rest as u32).into(),
            large_receives: self.inbound.large_receives.into(),
            kind,
            wants_large: self.outbound.pools.has_large(),
            is_accepted: self.inbound.is_accepted,
            magic: MAGIC,
        };
        append(frame, trailer.as_bytes());
        self.outbound.sent += 1;
        self.outbound.padding = self.outbound.padding.saturating_sub(1);
    }
}
