//! Keys, ranges, rights and zones, on both sides of an operation.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(a_wrong_remote_key_is_refused, DTO_6, DTO_7, EP_15),
    pair!(a_failure_is_reported_as_broken_even_if_it_is_read_late, EP_15, DTO_7),
    pair!(a_remote_range_is_enforced_to_the_byte, MEM_1, DTO_7),
    pair!(each_remote_right_is_enforced, MEM_2, DTO_7),
    pair!(memory_of_another_zone_is_out_of_reach, MEM_1, DTO_7),
    pair!(freed_memory_is_out_of_reach, MEM_1, ABI_18),
    pair!(serving_a_read_gives_no_right_to_the_readers_memory, MEM_2),
    pair!(one_right_is_enough, MEM_2),
    pair!(a_bad_local_segment_fails_its_request, DTO_6, DTO_7, MEM_2, DTO_4),
    pair!(a_receive_never_touches_freed_or_read_only_memory, ABI_18, OBJ_4, MEM_2),
    solo!(an_empty_or_huge_region_is_refused, MEM_1, FAIL_7),
];

/// The size of each target.
pub(super) const SIZE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Touch {
    Write,
    Read,
    Add,
}

impl Touch {
    /// Those that the provider offers.
    pub fn all(rig: &Rig) -> Vec<Self> {
        [Self::Write, Self::Read].into_iter().chain(rig.can(Abilities::ATOMICS).then_some(Self::Add)).collect()
    }

    pub fn right(self) -> Access {
        match self {
            Self::Write => Access::REMOTE_WRITE,
            Self::Read => Access::REMOTE_READ,
            Self::Add => Access::REMOTE_ATOMIC,
        }
    }

    /// Posts it on 8 bytes. If it is carried out, it changes either the target or its own buffer of ones.
    fn post(self, rig: &Rig, link: &Link, at: RemoteMemory) -> Outcome {
        let work = match self {
            Self::Write => Work::Write(at),
            Self::Read => Work::Read(at),
            Self::Add => Work::FetchAdd(at, 1),
        };
        Ok(link.post(work, rig.zone.buffer_from(&[1; 8])?, 0, PostFlags::empty())?)
    }

    /// The active side's half of an access that must work.
    #[track_caller]
    pub fn succeeds(self, rig: &Rig, link: &Link) -> Outcome {
        self.post(rig, link, rig.hear_memory()?)?;
        link.sent(0)?;
        rig.meet()
    }

    /// The active side's half of an access that must fail and break the connection.
    #[track_caller]
    pub fn is_refused(self, rig: &Rig, link: &Link) -> Outcome {
        let (at, next) = (rig.hear_memory()?, rig.buffer(8)?);
        log::debug!("trying {self:?} at {at:x?}");
        self.post(rig, link, at)?;
        link.post_send(next, 1)?;
        same_bytes(&ends(&link.requests, 0, Err(DtoStatus::RemoteAccess))?.buffers[0], &[1; 8])?;
        flushed(&link.requests, 1)?;
        link.changes(Broken)?;
        rig.meet()
    }
}

/// The passive side's half of [`Touch::succeeds`].
pub(super) fn allow(rig: &Rig, at: RemoteMemory) -> Outcome {
    rig.tell_memory(at);
    rig.meet()
}

/// The passive side's half of [`Touch::is_refused`].
#[track_caller]
pub(super) fn refuse(rig: &Rig, link: &Link, target: &Target, at: RemoteMemory) -> Outcome {
    target.write(0, &pattern(9, SIZE))?;
    rig.post_receives(link, 0..1)?;
    rig.tell_memory(at);
    rig.meet()?;
    target.holds(&pattern(9, SIZE))?;
    eventually("the target's connection to end", || Ok(link.state() == EpState::Disconnected))?;
    flushed(&link.receives, 0).map(drop)
}

/// Tries each operation on each kind of memory, at what `offer` returns for it.
fn each_is_refused(rig: &Rig, offer: impl Fn(Kind, Touch) -> Outcome<(Target, RemoteMemory)>) -> Outcome {
    for (kind, touch) in
        Kind::BOTH.into_iter().flat_map(|kind| Touch::all(rig).into_iter().map(move |touch| (kind, touch)))
    {
        let link = rig.connect()?;
        if rig.is_active() {
            log::debug!("the target is {kind:?} memory");
            touch.is_refused(rig, &link)?;
        } else {
            let (target, at) = offer(kind, touch)?;
            refuse(rig, &link, &target, at)?;
            target.free()?;
        }
    }
    Ok(())
}

