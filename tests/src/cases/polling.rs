//! Consumers that poll and never wait, for long enough that a provider leaves all work to their polls.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(polled_bursts_of_any_depth_and_length_keep_their_order, DTO_3, EVD_6),
    pair!(a_batch_holds_the_oldest_events_of_any_kind, EVD_6, EVD_11),
    pair!(another_thread_can_disconnect_a_busy_endpoint, EVD_15, DTO_3),
    pair!(endpoints_answer_reads_and_are_freed_while_another_queue_is_polled, EVD_6, EVD_15),
    pair!(writes_land_when_both_sides_stop_polling_in_the_middle_of_them, ABI_9),
    pair!(suppressed_sends_end_although_the_peer_has_stopped_polling, ABI_17, FAIL_4),
    pair!(a_busy_connection_still_checks_every_local_range, DTO_6, DTO_7),
    pair!(a_busy_connection_still_checks_every_remote_range, DTO_6, DTO_7),
];

/// More turns than any provider takes to notice that.
const WARM_UP: u64 = 150;

/// Gathers a queue's completions by polling, singly or in batches.
struct Poller<'a> {
    queue: &'a EventQueue,
    ready: std::vec::IntoIter<Event>,
}

impl<'a> Poller<'a> {
    fn new(queue: &'a EventQueue) -> Self {
        Self { queue, ready: Default::default() }
    }

    fn next(&mut self, batched: bool) -> Outcome<Completion> {
        let deadline = std::time::Instant::now() + time_limit();
        loop {
            match self.ready.next() {
                Some(Event::Completion(done)) => return Ok(done),
                Some(other) => fail!("expected a completion, but got {other:?}"),
                None if std::time::Instant::now() > deadline => fail!("polling found no completion"),
                None => {}
            }
            let mut events = Vec::new();
            if batched {
                self.queue.try_next_many(&mut events)?
            } else {
                events.extend(self.queue.try_next()?)
            }
            if events.is_empty() {
                std::thread::yield_now();
            }
            self.ready = events.into_iter();
        }
    }

    fn success(&mut self, cookie: u64) -> Outcome<Completion> {
        let done = self.next((cookie / 7).is_multiple_of(2))?;
        check_eq!((done.cookie, done.result), (cookie, Ok(())));
        Ok(done)
    }
}

/// The sides take turns at sending a burst, half of which are one message long.
fn polled_bursts_of_any_depth_and_length_keep_their_order(rig: &Rig) -> Outcome {
    const DEPTH: u64 = 40;
    const MOST: usize = 16 * 1024 + 1;
    const LENGTHS: [usize; 16] = [0, 1, 7, 8, 8, 16, 17, 24, 25, 48, 49, 112, 113, 4095, 4096, MOST - 1];
    let link = rig.connect_with(|config| config.shape = shape(DEPTH as u32))?;
    let (pool, heap) = (rig.zone.pool(2 * DEPTH as usize, MOST)?, rig.heap(DEPTH as usize * MOST, Access::empty())?);
    let take = || pool.take().ok_or(Error::QueueFull { depth: 2 * DEPTH as u32 });
    (0..DEPTH).try_for_each(|cookie| -> Outcome { Ok(link.post_recv(take()?, cookie)?) })?;

    let (mut requests, mut receives) = (Poller::new(&link.requests), Poller::new(&link.receives));
    let (mut random, mut sent, mut received) = (fastrand::Rng::with_seed(3), 0, 0);
    for turn in 0..WARM_UP {
        rig.await_receives()?;
        let burst = if random.bool() { 1 } else { random.u64(1..=DEPTH) };
        let (first, sends) = (sent, (turn % 2 == 0) == rig.is_active());
        for place in 0..burst as usize {
            let len = if random.u8(..100) == 0 { MOST } else { LENGTHS[random.usize(..LENGTHS.len())] };
            let (bytes, from_heap) = (pattern(random.u64(..), len), random.u8(..4) == 0);
            if !sends {
                let done = receives.success(received)?;
                same_bytes(&done.buffers[0], &bytes)?;
                link.post_recv(done.buffers, received + DEPTH)?;
                received += 1;
                continue;
            }
            if from_heap {
                heap.write(place * MOST, &bytes);
                link.post_heap(Some(Work::Send), &[heap.piece(place * MOST, len)], sent)?;
            } else {
                let mut buffer = take()?;
                buffer.assign(&bytes)?;
                link.post_send(buffer, sent)?;
            }
            sent += 1;
        }
        (first..sent).try_for_each(|cookie| requests.success(cookie).map(drop))?;
    }
    Ok(())
}

