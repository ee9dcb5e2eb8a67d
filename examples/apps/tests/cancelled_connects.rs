//! It counts the process's threads, and so has a process to itself.
#![cfg(target_os = "linux")]

use std::time::{Duration, Instant};

use udapl::bulk::{Agent, Options};

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn cancelled_connects_leave_a_listener_no_thread() {
    let agent = Agent::new(Options::default()).unwrap();
    let listener = agent.listen("127.0.0.1:0").wait().unwrap();
    let start = Instant::now();
    let _first = agent.connect(listener.local_addr()).wait().unwrap();
    let (connect_time, before) = (start.elapsed().min(Duration::from_millis(4)), threads());
    // The cancellations fall on every step of a connect.
    for step in 0..1500 {
        let _connect = agent.connect(listener.local_addr());
        std::thread::sleep(connect_time * (step % 100) / 100);
    }
    let deadline = Instant::now() + Duration::from_secs(30);
    while threads() > before {
        assert!(Instant::now() < deadline, "{} threads are left", threads() - before);
        std::thread::sleep(Duration::from_millis(10));
    }
    agent.connect(listener.local_addr()).wait().unwrap();
}
