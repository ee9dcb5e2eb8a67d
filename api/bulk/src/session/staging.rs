//! Pieces that pass through a buffer, at this side or at the peer, because the rail's device cannot reach their memory or their
//! spans are too short.
//!
//! Each end of a rail has a buffer for this side's pieces, with [`STAGING_SLOTS`] slots. A staged piece has the same slot in both.
//! Its source is copied to the slot, its requests are posted, and its target is filled from the slot. So the copies of some pieces
//! overlap the requests of others. The peer makes the copies at its end when it gets a `Stage`, and answers with `Staged`.
//!
//! No call cancels a GPU's copy. So **a rail is closed only when its copies have ended**, at either end. Whatever waits for a
//! rail's close then waits for those too: an abort, a fence, and the recall of pages.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::keys::stale;
use super::message::Message;
use super::rails::{Flight, Rail, RailState};
use super::{Action, JobId, Load, PageMap, PageRange, RailId, Session};
use crate::batch::layout::{Layout, Stretch};
use crate::{Error, Result};

/// The staged pieces that a rail can have at once.
pub(crate) const STAGING_SLOTS: usize = 4;
/// Taking memory back waits this long for a GPU's copies, and then says that the memory is busy.
pub(crate) const COPY_TIME: Duration = Duration::from_secs(1);
/// A job that has waited this long for a slot lets those pass that need none.
const SLOT_TIME: Duration = Duration::from_millis(20);

/// How a rail reaches the peer's memory, from the least work for the peer to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Direct,
    /// The same, but the peer must flush each write to its GPU.
    Flushed,
    /// Through the peer's buffer.
    Staged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Staging {
    pub slot: u8,
    /// Whether it passes through this side's buffer.
    pub here: bool,
    pub there: Reach,
}

/// The peer's answer to a `Stage`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StageAnswer {
    Done,
    Failed(String),
    Stale,
}

/// This side's copy for one piece: to its slot for a write, and from there for a read.
#[derive(Debug)]
pub(crate) struct OwnCopy {
    pub rail: RailId,
    pub slot: u8,
    pub job: JobId,
    pub layout: Arc<Layout>,
    pub stretch: Stretch,
}

/// The same for a piece of the peer's, whose ranges follow each other in the slot. With no range, it asks only for a flush.
#[derive(Debug)]
pub(crate) struct PeerCopy {
    pub rail: RailId,
    pub slot: u8,
    pub is_write: bool,
    pub map: PageMap,
}

/// How far the piece that has a slot has got.
#[derive(Default)]
pub(super) enum Slot {
    #[default]
    Free,
    /// Its source is being copied.
    Filling(Load, Flight),
    /// It waits until the rail has no other offer.
    Filled(Load, Flight),
    /// It is offered, or in flight.
    Posted,
    /// Its target is being filled, or flushed.
    Draining(Flight),
}

impl Slot {
    pub fn flight(&self) -> Option<&Flight> {
        match self {
            Self::Filling(_, flight) | Self::Filled(_, flight) | Self::Draining(flight) => Some(flight),
            Self::Free | Self::Posted => None,
        }
    }

    /// Leaves it taken, until its piece has left the rail.
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Posted)
    }

    fn awaits_peer(&self) -> bool {
        matches!(self, Self::Filling(_, Flight { is_write: false, .. }) | Self::Draining(Flight { is_write: true, .. }))
    }
}

impl Rail {
    pub fn free_slot(&self) -> Option<u8> {
        self.slots.iter().position(|slot| matches!(slot, Slot::Free)).map(|slot| slot as u8)
    }

    /// When it will have lacked a free slot for too long. It is absent while it has one.
    pub fn slots_stall_at(&self) -> Option<Instant> {
        (self.free_slots == 0).then(|| self.slot_taken_at + SLOT_TIME)
    }

    /// The bytes of the pieces that wait for a copy, and so do not load the path.
    pub fn bytes_in_copies(&self) -> u64 {
        let copying = self.slots.iter().filter(|slot| matches!(slot, Slot::Filling(..) | Slot::Draining(_)));
        copying.filter_map(Slot::flight).map(|flight| flight.stretch.bytes).sum()
    }

    /// The pieces whose copies the peer has been asked for.
    pub fn staged_by_peer(&self) -> impl Iterator<Item = &Flight> {
        self.slots.iter().filter(|slot| slot.awaits_peer()).filter_map(Slot::flight)
    }
}

