//! All that one side knows of one peer, as a state machine that does no I/O and is told the time.
//!
//! A path is one way to the peer, and a rail is one connection on it. A path can have several rails, each in a lane of its
//! own. The client dials every rail, and both sides use them. Path 0 leads to the name's TCP port. Its first lane carries only
//! messages, so it outlasts the rails that an abort has to cut.
//!
//! Batches are cut into pieces, which go to the path that will finish them first. When a rail ends, its pieces are posted
//! again. No write is posted until the peer has confirmed that it has closed its end too.
//!
//! The driver [sets the time](Session::set_time), calls `handle_*` for what has happened, and then [`Session::settle`]. It
//! takes frames and pieces for each rail that [needs](Session::need) it, and drains the outcomes and the [`Action`]s.

mod channel;
mod dialing;
mod fences;
mod files;
mod jobs;
mod keys;
mod liveness;
mod message;
mod notifications;
mod pace;
mod pages;
mod paths;
mod rails;
mod schedule;
#[cfg(test)]
mod simulation;
mod stage;
mod staging;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use channel::Channel;
pub(crate) use channel::FRAME_LEN;
pub(crate) use dialing::Dial;
use dialing::Dialing;
use fences::Fences;
pub(crate) use fences::RailName;
pub(crate) use files::FileState;
use jobs::Job;
pub(crate) use jobs::{JobId, Request};
pub(crate) use keys::{Keys, KeysAnswer};
pub(crate) use notifications::Notice;
use notifications::Notifications;
use pages::Pages;
pub(crate) use pages::{Offer, PageMap, PageRange};
use paths::Path;
pub(crate) use paths::PathInfo;
use rails::Rail;
pub(crate) use rails::{Ending, FRAMES, Load, Need, PROBE_LEN, Piece, RailId, RailInfo};
use rustc_hash::FxHashMap;
pub(crate) use schedule::LONGEST_PIECE;
use schedule::Queue;
use stage::Stage;
pub(crate) use staging::{COPY_TIME, OwnCopy, PeerCopy, Reach, STAGING_SLOTS, StageAnswer, Staging};

use crate::{Counters, Descriptor, Error, Result};

/// What a session asks of its driver.
#[derive(Debug)]
pub(crate) enum Action {
    /// [`Session::handle_connected`] or [`Session::handle_dial_failure`] answers it.
    Dial(Dial),
    /// Asks whether the listener has further paths. [`Session::add_path`] takes them.
    Refresh,
    /// Frees a rail's endpoint. [`Session::handle_closed`] answers it.
    Close(RailId),
    /// Cuts a rail of this session or of another. [`Session::handle_fenced`] answers it, once that has been freed.
    Fence { token: u64, rail: RailName },
    /// The peer has freed a rail on which this agent had been writing.
    Fenced(RailName),
    /// Finds a loan's keys on a rail's device. [`Session::handle_resolved`] answers it.
    Resolve(RailId, Descriptor),
    /// [`Session::handle_copied`] answers it.
    Copy(OwnCopy),
    /// [`Session::handle_copied_for_peer`] answers it.
    CopyForPeer(PeerCopy),
    /// Checks lent files. [`Session::handle_files_checked`] answers it.
    CheckFiles { job: JobId, loans: Vec<Descriptor>, has_broken: bool },
    /// Calls [`Session::handle_link_down`] if this side's link for a path is down.
    CheckLink(usize),
    /// Calls [`Session::handle_progress`] for a rail.
    CheckProgress(RailId),
    /// Recalled pages may be back, or be stuck.
    Released,
    /// The connect has finished.
    Ready,
    /// No further batch can run.
    Ending,
    /// The session has ended. Its rails may still be closing.
    Over,
}

pub(crate) struct Session {
    now: Instant,
    /// When the timers are to be looked at again. It may be too early, but never too late.
    check_at: Option<Instant>,
    stage: Stage,
    has_been_open: bool,
    /// Why no further batch can run, and whether that is because a side has closed.
    ending: Option<(Error, bool)>,
    dead_peer_time: Duration,
    /// The client's.
    dialing: Option<Dialing>,

