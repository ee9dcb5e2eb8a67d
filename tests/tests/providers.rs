//! The kit on every provider that needs no device.

use std::process::ExitCode;

use udapl_conformance::Subject;

fn main() -> ExitCode {
    // This is shm as it runs where the kernel refuses copies between processes.
    let through_rings = Subject::from("shm").label("shm-ring").env("UDAPL_SHM_COPY", "ring");
    let on_shm = ["shm".into(), through_rings].into_iter().filter(|_| cfg!(target_os = "linux"));
    let subjects = ["mock".into()].into_iter().chain(on_shm).chain(["tcp".into()]);
    udapl_conformance::run_with(subjects, std::env::args_os().skip(1))
}
