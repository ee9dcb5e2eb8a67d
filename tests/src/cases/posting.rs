//! What a post accepts, and what its completion says.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    solo!(a_request_needs_a_connection, DTO_1),
    pair!(a_completion_describes_its_post, DTO_3),
    pair!(a_full_queue_returns_the_buffer, DTO_2, FAIL_5),
    pair!(too_many_segments_or_bytes_are_refused, FAIL_7, EP_28),
    pair!(suppressed_work_gives_no_event_and_frees_its_slots, DTO_4, DTO_2),
    pair!(a_solicited_send_is_an_ordinary_one, DTO_4),
    pair!(a_send_waits_for_its_receive, DTO_5).needs(Abilities::WAITING_SENDS),
    pair!(a_receive_that_is_too_small_breaks_the_connection, DTO_7, EP_15),
];

fn a_request_needs_a_connection(rig: &Rig) -> Outcome {
    let link = rig.link()?;
    rig.post_receives(&link, 0..2)?;
    match link.post_send(rig.message(1, 64)?, 0) {
        Err(Refused { why: Error::WrongState { .. }, buffers, .. }) => same_bytes(&buffers[0], &pattern(1, 64))?,
        other => fail!("a send on an unconnected endpoint gave {other:?}"),
    }
    check_matches!(link.status()?, EndpointStatus { requests: 0, receives: 2, .. });
    stays_empty(&link.requests)
}

fn a_completion_describes_its_post(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    link.set_context(7);
    let describes = |done: Completion, op, len| {
        check_eq!((done.endpoint.id, done.endpoint.context), (link.id(), 7));
        check_eq!((done.op, done.len, done.immediate, done.invalidated), (op, len, None, None));
        check_eq!(done.buffers.iter().map(|buffer| buffer.len()).collect::<Vec<_>>(), [len]);
        Ok(())
    };
    if rig.is_active() {
        let remote = rig.hear_memory()?;
        let posts = [(Work::Send, u64::MAX, 10), (Work::Write(remote), 0, 20), (Work::Read(remote), 0, 30)];
        for (work, cookie, len) in posts {
            link.post(work, rig.buffer(len)?, cookie, PostFlags::empty())?;
        }
        return posts.into_iter().try_for_each(|(work, cookie, len)| describes(link.sent(cookie)?, work.op(), len));
    }
    link.post_recv(rig.buffer(100)?, 1 << 63)?;
    rig.offer(Kind::Library, &[0; 30])?;
    describes(link.received(1 << 63)?, Op::Receive, 10)
}

fn a_full_queue_returns_the_buffer(rig: &Rig) -> Outcome {
    let link = rig.connect_with(|config| config.shape = shape(4))?;
    let refuses = |result: Result<(), Refused>| match result {
        Err(Refused { why: Error::QueueFull { depth: 4 }, buffers, .. }) => same_bytes(&buffers[0], &pattern(4, 64)),
        other => fail!("a post on a full queue gave {other:?}"),
    };
    if rig.is_active() {
        rig.meet()?;
        rig.post_sends(&link, 0..4)?;
        refuses(link.post_send(rig.message(4, 64)?, 4))?;
        link.sent(0)?;
        rig.await_receives()?;
        rig.post_sends(&link, 4..5)?;
        return (1..5).try_for_each(|cookie| link.sent(cookie).map(drop));
    }
    rig.post_receives(&link, 0..4)?;
    refuses(link.post_recv(rig.message(4, 64)?, 4))?;
    rig.meet()?;
    link.received_all(0..1)?;
    rig.post_receives(&link, 4..5)?;
    rig.await_receives()?;
    link.received_all(1..5)
}

