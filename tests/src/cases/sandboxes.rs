//! Processes that fork, or that give up system calls.

use std::thread;

use super::prelude::*;
use crate::os::{in_forked_child, refuse_copy_calls};

pub(super) const CASES: &[Case] = &[
    pair!(a_forked_childs_writes_do_not_reach_its_parent, MEM_4),
    pair!(transfers_go_on_when_the_kernels_copy_calls_are_refused, MEM_5, DTO_3).needs(Abilities::WAITING_SENDS),
];

const LEN: usize = 100_000;

fn a_forked_childs_writes_do_not_reach_its_parent(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let mut buffers = [rig.message(1, 64)?, rig.message(2, LEN)?];
    let exposed = rig.zone.expose(64, EVERY_RIGHT)?;
    // The child may die of this, since a card's driver may keep registered pages from it.
    let write = || {
        buffers.iter_mut().for_each(|buffer| buffer.fill(0));
        std::hint::black_box((&buffers, exposed.store(0, 1).is_ok()));
    };
    // SAFETY: it only writes to memory.
    unsafe { in_forked_child(write) }?;
    check_eq!(exposed.load(0)?, 0);
    for (buffer, seed) in buffers.into_iter().zip(1..) {
        let expected = pattern(seed, buffer.len());
        link.post_recv(rig.buffer(LEN)?, seed)?;
        rig.await_receives()?;
        link.post_send(buffer, seed)?;
        same_bytes(&link.received(seed)?.buffers[0], &expected)?;
        same_bytes(&link.sent(seed)?.buffers[0], &expected)?;
    }
    Ok(())
}

/// Heap memory is written, read back and sent, several times, since the first use of a key may take a path of its own.
fn use_heaps(rig: &Rig, link: &Link, remote: RemoteMemory, seeds: std::ops::Range<u64>) -> Outcome {
    let heap = rig.heap(LEN, Access::LOCAL_WRITE)?;
    for seed in seeds {
        heap.write(0, &pattern(seed, LEN));
        link.post_heap(Some(Work::Send), &[heap.piece(0, LEN)], seed)?;
        rig.meet()?;
        // The message is waiting, so this thread takes it.
        link.post_recv(rig.buffer(LEN)?, seed)?;
        same_bytes(&link.received(seed)?.buffers[0], &pattern(seed, LEN))?;
        link.sent(seed)?;
        link.post_heap(Some(Work::Write(remote)), &[heap.piece(0, LEN)], seed)?;
        link.post_read(rig.buffer(LEN)?, remote, seed)?;
        link.sent(seed)?;
        same_bytes(&link.sent(seed)?.buffers[0], &pattern(seed, LEN))?;
    }
    Ok(())
}

fn transfers_go_on_when_the_kernels_copy_calls_are_refused(rig: &Rig) -> Outcome {
    // The first connection finds out on a send, and the second on a write.
    let links = [rig.connect()?, rig.connect()?];
    rig.offer(Kind::Heap, &[0; LEN])?;
    let remote = rig.hear_memory()?;
    links.iter().try_for_each(|link| use_heaps(rig, link, remote, 0..2))?;
    let in_sandbox = || {
        refuse_copy_calls()?;
        links[1].post_write(rig.message(9, LEN)?, remote, 0)?;
        links[1].post_read(rig.buffer(LEN)?, remote, 1)?;
        links[1].sent(0)?;
        same_bytes(&links[1].sent(1)?.buffers[0], &pattern(9, LEN))?;
        links.iter().try_for_each(|link| use_heaps(rig, link, remote, 2..4))
    };
    thread::scope(|scope| joined(scope.spawn(in_sandbox)))
}
