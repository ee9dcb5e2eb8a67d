//! Telling a dead path from one that is slow, congested or lossy, and from a peer that is stopped.
//!
//! A rail that owes an answer and stays silent goes through the [`Step`]s. Any byte that moves begins them anew. It is cut only
//! if the peer has meanwhile answered on another, and soon only if that other could take its work. Meanwhile its path is probed on
//! another lane. If that passes, the path is alive and the rail is only waiting for its transport to resend something.

use std::time::{Duration, Instant};

use super::message::Message;
use super::rails::{Rail, RailState};
use super::{Action, RailId, Session};
use crate::Transport;

/// The silence after which the links are looked at. A ping then also makes a card repeat a lost last packet at once.
const LINK_CHECK_TIME: Duration = Duration::from_millis(20);
/// The silence after which a rail gets no further work.
const SUSPECT_TIME: Duration = Duration::from_millis(100);
/// The silence after which it is cut, if another path answers. By then a card has resent at least once after the last ping.
const DEAD_TIME: Duration = Duration::from_millis(680);
/// The same if its path is alive, and if there is no way round it. Cutting it then gains only a fresh connection, and on a
/// congested link adds to the load.
const DEAD_TIME_EXCUSED: Duration = Duration::from_secs(4);
const DEAD_TIME_ALONE: Duration = Duration::from_secs(10);
/// A peer that resumes answers on all its rails, but not at the same instant.
const RESUME_TIME: Duration = Duration::from_millis(100);

/// The answers that each side has asked for on a rail. The counts wrap.
#[derive(Default)]
pub(super) struct Pings {
    /// Those that this side needs, that it has asked for, and that it has had.
    wanted: u32,
    sent: u32,
    echoed: u32,
    /// Those that the peer has asked for, and that it has been sent.
    seen: u32,
    answered: u32,
    /// The peer is to get a header though it has not asked.
    pub owes_ack: bool,
    /// When the oldest unanswered one was made.
    asked_at: Option<Instant>,
}

impl Pings {
    pub fn is_unanswered(&self) -> bool {
        self.echoed != self.wanted
    }

    pub fn owes_header(&self) -> bool {
        self.sent != self.wanted || self.answered != self.seen || self.owes_ack
    }

    /// The two counts for a header.
    pub fn send(&mut self) -> (u32, u32) {
        self.sent = self.wanted;
        self.answered = self.seen;
        self.owes_ack = false;
        (self.sent, self.answered)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Trusted,
    LinkChecked,
    Suspect,
    /// The driver has been asked once more whether bytes have moved.
    Condemned,
}

pub(super) struct Silence {
    /// When the rail last answered, or began to owe an answer.
    since: Instant,
    step: Step,
    /// The bytes that the driver had counted when it was last asked.
    progress: Option<u64>,
    /// When the peer first answered on another rail after this became suspect, and when on another path that carries data.
    other_heard_at: Option<Instant>,
    detour_heard_at: Option<Instant>,
    /// Whether its path has since moved a long piece on another lane.
    is_excused: bool,
}

impl Silence {
    pub fn since(since: Instant) -> Self {
        Self {
            since,
            step: Step::Trusted,
            progress: None,
            other_heard_at: None,
            detour_heard_at: None,
            is_excused: false,
        }
    }

    pub fn is_suspect(&self) -> bool {
        self.step >= Step::Suspect
    }

    pub fn needs_probe(&self) -> bool {
        self.is_suspect() && !self.is_excused
    }

    pub fn excuse(&mut self) {
        self.is_excused = self.is_suspect();
    }
}

impl Session {
    /// Comes before a rail is given work, so that its silence counts from then.
    #[inline]
    pub(super) fn expect_answer(&mut self, place: usize) {
        if !self.rails[place].owes_answer() {
            self.rails[place].silence = Silence::since(self.now);
            self.check_by(self.now + LINK_CHECK_TIME);
        }
    }

    #[inline]
    pub(super) fn note_answer(&mut self, place: usize) {
        let rail = &mut self.rails[place];
        let was_trusted = rail.silence.step == Step::Trusted;
        self.needs_review |= rail.silence.is_suspect();
        rail.silence = Silence::since(self.now);
        self.paths[rail.path].heard_at = Some(self.now);
        if !was_trusted {
            self.check_by(self.now + LINK_CHECK_TIME);
        }
    }

    /// Asks the peer's library for an answer on a rail.
    pub(super) fn ping(&mut self, place: usize) {
        self.expect_answer(place);
        let pings = &mut self.rails[place].pings;
        pings.wanted = pings.wanted.wrapping_add(1);
        pings.asked_at.get_or_insert(self.now);
    }

    /// Their answers show that the peer is running. A link that has failed may also have had idle rails, and this finds
    /// them now, not one after another as work reaches them.
    pub(super) fn ping_others(&mut self, place: usize) {
        for other in (0..self.rails.len()).filter(|other| *other != place) {
            if self.rails[other].is_up() && !self.rails[other].pings.is_unanswered() {
                self.ping(other);
            }
        }
    }

