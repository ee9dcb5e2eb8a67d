//! Ending a connection in order.

use std::time::Duration;

use super::Pump;
use super::pass::Locked;
use crate::state::Interest;

/// How long an end mark waits for a receive that its peer may never post.
const END_TIME: Duration = Duration::from_secs(1);

/// Counts a call of `close` until it ends or is dropped.
struct Closing<'a>(&'a Pump);

impl<'a> Closing<'a> {
    fn new(pump: &'a Pump) -> Self {
        pump.state.lock().closers += 1;
        Self(pump)
    }
}

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.state.lock().closers -= 1;
    }
}

impl Pump {
    /// Waits until the requests that have been made so far have finished, and the peer has the end mark.
    pub async fn finish(&self) {
        let _closing = Closing::new(self);
        let last = {
            let mut state = self.state.lock();
            state.seal_chunk();
            let last = state.requests.last_place();
            self.run_locked(state);
            last
        };
        // A peer may exit as soon as it has the end, so the acknowledgements of the bytes must be here first.
        self.delivered(last).await;
        let last = {
            let mut state = self.state.lock();
            state.has_closed |= state.ending.is_none();
            state.end_outbound();
            state.requests.last_place()
        };
        self.delivered(last).await;
    }

    /// Waits until the requests up to this place have finished, or the connection has ended.
    pub(super) async fn delivered(&self, place: u64) {
        self.until(Interest::Requests, |state| state.has_delivered(place).then_some(())).await;
    }

    /// A plain endpoint, or a connection that receives only what it is offered, need not have a receive for the end
    /// mark. It has every message by then, so disconnecting loses nothing.
    pub(super) fn limit_wait_for_end(&self, state: &mut Locked<'_>) {
        if state.take_unassured_end() {
            Locked::unlocked(state, || {
                self.after(END_TIME, |pump| {
                    pump.disconnect();
                    pump.run();
                });
            });
        }
    }
}
