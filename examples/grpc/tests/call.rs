//! Runs the example as two processes.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const PROGRAM: &str = env!("CARGO_BIN_EXE_udapl-grpc-example");

#[test]
fn a_call_is_answered_on_each_transport() {
    let mut server = Command::new(PROGRAM).args(["serve", "127.0.0.1:0"]).stdout(Stdio::piped()).spawn().unwrap();
    let name = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let text = "0123456789".repeat(10_000);
    let answers = ["shm", "tcp"].map(|transport| {
        let mut client = Command::new("timeout");
        client.args(["60", PROGRAM, "call", &name, &text]).env("UDAPL_TRANSPORTS", transport).output().unwrap()
    });
    server.kill().unwrap();
    server.wait().unwrap();
    for answer in answers {
        assert!(answer.stdout == format!("{text}\n").as_bytes(), "{}", String::from_utf8_lossy(&answer.stderr));
    }
}
