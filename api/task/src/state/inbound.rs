//! What has arrived: messages and marks, and the credit that the peer is owed.

use dat_core::{Buffer, Buffers, Completion, Op, Pool, RecvRequest};

use super::unread::Unread;
use super::{Interest, State};
use crate::marks::{CHUNK, Mark, Phase, WINDOW, lead};

/// The receives that are posted beyond the credits, for marks.
pub(crate) const RESERVED_RECEIVES: u32 = 4;

/// Whose buffer a receive has. It is the receive's cookie.
#[derive(Clone, Copy)]
pub(crate) enum Receive {
    /// The connection's, of its message length.
    Message,
    /// The consumer's.
    Offered,
    /// The connection's, for a chunk.
    Chunk,
}

#[derive(Default)]
pub(crate) struct Inbound {
    pub phase: Phase,
    pub message_len: usize,
    pub unread: Unread,
    pub receives_posted: u32,
    chunks_posted: u32,
    /// The buffers for chunks. Once it has them, it posts no other receives.
    pub pool: Option<Pool>,
    /// The peer's counted messages, and the first that it has been given no credit for.
    received: u32,
    pub(super) announced: Option<u32>,
    /// A long message, and the chunks of it that are still to come.
    long: Option<(Buffer, u32)>,
    /// Whether a message was lost, so that no later one may be delivered.
    pub(super) has_gap: bool,
    /// Whether messages are discarded as they come, and whether one has been.
    pub is_discarding: bool,
    pub(super) has_discarded: bool,
}

/// Adds bytes to a buffer that has room for them.
pub(crate) fn append(buffer: &mut Buffer, bytes: &[u8]) {
    let start = buffer.len();
    buffer.set_len(start + bytes.len()).expect("the caller has checked the room");
    buffer[start..].copy_from_slice(bytes);
}

impl Inbound {
    pub fn is_in_long(&self) -> bool {
        self.long.is_some()
    }

    pub(super) fn abandon_long(&mut self) -> Option<Buffers> {
        self.long.take().map(|(buffer, _)| buffer.into())
    }

    /// Whether the consumer can keep one more chunk's buffer without shrinking the window.
    pub fn can_lend(&self) -> bool {
        self.pool.as_ref().is_none_or(|pool| self.chunks_posted + pool.available() as u32 >= WINDOW + RESERVED_RECEIVES)
    }

    /// The messages that the peer may send with the credit that it has been given.
    fn granted(&self) -> u32 {
        self.announced.map_or(0, |announced| lead(announced, self.received))
    }

    /// Whether it is worth a mark to raise the peer's credits to `room`.
    fn is_worth_announcing(&self, room: u32) -> bool {
        let granted = self.granted();
        room >= granted + WINDOW / 2 || (granted == 0 && room > 0)
    }

    fn room(&self) -> u32 {
        WINDOW.saturating_sub(self.unread.held_chunks)
    }

    /// Whether the peer's next message has to wait.
    fn is_full(&self) -> bool {
        if self.pool.is_some() { self.room() == 0 } else { self.receives_posted == 0 }
    }

    fn should_spill(&self) -> bool {
        let has_own_buffers = self.pool.is_some() || self.message_len > 0;
        has_own_buffers && self.is_full() && self.unread.can_spill()
    }

    /// Whether reading has made room that the peer should have now.
    pub fn has_made_room(&self) -> bool {
        match self.pool {
            Some(_) => self.is_worth_announcing(self.room()) || self.should_spill(),
            None => self.is_full() && self.message_len > 0,
        }
    }

    /// Adds the receives for chunks that should be posted now.
    pub fn plan_receives(&mut self, receives: &mut Vec<RecvRequest>) {
        let Some(pool) = &self.pool else { return };
        // The second bound holds back a peer that takes no notice of credits.
        let wanted = (RESERVED_RECEIVES + self.granted().max(self.room()))
            .min((WINDOW + RESERVED_RECEIVES).saturating_sub(self.unread.held));
        while self.receives_posted < wanted
            && let Some(buffer) = pool.take()
        {
            receives.push(RecvRequest::new(buffer, Receive::Chunk as u64));
            (self.receives_posted, self.chunks_posted) = (self.receives_posted + 1, self.chunks_posted + 1);
        }
    }
}

impl State {
    /// Frees receives for a peer that has none left.
    pub fn make_room(&mut self) {
        if self.is_over || self.ending.is_some() {
            return;
        }
        if self.inbound.should_spill() {
            self.inbound.unread.spill(&mut self.to_drop);
        }
        // The peer may be closing too, or may send before it reads, and then each side would wait for the other.
        let inbound = &self.inbound;
        if self.closers == 0 || !inbound.is_full() || inbound.is_discarding {
            return;
        }
        let is_stuck = match inbound.pool {
            None if inbound.message_len == 0 => self.has_data_to_deliver(),
            _ => inbound.unread.held > 0 && self.requests.unfinished() > 0,
        };
        if is_stuck {
            self.inbound.unread.release_all(&mut self.to_drop);
            self.inbound.is_discarding = true;
        }
    }