/// A provider need not wake the peer at once for such a send. Its sender may poll, or have its queue armed and disconnect.
fn suppressed_sends_end_although_the_peer_has_stopped_polling(rig: &Rig) -> Outcome {
    for disconnects in [false, true] {
        let link = rig.connect()?;
        rig.post_receives(&link, 0..if rig.is_active() { 0 } else { 2 })?;
        rig.meet()?;
        rig.post_sends(&link, 0..if rig.is_active() { 1 } else { 0 })?;
        Poller::new(if rig.is_active() { &link.requests } else { &link.receives }).success(0)?;
        rig.meet()?;
        if rig.is_active() {
            let _notifier = disconnects.then(|| rig.notifier_on(&link.requests)).transpose()?;
            link.post(Work::Send, rig.buffer(8)?, 1, PostFlags::SUPPRESS)?;
            if disconnects {
                link.disconnect(Close::Graceful)?;
                link.changes(Disconnected)?;
            }
            eventually("the send's success", || {
                check_matches!(link.requests.try_next()?, None);
                Ok(link.counters().completed(Op::Send) == 2)
            })?;
        }
        rig.meet()?;
        if !rig.is_active() {
            Poller::new(&link.receives).success(1)?;
        }
        rig.meet()?;
    }
    Ok(())
}

