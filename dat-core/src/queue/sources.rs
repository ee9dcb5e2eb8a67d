//! The endpoints whose work completes in a queue, and the order in which they are polled.
//!
//! Finished work stays in its endpoint's ring until it is dequeued. Only the endpoints that were recently busy are
//! listed for polling. The others are armed, and are listed again when they have work, so idle ones cost a poll nothing.

use std::any::Any;
use std::ops::ControlFlow::{self, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Health, QueueCore, State};
use crate::endpoint::{DataPath, PathLock};
use crate::provider::{self, Attention, Completion, Reporter, Sides, WorkId};
use crate::sync::MutexGuard;
use crate::{AsyncKind, Error, Event, Result};

/// This many endpoints stay listed however idle they are, since polling so few costs less than one wake-up.
const ALWAYS_LISTED: usize = 2;
/// Past that, one that this many polls have found idle is armed.
const IDLE_POLLS: u32 = 1024;

#[derive(Default)]
pub(super) struct Sources {
    /// The device's completion queue, if the provider has such a thing.
    device: Option<Box<dyn provider::Evd>>,
    device_capacity: u32,
    members: Members,
    /// The sum of the attached rings' depths.
    demand: u64,
    /// Graceful disconnects that need progress with no call from the consumer.
    pub draining: usize,
}

#[derive(Default)]
struct Members {
    all: Vec<Member>,
    vacant: Vec<usize>,
    listed: Vec<Listed>,
    /// The position in `listed` of the endpoint whose turn it is.
    next: usize,
}

#[derive(Default)]
struct Member {
    generation: u16,
    /// Absent while it is vacant.
    endpoint: Option<Listed>,
    depth: u32,
    /// Its position in [`Members::listed`].
    position: Option<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub path: &'static PathLock,
    pub sides: Sides,
    index: u32,
}

impl Members {
    #[inline(always)]
    fn find(&self, id: WorkId) -> Option<Listed> {
        let member = self.all.get(id.index())?;
        member.endpoint.filter(|_| id.member() == WorkId::for_member(id.index(), member.generation))
    }

    #[inline(always)]
    fn list(&mut self, endpoint: Listed) {
        let member = &mut self.all[endpoint.index as usize];
        if member.position.is_none() {
            member.position = Some(self.listed.len() as u32);
            self.listed.push(endpoint);
        }
    }

    #[inline(always)]
    fn unlist(&mut self, position: usize) {
        let removed = self.listed.swap_remove(position);
        self.all[removed.index as usize].position = None;
        if let Some(moved) = self.listed.get(position) {
            self.all[moved.index as usize].position = Some(position as u32);
        }
    }

    /// Stops polling the endpoint at `position`, whose lock the caller holds.
    #[inline(always)]
    fn leave(&mut self, position: usize, path: &mut DataPath) {
        path.rings.listed -= self.listed[position].sides;
        path.rings.attention |= Attention::UNATTENDED;
        self.unlist(position);
    }

    #[inline(always)]
    fn idle_limit(&self, limit: u32) -> u32 {
        if self.listed.len() > ALWAYS_LISTED { limit } else { u32::MAX }
    }

    /// Gives each listed endpoint a turn, until one has had events.
    #[inline(always)]
    fn take_turns<T>(
        &mut self,
        is_polled: bool,
        deliver: &mut impl FnMut(Event) -> ControlFlow<T>,
    ) -> ControlFlow<T, bool> {
        let mut has_delivered = false;
        for _ in 0..self.listed.len() {
            let position = if self.next < self.listed.len() { self.next } else { 0 };
            let Listed { path, sides, .. } = self.listed[position];
            let path = &mut *path.lock();
            let flow = path.take_turn(
                sides,
                is_polled,
                #[inline(always)]
                |event| {
                    has_delivered = true;
                    deliver(event)
                },
            );
            self.next = position;
            if path.next_in_turn(sides).is_none() {
                if path.has_events(sides) || is_polled && path.rings.idle <= self.idle_limit(IDLE_POLLS) {
                    self.next += 1;
                } else {
                    self.leave(position, path);
                    if is_polled {
                        path.arm(sides);
                    }
                }
            }
            flow?;
            if has_delivered {
                break;
            }
        }
        Continue(has_delivered)
    }
}

