//! The test's clock.

use std::sync::mpsc;
use std::time::Duration;

use dat_core::{Abilities, Access, ConnChange, DtoStatus, Error, Event, PostFlags, Work};
use udapl_provider_mock::Fabric;

use crate::rig::*;

#[test]
fn it_has_every_optional_ability() {
    let abilities = Fabric::new(0).open().unwrap().attributes().abilities;
    assert_eq!(abilities, Abilities::all() - Abilities::CROSS_PROCESS - Abilities::DEVICE_MEMORY);
}

#[test]
fn nothing_completes_until_the_clock_moves() {
    let (fabric, client, server) = connected();
    let (window, memory) = (client.zone.create_window().unwrap(), client.zone.expose(8, Access::empty()).unwrap());
    let binding = memory.binding(0, 8, Access::REMOTE_READ).unwrap();
    let completes_late = |host: &Host| {
        fabric.advance(Duration::ZERO);
        host.assert_empty();
        assert!(matches!(host.next(), Event::Completion(_) | Event::Bound(_)));
    };
    client.endpoint.bind(&window, &binding, 0, PostFlags::empty()).unwrap();
    completes_late(&client);

    client.send(b"early", 0);
    fabric.advance(MOMENT);
    server.receive(0);
    completes_late(&server);

    fabric.fail_operation(&server.adapter, 1, DtoStatus::LocalEndpoint).unwrap();
    server.send(b"doomed", 0);
    completes_late(&server);
}

#[test]
fn a_datagram_completes_only_when_the_clock_moves() {
    let (_, client, _server, peer) = datagram_pair();
    client.endpoint.post(Work::SendTo(peer), client.zone.buffer(8).unwrap(), 1, PostFlags::empty()).unwrap();
    client.assert_empty();
    assert_eq!(client.outcome(), (1, Ok(())));
}

#[test]
fn one_advance_finishes_all_that_is_due() {
    let (fabric, client, server) = connected();
    server.receive(1);
    client.send(b"ping", 2);
    fabric.advance(MOMENT);
    for host in [client, server] {
        assert!(matches!(host.queue.try_next(), Ok(Some(Event::Completion(done))) if done.result.is_ok()));
    }
}

#[test]
fn a_large_write_lands_in_pieces_with_its_last_byte_last() {
    const LEN: usize = 1 << 18;
    let (fabric, client, server) = connected();
    let target = server.zone.expose(LEN, Access::REMOTE_WRITE).unwrap();
    client.endpoint.post_write(client.zone.buffer_from(&[1; LEN]).unwrap(), target.remote(), 1).unwrap();
    while target.load(0).unwrap() == 0 {
        assert!(fabric.elapsed() < MOMENT);
        fabric.advance(Duration::from_micros(1));
    }
    assert_eq!(target.load(LEN - 8).unwrap(), 0);
    assert_eq!(client.outcome(), (1, Ok(())));
    assert_eq!(target.load(LEN - 8).unwrap().to_ne_bytes(), [1; 8]);
}

#[test]
fn a_connect_times_out_by_the_clock() {
    let (fabric, client, server) = unconnected();
    let timeout = Duration::from_secs(100);
    client.endpoint.connect(server.adapter.address(), QUALIFIER, b"hello", Some(timeout)).unwrap();
    let request = server.request();
    assert_eq!(client.change(), ConnChange::TimedOut);
    assert_eq!(fabric.elapsed(), timeout);
    request.accept(&server.endpoint, &[]).unwrap();
    assert_eq!(server.change(), ConnChange::NonPeerRejected);
}

#[test]
fn a_wait_that_finds_nothing_takes_its_timeout() {
    let (fabric, client, _server) = connected();
    let start = fabric.elapsed();
    assert!(matches!(fabric.wait(&client.queue, DEAD_PEER), Err(Error::TimedOut)));
    assert_eq!(fabric.elapsed() - start, DEAD_PEER);
    assert!(matches!(fabric.wait(&client.queue, Duration::MAX), Err(Error::TimedOut)));
}

#[test]
fn an_advance_triggers_notifiers() {
    let (fabric, client, server) = connected();
    let (notifier, (called, calls)) = (server.adapter.create_notifier().unwrap(), mpsc::channel());
    server.queue.set_notifier(Some(&notifier)).unwrap();
    notifier.set_agent(move |queue| called.send(queue).unwrap()).unwrap();
    server.receive(1);
    client.send(b"ping", 2);
    assert!(calls.try_recv().is_err());
    fabric.advance(MOMENT);
    assert_eq!(calls.try_recv().unwrap(), server.queue);
}

#[test]
fn the_seed_decides_the_timing() {
    let time_of = |seed| {
        let fabric = Fabric::new(seed);
        let (client, server) = (Host::new(&fabric), Host::new(&fabric).listening());
        client.connect(&server);
        assert_carries_data(&client, &server);
        fabric.elapsed()
    };
    assert_eq!(time_of(5), time_of(5));
    assert_ne!(time_of(5), time_of(6));
}
