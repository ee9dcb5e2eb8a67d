//! The active side of connecting, and each way in which it can end.

use std::time::{Duration, Instant};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(a_connection_passes_through_its_states, EP_1, EP_2, EP_8, EP_9),
    pair!(private_data_arrives_up_to_its_limits, EP_26, EP_8, EP_19),
    pair!(too_much_private_data_is_refused, EP_26, FAIL_7),
    solo!(an_incomplete_endpoint_cannot_connect, EP_25),
    solo!(a_shape_past_the_limits_is_refused, EP_28, FAIL_7),
    pair!(a_reject_flushes_the_requester, EP_19, EP_10, FAIL_3),
    pair!(no_listener_is_not_a_reject, EP_20, EP_10, FAIL_3),
    pair!(no_answer_times_out, EP_22, EP_10, FAIL_3),
    pair!(a_pending_connect_can_be_abandoned, EP_11, EP_20),
    pair!(a_listener_that_starts_late_is_found, ABI_11),
    pair!(modifying_keeps_early_receives, EP_29, DTO_1),
    pair!(either_side_can_send_first, DTO_1, EP_9),
    pair!(a_burst_is_established_before_any_of_it_ends, ABI_19, EP_30),
];

/// Checks private data, which a transport may pad with zeros.
#[track_caller]
pub(super) fn carries(actual: &[u8], expected: &[u8]) -> Outcome {
    let mut padded = expected.to_vec();
    padded.resize(actual.len().max(expected.len()), 0);
    same_bytes(actual, &padded)
}

fn a_connection_passes_through_its_states(rig: &Rig) -> Outcome {
    let link = rig.link()?;
    link.set_context(42);
    check_eq!(link.state(), EpState::Unconnected);
    if rig.is_active() {
        let (address, qualifier) = rig.hear_place()?;
        link.dial((address, qualifier), b"hello")?;
        check_eq!(link.state(), EpState::ActivePending);
        check_matches!(link.connect(address, qualifier, &[], None), Err(Error::WrongState { .. }));
        rig.meet()?;
        carries(&link.changes(Established)?.private_data, b"welcome")?;
        check_eq!(link.status()?.peer, Some((address, qualifier)));
        check_matches!(link.connect(address, qualifier, &[], None), Err(Error::WrongState { .. }));
    } else {
        let psp = rig.open_psp()?;
        let request = psp.request()?;
        check_eq!((request.listener().id, request.qualifier()), (psp.listener.id(), psp.listener.qualifier()));
        check!(!request.is_datagram() && request.endpoint().is_none());
        carries(request.private_data(), b"hello")?;
        rig.meet()?;
        request.accept(&link, b"welcome")?;
        check_matches!(link.state(), EpState::CompletionPending | EpState::Connected);
        check_matches!(request.reject(&[]), Err(Error::Freed(ObjectKind::ConnRequest)));
        let event = link.changes(Established)?;
        check_eq!((event.private_data.len(), event.endpoint.context), (0, 42));
    }
    check_eq!(link.state(), EpState::Connected);
    rig.exchange(&link)?;
    stays_empty(&link.events)
}

fn private_data_arrives_up_to_its_limits(rig: &Rig) -> Outcome {
    let Limits { max_request_data, max_accept_data, max_reject_data, .. } = rig.limits();
    check!(max_request_data.min(max_accept_data) >= 48, "programs rely on 48 bytes of private data");
    let rounds = [0, 1, u32::MAX].into_iter().flat_map(|len| [(len, true), (len, false)]).map(|(len, accepts)| {
        let answer = len.min(if accepts { max_accept_data } else { max_reject_data });
        (pattern(1, len.min(max_request_data) as usize), pattern(2, answer as usize), accepts)
    });
    if rig.is_active() {
        let place = rig.hear_place()?;
        for (question, answer, accepts) in rounds {
            let link = rig.link()?;
            link.dial(place, &question)?;
            carries(&link.changes(if accepts { Established } else { PeerRejected })?.private_data, &answer)?;
        }
        return Ok(());
    }
    let psp = rig.open_psp()?;
    for (question, answer, accepts) in rounds {
        let request = psp.request()?;
        carries(request.private_data(), &question)?;
        if accepts { request.accept(&*rig.link()?, &answer) } else { request.reject(&answer) }?;
    }
    Ok(())
}

fn too_much_private_data_is_refused(rig: &Rig) -> Outcome {
    let (link, limits) = (rig.link()?, rig.limits());
    let refuses = |most: u32, call: &dyn Fn(&[u8]) -> Result<()>| {
        check_matches!(call(&vec![1; most as usize + 1]), Err(Error::TooLarge { limit, .. }) if limit == most.into());
        Ok(())
    };
    if rig.is_active() {
        let (address, qualifier) = rig.hear_place()?;
        refuses(limits.max_request_data, &|data| link.connect(address, qualifier, data, None))?;
        link.dial((address, qualifier), &[])?;
    } else {
        let request = rig.open_psp()?.request()?;
        refuses(limits.max_accept_data, &|data| request.accept(&link, data))?;
        refuses(limits.max_reject_data, &|data| request.reject(data))?;
        request.accept(&link, &[])?;
    }
    link.changes(Established).map(drop)
}

