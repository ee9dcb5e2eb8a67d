//! However a connection of `udapl::task` ends, what was sent arrives or somebody gets an error.

mod support;

use std::fmt::{Debug, Display};
use std::io;
use std::process::Command;

use support::{is_pending, node, pair_on};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use udapl::task::{ByteStream, Connection, Error, Operation, Options, block_on};
use udapl::{Buffers, Close, Completion, PostFlags, Work};

/// Together more than the peer's window, so that some requests wait their turn.
const BACKLOG: u8 = 40;
const MESSAGE_LEN: usize = 60_000;
/// Several frames, and less than a stream's window.
const UNREAD_LEN: usize = 200_000;

fn on_each_adapter(test: impl Fn(Connection, Connection)) {
    for adapter in ["mock", udapl::DEFAULT_ADAPTER, "tcp"] {
        println!("on {adapter}");
        let (near, far) = pair_on(adapter, Options::default());
        test(near, far);
    }
}

#[track_caller]
fn assert_fails(result: Result<impl Debug, impl Display>, cause: &str) {
    let error = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(error.contains(cause), "`{error}` does not say `{cause}`");
}

fn send_numbers(connection: &Connection, count: u8) {
    (0..count).for_each(|number| connection.send_bytes(&[number; MESSAGE_LEN]).detach());
}

/// Checks that the numbers below `count` come next, and gives what follows them.
#[track_caller]
fn after_numbers(connection: &Connection, count: u8) -> Result<Option<Vec<u8>>, Error> {
    let next = || block_on(connection.recv()).map(|message| message.map(|message| message.to_vec()));
    (0..count).for_each(|number| assert_eq!(next().unwrap(), Some(vec![number; MESSAGE_LEN])));
    next()
}

/// A send with more segments than the endpoint takes.
fn refused_send(connection: &Connection) -> Operation<Completion> {
    let buffers: Vec<_> = (0..5).map(|_| connection.zone().buffer(1).unwrap()).collect();
    connection.post(Work::Send, buffers, PostFlags::empty())
}

/// Loses a request, at once and behind a backlog, and checks what each side sees.
fn check_loss(lose: impl Fn(&Connection), cause: &str) {
    for ahead in [0, 1, BACKLOG] {
        on_each_adapter(|near, far| {
            send_numbers(&near, ahead);
            lose(&near);
            let later = near.send_bytes(b"later");
            assert_fails(
                after_numbers(&far, ahead),
                "the peer reset the connection: a request that nobody awaited was refused",
            );
            assert_fails(block_on(later), cause);
            assert_fails(block_on(near.close()), cause);
            assert_fails(block_on(near.recv()), cause);
        });
    }
}

#[test]
fn a_detached_request_that_is_refused_breaks_the_connection() {
    check_loss(|near| refused_send(near).detach(), "limit of 4");
}

