//! `udapl doctor`.

mod finding;
mod gpus;
#[cfg(target_os = "linux")]
mod host;
mod paths;
mod transfers;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use udapl::OpenError;
use udapl::conf::DatConf;

use crate::adapters;
use finding::{Finding, Level};

#[derive(clap::Args)]
pub struct Options {
    /// The adapters that must work, or listeners to try every path to; faults elsewhere on the host are then only notes
    /// [default: every adapter]
    #[arg(value_name = "ADAPTER|HOST:PORT")]
    names: Vec<String>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let everything = options.names.is_empty();
    let mut problems = 0;
    let mut show = |finding: Finding| {
        problems += usize::from(finding.level == Level::Problem);
        writeln!(io::stdout(), "{finding}")
    };

    let loaded = DatConf::load();
    let mut general = match &loaded {
        Ok(conf) => check_conf(conf),
        Err(error) => {
            vec![Finding::problem("dat.conf", error, "make it a readable dat.conf; `udapl info --conf` prints one")]
        }
    };
    #[cfg(target_os = "linux")]
    general.extend(host::check());
    #[cfg(not(target_os = "linux"))]
    general.push(Finding::note("RDMA", "shm and RDMA devices work only on Linux", "none is needed for tcp"));
    general.extend(everything.then(gpus::check).into_iter().flatten());
    for finding in general {
        let aside = !everything && finding.level == Level::Problem;
        show(if aside { Finding { level: Level::Note, ..finding } } else { finding })?;
    }

    let conf = loaded.unwrap_or_default();
    let mut absent = 0;
    for name in adapters::names(&options.names, &conf) {
        if paths::is_listener(&name, &conf) {
            paths::check(&name, &mut show)?;
            continue;
        }
        match udapl::open(&name) {
            Ok(adapter) => show(transfers::check(&adapter))?,
            Err(error) if everything && transfers::is_for_other_hardware(&name, &error, &conf) => absent += 1,
            // Nobody has asked for it, and the provider does not suit the device, as ucm does not suit iWARP.
            Err(error @ OpenError::Unsupported { .. }) if everything && !conf.names().contains(&name.as_str()) => {
                show(Finding { level: Level::Note, ..transfers::failed_open(&name, &error, &conf) })?;
            }
            Err(error) => show(transfers::failed_open(&name, &error, &conf))?,
        }
    }
    if absent > 0 {
        let what = format!("{absent} of the distribution's entries are for hardware that is not here");
        show(Finding::note("dat.conf", what, "none is needed; `udapl info --conf` prints a file for this host"))?;
    }

    let verdict = match problems {
        0 => "All is well.".into(),
        1 => "1 problem.".into(),
        _ => format!("{problems} problems."),
    };
    writeln!(io::stdout(), "\n{verdict}")?;
    Ok(if problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check_conf(conf: &DatConf) -> Vec<Finding> {
    let summary = match conf.path() {
        Some(path) => format!("{}, adapters named: {}", path.display(), conf.names().len()),
        None => "there is none, and the built-in names need none".into(),
    };
    let skipped =
        conf.warnings().iter().map(|warning| Finding::from_error("dat.conf", warning, "correct or remove the line"));
    [Finding::ok("dat.conf", summary)].into_iter().chain(skipped).collect()
}
