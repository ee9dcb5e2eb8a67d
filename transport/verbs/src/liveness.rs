//! Finds a silent peer within the dead-peer time, with no help from it.
//!
//! Every second tick, each connection gets a probe: an RDMA write of no bytes, which needs no key and which the peer's
//! device acknowledges unseen. The device's own retransmission limit then fails the probe, or the consumer's work ahead
//! of it. A clock of our own could not tell a dead peer from one that has posted no receive yet.
//!
//! Of the dead-peer time, 20% may pass before the next probe, 55% in retransmissions and 10% before the result is read.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::queue_pair::QueuePair;
use crate::tunables::Tunables;

const TICKS_PER_DEAD_PEER_TIME: u32 = 10;
const RETRANSMISSION_SHARE: f64 = 0.55;
/// 4.3 s. Any longer, and each lost packet would stall its connection for too long.
const LONGEST_ACK_TIMER: u8 = 20;
/// 134 ms, for an endpoint that resends early.
const EARLY_ACK_TIMER: u8 = 15;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub tick: Duration,
    pub ack_timer: u8,
    pub early_ack_timer: u8,
    pub ack_retry: u8,
}

impl Timing {
    /// `ack_delay` is how long a card may take to acknowledge, in the timer's units. A device with
    /// [software timers](crate::quirks::Quirks::has_software_timers) has none.
    pub fn new(dead_peer_time: Duration, tunables: &Tunables, ack_delay: Option<u8>) -> Self {
        // Hardware may wait twice as long as it is told.
        let (ack_retry, slack) =
            if ack_delay.is_none() { (tunables.ack_retry.min(6), 1) } else { (tunables.ack_retry, 2) };
        let fits = |timer: u8| {
            let time_limit = Duration::from_nanos(4096 << timer) * (u32::from(ack_retry) + 1) * slack;
            timer != 0 && time_limit <= dead_peer_time.mul_f64(RETRANSMISSION_SHARE)
        };
        let ack_timer =
            tunables.ack_timer.unwrap_or_else(|| (1..=LONGEST_ACK_TIMER).rfind(|&timer| fits(timer)).unwrap_or(1));
        let ack_timer = if ack_timer == 0 { 0 } else { ack_timer.max(ack_delay.unwrap_or(0)).min(31) };
        if !fits(ack_timer) {
            log::warn!(
                "with an ACK timer of {ack_timer} (DAPL_ACK_TIMER), finding a silent peer can take more than {dead_peer_time:?}"
            );
        }
        let tick =
            (dead_peer_time / TICKS_PER_DEAD_PEER_TIME).clamp(Duration::from_millis(1), Duration::from_secs(86_400));
        let earliest = EARLY_ACK_TIMER.max(ack_delay.unwrap_or(0));
        let early_ack_timer = if tunables.ack_timer.is_some() { ack_timer } else { ack_timer.min(earliest) };
        Self { tick, ack_timer, early_ack_timer, ack_retry }
    }
}

/// Probes each connection that has no probe in flight, and has the results of the others read.
pub(crate) fn tick(queue_pairs: &[Weak<QueuePair>]) {
    let mut prodded = HashSet::new();
    for queue_pair in queue_pairs.iter().filter_map(Weak::upgrade) {
        if queue_pair.probe_unless_waiting() {
            let completions = &queue_pair.requests;
            if prodded.insert(Arc::as_ptr(completions)) {
                completions.have_polled();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timing(seconds: f64, ack_timer: Option<u8>, soft_roce: bool) -> (u8, u8) {
        let tunables = Tunables { ack_timer, ack_retry: 7, ..Tunables::from_environment(0) };
        let timing = Timing::new(Duration::from_secs_f64(seconds), &tunables, (!soft_roce).then_some(15));
        (timing.ack_timer, timing.ack_retry)
    }

    #[test]
    fn retransmissions_end_inside_the_dead_peer_time() {
        assert_eq!(timing(30.0, None, true), (19, 6));
        assert_eq!(timing(30.0, None, false), (17, 7));
        assert_eq!(timing(2.0, None, true), (15, 6));
        assert_eq!(timing(86_400.0, None, false), (20, 7));
        assert_eq!(timing(0.0, None, true), (1, 6));
    }

    #[test]
    fn an_early_timer_yields_to_the_card_and_to_the_variable() {
        for (ack_timer, ack_delay, early) in [(None, None, 15), (None, Some(16), 16), (Some(20), None, 20)] {
            let tunables = Tunables { ack_timer, ack_retry: 7, ..Tunables::from_environment(0) };
            assert_eq!(Timing::new(Duration::from_secs(30), &tunables, ack_delay).early_ack_timer, early);
        }
    }

    #[test]
    fn the_variable_wins_down_to_the_cards_own_delay() {
        assert_eq!(timing(30.0, Some(3), false), (15, 7));
        assert_eq!(timing(30.0, Some(0), false), (0, 7));
        assert_eq!(timing(2.0, Some(31), false), (31, 7));
    }
}
