//! Windows.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::windows::io::{AsRawHandle, AsRawSocket, FromRawHandle, FromRawSocket, OwnedHandle};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};
use udapl::Notifier;
use windows_sys::Wdk::System::SystemInformation::{NtQuerySystemInformation, SystemProcessInformation};
use windows_sys::Win32::Foundation::{FILETIME, GetHandleInformation, HANDLE, NTSTATUS, STATUS_INFO_LENGTH_MISMATCH};
use windows_sys::Win32::Networking::WinSock::{
    FROM_PROTOCOL_INFO, INVALID_SOCKET, WSA_FLAG_NO_HANDLE_INHERIT, WSA_FLAG_OVERLAPPED, WSADuplicateSocketW,
    WSAPROTOCOL_INFOW, WSASocketW,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
};
use windows_sys::Win32::System::LibraryLoader::{GetModuleHandleA, GetProcAddress};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetProcessTimes, OpenProcess, PROCESS_SUSPEND_RESUME, PROCESS_TERMINATE, TerminateProcess,
};
use windows_sys::Win32::System::WindowsProgramming::SYSTEM_PROCESS_INFORMATION;

use super::{Holdings, Limit};
use crate::outcome::{Outcome, Stop};

pub const QUIET_SEND: std::ffi::c_int = 0;

// The only calls that stop all of a process's threads at once. No header declares them.
windows_link::link!("ntdll.dll" "system" fn NtSuspendProcess(process: HANDLE) -> NTSTATUS);
windows_link::link!("ntdll.dll" "system" fn NtResumeProcess(process: HANDLE) -> NTSTATUS);

fn succeeded(result: i32) -> io::Result<()> {
    if result == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn nt_succeeded(status: NTSTATUS) -> io::Result<()> {
    if status < 0 { Err(io::Error::other(format!("status {status:#x}"))) } else { Ok(()) }
}

/// # Safety
///
/// It is null, or a new handle.
unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: the caller's promise.
    succeeded((!handle.is_null()).into()).map(|()| unsafe { OwnedHandle::from_raw_handle(handle) })
}

fn lacks<T>(what: &str) -> Outcome<T> {
    Err(Stop::skipped(format!("on Windows there is no {what}")))
}

pub fn socket_pair() -> io::Result<(Socket, Socket)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        let (far, from) = listener.accept()?;
        if from == near.local_addr()? {
            return near.set_nodelay(true).and(far.set_nodelay(true)).map(|()| (near.into(), far.into()));
        }
    }
}

/// What a worker can be given.
pub type Input = Socket;

const DESCRIPTION_LEN: usize = size_of::<WSAPROTOCOL_INFOW>();

/// A socket cannot be inherited, so the worker reads a description of its duplicate.
pub fn spawn_worker(command: &mut Command, input: Input) -> io::Result<Child> {
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    end_with_this_process(&child)?;
    let mut description = WSAPROTOCOL_INFOW::default();
    // SAFETY: the socket is open, and the call writes only to the description.
    succeeded(unsafe { WSADuplicateSocketW(input.as_raw_socket() as _, child.id(), &mut description) == 0 }.into())?;
    // SAFETY: it has only integers, with no padding.
    let bytes: [u8; DESCRIPTION_LEN] = unsafe { std::mem::transmute(description) };
    child.stdin.take().map_or(Ok(()), |mut input| input.write_all(&bytes)).map(|()| child)
}

/// The socket that this worker was given.
pub fn input_socket() -> io::Result<Socket> {
    let mut bytes = [0u8; DESCRIPTION_LEN];
    io::stdin().read_exact(&mut bytes)?;
    // Making a socket starts Winsock.
    Socket::new(Domain::IPV4, Type::STREAM, None)?;
    let (given, flags) = (FROM_PROTOCOL_INFO, WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT);
    // SAFETY: any bytes are a description, which the call checks. What it returns is a new socket, if it is valid.
    unsafe {
        let socket = WSASocketW(
            given,
            given,
            given,
            &std::mem::transmute::<[u8; DESCRIPTION_LEN], WSAPROTOCOL_INFOW>(bytes),
            0,
            flags,
        );
        succeeded((socket != INVALID_SOCKET).into()).map(|()| Socket::from_raw_socket(socket as _))
    }
}

pub fn own_program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// The parent has seen to that.
pub fn end_with_parent() -> io::Result<()> {
    Ok(())
}

/// Puts it in a job whose only handle closes with this process.
fn end_with_this_process(child: &Child) -> io::Result<()> {
    static JOB: OnceLock<io::Result<OwnedHandle>> = OnceLock::new();
    let job = JOB.get_or_init(|| {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
        let (start, len) = ((&raw const limits).cast(), size_of_val(&limits) as u32);
        // SAFETY: both pointers may be null, and the limits are of the class that is named.
        unsafe {
            let job = owned(CreateJobObjectW(std::ptr::null(), std::ptr::null()))?;
            succeeded(SetInformationJobObject(job.as_raw_handle(), JobObjectExtendedLimitInformation, start, len))?;
            Ok(job)
        }
    });
    let job = job.as_ref().map_err(|error| io::Error::new(error.kind(), error.to_string()))?;
    // SAFETY: both handles are open.
    succeeded(unsafe { AssignProcessToJobObject(job.as_raw_handle(), child.as_raw_handle()) })
}

