//! GPUDirect RDMA and its fall-backs, under the profile that `UDAPL_CARD` names. The host has `rxe0` on a PCI device, and `rxe1`
//! on none. Under `mlx5-peermem`, sysfs shows that module.

use udapl::bulk::{Path, Transport};

use crate::moving::pair_in;
use crate::program::{self, CANNOT_FLUSH, Context, NEEDS_FLUSHES, NO_DMA_BUF, NO_GPUDIRECT};
use crate::rig::{Pair, Rig, await_that, pages, span, warnings};

crate::cases! {
    ;
    the_nearest_card_reaches_what_it_can_and_the_rest_is_staged_with_one_warning,
    a_card_that_reaches_a_gpu_comes_before_shm,
    a_cards_last_writes_are_flushed_when_its_connection_or_the_loan_ends,
}

const LEN: usize = 64 << 10;

fn profile() -> String {
    std::env::var("UDAPL_CARD").unwrap()
}

fn has_gpudirect() -> bool {
    profile() != "mlx5"
}

/// The first would be sent inline.
fn move_short_and_long(rig: &Rig, pair: &Pair) {
    rig.check_both_ways(pair, &[span(1, 2, 8)]);
    rig.check_both_ways(pair, &pages(40_000, 4000));
}

fn the_nearest_card_reaches_what_it_can_and_the_rest_is_staged_with_one_warning(_: &Rig) {
    let card = (!has_gpudirect()).then_some("nvidia_peermem is not loaded");
    let no_dma_buf = (profile() != "mlx5-peermem").then_some("by dma-buf, the GPU's driver has none");
    for (gpu, kind, refusal) in [
        (0, "plain", card),
        (0, "pooled", card),
        (NEEDS_FLUSHES, "plain", card),
        (NO_DMA_BUF, "plain", no_dma_buf),
        (0, "managed", Some("managed")),
        (NO_GPUDIRECT, "plain", Some("no GPUDirect")),
        (CANNOT_FLUSH, "plain", Some("need a flush")),
    ] {
        let (rig, context) = (Rig::new(crate::Route::By(Transport::Rdma)), Context::create(gpu));
        let pairs = [0; 2].map(|_| pair_in(&rig, context, kind));
        pairs.iter().for_each(|pair| move_short_and_long(&rig, pair));
        let (access, warnings) = (pairs[0].own.memory.card_access().unwrap(), warnings());
        let about = format!("cuda:{gpu}, {kind}: {access:?}, {warnings:?}");
        assert!(
            access.len() == 1 && access[0].card == "rxe0" && access[0].refusal.is_some() == refusal.is_some(),
            "{about}"
        );
        let of_gpus: Vec<_> = warnings.iter().filter(|warning| warning.contains("cuda:")).collect();
        if let Some(cause) = refusal {
            assert!(of_gpus.len() == 2 && of_gpus.iter().all(|warning| warning.contains(cause)), "{about}");
            assert_eq!(rig.staged(), [4 * 40_008; 2], "{about}");
        } else {
            assert!(of_gpus.is_empty() && rig.staged() == [0; 2], "{about}");
            assert_eq!(rig.peer.paths().iter().filter(|path| path.bytes > 0).count(), 1, "{about}");
        }
    }
}

fn a_card_that_reaches_a_gpu_comes_before_shm(_: &Rig) {
    let rig = Rig::with(&Transport::ALL);
    // A connect that has shm does not wait for cards.
    let is_measured = |path: &Path| path.transport != Transport::Rdma || path.speed > 0.0;
    await_that("the cards have been probed", || rig.peer.paths().iter().all(is_measured));
    for (places, is_direct) in
        [((Some(0), None), has_gpudirect()), ((None, Some(0)), has_gpudirect()), ((None, None), false)]
    {
        let on_shm = || rig.peer.paths().iter().find(|path| path.transport == Transport::Shm).unwrap().bytes;
        let before = on_shm();
        rig.check_both_ways(&rig.pair(places, LEN), &pages(LEN, 4096));
        assert_eq!(on_shm() - before, if is_direct { 0 } else { 2 * LEN as u64 });
    }
}

fn a_cards_last_writes_are_flushed_when_its_connection_or_the_loan_ends(rig: &Rig) {
    let pair = rig.pair((None, Some(NEEDS_FLUSHES)), LEN);
    rig.run(&pair.whole(true));
    let first_byte = || pair.theirs.read()[0];
    // With no GPUDirect, no card writes there, and nothing is flushed.
    let seen = |value| if has_gpudirect() { value } else { 0 };

    program::write_as_card(pair.theirs.address(), 1);
    assert_eq!(first_byte(), 0);
    (0..rig.borrower.paths().len()).for_each(|path| rig.borrower.cut(path));
    await_that("the byte is visible", || first_byte() == seen(1));

    rig.run(&pair.whole(true));
    crate::rig::linger();
    program::write_as_card(pair.theirs.address(), 2);
    pair.loan.revoke().unwrap();
    assert_eq!(first_byte(), seen(2));
}
