//! Many operations in flight: both directions, mixed kinds, several threads and several connections.

use std::collections::VecDeque;

use super::prelude::*;
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    pair!(deep_pipelines_run_both_ways_with_late_receives, DTO_3, DTO_5).needs(Abilities::WAITING_SENDS),
    pair!(mixed_requests_take_effect_and_complete_in_order, DTO_3, DTO_4),
    pair!(a_fence_does_not_wait_for_later_reads, DTO_4, DTO_5).needs(Abilities::WAITING_SENDS),
    pair!(posted_work_goes_on_while_its_side_makes_no_call, ABI_9, DTO_5).needs(Abilities::WAITING_SENDS),
    pair!(a_burst_from_the_heap_arrives_while_its_sender_makes_no_call, ABI_9, DTO_5).needs(Abilities::WAITING_SENDS),
    pair!(long_heap_sends_arrive_whichever_side_stops_polling, ABI_9, DTO_5),
    pair!(threads_share_an_endpoint, DTO_3, EVD_11),
    pair!(a_stalled_connection_holds_up_no_other, DTO_5).needs(Abilities::WAITING_SENDS),
    pair!(connections_share_a_queue, DTO_3, EVD_11),
];

fn take(pool: &Pool) -> Outcome<Buffer> {
    let Some(buffer) = pool.take() else { fail!("a completion did not return its buffer") };
    Ok(buffer)
}

/// Mostly small, sometimes a few pages, and now and then `most`.
fn length(seed: u64, most: usize) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    match random.u8(..32) {
        0 => most,
        1..6 => random.usize(..most.min(10_000)),
        _ => random.usize(..300),
    }
}

fn deep_pipelines_run_both_ways_with_late_receives(rig: &Rig) -> Outcome {
    const DEPTH: u64 = 128;
    const COUNT: u64 = 600;
    const MOST: usize = 40_000;
    let queue = rig.queue(2 * DEPTH as u32)?;
    let link = rig.connect_with(|config| {
        (config.request_queue, config.recv_queue) = (Some(queue.clone()), Some(queue.clone()));
        config.shape = shape(DEPTH as u32);
    })?;
    let (outgoing, incoming) = (rig.zone.pool(DEPTH as usize, MOST)?, rig.zone.pool(24, MOST)?);
    let message = |cookie: u64, from_active: bool| {
        let seed = 2 * cookie + u64::from(from_active);
        pattern(seed, length(seed, MOST))
    };
    let (mut sends, mut sent, mut receives, mut received) = (0, 0, 0, 0);
    while sent < COUNT || received < COUNT {
        while sends < COUNT.min(sent + DEPTH) {
            let mut buffer = take(&outgoing)?;
            buffer.assign(&message(sends, rig.is_active()))?;
            link.post_send(buffer, sends)?;
            sends += 1;
        }
        if receives == 0 {
            rig.meet()?;
        }
        // Receives are posted only once the last batch is used up, so the sender keeps running dry.
        if receives == received {
            for _ in 0..(COUNT - receives).min(24) {
                link.post_recv(take(&incoming)?, receives)?;
                receives += 1;
            }
        }
        let done = completion(&queue)?;
        let count = if done.op == Op::Send { &mut sent } else { &mut received };
        check_eq!((done.cookie, done.result), (*count, Ok(())));
        same_bytes(&done.buffers[0], &message(*count, rig.is_active() == (done.op == Op::Send)))?;
        *count += 1;
    }
    Ok(())
}

