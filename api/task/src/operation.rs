//! One request as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use dat_core::{Buffers, Completion, Op, PostFlags, Work};

use crate::pump::Handle;
use crate::state::{Interest, Slot, Ticket, Unawaited};
use crate::waiters::Key;
use crate::{Error, Failure};

/// A request that is under way, in order with its connection's others, whether or not it is polled.
///
/// If its post is refused or its buffer cannot be allocated, awaiting it gives the error and the connection goes on.
/// If it is detached or dropped instead, the connection breaks, and no later request is posted from then on.
///
/// Dropping it does not stop the work. While 64 MiB of dropped requests are unfinished, or 1 GiB of detached ones, the
/// connection refuses new requests.
#[must_use = "await it, or call `detach`"]
pub struct Operation<T> {
    pump: Arc<Handle>,
    key: Key,
    /// Absent once the outcome has been handed over.
    ticket: Option<Ticket>,
    /// What its buffers hold at most.
    capacity: usize,
    /// The consumer's buffers, if they are another zone's and the request has a copy.
    originals: Option<Buffers>,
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
        let capacity = buffers.iter().map(|buffer| buffer.capacity()).sum();
        let (key, mut state) = (Key::new(), pump.state.lock());
        pump.choose_pace(&mut state, Instant::now());
        let ticket = state.enqueue(Slot::Awaited(key), work, buffers, flags - PostFlags::SUPPRESS);
        pump.run_locked(state);
        Self { pump: pump.clone(), key, ticket: Some(ticket), capacity, originals: None, extract }
    }

    pub(crate) fn failed(pump: &Arc<Handle>, failure: Failure, extract: fn(Completion) -> T) -> Self {
        let ticket = pump.state.lock().requests.ticket(Slot::Done(Err(failure)));
        Self { pump: pump.clone(), key: Key::new(), ticket: Some(ticket), capacity: 0, originals: None, extract }
    }

    pub(crate) fn without_buffer(pump: &Arc<Handle>, why: Error, extract: fn(Completion) -> T) -> Self {
        Self::failed(pump, Failure { why, buffers: Buffers::none() }, extract)
    }

    /// For a request whose one buffer stands in for these.
    pub(crate) fn in_place_of(mut self, originals: Buffers) -> Self {
        self.originals = Some(originals);
        self
    }

    /// Lets it finish unobserved, and drops its buffers then. A failure still shows as the connection's end:
    /// [`close`](crate::Connection::close) and [`closed`](crate::Connection::closed) fail with its cause.
    pub fn detach(mut self) {
        self.abandon(Unawaited::Detached);
    }

    fn abandon(&mut self, how: Unawaited) {
        let Some(ticket) = self.ticket.take() else { return };
        let mut state = self.pump.state.lock();
        let _waker = state.waiters(Interest::Outcome).remove(self.key);
        let had_ended = state.abandon(ticket, how, self.capacity);
        if had_ended && !self.pump.is_inherited() { self.pump.run_locked(state) } else { drop(state) }
    }
}

/// Puts the consumer's buffers in the place of their stand-in, with what the request has fetched.
fn restore(outcome: &mut Result<Completion, Failure>, mut originals: Buffers) {
    match outcome {
        Ok(done) => {
            if matches!(done.op, Op::Read | Op::FetchAdd | Op::CompareSwap) {
                let mut fetched = &done.buffers[0][..];
                for buffer in originals.iter_mut() {
                    let (part, rest) = fetched.split_at(buffer.len());
                    buffer.copy_from_slice(part);
                    fetched = rest;
                }
            }
            done.buffers = originals;
        }
        Err(failure) => failure.buffers = originals,
    }
}

impl<T> Future for Operation<T> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(ticket) = self.ticket else { return Poll::Pending };
        let mut outcome = ready!(self.pump.poll(context, Interest::Outcome, self.key, |state| {
            // The transport may have copied it inside the post.
            let outcome = state.requests.take_outcome(ticket)?;
            state.pace.cost += outcome.as_ref().map_or(0, |done| done.len);
            Some(outcome)
        }));
        self.ticket = None;
        self.originals.take().into_iter().for_each(|originals| restore(&mut outcome, originals));
        Poll::Ready(outcome.map(self.extract))
    }
}

impl<T> Drop for Operation<T> {
    fn drop(&mut self) {
        self.abandon(Unawaited::Dropped);
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}
