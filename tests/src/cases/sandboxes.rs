//! Processes that fork, or that give up system calls.

use std::{io, thread};

use super::prelude::*;
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    pair!(a_forked_childs_writes_do_not_reach_its_parent, MEM_4),
    pair!(transfers_go_on_when_the_kernels_copy_calls_are_refused, MEM_5, DTO_3).needs(Abilities::WAITING_SENDS),
];

const LEN: usize = 100_000;

fn a_forked_childs_writes_do_not_reach_its_parent(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let mut buffers = [rig.message(1, 64)?, rig.message(2, LEN)?];
    let exposed = rig.zone.expose(64, EVERY_RIGHT)?;
    // SAFETY: the child only writes to memory and exits, which needs no lock that another thread may have held.
    let child = unsafe { libc::fork() };
    if child == 0 {
        buffers.iter_mut().for_each(|buffer| buffer.fill(0));
        std::hint::black_box((&buffers, exposed.store(0, 1).is_ok()));
        // SAFETY: the call has no preconditions.
        unsafe { libc::_exit(0) };
    }
    // SAFETY: the status may be null. It is not checked, since a card's driver may keep registered pages from a child.
    let has_ended = child > 0 && unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) } == child;
    check!(has_ended, "{}", io::Error::last_os_error());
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

/// Has `process_vm_readv` and `process_vm_writev` fail on this thread, as a sandbox's filter does.
fn refuse_copy_calls() -> Outcome {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let skip_if = |call: libc::c_long, steps| step(libc::BPF_JMP | libc::BPF_JEQ, steps, call as u32);
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        skip_if(libc::SYS_process_vm_readv, 2),
        skip_if(libc::SYS_process_vm_writev, 1),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel only reads the program, which lives until the call returns.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(Stop::skipped(format!("no system call can be filtered here: {}", io::Error::last_os_error()))),
    }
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
