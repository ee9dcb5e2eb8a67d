//! Waiting for the last requests, for no longer than the peer keeps taking them.

use std::time::Duration;

use super::Pump;
use crate::state::{Ending, Interest};

/// How long requests may make no headway, as in a graceful disconnect.
pub(crate) const STALL_TIME: Duration = Duration::from_secs(1);
const STALL_TIME_PER_BYTE: Duration = Duration::from_micros(1);
const LONGEST_STALL_TIME: Duration = Duration::from_secs(30);

/// While it lasts, the connection is ended if its requests stall.
pub(crate) struct Closing<'a>(&'a Pump, u64);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.state.lock().closers.remove(&self.1);
    }
}

impl Closing<'_> {
    pub async fn drained(&self) {
        self.0.until(Interest::Requests, |state| state.may_disconnect().then_some(())).await;
    }
}

impl Pump {
    pub fn start_closing(&self, stall_time: Duration) -> Closing<'_> {
        let mut state = self.state.lock();
        state.last_closer += 1;
        let closer = state.last_closer;
        state.closers.insert(closer);
        state.seal_chunk();
        self.run_locked(state);
        self.check_stall(closer, stall_time, None);
        Closing(self, closer)
    }

    /// `before` is the count of completed requests at the last check.
    fn check_stall(&self, closer: u64, stall_time: Duration, before: Option<u64>) {
        let mut state = self.state.lock();
        if !state.closers.contains(&closer) || state.ending.is_some() {
            return;
        }
        let (completed, left) = (state.requests.completed, state.requests.unfinished());
        // A thread that is copying a long request has the pump, and is making headway.
        if before == Some(completed) && left > 0 && state.established && state.pass.is_some() {
            let cause = format!("closing gave up on {left} requests, as the peer has stopped taking them");
            state.unseen_failure.get_or_insert(Ending::broken(cause));
            drop(state);
            self.disconnect();
            return self.run();
        }
        let moving = STALL_TIME_PER_BYTE * state.requests.oldest_len().try_into().unwrap_or(u32::MAX);
        drop(state);
        self.after(LONGEST_STALL_TIME.min(stall_time + moving), move |pump| {
            pump.check_stall(closer, stall_time, Some(completed))
        });
    }

    /// Without them, a stream is as in release 1: plain messages, and then a disconnect.
    #[cfg(feature = "tokio")]
    pub fn has_marks(&self) -> bool {
        self.zone.adapter().attributes().abilities.contains(dat_core::Abilities::IMMEDIATE)
    }

    /// Follows a stream's shutdown. A peer of release 1 answers no mark, and knows no end but a disconnect.
    #[cfg(feature = "tokio")]
    pub fn disconnect_unless_understood(&self) {
        let is_understood = |pump: &Self| pump.is_named || pump.state.lock().outbound.is_understood;
        let check = move |pump: &Self| {
            pump.run();
            if !is_understood(pump) {
                pump.disconnect();
                pump.run();
            }
        };
        if !self.has_marks() {
            check(self);
        } else if !is_understood(self) {
            self.after(STALL_TIME, check);
        }
    }
}
