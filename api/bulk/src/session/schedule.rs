//! Which job goes next, and on which path.
//!
//! Jobs go oldest first, but one passes those that have far more left to move. A piece goes to the path that will finish it
//! first, or to another that will finish it before the rest of the job ends. So a further path never makes a job slower.
//! A job on a GPU's memory uses the paths on which the fewest sides stage it, and only among those the best kind.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::jobs::Place;
use super::keys::Lookup;
use super::rails::{Flight, Rail};
use super::{JobId, Keys, Load, Reach, STAGING_SLOTS, Session, Staging};
use crate::batch::layout::{Allowance, Layout, STAGING_LEN};

pub(crate) const LONGEST_PIECE: u64 = 1 << 20;
/// A job is not cut into pieces shorter than this only to spread it.
const SHORTEST_SHARE: u64 = 64 << 10;
/// The most requests in a piece. A rail that has work takes another only if it has room for a quarter of them.
const PIECE_REQUESTS: usize = 256;
/// A job passes one that has this many times as much left.
const PASSING_RATIO: u64 = 4;
/// A job that has been passed still gets one piece in so many.
const TURNS: u32 = 8;
/// A path that is so many times slower than the fastest would gain less than it risks.
const SLOWEST_RATIO: f64 = 16.0;
/// A path that is not the first to finish must be able to take this many times as long as it is expected to.
const MARGIN: f64 = 1.25;

#[derive(Default)]
pub(super) struct Queue {
    /// Both lists may also name jobs that have ended.
    waiting: VecDeque<JobId>,
    parked: Vec<JobId>,
    departures: usize,
    /// Whether something has happened that parked jobs may have waited for.
    has_changed: bool,
    /// The oldest job that has been passed, and the pieces since it had one.
    passed: Option<JobId>,
    turns: u32,
}

impl Queue {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && !self.has_changed
    }

    pub fn note_change(&mut self) {
        self.has_changed |= !self.parked.is_empty();
    }
}

/// A rail that a job could use.
struct Candidate {
    place: usize,
    keys: Arc<[Keys]>,
    stages_here: bool,
    there: Reach,
}

impl Candidate {
    fn needs_slot(&self, has_short_spans: bool) -> bool {
        has_short_spans || self.stages_here || self.there != Reach::Direct
    }
}

type Candidates = SmallVec<[Candidate; 8]>;

/// The sides that stage a job on a path, and the path's rank. The least is the best.
type Cost = (u8, u8);
const NO_PATH: Cost = (u8::MAX, u8::MAX);

enum Turn {
    Taken,
    /// The rails that it should use have no room.
    Full,
    Parked,
    Pathless,
}

