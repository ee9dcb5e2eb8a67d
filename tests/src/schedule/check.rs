//! One side's record of its posted work and its memory, against which every event and every byte is checked.
//!
//! Memory is filled with poison as soon as the library says that it is the program's alone again. Poison must then stay
//! as it is, and must never turn up anywhere else.

use std::collections::VecDeque;
use std::fmt::Arguments;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use udapl::{Buffers, Completion, ConnChange, ConnEvent, DtoStatus, Event, Op, PostFlags};

use super::board::Board;
use super::counts::Count;
use super::memory::{Memory, POISON, UNTOUCHED, first_other};
use super::plan::{Kind, Posted, Queues, Request, Schedule, Source};
use crate::outcome::Outcome;

/// Set, with the area's number, in the cookie of an unbind that is tried again.
pub(super) const RETRY: u64 = 1 << 32;
/// A graceful disconnect gives up on no request sooner than this.
const DRAIN_TIME: Duration = Duration::from_secs(1);

struct Tracked {
    memory: Memory,
    /// What it held when it was poisoned, and why it was.
    sealed: Option<(Vec<u8>, &'static str)>,
}

impl Tracked {
    fn new(memory: Memory) -> Self {
        Self { memory, sealed: None }
    }

    fn seal(&mut self, why: &'static str) -> &[u8] {
        let seal = || {
            let held = self.memory.read();
            self.memory.fill(POISON);
            (held, why)
        };
        &self.sealed.get_or_insert_with(seal).0
    }

    fn check_unchanged(&self, what: Arguments<'_>) -> Outcome {
        if let Some((_, why)) = self.sealed {
            let bytes = self.memory.read();
            if let Some(first) = first_other(&bytes, POISON) {
                let count = bytes.iter().filter(|byte| **byte != POISON).count();
                fail!("memory changed after {why}: {count} bytes of {what}, from byte {first}");
            }
        }
        Ok(())
    }
}

#[track_caller]
fn check_bytes(seen: &[u8], expected: &[u8], what: Arguments<'_>) -> Outcome {
    if seen != expected {
        let at = seen.iter().zip(expected).take_while(|(seen, expected)| seen == expected).count();
        let (len, seen, expected) = (expected.len(), seen.get(at), expected.get(at));
        fail!(
            "wrong bytes: byte {at} of {len} in {what} is {seen:02x?}, not {expected:02x?} \
             ({POISON:x} is revoked or handed back; {UNTOUCHED:x} was never written)"
        );
    }
    Ok(())
}

#[track_caller]
fn check_untouched(bytes: &[u8], what: Arguments<'_>) -> Outcome {
    first_other(bytes, UNTOUCHED).map_or(Ok(()), |at| fail!("a stray write: byte {at} of {what}"))
}

#[track_caller]
fn check_no_poison(bytes: &[u8], what: Arguments<'_>) -> Outcome {
    check!(
        !bytes.contains(&POISON),
        "failed work shows bytes that its source held only after it was revoked or handed back: {} in {what}",
        bytes.iter().filter(|byte| **byte == POISON).count()
    );
    Ok(())
}

#[derive(Default)]
struct LinkRecord {
    /// By cookie: each request's memory, and whether its key was known to be revoked when it was posted.
    memory: Vec<(Tracked, bool)>,
    /// The cookies that have not completed, oldest first.
    requests: VecDeque<usize>,
    receives: VecDeque<usize>,
    received: usize,
    /// The peer's requests whose effects a message has shown.
    proven: usize,
    request_failed: bool,
    receive_failed: bool,
    draining_since: Option<Instant>,
    ended: bool,
}

pub(super) struct Ledger<'a> {
    plan: &'a Schedule,
    board: &'a Board,
    me: usize,
    /// The index of the step that this side is at.
    pub step: usize,
    links: Vec<LinkRecord>,
    /// By cookie, with whether it has completed.
    receives: Vec<(Tracked, bool)>,
    /// Absent for the peer's areas.
    areas: Vec<Option<Tracked>>,
    /// New memory that may lie where dropped memory did.
    successors: Vec<Tracked>,
    /// Buffers that came back. They are kept so that their poison can be checked.
    returned: Vec<Buffers>,
}

impl<'a> Ledger<'a> {
    pub fn new(plan: &'a Schedule, board: &'a Board, me: usize) -> Self {
        let links = plan.links.iter().map(|_| LinkRecord::default()).collect();
        let areas = plan.areas.iter().map(|_| None).collect();
        let (receives, successors, returned) = Default::default();
        Self { plan, board, me, step: 0, links, receives, areas, successors, returned }
    }

