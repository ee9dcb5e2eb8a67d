//! Every size of transfer, gathered and scattered, on both kinds of memory.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(sends_of_any_size_arrive_in_library_memory, DTO_3),
    pair!(sends_of_any_size_arrive_in_heap_memory, DTO_3, MEM_1),
    pair!(writes_and_reads_of_any_size_work_on_library_memory, DTO_3),
    pair!(writes_and_reads_of_any_size_work_on_heap_memory, DTO_3, MEM_1, ABI_9),
    pair!(the_two_kinds_of_memory_mix, DTO_3),
    pair!(every_small_size_arrives, DTO_3),
    pair!(the_longest_lists_and_empty_segments_work, DTO_3, EP_28),
];

/// Unused bytes between the pieces of heap memory, and around the part of a target that is written.
const GAP: usize = 13;

/// Sizes on and around each power of two, where providers change paths, and then some large ones.
fn all_sizes() -> Vec<usize> {
    let around_powers = (2..=16).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    [0, 1, 2].into_iter().chain(around_powers).chain([(1 << 18) - 1, 1 << 20, (5 << 20) + 3]).collect()
}

/// Cuts `len` into unequal parts, none of them empty: from 1 to 4 by turns, but at most `most`.
fn cut(len: usize, turn: usize, most: u32) -> Vec<usize> {
    let count = (1 + turn % 4).min(most as usize);
    let end = |part: usize| len * part * part / (count * count);
    (0..count).map(|part| end(part + 1) - end(part)).filter(|len| *len > 0).collect()
}

/// The local side of one posted operation.
enum Posted {
    Library,
    Heap(Heap, Vec<(usize, usize)>),
}

/// Posts `work`, or a receive, on pieces of these lengths that together hold `contents`.
fn post(rig: &Rig, link: &Link, kind: Kind, work: Option<Work>, lens: &[usize], contents: &[u8]) -> Outcome<Posted> {
    let mut rest = contents;
    let parts = lens.iter().map(|len| rest.split_off(..*len).unwrap_or_default());
    if kind == Kind::Library {
        let buffers = parts.map(|part| rig.zone.buffer_from(part)).collect::<Result<Vec<_>>>()?;
        match work {
            Some(work) => link.post(work, buffers, 0, PostFlags::empty()),
            None => link.post_recv(buffers, 0),
        }?;
        return Ok(Posted::Library);
    }
    // The pieces lie in reverse order, so that they cannot pass for one range.
    let mut offset = contents.len() + GAP * (lens.len() + 1);
    let heap = rig.heap(offset, Access::LOCAL_WRITE)?;
    let mut places = Vec::new();
    for part in parts {
        offset -= part.len() + GAP;
        heap.write(offset, part);
        places.push((offset, part.len()));
    }
    link.post_heap(work, &places.iter().map(|&(offset, len)| heap.piece(offset, len)).collect::<Vec<_>>(), 0)?;
    Ok(Posted::Heap(heap, places))
}

impl Posted {
    /// Checks that the operation moved `expected`, and wrote nothing else.
    #[track_caller]
    fn moved(self, done: Completion, expected: &[u8]) -> Outcome {
        check_eq!(done.len, expected.len());
        let Self::Heap(heap, places) = self else {
            return same_bytes(&done.buffers.iter().map(|buffer| &**buffer).collect::<Vec<_>>().concat(), expected);
        };
        let mut held = places.iter().map(|&(offset, len)| heap.read(offset, len)).collect::<Vec<_>>().concat();
        let mut unused = held.split_off(expected.len());
        unused.extend(places.iter().flat_map(|(offset, len)| heap.read(offset + len, GAP)));
        check!(unused.iter().all(|byte| *byte == 0), "a transfer of {} bytes wrote past its end", expected.len());
        same_bytes(&held, expected)?;
        heap.check_margins()?;
        Ok(heap.region.free()?)
    }
}

/// Each side uses its own `kind` of memory.
fn send_each(rig: &Rig, kind: Kind, sizes: &[usize]) -> Outcome {
    let (link, most) = (rig.connect()?, rig.limits().max_segments);
    for (round, &len) in sizes.iter().enumerate() {
        log::debug!("sending {len} bytes");
        let message = pattern(round as u64, len);
        // Every other message finds its receive posted, and the rest are ahead of theirs if they may be.
        let goes_second = rig.is_active() == (round % 2 == 0 || !rig.can(Abilities::WAITING_SENDS));
        if goes_second {
            rig.meet()?;
        }
        let (posted, queue) = if rig.is_active() {
            (post(rig, &link, kind, Some(Work::Send), &cut(len, round, most), &message)?, &link.requests)
        } else {
            let room = len + round % 3 * 50;
            (post(rig, &link, kind, None, &cut(room, round / 2, most), &vec![0; room])?, &link.receives)
        };
        if !goes_second {
            rig.meet()?;
        }
        posted.moved(succeeds(queue, 0)?, &message)?;
    }
    Ok(())
}

