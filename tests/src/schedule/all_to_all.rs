//! Many processes, each of which sends to every other before it has posted a receive.
//!
//! A rank that has finished a round makes no library call until all have, so none can count on a peer's polling.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use udapl::{Endpoint, EndpointConfig, Event, EventQueue, Op};

use super::host::{Host, await_established, next_events};
use super::plan::{Content, Manner};
use super::shared::{Atomics, Complaint, Shared, Wakeup};
use crate::Subject;
use crate::harness::{Worker, time_limit};
use crate::outcome::Outcome;

/// A rank's number travels in one byte.
const MAX_RANKS: usize = 256;
/// The lengths of the messages that each rank sends to each other in each round.
const ROUNDS: [&[usize]; 6] = [&[8], &[100], &[3000], &[20_000], &[0, 24, 112, 5000], &[8]];
const DEPTH: usize = 4;

struct Board {
    coordinator: Wakeup,
    barrier: Wakeup,
    size: AtomicUsize,
    arrivals: AtomicUsize,
    finished: AtomicUsize,
    ranks: [Rank; MAX_RANKS],
}

// SAFETY: every field is made of atomic integers.
unsafe impl Atomics for Board {}

struct Rank {
    qualifier: AtomicU64,
    barriers: AtomicUsize,
    /// The sends and the receives that have not completed.
    pending: [AtomicUsize; 2],
    complaint: Complaint,
}

/// Returns a summary.
pub(crate) fn coordinate(subject: &Subject, size: usize) -> Outcome<String> {
    check!((2..=MAX_RANKS).contains(&size), "an all-to-all takes 2 to {MAX_RANKS} processes, not {size}");
    let board = Shared::<Board>::new()?;
    board.size.store(size, SeqCst);
    let start = |rank| Ok(Worker::start(&format!("rank-{rank}:0"), &subject.environment, board.file()?)?);
    let mut workers = (0..size).map(start).collect::<Outcome<Vec<_>>>()?;
    let ranks = &board.ranks[..size];
    let complaint = || ranks.iter().enumerate().find_map(|(number, rank)| Some((number, rank.complaint.get()?)));
    let pending = || ranks.iter().map(|rank| rank.pending.each_ref().map(|count| count.load(SeqCst)));
    let in_time = board.coordinator.watch(
        || board.finished.load(SeqCst) == size || complaint().is_some(),
        || (board.arrivals.load(SeqCst), pending().collect::<Vec<_>>()),
    );
    for (number, worker) in workers.iter_mut().enumerate() {
        check!(worker.is_running(), "rank {number} ended by itself: {}", worker.fate());
    }
    if let Some((number, what)) = complaint() {
        fail!("in rank {number}: {what}");
    }
    let stalled: Vec<_> = pending().enumerate().filter(|(_, pending)| *pending != [0, 0]).collect();
    check!(
        in_time,
        "nothing happened for {:?} after barrier {}. {} ranks await completions, as (rank, [sends, receives]): {stalled:?}",
        time_limit(),
        board.arrivals.load(SeqCst) / size,
        stalled.len()
    );
    let messages = size * (size - 1) * ROUNDS.iter().map(|round| round.len()).sum::<usize>();
    Ok(format!("{size} processes, {} connections, {messages} messages verified", size * (size - 1) / 2))
}

pub(super) fn work(subject: &Subject, me: usize) -> Outcome {
    let board = Shared::<Board>::inherited()?;
    let member = Member::join(subject, &board, me);
    let rounds = |member: &Member<'_>| (0..ROUNDS.len()).try_for_each(|round| member.exchange(round));
    let complain = |stop: &_| board.ranks[me].complaint.make(stop, &board.coordinator);
    match &member {
        Ok(member) => rounds(member).unwrap_or_else(|stop| complain(&stop)),
        Err(stop) => complain(stop),
    }
    board.finished.fetch_add(1, SeqCst);
    board.coordinator.notify();
    loop {
        std::thread::park();
    }
}

