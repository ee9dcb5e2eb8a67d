//! One request as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use dat_core::{Buffers, Completion, PostFlags, Work};

use crate::pump::Handle;
use crate::state::{Interest, Slot, Ticket};
use crate::waiters::Key;
use crate::{Error, Failure};

/// A request that is under way, in order with its connection's others, whether or not it is polled.
///
/// If its post is refused or its buffer cannot be allocated, awaiting it gives the error and the connection goes on.
/// If it is detached or dropped instead, the connection breaks, and no later request is posted from then on.
#[must_use = "await it, or call `detach`"]
pub struct Operation<T> {
    pump: Arc<Handle>,
    key: Key,
    /// Absent once the outcome has been handed over.
    ticket: Option<Ticket>,
    /// Whether dropping it leaves its outcome for `take_unclaimed`.
    is_claimable: bool,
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
        let (key, mut state) = (Key::new(), pump.state.lock());
        pump.choose_pace(&mut state, Instant::now());
        let ticket = state.enqueue(Slot::Awaited(key), work, buffers, flags - PostFlags::SUPPRESS);
        pump.run_locked(state);
        Self { pump: pump.clone(), key, ticket: Some(ticket), is_claimable: !pump.is_named, extract }
    }

    pub(crate) fn failed(pump: &Arc<Handle>, failure: Failure, extract: fn(Completion) -> T) -> Self {
        let ticket = pump.state.lock().requests.ticket(Slot::Done(Err(failure)));
        Self { pump: pump.clone(), key: Key::new(), ticket: Some(ticket), is_claimable: !pump.is_named, extract }
    }

    pub(crate) fn without_buffer(pump: &Arc<Handle>, why: Error, extract: fn(Completion) -> T) -> Self {
        Self::failed(pump, Failure { why, buffers: Buffers::none() }, extract)
    }

    /// For a request that has nothing of the consumer's to give back.
    pub(crate) fn unclaimable(mut self) -> Self {
        self.is_claimable = false;
        self
    }

    /// Lets it finish unobserved, and drops its buffers then. A failure still shows as the connection's end:
    /// [`close`](crate::Connection::close) and [`closed`](crate::Connection::closed) fail with its cause.
    pub fn detach(self) {
        drop(self.unclaimable());
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(ticket) = self.ticket else { return Poll::Pending };
        let outcome = ready!(self.pump.poll(context, Interest::Outcome, self.key, |state| {
            // The transport may have copied it inside the post.
            let outcome = state.requests.take_outcome(ticket)?;
            state.pace.cost += outcome.as_ref().map_or(0, |done| done.len);
            Some(outcome)
        }));
        self.ticket = None;
        Poll::Ready(outcome.map(self.extract))
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket.take() else { return };
        let mut state = self.pump.state.lock();
        let _waker = state.waiters(Interest::Outcome).remove(self.key);
        let had_ended = state.abandon(ticket, if self.is_claimable { Slot::Unclaimed } else { Slot::Detached });
        if had_ended && !self.pump.is_inherited() { self.pump.run_locked(state) } else { drop(state) }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