fn an_incomplete_endpoint_cannot_connect(rig: &Rig) -> Outcome {
    let (address, qualifier) = (rig.adapter.address(), rig.psp(1)?.listener.qualifier());
    let connect = |adjust: fn(&mut EndpointConfig), timeout| -> Outcome<_> {
        let mut config = EndpointConfig::new(&rig.zone, &rig.queue(4)?);
        adjust(&mut config);
        let endpoint = rig.adapter.create_endpoint(&config)?;
        let result = endpoint.connect(address, qualifier, &[], timeout);
        check_eq!(endpoint.state(), EpState::Unconnected);
        check_matches!(endpoint.disconnect(Close::Abrupt), Err(Error::WrongState { .. }));
        Ok(result)
    };
    check_matches!(connect(|config| config.zone = None, None)?, Err(Error::NeedsZone));
    check_matches!(connect(|config| config.connection_queue = None, None)?, Err(Error::NeedsQueue(_)));
    check_matches!(connect(|_| {}, Some(Duration::ZERO))?, Err(Error::Invalid { .. }));
    Ok(())
}

fn a_shape_past_the_limits_is_refused(rig: &Rig) -> Outcome {
    type Field = fn(&mut EndpointShape) -> &mut u32;
    let (limits, queue) = (rig.limits(), rig.queue(4)?);
    let fields: [(Field, u32); 6] = [
        (|shape| &mut shape.max_requests, limits.max_depth),
        (|shape| &mut shape.max_receives, limits.max_depth),
        (|shape| &mut shape.max_request_segments, limits.max_segments),
        (|shape| &mut shape.max_recv_segments, limits.max_segments),
        (|shape| &mut shape.max_reads_in, limits.max_reads_in),
        (|shape| &mut shape.max_reads_out, limits.max_reads_out),
    ];
    for (field, most) in fields {
        let mut config = EndpointConfig::new(&rig.zone, &queue);
        *field(&mut config.shape) = most + 1;
        check_matches!(rig.adapter.create_endpoint(&config), Err(Error::TooLarge { limit, .. }) if limit == most.into());
        for allowed in [0, most] {
            *field(&mut config.shape) = allowed;
            if let Err(error) = rig.adapter.create_endpoint(&config) {
                fail!("{:?} is within the limits, but: {error}", config.shape);
            }
        }
    }
    Ok(())
}

/// Connects with receives posted, and checks how the attempt fails.
#[track_caller]
fn connect_fails(rig: &Rig, timeout: Duration, change: ConnChange) -> Outcome {
    let (link, (address, qualifier)) = (rig.link()?, rig.hear_place()?);
    rig.post_receives(&link, 0..3)?;
    link.connect(address, qualifier, &[], Some(timeout))?;
    check!(!link.changes(change)?.cause.is_empty(), "the event gives no cause");
    check_eq!((link.state(), settled(&link.receives, 0..3)?.len()), (EpState::Disconnected, 0));
    stays_empty(&link.events)
}

fn a_reject_flushes_the_requester(rig: &Rig) -> Outcome {
    if rig.is_active() {
        return connect_fails(rig, time_limit(), PeerRejected);
    }
    Ok(rig.open_psp()?.request()?.reject(&[])?)
}

/// A qualifier that was free a moment ago.
fn vacant_qualifier(rig: &Rig) -> Outcome<u64> {
    let psp = rig.psp(1)?;
    psp.listener.free()?;
    Ok(psp.listener.qualifier())
}

fn no_listener_is_not_a_reject(rig: &Rig) -> Outcome {
    if rig.is_active() {
        return connect_fails(rig, time_limit(), NonPeerRejected);
    }
    rig.tell_place(vacant_qualifier(rig)?);
    Ok(())
}

fn no_answer_times_out(rig: &Rig) -> Outcome {
    const TIMEOUT: Duration = Duration::from_millis(200);
    if rig.is_active() {
        let start = Instant::now();
        connect_fails(rig, TIMEOUT, ConnChange::TimedOut)?;
        check!(start.elapsed() >= TIMEOUT, "the connect timed out early");
        return Ok(());
    }
    rig.open_psp().map(drop)
}

