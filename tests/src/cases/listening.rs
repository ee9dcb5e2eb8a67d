//! The passive side of connecting: the kinds of listener, and what can be done with a request.

use super::connecting::carries;
use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    solo!(a_qualifier_has_one_listener, EP_30),
    pair!(a_large_qualifier_works, ABI_12),
    pair!(a_freed_listener_leaves_its_requests_and_connections, OBJ_7, EP_20),
    pair!(a_dropped_request_refuses_its_requester, EP_20),
    pair!(a_full_request_queue_refuses_the_requester, EP_20, EVD_13),
    solo!(a_reserved_endpoint_is_held_until_its_listener_is_freed, EP_3, OBJ_6),
    pair!(a_reserved_endpoint_takes_the_one_request, EP_4, EP_6, EP_7, OBJ_6),
    pair!(a_listener_makes_endpoints, EP_5, EP_6, EP_7, EP_29),
    pair!(a_request_is_handed_to_another_listener, GAP_1),
];

/// Connects a new endpoint, and checks its event.
#[track_caller]
fn dial(rig: &Rig, place: (Address, u64), change: ConnChange) -> Outcome<Link> {
    let link = rig.link()?;
    link.dial(place, b"knock")?;
    link.changes(change)?;
    Ok(link)
}

fn a_qualifier_has_one_listener(rig: &Rig) -> Outcome {
    let Psp { listener, queue } = rig.psp(4)?;
    let (taken, other) = (listener.qualifier(), rig.link()?);
    check_matches!(rig.adapter.listen(taken, &queue), Err(Error::QualifierInUse(named)) if named == taken);
    check_matches!(rig.adapter.listen_once(taken, &other, &queue), Err(Error::QualifierInUse(_)));
    check_eq!(other.state(), EpState::Unconnected);
    listener.free()?;
    rig.adapter.listen(taken, &queue)?;

    let (first, second) = (rig.adapter.listen(None, &queue)?, rig.adapter.listen(None, &queue)?);
    check!(first.qualifier() >= 1024 && second.qualifier() != first.qualifier());
    other.dial((rig.adapter.address(), second.qualifier()), &[])?;
    check_eq!(request(&queue)?.qualifier(), second.qualifier());
    Ok(())
}

fn a_large_qualifier_works(rig: &Rig) -> Outcome {
    if rig.is_active() {
        return dial(rig, rig.hear_place()?, PeerRejected).map(drop);
    }
    let queue = rig.queue(4)?;
    let listener = rig.keep(listen_by(|qualifier| rig.adapter.listen(0xaff_0000 + qualifier, &queue))?);
    rig.tell_place(listener.qualifier());
    Ok(request(&queue)?.reject(&[])?)
}

fn a_freed_listener_leaves_its_requests_and_connections(rig: &Rig) -> Outcome {
    let (connected, pending) = (rig.link()?, rig.link()?);
    if rig.is_active() {
        let place = rig.hear_place()?;
        for link in [&connected, &pending] {
            link.dial(place, &[])?;
            link.changes(Established)?;
        }
        dial(rig, place, NonPeerRejected)?;
    } else {
        let psp = rig.open_psp()?;
        psp.request()?.accept(&connected, &[])?;
        let request = psp.request()?;
        psp.listener.free()?;
        psp.queue.free()?;
        request.accept(&pending, &[])?;
        connected.changes(Established)?;
        pending.changes(Established)?;
    }
    rig.exchange(&connected)?;
    rig.exchange(&pending)
}

fn a_dropped_request_refuses_its_requester(rig: &Rig) -> Outcome {
    if rig.is_active() {
        dial(rig, rig.hear_place()?, NonPeerRejected)?;
        return rig.meet();
    }
    let psp = rig.open_psp()?;
    drop(psp.request()?);
    rig.meet()?;
    // A refusal that the requester took for an absent listener would have been tried again.
    stays_empty(&psp.queue)
}

fn a_full_request_queue_refuses_the_requester(rig: &Rig) -> Outcome {
    if rig.is_active() {
        let place = rig.hear_place()?;
        dial(rig, place, NonPeerRejected)?;
        rig.meet()?;
        rig.meet()?;
        return dial(rig, place, PeerRejected).map(drop);
    }
    let psp = rig.psp(1)?;
    psp.queue.post(0)?;
    rig.tell_place(psp.listener.qualifier());
    rig.meet()?;
    check_eq!(async_error(&rig.adapter.async_queue()?, AsyncKind::Overflow)?.object.id, psp.queue.id());
    check_matches!(psp.queue.try_next(), Ok(Some(Event::Software(0))));
    rig.meet()?;
    Ok(psp.request()?.reject(&[])?)
}

