//! One context of a GPU, with this library's streams in it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Weak};

use dat_core::provider::fork::{PerProcess, Process};
use locks::Mutex;

use super::declarations::*;
use super::driver::{Driver, call};
use super::{direct, events};
use crate::{Copying, Direction, Event, Export, Gpu, Result};

/// By their ordinals and the handles that were asked for.
type Contexts = HashMap<(usize, CUcontext), Weak<Context>>;

static CONTEXTS: PerProcess<Mutex<Contexts>> = PerProcess::new();

pub(super) struct Context {
    pub driver: &'static Driver,
    pub device: CUdevice,
    handle: CUcontext,
    is_retained: bool,
    /// By direction, since a GPU copies both ways at once. One that is 0 has not been made.
    streams: [CUstream; 2],
    longest_pitch: usize,
    needs_flush: bool,
    name: String,
    pci_address: String,
    this: Weak<Self>,
    process: Process,
}

impl Context {
    /// A handle of 0 stands for the GPU's primary context, which the CUDA runtime uses.
    ///
    /// # Safety
    ///
    /// Any other is a context of that GPU, which outlives the result.
    pub unsafe fn get(driver: &'static Driver, ordinal: usize, wanted: CUcontext) -> Result<Arc<Self>> {
        let mut known = CONTEXTS.get().lock();
        if let Some(context) = known.get(&(ordinal, wanted)).and_then(Weak::upgrade) {
            return Ok(context);
        }
        let device = driver.device(ordinal)?;
        let (pci_address, mut handle) = (driver.pci_address(device)?, wanted);
        if wanted == 0 {
            // SAFETY: the call writes only the handle.
            unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        }
        let mut streams = [0; 2];
        // SAFETY: the context is alive, and each call writes only its stream.
        let made = unsafe {
            let create = |stream| call!(driver, cuStreamCreate(stream, CU_STREAM_NON_BLOCKING));
            driver.within(handle, || streams.iter_mut().map(std::ptr::from_mut).try_for_each(create))
        };
        let ordering = driver.attribute(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
        let context = Arc::new_cyclic(|this| Self {
            driver,
            device,
            handle,
            is_retained: wanted == 0,
            streams,
            longest_pitch: driver.attribute(device, CU_DEVICE_ATTRIBUTE_MAX_PITCH) as usize,
            needs_flush: ordering < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
            name: format!("cuda:{ordinal}"),
            pci_address,
            this: this.clone(),
            process: Process::current(),
        });
        made?;
        known.retain(|_, context| context.strong_count() > 0);
        known.insert((ordinal, wanted), Arc::downgrade(&context));
        Ok(context)
    }

    pub fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained, or else was promised to `get`.
        unsafe { self.driver.within(self.handle, work) }
    }

    /// Queues work on one of the streams, and gives the event behind it. No call cancels work, so after a failure this waits for
    /// what had been queued.
    pub fn submit(&self, direction: Direction, work: impl FnOnce(CUstream) -> Result<()>) -> Result<Arc<dyn Event>> {
        let (driver, stream) = (self.driver, self.streams[direction as usize]);
        // SAFETY: the stream is this context's, which the event keeps.
        self.run(|| unsafe {
            let event = work(stream).and_then(|()| events::record_here(driver, stream, self.this.upgrade()));
            event.inspect_err(|_| _ = (driver.functions.cuStreamSynchronize)(stream))
        })
    }

