//! Notifications, names and counters of `udapl::bulk`, and transfers to the agent itself.

#[allow(dead_code, reason = "it needs only the list of transports")]
mod support;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use udapl::Access;
use udapl::bulk::{Agent, Batch, ErrorKind, Options, Peer, Span};

const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn named(name: &str) -> Agent {
    Agent::new(Options::default().name(name)).unwrap()
}

fn connect(near: &Agent, far: &Agent) -> (Peer, Peer) {
    let listener = far.listen("127.0.0.1:0").wait().unwrap();
    (near.connect(listener.local_addr()).wait().unwrap(), listener.accept().wait().unwrap())
}

fn eventually(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn notifications_of_every_length_keep_their_order_whether_or_not_they_wait() {
    for &transport in support::TRANSPORTS {
        let near = Agent::new(Options::default().transports([transport])).unwrap();
        let (client, server) = connect(&near, &named(""));
        let lens = [0, 1, 4067, 4068, 70_000, Batch::MAX_NOTIFICATION].repeat(20);
        let texts: Vec<Vec<u8>> = lens.iter().enumerate().map(|(index, len)| vec![index as u8; *len]).collect();
        let mut confirmed = Vec::new();
        for (index, text) in texts.iter().enumerate() {
            if index % 7 == 0 { confirmed.push(client.notify(text)) } else { client.send(text).unwrap() }
        }
        texts.iter().for_each(|text| assert!(server.notification().wait().unwrap().as_ref() == Some(text)));
        confirmed.into_iter().for_each(|transfer| transfer.wait().unwrap());
        client.send(b"last").unwrap();
        client.close().wait().unwrap();
        assert_eq!(server.notification().wait().unwrap().unwrap(), b"last");
    }
}

#[test]
fn a_sender_is_told_when_its_peer_reads_nothing() {
    let ((client, server), text) = (connect(&named(""), &named("")), vec![0; 1 << 20]);
    let (sent, error) = (0..100).find_map(|count| Some((count, client.send(&text).err()?))).unwrap();
    assert!(error.kind() == ErrorKind::Busy && sent >= 64, "{error:?}");
    (0..sent).for_each(|_| assert_eq!(server.notification().wait().unwrap().unwrap().len(), text.len()));
    client.send(&text).unwrap();
}

#[test]
fn a_close_delivers_what_waited_for_a_peer_that_reads_nothing() {
    for (count, len) in [(40, 1 << 20), (6000, 4)] {
        let (client, server) = connect(&named(""), &named(""));
        (0..count).for_each(|_| client.send(&vec![1; len]).unwrap());
        client.close().wait().unwrap();
        let arrived = std::iter::from_fn(|| server.notification().wait().unwrap());
        assert_eq!(arrived.filter(|text| text.len() == len).count(), count);
    }
}

#[test]
fn pages_that_would_be_written_in_no_order_are_refused() {
    let agent = named("");
    let (peer, memory) = (agent.connect_to_self().unwrap(), agent.allocate(4 << 12).unwrap());
    let pool = memory.lend(.., BOTH).unwrap();
    let pages = |pages: [usize; 2], access| peer.lend(pages.map(|page| (&pool, page << 12..(page + 1) << 12)), access);
    assert!(pages([3, 3], BOTH).unwrap_err().to_string().contains("ranges 0 and 1 overlap"));
    assert_eq!(pages([3, 3], Access::REMOTE_READ).unwrap().descriptor().size(), 2 << 12);

    let loan = pages([1, 0], BOTH).unwrap();
    let read_to = |local| Batch::read(&memory, &loan.descriptor(), [Span { local, remote: 0, len: 2 << 12 }]);
    assert!(read_to(0).unwrap_err().to_string().contains("a source and a target overlap"));
    peer.run(&read_to(2 << 12).unwrap()).wait().unwrap();
}

#[test]
fn an_allowance_lets_more_notifications_wait_unread_and_has_its_own_end() {
    let far = Agent::new(Options::default().unread_notifications(24 << 20)).unwrap();
    let ((client, server), text) = (connect(&named(""), &far), vec![0; 1 << 20]);
    // The peer's own credit is for 16 of these.
    (0..38).for_each(|_| client.notify(&text).wait().unwrap());
    let last = (0..4).map(|_| client.notify(&text)).collect::<Vec<_>>();
    eventually(|| server.counters().unread_notifications >= 39);
    assert!(client.counters().unsent_notifications > 0);
    (0..42).for_each(|_| assert_eq!(server.notification().wait().unwrap().unwrap().len(), text.len()));
    last.into_iter().for_each(|transfer| transfer.wait().unwrap());
}

#[test]
fn an_agent_can_call_with_a_listeners_own_secret_at_any_of_its_addresses() {
    let [near, far] = ["near", "far"].map(|secret| Agent::new(Options::default().secret(secret)).unwrap());
    let listener = far.listen("127.0.0.1:0").wait().unwrap();
    let name = format!("127.0.0.2:{},{}", listener.local_addr().port(), listener.local_addr());
    assert_eq!(near.connect(listener.local_addr()).wait().unwrap_err().kind(), ErrorKind::WrongSecret);
    assert_eq!(near.connect_with_secret(&name, "").wait().unwrap_err().kind(), ErrorKind::Invalid);
    near.connect_with_secret(&name, "far").wait().unwrap().notify(b"in").wait().unwrap();
    assert_eq!(far.notification().wait().unwrap().bytes, b"in");
}

#[test]
fn one_queue_has_the_notifications_of_peers_that_were_never_accepted() {
    let server = named("server");
    let listener = server.listen("127.0.0.1:0").wait().unwrap();
    listener.accept_all();
    assert!(server.try_notification().unwrap().is_none());
    std::thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            let address = listener.local_addr();
            scope.spawn(move || {
                let peer = named(name).connect(address).wait().unwrap();
                assert_eq!((peer.name(), peer.address()), ("server", address));
                (0..5000u32).for_each(|number| peer.send(&number.to_le_bytes()).unwrap());
                assert_eq!(peer.notification().wait().unwrap().unwrap(), name.as_bytes());
            });
        }
        let mut counts = HashMap::new();
        for _ in 0..15_000 {
            let notification = server.notification().wait().unwrap();
            let (_, count) = counts.entry(notification.peer.id()).or_insert((notification.peer, 0u32));
            assert_eq!(notification.bytes, count.to_le_bytes());
            *count += 1;
        }
        assert_eq!(server.peers().len(), 3);
        counts.values().for_each(|(peer, _)| peer.send(peer.name().as_bytes()).unwrap());
    });
    eventually(|| server.peers().is_empty());
}

