//! One run of a batch, from its start to its outcome.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::Session;
use super::control::CREDIT;
use super::files::FileCheck;
use crate::batch::Plan;
use crate::memory::Claim;
use crate::message::Message;
use crate::{Batch, Error, ErrorKind, Result};

/// How long an abort waits for pieces in flight before it cuts their rails, and then for the peer to confirm that.
const ABORT_STEP: Duration = Duration::from_millis(40);
/// The rails in a row that may break under a job's oldest piece.
const MOST_FAULTS: u32 = 16;

/// So many bytes of a plan, from an offset in one of its spans.
#[derive(Clone, Copy)]
pub(super) struct Stretch {
    pub span: usize,
    pub offset: usize,
    pub bytes: u64,
}

pub(crate) struct Job {
    pub(super) plan: Option<Arc<Plan>>,
    /// It is dropped before the outcome is, so that whoever learns of the end finds the memory free.
    pub(super) claim: Option<Arc<Claim>>,
    outcome: oneshot::Sender<Result<()>>,
    pub(super) unposted: VecDeque<Stretch>,
    pub(super) pieces: usize,
    /// Whether it is among the runnable jobs, or waits for keys.
    pub(super) is_queued: bool,
    /// The paths on which its memory cannot be registered, and why.
    pub(super) refusals: Vec<(usize, String)>,
    faults: u32,
    pub(super) file_check: FileCheck,

    notification: Option<Arc<[u8]>>,
    /// The RDMA rails that it has written on, and the echo that will show that those writes are in memory.
    pub(super) unflushed: Vec<(u32, Option<u64>)>,
    /// The peer may act on what was sent until this many messages have been acknowledged.
    confirmed_by: u64,

    deadline: Option<Instant>,
    pub(super) pathless_until: Option<Instant>,
    /// Why it is being aborted, and when the present step of that ends.
    failure: Option<(Error, Instant)>,
    alarm: Option<Instant>,
}

impl Job {
    /// Checks a batch, and takes its memory.
    pub fn claim(batch: &Batch) -> Result<Option<Claim>> {
        let (len, limit) = (batch.notification.as_ref().map_or(0, |bytes| bytes.len()), Batch::MAX_NOTIFICATION);
        if len > limit {
            return Err(Error::invalid(format_args!("the notification has {len} bytes, above the limit of {limit}")));
        }
        batch.plan.as_ref().map(|plan| plan.claim()).transpose()
    }

    pub fn new(batch: &Batch, claim: Option<Claim>, outcome: oneshot::Sender<Result<()>>) -> Self {
        Self {
            plan: batch.plan.clone(),
            claim: claim.map(Arc::new),
            outcome,
            unposted: batch.plan.iter().map(|plan| Stretch { span: 0, offset: 0, bytes: plan.bytes }).collect(),
            pieces: 0,
            is_queued: false,
            refusals: Vec::new(),
            faults: 0,
            file_check: FileCheck::Passed,
            notification: batch.notification.clone(),
            unflushed: Vec::new(),
            confirmed_by: 0,
            deadline: batch.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            pathless_until: None,
            failure: None,
            alarm: None,
        }
    }

    pub(super) fn can_post(&self) -> bool {
        self.failure.is_none() && !self.unposted.is_empty()
    }

    fn has_moved_all(&self) -> bool {
        self.unposted.is_empty() && self.pieces == 0 && self.file_check == FileCheck::Passed
    }

    pub(super) fn needs_flush(&self) -> bool {
        self.notification.is_some() && self.plan.as_ref().is_some_and(|plan| plan.is_write)
    }

    /// Takes back a piece whose rail has ended. Returns whether it is a write, and so needs the `fence` confirmed.
    pub(super) fn take_back(&mut self, stretch: Stretch, fence: u64) -> bool {
        self.unposted.push_front(stretch);
        self.pieces -= 1;
        let is_write = self.plan.as_ref().is_some_and(|plan| plan.is_write);
        self.confirmed_by = if is_write { fence } else { self.confirmed_by };
        is_write
    }

    fn finish(self, outcome: Result<()>) {
        drop((self.claim, self.plan));
        // The program may have dropped its transfer.
        let _ = self.outcome.send(outcome);
    }
}

impl Session {
    pub(super) fn add_job(&mut self, id: u64, job: Box<Job>) {
        if self.is_closing() {
            let ending = self.shared.why_ended();
            return job.finish(Err(ending));
        }
        self.jobs.insert(id, job);
        self.make_runnable(id);
        self.advance(id);
    }

