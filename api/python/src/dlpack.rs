//! Tensors that are given through DLPack. The layouts are those of `dlpack.h`, version 1.

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::borrowed::Borrowed;
use crate::error::{Result, invalid};

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
/// The CPU's memory, and that which CUDA or ROCm has pinned there.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];

/// `DLTensor`, which also begins the `DLManagedTensor` of earlier versions.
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

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The capsule keeps its name, so its own destructor frees the tensor, and does so under the GIL.
pub fn borrow(capsule: &Bound<'_, PyCapsule>) -> Result<Borrowed> {
    let (tensor, flags) = if capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let start = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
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
        (unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }, 0)
    };
    if !HOST_DEVICES.contains(&tensor.device_type) {
        return Err(invalid("the tensor is not in the CPU's memory"));
    }
    if flags & IS_COPIED != 0 {
        return Err(invalid("the tensor gave a copy of its memory, so transfers would not reach it"));
    }
    let (start, len) = (tensor.data.wrapping_add(tensor.byte_offset as usize), size_of_contiguous(tensor)?);
    // SAFETY: a contiguous tensor has that many bytes there until its capsule is destroyed.
    Ok(unsafe { Borrowed::new(start, len, flags & READ_ONLY == 0, capsule) })
}

fn size_of_contiguous(tensor: &Tensor) -> Result<usize> {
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
    let mut elements = 1i64;
    for (axis, &len) in shape.iter().enumerate().rev() {
        if len > 1 && strides.get(axis).is_some_and(|stride| *stride != elements) {
            return Err(invalid(format_args!(
                "the tensor is not C-contiguous (shape {shape:?}, strides {strides:?}); register the one that it is a view of"
            )));
        }
        elements = elements.saturating_mul(len);
    }
    let len = elements.checked_mul((bits / 8).into()).and_then(|len| usize::try_from(len).ok());
    len.ok_or_else(|| invalid(format_args!("the tensor's shape, {shape:?}, is impossible")))
}
