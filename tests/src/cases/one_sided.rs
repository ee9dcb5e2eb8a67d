//! Writes and reads that the target takes no part in, and their order.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(a_target_that_makes_no_call_is_written_and_read, ABI_9),
    pair!(the_last_byte_of_a_write_lands_last, ABI_9).needs(Abilities::ORDERED_WRITES),
    pair!(a_send_arrives_after_the_writes_before_it, DTO_3, ABI_9),
    pair!(a_fenced_request_carries_what_a_read_fetched, DTO_4),
    pair!(reads_past_the_limit_wait_their_turn, DTO_3, EP_28),
    pair!(a_list_of_pages_under_many_keys_stops_at_one_that_was_freed, DTO_3, DTO_6),
    pair!(the_length_of_remote_memory_is_ignored, DTO_6),
    pair!(immediate_data_uses_up_a_receive_without_touching_it, EXT_1).needs(Abilities::IMMEDIATE),
    pair!(immediate_data_waits_for_a_receive, EXT_1, DTO_5).needs(Abilities::WAITING_SENDS).needs(Abilities::IMMEDIATE),
];

fn a_target_that_makes_no_call_is_written_and_read(rig: &Rig) -> Outcome {
    const LEN: usize = 200_000;
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        if !rig.is_active() {
            // Its last call is a poll that finds nothing, after which a provider must not count on another.
            let target = rig.offer(kind, &pattern(0, LEN))?;
            check_matches!(link.receives.try_next(), Ok(None));
            rig.meet()?;
            rig.meet()?;
            target.holds(&pattern(2, LEN))?;
            continue;
        }
        let remote = rig.hear_memory()?;
        rig.meet()?;
        for (seed, len) in [(0, 8), (1, LEN)] {
            link.post_read(rig.buffer(8)?, remote, 0)?;
            same_bytes(&link.sent(0)?.buffers[0], &pattern(seed, 8))?;
            link.post_write(rig.message(seed + 1, len)?, remote, 1)?;
            link.sent(1)?;
            pause();
        }
        link.post_read(rig.buffer(LEN)?, remote, 2)?;
        same_bytes(&link.sent(2)?.buffers[0], &pattern(2, LEN))?;
        rig.meet()?;
    }
    Ok(())
}

fn the_last_byte_of_a_write_lands_last(rig: &Rig) -> Outcome {
    const MOST: usize = 1 << 18;
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        // The sides answer each other with writes, and each watches only its memory.
        let target = rig.offer(kind, &vec![0; MOST])?;
        let (remote, mut buffer) = (rig.hear_memory()?, rig.buffer(MOST)?);
        let lens = [2, 63, 64, 65, 200, 1000, 4096, 5000, 20_000].repeat(4).into_iter().chain([MOST; 3]);
        for (len, round) in lens.zip(1..) {
            let (message, start) = (vec![round; len], MOST - len);
            for writes in [rig.is_active(), !rig.is_active()] {
                if writes {
                    buffer.assign(&message)?;
                    link.post_write(buffer, remote.at(start as u64), 0)?;
                    buffer = link.sent(0)?.buffers.into_vec().remove(0);
                    continue;
                }
                let has_landed = || Ok(target.read(MOST - 1, 1)? == [round]);
                eventually("the last byte", || {
                    (0..2000).try_fold(false, |seen, _| if seen { Ok(true) } else { has_landed() })
                })?;
                // A copy is likeliest to be unfinished at one of its ends.
                let ends = [target.read(start, 1)?, target.read(MOST - len.min(128), len.min(128))?].concat();
                check!(ends.iter().all(|byte| *byte == round), "the last of {len} bytes landed before others");
                same_bytes(&target.read(start, len)?, &message)?;
            }
        }
    }
    Ok(())
}

fn a_send_arrives_after_the_writes_before_it(rig: &Rig) -> Outcome {
    const LEN: usize = 60_000;
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        if rig.is_active() {
            let remote = rig.hear_memory()?;
            for cookie in 0..8 {
                let (data, note) = (rig.message(cookie, LEN)?, rig.message(cookie, 64)?);
                link.post(Work::Write(remote.at(cookie * LEN as u64)), data, 99, PostFlags::SUPPRESS)?;
                link.post_send(note, cookie)?;
            }
            (0..8).try_for_each(|cookie| link.sent(cookie).map(drop))?;
        } else {
            rig.post_receives(&link, 0..8)?;
            let target = rig.offer(kind, &vec![0; 8 * LEN])?;
            for cookie in 0..8 {
                link.received(cookie)?;
                same_bytes(&target.read(cookie as usize * LEN, LEN)?, &pattern(cookie, LEN))?;
            }
        }
    }
    Ok(())
}

fn a_fenced_request_carries_what_a_read_fetched(rig: &Rig) -> Outcome {
    const LEN: usize = 100_000;
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        if rig.is_active() {
            let (remote, heap) = (rig.hear_memory()?, rig.heap(LEN, Access::LOCAL_WRITE)?);
            link.post_heap(Some(Work::Read(remote)), &[heap.piece(0, LEN)], 0)?;
            // SAFETY: the rig keeps the heap, and the fence ends the read's writing before the send begins.
            unsafe { link.post_raw(&Work::Send, &[heap.piece(0, LEN).segment()], 1, PostFlags::FENCE) }?;
            link.sent(0)?;
            link.sent(1)?;
        } else {
            link.post_recv(rig.buffer(LEN)?, 0)?;
            rig.offer(kind, &pattern(3, LEN))?;
            same_bytes(&link.received(0)?.buffers[0], &pattern(3, LEN))?;
        }
    }
    Ok(())
}

