//! One connection on one path, and what is in flight on it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use dat_core::RemoteMemory;
use rustc_hash::FxHashMap;

use super::keys::KeyState;
use super::liveness::{Pings, Silence};
use super::message::Message;
use super::staging::Slot;
use super::{JobId, Keys, STAGING_SLOTS, Session, Staging};
use crate::batch::layout::{Layout, Stretch};

/// The frames that a rail can have on their way.
pub(crate) const FRAMES: u32 = 16;
/// A probe writes this much to the peer's scratch memory, and reads as much.
pub(crate) const PROBE_LEN: usize = 64 << 10;

/// The client numbers them as it dials, from 1.
pub(crate) type RailId = u32;

/// A connection that has been made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RailInfo {
    pub id: RailId,
    pub path: usize,
    pub lane: u8,
    /// The reads and writes that it can have posted, and the most bytes in each.
    pub requests: usize,
    pub request_len: usize,
    /// Memory on its device that the peer may write and read at will.
    pub scratch: RemoteMemory,
}

/// What a rail needs of its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Nothing,
    /// Something waits for its events.
    Poll,
    /// It has a frame or a piece to take.
    Post,
}

/// How a rail ended by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The peer closed it, or its process ended.
    Disconnected,
    /// The transport gave up on the path.
    Unreachable,
    Broken,
}

/// One list of requests. A rail's pieces end in the order in which they were taken.
pub(crate) struct Piece {
    pub load: Load,
    pub staging: Option<Staging>,
    /// The peer's.
    pub scratch: RemoteMemory,
}

pub(crate) enum Load {
    Probe,
    /// `keys` has those of each of the layout's loans, or else that of the peer's staging buffer.
    Job {
        id: JobId,
        layout: Arc<Layout>,
        stretch: Stretch,
        keys: Arc<[Keys]>,
    },
}

/// What is remembered of a piece.
pub(super) struct Flight {
    /// Absent for a probe.
    pub job: Option<JobId>,
    pub stretch: Stretch,
    pub requests: usize,
    pub staging: Option<Staging>,
    pub is_write: bool,
    pub posted_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RailState {
    /// Neither side names it or uses it until it has the other's first frame. So both know every rail that has had work.
    Greeting,
    Up,
    /// Its endpoint is being freed, and may still move bytes.
    Closing,
}

pub(super) struct Rail {
    pub id: RailId,
    pub path: usize,
    pub lane: u8,
    pub state: RailState,
    /// This side's scratch memory until that has been sent, and the peer's.
    pub greeting: Option<RemoteMemory>,
    scratch: RemoteMemory,

    /// The piece that waits for the driver. There is only one, so that the order of the rest is still open.
    pub offered: Option<(Load, Flight)>,
    pub flying: VecDeque<Flight>,
    pub slots: [Slot; STAGING_SLOTS],
    /// The copies that this side is making for it, for either side's pieces.
    pub copies: usize,
    /// When those will have kept it from closing for too long.
    pub stuck_at: Option<Instant>,
    /// These count the offered piece too, and those in slots.
    pub bytes: u64,
    pub free_requests: usize,
    pub free_slots: usize,
    /// When a piece last took a slot.
    pub slot_taken_at: Instant,
    pub request_len: usize,
    pub free_frames: u32,

    pub keys: FxHashMap<u64, KeyState>,
    /// Whether the peer has been given keys for it.
    pub has_lent: bool,
    pub pings: Pings,
    pub silence: Silence,
}

impl Rail {
    pub fn is_up(&self) -> bool {
        self.state == RailState::Up
    }

    pub fn owes_answer(&self) -> bool {
        !self.flying.is_empty() || self.pings.is_unanswered()
    }

    /// The pieces that only the peer, or the rail's close, can end.
    fn sent(&self) -> impl Iterator<Item = &Flight> {
        self.flying.iter().chain(self.staged_by_peer())
    }

    pub fn has_piece_of(&self, job: JobId) -> bool {
        self.sent().any(|flight| flight.job == Some(job))
    }
}

impl Session {
    /// The place of a rail that has not been cut.
    #[inline]
    pub(super) fn place_of(&self, id: RailId) -> Option<usize> {
        self.rails.iter().position(|rail| rail.id == id && rail.state != RailState::Closing)
    }

