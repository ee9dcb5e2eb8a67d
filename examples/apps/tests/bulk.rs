//! What `udapl::bulk` promises whatever carries the data. The conformance kit has the rest.

mod support;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use udapl::Access;
use udapl::bulk::{Agent, Batch, Descriptor, Error, ErrorKind, Options, PathState, Peer, Span};
use udapl::task::{Transport, block_on};

const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn agent() -> Agent {
    Agent::new(Options::default()).unwrap()
}

fn connect(near: &Agent, far: &Agent) -> (Peer, Peer) {
    let listener = far.listen("127.0.0.1:0").wait().unwrap();
    (near.connect(listener.local_addr()).wait().unwrap(), listener.accept().wait().unwrap())
}

fn span(local: usize, remote: usize, len: usize) -> Span {
    Span { local, remote, len }
}

#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[test]
fn raw_memory_moves_beside_its_owners_writes_and_is_never_a_slice() {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    let (near, far, cells) = (agent(), agent(), Arc::new([0, 0].map(AtomicU8::new)));
    let ((peer, _other), loan) = (connect(&near, &far), far.register(vec![7u8]).lend(.., BOTH).unwrap());
    let bytes = std::ptr::slice_from_raw_parts_mut(cells.as_ptr().cast::<u8>().cast_mut(), 2);
    // SAFETY: the owner keeps the bytes, and the one that the batch writes is not looked at until it has ended.
    let memory = unsafe { near.register_raw(bytes, Access::LOCAL_WRITE, cells.clone()) };
    cells[1].store(9, Relaxed);
    peer.run(&Batch::read(&memory, &loan.descriptor(), [span(0, 0, 1)]).unwrap()).wait().unwrap();
    assert_eq!(cells.each_ref().map(|cell| cell.load(Relaxed)), [7, 9]);
    fails(memory.slice(..).map(drop), ErrorKind::Invalid, "never given as a slice");
    assert!(Arc::ptr_eq(&memory.unregister().unwrap(), &cells));
}

#[test]
fn each_kind_of_memory_moves_without_a_copy_and_comes_back() {
    let (near, far) = (agent(), agent());
    let ((peer, _other), mut file) = (connect(&near, &far), tempfile::tempfile().unwrap());
    file.write_all(b"file").unwrap();
    let (vec, bytes) = (vec![0u8; 12], bytes::Bytes::from_static(b"byte"));
    let (address, target) = (vec.as_ptr(), near.register(vec));
    let sources = [
        far.register(Box::<[u8]>::from(*b"boxd")),
        far.register_read_only(bytes),
        far.map(&file, Access::empty()).unwrap(),
    ];
    for (index, source) in sources.iter().enumerate() {
        let loan = source.lend(.., Access::REMOTE_READ).unwrap();
        peer.run(&Batch::read(&target, &loan.descriptor(), [span(4 * index, 0, 4)]).unwrap()).wait().unwrap();
    }
    let loan = far.map(&file, Access::LOCAL_WRITE).unwrap().lend(.., Access::REMOTE_WRITE).unwrap();
    peer.run(&Batch::write(&target, &loan.descriptor(), [span(0, 1, 3)]).unwrap()).wait().unwrap();
    let mut stored = [0; 4];
    sources[2].copy_to(0, &mut stored).unwrap();
    assert_eq!(&stored, b"fbox");

    fails(sources[1].slice_mut(..), ErrorKind::Invalid, "read-only");
    fails(sources[1].lend(.., BOTH), ErrorKind::Invalid, "read-only");
    fails(sources[2].slice(..), ErrorKind::Invalid, "mapped file");
    fails(target.unregister::<Box<[u8]>>(), ErrorKind::Invalid, "not registered as");
    let vec: Vec<u8> = target.unregister().unwrap();
    assert_eq!((&vec[..], vec.as_ptr()), (&b"boxdbytefile"[..], address));
    fails(target.slice(..), ErrorKind::Invalid, "unregistered");
}

