//! The forms in which `udapl.nixl` passes names, messages, descriptors and indices.

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyString};

use super::address_map::Extent;
use crate::arguments::wrong_type;

const WORD: usize = size_of::<u64>();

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

/// The rows of a table of 64-bit words.
pub fn rows<const COLUMNS: usize>(table: &[u8]) -> impl ExactSizeIterator<Item = [u64; COLUMNS]> + Clone {
    table.chunks_exact(COLUMNS * WORD).map(|row| {
        let words = row.as_chunks::<WORD>().0;
        std::array::from_fn(|column| u64::from_ne_bytes(words[column]))
    })
}

/// A table whose columns are the address, the length and the device.
pub fn extents(table: &[u8]) -> impl ExactSizeIterator<Item = Extent> + Clone {
    rows(table).map(|[address, len, device]| Extent { device, address: address as usize, len: len as usize })
}

/// A list of integers, or a table with one column. A negative one becomes too large for any list.
pub fn indices(given: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    match given.cast::<PyList>() {
        Ok(list) => list.iter().map(|index| Ok(index.extract::<isize>()? as usize)).collect(),
        Err(_) => Ok(rows(given.cast::<PyBytes>()?.as_bytes()).map(|[index]| index as usize).collect()),
    }
}
