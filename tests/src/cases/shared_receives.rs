//! Shared receive queues. The passive side has one, and the active side sends.

use std::ops::Range;

use super::prelude::*;
use crate::outcome::Stop;

const SHARED: Abilities = Abilities::SHARED_RECEIVES;

pub(super) const CASES: &[Case] = &[
    solo!(a_shared_queue_is_held_by_endpoints_and_not_by_receives, OBJ_5, SRQ_1).needs(SHARED),
    pair!(endpoints_draw_on_one_queue_and_each_keeps_its_order, SRQ_1, DTO_3, DTO_5)
        .needs(Abilities::WAITING_SENDS)
        .needs(SHARED),
    pair!(a_disconnect_leaves_shared_receives_to_the_others, SRQ_1, ABI_16, ABI_17).needs(SHARED),
    pair!(a_disconnect_in_mid_message_loses_no_shared_receive, SRQ_1, FAIL_4).needs(SHARED),
    pair!(a_full_shared_queue_refuses_until_it_is_resized, SRQ_2, FAIL_5).needs(SHARED),
    pair!(the_low_watermark_fires_once_for_each_setting, SRQ_3, SRQ_2).needs(SHARED),
];

fn connect(rig: &Rig, shared: &SharedRecvQueue) -> Outcome<Link> {
    rig.connect_with(|config| {
        config.shared_recv = Some(shared.clone()).filter(|_| !rig.is_active());
        config.shape.report_release = true;
    })
}

fn fill(rig: &Rig, shared: &SharedRecvQueue, cookies: Range<u64>) -> Outcome {
    cookies.into_iter().try_for_each(|cookie| Ok(shared.post_recv(rig.buffer(64)?, cookie)?))
}

/// Takes the messages of [`Rig::post_sends`], whichever receives they filled.
#[track_caller]
fn arrive(link: &Link, messages: Range<u64>) -> Outcome {
    for seed in messages {
        let done = completion(&link.receives)?;
        check_eq!((done.endpoint.id, done.result), (link.id(), Ok(())));
        same_bytes(&done.buffers[0], &pattern(seed, 64))?;
    }
    Ok(())
}

fn a_shared_queue_is_held_by_endpoints_and_not_by_receives(rig: &Rig) -> Outcome {
    let (shared, pool) = (rig.zone.create_shared_recv_queue(4, 1)?, rig.zone.pool(2, 8)?);
    std::iter::from_fn(|| pool.take()).try_for_each(|buffer| shared.post_recv(buffer, 0))?;
    let link = rig.link_with(|config| config.shared_recv = Some(shared.clone()))?;
    check_matches!(link.post_recv(Buffers::none(), 0), Err(Refused { why: Error::ReceivesAreShared, .. }));
    check_matches!(shared.free(), Err(Error::InUse(ObjectKind::SharedRecvQueue)));
    link.free()?;
    check_eq!(shared.status()?.outstanding, 2);
    shared.free()?;
    check_eq!(pool.available(), 2);
    Ok(())
}

fn endpoints_draw_on_one_queue_and_each_keeps_its_order(rig: &Rig) -> Outcome {
    const EACH: u64 = 12;
    const MOST: usize = 50_000;
    let message = |index: u64, turn: u64| pattern(index * EACH + turn, if turn % 4 == index { MOST } else { 100 });
    let (shared, queue) = (rig.zone.create_shared_recv_queue(4, 2)?, rig.queue(64)?);
    let mut links = Vec::new();
    for index in 0..3 {
        let link = rig.connect_with(|config| {
            (config.shared_recv, config.recv_queue) = (Some(shared.clone()), Some(queue.clone()))
        })?;
        link.set_context(index);
        links.push(link);
    }
    if rig.is_active() {
        for (turn, link) in (0..EACH).flat_map(|turn| links.iter().map(move |link| (turn, link))) {
            link.post_send(rig.zone.buffer_from(&message(link.context(), turn))?, turn)?;
        }
        rig.meet()?;
        return links.iter().try_for_each(|link| (0..EACH).try_for_each(|turn| link.sent(turn).map(drop)));
    }
    // There are fewer receives than messages, and they come late.
    rig.meet()?;
    for cookie in 0..4 {
        shared.post_recv([rig.buffer(30)?, rig.buffer(MOST - 30)?], cookie)?;
    }
    let (mut turns, mut posted): ([u64; 3], Vec<u64>) = ([0; 3], (0..4).collect());
    for next_cookie in 4..4 + 3 * EACH {
        let done = completion(&queue)?;
        done.result?;
        let Some(place) = posted.iter().position(|cookie| *cookie == done.cookie) else {
            fail!("{done:?} is not posted")
        };
        let turn = &mut turns[done.endpoint.context as usize];
        same_bytes(&[&*done.buffers[0], &*done.buffers[1]].concat(), &message(done.endpoint.context, *turn))?;
        (*turn, posted[place]) = (*turn + 1, next_cookie);
        shared.post_recv(done.buffers, next_cookie)?;
    }
    Ok(())
}