    /// Takes the counts of a frame's header. Only a frame shows that the peer's process is running.
    pub(super) fn take_pings(&mut self, place: usize, ping: u32, echo: u32) {
        let rail = &mut self.rails[place];
        let path = &mut self.paths[rail.path];
        path.heard_at = Some(self.now);
        rail.pings.seen = ping;
        // Frames in the other direction do not excuse work that stalls.
        if std::mem::replace(&mut rail.pings.echoed, echo) == echo {
            return;
        }
        if let Some(asked_at) = rail.pings.asked_at.take() {
            path.pace.note_round_trip(self.now - asked_at);
        }
        let (heard_path, is_detour) = (rail.path, path.can_work());
        self.note_answer(place);
        let mut is_news = false;
        for rail in self.rails.iter_mut().filter(|rail| rail.silence.is_suspect()) {
            is_news |= rail.silence.detour_heard_at.is_none();
            rail.silence.other_heard_at.get_or_insert(self.now);
            if is_detour && rail.path != heard_path {
                rail.silence.detour_heard_at.get_or_insert(self.now);
            }
        }
        if is_news {
            self.check_by(self.now + RESUME_TIME);
        }
    }

    /// Takes the bytes of all the reads and writes that a rail has finished, those of unfinished pieces included.
    pub fn handle_progress(&mut self, id: RailId, bytes: u64) {
        let Some(place) = self.place_of(id) else { return };
        if self.rails[place].silence.progress.replace(bytes).is_some_and(|before| before != bytes) {
            self.note_answer(place);
        }
    }

    /// This side's link for a path has no carrier.
    pub fn handle_link_down(&mut self, path: usize) {
        self.cut_whole_path(path, "its link is down");
    }

    fn cut_whole_path(&mut self, path: usize, cause: &str) {
        let is_cut = |rail: &&Rail| rail.path == path && rail.state != RailState::Closing;
        let rails: Vec<_> = self.rails.iter().filter(is_cut).map(|rail| rail.id).collect();
        if !rails.is_empty() {
            self.fail_path(path);
        }
        rails.into_iter().for_each(|id| self.cut(id, cause));
    }

    /// If all rails are silent, the peer may only be stopped, and the transports' dead-peer time decides.
    pub(super) fn check_rails(&mut self) {
        for place in 0..self.rails.len() {
            if self.rails[place].state != RailState::Closing && self.rails[place].owes_answer() {
                self.check_rail(place);
            }
        }
    }

    fn check_rail(&mut self, place: usize) {
        let Rail { id, path, ref silence, ref flying, .. } = self.rails[place];
        let Silence { since, step, other_heard_at, detour_heard_at, is_excused, .. } = *silence;
        let detour_heard_at = detour_heard_at.filter(|_| !is_excused);
        let pace = &self.paths[path].pace;
        let usual = pace.usual_time(flying.front().map_or(0, |oldest| oldest.stretch.bytes));
        let limit = |base: Duration| (base * pace.patience()).max(4 * usual);
        let due_at = match step {
            Step::Trusted => since + LINK_CHECK_TIME + 2 * pace.round_trip(),
            Step::LinkChecked => since + SUSPECT_TIME.max(2 * usual),
            Step::Suspect | Step::Condemned => {
                let with_detour = detour_heard_at.map(|at| (at + RESUME_TIME).max(since + limit(DEAD_TIME)));
                let longer = if is_excused { DEAD_TIME_EXCUSED } else { DEAD_TIME_ALONE };
                let alone = other_heard_at.map(|at| (at + RESUME_TIME).max(since + limit(longer)));
                let Some(dead_at) = with_detour.or(alone) else { return };
                dead_at
            }
        };
        if !self.is_due(due_at) {
            return;
        }
        self.actions.push(Action::CheckProgress(id));
        self.rails[place].silence.step = match step {
            Step::Trusted => Step::LinkChecked,
            Step::LinkChecked => Step::Suspect,
            Step::Suspect => Step::Condemned,
            Step::Condemned => return self.condemn(place, detour_heard_at.is_some()),
        };
        // The driver's answers come before the next step.
        self.check_by(self.now + Duration::from_millis(1));
        if step < Step::Suspect {
            self.actions.push(Action::CheckLink(path));
            self.channel.push(&Message::Silent(path as u32));
            self.ping(place);
        }
        if step == Step::LinkChecked {
            self.needs_review = true;
            self.ping_others(place);
            if self.paths[path].info.transport != Transport::Shm && self.has_detour(path) {
                self.widen(path);
            }
        }
    }

    /// Whether another path could take this one's work.
    pub(super) fn has_detour(&self, path: usize) -> bool {
        self.paths.iter().enumerate().any(|(index, other)| index != path && other.can_work())
    }

    fn condemn(&mut self, place: usize, has_detour: bool) {
        let Rail { id, path, ref silence, .. } = self.rails[place];
        let cause = format!("it was silent for {:.1?} while the peer answered elsewhere", self.now - silence.since);
        self.paths[path].pace.note_stall();
        // The path's other lanes were pinged when this one became suspect.
        let is_silent = |rail: &Rail| rail.path != path || !rail.is_up() || rail.silence.is_suspect();
        if has_detour && self.rails.iter().all(is_silent) {
            self.cut_whole_path(path, &cause);
        } else {
            self.cut(id, &cause);
            if has_detour {
                self.fail_path(path);
            }
        }
    }
}
