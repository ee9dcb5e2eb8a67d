//! The client's part: connecting rails, and connecting them again.

use std::io;
use std::time::{Duration, Instant};

use super::message::Message;
use super::paths::Health;
use super::rails::RailState;
use super::{Action, RailId, Session};
use crate::{Error, ErrorKind, Transport};

/// The pause after a failed attempt doubles from the first, up to a limit that is lower for a path that has worked.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE_UNPROVEN: Duration = Duration::from_secs(30);
/// How long a connect waits for further paths once one is up, and how long for cards, which are paired by trying them.
const STRAGGLER_TIME: Duration = Duration::from_millis(250);
const CARD_TIME: Duration = Duration::from_secs(6);
/// The least time between two requests for the listener's paths.
const REFRESH_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dial {
    pub id: RailId,
    pub path: usize,
    pub lane: u8,
    /// Whether the path has been tried before.
    pub is_retry: bool,
}

#[derive(Default)]
pub(super) struct Dialing {
    last_id: RailId,
    pending: Vec<Dial>,
    /// When the first rail was connected, which began the session at the listener.
    began_at: Option<Instant>,
    refreshed_at: Option<Instant>,
}

/// A path's history of connects.
#[derive(Default)]
pub(super) struct Attempts {
    next_at: Option<Instant>,
    pause: Duration,
    has_failed: bool,
    has_connected: bool,
    has_been_sound: bool,
}

impl Attempts {
    pub fn note_connected(&mut self) {
        self.has_connected = true;
    }

    pub fn note_sound(&mut self) {
        self.has_been_sound = true;
        self.pause = Duration::ZERO;
    }
}

impl Session {
    /// The rails that a path should have now.
    fn wanted_lanes(&self, index: usize) -> u8 {
        let path = &self.paths[index];
        match path.is_wide() {
            true => path.info.lanes,
            false if index == 0 && path.info.spares_first_lane => path.info.lanes.min(2),
            false => 1,
        }
    }

    /// Starts the dials that are due.
    pub(super) fn check_dials(&mut self) {
        let Some(dialing) = self.dialing.as_ref().filter(|_| !self.is_closing()) else { return };
        if dialing.began_at.is_none() {
            if dialing.last_id == 0 && !self.paths.is_empty() {
                self.dial(0, 0);
            }
            return;
        }
        for path in 0..self.paths.len() {
            let lanes = self.rails.iter().filter(|rail| rail.path == path && rail.state != RailState::Closing);
            let connected: Vec<_> = lanes.map(|rail| rail.lane).collect();
            let pending = self.dialing.iter().flat_map(|dialing| &dialing.pending).filter(|dial| dial.path == path);
            let pending: Vec<_> = pending.map(|dial| dial.lane).collect();
            // One attempt at a time is enough for a path that may be down.
            let most = if connected.is_empty() { usize::from(pending.is_empty()) } else { usize::MAX };
            let missing =
                (0..self.wanted_lanes(path)).filter(|lane| !connected.contains(lane) && !pending.contains(lane));
            for lane in missing.take(most) {
                if self.paths[path].attempts.next_at.is_none_or(|at| self.is_due(at)) {
                    self.dial(path, lane);
                }
            }
        }
    }

    fn dial(&mut self, path: usize, lane: u8) {
        let Some(dialing) = &mut self.dialing else { return };
        dialing.last_id += 1;
        let attempts = &self.paths[path].attempts;
        let dial = Dial { id: dialing.last_id, path, lane, is_retry: attempts.has_failed };
        dialing.pending.push(dial);
        self.actions.push(Action::Dial(dial));
    }

    pub fn is_dialing(&self, id: RailId) -> bool {
        self.dialing.iter().flat_map(|dialing| &dialing.pending).any(|dial| dial.id == id)
    }

    pub(super) fn note_dialed(&mut self, id: RailId) {
        if let Some(dialing) = &mut self.dialing {
            dialing.pending.retain(|dial| dial.id != id);
            dialing.began_at.get_or_insert(self.now);
            self.needs_review = true;
        }
    }

    /// A rail that was up on a path that has not failed is replaced at once.
    pub(super) fn delay_dial(&mut self, path: usize, was_up: bool) {
        let (health, attempts) = (self.paths[path].health, &mut self.paths[path].attempts);
        attempts.has_failed = true;
        if was_up && health != Health::Failed {
            attempts.pause = Duration::ZERO;
        } else {
            let has_worked = attempts.has_been_sound || attempts.has_connected && health != Health::Failed;
            let longest = if has_worked || path == 0 { LONGEST_PAUSE } else { LONGEST_PAUSE_UNPROVEN };
            attempts.pause = (2 * attempts.pause).clamp(FIRST_PAUSE, longest);
        }
        attempts.next_at = Some(self.now + attempts.pause);
    }

    /// `is_gone` says that the listener was reached, or its port, and does not know this session.
    pub fn handle_dial_failure(&mut self, dial: Dial, error: Error, is_gone: bool) {
        let Some(dialing) = &mut self.dialing else { return };
        if dialing.began_at.is_none() {
            return self.end(error);
        }
        dialing.pending.retain(|pending| pending.id != dial.id);
        // A card or a link may have come in place of this one.
        if dial.is_retry && dialing.refreshed_at.is_none_or(|at| self.now - at >= REFRESH_PAUSE) {
            dialing.refreshed_at = Some(self.now);
            self.actions.push(Action::Refresh);
        }
        if dial.path == 0 {
            self.has_exited = is_gone;
        }
        self.paths[dial.path].note_lane_down(dial.lane, &error.to_string());
        self.delay_dial(dial.path, false);
        self.needs_review = true;
    }

    /// Ends the connect once every path has been tried, or one is up and the rest are slow.
    pub(super) fn check_ready(&mut self, until: Instant) {
        let Some(began_at) = self.dialing.as_ref().and_then(|dialing| dialing.began_at) else { return };
        let is_untried = |index: &usize| {
            let is_up = |lane| self.rails.iter().any(|rail| (rail.path, rail.lane) == (*index, lane) && rail.is_up());
            !self.paths[*index].attempts.has_failed && !(0..self.wanted_lanes(*index)).all(is_up)
        };
        let info = |index: usize| &self.paths[index].info;
        let untried: Vec<_> = (0..self.paths.len()).filter(is_untried).map(info).collect();
        let best_rank = (0..self.paths.len()).filter(|index| self.is_path_up(*index)).map(|it| info(it).rank).min();
        if let Some(best_rank) = best_rank {
            let awaits_better = untried.iter().any(|it| it.transport != Transport::Tcp && it.rank <= best_rank);
            let ready_at = began_at + if awaits_better { CARD_TIME } else { STRAGGLER_TIME };
            if untried.is_empty() || self.is_due(ready_at.min(until)) {
                self.channel.push(&Message::Ready);
                self.open();
            }
        } else if untried.is_empty() {
            let causes = Some(self.causes().join("; ")).filter(|causes| !causes.is_empty());
            let why = causes.unwrap_or("the two sides have no transport in common".into());
            let kind = ErrorKind::Io(io::ErrorKind::NetworkUnreachable);
            self.end(Error::new(kind, format_args!("no path can carry data: {why}")));
        }
    }
}
