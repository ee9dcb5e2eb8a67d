//! One run of a batch, from its start to its outcome.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::files::FileCheck;
use super::rails::Flight;
use super::{Keys, Notice, RailId, Reach, Session, notifications};
use crate::batch::layout::{Layout, Stretch};
use crate::{Descriptor, Error, ErrorKind, Result};

/// How long an abort waits for pieces in flight before it cuts their rails, and then for the peer to confirm that.
const ABORT_STEP: Duration = Duration::from_millis(40);
/// The rails in a row that may break under a job's oldest piece.
const MOST_FAULTS: u32 = 16;

/// Later jobs have higher ones.
pub(crate) type JobId = u64;

pub(crate) struct Request {
    pub layout: Option<Arc<Layout>>,
    pub notice: Option<Notice>,
    pub deadline: Option<Instant>,
    /// Whether it begins only with [`Session::handle_events`].
    pub awaits_events: bool,
}

/// How far a job's notification has got.
#[derive(Clone)]
pub(super) enum Delivery {
    AfterData(Notice),
    /// For credit, or behind others.
    Waiting(Notice),
    Unconfirmed,
    /// The job was aborted before it was sent.
    Withheld,
    /// Or there is none.
    Done,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// It has nothing to post.
    Out,
    Queued,
    /// It waits for keys, a path, a registration or a fence.
    Parked,
}

pub(super) struct Job {
    pub layout: Option<Arc<Layout>>,
    /// The next to be posted is last.
    pub unposted: SmallVec<[Stretch; 1]>,
    pub unposted_bytes: u64,
    /// Those that are offered, in flight or in slots.
    pub pieces: usize,
    pub place: Place,
    /// The keys of its loans on each rail, with the epoch in which they were found.
    pub keys: Vec<(RailId, u64, Arc<[Keys]>, Reach)>,
    /// The paths on whose devices its memory is being registered, or cannot be, and why.
    pub unregistered: Vec<(usize, Option<String>)>,
    /// The paths whose devices cannot reach its memory.
    pub staged_paths: Vec<usize>,
    pub awaits_events: bool,
    /// The loans of pages that it uses, and whether its layout still names them in place of the loans that they lie in.
    pub borrowed: Vec<u64>,
    pub awaits_pages: bool,
    pub has_remote_files: bool,
    pub file_check: FileCheck,
    faults: u32,
    pub delivery: Delivery,
    /// Whether it had writes on a rail whose end the peer has not confirmed.
    awaits_fence: bool,

    deadline: Option<Instant>,
    pub pathless_until: Option<Instant>,
    /// Why it is being aborted, and when the present step of that ends.
    failure: Option<(Error, Instant)>,
    alarm: Option<Instant>,
}

impl Job {
    fn new(request: Request) -> Self {
        let mut job = Self {
            layout: None,
            unposted: SmallVec::new(),
            unposted_bytes: 0,
            pieces: 0,
            place: Place::Out,
            keys: Vec::new(),
            unregistered: Vec::new(),
            staged_paths: Vec::new(),
            awaits_events: request.awaits_events,
            borrowed: Vec::new(),
            awaits_pages: false,
            has_remote_files: false,
            file_check: FileCheck::Passed,
            faults: 0,
            delivery: request.notice.map_or(Delivery::Done, Delivery::AfterData),
            awaits_fence: false,
            deadline: request.deadline,
            pathless_until: None,
            failure: None,
            alarm: None,
        };
        if let Some(layout) = request.layout {
            job.set_layout(layout);
        }
        job
    }

    /// Nothing of it has been posted.
    pub fn set_layout(&mut self, layout: Arc<Layout>) {
        self.unposted = SmallVec::from_buf([layout.whole()]);
        self.unposted_bytes = layout.bytes;
        self.awaits_pages = layout.loans.iter().any(Descriptor::is_pages);
        self.has_remote_files = layout.loans.iter().any(Descriptor::is_file);
        self.layout = Some(layout);
    }

    pub fn loans(&self) -> &[Descriptor] {
        self.layout.as_ref().map_or(&[], |layout| &layout.loans)
    }

    pub fn can_post(&self) -> bool {
        self.failure.is_none() && self.unposted_bytes > 0
    }

    fn has_moved_all(&self) -> bool {
        self.unposted_bytes == 0 && self.pieces == 0 && self.file_check == FileCheck::Passed && !self.awaits_events
    }

    fn is_in_doubt(&self) -> bool {
        self.awaits_fence || matches!(self.delivery, Delivery::Unconfirmed)
    }
}

