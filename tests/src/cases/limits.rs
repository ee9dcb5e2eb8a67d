//! What differs most between cards: the largest queues, queues that grow, and the rights that memory needs.

use super::prelude::*;
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    solo!(the_deepest_queues_and_longest_lists_can_be_had_together, LIMIT_1),
    solo!(a_read_with_too_many_segments_is_refused, LIMIT_1, FAIL_7),
    solo!(an_event_queue_serves_old_and_new_endpoints_as_they_multiply, LIMIT_1, DTO_3),
    solo!(read_only_memory_can_be_sent_and_read, MEM_6),
];

fn the_deepest_queues_and_longest_lists_can_be_had_together(rig: &Rig) -> Outcome {
    let limits = rig.limits();
    let link = rig.link_with(|config| {
        config.shape = shape(limits.max_depth);
        (config.shape.max_request_segments, config.shape.max_recv_segments) =
            (limits.max_segments, limits.max_segments);
        (config.shape.max_reads_in, config.shape.max_reads_out) = (limits.max_reads_in, limits.max_reads_out);
    });
    let link = match link {
        Err(failure) if failure.to_string().contains("ulimit -l") => {
            return Err(Stop::skipped("the locked-memory limit is too low for the deepest queues"));
        }
        other => other?,
    };
    let heap = rig.heap(1, Access::LOCAL_WRITE)?;
    (0..limits.max_depth).try_for_each(|cookie| link.post_heap(None, &[heap.piece(0, 1)], cookie.into()))?;
    Ok(link.free()?)
}

fn a_read_with_too_many_segments_is_refused(rig: &Rig) -> Outcome {
    let ([near, far], most) = (rig.loopback()?, rig.limits().max_read_segments);
    let target = rig.target(Kind::Library, 4096, Access::REMOTE_READ)?;
    let buffers = (0..=most).map(|_| rig.zone.buffer(8)).collect::<Result<Vec<_>>>()?;
    check_matches!(near.post_read(buffers, target.remote(), 0).map_err(Error::from), Err(Error::TooLarge { .. }));
    rig.exchange_between(&[near, far])
}

/// Some cards cannot resize a completion queue.
fn an_event_queue_serves_old_and_new_endpoints_as_they_multiply(rig: &Rig) -> Outcome {
    let (queue, psp, mut pairs) = (rig.queue(2)?, rig.psp(4)?, Vec::new());
    for round in 0..6 {
        let near = rig.link_with(|config| {
            config.shape = shape(8 << round);
            config.recv_queue = Some(queue.clone());
        })?;
        let far = rig.link()?;
        near.dial((rig.adapter.address(), psp.listener.qualifier()), &[])?;
        psp.request()?.accept(&far, &[])?;
        [&near, &far].iter().try_for_each(|link| link.changes(Established).map(drop))?;
        pairs.push([near, far]);
        if round == 3 {
            pairs.remove(1).iter().try_for_each(|link| link.free())?;
        }
        // A notifier shows that the provider announces each completion, with no poll.
        let notifier = rig.notifier_on(&queue)?;
        for [near, far] in &pairs {
            rig.post_receives(near, round..round + 1)?;
            rig.send_all(far, round..round + 1)?;
            notifier.wait(Some(time_limit()))?;
            near.received_all(round..round + 1)?;
        }
    }
    Ok(())
}

fn read_only_memory_can_be_sent_and_read(rig: &Rig) -> Outcome {
    /// Longer than any inline limit, and in pages of the program's file that are mapped read-only.
    static CONSTANT: [u8; 5000] = [7; 5000];
    let [near, far] = rig.loopback()?;
    // SAFETY: the memory lasts for ever, and no right lets anything write it.
    let region = unsafe { rig.zone.register(CONSTANT.as_ptr().cast_mut(), CONSTANT.len(), Access::REMOTE_READ) }?;
    let (address, len) = (CONSTANT.as_ptr().expose_provenance() as u64, CONSTANT.len());
    far.post_recv(rig.buffer(len)?, 0)?;
    let segment = raw::Segment { address, len: len as u32, key: region.local_key() };
    // SAFETY: as above.
    unsafe { near.post_raw(&Work::Send, &[segment], 0, PostFlags::empty()) }?;
    near.sent(0)?;
    same_bytes(&far.received(0)?.buffers[0], &CONSTANT)?;
    // The second may take a provider's direct path.
    for cookie in 0..2 {
        far.post_read(rig.buffer(len)?, region.remote(), cookie)?;
        same_bytes(&far.sent(cookie)?.buffers[0], &CONSTANT)?;
    }
    Ok(region.free()?)
}
