//! How entries become events. Polls, waits, futures, C and the flush all retire work here.

use std::mem::ManuallyDrop;

use super::{DataPath, Finding};
use crate::provider::{EntryFlags, Side, WorkEntry};
use crate::{BindCompletion, Buffers, Completion, DtoStatus, Event, Op, Origin};

/// Whether a finished entry needs more than a plain [`Completion`].
#[inline(always)]
fn is_unusual(entry: &WorkEntry) -> bool {
    !entry.wants_event() || entry.flags.intersects(EntryFlags::INVALIDATES | EntryFlags::SHARED | EntryFlags::RARE_OP)
}

#[inline(always)]
fn success(endpoint: Origin, entry: &mut WorkEntry) -> Completion {
    Completion {
        endpoint,
        cookie: entry.cookie,
        op: entry.op,
        result: Ok(()),
        len: entry.byte_len() as usize,
        immediate: None,
        invalidated: None,
        buffers: entry.take_buffers(),
    }
}

impl DataPath {
    #[inline(always)]
    pub(super) fn origin(&self) -> Origin {
        self.rings.endpoint.as_ref().expect("work is posted only once the endpoint is set").header.origin()
    }

    /// Whether the turn holds more of that side.
    #[inline(always)]
    pub fn is_in_turn(&self, side: Side) -> bool {
        let ring = self.rings.side(side);
        ring.retired != ring.turn_end
    }

    /// Whether it does, and the next entry is one for [`retire_plain`](Self::retire_plain).
    #[inline(always)]
    pub fn is_next_plain(&self, side: Side) -> bool {
        let ring = self.rings.side(side);
        self.is_in_turn(side) && !is_unusual(ring.entry(ring.retired)) && (self.is_confirmed || side == Side::Requests)
    }

    /// A turn holds what had finished when it began, so that neither side, nor another endpoint, can be starved.
    #[inline(always)]
    pub fn begin_turn(&mut self) {
        self.rings.requests.turn_end = self.rings.requests.done();
        self.rings.receives.turn_end = self.rings.receives.done();
    }

    /// Retires the oldest entry, which is done, and counts it.
    #[inline(always)]
    fn count_retired(&mut self, side: Side) -> &mut WorkEntry {
        let entry = self.rings.side_mut(side).retire();
        let traffic = &mut self.counters.work[entry.op as usize];
        traffic.completed += 1;
        traffic.bytes += u64::from(entry.byte_len());
        entry
    }

    #[inline(always)]
    pub fn retire_plain(&mut self, side: Side) -> Event {
        let endpoint = self.origin();
        Event::Completion(success(endpoint, self.count_retired(side)))
    }

    /// Retires those entries of the turn that have no event, and returns whether it then holds one that has.
    #[inline(always)]
    pub fn reach_event(&mut self, side: Side) -> bool {
        while self.is_in_turn(side) {
            let ring = self.rings.side(side);
            let entry = ring.entry(ring.retired);
            if entry.wants_event() {
                return true;
            }
            if entry.op == Op::Bind || entry.flags.contains(EntryFlags::INJECTED) {
                self.retire(side);
            } else {
                self.count_retired(side).take_buffers().release_later();
            }
        }
        false
    }