fn a_batch_holds_the_oldest_events_of_any_kind(rig: &Rig) -> Outcome {
    let queue = rig.queue(64)?;
    let link = rig.connect_with(|config| config.recv_queue = Some(queue.clone()))?;
    let mut events = vec![Event::Software(0)];
    queue.try_next_many(&mut events)?;
    check_eq!(events.len(), 1);
    let mut gather = |count: usize| {
        eventually("a batch of events", || Ok(queue.try_next_many(&mut events).map(|()| events.len() >= count)?))
    };

    rig.post_receives(&link, 1..9)?;
    rig.meet()?;
    rig.post_sends(&link, 1..5)?;
    gather(5)?;
    (1..5).try_for_each(|cookie| link.sent(cookie).map(drop))?;
    rig.meet()?;
    link.disconnect(Close::Abrupt)?;
    queue.post(9)?;
    gather(10)?;

    let describe = |event: &Event| match event {
        Event::Completion(done) => Some((done.cookie, done.result.is_ok(), done.buffers.len())),
        Event::Software(value) => Some((*value, true, 0)),
        _ => None,
    };
    let expected = (0..10).map(|number| Some((number, !(5..9).contains(&number), usize::from(number % 9 > 0))));
    check_eq!(events.iter().map(describe).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    check_eq!(queue.counters().events, 9);
    link.free()?;
    queue.free()?;
    check_matches!(queue.try_next_many(&mut events), Err(Error::Freed(_)));
    Ok(())
}

fn another_thread_can_disconnect_a_busy_endpoint(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if !rig.is_active() {
        let _target = rig.offer(Kind::Library, &[0; 8])?;
        return rig.meet();
    }
    let (remote, buffer, finished) = (rig.hear_memory()?, rig.buffer(8)?, AtomicU64::new(0));
    let write_until_flushed = || -> Outcome {
        let (mut requests, mut buffers) = (Poller::new(&link.requests), Buffers::from(buffer));
        loop {
            let cookie = finished.load(Ordering::Relaxed);
            link.post_write(buffers, remote, cookie)?;
            let done = requests.next(false)?;
            check_eq!((done.cookie, done.buffers.len()), (cookie, 1));
            if done.result.is_err() {
                check_eq!(done.result, Err(DtoStatus::Flushed));
                return Ok(());
            }
            buffers = done.buffers;
            finished.store(cookie + 1, Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| {
        let writer = scope.spawn(write_until_flushed);
        let busy = eventually("many writes", || Ok(finished.load(Ordering::Relaxed) > WARM_UP || writer.is_finished()));
        link.disconnect(Close::Abrupt)?;
        busy.and(joined(writer))
    })?;
    check_matches!(link.requests.try_next(), Ok(None));
    check_eq!(link.counters().completed(Op::Write), finished.into_inner());
    rig.meet()
}

/// As an MPI library's target does, which spins on the queue for its messages.
fn endpoints_answer_reads_and_are_freed_while_another_queue_is_polled(rig: &Rig) -> Outcome {
    const LEN: usize = 64;
    let answer_reads = |round: u64| -> Outcome {
        let (link, contents) = (rig.connect()?, pattern(round, LEN));
        if rig.is_active() {
            let remote = rig.hear_memory()?;
            for cookie in 0..WARM_UP {
                link.post_read(rig.buffer(LEN)?, remote, cookie)?;
                same_bytes(&succeeds(&link.requests, cookie)?.buffers[0], &contents)?;
            }
        } else {
            rig.offer(Kind::Heap, &contents)?;
        }
        rig.meet()?;
        Ok(link.free()?)
    };
    let (other, is_done) = (rig.queue(4)?, AtomicBool::new(rig.is_active()));
    let poll_other = || -> Outcome {
        while !is_done.load(Ordering::Relaxed) {
            check_matches!(other.try_next(), Ok(None));
            std::thread::yield_now();
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let poller = scope.spawn(poll_other);
        let answered = (0..3).try_for_each(answer_reads);
        is_done.store(true, Ordering::Relaxed);
        answered.and(joined(poller))
    })
}

/// A provider may leave a write to the polls that took the one before it.
fn writes_land_when_both_sides_stop_polling_in_the_middle_of_them(rig: &Rig) -> Outcome {
    const WRITES: u64 = 4 * WARM_UP;
    for _ in 0..3 {
        let link = rig.connect()?;
        if rig.is_active() {
            let (remote, heap) = (rig.hear_memory()?, rig.heap(16, Access::empty())?);
            let mut requests = Poller::new(&link.requests);
            let write = |offset: usize, number: u64| {
                heap.write(offset, &number.to_ne_bytes());
                link.post_heap(Some(Work::Write(remote)), &[heap.piece(offset, 8)], number)
            };
            for number in 1..=WRITES {
                write(0, number)?;
                requests.success(number)?;
            }
            write(8, WRITES + 1)?;
            rig.meet()?;
            requests.success(WRITES + 1)?;
        } else {
            let target = rig.offer(Kind::Heap, &[0; 8])?;
            let has = |number: u64| target.read(0, 8).map(|word| word == number.to_ne_bytes());
            let deadline = std::time::Instant::now() + time_limit();
            while !has(WRITES)? && !has(WRITES + 1)? && std::time::Instant::now() < deadline {
                check_matches!(link.receives.try_next(), Ok(None));
                std::thread::yield_now();
            }
            eventually("the last write", || has(WRITES + 1))?;
            rig.meet()?;
        }
        rig.meet()?;
    }
    Ok(())
}

/// Writes the whole of the peer's memory many times, and then makes the post that `stray` does.
fn after_many_writes(rig: &Rig, stray: impl Fn(&Link, &Heap, RemoteMemory) -> Outcome) -> Outcome {
    const LEN: usize = 256;
    let link = rig.connect()?;
    if !rig.is_active() {
        let target = rig.offer(Kind::Library, &[0; LEN])?;
        rig.meet()?;
        return target.holds(&[1; LEN]);
    }
    let (remote, heap) = (rig.hear_memory()?, rig.heap(LEN, Access::empty())?);
    heap.write(0, &[1; LEN]);
    let mut requests = Poller::new(&link.requests);
    for cookie in 0..WARM_UP {
        link.post_heap(Some(Work::Write(remote)), &[heap.piece(0, LEN)], cookie)?;
        requests.success(cookie)?;
    }
    heap.write(0, &[2; LEN]);
    stray(&link, &heap, remote)?;
    rig.meet()
}

fn a_busy_connection_still_checks_every_local_range(rig: &Rig) -> Outcome {
    after_many_writes(rig, |link, heap, remote| {
        link.post_heap(Some(Work::Write(remote)), &[heap.piece(1, 256)], 0)?;
        rig.fails_locally(&link.requests, 0, DtoStatus::LocalProtection)
    })
}

fn a_busy_connection_still_checks_every_remote_range(rig: &Rig) -> Outcome {
    after_many_writes(rig, |link, heap, remote| {
        link.post_heap(Some(Work::Write(remote.at(1))), &[heap.piece(0, 256)], 0)?;
        check_eq!(completion(&link.requests)?.result, Err(DtoStatus::RemoteAccess));
        Ok(())
    })
}
