//! Lists of work, and injected messages.

use udapl::{RecvRequest, WorkRequest};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(a_list_of_mixed_work_completes_in_order, DTO_3, DTO_4),
    pair!(a_list_stops_at_what_is_refused_and_keeps_the_rest, DTO_2, FAIL_5, FAIL_7),
    pair!(lists_wait_for_the_connection_and_are_flushed_after_it, DTO_1, EP_27),
    pair!(injected_messages_keep_their_order_and_make_no_event, DTO_3, DTO_2),
    pair!(repeating_an_inject_is_enough_behind_unread_completions, DTO_3, DTO_2),
    pair!(a_graceful_disconnect_that_loses_injected_messages_says_so, FAIL_4, FAIL_7).needs(Abilities::WAITING_SENDS),
    pair!(an_injected_message_is_refused_or_drained_but_never_reported, DTO_1, FAIL_4, FAIL_7),
];

fn receives(rig: &Rig, cookies: std::ops::Range<u64>, len: usize) -> Outcome<Vec<RecvRequest>> {
    cookies.map(|cookie| Ok(RecvRequest::new(rig.buffer(len)?, cookie))).collect()
}

fn sends(rig: &Rig, cookies: std::ops::Range<u64>) -> Outcome<Vec<WorkRequest>> {
    cookies.map(|cookie| Ok(WorkRequest::new(Work::Send, rig.message(cookie, 64)?, cookie))).collect()
}

/// The lists are longer than one that a provider is given.
fn a_list_of_mixed_work_completes_in_order(rig: &Rig) -> Outcome {
    const COUNT: u64 = 100;
    let len = |cookie: u64| [0, 8, 64, 3000, 20_000][cookie as usize % 5];
    let link = rig.connect_with(|config| config.shape = shape(3 * COUNT as u32))?;
    link.post_recv_list(&mut receives(rig, 0..COUNT, 20_000)?)?;
    let target = rig.offer(Kind::Heap, &[0; 8 * COUNT as usize])?;
    let (remote, mut list) = (rig.hear_memory()?, Vec::new());
    for cookie in 0..COUNT {
        let mut write = WorkRequest::new(Work::Write(remote.at(8 * cookie)), rig.message(cookie, 8)?, 0);
        write.flags = PostFlags::SUPPRESS;
        let read = WorkRequest::new(Work::Read(remote.at(8 * cookie)), rig.buffer(8)?, 2 * cookie);
        list.extend([write, read, WorkRequest::new(Work::Send, rig.message(cookie, len(cookie))?, 2 * cookie + 1)]);
    }
    link.post_list(&mut list)?;
    check!(list.is_empty(), "{} requests were left in the list", list.len());
    link.post_list(&mut list)?;
    for cookie in 0..COUNT {
        same_bytes(&link.sent(2 * cookie)?.buffers[0], &pattern(cookie, 8))?;
        link.sent(2 * cookie + 1)?;
        same_bytes(&link.received(cookie)?.buffers[0], &pattern(cookie, len(cookie)))?;
    }
    rig.meet()?;
    target.holds(&(0..COUNT).flat_map(|cookie| pattern(cookie, 8)).collect::<Vec<_>>())
}

fn a_list_stops_at_what_is_refused_and_keeps_the_rest(rig: &Rig) -> Outcome {
    let link = rig.connect_with(|config| (config.shape.max_requests, config.shape.max_receives) = (40, 50))?;
    let mut list = receives(rig, 0..52, 64)?;
    check_matches!(link.post_recv_list(&mut list), Err(Error::QueueFull { depth: 50 }));
    check_eq!(list.iter().map(|it| (it.cookie, it.buffers.len())).collect::<Vec<_>>(), [(50, 1), (51, 1)]);
    rig.meet()?;

    let mut list = sends(rig, 0..50)?;
    let too_wide = (0..5).map(|_| rig.buffer(8)).collect::<Outcome<Vec<_>>>()?;
    list.insert(3, WorkRequest::new(Work::Send, too_wide, 99));
    check_matches!(link.post_list(&mut list), Err(Error::TooLarge { size: 5, .. }));
    check_eq!((list.len(), list[0].cookie, list.remove(0).buffers.len()), (48, 99, 5));
    check_matches!(link.post_list(&mut list), Err(Error::QueueFull { depth: 40 }));
    check_eq!(list[0].cookie, 40);
    (0..40).try_for_each(|cookie| link.sent(cookie).map(drop))?;
    link.post_list(&mut list)?;
    (40..50).try_for_each(|cookie| link.sent(cookie).map(drop))?;
    link.received_all(0..50)
}

