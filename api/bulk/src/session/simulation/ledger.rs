//! The simulated programs' memory, and every promise that is made about it.
//!
//! Each side lends a pool of cells, and a job reads or writes the first cells of one slot of the other's. A write stores its job's
//! number.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::world::{MS, World};
use crate::batch::layout::{Layout, Run, Stretch};
use crate::session::{JobId, Load, Notice, PageMap, PageRange, Piece, Reach, Request, Session};
use crate::{Descriptor, ErrorKind, Result};

pub const POOL: u64 = 1;
pub const CELL: usize = 32 << 10;
pub const SLOT: usize = 2048;
pub const SLOTS: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    pub side: usize,
    pub slot: usize,
    pub cells: usize,
    pub is_write: bool,
    pub notifies: bool,
    pub timeout: Option<Duration>,
    /// Whether it goes through a loan of its pages alone.
    pub is_paged: bool,
}

pub struct Record {
    pub order: Order,
    /// When it was to stop.
    pub stop_at: Option<Instant>,
    pub outcome: Option<(Result<()>, Instant)>,
    /// The cells that have been read or written for it.
    moved: Vec<bool>,
    arrivals: usize,
    /// Whether the owner has recalled its pages, and has been told that they are back.
    pub is_recalled: bool,
    is_taken_back: bool,
    /// Whether the doubt of its failure has ended.
    is_settled: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// By number.
    pub jobs: Vec<Record>,
    cells: [Vec<u32>; 2],
    /// How many numbered notifications each side has sent with no job, and how many it has had.
    pub sent: [u32; 2],
    received: [u32; 2],
    /// When each side was last stopped or resumed.
    paused_at: [Option<Instant>; 2],
    /// For each job, the first job that was started after its outcome.
    successors: Vec<usize>,
}

fn page_loan(job: usize) -> u64 {
    POOL + 1 + job as u64
}

/// A job's number, and each cell of one of its pieces, by its place in the job and in the pool.
pub type Cells = (usize, Vec<(usize, usize)>);

pub fn cells_of(id: JobId, layout: &Layout, stretch: &Stretch) -> Cells {
    let mut cells = Vec::new();
    let Ok(()) = layout.visit(stretch, CELL, |part| {
        cells.push((part.local / CELL, part.remote / CELL));
        Ok::<_, Infallible>(())
    });
    (id as usize, cells)
}

pub fn cells_in(piece: &Piece) -> Option<Cells> {
    let Load::Job { id, layout, stretch, .. } = &piece.load else { return None };
    Some(cells_of(*id, layout, stretch))
}

impl Ledger {
    pub fn note_pause(&mut self, side: usize, now: Instant) {
        self.paused_at[side] = Some(now);
    }

    /// A request, or the owner's own copy for one, reaches the owner's memory.
    pub fn serve(&mut self, owner: usize, (id, cells): Cells) {
        let (job, memory) = (&mut self.jobs[id], &mut self.cells[owner]);
        assert!(!job.is_taken_back, "job {id} reached pages that had been taken back");
        memory.resize(SLOTS * SLOT, 0);
        assert!(cells.iter().all(|(local, remote)| *remote == job.order.slot * SLOT + local));
        if !job.order.is_write {
            return;
        }
        let may_land = job.outcome.as_ref().is_none_or(|(it, _)| it.as_ref().is_err_and(|error| error.is_in_doubt()));
        assert!(may_land && !job.is_settled, "a write of job {id} landed after its end");
        for (local, remote) in cells {
            assert!(memory[remote] as usize <= id + 1, "a write of job {id} landed over a later one");
            memory[remote] = id as u32 + 1;
            job.moved[local] = true;
        }
    }

    /// A response, or a copy, reaches the memory of its job.
    pub fn touch(&mut self, (id, cells): Cells) {
        let job = &mut self.jobs[id];
        assert!(job.outcome.is_none(), "the memory of job {id} was used after its end");
        cells.into_iter().for_each(|(local, _)| job.moved[local] |= !job.order.is_write);
    }

    /// Takes a side's outcomes and notifications.
    pub fn observe(&mut self, side: usize, session: &mut Session, now: Instant) {
        while let Some(notification) = session.take_notification() {
            let number = u32::from_le_bytes(notification[1..5].try_into().unwrap());
            if notification[0] == b's' {
                assert_eq!(number, self.received[side], "a notification is out of order");
                self.received[side] += 1;
                continue;
            }
            let job = &mut self.jobs[number as usize];
            job.arrivals += 1;
            assert!(job.arrivals == 1 && job.moved.iter().all(|it| *it), "job {number} notified twice, or too soon");
        }
        while let Some((id, outcome)) = session.outcomes.pop_front() {
            self.conclude(id as usize, outcome, now);
        }
        let owed = self.jobs.iter_mut().enumerate().filter(|(_, job)| job.is_recalled && job.order.side != side);
        owed.for_each(|(id, job)| job.is_taken_back |= session.has_pages_back(page_loan(id)));
    }

