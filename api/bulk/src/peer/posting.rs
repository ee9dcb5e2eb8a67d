//! One turn on a rail: telling the session of its events, and posting what that has for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::Waker;
use std::time::Instant;

use dat_core::raw::Segment;
use dat_core::{Access, Completion, Event, Op, RemoteMemory, Work};
use smallvec::SmallVec;

use super::core::{Effects, PeerCore};
use super::polling::{Did, Link, Rail, Turn};
use super::wire::Wire;
use crate::batch::Plan;
use crate::batch::layout::{Layout, Run, STAGING_LEN, Stretch};
use crate::device::Scratch;
use crate::session::{JobId, Keys, Load, PROBE_LEN, Piece, STAGING_SLOTS};
use crate::{Error, Transport};

/// A turn posts at most so many pieces, and polls so often after its posts. Then the other rails have theirs.
const TURN_PIECES: usize = 2;
const TURN_POLLS: usize = 3;
/// A piece of this length is worth a thread's wake-up, where the processor copies it.
pub(super) const LONG_PIECE: u64 = 128 << 10;

/// What is left to do when a piece has ended.
pub(super) struct Posted {
    job: JobId,
    plan: Arc<Plan>,
    /// The spans of a staged read, and their offset in the staging buffer.
    scattered: Option<(Run, usize)>,
}

/// Why a piece was not posted.
enum Obstacle {
    /// The job's memory must be registered first, which takes time.
    Unregistered,
    Refused(Error),
}

type Damage = SmallVec<[(JobId, Error); 1]>;

/// Copies each span of a run between this side's memory and a buffer that is laid out as the peer's is.
///
/// # Safety
///
/// The run's job has its claims, and the buffer holds all of the run's remote side.
unsafe fn copy_staged(plan: &Plan, run: &Run, buffer: *mut u8, is_gathering: bool) {
    let start = plan.memories[run.memory as usize].start();
    for index in 0..run.count {
        // SAFETY: the caller's promise, and the spans were checked against the memory.
        unsafe {
            let (own, staged) =
                (start.add(run.local + index * run.local_stride), buffer.add(index * run.remote_stride));
            let (from, to) = if is_gathering { (own, staged) } else { (staged, own) };
            std::ptr::copy_nonoverlapping(from, to, run.len);
        }
    }
}

#[inline(always)]
fn request(is_write: bool, keys: &Keys, offset: usize, local: Segment) -> (Work, [Segment; 1]) {
    let remote = RemoteMemory { address: keys.address.wrapping_add(offset as u64), len: 0, key: keys.at(offset) };
    (if is_write { Work::Write(remote) } else { Work::Read(remote) }, [local])
}

impl Wire {
    /// Finishes the pieces that the events end, before the session hears of them.
    #[inline]
    fn finish_pieces(&mut self, damage: &mut Damage) {
        for event in &self.events {
            let Event::Completion(Completion { op: Op::Read | Op::Write, .. }) = event else { continue };
            let Some(Posted { job, plan, scattered }) = self.posted.pop_front().flatten() else { continue };
            if let Some(((run, offset), staging)) = scattered.zip(self.staging.as_ref()) {
                // SAFETY: the job has its claims until the session hears that the piece has ended or the rail has closed,
                // and closing needs the lock that this turn holds. The read filled this slot.
                unsafe { copy_staged(&plan, &run, staging.at(offset), false) };
            }
            damage.extend(plan.check_files(false).err().map(|error| (job, error)));
        }
        if self.failure.is_some()
            && let Some(Some(Posted { job, plan, .. })) = self.posted.front()
        {
            damage.extend(plan.check_files(true).err().map(|error| (*job, error)));
        }
    }

    /// Lists a request for each span.
    #[inline]
    fn list_spans(&mut self, plan: &Plan, layout: &Layout, piece: &Stretch, keys: &[Keys]) -> Result<(), Obstacle> {
        let (mut memory, mut own) = (u32::MAX, Keys { address: 0, shift: 0, first: 0, others: Vec::new() });
        let (device, requests) = (&self.device, &mut self.requests);
        layout.visit(piece, self.request_len, |part| {
            if part.run.memory != memory {
                memory = part.run.memory;
                let memory = &plan.memories[memory as usize];
                own = match memory.known_keys(device, Keys::clone) {
                    Some(known) => known,
                    None if device.registers_quickly(memory.size()) => {
                        memory.keys_on(device).map_err(Obstacle::Refused)?
                    }
                    None => return Err(Obstacle::Unregistered),
                };
            }
            let local =
                Segment { address: own.address + part.local as u64, len: part.len as u32, key: own.at(part.local) };
            requests.push(request(layout.is_write, &keys[part.run.loan as usize], part.remote, local));
            Ok(())
        })
    }

