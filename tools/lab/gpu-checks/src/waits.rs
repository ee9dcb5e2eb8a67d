//! Batches that wait for the program's work on a GPU.

use std::time::Duration;

use udapl::bulk::{Batch, ErrorKind, Span};
use udapl::gpu::cuda;

use crate::program::Context;
use crate::rig::{BOTH_RIGHTS, PATIENCE, Rig, linger};

crate::cases! {
    a_batch_begins_after_its_stream_or_event_and_others_pass_it,
    a_notification_alone_waits_too,
    a_loan_holds_peers_batches_until_its_event_or_its_end,
    a_batch_that_waits_can_be_aborted,
    another_threads_capture_of_a_graph_goes_on;
}

const LEN: usize = 64 << 10;

fn a_batch_begins_after_its_stream_or_event_and_others_pass_it(rig: &Rig) {
    let ([pair, other], stream) = ([0; 2].map(|_| rig.pair((Some(0), None), LEN)), Context::primary(0).stream());
    rig.run(&pair.whole(true));
    rig.run(&other.whole(true));
    for way in 1..=3 {
        let kernel = stream.block();
        stream.fill(pair.own.address(), way, LEN);
        // SAFETY: neither the stream nor the event is ever destroyed.
        let event = unsafe {
            match way {
                1 => pair.own.memory.gpu().unwrap().record(stream.handle),
                2 => cuda::record(stream.handle),
                _ => cuda::event(stream.record()),
            }
        };
        let mut transfer = rig.peer.run(&pair.whole(true).after(event.unwrap()).timeout(PATIENCE));
        rig.run(&other.whole(true));
        assert!(transfer.try_wait().is_none());
        drop(kernel);
        transfer.wait().unwrap();
        assert!(pair.theirs.is_all(way));
    }
}

fn a_notification_alone_waits_too(rig: &Rig) {
    let stream = Context::primary(0).stream();
    let kernel = stream.block();
    // SAFETY: the stream is never destroyed.
    let transfer = rig.peer.run(&Batch::EMPTY.notify(b"ready").after(unsafe { cuda::record(stream.handle) }.unwrap()));
    linger();
    assert!(rig.borrower.try_notification().is_none());
    drop(kernel);
    transfer.wait().unwrap();
    assert_eq!(rig.borrower.notification().wait().unwrap().unwrap(), b"ready");
}

fn a_loan_holds_peers_batches_until_its_event_or_its_end(rig: &Rig) {
    let (pair, stream) = (rig.pair((None, Some(0)), LEN), Context::primary(0).stream());
    let kernel = stream.block();
    stream.fill(pair.theirs.address(), 7, LEN);
    let [(_kept, mut read), (revoked, refused)] = [0; 2].map(|_| {
        // SAFETY: the stream is never destroyed.
        let event = unsafe { cuda::record(stream.handle) }.unwrap();
        let loan = pair.theirs.memory.lend(.., BOTH_RIGHTS).unwrap().after(event).unwrap();
        let batch = Batch::read(&pair.own.memory, &loan.descriptor(), [Span { local: 0, remote: 0, len: LEN }]);
        (loan, rig.peer.run(&batch.unwrap().timeout(PATIENCE)))
    });
    linger();
    drop(revoked);
    assert_eq!(refused.wait().unwrap_err().kind(), ErrorKind::Stale);
    assert!(read.try_wait().is_none());
    drop(kernel);
    read.wait().unwrap();
    assert!(pair.own.is_all(7));
}

fn a_batch_that_waits_can_be_aborted(rig: &Rig) {
    let (pair, stream) = (rig.pair((Some(0), None), LEN), Context::primary(0).stream());
    pair.theirs.fill(1);
    let kernel = stream.block();
    // SAFETY: the stream is never destroyed.
    let batch = pair.whole(false).after(unsafe { cuda::record(stream.handle) }.unwrap());
    let late = rig.peer.run(&batch.clone().timeout(Duration::from_millis(20))).wait().unwrap_err();
    assert!(late.kind() == ErrorKind::TimedOut && late.to_string().contains("earlier work on the GPU"), "{late}");
    let cancelled = rig.peer.run(&batch);
    cancelled.cancel();
    assert_eq!(cancelled.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    drop(kernel);
    linger();
    assert!(pair.own.is_all(0));
}

fn another_threads_capture_of_a_graph_goes_on(rig: &Rig) {
    let (pair, stream) = (rig.pair((Some(rig.staged_gpu()), None), LEN), Context::primary(0).stream());
    pair.theirs.fill(1);
    stream.capture(|| {
        rig.run(&pair.whole(false));
        // SAFETY: the stream is never destroyed.
        let refusal = unsafe { cuda::record(stream.handle) }.err().unwrap();
        assert!(refusal.to_string().contains("capturing a graph"));
    });
    assert!(pair.own.is_all(1));
}
