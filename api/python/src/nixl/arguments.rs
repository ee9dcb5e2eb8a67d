//! The forms in which `udapl.nixl` passes names, messages, descriptors and indices.

use std::borrow::Cow;

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyString};

use super::address_map::{Extent, ON_GPU};
use crate::arguments::wrong_type;
use crate::buffer;
use crate::exit::call_python;
use crate::package;

const WORD: usize = size_of::<u64>();

pub fn is_write(operation: &str) -> PyResult<bool> {
    match operation {
        "READ" => Ok(false),
        "WRITE" => Ok(true),
        _ => Err(PyKeyError::new_err(operation.to_owned())),
    }
}

/// NIXL takes a string wherever it takes bytes.
pub fn message<'a>(given: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
    if let Ok(bytes) = given.cast::<PyBytes>() {
        Ok(bytes.as_bytes().into())
    } else if let Ok(text) = given.cast::<PyString>() {
        Ok(text.to_str()?.as_bytes().into())
    } else if let Ok(bytes) = given.cast::<PyByteArray>() {
        Ok(bytes.to_vec().into())
    } else {
        Err(wrong_type("a name or a notification is bytes or a string", given).into())
    }
}

pub fn name<'a>(given: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, str>> {
    Ok(match message(given)? {
        Cow::Borrowed(bytes) => String::from_utf8_lossy(bytes),
        Cow::Owned(bytes) => String::from_utf8_lossy(&bytes).into_owned().into(),
    })
}

/// The rows of a table of 64-bit words, whose third column is the device. A byte behind them says whether that is a GPU.
pub fn rows<const COLUMNS: usize>(table: &[u8]) -> impl ExactSizeIterator<Item = [u64; COLUMNS]> + Clone {
    let kind = if table.last() == Some(&1) { ON_GPU } else { 0 };
    table.chunks_exact(COLUMNS * WORD).map(move |row| {
        let mut row: [u64; COLUMNS] = std::array::from_fn(|column| u64::from_ne_bytes(row.as_chunks().0[column]));
        row[2] = row[2] & !ON_GPU | kind;
        row
    })
}

/// A table whose columns are the address, the length and the device.
pub fn extents(table: &[u8]) -> impl ExactSizeIterator<Item = Extent> + Clone {
    rows(table).map(|[address, len, device]| Extent { device, address: address as usize, len: len as usize })
}

/// Any sequence of integers.
pub fn indices(given: &Bound<'_, PyAny>) -> PyResult<Vec<isize>> {
    if let Ok(list) = given.cast::<PyList>() {
        return list.iter().map(|index| index.extract()).collect();
    }
    let converted = || package::module(given.py(), "nixl._lists")?.call_method1("indices", (given,))?.extract();
    buffer::integers(given).map_or_else(|| call_python(converted), Ok)
}
