//! The log of a C program, which has no way to install one.

use std::io::Write;
use std::sync::Once;

use log::{LevelFilter, Log, Metadata, Record};

/// The bits of `DAPL_DBG_TYPE` for errors and warnings. The others name parts of the original library.
const PROBLEMS: u64 = 0x3;

struct StandardError;

impl Log for StandardError {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let level = record.level().as_str().to_ascii_lowercase();
        // One write keeps the lines of a job's processes apart.
        let line = format!("udapl[{}] {level}: {}\n", std::process::id(), record.args());
        // There is nowhere left to report a failure.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

/// Sends the log to standard error if `DAPL_DBG_TYPE` asks for it. Only the first call does anything.
pub fn start_log() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        if std::env::var_os("DAPL_DBG_TYPE").is_none_or(|text| text.is_empty())
            || log::set_logger(&StandardError).is_err()
        {
            return;
        }
        // Set first, so that a value that is no number is itself reported.
        log::set_max_level(LevelFilter::Warn);
        log::set_max_level(match dat_core::provider::env_number("DAPL_DBG_TYPE", 0..=u64::MAX) {
            Some(0) => LevelFilter::Off,
            Some(1..=PROBLEMS) | None => LevelFilter::Warn,
            Some(_) => LevelFilter::Debug,
        });
    });
}
