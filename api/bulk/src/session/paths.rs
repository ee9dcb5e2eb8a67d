//! The ways to a peer: which of them get work, and what each has moved.

use std::time::{Duration, Instant};

use super::dialing::Attempts;
use super::message::Message;
use super::pace::Pace;
use super::rails::{Flight, Rail};
use super::{Load, PROBE_LEN, Session};
use crate::batch::layout::Stretch;
use crate::{PathState, Transport};

/// A path gets all its lanes once it has moved this much, where each piece counts as at least `PIECE_WEIGHT`.
const WIDENING_BYTES: u64 = 256 << 10;
const PIECE_WEIGHT: u64 = 4 << 10;
/// The owner of memory takes no part in a read or a write, so it is told of them, this long after.
const REPORT_DELAY: Duration = Duration::from_millis(100);

/// What is fixed about a path.
#[derive(Clone, Debug)]
pub(crate) struct PathInfo {
    pub name: String,
    pub transport: Transport,
    /// Batches use the paths of the lowest rank that work.
    pub rank: u8,
    pub carries_data: bool,
    /// The rails that it has once it is busy.
    pub lanes: u8,
    /// Whether its first lane is left to messages, once it has had another.
    pub spares_first_lane: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    /// It has yet to move a long piece.
    Untested,
    Sound,
    /// It gets no work until it has passed a probe.
    Failed,
}

pub(super) struct Path {
    pub info: PathInfo,
    pub health: Health,
    pub is_probing: bool,
    has_had_more_lanes: bool,
    /// What it has moved towards [`WIDENING_BYTES`].
    weight: u64,
    pub attempts: Attempts,
    pub pace: Pace,
    /// The bytes of its pieces, offered ones included.
    pub in_flight: u64,
    pub heard_at: Option<Instant>,

    bytes: u64,
    /// What the peer has yet to be told of those: the bytes read, and written.
    unreported: [u64; 2],
    peer_bytes: u64,
    pub retries: u64,
    pub cause: String,
}

impl Path {
    fn new(info: PathInfo) -> Self {
        Self {
            info,
            health: Health::Untested,
            is_probing: false,
            has_had_more_lanes: false,
            weight: 0,
            attempts: Attempts::default(),
            pace: Pace::default(),
            in_flight: 0,
            heard_at: None,
            bytes: 0,
            unreported: [0; 2],
            peer_bytes: 0,
            retries: 0,
            cause: String::new(),
        }
    }

    pub fn can_work(&self) -> bool {
        self.info.carries_data && self.health != Health::Failed
    }

    pub fn is_data_lane(&self, lane: u8) -> bool {
        self.info.carries_data && !(lane == 0 && self.info.spares_first_lane && self.has_had_more_lanes)
    }

    pub fn is_wide(&self) -> bool {
        self.weight >= WIDENING_BYTES
    }

    pub fn note_lane_up(&mut self, lane: u8) {
        self.has_had_more_lanes |= lane > 0;
        self.attempts.note_connected();
    }

    pub fn note_lane_down(&mut self, lane: u8, cause: &str) {
        if self.is_data_lane(lane) || self.cause.is_empty() {
            self.cause = cause.into();
        }
    }
}

impl Session {
    /// Makes a path known, unless it is. A server learns of them in any order, as their rails come.
    pub fn add_path(&mut self, index: usize, info: PathInfo) {
        let unknown = || Path::new(PathInfo { name: String::new(), carries_data: false, lanes: 0, ..info });
        self.paths.resize_with(self.paths.len().max(index + 1), unknown);
        if self.paths[index].info.lanes == 0 {
            self.paths[index] = Path::new(info);
            self.needs_review = true;
        }
    }

    pub(super) fn carries_data(&self, rail: &Rail) -> bool {
        if !rail.is_up() {
            return false;
        }
        // While the others are connected again, shm's first lane is still far better than tcp.
        let has_others = || self.rails.iter().any(|other| other.path == rail.path && other.lane > 0 && other.is_up());
        let path = &self.paths[rail.path];
        path.is_data_lane(rail.lane) || rail.path != 0 && path.info.carries_data && !has_others()
    }

    pub(super) fn is_path_up(&self, path: usize) -> bool {
        self.rails.iter().any(|rail| rail.path == path && self.carries_data(rail))
    }

    /// Finds the rails that may be given work and the carrier of messages, and starts the probes that are needed.
    pub(super) fn review_paths(&mut self) {
        let rank = |place: &usize| self.paths[self.rails[*place].path].info.rank;
        let can_work = |place: &usize| {
            let rail = &self.rails[*place];
            self.carries_data(rail) && self.paths[rail.path].can_work()
        };
        let mut able: Vec<_> = (0..self.rails.len()).filter(can_work).collect();
        able.sort_by_key(|place| (rank(place), self.rails[*place].path, self.rails[*place].lane));
        // Of one kind, only the least doubtful get work. Untested paths take turns, so that only one can hold up a batch.
        let doubt = |place: &usize| {
            let rail = &self.rails[*place];
            (rail.silence.is_suspect(), (self.paths[rail.path].health == Health::Untested).then_some(rail.path))
        };
        let least_doubtful = able.chunk_by(|one, other| rank(one) == rank(other)).flat_map(|kind| {
            let least = kind.iter().map(doubt).min();
            kind.iter().copied().filter(move |place| Some(doubt(place)) == least)
        });
        self.working_rails = least_doubtful.collect();

        let carrier = self.rails.iter().filter(|rail| rail.is_up()).min_by_key(|rail| {
            let path = &self.paths[rail.path];
            (rail.silence.is_suspect(), path.health == Health::Failed, path.info.rank, rail.path, rail.lane)
        });
        self.channel.set_carrier(carrier.map(|rail| rail.id));
        self.queue.note_change();
        for path in 0..self.paths.len() {
            self.probe_if_needed(path);
        }
    }

