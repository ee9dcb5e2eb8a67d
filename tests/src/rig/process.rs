//! What this process holds, and its limits.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::eventually;
use crate::outcome::Outcome;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Holdings {
    descriptors: usize,
    threads: usize,
    /// Shared memory and device pages.
    shared_mappings: usize,
}

impl Holdings {
    pub fn now() -> Outcome<Self> {
        let maps = fs::read_to_string("/proc/self/maps")?;
        let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|rights| rights.ends_with('s'));
        Ok(Self {
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            threads: fs::read_dir("/proc/self/task")?.count(),
            shared_mappings: maps.lines().filter(is_shared).count(),
        })
    }

    /// An open adapter may keep memory that it has used, for next time.
    pub fn with_any_mappings(self) -> Self {
        Self { shared_mappings: usize::MAX, ..self }
    }

    /// Waits until the process holds no more than this.
    #[track_caller]
    pub fn are_regained(self) -> Outcome {
        self.are_regained_after(|| {})
    }

    /// The same, calling `tidy` before each look.
    #[track_caller]
    pub fn are_regained_after(self, tidy: impl Fn()) -> Outcome {
        let is_regained = |now: &Self| {
            now.descriptors <= self.descriptors
                && now.threads <= self.threads
                && now.shared_mappings <= self.shared_mappings
        };
        let look = || {
            tidy();
            Ok(is_regained(&Self::now()?))
        };
        if eventually("", look).is_err() {
            fail!("the process began with {self:?}, and is left with {:?}", Self::now()?);
        }
        Ok(())
    }
}

/// A size from the process's status, such as `VmRSS`, in bytes.
pub(crate) fn memory_size(field: &str) -> Outcome<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with(field)).unwrap_or_default();
    Ok(line.split_whitespace().nth(1).unwrap_or_default().parse::<u64>()? * 1024)
}

/// The bytes that the allocator has handed out and not had back.
#[cfg(target_env = "gnu")]
pub(crate) fn heap_in_use() -> Outcome<u64> {
    // SAFETY: the call has no arguments.
    let heap = unsafe { libc::mallinfo2() };
    Ok((heap.uordblks + heap.hblkhd) as u64)
}

/// Other C libraries give no such figure, but return free pages to the system.
#[cfg(not(target_env = "gnu"))]
pub(crate) fn heap_in_use() -> Outcome<u64> {
    memory_size("RssAnon")
}

/// A limit that is lowered until this is dropped.
pub(crate) struct Lowered(Resource, Rlimit);

impl Lowered {
    pub fn to(resource: Resource, limit: u64) -> Outcome<Self> {
        let before = getrlimit(resource);
        setrlimit(resource, Rlimit { current: Some(limit), ..before })?;
        Ok(Self(resource, before))
    }
}

impl Drop for Lowered {
    fn drop(&mut self) {
        // The hard limit has not changed, so this cannot fail.
        let _ = setrlimit(self.0, self.1);
    }
}