/// The ranges of the peer's loans that a piece moves, in their order in a slot.
fn remote_ranges(layout: &Layout, piece: &Stretch) -> PageMap {
    let mut map = PageMap::default();
    let mut add = |loan: u32, offset: usize, len: usize| {
        let loan = layout.loans[loan as usize];
        if map.loans.last() != Some(&loan) {
            map.loans.push(loan);
        }
        map.ranges.push(PageRange { loan: map.loans.len() as u32 - 1, offset: offset as u64, len: len as u64 });
        Ok::<_, Infallible>(())
    };
    let Ok(()) = if layout.is_staged(piece) {
        let run = layout.staged_spans(piece);
        add(run.loan, run.remote, run.remote_side().hull().len())
    } else {
        layout.visit(piece, usize::MAX, |part| add(part.run.loan, part.remote, part.len))
    };
    map
}

/// The side whose piece it is.
impl Session {
    /// A job's memory cannot be reached by a path's device.
    pub fn stage_on(&mut self, id: JobId, path: usize) {
        self.jobs.entry(id).and_modify(|job| job.staged_paths.push(path));
        self.handle_registered(id, path, Ok(()));
    }

    /// Has one side make its copy for a piece, and returns whether it has any.
    fn start_copy(&mut self, place: usize, flight: &Flight, is_peers: bool) -> bool {
        let (Some(Staging { slot, here, there }), Some(job)) = (flight.staging, flight.job) else { return false };
        let Some(layout) = self.jobs.get(&job).and_then(|job| job.layout.clone()) else { return false };
        let rail = &mut self.rails[place];
        match there {
            _ if !is_peers && here => {
                rail.copies += 1;
                self.actions.push(Action::Copy(OwnCopy { rail: rail.id, slot, job, layout, stretch: flight.stretch }));
            }
            Reach::Staged | Reach::Flushed if is_peers => {
                let map =
                    if there == Reach::Staged { remote_ranges(&layout, &flight.stretch) } else { PageMap::default() };
                self.channel.push(&Message::Stage(rail.id, slot, flight.is_write, map));
            }
            _ => return false,
        }
        true
    }

    /// The first step of a piece that has just been given a slot.
    pub(super) fn fill(&mut self, place: usize, slot: u8, load: Load, flight: Flight) {
        let is_filling = self.start_copy(place, &flight, !flight.is_write);
        self.rails[place].slots[usize::from(slot)] =
            if is_filling { Slot::Filling(load, flight) } else { Slot::Filled(load, flight) };
        self.offer_filled(place);
    }

    /// Offers the oldest piece that is ready, if the rail has no offer.
    pub(super) fn offer_filled(&mut self, place: usize) {
        let rail = &mut self.rails[place];
        let filled = rail.slots.iter_mut().filter(|slot| matches!(slot, Slot::Filled(..)));
        let oldest = filled.min_by_key(|slot| slot.flight().map(|flight| flight.posted_at));
        if rail.offered.is_none()
            && rail.state == RailState::Up
            && let Some(Slot::Filled(load, flight)) = oldest.map(Slot::take)
        {
            rail.offered = Some((load, flight));
        }
    }

    /// Follows the end of a staged piece's requests.
    pub(super) fn drain(&mut self, place: usize, Staging { slot, there, .. }: Staging, flight: Flight) {
        // Bytes that have reached a GPU must be visible before the job ends, however that is.
        if self.is_aborted(flight.job) && there != Reach::Flushed {
            self.drop_piece(place, &flight);
        } else if self.start_copy(place, &flight, flight.is_write) {
            self.rails[place].slots[usize::from(slot)] = Slot::Draining(flight);
        } else {
            self.end_piece(place, &flight);
        }
    }

    fn drop_piece(&mut self, place: usize, flight: &Flight) {
        self.make_room(place, flight);
        if let Some(job) = self.take_back(flight) {
            self.advance(job);
        }
    }

    /// Gives back the pieces of an aborted job that wait only for their turn.
    pub(super) fn withdraw_filled(&mut self, place: usize, id: JobId) {
        for index in 0..STAGING_SLOTS {
            let slot = &mut self.rails[place].slots[index];
            if matches!(slot, Slot::Filled(_, flight) if flight.job == Some(id))
                && let Slot::Filled(_, flight) = slot.take()
            {
                self.make_room(place, &flight);
                self.take_back(&flight);
            }
        }
    }

