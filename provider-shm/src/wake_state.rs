//! How a side sleeps without missing a record.
//!
//! It says that it is armed, and then looks at the ring. Its peer writes, and then looks at that state. Each has a fence
//! between its two steps, so one of them sees the other.

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::fence;
use crate::segment::{ARMED, POLLING, SIGNALLED, Segment};

/// Comes before the last look at the ring.
pub fn arm(segment: &Segment) {
    segment.ours().wake_state.0.store(ARMED, SeqCst);
    fence(SeqCst);
}

pub fn disarm(segment: &Segment) {
    // If it has been signalled meanwhile, the thread is coming and will reset it.
    let _ = segment.ours().wake_state.0.compare_exchange(ARMED, POLLING, SeqCst, SeqCst);
}

/// Comes before the first look of a thread that has been woken.
pub fn reset(segment: &Segment) {
    segment.ours().wake_state.0.store(POLLING, SeqCst);
    fence(SeqCst);
}

/// Follows the writing of records or the making of room, and says whether the peer may sleep through that.
#[inline(always)]
pub fn publish(segment: &Segment) -> bool {
    fence(SeqCst);
    segment.theirs().wake_state.0.load(Relaxed) == ARMED
}

/// Returns whether the peer's thread must be woken. If not, it has been, and has yet to look.
pub fn signal(segment: &Segment) -> bool {
    segment.theirs().wake_state.0.swap(SIGNALLED, SeqCst) != SIGNALLED
}