    fn probe_if_needed(&mut self, index: usize) {
        let path = &self.paths[index];
        let is_rival = |other: &&Path| other.info.carries_data && other.info.rank == path.info.rank;
        let has_rival = || self.paths.iter().filter(is_rival).count() > 1;
        let is_in_doubt =
            self.rails.iter().any(|rail| rail.path == index && rail.is_up() && rail.silence.needs_probe());
        if path.health == Health::Failed
            || path.health == Health::Untested && has_rival()
            || is_in_doubt && self.has_detour(index)
        {
            self.probe(index);
        }
    }

    /// Measures a path with bytes of no batch. Short frames would miss a link that loses only long ones.
    pub(super) fn probe(&mut self, path: usize) {
        let is_free = |rail: &Rail| rail.path == path && self.carries_data(rail) && rail.offered.is_none();
        let free =
            self.rails.iter().position(|rail| is_free(rail) && !rail.silence.is_suspect() && rail.free_requests >= 2);
        let Some(place) = free.filter(|_| !self.paths[path].is_probing && !self.is_closing()) else { return };
        self.paths[path].is_probing = true;
        let stretch = Stretch { bytes: 2 * PROBE_LEN as u64, ..Stretch::default() };
        let flight = Flight { job: None, stretch, requests: 2, staging: None, is_write: false, posted_at: self.now };
        self.offer(place, Load::Probe, flight);
    }

    pub(super) fn note_failure(&mut self, path: usize) {
        if let Some(path) = self.paths.get_mut(path) {
            path.health = Health::Failed;
            self.needs_review = true;
        }
    }

    /// A piece has ended on a path.
    #[inline]
    pub(super) fn note_moved(&mut self, index: usize, flight: &Flight) {
        let (path, bytes) = (&mut self.paths[index], flight.stretch.bytes);
        path.pace.note_piece(bytes, flight.posted_at, self.now);
        if bytes >= PROBE_LEN as u64 {
            self.rails.iter_mut().filter(|rail| rail.path == index).for_each(|rail| rail.silence.excuse());
        }
        if path.health != Health::Sound {
            if flight.job.is_none() || path.health == Health::Untested && bytes >= PROBE_LEN as u64 {
                path.health = Health::Sound;
                path.attempts.note_sound();
                self.needs_review = true;
            } else {
                // Its rails may have had no room for a probe until now.
                self.probe_if_needed(index);
            }
        }
        if flight.job.is_none() {
            return;
        }
        let path = &mut self.paths[index];
        path.bytes += bytes;
        path.unreported[usize::from(flight.is_write)] += bytes;
        *if flight.is_write { &mut self.counters.bytes_written } else { &mut self.counters.bytes_read } += bytes;
        if !path.is_wide() {
            path.weight += bytes.max(PIECE_WEIGHT);
            if path.is_wide() {
                self.widen(index);
            }
        }
        if self.report_at.is_none() {
            self.report_at = Some(self.now + REPORT_DELAY);
            self.check_by(self.now + REPORT_DELAY);
        }
    }

    pub(super) fn widen(&mut self, index: usize) {
        let Some(path) = self.paths.get_mut(index) else { return };
        path.weight = WIDENING_BYTES;
        if self.dialing.is_some() {
            self.needs_review = true;
        } else {
            self.channel.push(&Message::Widen(index as u32));
        }
    }

    pub(super) fn check_report(&mut self) {
        if self.report_at.is_some_and(|at| self.is_due(at)) {
            self.report();
        }
    }

    pub(super) fn report(&mut self) {
        self.report_at = None;
        for (index, path) in self.paths.iter_mut().enumerate().filter(|(_, path)| path.unreported != [0; 2]) {
            let [read, written] = std::mem::take(&mut path.unreported);
            self.channel.push(&Message::Moved(index as u32, read, written));
        }
    }

    pub(super) fn take_report(&mut self, path: usize, read: u64, written: u64) {
        let add = |total: &mut u64, bytes| *total = total.saturating_add(bytes);
        add(&mut self.counters.bytes_read_by_peers, read);
        add(&mut self.counters.bytes_written_by_peers, written);
        if let Some(path) = self.paths.get_mut(path) {
            add(&mut path.peer_bytes, read.saturating_add(written));
        }
    }

    /// The paths that carry data, by their numbers.
    pub fn paths(&self) -> impl Iterator<Item = (usize, crate::Path)> {
        let describe = |(index, path): (usize, &Path)| {
            let described = crate::Path {
                name: path.info.name.clone(),
                transport: path.info.transport,
                state: if self.is_path_up(index) && path.can_work() { PathState::Up } else { PathState::Down },
                bytes: path.bytes,
                peer_bytes: path.peer_bytes,
                in_flight: path.in_flight,
                retries: path.retries,
                speed: path.pace.speed(),
                silence: path.heard_at.map(|at| self.now - at),
                cause: path.cause.clone(),
            };
            (index, described)
        };
        self.paths.iter().enumerate().filter(|(_, path)| path.info.carries_data).map(describe)
    }

    /// Why each path that is down is so.
    pub(super) fn causes(&self) -> Vec<String> {
        let down = self.paths().filter(|(_, path)| path.state == PathState::Down);
        down.map(|(_, path)| format!("{}: {}", path.name, path.cause)).collect()
    }
}
