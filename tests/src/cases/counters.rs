//! The totals of endpoints, queues and adapters.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[pair!(counters_add_up_and_outlive_their_objects, EXT_6)];

fn counters_add_up_and_outlive_their_objects(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    rig.post_receives(&link, 0..5)?;
    rig.offer(Kind::Library, &[0; 100])?;
    let remote = rig.hear_memory()?;
    link.post(Work::Write(remote), rig.buffer(100)?, 9, PostFlags::SUPPRESS)?;
    link.post_read(rig.buffer(30)?, remote, 9)?;
    link.sent(9)?;
    rig.send_all(&link, 0..3)?;
    link.received_all(0..3)?;
    check_eq!((link.requests.counters().events, link.receives.counters().events), (4, 3));
    rig.meet()?;
    link.disconnect(Close::Abrupt)?;

    let of_endpoint = link.counters();
    link.free()?;
    for counters in [of_endpoint, rig.adapter.counters()] {
        let work = |op| (counters.posted(op), counters.completed(op), counters.bytes(op));
        check_eq!(
            [Op::Send, Op::Receive, Op::Write, Op::Read].map(work),
            [(3, 3, 192), (5, 3, 192), (1, 1, 100), (1, 1, 30)]
        );
        check_eq!((counters.established, counters.ended, counters.flushed, counters.failed), (1, 1, 2, 0));
    }
    Ok(())
}
