//! Bulk transfers, between two agents whose data goes over the adapter under test.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use udapl::bulk::{Agent, Batch, Descriptor, ErrorKind, Loan, Memory, Peer, Span, Strided};

use super::prelude::*;
use crate::rig::bulk::{NEEDS, PATHS, await_paths};

pub(super) const CASES: &[Case] = &[
    solo!(scattered_spans_move_both_ways_and_again, BULK_1).needs(NEEDS),
    solo!(one_batch_has_strided_spans_of_many_memories, BULK_1).needs(NEEDS),
    solo!(lent_pages_move_and_are_taken_back_finally, BULK_1, BULK_3).needs(NEEDS),
    solo!(a_stale_descriptor_fails_alone, BULK_2).needs(NEEDS),
    solo!(a_long_batch_holds_up_no_short_one_and_is_cancelled_alone, BULK_2).needs(NEEDS),
    solo!(batches_and_notifications_outlast_their_rails, BULK_1, BULK_4).needs(NEEDS),
    pair!(no_byte_changes_after_an_abort, BULK_3, FAIL_11).needs(NEEDS.union(Abilities::CROSS_PROCESS)),
];

const LEN: usize = 300_000;
const WHOLE: [Span; 1] = [Span { local: 0, remote: 0, len: LEN }];
const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

pub(super) struct Side {
    pub agent: Agent,
    pub peer: Peer,
}

impl Drop for Side {
    /// Later cases count descriptors.
    fn drop(&mut self) {
        let _ = self.peer.close().wait();
    }
}

pub(super) fn connect(rig: &Rig) -> Outcome<[Side; 2]> {
    let (near, far) = (rig.agent()?, rig.agent()?);
    let listener = far.listen("127.0.0.1:0").wait()?;
    let peer = near.connect(listener.local_addr()).wait()?;
    let sides = [Side { agent: near, peer }, Side { agent: far, peer: listener.accept().wait()? }];
    sides.iter().try_for_each(|side| await_paths(&side.peer)).map(|()| sides)
}

fn lend(side: &Side, seed: u64) -> Outcome<Loan> {
    Ok(side.agent.register(pattern(seed, LEN)).lend(.., BOTH)?)
}

fn reads(memory: &Memory, from: &Descriptor, count: usize) -> Outcome<Batch> {
    Ok(Batch::read(memory, from, WHOLE)?.repeated(count).timeout(2 * time_limit()))
}

fn scattered_spans_move_both_ways_and_again(rig: &Rig) -> Outcome {
    let [client, server] = connect(rig)?;
    let (mut random, mut spans, mut local) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    // The loan holds the same spans from its end backwards, with a gap after each.
    for len in (0..300).map(|index| [0, 1, 7, 64, 4096, 9000][index % 6] / (1 + index / 60)).chain([LEN]) {
        spans.push(Span { local, remote: 3 * LEN - local - len, len });
        local += len + 1;
    }
    random.shuffle(&mut spans);
    for (near, far, is_allocated) in [(&client, &server, false), (&server, &client, true)] {
        let memory = |side: &Side, len| {
            if is_allocated { side.agent.allocate(len) } else { Ok(side.agent.register(vec![0; len])) }
        };
        let (ours, theirs) = (memory(near, 3 * LEN)?, memory(far, 3 * LEN + 5)?);
        let loan = theirs.lend(5.., BOTH)?;
        let descriptor = Descriptor::from_bytes(&loan.descriptor().to_bytes())?;
        let write = Batch::write(&ours, &descriptor, spans.clone())?.notify(b"written");
        let read = Batch::read(&ours, &descriptor, spans.clone())?;
        let (mut expected, mut seen) = (vec![0; theirs.size()], vec![0; theirs.size()]);
        for seed in 0..2 {
            let (sent, mut kept) = (pattern(seed, ours.size()), vec![0; ours.size()]);
            for Span { local, remote, len } in &spans {
                expected[5 + remote..][..*len].copy_from_slice(&sent[*local..][..*len]);
                kept[*local..][..*len].copy_from_slice(&sent[*local..][..*len]);
            }
            ours.slice_mut(..)?.copy_from_slice(&sent);
            let written = near.peer.run(&write);
            check_eq!(far.peer.notification().wait()?.as_deref(), Some(&b"written"[..]));
            theirs.copy_to(0, &mut seen)?;
            same_bytes(&seen, &expected)?;
            written.wait()?;
            ours.slice_mut(..)?.fill(0);
            near.peer.run(&read).wait()?;
            same_bytes(&ours.slice(..)?, &kept)?;
        }
        same_bytes(&loan.take_back()?, &expected[5..])?;
        let moved: u64 = near.peer.paths().iter().map(|path| path.bytes).sum();
        check_eq!(moved, 4 * spans.iter().map(|span| span.len as u64).sum::<u64>());
    }
    Ok(())
}