    /// Lists the requests for all of a run's remote side, through the next slot of the staging buffer. Returns its offset.
    fn list_staged(&mut self, plan: &Plan, run: &Run, is_write: bool, keys: &[Keys]) -> Result<usize, Obstacle> {
        let staging = match &mut self.staging {
            Some(staging) => staging,
            absent => {
                let made = Scratch::new(&self.device.zone, STAGING_SLOTS * STAGING_LEN, Access::empty());
                absent.insert(made.map_err(Obstacle::Refused)?)
            }
        };
        let (offset, len) = (self.staged % STAGING_SLOTS * STAGING_LEN, run.remote_side().hull().len());
        self.staged += 1;
        if is_write {
            // SAFETY: the piece is in flight, so its job has its claims. It was cut to fit a slot, and the session offers it only
            // while the oldest slot is free.
            unsafe { copy_staged(plan, run, staging.at(offset), true) };
        }
        for done in (0..len).step_by(self.request_len) {
            let local = staging.segment(offset + done, self.request_len.min(len - done));
            self.requests.push(request(is_write, &keys[run.loan as usize], run.remote + done, local));
        }
        Ok(offset)
    }

    #[inline]
    fn post_piece(&mut self, piece: &Piece, plan: Option<&Arc<Plan>>) -> Result<(), Obstacle> {
        self.requests.clear();
        let scratch =
            |wire: &Self, len| wire.device.scratch().map(|it| [it.segment(0, len)]).map_err(Obstacle::Refused);
        let mut posted = None;
        match (&piece.load, plan) {
            (Load::Job { id, layout, stretch, keys }, Some(plan)) => {
                let mut scattered = None;
                if layout.is_staged(stretch) {
                    let run = layout.staged_spans(stretch);
                    let offset = self.list_staged(plan, &run, layout.is_write, keys)?;
                    scattered = (!layout.is_write).then_some((run, offset));
                } else {
                    self.list_spans(plan, layout, stretch, keys)?;
                }
                // A card acknowledges a write before it is in memory, but answers no later read until it is.
                if layout.is_write && self.device.transport == Transport::Rdma {
                    self.requests.push((Work::Read(piece.scratch), scratch(self, 1)?));
                }
                if scattered.is_some() || plan.has_files {
                    posted = Some(Posted { job: *id, plan: plan.clone(), scattered });
                }
            }
            _ => {
                let local = scratch(self, PROBE_LEN)?;
                self.requests.extend([(Work::Write(piece.scratch), local), (Work::Read(piece.scratch), local)]);
            }
        }
        self.posted.push_back(posted);
        // SAFETY: the segments lie in scratch memory, which outlives the endpoint, or in the plan's, on which the job has its
        // claims until the piece has ended or the endpoint has been freed.
        if let Err(error) = unsafe { self.endpoint.post_unordered(&self.requests, 0) } {
            self.fail(error);
        }
        Ok(())
    }
}

impl PeerCore {
    /// Does nothing if another thread has the rail. `now` is read again after anything that took time.
    #[inline]
    pub(super) fn take_turn(self: &Arc<Self>, rail: &Rail, turn: Turn, now: &mut Instant) -> Did {
        let Some(mut link) = rail.link.try_lock() else { return Did::Nothing };
        let mut effects = Effects::default();
        let did = match &mut *link {
            Link::Wire(wire) => self.work_wire(rail, wire, turn, now, &mut effects),
            Link::Local => self.work_locally(rail, now, &mut effects),
            Link::Closed => Did::Nothing,
        };
        drop(link);
        self.carry_out(effects);
        did
    }

