//! What a case works with: an open adapter, the other side, and shorthand for the usual steps.

pub(crate) mod bulk;
mod expect;
mod link;
mod memory;
pub(crate) mod network;
mod peer;
mod process;
mod stopping;

use std::any::Any;
use std::ops::Deref;

use locks::Mutex;
use udapl::{
    Abilities, Adapter, AdapterOptions, AsyncKind, Buffer, Close, DtoStatus, Error, Event, EventQueue, Limits,
    Notifier, Zone,
};

pub(crate) use expect::*;
pub(crate) use link::{Link, Psp, listen_by, shape};
pub(crate) use memory::{EVERY_RIGHT, Heap, Kind, Piece, Target, pattern, same_bytes};
pub(crate) use peer::Peer;
pub(crate) use stopping::OtherProcess;

use crate::Subject;
use crate::outcome::{Outcome, Stop};
use crate::rules::{EVD_13, OBJ_9};

pub(crate) struct Rig {
    pub subject: Subject,
    pub adapter: Adapter,
    pub zone: Zone,
    peer: Peer,
    /// What must outlast the case's own variables: the other side may still be using it.
    kept: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Rig {
    pub fn open(subject: &Subject, peer: Peer) -> Outcome<Self> {
        Self::on((subject.open)(&AdapterOptions::default())?, subject, peer)
    }

    fn on(adapter: Adapter, subject: &Subject, peer: Peer) -> Outcome<Self> {
        Ok(Self { subject: subject.clone(), zone: adapter.create_zone()?, adapter, peer, kept: Mutex::default() })
    }

    /// A rig on a second adapter, which closes when the rig is dropped.
    pub fn beside(&self, adapter: Adapter) -> Outcome<Self> {
        Self::on(adapter, &self.subject, self.peer.clone())
    }

    #[track_caller]
    pub fn open_adapter(&self, adjust: impl FnOnce(&mut AdapterOptions)) -> Outcome<Adapter> {
        let mut options = AdapterOptions::default();
        adjust(&mut options);
        Ok((self.subject.open)(&options)?)
    }

    /// Waits for the other side, checks that no overflow went unnoticed, and closes the adapter.
    pub fn finish(self, skipping: Option<String>) -> Outcome {
        self.peer.finish(skipping)?;
        if let Ok(errors) = self.adapter.async_queue() {
            while let Ok(Some(Event::Async(error))) = errors.try_next() {
                if error.kind == AsyncKind::Overflow {
                    return Err(Stop::failed(format!("unexpected: {error}")).blame(&EVD_13));
                }
            }
        }
        match self.adapter.close(Close::Abrupt) {
            Ok(()) | Err(Error::Freed(_)) => Ok(()),
            Err(error) => Err(Stop::from(error).blame(&OBJ_9)),
        }
    }

    pub fn keep<T: Clone + Send + 'static>(&self, value: T) -> T {
        self.kept.lock().push(Box::new(value.clone()));
        value
    }

    pub fn limits(&self) -> Limits {
        self.adapter.attributes().limits
    }

    pub fn can(&self, ability: Abilities) -> bool {
        self.adapter.attributes().abilities.contains(ability)
    }

    /// Both sides call it once the receives are posted, and before the sends. It orders them if the provider needs that.
    #[track_caller]
    pub fn await_receives(&self) -> Outcome {
        if self.can(Abilities::WAITING_SENDS) { Ok(()) } else { self.meet() }
    }

    /// Whether the device is Linux's software one, which has faults that no provider can mend.
    pub fn is_soft_roce(&self) -> bool {
        // A card profile changes the vendor.
        let description = format!("/sys/class/infiniband/{}/node_desc", self.adapter.attributes().device);
        std::fs::read_to_string(description).is_ok_and(|description| description.trim() == "rxe")
    }

    /// Checks that the next completion failed for this local cause.
    #[track_caller]
    pub fn fails_locally(&self, queue: &EventQueue, cookie: u64, cause: DtoStatus) -> Outcome {
        let done = completion(queue)?;
        // Soft-RoCE reports most local causes as this one.
        let is_vague = self.is_soft_roce() && done.result == Err(DtoStatus::LocalEndpoint);
        check_eq!((done.cookie, if is_vague { Err(cause) } else { done.result }), (cookie, Err(cause)));
        Ok(())
    }

    #[track_caller]
    pub fn queue(&self, capacity: u32) -> Outcome<EventQueue> {
        Ok(self.adapter.create_queue(capacity)?)
    }

    /// A new notifier, with `queue` attached.
    #[track_caller]
    pub fn notifier_on(&self, queue: &EventQueue) -> Outcome<Notifier> {
        let notifier = self.adapter.create_notifier()?;
        queue.set_notifier(Some(&notifier))?;
        Ok(notifier)
    }

    /// A buffer of zeros.
    #[track_caller]
    pub fn buffer(&self, len: usize) -> Outcome<Buffer> {
        Ok(self.zone.buffer(len)?)
    }

    /// A buffer that holds `pattern(seed, len)`.
    #[track_caller]
    pub fn message(&self, seed: u64, len: usize) -> Outcome<Buffer> {
        Ok(self.zone.buffer_from(&pattern(seed, len))?)
    }
}

impl Deref for Rig {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peer
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // This ends all access to the heap memory in `kept`. It fails only if the adapter is closed already.
        let _ = self.adapter.close(Close::Abrupt);
    }
}