struct Member<'a> {
    board: &'a Board,
    me: usize,
    host: Host,
    queue: EventQueue,
    /// By the peer's rank. This rank's own stays unconnected.
    endpoints: Vec<Endpoint>,
}

impl<'a> Member<'a> {
    fn join(subject: &Subject, board: &'a Board, me: usize) -> Outcome<Self> {
        let (size, host) = (board.size.load(SeqCst), Host::open(subject)?);
        let queue = host.adapter.create_queue((size * (2 * DEPTH + 2)) as u32)?;
        let config = EndpointConfig::new(&host.zone, &queue);
        let endpoints = (0..size).map(|_| host.adapter.create_endpoint(&config)).collect::<udapl::Result<Vec<_>>>()?;
        endpoints.iter().zip(0..).for_each(|(endpoint, peer)| endpoint.set_context(peer));
        board.ranks[me].qualifier.store(host.listener.qualifier(), SeqCst);
        let this = Self { board, me, host, queue, endpoints };
        this.barrier();
        for (endpoint, peer) in this.endpoints.iter().zip(&board.ranks[..me]) {
            this.host.connect(endpoint, peer.qualifier.load(SeqCst), me as u8)?;
        }
        (me + 1..size).try_for_each(|_| this.host.accept(&this.endpoints))?;
        await_established(&this.queue, size - 1)?;
        this.barrier();
        Ok(this)
    }

    fn barrier(&self) {
        let Board { arrivals, barrier, ranks, .. } = self.board;
        let all = (ranks[self.me].barriers.fetch_add(1, SeqCst) + 1) * self.endpoints.len();
        if arrivals.fetch_add(1, SeqCst) + 1 == all {
            barrier.notify();
        }
        barrier.wait_until(|| arrivals.load(SeqCst) >= all);
    }

    fn exchange(&self, round: usize) -> Outcome {
        let (lens, size, me) = (ROUNDS[round], self.endpoints.len(), self.me);
        let content = |from: usize, to: usize, cookie: usize| {
            Content::Noise((from * MAX_RANKS + to + (round * DEPTH + cookie) * 7919) as u16)
        };
        let messages = || (1..size).flat_map(|step| (0..lens.len()).map(move |cookie| ((me + step) % size, cookie)));
        let pool = self.host.zone.pool(2 * size * lens.len(), lens.iter().fold(1, |most, len| most.max(*len)))?;
        let take = || pool.take().expect("the pool has a buffer for each send and each receive");
        let pending = &self.board.ranks[me].pending;
        pending.iter().for_each(|count| count.store(messages().count(), SeqCst));
        for (peer, cookie) in messages() {
            let mut buffer = take();
            buffer.assign(content(me, peer, cookie).bytes(lens[cookie]))?;
            self.endpoints[peer].post_send(buffer, cookie as u64)?;
        }
        self.barrier();
        // This poll finds messages that have no receive. A send may have completed, to a rank that is ahead.
        let mut events = Vec::from_iter(self.queue.try_next()?);
        for (peer, cookie) in messages() {
            self.endpoints[peer].post_recv(take(), cookie as u64)?;
        }
        let manner = [Manner::Polling, Manner::Waiting, Manner::PollingMany][(me + round) % 3];
        let mut next = vec![[0; 2]; size];
        loop {
            for event in events {
                let Event::Completion(done) = event else { fail!("an unexpected event: {event:?}") };
                let (peer, side) = (done.endpoint.context as usize, usize::from(done.op == Op::Receive));
                let cookie = next[peer][side];
                check_eq!((done.cookie, done.result, Some(&done.len)), (cookie as u64, Ok(()), lens.get(cookie)));
                let right = side == 0 || done.buffers[0][..] == *content(peer, me, cookie).bytes(done.len);
                check!(right, "message {cookie} of round {round} from rank {peer} has wrong bytes");
                next[peer][side] += 1;
                pending[side].fetch_sub(1, SeqCst);
            }
            if pending.iter().all(|count| count.load(SeqCst) == 0) {
                self.barrier();
                return Ok(());
            }
            events = next_events(&self.queue, manner)?;
        }
    }
}
