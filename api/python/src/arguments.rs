//! Checks of the arguments that several calls take.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyString};
use udapl::Access;

use crate::error::{Error, Result, invalid};

/// Too long a time is as good as for ever.
pub fn duration(seconds: f64) -> Result<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(invalid(format_args!("a timeout is a number of seconds from 0 up, not {seconds}")));
    }
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Checks a single offset or length.
#[pyfunction]
pub fn size(name: &str, value: &Bound<'_, PyAny>) -> Result<usize> {
    // SAFETY: this thread is attached, and the call gives a new reference or null.
    let number = unsafe { Bound::from_owned_ptr_or_err(value.py(), pyo3::ffi::PyNumber_Index(value.as_ptr())) }?;
    if let Ok(size @ 0..) = number.extract::<isize>() {
        return Ok(size.unsigned_abs());
    }
    Err(invalid(format_args!("{name} is {}: {number}", if number.lt(0)? { "negative" } else { "too large" })))
}

/// Any object, as `bool()` takes it.
pub struct Truth(pub bool);

impl FromPyObject<'_, '_> for Truth {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        given.is_truthy().map(Self)
    }
}

pub fn wrong_type(expected: &str, given: &Bound<'_, PyAny>) -> Error {
    match given.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("{expected}, not '{name}'")).into(),
        Err(error) => error.into(),
    }
}

pub fn address(given: &Bound<'_, PyAny>) -> Result<String> {
    let text = given.cast::<PyString>().map_err(|_| wrong_type("an address is a string such as 'host:7000'", given))?;
    Ok(text.to_cow()?.into())
}

/// Gives `take` the bytes of a notification.
pub fn notification<T>(given: &Bound<'_, PyAny>, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
    if let Ok(bytes) = given.cast::<PyBytes>() {
        return Ok(take(bytes.as_bytes()));
    }
    let view = PyMemoryView::from(given).map_err(|error| match error.is_instance_of::<PyTypeError>(given.py()) {
        true => wrong_type("a notification is bytes", given),
        false => error.into(),
    })?;
    Ok(take(view.call_method0("tobytes")?.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes()))
}

pub fn access(readable: Truth, writable: Truth) -> Result<Access> {
    let mut access = Access::empty();
    access.set(Access::REMOTE_READ, readable.0);
    access.set(Access::REMOTE_WRITE, writable.0);
    if access.is_empty() { Err(invalid("a loan is readable, writable or both")) } else { Ok(access) }
}

/// The bytes that each unit of an offset or a length stands for.
pub fn unit(page_size: Option<&Bound<'_, PyAny>>) -> Result<usize> {
    match page_size.map_or(Ok(1), |given| size("page_size", given))? {
        0 => Err(invalid("page_size is 0")),
        unit => Ok(unit),
    }
}
