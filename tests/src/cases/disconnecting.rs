//! Ending a connection on purpose, and using its endpoint again.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(each_side_gets_its_flush_and_then_one_event, EP_12, EP_14, EP_16, EP_27, FAIL_4),
    pair!(an_abrupt_disconnect_has_flushed_when_it_returns, EVD_15, EP_27, FAIL_4),
    pair!(freeing_an_endpoint_flushes_and_disconnects, EP_18, EVD_15),
    pair!(completed_sends_arrive_before_the_flush, ABI_17, FAIL_4),
    pair!(both_sides_can_disconnect_at_once, ABI_17, EP_12, FAIL_4),
    pair!(a_graceful_disconnect_drains_its_sends, FAIL_4, EP_12),
    pair!(a_graceful_disconnect_ends_without_the_peer, ABI_17, FAIL_4).needs(Abilities::WAITING_SENDS),
    pair!(an_abrupt_disconnect_cuts_a_graceful_one_short, EP_13).needs(Abilities::WAITING_SENDS),
    pair!(a_disconnect_in_mid_transfer_leaves_the_buffers_alone, EP_27, EVD_15, FAIL_4),
    pair!(posts_after_a_disconnect_are_flushed, DTO_1),
    pair!(a_reset_endpoint_starts_afresh, EP_17, ABI_17),
];

fn each_side_gets_its_flush_and_then_one_event(rig: &Rig) -> Outcome {
    for (by_active, how) in
        [(true, Close::Abrupt), (false, Close::Abrupt), (true, Close::Graceful), (false, Close::Graceful)]
    {
        let queue = rig.queue(16)?;
        let link = rig.connect_with(|config| *config = EndpointConfig::new(&rig.zone, &queue))?;
        rig.post_receives(&link, 0..3)?;
        rig.meet()?;
        if rig.is_active() == by_active {
            link.disconnect(how)?;
        }
        for cookie in 0..3 {
            check_matches!(flushed(&queue, cookie)?, Completion { op: Op::Receive, len: 0, buffers, .. } if buffers.len() == 1);
        }
        link.changes(Disconnected)?;
        check_eq!(link.state(), EpState::Disconnected);
        link.disconnect(how)?;
        rig.meet()?;
        stays_empty(&queue)?;
    }
    Ok(())
}

/// The active side ends a connection whose sends find no receive, if the provider allows that.
fn end_with_work_posted(rig: &Rig, end: fn(&Link) -> Result<()>) -> Outcome {
    let link = rig.connect()?;
    if !rig.is_active() && !rig.can(Abilities::WAITING_SENDS) {
        rig.post_receives(&link, 0..5)?;
    }
    rig.meet()?;
    if !rig.is_active() {
        return link.changes(Disconnected).map(drop);
    }
    rig.post_receives(&link, 0..5)?;
    rig.post_sends(&link, 0..5)?;
    end(&link)?;
    settled(&link.requests, 0..5)?;
    check_eq!(settled(&link.receives, 0..5)?.len(), 0);
    check_matches!(link.events.try_next(), Ok(Some(Event::Connection(ConnEvent { change: Disconnected, .. }))));
    stays_empty(&link.requests)
}

fn an_abrupt_disconnect_has_flushed_when_it_returns(rig: &Rig) -> Outcome {
    end_with_work_posted(rig, |link| link.disconnect(Close::Abrupt))
}

fn freeing_an_endpoint_flushes_and_disconnects(rig: &Rig) -> Outcome {
    end_with_work_posted(rig, |link| link.free())
}

/// The sender posts `count` messages and calls `end`. The receiver looks at nothing until the connection has ended.
fn all_arrive(rig: &Rig, sends: bool, (count, len): (u64, usize), end: impl FnOnce(&Link) -> Outcome) -> Outcome {
    let link = rig.connect()?;
    if sends {
        let messages = (0..count).map(|cookie| rig.message(cookie, len)).collect::<Outcome<Vec<_>>>()?;
        rig.meet()?;
        messages.into_iter().zip(0..).try_for_each(|(message, cookie)| link.post_send(message, cookie))?;
        return end(&link);
    }
    for cookie in 0..count + 2 {
        link.post_recv(rig.buffer(len)?, cookie)?;
    }
    rig.meet()?;
    link.changes(Disconnected)?;
    let arrived = settled(&link.receives, 0..count + 2)?;
    check!(arrived.len() as u64 == count, "{} of {count} messages of {len} bytes arrived", arrived.len());
    arrived.iter().try_for_each(|done| same_bytes(&done.buffers[0], &pattern(done.cookie, len)))
}

fn completed_sends_arrive_before_the_flush(rig: &Rig) -> Outcome {
    for (round, len) in [8, 8, 3000, 3000, 100_000, 100_000].into_iter().enumerate() {
        all_arrive(rig, rig.is_active() == (round % 2 == 0), (4, len), |link| {
            (0..4).try_for_each(|cookie| link.sent(cookie).map(drop))?;
            Ok(link.disconnect(Close::Abrupt)?)
        })?;
    }
    Ok(())
}

