//! The conformance kit: one set of cases that every DAT provider must pass.
//!
//! Give a test target `harness = false`, and make this its `main`:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     udapl_conformance::run("shm")
//! }
//! ```
//!
//! Each case states one promise, and a failure quotes the rules behind it. The two sides of a connection are two
//! processes if the provider declares [`CROSS_PROCESS`](udapl::Abilities::CROSS_PROCESS), and otherwise two threads
//! with an adapter each. A case is skipped, with the reason, only if the provider does not declare an ability or the
//! host cannot make a fault.
//!
//! Cases run in worker processes, so a crash or a hang fails one case only. The workers are this program, started again
//! with the same arguments: whatever it does before it calls the kit, they do too.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `UDAPL_KIT_PATIENCE` | Seconds to wait for something that must happen (30). A whole case gets four times that |
//! | `UDAPL_KIT_RUNNER` | A command, such as an emulator, to start the workers with |
//! | `UDAPL_KIT_SERVE` | `ADDRESS:PORT`: run no case, but be the passive side for one run on another host |
//! | `UDAPL_KIT_PEER` | `ADDRESS:PORT` of such a passive side |
//! | `UDAPL_KIT_INSECURE` | If 1 on both of those sides, they need no `UDAPL_SECRET` |
//! | `UDAPL_KIT_INTERFACE` | The adapter's network interface, which the kit may then cut and take down |
//! | `UDAPL_KIT_SOFT_ROCE` | The adapter's Soft-RoCE device on that interface, which the kit may delete and add again |
//!
//! Set the last two only on a machine that is made for testing.

#[macro_use]
mod outcome;
#[macro_use]
mod case;

mod cases;
mod harness;
#[cfg(doctest)]
mod misuse;
mod os;
mod rig;
mod rules;
mod schedule;
mod soak;
mod subject;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

pub use schedule::Schedules;
pub use subject::Subject;

/// Runs the kit on an adapter's name or a [`Subject`], with the program's arguments as options.
///
/// The options are those of Rust's test harness: a filter, `--skip`, `--exact`, `--list` and so on.
#[must_use]
pub fn run(subject: impl Into<Subject>) -> ExitCode {
    run_with([subject], std::env::args_os().skip(1))
}

/// Like [`run`], for several subjects and with the options given.
#[must_use]
pub fn run_with(
    subjects: impl IntoIterator<Item = impl Into<Subject>>,
    options: impl IntoIterator<Item = impl Into<OsString>>,
) -> ExitCode {
    let subjects: Vec<_> = subjects.into_iter().map(Into::into).collect();
    harness::work_or(&subjects, || harness::supervise(&subjects, options.into_iter().map(Into::into).collect()))
}

/// Connects, transfers and kills peer processes from many threads for `duration`.
///
/// It fails on a wrong byte, a lost or repeated completion, a connection to a live peer that ends, or descriptors,
/// threads or memory that are not back where they began. The subject's variables are set in the peers only.
#[must_use]
pub fn soak(subject: impl Into<Subject>, duration: Duration) -> ExitCode {
    run_alone("soak", &subject.into(), |subject| soak::survive(subject, duration))
}

/// Runs seeded random schedules, in which two processes post every kind of work, poll, wait, go quiet, revoke and
/// disconnect, and are stopped, resumed and killed.
///
/// It fails on a completion that is lost, repeated or out of order, a wrong byte, an access after a revocation, or a
/// hang. A failure prints its seed and its schedule. It needs Linux.
#[must_use]
pub fn schedules(subject: impl Into<Subject>, options: &Schedules) -> ExitCode {
    run_alone("schedule test", &subject.into(), |subject| schedule::coordinate(subject, options))
}

/// Runs seeded random schedules of bulk transfers between two processes, from `seed` upwards, until `count` batches have
/// been cancelled, have timed out or have lost their loan. Peers are stopped and rails are cut meanwhile.
///
/// It fails on a byte that changes after an abort, a wrong byte, a lost or repeated notification, or a batch that fails
/// beside the one that was aborted.
#[must_use]
pub fn aborts(subject: impl Into<Subject>, count: u64, seed: u64) -> ExitCode {
    run_alone("abort test", &subject.into(), |subject| schedule::aborts::coordinate(subject, seed, count))
}

/// Connects each of 2 to 256 `processes` to every other, and has all send before they post their receives.
///
/// It fails on a wrong byte or completion, or if they stall. It needs Linux.
#[must_use]
pub fn all_to_all(subject: impl Into<Subject>, processes: usize) -> ExitCode {
    run_alone("all-to-all", &subject.into(), |subject| schedule::all_to_all(subject, processes))
}

/// Runs a test that is not made of cases, and prints its summary.
fn run_alone(name: &str, subject: &Subject, test: impl FnOnce(&Subject) -> outcome::Outcome<String>) -> ExitCode {
    harness::work_or(std::slice::from_ref(subject), || {
        let outcome = test(subject);
        match &outcome {
            Ok(summary) => println!("{name} of {} passed: {summary}", subject.label),
            Err(stop) => println!("{name} of {} FAILED: {stop}", subject.label),
        }
        Ok(outcome.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS))
    })
}
