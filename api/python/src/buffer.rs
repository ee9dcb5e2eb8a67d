//! The buffer protocol, and the layouts that can be registered.
//!
//! CPython put this structure and its two calls in the stable ABI in 3.11, just as 3.10 has them. PyO3 hides them from a
//! module that also serves 3.10, so they are declared here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::borrowed::Borrowed;
use crate::error::{Result, invalid};

/// `PyBUF_STRIDES`.
const WITH_STRIDES: c_int = 0x18;
/// `PyBUF_ND | PyBUF_FORMAT`, which only what is C-contiguous can give.
const WITH_FORMAT: c_int = 0x0c;

/// `Py_buffer`.
#[repr(C)]
struct Buffer {
    start: *mut u8,
    object: *mut PyObject,
    len: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *mut c_char,
    shape: *mut isize,
    /// In bytes.
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, buffer: *mut Buffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut Buffer);
}

/// A `Py_buffer` can be released only under the GIL, so a memoryview holds the export instead.
pub fn borrow(exporter: &Bound<'_, PyAny>) -> Result<Borrowed> {
    let (view, mut buffer) = (PyMemoryView::from(exporter)?, MaybeUninit::uninit());
    let (shape, strides): (Vec<i64>, Vec<i64>) =
        (view.getattr("shape")?.extract()?, view.getattr("strides")?.extract()?);
    check_dense(&shape, &strides, view.getattr("itemsize")?.extract()?)?;
    // SAFETY: this thread is attached, and the call fills `buffer` if it succeeds. A dense buffer has its `len` bytes from its
    // start on. They stay valid while the view does, which nothing else refers to and so cannot release.
    unsafe {
        if PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), WITH_STRIDES) != 0 {
            return Err(PyErr::fetch(exporter.py()).into());
        }
        let buffer = buffer.assume_init_mut();
        let borrowed = Borrowed::new(buffer.start, buffer.len as usize, buffer.is_read_only == 0, &view);
        PyBuffer_Release(buffer);
        Ok(borrowed)
    }
}

/// Copies a contiguous row of integers of 32 or 64 bits, such as a NumPy array. It gives `None` for anything else.
pub fn integers(exporter: &Bound<'_, PyAny>) -> Option<Vec<isize>> {
    /// # Safety
    ///
    /// The buffer's items are of this type.
    unsafe fn copy<T>(buffer: &Buffer, widen: impl Fn(T) -> isize) -> Vec<isize> {
        let places =
            (0..buffer.len as usize / size_of::<T>()).map(|index| buffer.start.cast::<T>().wrapping_add(index));
        // SAFETY: each lies within the buffer.
        places.map(|place| widen(unsafe { place.read_unaligned() })).collect()
    }

    let mut buffer = MaybeUninit::uninit();
    // SAFETY: this thread is attached, and the call fills `buffer` if it succeeds, with a format that ends in a zero.
    unsafe {
        if PyObject_GetBuffer(exporter.as_ptr(), buffer.as_mut_ptr(), WITH_FORMAT) != 0 {
            drop(PyErr::take(exporter.py()));
            return None;
        }
        let buffer = buffer.assume_init_mut();
        let integers = match (buffer.dimensions, CStr::from_ptr(buffer.format).to_bytes(), buffer.item_size) {
            (1, b"i", 4) => Some(copy(buffer, |item: i32| item as isize)),
            (1, b"I", 4) => Some(copy(buffer, |item: u32| item as isize)),
            (1, b"l" | b"L" | b"q" | b"Q", 8) => Some(copy(buffer, |item: i64| item as isize)),
            _ => None,
        };
        PyBuffer_Release(buffer);
        integers
    }
}

/// Checks that the elements fill the memory from the first on, in some order of the dimensions. `element` is the size of one,
/// in the unit of the strides.
pub fn check_dense(shape: &[i64], strides: &[i64], element: i64) -> Result<()> {
    let mut axes: Vec<_> = strides.iter().zip(shape).filter(|(_, len)| **len > 1).collect();
    axes.sort_unstable();
    let filled =
        axes.iter().try_fold(element, |step, (stride, len)| step.checked_mul(**len).filter(|_| **stride == step));
    if filled.is_some() || shape.contains(&0) {
        return Ok(());
    }
    Err(invalid(format_args!(
        "the elements are not contiguous in any order of the dimensions (shape {shape:?}, strides {strides:?}); register \
         the object that this is a view of"
    )))
}
