//! Why a call, a post or an open failed.

use std::io;

#[cfg(target_os = "linux")]
use crate::exhaustion::diagnose;
use crate::{Buffers, EpState, ObjectKind, Streams};

const LISTS_ADDRESSES: &str = if cfg!(windows) { "ipconfig" } else { "ip address" };

/// The result of most calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Failures that come later arrive as [events](crate::Event).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument makes no sense.
    #[error("invalid {name}: {why}")]
    Invalid {
        /// The argument.
        name: &'static str,
        /// What is wrong with it.
        why: String,
    },
    /// A size or count is past a limit.
    #[error("{what} is {size}, above the limit of {limit}")]
    TooLarge {
        /// What was measured.
        what: &'static str,
        /// The amount asked for.
        size: u64,
        /// The most that is allowed.
        limit: u64,
    },
    /// Other objects, events or posted work still use this object.
    #[error("the {0} is still in use; free what uses it first")]
    InUse(ObjectKind),
    /// The object was freed or answered, or its adapter was closed.
    #[error("the {0} has been freed")]
    Freed(ObjectKind),
    /// Two objects that must share an adapter or a zone do not.
    #[error("the {0} belongs to another adapter or zone")]
    Foreign(ObjectKind),
    /// The endpoint's state does not allow the call.
    #[error("cannot {call} while the endpoint is {state}")]
    WrongState {
        /// What was tried.
        call: &'static str,
        /// The state at the time.
        state: EpState,
    },
    /// No event queue was given for these events, or the one given does not take them.
    #[error("this needs an event queue that takes {0}")]
    NeedsQueue(Streams),
    /// The endpoint has no zone yet.
    #[error("the endpoint has no zone; give it one with `modify`")]
    NeedsZone,
    /// The endpoint takes its receives from a shared queue.
    #[error("the endpoint receives from a shared queue; post the buffer there")]
    ReceivesAreShared,
    /// Every slot of a request, receive or shared receive queue is taken.
    #[error("all {depth} slots are in use; dequeue completions and retry")]
    QueueFull {
        /// The queue's depth.
        depth: u32,
    },
    /// The event queue has no room.
    #[error("the event queue is full at {capacity} events; dequeue some or resize it")]
    EventQueueFull {
        /// The queue's capacity.
        capacity: u32,
    },
    /// The wait ran out of time. Nothing was removed.
    #[error("timed out")]
    TimedOut,
    /// The event queue has been made unwaitable.
    #[error("the event queue is unwaitable")]
    Unwaitable,
    /// Another thread is waiting on the event queue.
    #[error("another thread is waiting on this event queue")]
    HasWaiter,
    /// The async queue overflowed, and stays unusable.
    #[error("the async queue overflowed and errors were lost; reopen the adapter, and read that queue sooner")]
    Catastrophic,
    /// The link went down or the device was removed.
    #[error("the adapter failed: {0}")]
    AdapterFailed(String),
    /// Something already listens on the qualifier.
    #[error("qualifier {0} is in use")]
    QualifierInUse(u64),
    /// The address is not of a kind that this adapter can reach.
    #[error("invalid address: {0}")]
    InvalidAddress(String),
    /// The adapter lacks the [ability](crate::Abilities).
    #[error("this adapter does not support {0}")]
    Unsupported(&'static str),
    /// The locked-memory limit is too low.
    #[error(
        "cannot lock {requested} more bytes under the locked-memory limit of {limit}; raise it with `ulimit -l`, \
         limits.conf or LimitMEMLOCK"
    )]
    LockedMemory {
        /// `RLIMIT_MEMLOCK`, in bytes.
        limit: u64,
        /// The size asked for.
        requested: u64,
    },
    /// Descriptors, memory or a device's resources ran out.
    #[error("out of {resource}: {detail}")]
    Exhausted {
        /// What ran out.
        resource: &'static str,
        /// The limit that was met, and how to raise it.
        detail: String,
    },
    /// A system or library call failed.
    #[error("{call} failed: {source}")]
    Os {
        /// The call.
        call: &'static str,
        /// Its error.
        source: io::Error,
    },
    /// The provider failed for a reason of its own.
    #[error("{0}")]
    Provider(String),
}

impl Error {
    /// Describes a failed system call, naming the limit if it met one. It looks at what the process is using, so call it
    /// before giving anything back. A call named `mmap` is taken to map shared memory.
    pub fn os(call: &'static str, source: impl Into<io::Error>) -> Self {
        Self::unmet(call, Demand::Unknown, source.into())
    }

    pub(crate) fn unmet(call: &'static str, demand: Demand, source: io::Error) -> Self {
        match diagnose(call, demand, &source) {
            Some((resource, detail)) => Self::Exhausted { resource, detail: format!("{call} failed {detail}") },
            None => Self::Os { call, source },
        }
    }

    pub(crate) fn invalid(name: &'static str, why: impl Into<String>) -> Self {
        Self::Invalid { name, why: why.into() }
    }
}

/// What a call that failed was asking for.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only Linux's limits are told apart"))]
pub(crate) enum Demand {
    /// This many bytes of the heap.
    Heap(usize),
    Thread,
    Unknown,
}