fn mixed_requests_take_effect_and_complete_in_order(rig: &Rig) -> Outcome {
    const DEPTH: usize = 32;
    const SIZE: usize = 24_000;
    // Both sides work on the other's memory at once, and the two kinds of memory face each other.
    let link =
        rig.connect_with(|config| (config.shape.max_requests, config.shape.max_receives) = (DEPTH as u32, 400))?;
    // They come before the offer, so no send waits for one. The next case is about those that do.
    (0..400).try_for_each(|cookie| link.post_recv(Buffers::none(), cookie))?;
    let target = rig.offer(if rig.is_active() { Kind::Library } else { Kind::Heap }, &[0; SIZE])?;
    let (remote, pool) = (rig.hear_memory()?, rig.zone.pool(DEPTH, SIZE)?);

    let (mut model, mut random) = (vec![0; SIZE], fastrand::Rng::with_seed(1));
    let mut in_flight: VecDeque<(u64, Vec<u8>)> = VecDeque::new();
    let retire = |(cookie, expected): (u64, Vec<u8>)| same_bytes(&link.sent(cookie)?.buffers[0], &expected);
    let mut reading = false;
    for cookie in 0..400 {
        if in_flight.len() == DEPTH {
            in_flight.pop_front().map_or(Ok(()), retire)?;
        }
        let len = length(cookie, SIZE);
        let offset = random.usize(..=SIZE - len);
        let (work, expected) = match random.u8(..8) {
            0 => (Work::Send, Vec::new()),
            1 if rig.can(Abilities::ATOMICS) => {
                let (words, index) = (model.as_chunks_mut::<8>().0, random.usize(..SIZE / 8));
                let old = words[index];
                words[index] = u64::from_ne_bytes(old).wrapping_add(cookie).to_ne_bytes();
                (Work::FetchAdd(remote.at(8 * index as u64), cookie), old.to_vec())
            }
            1..5 => (Work::Read(remote.at(offset as u64)), model[offset..][..len].to_vec()),
            _ => {
                model[offset..][..len].copy_from_slice(&pattern(cookie, len));
                (Work::Write(remote.at(offset as u64)), pattern(cookie, len))
            }
        };
        let mut buffer = take(&pool)?;
        buffer.assign(&if work.op() == Op::Write { expected.clone() } else { vec![0; expected.len()] })?;
        // Without a fence, a read may see what later work writes.
        let fence = reading && work.op() != Op::Read;
        reading = matches!(work.op(), Op::Read | Op::FetchAdd);
        link.post(work, buffer, cookie, if fence { PostFlags::FENCE } else { PostFlags::empty() })?;
        in_flight.push_back((cookie, expected));
    }
    in_flight.into_iter().try_for_each(retire)?;
    rig.meet()?;
    // Both sides drew the same operations.
    target.holds(&model)
}

fn a_fence_does_not_wait_for_later_reads(rig: &Rig) -> Outcome {
    if rig.is_soft_roce() {
        return Err(Stop::skipped("the Soft-RoCE driver never resends a fenced request that has a read behind it"));
    }
    let (link, other) = (rig.connect()?, rig.connect()?);
    let (_, remote) = (rig.offer(Kind::Heap, &pattern(1, 64))?, rig.hear_memory()?);
    if rig.is_active() {
        link.post(Work::Send, rig.message(0, 64)?, 0, PostFlags::FENCE)?;
        link.post_read(rig.buffer(64)?, remote, 1)?;
    }
    // The round trip gives the send time to find no receive.
    rig.exchange(&other)?;
    if rig.is_active() {
        link.sent(0)?;
        return same_bytes(&link.sent(1)?.buffers[0], &pattern(1, 64));
    }
    link.post_recv(rig.buffer(64)?, 0)?;
    same_bytes(&link.received(0)?.buffers[0], &pattern(0, 64))
}