fn a_disconnect_leaves_shared_receives_to_the_others(rig: &Rig) -> Outcome {
    let shared = rig.zone.create_shared_recv_queue(8, 1)?;
    fill(rig, &shared, 0..8)?;
    let (leaving, staying) = (connect(rig, &shared)?, connect(rig, &shared)?);
    if rig.is_active() {
        rig.send_all(&leaving, 0..2)?;
        leaving.disconnect(Close::Abrupt)?;
        rig.meet()?;
        return rig.send_all(&staying, 2..8);
    }
    leaving.changes(Disconnected)?;
    arrive(&leaving, 0..2)?;
    let errors = rig.adapter.async_queue()?;
    check_eq!(async_error(&errors, AsyncKind::EndpointReleased)?.object.id, leaving.id());
    stays_empty(&leaving.receives)?;
    check_eq!(shared.status()?.outstanding, 6);
    rig.meet()?;
    arrive(&staying, 2..8)?;
    stays_empty(&errors)
}

fn a_disconnect_in_mid_message_loses_no_shared_receive(rig: &Rig) -> Outcome {
    const LEN: usize = 1 << 19;
    if rig.is_soft_roce() {
        return Err(Stop::skipped("the Soft-RoCE driver never completes a shared receive that it has begun to fill"));
    }
    let shared = rig.zone.create_shared_recv_queue(6, 1)?;
    let (leaving, staying) = (connect(rig, &shared)?, connect(rig, &shared)?);
    if rig.is_active() {
        let messages = (0..6).map(|seed| rig.message(seed, LEN)).collect::<Outcome<Vec<_>>>()?;
        rig.meet()?;
        messages.into_iter().try_for_each(|message| leaving.post_send(message, 0))?;
        return rig.send_all(&staying, 0..rig.hear()?);
    }
    (0..6).try_for_each(|cookie| -> Outcome { Ok(shared.post_recv(rig.buffer(LEN)?, cookie)?) })?;
    rig.meet()?;
    completion(&leaving.receives)?;
    leaving.disconnect(Close::Abrupt)?;
    // A receive that was being filled may come back flushed, or stay in the queue.
    let left = 5 - std::iter::from_fn(|| leaving.receives.try_next().ok().flatten()).count() as u64;
    check_eq!(u64::from(shared.status()?.outstanding), left);
    rig.tell(left);
    arrive(&staying, 0..left)
}

fn a_full_shared_queue_refuses_until_it_is_resized(rig: &Rig) -> Outcome {
    let shared = rig.zone.create_shared_recv_queue(4, 1)?;
    let link = connect(rig, &shared)?;
    if rig.is_active() {
        rig.meet()?;
        rig.send_all(&link, 0..40)?;
        return rig.meet();
    }
    fill(rig, &shared, 0..4)?;
    let refused = shared.post_recv(rig.buffer(64)?, 4);
    check_matches!(refused, Err(Refused { why: Error::QueueFull { depth: 4 }, buffers, .. }) if buffers.len() == 1);
    check_matches!(shared.resize(3), Err(Error::InUse(_)));
    shared.resize(40)?;
    fill(rig, &shared, 4..40)?;
    check_matches!(shared.status()?, SharedRecvStatus { depth: 40, outstanding: 40, .. });
    rig.meet()?;
    // All of them complete before any is read, which the queue's first depth left no room for.
    rig.meet()?;
    arrive(&link, 0..40)?;
    Ok(shared.resize(2)?)
}

fn the_low_watermark_fires_once_for_each_setting(rig: &Rig) -> Outcome {
    let shared = rig.zone.create_shared_recv_queue(8, 1)?;
    let link = connect(rig, &shared)?;
    if rig.is_active() {
        return [0..4, 4..5, 5..7]
            .into_iter()
            .try_for_each(|cookies| rig.meet().and_then(|()| rig.send_all(&link, cookies)));
    }
    let errors = rig.adapter.async_queue()?;
    fill(rig, &shared, 0..8)?;
    shared.set_low_watermark(4)?;
    rig.meet()?;
    arrive(&link, 0..4)?;
    stays_empty(&errors)?;
    rig.meet()?;
    arrive(&link, 4..5)?;
    check_eq!(async_error(&errors, AsyncKind::LowWatermark)?.object.id, shared.id());
    rig.meet()?;
    arrive(&link, 5..7)?;
    stays_empty(&errors)?;
    check_matches!(shared.resize(4), Err(Error::InUse(_)));
    shared.set_low_watermark(2)?;
    async_error(&errors, AsyncKind::LowWatermark)?;
    stays_empty(&errors)
}