fn both_sides_can_disconnect_at_once(rig: &Rig) -> Outcome {
    let events = rig.queue(16)?;
    for round in 0..8 {
        let link = rig.connect_with(|config| config.connection_queue = Some(events.clone()))?;
        rig.post_receives(&link, 0..2)?;
        rig.meet()?;
        // As programs do: each side leaves as soon as its last exchange is over.
        rig.post_sends(&link, 0..1)?;
        link.received_all(0..1)?;
        let graceful = round & if rig.is_active() { 1 } else { 2 } != 0;
        if round < 4 {
            link.sent(0)?;
            rig.meet()?;
        } else {
            // The peer's disconnect may overtake the acknowledgement, but never turns it into an error.
            check_matches!(completion(&link.requests)?.result, Ok(()) | Err(DtoStatus::Flushed));
        }
        link.disconnect(if graceful { Close::Graceful } else { Close::Abrupt })?;
        link.changes(Disconnected)?;
        check_eq!(settled(&link.receives, 1..2)?.len(), 0);
    }
    rig.meet()?;
    stays_empty(&events)
}

fn a_graceful_disconnect_drains_its_sends(rig: &Rig) -> Outcome {
    all_arrive(rig, rig.is_active(), (14, 20_000), |link| {
        link.disconnect(Close::Graceful)?;
        link.changes(Disconnected)?;
        check_eq!(settled(&link.requests, 0..14)?.len(), 14);
        Ok(())
    })
}

/// The active side begins a graceful disconnect behind sends that find no receive, and calls `then`.
fn drain_in_vain(rig: &Rig, then: fn(&Link) -> Outcome) -> Outcome {
    let link = rig.connect()?;
    rig.meet()?;
    if rig.is_active() {
        (0..4).try_for_each(|cookie| -> Outcome { Ok(link.post_send(rig.buffer(1 << 20)?, cookie)?) })?;
        link.disconnect(Close::Graceful)?;
        then(&link)?;
    }
    link.changes(Disconnected)?;
    settled(&link.requests, 0..if rig.is_active() { 4 } else { 0 })?;
    stays_empty(&link.events)
}

fn a_graceful_disconnect_ends_without_the_peer(rig: &Rig) -> Outcome {
    drain_in_vain(rig, |_| Ok(()))
}

fn an_abrupt_disconnect_cuts_a_graceful_one_short(rig: &Rig) -> Outcome {
    drain_in_vain(rig, |link| {
        match link.disconnect(Close::Graceful) {
            Ok(()) => check_eq!(link.state(), EpState::Disconnected),
            refused => check_matches!(refused, Err(Error::Invalid { .. })),
        }
        link.disconnect(Close::Abrupt)?;
        check_eq!(link.state(), EpState::Disconnected);
        Ok(())
    })
}

fn a_disconnect_in_mid_transfer_leaves_the_buffers_alone(rig: &Rig) -> Outcome {
    const LEN: usize = 1 << 19;
    for receiver_ends in [true, false] {
        let link = rig.connect()?;
        if rig.is_active() {
            rig.await_receives()?;
        }
        for cookie in 0..8 {
            if rig.is_active() {
                link.post_send(rig.message(cookie, LEN)?, cookie)
            } else {
                link.post_recv(rig.buffer(LEN)?, cookie)
            }?;
        }
        if !rig.is_active() {
            rig.await_receives()?;
        }
        let queue = if rig.is_active() { &link.requests } else { &link.receives };
        rig.meet()?;
        if rig.is_active() != receiver_ends {
            link.disconnect(Close::Abrupt)?;
        }
        link.changes(Disconnected)?;
        // Each buffer is reused the moment that it is back, which neither the provider nor the peer may notice.
        let mut returned = Vec::new();
        for cookie in 0..8 {
            let mut done = completion(queue)?;
            check_matches!((done.cookie, done.result), (same, Ok(()) | Err(DtoStatus::Flushed)) if same == cookie);
            if done.result.is_ok() {
                same_bytes(&done.buffers[0], &pattern(cookie, LEN))?;
            }
            done.buffers[0].fill(0xee);
            returned.push(done);
        }
        rig.meet()?;
        returned.iter().try_for_each(|done| same_bytes(&done.buffers[0], &vec![0xee; LEN]))?;
    }
    Ok(())
}

fn posts_after_a_disconnect_are_flushed(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    rig.meet()?;
    if rig.is_active() {
        link.disconnect(Close::Abrupt)?;
    }
    link.changes(Disconnected)?;
    rig.post_receives(&link, 0..2)?;
    for (work, cookie) in
        [Work::Send, Work::Write(RemoteMemory::default()), Work::Read(RemoteMemory::default())].into_iter().zip(0..)
    {
        link.post(work, rig.buffer(8)?, cookie, PostFlags::SUPPRESS)?;
        check_eq!(flushed(&link.requests, cookie)?.op, work.op());
    }
    check_eq!(settled(&link.receives, 0..2)?.len(), 0);
    Ok(())
}

fn a_reset_endpoint_starts_afresh(rig: &Rig) -> Outcome {
    let link = rig.link()?;
    for round in 0..4 {
        link.reset()?;
        check_eq!(link.state(), EpState::Unconnected);
        rig.post_receives(&link, round..round + 1)?;
        rig.join(&link)?;
        check_matches!(link.reset(), Err(Error::WrongState { .. }));
        rig.send_all(&link, round..round + 1)?;
        link.received_all(round..round + 1)?;
        // These find no receive, and must not fill one of the next connection's.
        let strays = if rig.can(Abilities::WAITING_SENDS) { 100..103 } else { 0..0 };
        rig.post_sends(&link, strays.clone())?;
        rig.meet()?;
        if rig.is_active() == (round % 2 == 0) {
            link.disconnect(Close::Abrupt)?;
        }
        link.changes(Disconnected)?;
        settled(&link.requests, strays)?;
    }
    Ok(())
}