    fn counts_peers_messages(&self) -> bool {
        self.is_named || self.inbound.phase != Phase::Messages
    }

    /// The mark that the peer is owed. The receives that have been planned must be posted before it.
    pub(super) fn owed_mark(&mut self) -> Option<Mark> {
        let is_live = self.counts_peers_messages() && !self.is_over && self.obstacle().is_none();
        let inbound = &mut self.inbound;
        if !is_live || inbound.pool.is_none() || inbound.phase == Phase::Ended {
            return None;
        }
        // A credit promises that the next receives all hold a chunk.
        let posted = if inbound.chunks_posted == inbound.receives_posted { inbound.chunks_posted } else { 0 };
        let room = inbound.room().min(posted.saturating_sub(RESERVED_RECEIVES));
        let limit = inbound.received.wrapping_add(room);
        inbound.is_worth_announcing(room).then(|| Mark::Credit(*inbound.announced.insert(limit)))
    }

    pub(super) fn received(&mut self, done: Completion) {
        let inbound = &mut self.inbound;
        inbound.receives_posted = inbound.receives_posted.saturating_sub(1);
        inbound.chunks_posted = inbound.chunks_posted.saturating_sub((done.cookie == Receive::Chunk as u64).into());
        let is_offered = done.cookie == Receive::Offered as u64;
        self.is_over |= done.result.is_err();
        let spent = match done.result {
            Ok(()) if !self.inbound.has_gap => match Mark::of(&done) {
                // The consumer must hear that an offered buffer has been used, so a mark in one is also an empty message.
                Some(mark) if self.take_mark(mark) => {
                    if is_offered && mark != Mark::End && done.buffers.len() == 1 {
                        self.deliver(done)
                    } else {
                        Some(done.buffers)
                    }
                }
                _ => self.take_message(done),
            },
            _ => Some(done.buffers),
        };
        self.to_drop.extend(spent);
    }

    /// Returns whether it is a mark on this connection, and not the consumer's own immediate data.
    fn take_mark(&mut self, mark: Mark) -> bool {
        match mark {
            Mark::Open if self.inbound.phase == Phase::Messages => self.inbound.phase = Phase::Stream,
            Mark::End if self.inbound.long.is_none() => {
                self.inbound.phase = Phase::Ended;
                self.wake(Interest::Messages);
            }
            Mark::Credit(low) if self.counts_own_messages() => self.take_credit(low),
            _ => return false,
        }
        true
    }

    /// Returns the buffers that it does not keep.
    fn take_message(&mut self, mut done: Completion) -> Option<Buffers> {
        if let Err(cause) = self.check_message(&done) {
            self.lose(cause);
            return Some(done.buffers);
        }
        self.inbound.received = self.inbound.received.wrapping_add(self.counts_peers_messages().into());
        let inbound = &mut self.inbound;
        match (Mark::of(&done), inbound.long.take()) {
            // The pump has put the message's buffer in the place of the mark's.
            (Some(Mark::Long(chunks)), _) if self.is_named => inbound.long = done.buffers.pop().zip(Some(chunks)),
            (_, Some((mut whole, left))) => {
                append(&mut whole, &done.buffers[0]);
                if left > 1 {
                    inbound.long = Some((whole, left - 1));
                } else {
                    done.len = whole.len();
                    self.to_drop.push(std::mem::replace(&mut done.buffers, whole.into()));
                    return self.deliver(done);
                }
            }
            _ if inbound.phase == Phase::Stream && !inbound.is_discarding && inbound.unread.merge(&done) => {}
            _ => return self.deliver(done),
        }
        Some(done.buffers)
    }

    fn check_message(&self, done: &Completion) -> Result<(), String> {
        let Inbound { long, message_len, phase, .. } = &self.inbound;
        let broke = |how| Err(format!("the peer broke the protocol: {how}"));
        if self.is_named && self.inbound.granted() == 0 {
            return broke("it sent a message with no credit");
        }
        if done.buffers.len() != 1 {
            return Err(
                "a receive has no buffer, or was posted on the connection's endpoint, past the connection".into()
            );
        }
        if *phase == Phase::Ended {
            return broke("it sent a message after its end");
        }
        // Short chunks would let a message hold more memory than it is counted for.
        let lens = |left| if left > 1 { CHUNK..=CHUNK } else { 1..=CHUNK };
        if long.as_ref().is_some_and(|(_, left)| done.op != Op::Receive || !lens(*left).contains(&done.len)) {
            return broke("a long message ends early");
        }
        // The shortest receives are longer than asked for, for a stream's sake.
        let is_plain = done.cookie == Receive::Message as u64 && done.op == Op::Receive && *phase == Phase::Messages;
        if is_plain && done.len > *message_len {
            return Err(format!("a message of {} bytes did not fit a receive of {message_len}", done.len));
        }
        Ok(())
    }

    fn deliver(&mut self, message: Completion) -> Option<Buffers> {
        if self.inbound.is_discarding {
            self.inbound.has_discarded = true;
            self.wake(Interest::Messages);
            return Some(message.buffers);
        }
        self.inbound.unread.push(message);
        self.pace.note_message();
        self.wake(Interest::Messages);
        None
    }
}