#[test]
fn a_slice_and_a_writer_never_have_the_same_byte() {
    let (near, far) = (agent(), agent());
    let ((peer, _other), memory) = (connect(&near, &far), near.allocate(100).unwrap());
    let (written, read) = (memory.lend(10..20, BOTH).unwrap(), memory.lend(30..40, Access::REMOTE_READ).unwrap());
    fails(memory.slice(19..21), ErrorKind::Busy, "19..20 are lent for writing");
    fails(memory.slice_mut(..=30), ErrorKind::Busy, "30..31 are lent for reading");
    fails(memory.unregister::<Vec<u8>>(), ErrorKind::Busy, "are lent");
    let (shared, sole) = (memory.slice(20..50).unwrap(), memory.slice_mut(50..60).unwrap());
    fails(memory.lend(49..50, BOTH), ErrorKind::Busy, "held as a slice");
    fails(memory.copy_from(20, &[1]), ErrorKind::Busy, "held as a slice");
    fails(memory.copy_to(59, &mut [0]), ErrorKind::Busy, "held as a mutable slice");
    fails(read.take_back(), ErrorKind::Busy, "held as a slice");

    let loan = far.register(vec![7; 100]).lend(.., BOTH).unwrap();
    let read_into =
        |spans: &[Span]| peer.run(&Batch::read(&memory, &loan.descriptor(), spans.to_vec()).unwrap()).wait();
    fails(read_into(&[span(0, 0, 5), span(59, 0, 2)]), ErrorKind::Busy, "59..60");
    read_into(&[span(0, 0, 20), span(60, 0, 40)]).unwrap();
    assert!(shared.iter().chain(sole.iter()).all(|byte| *byte == 0));
    assert_eq!(*written.take_back().unwrap(), [7; 10]);
}

#[test]
fn copies_reach_lent_memory_at_any_alignment() {
    let memory = agent().register(vec![0u8; 40]);
    let (_loan, mut expected) = (memory.lend(.., BOTH).unwrap(), [0; 40]);
    for (offset, len) in (0..10).flat_map(|offset| (0..30).map(move |len| (offset, len))) {
        let (bytes, mut seen): (Vec<u8>, _) = ((0..len).map(|index| (index + offset + len) as u8).collect(), [0; 40]);
        memory.copy_from(offset, &bytes).unwrap();
        expected[offset..offset + len].copy_from_slice(&bytes);
        memory.copy_to(offset / 2, &mut seen[offset / 2..]).unwrap();
        assert_eq!(seen[offset / 2..], expected[offset / 2..]);
    }
    fails(memory.copy_to(usize::MAX, &mut [0; 2]), ErrorKind::Invalid, "no range");
}

#[test]
fn a_bad_batch_is_refused_before_anything_moves() {
    let (near, far) = (agent(), agent());
    let ((peer, _other), memory) = (connect(&near, &far), near.register(vec![1; 10]));
    let loan = far.register(vec![0; 20]).lend(4..12, Access::REMOTE_WRITE).unwrap();
    let write = |spans: &[Span]| Batch::write(&memory, &loan.descriptor(), spans.to_vec());
    fails(write(&[span(0, 0, 8), span(9, 0, 2)]), ErrorKind::Invalid, "span 1, of 2 bytes at 9, lies outside the 10");
    fails(write(&[span(0, 1, 8)]), ErrorKind::Invalid, "the 8 bytes of the peer's loan");
    fails(write(&[span(1, 0, usize::MAX)]), ErrorKind::Invalid, "span 0");
    fails(Batch::write(&memory, &loan.descriptor(), std::iter::repeat(span(0, 0, 1))), ErrorKind::Invalid, "1048576");
    fails(Batch::read(&memory, &loan.descriptor(), []), ErrorKind::Invalid, "not lent for reading");
    fails(
        peer.run(&write(&[span(0, 0, 8)]).unwrap().notify(&vec![0; (1 << 20) + 1])).wait(),
        ErrorKind::Invalid,
        "1048576",
    );
    // A descriptor that claims more than was lent names no loan.
    let mut forged = loan.descriptor().to_bytes();
    forged[13] += 1;
    let forged = Batch::write(&memory, &Descriptor::from_bytes(&forged).unwrap(), [span(0, 0, 9)]).unwrap();
    fails(peer.run(&forged).wait(), ErrorKind::Stale, "stale");
    assert_eq!(*loan.take_back().unwrap(), [0; 8]);
}

