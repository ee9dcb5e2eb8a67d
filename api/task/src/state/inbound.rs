//! What has arrived: messages and marks, and the credit that the peer is owed.

use std::collections::VecDeque;

use dat_core::{Buffer, Buffers, Completion, Op, Pool, RecvRequest};

use super::{Interest, State};
use crate::marks::{CHUNK, Mark, Phase, WINDOW, lead};
use crate::{Error, Failure};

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
    pub messages: VecDeque<Completion>,
    /// The chunks that those came in.
    held: u32,
    pub receives_posted: u32,
    chunks_posted: u32,
    /// The buffers for chunks. Once it has them, it posts no other receives.
    pub pool: Option<Pool>,
    /// The peer's counted messages, and the first that it has been given no credit for.
    received: u32,
    pub(super) announced: Option<u32>,
    owes_opened: bool,
    /// A long message, and the chunks of it that are still to come.
    long: Option<(Buffer, u32)>,
    /// Whether a message was lost, so that no later one may be delivered.
    pub(super) has_gap: bool,
}

/// Adds bytes to a buffer that has room for them.
pub(super) fn append(buffer: &mut Buffer, bytes: &[u8]) {
    let start = buffer.len();
    buffer.set_len(start + bytes.len()).expect("the caller has checked the room");
    buffer[start..].copy_from_slice(bytes);
}

fn chunks_in(message: &Completion) -> u32 {
    let len = if message.op == Op::Receive { message.len } else { 0 };
    len.div_ceil(CHUNK).max(1) as u32
}

impl Inbound {
    pub fn pop(&mut self) -> Option<Completion> {
        self.messages.pop_front().inspect(|message| self.held -= chunks_in(message))
    }

    pub fn put_back(&mut self, message: Completion) {
        self.held += chunks_in(&message);
        self.messages.push_front(message);
    }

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

    /// Whether reading has made room that the peer should hear of.
    pub fn has_made_room(&self) -> bool {
        self.pool.is_some() && self.is_worth_announcing(WINDOW.saturating_sub(self.held))
    }

    /// Adds the receives for chunks that should be posted now.
    pub fn plan_receives(&mut self, receives: &mut Vec<RecvRequest>) {
        let Some(pool) = &self.pool else { return };
        // The second bound holds back a peer that takes no notice of credits.
        let wanted = (RESERVED_RECEIVES + self.granted().max(WINDOW.saturating_sub(self.held)))
            .min((WINDOW + RESERVED_RECEIVES).saturating_sub(self.messages.len() as u32));
        while self.receives_posted < wanted
            && let Some(buffer) = pool.take()
        {
            receives.push(RecvRequest::new(buffer, Receive::Chunk as u64));
            (self.receives_posted, self.chunks_posted) = (self.receives_posted + 1, self.chunks_posted + 1);
        }
    }

    /// Adds a stream's bytes to the last unread message if they fit, so that the window fills by bytes.
    fn merge(&mut self, message: &Completion) -> bool {
        let is_own_data = |it: &Completion| it.op == Op::Receive && it.cookie != Receive::Offered as u64;
        let Some(last) = self.messages.back_mut().filter(|last| is_own_data(last) && is_own_data(message)) else {
            return false;
        };
        let fits = last.len + message.len <= last.buffers[0].capacity().min(CHUNK);
        if fits {
            append(&mut last.buffers[0], &message.buffers[0]);
            last.len += message.len;
        }
        fits
    }
}

impl State {
    fn counts_peers_messages(&self) -> bool {
        self.is_named || self.inbound.phase != Phase::Messages
    }

    /// The mark that the peer is owed. The receives that have been planned must be posted before it.
    pub(super) fn owed_mark(&mut self) -> Option<Mark> {
        let is_live = self.counts_peers_messages() && !self.is_over && self.obstacle().is_none();
        let inbound = &mut self.inbound;
        if !is_live || inbound.pool.is_none() {
            return None;
        }
        if std::mem::take(&mut inbound.owes_opened) {
            return Some(Mark::Opened);
        }
        // A credit promises that the next receives all hold a chunk.
        let posted = if inbound.chunks_posted == inbound.receives_posted { inbound.chunks_posted } else { 0 };
        let room = WINDOW.saturating_sub(inbound.held).min(posted.saturating_sub(RESERVED_RECEIVES));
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
            Err(status) if is_offered => {
                return self.unclaimed.push_back(Err(Failure { why: Error::Transfer(status), buffers: done.buffers }));
            }
            Ok(()) if !self.inbound.has_gap => match Mark::of(&done) {
                // An offered buffer has to go back to the consumer, so a mark in one is also an empty message.
                Some(mark) if self.take_mark(mark) => {
                    if is_offered {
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
            Mark::Open if self.inbound.phase == Phase::Messages => {
                (self.inbound.phase, self.inbound.owes_opened) = (Phase::Stream, !self.is_named);
            }
            Mark::End if self.counts_peers_messages() && self.inbound.long.is_none() => {
                self.inbound.phase = Phase::Ended;
                self.wake(Interest::Messages);
            }
            Mark::Opened if self.counts_own_messages() => {}
            Mark::Credit(low) if self.counts_own_messages() => self.take_credit(low),
            _ => return false,
        }
        self.outbound.is_understood = true;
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
            _ if inbound.phase == Phase::Stream && inbound.merge(&done) => {}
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
        if long.is_some() && done.op != Op::Receive {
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
        // Nobody will read again. A peer that sends before it reads must not wait for this side for ever.
        if self.lingering.is_some() {
            return Some(message.buffers);
        }
        self.inbound.held += chunks_in(&message);
        self.inbound.messages.push_back(message);
        self.pace.note_message();
        self.wake(Interest::Messages);
        None
    }
}
