//! Programs that fork while the library's threads are at work.

#![cfg(target_os = "linux")]

use std::io::{PipeWriter, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use udapl::Error;
use udapl::bulk::{Agent, ErrorKind, Options};

/// A child that has not ended by then has hung.
const HUNG_SECONDS: u32 = 30;

struct Child(libc::pid_t);

impl Child {
    fn fork(work: impl FnOnce()) -> Self {
        // SAFETY: the child does `work` and exits, and glibc keeps its allocator usable after a fork.
        unsafe {
            let id = libc::fork();
            if id == 0 {
                libc::alarm(HUNG_SECONDS);
                libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
            }
            assert!(id > 0, "{}", std::io::Error::last_os_error());
            Self(id)
        }
    }

    fn status(self) -> i32 {
        let mut status = 0;
        // SAFETY: `status` is writable.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        status
    }
}

fn agent() -> Agent {
    Agent::new(Options::default()).unwrap()
}

/// Several threads sleep in waits for a moment.
fn wait_on_many_threads() {
    let adapter = udapl::open("mock").unwrap();
    thread::scope(|scope| {
        for _ in 0..24 {
            let queue = adapter.create_queue(4).unwrap();
            scope.spawn(move || assert!(matches!(queue.wait(Some(Duration::from_millis(2))), Err(Error::TimedOut))));
        }
    });
}

fn a_child_makes_an_agent_whatever_its_parents_threads_were_doing() {
    let listener = agent().listen("127.0.0.1:0").wait().unwrap();
    for _ in 0..12 {
        // The earlier children's connects keep the parent's threads starting, listing devices and ending.
        let connect = || drop(agent().connect(listener.local_addr()).wait().unwrap());
        let children: Vec<_> = (0..16).map(|_| Child::fork(connect)).collect();
        assert_eq!(Vec::from_iter(children.into_iter().map(Child::status)), [0; 16]);
    }
}

fn a_childs_threads_sleep_and_wake_whenever_its_parents_did() {
    let (adapter, started) = (udapl::open("mock").unwrap(), std::sync::Barrier::new(5));
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let queue = adapter.create_queue(4).unwrap();
                started.wait();
                while !is_over.load(Ordering::Relaxed) {
                    assert!(matches!(queue.wait(Some(Duration::from_micros(300))), Err(Error::TimedOut)));
                }
            });
        }
        started.wait();
        let failure = (0..100).map(|_| Child::fork(wait_on_many_threads).status()).find(|status| *status != 0);
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(failure, None);
    });
}

fn tell(pipe: &mut PipeWriter, number: u16) {
    pipe.write_all(&number.to_ne_bytes()).unwrap();
}

fn a_child_hides_neither_its_parents_death_nor_its_ports() {
    let ((mut news, mut to_test), (mut ending, keeps_alive)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    let mut keeps_alive = Some(keeps_alive);
    let parent = Child::fork(|| {
        drop(keeps_alive.take());
        let listener = agent().listen("127.0.0.1:0").wait().unwrap();
        let named = udapl::open("shm").unwrap();
        let queue = named.create_queue(4).unwrap();
        let _named = named.listen(u64::from(listener.local_addr().port()), &queue).unwrap();
        tell(&mut to_test, listener.local_addr().port());
        let _peer = listener.accept().wait().unwrap();
        let _idle = Child::fork(|| {
            tell(&mut to_test, 0);
            ending.read_to_end(&mut Vec::new()).unwrap();
        });
        loop {
            thread::park();
        }
    });
    drop(to_test);
    let mut hear = || {
        let mut bytes = [0; 2];
        news.read_exact(&mut bytes).map(|()| u16::from_ne_bytes(bytes)).unwrap()
    };
    let port = hear();
    let peer = agent().connect(format!("127.0.0.1:{port}")).wait().unwrap();
    hear();
    // SAFETY: the call has no preconditions, and the id is still the child's, since it has not been waited for.
    unsafe { libc::kill(parent.0, libc::SIGKILL) };
    assert_eq!(parent.status(), libc::SIGKILL);

    std::net::TcpListener::bind(("127.0.0.1", port)).expect("the TCP port is free");
    let named = udapl::open("shm").unwrap();
    named.listen(u64::from(port), &named.create_queue(4).unwrap()).expect("the shm qualifier is free");
    assert_eq!(peer.notification().wait().unwrap_err().kind(), ErrorKind::PeerLost);
}

/// They take turns, since a child also inherits the locks and the pipes of the test's own threads.
#[test]
fn forked_children_and_their_parents_keep_out_of_each_others_way() {
    a_child_hides_neither_its_parents_death_nor_its_ports();
    a_childs_threads_sleep_and_wake_whenever_its_parents_did();
    a_child_makes_an_agent_whatever_its_parents_threads_were_doing();
}