#[test]
fn an_agent_transfers_to_itself_and_takes_its_loan_back() {
    let agent = named("alone");
    let (peer, source, target) =
        (agent.connect_to_self().unwrap(), agent.register(vec![7; 3 << 20]), agent.allocate(3 << 20));
    let (target, whole) = (target.unwrap(), [Span { local: 0, remote: 0, len: 3 << 20 }]);
    let loan = target.lend(.., BOTH).unwrap();
    let batch = Batch::write(&source, &loan.descriptor(), whole).unwrap();
    peer.run(&batch.clone().notify(b"done")).wait().unwrap();
    let notification = agent.notification().wait().unwrap();
    assert_eq!((&notification.peer, notification.peer.name(), &notification.bytes[..]), (&peer, "alone", &b"done"[..]));

    let endless = peer.run(&batch.repeated(1 << 20));
    let mut bytes = loan.take_back().unwrap();
    assert!(bytes.iter().all(|byte| *byte == 7));
    bytes.fill(9);
    assert_eq!(endless.wait().unwrap_err().kind(), ErrorKind::Stale);
    assert!(bytes.iter().all(|byte| *byte == 9));
    peer.close().wait().unwrap();
}

#[test]
fn both_sides_count_bytes_and_errors_name_the_peer() {
    let (reader, owner) = (named("reader"), named("own\"er"));
    let ((peer, back), loan) = (connect(&reader, &owner), owner.register(vec![1; 5000]).lend(.., BOTH).unwrap());
    let batch =
        Batch::read(&reader.register(vec![0; 5000]), &loan.descriptor(), [Span { local: 0, remote: 0, len: 5000 }]);
    let batch = batch.unwrap().send(b"done");
    let mut transfer = peer.run(&batch);
    std::iter::repeat_with(|| transfer.try_wait()).flatten().next().unwrap().unwrap();
    eventually(|| back.paths().iter().map(|path| path.peer_bytes).sum::<u64>() == 5000);
    let counters = owner.counters();
    assert_eq!((counters.bytes_read_by_peers, counters.unread_notifications, counters.peers), (5000, 1, 1));

    let text = reader.prometheus();
    let is_path = |line: &&str| line.starts_with(r#"udapl_path_bytes_total{agent="reader",peer="own\"er""#);
    assert!(text.lines().filter(is_path).any(|line| line.ends_with("} 5000")), "{text}");
    assert!(text.contains("# TYPE udapl_bytes_read_total counter\nudapl_bytes_read_total{agent=\"reader\"} 5000\n"));

    back.close().wait().unwrap();
    assert_eq!(peer.notification().wait().unwrap(), None);
    let error = peer.run(&batch).wait().unwrap_err().to_string();
    assert!(error.contains(&format!("'own\"er' at {}", peer.address())), "{error}");
    peer.close().wait().unwrap();
    assert_eq!((reader.counters().bytes_read, reader.counters().batches, reader.counters().peers), (5000, 1, 0));
}
