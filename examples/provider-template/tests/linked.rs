//! Runs the conformance kit on the provider, linked into this program.

// A crate that nothing names is not linked, and so registers nothing.
use udapl_provider_template as _;

fn main() -> std::process::ExitCode {
    udapl_conformance::run("template")
}