    /// # Safety
    ///
    /// As for [`Gpu::copy`], and the context is current.
    unsafe fn queue_copies(&self, copies: &[Copying], stream: CUstream) -> Result<()> {
        let (driver, mut sources, mut targets, mut lens) = (self.driver, Vec::new(), Vec::new(), Vec::new());
        for copy in copies {
            let is_pitch = |stride| (copy.len..=self.longest_pitch).contains(&stride);
            if copy.count > 1 && is_pitch(copy.from_stride) && is_pitch(copy.to_stride) {
                // SAFETY: the caller's promise.
                unsafe { call!(driver, cuMemcpy2DAsync(&rows(copy), stream)) }?;
                continue;
            }
            for (from, to) in copy.pairs() {
                sources.push(from as CUdeviceptr);
                targets.push(to as CUdeviceptr);
                lens.push(copy.len);
            }
        }
        let Some(copy_all) = driver.functions.cuMemcpyBatchAsync.filter(|_| lens.len() > 1) else {
            // SAFETY: the caller's promise.
            let copy = |index: usize| unsafe {
                call!(driver, cuMemcpyAsync(targets[index], sources[index], lens[index], stream))
            };
            return (0..lens.len()).try_for_each(copy);
        };
        let mut attributes =
            CUmemcpyAttributes { srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, ..Default::default() };
        let (to, from, count) = (targets.as_mut_ptr(), sources.as_mut_ptr(), lens.len());
        // SAFETY: the caller's promise. Each list has `count` entries, and the one set of attributes holds from the first.
        let result =
            unsafe { copy_all(to, from, lens.as_mut_ptr(), count, &mut attributes, &mut 0, 1, &mut 0, stream) };
        driver.check("cuMemcpyBatchAsync", result)
    }
}

fn rows(copy: &Copying) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        srcMemoryType: CU_MEMORYTYPE_UNIFIED,
        srcDevice: copy.from as CUdeviceptr,
        srcPitch: copy.from_stride,
        dstMemoryType: CU_MEMORYTYPE_UNIFIED,
        dstDevice: copy.to as CUdeviceptr,
        dstPitch: copy.to_stride,
        WidthInBytes: copy.len,
        Height: copy.count,
        ..Default::default()
    }
}

// SAFETY: an event follows the copies on their stream. It fails only once the context has stopped all its work.
unsafe impl Gpu for Context {
    fn name(&self) -> &str {
        &self.name
    }

    fn pci_address(&self) -> &str {
        &self.pci_address
    }

    unsafe fn copy(&self, copies: &[Copying], direction: Direction) -> Result<Arc<dyn Event>> {
        // SAFETY: the caller's promise.
        self.submit(direction, |stream| unsafe { self.queue_copies(copies, stream) })
    }

    unsafe fn pin(&self, addresses: Range<usize>) -> Result<Box<dyn Send + Sync>> {
        let start: *mut c_void = std::ptr::with_exposed_provenance_mut(addresses.start);
        // SAFETY: the caller's promise.
        self.run(|| unsafe {
            call!(self.driver, cuMemHostRegister(start, addresses.len(), CU_MEMHOSTREGISTER_PORTABLE))
        })?;
        Ok(Box::new(self.this.upgrade().map(|context| Pinned { context, address: addresses.start })))
    }

    unsafe fn record(&self, stream: usize) -> Result<Arc<dyn Event>> {
        // SAFETY: the caller's promise, and the default stream is that of the current context.
        self.run(|| unsafe { events::record_in_its_context(self.driver, stream, self.this.upgrade()) })
    }

    fn export(&self, addresses: Range<usize>) -> Result<Export> {
        self.run(|| direct::export(self, addresses))
    }

    fn needs_flush(&self) -> bool {
        self.needs_flush
    }

    fn flush(&self) -> Result<()> {
        self.run(|| direct::flush(self.driver))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.process.is_inherited() {
            return;
        }
        // SAFETY: this is the last use of the streams, and of its hold on the context. The calls fail only if that has gone.
        unsafe {
            let destroy = |stream: &CUstream| call!(self.driver, cuStreamDestroy(*stream));
            let _ = self.run(|| self.streams.iter().filter(|stream| **stream != 0).try_for_each(destroy));
            if self.is_retained {
                (self.driver.functions.cuDevicePrimaryCtxRelease)(self.device);
            }
        }
    }
}

struct Pinned {
    context: Arc<Context>,
    address: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: it was registered there. The call fails only if the context has gone, and the registration with it.
        let _ = self.context.run(|| unsafe { call!(self.context.driver, cuMemHostUnregister(start)) });
    }
}