    /// Gives an area its first contents.
    pub fn open_area(&mut self, area: usize, memory: Memory) {
        memory.fill(UNTOUCHED);
        for slot in &self.plan.areas[area].slots {
            memory.part(slot.offset, slot.len).write(slot.initial.bytes(slot.len));
        }
        self.areas[area] = Some(Tracked::new(memory));
    }

    /// Gives the memory of work its first contents, just before the post.
    pub fn posting(&mut self, posted: Posted, memory: Memory) {
        match posted {
            Posted::Request(link, cookie) => {
                let Request { kind, local, content, .. } = self.plan.links[link].requests[self.me][cookie];
                if kind.is_answered() {
                    memory.fill(UNTOUCHED);
                } else {
                    memory.write(content.bytes(local.len));
                }
                let revoked = kind.target().is_some_and(|area| self.board.keys[area].revoked.get());
                self.links[link].memory.push((Tracked::new(memory), revoked));
                self.links[link].requests.push_back(cookie);
                self.board.sides[self.me].links[link].posted.store(cookie + 1, SeqCst);
            }
            Posted::Receive(cookie) => {
                memory.fill(UNTOUCHED);
                self.receives.push((Tracked::new(memory), false));
                if self.plan.queues[self.me] != Queues::Shared {
                    let link = self.plan.receives[self.me][cookie].link;
                    self.links[link].receives.push_back(cookie);
                    let wanted = self.links[link].received + self.links[link].receives.len();
                    self.board.counts.add_if(self.messages_posted(link) >= wanted, Count::LateReceive);
                }
            }
        }
    }

    fn messages_posted(&self, link: usize) -> usize {
        let posted = self.board.sides[1 - self.me].links[link].posted.load(SeqCst);
        self.plan.links[link].messages(1 - self.me).take_while(|(cookie, _)| *cookie < posted).count()
    }

    /// The library refused the request that was last given to `posting`.
    pub fn refused(&mut self, link: usize) {
        self.links[link].requests.pop_back();
    }

    pub fn draining(&mut self, link: usize) {
        self.links[link].draining_since = Some(Instant::now());
    }

    /// The library has said that the peer can no longer reach an area.
    pub fn revoked(&mut self, area: usize, why: &'static str) {
        if let Some(tracked) = self.areas[area].as_mut().filter(|tracked| tracked.sealed.is_none()) {
            tracked.seal(why);
            self.board.keys[area].revoked.set(true);
            self.board.counts.add_if(self.board.sides[1 - self.me].stopped.get(), Count::RevokedWhileStopped);
        }
    }

    /// An area's memory is about to be given up, and may not be looked at again.
    pub fn forget_area(&mut self, area: usize) {
        self.areas[area] = None;
    }

    /// The area has been dropped, and `successor` allocated after that.
    pub fn replaced(&mut self, area: usize, successor: Memory) {
        let mut successor = Tracked::new(successor);
        successor.seal("a drop");
        self.successors.push(successor);
        self.board.keys[area].revoked.set(true);
    }

    pub fn freed_local(&mut self, posted: Posted) {
        let (tracked, pending) = match posted {
            Posted::Request(link, cookie) => {
                let record = &mut self.links[link];
                (&mut record.memory[cookie].0, record.requests.contains(&cookie))
            }
            Posted::Receive(cookie) => {
                let (tracked, completed) = &mut self.receives[cookie];
                (tracked, !*completed)
            }
        };
        tracked.seal("its region was freed");
        self.board.counts.add_if(pending, Count::FreeLocal);
    }

    /// Whether a step that may end the link can have been taken by now.
    pub fn may_end(&self, link: usize) -> bool {
        self.plan.links[link].hazards.iter().any(|meet| *meet < self.step)
    }

    pub fn requests_are_over(&self) -> bool {
        self.links.iter().zip(&self.plan.links).all(|(record, link)| {
            record.requests.iter().all(|cookie| link.requests[self.me][*cookie].flags.contains(PostFlags::SUPPRESS))
        })
    }

    pub fn has_received(&self, messages: &[usize]) -> bool {
        self.links
            .iter()
            .zip(messages)
            .all(|(link, count)| link.received >= *count || link.receive_failed || link.ended)
    }

    pub fn all_have_ended(&self) -> bool {
        self.links.iter().all(|link| link.ended)
    }