fn posted_work_goes_on_while_its_side_makes_no_call(rig: &Rig) -> Outcome {
    const LENS: [usize; 4] = [8, 300_000, 300_000, 8];
    let link = rig.connect()?;
    let (_, remote) = (rig.offer(Kind::Heap, &pattern(9, LENS[1]))?, rig.hear_memory()?);
    let (queue, first) = if rig.is_active() { (&link.requests, 1) } else { (&link.receives, 0) };
    for sender_rests in [true, false] {
        let rests = rig.is_active() == sender_rests;
        if !rests {
            rig.meet()?;
        }
        if rig.is_active() {
            link.post_read(rig.buffer(LENS[1])?, remote, 0)?;
        }
        for (len, seed) in LENS.into_iter().zip(0..) {
            if rig.is_active() {
                link.post(Work::Send, rig.message(seed, len)?, first + seed, PostFlags::FENCE)?;
            } else {
                link.post_recv(rig.buffer(len)?, seed)?;
            }
        }
        if rests {
            // It stays here until the other side has all its completions.
            rig.meet()?;
            rig.meet()?;
        }
        if rig.is_active() {
            same_bytes(&link.sent(0)?.buffers[0], &pattern(9, LENS[1]))?;
        }
        for (len, seed) in LENS.into_iter().zip(0..) {
            same_bytes(&succeeds(queue, first + seed)?.buffers[0], &pattern(seed, len))?;
        }
        if !rests {
            rig.meet()?;
        }
    }
    Ok(())
}

/// The messages are short enough to be copied, and together more than a provider is likely to have room for.
fn a_burst_from_the_heap_arrives_while_its_sender_makes_no_call(rig: &Rig) -> Outcome {
    const COUNT: u64 = 48;
    const LEN: usize = 12_001;
    let link = rig.connect_with(|config| config.shape = shape(COUNT as u32))?;
    if !rig.is_active() {
        (0..COUNT).try_for_each(|cookie| -> Outcome { Ok(link.post_recv(rig.buffer(LEN)?, cookie)?) })?;
        rig.meet()?;
        (0..COUNT).try_for_each(|cookie| same_bytes(&link.received(cookie)?.buffers[0], &pattern(cookie, LEN)))?;
        return rig.meet();
    }
    let heap = rig.heap(COUNT as usize * LEN, Access::empty())?;
    (0..COUNT).for_each(|cookie| heap.write(cookie as usize * LEN, &pattern(cookie, LEN)));
    for cookie in 0..COUNT {
        link.post_heap(Some(Work::Send), &[heap.piece(cookie as usize * LEN, LEN)], cookie)?;
    }
    // It stays here until the other side has all the messages.
    rig.meet()?;
    rig.meet()?;
    (0..COUNT).try_for_each(|cookie| link.sent(cookie).map(drop))
}

/// Both sides poll at first, so that a provider may come to count on their calls.
fn long_heap_sends_arrive_whichever_side_stops_polling(rig: &Rig) -> Outcome {
    const LEN: usize = 600_000;
    for sender_rests in [true, false] {
        let (link, heap) = (rig.connect()?, rig.heap(2 * LEN, Access::LOCAL_WRITE)?);
        let queue = if rig.is_active() { &link.requests } else { &link.receives };
        let finish = |cookie| {
            eventually("a completion", || match queue.try_next()? {
                Some(Event::Completion(done)) if (done.cookie, done.result) == (cookie, Ok(())) => Ok(true),
                Some(other) => fail!("unexpected {other:?}"),
                None => Ok(false),
            })
        };
        let work = rig.is_active().then_some(Work::Send);
        let post = |cookie: u64, len| link.post_heap(work, &[heap.piece(usize::from(cookie == 2) * LEN, len)], cookie);
        if rig.is_active() {
            heap.write(0, &pattern(1, 2 * LEN));
            rig.meet()?;
            post(0, 8)?;
        } else {
            (0..3).try_for_each(|cookie| post(cookie, LEN))?;
            rig.meet()?;
        }
        finish(0)?;
        rig.meet()?;
        if rig.is_active() {
            (1..3).try_for_each(|cookie| post(cookie, LEN))?;
        }
        let rests = rig.is_active() == sender_rests;
        if rests {
            // It stays here until the other side has both completions.
            rig.meet()?;
        }
        (1..3).try_for_each(finish)?;
        if !rests {
            rig.meet()?;
        }
        same_bytes(&heap.read(0, 2 * LEN), &pattern(1, 2 * LEN))?;
    }
    Ok(())
}

