//! Flushing one endpoint while the completions of others wait in the same queue.

use dat_core::{Close, DtoStatus, Event};

use crate::rig::*;

#[test]
fn a_flush_takes_only_its_own_and_leaves_the_others_in_order() {
    let (fabric, first, server) = unconnected();
    let queue = first.adapter.create_queue(16).unwrap();
    let pairs = [(); 3].map(|()| {
        let [client, peer] = [&first, &server].map(|host| Host::on(&fabric, host.adapter.clone()));
        client.reconfigure(|config| config.recv_queue = Some(queue.clone()));
        client.dial(&server);
        server.request().accept(&peer.endpoint, &[]).unwrap();
        client.change();
        (0..3).for_each(|cookie| client.receive(cookie));
        (client, peer)
    });
    let deliver = |index: usize| {
        pairs[index].1.send(b"data", 0);
        fabric.advance(MOMENT);
    };
    [1, 0, 2, 0, 1].into_iter().for_each(deliver);
    pairs[0].0.endpoint.disconnect(Close::Abrupt).unwrap();
    [1, 2].into_iter().for_each(deliver);
    pairs[2].0.endpoint.disconnect(Close::Abrupt).unwrap();

    for (index, last) in [(0, Err(DtoStatus::Flushed)), (2, Err(DtoStatus::Flushed)), (1, Ok(()))] {
        for (cookie, result) in (0..).zip([Ok(()), Ok(()), last]) {
            let Some(Event::Completion(done)) = queue.try_next().unwrap() else { panic!("a completion is missing") };
            assert_eq!((done.endpoint.id, done.cookie, done.result), (pairs[index].0.endpoint.id(), cookie, result));
        }
    }
    assert!(queue.try_next().unwrap().is_none());
}
