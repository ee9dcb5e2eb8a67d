//! Events, which only the host ever waits for.

use std::sync::Arc;

use super::declarations::*;
use super::driver::{Driver, call};
use crate::{Error, Event, Result};

struct CudaEvent<T> {
    driver: &'static Driver,
    handle: CUevent,
    is_ours: bool,
    /// It keeps the event, or its context, alive.
    _owner: T,
}

impl<T: Send + Sync> Event for CudaEvent<T> {
    fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event lives as long as this does.
        self.driver.outside_captures(|| match unsafe { (self.driver.functions.cuEventQuery)(self.handle) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            result => self.driver.check("cuEventQuery", result).map(|()| true),
        })
    }
}

impl<T> Drop for CudaEvent<T> {
    fn drop(&mut self) {
        if self.is_ours {
            // SAFETY: this is its last use. The driver frees it once it has happened, and fails only if it has gone.
            unsafe { (self.driver.functions.cuEventDestroy)(self.handle) };
        }
    }
}

/// # Safety
///
/// The stream lives, and its context is current and lasts as long as `owner`.
pub(super) unsafe fn record_here<T: Send + Sync + 'static>(
    driver: &'static Driver,
    stream: CUstream,
    owner: T,
) -> Result<Arc<dyn Event>> {
    let mut handle = 0;
    // SAFETY: the caller's promise.
    unsafe {
        call!(driver, cuEventCreate(&mut handle, CU_EVENT_DISABLE_TIMING))?;
        let event = CudaEvent { driver, handle, is_ours: true, _owner: owner };
        call!(driver, cuEventRecord(handle, stream))?;
        Ok(Arc::new(event))
    }
}

/// # Safety
///
/// The stream lives, and its context lasts as long as `owner`.
pub(super) unsafe fn record_in_its_context<T: Send + Sync + 'static>(
    driver: &'static Driver,
    stream: CUstream,
    owner: T,
) -> Result<Arc<dyn Event>> {
    let (mut context, mut status) = (0, CU_STREAM_CAPTURE_STATUS_NONE);
    // SAFETY: the caller's promise.
    unsafe {
        call!(driver, cuStreamGetCtx(stream, &mut context))?;
        driver.within(context, || {
            call!(driver, cuStreamIsCapturing(stream, &mut status))?;
            if status != CU_STREAM_CAPTURE_STATUS_NONE {
                return Err(Error::Invalid("the stream is capturing a graph, which a batch cannot be part of".into()));
            }
            record_here(driver, stream, owner)
        })
    }
}

/// Gives an event that happens when a stream has finished all that it has now.
///
/// # Safety
///
/// `stream` is a live `CUstream` or `cudaStream_t`, or 0 for the default stream of this thread's context. That context outlives
/// the event.
pub unsafe fn record(stream: usize) -> Result<Arc<dyn Event>> {
    // SAFETY: the caller's promise.
    unsafe { record_in_its_context(Driver::get()?, stream, ()) }
}

/// Takes an event of the program's. If that records it again before it has happened, the later work is waited for.
///
/// # Safety
///
/// `handle` is a `CUevent` or `cudaEvent_t` that lives as long as `owner`.
pub unsafe fn event<T: Send + Sync + 'static>(handle: usize, owner: T) -> Result<Arc<dyn Event>> {
    Ok(Arc::new(CudaEvent { driver: Driver::get()?, handle, is_ours: false, _owner: owner }))
}
