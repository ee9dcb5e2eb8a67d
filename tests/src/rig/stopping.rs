//! Stopping and resuming the other side's process.

use rustix::process::{Pid, Signal, kill_process};

use super::{Rig, eventually};
use crate::harness::is_between_hosts;
use crate::outcome::{Outcome, Stop};

pub(crate) struct OtherProcess(Pid);

/// Resumes it when dropped.
pub(crate) struct Stopped(Pid);

impl Rig {
    /// Both sides call it.
    #[track_caller]
    pub fn other_process(&self) -> Outcome<OtherProcess> {
        if is_between_hosts() {
            return Err(Stop::skipped("a process on another host cannot be stopped"));
        }
        self.tell(std::process::id());
        match Pid::from_raw(self.hear()?) {
            Some(id) => Ok(OtherProcess(id)),
            None => fail!("the other side has no process id"),
        }
    }
}

impl OtherProcess {
    /// Returns once all its threads have stopped.
    #[track_caller]
    pub fn stop(&self) -> Outcome<Stopped> {
        kill_process(self.0, Signal::STOP)?;
        let stopped = Stopped(self.0);
        eventually("the other side to stop", || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.as_raw_nonzero()))?.flatten();
            let mut statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
            Ok(statuses.all(|status| status.contains("State:\tT")))
        })?;
        Ok(stopped)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // It fails only if the process has gone, which the case finds out by itself.
        let _ = kill_process(self.0, Signal::CONT);
    }
}
