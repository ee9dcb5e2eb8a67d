//! The short cut from a provider's completion to the consumer, past the list of events.

use std::mem::ManuallyDrop;

use super::{EventQueue, QueueCore, State};
use crate::{Buffer, Completion, Event, Op, Origin};

/// The success of a send, write, read or receive of one segment. It has nothing to drop, and so stays in registers.
#[doc(hidden)]
pub struct PlainCompletion {
    pub endpoint: Origin,
    pub cookie: u64,
    pub op: Op,
    pub len: u32,
    pub buffer: ManuallyDrop<Option<Buffer>>,
}

impl From<PlainCompletion> for Completion {
    #[inline(always)]
    fn from(PlainCompletion { endpoint, cookie, op, len, buffer }: PlainCompletion) -> Self {
        let (len, buffers) = (len as usize, ManuallyDrop::into_inner(buffer).into());
        Self { endpoint, cookie, op, result: Ok(()), len, immediate: None, invalidated: None, buffers }
    }
}

/// What [`EventQueue::next_plain`] found.
#[doc(hidden)]
pub enum NextPlain {
    Completion(PlainCompletion),
    /// The queue is empty.
    Nothing,
    /// Nothing was taken, and [`EventQueue::try_next`] must decide.
    Other,
}

impl EventQueue {
    /// The common cases of [`try_next`](Self::try_next). The C library calls this so that its result stays in registers,
    /// and wants its locks `only_by_favour`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn next_plain(&self, only_by_favour: bool) -> NextPlain {
        let core = &**self.0;
        let Some(mut state) = core.state.lock_quickly(only_by_favour) else { return NextPlain::Other };
        let next = state.next_plain(only_by_favour);
        drop(state);
        core.deferred.dispatch();
        next
    }
}

impl QueueCore {
    /// Takes the plain completions of one poll, and returns whether that is a full answer.
    pub(super) fn take_plain_ones(&self, events: &mut Vec<Event>) -> bool {
        let Some(mut state) = self.state.lock_quickly(false).filter(|state| state.only_polled) else { return false };
        let (State { sources, counters, .. }, before) = (&mut *state, events.len());
        let mut next = sources.take_success();
        let (backlog, owners) = sources.split();
        while let Some(mut success) = next
            && let Some((endpoint, side)) = owners.get(success.id)
            && let Some(mut work) = endpoint.work_queue(*side).lock_quickly(false)
        {
            let start = events.len();
            // Room comes first, so that each event is built where it stays.
            while let Some(room) = events.spare_capacity_mut().first_mut()
                && let Some(done) = work.retire_plain(&endpoint.header, success)
            {
                room.write(Event::Completion(done.into()));
                // SAFETY: the next element has just been written.
                unsafe { events.set_len(events.len() + 1) };
                next = backlog.pop_success();
                let Some(following) = next else { break };
                success = following;
            }
            if events.len() == events.capacity() {
                events.reserve(1);
            } else if events.len() == start {
                break;
            }
        }
        next.into_iter().for_each(|success| backlog.put_back(success));
        counters.events += (events.len() - before) as u64;
        let answered = events.len() > before || backlog.is_empty();
        drop(state);
        self.deferred.dispatch();
        answered
    }
}

impl State {
    #[inline(always)]
    fn next_plain(&mut self, only_by_favour: bool) -> NextPlain {
        if !self.only_polled {
            return NextPlain::Other;
        }
        let success = self.sources.take_success();
        let (backlog, owners) = self.sources.split();
        let Some(success) = success else {
            return if backlog.is_empty() { NextPlain::Nothing } else { NextPlain::Other };
        };
        if let Some((endpoint, side)) = owners.get(success.id)
            && let Some(mut work) = endpoint.work_queue(*side).lock_quickly(only_by_favour)
            && let Some(done) = work.retire_plain(&endpoint.header, success)
        {
            self.counters.events += 1;
            return NextPlain::Completion(done);
        }
        backlog.put_back(success);
        NextPlain::Other
    }
}