    /// Retires the oldest entry, which is done, and returns its event, if it has one.
    #[inline(never)]
    pub fn retire(&mut self, side: Side) -> Option<Event> {
        self.count_retired(side);
        if side == Side::Receives && !std::mem::replace(&mut self.is_confirmed, true) {
            self.rings.report(Finding::DataArrived);
        }
        let endpoint = self.origin();
        let ring = self.rings.side_mut(side);
        let entry = ring.entry_mut(ring.retired.wrapping_sub(1));
        if entry.op == Op::Bind {
            let window = self.binds.pop_front()?.finish(true);
            let bound = BindCompletion { endpoint, window, cookie: entry.cookie, result: Ok(()) };
            return entry.wants_event().then_some(Event::Bound(bound));
        }
        if entry.flags.contains(EntryFlags::INJECTED) {
            self.inject_buffers.extend(entry.take_buffers().pop());
            return None;
        }
        if !entry.wants_event() {
            entry.take_buffers().release_later();
            return None;
        }
        let mut done = success(endpoint, entry);
        if entry.flags.contains(EntryFlags::SHARED) {
            (done.cookie, done.buffers) = self.shared.as_ref()?.take(entry.cookie as u32)?;
            if entry.op != Op::ReceiveImmediate {
                done.buffers.filled(entry.byte_len());
            }
        }
        done.immediate = (entry.op == Op::ReceiveImmediate).then_some(entry.immediate);
        if side == Side::Receives && entry.flags.contains(EntryFlags::INVALIDATES) {
            self.zone.iter().for_each(|zone| zone.invalidated(entry.key));
            done.invalidated = Some(entry.key);
        }
        Some(Event::Completion(done))
    }

    /// Retires finished work that has no event, as far as no event is ahead of it.
    pub(super) fn retire_unreported(&mut self, side: Side) {
        loop {
            let ring = self.rings.side_mut(side);
            if !ring.has_events() || ring.entry(ring.retired).wants_event() {
                return;
            }
            ring.turn_end = ring.done();
            self.retire(side);
        }
    }

    pub(super) fn failed(&mut self, op: Op, cookie: u64, buffers: Buffers, status: DtoStatus) -> Event {
        *if status == DtoStatus::Flushed { &mut self.counters.flushed } else { &mut self.counters.failed } += 1;
        let (endpoint, result) = (self.origin(), Err(status));
        if op == Op::Bind
            && let Some(bind) = self.binds.pop_front()
        {
            return Event::Bound(BindCompletion { endpoint, window: bind.finish(false), cookie, result });
        }
        Event::Completion(Completion {
            endpoint,
            cookie,
            op,
            result,
            len: 0,
            immediate: None,
            invalidated: None,
            buffers,
        })
    }

    /// Ends all work on some sides: what finished, then what failed with its own status, and the rest as flushed. Unless
    /// the provider has `released` the buffers of unfinished work, it keeps those.
    pub fn flush(&mut self, sides: &[Side], released: bool, deliver: &mut impl FnMut(Event)) {
        for &side in sides {
            while self.rings.side(side).has_events() {
                self.retire(side).into_iter().for_each(&mut *deliver);
            }
        }
        for &side in sides {
            let ring = self.rings.side_mut(side);
            if let Some(status) = ring.failure.take().filter(|_| ring.len() > 0) {
                self.end_unfinished(side, status, released).into_iter().for_each(&mut *deliver);
            }
        }
        for &side in sides {
            while self.rings.side(side).len() > 0 {
                self.end_unfinished(side, DtoStatus::Flushed, released).into_iter().for_each(&mut *deliver);
            }
            self.rings.side_mut(side).flushed();
        }
    }

    /// Retires the oldest entry, which is not done, and returns its event.
    fn end_unfinished(&mut self, side: Side, status: DtoStatus, released: bool) -> Option<Event> {
        let entry = self.rings.side_mut(side).retire();
        let (op, flags, mut cookie, mut buffers) = (entry.op, entry.flags, entry.cookie, entry.take_buffers());
        if flags.contains(EntryFlags::SHARED) {
            (cookie, buffers) = self.shared.as_ref()?.take(cookie as u32)?;
        }
        if !released {
            self.withheld.push(ManuallyDrop::new(std::mem::take(&mut buffers)));
        }
        match self.failed(op, cookie, buffers, status) {
            Event::Completion(injected) if flags.contains(EntryFlags::INJECTED) => {
                self.flushed_injects += 1;
                injected.buffers.release_later();
                None
            }
            event => Some(event),
        }
    }
}
