//! Closed sockets whose peers never close. It lowers the descriptor limit, and so has a process to itself.
#![cfg(target_os = "linux")]

#[allow(dead_code)]
#[path = "sockets/rig.rs"]
mod rig;

use std::time::{Duration, Instant};

use rig::{CLOSE, Rig, TIME_LIMIT};

const LIMIT: usize = 512;
const PEERS: usize = 200;

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn peers_that_never_close_hold_an_eighth_of_the_descriptors_and_still_get_their_close_frame() {
    let limit = libc::rlimit { rlim_cur: LIMIT as _, rlim_max: LIMIT as _ };
    // SAFETY: the call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let rig = Rig::new();
    let before = descriptors();
    let mut peers: Vec<_> = (0..PEERS).map(|_| rig.connect_raw().1).collect();
    let start = Instant::now();
    while descriptors() > before + PEERS + LIMIT / 8 {
        assert!(start.elapsed() < TIME_LIMIT, "{} closed sockets are still held", descriptors() - before - PEERS);
        std::thread::sleep(Duration::from_millis(10));
    }
    peers.iter_mut().for_each(|peer| assert_eq!(peer.read(12)[0], CLOSE));
    rig.check_carries(&rig.connect(&rig));
}
