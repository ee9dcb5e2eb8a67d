//! Seeded schedules of batches that are cancelled, time out or lose their loan, with stopped peers and cut rails.
//!
//! As soon as a side has been told that a memory is final, it fills that with a poison value. At the end of the round,
//! and again before the memory's next use, every byte must still have that value. The active side stops the passive one.

use std::time::{Duration, Instant};

use udapl::Access;
use udapl::bulk::{self, Batch, Descriptor, ErrorKind, Loan, Memory, PageLoan, Span};

use crate::Subject;
use crate::harness::{Line, Worker, time_limit};
use crate::outcome::Outcome;
use crate::rig::bulk::{PATHS, await_paths};
use crate::rig::{OtherProcess, Peer, Rig, same_bytes};

const POISON: u8 = 0xff;
const BYSTANDER_LEN: usize = 64 << 10;
const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);
/// So many aborts have done everything that is counted, unless the test itself is broken.
const LONG_RUN: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Abort {
    Cancel,
    Timeout,
    TakeBack,
}

#[derive(Debug)]
struct Round {
    abort: Abort,
    is_active_initiator: bool,
    is_write: bool,
    /// For the initiator and the owner: 0 for the heap, and 1 for the library's memory.
    kinds: [usize; 2],
    page: usize,
    /// How often the batch goes over its memory. Once, it may well finish first.
    passes: usize,
    /// Whether the keys are known, and the path has been used, before the batch starts.
    is_warm: bool,
    delay: Duration,
    stops: bool,
    cuts: Option<usize>,
    /// Whether the batch is on a loan of pages, which lies in a loan that stays.
    is_paged: bool,
    /// The value of every byte that the batch moves.
    data: u8,
}

