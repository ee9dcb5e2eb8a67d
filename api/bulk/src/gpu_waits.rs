//! Waiting for events of GPUs, on the agent's thread for that. Nothing is ever queued on a GPU behind the program's work.

use std::sync::Arc;
use std::time::Instant;

use gpu::Event;

use crate::Result;
use crate::workers::Pool;

pub(crate) struct GpuWait<W, D> {
    events: Vec<Arc<dyn Event>>,
    /// The first failure. The other events are still waited for, since their copies go on.
    outcome: Result<()>,
    since: Instant,
    is_wanted: W,
    done: D,
}

impl<W, D> GpuWait<W, D>
where
    W: Fn() -> bool + Send + 'static,
    D: FnOnce(Result<()>) + Send + 'static,
{
    /// `done` is called once all the events have ended, unless `is_wanted` has said no before that.
    pub fn new(events: Vec<Arc<dyn Event>>, is_wanted: W, done: D) -> Self {
        Self { events, outcome: Ok(()), since: Instant::now(), is_wanted, done }
    }

    /// For the pool's thread.
    pub fn poll(mut self, pool: Arc<Pool>) {
        self.events.retain(|event| match event.has_happened() {
            Ok(has_happened) => !has_happened,
            Err(error) => {
                self.outcome = self.outcome.clone().and(Err(error.into()));
                false
            }
        });
        if self.events.is_empty() {
            return (self.done)(self.outcome);
        }
        if !(self.is_wanted)() {
            return;
        }
        let (now, same_pool) = (Instant::now(), pool.clone());
        match gpu::pause_after(now - self.since) {
            Some(pause) => _ = pool.run_at(now + pause, None, move || self.poll(same_pool)),
            None => {
                std::thread::yield_now();
                pool.run(move || self.poll(same_pool));
            }
        }
    }
}