#[test]
fn a_batch_is_refused_exactly_if_it_writes_a_byte_that_it_also_writes_or_reads() {
    let (near, mut random) = (agent(), fastrand::Rng::with_seed(1));
    let memory = near.register(vec![0; 40]);
    let loans = [memory.lend(8.., BOTH).unwrap(), agent().register(vec![0; 32]).lend(.., BOTH).unwrap()];
    let mut refused = 0;
    for _ in 0..4000 {
        let (is_write, is_own) = (random.bool(), random.bool());
        let spans: Vec<_> = (0..4).map(|_| span(random.usize(..35), random.usize(..27), random.usize(..7))).collect();
        let (loan, loan_start) = if is_own { (&loans[0], 8) } else { (&loans[1], 40) };
        let (mut reads, mut writes) = ([0; 72], [0; 72]);
        for Span { local, remote, len } in &spans {
            let (source, target) = if is_write { (*local, loan_start + remote) } else { (loan_start + remote, *local) };
            (0..*len).for_each(|at| (reads[source + at], writes[target + at]) = (1, writes[target + at] + 1));
        }
        let batch = if is_write { Batch::write } else { Batch::read }(&memory, &loan.descriptor(), spans.clone());
        if writes.iter().zip(reads).any(|(writes, reads)| writes + reads > 1) {
            fails(batch, ErrorKind::Invalid, "overlap");
            refused += 1;
        } else {
            assert!(batch.is_ok(), "{spans:?}: {batch:?}");
        }
    }
    assert!((1000..3000).contains(&refused), "{refused}");
}

#[test]
#[cfg_attr(windows, ignore = "2,200 connects take minutes under Wine")]
fn peers_that_have_left_hold_no_place_and_lose_no_notification() {
    let near = Agent::new(Options::default().transports([Transport::Tcp])).unwrap();
    let listener = near.listen("127.0.0.1:0").wait().unwrap();
    let visit = |number: u32| {
        let peer = near.connect(listener.local_addr()).wait().unwrap();
        if number.is_multiple_of(2) {
            peer.notify(&number.to_le_bytes()).wait().unwrap();
        }
        peer.close().wait().unwrap();
    };
    std::thread::scope(|scope| {
        for first in 0..4 {
            scope.spawn(move || (first..2200).step_by(4).for_each(visit));
        }
    });
    let mut missing: std::collections::HashSet<_> =
        (0..2200u32).step_by(2).map(|it| it.to_le_bytes().to_vec()).collect();
    while !missing.is_empty() {
        let notification = listener.accept().wait().unwrap().notification().wait().unwrap();
        assert!(notification.is_none_or(|notification| missing.remove(&notification)));
    }
}

#[test]
fn a_listener_refuses_new_peers_rather_than_forget_notifications() {
    let (near, listener) = (agent(), agent().listen("127.0.0.1:0").wait().unwrap());
    let visit = || {
        let peer = near.connect(listener.local_addr()).wait()?;
        let sent: Vec<_> = (0..4096).map(|_| peer.notify(&[7; 4096])).collect();
        sent.into_iter().try_for_each(|transfer| transfer.wait()).and_then(|()| peer.close().wait())
    };
    let refused = ErrorKind::Io(std::io::ErrorKind::ConnectionRefused);
    fails((0..20).try_for_each(|_| visit()), refused, "never accepted");
    while !support::is_pending(listener.accept()) {}
    visit().unwrap();
}