impl Round {
    fn new(seed: u64, slowness: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (abort, stops) = ([Abort::Cancel, Abort::Timeout, Abort::TakeBack][random.usize(..3)], random.u8(..8) == 0);
        Self {
            abort,
            // Whoever aborts must be running.
            is_active_initiator: if stops { abort != Abort::TakeBack } else { random.bool() },
            is_write: random.bool(),
            kinds: [random.usize(..2), random.usize(..2)],
            page: [4 << 10, 32 << 10, 512 << 10][random.usize(..3)],
            passes: if abort != Abort::TakeBack && random.u8(..8) == 0 { 1 } else { 64 },
            is_warm: random.u8(..5) > 0,
            delay: Duration::from_micros(random.u64(..1500)) * slowness,
            stops,
            cuts: (random.u8(..10) == 0).then(|| random.usize(..PATHS)),
            data: random.u8(1..POISON),
            is_paged: random.u8(..3) == 0,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counts {
    rounds: u64,
    aborts: u64,
    with_stopped_peer: u64,
    with_cut_rail: u64,
    in_doubt: u64,
    finished_first: u64,
}

struct Side<'a> {
    rig: &'a Rig,
    other: OtherProcess,
    peer: bulk::Peer,
    /// Each kind of memory, with the value that every byte of it must have between rounds.
    memories: [(Memory, u8); 2],
    bystander: Batch,
    _bystander_loan: Loan,
    counts: Counts,
}

fn holds(memory: &Memory, value: u8) -> Outcome {
    let mut seen = vec![0; memory.size()];
    memory.copy_to(0, &mut seen)?;
    same_bytes(&seen, &vec![value; seen.len()])
}

fn spin(delay: Duration) {
    let start = Instant::now();
    while start.elapsed() < delay {
        std::thread::yield_now();
    }
}

fn next_notification(peer: &bulk::Peer) -> Outcome<Vec<u8>> {
    let Some(notification) = peer.notification().wait()? else { fail!("the other side has closed") };
    Ok(notification)
}

impl<'a> Side<'a> {
    fn new(rig: &'a Rig) -> Outcome<Self> {
        let (other, agent) = (rig.other_process()?, rig.agent()?);
        let peer = if rig.is_active() {
            agent.connect(rig.hear::<String>()?).wait()?
        } else {
            let listener = agent.listen("127.0.0.1:0").wait()?;
            rig.tell(listener.local_addr());
            listener.accept().wait()?
        };
        await_paths(&peer)?;
        let loan = agent.register(vec![0; BYSTANDER_LEN]).lend(.., BOTH)?;
        peer.notify(&loan.descriptor().to_bytes()).wait()?;
        let (source, theirs) =
            (agent.register(vec![1; BYSTANDER_LEN]), Descriptor::from_bytes(&next_notification(&peer)?)?);
        let bystander = Batch::write(&source, &theirs, [Span { local: 0, remote: 0, len: BYSTANDER_LEN }])?;
        let len = if rig.is_soft_roce() { 512 << 10 } else { 1 << 20 };
        let memories = [(agent.register(vec![0; len]), 0), (agent.allocate(len)?, 0)];
        let bystander = bystander.notify(b"bystander").timeout(time_limit());
        Ok(Self { rig, other, peer, memories, bystander, _bystander_loan: loan, counts: Counts::default() })
    }

    fn play(&mut self, round: &Round) -> Outcome {
        let is_initiator = round.is_active_initiator == self.rig.is_active();
        let (memory, left) = self.memories[round.kinds[usize::from(!is_initiator)]].clone();
        holds(&memory, left)?;
        let is_source = is_initiator == round.is_write;
        memory.slice_mut(..)?.fill(if is_source { round.data } else { 0 });
        let (is_aborted, is_in_doubt) =
            if is_initiator { self.initiate(round, &memory) } else { self.lend(round, &memory) }?;
        holds(&memory, POISON)?;
        self.memories[round.kinds[usize::from(!is_initiator)]].1 = POISON;
        let counts = &mut self.counts;
        counts.rounds += 1;
        counts.aborts += u64::from(is_aborted);
        counts.finished_first += u64::from(!is_aborted);
        counts.with_stopped_peer += u64::from(is_aborted && round.stops);
        counts.with_cut_rail += u64::from(is_aborted && round.cuts.is_some());
        counts.in_doubt += u64::from(is_in_doubt);
        Ok(())
    }

    /// What the side that aborts does first. The other is stopped for as long as the result lives.
    fn disturb(&self, round: &Round) -> Outcome<Option<impl Sized + use<>>> {
        spin(round.delay);
        round.cuts.inspect(|path| self.peer.cut(*path));
        round.stops.then(|| self.other.stop()).transpose()
    }

    /// Returns whether the batch was aborted, and whether that was in doubt.
    fn initiate(&self, round: &Round, memory: &Memory) -> Outcome<(bool, bool)> {
        let (descriptor, len) = (Descriptor::from_bytes(&next_notification(&self.peer)?)?, round.page);
        let pages =
            (0..memory.size()).step_by(len).map(|local| Span { local, remote: memory.size() - len - local, len });
        let prepare = |count| if round.is_write { Batch::write } else { Batch::read }(memory, &descriptor, pages.clone().take(count));
        if round.is_warm {
            self.peer.run(&prepare(2)?).wait()?;
        }
        let timeout = if round.abort == Abort::Timeout { round.delay * 2 } else { time_limit() };
        let batch = prepare(usize::MAX)?.repeated(round.passes).timeout(timeout);
        let batch = if round.abort == Abort::TakeBack { batch } else { batch.notify(b"batch") };
        let (mut transfer, bystander, mut stopped) = (self.peer.run(&batch), self.peer.run(&self.bystander), None);
        let outcome = if round.abort == Abort::TakeBack {
            self.rig.tell("started");
            loop {
                match transfer.wait() {
                    Ok(()) => transfer = self.peer.run(&batch),
                    failed => break failed,
                }
            }
        } else {
            stopped = self.disturb(round)?;
            (round.abort == Abort::Cancel).then(|| transfer.cancel());
            transfer.wait()
        };
        let mut ours = memory.slice_mut(..)?;
        let is_right = |byte: &u8| *byte == round.data || *byte == 0 && outcome.is_err();
        check!(
            ours.iter().fold(true, |are_right, byte| are_right & is_right(byte)),
            "{outcome:?} left a wrong byte here"
        );
        ours.fill(POISON);
        drop((ours, stopped));

        let expected = [ErrorKind::Cancelled, ErrorKind::TimedOut, ErrorKind::Stale][round.abort as usize];
        check!(outcome.as_ref().err().is_none_or(|error| error.kind() == expected), "the batch gave {outcome:?}");
        let is_in_doubt = outcome.as_ref().is_err_and(bulk::Error::is_in_doubt);
        if is_in_doubt {
            self.peer.notify(b"no doubt").wait()?;
        }
        [outcome.is_err(), is_in_doubt].into_iter().for_each(|flag| self.rig.tell(flag));
        bystander.wait()?;
        self.rig.meet()?;
        // Whatever was still on its way comes before this.
        self.peer.run(&self.bystander.clone().notify(b"end")).wait()?;
        Ok((outcome.is_err(), is_in_doubt))
    }

    fn lend(&self, round: &Round, memory: &Memory) -> Outcome<(bool, bool)> {
        let loan = memory.lend(.., BOTH)?;
        let (len, half) = (memory.size(), memory.size() / 2);
        let pages = round.is_paged.then(|| self.peer.lend([(&loan, half..len), (&loan, 0..half)], BOTH)).transpose()?;
        self.peer.notify(&pages.as_ref().map_or(loan.descriptor(), PageLoan::descriptor).to_bytes()).wait()?;
        if round.abort == Abort::TakeBack {
            check_eq!(self.rig.hear::<String>()?, "started");
            let _stopped = self.disturb(round)?;
            match &pages {
                Some(pages) => pages.revoke().and_then(|()| memory.copy_from(0, &vec![POISON; len]))?,
                None => loan.take_back()?.fill(POISON),
            }
        }
        let (is_aborted, is_in_doubt): (bool, bool) = (self.rig.hear()?, self.rig.hear()?);
        if round.abort != Abort::TakeBack {
            // The loan stands, so only the initiator's word protects the memory.
            (!is_aborted).then(|| holds(memory, round.data)).transpose()?;
            memory.copy_from(0, &vec![POISON; memory.size()])?;
        }
        self.rig.meet()?;
        let mut arrived = Vec::new();
        while arrived.last().is_none_or(|last| last != b"end") {
            arrived.push(next_notification(&self.peer)?);
        }
        let count = |text: &[u8]| arrived.iter().filter(|notification| *notification == text).count();
        check_eq!(count(b"bystander"), 1);
        let allowed = usize::from(!is_aborted)..=usize::from(!is_aborted || is_in_doubt);
        check!(allowed.contains(&count(b"batch")), "the batch's notification came {} times", count(b"batch"));
        Ok((is_aborted, is_in_doubt))
    }
}

/// Both sides call it. It plays rounds, from a seed upwards, until that many batches have been aborted.
pub(crate) fn run(rig: &Rig, seed: u64, aborts: u64) -> Outcome<Counts> {
    let (mut side, slowness) = (Side::new(rig)?, if rig.is_soft_roce() { 50 } else { 1 });
    while side.counts.aborts < aborts {
        let seed = seed.wrapping_add(side.counts.rounds);
        let round = Round::new(seed, slowness);
        if let Err(stop) = side.play(&round) {
            fail!("seed {seed}: {stop}\n  {round:?}\n  {:?}", side.peer.paths());
        }
    }
    rig.meet()?;
    side.memories.iter().try_for_each(|(memory, left)| holds(memory, *left))?;
    side.peer.close().wait()?;
    Ok(side.counts)
}

/// The passive side of [`coordinate`].
pub(crate) fn work(subject: &Subject, line: Line) -> Outcome {
    let rig = Rig::open(subject, Peer::new(false, Some(line)))?;
    run(&rig, rig.hear()?, rig.hear()?).and_then(|_| rig.finish(None))
}

pub(crate) fn coordinate(subject: &Subject, seed: u64, aborts: u64) -> Outcome<String> {
    let ((line, far), start) = (Line::pair()?, Instant::now());
    let _passive = Worker::start("aborts:0", &subject.environment, far)?;
    let rig = Rig::open(subject, Peer::new(true, Some(line)))?;
    [seed, aborts].into_iter().for_each(|number| rig.tell(number));
    let counts = run(&rig, seed, aborts)?;
    rig.finish(None)?;
    let has_all = counts.with_stopped_peer > 0 && counts.with_cut_rail > 0 && counts.finished_first > 0;
    check!(aborts < LONG_RUN || has_all, "some kind of round never came: {counts:?}");
    Ok(format!("from seed {seed} in {:.1?}: {counts:?}", start.elapsed()))
}
