//! What arrives from a process that ends with its connection open. Each test runs itself as that process.

#[allow(dead_code, reason = "it has no use for nodes' pairs")]
mod support;

use std::process::{Child, Command, Stdio};

use support::node;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use udapl::task::{ByteStream, Connection, Options, block_on, listen};

/// Set in the sender: `name TRANSPORT ADDRESS`, or `node ADAPTER QUALIFIER`.
const SENDER: &str = "UDAPL_TEST_SENDER";

/// In the sender, its connection.
fn as_sender() -> Option<Connection> {
    let orders = std::env::var(SENDER).ok()?;
    Some(match orders.split(' ').collect::<Vec<_>>()[..] {
        ["name", transport, address] => {
            let transports = support::TRANSPORTS.iter().copied().filter(|it| it.to_string() == transport);
            block_on(Options::default().transports(transports).connect(address)).unwrap()
        }
        ["node", adapter, qualifier] => {
            let node = node(adapter, Options::default());
            block_on(node.connect(node.address(), qualifier.parse().unwrap())).unwrap()
        }
        _ => panic!("{orders}"),
    })
}

/// Runs a test's sender by name and on a node, on each transport.
fn with_each_sender(test: &str, check: impl Fn(Connection, &mut Child)) {
    let start = |orders: String| {
        println!("{orders}");
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test]).env(SENDER, orders).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()
    };
    for transport in support::TRANSPORTS {
        let listener = block_on(listen("127.0.0.1:0")).unwrap();
        let mut sender = start(format!("name {transport} {}", listener.local_addr()));
        check(block_on(listener.accept()).unwrap(), &mut sender);
        sender.wait().unwrap();
        let acceptor = node(&transport.to_string(), Options::default()).listen(None).unwrap();
        let mut sender = start(format!("node {transport} {}", acceptor.qualifier()));
        check(block_on(acceptor.accept()).unwrap(), &mut sender);
        sender.wait().unwrap();
    }
}

#[test]
fn flushed_bytes_survive_a_writer_that_is_killed() {
    const LEN: usize = 1_700_000;
    if let Some(connection) = as_sender() {
        let mut stream = ByteStream::new(connection);
        block_on(stream.write_all(&vec![7; LEN])).unwrap();
        block_on(stream.flush()).unwrap();
        if cfg!(unix) {
            Command::new("sh").args(["-c", "kill -KILL $PPID"]).status().unwrap();
        }
        std::process::abort();
    }
    with_each_sender("flushed_bytes_survive_a_writer_that_is_killed", |connection, sender| {
        assert!(!sender.wait().unwrap().success());
        let mut bytes = Vec::new();
        assert!(block_on(ByteStream::new(connection).read_to_end(&mut bytes)).is_err());
        assert_eq!(bytes.len(), LEN);
    });
}

#[test]
#[cfg_attr(windows, ignore = "`std::process::exit` delivers nothing there")]
fn an_exit_delivers_detached_sends_and_is_no_clean_end() {
    const COUNT: usize = 2000;
    if let Some(connection) = as_sender() {
        (0..COUNT).for_each(|number| connection.send_bytes(&number.to_be_bytes()).detach());
        std::process::exit(0);
    }
    with_each_sender("an_exit_delivers_detached_sends_and_is_no_clean_end", |connection, sender| {
        assert!(sender.wait().unwrap().success());
        (0..COUNT).for_each(|number| assert_eq!(*block_on(connection.recv()).unwrap().unwrap(), number.to_be_bytes()));
        assert!(block_on(connection.recv()).is_err());
    });
}

#[test]
fn an_exit_ends_while_other_threads_go_on_sending() {
    /// Far more than are under way when the exit begins, or are sent before the process has gone.
    const MOST_MESSAGES: usize = 5000;
    if let Some(connection) = as_sender() {
        let send = move || connection.send_bytes(&[7; 10_000]);
        // Sends are always waiting, whatever the reader's pace.
        let mut sends: std::collections::VecDeque<_> = (0..200).map(|_| send()).collect();
        std::thread::spawn(move || {
            while block_on(sends.pop_front().unwrap()).is_ok() {
                sends.push_back(send());
            }
        });
        std::process::exit(0);
    }
    with_each_sender("an_exit_ends_while_other_threads_go_on_sending", |connection, sender| {
        let read_slowly = || {
            std::thread::sleep(std::time::Duration::from_millis(1));
            block_on(connection.recv()).ok().flatten()
        };
        let count = std::iter::from_fn(read_slowly).take(MOST_MESSAGES).count();
        sender.kill().unwrap();
        assert!(count < MOST_MESSAGES);
    });
}