    /// An endpoint's context is its link's number.
    pub fn take(&mut self, event: Event) -> Outcome {
        match event {
            Event::Completion(done) if matches!(done.op, Op::Receive | Op::ReceiveImmediate) => {
                self.receive_ended(done)
            }
            Event::Completion(Completion { endpoint, cookie, op, result, len, buffers, .. }) => {
                let (link, cookie) = (endpoint.context as usize, cookie as usize);
                let request = self.take_request(link, cookie, op, result)?;
                check_eq!(len, if result.is_ok() { request.local.len } else { 0 });
                let whole = self.links[link].memory[cookie].0.memory.is_in(&buffers);
                check!(whole || !is_library(request.local.source), "request {cookie} came back with other buffers");
                self.returned.push(buffers);
                self.request_ended(link, cookie, result)
            }
            Event::Bound(done) if done.cookie & RETRY != 0 => {
                let link = done.endpoint.context as usize;
                match done.result {
                    Ok(()) => self.revoked((done.cookie ^ RETRY) as usize, "an unbind"),
                    Err(status) => check!(status == DtoStatus::Flushed && self.may_end(link), "{done:?} on a retry"),
                }
                Ok(())
            }
            Event::Bound(done) => {
                let (link, cookie) = (done.endpoint.context as usize, done.cookie as usize);
                self.take_request(link, cookie, Op::Bind, done.result)?;
                self.request_ended(link, cookie, done.result)
            }
            Event::Connection(event) => self.link_ended(&event),
            other => fail!("an unexpected event: {other:?}"),
        }
    }

    /// Takes the request that an event names, after the suppressed ones whose success that implies.
    fn take_request(&mut self, link: usize, cookie: usize, op: Op, result: Result<(), DtoStatus>) -> Outcome<Request> {
        let pending = self.links[link].requests.contains(&cookie);
        check!(pending, "a completion was repeated or out of order: request {cookie} on link {link}, {result:?}");
        self.pass_over(link, cookie)?;
        self.links[link].requests.pop_front();
        let request = self.plan.links[link].requests[self.me][cookie];
        check_eq!(op, request.kind.op());
        let silent = result.is_ok() && request.flags.contains(PostFlags::SUPPRESS);
        check!(!silent, "a suppressed request had an event: {cookie} on link {link}");
        let late = self.links[link].ended && result != Err(DtoStatus::Flushed);
        check!(!late, "work finished after the connection event: request {cookie} on link {link}, {result:?}");
        Ok(request)
    }

    fn pass_over(&mut self, link: usize, before: usize) -> Outcome {
        while let Some(&cookie) = self.links[link].requests.front().filter(|cookie| **cookie < before) {
            let request = self.plan.links[link].requests[self.me][cookie];
            let silent = request.flags.contains(PostFlags::SUPPRESS) && !self.links[link].request_failed;
            check!(silent, "a completion was lost: request {cookie} on link {link}");
            self.links[link].requests.pop_front();
            if is_library(request.local.source) {
                // The library has dropped its buffers.
                self.links[link].memory[cookie].0.memory = Memory::default();
            }
            self.request_ended(link, cookie, Ok(()))?;
        }
        Ok(())
    }

    fn request_ended(&mut self, link: usize, cookie: usize, result: Result<(), DtoStatus>) -> Outcome {
        let request = self.plan.links[link].requests[self.me][cookie];
        let (may_end, counts, kind) = (self.may_end(link), &self.board.counts, request.kind);
        let what = format!("request {cookie} on link {link}");
        let record = &mut self.links[link];
        let (tracked, revoked) = &mut record.memory[cookie];
        let held = tracked.seal("its completion");
        if let Err(status) = result {
            check!(may_end, "work failed on a sound connection: {what}, {status:?}");
            let first = !std::mem::replace(&mut record.request_failed, true);
            check!(first || status == DtoStatus::Flushed, "work after a failure was not flushed: {what}, {status:?}");
            let drains = record.draining_since.is_some_and(|since| since.elapsed() < DRAIN_TIME);
            let alone = self.plan.links[link].hazards.len() == 1;
            check!(!(drains && alone), "a graceful disconnect did not let work finish: {what}, {status:?}");
            counts.add(if status == DtoStatus::Flushed { Count::Flushed } else { Count::Failed });
            counts.add_if(*revoked && status == DtoStatus::RemoteAccess, Count::AfterRevocation);
            return if kind.is_answered() { check_no_poison(held, format_args!("{what}")) } else { Ok(()) };
        }
        check!(!record.request_failed, "work succeeded after a failure: {what}");
        check!(!*revoked, "work succeeded under a key that had been revoked before its post: {what}");
        if kind.is_answered() {
            check_bytes(held, request.content.bytes(request.local.len), format_args!("{what}"))?;
        }
        self.board.sides[self.me].links[link].succeeded.store(cookie + 1, SeqCst);
        self.count(&request);
        if let Kind::Unbind(area) | Kind::Bind(_, Some(area)) = kind {
            self.revoked(area, "an unbind");
        }
        Ok(())
    }

