//! What leaves next: credits, the chunks of long messages, and the bytes of a stream.

use dat_core::{Buffer, Buffers, Pool, Work};

use super::unread::{SPILL_LIMIT, spill_cost};
use super::{Interest, Slot, State, Waiting};
use crate::marks::{CHUNK, Mark, Phase, WINDOW, lead, whole_credit};

/// With no more credits than this, a stream's last chunk waits for more bytes or more credit. A reader that has read
/// everything has given at least half the window, so that wait always ends.
const COALESCING_CREDITS: u32 = WINDOW / 4;

#[derive(Default)]
pub(crate) struct Outbound {
    pub phase: Phase,
    /// The counted messages that have been queued, and those that have been posted.
    queued: u32,
    sent: u32,
    /// The first that the peer has given no credit for. Absent until it has given any.
    pub(super) limit: Option<u32>,
    /// The place of a stream's last chunk in the order of requests.
    #[cfg(feature = "tokio")]
    pub last_chunk: u64,
    /// What the messages so far would cost a peer that has read none.
    spill_cost: usize,
    /// The place of an end mark for which the peer may never post a receive.
    unassured_end: Option<u64>,
    /// The bytes of the first waiting request that have left in chunks, once its mark has.
    long_sent: Option<usize>,
    /// The buffers for chunks.
    pub pool: Option<Pool>,
}

impl Outbound {
    pub(super) fn count_queued(&mut self, request: &Waiting) {
        self.queued = self.queued.wrapping_add(request.is_counted.into());
        if super::requests::takes_receive(request.work) {
            let len = if matches!(request.work, Work::WriteWithImmediate(..)) { 0 } else { request.len() };
            self.spill_cost = self.spill_cost.saturating_add(spill_cost(len));
        }
    }

    /// Takes back the counts of a message whose post was refused.
    pub(super) fn uncount(&mut self) {
        (self.queued, self.sent) = (self.queued.wrapping_sub(1), self.sent.wrapping_sub(1));
    }

    fn credits(&self) -> Option<u32> {
        self.limit.map(|limit| lead(limit, self.sent))
    }
}

impl State {
    pub(super) fn counts_own_messages(&self) -> bool {
        self.is_named || self.outbound.phase != Phase::Messages
    }

    pub(super) fn take_credit(&mut self, low: u32) {
        self.outbound.limit = Some(whole_credit(low, self.outbound.sent));
        self.wake(Interest::Requests);
    }

    /// Begins this side's stream, unless it has begun.
    #[cfg(feature = "tokio")]
    pub fn open_stream(&mut self) {
        if self.outbound.phase == Phase::Messages {
            self.queue_mark(Mark::Open, Phase::Stream);
        }
    }

    /// Ends this side's stream or messages.
    pub fn end_outbound(&mut self) {
        if self.outbound.phase == Phase::Ended {
            return;
        }
        // A peer that gives credit keeps receives for marks. Any other that posts its own receives runs out of them only
        // while it is behind with its reading, and that is worth waiting for.
        let may_be_behind = self.inbound.message_len > 0 && self.outbound.spill_cost >= SPILL_LIMIT;
        let is_assured = self.counts_own_messages() || may_be_behind;
        self.queue_mark(Mark::End, Phase::Ended);
        self.outbound.unassured_end = (!is_assured).then(|| self.requests.last_place());
    }

    /// Whether an end mark with no assured receive is all that is left. It is true only once.
    pub fn take_unassured_end(&mut self) -> bool {
        let is_left = |end: &mut u64| self.established && self.loss.is_none() && self.requests.has_finished(*end - 1);
        self.outbound.unassured_end.take_if(is_left).is_some()
    }

    /// Whether a request other than the end mark is unfinished.
    pub fn has_data_to_deliver(&self) -> bool {
        self.ending.is_none() && self.requests.unfinished() > (self.outbound.phase == Phase::Ended).into()
    }

    fn queue_mark(&mut self, mark: Mark, phase: Phase) {
        self.outbound.phase = phase;
        let (ticket, flags) = (self.requests.ticket(Slot::Internal), dat_core::PostFlags::empty());
        self.queue(Waiting { ticket, work: mark.work(), buffers: Buffers::none(), flags, is_counted: false, room: 0 });
    }

    /// Lets the last chunk leave without waiting for more bytes.
    pub fn seal_chunk(&mut self) {
        self.requests.waiting.back_mut().into_iter().for_each(|last| last.room = 0);
    }