fn too_many_segments_or_bytes_are_refused(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let width = rig.limits().max_segments.min(4) as usize;
    let one_more = || (0..=width).map(|_| rig.buffer(8)).collect::<Outcome<Vec<_>>>();
    for result in [link.post_send(one_more()?, 0), link.post_recv(one_more()?, 0)] {
        let Err(Refused { why: Error::TooLarge { size, limit, .. }, buffers, .. }) = result else {
            fail!("a post of too many segments gave {result:?}")
        };
        check_eq!((size as usize, limit as usize, buffers.len()), (width + 1, width, width + 1));
    }
    let most = rig.limits().max_message;
    let segments = vec![raw::Segment { address: 0, len: most / width as u32 + 1, key: 0 }; width];
    // SAFETY: the core refuses the work on its length alone, so nothing reads the segments.
    let result = unsafe { link.post_raw(&Work::Send, &segments, 0, PostFlags::empty()) };
    check_matches!(result, Err(Error::TooLarge { limit, .. }) if limit == most.into());
    rig.exchange(&link)
}

fn suppressed_work_gives_no_event_and_frees_its_slots(rig: &Rig) -> Outcome {
    const COUNT: u64 = 50;
    let link = rig.connect_with(|config| (config.shape.max_requests, config.shape.max_receives) = (4, 64))?;
    if !rig.is_active() {
        rig.post_receives(&link, 0..COUNT + 1)?;
        rig.await_receives()?;
        return link.received_all(0..COUNT + 1);
    }
    rig.await_receives()?;
    let pool = rig.zone.pool(5, 64)?;
    for cookie in 0..=COUNT {
        let flags = if cookie < COUNT { PostFlags::SUPPRESS } else { PostFlags::empty() };
        eventually("a slot", || {
            let Some(mut buffer) = pool.take() else { fail!("suppressed sends kept their buffers") };
            buffer.assign(&pattern(cookie, 64))?;
            match link.post(Work::Send, buffer, cookie, flags) {
                Err(Refused { why: Error::QueueFull { .. }, .. }) => Ok(false),
                other => Ok(other.map(|()| true)?),
            }
        })?;
    }
    link.sent(COUNT)?;
    check_eq!((pool.available(), link.status()?.requests), (5, 0));
    stays_empty(&link.requests)
}

fn a_solicited_send_is_an_ordinary_one(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    rig.post_receives(&link, 0..2)?;
    rig.await_receives()?;
    link.post(Work::Send, rig.message(0, 64)?, 0, PostFlags::SOLICITED)?;
    link.sent(0)?;
    rig.send_all(&link, 1..2)?;
    link.received_all(0..2)
}

fn a_send_waits_for_its_receive(rig: &Rig) -> Outcome {
    const LENS: [usize; 3] = [8, 200_000, 0];
    let link = rig.connect()?;
    if rig.is_active() {
        for (len, cookie) in LENS.into_iter().zip(0..) {
            link.post_send(rig.message(cookie, len)?, cookie)?;
        }
        rig.meet()?;
        return (0..3).try_for_each(|cookie| link.sent(cookie).map(drop));
    }
    rig.meet()?;
    for (len, cookie) in LENS.into_iter().zip(0..) {
        // Far longer than a device's limited retries would last.
        std::thread::sleep(5 * MOMENT);
        link.post_recv(rig.buffer(len)?, cookie)?;
        same_bytes(&link.received(cookie)?.buffers[0], &pattern(cookie, len))?;
    }
    Ok(())
}

fn a_receive_that_is_too_small_breaks_the_connection(rig: &Rig) -> Outcome {
    for len in [16, 100_000] {
        let link = rig.connect()?;
        if rig.is_active() {
            rig.meet()?;
            link.post_send(rig.message(0, len)?, 0)?;
            // A transport that buffers a send may have completed it, and the peer's disconnect may come first.
            let result = completion(&link.requests)?.result;
            check_matches!(result, Err(DtoStatus::RemoteResponder | DtoStatus::Flushed) | Ok(()));
            check_matches!(connection_event(&link.events)?.change, Broken | Disconnected);
        } else {
            let heap = rig.heap(len - 1, Access::LOCAL_WRITE)?;
            link.post_heap(None, &[heap.piece(0, len - 1)], 0)?;
            rig.post_receives(&link, 1..2)?;
            rig.meet()?;
            rig.fails_locally(&link.receives, 0, DtoStatus::LocalLength)?;
            flushed(&link.receives, 1)?;
            link.changes(Broken)?;
            heap.check_margins()?;
        }
        check_eq!(link.state(), EpState::Disconnected);
    }
    Ok(())
}