    pub(super) fn make_runnable(&mut self, id: u64) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.can_post() && !job.is_queued) {
            (job.is_queued, job.pathless_until) = (true, None);
            self.runnable.push_back(id);
        }
    }

    /// For a job that was waiting for keys.
    pub(super) fn requeue(&mut self, id: u64) {
        self.jobs.entry(id).and_modify(|job| job.is_queued = false);
        self.make_runnable(id);
    }

    pub(super) fn finish_piece(&mut self, path: usize) {
        let slot = &mut self.paths[path];
        let Some((rail, piece)) = slot.rail.as_mut().and_then(|rail| rail.pieces.pop_front().map(|it| (rail, it)))
        else {
            return;
        };
        let (bytes, since) = (piece.stretch.bytes as usize, rail.moved_at.replace(self.now));
        (rail.bytes, rail.free_requests) = (rail.bytes - bytes, rail.free_requests + piece.requests);
        rail.note_answer(self.now);
        let busy = self.now - since.map_or(piece.posted_at, |since| since.max(piece.posted_at));
        slot.pace.note_piece(bytes, busy, self.now - piece.posted_at);
        let speed = slot.pace.speed();
        self.update_path(path, |path| (path.bytes, path.speed) = (path.bytes + bytes as u64, speed));
        let Some(job) = self.jobs.get_mut(&piece.job) else { return };
        (job.pieces, job.faults) = (job.pieces - 1, 0);
        let is_idle = job.pieces == 0;
        self.check_files(piece.job, false);
        if is_idle {
            self.advance(piece.job);
        }
    }

    pub(super) fn count_fault(&mut self, id: u64, cause: &str) {
        self.check_files(id, true);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.faults += 1;
        if job.faults >= MOST_FAULTS {
            let why = format!("{MOST_FAULTS} connections in a row broke under the batch, the last so: {cause}");
            self.abort(id, Error::io(io::ErrorKind::Other, why));
        }
    }

    pub(super) fn abort(&mut self, id: u64, why: Error) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.failure.get_or_insert((why, self.now + ABORT_STEP));
            self.advance(id);
        }
    }

    /// Returns whether any job's time had come.
    pub(super) fn check_jobs(&mut self) -> bool {
        let mut has_acted = false;
        while let Some((_, id)) = self.alarms.first().copied().filter(|(at, _)| self.is_due(*at)) {
            self.advance(id);
            has_acted = true;
        }
        has_acted
    }

    /// Advances the jobs that an acknowledgement or an echo may have served.
    pub(super) fn advance_answered(&mut self) {
        while let Some((count, id)) = self.unconfirmed.first().copied().filter(|it| it.0 <= self.channel.acked) {
            self.unconfirmed.remove(&(count, id));
            self.advance(id);
        }
        std::mem::take(&mut self.flushing).into_iter().for_each(|id| self.advance(id));
    }

    pub(super) fn advance_credited(&mut self) {
        while let Some(id) = self.has_credit().then(|| self.uncredited.pop_first()).flatten() {
            self.advance(id);
        }
    }

    fn has_credit(&self) -> bool {
        self.channel.notified - self.channel.taken < CREDIT
    }

    /// Takes a job as far as it can go.
    pub(super) fn advance(&mut self, id: u64) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.alarm.take().inspect(|at| _ = self.alarms.remove(&(*at, id)));
        if job.failure.is_none() {
            let why = if job.deadline.is_some_and(|deadline| deadline <= self.now) {
                Error::new(ErrorKind::TimedOut, "the batch did not finish by its deadline")
            } else if job.pathless_until.is_some_and(|until| until <= self.now) {
                self.no_path(id)
            } else {
                self.try_to_notify(id);
                return self.settle(id);
            };
            return self.abort(id, why);
        }
        if job.pieces > 0
            && let Some((_, until)) = job.failure.as_mut().filter(|(_, until)| *until <= self.now)
        {
            *until = self.now + ABORT_STEP;
            let has_piece = |(_, rail): &(usize, &super::Rail)| rail.pieces.iter().any(|piece| piece.job == id);
            let paths: Vec<_> = self.rails().filter(has_piece).map(|(path, _)| path).collect();
            paths.into_iter().for_each(|path| self.end_rail(path, "this side cut it to stop a batch"));
        }
        self.settle(id);
    }

    /// A card acknowledges a write before it is in memory, and only a later message on the same rail is sure to follow it.
    fn try_to_notify(&mut self, id: u64) {
        let carrier = self.message_path();
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.has_moved_all()) else { return };
        let Some(notification) = job.notification.clone() else { return };
        job.unflushed.retain_mut(|(serial, echo)| {
            let rails = self.paths.iter_mut().enumerate().filter(|(path, _)| Some(*path) != carrier || echo.is_some());
            // A rail that has ended has its fence ahead of the notification.
            let rail = rails.filter_map(|(_, slot)| slot.rail.as_mut()).find(|rail| rail.serial == *serial);
            rail.is_some_and(|rail| *echo.get_or_insert_with(|| rail.probe(self.now)) > rail.probes.echoed)
        });
        if !job.unflushed.is_empty() {
            self.flushing.insert(id);
        } else if self.channel.notified - self.channel.taken >= CREDIT {
            self.uncredited.insert(id);
        } else {
            self.channel.notified += 1;
            (job.notification, job.confirmed_by) = (None, self.channel.push(Message::Notification(notification)));
        }
    }

    /// Reports a job's outcome if it has one, and otherwise arranges its next check.
    fn settle(&mut self, id: u64) {
        let is_over = self.stage.is_over();
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.alarm.take().inspect(|at| _ = self.alarms.remove(&(*at, id)));
        let is_confirmed = job.confirmed_by <= self.channel.acked;
        let outcome = match &job.failure {
            _ if job.pieces > 0 => None,
            _ if job.has_moved_all() && job.notification.is_none() && is_confirmed => Some(Ok(())),
            Some((why, until)) if is_confirmed || is_over || *until <= self.now => {
                Some(Err(why.clone().in_doubt(!is_confirmed)))
            }
            _ => None,
        };
        let Some(outcome) = outcome else {
            let limit = job.deadline.into_iter().chain(job.pathless_until).min();
            job.alarm = job.failure.as_ref().map(|(_, until)| *until).or(limit);
            self.alarms.extend(job.alarm.map(|at| (at, id)));
            return self.unconfirmed.extend((!is_confirmed).then_some((job.confirmed_by, id)));
        };
        self.unconfirmed.remove(&(job.confirmed_by, id));
        [&mut self.pathless, &mut self.flushing, &mut self.uncredited].into_iter().for_each(|set| _ = set.remove(&id));
        self.jobs.remove(&id).into_iter().for_each(|job| job.finish(outcome.clone()));
    }
}
