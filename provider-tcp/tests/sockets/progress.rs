//! Nothing waits for a call that the consumer may never make.

use std::net::TcpListener;
use std::time::Instant;

use dat_core::{Access, Address, ConnChange, EndpointConfig};

use crate::rig::{ACK, NOT_READY, Raw, Rig, SEND, Side, TIME_LIMIT, WRITE, handshake, long, short};

/// Exchanges a message by polling, and polls on until the progress thread has stopped watching the socket.
fn poll_for_a_message(rig: &Rig, side: &Side, raw: &mut Raw) {
    side.endpoint.post_recv(rig.zone.buffer(8).unwrap(), 0).unwrap();
    (0..64).for_each(|_| assert!(side.queue.try_next().unwrap().is_none()));
    raw.write(&short(SEND, 0, 0));
    let start = Instant::now();
    while side.queue.try_next().unwrap().is_none() {
        assert!(start.elapsed() < TIME_LIMIT);
    }
}

#[test]
fn a_consumer_that_stops_polling_still_acknowledges_and_serves() {
    let rig = Rig::new();
    let memory = rig.zone.expose(8, Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap();
    let (side, mut raw) = rig.connect_raw();
    for round in 1..=20 {
        poll_for_a_message(&rig, &side, &mut raw);
        assert_eq!(raw.read(12), short(ACK, 2 * round - 1, 0));
        raw.write(&[long(WRITE, 8, memory.remote()), u64::from(round).to_ne_bytes().to_vec()].concat());
        assert_eq!(raw.read(12), short(ACK, 2 * round, 0));
        assert_eq!(memory.load(0).unwrap(), round.into());
    }
}

#[test]
fn the_end_of_a_burst_leaves_with_no_further_call() {
    let rig = Rig::new();
    for polls_first in [false, true] {
        let (side, mut raw) = rig.connect_raw();
        let buffers = [(); 40].map(|()| rig.zone.buffer_from(b"1234").unwrap());
        if polls_first {
            poll_for_a_message(&rig, &side, &mut raw);
        }
        buffers.into_iter().for_each(|buffer| side.endpoint.post_send(buffer, 0).unwrap());
        let mut taken = 0;
        while taken < 40 {
            if raw.read(12)[0] == SEND {
                assert_eq!(raw.read(4), b"1234");
                taken += 1;
                raw.write(&short(ACK, taken, 0));
            }
        }
    }
}

#[test]
fn a_message_with_no_receive_is_refused_and_not_stored() {
    let rig = Rig::new();
    let (_side, mut raw) = rig.connect_raw();
    raw.write(&[short(SEND, 0, 60_000), vec![7; 60_000]].concat().repeat(1000));
    assert_eq!(raw.read(12), short(NOT_READY, 0, 0));
}

#[test]
fn frames_may_share_a_segment_with_the_accept_or_come_a_byte_at_a_time() {
    let (rig, server) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let bytes = [handshake(2, 0), short(SEND, 0, 2), b"hi".to_vec()].concat();
    for len in [bytes.len(), 1] {
        let side = rig.side();
        side.endpoint.post_recv(rig.zone.buffer(2).unwrap(), 0).unwrap();
        side.endpoint.connect(Address::LOOPBACK, server.local_addr().unwrap().port().into(), &[], None).unwrap();
        let mut raw = Raw::new(server.accept().unwrap().0);
        bytes.chunks(len).for_each(|part| raw.write(part));
        assert_eq!(side.change().change, ConnChange::Established);
        assert_eq!(side.completion().buffers.pop().unwrap()[..], *b"hi");
    }
}

/// The consumer takes most of these messages before the thread that they wake can.
#[test]
fn a_poll_of_a_watched_connection_is_followed_by_an_acknowledgement() {
    let rig = Rig::new();
    let (mut raw, notifier) = (rig.knock(), rig.adapter.create_notifier().unwrap());
    let [queue, watched] = [(); 2].map(|()| rig.adapter.create_queue(16).unwrap());
    watched.set_notifier(Some(&notifier)).unwrap();
    let mut config = EndpointConfig::new(&rig.zone, &queue);
    config.request_queue = Some(watched);
    let side = Side { endpoint: rig.adapter.create_endpoint(&config).unwrap(), queue };
    raw.write(&handshake(1, rig.listener.qualifier()));
    rig.request().accept(&side.endpoint, &[]).unwrap();
    assert_eq!((side.change().change, raw.read(32)[5]), (ConnChange::Established, 2));
    for round in 1..=200 {
        poll_for_a_message(&rig, &side, &mut raw);
        assert_eq!(raw.read(12), short(ACK, round, 0));
    }
}

/// The socket at the other end of `raw`, as epoll's lists in /proc name it.
#[cfg(target_os = "linux")]
fn far_inode(raw: &Raw) -> String {
    let [far, near] = [raw.0.peer_addr(), raw.0.local_addr()].map(|end| format!(":{:04X}", end.unwrap().port()));
    let sockets = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let mut rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| row[1].ends_with(&far) && row[2].ends_with(&near) && row[3] == "01").unwrap();
    format!(" ino:{:x} ", row[9].parse::<u64>().unwrap())
}

/// Work for a socket that no thread watches has to wait for the watchdog, so this counts the turns that would be late.
#[test]
#[cfg(target_os = "linux")]
fn a_consumer_that_polls_in_turns_stays_watched_and_one_that_polls_on_does_not() {
    use crate::rig::{READ, RESPONSE};
    const ROUNDS: u32 = 100;

    let rig = Rig::new();
    let memory = rig.zone.expose(8, Access::REMOTE_READ).unwrap();
    for reads in [true, false] {
        let (side, mut raw) = rig.connect_raw();
        let inode = far_inode(&raw);
        let files = || std::fs::read_dir("/proc/self/fdinfo").unwrap().map(|entry| entry.unwrap().path());
        let lists_it = |file: &std::path::PathBuf| std::fs::read_to_string(file).is_ok_and(|it| it.contains(&inode));
        let epoll = files().find(lists_it).unwrap();
        let mut unwatched = 0;
        for round in 1..=ROUNDS {
            if reads {
                (0..64).for_each(|_| assert!(side.queue.try_next().unwrap().is_none()));
                unwatched += u32::from(!lists_it(&epoll));
                raw.write(&long(READ, 8, memory.remote()));
                // A bare acknowledgement may follow each response.
                std::iter::repeat_with(|| raw.read(12)[0]).find(|kind| *kind == RESPONSE);
                raw.read(8);
            } else {
                poll_for_a_message(&rig, &side, &mut raw);
                unwatched += u32::from(!lists_it(&epoll));
                assert_eq!(raw.read(12), short(ACK, round, 0));
            }
        }
        assert!(unwatched < ROUNDS / 4, "{unwatched} of {ROUNDS} turns were left to the watchdog");

        let start = Instant::now();
        while lists_it(&epoll) {
            assert!(start.elapsed() < TIME_LIMIT, "a consumer that takes every message itself is still watched");
            poll_for_a_message(&rig, &side, &mut raw);
        }
    }
}
