//! One request as a future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use dat_core::{Buffers, Completion, Op, PostFlags, Work};

use crate::protocol::frame::{Kind, Payload};
use crate::protocol::{Request, Slot, Ticket, Unawaited};
use crate::pump::Handle;
use crate::{Error, Failure, polling};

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
        payload: Payload,
        flags: PostFlags,
        extract: fn(Completion) -> T,
    ) -> Self {
        let (capacity, is_in_zone) = match &payload {
            Payload::Registered(buffers) => (buffers.iter().map(|it| it.capacity()).sum(), pump.owns(buffers)),
            Payload::Heap(bytes) => (bytes.len(), false),
        };
        let kind = (work.op() == Op::Send).then_some(Kind::Message);
        let (flags, mut state) = (flags - PostFlags::SUPPRESS, pump.lock());
        let ticket = state.requests.ticket(Slot::Awaited(None));
        state.enqueue(Request { work, flags, is_in_zone, ..Request::new(ticket, kind, payload) });
        pump.run_locked(state);
        Self { pump: pump.clone(), ticket: Some(ticket), capacity, originals: None, extract }
    }

    pub(crate) fn failed(pump: &Arc<Handle>, why: Error, buffers: Buffers, extract: fn(Completion) -> T) -> Self {
        let ticket = pump.lock().requests.ticket(Slot::Done(Err(Failure { why, buffers })));
        Self { pump: pump.clone(), ticket: Some(ticket), capacity: 0, originals: None, extract }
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
        let mut state = self.pump.lock();
        let _waker = state.requests.take_waker(ticket);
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
        let mut _replaced = None;
        let mut outcome = ready!(self.pump.poll(
            context,
            |state| state.requests.take_outcome(ticket),
            |state| _replaced = state.requests.register(ticket, context.waker()),
        ));
        polling::note_moved(outcome.as_ref().map_or(0, |done| done.len));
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
