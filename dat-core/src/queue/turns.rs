//! Which finished work becomes an event next.
//!
//! Endpoints take turns, and a turn gives the requests and then the receives that had finished when it began.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::Ordering::SeqCst;

use super::QueueCore;
use super::sources::{ALWAYS_LISTED, Listed, Members, Sources};
use crate::Event;
use crate::endpoint::{DataPath, PathLock};
use crate::provider::{self, Completion, Side, Sides, WorkId};
use crate::sync::BiasedGuard;

/// Past [`ALWAYS_LISTED`], an endpoint that this many polls have found idle is armed.
const IDLE_POLLS: u32 = 1024;
/// A queue that polls this many endpoints has each [prefetch](provider::Qp::prefetch) some turns before its own, so that
/// their cache misses overlap. With fewer, that would take a line from a peer that is about to write it.
const PREFETCH_FROM: usize = 8;
const PREFETCH_TURNS: usize = 3;

type Locked = BiasedGuard<'static, DataPath>;

#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub path: &'static PathLock,
    side: Side,
    /// Whether the endpoint's receives follow this side.
    has_second_side: bool,
}

impl Members {
    /// Begins an endpoint's turn, if it has finished work.
    #[inline(always)]
    fn begin_turn(&mut self, lock: &'static PathLock, sides: Sides, path: &mut DataPath) -> bool {
        path.begin_turn();
        let holds = |side: Side| path.is_in_turn(side) && sides.contains(side.into());
        let (side, has_second_side) = match (holds(Side::Requests), holds(Side::Receives)) {
            (true, has_receives) => (Side::Requests, has_receives),
            (false, true) => (Side::Receives, false),
            (false, false) => return false,
        };
        self.turn = Some(Turn { path: lock, side, has_second_side });
        true
    }

    /// Follows the last entry of the turn's side.
    #[inline(always)]
    fn end_side(&mut self) {
        let receives = |turn| Turn { side: Side::Receives, has_second_side: false, ..turn };
        self.turn = self.turn.filter(|turn| turn.has_second_side).map(receives);
    }

    /// Delivers the plain completions that come next on the turn's side. It gives `None` if there is none.
    #[inline(always)]
    fn retire_plain<T>(
        &mut self,
        path: &mut DataPath,
        side: Side,
        deliver: &mut impl FnMut(Event) -> ControlFlow<T>,
    ) -> Option<ControlFlow<T>> {
        let mut flow = None;
        while !matches!(flow, Some(Break(_))) && path.is_next_plain(side) {
            flow = Some(deliver(path.retire_plain(side)));
            if !path.is_in_turn(side) {
                self.end_side();
                break;
            }
        }
        flow
    }

    /// Finds a ring whose next entry has finished and has an event. `held` is the endpoint whose turn it is, if any's,
    /// and `poll` begins another turn.
    #[inline(always)]
    fn next_with_event(
        &mut self,
        mut held: Option<Locked>,
        mut poll: impl FnMut(&mut Self) -> Option<Locked>,
    ) -> Option<(Locked, Side)> {
        loop {
            let mut path = match held.take() {
                Some(path) => path,
                None => poll(self)?,
            };
            while let Some(Turn { side, .. }) = self.turn {
                if path.reach_event(side) {
                    return Some((path, side));
                }
                self.end_side();
            }
        }
    }

    #[inline(always)]
    fn next_listed(&mut self) -> (usize, Listed) {
        let position = if self.next < self.listed.len() { self.next } else { 0 };
        self.next = position + 1;
        (position, self.listed[position])
    }

    #[inline(never)]
    fn prefetch(&self) {
        self.listed[(self.next + PREFETCH_TURNS) % self.listed.len()].path.lock().qp.prefetch();
    }

    /// Polls each listed endpoint once, until the turn of one begins.
    #[inline(always)]
    fn poll_listed(&mut self) -> Option<Locked> {
        if self.listed.len() >= PREFETCH_FROM {
            self.prefetch();
        }
        for _ in 0..self.listed.len() {
            let (position, endpoint) = self.next_listed();
            let mut path = endpoint.path.lock();
            path.progress(endpoint.sides);
            if self.begin_turn(endpoint.path, endpoint.sides, &mut path) {
                return Some(path);
            }
            if path.rings.idle > IDLE_POLLS && self.listed.len() > ALWAYS_LISTED {
                self.next = position;
                self.leave(position, &mut path);
                path.arm(endpoint.sides);
            }
        }
        None
    }

    /// The same for a device, where an endpoint is listed only from its completions to its turn.
    #[inline(always)]
    fn poll_device(&mut self, device: &mut dyn provider::Evd) -> Option<Locked> {
        loop {
            if !self.listed.is_empty() {
                match self.take_listed() {
                    None => continue,
                    path => return path,
                }
            }
            let mut out = Completions { members: self, last: None, has_any: false };
            device.poll(&mut out);
            if !out.members.listed.is_empty() {
                out.list_last();
            }
            match out.last {
                Some(mut last) => {
                    last.path.rings.report_if_ended();
                    if self.begin_turn(last.lock, last.sides, &mut last.path) {
                        return Some(last.path);
                    }
                }
                None if out.has_any => {}
                None => return None,
            }
        }
    }

