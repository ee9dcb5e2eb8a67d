//! What the driver knows of an address.

use std::ffi::{c_int, c_uint, c_void};

use super::declarations::*;
use super::driver::{Driver, call};
use crate::{Error, Result};

#[derive(PartialEq, Eq)]
pub(super) struct Pointer {
    /// It is 0 for memory that belongs to no context, such as that of a pool or of `cuMemMap`.
    pub context: CUcontext,
    pub ordinal: usize,
    pub is_managed: bool,
}

impl Pointer {
    /// It needs no context, and fails unless the address is a GPU's.
    pub fn at(driver: &Driver, address: usize) -> Result<Self> {
        let (mut context, mut kind, mut ordinal, mut is_managed): (CUcontext, CUmemorytype, c_int, c_uint) =
            (0, 0, 0, 0);
        let mut names = [
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
        ];
        let mut values: [*mut c_void; 4] = [
            (&raw mut context).cast(),
            (&raw mut kind).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut is_managed).cast(),
        ];
        // SAFETY: each value has its attribute's type, and the call accepts any address.
        unsafe { call!(driver, cuPointerGetAttributes(4, names.as_mut_ptr(), values.as_mut_ptr(), address as u64)) }?;
        match usize::try_from(ordinal) {
            Ok(ordinal) if kind == CU_MEMORYTYPE_DEVICE || is_managed != 0 => {
                Ok(Self { context, ordinal, is_managed: is_managed != 0 })
            }
            _ => Err(Error::Invalid(format!("{address:#x} is not in the memory of a CUDA GPU"))),
        }
    }
}
