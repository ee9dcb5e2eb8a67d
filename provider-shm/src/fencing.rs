//! The owner's side of a peer's copies: granting, revoking, and making sure that a copy under way does no more.
//!
//! A running peer ends its copy by itself. One that does not is fenced without its help:
//!
//! - A copy through a mapping: the pages that it is using are [detached](Arena::detach) from the file that it has mapped.
//! - A copy call: its vectors are emptied, and then every thread of the peer is seen stopped, and so outside the call.
//!
//! The times here decide only when to stop waiting and fence, or to report that nothing can be assured yet.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dat_core::{Error, Result};
use locks::Mutex;
use soft::{Grant, PendingAccess};

use crate::access::{Access, FETCH};
use crate::arena::Arena;
use crate::grants::Granted;
use crate::peer::Peer;
use crate::process::Activity;
use crate::segment::Segment;

/// About what the longest copy takes. Until then, a look at the peer's threads would cost more than it saves.
const COPY_TIME: Duration = Duration::from_micros(200);
/// How long a peer gets that is not known to be running, and one that is.
const WAIT_FOR_UNKNOWN: Duration = Duration::from_millis(100);
const WAIT_FOR_RUNNING: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// An adapter's memory, and the links that may have grants to it.
pub struct Owner {
    pub arena: Arc<Arena>,
    grantors: Mutex<Vec<Weak<Grantor>>>,
    /// The detaches that are under way. Nothing is granted meanwhile.
    detaching: AtomicUsize,
}

/// One link's grants. It has a lock of its own, since a detach withdraws those of every link.
pub struct Grantor {
    owner: Arc<Owner>,
    segment: Segment,
    peer: Arc<Peer>,
    granted: Mutex<Granted>,
    /// The id of the peer's copy that has been fenced, if any.
    fenced: AtomicU64,
}

impl Owner {
    pub fn new(arena: Arc<Arena>) -> Arc<Self> {
        Arc::new(Self { arena, grantors: Mutex::default(), detaching: AtomicUsize::new(0) })
    }

    pub fn add_link(self: &Arc<Self>, segment: Segment, peer: Arc<Peer>) -> Arc<Grantor> {
        let (granted, fenced) = Default::default();
        let grantor = Arc::new(Grantor { owner: self.clone(), segment, peer, granted, fenced });
        let mut grantors = self.grantors.lock();
        if grantors.len() == grantors.capacity() {
            grantors.retain(|grantor| grantor.strong_count() > 0);
            let live = grantors.len();
            grantors.reserve(live);
        }
        grantors.push(Arc::downgrade(&grantor));
        grantor
    }

    /// Other peers may be using the same pages, and a write of theirs to the old ones would be lost. So all grants are
    /// withdrawn first, to be published again when they are next used.
    fn detach(&self, stalled: &Pending) -> Result<()> {
        let pages = self.arena.pages_of(&stalled.access.range);
        let needs_pages = |other: &Pending| {
            let Range { start, end } = other.access.range;
            // A payload does not change while it may be fetched, so the old pages serve a fetch as well as the new.
            other.access.key() != FETCH && start < pages.end && pages.start < end
        };
        let grantors: Vec<_> = self.grantors.lock().iter().filter_map(Weak::upgrade).collect();
        grantors.iter().for_each(|grantor| grantor.granted.lock().withdraw_all(&grantor.segment));
        let others: Vec<_> = grantors.iter().filter_map(Grantor::pending).filter(needs_pages).collect();
        others.iter().try_for_each(|other| other.await_or_cancel().map(drop))?;
        let Pending { grantor, access, .. } = stalled;
        access.parts.iter().try_for_each(|part| {
            let (segment, peer, access) = (grantor.segment.clone(), grantor.peer.clone(), access.clone());
            self.arena.detach(&self.arena.pages_of(part), move || !is_over(&access, &segment, &peer))
        })
    }
}

fn is_over(access: &Access, segment: &Segment, peer: &Peer) -> bool {
    access.is_over(segment) || peer.process.has_exited(Instant::now())
}

impl Grantor {
    pub fn arena(&self) -> &Arena {
        &self.owner.arena
    }

    /// Publishes a grant, if `locate` finds a place for it that the peer can reach.
    pub fn grant(&self, grant: &Grant, locate: impl FnOnce() -> Option<u64>) {
        let mut granted = self.granted.lock();
        // A detach that begins after this look withdraws the grant again, once it has the lock.
        if !granted.has(grant.key)
            && self.owner.detaching.load(SeqCst) == 0
            && let Some(offset) = locate()
        {
            granted.publish(&self.segment, grant, offset);
        }
    }

