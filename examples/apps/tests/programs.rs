//! Runs each example as two processes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Output, Stdio};

const ADAPTERS: &[&str] = if cfg!(windows) { &["tcp"] } else { &["shm", "tcp"] };

/// A server that has printed where it listens.
struct Server {
    process: Child,
    output: BufReader<ChildStdout>,
    at: Vec<String>,
}

impl Server {
    fn start(program: &str, arguments: &[&str]) -> Self {
        let mut process =
            Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut server = Self { output: BufReader::new(process.stdout.take().unwrap()), process, at: Vec::new() };
        server.at = server.line().split(' ').map(String::from).collect();
        assert!(!server.at[0].is_empty(), "{program} {arguments:?} did not start");
        server
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    fn client(&self, program: &str, before: &[&str], after: &[&str], input: &str) -> Output {
        self.client_on("", program, before, after, input)
    }

    fn client_on(&self, transports: &str, program: &str, before: &[&str], after: &[&str], input: &str) -> Output {
        let words = if cfg!(windows) { &[program][..] } else { &["timeout", "60", program] };
        let mut command = Command::new(words[0]);
        command.env("UDAPL_TRANSPORTS", transports).args(&words[1..]).args(before).args(&self.at).args(after);
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        client.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        client.wait_with_output().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn echo_returns_every_line_to_each_client() {
    let input: String = (0..100).map(|number| format!("{}\n", "x".repeat(number))).collect();
    let server = Server::start(env!("CARGO_BIN_EXE_echo-server"), &["127.0.0.1:0"]);
    for transport in ADAPTERS {
        let output = server.client_on(transport, env!("CARGO_BIN_EXE_echo-client"), &[], &[], &input);
        assert!(output.stderr.starts_with(format!("connected by {transport} (").as_bytes()), "{output:?}");
        assert_eq!(printed(output), input);
    }
}

#[test]
fn copy_reproduces_files_of_any_size() {
    let program = env!("CARGO_BIN_EXE_copy");
    let folder = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    for (adapter, len) in ADAPTERS.iter().flat_map(|adapter| [0, 1, 2 << 20, 9_000_001].map(|len| (adapter, len))) {
        let bytes: Vec<u8> = (0..len).map(|index: u32| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        std::fs::write(&from, &bytes).unwrap();
        let mut server = Server::start(program, &["receive", "127.0.0.1:0", &to]);
        let report = printed(server.client_on(adapter, program, &["send"], &[&from], ""));
        assert_eq!(report, format!("copied {len} bytes, CRC-32 {:08x}\n", crc32fast::hash(&bytes)));
        assert!(server.process.wait().unwrap().success());
        assert!(std::fs::read(&to).unwrap() == bytes, "{len} bytes over {adapter} differ");
    }
}

#[test]
fn kv_cache_moves_every_page_by_the_best_path() {
    let program = env!("CARGO_BIN_EXE_kv-cache");
    let mut server = Server::start(program, &["prefill", "127.0.0.1:0"]);
    let report = printed(server.client(program, &["decode"], &[], ""));
    let used = report.lines().find(|line| line.contains(": up, 33554432 bytes")).unwrap_or_default();
    assert!(report.contains("checked 1024 pages") && used.contains(udapl::DEFAULT_ADAPTER), "{report}");
    assert_eq!((0..9).filter(|_| server.line().ends_with("are free again")).count(), 8);
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_peer_that_is_killed_is_lost_on_either_side() {
    use udapl::bulk::{Agent, ErrorKind, Options};
    let (program, agent) = (env!("CARGO_BIN_EXE_kv-cache"), Agent::new(Options::default()).unwrap());
    let (server, listener) =
        (Server::start(program, &["prefill", "127.0.0.1:0"]), agent.listen("127.0.0.1:0").wait().unwrap());
    let mut client = Command::new(program).args(["decode", &listener.local_addr().to_string()]).spawn().unwrap();
    let peers = [agent.connect(&server.at[0]).wait().unwrap(), listener.accept().wait().unwrap()];
    drop(server);
    client.kill().and_then(|()| client.wait()).unwrap();
    for peer in peers {
        let error =
            std::iter::repeat_with(|| peer.notification().wait().map(Option::unwrap)).find_map(Result::err).unwrap();
        // Wine may keep a killed process's socket open, and the peer is then found by its silence.
        let causes = if cfg!(windows) { &["exited", "stopped answering"][..] } else { &["exited"] };
        let is_named = causes.iter().any(|cause| error.to_string().contains(cause));
        assert!(error.kind() == ErrorKind::PeerLost && is_named, "{error}");
    }
}

#[test]
fn key_value_finds_the_latest_value_past_collisions() {
    let program = env!("CARGO_BIN_EXE_key-value");
    for adapter in ADAPTERS {
        let mut server = Server::start(program, &["serve", adapter]);
        for line in (0..1000).map(|number| format!("key{number}=value {number}")).chain(["key7=changed".into()]) {
            writeln!(server.process.stdin.as_ref().unwrap(), "{line}").unwrap();
            assert_eq!(server.line(), "stored");
        }
        let get = |key| server.client(program, &["get", adapter], &[key], "");
        assert_eq!(["key0", "key7", "key999"].map(|key| printed(get(key))), ["value 0\n", "changed\n", "value 999\n"]);
        assert_eq!(get("absent").stderr, b"there is no key `absent`\n");
    }
}