fn a_pending_connect_can_be_abandoned(rig: &Rig) -> Outcome {
    let link = rig.link()?;
    rig.post_receives(&link, 0..2)?;
    if rig.is_active() {
        link.dial(rig.hear_place()?, &[])?;
        rig.meet()?;
        link.disconnect(Close::Abrupt)?;
        check_matches!(link.events.try_next(), Ok(Some(Event::Connection(ConnEvent { change: Disconnected, .. }))));
        rig.meet()?;
    } else {
        let request = rig.open_psp()?.request()?;
        rig.meet()?;
        rig.meet()?;
        request.accept(&link, &[])?;
        // The accept may leave before the requester's end is reported.
        match connection_event(&link.events)?.change {
            Established => check_matches!(connection_event(&link.events)?.change, Disconnected | Broken),
            change => check_eq!(change, NonPeerRejected),
        }
    }
    check_eq!((link.state(), settled(&link.receives, 0..2)?.len()), (EpState::Disconnected, 0));
    rig.meet()?;
    stays_empty(&link.events)
}

fn a_listener_that_starts_late_is_found(rig: &Rig) -> Outcome {
    // The retries are brief, so a side that is held up may miss them; but not every time.
    for _ in 0..10 {
        let link = rig.link()?;
        rig.post_receives(&link, 0..1)?;
        let found = if rig.is_active() {
            link.dial(rig.hear_place()?, &[])?;
            rig.meet()?;
            let found = connection_event(&link.events)?.change == Established;
            rig.tell(found);
            found
        } else {
            let (qualifier, queue) = (vacant_qualifier(rig)?, rig.queue(4)?);
            rig.tell_place(qualifier);
            rig.meet()?;
            pause();
            let _listener = rig.adapter.listen(qualifier, &queue)?;
            std::thread::scope(|scope| -> Outcome<bool> {
                scope.spawn(|| request(&queue).and_then(|request| Ok(request.accept(&link, &[])?)));
                let found = rig.hear();
                queue.set_waitable(false)?;
                found
            })?
        };
        if found {
            if !rig.is_active() {
                link.changes(Established)?;
            }
            rig.send_all(&link, 0..1)?;
            return link.received_all(0..1);
        }
    }
    fail!("ten connects in a row missed a listener that started just after them")
}

fn modifying_keeps_early_receives(rig: &Rig) -> Outcome {
    let mut link = rig.link()?;
    rig.post_receives(&link, 0..3)?;
    let mut config = link.config()?;
    config.shape = shape(2);
    check_matches!(link.modify(&config), Err(Error::TooLarge { .. }));
    link.receives = rig.queue(64)?;
    (config.shape, config.recv_queue) = (shape(32), Some(link.receives.clone()));
    link.modify(&config)?;
    rig.post_receives(&link, 3..32)?;
    rig.join(&link)?;
    check_matches!(link.modify(&config), Err(Error::WrongState { .. }));
    rig.send_all(&link, 0..32)?;
    link.received_all(0..32)
}

fn either_side_can_send_first(rig: &Rig) -> Outcome {
    for active_first in [true, false] {
        let link = rig.link()?;
        rig.post_receives(&link, 0..1)?;
        if rig.is_active() {
            link.dial(rig.hear_place()?, &[])?;
        } else {
            rig.open_psp()?.request()?.accept(&link, &[])?;
        }
        if rig.is_active() == active_first {
            link.changes(Established)?;
            rig.send_all(&link, 0..1)?;
            link.received_all(0..1)?;
        } else {
            // A side that has a message may answer it without having read its connection event.
            link.received_all(0..1)?;
            rig.send_all(&link, 0..1)?;
            link.changes(Established)?;
        }
    }
    Ok(())
}

fn a_burst_is_established_before_any_of_it_ends(rig: &Rig) -> Outcome {
    const COUNT: usize = 100;
    let (events, one_slot) = (rig.queue(2 * COUNT as u32)?, rig.queue(1)?);
    let mut config = EndpointConfig::new(&rig.zone, &one_slot);
    (config.connection_queue, config.shape) = (Some(events.clone()), shape(1));
    let endpoints = (0..COUNT).map(|_| rig.adapter.create_endpoint(&config)).collect::<Result<Vec<_>>>()?;
    let each_changes = |change| {
        let mut unchanged: Vec<_> = endpoints.iter().map(Endpoint::id).collect();
        for _ in 0..COUNT {
            match poll_for("a connection event", || Ok(events.try_next()?))? {
                Event::Connection(event) if event.change == change => unchanged.retain(|id| *id != event.endpoint.id),
                other => fail!("{} endpoints were not yet {change:?} at {other:?}", unchanged.len()),
            }
        }
        check!(unchanged.is_empty(), "an endpoint was {change:?} twice");
        Ok(())
    };
    if rig.is_active() {
        let (address, qualifier) = rig.hear_place()?;
        endpoints.iter().try_for_each(|endpoint| endpoint.connect(address, qualifier, &[], None))?;
        each_changes(Established)?;
        endpoints.iter().rev().try_for_each(|endpoint| endpoint.disconnect(Close::Abrupt))?;
    } else {
        let psp = rig.open_psp()?;
        for endpoint in &endpoints {
            psp.request()?.accept(endpoint, &[])?;
        }
        each_changes(Established)?;
    }
    each_changes(Disconnected)
}
