//! Runs the conformance kit on one adapter.

use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    match arguments.next().and_then(|name| name.into_string().ok()).filter(|name| !name.starts_with('-')) {
        Some(adapter) => udapl_conformance::run_with([adapter], arguments),
        None => {
            eprintln!("usage: udapl-conformance ADAPTER [FILTER] [--skip FILTER] [--list] [--include-ignored]");
            ExitCode::from(2)
        }
    }
}