#[cfg(not(target_os = "linux"))]
fn diagnose(_: &str, _: Demand, error: &io::Error) -> Option<(&'static str, String)> {
    (error.kind() == io::ErrorKind::OutOfMemory).then(|| ("memory", "for lack of it in the system".into()))
}

#[inline]
pub(crate) fn at_most(what: &'static str, size: impl Into<u64>, limit: impl Into<u64>) -> Result<()> {
    let (size, limit) = (size.into(), limit.into());
    if size > limit { Err(Error::TooLarge { what, size, limit }) } else { Ok(()) }
}

/// Checks a size that must be at least 1.
pub(crate) fn one_to(what: &'static str, size: impl Into<u64>, limit: impl Into<u64>) -> Result<()> {
    match size.into() {
        0 => Err(Error::invalid(what, "it must be at least 1")),
        size => at_most(what, size, limit),
    }
}

/// Work that was not queued, with the buffers that it was given. No completion will follow.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
#[non_exhaustive]
pub struct Refused {
    /// The cause.
    pub why: Error,
    /// The buffers, untouched.
    pub buffers: Buffers,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.why
    }
}

/// Why an adapter did not open.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// No adapter has this name.
    #[error("no adapter is named `{name}`; {}", suggest(near))]
    UnknownName {
        /// The name asked for.
        name: String,
        /// Known names that resemble it.
        near: Vec<String>,
    },
    /// The provider was left out of this build.
    #[error("the {provider} provider is not built in; {remedy}")]
    NotBuiltIn {
        /// The provider.
        provider: String,
        /// How to get it.
        remedy: String,
    },
    /// A shared library could not be loaded.
    #[error("cannot load {library}: {detail}; install it, or correct its path")]
    LibraryMissing {
        /// The library's name or path.
        library: String,
        /// What the loader said.
        detail: String,
    },
    /// A library loaded, but is not a provider that can be used.
    #[error("{library} is not a usable DAT 2.0 provider: {why}")]
    BadLibrary {
        /// The library's name or path.
        library: String,
        /// The missing entry point or the wrong version.
        why: String,
    },
    /// No RDMA device has this name, or it lacks the port.
    #[error("there is no RDMA device {device}; {}", alternatives(present))]
    NoSuchDevice {
        /// The device asked for.
        device: String,
        /// The devices that exist.
        present: Vec<String>,
    },
    /// No local network interface has this name or address.
    #[error("there is no such interface or local address as `{name}`; `{}` lists them", LISTS_ADDRESSES)]
    NoSuchInterface {
        /// The name or address asked for.
        name: String,
    },
    /// The port or interface is not up.
    #[error("port {port} of {device} is down; check the cable, `ip link` and, on InfiniBand, the subnet manager")]
    PortDown {
        /// The device or interface.
        device: String,
        /// Its port.
        port: u8,
    },
    /// The interface exists, but no RDMA device serves it.
    #[error(
        "interface {interface} has no RDMA device; pick another, or add Soft-RoCE with \
         `rdma link add rxe0 type rxe netdev INTERFACE`"
    )]
    NoRdmaDevice {
        /// The interface or address.
        interface: String,
    },
    /// The user may not open the device.
    #[error("no permission to open {path}; give this user read and write access to it")]
    NoPermission {
        /// The device node.
        path: String,
    },
    /// The locked-memory limit is too low to open the adapter.
    #[error("{}", Error::LockedMemory { limit: *limit, requested: *requested })]
    LockedMemory {
        /// `RLIMIT_MEMLOCK`, in bytes.
        limit: u64,
        /// The size asked for.
        requested: u64,
    },
    /// The adapter's parameters cannot be understood.
    #[error("cannot use the adapter parameters `{given}`; expected {expected}")]
    BadParameters {
        /// The text.
        given: String,
        /// The accepted form.
        expected: String,
    },
    /// The entry is for another API, or for a provider that has no counterpart here.
    #[error("cannot open `{name}`: {why}")]
    Unsupported {
        /// The adapter.
        name: String,
        /// What the entry is for.
        why: String,
    },
    /// The configuration file cannot be read.
    #[error("cannot read {path}: {why}")]
    BadConfig {
        /// The file.
        path: String,
        /// The cause.
        why: String,
    },
    /// The name has several entries, and each failed.
    #[error("every entry for `{name}` failed:{}", numbered(causes))]
    AllFailed {
        /// The adapter.
        name: String,
        /// One cause for each entry, in order.
        causes: Vec<OpenError>,
    },
    /// Anything else.
    #[error(transparent)]
    Other(Error),
}

impl From<Error> for OpenError {
    fn from(error: Error) -> Self {
        match error {
            Error::LockedMemory { limit, requested } => Self::LockedMemory { limit, requested },
            other => Self::Other(other),
        }
    }
}

fn suggest(near: &[String]) -> String {
    match near {
        [] => "`udapl info` lists the adapters".into(),
        _ => format!("did you mean `{}`?", near.join("` or `")),
    }
}

fn alternatives(present: &[String]) -> String {
    match present {
        [] => "this host has none, so load its driver or use `shm` or `tcp`".into(),
        _ => format!("this host has {}", present.join(", ")),
    }
}

fn numbered(causes: &[OpenError]) -> String {
    causes.iter().zip(1..).map(|(cause, number)| format!("\n  {number}. {cause}")).collect()
}