impl Session {
    /// Its outcome follows in `outcomes`, unless it is refused here.
    #[inline]
    pub fn submit(&mut self, id: JobId, request: Request) -> Result<()> {
        request.notice.iter().try_for_each(|notice| notifications::check_len(&notice.bytes))?;
        if let Some((why, _)) = &self.ending {
            return Err(why.clone());
        }
        let job = Job::new(request);
        let (awaits_pages, needs_look) = (job.awaits_pages, job.deadline.is_some() || job.layout.is_none());
        self.jobs.insert(id, job);
        self.enqueue(id);
        if awaits_pages {
            self.borrow_pages(id);
        }
        if needs_look {
            self.advance(id);
        }
        Ok(())
    }

    pub fn cancel(&mut self, id: JobId) {
        self.abort(id, Error::new(ErrorKind::Cancelled, "the batch was cancelled"));
    }

    /// Whether a job still needs the events that it waits for.
    pub fn awaits_events(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.awaits_events)
    }

    /// Those events have happened, or one has failed.
    pub fn handle_events(&mut self, id: JobId, outcome: Result<()>) {
        if let Err(why) = outcome {
            return self.abort(id, why);
        }
        self.jobs.entry(id).and_modify(|job| job.awaits_events = false);
        self.queue.note_change();
        self.advance(id);
    }

    pub(super) fn is_aborted(&self, id: Option<JobId>) -> bool {
        id.and_then(|id| self.jobs.get(&id)).is_none_or(|job| job.failure.is_some())
    }

    pub(super) fn abort(&mut self, id: JobId, why: Error) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.failure.get_or_insert((why, self.now + ABORT_STEP));
        let was_waiting = matches!(job.delivery, Delivery::Waiting(_));
        if was_waiting || matches!(job.delivery, Delivery::AfterData(_)) {
            job.delivery = Delivery::Withheld;
        }
        if was_waiting {
            self.withdraw_notification();
        }
        for place in 0..self.rails.len() {
            self.withdraw_filled(place, id);
            if self.rails[place].offered.as_ref().is_some_and(|(_, flight)| flight.job == Some(id)) {
                self.withdraw_offer(place);
            }
        }
        self.advance(id);
    }

    #[inline]
    pub(super) fn finish_piece(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.pieces -= 1;
        job.faults = 0;
        let is_idle = job.pieces == 0 && !job.can_post();
        if job.has_remote_files {
            self.check_files(id, false);
        }
        if is_idle {
            self.advance(id);
        }
    }

    /// Gives a piece that did not end back to its job, which it returns.
    pub(super) fn take_back(&mut self, flight: &Flight) -> Option<JobId> {
        let id = flight.job?;
        let job = self.jobs.get_mut(&id)?;
        job.pieces -= 1;
        job.unposted.push(flight.stretch);
        job.unposted_bytes += flight.stretch.bytes;
        self.requeue(id);
        Some(id)
    }

    /// A piece that was taken back had been posted.
    pub(super) fn note_lost_piece(&mut self, id: JobId, is_write: bool) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if is_write && !job.awaits_fence && !self.fences.are_confirmed() {
            job.awaits_fence = true;
            self.fences.waiting.push(id);
        }
    }

    /// The peer has closed every rail that had writes.
    pub(super) fn confirm_jobs(&mut self) {
        for id in std::mem::take(&mut self.fences.waiting) {
            self.jobs.entry(id).and_modify(|job| job.awaits_fence = false);
            self.advance(id);
        }
    }

    pub(super) fn count_fault(&mut self, id: JobId, cause: &str) {
        self.check_files(id, true);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.faults += 1;
        if job.faults >= MOST_FAULTS {
            let why = format!("{MOST_FAULTS} connections in a row broke under the batch, the last so: {cause}");
            self.abort(id, Error::io(io::ErrorKind::Other, why));
        }
    }

    pub(super) fn await_registration(&mut self, id: JobId, path: usize) {
        self.jobs.entry(id).and_modify(|job| job.unregistered.push((path, None)));
        self.advance(id);
    }

    /// A job's memory has been registered on a path's device, or cannot be.
    pub fn handle_registered(&mut self, id: JobId, path: usize, outcome: Result<()>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.unregistered.retain(|(known, _)| *known != path);
        if let Err(error) = outcome {
            job.unregistered.push((path, Some(format!("this side cannot register its memory: {error}"))));
        }
        self.queue.note_change();
    }

    pub(super) fn set_delivery(&mut self, id: JobId, delivery: Delivery) {
        self.jobs.entry(id).and_modify(|job| job.delivery = delivery);
        self.advance(id);
    }

    /// Takes a job as far as it can go, and arranges its next check.
    pub(super) fn advance(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let has_passed = |at: Option<Instant>| at.is_some_and(|at| at <= self.now);
        if job.failure.is_none() && has_passed(job.deadline) {
            let why = format!("the batch did not finish by its deadline; it was waiting for {}", self.awaited_by(id));
            return self.abort(id, Error::new(ErrorKind::TimedOut, why));
        }
        if job.failure.is_none() && has_passed(job.pathless_until) {
            let why = format!("no path can carry the batch: {}", self.path_faults(id));
            return self.abort(id, Error::io(io::ErrorKind::NetworkUnreachable, why));
        }
        if job.pieces > 0 {
            if let Some((_, until)) = job.failure.as_mut().filter(|(_, until)| *until <= self.now) {
                *until = self.now + ABORT_STEP;
                let rails: Vec<_> = self.rails.iter().filter(|rail| rail.has_piece_of(id)).map(|it| it.id).collect();
                rails.into_iter().for_each(|rail| self.cut(rail, "this side cut it to stop a batch"));
            }
            return self.set_alarm(id);
        }
        let due_notice = match &job.delivery {
            Delivery::AfterData(notice) if job.has_moved_all() => Some(notice.clone()),
            _ => None,
        };
        // The owner has its pages back by the time that it has the notification.
        if !job.borrowed.is_empty() && !job.can_post() {
            let borrowed = std::mem::take(&mut job.borrowed);
            self.return_pages(id, &borrowed);
        }
        if let Some(notice) = due_notice {
            let delivery = self.notify_for(id, notice);
            self.jobs.entry(id).and_modify(|job| job.delivery = delivery);
        }
        self.conclude(id);
    }

    /// The job has no pieces.
    fn conclude(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let outcome = match &job.failure {
            _ if job.has_moved_all() && matches!(job.delivery, Delivery::Done) && !job.awaits_fence => Ok(()),
            Some((why, until)) if !job.is_in_doubt() || self.is_over() || *until <= self.now => {
                Err(why.clone().in_doubt(job.is_in_doubt()))
            }
            _ => return self.set_alarm(id),
        };
        if let Some(at) = job.alarm {
            self.alarms.remove(&(at, id));
        }
        if job.layout.is_some() {
            *if outcome.is_ok() { &mut self.counters.batches } else { &mut self.counters.failed_batches } += 1;
        }
        let place = job.place;
        self.jobs.remove(&id);
        if place != Place::Out {
            self.note_departure();
        }
        self.outcomes.push_back((id, outcome));
    }

    pub(super) fn set_alarm(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let limit = job.deadline.into_iter().chain(job.pathless_until).min();
        let alarm = job.failure.as_ref().map(|(_, until)| *until).or(limit);
        if alarm != job.alarm {
            if let Some(at) = std::mem::replace(&mut job.alarm, alarm) {
                self.alarms.remove(&(at, id));
            }
            self.alarms.extend(alarm.map(|at| (at, id)));
        }
    }

    fn path_faults(&self, id: JobId) -> String {
        let job = &self.jobs[&id];
        let mut faults = self.causes();
        faults.extend(job.unregistered.iter().filter_map(|(_, why)| why.clone()));
        faults.extend(self.refusals(job.loans()));
        faults.dedup();
        faults.join("; ")
    }

    fn awaited_by(&self, id: JobId) -> String {
        let job = &self.jobs[&id];
        let is_held = job.layout.as_ref().is_some_and(|layout| layout.is_write) && !self.fences.are_confirmed();
        let carrying = self.rails.iter().filter(|rail| rail.has_piece_of(id));
        let mut carrying: Vec<_> = carrying.map(|rail| &*self.paths[rail.path].info.name).collect();
        carrying.dedup();
        match &job.delivery {
            Delivery::Waiting(_) => self.notification_wait(),
            Delivery::Unconfirmed => "the peer to confirm its notification".into(),
            _ if job.awaits_events => "earlier work on the GPU".into(),
            _ if self.rails.iter().flat_map(|rail| rail.staged_by_peer()).any(|flight| flight.job == Some(id)) => {
                "the peer to copy to or from its GPU".into()
            }
            _ if carrying.is_empty() && job.pieces > 0 && !job.staged_paths.is_empty() => "copies on the GPU".into(),
            _ if !carrying.is_empty() => {
                format!("data on {}, with {} bytes still to be posted", carrying.join(" and "), job.unposted_bytes)
            }
            _ if job.file_check != FileCheck::Passed => "the peer to check its file".into(),
            _ if is_held => "the peer to confirm that it has closed a connection".into(),
            _ if job.pathless_until.is_some() => format!("a path ({})", self.path_faults(id)),
            _ if job.unregistered.iter().any(|(_, why)| why.is_none()) => "its memory to be registered".into(),
            _ if job.place == Place::Parked => "the peer to give the keys of its loans".into(),
            _ => "its turn among earlier batches".into(),
        }
    }
}