    pub fn handle_connected(&mut self, info: RailInfo) {
        let RailInfo { id, path, lane, requests, request_len, scratch } = info;
        self.rails.push(Rail {
            id,
            path,
            lane,
            state: RailState::Greeting,
            greeting: Some(scratch),
            scratch: RemoteMemory::default(),
            offered: None,
            flying: VecDeque::new(),
            slots: Default::default(),
            copies: 0,
            stuck_at: None,
            bytes: 0,
            free_requests: requests,
            free_slots: STAGING_SLOTS,
            slot_taken_at: self.now,
            request_len,
            free_frames: FRAMES,
            keys: FxHashMap::default(),
            has_lent: false,
            pings: Pings::default(),
            silence: Silence::since(self.now),
        });
        self.ping(self.rails.len() - 1);
        self.note_dialed(id);
        let in_lane = self.rails.iter().filter(|rail| (rail.path, rail.lane) == (path, lane));
        let mut replaced: Vec<_> = in_lane.map(|rail| rail.id).collect();
        replaced.sort_unstable();
        if !self.is_closing() {
            replaced.pop();
        }
        replaced.into_iter().for_each(|id| self.cut(id, "the peer connected again"));
    }

    pub(super) fn take_greeting(&mut self, place: usize, scratch: RemoteMemory) {
        let rail = &mut self.rails[place];
        rail.state = RailState::Up;
        rail.scratch = scratch;
        self.has_exited = false;
        self.paths[rail.path].note_lane_up(rail.lane);
        self.needs_review = true;
    }

    #[inline]
    pub fn need(&self, id: RailId) -> Need {
        let Some(place) = self.place_of(id) else { return Need::Nothing };
        let (rail, owes_frame) = (&self.rails[place], self.owes_frame(place));
        if rail.offered.is_some() || owes_frame && rail.free_frames > 0 {
            Need::Post
        } else if owes_frame || rail.owes_answer() {
            Need::Poll
        } else {
            Need::Nothing
        }
    }

    /// The rail that the peer's next message is likely to come on.
    pub fn message_rail(&self) -> Option<RailId> {
        self.channel.source.filter(|id| self.place_of(*id).is_some()).or(self.channel.carrier)
    }

    /// The bytes of the pieces that wait for the driver on the other rails.
    pub fn offered_bytes_beside(&self, id: RailId) -> u64 {
        let offered = self.rails.iter().filter(|rail| rail.id != id).filter_map(|rail| rail.offered.as_ref());
        offered.map(|(_, flight)| flight.stretch.bytes).sum()
    }

    /// The rail has no offered piece, and has room for this one.
    pub(super) fn offer(&mut self, place: usize, load: Load, flight: Flight) {
        let rail = &mut self.rails[place];
        rail.bytes += flight.stretch.bytes;
        rail.free_requests -= flight.requests;
        self.paths[rail.path].in_flight += flight.stretch.bytes;
        if let Some(staging) = flight.staging {
            rail.free_slots -= 1;
            rail.slot_taken_at = self.now;
            self.fill(place, staging.slot, load, flight);
        } else {
            rail.offered = Some((load, flight));
        }
    }

    /// Gives back the room of a piece that has left its rail, in whatever way.
    pub(super) fn make_room(&mut self, place: usize, flight: &Flight) {
        let rail = &mut self.rails[place];
        rail.bytes -= flight.stretch.bytes;
        rail.free_requests += flight.requests;
        if let Some(staging) = flight.staging {
            if rail.slots_stall_at().is_some_and(|at| at <= self.now) {
                self.queue.note_change();
            }
            rail.free_slots += 1;
            rail.slots[usize::from(staging.slot)] = Slot::Free;
        }
        let path = &mut self.paths[rail.path];
        path.in_flight -= flight.stretch.bytes;
        path.is_probing &= flight.job.is_some();
    }

    /// Gives a rail's offered piece back to its job, which it returns.
    pub(super) fn withdraw_offer(&mut self, place: usize) -> Option<JobId> {
        let (_, flight) = self.rails[place].offered.take()?;
        self.make_room(place, &flight);
        self.offer_filled(place);
        self.take_back(&flight)
    }

    /// The driver posts it, or else calls [`handle_unposted`](Self::handle_unposted) before it takes another.
    #[inline]
    pub fn take_piece(&mut self, id: RailId) -> Option<Piece> {
        let place = self.place_of(id)?;
        let (load, flight) = self.rails[place].offered.take()?;
        self.expect_answer(place);
        let rail = &mut self.rails[place];
        let piece = Piece { load, staging: flight.staging, scratch: rail.scratch };
        rail.flying.push_back(Flight { posted_at: self.now, ..flight });
        if rail.free_slots < STAGING_SLOTS {
            self.offer_filled(place);
        }
        Some(piece)
    }

    /// The piece that was just taken needs memory that is not registered on the rail's device. Its job keeps off that path
    /// until [`handle_registered`](Self::handle_registered).
    pub fn handle_unposted(&mut self, id: RailId) {
        // The pieces of a rail that has been cut go back when it has closed.
        let Some(place) = self.place_of(id) else { return };
        let Some(flight) = self.rails[place].flying.pop_back() else { return };
        self.make_room(place, &flight);
        if let Some(job) = self.take_back(&flight) {
            self.await_registration(job, self.rails[place].path);
        }
    }

