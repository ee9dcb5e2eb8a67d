//! From the core's errors to return codes. The words that a code has no room for go to the log.

use std::cell::Cell;
use std::fmt::Display;
use std::num::NonZeroU32;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use dat_abi::*;
use dat_core::{EpState, Error, ObjectKind, OpenError, Streams};

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// A return code. Its cause travels beside it, so that the data path passes its result in one register.
pub struct Failure(NonZeroU32);

/// Marks a failure whose cause is in `CAUSE`. It is the standard's bit for warnings, which no call here returns.
const EXPLAINED: u32 = 1 << 30;

thread_local! {
    /// Set only while the log is on, so that a refused post allocates nothing.
    static CAUSE: Cell<String> = const { Cell::new(String::new()) };
}

impl Failure {
    #[cold]
    #[inline(never)]
    pub fn new(kind: DAT_RETURN_TYPE, subtype: DAT_RETURN_SUBTYPE, cause: impl Display) -> Self {
        let explained =
            log::log_enabled!(log::Level::Warn) && CAUSE.try_with(|kept| kept.set(cause.to_string())).is_ok();
        Self::routine(dat_error(kind, subtype) | if explained { EXPLAINED } else { 0 })
    }

    /// An answer such as "empty", which is not worth a line in the log.
    #[inline(always)]
    pub fn routine(code: DAT_RETURN) -> Self {
        Self(NonZeroU32::new(code).expect("a failure's code is not DAT_SUCCESS"))
    }

    /// The same for a code that may be `DAT_SUCCESS`.
    #[inline(always)]
    pub fn unless_success(code: DAT_RETURN) -> Result {
        NonZeroU32::new(code).map_or(Ok(()), |code| Err(Self(code)))
    }

    /// Blames the call's argument at `position`, counted from 1.
    #[cold]
    pub fn argument(position: u32, cause: impl Display) -> Self {
        let subtype = if (1..=10).contains(&position) { DAT_INVALID_ARG1 + position - 1 } else { DAT_NO_SUBTYPE };
        Self::new(DAT_INVALID_PARAMETER, subtype, cause)
    }

    #[cold]
    pub fn unsupported(what: &'static str) -> Self {
        Error::Unsupported(what).into()
    }
}

#[cold]
#[inline(never)]
fn explain(field: &str, code: DAT_RETURN) -> DAT_RETURN {
    let (kind, subtype) = return_names(code);
    let [kind, subtype] = [kind, subtype].map(|name| name.unwrap_or_default().to_string_lossy());
    let call = field.trim_end_matches("_func").replace("handle_extendedop", "extension_op");
    let cause = CAUSE.try_with(Cell::take).unwrap_or_default();
    log::warn!("dat_{call}: {}: {cause}", format!("{kind} {subtype}").trim_end());
    code
}

/// Runs the body of the table's function `field`. No panic gets past it.
#[inline(always)]
pub fn answer(field: &'static str, body: impl FnOnce() -> Result) -> DAT_RETURN {
    crate::threads::prepare();
    contain(
        #[inline(always)]
        || match body() {
            Ok(()) => DAT_SUCCESS,
            Err(Failure(code)) if code.get() & EXPLAINED == 0 => code.get(),
            Err(Failure(code)) => explain(field, code.get() & !EXPLAINED),
        },
    )
}

/// Turns a panic into a return code.
#[inline(always)]
pub fn contain<T: From<DAT_RETURN>>(body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| dat_error(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE).into())
}

/// Says which argument the core's complaint about a value concerns.
pub trait Blame<T> {
    fn blame(self, position: u32) -> Result<T>;
}

impl<T> Blame<T> for Result<T, Error> {
    #[inline(always)]
    fn blame(self, position: u32) -> Result<T> {
        self.map_err(|error| match error {
            Error::Invalid { .. } | Error::TooLarge { .. } => Failure::argument(position, error),
            _ => error.into(),
        })
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let (kind, subtype) = classify(&error);
        Self::new(kind, subtype, error)
    }
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        let (kind, subtype) = classify_open(&error);
        Self::new(kind, subtype, error)
    }
}