    fn conclude(&mut self, id: usize, outcome: Result<()>, now: Instant) {
        self.successors[id] = self.jobs.len();
        let job = &mut self.jobs[id];
        let (side, notifies) = (job.order.side, job.order.notifies);
        if let Some(stop_at) = job.stop_at {
            let from = self.paused_at[side].map_or(stop_at, |at| at.max(stop_at));
            assert!(now <= from + 100 * MS, "job {id} ended {:?} late", now - from);
        }
        match &outcome {
            Ok(()) => assert!(job.moved.iter().all(|it| *it) && job.arrivals == usize::from(notifies), "job {id}"),
            Err(error) if error.kind() == ErrorKind::PeerLost => {}
            Err(error) => assert!(job.stop_at.is_some_and(|at| at <= now) || job.is_recalled, "job {id}: {error}"),
        }
        let settles = outcome.is_ok() && notifies;
        assert!(job.outcome.replace((outcome, now)).is_none());
        let earlier = self.jobs.iter_mut().zip(&self.successors).filter(|(_, successor)| **successor <= id);
        earlier.filter(|(job, _)| job.order.side == side).for_each(|(job, _)| job.is_settled |= settles);
    }

    pub fn is_free(&self, side: usize, slot: usize) -> bool {
        self.jobs.iter().all(|job| (job.order.side, job.order.slot) != (side, slot) || job.outcome.is_some())
    }

    pub fn is_quiet(&self) -> bool {
        let has_ended = |job: &Record| job.outcome.is_some() && job.is_taken_back == job.is_recalled;
        self.jobs.iter().all(has_ended) && self.sent == [self.received[1], self.received[0]]
    }

    /// Checks what can be known only when nothing is on its way.
    pub fn check_end(&self) {
        for (id, job) in self.jobs.iter().enumerate() {
            let has_failed = job.outcome.as_ref().is_some_and(|(it, _)| it.as_ref().is_err_and(|it| !it.is_in_doubt()));
            assert!(!has_failed || job.arrivals == 0, "job {id} failed, and still notified");
        }
    }
}

impl World {
    /// Starts a job, and returns its number.
    pub fn start(&mut self, order: Order) -> usize {
        let (id, len, start) = (self.ledger.jobs.len(), order.cells * CELL, order.slot * SLOT * CELL);
        let pool = Descriptor::simulated(POOL, SLOTS * SLOT * CELL, false);
        let (mut loan, mut remote) = (pool, start);
        if order.is_paged {
            (loan, remote) = (Descriptor::simulated(page_loan(id), len, true), 0);
            let page = |at: usize| PageRange { loan: 0, offset: (start + at) as u64, len: CELL as u64 };
            let map = PageMap { loans: vec![pool], ranges: (0..len).step_by(CELL).map(page).collect() };
            self.session(1 - order.side).lend_pages(loan, map.into());
        }
        let run = Run { memory: 0, loan: 0, local: 0, remote, len, count: 1, local_stride: 0, remote_stride: 0 };
        let layout = Layout { runs: vec![run], loans: vec![loan], is_write: order.is_write, bytes: len as u64 };
        let text = [&b"j"[..], &(id as u32).to_le_bytes()].concat();
        let notice = order.notifies.then(|| Notice { bytes: text.into(), is_confirmed: true });
        let deadline = order.timeout.map(|timeout| self.now + timeout);
        self.ledger.jobs.push(Record {
            order,
            stop_at: deadline,
            outcome: None,
            moved: vec![false; order.cells],
            arrivals: 0,
            is_recalled: false,
            is_taken_back: false,
            is_settled: false,
        });
        self.ledger.successors.push(usize::MAX);
        self.session(order.side)
            .submit(id as JobId, Request { layout: Some(Arc::new(layout)), notice, deadline, awaits_events: false })
            .unwrap();
        let staged_paths = (0..self.links.len()).filter(|path| self.links[*path].reach[order.side] == Reach::Staged);
        for path in staged_paths.collect::<Vec<_>>() {
            self.session(order.side).stage_on(id as JobId, path);
        }
        self.drive(order.side);
        id
    }

    /// Runs a job to its success, and returns how long that took.
    pub fn time(&mut self, order: Order) -> Duration {
        let (start, id) = (self.now, self.start(order));
        self.finish(id) - start
    }

    /// Returns when a job succeeded.
    pub fn finish(&mut self, id: usize) -> Instant {
        assert!(self.run_until(100_000 * MS, |world| world.ledger.jobs[id].outcome.is_some()));
        let (outcome, at) = self.ledger.jobs[id].outcome.clone().unwrap();
        outcome.map(|()| at).unwrap()
    }

    pub fn cancel(&mut self, id: usize) {
        let job = &mut self.ledger.jobs[id];
        job.stop_at = Some(job.stop_at.map_or(self.now, |at| at.min(self.now)));
        let side = job.order.side;
        self.session(side).cancel(id as JobId);
    }

    pub fn recall(&mut self, id: usize) {
        self.ledger.jobs[id].is_recalled = true;
        self.session(1 - self.ledger.jobs[id].order.side).recall_pages(page_loan(id));
    }

    pub fn send_numbered(&mut self, side: usize, padding: usize) {
        let text = [&b"s"[..], &self.ledger.sent[side].to_le_bytes(), &vec![0; padding]].concat();
        self.ledger.sent[side] += 1;
        self.session(side).send(&text).unwrap();
    }
}
