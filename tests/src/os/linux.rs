//! Linux.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, set_capabilities, unshare_unsafe};
use socket2::{SockAddr, SockRef, Socket, Type};
use udapl::Notifier;

use super::{Holdings, Limit};
use crate::outcome::{Outcome, Stop};

/// Keeps a send to a closed socket from raising a signal.
pub const QUIET_SEND: libc::c_int = libc::MSG_NOSIGNAL;

pub fn socket_pair() -> io::Result<(Socket, Socket)> {
    UnixStream::pair().map(|(near, far)| (near.into(), far.into()))
}

/// What a worker can be given.
pub type Input = OwnedFd;

pub fn spawn_worker(command: &mut Command, input: Input) -> io::Result<Child> {
    command.stdin(input).spawn()
}

/// The socket that this worker was given.
pub fn input_socket() -> io::Result<Socket> {
    io::stdin().as_fd().try_clone_to_owned().map(Socket::from)
}

/// Unlike the program's path, this still names the same file after a rebuild.
pub fn own_program() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

pub fn end_with_parent() -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

fn signal(process: u32, signal: Signal) -> io::Result<()> {
    let id = Pid::from_raw(process as _).ok_or_else(|| io::Error::other("0 is no process's id"))?;
    Ok(kill_process(id, signal)?)
}

pub fn kill(process: u32) -> io::Result<()> {
    signal(process, Signal::KILL)
}

/// Whether the sockets of a killed process can stay open.
pub fn may_keep_killed_sockets() -> bool {
    false
}

pub fn stop(process: u32) -> io::Result<()> {
    signal(process, Signal::STOP)
}

pub fn resume(process: u32) -> io::Result<()> {
    signal(process, Signal::CONT)
}

/// Whether all its threads have stopped.
pub fn has_stopped(process: u32) -> io::Result<bool> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))?.flatten();
    let mut statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
    Ok(statuses.all(|status| status.contains("State:\tT")))
}

pub fn holdings() -> Outcome<Holdings> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let is_shared = |line: &&str| line.split(' ').nth(1).is_some_and(|rights| rights.ends_with('s'));
    Ok(Holdings {
        descriptors: fs::read_dir("/proc/self/fd")?.count(),
        threads: fs::read_dir("/proc/self/task")?.count(),
        shared_mappings: maps.lines().filter(is_shared).count(),
    })
}

/// A size from the process's status, in bytes.
fn memory_size(field: &str) -> Outcome<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find(|line| line.starts_with(field)).unwrap_or_default();
    Ok(line.split_whitespace().nth(1).unwrap_or_default().parse::<u64>()? * 1024)
}

pub fn resident_bytes() -> Outcome<u64> {
    memory_size("VmRSS")
}

pub fn mapped_bytes() -> Outcome<u64> {
    memory_size("VmSize")
}

/// The bytes that the allocator has handed out and not had back.
#[cfg(target_env = "gnu")]
pub fn heap_in_use() -> Outcome<u64> {
    // SAFETY: the call has no arguments.
    let heap = unsafe { libc::mallinfo2() };
    Ok((heap.uordblks + heap.hblkhd) as u64)
}

/// Other C libraries give no such figure, but return free pages to the system.
#[cfg(not(target_env = "gnu"))]
pub fn heap_in_use() -> Outcome<u64> {
    memory_size("RssAnon")
}

pub fn processor_time() -> Outcome<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    check_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// A limit that is lowered until this is dropped.
pub struct Lowered(Resource, Rlimit);

pub fn lower(limit: Limit, to: u64) -> Outcome<Lowered> {
    let resource = match limit {
        Limit::Descriptors => Resource::Nofile,
        Limit::AddressSpace => Resource::As,
        Limit::LockedMemory => Resource::Memlock,
    };
    let lowered = Lowered(resource, getrlimit(resource));
    setrlimit(resource, Rlimit { current: Some(to), ..lowered.1 })?;
    // An emulator needs the address space for itself, and only says that it has lowered that limit.
    let has_changed = getrlimit(resource).current == Some(to);
    if has_changed { Ok(lowered) } else { Err(Stop::skipped("this system ignores the limit")) }
}

impl Drop for Lowered {
    fn drop(&mut self) {
        // The hard limit has not changed, so this cannot fail.
        let _ = setrlimit(self.0, self.1);
    }
}