fn threads_share_an_endpoint(rig: &Rig) -> Outcome {
    const EACH: u64 = 100;
    let link = rig.connect_with(|config| config.shape = shape(4 * EACH as u32))?;
    let pool = rig.zone.pool(4 * EACH as usize, 8)?;
    let post_all = |thread: u64| {
        (thread * EACH..(thread + 1) * EACH).try_for_each(|cookie| -> Outcome {
            let mut buffer = take(&pool)?;
            buffer.assign(&cookie.to_le_bytes())?;
            Ok(if rig.is_active() { link.post_send(buffer, cookie) } else { link.post_recv(buffer, cookie) }?)
        })
    };
    if rig.is_active() {
        rig.await_receives()?;
    }
    std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || post_all(thread)));
        if !rig.is_active() && !rig.can(Abilities::WAITING_SENDS) {
            eventually("all the receives", || Ok(u64::from(link.status()?.receives) == 4 * EACH))?;
            rig.await_receives()?;
        }
        // Each thread's cookies keep their order, and so do each sending thread's messages.
        let (mut cookies, mut messages) = ([0; 4], [0; 4]);
        for _ in 0..4 * EACH {
            let done = completion(if rig.is_active() { &link.requests } else { &link.receives })?;
            done.result?;
            let message = u64::from_le_bytes(done.buffers[0][..].try_into()?);
            for (counts, value) in [(&mut cookies, done.cookie), (&mut messages, message)] {
                let count = &mut counts[(value / EACH % 4) as usize];
                check_eq!(value % EACH, *count);
                *count += 1;
            }
        }
        threads.into_iter().try_for_each(joined)
    })
}

fn a_stalled_connection_holds_up_no_other(rig: &Rig) -> Outcome {
    const LEN: usize = 1 << 17;
    let (stalled, other) = (rig.connect()?, rig.connect()?);
    if rig.is_active() {
        (0..4).try_for_each(|cookie| -> Outcome { Ok(stalled.post_send(rig.message(cookie, LEN)?, cookie)?) })?;
        rig.exchange(&other)?;
        // Nor does it hold up its own other direction.
        rig.post_receives(&stalled, 0..1)?;
        stalled.received_all(0..1)?;
        return (0..4).try_for_each(|cookie| stalled.sent(cookie).map(drop));
    }
    rig.exchange(&other)?;
    rig.send_all(&stalled, 0..1)?;
    (0..4).try_for_each(|cookie| {
        stalled.post_recv(rig.buffer(LEN)?, cookie)?;
        same_bytes(&stalled.received(cookie)?.buffers[0], &pattern(cookie, LEN))
    })
}

fn connections_share_a_queue(rig: &Rig) -> Outcome {
    const LINKS: u64 = 6;
    let (queue, mut links) = (rig.queue(256)?, Vec::new());
    for index in 0..LINKS {
        let link = rig.connect_with(|config| {
            (config.request_queue, config.recv_queue) = (Some(queue.clone()), Some(queue.clone()))
        })?;
        link.set_context(index);
        rig.post_receives(&link, 8 * index..8 * index + 8)?;
        links.push(link);
    }
    rig.await_receives()?;
    for turn in 0..8 {
        links
            .iter()
            .zip(0..)
            .try_for_each(|(link, index)| rig.post_sends(link, 8 * index + turn..8 * index + turn + 1))?;
    }
    let mut counts = [[0; 2]; LINKS as usize];
    for _ in 0..2 * 8 * LINKS {
        let done = completion(&queue)?;
        let count = &mut counts[done.endpoint.context as usize][usize::from(done.op == Op::Send)];
        check_eq!((done.cookie, done.result), (8 * done.endpoint.context + *count, Ok(())));
        same_bytes(&done.buffers[0], &pattern(done.cookie, 64))?;
        *count += 1;
    }
    Ok(())
}