    fn count(&self, Request { kind, local, flags, .. }: &Request) {
        let counts = &self.board.counts;
        counts.add(match kind {
            Kind::Send => match local.len {
                0 => Count::SendEmpty,
                1..=24 => Count::Send24,
                25..=112 => Count::Send112,
                113..0x4000 => Count::SendShort,
                0x4000..=0x10_0000 => Count::SendLong,
                _ => Count::SendHuge,
            },
            Kind::Invalidate(_) => Count::Invalidate,
            Kind::Write(_) => Count::Write,
            Kind::WriteImmediate(..) => Count::WriteImmediate,
            Kind::Read(_) => Count::Read,
            Kind::FetchAdd(..) => Count::FetchAdd,
            Kind::CompareSwap(..) => Count::CompareSwap,
            Kind::Bind(_, None) => Count::Bind,
            Kind::Bind(..) | Kind::Unbind(_) => Count::Unbind,
        });
        counts.add_if(local.len > 0, if is_library(local.source) { Count::FromLibrary } else { Count::FromHeap });
        counts.add_if(local.parts > 1 && local.len > 1, Count::Gathered);
        counts.add_if(flags.contains(PostFlags::FENCE), Count::Fenced);
        counts.add_if(flags.contains(PostFlags::SUPPRESS), Count::Suppressed);
    }

    fn receive_ended(&mut self, done: Completion) -> Outcome {
        let (link, cookie, plan) = (done.endpoint.context as usize, done.cookie as usize, self.plan);
        let (may_end, queues, counts) = (self.may_end(link), plan.queues[self.me], &self.board.counts);
        let what = format!("receive {cookie} on link {link}");
        let record = &mut self.links[link];
        let Some((tracked, completed @ false)) = self.receives.get_mut(cookie) else {
            fail!("a completion was repeated: {what}, {:?}", done.result)
        };
        *completed = true;
        let in_order = queues == Queues::Shared || record.receives.pop_front() == Some(cookie);
        check!(in_order, "a completion was out of order: {what}, {:?}", done.result);
        let library = is_library(plan.receives[self.me][cookie].local.source);
        check!(!library || tracked.memory.is_in(&done.buffers), "{what} came back with other buffers");
        let in_buffers: usize = done.buffers.iter().map(|buffer| buffer.len()).sum();
        self.returned.push(done.buffers);
        let held = tracked.seal("its completion");
        if let Err(status) = done.result {
            check!(may_end, "work failed on a sound connection: {what}, {status:?}");
            record.receive_failed = true;
            counts.add(if status == DtoStatus::Flushed { Count::Flushed } else { Count::Failed });
            return check_no_poison(held, format_args!("{what}"));
        }
        check!(!record.receive_failed, "work succeeded after a failure: {what}");
        check!(!record.ended || queues == Queues::Split, "work finished after the connection event: {what}");
        let Some((sent, message)) = plan.links[link].messages(1 - self.me).nth(record.received) else {
            fail!("a message came that nobody sent: {what}")
        };
        let (immediate, filled) = match message.kind {
            Kind::WriteImmediate(_, value) => (Some(value), 0),
            _ => (None, message.local.len),
        };
        let invalidated = message.kind.target().filter(|_| immediate.is_none());
        let key = invalidated.map(|area| self.board.keys[area].remote().key);
        check_eq!((done.len, done.immediate, done.invalidated), (message.local.len, immediate, key));
        check_eq!(done.op, if immediate.is_some() { Op::ReceiveImmediate } else { Op::Receive });
        check!(!library || immediate.is_some() || in_buffers == filled, "{what} holds {in_buffers} B, not {filled}");
        check_bytes(&held[..filled], message.content.bytes(filled), format_args!("{what}"))?;
        // A shared receive may hold part of a message from a link that ended.
        if queues != Queues::Shared {
            check_untouched(&held[filled..], format_args!("the rest of {what}"))?;
        }
        record.received += 1;
        self.board.sides[self.me].links[link].received.store(record.received, SeqCst);
        counts.add(if queues == Queues::Shared { Count::SharedReceive } else { Count::Receive });
        self.check_landed(link, sent + 1)?;
        invalidated.into_iter().for_each(|area| self.revoked(area, "a send with invalidate"));
        Ok(())
    }

