//! What the kernel shows of a peer's process.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use locks::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

/// What a process's threads are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// Each was seen stopped by a signal or a debugger, or dead, and so outside any system call.
    Stopped,
    /// None is running, but some are asleep or frozen; or they cannot be seen.
    Unknown,
    /// One is running, or will be without anyone's help.
    Running,
}

pub struct Process {
    /// Its id, if /proc shows it under that.
    visible_as: Option<libc::pid_t>,
    /// Shows its exit even when a child that skipped the fork handlers keeps its sockets open.
    pidfd: Option<OwnedFd>,
    /// When that was last looked at, and what it showed.
    exited: Mutex<Option<(Instant, bool)>>,
}

/// What this process passes to its peers. Unlike its id, it means the same in every PID namespace.
pub fn own_pidfd() -> Option<OwnedFd> {
    pidfd_open(getpid(), PidfdFlags::empty()).ok()
}

/// The id that /proc gives the process of a pidfd.
pub fn id_of(pidfd: &OwnedFd) -> Option<libc::pid_t> {
    let fields = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    fields.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
}

/// Whether /proc numbers processes as this one does. If it belongs to an outer namespace, it lists an id for each level.
fn proc_is_ours() -> bool {
    let ids =
        |status: String| status.lines().find_map(|line| Some(line.strip_prefix("NSpid:")?.split_whitespace().count()));
    std::fs::read("/proc/self/status")
        .is_ok_and(|status| ids(String::from_utf8_lossy(&status).into()).is_none_or(|ids| ids == 1))
}

fn thread_activity(path: &str) -> Activity {
    // The state follows the thread's name, which is in parentheses and may hold any.
    let state = |stat: Vec<u8>| stat.get(stat.iter().rposition(|byte| *byte == b')')? + 2).copied();
    match std::fs::read(path).ok().and_then(state) {
        Some(b'T' | b't' | b'Z' | b'X') => Activity::Stopped,
        Some(b'R' | b'D') => Activity::Running,
        _ => Activity::Unknown,
    }
}

impl Process {
    /// `id` has been shown to be the process's. If it later passes to another, this one has ended and copies no more.
    pub fn new(id: Option<libc::pid_t>, pidfd: Option<OwnedFd>) -> Self {
        let is_visible = |id: &libc::pid_t| proc_is_ours() && rustix::fs::stat(format!("/proc/{id}/stat")).is_ok();
        Self { visible_as: id.filter(is_visible), pidfd, exited: Mutex::new(None) }
    }

    /// Whether [`activity`](Self::activity) can tell that it is stopped.
    pub fn is_visible(&self) -> bool {
        self.visible_as.is_some()
    }

    /// Whether it has ended. All the links that ask at the same `now` share one system call.
    pub fn has_exited(&self, now: Instant) -> bool {
        let mut exited = self.exited.lock();
        let known = exited.filter(|(at, _)| *at == now).map(|(_, answer)| answer);
        let answer = known.unwrap_or_else(|| {
            self.pidfd.as_ref().is_some_and(|pidfd| {
                poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
            })
        });
        *exited = Some((now, answer));
        answer
    }

    pub fn activity(&self) -> Activity {
        let Some(id) = self.visible_as else { return Activity::Unknown };
        let threads = format!("/proc/{id}/task");
        // The standard library would list them through the C library, which calls the program's `malloc`.
        let listing = rustix::fs::open(&threads, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(Dir::new);
        let Ok(listing) = listing else { return Activity::Unknown };
        let activities = listing.map(|entry| match entry.as_ref().map(|entry| entry.file_name().to_str()) {
            Ok(Ok("." | "..")) => None,
            Ok(Ok(thread)) => Some(thread_activity(&format!("{threads}/{thread}/stat"))),
            _ => Some(Activity::Unknown),
        });
        activities.flatten().max().unwrap_or(Activity::Unknown)
    }
}
