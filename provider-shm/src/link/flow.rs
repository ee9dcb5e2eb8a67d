//! Sends that are longer than the ring's room, between consumers that poll.
//!
//! The writer says that it is blocked, and goes on at its next poll. If it stops polling, the reader finds the ring empty
//! and wakes the writer's thread. If the reader stops, the writer's acknowledgement timer wakes the reader's. After
//! either, long sends are fetched by the reader for a while, which needs nothing more of the writer.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use soft::Link;

use super::ShmLink;
use crate::polling_peer::PollingPeer;
use crate::segment::{ARMED, BLOCKED, POLLING};

#[derive(Default)]
pub(super) struct Flow {
    pub is_armed: bool,
    /// The provider's thread is running the link.
    pub is_serviced: bool,
    /// Whether this side has said that it is blocked, and whether a thread has been woken for that.
    pub says_blocked: bool,
    was_woken: bool,
    consumers: PollingPeer,
    /// The reader's position when it found the writer blocked and the ring empty, and since when.
    starved: Option<(u64, Instant)>,
}

impl ShmLink {
    /// Decides for one long send.
    pub(super) fn both_sides_poll(&mut self) -> bool {
        let is_likely = self.flow.consumers.is_likely();
        self.flow.consumers.count_copy_call();
        is_likely && !self.flow.is_armed && self.segment.theirs().wake_state.0.load(Relaxed) != ARMED
    }

    /// Keeps the reader told of whether the ring is full. An `urgent` flush wakes the reader's thread.
    #[inline(never)]
    pub(super) fn note_fullness(&mut self, urgent: bool) {
        if urgent {
            self.note_wake_up();
        }
        if std::mem::replace(&mut self.flow.says_blocked, self.is_full) == self.is_full {
            return;
        }
        let (from, to) = if self.is_full { (POLLING, BLOCKED) } else { (BLOCKED, POLLING) };
        // In any other state this side's thread is coming, or comes when room is made.
        let _ = self.segment.ours().wake_state.0.compare_exchange(from, to, SeqCst, SeqCst);
        // A reader that has gone to sleep must look once more.
        self.unflushed |= self.is_full;
        if !self.is_full && !std::mem::take(&mut self.flow.was_woken) && self.flow.consumers.is_likely() {
            self.flow.consumers.note_poll(true);
        }
    }

    pub(super) fn note_service(&mut self) {
        if self.flow.says_blocked {
            self.note_wake_up();
        }
        (self.flow.is_armed, self.flow.is_serviced, self.flow.says_blocked) = (false, true, false);
    }

    fn note_wake_up(&mut self) {
        if self.is_full && self.flow.consumers.is_likely() {
            self.flow.was_woken = true;
            self.flow.consumers.note_poll(false);
        }
    }

    /// Follows a look that found the ring empty and its writer blocked.
    #[inline(never)]
    pub(super) fn wake_blocked_writer(&mut self) {
        let (position, now) = (self.reader.position(), Instant::now());
        let since = self.flow.starved.filter(|(at, _)| *at == position).map_or(now, |(_, since)| since);
        self.flow.starved = Some((position, since));
        // The writer may be busy filling its next message, at no less than 4 bytes a nanosecond.
        let timeout = Self::ACK_TIMEOUT + Duration::from_nanos(u64::from(self.last_len) / 4);
        if self.flow.is_armed || self.flow.is_serviced || now - since >= timeout {
            self.wake_peer();
        }
    }
}
