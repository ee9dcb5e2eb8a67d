//! What `udapl::task` promises, above all when futures are dropped.

mod support;

use std::future::poll_fn;
use std::hint::black_box;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures_core::Stream;
use support::{is_pending, node, pair_on};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use udapl::task::{ByteStream, Connection, Error, Events, Options, block_on};
use udapl::{Access, Buffers, Close, ConnChange, DtoStatus, Event, Op};

fn pair() -> (Connection, Connection) {
    pair_on(udapl::DEFAULT_ADAPTER, Options::default())
}

/// The client's next send waits for the server to read.
fn pair_with_full_window() -> (Connection, Connection) {
    let (client, server) = pair();
    block_on(client.send_bytes(&vec![0; 2 << 20])).unwrap();
    (client, server)
}

#[test]
fn requests_past_the_depth_wait_their_turn_and_keep_their_order() {
    let (client, server) = pair();
    let sends: Vec<_> = (0..200u32).map(|number| client.send_bytes(&number.to_be_bytes())).collect();
    let kept: Vec<_> = (0..200).map(|_| block_on(server.recv()).unwrap().unwrap()).collect();
    assert!(kept.iter().zip(0u32..).all(|(message, number)| **message == number.to_be_bytes()));
    sends.into_iter().rev().for_each(|send| block_on(send).unwrap());
}

#[test]
fn a_dropped_receive_loses_no_message() {
    let (client, server) = pair();
    for number in 0..50 {
        assert!(is_pending(server.recv()));
        block_on(client.send_bytes(&[number])).unwrap();
        assert_eq!(*block_on(server.recv()).unwrap().unwrap(), [number]);
    }
}

/// Polls a future once with a waker of its own, drops it, and says whether anything still has that waker.
fn keeps_its_waker(future: impl Future) -> bool {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            black_box(self);
        }
    }
    let task = Arc::new(Task);
    assert!(Box::pin(future).as_mut().poll(&mut Context::from_waker(&task.clone().into())).is_pending());
    Arc::strong_count(&task) > 1
}

#[test]
fn a_dropped_future_leaves_no_waker() {
    let (client, _server) = pair_with_full_window();
    let acceptor = node(udapl::DEFAULT_ADAPTER, Options::default()).listen(None).unwrap();
    let listener = block_on(udapl::task::listen("127.0.0.1:0")).unwrap();
    assert!(!keeps_its_waker(client.recv()));
    assert!(!keeps_its_waker(client.closed()));
    assert!(!keeps_its_waker(client.send_bytes(b"never received")));
    assert!(!keeps_its_waker(client.close()));
    assert!(!keeps_its_waker(acceptor.accept()));
    assert!(!keeps_its_waker(listener.accept()));
    assert!(!keeps_its_waker(async { ByteStream::new(client.clone()).read_u8().await }));
}

#[test]
fn a_message_goes_to_the_first_offered_buffer_if_it_fits_and_arrives_anyway() {
    let (client, server) = pair_on(udapl::DEFAULT_ADAPTER, Options::default().message_len(0));
    let offered = server.zone().buffer(8).unwrap();
    let place = offered.as_ptr();
    server.offer(offered).unwrap();
    [9, 8, 7].into_iter().for_each(|len| client.send_bytes(&vec![1; len]).detach());
    let messages = [(); 3].map(|()| block_on(server.recv()).unwrap().unwrap());
    assert_eq!(messages.each_ref().map(|it| (it.len(), it.as_ptr() == place)), [(9, false), (8, true), (7, false)]);
}

#[test]
fn the_options_can_enlarge_the_window() {
    let (client, server) = pair_on(udapl::DEFAULT_ADAPTER, Options::default().message_len(1 << 20).receives_ahead(6));
    (0..6).for_each(|_| block_on(client.send_bytes(&vec![1; 1 << 20])).unwrap());
    assert_eq!(block_on(server.recv()).unwrap().unwrap().len(), 1 << 20);
}