    fn end_copy(&mut self, place: usize, slot: u8, outcome: Result<()>) {
        let index = usize::from(slot);
        let job = self.rails[place].slots[index].flight().and_then(|flight| flight.job);
        if let (Some(job), Err(why)) = (job, &outcome) {
            self.abort(job, why.clone());
        }
        match self.rails[place].slots[index].take() {
            Slot::Filling(load, flight) if !self.is_aborted(job) => {
                self.rails[place].slots[index] = Slot::Filled(load, flight);
                self.offer_filled(place);
            }
            Slot::Draining(flight) if outcome.is_ok() => self.end_piece(place, &flight),
            Slot::Filling(_, flight) | Slot::Draining(flight) => self.drop_piece(place, &flight),
            other => self.rails[place].slots[index] = other,
        }
    }

    /// Answers [`Action::Copy`]. `gpu_bytes` are those that a GPU has copied.
    pub fn handle_copied(&mut self, id: RailId, slot: u8, outcome: Result<()>, gpu_bytes: u64) {
        if let Some(place) = self.count_copy(id, gpu_bytes) {
            self.end_copy(place, slot, outcome);
        }
    }

    /// Answers it if this side cannot have a buffer on the rail's device. The job then keeps off that path.
    pub fn handle_no_buffer(&mut self, id: RailId, slot: u8, why: Error) {
        let Some(place) = self.count_copy(id, 0) else { return };
        if let Slot::Filling(_, flight) | Slot::Draining(flight) = self.rails[place].slots[usize::from(slot)].take() {
            flight
                .job
                .into_iter()
                .for_each(|job| self.handle_registered(job, self.rails[place].path, Err(why.clone())));
            self.drop_piece(place, &flight);
        }
    }

    /// The pieces of a rail that has been cut go back when it has closed.
    pub(super) fn take_staged(&mut self, id: RailId, slot: u8, answer: StageAnswer) {
        let Some(place) = self.place_of(id) else { return };
        if !self.rails[place].slots.get(usize::from(slot)).is_some_and(Slot::awaits_peer) {
            return self.broke_protocol("it reported a copy that was not asked for");
        }
        let outcome = match answer {
            StageAnswer::Done => Ok(()),
            StageAnswer::Failed(why) => Err(Error::io(io::ErrorKind::Other, format_args!("at the peer, {why}"))),
            StageAnswer::Stale => Err(stale()),
        };
        self.end_copy(place, slot, outcome);
    }
}

/// The owner's side.
impl Session {
    pub(super) fn take_stage(&mut self, copy: PeerCopy) {
        let Some(place) = self.place_of(copy.rail) else { return };
        let rail = &mut self.rails[place];
        if usize::from(copy.slot) >= STAGING_SLOTS || rail.copies >= 2 * STAGING_SLOTS {
            return self.broke_protocol("it asked for more copies than there are slots");
        }
        rail.copies += 1;
        self.actions.push(Action::CopyForPeer(copy));
    }

    /// Answers [`Action::CopyForPeer`].
    pub fn handle_copied_for_peer(&mut self, id: RailId, slot: u8, answer: StageAnswer, gpu_bytes: u64) {
        self.count_copy(id, gpu_bytes);
        self.channel.push(&Message::Staged(id, slot, answer));
    }
}

/// Both sides.
impl Session {
    /// A copy has ended. Returns its rail's place.
    fn count_copy(&mut self, id: RailId, gpu_bytes: u64) -> Option<usize> {
        let place = self.rails.iter().position(|rail| rail.id == id)?;
        self.counters.bytes_staged += gpu_bytes;
        self.rails[place].copies -= 1;
        if self.rails[place].state == RailState::Closing {
            self.close_after_copies(place);
        }
        Some(place)
    }

    /// For a rail that has been cut.
    pub(super) fn close_after_copies(&mut self, place: usize) {
        let rail = &mut self.rails[place];
        if rail.copies == 0 {
            rail.stuck_at = None;
            return self.actions.push(Action::Close(rail.id));
        }
        let stuck_at = *rail.stuck_at.get_or_insert(self.now + COPY_TIME);
        self.check_by(stuck_at);
    }

    /// Whether a GPU has kept a rail from closing for longer than [`COPY_TIME`].
    pub fn has_stuck_copies(&self) -> bool {
        self.rails.iter().any(|rail| rail.stuck_at.is_some_and(|at| at <= self.now))
    }

    pub(super) fn check_copies(&mut self) {
        for place in 0..self.rails.len() {
            if self.rails[place].stuck_at.is_some_and(|at| self.is_due(at)) {
                self.actions.push(Action::Released);
            }
        }
    }
}