    paths: Vec<Path>,
    rails: Vec<Rail>,
    /// The places of the rails that may be given work, best kind first.
    working_rails: Vec<usize>,
    /// Whether that list, the carrier of messages, and the dials that are due must be found anew.
    needs_review: bool,
    /// Since when no rail has been up, why the last one ended, and whether the peer's process seems to have gone.
    down_since: Option<Instant>,
    last_cause: String,
    has_exited: bool,

    channel: Channel,
    notifications: Notifications,
    fences: Fences,
    pages: Pages,

    jobs: FxHashMap<JobId, Job>,
    queue: Queue,
    alarms: BTreeSet<(Instant, JobId)>,
    /// It rises whenever keys stop being valid.
    keys_epoch: u64,
    /// When the peer is to be told what this side's batches have moved.
    report_at: Option<Instant>,
    counters: Counters,

    pub outcomes: VecDeque<(JobId, Result<()>)>,
    pub actions: Vec<Action>,
}

impl Session {
    /// The connect must have finished by `ready_by`.
    pub fn new(is_client: bool, now: Instant, ready_by: Instant, dead_peer_time: Duration) -> Self {
        Self {
            now,
            check_at: Some(ready_by),
            stage: Stage::Connecting { until: ready_by },
            has_been_open: false,
            ending: None,
            dead_peer_time,
            dialing: is_client.then(Dialing::default),
            paths: Vec::new(),
            rails: Vec::new(),
            working_rails: Vec::new(),
            needs_review: false,
            down_since: None,
            last_cause: String::new(),
            has_exited: false,
            channel: Channel::default(),
            notifications: Notifications::default(),
            fences: Fences::default(),
            pages: Pages::default(),
            jobs: FxHashMap::default(),
            queue: Queue::default(),
            alarms: BTreeSet::new(),
            keys_epoch: 0,
            report_at: None,
            counters: Counters::default(),
            outcomes: VecDeque::new(),
            actions: Vec::new(),
        }
    }

    /// The time never goes back, though a thread may bring one that it read before another's.
    pub fn set_time(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next needed.
    pub fn timeout(&self) -> Option<Instant> {
        self.alarms.first().map(|(at, _)| *at).into_iter().chain(self.check_at).min()
    }

    /// Acts on the timers that are due.
    pub fn handle_timeout(&mut self) {
        while let Some(&(_, id)) = self.alarms.first().filter(|(at, _)| *at <= self.now) {
            self.advance(id);
        }
        if self.check_at.take_if(|at| *at <= self.now).is_some() {
            self.check_acknowledgement();
            self.check_rails();
            self.check_report();
            self.check_recalls();
            self.check_copies();
            self.check_dials();
            self.check_stage();
        }
    }

    /// Draws the consequences of the calls so far.
    #[inline]
    pub fn settle(&mut self) {
        if self.needs_review || !matches!(self.stage, Stage::Open) {
            self.review();
        }
        if !self.queue.is_idle() {
            self.schedule();
        }
    }

    fn review(&mut self) {
        loop {
            if std::mem::take(&mut self.needs_review) {
                self.review_paths();
                self.check_dials();
            }
            self.check_stage();
            if !self.needs_review {
                return;
            }
        }
    }

    fn check_by(&mut self, at: Instant) {
        self.check_at = Some(self.check_at.map_or(at, |earliest| earliest.min(at)));
    }

    /// Returns whether the time has come, and otherwise has the timers looked at then.
    fn is_due(&mut self, at: Instant) -> bool {
        if at > self.now {
            self.check_by(at);
        }
        at <= self.now
    }

    pub fn counters(&self) -> Counters {
        Counters {
            running_batches: self.jobs.len() as u64,
            queued_bytes: self.jobs.values().map(|job| job.unposted_bytes).sum(),
            bytes_in_flight: self.paths.iter().map(|path| path.in_flight).sum(),
            unsent_notifications: self.unsent_notifications() as u64,
            unread_notifications: self.unread().0 as u64,
            ..self.counters.clone()
        }
    }
}