    /// Withdraws a key, and returns the copy that the peer is still making under it.
    pub fn revoke(self: &Arc<Self>, key: u32) -> Option<Pending> {
        self.granted.lock().withdraw(&self.segment, key);
        self.pending().filter(|pending| pending.access.uses(key))
    }

    /// The same for all keys and payloads, once the link's close frame has been written.
    pub fn revoke_all(self: &Arc<Self>) -> Option<Pending> {
        self.granted.lock().withdraw_all(&self.segment);
        self.pending()
    }

    fn pending(self: &Arc<Self>) -> Option<Pending> {
        let access = Access::observe(&self.segment).filter(|access| access.id != self.fenced.load(Relaxed))?;
        Some(Pending { grantor: self.clone(), access, since: Instant::now() })
    }
}

/// A copy that began before its right was taken away.
pub struct Pending {
    grantor: Arc<Grantor>,
    access: Access,
    since: Instant,
}

impl Pending {
    /// Returns whether the copy may still go on through the peer's mapping.
    fn await_or_cancel(&self) -> Result<bool> {
        let Grantor { segment, peer, .. } = &*self.grantor;
        let mut is_cancelled = false;
        loop {
            let waited = self.since.elapsed();
            let activity = (waited >= COPY_TIME).then(|| peer.process.activity());
            if is_over(&self.access, segment, peer) {
                return Ok(false);
            }
            let is_overdue = match activity {
                None => false,
                Some(Activity::Stopped) => true,
                Some(Activity::Unknown) => waited >= WAIT_FOR_UNKNOWN,
                Some(Activity::Running) => waited >= WAIT_FOR_RUNNING,
            };
            if is_cancelled && !self.access.is_copy_call() {
                return Ok(true);
            } else if is_cancelled && activity == Some(Activity::Stopped) {
                return Ok(false);
            } else if is_cancelled && is_overdue {
                return Err(Error::Provider(
                    "a peer process is frozen or blocked in the middle of copying this memory; try again when it has \
                     resumed or exited"
                        .into(),
                ));
            } else if !is_cancelled && (is_overdue || self.access.is_cancelled(segment)) {
                self.access.cancel(segment);
                is_cancelled = true;
            } else {
                std::thread::sleep((waited / 4).min(LONGEST_PAUSE));
            }
        }
    }
}

impl PendingAccess for Pending {
    fn range(&self) -> Range<u64> {
        self.access.range.clone()
    }

    fn fence(&self) -> Result<()> {
        let Grantor { owner, fenced, .. } = &*self.grantor;
        if fenced.load(SeqCst) != self.access.id && self.await_or_cancel()? {
            owner.detaching.fetch_add(1, SeqCst);
            let detached = owner.detach(self);
            owner.detaching.fetch_sub(1, SeqCst);
            detached?;
        }
        // The id of a copy that ended by itself will come round again.
        if self.access.is_cancelled(&self.grantor.segment) {
            fenced.store(self.access.id, SeqCst);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::Accessor;
    use crate::peer::Peers;

    /// The owner's side of a link to a peer whose threads cannot be seen, and that peer's view of the segment.
    fn link() -> (Arc<Grantor>, Segment) {
        let ((ours, file), arena) = (Segment::create().unwrap(), Arena::new().unwrap());
        let peer =
            Peers::new(false).meet(arena.file().try_clone_to_owned().unwrap(), Default::default(), 0, None).unwrap();
        (Owner::new(arena).add_link(ours, peer), Segment::join(&file).unwrap())
    }

    #[test]
    fn a_copy_call_that_may_be_under_way_fails_each_fence_until_it_ends() {
        let ((grantor, theirs), mut accessor) = (link(), Accessor::default());
        accessor.begin_call(&theirs, 7, 4096, 100);
        assert!(grantor.revoke(8).is_none());
        let pending = grantor.revoke(7).unwrap();
        assert_eq!(pending.range(), 4096..4196);
        (0..2).for_each(|_| assert!(pending.fence().unwrap_err().to_string().contains("try again")));
        assert!(!accessor.end(&theirs));
        pending.fence().unwrap();
    }

    #[test]
    fn a_copy_through_a_mapping_is_fenced_without_its_peer() {
        let ((grantor, theirs), mut accessor) = (link(), Accessor::default());
        let memory = grantor.owner.arena.allocate(100).unwrap().unwrap();
        let address = memory.base().addr().get() as u64;
        accessor.begin(&theirs, 7, address, 100);
        grantor.revoke_all().unwrap().fence().unwrap();
        assert_eq!(grantor.arena().locator().locate(address, 100), None);
        assert!(grantor.revoke_all().is_none() && !accessor.end(&theirs));
    }
}
