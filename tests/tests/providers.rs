//! The kit on every provider that needs no device.

use std::process::ExitCode;

use udapl_conformance::Subject;

fn main() -> ExitCode {
    // This is shm as it runs where the kernel refuses copies between processes.
    let through_rings = Subject::from("shm").label("shm-ring").env("UDAPL_SHM_COPY", "ring");
    udapl_conformance::run_with(["mock".into(), "shm".into(), through_rings, "tcp".into()], std::env::args_os().skip(1))
}
