//! Loans of a few pages to one peer, which need no registration.
//!
//! Such a loan is a map of ranges of ordinary loans, whose keys it uses. The borrower holds the map from an `Offer` until its
//! `Release`, and sends that as soon as its jobs have stopped using the pages. So the owner can mostly take them back with no
//! message. Otherwise it recalls them, and if no release comes it cuts the rails that have had keys. Keys are for one rail, and
//! those of a later rail follow the `Recall` in the stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::keys::stale;
use super::message::Message;
use super::rails::RailState;
use super::{Action, JobId, Session};
use crate::Descriptor;
use crate::batch::layout::{Layout, Run};

/// How long an owner waits for a release before it cuts rails.
const RECALL_TIME: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageRange {
    /// A place in the map's list.
    pub loan: u32,
    pub offset: u64,
    pub len: u64,
}

/// The ranges that make up a loan of pages, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageMap {
    pub loans: Vec<Descriptor>,
    pub ranges: Vec<PageRange>,
}

impl PageMap {
    /// Where each range ends in the loan of pages, if the map fits that and its own loans.
    fn ends(&self, descriptor: &Descriptor) -> Option<Vec<usize>> {
        let mut end = 0usize;
        let add = |range: &PageRange| {
            let loan = self.loans.get(range.loan as usize).filter(|loan| !loan.is_pages())?;
            range.offset.checked_add(range.len).filter(|range_end| *range_end <= loan.size() as u64)?;
            end = end.checked_add(range.len as usize)?;
            Some(end)
        };
        let ends = self.ranges.iter().map(add).collect::<Option<_>>()?;
        (end == descriptor.size()).then_some(ends)
    }
}

struct Lent {
    descriptor: Descriptor,
    map: Arc<PageMap>,
    /// Whether the peer has an offer that it has not released.
    is_held: bool,
    is_recalled: bool,
}

#[derive(Default)]
struct Borrowed {
    /// Absent until the offer has come.
    offer: Option<Offer>,
    is_recalled: bool,
    jobs: Vec<JobId>,
}

pub(crate) struct Offer {
    descriptor: Descriptor,
    map: Arc<PageMap>,
    ends: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Pages {
    lent: FxHashMap<u64, Lent>,
    /// The recalled loans, with the times at which their rails are to be cut.
    recalls: VecDeque<(Instant, u64)>,
    borrowed: FxHashMap<u64, Borrowed>,
}

impl Offer {
    /// Gives none unless the map fits the descriptor.
    pub fn new(descriptor: Descriptor, map: Arc<PageMap>) -> Option<Self> {
        Some(Self { descriptor, ends: map.ends(&descriptor)?, map })
    }

    /// Gives a layout of ordinary loans. `offers` has one for each loan of pages that is to be replaced by those behind it.
    pub fn translate_layout(layout: &Layout, offers: &[Option<&Self>]) -> Layout {
        let (mut loans, mut known) = (Vec::new(), FxHashMap::default());
        let mut place_of = |loan: &Descriptor| {
            *known.entry(*loan).or_insert_with(|| {
                loans.push(*loan);
                loans.len() as u32 - 1
            })
        };
        let mut places = Vec::<Vec<u32>>::new();
        for (loan, offer) in layout.loans.iter().zip(offers) {
            let behind = offer.map_or(std::slice::from_ref(loan), |offer| &offer.map.loans);
            places.push(behind.iter().map(&mut place_of).collect());
        }
        let mut runs = Vec::with_capacity(layout.runs.len());
        for run in &layout.runs {
            let places = &places[run.loan as usize];
            match offers[run.loan as usize] {
                Some(offer) => offer.translate(run, places, &mut runs),
                None => runs.push(Run { loan: places[0], ..*run }),
            }
        }
        Layout { runs, loans, is_write: layout.is_write, bytes: layout.bytes }
    }

    /// Adds the runs that stand for one of a loan of pages. `places` has those of the map's loans in the new layout.
    fn translate(&self, run: &Run, places: &[u32], runs: &mut Vec<Run>) {
        let mut first = 0;
        while first < run.count {
            let mut span = run.part(first, 1);
            let mut index = self.ends.partition_point(|end| *end <= span.remote);
            let moved = |span: Run, index: usize| {
                let range = &self.map.ranges[index];
                let remote = range.offset as usize + span.remote - (self.ends[index] - range.len as usize);
                Run { loan: places[range.loan as usize], remote, ..span }
            };
            if let Some(room) = self.ends[index].checked_sub(span.remote + span.len) {
                let more = room.checked_div(run.remote_stride).unwrap_or(usize::MAX).min(run.count - first - 1);
                runs.push(moved(run.part(first, 1 + more), index));
                first += 1 + more;
                continue;
            }
            while span.len > 0 {
                let len = span.len.min(self.ends[index] - span.remote);
                runs.extend((len > 0).then(|| moved(Run { len, ..span }, index)));
                span = Run { local: span.local + len, remote: span.remote + len, len: span.len - len, ..span };
                index += 1;
            }
            first += 1;
        }
    }
}

/// The owner's side.
impl Session {
    pub fn lend_pages(&mut self, descriptor: Descriptor, map: Arc<PageMap>) {
        self.channel.push_lazily(&Message::Offer(descriptor, map.clone()));
        self.pages.lent.insert(descriptor.id, Lent { descriptor, map, is_held: true, is_recalled: false });
    }

