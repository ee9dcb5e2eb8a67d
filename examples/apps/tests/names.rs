//! Listening and connecting by name, on this host.

#[allow(dead_code, reason = "it has no use for nodes' pairs")]
mod support;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::process::Command;

use support::{is_pending, node};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use udapl::Access;
use udapl::task::{ByteStream, Connection, Error, Options, StreamListener, Transport, block_on, connect, listen};

fn only(transport: Transport) -> Options {
    Options::default().transports([transport])
}

fn pair(server: Options, client: Options) -> Result<(Connection, Connection), Error> {
    let listener = block_on(server.listen("127.0.0.1:0"))?;
    Ok((block_on(client.connect(listener.local_addr()))?, block_on(listener.accept())?))
}

fn on_each_transport(test: impl Fn(Connection, Connection)) {
    for &transport in support::TRANSPORTS {
        let (near, far) = pair(Options::default(), only(transport)).unwrap();
        test(near, far);
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, cause: &str) {
    let error = std::io::Error::from(result.map_err(Into::into).unwrap_err());
    assert!(error.kind() == kind && error.to_string().contains(cause), "{:?}: {error}", error.kind());
}

#[test]
#[cfg_attr(windows, ignore = "it needs shm")]
fn the_best_transport_that_both_allow_is_chosen_and_explained() {
    let any = Options::default;
    for (server, client, transport, why) in [
        (any(), any(), Transport::Shm, "on this host"),
        (any(), only(Transport::Tcp), Transport::Tcp, "no shm: not allowed here"),
        (only(Transport::Tcp), any(), Transport::Tcp, "no shm: the server does not offer it"),
    ] {
        let (near, far) = pair(server, client).unwrap();
        let route = near.route().unwrap();
        assert!(route.why.contains(why), "{route}");
        assert_eq!([route.transport, far.route().unwrap().transport], [transport; 2]);
        assert_eq!(near.local_addr().unwrap(), far.peer_addr().unwrap());
        assert_eq!(near.peer_addr().unwrap(), far.local_addr().unwrap());
    }
    assert_fails(pair(only(Transport::Shm), only(Transport::Tcp)), ErrorKind::ConnectionRefused, "no tcp: the server");
    assert_fails(pair(any().transports([]), any()), ErrorKind::InvalidInput, "no transport is allowed");
}

#[test]
fn a_client_reaches_the_server_at_its_address_and_no_other_on_that_port() {
    let first = block_on(listen("127.0.0.2:0")).unwrap();
    let port = first.local_addr().port();
    let second = block_on(listen(format!("127.0.0.3:{port}"))).unwrap();
    for (called, other) in [(&first, &second), (&second, &first)] {
        let client = block_on(connect(called.local_addr())).unwrap();
        assert_eq!(client.route().unwrap().transport, support::TRANSPORTS[0]);
        assert_eq!(block_on(called.accept()).unwrap().peer_addr().unwrap(), client.local_addr().unwrap());
        assert!(is_pending(other.accept()));
    }
    assert_fails(block_on(connect(format!("127.0.0.4:{port}"))), ErrorKind::ConnectionRefused, "no udapl listener");
}

#[test]
fn names_fail_as_they_do_for_sockets() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_fails(block_on(listen(taken.local_addr().unwrap())), ErrorKind::AddrInUse, "is in use");
    assert_fails(block_on(listen("203.0.113.77:7000")), ErrorKind::AddrNotAvailable, "203.0.113.77");
    for name in ["", "127.0.0.1", "127.0.0.1:70000"] {
        assert_fails(block_on(connect(name)), ErrorKind::InvalidInput, "is no HOST:PORT");
    }
    let listener = block_on(listen("localhost:0")).unwrap();
    let name = format!("localhost:{}", listener.local_addr().port());
    let unaccepted = block_on(connect(&name)).unwrap();
    drop(listener);
    assert_fails(block_on(unaccepted.recv()), ErrorKind::ConnectionReset, "aborted");
    // Under Wine, the port is in use until the library's threads have let go of its sockets.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
    while let Err(error) = block_on(listen(&name)) {
        assert!(cfg!(windows) && std::time::Instant::now() < deadline, "{error}");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[test]
fn shutting_down_a_stream_that_was_reset_fails() {
    on_each_transport(|near, far| {
        let mut stream = ByteStream::new(near);
        far.abort();
        assert_eq!(block_on(stream.read_u8()).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(block_on(stream.shutdown()).unwrap_err().kind(), ErrorKind::NotConnected);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn buffers_that_were_never_used_take_no_memory() {
    use std::os::unix::fs::FileExt;

    let (zone, pages) =
        (node("tcp", Options::default()).zone().clone(), std::fs::File::open("/proc/self/pagemap").unwrap());
    // An allocator that has seen such blocks freed begins to reuse its heap for them.
    for _ in 0..4 {
        let (buffer, mut entry) = (zone.buffer(3 << 20).unwrap(), [0; 8]);
        pages
            .read_exact_at(&mut entry, (buffer[1 << 20..].as_ptr().addr() / rustix::param::page_size() * 8) as u64)
            .unwrap();
        assert_eq!(u64::from_ne_bytes(entry) >> 63, 0, "the page is present");
    }
}

#[test]
fn a_full_backlog_refuses_and_then_recovers() {
    let listener = block_on(Options::default().backlog(2).listen("127.0.0.1:0")).unwrap();
    let call = || block_on(connect(listener.local_addr()));
    let _waiting = [call().unwrap(), call().unwrap()];
    assert_fails(call(), ErrorKind::ConnectionRefused, "backlog is full");
    block_on(listener.accept()).unwrap();
    call().unwrap();
}

#[test]
fn a_node_and_a_name_refuse_each_other() {
    let node = node("tcp", Options::default());
    let acceptor = node.listen(None).unwrap();
    let name = format!("127.0.0.1:{}", acceptor.qualifier());
    assert_fails(block_on(connect(name)), ErrorKind::ConnectionRefused, "");
    assert!(is_pending(acceptor.request()));
    let listener = block_on(listen("127.0.0.1:0")).unwrap();
    let refused = block_on(node.connect(node.address(), listener.local_addr().port().into()));
    assert_fails(refused, ErrorKind::ConnectionReset, "does not speak this protocol");
}

#[test]
fn what_cannot_be_sent_is_refused_at_the_call_and_the_connection_goes_on() {
    on_each_transport(|near, far| {
        let invalid = ErrorKind::InvalidInput;
        assert_fails(block_on(near.send_bytes(&vec![0; Connection::MAX_MESSAGE + 1])), invalid, "268435456");
        block_on(near.send_bytes(b"still")).unwrap();
        assert_eq!(bytes::Bytes::from(block_on(far.recv()).unwrap().unwrap()), "still");
    });
}

#[test]
fn the_longest_message_arrives() {
    let (near, far) = pair(Options::default(), Options::default()).unwrap();
    let mut message = near.buffer(Connection::MAX_MESSAGE).unwrap();
    message.iter_mut().step_by(4093).zip((0..=u8::MAX).cycle()).for_each(|(byte, value)| *byte = value);
    let message = block_on(near.send(message)).unwrap();
    assert!(*block_on(far.recv()).unwrap().unwrap() == *message);
}

#[test]
fn a_dropped_operation_gives_its_buffer_back_to_its_pool() {
    on_each_transport(|near, far| {
        let pool = near.zone().pool(1, 8).unwrap();
        drop(near.send(pool.take().unwrap()));
        block_on(near.close()).unwrap();
        assert!(block_on(far.recv()).unwrap().is_some());
        // The pump drops buffers just after it has reported their requests.
        while pool.available() == 0 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn long_reads_and_writes_keep_their_place_among_messages() {
    on_each_transport(|near, far| {
        let len = 9_000_001;
        let memory = far.zone().expose(len, Access::all()).unwrap();
        for round in 1..4 {
            near.write(near.zone().buffer_from(&vec![round; len]).unwrap(), memory.remote()).detach();
            near.send_bytes(b"written").detach();
            block_on(far.recv()).unwrap();
            let mut last = [0];
            memory.read(len - 1, &mut last).unwrap();
            let read = block_on(near.read(near.buffer(len).unwrap(), memory.remote())).unwrap();
            assert!(last == [round] && read.iter().all(|byte| *byte == round));
        }
    });
}

#[test]
fn a_task_that_always_has_work_lets_others_run() {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let listener = listen("127.0.0.1:0").await.unwrap();
        let (client, server) = (connect(listener.local_addr()).await.unwrap(), listener.accept().await.unwrap());
        let memory = server.zone().expose(8, Access::all()).unwrap();
        let word = memory.remote();
        let busy = tokio::spawn(async move { while client.fetch_add(word, 1).await.is_ok() {} });
        while memory.load(0).unwrap() < 1000 {
            tokio::task::yield_now().await;
        }
        busy.abort();
    });
}

#[test]
fn a_connection_is_served_while_its_runtime_is_blocked_and_after_it_has_gone() {
    for &transport in support::TRANSPORTS {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(listen("127.0.0.1:0")).unwrap();
        let client = block_on(only(transport).connect(listener.local_addr())).unwrap();
        let server = block_on(listener.accept()).unwrap();
        // The server waits in the runtime, slowly and then in a flow, and each time the runtime then stops.
        for count in [1, 1000] {
            let echo = async {
                for _ in 0..count {
                    server.send(server.recv().await.unwrap().unwrap()).await.unwrap();
                }
            };
            std::thread::scope(|scope| {
                scope.spawn(|| runtime.block_on(echo));
                for _ in 0..count {
                    block_on(client.send_bytes(b"ping")).unwrap();
                    block_on(client.recv()).unwrap();
                }
            });
            let message = vec![1; 3_000_000];
            block_on(client.send_bytes(&message)).unwrap();
            assert!(*block_on(server.recv()).unwrap().unwrap() == *message);
        }
        drop(runtime);
        block_on(client.close()).unwrap();
        assert!(block_on(server.recv()).unwrap().is_none());
        block_on(connect(listener.local_addr())).unwrap();
    }
}

#[test]
fn block_on_works_inside_a_runtime() {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (near, far) = pair(Options::default(), Options::default()).unwrap();
        for _ in 0..500 {
            block_on(near.send_bytes(b"nested")).unwrap();
            block_on(far.recv()).unwrap().unwrap();
        }
    });
}

/// Set in the process that writes: its server's name.
const WRITER: &str = "UDAPL_TEST_WRITER";

#[test]
fn what_was_written_before_an_exit_arrives() {
    const LEN: usize = 3_000_000;
    const UNREAD: usize = 50_000;
    if let Ok(name) = std::env::var(WRITER) {
        let mut stream = block_on(ByteStream::connect(name)).unwrap();
        block_on(stream.write_all(&[7; LEN])).unwrap();
        drop(stream);
        // There, only a return from `main` leaves time to deliver.
        return if !cfg!(windows) {
            std::process::exit(0)
        };
    }
    for (variable, transport) in [("", support::TRANSPORTS[0]), ("TCP", Transport::Tcp)] {
        let listener = block_on(StreamListener::bind("127.0.0.1:0")).unwrap();
        let mut writer = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "what_was_written_before_an_exit_arrives"])
            .envs([(WRITER, &*listener.local_addr().unwrap().to_string()), ("UDAPL_TRANSPORTS", variable)])
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        let mut reader = block_on(listener.accept()).unwrap().0;
        assert_eq!(reader.connection().route().unwrap().transport, transport);
        block_on(reader.read_exact(&mut vec![0; LEN - UNREAD])).unwrap();
        assert!(writer.wait().unwrap().success());
        assert_eq!(block_on(reader.read_to_end(&mut Vec::new())).unwrap(), UNREAD);
    }
}