    /// A message proves that the peer's first `count` requests have been carried out.
    fn check_landed(&mut self, link: usize, count: usize) -> Outcome {
        for cookie in std::mem::replace(&mut self.links[link].proven, count)..count {
            let Some(place) = self.plan.links[link].requests[1 - self.me][cookie].kind.place() else { continue };
            let slot = &self.plan.areas[place.area].slots[place.slot];
            if let Some(Tracked { memory, sealed: None }) = &self.areas[place.area]
                && slot.changes.last().is_some_and(|(last, _)| *last == cookie)
            {
                let (seen, expected) = (memory.part(slot.offset, slot.len).read(), slot.after(count).bytes(slot.len));
                check_bytes(&seen, expected, format_args!("{place:?}, when a later message had come,"))?;
            }
        }
        Ok(())
    }

    fn link_ended(&mut self, event: &ConnEvent) -> Outcome {
        let (link, ConnEvent { change, cause, .. }) = (event.endpoint.context as usize, event);
        let ends = matches!(change, ConnChange::Disconnected | ConnChange::Broken);
        check!(ends && !self.links[link].ended, "a second connection event: link {link}, {change:?}, {cause}");
        check!(self.may_end(link), "a sound connection ended: link {link}, {change:?}, {cause}");
        self.links[link].ended = true;
        for (index, _) in self.plan.areas.iter().enumerate().filter(|(_, area)| area.link == link) {
            self.revoked(index, "the connection event");
        }
        Ok(())
    }

    /// Every link has ended, and the queues are empty.
    pub fn check_all_completed(&mut self) -> Outcome {
        (0..self.links.len()).try_for_each(|link| {
            let oldest = self.links[link].receives.front();
            check!(oldest.is_none(), "a completion was lost: receive {oldest:?} on link {link}");
            self.pass_over(link, usize::MAX)
        })
    }

    /// The peer is dead, or has also seen every link end. Receives that are left in a shared queue must still exist.
    pub fn check_memory(&self) -> Outcome {
        for (link, record) in self.links.iter().enumerate() {
            let succeeded = self.board.sides[1 - self.me].links[link].succeeded.load(SeqCst);
            if let Some((cookie, _)) = self.plan.links[link].messages(1 - self.me).nth(record.received) {
                check!(cookie >= succeeded, "a message was lost: the peer's request {cookie} on link {link} succeeded");
            }
            let receives = self.plan.receives[self.me].iter().filter(|receive| receive.link == link).count();
            let own = self.plan.queues[self.me] != Queues::Shared;
            self.board.counts.add_if(own && self.messages_posted(link) > receives, Count::MissingReceive);
            for (cookie, (tracked, _)) in record.memory.iter().enumerate() {
                tracked.check_unchanged(format_args!("request {cookie} on link {link}"))?;
            }
        }
        for (cookie, (tracked, completed)) in self.receives.iter().enumerate() {
            tracked.check_unchanged(format_args!("receive {cookie}"))?;
            if !completed {
                check_no_poison(&tracked.memory.read(), format_args!("shared receive {cookie}"))?;
            }
        }
        self.successors.iter().try_for_each(|new| new.check_unchanged(format_args!("a later allocation")))?;
        (0..self.areas.len()).try_for_each(|area| self.check_area(area))
    }

    fn check_area(&self, index: usize) -> Outcome {
        let Some(tracked @ Tracked { sealed: Some((held, _)), .. }) = &self.areas[index] else { return Ok(()) };
        tracked.check_unchanged(format_args!("area {index}"))?;
        let area = &self.plan.areas[index];
        let peer = &self.board.sides[1 - self.me].links[area.link];
        let certain = peer.succeeded.load(SeqCst).max(self.links[area.link].proven);
        let (doubtful, mut end) = (certain..peer.posted.load(SeqCst), 0);
        for (number, slot) in area.slots.iter().enumerate() {
            check_untouched(&held[end..slot.offset], format_args!("the gap before slot {number} of area {index}"))?;
            end = slot.offset + slot.len;
            let (seen, what) = (&held[slot.offset..end], format!("slot {number} of area {index}"));
            if slot.changes.iter().any(|(cookie, _)| doubtful.contains(cookie)) {
                check_no_poison(seen, format_args!("{what}"))?;
            } else {
                check_bytes(seen, slot.after(certain).bytes(slot.len), format_args!("{what}"))?;
            }
        }
        check_untouched(&held[end..], format_args!("the end of area {index}"))
    }
}

fn is_library(source: Source) -> bool {
    matches!(source, Source::Pool | Source::NewBuffer)
}