    pub(super) fn take_open(&mut self, loan: u64) {
        match self.pages.lent.get_mut(&loan) {
            // The offer is on its way.
            Some(lent) if lent.is_held => self.channel.flush(),
            Some(lent) => {
                lent.is_held = true;
                self.channel.push(&Message::Offer(lent.descriptor, lent.map.clone()));
            }
            None => _ = self.channel.push(&Message::Recall(loan)),
        }
    }

    pub(super) fn take_release(&mut self, loan: u64) {
        let Some(lent) = self.pages.lent.get_mut(&loan) else { return };
        lent.is_held = false;
        if lent.is_recalled {
            self.pages.lent.remove(&loan);
            self.actions.push(Action::Released);
        }
    }

    /// Ends a loan of pages. [`has_pages_back`](Self::has_pages_back) says when that is final.
    pub fn recall_pages(&mut self, loan: u64) {
        let Some(lent) = self.pages.lent.get_mut(&loan).filter(|lent| !lent.is_recalled) else { return };
        if !lent.is_held {
            self.pages.lent.remove(&loan);
            return;
        }
        lent.is_recalled = true;
        self.channel.push(&Message::Recall(loan));
        self.pages.recalls.push_back((self.now + RECALL_TIME, loan));
        self.check_by(self.now + RECALL_TIME);
        if self.rails.iter().all(|rail| !rail.has_lent) {
            self.pages.lent.remove(&loan);
        }
    }

    /// A release can follow the cut of a rail whose writes may land until it has closed.
    pub fn has_pages_back(&self, loan: u64) -> bool {
        let is_closing = self.rails.iter().any(|rail| rail.has_lent && rail.state == RailState::Closing);
        !is_closing && (self.is_over() || !self.pages.lent.contains_key(&loan))
    }

    pub(super) fn check_recalls(&mut self) {
        while let Some(&(at, loan)) = self.pages.recalls.front() {
            if self.pages.lent.contains_key(&loan) && !self.is_due(at) {
                return;
            }
            self.pages.recalls.pop_front();
            if self.pages.lent.remove(&loan).is_some() {
                let rails: Vec<_> = self.rails.iter().filter(|rail| rail.has_lent).map(|rail| rail.id).collect();
                rails.into_iter().for_each(|id| self.cut(id, "this side cut it to take pages back"));
                self.actions.push(Action::Released);
            }
        }
    }
}

/// The borrower's side.
impl Session {
    pub(super) fn borrow_pages(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.borrowed = job.loans().iter().filter(|loan| loan.is_pages()).map(|loan| loan.id).collect();
        for loan in &job.borrowed {
            let borrowed = self.pages.borrowed.entry(*loan).or_insert_with(|| {
                self.channel.push(&Message::Open(*loan));
                Borrowed::default()
            });
            borrowed.jobs.push(id);
        }
        self.translate(id);
    }

    /// Gives a job a layout of ordinary loans, once all its offers have come.
    fn translate(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.awaits_pages && job.can_post()) else { return };
        let Some(layout) = &job.layout else { return };
        let mut offers = Vec::new();
        for loan in &layout.loans {
            offers.push(match self.pages.borrowed.get(&loan.id).filter(|_| loan.is_pages()) {
                None => None,
                Some(Borrowed { offer: None, .. }) => return,
                Some(Borrowed { offer: Some(offer), is_recalled: false, .. }) if offer.descriptor == *loan => {
                    Some(offer)
                }
                Some(_) => return self.abort(id, stale()),
            });
        }
        job.set_layout(Arc::new(Offer::translate_layout(layout, &offers)));
        self.queue.note_change();
    }

    pub(super) fn take_offer(&mut self, descriptor: Descriptor, map: Arc<PageMap>) {
        let Some(offer) = Offer::new(descriptor, map) else {
            return self.broke_protocol("its pages do not make up its loan");
        };
        let borrowed = self.pages.borrowed.entry(descriptor.id).or_default();
        borrowed.offer = Some(offer);
        borrowed.jobs.clone().into_iter().for_each(|id| self.translate(id));
    }

    pub(super) fn take_recall(&mut self, loan: u64) {
        let Some(borrowed) = self.pages.borrowed.get_mut(&loan) else { return };
        borrowed.is_recalled = true;
        borrowed.jobs.clone().into_iter().for_each(|id| self.abort(id, stale()));
        self.release_if_unused(loan);
    }

    /// The job posts nothing more, and has nothing in flight.
    pub(super) fn return_pages(&mut self, id: JobId, loans: &[u64]) {
        for loan in loans {
            self.pages.borrowed.entry(*loan).and_modify(|borrowed| borrowed.jobs.retain(|job| *job != id));
            self.release_if_unused(*loan);
        }
    }

    /// An `Open` that has no answer yet keeps its entry, so that each offer has one release.
    fn release_if_unused(&mut self, loan: u64) {
        let Some(borrowed) = self.pages.borrowed.get(&loan).filter(|borrowed| borrowed.jobs.is_empty()) else { return };
        if borrowed.offer.is_some() {
            self.channel.push(&Message::Release(loan));
        }
        if borrowed.offer.is_some() || borrowed.is_recalled {
            self.pages.borrowed.remove(&loan);
        }
    }
}
