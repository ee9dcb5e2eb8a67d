//! A session's life: its connect, its close, and the loss of its peer.

use std::time::{Duration, Instant};

use super::message::Message;
use super::rails::RailState;
use super::{Action, Session};
use crate::{Error, ErrorKind};

/// How long a side that closes waits for the other, when that acknowledges nothing.
const CLOSE_TIME: Duration = Duration::from_secs(1);
/// A peer that seems to have exited may only have cut its last rail. It gets this long to connect another.
const RETURN_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// Until the client has tried its paths.
    Connecting {
        until: Instant,
    },
    Open,
    /// This side's batches are stopping, and its notifications leaving.
    Draining {
        until: Instant,
    },
    /// This side's `Close` ends at `offset` in its stream.
    Closing {
        until: Instant,
        offset: u64,
    },
    /// The peer has closed, and will disconnect.
    Dismissed {
        until: Instant,
    },
    Over,
}

impl Session {
    pub fn is_connecting(&self) -> bool {
        matches!(self.stage, Stage::Connecting { .. })
    }

    pub fn is_closing(&self) -> bool {
        self.ending.is_some()
    }

    /// Why no further batch can run, and whether that is because a side has closed.
    pub fn ending(&self) -> Option<&(Error, bool)> {
        self.ending.as_ref()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    pub(super) fn take_ready(&mut self) {
        if self.is_connecting() && self.dialing.is_none() {
            self.open();
        }
    }

    pub(super) fn open(&mut self) {
        self.stage = Stage::Open;
        self.has_been_open = true;
        self.actions.push(Action::Ready);
    }

    pub fn has_been_open(&self) -> bool {
        self.has_been_open
    }

    /// Cancels the unfinished batches, tells the peer, and disconnects.
    pub fn close(&mut self) {
        if !self.is_closing() {
            self.stage = Stage::Draining { until: self.now + CLOSE_TIME };
            self.stop_batches(Error::new(ErrorKind::Cancelled, "this side has closed the peer"), true);
            self.admit_notifications();
        }
    }

    /// Follows the acknowledgement of more bytes. A close goes on for as long as its notifications are leaving.
    pub(super) fn extend_close(&mut self) {
        if let Stage::Draining { until } | Stage::Closing { until, .. } = &mut self.stage {
            *until = self.now + CLOSE_TIME;
        }
    }

    pub(super) fn take_close(&mut self) {
        if !self.is_closing() {
            self.stage = Stage::Dismissed { until: self.now + CLOSE_TIME };
            self.stop_batches(Error::new(ErrorKind::PeerLost, "the peer has closed the connection"), true);
        }
    }

    fn stop_batches(&mut self, why: Error, is_clean: bool) {
        if self.ending.is_none() {
            self.ending = Some((why.clone(), is_clean));
            self.actions.push(Action::Ending);
        }
        let mut jobs: Vec<_> = self.jobs.keys().copied().collect();
        jobs.sort_unstable();
        jobs.into_iter().for_each(|id| self.abort(id, why.clone()));
    }

    pub(super) fn check_stage(&mut self) {
        let is_alone = self.rails.iter().all(|rail| rail.state == RailState::Closing);
        let closed = || Error::new(ErrorKind::PeerLost, "the connection has been closed");
        let is_given_up = match self.stage {
            Stage::Draining { until } | Stage::Closing { until, .. } | Stage::Dismissed { until } => {
                is_alone || self.is_due(until)
            }
            _ => false,
        };
        match self.stage {
            Stage::Connecting { until } => {
                self.check_ready(until);
                self.check_connect(until, is_alone);
            }
            Stage::Open if is_alone => self.check_peer_lost(),
            Stage::Open => self.down_since = None,
            _ if is_given_up => self.end(closed()),
            Stage::Draining { until } if self.jobs.is_empty() && self.unsent_notifications() == 0 => {
                self.report();
                self.stage = Stage::Closing { until, offset: self.channel.push_awaited(&Message::Close) };
            }
            Stage::Closing { offset, .. } if self.channel.acked >= offset => self.end(closed()),
            Stage::Draining { .. } | Stage::Closing { .. } | Stage::Dismissed { .. } | Stage::Over => {}
        }
    }

    fn check_connect(&mut self, until: Instant, is_alone: bool) {
        if !self.is_connecting() {
            return;
        }
        if self.is_due(until) {
            self.end(Error::new(ErrorKind::TimedOut, "no answer came within the timeout"));
        } else if is_alone && !self.last_cause.is_empty() {
            let why = format!("the peer left during the connect: {}", self.last_cause);
            self.end(Error::new(ErrorKind::PeerLost, why));
        }
    }

    fn check_peer_lost(&mut self) {
        let (since, patience) = (*self.down_since.get_or_insert(self.now), self.dead_peer_time / 3);
        let why = if self.has_exited && self.is_due(since + RETURN_TIME) {
            "the peer has exited without closing the connection".into()
        } else if self.is_due(since + patience) {
            format!("no path to the peer has been up for {patience:.1?}; the last ended so: {}", self.last_cause)
        } else {
            return;
        };
        self.end(Error::new(ErrorKind::PeerLost, why));
    }

    pub(super) fn broke_protocol(&mut self, how: &str) {
        self.end(Error::new(ErrorKind::PeerLost, format_args!("the peer broke the protocol: {how}")));
    }

    /// Ends it at once. Each batch has its outcome when its rails have closed.
    pub fn end(&mut self, why: Error) {
        if self.is_over() {
            return;
        }
        self.stage = Stage::Over;
        let rails: Vec<_> = self.rails.iter().map(|rail| rail.id).collect();
        rails.into_iter().for_each(|id| self.cut(id, &why.to_string()));
        self.stop_batches(why, false);
        self.actions.push(Action::Over);
    }
}
