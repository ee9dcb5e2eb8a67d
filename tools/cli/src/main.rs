//! The `udapl` command.

mod adapters;
mod conform;
mod doctor;
mod info;
mod perf;
mod size;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgAction, CommandFactory, Parser, Subcommand};
use log::LevelFilter;

#[cfg(windows)]
const ADAPTERS: &str =
    r"Adapters are named in %DAT_OVERRIDE%, else C:\DAT\dat.conf. These names need no file: mock, tcp and tcp:ADDRESS.";
#[cfg(not(windows))]
const ADAPTERS: &str = "\
Adapters are named in $DAT_OVERRIDE, else /etc/dat.conf, else /etc/rdma/dat.conf. These names need no file: shm, mock, \
tcp, tcp:INTERFACE, cma:INTERFACE, openib:DEVICE:PORT and ucm:DEVICE:PORT.";
const EXIT_STATUS: &str =
    "The exit status is 0 if all went well, 1 if something failed, and 2 for a wrong command line.";

/// List, check and measure DAT (uDAPL) adapters
#[derive(Parser)]
#[command(name = "udapl", version, after_help = format!("{ADAPTERS}\n\n{EXIT_STATUS}"))]
struct Cli {
    /// Print the library's warnings; twice, its whole log
    #[arg(short, long, global = true, action = ArgAction::Count)]
    verbose: u8,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List each adapter with its limits, or with the reason that it does not open
    Info(info::Options),
    /// Check this host, each adapter or the paths to a listener, and give the fix for each problem
    Doctor(doctor::Options),
    /// Measure latency, message rate and bandwidth, and verify the data
    Perf(Box<perf::Options>),
    /// Run the conformance kit on an adapter
    Conform(conform::Options),
    /// Print the completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    // Only the log says that a peer was refused.
    let admits_peers = matches!(&cli.command, Command::Perf(options) if options.listen && options.batch.is_some());
    if (cli.verbose > 0 || admits_peers) && log::set_logger(&StderrLog).is_ok() {
        log::set_max_level(if cli.verbose <= 1 { LevelFilter::Warn } else { LevelFilter::Trace });
    }
    run(cli.command).unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, needs no complaint.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("udapl: {error}");
        }
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Info(options) => return info::run(&options),
        Command::Doctor(options) => return doctor::run(&options),
        Command::Conform(options) => return conform::run(options),
        Command::Perf(options) => perf::run(&options)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "udapl", &mut script);
            io::stdout().write_all(&script)?;
        }
        Command::ManPages { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
    }
    Ok(ExitCode::SUCCESS)
}

struct StderrLog;

impl log::Log for StderrLog {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        // There is nowhere left to report a failure.
        let _ = writeln!(io::stderr(), "udapl: {}: {}", record.level().as_str().to_lowercase(), record.args());
    }

    fn flush(&self) {}
}