#[test]
fn the_longest_list_moves_on_each_transport() {
    for &transport in support::TRANSPORTS {
        let (near, far) = (Agent::new(Options::default().transports([transport])).unwrap(), agent());
        let ((peer, _other), count) = (connect(&near, &far), Batch::MAX_SPANS);
        let bytes: Vec<u8> = (0..count).map(|index| (index % 251) as u8).collect();
        let (memory, loan) = (near.register(bytes.clone()), far.allocate(count).unwrap().lend(.., BOTH).unwrap());
        let reversed = (0..count).map(|index| span(index, count - 1 - index, 1));
        peer.run(&Batch::write(&memory, &loan.descriptor(), reversed).unwrap()).wait().unwrap();
        assert!(loan.take_back().unwrap().iter().rev().eq(&bytes));
        let paths: Vec<_> = peer.paths().iter().map(|path| (path.transport, path.state, path.bytes)).collect();
        assert_eq!(paths, [(transport, PathState::Up, count as u64)]);
    }
}

#[test]
fn notifications_keep_their_order_and_hold_back_their_sender() {
    let (client, server) = connect(&agent(), &agent());
    let mut sent: Vec<_> = (0..5000u32).map(|number| client.notify(&number.to_le_bytes())).collect();
    sent.drain(..4096).for_each(|transfer| transfer.wait().unwrap());
    let loan = agent().register(vec![]).lend(.., BOTH).unwrap();
    let late = Batch::read(&agent().register(vec![]), &loan.descriptor(), []).unwrap().notify(b"late");
    let error = client.run(&late.timeout(Duration::from_millis(20))).wait().unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && !error.is_in_doubt() && error.to_string().contains("4096"));
    (0..5000u32).for_each(|number| assert_eq!(server.notification().wait().unwrap().unwrap(), number.to_le_bytes()));
    sent.into_iter().for_each(|transfer| transfer.wait().unwrap());
    drop(client);
    assert_eq!(server.notification().wait().unwrap(), None);
    fails(server.notify(b"").wait(), ErrorKind::PeerLost, "has closed");
}

#[test]
fn closing_cancels_what_is_unfinished_and_frees_the_port() {
    let (near, far) = (agent(), agent());
    let listener = far.listen("127.0.0.1:0").wait().unwrap();
    let (name, memory) = (listener.local_addr(), near.register(vec![0; 1 << 20]));
    let (client, server) = (near.connect(name).wait().unwrap(), listener.accept().wait().unwrap());
    drop(listener);
    fails(near.connect(name).wait(), ErrorKind::Io(std::io::ErrorKind::ConnectionRefused), "no listener");
    let loan = far.register(vec![1; 1 << 20]).lend(.., BOTH).unwrap();
    let endless = Batch::read(&memory, &loan.descriptor(), [span(0, 0, 1 << 20)]).unwrap().repeated(1 << 20);
    let (kept, _) = (client.run(&endless), drop(client.run(&endless)));
    client.close().wait().unwrap();
    fails(kept.wait(), ErrorKind::Cancelled, "closed");
    memory.slice_mut(..).unwrap();
    server.close().wait().unwrap();
    far.listen(name).wait().unwrap();
}

/// Passes connections on to `server`, and records what goes each way on each.
fn record(server: std::net::SocketAddr) -> (std::net::SocketAddr, Arc<Mutex<Vec<Vec<u8>>>>) {
    let (listener, recorded) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<Vec<u8>>>>::default());
    let (address, kept) = (listener.local_addr().unwrap(), recorded.clone());
    std::thread::spawn(move || {
        for (index, near) in listener.incoming().flatten().enumerate() {
            let far = TcpStream::connect(server).unwrap();
            kept.lock().unwrap().extend([Vec::new(), Vec::new()]);
            for (way, (from, to)) in [(&near, &far), (&far, &near)].into_iter().enumerate() {
                let (mut from, mut to, kept) = (from.try_clone().unwrap(), to.try_clone().unwrap(), kept.clone());
                std::thread::spawn(move || {
                    let mut bytes = [0; 4096];
                    while let Ok(len @ 1..) = from.read(&mut bytes) {
                        kept.lock().unwrap()[2 * index + way].extend(&bytes[..len]);
                        let _ = to.write_all(&bytes[..len]);
                    }
                    to.shutdown(std::net::Shutdown::Write)
                });
            }
        }
    });
    (address, recorded)
}