/// Writes each size, and reads it back. The sizes must not shrink.
fn write_and_read_each(rig: &Rig, kind: Kind, sizes: &[usize]) -> Outcome {
    let (link, Limits { max_segments: most, max_read_segments: most_read, .. }) = (rig.connect()?, rig.limits());
    let messages = sizes.iter().enumerate().map(|(round, len)| (round, pattern(round as u64, *len)));
    if rig.is_active() {
        let remote = rig.hear_memory()?.at(GAP as u64);
        for (round, message) in messages {
            let len = message.len();
            log::debug!("writing and reading {len} bytes");
            let write = post(rig, &link, kind, Some(Work::Write(remote)), &cut(len, round, most), &message)?;
            write.moved(link.sent(0)?, &message)?;
            rig.meet()?;
            let read =
                post(rig, &link, kind, Some(Work::Read(remote)), &cut(len, round / 2, most_read), &vec![0; len])?;
            read.moved(link.sent(0)?, &message)?;
            rig.meet()?;
        }
        return Ok(());
    }
    let target = rig.target(kind, sizes.iter().max().unwrap_or(&0) + 2 * GAP, EVERY_RIGHT)?;
    rig.tell_memory(target.remote());
    for (_, message) in messages {
        rig.meet()?;
        target.holds(&[&[0; GAP], &*message, &[0; GAP]].concat())?;
        rig.meet()?;
    }
    Ok(())
}

fn sends_of_any_size_arrive_in_library_memory(rig: &Rig) -> Outcome {
    send_each(rig, Kind::Library, &all_sizes())
}

fn sends_of_any_size_arrive_in_heap_memory(rig: &Rig) -> Outcome {
    send_each(rig, Kind::Heap, &all_sizes())
}

fn writes_and_reads_of_any_size_work_on_library_memory(rig: &Rig) -> Outcome {
    write_and_read_each(rig, Kind::Library, &all_sizes())
}

fn writes_and_reads_of_any_size_work_on_heap_memory(rig: &Rig) -> Outcome {
    write_and_read_each(rig, Kind::Heap, &all_sizes())
}

fn the_two_kinds_of_memory_mix(rig: &Rig) -> Outcome {
    const SIZES: [usize; 6] = [0, 9, 1500, 20_000, 100_001, 300_000];
    let kinds = if rig.is_active() { Kind::BOTH } else { [Kind::Heap, Kind::Library] };
    kinds
        .into_iter()
        .try_for_each(|kind| send_each(rig, kind, &SIZES).and_then(|()| write_and_read_each(rig, kind, &SIZES)))
}

fn every_small_size_arrives(rig: &Rig) -> Outcome {
    const COUNT: usize = 520;
    let link = rig.connect_with(|config| config.shape = shape(COUNT as u32))?;
    let pool = rig.zone.pool(COUNT, COUNT)?;
    if rig.is_active() {
        rig.meet()?;
    }
    for (mut buffer, len) in std::iter::from_fn(|| pool.take()).zip(0..) {
        buffer.assign(&pattern(len, len as usize))?;
        if rig.is_active() { link.post_send(buffer, len) } else { link.post_recv(buffer, len) }?;
    }
    if !rig.is_active() {
        rig.meet()?;
    }
    let queue = if rig.is_active() { &link.requests } else { &link.receives };
    (0..COUNT).try_for_each(|len| same_bytes(&succeeds(queue, len as u64)?.buffers[0], &pattern(len as u64, len)))
}

fn the_longest_lists_and_empty_segments_work(rig: &Rig) -> Outcome {
    let most = rig.limits().max_segments;
    let link =
        rig.connect_with(|config| (config.shape.max_request_segments, config.shape.max_recv_segments) = (most, most))?;
    let lists = [vec![1; most as usize], vec![5000; most as usize], vec![0, 3000, 0, 5], vec![0], vec![]];
    let lists = Vec::from_iter(lists.into_iter().filter(|lens| lens.len() <= most as usize));
    let rounds = Kind::BOTH.into_iter().flat_map(|kind| lists.iter().map(move |lens| (kind, lens)));
    let remote = if rig.is_active() {
        rig.hear_memory()?
    } else {
        rig.offer(Kind::Heap, &vec![0; 5000 * most as usize])?.remote()
    };
    for ((kind, lens), seed) in rounds.zip(0..) {
        log::debug!("{kind:?} memory in segments of {lens:?}");
        let message = pattern(seed, lens.iter().sum());
        let zeros = vec![0; message.len()];
        if !rig.is_active() {
            let receive = post(rig, &link, kind, None, lens, &zeros)?;
            rig.await_receives()?;
            receive.moved(link.received(0)?, &message)?;
            continue;
        }
        rig.await_receives()?;
        for work in [Work::Send, Work::Write(remote)] {
            post(rig, &link, kind, Some(work), lens, &message)?.moved(link.sent(0)?, &message)?;
        }
        // A read may have a lower limit. Its last segment then takes the place of those past it.
        let (kept, joined) = lens.split_at(lens.len().min(rig.limits().max_read_segments as usize - 1));
        let lens = [kept, Vec::from_iter(joined.iter().copied().reduce(|one, next| one + next)).as_slice()].concat();
        post(rig, &link, kind, Some(Work::Read(remote)), &lens, &zeros)?.moved(link.sent(0)?, &message)?;
    }
    Ok(())
}
