//! Copies within this process, between the host's memory and that of any GPU.

use std::sync::Arc;

use gpu::{Copying, Direction, Event, Gpu};

use crate::gpu_waits::GpuWait;
use crate::memory::with_bus_errors_if_needed;
use crate::workers::Pool;
use crate::{Error, Result};

/// Where one side of a copy lies, unless that is the host.
pub(crate) type Place<'a> = Option<&'a Arc<dyn Gpu>>;

/// They move in any order.
#[derive(Default)]
pub(crate) struct Copies {
    on_host: Vec<Copying>,
    on_gpus: Vec<(Arc<dyn Gpu>, Direction, Vec<Copying>)>,
}

impl Copies {
    pub fn add(&mut self, copy: Copying, from: Place<'_>, to: Place<'_>) {
        let Some((gpu, direction)) =
            to.map(|gpu| (gpu, Direction::ToGpu)).or(from.map(|gpu| (gpu, Direction::FromGpu)))
        else {
            return self.on_host.push(copy);
        };
        match self.on_gpus.iter_mut().find(|(known, way, _)| Arc::ptr_eq(known, gpu) && *way == direction) {
            Some((.., copies)) => copies.push(copy),
            None => self.on_gpus.push((gpu.clone(), direction, vec![copy])),
        }
    }

    /// One of the GPUs that have a part in them.
    pub fn gpu(&self) -> Place<'_> {
        self.on_gpus.first().map(|(gpu, ..)| gpu)
    }

    pub fn gpu_bytes(&self) -> u64 {
        self.on_gpus.iter().flat_map(|(.., copies)| copies).map(|copy| (copy.len * copy.count) as u64).sum()
    }

    /// Makes those that need no GPU.
    ///
    /// # Safety
    ///
    /// Both sides of each are valid, and no Rust reference to a target is in use.
    pub unsafe fn run_on_host(&self) {
        with_bus_errors_if_needed(|| {
            for copy in &self.on_host {
                for (from, to) in copy.pairs() {
                    let (from, to) =
                        (std::ptr::with_exposed_provenance::<u8>(from), std::ptr::with_exposed_provenance_mut(to));
                    // SAFETY: the caller's promise.
                    unsafe { std::ptr::copy(from, to, copy.len) };
                }
            }
        });
    }

    /// Makes them all, and calls `done` when none is running: at once if no GPU has a part, and otherwise on the pool's thread.
    /// That runs `prepare` first.
    ///
    /// # Safety
    ///
    /// As for [`run_on_host`](Self::run_on_host), until `done` is called.
    pub unsafe fn run(
        self,
        pool: &Arc<Pool>,
        prepare: impl FnOnce(&Arc<dyn Gpu>) + Send + 'static,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.run_on_host() };
        let Some(first) = self.gpu().cloned() else { return done(Ok(())) };
        let same_pool = pool.clone();
        pool.run(move || {
            prepare(&first);
            let (mut events, mut started) = (Vec::<Arc<dyn Event>>::new(), Ok(()));
            for (gpu, direction, copies) in &self.on_gpus {
                // SAFETY: the caller's promise, and `done` follows the event.
                match with_bus_errors_if_needed(|| unsafe { gpu.copy(copies, *direction) }) {
                    Ok(event) => events.push(event),
                    Err(error) => started = Err(Error::from(error)),
                }
            }
            let about = move |error: Error| error.about(format_args!("a copy on {} failed", first.name()));
            GpuWait::new(events, || true, move |ended| done(started.and(ended).map_err(about))).poll(same_pool);
        });
    }
}
