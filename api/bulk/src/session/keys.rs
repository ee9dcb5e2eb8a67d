//! The keys of the peer's loans. A descriptor has none, so each rail asks the owner at its first use of a loan.

use std::sync::Arc;

use super::message::Message;
use super::{JobId, RailId, Reach, Session};
use crate::{Descriptor, Error, ErrorKind};

/// Where a registered range lies, and its keys on one device. One that is longer than the device's longest region has several.
/// Those overlap by the length of a piece, so a request needs only the key of its first byte.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Keys {
    pub address: u64,
    /// Each key serves 2 to this power of bytes.
    pub shift: u8,
    pub first: u32,
    pub others: Vec<u32>,
}

impl Keys {
    /// A peer that gave too few gets a wrong key, which breaks only the rail.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> u32 {
        if self.others.is_empty() {
            return self.first;
        }
        let index = (offset as u64).wrapping_shr(self.shift.into()) as usize;
        index.checked_sub(1).and_then(|index| self.others.get(index)).copied().unwrap_or(self.first)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum KeysAnswer {
    /// Those of a loan that is staged mean nothing.
    Known(Keys, Reach),
    /// The loan cannot be registered on the rail's device.
    Refused(String),
    Stale,
}

/// What a rail knows of one loan.
pub(super) enum KeyState {
    /// With the jobs that wait for the answer.
    Asked(Vec<JobId>),
    /// A list of one, which a batch of one loan can use as it is.
    Known(Descriptor, Arc<[Keys]>, Reach),
    Refused(String),
}

/// The keys of all of a job's loans on one rail.
pub(super) enum Lookup {
    /// With the worst reach among them.
    Known(Arc<[Keys]>, Reach),
    Pending,
    Refused,
}

pub(super) fn stale() -> Error {
    Error::new(ErrorKind::Stale, "the descriptor is stale: the peer has taken that memory back, or never lent it")
}

impl Session {
    /// Asks for those that are missing.
    #[inline]
    pub(super) fn look_up(&mut self, id: JobId, loans: &[Descriptor], place: usize) -> Lookup {
        if let [loan] = loans
            && let Some(KeyState::Known(known, keys, reach)) = self.rails[place].keys.get(&loan.id)
            && known == loan
        {
            return Lookup::Known(keys.clone(), *reach);
        }
        self.look_up_all(id, loans, place)
    }

    /// Whether the peer has failed to make a staging buffer for a rail.
    pub(super) fn lacks_buffer(&self, place: usize) -> bool {
        matches!(self.rails[place].keys.get(&Descriptor::STAGING.id), Some(KeyState::Refused(_)))
    }

    /// The key of that buffer. The peer makes it when it is first asked.
    pub(super) fn look_up_buffer(&mut self, place: usize) -> Option<Arc<[Keys]>> {
        let (id, keys) = (self.rails[place].id, &mut self.rails[place].keys);
        let state = keys.entry(Descriptor::STAGING.id).or_insert_with(|| {
            self.channel.push(&Message::Resolve(id, Descriptor::STAGING));
            KeyState::Asked(Vec::new())
        });
        if let KeyState::Known(_, keys, _) = state { Some(keys.clone()) } else { None }
    }

    fn look_up_all(&mut self, id: JobId, loans: &[Descriptor], place: usize) -> Lookup {
        let rail = &mut self.rails[place];
        let Some(job) = self.jobs.get_mut(&id) else { return Lookup::Refused };
        job.keys.retain(|(_, epoch, ..)| *epoch == self.keys_epoch);
        if let Some((.., keys, reach)) = job.keys.iter().find(|(known, ..)| *known == rail.id) {
            return Lookup::Known(keys.clone(), *reach);
        }
        let (mut all, mut worst) = (Vec::with_capacity(loans.len()), Reach::Direct);
        for loan in loans {
            match rail.keys.get_mut(&loan.id) {
                Some(KeyState::Known(known, keys, reach)) if known == loan => {
                    all.push(keys[0].clone());
                    worst = worst.max(*reach);
                }
                Some(KeyState::Refused(_)) => return Lookup::Refused,
                Some(KeyState::Asked(jobs)) if jobs.last() == Some(&id) => {}
                Some(KeyState::Asked(jobs)) => jobs.push(id),
                Some(KeyState::Known(..)) | None => {
                    rail.keys.insert(loan.id, KeyState::Asked(vec![id]));
                    self.channel.push(&Message::Resolve(rail.id, *loan));
                }
            }
        }
        if all.len() < loans.len() {
            return Lookup::Pending;
        }
        let all: Arc<[Keys]> = all.into();
        job.keys.push((rail.id, self.keys_epoch, all.clone(), worst));
        Lookup::Known(all, worst)
    }

    /// Answers the peer's request. If the rail has been cut here, the peer is about to hear so.
    pub fn handle_resolved(&mut self, id: RailId, loan: Descriptor, answer: KeysAnswer) {
        if let Some(place) = self.place_of(id) {
            self.rails[place].has_lent = true;
            self.channel.push(&Message::Resolved(id, loan, answer));
        }
    }

    pub(super) fn take_keys(&mut self, id: RailId, loan: Descriptor, answer: KeysAnswer) {
        let Some(place) = self.place_of(id) else { return };
        let known = &mut self.rails[place].keys;
        let Some(KeyState::Asked(jobs)) = known.remove(&loan.id) else { return };
        self.queue.note_change();
        match answer {
            KeysAnswer::Known(keys, reach) => _ = known.insert(loan.id, KeyState::Known(loan, Arc::new([keys]), reach)),
            KeysAnswer::Refused(why) => _ = known.insert(loan.id, KeyState::Refused(why)),
            KeysAnswer::Stale => {
                // Another job's descriptor may have the same number, and be the true one.
                for job in jobs {
                    if self.jobs.get(&job).is_some_and(|job| job.loans().contains(&loan)) {
                        self.abort(job, stale());
                    }
                }
            }
        }
    }

    /// This side's loan has ended, and the peer has had its keys.
    pub fn handle_revoked(&mut self, loan: u64) {
        self.channel.push(&Message::Revoked(loan));
    }

    pub(super) fn forget_keys(&mut self, loan: u64) {
        self.keys_epoch += 1;
        for rail in &mut self.rails {
            if !matches!(rail.keys.get(&loan), Some(KeyState::Asked(_))) {
                rail.keys.remove(&loan);
            }
        }
    }

    /// Why the peer could not give keys for these loans.
    pub(super) fn refusals(&self, loans: &[Descriptor]) -> impl Iterator<Item = String> {
        self.rails.iter().filter_map(move |rail| {
            loans.iter().chain([&Descriptor::STAGING]).find_map(|loan| match rail.keys.get(&loan.id) {
                Some(KeyState::Refused(why)) => Some(why.clone()),
                _ => None,
            })
        })
    }
}
