//! A peer that breaks the protocol loses its own connection, and nothing else is harmed.

use std::io::Write;
use std::net::{Shutdown, TcpListener};

use dat_core::{Access, Address, ConnChange, Exposed, RemoteMemory};

use crate::rig::{ACK, CLOSE, MORE, PIECE_LEN, PING, Raw, Rig, SEND, TIME_LIMIT, WRITE, handshake, long, short};

fn is_untouched(memory: &Exposed) -> bool {
    let mut bytes = vec![1; memory.size()];
    memory.read(0, &mut bytes).unwrap();
    bytes.iter().all(|byte| *byte == 0)
}

#[test]
fn each_kind_of_nonsense_is_named_and_breaks_only_its_connection() {
    let rig = Rig::new();
    let bystanders = rig.connect(&rig);
    let memory = rig.zone.expose(64, Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap();
    let (at, first_piece) = (memory.remote(), [short(SEND, 0, 70_000), vec![7; PIECE_LEN]].concat());
    let write = |len, at| [long(WRITE, len, at), vec![7; len as usize]].concat();
    let cases = [
        (short(0, 0, 0), "no known type"),
        (short(15, 0, 0), "no known type"),
        (short(PING, 1, 0), "no known type"),
        ([&[SEND, 0, 1][..], &[0; 9]].concat(), "reserved"),
        ([&[CLOSE, 4][..], &[0; 10]].concat(), "reserved"),
        (short(MORE, 0, 0), "belongs to no frame"),
        ([first_piece.clone(), short(PING, 0, 0)].concat(), "ends early"),
        ([first_piece, long(WRITE, 0, at)].concat(), "ends early"),
        (short(ACK, 1, 0), "was not sent"),
        (short(CLOSE, 1, 0), "was not sent"),
        (short(SEND, 0, u32::MAX), "longer than any"),
        (short(3, 0, 0), "not paused"),
        (short(5, 0, 8), "matches no request"),
        (long(14, 8, at), "datagrams"),
        (long(12, 8, at.at(1)), "aligned"),
        (long(11, 8, at), "refused the peer's Read"),
        (write(65, at), "refused the peer's Write"),
        (write(8, at.at(u64::MAX)), "refused the peer's Write"),
        (write(8, RemoteMemory { key: !at.key, ..at }), "refused the peer's Write"),
    ];
    for (bytes, cause) in cases {
        let (side, mut raw) = rig.connect_raw();
        side.endpoint.post_recv(rig.zone.buffer(70_000).unwrap(), 0).unwrap();
        raw.write(&bytes);
        let event = side.change();
        assert!(event.change == ConnChange::Broken && event.cause.contains(cause), "{event:?} is not `{cause}`");
        raw.await_end();
        rig.check_carries(&bystanders);
    }
    assert!(is_untouched(&memory));
}

#[test]
fn random_frames_never_reach_memory_without_its_key() {
    let rig = Rig::new();
    let bystanders = rig.connect(&rig);
    let memory = rig.zone.expose(4096, Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC).unwrap();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (side, mut raw) = rig.connect_raw();
        side.endpoint.post_recv(rig.zone.buffer(16).unwrap(), 0).unwrap();
        side.endpoint.post_send(rig.zone.buffer(16).unwrap(), 0).unwrap();
        let mut bytes = Vec::new();
        for _ in 0..6 {
            let (kind, len) = (random.u8(1..=14), 8 * random.u32(..3));
            let at = RemoteMemory { key: memory.remote().key ^ random.u32(1..), ..memory.remote() };
            bytes.extend(if kind <= SEND { short(kind, random.u32(..2), len) } else { long(kind, len, at) });
            bytes.resize(bytes.len() + if matches!(kind, 5..=9 | 14) { len as usize } else { 0 }, 7);
        }
        // The adapter may have closed the socket by the time of either call.
        let _ = raw.0.write_all(&bytes).and_then(|()| raw.0.shutdown(Shutdown::Write));
        assert!(matches!(side.change().change, ConnChange::Broken | ConnChange::Disconnected), "seed {seed}");
    }
    rig.check_carries(&bystanders);
    assert!(is_untouched(&memory));
}

#[test]
fn a_listener_drops_strangers_and_goes_on() {
    let rig = Rig::new();
    let _silent = rig.knock();
    let request = handshake(1, rig.listener.qualifier());
    let changed = |at: usize, value| [&request[..at], &[value], &request[at + 1..]].concat();
    for bytes in [b"GET / HTTP/1.0\r\n\r\n".to_vec(), changed(4, 2), changed(5, 2), changed(5, 9), changed(31, 1)] {
        let mut raw = rig.knock();
        raw.write(&bytes);
        raw.await_end();
    }
    assert!(rig.requests.try_next().unwrap().is_none());
    rig.check_carries(&rig.connect(&rig));
}

#[test]
fn a_server_of_another_protocol_or_version_is_named() {
    let (rig, server) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = server.local_addr().unwrap().port().into();
    for (answer, cause) in [(&b"220 ready\r\n"[..], "does not speak"), (b"uDAT\x02", "version 2")] {
        let side = rig.side();
        side.endpoint.connect(Address::LOOPBACK, port, &[], Some(TIME_LIMIT)).unwrap();
        let mut raw = Raw::new(server.accept().unwrap().0);
        raw.write(answer);
        let event = side.change();
        assert!(event.change == ConnChange::Broken && event.cause.contains(cause), "{event:?}");
    }
}
