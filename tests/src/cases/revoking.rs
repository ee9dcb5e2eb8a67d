//! Taking memory back while the other side is still using it.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(no_write_lands_once_its_region_is_freed, ABI_18, MEM_1),
    pair!(no_write_lands_once_its_connection_is_ended, ABI_18, EP_27),
    pair!(a_waiting_send_reads_nothing_from_a_freed_region, ABI_18, OBJ_4).needs(Abilities::WAITING_SENDS),
    pair!(regions_that_come_and_go_are_never_confused, MEM_1, ABI_18),
];

const LEN: usize = 1 << 17;

/// The active side writes without a pause. The passive side calls `revoke`, and at once reuses the memory.
fn writes_are_stopped_by(rig: &Rig, revoke: fn(&Link, &Target) -> Result<()>) -> Outcome {
    for kind in Kind::BOTH.repeat(2) {
        let link = rig.connect()?;
        if rig.is_active() {
            let remote = rig.hear_memory()?;
            for _ in 0..4 {
                link.post_write(rig.zone.buffer_from(&[1; LEN])?, remote, 0)?;
            }
            while let Completion { result: Ok(()), buffers, .. } = completion(&link.requests)? {
                link.post_write(buffers, remote, 0)?;
            }
            rig.meet()?;
        } else {
            let target = rig.offer(kind, &[0; LEN])?;
            eventually("the first write", || Ok(target.read(0, 1)? == [1]))?;
            revoke(&link, &target)?;
            // From the end, to meet a copy that is still running.
            (0..LEN).step_by(4096).rev().try_for_each(|offset| target.write(offset, &[2; 4096]))?;
            rig.meet()?;
            target.holds(&[2; LEN])?;
        }
    }
    Ok(())
}

fn no_write_lands_once_its_region_is_freed(rig: &Rig) -> Outcome {
    writes_are_stopped_by(rig, |_, target| target.free())
}

fn no_write_lands_once_its_connection_is_ended(rig: &Rig) -> Outcome {
    writes_are_stopped_by(rig, |link, _| link.disconnect(Close::Abrupt))
}

fn a_waiting_send_reads_nothing_from_a_freed_region(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        let heap = rig.heap(LEN, Access::empty())?;
        heap.write(0, &pattern(0, LEN));
        link.post_heap(Some(Work::Send), &[heap.piece(0, LEN)], 0)?;
        pause();
        heap.region.free()?;
        heap.write(0, &pattern(1, LEN));
        rig.meet()?;
        return completion(&link.requests).map(drop);
    }
    rig.meet()?;
    link.post_recv(rig.buffer(LEN)?, 0)?;
    // The message may have left in time. If not, it must fail.
    let done = completion(&link.receives)?;
    done.result.map_or(Ok(()), |()| same_bytes(&done.buffers[0], &pattern(0, LEN)))
}

fn regions_that_come_and_go_are_never_confused(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    // Later regions tend to get the addresses, and the places in tables, of those that were freed.
    for round in 0..3 {
        let seeds = 40 * round..40 * (round + 1);
        let len = |seed: u64| 100 + 700 * (seed as usize % 13);
        if rig.is_active() {
            for seed in seeds {
                let remote = rig.hear_memory()?;
                link.post_read(rig.buffer(len(seed))?, remote, 0)?;
                same_bytes(&link.sent(0)?.buffers[0], &vec![0; len(seed)])?;
                link.post_write(rig.message(seed, len(seed))?, remote, 1)?;
                link.sent(1)?;
            }
            rig.meet()?;
            continue;
        }
        let regions = seeds.clone().map(|seed| rig.zone.expose(len(seed), EVERY_RIGHT)).collect::<Result<Vec<_>>>()?;
        regions.iter().for_each(|region| rig.tell_memory(region.remote()));
        rig.meet()?;
        for (region, seed) in regions.into_iter().zip(seeds) {
            Target::Library(region).holds(&pattern(seed, len(seed)))?;
        }
    }
    Ok(())
}