fn lists_wait_for_the_connection_and_are_flushed_after_it(rig: &Rig) -> Outcome {
    let (link, mut list) = (rig.link()?, sends(rig, 0..3)?);
    link.post_recv_list(&mut receives(rig, 0..5, 64)?)?;
    check_matches!(link.post_list(&mut list), Err(Error::WrongState { .. }));
    rig.join(&link)?;
    link.post_list(&mut list)?;
    (0..3).try_for_each(|cookie| link.sent(cookie).map(drop))?;
    link.received_all(0..3)?;
    rig.meet()?;
    link.disconnect(Close::Abrupt)?;
    link.post_list(&mut sends(rig, 3..6)?)?;
    link.post_recv_list(&mut receives(rig, 5..7, 64)?)?;
    check_eq!((settled(&link.requests, 3..6)?.len(), settled(&link.receives, 3..7)?.len()), (0, 0));
    Ok(())
}

fn inject(link: &Link, message: &[u8]) -> Outcome {
    eventually("a slot", || match link.inject(message) {
        Err(Error::QueueFull { .. }) => Ok(false),
        other => Ok(other.map(|()| true)?),
    })
}

fn injected_messages_keep_their_order_and_make_no_event(rig: &Rig) -> Outcome {
    const COUNT: u64 = Endpoint::MAX_INJECT as u64 + 1;
    let link =
        rig.connect_with(|config| (config.shape.max_requests, config.shape.max_receives) = (8, COUNT as u32 + 1))?;
    if !rig.is_active() {
        link.post_recv_list(&mut receives(rig, 0..COUNT + 1, Endpoint::MAX_INJECT)?)?;
        rig.meet()?;
        (0..COUNT).try_for_each(|len| same_bytes(&link.received(len)?.buffers[0], &pattern(len, len as usize)))?;
        return link.received_all(COUNT..COUNT + 1);
    }
    rig.meet()?;
    // Each message's bytes are freed as soon as the call returns.
    (0..COUNT).try_for_each(|len| inject(&link, &pattern(len, len as usize)))?;
    let mut last = sends(rig, COUNT..COUNT + 1)?;
    eventually("a slot", || Ok(link.post_list(&mut last).is_ok()))?;
    link.sent(COUNT)?;
    check_eq!(link.counters().completed(Op::Send), COUNT + 1);
    stays_empty(&link.requests)
}

fn repeating_an_inject_is_enough_behind_unread_completions(rig: &Rig) -> Outcome {
    let link = rig.connect_with(|config| config.shape.max_requests = 4)?;
    if !rig.is_active() {
        rig.post_receives(&link, 0..5)?;
        rig.meet()?;
        return link.received_all(0..5);
    }
    rig.meet()?;
    link.post_list(&mut sends(rig, 0..4)?)?;
    inject(&link, &pattern(4, 64))?;
    (0..4).try_for_each(|cookie| link.sent(cookie).map(drop))?;
    link.disconnect(Close::Graceful)?;
    link.changes(Disconnected).map(drop)
}

fn a_graceful_disconnect_that_loses_injected_messages_says_so(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        (0..3).try_for_each(|cookie| inject(&link, &pattern(cookie, 64)))?;
        link.disconnect(Close::Graceful)?;
        let ending = link.changes(Broken)?;
        check!(ending.cause.contains("3 injected messages"), "the cause is {:?}", ending.cause);
    }
    rig.meet()
}

fn an_injected_message_is_refused_or_drained_but_never_reported(rig: &Rig) -> Outcome {
    let zone = rig.adapter.create_zone()?;
    let link = rig.link_with(|config| config.zone = rig.is_active().then(|| zone.clone()).or(config.zone.take()))?;
    check_matches!(link.inject(b"early"), Err(Error::WrongState { .. }));
    if !rig.is_active() {
        rig.post_receives(&link, 0..4)?;
    }
    rig.join(&link)?;
    check_matches!(link.inject(&[0; Endpoint::MAX_INJECT + 1]), Err(Error::TooLarge { limit: 256, .. }));
    rig.meet()?;
    if !rig.is_active() {
        link.changes(Disconnected)?;
        return link.received_all(0..4);
    }
    (0..4).try_for_each(|cookie| inject(&link, &pattern(cookie, 64)))?;
    link.disconnect(Close::Graceful)?;
    link.changes(Disconnected)?;
    check_matches!(link.inject(b"late"), Err(Error::WrongState { state: EpState::Disconnected, .. }));
    stays_empty(&link.requests)?;
    // The copies that it made hold the zone no longer than the endpoint does.
    link.free()?;
    Ok(zone.free()?)
}