    #[inline]
    fn work_wire(
        self: &Arc<Self>,
        rail: &Rail,
        wire: &mut Wire,
        turn: Turn,
        now: &mut Instant,
        effects: &mut Effects,
    ) -> Did {
        let is_signalled = rail.signal.is_raised.load(Relaxed) && rail.signal.is_raised.swap(false, AcqRel);
        if turn == Turn::Arm {
            rail.is_armed.store(true, Relaxed);
            wire.arm(&Waker::from(rail.signal.clone()));
        } else {
            if rail.is_armed.load(Relaxed) {
                rail.is_armed.store(false, Relaxed);
                wire.disarm(&Waker::from(rail.signal.clone()));
            }
            if turn == Turn::Poll || is_signalled {
                wire.poll();
            }
        }
        let (mut did, mut pieces, mut polls, mut arrived) = (Did::Nothing, 0, 0, None);
        let mut has_news = turn == Turn::Post;
        loop {
            wire.check_events();
            let has_events = !wire.events.is_empty() || wire.failure.is_some();
            if !has_events && !has_news {
                return did;
            }
            let mut damage = Damage::new();
            if has_events {
                wire.finish_pieces(&mut damage);
                *now = Instant::now();
                did = did.max(Did::Something);
            }

            let mut state = self.lock(*now);
            damage.into_iter().for_each(|(job, error)| state.session.handle_damage(job, error));
            wire.report(rail.id, &mut state.session);
            if let Some(count) = arrived.take() {
                self.show_notifications(&mut state, count, effects);
            }
            state.session.settle();
            wire.fill_frames(rail.id, &mut state.session);
            let piece =
                (turn != Turn::Arm && pieces < TURN_PIECES).then(|| state.session.take_piece(rail.id)).flatten();
            let job = piece.as_ref().and_then(|piece| match &piece.load {
                Load::Job { id, stretch, .. } => Some((*id, stretch.bytes)),
                Load::Probe => None,
            });
            let plan = job.and_then(|(id, _)| state.plan_of(id)).cloned();
            arrived = state.session.hidden_notifications();
            if !wire.has_unposted_frames()
                && let Some(count) = arrived.take()
            {
                self.show_notifications(&mut state, count, effects);
            }
            self.settle(&mut state, effects);
            let is_long_copy =
                job.is_some_and(|(_, bytes)| bytes >= LONG_PIECE) && wire.device.transport != Transport::Rdma;
            let wants_help = is_long_copy && state.session.offered_bytes_beside(rail.id) >= LONG_PIECE;
            drop(state);

            if wants_help {
                self.schedule();
            }
            let is_over = wire.failure.take().is_some();
            wire.repost_receives();
            let mut has_posted = wire.post_frames();
            if let Some(piece) = piece {
                pieces += 1;
                has_posted = true;
                if let Err(obstacle) = wire.post_piece(&piece, plan.as_ref()) {
                    self.put_back(rail, job.map(|(id, _)| id).zip(plan), obstacle, effects);
                }
            }
            if has_posted {
                did = did.max(if is_long_copy { Did::Copy } else { Did::Something });
            }
            has_news = arrived.is_some();
            if is_over {
                wire.failure = None;
            } else if has_posted && turn != Turn::Arm && polls < TURN_POLLS {
                polls += 1;
                wire.poll();
            }
        }
    }

    /// Gives a piece back to its job, and has its memory registered if that is what it lacks.
    #[cold]
    fn put_back(
        self: &Arc<Self>,
        rail: &Rail,
        job: Option<(JobId, Arc<Plan>)>,
        obstacle: Obstacle,
        effects: &mut Effects,
    ) {
        let mut state = self.lock(Instant::now());
        state.session.handle_unposted(rail.id);
        if let (Some((id, _)), Obstacle::Refused(why)) = (&job, &obstacle) {
            state.session.handle_registered(*id, rail.path, Err(why.clone()));
        }
        self.settle(&mut state, effects);
        drop(state);
        if let (Some(((id, plan), device)), Obstacle::Unregistered) = (job.zip(rail.device.clone()), obstacle) {
            let (core, path) = (self.clone(), rail.path);
            self.agent.pools.registrars.run(move || {
                let outcome = plan.memories.iter().try_for_each(|memory| memory.keys_on(&device).map(drop));
                core.tell(|session| session.handle_registered(id, path, outcome));
            });
        }
    }
}
