//! Stopping and resuming the other side's process.

use super::{Rig, eventually};
use crate::harness::is_between_hosts;
use crate::os;
use crate::outcome::{Outcome, Stop};

pub(crate) struct OtherProcess(u32);

/// Resumes it when dropped.
pub(crate) struct Stopped(u32);

impl Rig {
    /// Both sides call it.
    #[track_caller]
    pub fn other_process(&self) -> Outcome<OtherProcess> {
        if is_between_hosts() {
            return Err(Stop::skipped("a process on another host cannot be stopped"));
        }
        self.tell(std::process::id());
        self.hear().map(OtherProcess)
    }
}

impl OtherProcess {
    /// Returns once all its threads have stopped.
    #[track_caller]
    pub fn stop(&self) -> Outcome<Stopped> {
        os::stop(self.0)?;
        let stopped = Stopped(self.0);
        eventually("the other side to stop", || Ok(os::has_stopped(self.0)?))?;
        Ok(stopped)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // It fails only if the process has gone, which the case finds out by itself.
        let _ = os::resume(self.0);
    }
}