/// Where a device's [poll](provider::Evd::poll) puts completions.
pub struct Completions<'a> {
    members: &'a mut Members,
    /// The lock of the last completion's endpoint is kept, since the next is likely to be its too.
    last: Option<(WorkId, MutexGuard<'static, DataPath>)>,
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
        let member = completion.id.member();
        let path = match &mut self.last {
            Some((last, path)) if *last == member => path,
            last => {
                Self::release(last);
                let Some(endpoint) = self.members.find(member) else { return };
                let (_, path) = last.insert((member, endpoint.path.lock()));
                self.members.list(endpoint);
                path.rings.listed |= endpoint.sides;
                path
            }
        };
        path.take_completion(completion);
    }

    #[inline(always)]
    fn release(last: &mut Option<(WorkId, MutexGuard<'static, DataPath>)>) {
        if let Some((_, mut path)) = last.take() {
            path.rings.report_if_ended();
        }
    }
}

impl Sources {
    pub fn has_endpoints(&self) -> bool {
        self.members.all.len() > self.members.vacant.len()
    }

    /// The one endpoint that a poll would look at, if there is no other source.
    #[inline(always)]
    pub fn sole(&self) -> Option<Listed> {
        match self.members.listed[..] {
            [only] if self.device.is_none() => Some(only),
            _ => None,
        }
    }

    /// Returns whether the device had anything.
    #[inline(always)]
    pub fn poll_device(&mut self) -> bool {
        let Some(device) = &mut self.device else { return false };
        let mut out = Completions { members: &mut self.members, last: None, has_any: false };
        device.poll(&mut out);
        Completions::release(&mut out.last);
        out.has_any
    }

    pub fn disarm(&mut self) {
        self.device.iter_mut().for_each(|device| device.disarm());
    }
}

struct CompletionNotifier(Reporter<QueueCore>);

impl provider::Cno for CompletionNotifier {
    fn notify(&self) {
        self.0.send(|queue| queue.on_notified());
    }

    fn overrun(&self) {
        self.0.send(|queue| {
            let cause = "the device overran a completion queue".into();
            queue.header.adapter.raise_now(AsyncKind::Overflow, queue.header.origin(), cause, Vec::new());
        });
    }
}

impl QueueCore {
    /// Makes room for the completions of an endpoint's `sides`, which hold `depth` entries. Returns the base of their
    /// ids, and the device's attachment.
    pub fn attach(
        &self,
        path: &'static PathLock,
        sides: Sides,
        depth: u32,
    ) -> Result<(WorkId, Option<Arc<dyn Any + Send + Sync>>)> {
        let mut state = self.lock();
        if state.health == Health::Freed {
            return Err(self.header.freed());
        }
        if state.sources.members.vacant.is_empty() && state.sources.members.all.len() == WorkId::MAX_MEMBERS {
            let detail = format!("one event queue serves at most {} endpoints", WorkId::MAX_MEMBERS);
            return Err(Error::Exhausted { resource: "room for endpoints in the event queue", detail });
        }
        self.reserve(&mut state, depth)?;
        let Sources { members, demand, device, .. } = &mut state.sources;
        let index = members.vacant.pop().unwrap_or_else(|| {
            members.all.push(Member::default());
            members.all.len() - 1
        });
        let member = &mut members.all[index];
        member.generation = member.generation.wrapping_add(1);
        member.depth = depth;
        member.endpoint = Some(Listed { path, sides, index: index as u32 });
        *demand += u64::from(depth);
        let attached =
            (WorkId::for_member(index, member.generation), device.as_ref().map(|device| device.attachment()));
        self.watch(&mut state);
        Ok(attached)
    }

