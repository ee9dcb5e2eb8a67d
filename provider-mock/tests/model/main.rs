//! Random calls and faults on a test's clock, checked against a ledger of what must follow from them.
//!
//! `UDAPL_MODEL_SEEDS=FIRST..END` runs other seeds than the quick set. A seed that fails prints the end of its trace.

mod calls;
mod heap;
mod ledger;
mod posts;
mod queue;
mod seeds;
mod world;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use world::World;

const QUICK_SEEDS: Range<u64> = 0..150;
const CALLS: usize = 1500;
const TRACE_SHOWN: usize = 40;

/// What the quick set must meet with, so that a change cannot quietly make the search shallow.
const EXPECTED: &str = "Send:Ok Receive:Ok Write:Ok Read:Ok WriteWithImmediate:Ok ReceiveImmediate:Ok FetchAdd:Ok \
    CompareSwap:Ok DatagramSend:Ok DatagramReceive:Ok Bind:Ok Flushed LocalLength LocalEndpoint LocalProtection \
    RemoteAccess RemoteResponder Transport Established PeerRejected NonPeerRejected Unreachable TimedOut Disconnected \
    Broken suppressed invalidated shared-receive";

/// Returns a hash of the trace and a tally of what happened, or `None` if a check failed.
fn run(seed: u64) -> Option<(u64, BTreeMap<String, u64>)> {
    let mut world = World::new(seed);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        (0..CALLS).for_each(|_| world.make_a_call());
        world.finish();
    }));
    if outcome.is_err() {
        let shown = if seeds::chosen(QUICK_SEEDS).count() == 1 { usize::MAX } else { TRACE_SHOWN };
        eprintln!("{}\nseed {seed} failed", world.trace[world.trace.len().saturating_sub(shown)..].join("\n"));
        return None;
    }
    let mut hasher = DefaultHasher::new();
    world.trace.hash(&mut hasher);
    Some((hasher.finish(), std::mem::take(&mut world.ledger.tally)))
}

#[test]
fn every_cookie_completes_once_and_a_seed_repeats_itself() {
    let (mut failed, mut total) = (Vec::new(), BTreeMap::<String, u64>::new());
    for seed in seeds::chosen(QUICK_SEEDS) {
        let Some((trace, tally)) = run(seed) else {
            failed.push(seed);
            continue;
        };
        tally.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
        let before = heap::held_by_this_thread();
        assert_eq!(run(seed).map(|(trace, _)| trace), Some(trace), "seed {seed} gave two traces");
        assert_eq!(heap::held_by_this_thread() - before, 0, "seed {seed} leaked this many bytes");
    }
    println!("{total:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    if seeds::chosen(QUICK_SEEDS) == QUICK_SEEDS {
        EXPECTED.split(' ').for_each(|what| assert!(total.contains_key(what), "no seed met with {what}"));
    }
}
