//! Tensors that come and go through DLPack. The layouts are those of `dlpack.h`, version 1.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use udapl::bulk;

use crate::borrowed::Borrowed;
use crate::buffer::check_dense;
use crate::error::{Result, invalid};

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
/// The CPU's memory, and that which CUDA or ROCm has pinned there.
const HOST_DEVICES: [i32; 3] = [CPU, 3, 11];
/// A CUDA GPU's, and that which CUDA manages.
const CUDA_DEVICES: [i32; 2] = [2, 13];
pub const CPU: i32 = 1;
const UNSIGNED: u8 = 1;
const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";

/// It takes the managed tensor, on any thread.
type Deleter = unsafe extern "C" fn(*mut c_void);

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means C order.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<Deleter>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: Option<Deleter>,
    flags: u64,
    tensor: Tensor,
}

/// The capsule keeps its name, so its own destructor frees the tensor, and does so under the GIL.
pub fn borrow(capsule: &Bound<'_, PyCapsule>) -> Result<Borrowed> {
    let (tensor, flags) = if capsule.is_valid_checked(Some(VERSIONED)) {
        let start = capsule.pointer_checked(Some(VERSIONED))?;
        // SAFETY: in every version, a capsule of that name begins with the major version.
        let major = unsafe { start.cast::<u32>().read() };
        if major != 1 {
            return Err(invalid(format_args!("the tensor is in DLPack {major}, not 1")));
        }
        // SAFETY: this is version 1's layout, and it lives as long as the capsule.
        let versioned = unsafe { start.cast::<Versioned>().as_ref() };
        (&versioned.tensor, versioned.flags)
    } else {
        // SAFETY: a capsule of that name begins with a tensor, which lives as long as it does.
        (unsafe { capsule.pointer_checked(Some(UNVERSIONED))?.cast::<Tensor>().as_ref() }, 0)
    };
    let is_on_gpu = CUDA_DEVICES.contains(&tensor.device_type);
    if !is_on_gpu && !HOST_DEVICES.contains(&tensor.device_type) {
        return Err(invalid("the tensor is neither in the CPU's memory nor on a CUDA GPU"));
    }
    if flags & IS_COPIED != 0 {
        return Err(invalid("the tensor gave a copy of its memory, so transfers would not reach it"));
    }
    let (start, len) = (tensor.data.wrapping_add(tensor.byte_offset as usize), size_of_dense(tensor)?);
    // SAFETY: a dense tensor has that many bytes there until its capsule is destroyed.
    Ok(unsafe { Borrowed::new(start, len, flags & READ_ONLY == 0, capsule) }.on_gpu(is_on_gpu))
}

fn size_of_dense(tensor: &Tensor) -> Result<usize> {
    let list = |start: *const i64| match usize::try_from(tensor.ndim) {
        // SAFETY: a tensor's shape and strides, where it has them, have an element for each dimension.
        Ok(len) if !start.is_null() => unsafe { std::slice::from_raw_parts(start, len) },
        _ => &[],
    };
    let (shape, strides, bits) = (list(tensor.shape), list(tensor.strides), u32::from(tensor.bits));
    let bits = bits * u32::from(tensor.lanes);
    if !bits.is_multiple_of(8) {
        return Err(invalid(format_args!("the tensor's elements have {bits} bits; view it as bytes")));
    }
    if shape.contains(&0) {
        return Ok(0);
    }
    check_dense(shape, strides, 1)?;
    let len = shape.iter().try_fold((bits / 8) as usize, |len, axis| len.checked_mul(usize::try_from(*axis).ok()?));
    len.ok_or_else(|| invalid(format_args!("the tensor's shape, {shape:?}, is impossible")))
}

/// A managed tensor of either version, which comes first, and what it points to.
#[repr(C)]
struct Export<T> {
    managed: T,
    shape_and_stride: Box<[i64; 2]>,
    memory: bulk::Memory,
}

unsafe extern "C" fn delete<T>(managed: *mut c_void) {
    // SAFETY: `capsule` gave up a box of this type at that address, and a tensor is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<T>>()) });
}

/// A consumer that has taken the tensor has renamed the capsule.
unsafe extern "C" fn delete_unless_taken(capsule: *mut ffi::PyObject) {
    for (name, delete) in [(VERSIONED, delete::<Versioned> as Deleter), (UNVERSIONED, delete::<Unversioned>)] {
        // SAFETY: Python calls this with a capsule that `capsule` has made, whose name tells its type.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0 {
                delete(ffi::PyCapsule_GetPointer(capsule, name.as_ptr()));
            }
        }
    }
}

/// `manage` makes the structure that a capsule of that name holds.
fn capsule<'py, T>(
    py: Python<'py>,
    memory: bulk::Memory,
    name: &'static CStr,
    manage: impl FnOnce(Tensor, Option<Deleter>) -> T,
) -> PyResult<Bound<'py, PyAny>> {
    let shape_and_stride = Box::new([memory.size() as i64, 1]);
    let tensor = Tensor {
        data: memory.as_ptr(),
        device_type: CPU,
        device_id: 0,
        ndim: 1,
        type_code: UNSIGNED,
        bits: 8,
        lanes: 1,
        shape: &shape_and_stride[0],
        strides: &shape_and_stride[1],
        byte_offset: 0,
    };
    let export = Export { managed: manage(tensor, Some(delete::<T>)), shape_and_stride, memory };
    let export = Box::into_raw(Box::new(export)).cast();
    // SAFETY: this thread is attached, and the call gives a new reference or null. With null, nothing else has the box.
    unsafe {
        let made = ffi::PyCapsule_New(export, name.as_ptr(), Some(delete_unless_taken));
        Bound::from_owned_ptr_or_err(py, made).inspect_err(|_| delete::<T>(export))
    }
}

/// An allocation as a tensor of bytes, which keeps it alive.
pub fn export(py: Python<'_>, memory: bulk::Memory, is_versioned: bool) -> PyResult<Bound<'_, PyAny>> {
    let context = std::ptr::null_mut();
    if is_versioned {
        capsule(py, memory, VERSIONED, |tensor, deleter| Versioned {
            major: 1,
            minor: 0,
            context,
            deleter,
            flags: 0,
            tensor,
        })
    } else {
        capsule(py, memory, UNVERSIONED, |tensor, deleter| Unversioned { tensor, context, deleter })
    }
}