    /// Grows the device's queue so that it cannot overrun with `depth` more entries, nor with a full event queue's worth.
    fn reserve(&self, state: &mut State, depth: u32) -> Result<()> {
        let (adapter, sources) = (&self.header.adapter, &mut state.sources);
        let wanted = (sources.demand + u64::from(depth)).max(state.capacity as u64).next_power_of_two();
        let wanted = wanted.min(adapter.limits().max_events.into()) as u32;
        match &mut sources.device {
            Some(device) if wanted > sources.device_capacity => device.resize(wanted)?,
            None if sources.device_capacity == 0 => {
                let notifier = Arc::new(CompletionNotifier(Reporter::new(adapter, self.this.clone())));
                sources.device = adapter.provider()?.create_evd(wanted, notifier)?;
                // The new device's queue is not armed.
                state.is_armed = false;
            }
            _ => {}
        }
        sources.device_capacity = sources.device_capacity.max(wanted);
        Ok(())
    }

    /// Follows the endpoint's letting go of this queue.
    pub fn detach(&self, id: WorkId) {
        let Sources { members, demand, .. } = &mut self.lock().sources;
        if members.find(id).is_some() {
            members.all[id.index()].position.inspect(|position| members.unlist(*position as usize));
            let member = &mut members.all[id.index()];
            member.endpoint = None;
            *demand -= u64::from(member.depth);
            members.vacant.push(id.index());
        }
    }

    /// Has the queue poll an endpoint, whose lock the caller holds.
    pub fn add_to_polled(&self, id: WorkId) {
        self.added.lock().push(id);
        self.has_added.store(true, SeqCst);
    }

    #[cold]
    fn take_added(&self, members: &mut Members) {
        self.has_added.store(false, SeqCst);
        let mut added = self.added.lock();
        added.drain(..).for_each(|id| members.find(id).into_iter().for_each(|endpoint| members.list(endpoint)));
    }

    /// Whether someone who is not polling needs its completions.
    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.armed.load(SeqCst)
    }

    /// Says that an endpoint has finished work. The caller holds that endpoint's lock.
    pub fn notify_if_armed(&self) {
        if self.is_armed() && self.armed.swap(false, SeqCst) {
            Reporter::new(&self.header.adapter, self.this.clone()).send(|queue| queue.on_notified());
        }
    }

    /// Asks to hear of the next completion. Those endpoints that were not busy just now are no longer polled.
    pub(super) fn arm(&self, sources: &mut Sources) {
        self.armed.store(true, SeqCst);
        sources.device.iter_mut().for_each(|device| device.arm());
        let members = &mut sources.members;
        if self.has_added.load(SeqCst) {
            self.take_added(members);
        }
        for position in (0..members.listed.len()).rev() {
            let Listed { path, sides, .. } = members.listed[position];
            let path = &mut *path.lock();
            if !path.has_events(sides) && path.rings.idle > members.idle_limit(1) {
                members.leave(position, path);
            }
            path.arm(sides);
        }
    }

    /// Turns finished work into events for `deliver` until it breaks, or until one endpoint's turn has given some.
    #[inline(always)]
    pub(super) fn retire<T>(
        &self,
        sources: &mut Sources,
        mut deliver: impl FnMut(Event) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        let is_polled = sources.device.is_none();
        loop {
            if self.has_added.load(SeqCst) {
                self.take_added(&mut sources.members);
            }
            // Suppressed work gives no event, so a device that had some is asked again.
            if sources.members.listed.is_empty() && !sources.poll_device() {
                break;
            }
            if sources.members.take_turns(is_polled, &mut deliver)? {
                return Continue(());
            }
            // An endpoint that finds work as it leaves the list joins it again.
            if is_polled && !self.has_added.load(SeqCst) {
                break;
            }
        }
        self.found_nothing();
        Continue(())
    }
}
