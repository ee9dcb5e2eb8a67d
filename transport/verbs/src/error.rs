//! Turns the failures of verbs into errors that name their cause.

use std::ffi::{OsStr, c_int};
use std::io;
use std::path::Path;
use std::ptr::NonNull;

use dat_core::{Error, OpenError, Result};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

const NODES: &str = "/dev/infiniband";

/// The result of a verb that returns an `errno`, its negative as some drivers do, or -1 with one set.
pub(crate) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// Runs a verb that returns a new object, which locks about `locked` bytes of memory.
pub(crate) fn created<T>(call: &'static str, locked: usize, create: impl FnOnce() -> *mut T) -> Result<NonNull<T>> {
    // Some drivers refuse an argument without setting `errno`.
    // SAFETY: the pointer leads to this thread's own `errno`.
    unsafe { *libc::__errno_location() = libc::EINVAL };
    NonNull::new(create()).ok_or_else(|| allocation_failed(call, locked, io::Error::last_os_error()))
}

pub(crate) fn allocation_failed(call: &'static str, locked: usize, cause: io::Error) -> Error {
    if locked > 0
        && matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))
        && let Some(limit) = getrlimit(Resource::Memlock).current
        && !may_lock_without_limit()
    {
        // Memory is locked in whole pages, and a range can straddle one more.
        // SAFETY: the call has no precondition.
        let pages = (locked as u64).saturating_add(2 * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64);
        if pinned_bytes().is_none_or(|pinned| pinned.saturating_add(pages) > limit) {
            return Error::LockedMemory { limit, requested: locked as u64 };
        }
    }
    Error::os(call, cause)
}

/// The capability counts only in the first user namespace, which maps every user.
fn may_lock_without_limit() -> bool {
    capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK))
        && std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Fails if the process is at or near its limit on descriptors. The RDMA libraries then report devices, and even
/// themselves, as missing.
pub fn check_descriptors() -> Result<()> {
    let open = || std::fs::File::open("/").map_err(|cause| Error::os("opening an RDMA device", cause));
    match [open(), open(), open()].into_iter().find_map(Result::err) {
        Some(error @ Error::Exhausted { .. }) => Err(error),
        _ => Ok(()),
    }
}

pub(crate) fn denied_node(name: &OsStr) -> Option<OpenError> {
    let path = Path::new(NODES).join(name);
    let denied = accessat(CWD, &path, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS)
        .is_err_and(|cause| io::Error::from(cause).kind() == io::ErrorKind::PermissionDenied);
    denied.then(|| OpenError::NoPermission { path: path.display().to_string() })
}

/// The error for the first device node that this user may not open, among those whose names start with `prefix`.
pub fn denied_device_node(prefix: &str) -> Option<OpenError> {
    let names = Path::new(NODES).read_dir().ok()?.flatten().map(|entry| entry.file_name());
    names.filter(|name| name.to_string_lossy().starts_with(prefix)).find_map(|name| denied_node(&name))
}
