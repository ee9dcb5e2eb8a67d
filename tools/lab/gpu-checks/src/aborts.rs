//! An abort, and the taking back of memory, are final with copies in flight.

use std::time::Duration;

use udapl::bulk::{Batch, ErrorKind, Span};

use crate::program::{self, Context, Hang};
use crate::rig::{BOTH_RIGHTS, PATIENCE, Rig, Route, await_that, linger, pages};

crate::cases! {
    no_byte_changes_after_a_seeded_abort;
    an_abort_waits_for_this_sides_copies,
    a_write_that_the_owners_gpu_holds_never_lands_over_a_later_one,
    a_loan_is_busy_while_its_gpu_is_hung,
    so_are_pages,
    so_is_a_peer,
    a_hung_gpu_holds_up_no_batch_on_the_host,
    a_copy_that_the_driver_refuses_fails_its_batch_alone,
}

const LEN: usize = 64 << 10;

/// `UDAPL_SEEDS` gives the number of runs.
fn no_byte_changes_after_a_seeded_abort(rig: &Rig) {
    let runs = std::env::var("UDAPL_SEEDS").map_or(rig.scale(240), |runs| runs.parse().unwrap());
    let (len, staged) = (rig.scale(2 << 20), rig.staged_gpu());
    let flushed = if program::has_stand_in() { program::NEEDS_FLUSHES } else { 0 };
    let all =
        [(Some(staged), None), (None, Some(staged)), (Some(flushed), Some(staged)), (Some(staged), Some(flushed))];
    let (pairs, mut failures) = (all.map(|places| rig.pair(places, len)), 0);
    for seed in 0..runs {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let (pair, is_write, way) = (&pairs[random.usize(..pairs.len())], random.bool(), random.u8(..3));
        let (source, target) = if is_write { (&pair.own, &pair.theirs) } else { (&pair.theirs, &pair.own) };
        let loan = pair.theirs.memory.lend(.., BOTH_RIGHTS).unwrap();
        let mut builder = if is_write { Batch::writes() } else { Batch::reads() };
        builder.add(&pair.own.memory, &loan.descriptor(), pages(len, 4096 << random.u8(..7))).unwrap();
        let (batch, delay) = (builder.build().unwrap(), Duration::from_micros(1 << random.u8(..13)));
        source.fill(1);
        target.fill(0);

        let transfer = rig.peer.run(&if way == 0 { batch.timeout(delay) } else { batch });
        std::thread::sleep(if way == 0 { Duration::ZERO } else { delay });
        match way {
            1 => transfer.cancel(),
            2 => await_that("the loan is back", || loan.revoke().is_ok()),
            _ => {}
        }
        let at_revoke = (way == 2 && is_write).then(|| target.read());
        let outcome = transfer.wait();
        if outcome.as_ref().is_err_and(|error| error.is_in_doubt()) {
            await_that("the loan is back", || loan.revoke().is_ok());
        }
        let at_end = at_revoke.unwrap_or_else(|| target.read());
        assert!(outcome.is_err() || at_end.iter().all(|byte| *byte == 1), "seed {seed}: a success left bytes out");
        failures += usize::from(outcome.is_err());

        rig.peer.notify(b"").wait().unwrap();
        rig.borrower.notification().wait().unwrap();
        [staged, flushed].into_iter().for_each(|gpu| Context::primary(gpu).synchronize());
        drop(loan);
        assert!(target.read() == at_end, "seed {seed}: bytes changed after {outcome:?}");
    }
    assert!(failures > 0, "no batch was aborted");
}

fn an_abort_waits_for_this_sides_copies(rig: &Rig) {
    let pair = rig.pair((Some(rig.staged_gpu()), None), LEN);
    for (is_write, cuts) in [(false, false), (false, true), (true, false), (true, true)] {
        let hang = Hang::of(rig.staged_gpu());
        let mut transfer = rig.peer.run(&pair.whole(is_write));
        hang.await_copy();
        transfer.cancel();
        if cuts && rig.route != Route::ToSelf {
            (0..rig.peer.paths().len()).for_each(|path| rig.peer.cut(path));
        }
        linger();
        assert!(transfer.try_wait().is_none());
        drop(hang);
        assert!(transfer.wait().err().is_none_or(|error| error.kind() == ErrorKind::Cancelled));
        assert_eq!(program::queued_copies(rig.staged_gpu()), 0);
    }
}

