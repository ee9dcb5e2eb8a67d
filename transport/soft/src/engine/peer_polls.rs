//! Whether a one-sided request can be left to the peer's polls.
//!
//! It must be carried out with no call from either consumer, and waking the peer's thread costs a system call. So a post
//! waits briefly for the peer's poll. That would cost a stream a round trip for each request, so while the peer is known
//! to have polled a moment ago, posts do not wait. If it has stopped since, the requester's polls or its watchdog wake it.

use std::time::{Duration, Instant};

/// How long a request that the peer has taken shows that it is polling.
const PROOF_LASTS: Duration = Duration::from_micros(50);
/// The watchdog is late by milliseconds. After it has been needed, every post waits for many times that long.
const DISTRUST_LASTS: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct PeerPolls {
    /// A request that has not been seen acknowledged, and when it was posted.
    probe: Option<(u32, Instant)>,
    proven_until: Option<Instant>,
    distrusted_until: Option<Instant>,
}

impl PeerPolls {
    /// Decides for the request with this number, when those before `acked` are acknowledged.
    #[inline]
    pub fn are_proven(&mut self, number: u32, acked: u32, now: Instant) -> bool {
        if let Some((_, posted)) = self.probe.take_if(|(probe, _)| acked.wrapping_sub(*probe) as i32 > 0) {
            self.prove(posted);
        }
        self.probe.get_or_insert((number, now));
        self.proven_until.is_some_and(|until| now < until)
    }

    /// The peer has polled since `time`.
    pub fn prove(&mut self, time: Instant) {
        if self.distrusted_until.is_none_or(|until| time >= until) {
            self.proven_until = self.proven_until.max(Some(time + PROOF_LASTS));
        }
    }

    pub fn distrust(&mut self, now: Instant) {
        *self = Self { distrusted_until: Some(now + DISTRUST_LASTS), ..Self::default() };
    }
}

#[test]
fn only_a_recent_request_proves_polling_and_none_does_after_the_watchdog() {
    let (mut polls, start) = (PeerPolls::default(), Instant::now());
    let at = |microseconds| start + Duration::from_micros(microseconds);
    assert!(!polls.are_proven(0, 0, at(0)));
    assert!(polls.are_proven(1, 1, at(1)));
    assert!(polls.are_proven(2, 1, at(40)));
    // The acknowledgement may have come long ago.
    assert!(!polls.are_proven(3, 3, at(1000)));
    polls.distrust(at(1000));
    assert!(!polls.are_proven(4, 4, at(1001)) && !polls.are_proven(5, 5, at(1002)));
    assert!(!polls.are_proven(6, 6, at(200_000)) && polls.are_proven(7, 7, at(200_001)));
}