fn a_reserved_endpoint_is_held_until_its_listener_is_freed(rig: &Rig) -> Outcome {
    let (link, queue) = (rig.link()?, rig.queue(4)?);
    let listener = listen_by(|qualifier| rig.adapter.listen_once(qualifier, &link, &queue))?;
    check_eq!(link.state(), EpState::Reserved);
    check_matches!(link.free(), Err(Error::WrongState { .. }));
    check_matches!(link.connect(rig.adapter.address(), listener.qualifier(), &[], None), Err(Error::WrongState { .. }));
    check_matches!(rig.adapter.listen_once(None, &link, &queue), Err(Error::WrongState { .. }));
    listener.free()?;
    check_eq!(link.state(), EpState::Unconnected);
    Ok(link.free()?)
}

fn a_reserved_endpoint_takes_the_one_request(rig: &Rig) -> Outcome {
    if rig.is_active() {
        dial(rig, rig.hear_place()?, PeerRejected)?;
        let place = rig.hear_place()?;
        let link = dial(rig, place, Established)?;
        dial(rig, place, NonPeerRejected)?;
        return rig.exchange(&link);
    }
    let (link, queue) = (rig.link()?, rig.queue(4)?);
    let next_request = || -> Outcome<ConnRequest> {
        let listener = rig.keep(listen_by(|qualifier| rig.adapter.listen_once(qualifier, &link, &queue))?);
        rig.tell_place(listener.qualifier());
        let request = request(&queue)?;
        check_eq!((request.endpoint(), link.state()), (Some(link.endpoint.clone()), EpState::PassivePending));
        check_matches!(link.free(), Err(Error::WrongState { .. }));
        Ok(request)
    };
    next_request()?.reject(&[])?;
    check_eq!(link.state(), EpState::Unconnected);
    let request = next_request()?;
    check_matches!(request.accept(&*rig.link()?, &[]), Err(Error::Invalid { .. }));
    request.accept(&link, &[])?;
    link.changes(Established)?;
    rig.exchange(&link)
}

fn a_listener_makes_endpoints(rig: &Rig) -> Outcome {
    if rig.is_active() {
        let place = rig.hear_place()?;
        dial(rig, place, PeerRejected)?;
        return rig.exchange(&dial(rig, place, Established)?);
    }
    let queue = rig.queue(4)?;
    let listener = listen_by(|qualifier| rig.adapter.listen_with_endpoints(qualifier, &queue))?;
    rig.tell_place(listener.qualifier());
    let next_request = || -> Outcome<_> {
        let request = request(&queue)?;
        let Some(endpoint) = request.endpoint() else { fail!("the request came with no endpoint") };
        check_eq!(endpoint.state(), EpState::TentativePending);
        check!(request.accept(&endpoint, &[]).is_err(), "an endpoint with no zone was connected");
        Ok((request, endpoint))
    };
    let (request, endpoint) = next_request()?;
    request.reject(&[])?;
    check_matches!(endpoint.status(), Err(Error::Freed(ObjectKind::Endpoint)));

    let ((request, endpoint), model) = (next_request()?, rig.link()?);
    endpoint.modify(&model.config()?)?;
    let link = Link { endpoint: rig.keep(endpoint), ..model };
    request.accept(&link, &[])?;
    link.changes(Established)?;
    rig.exchange(&link)
}

fn a_request_is_handed_to_another_listener(rig: &Rig) -> Outcome {
    if rig.is_active() {
        return rig.exchange(&dial(rig, rig.hear_place()?, Established)?);
    }
    let (link, second, gone) = (rig.link()?, rig.psp(4)?, rig.psp(4)?);
    gone.listener.free()?;
    let first = rig.open_psp()?.request()?;
    check_matches!(first.hand_off(gone.listener.qualifier()), Err(Error::Invalid { .. }));
    first.hand_off(second.listener.qualifier())?;
    check_matches!(first.accept(&link, &[]), Err(Error::Freed(ObjectKind::ConnRequest)));
    let request = second.request()?;
    check_eq!(request.qualifier(), second.listener.qualifier());
    carries(request.private_data(), b"knock")?;
    request.accept(&link, &[])?;
    link.changes(Established)?;
    rig.exchange(&link)
}
