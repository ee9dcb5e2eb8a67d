//! The coordinator's hold on two workers, which serve schedule after schedule until one is killed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};

use super::board::{Board, Side};
use super::counts::Counts;
use super::plan::SIDES;
use super::shared::Shared;
use super::signals::signal;
use crate::Subject;
use crate::harness::{Worker, time_limit};
use crate::outcome::Outcome;

pub(super) struct Pair {
    board: Arc<Shared<Board>>,
    environments: [Vec<(String, String)>; 2],
    /// Each with the thread that watches it.
    workers: [Option<(Worker, JoinHandle<()>)>; 2],
}

/// Tells the board when a worker stops or dies, and leaves it unreaped.
fn watch(board: &Board, me: usize, pid: Pid) {
    let (side, peer) = (&board.sides[me], &board.sides[1 - me]);
    loop {
        match waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT) {
            Err(rustix::io::Errno::INTR) => {}
            Ok(Some(status)) if status.stopped() => {
                // This takes the report, which would otherwise be given again.
                let _ = waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
                // A shell's job control stops workers too.
                side.stopped.set(side.stopping.get());
                peer.wakeup.notify();
            }
            _ => break,
        }
    }
    side.dead.set(true);
    peer.wakeup.notify();
    board.coordinator.notify();
}

impl Pair {
    pub fn new(subject: &Subject, on_ring: usize) -> Outcome<Self> {
        let mut environments = [(); 2].map(|()| subject.environment.clone());
        environments[..on_ring].iter_mut().for_each(|own| own.push(("UDAPL_SHM_COPY".into(), "ring".into())));
        Ok(Self { board: Arc::new(Shared::new()?), environments, workers: [None, None] })
    }

    fn start(&mut self, me: usize) -> Outcome {
        let side = &self.board.sides[me];
        side.qualifier.store(0, SeqCst);
        side.killed.set(false);
        side.dead.set(false);
        let worker = Worker::start(&format!("side-{me}:0"), &self.environments[me], self.board.file()?)?;
        let (board, pid) = (self.board.clone(), worker.pid());
        side.pid.store(pid.as_raw_nonzero().get(), SeqCst);
        self.workers[me] = Some((worker, std::thread::Builder::new().spawn(move || watch(&board, me, pid))?));
        Ok(())
    }

    /// Returns how the worker ended.
    fn end(&mut self, me: usize) -> Option<String> {
        let (mut worker, watcher) = self.workers[me].take()?;
        // Neither can fail: the worker has not been reaped, and the thread does not panic.
        let _ = signal(&self.board.sides[me], Signal::KILL);
        let _ = watcher.join();
        Some(worker.fate())
    }

    /// After a failure the pair must be dropped.
    pub fn run(&mut self, seed: u64, total: &Counts) -> Result<(), String> {
        for me in 0..2 {
            if self.board.sides[me].killed.get() {
                self.end(me);
            }
            if self.workers[me].is_none() {
                self.start(me).map_err(|stop| format!("a worker did not start: {stop}"))?;
            }
        }
        self.await_both(|side| side.qualifier.load(SeqCst) != 0)?;
        self.board.start(seed);
        let outcome = self.await_both(|side| side.finished.get() || side.killed.get());
        self.board.counts.move_to(total);
        outcome
    }

    fn await_both(&mut self, done: impl Fn(&Side) -> bool) -> Result<(), String> {
        let board = self.board.clone();
        let crashed = |side: &Side| side.dead.get() && !side.killed.get();
        let failed = || board.sides.iter().any(|side| crashed(side) || side.complaint.get().is_some());
        let steps = || board.sides.each_ref().map(|side| side.step.load(SeqCst));
        let in_time = board.coordinator.watch(|| failed() || board.sides.iter().all(&done), steps);
        if in_time && !failed() {
            return Ok(());
        }
        let mut lines = Vec::new();
        if !in_time {
            lines.push(format!("a hang: neither side took a step for {:?}", time_limit()));
        }
        let places = board.sides.iter().zip(SIDES).map(|(side, name)| {
            let place = side.step.load(SeqCst).checked_sub(1).map_or("connecting".into(), |at| format!("at step {at}"));
            let states = [(&side.stopped, ", stopped"), (&side.killed, ", killed"), (&side.finished, ", finished")];
            let states: String = states.iter().filter(|(flag, _)| flag.get()).map(|(_, state)| *state).collect();
            format!("{name} is {place}{states}; by link: {:?}", side.links)
        });
        let places: Vec<_> = places.collect();
        for (me, side) in board.sides.iter().enumerate() {
            lines.extend(side.complaint.get().map(|what| format!("{}: {what}", SIDES[me])));
            if crashed(side) {
                lines.extend(self.end(me).map(|fate| format!("{} ended by itself: {fate}", SIDES[me])));
            }
        }
        Err([lines, places].concat().join("\n  "))
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        (0..2).for_each(|me| drop(self.end(me)));
    }
}
