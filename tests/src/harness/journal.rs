//! The library's latest log lines, which a failure shows because they give the cause of each connection event.

use std::collections::VecDeque;

use locks::Mutex;

const KEPT: usize = 8;

struct Journal(Mutex<VecDeque<String>>);

static JOURNAL: Journal = Journal(Mutex::new(VecDeque::new()));

impl log::Log for Journal {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = format!("\n    log: {}", record.args());
        let mut lines = self.0.lock();
        if lines.len() == KEPT {
            lines.pop_front();
        }
        lines.push_back(line);
    }

    fn flush(&self) {}
}

/// Does nothing in a program that has a logger of its own.
pub(super) fn start() {
    if log::set_logger(&JOURNAL).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
    }
}

struct Printer;

impl log::Log for Printer {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

/// For a process that runs no case. It too does nothing in a program that has a logger.
pub(super) fn print_warnings() {
    if log::set_logger(&Printer).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

pub(crate) fn take() -> String {
    JOURNAL.0.lock().drain(..).collect()
}
