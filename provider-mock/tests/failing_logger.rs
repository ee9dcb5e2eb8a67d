//! A logger that panics, as one that prints to a closed pipe does.

use std::sync::atomic::{AtomicUsize, Ordering};

use dat_core::{Access, Event};

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "faults/rig.rs"]
mod rig;

static CALLS: AtomicUsize = AtomicUsize::new(0);

struct Failing;

impl log::Log for Failing {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        panic!("the logger has failed");
    }

    fn log(&self, _: &log::Record<'_>) {
        CALLS.fetch_add(1, Ordering::SeqCst);
        panic!("the logger has failed");
    }

    fn flush(&self) {}
}

#[test]
fn work_that_logs_in_the_data_path_completes_with_its_bytes() {
    log::set_logger(&Failing).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    assert!(!log::log_enabled!(log::Level::Error));
    // Nor does a library beneath a provider's thread log unshielded.
    dat_core::provider::Poller::new().unwrap();
    let (_fabric, client, server) = rig::unconnected();
    // Serving a read past this limit logs a warning, under the queue pair's lock.
    server.reconfigure(|config| config.shape.max_reads_in = 0);
    client.connect(&server);
    let memory = server.zone.expose(8, Access::REMOTE_READ).unwrap();
    memory.store(0, 77).unwrap();
    let before = CALLS.load(Ordering::SeqCst);
    for _ in 0..2 {
        client.endpoint.post_read(client.zone.buffer(8).unwrap(), memory.remote(), 0).unwrap();
        let Event::Completion(done) = client.next() else { panic!("expected a completion") };
        assert_eq!((done.result, &done.buffers[0][..]), (Ok(()), &77u64.to_ne_bytes()[..]));
    }
    assert!(CALLS.load(Ordering::SeqCst) > before);
}