impl Session {
    /// Puts a job at the end of the queue, but ahead of far longer ones.
    #[inline]
    pub(super) fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if !job.can_post() {
            job.place = Place::Out;
            return;
        }
        job.place = Place::Queued;
        let least = job.unposted_bytes.saturating_mul(PASSING_RATIO);
        let mut place = self.queue.waiting.len();
        while let Some(&ahead) = place.checked_sub(1).and_then(|place| self.queue.waiting.get(place)) {
            match self.jobs.get(&ahead).filter(|job| job.can_post()) {
                Some(job) if job.unposted_bytes < least => break,
                Some(_) => self.queue.passed = Some(self.queue.passed.map_or(ahead, |oldest| oldest.min(ahead))),
                None => {}
            }
            place -= 1;
        }
        self.queue.waiting.insert(place, id);
    }

    /// For a job that has got a piece back. It regains its place by its age.
    pub(super) fn requeue(&mut self, id: JobId) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.place == Place::Out && job.can_post()) {
            job.place = Place::Parked;
            self.queue.parked.push(id);
            self.queue.has_changed = true;
        }
    }

    /// A job that was in a list has ended. Those are removed once they are many.
    pub(super) fn note_departure(&mut self) {
        let Queue { waiting, parked, departures, .. } = &mut self.queue;
        *departures += 1;
        if 2 * *departures >= waiting.len() + parked.len() {
            waiting.retain(|id| self.jobs.contains_key(id));
            parked.retain(|id| self.jobs.contains_key(id));
            *departures = 0;
        }
    }

    /// Offers pieces to the rails that have room.
    pub(super) fn schedule(&mut self) {
        if std::mem::take(&mut self.queue.has_changed) {
            let mut all = std::mem::take(&mut self.queue.parked);
            all.extend(self.queue.waiting.drain(..));
            all.sort_unstable();
            all.dedup();
            all.into_iter().for_each(|id| self.enqueue(id));
        }
        while let Some(&first) = self.queue.waiting.front() {
            if let Some(passed) = self.queue.passed.filter(|passed| self.queue.turns >= TURNS && *passed != first) {
                match self.serve(passed) {
                    Some(Turn::Full) => return,
                    Some(Turn::Taken) => {}
                    _ => self.queue.passed = None,
                }
                self.queue.turns = 0;
                continue;
            }
            let turn = self.serve(first);
            let job = self.jobs.get_mut(&first);
            match (turn, job) {
                (Some(Turn::Full), _) => return,
                (Some(Turn::Taken), Some(job)) => {
                    self.queue.turns = self.queue.turns.saturating_add(1);
                    if job.can_post() {
                        continue;
                    }
                    job.place = Place::Out;
                }
                (Some(turn), Some(job)) => {
                    job.place = Place::Parked;
                    self.queue.waiting.pop_front();
                    self.queue.parked.push(first);
                    self.note_parked(first, matches!(turn, Turn::Pathless));
                    continue;
                }
                (None, Some(job)) => job.place = Place::Out,
                (_, None) => {}
            }
            self.queue.waiting.pop_front();
        }
    }

    /// A job with no path fails at once if every path has refused its memory.
    fn note_parked(&mut self, id: JobId, is_pathless: bool) {
        let patience = if is_pathless && self.causes().is_empty() { Duration::ZERO } else { self.dead_peer_time };
        if let Some(job) = self.jobs.get_mut(&id) {
            job.pathless_until = is_pathless.then(|| job.pathless_until.unwrap_or(self.now + patience));
        }
        self.set_alarm(id);
    }

    /// Gives `None` if the job has nothing to post.
    #[inline]
    fn serve(&mut self, id: JobId) -> Option<Turn> {
        let job = self.jobs.get(&id).filter(|job| job.can_post())?;
        let layout = job.layout.clone()?;
        if job.awaits_pages || job.awaits_events || layout.is_write && !self.fences.are_confirmed() {
            return Some(Turn::Parked);
        }
        let (mut candidates, best, best_pending) = self.find_candidates(id, &layout)?;
        if best_pending < best {
            return Some(Turn::Parked);
        }
        if best == NO_PATH {
            return Some(Turn::Pathless);
        }
        if best.0 > 0 {
            candidates.retain(|it| {
                it.there != Reach::Staged || self.look_up_buffer(it.place).map(|keys| it.keys = keys).is_some()
            });
        }
        let has_short_spans = layout.is_staged(self.jobs.get(&id)?.unposted.last()?);
        if candidates.is_empty() {
            return Some(Turn::Parked);
        }
        Some(self.offer_piece(id, layout, candidates, has_short_spans).unwrap_or(Turn::Full))
    }

    /// For a job whose next piece must wait for a path. If only a copy can make room there, and none has ended for some time,
    /// the jobs behind it go first.
    fn wait_for_path(&mut self, path: usize, candidates: &Candidates, has_short_spans: bool) -> Turn {
        let has_stalled = candidates.iter().all(|candidate| {
            let rail = &self.rails[candidate.place];
            rail.path != path
                || candidate.needs_slot(has_short_spans) && rail.slots_stall_at().is_some_and(|at| self.is_due(at))
        });
        if has_stalled { Turn::Parked } else { Turn::Full }
    }

    #[inline]
    fn is_window_open(&self, path: usize) -> bool {
        let staging = self.rails.iter().filter(|rail| rail.path == path && rail.free_slots < STAGING_SLOTS);
        let (in_flight, window) = (self.paths[path].in_flight, self.paths[path].pace.window());
        in_flight < window || in_flight - staging.map(Rail::bytes_in_copies).sum::<u64>() < window
    }

    /// The rails of the least cost that have a job's keys, that cost, and the least that one which waits for keys may have.
    #[inline]
    fn find_candidates(&mut self, id: JobId, layout: &Layout) -> Option<(Candidates, Cost, Cost)> {
        let job = self.jobs.get(&id)?;
        let unregistered = job.unregistered.iter().map(|(path, why)| (*path, why.is_some()));
        let (unregistered, staged_paths) = (unregistered.collect::<SmallVec<[_; 2]>>(), job.staged_paths.clone());
        let (mut candidates, mut best, mut best_pending) = (Candidates::new(), NO_PATH, NO_PATH);
        for index in 0..self.working_rails.len() {
            let place = self.working_rails[index];
            let path = self.rails[place].path;
            let (stages_here, rank) = (staged_paths.contains(&path), self.paths[path].info.rank);
            let least = (u8::from(stages_here), rank);
            if least > best.min(best_pending) {
                continue;
            }
            let found = match unregistered.iter().find(|(known, _)| *known == path) {
                Some((_, true)) => Lookup::Refused,
                Some((_, false)) => Lookup::Pending,
                None => self.look_up(id, &layout.loans, place),
            };
            match found {
                Lookup::Refused => {}
                Lookup::Pending => best_pending = least,
                Lookup::Known(_, Reach::Staged) if self.lacks_buffer(place) => {}
                Lookup::Known(keys, reach) => {
                    let cost = (least.0 + u8::from(reach == Reach::Staged), rank);
                    if cost < best {
                        best = cost;
                        candidates.clear();
                    }
                    if cost == best {
                        let there = if reach == Reach::Flushed && !layout.is_write { Reach::Direct } else { reach };
                        candidates.push(Candidate { place, keys, stages_here, there });
                    }
                }
            }
        }
        Some((candidates, best, best_pending))
    }

    #[inline]
    fn offer_piece(
        &mut self,
        id: JobId,
        layout: Arc<Layout>,
        mut candidates: Candidates,
        has_short_spans: bool,
    ) -> Option<Turn> {
        let left = self.jobs.get(&id)?.unposted_bytes;
        let share = match candidates.len() as u64 {
            1 => LONGEST_PIECE,
            rails => (layout.bytes / (2 * rails)).clamp(SHORTEST_SHARE, LONGEST_PIECE),
        };
        let has_room = |rail: &Rail, candidate: &Candidate| {
            let has_requests = rail.bytes == 0 || rail.free_requests >= PIECE_REQUESTS / 4;
            rail.offered.is_none() && has_requests && (!candidate.needs_slot(has_short_spans) || rail.free_slots > 0)
        };
        let mut prospects = SmallVec::<[Prospect; 8]>::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let rail = &self.rails[candidate.place];
            let path = &self.paths[rail.path];
            if prospects.last().is_none_or(|prospect| prospect.path != rail.path) {
                let piece = 1 << (path.pace.window() / 4).min(share).ilog2();
                prospects.push(Prospect { path: rail.path, piece, lane: None });
            }
            let lane = &mut prospects.last_mut()?.lane;
            if has_room(rail, candidate)
                && self.is_window_open(rail.path)
                && lane.is_none_or(|(_, load)| rail.bytes < load)
            {
                *lane = Some((index, rail.bytes));
            }
        }
        let chosen =
            if let [only] = prospects[..] { Some(only) } else { self.choose_path(&mut prospects, left, layout.bytes) };
        let Some(Prospect { piece, lane: Some((index, _)), .. }) = chosen else {
            return Some(self.wait_for_path(prospects.first()?.path, &candidates, has_short_spans));
        };
        let candidate = candidates.swap_remove(index);
        // A probe may just have been offered.
        let rail = Some(&self.rails[candidate.place]).filter(|rail| rail.offered.is_none())?;
        let slot = if candidate.needs_slot(has_short_spans) { Some(rail.free_slot()?) } else { None };
        let Candidate { place, keys, stages_here, there } = candidate;
        let staging = slot.map(|slot| Staging { slot, here: has_short_spans || stages_here, there });
        let bytes = if staging.is_some() { piece.min(STAGING_LEN as u64) } else { piece };
        // Pieces that a GPU holds up must leave requests for others. A write on a card needs one more, to flush it.
        let most_requests = if staging.is_some() { PIECE_REQUESTS / 2 } else { PIECE_REQUESTS };
        let requests = most_requests.min(rail.free_requests - 1);
        let allowance = Allowance { bytes, requests, request_len: rail.request_len };
        let job = self.jobs.get_mut(&id)?;
        let rest = job.unposted.last_mut()?;
        let (stretch, requests) = layout.cut(rest, allowance);
        if rest.bytes == 0 {
            job.unposted.pop();
        }
        job.unposted_bytes -= stretch.bytes;
        job.pieces += 1;
        job.pathless_until = None;
        let (is_write, posted_at) = (layout.is_write, self.now);
        let flight = Flight { job: Some(id), stretch, requests: requests + 1, staging, is_write, posted_at };
        self.offer(place, Load::Job { id, layout, stretch, keys }, flight);
        Some(Turn::Taken)
    }

    /// Chooses among several paths for a job that has `left` of its `total` bytes to post. `None` says to wait for the one
    /// that it has put first.
    fn choose_path(&mut self, prospects: &mut SmallVec<[Prospect; 8]>, left: u64, total: u64) -> Option<Prospect> {
        let fastest = prospects.iter().map(|prospect| self.paths[prospect.path].pace.speed()).fold(0.0, f64::max);
        // A path that gets no work would keep its bad name for ever.
        for prospect in prospects.iter().filter(|_| total >= 4 * SHORTEST_SHARE) {
            let path = &self.paths[prospect.path];
            if path.in_flight == 0 && 2.0 * path.pace.speed() < fastest && path.pace.is_stale(self.now) {
                self.probe(prospect.path);
            }
        }
        prospects.retain(|prospect| self.paths[prospect.path].pace.speed() * SLOWEST_RATIO >= fastest);
        let finish = |prospect: &Prospect| {
            let path = &self.paths[prospect.path];
            path.pace.time_for(path.in_flight + prospect.piece.min(left))
        };
        prospects.sort_unstable_by(|one, other| finish(one).total_cmp(&finish(other)));
        let all_speed: f64 = prospects.iter().map(|prospect| self.paths[prospect.path].pace.speed()).sum();
        let all_in_flight: u64 = prospects.iter().map(|prospect| self.paths[prospect.path].in_flight).sum();
        let first_round_trip = self.paths[prospects.first()?.path].pace.round_trip().as_secs_f64();
        let is_in_time = |prospect: &Prospect| {
            let path = &self.paths[prospect.path];
            let by_others = (all_in_flight - path.in_flight + left) as f64 / (all_speed - path.pace.speed());
            MARGIN * finish(prospect) <= first_round_trip + by_others
        };
        let is_usable =
            |(index, prospect): &(usize, &Prospect)| prospect.lane.is_some() && (*index == 0 || is_in_time(prospect));
        prospects.iter().enumerate().find(is_usable).map(|(_, prospect)| *prospect)
    }
}

/// A path that could carry a job's next piece.
#[derive(Clone, Copy)]
struct Prospect {
    path: usize,
    /// The most bytes that the piece would have there.
    piece: u64,
    /// Its least busy rail that has room, by its place among the candidates, with the bytes that it has.
    lane: Option<(usize, u64)>,
}