fn one_batch_has_strided_spans_of_many_memories(rig: &Rig) -> Outcome {
    let [near, far] = connect(rig)?;
    let strided = |len, count, local_stride, remote_stride| Strided {
        local: 3,
        remote: 5,
        len,
        count,
        local_stride,
        remote_stride,
    };
    // Some of these go through a staging buffer when they are read, and some when they are written.
    let shapes = [
        strided(96, 1000, 96, 288),
        strided(96, 1000, 288, 96),
        strided(5000, 20, 6000, 9000),
        strided(1, 70, 2, 3000),
    ];
    let ours: Vec<_> = shapes.iter().map(|_| near.agent.register(pattern(9, LEN))).collect();
    let loans: Vec<_> = (0..shapes.len()).map(|index| lend(&far, index as u64)).collect::<Outcome<_>>()?;
    let (mut reads, mut writes) = (Batch::reads(), Batch::writes());
    for ((memory, loan), shape) in ours.iter().zip(&loans).zip(shapes) {
        reads.add(memory, &loan.descriptor(), [shape])?;
        writes.add(memory, &loan.descriptor(), [shape])?;
    }
    let copy = |shape: &Strided, local: &mut [u8], remote: &mut [u8], is_write: bool| {
        for index in 0..shape.count {
            let here = &mut local[shape.local + index * shape.local_stride..][..shape.len];
            let there = &mut remote[shape.remote + index * shape.remote_stride..][..shape.len];
            if is_write { there.copy_from_slice(here) } else { here.copy_from_slice(there) }
        }
    };
    near.peer.run(&reads.build()?).wait()?;
    for (index, (memory, shape)) in ours.iter().zip(&shapes).enumerate() {
        let mut expected = pattern(9, LEN);
        copy(shape, &mut expected, &mut pattern(index as u64, LEN), false);
        same_bytes(&memory.slice(..)?, &expected)?;
        memory.slice_mut(..)?.copy_from_slice(&pattern(8, LEN));
    }
    near.peer.run(&writes.build()?).wait()?;
    for (index, (loan, shape)) in loans.iter().zip(&shapes).enumerate() {
        let mut expected = pattern(index as u64, LEN);
        copy(shape, &mut pattern(8, LEN), &mut expected, true);
        same_bytes(&loan.take_back()?, &expected)?;
    }
    Ok(())
}

fn lent_pages_move_and_are_taken_back_finally(rig: &Rig) -> Outcome {
    const PAGE: usize = 10_000;
    let [near, far] = connect(rig)?;
    let (ours, theirs) = (near.agent.register(pattern(1, 3 * PAGE)), far.agent.register(vec![0; LEN]));
    let (pool, pages, mut seen) = (theirs.lend(.., BOTH)?, [7, 2, 20], vec![0; LEN]);
    let lend = || far.peer.lend(pages.map(|page| (&pool, page * PAGE..(page + 1) * PAGE)), Access::REMOTE_WRITE);
    let write = |to| Batch::write(&ours, &to, [Span { local: 0, remote: 0, len: 3 * PAGE }]);

    let (loan, mut expected) = (lend()?, vec![0; LEN]);
    for (page, bytes) in pages.iter().zip(pattern(1, 3 * PAGE).chunks(PAGE)) {
        expected[page * PAGE..][..PAGE].copy_from_slice(bytes);
    }
    for _ in 0..2 {
        near.peer.run(&write(loan.descriptor())?.notify(b"written")).wait()?;
        check!(far.peer.notification().wait()?.is_some());
    }
    check!(loan.try_revoke()?, "pages whose batch had ended were not back at once");
    theirs.copy_to(0, &mut seen)?;
    same_bytes(&seen, &expected)?;
    check_matches!(near.peer.run(&write(loan.descriptor())?).wait(), Err(error) if error.kind() == ErrorKind::Stale);

    let loan = lend()?;
    let endless = near.peer.run(&write(loan.descriptor())?.repeated(1 << 20));
    let moved = || near.peer.counters().bytes_written;
    let before = moved();
    eventually("the batch to move bytes", || Ok(moved() > before))?;
    loan.revoke()?;
    theirs.copy_from(0, &[9; LEN])?;
    check_matches!(endless.wait(), Err(error) if error.kind() == ErrorKind::Stale);
    near.peer.notify(b"last").wait()?;
    same_bytes(&pool.take_back()?, &[9; LEN])
}

