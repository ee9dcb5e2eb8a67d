//! Runs the conformance kit, or one of its longer tests, on one adapter.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use udapl_conformance::Schedules;

const USAGE: &str = "\
usage: udapl-conformance ADAPTER [FILTER] [--skip FILTER] [--list] [--include-ignored]
       udapl-conformance ADAPTER --soak SECONDS
       udapl-conformance ADAPTER --schedules COUNT [--seed FIRST] [--repeat TIMES] [--keep-going]
       udapl-conformance ADAPTER --aborts COUNT [--seed FIRST]
       udapl-conformance ADAPTER --all-to-all PROCESSES";

fn parse_schedules(options: &[OsString]) -> Option<Schedules> {
    let mut words = options.iter().map(|word| word.to_str().unwrap_or_default());
    let mut schedules = Schedules::new(words.next()?.parse().ok()?);
    while let Some(option) = words.next() {
        match option {
            "--seed" => schedules.seed = words.next()?.parse().ok()?,
            "--repeat" => schedules.repeat = words.next()?.parse().ok()?,
            "--keep-going" => schedules.keep_going = true,
            _ => return None,
        }
    }
    Some(schedules)
}

fn run() -> Option<ExitCode> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let (adapter, options) = arguments.split_first()?;
    let adapter = adapter.to_str().filter(|name| !name.starts_with('-'))?;
    Some(match options {
        [soak, seconds] if soak == "--soak" => {
            let seconds: u32 = seconds.to_str()?.parse().ok()?;
            udapl_conformance::soak(adapter, Duration::from_secs(seconds.into()))
        }
        [flag, rest @ ..] if flag == "--schedules" => udapl_conformance::schedules(adapter, &parse_schedules(rest)?),
        [flag, rest @ ..] if flag == "--aborts" => {
            let options = parse_schedules(rest).filter(|it| it.repeat == 1 && !it.keep_going)?;
            udapl_conformance::aborts(adapter, options.count, options.seed)
        }
        [flag, processes] if flag == "--all-to-all" => {
            udapl_conformance::all_to_all(adapter, processes.to_str()?.parse().ok()?)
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