fn spoiled(rig: &Rig, kind: Kind, spoil: impl Fn(RemoteMemory) -> RemoteMemory) -> Outcome<(Target, RemoteMemory)> {
    let target = rig.target(kind, SIZE, EVERY_RIGHT)?;
    let at = spoil(target.remote());
    Ok((target, at))
}

/// On iWARP a read shows the peer a key with which to write the response.
fn serving_a_read_gives_no_right_to_the_readers_memory(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        rig.offer(Kind::Library, &pattern(1, 8))?;
        return Touch::Write.is_refused(rig, &link);
    }
    let heap = rig.heap(SIZE, Access::LOCAL_WRITE)?;
    link.post_heap(Some(Work::Read(rig.hear_memory()?)), &[heap.piece(64, 8)], 0)?;
    link.sent(0)?;
    same_bytes(&heap.read(64, 8), &pattern(1, 8))?;
    let at = RemoteMemory { key: heap.region.local_key(), ..heap.region.remote() };
    refuse(rig, &link, &Target::Heap(heap), at)
}

fn a_wrong_remote_key_is_refused(rig: &Rig) -> Outcome {
    let neighbour = rig.target(Kind::Library, SIZE, EVERY_RIGHT)?.remote();
    each_is_refused(rig, |kind, touch| {
        spoiled(rig, kind, |right| {
            let key = match touch {
                Touch::Write => right.key ^ 1,
                Touch::Read => right.key ^ 1 << 30,
                Touch::Add => neighbour.key,
            };
            RemoteMemory { key, ..right }
        })
    })
}

fn a_failure_is_reported_as_broken_even_if_it_is_read_late(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        Touch::Read.post(rig, &link, rig.hear_memory()?)?;
        rig.meet()?;
        // On a slow machine the disconnect may come before the failure.
        let ending = (connection_event(&link.events)?.change, completion(&link.requests)?.result);
        check_matches!(ending, (Broken, Err(DtoStatus::RemoteAccess)) | (Disconnected, Err(DtoStatus::Flushed)));
        return Ok(());
    }
    rig.tell_memory(rig.target(Kind::Heap, SIZE, Access::empty())?.remote());
    rig.meet()?;
    std::thread::sleep(3 * MOMENT);
    Ok(link.disconnect(Close::Abrupt)?)
}

fn a_remote_range_is_enforced_to_the_byte(rig: &Rig) -> Outcome {
    let step = |touch| if touch == Touch::Add { 8 } else { 1 };
    each_is_refused(rig, |kind, touch| spoiled(rig, kind, |right| right.at(SIZE as u64 - 8 + step(touch))))?;
    each_is_refused(rig, |kind, touch| {
        spoiled(rig, kind, |right| match (kind, touch) {
            // The end of this range wraps round to a small number.
            (Kind::Library, Touch::Read) => RemoteMemory { address: u64::MAX - 3, ..right },
            _ => RemoteMemory { address: right.address - step(touch), ..right },
        })
    })
}

fn each_remote_right_is_enforced(rig: &Rig) -> Outcome {
    each_is_refused(rig, |kind, touch| {
        let target = rig.target(kind, SIZE, EVERY_RIGHT - touch.right())?;
        let at = target.remote();
        Ok((target, at))
    })
}

fn memory_of_another_zone_is_out_of_reach(rig: &Rig) -> Outcome {
    let zone = rig.adapter.create_zone()?;
    each_is_refused(rig, |kind, _| {
        let target = rig.target_in(&zone, kind, SIZE, EVERY_RIGHT)?;
        let at = target.remote();
        Ok((target, at))
    })
}

fn freed_memory_is_out_of_reach(rig: &Rig) -> Outcome {
    for kind in Kind::BOTH {
        for touch in Touch::all(rig) {
            // The key is used first, so that a provider that remembers keys has to forget this one.
            let link = rig.connect()?;
            if rig.is_active() {
                touch.succeeds(rig, &link)?;
                touch.is_refused(rig, &link)?;
            } else {
                let target = rig.target(kind, SIZE, EVERY_RIGHT)?;
                allow(rig, target.remote())?;
                target.free()?;
                let _successor = rig.target(kind, SIZE, EVERY_RIGHT)?;
                refuse(rig, &link, &target, target.remote())?;
            }
        }
    }
    Ok(())
}