    /// Copies the start of `bytes` into chunks that the peer has room for, and returns how much that was.
    #[cfg(feature = "tokio")]
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() && (self.requests.waiting.back().is_some_and(|last| last.room > 0) || self.add_chunk()) {
            let Some(last) = self.requests.waiting.back_mut() else { break };
            let (part, later) = rest.split_at(rest.len().min(last.room));
            super::inbound::append(&mut last.buffers[0], part);
            (last.room, rest) = (last.room - part.len(), later);
        }
        bytes.len() - rest.len()
    }

    #[cfg(feature = "tokio")]
    fn add_chunk(&mut self) -> bool {
        use crate::marks::SHORTEST_RECEIVE;

        let (has_room, room) = match self.outbound.limit {
            Some(limit) => (lead(limit, self.outbound.queued) > 0, CHUNK),
            None => (self.requests.unfinished() < WINDOW as usize, SHORTEST_RECEIVE),
        };
        let Some(chunk) = has_room.then(|| self.empty_chunk()).flatten() else { return false };
        // A detached send that is refused breaks the connection, so the stream can have no gap.
        let (ticket, flags) = (self.requests.ticket(Slot::Unawaited(0)), dat_core::PostFlags::empty());
        self.outbound.last_chunk = ticket.place;
        self.queue(Waiting { ticket, work: Work::Send, buffers: chunk.into(), flags, is_counted: true, room });
        true
    }

    fn empty_chunk(&self) -> Option<Buffer> {
        let mut chunk = self.outbound.pool.as_ref()?.take()?;
        chunk.set_len(0).is_ok().then_some(chunk)
    }

    /// The length of the next request, if it will be posted whole.
    pub fn next_len(&self) -> usize {
        self.requests.waiting.front().filter(|next| !self.is_cut_up(next)).map_or(0, Waiting::len)
    }

    fn is_cut_up(&self, request: &Waiting) -> bool {
        self.is_named && request.work == Work::Send && request.len() > CHUNK
    }

    fn has_slot(&self, max_requests: u32) -> bool {
        // With no request slot at all, the post is made so that the library refuses it.
        self.established && self.requests.posted.len() < max_requests.max(1) as usize
    }

    /// Whether there is a slot and credit for the first request that waits.
    pub fn may_post(&self, max_requests: u32) -> bool {
        let Some(next) = self.requests.waiting.front().filter(|_| self.has_slot(max_requests)) else { return false };
        let is_growing = next.room > 0 && self.requests.waiting.len() == 1;
        let kept_credits = if is_growing { COALESCING_CREDITS } else { 0 };
        !next.is_counted || self.outbound.credits().is_none_or(|credits| credits > kept_credits)
    }

    /// A mark that the peer is owed. It goes ahead of the requests that wait, since those may be waiting for the peer's.
    pub fn next_mark(&mut self, max_requests: u32) -> Option<Waiting> {
        let mark = self.has_slot(max_requests).then(|| self.owed_mark()).flatten()?;
        let request = self.requests.internal(mark.work(), Buffers::none());
        Some(self.requests.count_posted(request, None))
    }

    pub fn next_to_post(&mut self, max_requests: u32) -> Option<Waiting> {
        let next = self.requests.waiting.front().filter(|_| self.may_post(max_requests))?;
        let (request, source) =
            if self.is_cut_up(next) { self.next_of_long()? } else { (self.requests.waiting.pop_front()?, None) };
        self.outbound.sent = self.outbound.sent.wrapping_add(request.is_counted.into());
        Some(self.requests.count_posted(request, source))
    }

    /// The mark or the next chunk of a long message. With the last chunk come the consumer's buffers.
    fn next_of_long(&mut self) -> Option<(Waiting, Option<Buffers>)> {
        let len = self.requests.waiting.front()?.len();
        let (work, buffers, sent) = match self.outbound.long_sent {
            None => (Mark::Long(len.div_ceil(CHUNK) as u32).work(), Buffers::none(), 0),
            Some(sent) => {
                let mut chunk = self.empty_chunk()?;
                fill(&mut chunk, &self.requests.waiting.front()?.buffers, sent);
                (Work::Send, chunk.into(), sent + CHUNK)
            }
        };
        self.outbound.long_sent = Some(sent).filter(|sent| *sent < len);
        if self.outbound.long_sent.is_none() {
            let mut last = self.requests.waiting.pop_front()?;
            let source = std::mem::replace(&mut last.buffers, buffers);
            return Some((last, Some(source)));
        }
        self.outbound.queued = self.outbound.queued.wrapping_add(1);
        Some((Waiting { is_counted: true, ..self.requests.internal(work, buffers) }, None))
    }
}

/// Fills an empty chunk from `source`, leaving out its first `skipped` bytes.
fn fill(chunk: &mut Buffer, source: &Buffers, mut skipped: usize) {
    for buffer in source.iter() {
        let rest = buffer.get(skipped..).unwrap_or_default();
        skipped = skipped.saturating_sub(buffer.len());
        let room = CHUNK - chunk.len();
        super::inbound::append(chunk, &rest[..rest.len().min(room)]);
    }
}
