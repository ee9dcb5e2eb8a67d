//! Running totals for adapters, endpoints and event queues.

use std::ops::AddAssign;

use crate::Op;

/// Totals since an object was created. An endpoint counts work and connections, an event queue counts events, and an
/// adapter adds up all that it has had of both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub(crate) work: [Traffic; Op::COUNT],
    /// Operations that failed, flushed ones aside.
    pub failed: u64,
    /// Operations that were flushed.
    pub flushed: u64,
    /// Connections that were established.
    pub established: u64,
    /// Connections, and attempts at one, that ended.
    pub ended: u64,
    /// Events handed to the consumer.
    pub events: u64,
    /// Events that found their queue full.
    pub overflows: u64,
    /// Times that a waiter went to sleep.
    pub sleeps: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Traffic {
    // Side by side, the two that a completion adds to would be added as one vector, which is slower.
    pub completed: u64,
    pub posted: u64,
    pub bytes: u64,
}

impl Counters {
    /// Operations of one kind that were posted.
    pub fn posted(&self, op: Op) -> u64 {
        self.work[op as usize].posted
    }

    /// Operations of one kind that succeeded, suppressed ones included.
    pub fn completed(&self, op: Op) -> u64 {
        self.work[op as usize].completed
    }

    /// Bytes that those operations moved.
    pub fn bytes(&self, op: Op) -> u64 {
        self.work[op as usize].bytes
    }
}

impl AddAssign<&Counters> for Counters {
    fn add_assign(&mut self, other: &Self) {
        for (mine, theirs) in self.work.iter_mut().zip(&other.work) {
            mine.posted += theirs.posted;
            mine.completed += theirs.completed;
            mine.bytes += theirs.bytes;
        }
        self.failed += other.failed;
        self.flushed += other.flushed;
        self.established += other.established;
        self.ended += other.ended;
        self.events += other.events;
        self.overflows += other.overflows;
        self.sleeps += other.sleeps;
    }
}
