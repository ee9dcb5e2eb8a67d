//! Making sure that the writes of a rail which has been cut cannot land later.
//!
//! Freeing this side's endpoint does not recall what the network or the peer's socket holds. So the peer is asked to free its
//! end too. Until it has said so, no write is posted that the old ones could land over, and no notification is sent.

use super::message::Message;
use super::{Action, JobId, RailId, Session};

/// A rail of any session between the same two agents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RailName {
    /// The key that the receiver has for the session, or [`RailName::THIS_SESSION`].
    pub session: u64,
    pub rail: RailId,
}

impl RailName {
    pub const THIS_SESSION: u64 = 0;
}

#[derive(Default)]
pub(super) struct Fences {
    last_token: u64,
    /// The rails that had writes in flight, by the tokens that will confirm their end.
    unconfirmed: Vec<(u64, RailName)>,
    /// The jobs whose outcomes wait until there is none.
    pub waiting: Vec<JobId>,
}

impl Fences {
    pub fn are_confirmed(&self) -> bool {
        self.unconfirmed.is_empty()
    }

    pub fn send(&mut self, rail: RailName, had_writes: bool) -> Message<'static> {
        self.last_token += 1;
        self.unconfirmed.extend(had_writes.then_some((self.last_token, rail)));
        Message::Fence(self.last_token, rail)
    }
}

impl Session {
    pub(super) fn fence(&mut self, rail: RailId, had_writes: bool) {
        self.channel.push(&self.fences.send(RailName { session: RailName::THIS_SESSION, rail }, had_writes));
    }

    /// The same for a rail of another session, whose writes are in doubt.
    pub fn fence_other(&mut self, rail: RailName) {
        if self.fences.unconfirmed.iter().all(|(_, known)| *known != rail) {
            self.channel.push(&self.fences.send(rail, true));
        }
    }

    /// This session's rails whose writes may still land.
    pub fn doubtful_rails(&self) -> impl Iterator<Item = RailId> {
        let own = self.fences.unconfirmed.iter().filter(|(_, name)| name.session == RailName::THIS_SESSION);
        own.map(|(_, name)| name.rail)
    }

    pub(super) fn take_fence(&mut self, token: u64, rail: RailName) {
        if rail.session == RailName::THIS_SESSION {
            self.cut(rail.rail, "the peer cut it");
        }
        self.actions.push(Action::Fence { token, rail });
    }

    /// The rail that the peer named has been freed, or never was.
    pub fn handle_fenced(&mut self, token: u64) {
        self.channel.push(&Message::Fenced(token));
    }

    pub(super) fn take_fenced(&mut self, token: u64) {
        let Some(place) = self.fences.unconfirmed.iter().position(|(known, _)| *known == token) else { return };
        self.actions.push(Action::Fenced(self.fences.unconfirmed.remove(place).1));
        if self.fences.are_confirmed() {
            self.queue.note_change();
            self.confirm_jobs();
            self.admit_notifications();
        }
    }
}
