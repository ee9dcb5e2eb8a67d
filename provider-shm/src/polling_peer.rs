//! Whether work should go through the ring, or by a copy call. For a long send from the arena, a fetch counts as that call.
//!
//! The ring is faster while consumers poll. Where one does not, its thread must be woken, which costs far more than the
//! call. So each time that a poll did not come, more copy calls pass before the next try.

use std::time::Duration;

/// For a write or read above this, the round trip costs as much as the system call.
pub const MAX_LEN: u32 = 4096;
/// About what waking the peer's thread costs the two sides.
pub const WAIT: Duration = Duration::from_micros(20);
/// About this many polls that came make up for one that did not.
const POLLS_PER_MISS: u32 = 16;
const FIRST_PAUSE: u32 = 16;
const LONGEST_PAUSE: u32 = 16 * 1024;

#[derive(Default)]
pub struct PollingPeer {
    /// The copy calls still to pass, and those that were to pass after the last miss.
    left: u32,
    pause: u32,
}

impl PollingPeer {
    #[inline(always)]
    pub fn is_likely(&self) -> bool {
        self.left == 0
    }

    pub fn count_copy_call(&mut self) {
        self.left = self.left.saturating_sub(1);
    }

    pub fn note_poll(&mut self, came: bool) {
        self.pause = if came {
            self.pause - self.pause.div_ceil(POLLS_PER_MISS)
        } else {
            (4 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE)
        };
        self.left = if came { 0 } else { self.pause };
    }
}

#[test]
fn a_peer_that_never_polls_is_seldom_tried_and_one_that_starts_is_noticed() {
    let mut peer = PollingPeer::default();
    let mut tries = |polls, count| {
        let attempt = |_: &u32| {
            let is_tried = peer.is_likely();
            if is_tried {
                peer.note_poll(polls)
            } else {
                peer.count_copy_call()
            }
            is_tried
        };
        (0..count).filter(attempt).count() as u32
    };
    assert!(tries(false, 100_000) < 20);
    assert!(tries(true, LONGEST_PAUSE + 100) >= 100);
}