#[test]
fn a_dropped_request_that_is_refused_breaks_the_connection() {
    check_loss(|near| drop(refused_send(near)), "limit of 4");
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_detached_request_that_is_too_long_breaks_the_connection() {
    // No page of it is ever touched.
    let longer_than_any_buffer = vec![0; 1 << 32];
    check_loss(|near| near.send_bytes(&longer_than_any_buffer).detach(), "the message");
}

#[test]
fn the_peer_hears_of_a_loss_on_a_dropped_connection() {
    on_each_adapter(|near, far| {
        send_numbers(&near, BACKLOG);
        refused_send(&near).detach();
        drop(near);
        assert_fails(
            after_numbers(&far, BACKLOG),
            "the peer reset the connection: a request that nobody awaited was refused",
        );
    });
}

#[test]
fn a_refusal_that_is_awaited_leaves_the_connection_alone() {
    on_each_adapter(|near, far| {
        let refused = refused_send(&near);
        block_on(near.send_bytes(&[0; MESSAGE_LEN])).unwrap();
        assert_fails(block_on(refused), "limit of 4");
        block_on(near.close()).unwrap();
        assert_eq!(after_numbers(&far, 1).unwrap(), None);
    });
}

#[test]
fn a_dropped_connection_delivers_its_detached_sends() {
    on_each_adapter(|near, far| {
        send_numbers(&near, BACKLOG);
        drop(near);
        assert_eq!(after_numbers(&far, BACKLOG).unwrap(), None);
    });
}

#[test]
fn a_dropped_connection_delivers_to_a_peer_that_sends_before_it_reads() {
    on_each_adapter(|near, far| {
        send_numbers(&near, BACKLOG);
        drop(near);
        (0..BACKLOG).for_each(|_| block_on(far.send_bytes(b"unread")).unwrap());
        assert_eq!(after_numbers(&far, BACKLOG).unwrap(), None);
    });
}

#[test]
fn close_fails_if_the_connection_ends_with_detached_sends_unfinished() {
    for peer_leaves in [true, false] {
        on_each_adapter(|near, far| {
            send_numbers(&near, BACKLOG);
            if peer_leaves { &far } else { &near }.abort();
            assert_fails(block_on(near.close()), "a request that nobody awaited failed");
            assert_fails(block_on(near.closed()), "disconnected");
        });
    }
}

#[test]
fn close_fails_if_a_send_was_detached_after_the_end() {
    on_each_adapter(|near, far| {
        drop(far);
        block_on(near.closed()).unwrap();
        send_numbers(&near, 1);
        assert_fails(block_on(near.close()), "the peer disconnected");
    });
}

#[test]
fn every_request_of_a_deep_backlog_ends_with_its_connection() {
    let ends: [fn(&Connection); 2] = [Connection::abort, |near| near.zone().adapter().close(Close::Abrupt).unwrap()];
    for end in ends {
        let (near, _far) = pair_on("mock", Options::default());
        block_on(near.send_bytes(&vec![0; 2 << 20])).unwrap();
        let sends: Vec<_> = (0..50_000).map(|_| near.post(Work::Send, Buffers::none(), PostFlags::empty())).collect();
        end(&near);
        assert!(sends.into_iter().all(|send| matches!(block_on(send).unwrap_err().why, Error::Ended { .. })));
    }
}

#[test]
fn offers_past_the_depth_are_refused() {
    on_each_adapter(|near, _far| {
        let offers = (0..20).map(|_| near.offer(near.zone().buffer(1).unwrap()));
        assert_eq!(offers.filter(Result::is_ok).count(), 16);
    });
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

fn stream_with(connection: Connection, len: usize) -> ByteStream {
    let mut stream = ByteStream::new(connection);
    block_on(stream.write_all(&pattern(len))).unwrap();
    stream
}

/// Reads to the end, checks the bytes that came, and counts them.
#[track_caller]
fn read_all(stream: &mut ByteStream) -> io::Result<usize> {
    let mut bytes = Vec::new();
    let end = block_on(stream.read_to_end(&mut bytes));
    assert!(bytes == pattern(bytes.len()));
    end
}

#[test]
fn a_dropped_stream_delivers_what_was_written_and_then_disconnects() {
    for len in [0, 1, UNREAD_LEN] {
        on_each_adapter(|near, far| {
            drop(stream_with(near, len));
            assert_eq!(read_all(&mut ByteStream::new(far.clone())).unwrap(), len);
            block_on(far.closed()).unwrap();
        });
    }
}

#[test]
fn a_stream_that_fills_the_window_shuts_down_before_it_is_read() {
    on_each_adapter(|near, far| {
        let len = 2 << 20;
        let mut writer = stream_with(near, len);
        block_on(writer.shutdown()).unwrap();
        assert_eq!(block_on(writer.write(b"late")).unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert_eq!(read_all(&mut ByteStream::new(far)).unwrap(), len);
    });
}

#[test]
fn dropping_one_of_two_streams_on_a_connection_ends_nothing() {
    on_each_adapter(|near, far| {
        drop(ByteStream::new(near.clone()));
        let (mut writer, mut reader) = (stream_with(near, 3), ByteStream::new(far));
        block_on(reader.read_exact(&mut [0; 3])).unwrap();
        block_on(writer.flush()).unwrap();
        assert!(is_pending(reader.read_u8()));
    });
}

#[test]
fn an_aborted_stream_is_an_error_at_its_reader() {
    for len in [1, UNREAD_LEN] {
        on_each_adapter(|near, far| {
            let _writer = stream_with(near.clone(), len);
            near.abort();
            let mut reader = ByteStream::new(far);
            // The second read shows that the error does not give way to a clean end.
            (0..2).for_each(|_| assert_fails(read_all(&mut reader), "before the end of its stream"));
        });
    }
}

#[test]
fn a_stream_keeps_failing_once_something_is_lost() {
    on_each_adapter(|near, far| {
        let mut writer = stream_with(near.clone(), 10);
        send_numbers(&near, BACKLOG);
        far.abort();
        block_on(near.closed()).unwrap_err();
        assert_fails(block_on(writer.flush()), "the peer disconnected");
        assert_fails(block_on(writer.flush()), "the peer disconnected");
        assert_fails(block_on(writer.write(b"more")), "the peer disconnected");
        assert_fails(block_on(writer.shutdown()), "the peer disconnected");
    });
}

#[test]
fn an_answer_that_a_close_cut_off_is_an_error() {
    on_each_adapter(|near, far| {
        let (mut client, _server) = (stream_with(near, 1), ByteStream::new(far));
        block_on(client.connection().close()).unwrap();
        assert_fails(read_all(&mut client), "this side disconnected");
    });
}

#[test]
fn a_stream_and_plain_messages_understand_each_other() {
    on_each_adapter(|near, far| {
        let mut reader = ByteStream::new(far);
        (0..5).for_each(|number| near.send_bytes(&[number]).detach());
        block_on(near.close()).unwrap();
        assert_eq!(read_all(&mut reader).unwrap(), 5);
    });
    on_each_adapter(|near, far| {
        drop(stream_with(near, 1));
        assert_eq!(*block_on(far.recv()).unwrap().unwrap(), [0]);
        assert_eq!(after_numbers(&far, 0).unwrap(), None);
    });
}

#[test]
fn a_peer_that_aborts_before_its_first_byte_is_an_error_at_a_stream() {
    on_each_adapter(|near, far| {
        block_on(far.established()).unwrap();
        near.abort();
        assert_fails(read_all(&mut ByteStream::new(far)), "before the end of its stream");
    });
}

#[test]
fn close_waits_for_a_reader_that_pauses() {
    let (near, far) = pair_on("mock", Options::default());
    send_numbers(&near, BACKLOG);
    let closing = std::thread::spawn(move || block_on(near.close()));
    // Longer than a graceful disconnect waits.
    std::thread::sleep(std::time::Duration::from_millis(2500));
    assert_eq!(after_numbers(&far, BACKLOG).unwrap(), None);
    closing.join().unwrap().unwrap();
}

/// Set in the process that writes: `ADAPTER QUALIFIER LENGTH ENDING`.
const WRITER: &str = "UDAPL_TEST_WRITER";

fn be_the_writer(orders: &str) -> ! {
    let [adapter, qualifier, len, ending] = orders.split(' ').collect::<Vec<_>>()[..] else { panic!("{orders}") };
    let node = node(adapter, Options::default());
    let connection = block_on(node.connect(node.address(), qualifier.parse().unwrap())).unwrap();
    let mut stream = stream_with(connection, len.parse().unwrap());
    match ending {
        "shutdown" => block_on(stream.shutdown()).unwrap(),
        "drop" => drop(stream),
        _ if cfg!(windows) => std::process::abort(),
        _ => assert!(Command::new("sh").args(["-c", "kill -KILL $PPID"]).status().is_err()),
    }
    std::process::exit(0)
}

#[test]
fn a_writer_that_dies_or_exits_early_is_an_error_at_its_reader() {
    if let Ok(orders) = std::env::var(WRITER) {
        be_the_writer(&orders);
    }
    let ends = [(100, "kill"), (UNREAD_LEN, "kill"), (UNREAD_LEN, "drop"), (100, "shutdown")];
    for (adapter, (len, ending)) in
        [udapl::DEFAULT_ADAPTER, "tcp"].into_iter().flat_map(|adapter| ends.map(|end| (adapter, end)))
    {
        let acceptor = node(adapter, Options::default()).listen(None).unwrap();
        let mut writer = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "a_writer_that_dies_or_exits_early_is_an_error_at_its_reader"])
            .env(WRITER, format!("{adapter} {} {len} {ending}", acceptor.qualifier()))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        let mut reader = ByteStream::new(block_on(acceptor.accept()).unwrap());
        let code = writer.wait().unwrap().code();
        assert!(if ending == "kill" { code.is_none_or(|code| cfg!(windows) && code != 0) } else { code == Some(0) });
        match (ending, read_all(&mut reader)) {
            // A link may outlive its writer with the whole of a dropped stream in it, the end included.
            ("shutdown" | "drop", Ok(read)) if read == len => {}
            ("kill" | "drop", Err(_)) => {}
            (_, end) => panic!("on {adapter}, {len} bytes and a {ending} read as {end:?}"),
        }
    }
}
