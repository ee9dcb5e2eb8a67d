//! The cases. Each function's name is its promise; the table at the top of each file gives its rules.

mod atomics;
mod batches;
mod connecting;
mod counters;
mod datagrams;
mod dead_links;
mod dead_peers;
mod disconnecting;
mod endings;
mod exhaustion;
mod idling;
mod limits;
mod listening;
mod lists;
mod mapped_files;
mod messages;
mod names;
mod nonsense;
mod notifiers;
mod objects;
mod one_sided;
mod panics;
mod pipelines;
mod polling;
mod posting;
mod protection;
mod queues;
mod resending;
mod revoking;
mod sandboxes;
mod shared_receives;
mod sizes;
mod small_buffers;
mod stopped_peers;
mod strangers;
mod streams;
mod tasks;
mod teardown;
mod windows;

use crate::case::Case;

/// What nearly every case uses.
mod prelude {
    pub(super) use udapl::ConnChange::{Broken, Disconnected, Established, NonPeerRejected, PeerRejected};
    pub(super) use udapl::*;

    pub(super) use crate::case::Case;
    pub(super) use crate::harness::time_limit;
    pub(super) use crate::outcome::Outcome;
    pub(super) use crate::rig::*;
}

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    [
        objects::CASES,
        queues::CASES,
        notifiers::CASES,
        connecting::CASES,
        listening::CASES,
        disconnecting::CASES,
        posting::CASES,
        lists::CASES,
        sizes::CASES,
        limits::CASES,
        small_buffers::CASES,
        pipelines::CASES,
        polling::CASES,
        resending::CASES,
        one_sided::CASES,
        atomics::CASES,
        protection::CASES,
        revoking::CASES,
        windows::CASES,
        shared_receives::CASES,
        datagrams::CASES,
        counters::CASES,
        tasks::CASES,
        streams::CASES,
        batches::CASES,
        mapped_files::CASES,
        messages::CASES,
        names::CASES,
        endings::CASES,
        teardown::CASES,
        nonsense::CASES,
        strangers::CASES,
        exhaustion::CASES,
        sandboxes::CASES,
        panics::CASES,
        stopped_peers::CASES,
        idling::CASES,
        // These come last, because a failure in them may leave the host's network broken.
        dead_peers::CASES,
        dead_links::CASES,
    ]
    .into_iter()
    .flatten()
}
