//! Overflows and async errors.

use dat_core::{AsyncKind, Close, ConnChange, DtoStatus, EpState, Error, Event, Streams};

use crate::rig::*;

#[test]
fn an_overflowed_queue_turns_away_only_events_that_can_be_refused() {
    let (fabric, client, _server) = connected();
    fabric.overflow(&client.queue).unwrap();
    let report = client.async_error();
    assert_eq!((report.kind, report.object.id), (AsyncKind::Overflow, client.queue.id()));

    client.receive(1);
    client.endpoint.disconnect(Close::Abrupt).unwrap();
    assert!(client.queue.post(1).is_err());
    assert!(matches!(&client.async_error().lost[..], [Event::Software(1)]));
    let events: Vec<_> = std::iter::from_fn(|| client.queue.try_next().unwrap()).collect();
    assert!(matches!(&events[..], [.., Event::Completion(done), Event::Connection(_)] if done.buffers.len() == 1));
}

#[test]
fn a_queue_with_no_software_events_reports_an_overrun() {
    let (fabric, client, _server) = unconnected();
    let queue = client.adapter.create_queue_for(Streams::COMPLETIONS, 4).unwrap();
    fabric.overflow(&queue).unwrap();
    let report = client.async_error();
    assert_eq!((report.kind, report.object.id), (AsyncKind::Overflow, queue.id()));
}

#[test]
fn an_overflowed_async_queue_is_catastrophic() {
    let (fabric, client, _server) = unconnected();
    let queue = client.adapter.async_queue().unwrap();
    fabric.overflow(&queue).unwrap();
    assert!(matches!(queue.try_next(), Err(Error::Catastrophic)));
}

#[test]
fn a_broken_endpoint_is_flushed_with_no_connection_event() {
    let (fabric, client, server) = connected();
    client.receive(1);
    fabric.raise(&client.adapter, AsyncKind::EndpointBroken, client.endpoint.id()).unwrap();
    let report = client.async_error();
    assert_eq!((report.kind, report.object.id), (AsyncKind::EndpointBroken, client.endpoint.id()));
    assert_eq!((client.outcome(), client.endpoint.state()), ((1, Err(DtoStatus::Flushed)), EpState::Disconnected));
    assert_eq!(server.change(), ConnChange::Disconnected);
    assert_nothing_follows(&client, &server);
}

#[test]
fn each_other_error_names_its_object_and_leaves_the_connection_alone() {
    let (fabric, client, server) = connected();
    let shared = client.zone.create_shared_recv_queue(4, 1).unwrap();
    for (kind, object) in [
        (AsyncKind::Overflow, client.queue.id()),
        (AsyncKind::EndpointReleased, client.endpoint.id()),
        (AsyncKind::LowWatermark, shared.id()),
        (AsyncKind::SharedQueueBroken, shared.id()),
        (AsyncKind::AdapterCatastrophic, client.adapter.id()),
    ] {
        fabric.raise(&client.adapter, kind, object).unwrap();
        let report = client.async_error();
        assert_eq!((report.kind, report.object.id, report.adapter.id), (kind, object, client.adapter.id()));
    }
    assert!(shared.status().unwrap().broken);
    assert_carries_data(&client, &server);
}
