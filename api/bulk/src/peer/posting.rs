//! One turn on a rail: telling the session of its events, and posting what that has for it.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::Waker;
use std::time::Instant;

use dat_core::raw::Segment;
use dat_core::{Completion, Event, Op, RemoteMemory, Work};
use smallvec::SmallVec;

use super::core::{Effects, PeerCore};
use super::polling::{Did, Link, Rail, Turn};
use super::staging::Buffer;
use super::wire::Wire;
use crate::batch::Plan;
use crate::batch::layout::{Layout, STAGING_LEN, Stretch};
use crate::session::{JobId, Keys, Load, PROBE_LEN, Piece, Reach, Staging};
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
    /// Whether a card writes its bytes to a GPU.
    needs_flush: bool,
}

/// Why a piece was not posted.
enum Obstacle {
    /// The job's memory must be registered first, which takes time.
    Unregistered,
    /// It is a GPU's, which the device cannot reach.
    MustStage,
    Refused(Error),
}

type Damage = SmallVec<[(JobId, Error); 1]>;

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
            let Some(Posted { job, plan, needs_flush }) = self.posted.pop_front().flatten() else { continue };
            let flushed = if needs_flush { self.device.flush() } else { Ok(()) };
            damage.extend(flushed.and_then(|()| plan.check_files(false)).err().map(|error| (job, error)));
        }
        if self.failure.is_some()
            && let Some(Some(Posted { job, plan, .. })) = self.posted.front()
        {
            damage.extend(plan.check_files(true).err().map(|error| (*job, error)));
        }
    }

    /// Lists a request for each span, between this side's memory and the peer's or, at that offset, its staging buffer.
    #[inline]
    fn list_spans(
        &mut self,
        (plan, layout, piece): (&Plan, &Layout, &Stretch),
        keys: &[Keys],
        mut peers_slot: Option<usize>,
    ) -> Result<(), Obstacle> {
        let (mut memory, mut own) = (u32::MAX, Keys::default());
        let (device, requests) = (&self.device, &mut self.requests);
        layout.visit(piece, self.request_len, |part| {
            if part.run.memory != memory {
                memory = part.run.memory;
                let memory = &plan.memories[memory as usize];
                own = match memory.known_keys(device, Keys::clone) {
                    Some(known) => known,
                    None if memory.is_staged_on(device) => return Err(Obstacle::MustStage),
                    None if memory.gpu().is_none() && device.registers_quickly(memory.size()) => {
                        memory.keys_on(device).map_err(Obstacle::Refused)?
                    }
                    None => return Err(Obstacle::Unregistered),
                };
            }
            let local =
                Segment { address: own.address + part.local as u64, len: part.len as u32, key: own.at(part.local) };
            let (keys, remote) = match &mut peers_slot {
                Some(next) => (&keys[0], std::mem::replace(next, *next + part.len)),
                None => (&keys[part.run.loan as usize], part.remote),
            };
            requests.push(request(layout.is_write, keys, remote, local));
            Ok(())
        })
    }

    /// Lists the requests between a slot of this side's buffer and the peer's memory or, at that offset, its buffer.
    fn list_staged(
        &mut self,
        (buffer, slot): (&Buffer, u8),
        (layout, piece): (&Layout, &Stretch),
        keys: &[Keys],
        peers_slot: Option<usize>,
    ) {
        let mut filled = 0;
        let mut add = |keys: &Keys, remote: usize, len: usize| {
            for done in (0..len).step_by(self.request_len) {
                let local = buffer.segment(slot, filled + done, self.request_len.min(len - done));
                self.requests.push(request(layout.is_write, keys, remote + done, local));
            }
            filled += len;
            Ok::<_, Infallible>(())
        };
        let strided = layout.is_staged(piece).then(|| layout.staged_spans(piece));
        let len = strided.map_or(piece.bytes as usize, |run| run.remote_side().hull().len());
        let Ok(()) = match (peers_slot, strided) {
            (Some(offset), _) => add(&keys[0], offset, len),
            (None, Some(run)) => add(&keys[run.loan as usize], run.remote, len),
            (None, None) => layout.visit(piece, usize::MAX, |it| add(&keys[it.run.loan as usize], it.remote, it.len)),
        };
    }

    #[inline]
    fn post_piece(&mut self, piece: &Piece, plan: Option<&Arc<Plan>>, buffer: Option<&Buffer>) -> Result<(), Obstacle> {
        self.requests.clear();
        let scratch =
            |wire: &Self, len| wire.device.scratch().map(|it| [it.segment(0, len)]).map_err(Obstacle::Refused);
        let mut posted = None;
        match (&piece.load, plan) {
            (Load::Job { id, layout, stretch, keys }, Some(plan)) => {
                let peers_slot = piece.staging.filter(|staging| staging.there == Reach::Staged);
                let peers_slot = peers_slot.map(|staging| usize::from(staging.slot) * STAGING_LEN);
                match piece.staging.zip(buffer) {
                    Some((Staging { slot, .. }, buffer)) => {
                        self.list_staged((buffer, slot), (layout, stretch), keys, peers_slot)
                    }
                    None => self.list_spans((plan, layout, stretch), keys, peers_slot)?,
                }
                // A card acknowledges a write before it is in memory, but answers no later read until it is.
                if layout.is_write && self.device.transport == Transport::Rdma {
                    self.requests.push((Work::Read(piece.scratch), scratch(self, 1)?));
                }
                let needs_flush = plan.has_gpus && !layout.is_write && buffer.is_none();
                if needs_flush || plan.has_files {
                    posted = Some(Posted { job: *id, plan: plan.clone(), needs_flush });
                }
            }
            _ => {
                let local = scratch(self, PROBE_LEN)?;
                self.requests.extend([(Work::Write(piece.scratch), local), (Work::Read(piece.scratch), local)]);
            }
        }
        self.posted.push_back(posted);
        // SAFETY: the segments lie in scratch memory or a staging buffer, which outlive the endpoint, or in the plan's, on which the job has its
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
                let is_staged_here = piece.staging.is_some_and(|staging| staging.here);
                let buffer = is_staged_here.then(|| self.own_buffer(rail, &wire.device)).transpose();
                let posted = buffer.map_err(Obstacle::Refused);
                if let Err(obstacle) = posted.and_then(|it| wire.post_piece(&piece, plan.as_ref(), it.as_deref())) {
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
        match (&job, &obstacle) {
            (Some((id, _)), Obstacle::Refused(why)) => {
                state.session.handle_registered(*id, rail.path, Err(why.clone()))
            }
            (Some((id, _)), Obstacle::MustStage) => state.session.stage_on(*id, rail.path),
            _ => {}
        }
        self.settle(&mut state, effects);
        drop(state);
        if let (Some(((id, plan), device)), Obstacle::Unregistered) = (job.zip(rail.device.clone()), obstacle) {
            let (core, path) = (self.clone(), rail.path);
            self.agent.pools.registrars.run(move || {
                let outcome = plan.memories.iter().try_for_each(|memory| memory.prepare_on(&device));
                core.tell(|session| session.handle_registered(id, path, outcome));
            });
        }
    }
}
