//! Checks of the arguments that several calls take.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyString};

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

pub fn notification(given: &Bound<'_, PyAny>) -> Result<Vec<u8>> {
    if let Ok(bytes) = given.cast::<PyBytes>() {
        return Ok(bytes.as_bytes().into());
    }
    let view = PyMemoryView::from(given).map_err(|error| match error.is_instance_of::<PyTypeError>(given.py()) {
        true => wrong_type("a notification is bytes", given),
        false => error.into(),
    })?;
    Ok(view.call_method0("tobytes")?.extract()?)
}
