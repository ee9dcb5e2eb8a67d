//! Calls through a library's table, and what their codes mean.

use std::ffi::CStr;
use std::fmt;

use dat_abi::*;
use dat_core::Error;
use rustix::process::{Resource, getrlimit};

/// A library's functions. It is read one field at a time, since a library without extensions has a shorter one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Table(pub *const DAT_PROVIDER);

// SAFETY: the table is only read, and belongs to no thread.
unsafe impl Send for Table {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table {}

/// An object of the library's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(pub DAT_HANDLE);

// SAFETY: it is never dereferenced here, and the standard lets any thread pass it to a call.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

/// Calls a function of a [`Table`], and gives a [`Status`]. It needs an `unsafe` block, for the arguments.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::table::status(stringify!($function), (&raw const (*$table.0).$function).read_unaligned().map(|function| function($($argument),*)))
    };
}
pub(crate) use call;

pub type Status<T = ()> = Result<T, Failure>;

/// A call that failed, or that the library lacks.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    field: &'static str,
    code: DAT_RETURN,
}

#[inline]
pub fn status(field: &'static str, code: Option<DAT_RETURN>) -> Status {
    // The original's providers leave the error bit out of many codes.
    match code.unwrap_or(DAT_NOT_IMPLEMENTED) {
        DAT_SUCCESS => Ok(()),
        code => Err(Failure { field, code }),
    }
}

/// Runs a call that makes an object.
pub fn create(call: impl FnOnce(&mut DAT_HANDLE) -> Status) -> Status<Handle> {
    let mut handle = Handle::default();
    call(&mut handle.0).map(|()| handle)
}

/// Logs the failure of a call that has nobody to report to.
pub fn log_failure(status: Status) {
    status.unwrap_or_else(|failure| log::warn!("{failure}"));
}

impl Failure {
    pub fn kind(self) -> DAT_RETURN_TYPE {
        dat_get_type(self.code)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the provider library's dat_{} returned", self.field.trim_end_matches("_func"))?;
        let (kind, subtype) = return_names(self.code);
        for name in [kind, subtype].into_iter().flatten().filter(|name| !name.is_empty()) {
            write!(f, " {}", name.to_string_lossy())?;
        }
        write!(f, " ({:#x})", self.code)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure.kind() {
            DAT_INSUFFICIENT_RESOURCES => Self::Exhausted {
                resource: "resources",
                detail: format!(
                    "{failure}; check the device's limits, the open-files limit of {} (`ulimit -n`) and the \
                     locked-memory limit of {} (`ulimit -l`)",
                    limit(Resource::Nofile),
                    limit(Resource::Memlock),
                ),
            },
            DAT_INVALID_ADDRESS => Self::InvalidAddress(failure.to_string()),
            DAT_INVALID_PARAMETER | DAT_LENGTH_ERROR => Self::Invalid { name: "argument", why: failure.to_string() },
            _ => Self::Provider(failure.to_string()),
        }
    }
}

fn limit(resource: Resource) -> String {
    getrlimit(resource).current.map_or("none".into(), |limit| limit.to_string())
}

/// The text in a fixed-size field, which need not end in a NUL.
pub fn field_text(field: &[std::ffi::c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|byte| byte.to_ne_bytes()[0]).chain([0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}

/// Copies a list that the library lends.
///
/// # Safety
///
/// `first` is null, or the first of `count` values.
pub unsafe fn copy_list<T: Copy>(first: *const T, count: DAT_COUNT) -> Vec<T> {
    match usize::try_from(count) {
        // SAFETY: the caller's promise.
        Ok(count @ 1..) if !first.is_null() => unsafe { read_list(first, count) },
        _ => Vec::new(),
    }
}

/// A list as the library takes it. It does not write to any that is passed this way.
#[inline]
pub fn lend<T, C>(list: &[T]) -> (DAT_COUNT, *mut C) {
    (list.len() as DAT_COUNT, if list.is_empty() { std::ptr::null_mut() } else { list.as_ptr().cast_mut().cast() })
}