fn a_stale_descriptor_fails_alone(rig: &Rig) -> Outcome {
    let [near, far] = connect(rig)?;
    let (lasting, kept) = (lend(&far, 1)?, near.agent.register(vec![0; LEN]));
    let memory = near.agent.register(vec![0; LEN]);
    // A descriptor may be stale before its first use, or become so in the middle of a batch.
    for (is_write, is_in_use) in [(false, false), (false, true), (true, false), (true, true)] {
        let loan = lend(&far, 2)?;
        let endless =
            if is_write { Batch::write } else { Batch::read }(&memory, &loan.descriptor(), WHOLE)?.repeated(1 << 20);
        let mut doomed = is_in_use.then(|| near.peer.run(&endless));
        near.peer.run(&reads(&kept, &lasting.descriptor(), 1)?).wait()?;
        kept.slice_mut(..)?.fill(0);
        let beside = near.peer.run(&reads(&kept, &lasting.descriptor(), 2)?);
        loan.take_back()?.fill(9);
        let doomed = doomed.take().unwrap_or_else(|| near.peer.run(&endless));
        check_matches!(doomed.wait(), Err(error) if error.kind() == ErrorKind::Stale);
        beside.wait()?;
        same_bytes(&kept.slice(..)?, &pattern(1, LEN))?;
        same_bytes(&loan.take_back()?, &[9; LEN])?;
    }
    Ok(())
}

fn a_long_batch_holds_up_no_short_one_and_is_cancelled_alone(rig: &Rig) -> Outcome {
    let [near, far] = connect(rig)?;
    let (loan, [large, small]) = (lend(&far, 1)?, [0; 2].map(|_| near.agent.register(vec![0; LEN])));
    let (endless, short) = (reads(&large, &loan.descriptor(), 1 << 20)?, reads(&small, &loan.descriptor(), 1)?);
    let mut long = near.peer.run(&endless);
    near.peer.run(&short).wait()?;
    check!(Pin::new(&mut long).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    check_matches!(large.slice(..1), Err(error) if error.kind() == ErrorKind::Busy);

    small.slice_mut(..)?.fill(0);
    let beside = near.peer.run(&short);
    long.cancel();
    check_matches!(long.wait(), Err(error) if error.kind() == ErrorKind::Cancelled);
    let late = near.peer.run(&endless.timeout(Duration::from_millis(5)).notify(b"never")).wait();
    check_matches!(late, Err(error) if error.kind() == ErrorKind::TimedOut && !error.is_in_doubt());
    large.slice_mut(..)?.fill(9);
    beside.wait()?;
    near.peer.notify(b"last").wait()?;
    check_eq!(far.peer.notification().wait()?.as_deref(), Some(&b"last"[..]));
    same_bytes(&small.slice(..)?, &pattern(1, LEN))?;
    same_bytes(&large.slice(..)?, &[9; LEN])
}

fn batches_and_notifications_outlast_their_rails(rig: &Rig) -> Outcome {
    const BATCHES: usize = 100;
    const PART: usize = LEN / BATCHES;
    let [near, far] = connect(rig)?;
    let (ours, theirs) = (near.agent.register(pattern(1, LEN)), far.agent.register(vec![0; LEN]));
    let (loan, mut transfers, mut arrived) = (theirs.lend(.., BOTH)?, Vec::new(), Vec::new());
    for index in 0..BATCHES {
        let span = Span { local: index * PART, remote: index * PART, len: PART };
        transfers.push(near.peer.run(&Batch::write(&ours, &loan.descriptor(), [span])?.notify(&[index as u8])));
        if index % 25 == 24 {
            // Either side cuts every path, while some batches have ended and others have not.
            transfers.swap_remove(0).wait()?;
            (0..PATHS).for_each(|path| [&near, &far][index / 25 % 2].peer.cut(path));
        }
    }
    let (sent, mut seen) = (pattern(1, LEN), [0; PART]);
    while arrived.len() < BATCHES {
        let index = usize::from(far.peer.notification().wait()?.unwrap_or_default()[0]);
        theirs.copy_to(index * PART, &mut seen)?;
        same_bytes(&seen, &sent[index * PART..][..PART])?;
        arrived.push(index);
    }
    transfers.into_iter().try_for_each(|transfer| transfer.wait())?;
    arrived.sort_unstable();
    check!(arrived.into_iter().eq(0..BATCHES), "a notification came twice");
    await_paths(&near.peer)?;
    check!(near.peer.paths().iter().all(|path| !path.cause.is_empty()), "a path was never cut");
    near.peer.close().wait()?;
    check_eq!(far.peer.notification().wait()?, None);
    Ok(())
}

fn no_byte_changes_after_an_abort(rig: &Rig) -> Outcome {
    crate::schedule::aborts::run(rig, 1, if rig.is_soft_roce() { 4 } else { 30 }).map(drop)
}
