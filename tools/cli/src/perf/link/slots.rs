//! Gives each streamed write, and each read, new bytes in a slot of its own.
//!
//! The responder's memory has two halves. When the initiator has finished with one, it sends a notice with the number of
//! slots that it used. The responder checks what was written there, or fills them for the next reads, and answers with an
//! empty message. Meanwhile the initiator uses the other half.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use udapl::{Buffer, RemoteMemory};

use super::{Link, advance};
use crate::perf::case::{Case, Operation};
use crate::perf::pattern;

pub const NOTICE_LEN: usize = size_of::<u32>();

#[derive(Default)]
pub struct Slots {
    per_half: u32,
    stride: usize,
    /// The next to be used.
    next: u32,
    /// The slots that the initiator may use without waiting, and its notices that have no answer yet.
    ready: u32,
    unanswered: u32,
    /// Buffers for notices that are not in flight.
    pub idle: Vec<Buffer>,
    /// The numbers in the notices that the responder has yet to act on.
    pub noticed: VecDeque<u32>,
}

impl Slots {
    pub fn new(case: &Case, idle: Vec<Buffer>) -> Self {
        Self {
            per_half: case.slots_per_half(),
            stride: (case.size as usize).next_multiple_of(8),
            idle,
            ..Self::default()
        }
    }

    pub fn memory_len(&self) -> usize {
        (2 * self.per_half as usize).max(1) * self.stride
    }

    /// Returns the next slot's offset.
    #[inline]
    fn take(&mut self) -> usize {
        let slot = self.next;
        self.next = if slot + 1 == 2 * self.per_half { 0 } else { slot + 1 };
        slot as usize * self.stride
    }

    #[inline]
    fn used_in_half(&self) -> u32 {
        if self.next < self.per_half { self.next } else { self.next - self.per_half }
    }
}

impl Link {
    /// Begins a phase at the first slot. Reads leave some messages unread, so each phase has numbers of its own.
    pub(super) fn prepare_slots(&mut self) -> Result<()> {
        (self.slots.next, self.slots.ready) = (0, 2 * self.slots.per_half);
        let first = self.fixed.rotate_left(32);
        (self.next_out, self.next_in, self.window_start) = (first, first, first);
        let is_source = self.case.operation == Operation::Read && self.exposed.is_some();
        self.renew_slots(if is_source { 2 * self.slots.per_half } else { 0 })
    }

    #[inline]
    pub fn write_slot(&mut self) -> Result<()> {
        let (slot, buffer) = (self.await_slot()?, self.next_message()?);
        self.endpoint.post_write(buffer, slot, 0)?;
        if self.slots.used_in_half() == 0 { self.send_notice(self.slots.per_half) } else { Ok(()) }
    }

    #[inline]
    pub fn read_slot(&mut self) -> Result<()> {
        let (slot, buffer) = (self.await_slot()?, self.take_buffer()?);
        // A half has at least a window of slots, so its reads have all completed before the other's are all posted.
        if self.next_in.wrapping_sub(self.window_start) >= u64::from(self.slots.per_half) {
            self.window_start = self.window_start.wrapping_add(self.slots.per_half.into());
            self.send_notice(self.slots.per_half)?;
        }
        Ok(self.endpoint.post_read(buffer, slot, 0)?)
    }

    /// Waits until the responder has dealt with every slot that was used.
    pub fn finish_slots(&mut self) -> Result<()> {
        if self.case.operation == Operation::Write && self.slots.used_in_half() > 0 {
            self.send_notice(self.slots.used_in_half())?;
        }
        self.slots.next = 0;
        (0..std::mem::take(&mut self.slots.unanswered)).try_for_each(|_| self.await_mark())
    }

    /// Answers notices until the phase ends.
    pub fn serve_slots(&mut self) -> Result<()> {
        while self.marks == 0 {
            match self.slots.noticed.pop_front() {
                Some(count) => {
                    ensure!(count <= self.slots.per_half, "a notice names {count} slots");
                    self.renew_slots(count)?;
                    self.mark()?;
                }
                None => self.step()?,
            }
        }
        Ok(())
    }

    fn renew_slots(&mut self, count: u32) -> Result<()> {
        let Some(exposed) = &self.exposed else { return Ok(()) };
        for _ in 0..count {
            if self.case.operation == Operation::Read {
                pattern::fill(&mut self.scratch, advance(&mut self.next_out));
                exposed.write(self.slots.take(), &self.scratch)?;
            } else {
                exposed.read(self.slots.take(), &mut self.scratch)?;
                pattern::check(&self.scratch, advance(&mut self.next_in))?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn lacks_slots(&self) -> bool {
        self.slots.per_half > 0 && self.slots.ready == 0
    }

    /// Waits until the responder has dealt with the next half.
    pub fn await_half(&mut self) -> Result<()> {
        self.await_mark()?;
        (self.slots.ready, self.slots.unanswered) = (self.slots.per_half, self.slots.unanswered.saturating_sub(1));
        Ok(())
    }

    #[inline]
    fn await_slot(&mut self) -> Result<RemoteMemory> {
        if self.lacks_slots() {
            self.await_half()?;
        }
        self.slots.ready -= 1;
        let address = self.peer_memory.address.wrapping_add(self.slots.take() as u64);
        Ok(RemoteMemory { address, len: self.case.size.into(), ..self.peer_memory })
    }

    fn send_notice(&mut self, count: u32) -> Result<()> {
        let mut buffer = loop {
            match self.slots.idle.pop() {
                Some(buffer) => break buffer,
                None => self.step_requests()?,
            }
        };
        buffer.copy_from_slice(&count.to_be_bytes());
        (self.in_flight, self.slots.unanswered) = (self.in_flight + 1, self.slots.unanswered + 1);
        Ok(self.endpoint.post_send(buffer, 0)?)
    }
}
