//! One request as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use dat_core::{Buffers, Completion, PostFlags, Work};

use crate::pump::Handle;
use crate::state::{Slot, Ticket};
use crate::{Error, Failure};

/// A request that is under way, in order with its connection's others, whether or not it is polled.
///
/// If its post is refused or its buffer cannot be allocated, awaiting it gives the error and the connection goes on.
/// If it is detached or dropped instead, the connection breaks, and no later request is posted from then on.
#[must_use = "await it, or call `detach`; otherwise its buffers wait in `Connection::take_unclaimed`"]
pub struct Operation<T> {
    pump: Arc<Handle>,
    /// Absent once the outcome has been handed over.
    ticket: Option<Ticket>,
    extract: fn(Completion) -> T,
}

impl<T> Operation<T> {
    pub(crate) fn start(
        pump: &Arc<Handle>,
        work: Work,
        buffers: Buffers,
        flags: PostFlags,
        extract: fn(Completion) -> T,
    ) -> Self {
        let ticket = pump.state.lock().enqueue(Slot::Awaited(None), work, buffers, flags - PostFlags::SUPPRESS);
        pump.run();
        Self { pump: pump.clone(), ticket: Some(ticket), extract }
    }

    pub(crate) fn failed(pump: &Arc<Handle>, why: Error, extract: fn(Completion) -> T) -> Self {
        let ticket = pump.state.lock().ticket(Slot::Done(Err(Failure { why, buffers: Buffers::none() })));
        Self { pump: pump.clone(), ticket: Some(ticket), extract }
    }

    /// Lets it finish unobserved, and drops its buffers then. A failure still shows as the connection's end:
    /// [`close`](crate::Connection::close) and [`closed`](crate::Connection::closed) fail with its cause.
    pub fn detach(mut self) {
        self.leave(Slot::Detached);
    }

    fn leave(&mut self, heir: Slot) {
        let Some(ticket) = self.ticket.take() else { return };
        let had_ended = self.pump.state.lock().abandon(ticket, heir);
        if had_ended && !self.pump.is_inherited() {
            self.pump.run();
        }
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(Ticket { slot: key, .. }) = self.ticket else { return Poll::Pending };
        self.pump.run();
        let mut state = self.pump.state.lock();
        let awaited = Slot::Awaited(Some(context.waker().clone()));
        let Slot::Done(outcome) = std::mem::replace(&mut state.slots[key], awaited) else { return Poll::Pending };
        state.slots.remove(key);
        drop(state);
        self.ticket = None;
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