fn one_right_is_enough(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        for touch in Touch::all(rig) {
            if rig.is_active() {
                touch.succeeds(rig, &link)?;
            } else {
                allow(rig, rig.target(kind, SIZE, touch.right())?.remote().at(SIZE as u64 - 8))?;
            }
        }
    }
    let source = rig.heap(SIZE, Access::empty())?;
    source.write(0, &pattern(1, SIZE));
    link.post_recv(rig.buffer(SIZE)?, 0)?;
    rig.await_receives()?;
    link.post_heap(Some(Work::Send), &[source.piece(0, SIZE)], 0)?;
    link.sent(0)?;
    same_bytes(&link.received(0)?.buffers[0], &pattern(1, SIZE))
}

fn a_bad_local_segment_fails_its_request(rig: &Rig) -> Outcome {
    // Each segment is too long to be copied inline, which skips these checks.
    let other_zone = rig.adapter.create_zone()?;
    let (heap, read_only) = (rig.heap(SIZE, Access::LOCAL_WRITE)?, rig.heap(SIZE, Access::empty())?);
    let foreign = rig.heap_in(&other_zone, SIZE, Access::LOCAL_WRITE)?;
    let wrong_key = heap.piece(0, SIZE).with_key(heap.region.local_key() ^ 1);
    let target = rig.offer(Kind::Heap, &pattern(1, SIZE))?;
    let remote = rig.hear_memory()?;
    let posts = [
        ("a wrong key", Work::Send, wrong_key),
        ("a wrong key", Work::Read(remote), wrong_key),
        ("a range past the end", Work::Write(remote), heap.piece(SIZE - 255, 256)),
        ("another zone", Work::Write(remote), foreign.piece(0, SIZE)),
        ("no right to write", Work::Read(remote), read_only.piece(0, SIZE)),
    ];
    for (fault, work, piece) in posts {
        let link = rig.connect()?;
        if rig.is_active() {
            log::debug!("trying {:?} with {fault}", work.op());
            // SAFETY: the rig keeps the memory of every piece, and nothing borrows it.
            unsafe { link.post_raw(&work, &[piece.segment()], 0, PostFlags::SUPPRESS) }?;
            rig.fails_locally(&link.requests, 0, DtoStatus::LocalProtection)?;
            link.changes(Broken)?;
        } else {
            link.post_recv(rig.buffer(SIZE)?, 0)?;
            flushed(&link.receives, 0)?;
        }
    }
    same_bytes(&[heap.read(0, SIZE), read_only.read(0, SIZE)].concat(), &[0; 2 * SIZE])?;
    target.holds(&pattern(1, SIZE))
}

fn a_receive_never_touches_freed_or_read_only_memory(rig: &Rig) -> Outcome {
    for (len, freed) in [(8, true), (100_000, true), (8, false)] {
        let link = rig.connect()?;
        if rig.is_active() {
            rig.meet()?;
            link.post_send(rig.message(0, len)?, 0)?;
            completion(&link.requests)?;
            check_matches!(connection_event(&link.events)?.change, Broken | Disconnected);
            continue;
        }
        let heap = rig.heap(len, if freed { Access::LOCAL_WRITE } else { Access::empty() })?;
        link.post_heap(None, &[heap.piece(0, len)], 0)?;
        if freed {
            heap.region.free()?;
        }
        rig.meet()?;
        rig.fails_locally(&link.receives, 0, DtoStatus::LocalProtection)?;
        same_bytes(&heap.read(0, len), &vec![0; len])?;
    }
    Ok(())
}

fn an_empty_or_huge_region_is_refused(rig: &Rig) -> Outcome {
    check_matches!(rig.zone.expose(0, EVERY_RIGHT), Err(Error::Invalid { .. }));
    let most = rig.limits().max_region;
    if let Some(more) = usize::try_from(most).ok().and_then(|most| most.checked_add(1)) {
        check_matches!(rig.zone.expose(more, EVERY_RIGHT), Err(Error::TooLarge { limit, .. }) if limit == most);
    }
    let (heap, exposed) = (rig.heap(3, EVERY_RIGHT)?, rig.zone.expose(3, EVERY_RIGHT)?);
    check_eq!((heap.region.remote().address, heap.region.remote().len), (heap.piece(0, 3).segment().address, 3));
    check_matches!(exposed.write(1, &[0; 3]), Err(Error::TooLarge { .. }));
    Ok(())
}
