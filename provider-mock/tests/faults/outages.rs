//! Failed operations, dead peers, partitions and failed adapters.

use dat_core::ConnChange::{Broken, Disconnected, NonPeerRejected, Unreachable};
use dat_core::DtoStatus::{Flushed, ReceiverNotReady, Transport};
use dat_core::{AsyncKind, DATAGRAM_HEADER_LEN, Error, PostFlags, Work};
use udapl_provider_mock::Fabric;

use crate::rig::*;

#[test]
fn the_nth_request_fails_in_its_turn_and_breaks_the_connection() {
    let (fabric, client, server) = connected();
    fabric.fail_operation(&client.adapter, 2, ReceiverNotReady).unwrap();
    for cookie in 1..=3 {
        server.receive(cookie);
        client.send(b"ping", cookie);
    }
    assert_eq!([(); 3].map(|()| client.outcome()), [(1, Ok(())), (2, Err(ReceiverNotReady)), (3, Err(Flushed))]);
    assert_eq!([(); 3].map(|()| server.outcome()), [(1, Ok(())), (2, Err(Flushed)), (3, Err(Flushed))]);
    assert_eq!((client.change(), server.change()), (Broken, Disconnected));
}

#[test]
fn a_fault_that_cannot_happen_is_refused() {
    let (fabric, client, _server) = connected();
    assert!(matches!(fabric.fail_operation(&client.adapter, 0, Transport), Err(Error::Invalid { .. })));
    assert!(matches!(Fabric::new(1).kill(&client.adapter), Err(Error::Foreign(_))));
    fabric.kill(&client.adapter).unwrap();
    assert!(matches!(fabric.fail_adapter(&client.adapter), Err(Error::AdapterFailed(_))));
}

#[test]
fn a_killed_peer_disconnects_at_once() {
    let (fabric, client, server) = connected();
    server.receive(1);
    client.send(b"ping", 2);
    let start = fabric.elapsed();
    fabric.kill(&server.adapter).unwrap();
    assert_eq!((client.outcome(), client.change()), ((2, Err(Flushed)), Disconnected));
    assert_took(&fabric, start, Default::default());
    assert_eq!((server.outcome(), server.change()), ((1, Err(Flushed)), Broken));
}

#[test]
fn a_killed_listener_refuses_old_requests_and_new_ones() {
    let (fabric, client, server) = unconnected();
    client.dial(&server);
    let _unanswered = server.request();
    fabric.kill(&server.adapter).unwrap();
    assert_eq!(client.change(), NonPeerRejected);
    client.endpoint.reset().unwrap();
    client.dial(&server);
    assert_eq!(client.change(), NonPeerRejected);
    assert!(matches!(server.adapter.listen(None, &server.queue), Err(Error::AdapterFailed(_))));
}

#[test]
fn a_partition_breaks_both_sides_after_the_dead_peer_time() {
    let (fabric, client, server) = connected();
    let start = fabric.elapsed();
    fabric.partition(&client.adapter, &server.adapter).unwrap();
    server.receive(1);
    client.send(b"lost", 2);
    client.send(b"lost", 3);
    assert_eq!([client.outcome(), client.outcome()], [(2, Err(Transport)), (3, Err(Flushed))]);
    assert_eq!((client.change(), server.outcome(), server.change()), (Broken, (1, Err(Flushed)), Broken));
    assert_took(&fabric, start, DEAD_PEER);

    client.endpoint.reset().unwrap();
    client.dial(&server);
    assert_eq!(client.change(), Unreachable);
}

#[test]
fn partitions_that_heal_in_time_lose_nothing() {
    let (fabric, client, server) = connected();
    for cookie in 0..3 {
        fabric.partition(&client.adapter, &server.adapter).unwrap();
        server.receive(cookie);
        client.send(b"held up", cookie);
        fabric.advance(DEAD_PEER - MOMENT);
        server.assert_empty();
        fabric.heal(&server.adapter, &client.adapter).unwrap();
        assert_eq!([client.outcome(), server.outcome()], [(cookie, Ok(())); 2]);
    }
    assert_nothing_follows(&client, &server);
}

#[test]
fn a_partition_leaves_other_hosts_alone() {
    let (fabric, client, server) = connected();
    fabric.partition(&Host::new(&fabric).adapter, &server.adapter).unwrap();
    assert_nothing_follows(&client, &server);
    assert_carries_data(&client, &server);
}

#[test]
fn a_partition_loses_datagrams_and_breaks_nothing() {
    let (fabric, client, server, peer) = datagram_pair();
    let send = |bytes| {
        let buffer = client.zone.buffer_from(bytes).unwrap();
        client.endpoint.post(Work::SendTo(peer), buffer, 1, PostFlags::empty()).unwrap();
        assert_eq!(client.outcome(), (1, Ok(())));
    };
    server.receive(0);
    fabric.partition(&client.adapter, &server.adapter).unwrap();
    send(b"lost");
    assert_nothing_follows(&client, &server);
    fabric.heal(&client.adapter, &server.adapter).unwrap();
    send(b"found");
    assert_eq!(&server.completion().buffers[0][DATAGRAM_HEADER_LEN..], b"found");
}

#[test]
fn a_failed_adapter_breaks_at_once_and_its_peer_after_the_dead_peer_time() {
    let (fabric, client, server) = connected();
    server.receive(1);
    let start = fabric.elapsed();
    fabric.fail_adapter(&server.adapter).unwrap();
    assert_eq!(server.async_error().kind, AsyncKind::AdapterCatastrophic);
    assert_eq!((server.outcome(), server.change()), ((1, Err(Flushed)), Broken));
    assert_eq!(fabric.elapsed(), start);
    assert_eq!(client.change(), Broken);
    assert_took(&fabric, start, DEAD_PEER);

    server.endpoint.reset().unwrap();
    let connect = server.endpoint.connect(client.adapter.address(), QUALIFIER, &[], None);
    assert!(matches!(connect, Err(Error::AdapterFailed(_))));
}
