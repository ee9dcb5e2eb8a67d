//! Runs the conformance kit, or a soak, on one adapter.

use std::process::ExitCode;
use std::time::Duration;

const USAGE: &str = "\
usage: udapl-conformance ADAPTER [FILTER] [--skip FILTER] [--list] [--include-ignored]
       udapl-conformance ADAPTER --soak SECONDS";

fn run() -> Option<ExitCode> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (adapter, options) = arguments.split_first()?;
    let adapter = adapter.to_str().filter(|name| !name.starts_with('-'))?;
    Some(match options {
        [soak, seconds] if soak == "--soak" => {
            let seconds: u32 = seconds.to_str()?.parse().ok()?;
            udapl_conformance::soak(adapter, Duration::from_secs(seconds.into()))
        }
        _ => udapl_conformance::run_with([adapter], options),
    })
}

fn main() -> ExitCode {
    run().unwrap_or_else(|| {
        eprintln!("{USAGE}");
        ExitCode::from(2)
    })
}