#[test]
fn only_a_peer_with_the_secret_gets_in_and_a_recording_does_not() {
    const SECRET: &str = "correct horse battery staple";
    let with = |secret| Agent::new(Options::default().secret(secret).transports([Transport::Tcp])).unwrap();
    let listener = with(SECRET).listen("127.0.0.1:0").wait().unwrap();
    let (tap, recorded) = record(listener.local_addr());
    let (client, server) = (with(SECRET).connect(tap).wait().unwrap(), listener.accept().wait().unwrap());
    client.notify(b"in the clear").wait().unwrap();
    for peer in [client, server] {
        peer.close().wait().unwrap();
    }
    let recorded = recorded.lock().unwrap().clone();
    let has = |text: &str| recorded.iter().any(|bytes| bytes.windows(text.len()).any(|part| part == text.as_bytes()));
    assert!(has("in the clear") && !has(SECRET));
    // The listener's challenge differs, so the same bytes prove nothing.
    let mut replay = TcpStream::connect(listener.local_addr()).unwrap();
    replay.write_all(&recorded[0]).unwrap();
    while replay.read(&mut [0; 4096]).is_ok_and(|len| len > 0) {}

    fails(with("wrong").connect(listener.local_addr()).wait(), ErrorKind::WrongSecret, "same secret");
    assert!(block_on(udapl::task::connect(listener.local_addr())).is_err());
    assert!(support::is_pending(listener.accept()));
    assert!(!format!("{:?}", with(SECRET)).contains("horse"));
}

/// The calls come from a loopback address and reach the same user, but any program could be the one between.
#[test]
fn a_forwarded_port_needs_a_secret() {
    let listener = agent().listen("127.0.0.1:0").wait().unwrap();
    fails(agent().connect(record(listener.local_addr()).0).wait(), ErrorKind::WrongSecret, "UDAPL_SECRET");
    assert!(support::is_pending(listener.accept()));
}

#[test]
fn a_connect_that_cannot_work_says_why() {
    let only = |transport| Agent::new(Options::default().transports([transport])).unwrap();
    let on_shm = only(Transport::Shm).listen("127.0.0.1:0").wait();
    if cfg!(target_os = "linux") {
        let (on_shm, unreachable) = (on_shm.unwrap(), ErrorKind::Io(std::io::ErrorKind::NetworkUnreachable));
        fails(only(Transport::Tcp).connect(on_shm.local_addr()).wait(), unreachable, "no transport in common");
    } else {
        fails(on_shm, ErrorKind::Io(std::io::ErrorKind::Unsupported), "shm works only on Linux");
    }
    let listener = agent().listen("127.0.0.1:0").wait().unwrap();
    fails(agent().connect("no port").wait(), ErrorKind::Invalid, "`no port` is no HOST:PORT");
    fails(agent().listen(listener.local_addr()).wait(), ErrorKind::Io(std::io::ErrorKind::AddrInUse), "in use");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let hasty = Agent::new(Options::default().connect_timeout(Duration::from_millis(50))).unwrap();
    fails(hasty.connect(silent.local_addr().unwrap()).wait(), ErrorKind::TimedOut, "no answer");
}

#[test]
fn exposed_memory_is_taken_back_only_by_its_last_handle() {
    let (client, server) = support::pair_on(udapl::DEFAULT_ADAPTER, udapl::task::Options::default());
    let mut exposed = server.zone().expose(4, Access::REMOTE_WRITE).unwrap();
    let write = |bytes: &[u8], to| block_on(client.write(client.zone().buffer_from(bytes).unwrap(), to));
    let clone = exposed.clone();
    assert!(matches!(exposed.take_back(), Err(udapl::Error::InUse(_))));
    let remote = clone.remote();
    drop(clone);
    write(b"mine", remote).unwrap();
    let bytes = exposed.take_back().unwrap();
    assert!(write(b"late", remote).is_err());
    assert_eq!(bytes, b"mine");
}