fn classify(error: &Error) -> (DAT_RETURN_TYPE, DAT_RETURN_SUBTYPE) {
    match error {
        Error::Invalid { .. } | Error::TooLarge { .. } => (DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE),
        Error::InUse(kind) => (DAT_INVALID_STATE, in_use(*kind)),
        Error::Freed(kind) => (DAT_INVALID_HANDLE, invalid_handle(*kind)),
        Error::Foreign(ObjectKind::Region | ObjectKind::Window) => (DAT_PROTECTION_VIOLATION, DAT_NO_SUBTYPE),
        Error::Foreign(kind) => (DAT_INVALID_HANDLE, invalid_handle(*kind)),
        Error::WrongState { state, .. } => (DAT_INVALID_STATE, wrong_state(*state)),
        Error::NeedsQueue(streams) => (DAT_INVALID_HANDLE, missing_queue(*streams)),
        Error::NeedsZone => (DAT_INVALID_STATE, DAT_INVALID_STATE_EP_NOTREADY),
        Error::ReceivesAreShared => (DAT_INVALID_STATE, DAT_INVALID_STATE_SRQ_IN_USE),
        Error::QueueFull { .. } | Error::Exhausted { .. } => (DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY),
        Error::LockedMemory { .. } => (DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY_REGION),
        Error::EventQueueFull { .. } => (DAT_QUEUE_FULL, DAT_NO_SUBTYPE),
        Error::TimedOut => (DAT_TIMEOUT_EXPIRED, DAT_NO_SUBTYPE),
        Error::Unwaitable => (DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_UNWAITABLE),
        Error::HasWaiter => (DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_WAITER),
        Error::Catastrophic => (DAT_INVALID_STATE, DAT_INVALID_STATE_EVD_ASYNC),
        Error::QualifierInUse(_) => (DAT_CONN_QUAL_IN_USE, DAT_NO_SUBTYPE),
        Error::InvalidAddress(_) => (DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNSUPPORTED),
        Error::Unsupported(_) => (DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE),
        Error::Os { source, .. } => match source.raw_os_error() {
            Some(libc::EINVAL | libc::EFAULT) => (DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE),
            Some(libc::EACCES | libc::EPERM) => (DAT_PRIVILEGES_VIOLATION, DAT_NO_SUBTYPE),
            Some(libc::EAGAIN | libc::ENOSPC | libc::ENOBUFS) => (DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_DEVICE),
            _ => (DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE),
        },
        _ => (DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE),
    }
}

/// Gives the code for a name whose only entry in dat.conf does not count, and `None` for any other name.
pub type EntryFault = fn(&str) -> Option<(DAT_RETURN_TYPE, DAT_RETURN_SUBTYPE)>;

static ENTRY_FAULT: OnceLock<EntryFault> = OnceLock::new();

/// Lets a registry tell apart the causes that share [`OpenError::Unsupported`]. Only the first call counts.
pub fn classify_entries(classify: EntryFault) {
    ENTRY_FAULT.get_or_init(|| classify);
}

fn classify_open(error: &OpenError) -> (DAT_RETURN_TYPE, DAT_RETURN_SUBTYPE) {
    match error {
        OpenError::UnknownName { .. } => (DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED),
        OpenError::NotBuiltIn { .. } | OpenError::LibraryMissing { .. } | OpenError::BadLibrary { .. } => {
            (DAT_PROVIDER_NOT_FOUND, DAT_NO_SUBTYPE)
        }
        OpenError::BadConfig { .. } => (DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE),
        OpenError::Unsupported { name, .. } => {
            ENTRY_FAULT.get().and_then(|classify| classify(name)).unwrap_or((DAT_MODEL_NOT_SUPPORTED, DAT_NO_SUBTYPE))
        }
        OpenError::NoSuchDevice { .. }
        | OpenError::NoSuchInterface { .. }
        | OpenError::NoRdmaDevice { .. }
        | OpenError::PortDown { .. } => (DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_UNREACHABLE),
        OpenError::BadParameters { .. } => (DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_MALFORMED),
        OpenError::NoPermission { .. } => (DAT_PRIVILEGES_VIOLATION, DAT_NO_SUBTYPE),
        OpenError::LockedMemory { .. } => (DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY_REGION),
        OpenError::AllFailed { causes, .. } if !causes.is_empty() => classify_open(&causes[causes.len() - 1]),
        OpenError::Other(error) => classify(error),
        _ => (DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE),
    }
}