#[test]
fn a_connection_has_addresses_and_counters() {
    let (client, server) = pair_on("tcp", Options::default());
    block_on(client.send_bytes(b"four")).unwrap();
    assert!((4..64).contains(&client.counters().bytes(Op::Send)));
    assert_eq!(client.peer_addr().unwrap(), server.local_addr().unwrap());
}

#[test]
fn a_dropped_operation_finishes_and_releases_its_buffer() {
    let (client, server) = pair_with_full_window();
    let pool = client.zone().pool(2, 8).unwrap();
    let send = |bytes| {
        let mut buffer = pool.take().unwrap();
        buffer.assign(bytes).unwrap();
        client.send(buffer)
    };
    assert!(is_pending(send(b"early")));
    let (late, last) = (send(b"late"), client.send_bytes(b""));
    block_on(server.recv()).unwrap();
    block_on(last).unwrap();
    drop(late);
    for expected in [&b"early"[..], b"late"] {
        assert_eq!(*block_on(server.recv()).unwrap().unwrap(), *expected);
    }
    await_full(&pool, 2);
}

/// The pump drops buffers just after it has reported their requests.
fn await_full(pool: &udapl::Pool, count: usize) {
    while pool.available() < count {
        std::thread::yield_now();
    }
}

#[test]
fn dropped_sends_cannot_pile_up_and_none_is_lost() {
    let ((client, server), message) = (pair(), [7; 16 << 10]);
    let mut dropped = 0;
    let refusal = loop {
        let mut send = client.send_bytes(&message);
        // One poll may only let other tasks run.
        let mut poll = || Pin::new(&mut send).poll(&mut Context::from_waker(Waker::noop()));
        if let Some(Poll::Ready(Err(failure))) = (0..2).map(|_| poll()).find(Poll::is_ready) {
            break failure;
        }
        dropped += 1;
        assert!(dropped * message.len() < 70 << 20);
    };
    assert!(refusal.to_string().contains("64 MiB of dropped requests"), "{refusal}");
    (0..dropped).for_each(|_| assert_eq!(*block_on(server.recv()).unwrap().unwrap(), message));
    block_on(client.send_bytes(b"room again")).unwrap();
    assert_eq!(*block_on(server.recv()).unwrap().unwrap(), *b"room again");
}

#[test]
fn work_that_is_posted_past_the_connection_breaks_it() {
    let (_client, server) = pair();
    block_on(server.established()).unwrap();
    let memory = udapl::RemoteMemory::default();
    server.endpoint().post_write(Buffers::none(), memory, 0).unwrap();
    assert!(block_on(server.recv()).unwrap_err().to_string().contains("past the connection"));
}

#[test]
fn a_dropped_accept_loses_no_request_and_private_data_crosses() {
    let (near, far) =
        (node(udapl::DEFAULT_ADAPTER, Options::default()), node(udapl::DEFAULT_ADAPTER, Options::default()));
    let acceptor = far.listen(None).unwrap();
    assert!(is_pending(acceptor.accept()));
    let mut connecting = pin!(near.connect_with(far.address(), acceptor.qualifier(), b"knock"));
    assert!(is_pending(&mut connecting));
    let server = far.accept(&block_on(acceptor.request()).unwrap(), b"enter").unwrap();
    assert_eq!((server.peer_data(), block_on(connecting).unwrap().peer_data()), (b"knock".into(), b"enter".into()));
}

#[test]
fn a_rejection_carries_its_data() {
    let near = node(udapl::DEFAULT_ADAPTER, Options::default());
    let acceptor = near.listen(None).unwrap();
    let mut connecting = pin!(near.connect(near.address(), acceptor.qualifier()));
    assert!(is_pending(&mut connecting));
    block_on(acceptor.request()).unwrap().reject(b"busy").unwrap();
    let error = block_on(connecting).unwrap_err();
    assert!(
        matches!(error, Error::Ended { change: ConnChange::PeerRejected, private_data, .. } if private_data == b"busy")
    );
}

