//! Finding dead rails, and making sure that they write no more.

use std::time::Duration;

use dat_core::{ConnChange, ConnEvent, Endpoint};

use super::rail::{Keys, Rail};
use super::{Role, Session};
use crate::message::Message;
use crate::{Error, ErrorKind, PathState};

/// A peer that resumes answers on all its rails, but not at the same instant.
const RESUME_TIME: Duration = Duration::from_millis(100);
const FREE_PAUSE: Duration = Duration::from_millis(100);
/// A peer that seems to have exited may only have cut its last rail. It gets this long to connect another.
const RETURN_TIME: Duration = Duration::from_secs(1);

/// An endpoint has also ended if its adapter has closed.
fn is_freed(endpoint: &Endpoint) -> bool {
    matches!(endpoint.free(), Ok(()) | Err(dat_core::Error::Freed(_)))
}

impl Session {
    /// The peer's thread has just answered on this path.
    pub(super) fn note_life(&mut self, path: usize) {
        for (other, rail) in self.paths.iter_mut().enumerate().filter_map(|(at, it)| Some((at, it.rail.as_mut()?))) {
            // Pieces that stall are not excused by messages in the other direction.
            if other == path && rail.pieces.is_empty() {
                rail.note_answer(self.now);
            } else if other != path && rail.is_suspect {
                rail.other_heard_at.get_or_insert(self.now);
            }
        }
    }

    /// Cuts a rail that is silent while another answers. If all are silent, the peer may only be stopped, and the
    /// transports' dead-peer time decides. Returns whether it did anything.
    pub(super) fn check_rails(&mut self) -> bool {
        let mut has_acted = false;
        for path in 0..self.paths.len() {
            let slot = &self.paths[path];
            let Some(rail) = slot.rail.as_ref().filter(|rail| rail.is_up && rail.owes_answer()) else { continue };
            let limit = slot.pace.stall_time(rail.pieces.front().map(|oldest| oldest.stretch.bytes as usize));
            let Rail { heard_at, is_suspect, other_heard_at, .. } = *rail;
            let has_never_moved = rail.moved_at.is_none() && !rail.pieces.is_empty();
            if !is_suspect && self.is_due(heard_at + limit / 2) {
                self.rail(path).into_iter().for_each(|rail| rail.is_suspect = true);
                self.probe_others(path);
                has_acted = true;
            } else if other_heard_at.is_some_and(|at| self.is_due((at + RESUME_TIME).max(heard_at + limit))) {
                self.paths[path].pace.stalls += u32::from(has_never_moved);
                self.end_rail(path, &format!("it was silent for {limit:.1?} while another path answered"));
                has_acted = true;
            }
        }
        self.retry_unfreed();
        if !self.unfreed.is_empty() {
            self.is_due(self.now + FREE_PAUSE);
        }
        has_acted
    }

    /// Their answers show that the peer is running. A link that has failed may also have had idle rails, and this finds
    /// them now, not one after another as work reaches them.
    fn probe_others(&mut self, path: usize) {
        for (other, slot) in self.paths.iter_mut().enumerate() {
            let is_due = |rail: &&mut Rail| other != path && rail.is_up && rail.probes.echoed == rail.probes.wanted;
            slot.rail.iter_mut().filter(is_due).for_each(|rail| _ = rail.probe(self.now));
        }
    }

    pub(super) fn disconnected(&mut self, path: usize, event: &ConnEvent) {
        let is_up = self.rail(path).is_some_and(|rail| rail.is_up);
        match self.role {
            Role::Client(_) if !is_up => return self.attempt_failed(path, event),
            Role::Server(_) if path == 0 && event.change == ConnChange::Disconnected => self.has_exited = true,
            _ => {}
        }
        self.fail_rail(path, &event.cause);
    }

    /// Ends a rail that has broken by itself, which may be the fault of its oldest piece.
    pub(super) fn fail_rail(&mut self, path: usize, cause: &str) {
        let oldest = self.rail(path).and_then(|rail| rail.pieces.front()).map(|piece| piece.job);
        self.end_rail(path, cause);
        oldest.inspect(|id| self.count_fault(*id, cause));
    }

    /// Closes a path's rail, if it has one, and gives its pieces back to their jobs.
    pub(super) fn end_rail(&mut self, path: usize, cause: &str) {
        let Some(rail) = self.paths[path].rail.take() else { return };
        let Rail { serial, endpoint, pieces, keys, is_up, .. } = rail;
        if !is_freed(&endpoint) {
            let jobs = pieces.iter().filter_map(|piece| self.jobs.get(&piece.job));
            self.unfreed.push((serial, endpoint, jobs.filter_map(|job| job.claim.clone()).collect()));
        }
        let retries: usize = pieces.iter().map(|piece| piece.requests).sum();
        self.update_path(path, |path| {
            (path.state, path.cause, path.retries) = (PathState::Down, cause.into(), path.retries + retries as u64);
        });
        self.schedule_attempt(path, is_up);
        self.channel.forget_rail(serial);
        if !is_up {
            return;
        }
        if !self.is_closing() {
            log::info!("path {path} to {:?} is down: {cause}", self.shared.address.get());
        }
        self.last_cause = cause.into();
        self.probe_others(path);
        let fence = self.channel.push(Message::Fence(serial));
        let mut affected: Vec<_> = pieces.iter().map(|piece| piece.job).chain(self.flushing.iter().copied()).collect();
        for piece in pieces.into_iter().rev() {
            if self.jobs.get_mut(&piece.job).is_some_and(|job| job.take_back(piece.stretch, fence)) {
                self.fenced_by = fence;
            }
            self.make_runnable(piece.job);
        }
        let asking = keys.into_values().flat_map(|keys| if let Keys::Asked(jobs) = keys { jobs } else { Vec::new() });
        asking.for_each(|id| self.requeue(id));
        affected.dedup();
        affected.into_iter().for_each(|id| self.advance(id));
    }

    /// The peer has closed a rail. Acknowledging that promises that nothing of it will still land here.
    pub(super) fn fence(&mut self, serial: u32) {
        self.path_of(serial).inspect(|path| self.end_rail(*path, "the peer cut it"));
        self.retry_unfreed();
        if self.unfreed.iter().any(|(unfreed, ..)| *unfreed == serial) {
            self.end(Error::new(ErrorKind::PeerLost, "the device would not close a connection to the peer"));
        }
    }

    pub(super) fn retry_unfreed(&mut self) {
        self.unfreed.retain(|(_, endpoint, _)| !is_freed(endpoint));
    }

    /// Is called while no rail is up. Returns whether the session has ended.
    pub(super) fn check_peer_lost(&mut self) -> bool {
        let (since, patience) = (*self.down_since.get_or_insert(self.now), self.shared.agent.dead_peer_time / 3);
        let why = if self.has_exited && self.is_due(since + RETURN_TIME) {
            "the peer has exited without closing the connection".into()
        } else if matches!(self.stage, super::Stage::Open) && self.is_due(since + patience) {
            format!("no path to the peer has been up for {patience:.1?}; the last ended so: {}", self.last_cause)
        } else {
            return false;
        };
        self.end(Error::new(ErrorKind::PeerLost, why));
        true
    }
}
