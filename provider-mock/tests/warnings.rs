//! What works in software, and would fail on a card, is logged.

use dat_core::{Access, Event};
use locks::Mutex;

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "faults/rig.rs"]
mod rig;

static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn reads_past_max_reads_in_succeed_with_one_warning() {
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    for (max_reads_in, warnings) in [(4, 0), (0, 1)] {
        let (_fabric, client, server) = rig::unconnected();
        server.reconfigure(|config| config.shape.max_reads_in = max_reads_in);
        client.connect(&server);
        let memory = server.zone.expose(8, Access::REMOTE_READ).unwrap();
        (0..4).for_each(|_| client.endpoint.post_read(client.zone.buffer(8).unwrap(), memory.remote(), 0).unwrap());
        (0..4).for_each(|_| assert!(matches!(client.next(), Event::Completion(done) if done.result.is_ok())));
        assert_eq!(WARNINGS.0.lock().iter().filter(|line| line.contains("max_reads_in")).count(), warnings);
    }
}