/// Gives up, on this thread, the capability that overrides the locked-memory limit.
pub fn obey_locked_memory_limit() -> Outcome {
    let mut held = capabilities(None)?;
    held.effective.remove(CapabilitySet::IPC_LOCK);
    Ok(set_capabilities(None, held)?)
}

/// Has `process_vm_readv` and `process_vm_writev` fail on this thread, as a sandbox's filter does.
pub fn refuse_copy_calls() -> Outcome {
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let skip_if = |call: libc::c_long, steps| step(libc::BPF_JMP | libc::BPF_JEQ, steps, call as u32);
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        skip_if(libc::SYS_process_vm_readv, 2),
        skip_if(libc::SYS_process_vm_writev, 1),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the kernel only reads the program, which lives until the call returns.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(Stop::skipped(format!("no system call can be filtered here: {}", io::Error::last_os_error()))),
    }
}

/// Returns once a forked child has done `work`, or has died of it.
///
/// # Safety
///
/// `work` needs no lock that another thread may hold.
pub unsafe fn in_forked_child(work: impl FnOnce()) -> Outcome {
    // SAFETY: the child does only `work`, and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        work();
        // SAFETY: the call has no preconditions.
        unsafe { libc::_exit(0) };
    }
    // SAFETY: the status may be null.
    let has_ended = child > 0 && unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) } == child;
    check!(has_ended, "{}", io::Error::last_os_error());
    Ok(())
}

/// Moves the calling thread, and all that it starts from now on, to a network with nothing in it. Returns the thread's id.
pub fn enter_network_namespace() -> Outcome<i32> {
    // SAFETY: only the network is unshared, so every descriptor stays valid on every thread.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
        .map_err(|error| Stop::skipped(format!("this user cannot make a network namespace: {error}")))?;
    Ok(rustix::thread::gettid().as_raw_pid())
}

pub fn listening_sockets() -> Outcome<Vec<(SockAddr, Type)>> {
    let describe = |number: RawFd| {
        // SAFETY: the descriptor is only queried, so if it has been closed since it was listed, the queries just fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let socket = SockRef::from(&descriptor);
        socket.is_listener().ok()?.then_some((socket.local_addr().ok()?, socket.r#type().ok()?))
    };
    let numbers = fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Ok(numbers.filter_map(describe).collect())
}

/// A notifier's descriptor.
pub struct Descriptor<'a>(BorrowedFd<'a>);

pub fn descriptor_of(notifier: &Notifier) -> Outcome<udapl::Result<Descriptor<'_>>> {
    Ok(notifier.descriptor().map(Descriptor))
}

impl Descriptor<'_> {
    pub fn is_readable_within(&self, time: Duration) -> Outcome<bool> {
        let timeout = Timespec::try_from(time)?;
        Ok(rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timeout)))? == 1)
    }
}

/// An empty file that has no name. With a `disk_size` it lies on a file system of its own, which is mounted nowhere.
pub fn file_in_memory(disk_size: Option<usize>) -> Outcome<fs::File> {
    use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

    use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, openat};

    const SET_STRING: libc::c_long = 1;
    const CREATE: libc::c_long = 6;
    const CLOSE_ON_EXEC: libc::c_long = 1;
    let Some(disk_size) = disk_size else {
        return Ok(memfd_create("udapl-kit", MemfdFlags::CLOEXEC).map_err(io::Error::from)?.into());
    };
    let size = format!("{disk_size}\0");
    let checked = |result: libc::c_long| match result {
        0.. => Ok(result as i32),
        _ => Err(Stop::skipped(format!("cannot make a file system: {}", io::Error::last_os_error()))),
    };
    // SAFETY: each pointer is to a string, or is null where the command takes none. Two of the calls give new descriptors.
    let disk = unsafe {
        let setup = OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_fsopen, c"tmpfs".as_ptr(), CLOSE_ON_EXEC))?);
        let (setup, none) = (setup.as_raw_fd(), std::ptr::null::<u8>());
        checked(libc::syscall(libc::SYS_fsconfig, setup, SET_STRING, c"size".as_ptr(), size.as_ptr(), 0))?;
        checked(libc::syscall(libc::SYS_fsconfig, setup, CREATE, none, none, 0))?;
        OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_fsmount, setup, CLOSE_ON_EXEC, 0))?)
    };
    let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC;
    Ok(openat(disk, "file", flags, Mode::RUSR | Mode::WUSR).map_err(io::Error::from)?.into())
}
