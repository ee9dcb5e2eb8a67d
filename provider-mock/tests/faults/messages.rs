//! Connection messages that are lost, late, repeated or out of order.

use std::time::Duration;

use dat_core::ConnChange::{Broken, Disconnected, Established, NonPeerRejected, PeerRejected, Unreachable};
use dat_core::{Close, EndpointConfig, EpState, Event};
use udapl_provider_mock::{Message, Mishap};

use crate::rig::*;

const RETRY: Duration = Duration::from_millis(100);
const MISHAPS: [Mishap; 4] = [Mishap::Drop, Mishap::Delay(Duration::from_secs(60)), Mishap::Duplicate, Mishap::Reorder];

#[test]
fn a_connection_outlasts_any_two_mishaps_with_one_event_of_each_kind() {
    let messages = [Message::Request, Message::Accept, Message::Confirm, Message::Disconnect];
    let faults = || messages.into_iter().flat_map(|message| MISHAPS.map(|mishap| (message, mishap)));
    for (first, second) in faults().flat_map(|first| faults().map(move |second| (first, second))) {
        let (fabric, client, server) = unconnected();
        fabric.disturb(first.0, first.1);
        fabric.disturb(second.0, second.1);
        client.connect(&server);
        assert_carries_data(&client, &server);
        client.endpoint.disconnect(Close::Abrupt).unwrap();
        assert_eq!((client.change(), server.change()), (Disconnected, Disconnected));
        assert_nothing_follows(&client, &server);
    }
}

#[test]
fn a_reject_outlasts_each_mishap() {
    for mishap in MISHAPS {
        let (fabric, client, server) = unconnected();
        fabric.disturb(Message::Reject, mishap);
        client.dial(&server);
        server.request().reject(b"no").unwrap();
        let Event::Connection(event) = client.next() else { panic!("no connection event") };
        assert_eq!((event.change, &*event.private_data), (PeerRejected, &b"no"[..]));
        assert_nothing_follows(&client, &server);
    }
}

#[test]
fn a_lost_message_costs_one_retry_and_a_late_one_its_delay() {
    for message in [Message::Request, Message::Accept, Message::Confirm] {
        for (mishap, cost) in [(Mishap::Drop, RETRY), (Mishap::Delay(RETRY / 2), RETRY / 2)] {
            let (fabric, client, server) = unconnected();
            fabric.disturb(message, mishap);
            client.connect(&server);
            assert_took(&fabric, Duration::ZERO, cost);
        }
    }
}

#[test]
fn a_duplicate_request_is_answered_twice() {
    let (fabric, client, server) = unconnected();
    fabric.disturb(Message::Request, Mishap::Duplicate);
    // The first answer says that nothing listens. Only the second can bring it out before the request's own retry.
    fabric.disturb(Message::Reject, Mishap::Reorder);
    client.endpoint.connect(server.adapter.address(), QUALIFIER + 1, b"hello", None).unwrap();
    fabric.advance(Duration::from_millis(1));
    let _listener = server.adapter.listen(QUALIFIER + 1, &server.queue).unwrap();
    drop(server.request());
    assert_took(&fabric, Duration::ZERO, Duration::ZERO);
    assert_eq!(client.change(), NonPeerRejected);
    assert_nothing_follows(&client, &server);
}

#[test]
fn a_reordered_request_arrives_after_the_next() {
    let (fabric, client, server) = unconnected();
    let second = client.adapter.create_endpoint(&EndpointConfig::new(&client.zone, &client.queue)).unwrap();
    fabric.disturb(Message::Request, Mishap::Reorder);
    client.dial(&server);
    second.connect(server.adapter.address(), QUALIFIER, b"second", None).unwrap();
    assert!(matches!(server.next(), Event::Request(request) if request.private_data() == b"second"));
    server.request();
    assert_took(&fabric, Duration::ZERO, Duration::ZERO);
}

#[test]
fn with_no_confirmation_only_the_requester_is_connected() {
    let (fabric, client, server) = unconnected();
    fabric.disturb(Message::Confirm, Mishap::Drop);
    server.receive(1);
    client.dial(&server);
    server.accept();
    assert_eq!(client.change(), Established);
    client.send(b"early", 2);
    fabric.advance(MOMENT);
    assert_eq!(server.endpoint.state(), EpState::CompletionPending);
    assert_eq!((server.change(), server.outcome()), (Established, (1, Ok(()))));
}

#[test]
fn a_peer_that_is_never_heard_is_unreachable_after_the_dead_peer_time() {
    for message in [Message::Request, Message::Wait] {
        let (fabric, client, server) = unconnected();
        (0..100).for_each(|_| fabric.disturb(message, Mishap::Drop));
        client.dial(&server);
        assert_eq!(client.change(), Unreachable);
        assert_took(&fabric, Duration::ZERO, DEAD_PEER);
    }
}

#[test]
fn a_listener_may_take_longer_than_the_dead_peer_time() {
    let (fabric, client, server) = unconnected();
    client.dial(&server);
    fabric.advance(10 * DEAD_PEER);
    server.accept();
    assert_eq!((client.change(), server.change()), (Established, Established));
}

#[test]
fn a_disconnect_that_never_arrives_looks_like_a_dead_peer() {
    let (fabric, client, server) = connected();
    (0..100).for_each(|_| fabric.disturb(Message::Disconnect, Mishap::Drop));
    let start = fabric.elapsed();
    client.endpoint.disconnect(Close::Abrupt).unwrap();
    assert_eq!(server.change(), Broken);
    assert_took(&fabric, start, DEAD_PEER);
}

#[test]
fn an_address_outside_the_fabric_is_unreachable_at_once() {
    let (fabric, client, _server) = unconnected();
    client.endpoint.connect("10.0.0.3".parse().unwrap(), QUALIFIER, &[], None).unwrap();
    assert_eq!(client.change(), Unreachable);
    assert_took(&fabric, Duration::ZERO, Duration::ZERO);
}