    /// The requests of the rail's oldest piece have ended, and their bytes are in memory.
    #[inline]
    pub fn handle_piece_done(&mut self, id: RailId) {
        let Some(place) = self.place_of(id) else { return };
        let Some(flight) = self.rails[place].flying.pop_front() else { return };
        self.note_answer(place);
        match flight.staging {
            Some(staging) => self.drain(place, staging, flight),
            None => self.end_piece(place, &flight),
        }
    }

    #[inline]
    pub(super) fn end_piece(&mut self, place: usize, flight: &Flight) {
        self.make_room(place, flight);
        self.note_moved(self.rails[place].path, flight);
        if let Some(job) = flight.job {
            self.finish_piece(job);
        }
    }

    /// A rail has ended by itself, which may be the fault of its oldest piece.
    pub fn handle_ended(&mut self, id: RailId, how: Ending, cause: &str) {
        let Some(place) = self.place_of(id) else { return };
        let Rail { path, lane, ref flying, .. } = self.rails[place];
        let oldest = flying.front().and_then(|flight| flight.job);
        // A client learns more from its next dial.
        self.has_exited |= self.dialing.is_none() && (path, lane) == (0, 0) && how == Ending::Disconnected;
        self.cut(id, cause);
        if how == Ending::Unreachable {
            self.fail_path(path);
        }
        if let Some(job) = oldest {
            self.count_fault(job, cause);
        }
    }

    /// Has a rail closed at both ends, unless that is under way.
    pub fn cut(&mut self, id: RailId, cause: &str) {
        let Some(place) = self.place_of(id) else { return };
        let rail = &mut self.rails[place];
        let was_up = std::mem::replace(&mut rail.state, RailState::Closing) == RailState::Up;
        let has_writes = rail.sent().any(|flight| flight.is_write);
        let (path, lane) = (rail.path, rail.lane);
        self.close_after_copies(place);
        self.needs_review = true;
        self.last_cause = cause.into();
        self.paths[path].note_lane_down(lane, cause);
        self.delay_dial(path, was_up);
        if was_up {
            self.fence(id, has_writes);
            self.ping_others(place);
        }
        if let Some(job) = self.withdraw_offer(place) {
            self.advance(job);
        }
    }

    /// Cuts the rails of a path that carry data.
    pub fn cut_path(&mut self, path: usize, cause: &str) {
        let is_cut = |rail: &&Rail| rail.path == path && (path != 0 || self.paths[0].is_data_lane(rail.lane));
        let rails: Vec<_> = self.rails.iter().filter(is_cut).map(|rail| rail.id).collect();
        rails.into_iter().for_each(|id| self.cut(id, cause));
    }

    /// Whether every rail that was cut has closed.
    pub fn has_no_rails(&self) -> bool {
        self.rails.is_empty()
    }

    /// The jobs that have pieces in flight on a rail.
    pub fn jobs_on(&self, id: RailId) -> impl Iterator<Item = JobId> {
        self.rails.iter().filter(move |rail| rail.id == id).flat_map(|rail| &rail.flying).filter_map(|it| it.job)
    }

    /// Nothing that was posted on a rail touches this side's memory any more.
    pub fn handle_closed(&mut self, id: RailId) {
        let Some(place) = self.rails.iter().position(|rail| rail.id == id) else { return };
        let (rail, mut affected) = (&mut self.rails[place], Vec::new());
        let mut unsent = Vec::new();
        for slot in std::mem::take(&mut rail.slots) {
            match slot {
                Slot::Filling(_, flight) | Slot::Filled(_, flight) => unsent.push(flight),
                Slot::Draining(flight) => rail.flying.push_front(flight),
                Slot::Free | Slot::Posted => {}
            }
        }
        for flight in unsent {
            self.make_room(place, &flight);
            affected.extend(self.take_back(&flight));
        }
        while let Some(flight) = self.rails[place].flying.pop_back() {
            self.make_room(place, &flight);
            if let Some(job) = self.take_back(&flight) {
                self.paths[self.rails[place].path].retries += flight.requests as u64;
                self.note_lost_piece(job, flight.is_write);
                affected.push(job);
            }
        }
        self.rails.remove(place);
        self.needs_review = true;
        affected.dedup();
        affected.into_iter().for_each(|job| self.advance(job));
    }

    /// Has both sides probe a path before they give it work again.
    pub(super) fn fail_path(&mut self, path: usize) {
        self.channel.push(&Message::Failed(path as u32));
        self.note_failure(path);
    }
}