fn in_use(kind: ObjectKind) -> DAT_RETURN_SUBTYPE {
    match kind {
        ObjectKind::Adapter => DAT_INVALID_STATE_IA_IN_USE,
        ObjectKind::Endpoint => DAT_INVALID_STATE_EP_PROVIDERCONTROL,
        ObjectKind::EventQueue => DAT_INVALID_STATE_EVD_IN_USE,
        ObjectKind::Notifier => DAT_INVALID_STATE_CNO_IN_USE,
        ObjectKind::Region => DAT_INVALID_STATE_LMR_IN_USE,
        ObjectKind::SharedRecvQueue => DAT_INVALID_STATE_SRQ_IN_USE,
        ObjectKind::Zone => DAT_INVALID_STATE_PZ_IN_USE,
        _ => DAT_NO_SUBTYPE,
    }
}

fn invalid_handle(kind: ObjectKind) -> DAT_RETURN_SUBTYPE {
    match kind {
        ObjectKind::Adapter => DAT_INVALID_HANDLE_IA,
        ObjectKind::ConnRequest => DAT_INVALID_HANDLE_CR,
        ObjectKind::Endpoint => DAT_INVALID_HANDLE_EP,
        ObjectKind::Notifier => DAT_INVALID_HANDLE_CNO,
        ObjectKind::Region => DAT_INVALID_HANDLE_LMR,
        ObjectKind::SharedRecvQueue => DAT_INVALID_HANDLE_SRQ,
        ObjectKind::Window => DAT_INVALID_HANDLE_RMR,
        ObjectKind::Zone => DAT_INVALID_HANDLE_PZ,
        _ => DAT_INVALID_HANDLE1,
    }
}

fn missing_queue(streams: Streams) -> DAT_RETURN_SUBTYPE {
    match streams {
        Streams::CONNECTIONS => DAT_INVALID_HANDLE_EVD_CONN,
        Streams::REQUESTS => DAT_INVALID_HANDLE_EVD_CR,
        Streams::ASYNC => DAT_INVALID_HANDLE_EVD_ASYNC,
        _ => DAT_INVALID_HANDLE_EVD_REQUEST,
    }
}

fn wrong_state(state: EpState) -> DAT_RETURN_SUBTYPE {
    match crate::objects::ep_state(state) {
        DAT_EP_STATE_UNCONNECTED => DAT_INVALID_STATE_EP_UNCONNECTED,
        DAT_EP_STATE_RESERVED => DAT_INVALID_STATE_EP_RESERVED,
        DAT_EP_STATE_PASSIVE_CONNECTION_PENDING => DAT_INVALID_STATE_EP_PASSCONNPENDING,
        DAT_EP_STATE_ACTIVE_CONNECTION_PENDING => DAT_INVALID_STATE_EP_ACTCONNPENDING,
        DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING => DAT_INVALID_STATE_EP_TENTCONNPENDING,
        DAT_EP_STATE_COMPLETION_PENDING => DAT_INVALID_STATE_EP_COMPLPENDING,
        DAT_EP_STATE_CONNECTED => DAT_INVALID_STATE_EP_CONNECTED,
        DAT_EP_STATE_DISCONNECT_PENDING => DAT_INVALID_STATE_EP_DISCPENDING,
        _ => DAT_INVALID_STATE_EP_DISCONNECTED,
    }
}
