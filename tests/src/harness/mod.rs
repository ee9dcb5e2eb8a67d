//! The processes of a run.
//!
//! The supervisor prints results and keeps the time limit. It starts the active worker, which starts the passive one.
//! Both serve case after case, and are replaced only after a failure.

pub(crate) mod journal;
mod line;
mod remote;
mod supervisor;
mod worker;

use std::io;
use std::process::{Child, Command, ExitCode};
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use line::{Line, Message, Verdict};
pub(crate) use remote::is_between_hosts;
pub(crate) use supervisor::supervise;

use crate::{Subject, os};

/// `ROLE:SUBJECT_NUMBER` in a worker, whose standard input then brings its line to whoever started it.
const ROLE: &str = "UDAPL_KIT_ROLE";

/// How long to wait for something that must happen.
pub(crate) fn time_limit() -> Duration {
    static SECONDS: LazyLock<u64> =
        LazyLock::new(|| udapl::provider::env_number("UDAPL_KIT_PATIENCE", 1..=3600).unwrap_or(30));
    Duration::from_secs(*SECONDS)
}

/// Does a worker's job if this process is one, and otherwise `job`.
pub(crate) fn work_or(subjects: &[Subject], job: impl FnOnce() -> io::Result<ExitCode>) -> ExitCode {
    let result = match std::env::var(ROLE) {
        Ok(role) => work(&role, subjects).map(|()| ExitCode::SUCCESS),
        Err(_) => job(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("the conformance kit cannot run: {error}");
        ExitCode::FAILURE
    })
}

fn work(role: &str, subjects: &[Subject]) -> io::Result<()> {
    let unknown = || io::Error::other(format!("{ROLE}={role} names no worker; unset it"));
    let (side, number) = role.split_once(':').ok_or_else(unknown)?;
    let subject = number.parse().ok().and_then(|number: usize| subjects.get(number)).ok_or_else(unknown)?;
    // A worker that hangs must not outlive a supervisor that is interrupted.
    os::end_with_parent()?;
    journal::start();
    if let Some(outcome) = crate::schedule::work(side, subject) {
        return outcome.map_err(|stop| io::Error::other(stop.to_string()));
    }
    let line = Line::new(os::input_socket()?)?;
    match side {
        "active" => worker::lead(subject, number, &line)?,
        "passive" => worker::follow(subject, &line),
        "aborts" => crate::schedule::aborts::work(subject, line).map_err(|stop| io::Error::other(stop.to_string()))?,
        "victim" => crate::soak::be_victim(subject, &line),
        _ => return Err(unknown()),
    }
    // The program must not go on to whatever follows its call to the kit.
    std::process::exit(0)
}

/// A worker process, which is killed when dropped.
pub(crate) struct Worker(Child);

impl Worker {
    pub fn start(role: &str, environment: &[(String, String)], input: impl Into<os::Input>) -> io::Result<Self> {
        let runner = std::env::var("UDAPL_KIT_RUNNER").unwrap_or_default();
        let mut words = runner.split_whitespace();
        let mut command = Command::new(words.next().map_or_else(os::own_program, |runner| Ok(runner.into()))?);
        if !runner.trim().is_empty() {
            command.args(words).arg(std::env::current_exe()?);
        }
        command.args(std::env::args_os().skip(1)).envs(environment.iter().cloned()).env(ROLE, role);
        os::spawn_worker(command.stdout(io::stderr()), input.into()).map(Self)
    }

    #[cfg(target_os = "linux")]
    pub fn pid(&self) -> rustix::process::Pid {
        rustix::process::Pid::from_child(&self.0)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }

    /// Says how a worker whose line has closed ended.
    pub fn fate(&mut self) -> String {
        self.0.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail only if it has been reaped already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