#[test]
fn a_disconnect_returns_every_buffer_posted_or_not() {
    let (client, server) = pair_with_full_window();
    let pool = client.zone().pool(2, 8).unwrap();
    (0..2).for_each(|_| client.offer(pool.take().unwrap()).unwrap());
    let sends: Vec<_> = (0..40).map(|number| client.send(client.zone().buffer_from(&[number]).unwrap())).collect();
    server.abort();
    for (send, number) in sends.into_iter().zip(0..) {
        let failure = block_on(send).unwrap_err();
        assert!(matches!(failure.why, Error::Ended { change: ConnChange::Disconnected, .. }));
        assert_eq!(*failure.buffers[0], [number]);
    }
    assert!(block_on(client.recv()).is_err());
    await_full(&pool, 2);
}

#[test]
fn close_waits_for_detached_sends() {
    let (client, server) = pair();
    (0..100).for_each(|number| client.send_bytes(&[number]).detach());
    let reader = std::thread::spawn(move || std::iter::from_fn(|| block_on(server.recv()).unwrap()).count());
    block_on(client.close()).unwrap();
    assert_eq!(reader.join().unwrap(), 100);
}

#[test]
fn one_sided_operations_give_their_results_and_their_faults() {
    let (client, server) = pair();
    let memory = server.zone().expose(8, Access::all()).unwrap();
    let word = memory.remote();
    let buffer = block_on(client.write(client.zone().buffer_from(&5u64.to_ne_bytes()).unwrap(), word)).unwrap();
    assert_eq!(block_on(client.fetch_add(word, 2)).unwrap(), 5);
    assert_eq!(block_on(client.compare_swap(word, 7, 9)).unwrap(), 7);
    let buffer = block_on(client.read(buffer, word)).unwrap();
    assert_eq!(*buffer, 9u64.to_ne_bytes());
    let failure = block_on(client.read(buffer, word.at(1))).unwrap_err();
    assert!(matches!(failure.why, Error::Transfer(DtoStatus::RemoteAccess)));
    assert!(matches!(block_on(client.closed()), Err(Error::Ended { change: ConnChange::Broken, .. })));
}

#[test]
fn closing_the_adapter_ends_what_is_awaited() {
    let (client, _server) = pair_with_full_window();
    let long = client.zone().buffer(2 << 20).unwrap();
    let (short, long) = (client.send_bytes(b"never received"), client.send(long));
    client.zone().adapter().close(Close::Abrupt).unwrap();
    for failure in [block_on(short).unwrap_err(), block_on(long).unwrap_err()] {
        assert!(matches!(failure.why, Error::Ended { .. }), "{failure:?}");
    }
}

#[test]
fn a_stream_of_events_wakes_its_task_and_ends_with_its_queue() {
    let queue = udapl::open(udapl::DEFAULT_ADAPTER).unwrap().create_queue(4).unwrap();
    let mut events = Events::new(queue.clone());
    let mut next = || block_on(poll_fn(|context| Pin::new(&mut events).poll_next(context)));
    std::thread::scope(|scope| {
        scope.spawn(|| queue.post(7).unwrap());
        assert!(matches!(next(), Some(Ok(Event::Software(7)))));
    });
    queue.free().unwrap();
    assert!(matches!((next(), next()), (Some(Err(udapl::Error::Freed(_))), None)));
}

#[test]
fn a_byte_stream_carries_megabytes_under_tokio() {
    let (client, server) = pair();
    let bytes: Vec<u8> = (0..3_000_001u32).map(|index| (index % 251) as u8).collect();
    let received = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let reader = tokio::spawn(async {
            let mut received = Vec::new();
            ByteStream::new(server).read_to_end(&mut received).await.map(|_| received)
        });
        let mut writer = ByteStream::new(client);
        writer.write_all(&bytes).await.unwrap();
        writer.shutdown().await.unwrap();
        reader.await.unwrap().unwrap()
    });
    assert!(received == bytes);
}
