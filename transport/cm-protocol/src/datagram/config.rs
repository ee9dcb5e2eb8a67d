//! The protocol's times and limits.

use std::time::Duration;

use super::Schedule;

/// The original's settings, by the names of their `DAPL_UCM_*` variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// `REP_TIME`: the base wait for a reply.
    pub reply_time: Duration,
    /// `RTU_TIME`: the base wait for a confirmation.
    pub ready_time: Duration,
    /// `RETRY`: a request or reply is given up when the original would have sent it this often.
    pub transmissions: u32,
    /// `DREP_TIME`: the wait for the answer to a disconnect.
    pub disconnect_time: Duration,
    /// `DREQ_RETRY`: a disconnect is given up after this many more of those waits.
    pub disconnect_retries: u32,
    /// `WAIT_TIME`: how long a finished record stays, to recognise late messages.
    pub timewait: Duration,
    /// `ARRAY_BITS`, as a count: the most records that an adapter holds.
    pub max_records: usize,
    /// The most requests that may await one listener's decision. Others are dropped, and their senders try again.
    pub backlog: usize,
    /// How long a requester may stay silent after our reply.
    pub dead_peer_time: Duration,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            reply_time: Duration::from_millis(800),
            ready_time: Duration::from_millis(800),
            transmissions: 10,
            disconnect_time: Duration::from_millis(200),
            disconnect_retries: 15,
            timewait: Duration::from_secs(60),
            max_records: 1 << 18,
            backlog: crate::BACKLOG,
            dead_peer_time: Duration::from_secs(30),
        }
    }
}

impl Config {
    fn original_total_time(&self, base: Duration) -> Duration {
        base.saturating_mul(1 << self.transmissions.clamp(1, 24).saturating_sub(1))
    }

    pub(super) fn request(&self) -> Schedule {
        let give_up = self.original_total_time(self.reply_time);
        Schedule { base: self.reply_time, longest_gap: give_up, give_up }
    }

    /// A repeated reply costs the requester nothing, so the shorter total time can be spent on more of them.
    pub(super) fn reply(&self) -> Schedule {
        let give_up = self.original_total_time(self.ready_time).min(self.dead_peer_time);
        Schedule { base: self.ready_time, longest_gap: give_up / 16, give_up }
    }

    pub(super) fn disconnect(&self) -> Schedule {
        let give_up = self.disconnect_time.saturating_mul(self.disconnect_retries.saturating_add(1));
        Schedule { base: self.disconnect_time, longest_gap: self.disconnect_time, give_up }
    }
}
