//! Lending a few pages of a pool to one peer.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use dat_core::Access;
use rustc_hash::FxHashMap;

use super::Peer;
use super::core::{PeerCore, State};
use crate::session::{PageMap, PageRange};
use crate::{Batch, Descriptor, Error, ErrorKind, Loan, Result, Spin};

/// Scattered ranges that one peer can reach as if they were one, from [`Peer::lend`]. Dropping it revokes it.
#[must_use = "dropping it revokes it"]
pub struct PageLoan {
    core: Arc<PeerCore>,
    descriptor: Descriptor,
    is_back: AtomicBool,
}

impl Peer {
    /// Lends this peer some ranges of loans that the agent has, such as one request's pages of a pool. The new loan's offsets
    /// count through the ranges in their order. Making it and taking it back register nothing, and mostly wait for nothing.
    ///
    /// It has up to 65,536 ranges, which may not overlap if the peer can write them, and no right that their loans lack. Those
    /// stay in force, so the peer is trusted with them as any admitted peer is, and their bytes are still no slice. Keep their
    /// descriptors to yourself.
    pub fn lend<'a>(
        &self,
        ranges: impl IntoIterator<Item = (&'a Loan, Range<usize>)>,
        access: Access,
    ) -> Result<PageLoan> {
        let core = self.core();
        core.agent.check_process()?;
        let (mut map, mut places, mut len) = (PageMap::default(), FxHashMap::default(), 0usize);
        let mut writable = Vec::new();
        for (index, (loan, range)) in ranges.into_iter().enumerate() {
            let pool = loan.descriptor();
            let fault = if index == Batch::MAX_LOANS {
                Some("is one too many".into())
            } else if !Arc::ptr_eq(loan.agent(), &core.agent) {
                Some("lies in a loan of another agent".into())
            } else if !pool.allows(access) {
                Some("lies in a loan that lacks the right".into())
            } else {
                let is_inside = range.start <= range.end && range.end <= pool.size();
                (!is_inside).then(|| format!("lies outside the {} bytes of its loan", pool.size()))
            };
            if let Some(fault) = fault {
                return Err(Error::invalid(format_args!("range {index}, {range:?}, {fault}")));
            }
            len = len.checked_add(range.len()).ok_or_else(|| Error::invalid("the ranges are too long"))?;
            let place = *places.entry(pool.id).or_insert_with(|| {
                map.loans.push(pool);
                map.loans.len() as u32 - 1
            });
            map.ranges.push(PageRange { loan: place, offset: range.start as u64, len: range.len() as u64 });
            if access.contains(Access::REMOTE_WRITE) && !range.is_empty() {
                writable.push((loan.start() + range.start..loan.start() + range.end, index));
            }
        }
        check_apart(writable)?;
        let (descriptor, map) = (Descriptor::of_pages(&core.agent, len, access)?, Arc::new(map));
        core.agent.page_loans.lock().insert(descriptor, map.clone());
        core.state.lock().session.lend_pages(descriptor, map);
        Ok(PageLoan { core: core.clone(), descriptor, is_back: AtomicBool::new(false) })
    }
}

/// The peer cannot see that two offsets of a loan are one byte, so its batches could write that twice, in either order.
fn check_apart(mut addresses: Vec<(Range<usize>, usize)>) -> Result<()> {
    addresses.sort_unstable_by_key(|(range, index)| (range.start, *index));
    match addresses.windows(2).find(|pair| pair[1].0.start < pair[0].0.end) {
        Some([(_, one), (_, other)]) => {
            Err(Error::invalid(format_args!("ranges {one} and {other} overlap, and are lent for writing")))
        }
        _ => Ok(()),
    }
}

impl PageLoan {
    /// What its peer needs in order to use it. It is stale for any other.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Whether its peer has gone, and with it all access.
    pub fn has_lapsed(&self) -> bool {
        self.core.agent.is_inherited() || self.core.state.lock().has_finished
    }

    /// Ends it. Once this has succeeded, the peer reads or changes no byte through it, whether it is running, stopped or
    /// resumed.
    ///
    /// That takes no time once the peer's batches on it have ended, and a round trip while one is running or none has run. If the
    /// peer does not answer in 40 ms, its connections are cut, and its other batches go on when they are made again.
    ///
    /// It fails, with [`Busy`](ErrorKind::Busy), only while a peer on shm is frozen in the middle of a copy, or a GPU
    /// does not finish one. Call it again.
    pub fn revoke(&self) -> Result<()> {
        if self.try_revoke()? {
            return Ok(());
        }
        let (core, loan) = (&self.core, self.descriptor.id);
        while core.spin(&core.transfer_spinner, |state| state.session.has_pages_back(loan)) == Spin::Busy {}
        connect::block_on(core.until(|state| are_back(state, loan).map(|is_back| is_back.then_some(())).transpose()))?
    }

    /// Ends it as [`revoke`](Self::revoke) does, but never blocks. Returns whether that is final yet; until it is, call again.
    pub fn try_revoke(&self) -> Result<bool> {
        self.core.agent.check_process()?;
        if self.is_back.load(Acquire) {
            return Ok(true);
        }
        let loan = self.descriptor.id;
        let is_back = self.core.call(|state| {
            state.session.recall_pages(loan);
            are_back(state, loan)
        })?;
        self.is_back.fetch_or(is_back, Release);
        Ok(is_back)
    }
}

fn are_back(state: &State, loan: u64) -> Result<bool> {
    if !state.session.has_pages_back(loan) {
        return if state.session.has_stuck_copies() { Err(Error::stuck_copies()) } else { Ok(false) };
    }
    if state.rails.iter().any(|slot| slot.withheld.is_some()) {
        let why = "a connection to the peer cannot be closed yet, as when the peer is frozen in the middle of a copy";
        return Err(Error::new(ErrorKind::Busy, why));
    }
    Ok(true)
}

impl Drop for PageLoan {
    fn drop(&mut self) {
        if self.core.agent.is_inherited() {
            return;
        }
        self.core.agent.page_loans.lock().remove(&self.descriptor);
        if let Err(error) = self.revoke() {
            log::warn!("pages stay lent until their peer has resumed or exited: {error}");
        }
    }
}

impl fmt::Debug for PageLoan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PageLoan").field(&self.descriptor.size()).finish()
    }
}