fn open(process: u32) -> io::Result<OwnedHandle> {
    // SAFETY: the call gives null or a new handle.
    unsafe { owned(OpenProcess(PROCESS_SUSPEND_RESUME | PROCESS_TERMINATE, 0, process)) }
}

pub fn kill(process: u32) -> io::Result<()> {
    // SAFETY: the handle is open until the call has returned.
    succeeded(unsafe { TerminateProcess(open(process)?.as_raw_handle(), 1) })
}

/// Whether the sockets of a killed process can stay open. Wine's server keeps one that a thread was just using.
pub fn may_keep_killed_sockets() -> bool {
    // SAFETY: both names end in a zero, and every process has that library.
    unsafe { GetProcAddress(GetModuleHandleA(c"ntdll.dll".as_ptr().cast()), c"wine_get_version".as_ptr().cast()) }
        .is_some()
}

pub fn stop(process: u32) -> io::Result<()> {
    // SAFETY: as for `kill`.
    nt_succeeded(unsafe { NtSuspendProcess(open(process)?.as_raw_handle()) })
}

pub fn resume(process: u32) -> io::Result<()> {
    // SAFETY: as for `kill`.
    nt_succeeded(unsafe { NtResumeProcess(open(process)?.as_raw_handle()) })
}

/// Nothing tells when the last thread has stopped.
pub fn has_stopped(_process: u32) -> io::Result<bool> {
    Ok(true)
}

fn own_information() -> Outcome<SYSTEM_PROCESS_INFORMATION> {
    let (mut words, mut needed) = (Vec::<u64>::new(), 0);
    loop {
        let (start, len) = (words.as_mut_ptr().cast(), size_of_val(&*words) as u32);
        // SAFETY: the call writes to at most `len` bytes there.
        match unsafe { NtQuerySystemInformation(SystemProcessInformation, start, len, &mut needed) } {
            STATUS_INFO_LENGTH_MISMATCH => words.resize(needed as usize / 4 + 1024, 0),
            status => break nt_succeeded(status)?,
        }
    }
    let mut next = words.as_ptr().cast::<SYSTEM_PROCESS_INFORMATION>();
    loop {
        // SAFETY: the call wrote a record at the start, and one wherever the one before says.
        let process = unsafe { next.read_unaligned() };
        if process.UniqueProcessId.addr() == std::process::id() as usize {
            return Ok(process);
        }
        check!(process.NextEntryOffset != 0, "the system does not list this process");
        next = next.wrapping_byte_add(process.NextEntryOffset as usize);
    }
}

pub fn holdings() -> Outcome<Holdings> {
    let own = own_information()?;
    // Wine gives the size of the table for `HandleCount`, so the handles are tried. They are the lowest multiples of 4.
    // SAFETY: the call writes only the flags, and fails for a number that is no handle.
    let is_open = |index: &u32| unsafe { GetHandleInformation((4 * *index as usize) as HANDLE, &mut 0) } != 0;
    let descriptors = (1..own.HandleCount + 256).filter(is_open).count();
    Ok(Holdings { descriptors, threads: own.NumberOfThreads as usize, shared_mappings: 0 })
}

pub fn resident_bytes() -> Outcome<u64> {
    Ok(own_information()?.WorkingSetSize as u64)
}

pub fn mapped_bytes() -> Outcome<u64> {
    Ok(own_information()?.VirtualSize as u64)
}

pub fn heap_in_use() -> Outcome<u64> {
    lacks("exact count of the heap")
}

pub fn processor_time() -> Outcome<Duration> {
    let [mut created, mut exited, mut kernel, mut user] = [FILETIME::default(); 4];
    // SAFETY: the call writes only to those four.
    succeeded(unsafe { GetProcessTimes(GetCurrentProcess(), &mut created, &mut exited, &mut kernel, &mut user) })?;
    let ticks = |time: FILETIME| u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime);
    Ok(Duration::from_nanos(100 * (ticks(kernel) + ticks(user))))
}

pub enum Lowered {}

pub fn lower(_: Limit, _to: u64) -> Outcome<Lowered> {
    lacks("such limit to lower")
}

pub fn obey_locked_memory_limit() -> Outcome {
    lacks("locked-memory limit")
}

pub fn refuse_copy_calls() -> Outcome {
    lacks("filter of system calls")
}

/// # Safety
///
/// It has no conditions here.
pub unsafe fn in_forked_child(_work: impl FnOnce()) -> Outcome {
    lacks("fork")
}

pub fn enter_network_namespace() -> Outcome<i32> {
    lacks("network namespace")
}

pub fn listening_sockets() -> Outcome<Vec<(SockAddr, Type)>> {
    lacks("list of a process's descriptors")
}

pub enum Descriptor {}

pub fn descriptor_of(_: &Notifier) -> Outcome<udapl::Result<Descriptor>> {
    lacks("descriptor for a notifier")
}

impl Descriptor {
    pub fn is_readable_within(&self, _: Duration) -> Outcome<bool> {
        match *self {}
    }
}

pub fn file_in_memory(_disk_size: Option<usize>) -> Outcome<std::fs::File> {
    lacks("file that lives in memory")
}