    #[inline(never)]
    fn take_listed(&mut self) -> Option<Locked> {
        let (position, endpoint) = self.next_listed();
        self.unlist(position);
        let mut path = endpoint.path.lock();
        self.begin_turn(endpoint.path, endpoint.sides, &mut path).then_some(path)
    }
}

struct Completing {
    base: WorkId,
    lock: &'static PathLock,
    sides: Sides,
    path: Locked,
}

/// Where a device's [poll](provider::Evd::poll) puts completions.
pub struct Completions<'a> {
    members: &'a mut Members,
    /// The lock of the last completion's endpoint is kept, since the next is likely to be its too.
    last: Option<Completing>,
    has_any: bool,
}

impl Completions<'_> {
    /// Ends the work that a completion names. A request's completion also says that the requests before it succeeded.
    ///
    /// This takes the endpoint's lock, and may keep it until the poll returns. So hold no lock that a method of a
    /// [`Qp`](provider::Qp) takes, and enter no [`QpLock`](provider::QpLock).
    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        self.has_any = true;
        let base = completion.id.member();
        if let Some(last) = &mut self.last {
            if last.base == base {
                return last.path.take_completion(completion);
            }
            self.list_last();
        }
        if let Some(Listed { path: lock, sides, .. }) = self.members.find(base) {
            let mut path = lock.lock();
            path.take_completion(completion);
            // There is none to drop, which the compiler cannot see.
            std::mem::forget(self.last.replace(Completing { base, lock, sides, path }));
        }
    }

    #[inline(never)]
    fn list_last(&mut self) {
        if let Some(mut last) = self.last.take() {
            last.path.rings.report_if_ended();
            self.members.find(last.base).inspect(|endpoint| self.members.list(*endpoint));
        }
    }
}

impl Sources {
    /// Returns whether the device had anything.
    pub fn poll_device(&mut self) -> bool {
        let Some(device) = &mut self.device else { return false };
        let mut out = Completions { members: &mut self.members, last: None, has_any: false };
        device.poll(&mut out);
        out.list_last();
        out.has_any
    }
}

impl QueueCore {
    /// Turns finished work into events for `deliver` until it breaks. It gives at least one if there is one.
    #[inline(always)]
    pub(super) fn retire<T>(
        &self,
        sources: &mut Sources,
        mut deliver: impl FnMut(Event) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        let Sources { device, members, .. } = sources;
        let mut held = members.turn.map(|turn| (turn.path.lock(), turn.side));
        let mut has_searched = false;
        loop {
            if let Some((path, side)) = &mut held {
                // With the side a constant, its ring lies at a fixed place.
                let flow = match side {
                    Side::Requests => members.retire_plain(path, Side::Requests, &mut deliver),
                    Side::Receives => members.retire_plain(path, Side::Receives, &mut deliver),
                };
                match (flow, members.turn) {
                    (Some(Continue(())), Some(turn)) if turn.side != *side => {
                        return members.retire_plain(path, Side::Receives, &mut deliver).unwrap_or(Continue(()));
                    }
                    (Some(flow), _) => return flow,
                    (None, _) if has_searched => return path.retire(*side).map_or(Continue(()), deliver),
                    (None, _) => {}
                }
            }
            let path = held.map(|(path, _)| path);
            held = match device {
                Some(device) => self.next_from_device(&mut **device, members, path),
                None => self.next_from_endpoints(members, path),
            };
            if held.is_none() {
                return Continue(());
            }
            has_searched = true;
        }
    }

    #[inline(never)]
    fn next_from_device(
        &self,
        device: &mut dyn provider::Evd,
        members: &mut Members,
        held: Option<Locked>,
    ) -> Option<(Locked, Side)> {
        members.next_with_event(
            held,
            #[inline(always)]
            |members| members.poll_device(device),
        )
    }

    #[inline(never)]
    fn next_from_endpoints(&self, members: &mut Members, held: Option<Locked>) -> Option<(Locked, Side)> {
        members.next_with_event(
            held,
            #[inline(always)]
            |members| self.poll_endpoints(members),
        )
    }

    #[inline(always)]
    fn poll_endpoints(&self, members: &mut Members) -> Option<Locked> {
        loop {
            if self.has_added.load(SeqCst) {
                self.take_added(members);
            }
            if let Some(path) = members.poll_listed() {
                return Some(path);
            }
            // An endpoint that finds work as it leaves the list joins it again.
            if !self.has_added.load(SeqCst) {
                self.found_nothing();
                return None;
            }
        }
    }
}
