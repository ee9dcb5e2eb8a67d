//! The endpoints whose work completes in a queue, and which of them are polled.
//!
//! Finished work stays in its endpoint's ring until it is dequeued. Only the endpoints that were recently busy are
//! listed for polling. The others are armed, and are listed again when they have work, so idle ones cost a poll nothing.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::turns::Turn;
use super::{Health, QueueCore, State};
use crate::endpoint::{DataPath, PathLock};
use crate::provider::{self, Attention, Reporter, Sides, WorkId};
use crate::{AsyncKind, Error, Result};

/// This many endpoints stay listed however idle they are, since polling so few costs less than one wake-up.
pub(super) const ALWAYS_LISTED: usize = 2;

#[derive(Default)]
pub(super) struct Sources {
    /// The device's completion queue, if the provider has such a thing.
    pub device: Option<Box<dyn provider::Evd>>,
    device_capacity: u32,
    pub members: Members,
    /// The sum of the attached rings' depths.
    demand: u64,
    /// Graceful disconnects that need progress with no call from the consumer.
    pub draining: usize,
}

#[derive(Default)]
pub(super) struct Members {
    all: Vec<Member>,
    vacant: Vec<usize>,
    pub listed: Vec<Listed>,
    /// The position in `listed` of the endpoint whose turn is next.
    pub next: usize,
    /// The turn that has begun, and has more events.
    pub turn: Option<Turn>,
}

#[derive(Default)]
struct Member {
    generation: u16,
    /// What the ids of its work share.
    base: WorkId,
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
    pub fn find(&self, id: WorkId) -> Option<Listed> {
        let member = self.all.get(id.index())?;
        member.endpoint.filter(|_| id.member() == member.base)
    }

    #[inline(always)]
    pub fn list(&mut self, endpoint: Listed) {
        let member = &mut self.all[endpoint.index as usize];
        if member.position.is_none() {
            member.position = Some(self.listed.len() as u32);
            self.listed.push(endpoint);
        }
    }

    #[inline(always)]
    pub fn unlist(&mut self, position: usize) {
        let removed = self.listed.swap_remove(position);
        self.all[removed.index as usize].position = None;
        if let Some(moved) = self.listed.get(position) {
            self.all[moved.index as usize].position = Some(position as u32);
        }
    }

    /// Stops polling the endpoint at `position`, whose lock the caller holds.
    #[inline(always)]
    pub fn leave(&mut self, position: usize, path: &mut DataPath) {
        path.rings.listed -= self.listed[position].sides;
        path.rings.attention |= Attention::UNATTENDED;
        self.unlist(position);
    }
}

impl Sources {
    pub fn has_endpoints(&self) -> bool {
        self.members.all.len() > self.members.vacant.len()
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
        member.base = WorkId::for_member(index, member.generation);
        member.depth = depth;
        member.endpoint = Some(Listed { path, sides, index: index as u32 });
        *demand += u64::from(depth);
        let attached = (member.base, device.as_ref().map(|device| device.attachment()));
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
        if let Some(endpoint) = members.find(id) {
            members.turn.take_if(|turn| std::ptr::eq(turn.path, endpoint.path));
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
    pub(super) fn take_added(&self, members: &mut Members) {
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
        if let Some(device) = &mut sources.device {
            return device.arm();
        }
        let members = &mut sources.members;
        if self.has_added.load(SeqCst) {
            self.take_added(members);
        }
        for position in (0..members.listed.len()).rev() {
            let Listed { path, sides, .. } = members.listed[position];
            let path = &mut *path.lock();
            if !path.has_events(sides) && path.rings.idle > 1 && members.listed.len() > ALWAYS_LISTED {
                members.leave(position, path);
            }
            path.arm(sides);
        }
    }
}
