//! `udapl conform`.

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use udapl_conformance::Subject;

#[derive(clap::Args)]
pub struct Options {
    /// The adapter to test
    adapter: String,
    /// A filter on the cases' names, and the options of a Rust test program, such as --list and --skip
    #[arg(value_name = "KIT_ARGUMENT", trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(options: Options) -> Result<ExitCode> {
    // An adapter that does not open would fail every case with the same words.
    drop(udapl::open(&options.adapter)?);
    let status = udapl_conformance::run_with([Subject::from(options.adapter.as_str())], options.arguments);
    Ok(if status == ExitCode::SUCCESS { status } else { ExitCode::FAILURE })
}
