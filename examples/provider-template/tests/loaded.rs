//! Runs the conformance kit on the provider as a shared library, named in a dat.conf line.

use udapl::AdapterOptions;
use udapl::conf::DatConf;
use udapl_conformance::Subject;

fn main() -> std::process::ExitCode {
    // Cargo builds the library beside this test.
    let library = std::env::current_exe().expect("this test's path").with_file_name("libudapl_provider_template.so");
    let line = format!(r#"vendor0 u2.0 nonthreadsafe default "{}" template.0.1 "" """#, library.display());
    let conf = DatConf::parse("dat.conf", line.as_bytes());
    udapl_conformance::run(Subject::new("vendor0", move |options: &AdapterOptions| conf.open("vendor0", options)))
}
