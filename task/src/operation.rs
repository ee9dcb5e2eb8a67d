//! One request as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use dat_core::{Buffers, Completion, PostFlags, Work};

use crate::pump::{Pump, Slot, Waiting};
use crate::{Error, Failure};

/// A request that is under way, in order with its connection's others, whether or not it is polled.
#[must_use = "await it, or call `detach`; otherwise its buffers wait in `Connection::take_unclaimed`"]
pub struct Operation<T> {
    pump: Arc<Pump>,
    /// Absent once the outcome has been handed over.
    slot: Option<usize>,
    extract: fn(Completion) -> T,
}

impl<T> Operation<T> {
    pub(crate) fn start(
        pump: &Arc<Pump>,
        work: Work,
        buffers: Buffers,
        flags: PostFlags,
        extract: fn(Completion) -> T,
    ) -> Self {
        let mut state = pump.state.lock();
        let slot = state.slots.insert(Slot::Awaited(None));
        state.waiting.push_back(Waiting { slot, work, buffers, flags: flags - PostFlags::SUPPRESS });
        drop(state);
        pump.run();
        Self { pump: pump.clone(), slot: Some(slot), extract }
    }

    pub(crate) fn failed(pump: &Arc<Pump>, why: Error, extract: fn(Completion) -> T) -> Self {
        let slot = pump.state.lock().slots.insert(Slot::Done(Err(Failure { why, buffers: Buffers::none() })));
        Self { pump: pump.clone(), slot: Some(slot), extract }
    }

    /// Lets it finish unobserved, and drops its buffers then. A failure still shows as the connection's end.
    pub fn detach(mut self) {
        self.leave(Slot::Detached);
    }

    fn leave(&mut self, successor: Slot) {
        let Some(key) = self.slot.take() else { return };
        let mut state = self.pump.state.lock();
        if !matches!(state.slots[key], Slot::Done(_)) {
            state.slots[key] = successor;
        } else if let (Slot::Done(outcome), Slot::Unclaimed) = (state.slots.remove(key), successor) {
            state.unclaimed.push_back(outcome);
        }
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(key) = self.slot else { return Poll::Pending };
        self.pump.run();
        let mut state = self.pump.state.lock();
        let awaited = Slot::Awaited(Some(context.waker().clone()));
        let Slot::Done(outcome) = std::mem::replace(&mut state.slots[key], awaited) else { return Poll::Pending };
        state.slots.remove(key);
        drop(state);
        self.slot = None;
        Poll::Ready(outcome.map(self.extract))
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        self.leave(Slot::Unclaimed);
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
