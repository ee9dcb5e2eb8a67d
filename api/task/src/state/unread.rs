//! The messages that have arrived and have not been read.
//!
//! Each lies in the buffer of its receive. When those run out, short messages spill to the heap, so that a reader who is
//! behind holds them by their bytes as a socket does, and their sender can close.

use std::collections::VecDeque;

use dat_core::{Buffers, Completion, Op};

use super::Receive;
use crate::marks::CHUNK;

/// The longest message that spills. Copying a longer one twice would slow a flow.
const LONGEST_SHORT: usize = 4096;
/// Messages spill until they cost this much.
pub(super) const SPILL_LIMIT: usize = 1 << 20;
/// What a spilled message costs beside its bytes.
const OVERHEAD: usize = 128;

/// How much of a peer's [`SPILL_LIMIT`] a message of this length can take. A long one may take its last receive.
pub(super) fn spill_cost(len: usize) -> usize {
    if len <= LONGEST_SHORT { len + OVERHEAD } else { SPILL_LIMIT }
}

#[derive(Debug)]
pub(crate) struct Message {
    pub done: Completion,
    /// Its bytes, if it has given up its buffer.
    pub spilled: Option<Box<[u8]>>,
    /// Whether it keeps a place in the window.
    is_held: bool,
}

impl Message {
    pub fn bytes(&self) -> &[u8] {
        match &self.spilled {
            Some(bytes) => bytes,
            None if self.done.op == Op::Receive => &self.done.buffers[0],
            None => &[],
        }
    }

    fn chunks(&self) -> u32 {
        self.bytes().len().div_ceil(CHUNK).max(1) as u32
    }

    fn can_spill(&self, longest: usize) -> bool {
        self.is_held && self.done.cookie != Receive::Offered as u64 && self.bytes().len() <= longest
    }
}

#[derive(Default)]
pub(crate) struct Unread {
    messages: VecDeque<Message>,
    /// The messages that keep a place in the window, and the chunks that they came in.
    pub held: u32,
    pub held_chunks: u32,
    spilled_cost: usize,
}

impl Unread {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn push(&mut self, done: Completion) {
        let message = Message { done, spilled: None, is_held: true };
        self.count_in(&message);
        self.messages.push_back(message);
    }

    pub fn pop(&mut self) -> Option<Message> {
        self.messages.pop_front().inspect(|message| self.count_out(message))
    }

    pub fn put_back(&mut self, message: Message) {
        self.count_in(&message);
        self.messages.push_front(message);
    }

    fn count_in(&mut self, message: &Message) {
        if message.is_held {
            (self.held, self.held_chunks) = (self.held + 1, self.held_chunks + message.chunks());
        }
        self.spilled_cost += message.spilled.as_ref().map_or(0, |bytes| bytes.len() + OVERHEAD);
    }

    fn count_out(&mut self, message: &Message) {
        if message.is_held {
            (self.held, self.held_chunks) = (self.held - 1, self.held_chunks - message.chunks());
        }
        self.spilled_cost -= message.spilled.as_ref().map_or(0, |bytes| bytes.len() + OVERHEAD);
    }

    /// Adds a stream's bytes to the last message if they fit, so that the window fills by bytes.
    pub fn merge(&mut self, done: &Completion) -> bool {
        let is_own_data = |it: &Completion| it.op == Op::Receive && it.cookie != Receive::Offered as u64;
        let last = self.messages.back_mut().filter(|last| last.is_held).map(|last| &mut last.done);
        let Some(last) = last.filter(|last| is_own_data(last) && is_own_data(done)) else { return false };
        let fits = last.len + done.len <= last.buffers[0].capacity().min(CHUNK);
        if fits {
            super::inbound::append(&mut last.buffers[0], &done.buffers[0]);
            last.len += done.len;
        }
        fits
    }

    /// The messages after the last that has left the window.
    fn newest(&self) -> impl Iterator<Item = &Message> {
        self.messages.iter().rev().take_while(|message| message.is_held)
    }

    pub fn can_spill(&self) -> bool {
        self.spilled_cost < SPILL_LIMIT && self.newest().any(|message| message.can_spill(LONGEST_SHORT))
    }

    /// Moves the newest short messages to the heap.
    pub fn spill(&mut self, to_drop: &mut Vec<Buffers>) {
        for mut message in self.messages.split_off(self.messages.len() - self.newest().count()) {
            if message.can_spill(LONGEST_SHORT) {
                self.release(&mut message, to_drop);
            }
            self.messages.push_back(message);
        }
    }

    /// Opens the whole window, and keeps every message.
    pub fn release_all(&mut self, to_drop: &mut Vec<Buffers>) {
        let mut messages = std::mem::take(&mut self.messages);
        messages.iter_mut().for_each(|message| self.release(message, to_drop));
        self.messages = messages;
    }

    fn release(&mut self, message: &mut Message, to_drop: &mut Vec<Buffers>) {
        self.count_out(message);
        if message.can_spill(CHUNK) {
            message.spilled = Some(message.bytes().into());
            to_drop.push(std::mem::take(&mut message.done.buffers));
        }
        message.is_held = false;
        self.count_in(message);
    }
}
