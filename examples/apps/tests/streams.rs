//! Streams that use their link directly.

#[allow(dead_code, reason = "it has no use for nodes' pairs")]
mod support;

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use udapl::task::{ByteStream, Options, StreamListener, Transport, block_on, connect, listen};

async fn pair(transport: Transport) -> (ByteStream, ByteStream) {
    let listener = StreamListener::bind("127.0.0.1:0").await.unwrap();
    let options = Options::default().transports([transport]);
    let client = ByteStream::connect_with(listener.local_addr().unwrap(), &options).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

fn runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()].map(|mut it| it.enable_all().build().unwrap())
}

async fn echo(stream: ByteStream) {
    let (mut from, mut to) = stream.into_split();
    tokio::io::copy(&mut from, &mut to).await.unwrap();
}

async fn ask(stream: &mut ByteStream, count: u32) {
    for number in 0..count {
        stream.write_u32(number).await.unwrap();
        assert_eq!(stream.read_u32().await.unwrap(), number);
    }
}

/// Its bursts and pauses take each side through being polled and being armed.
async fn ask_at_random(stream: ByteStream, seed: u64) {
    let (mut random, (mut from, mut to)) = (Rng::with_seed(seed), stream.into_split());
    for _ in 0..100 {
        let scale = if random.u32(..50) == 0 { 22 } else { random.u32(..15) };
        let first = random.u8(..);
        let question: Vec<u8> =
            (0..random.usize(1..=1 << scale)).map(|at| first.wrapping_add((at % 251) as u8)).collect();
        let mut answer = vec![0; question.len()];
        tokio::try_join!(to.write_all(&question), from.read_exact(&mut answer)).unwrap();
        assert!(answer == question, "seed {seed}");
        if random.u32(..30) == 0 {
            tokio::time::sleep(std::time::Duration::from_millis(3)).await;
        }
    }
    drop(to);
    assert_eq!(from.read(&mut [0]).await.unwrap(), 0);
}

#[test]
fn many_streams_between_two_runtimes_lose_no_byte_and_no_wake_up() {
    let [one, other] = runtimes();
    for (&transport, count) in support::TRANSPORTS.iter().flat_map(|it| [(it, 1), (it, 24)]) {
        let pairs = (0..count).map(|_| block_on(pair(transport)));
        let tasks: Vec<_> = (pairs.zip(0..))
            .flat_map(|((client, server), seed)| [one.spawn(ask_at_random(client, seed)), other.spawn(echo(server))])
            .collect();
        tasks.into_iter().for_each(|task| one.block_on(task).unwrap());
    }
}

#[test]
fn a_stream_works_outside_its_runtime_and_after_that_has_gone() {
    for (&transport, runtime) in support::TRANSPORTS.iter().flat_map(|it| runtimes().map(|runtime| (it, runtime))) {
        let (mut client, server) = runtime.block_on(pair(transport));
        let echoing = std::thread::spawn(|| block_on(echo(server)));
        runtime.block_on(ask(&mut client, 500));
        runtime.block_on(async { block_on(ask(&mut client, 500)) });
        runtimes()[1].block_on(ask(&mut client, 500));
        drop(runtime);
        block_on(ask(&mut client, 500));
        drop(client);
        echoing.join().unwrap();
    }
}

#[test]
fn a_reset_is_an_error_and_so_is_a_write_to_nobody() {
    for &transport in support::TRANSPORTS.iter().filter(|_| cfg!(target_os = "linux")) {
        let (mut near, far) = block_on(pair(transport));
        far.connection().abort();
        assert_eq!(block_on(near.read_u8()).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(block_on(near.shutdown()).unwrap_err().kind(), ErrorKind::NotConnected);
        assert_eq!(block_on(near.write_u8(0)).unwrap_err().kind(), ErrorKind::BrokenPipe);
    }
}

#[test]
fn either_end_makes_a_stream_and_messages_on_it_are_refused_with_the_reason() {
    let listener = block_on(StreamListener::bind("127.0.0.1:0")).unwrap();
    let first = (block_on(connect(listener.local_addr().unwrap())).unwrap(), block_on(listener.accept()).unwrap().0);
    let listener = block_on(listen("127.0.0.1:0")).unwrap();
    let client = block_on(ByteStream::connect(listener.local_addr())).unwrap();
    for (connection, mut other) in [first, (block_on(listener.accept()).unwrap(), client)] {
        let errors = [block_on(connection.recv()).unwrap_err(), block_on(connection.send_bytes(b"x")).unwrap_err().why];
        assert!(errors.iter().all(|error| error.to_string().contains("only a byte stream")), "{errors:?}");
        block_on(ByteStream::new(connection).write_u8(7)).unwrap();
        assert_eq!(block_on(other.read_u8()).unwrap(), 7);
    }
}

/// Set in the process that is killed: its server's name.
const VICTIM: &str = "UDAPL_TEST_VICTIM";

#[test]
#[cfg_attr(windows, ignore = "it needs shm")]
fn on_shm_a_killed_peer_leaves_its_bytes_and_then_an_error_in_each_direction() {
    if let Ok(name) = std::env::var(VICTIM) {
        let mut stream = block_on(ByteStream::connect(name)).unwrap();
        block_on(stream.write_all(b"last words")).unwrap();
        // It is killed while it waits here.
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    // A writer learns of it with its ring full, and with room in it.
    for write_len in [2 << 20, 1] {
        let listener = block_on(StreamListener::bind("127.0.0.1:0")).unwrap();
        let mut victim = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "on_shm_a_killed_peer_leaves_its_bytes_and_then_an_error_in_each_direction"])
            .env(VICTIM, listener.local_addr().unwrap().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let (mut stream, mut rest) = (block_on(listener.accept()).unwrap().0, Vec::new());
        block_on(stream.read_exact(&mut [0; 5])).unwrap();
        victim.kill().and_then(|()| victim.wait()).unwrap();
        let write = |_| {
            std::thread::sleep(std::time::Duration::from_millis(5));
            block_on(stream.write_all(&vec![0; write_len])).err()
        };
        assert_eq!((0..100).find_map(write).map(|error| error.kind()), Some(ErrorKind::BrokenPipe));
        assert_eq!(block_on(stream.read_to_end(&mut rest)).unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(rest, b"words");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_dropped_stream_delivers_everything_whatever_its_peer_writes() {
    for (transport, writes_first) in [(Transport::Tcp, true), (Transport::Tcp, false), (Transport::Shm, true)] {
        let (mut dropped, mut peer) = pair(transport).await;
        if writes_first {
            peer.write_all(b"ab").await.unwrap();
            assert_eq!(dropped.read_u8().await.unwrap(), b'a');
        }
        let mut written = 0;
        while let Ok(len) = tokio::time::timeout(std::time::Duration::from_millis(20), dropped.write(&[7; 65536])).await
        {
            written += len.unwrap();
        }
        drop(dropped);
        if !writes_first {
            peer.write_all(b"late").await.unwrap();
        }
        let mut arrived = Vec::new();
        peer.read_to_end(&mut arrived).await.unwrap();
        assert!(arrived == vec![7; written], "{} of {written} bytes on {transport}", arrived.len());
    }
}
