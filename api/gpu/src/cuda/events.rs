//! Events, which the host polls.

use std::sync::Arc;

use super::context::Context;
use super::declarations::*;
use super::driver::{Driver, call};
use crate::{Error, Event, Gpu, Result};

/// Handles up to this stand for a default stream of the current context.
const LAST_DEFAULT_STREAM: CUstream = 2;

struct CudaEvent<T> {
    driver: &'static Driver,
    handle: CUevent,
    /// It keeps the event's context alive.
    _owner: T,
}

impl<T: Send + Sync> Event for CudaEvent<T> {
    fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event lives as long as this does.
        unsafe { query(self.driver, self.handle) }
    }
}

impl<T> Drop for CudaEvent<T> {
    fn drop(&mut self) {
        // SAFETY: this is its last use. The driver frees it once it has happened, and fails only if it has gone.
        unsafe { (self.driver.functions.cuEventDestroy)(self.handle) };
    }
}

struct Past;

impl Event for Past {
    fn has_happened(&self) -> Result<bool> {
        Ok(true)
    }
}

/// # Safety
///
/// The event lives.
unsafe fn query(driver: &Driver, event: CUevent) -> Result<bool> {
    // SAFETY: the caller's promise.
    driver.outside_captures(|| match unsafe { (driver.functions.cuEventQuery)(event) } {
        CUDA_ERROR_NOT_READY => Ok(false),
        result => driver.check("cuEventQuery", result).map(|()| true),
    })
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
        let event = CudaEvent { driver, handle, _owner: owner };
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

/// The GPUs whose primary contexts the program has started, unless this thread has a context. A new thread has none until its
/// first call of the CUDA runtime.
fn gpus_for_want_of_context(driver: &Driver) -> Result<Vec<usize>> {
    let (mut current, mut used) = (0, Vec::new());
    // SAFETY: the call writes only the handle.
    unsafe { call!(driver, cuCtxGetCurrent(&mut current)) }?;
    if current != 0 {
        return Ok(used);
    }
    for ordinal in 0..driver.count()? {
        let (device, mut is_active) = (driver.device(ordinal)?, 0);
        // SAFETY: the call writes only the two numbers.
        unsafe { call!(driver, cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active)) }?;
        used.extend((is_active != 0).then_some(ordinal));
    }
    if used.is_empty() { Err(Error::Invalid("this thread has no CUDA context".into())) } else { Ok(used) }
}

/// Gives an event that happens when a stream has finished all that it has now.
///
/// # Safety
///
/// `stream` is a live `CUstream` or `cudaStream_t`, or 0 for the default stream of this thread's context, or else of the only GPU
/// in use. Its context outlives the event.
pub unsafe fn record(stream: usize) -> Result<Arc<dyn Event>> {
    let driver = Driver::get()?;
    let gpus = if stream <= LAST_DEFAULT_STREAM { gpus_for_want_of_context(driver)? } else { Vec::new() };
    // SAFETY: the caller's promise, and a primary context is retained.
    unsafe {
        match gpus[..] {
            [] => record_in_its_context(driver, stream, ()),
            [only] => Context::get(driver, only, 0)?.record(stream),
            _ => {
                Err(Error::Invalid("this thread has no CUDA context, so the default stream could be any GPU's".into()))
            }
        }
    }
}

/// Gives an event that happens after the work that one of the program's stands for now. The program may then record its own
/// again, or destroy it.
///
/// # Safety
///
/// `handle` is a live `CUevent` or `cudaEvent_t`. This thread's context, if it has one, outlives the result.
pub unsafe fn event(handle: usize) -> Result<Arc<dyn Event>> {
    let driver = Driver::get()?;
    // SAFETY: the caller's promise. A stream may wait for an event of any context, and ends its work though it is destroyed.
    unsafe {
        if query(driver, handle)? {
            return Ok(Arc::new(Past));
        }
        let follow = |context: Option<Arc<Context>>| {
            let mut stream = 0;
            call!(driver, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING))?;
            let waits = call!(driver, cuStreamWaitEvent(stream, handle, 0));
            let event = waits.and_then(|()| record_here(driver, stream, context));
            call!(driver, cuStreamDestroy(stream)).and(event)
        };
        match gpus_for_want_of_context(driver)?.first() {
            None => driver.outside_captures(|| follow(None)),
            Some(&ordinal) => Context::get(driver, ordinal, 0).and_then(|it| it.run(|| follow(Some(it.clone())))),
        }
    }
}
