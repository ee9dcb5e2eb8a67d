//! NVIDIA's GPUs, with a driver of CUDA 11.3 or later.
//!
//! Nothing of CUDA is needed to build this. The driver is loaded by the first call here. All work is done in the context that
//! the memory has, and no thread's current context changes.

mod context;
mod declarations;
mod direct;
mod driver;
mod events;
mod pointers;

use std::sync::Arc;

use context::Context;
use declarations::CUdeviceptr;
use driver::{Driver, call};
pub use events::{event, record};
use pointers::Pointer;

use crate::{Bytes, Direction, Error, Result};

/// Finds the GPU that has `len` bytes at a device pointer.
///
/// # Safety
///
/// The context in which they were allocated outlives the result, and all that is made from it.
pub unsafe fn find(address: usize, len: usize) -> Result<Bytes> {
    let driver = Driver::get()?;
    let first = Pointer::at(driver, address)?;
    let last = address.checked_add(len.saturating_sub(1)).map(|last| Pointer::at(driver, last));
    if !matches!(last, Some(Ok(last)) if last == first) {
        return Err(Error::Invalid(format!("the {len} bytes at {address:#x} are not all in one GPU's memory")));
    }
    // SAFETY: the caller's promise.
    Ok(Bytes { gpu: unsafe { Context::get(driver, first.ordinal, first.context) }?, address, len })
}

/// A GPU that this process can use.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// Its place among those that `CUDA_VISIBLE_DEVICES` allows.
    pub ordinal: usize,
    /// The product's name.
    pub model: String,
    /// Such as `0000:17:00.0`.
    pub pci_address: String,
}

/// Lists the GPUs. It makes no context.
pub fn list() -> Result<Vec<Description>> {
    let driver = Driver::get()?;
    let describe = |ordinal| {
        let device = driver.device(ordinal)?;
        Ok(Description { ordinal, model: driver.model(device)?, pci_address: driver.pci_address(device)? })
    };
    (0..driver.count()?).map(describe).collect()
}

/// Memory in a GPU's primary context, which is freed with this.
pub struct Allocation {
    context: Arc<Context>,
    address: CUdeviceptr,
    len: usize,
}

impl Allocation {
    /// Allocates `len` zeros on the GPU of that ordinal.
    pub fn new(ordinal: usize, len: usize) -> Result<Self> {
        let (driver, mut address) = (Driver::get()?, 0);
        // SAFETY: the primary context is retained, and the calls touch only the new allocation.
        unsafe {
            let context = Context::get(driver, ordinal, 0)?;
            context.run(|| call!(driver, cuMemAlloc(&mut address, len.max(1))))?;
            let allocation = Self { context, address, len };
            let clear = |stream| call!(driver, cuMemsetD8Async(address, 0, len, stream));
            allocation.context.submit(Direction::ToGpu, clear)?.wait()?;
            Ok(allocation)
        }
    }

    /// All of it.
    pub fn bytes(&self) -> Bytes {
        Bytes { gpu: self.context.clone(), address: self.address as usize, len: self.len }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this value owns it. The call fails only if the context has gone, and the memory with it.
        let _ = self.context.run(|| unsafe { call!(self.context.driver, cuMemFree(self.address)) });
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Allocation").field(&self.bytes()).finish()
    }
}