fn reads_past_the_limit_wait_their_turn(rig: &Rig) -> Outcome {
    const LEN: usize = 5000;
    // The target serves fewer reads than the reader would have in flight, which connecting must settle.
    let link = rig.connect_with(|config| config.shape.max_reads_in = 1)?;
    rig.offer(Kind::Heap, &pattern(0, 16 * LEN))?;
    let remote = rig.hear_memory()?;
    for cookie in 0..16 {
        link.post_read(rig.buffer(LEN)?, remote.at(cookie * LEN as u64), cookie)?;
    }
    pattern(0, 16 * LEN)
        .chunks(LEN)
        .zip(0..)
        .try_for_each(|(part, cookie)| same_bytes(&link.sent(cookie)?.buffers[0], part))
}

fn a_list_of_pages_under_many_keys_stops_at_one_that_was_freed(rig: &Rig) -> Outcome {
    const PAGE: usize = 5000;
    const KEYS: usize = 12;
    const FREED: usize = 7;
    let link = rig.connect_with(|config| config.shape = shape(2 * KEYS as u32))?;
    if !rig.is_active() {
        let kind = |index| if index == 3 { Kind::Library } else { Kind::Heap };
        let targets = (0..KEYS).map(|index| rig.offer(kind(index), &[0; PAGE])).collect::<Outcome<Vec<_>>>()?;
        rig.meet()?;
        targets[FREED].free()?;
        rig.meet()?;
        rig.meet()?;
        let (before, after) = (pattern(2, KEYS * PAGE), pattern(3, KEYS * PAGE));
        for (index, target) in targets.iter().enumerate().take(FREED + 1) {
            target.holds(&if index < FREED { &after } else { &before }[index * PAGE..][..PAGE])?;
        }
        return Ok(());
    }
    let remotes = (0..KEYS).map(|_| rig.hear_memory()).collect::<Outcome<Vec<_>>>()?;
    let heap = rig.heap(KEYS * PAGE, Access::LOCAL_WRITE)?;
    let post = |work: fn(RemoteMemory) -> Work| {
        let page =
            |(index, remote): (usize, &RemoteMemory)| (work(*remote), [heap.piece(index * PAGE, PAGE).segment()]);
        let list: Vec<_> = remotes.iter().enumerate().map(page).collect();
        // SAFETY: the rig keeps the memory, which the case leaves alone until the list has ended.
        unsafe { link.post_unordered(&list, 0) }
    };
    // A provider may take another way once it knows the keys.
    for seed in 0..3 {
        heap.write(0, &pattern(seed, KEYS * PAGE));
        post(Work::Write)?;
        link.sent(0)?;
        heap.write(0, &[0; KEYS * PAGE]);
        post(Work::Read)?;
        link.sent(0)?;
        same_bytes(&heap.read(0, KEYS * PAGE), &pattern(seed, KEYS * PAGE))?;
    }
    rig.meet()?;
    rig.meet()?;
    heap.write(0, &pattern(3, KEYS * PAGE));
    post(Work::Write)?;
    check_eq!(completion(&link.requests)?.result, Err(DtoStatus::RemoteAccess));
    rig.meet()
}

fn the_length_of_remote_memory_is_ignored(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let (target, remote) = (rig.offer(Kind::Library, &[0; 100])?, rig.hear_memory()?);
    link.post_write(rig.message(1, 100)?, RemoteMemory { len: 1, ..remote }, 0)?;
    link.sent(0)?;
    rig.meet()?;
    target.holds(&pattern(1, 100))
}

fn immediate_data_uses_up_a_receive_without_touching_it(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let rounds = [(0, 0), (8, 0x0102_0304), (100_000, u32::MAX)];
    for (kind, (len, value)) in Kind::BOTH.into_iter().flat_map(|kind| rounds.map(|round| (kind, round))) {
        if rig.is_active() {
            link.post(
                Work::WriteWithImmediate(rig.hear_memory()?, value),
                rig.message(1, len)?,
                0,
                PostFlags::empty(),
            )?;
            check_matches!(link.sent(0)?, Completion { op: Op::WriteWithImmediate, len: moved, .. } if moved == len);
        } else {
            link.post_recv(rig.message(2, 4)?, 0)?;
            let (target, done) = (rig.offer(kind, &vec![0; len + 1])?, link.received(0)?);
            check_eq!((done.op, done.immediate, done.len), (Op::ReceiveImmediate, Some(value), len));
            same_bytes(&done.buffers[0], &pattern(2, 4))?;
            target.holds(&pattern(1, len))?;
        }
    }
    Ok(())
}

fn immediate_data_waits_for_a_receive(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        let remote = rig.hear_memory()?;
        rig.post_sends(&link, 0..1)?;
        link.post(Work::WriteWithImmediate(remote, 5), rig.message(1, 64)?, 1, PostFlags::empty())?;
        rig.post_sends(&link, 2..3)?;
        rig.meet()?;
        return (0..3).try_for_each(|cookie| link.sent(cookie).map(drop));
    }
    let target = rig.offer(Kind::Library, &[0; 64])?;
    rig.meet()?;
    rig.post_receives(&link, 0..1)?;
    link.received_all(0..1)?;
    pause();
    link.post_recv(Buffers::none(), 1)?;
    check_eq!(link.received(1)?.immediate, Some(5));
    target.holds(&pattern(1, 64))?;
    rig.post_receives(&link, 2..3)?;
    link.received_all(2..3)
}
