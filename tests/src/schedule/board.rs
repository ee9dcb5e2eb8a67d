//! What the coordinator and the two sides of a schedule tell each other.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use udapl::RemoteMemory;

use super::counts::Counts;
use super::plan::{MAX_AREAS, MAX_LINKS};
use super::shared::{Atomics, Complaint, Wakeup};

pub(super) struct Board {
    pub coordinator: Wakeup,
    /// Grows by one to start the schedule of `seed`.
    pub serial: AtomicU64,
    pub seed: AtomicU64,
    pub sides: [Side; 2],
    pub keys: [Key; MAX_AREAS],
    pub counts: Counts,
}

// SAFETY: every field is made of atomic integers.
unsafe impl Atomics for Board {}

pub(super) struct Side {
    pub wakeup: Wakeup,
    pub pid: AtomicI32,
    /// Where it listens, or 0 while it starts.
    pub qualifier: AtomicU64,
    /// One more than the index of the step that it is at, or 0 while it connects.
    pub step: AtomicUsize,
    pub finished: Flag,
    /// From the start of its timer until its peer resumes it.
    pub stopping: Flag,
    pub stopped: Flag,
    /// Whether it is in a post of 16 KiB or more.
    pub in_long_post: Flag,
    pub killed: Flag,
    pub dead: Flag,
    pub links: [Progress; MAX_LINKS],
    pub complaint: Complaint,
}

#[derive(Debug)]
pub(super) struct Progress {
    /// One more than the cookie of the last request that was posted, and of the last that succeeded.
    pub posted: AtomicUsize,
    pub succeeded: AtomicUsize,
    pub received: AtomicUsize,
}

pub(super) struct Flag(AtomicU32);

impl Flag {
    pub fn get(&self) -> bool {
        self.0.load(SeqCst) != 0
    }

    pub fn set(&self, value: bool) {
        self.0.store(value.into(), SeqCst);
    }
}

/// How an area is reached.
pub(super) struct Key {
    address: AtomicU64,
    key: AtomicU32,
    /// Whether its owner has been told that the peer can no longer reach it.
    pub revoked: Flag,
}

impl Key {
    pub fn publish(&self, remote: RemoteMemory) {
        self.address.store(remote.address, SeqCst);
        self.key.store(remote.key, SeqCst);
    }

    pub fn remote(&self) -> RemoteMemory {
        RemoteMemory { address: self.address.load(SeqCst), len: 0, key: self.key.load(SeqCst) }
    }
}

impl Board {
    /// Both sides must be idle.
    pub fn start(&self, seed: u64) {
        for side in &self.sides {
            side.step.store(0, SeqCst);
            for flag in [&side.finished, &side.stopping, &side.stopped, &side.in_long_post, &side.killed] {
                flag.set(false);
            }
            let counts = side.links.iter().flat_map(|link| [&link.posted, &link.succeeded, &link.received]);
            counts.for_each(|count| count.store(0, SeqCst));
        }
        for key in &self.keys {
            key.publish(RemoteMemory::default());
            key.revoked.set(false);
        }
        self.seed.store(seed, SeqCst);
        self.serial.fetch_add(1, SeqCst);
        self.sides.iter().for_each(|side| side.wakeup.notify());
    }
}