fn a_write_that_the_owners_gpu_holds_never_lands_over_a_later_one(rig: &Rig) {
    let pair = rig.pair((None, Some(rig.staged_gpu())), LEN);
    pair.own.fill(1);
    let hang = Hang::of(rig.staged_gpu());
    let mut transfer = rig.peer.run(&pair.whole(true));
    hang.await_copy();
    transfer.cancel();
    if rig.route == Route::ToSelf {
        // There the copy is this side's own.
        linger();
        return assert!(transfer.try_wait().is_none());
    }
    assert!(transfer.wait().unwrap_err().is_in_doubt());
    let mut end_of_doubt = rig.peer.notify(b"");
    pair.own.fill(2);
    let later = rig.peer.run(&pair.whole(true));
    linger();
    assert!(end_of_doubt.try_wait().is_none());
    drop(hang);
    end_of_doubt.wait().and(later.wait()).unwrap();
    Context::primary(rig.staged_gpu()).synchronize();
    assert!(pair.theirs.is_all(2));
}

fn a_loan_is_busy_while_its_gpu_is_hung(rig: &Rig) {
    let pair = rig.pair((None, Some(rig.staged_gpu())), LEN);
    let hang = Hang::of(rig.staged_gpu());
    let _transfer = rig.peer.run(&pair.whole(true));
    hang.await_copy();
    let busy = pair.loan.revoke().unwrap_err();
    assert!(busy.kind() == ErrorKind::Busy && busy.to_string().contains("GPU"), "{busy}");
    assert_eq!(pair.theirs.memory.unregister::<udapl::gpu::cuda::Allocation>().unwrap_err().kind(), ErrorKind::Busy);
    drop(hang);
    await_that("the loan is back", || pair.loan.revoke().is_ok());
    assert_eq!(program::queued_copies(rig.staged_gpu()), 0);
}

fn so_are_pages(rig: &Rig) {
    let pair = rig.pair((None, Some(rig.staged_gpu())), LEN);
    let lent = rig.borrower.lend([(&pair.loan, 0..4096)], BOTH_RIGHTS).unwrap();
    let batch = Batch::write(&pair.own.memory, &lent.descriptor(), [Span { local: 0, remote: 0, len: 4096 }]).unwrap();
    let hang = Hang::of(rig.staged_gpu());
    let _transfer = rig.peer.run(&batch);
    hang.await_copy();
    assert_eq!(lent.revoke().unwrap_err().kind(), ErrorKind::Busy);
    drop(hang);
    await_that("the pages are back", || lent.revoke().is_ok());
    assert_eq!(program::queued_copies(rig.staged_gpu()), 0);
}

fn so_is_a_peer(rig: &Rig) {
    let pair = rig.pair((None, Some(rig.staged_gpu())), LEN);
    let hang = Hang::of(rig.staged_gpu());
    let _transfer = rig.peer.run(&pair.whole(true));
    hang.await_copy();
    assert_eq!(rig.borrower.close().wait().unwrap_err().kind(), ErrorKind::Busy);
    drop(hang);
    await_that("the peer has closed", || rig.borrower.close().wait().is_ok());
    assert_eq!(program::queued_copies(rig.staged_gpu()), 0);
}

fn a_hung_gpu_holds_up_no_batch_on_the_host(rig: &Rig) {
    let (gpu, len) = (rig.staged_gpu(), rig.scale(8 << 20));
    let (host, spans) = (rig.pair((None, None), len), pages(len, 4096));
    for places in [(Some(gpu), None), (None, Some(gpu))] {
        let pair = rig.pair(places, len);
        for is_write in [true, false] {
            let hang = Hang::of(gpu);
            let transfer = rig.peer.run(&pair.batch(is_write, &spans).timeout(PATIENCE));
            hang.await_copy();
            rig.check_both_ways(&host, &spans);
            drop(hang);
            transfer.wait().unwrap();
        }
    }
}

fn a_copy_that_the_driver_refuses_fails_its_batch_alone(rig: &Rig) {
    let (gpu, spans) = (rig.staged_gpu(), pages(LEN, 4096));
    for places in [(Some(gpu), None), (None, Some(gpu))] {
        let pair = rig.pair(places, LEN);
        for is_write in [true, false] {
            let hang = Hang::of(gpu);
            program::fail_copy(gpu, 5);
            let mut transfer = rig.peer.run(&pair.batch(is_write, &spans));
            hang.await_copy();
            linger();
            assert!(transfer.try_wait().is_none(), "it ended with four copies queued");
            drop(hang);
            let failure = transfer.wait().unwrap_err().to_string();
            assert!(failure.contains("a copy on cuda:3 failed") && failure.contains("CUDA error 999"), "{failure}");
        }
        rig.check_both_ways(&pair, &spans);
    }
}
