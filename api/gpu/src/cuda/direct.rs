//! GPUDirect RDMA: letting a card reach a GPU's memory, and making its writes visible. The context is current here.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use super::context::Context;
use super::declarations::*;
use super::driver::{Driver, call};
use super::pointers::Pointer;
use crate::{Error, Export, Gpu, Result};

/// One of these exists while `nvidia_peermem` is loaded, or the module that came before it.
const PEER_MEMORY_SIGNS: [&str; 3] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
];

fn require(is_met: bool, why_not: &str) -> Result<()> {
    if is_met { Ok(()) } else { Err(Error::Unsupported(why_not.into())) }
}

pub(super) fn export(context: &Context, addresses: Range<usize>) -> Result<Export> {
    let (driver, start) = (context.driver, addresses.start as CUdeviceptr);
    let attribute = |attribute| driver.attribute(context.device, attribute);
    require(attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0, "the GPU has no GPUDirect RDMA")?;
    let options = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    let can_flush = options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST != 0
        && driver.functions.cuFlushGPUDirectRDMAWrites.is_some();
    require(can_flush || !context.needs_flush(), "a card's writes to this GPU need a flush that its driver lacks")?;
    require(!Pointer::at(driver, addresses.start)?.is_managed, "the memory is managed, so its pages can move")?;

    // A `cudaMemcpy` from pageable memory could otherwise return before a card sees its bytes. Mapped memory refuses this.
    let is_set: std::ffi::c_uint = 1;
    // SAFETY: the call reads one number.
    let _ = unsafe {
        call!(driver, cuPointerSetAttribute((&raw const is_set).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, start))
    };

    let has_module = PEER_MEMORY_SIGNS.iter().any(|sign| Path::new(sign).exists());
    let has_dma_buf = attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0;
    let dma_buf = require(has_dma_buf, "the GPU's driver has none, which needs the open kernel module and Linux 5.12");
    Ok(Export {
        dma_buf: dma_buf.and_then(|()| open_dma_buf(driver, addresses)),
        peer_memory: require(has_module, "the module nvidia_peermem is not loaded"),
    })
}

/// Exports the pages of the range itself, since it may span many allocations, as PyTorch's expandable segments do.
#[cfg(target_os = "linux")]
fn open_dma_buf(driver: &Driver, addresses: Range<usize>) -> Result<(File, u64)> {
    use std::os::fd::{FromRawFd, RawFd};

    let too_old = || Error::Unsupported("the CUDA driver is older than 11.7".into());
    let open = driver.functions.cuMemGetHandleForAddressRange.ok_or_else(too_old)?;
    let (page, mut descriptor): (_, RawFd) = (rustix::param::page_size(), -1);
    let offset = addresses.start % page;
    let (start, len) = ((addresses.start - offset) as CUdeviceptr, (offset + addresses.len()).next_multiple_of(page));
    // SAFETY: the call writes only a new descriptor, which nothing else owns.
    unsafe {
        let result = open((&raw mut descriptor).cast(), start, len, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
        driver.check("cuMemGetHandleForAddressRange", result)?;
        Ok((File::from_raw_fd(descriptor), offset as u64))
    }
}

#[cfg(not(target_os = "linux"))]
fn open_dma_buf(_: &Driver, _: Range<usize>) -> Result<(File, u64)> {
    Err(Error::Unsupported("only Linux has dma-buf".into()))
}

pub(super) fn flush(driver: &Driver) -> Result<()> {
    let lacking = || Error::Unsupported("the CUDA driver cannot flush a card's writes".into());
    let flush = driver.functions.cuFlushGPUDirectRDMAWrites.ok_or_else(lacking)?;
    // SAFETY: the call has no precondition.
    let result =
        unsafe { flush(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER) };
    driver.check("cuFlushGPUDirectRDMAWrites", result)
}
