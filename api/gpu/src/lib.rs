//! What bulk transfers need of a GPU: copies, events, and a way for a card to reach its memory.
//!
//! [`cuda`] implements [`Gpu`] for NVIDIA's driver, which it loads at its first call. Another vendor implements the same trait,
//! and gives its memory as [`Bytes`].

pub mod cuda;

use std::fmt::{self, Debug};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A thread that waits for an event only yields for this long, which is about what a short copy takes.
const YIELDING_TIME: Duration = Duration::from_micros(100);
/// Pauses grow quickly to the first of these, and then slowly to the second, so that many long waits cost little.
const USUAL_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument names no GPU, none of its memory or no usable stream.
    #[error("{0}")]
    Invalid(String),
    /// The driver is missing, or it or the GPU lacks something.
    #[error("{0}")]
    Unsupported(String),
    /// The GPU's memory is full.
    #[error("{0}")]
    OutOfMemory(String),
    /// The driver or the GPU failed.
    #[error("{0}")]
    Failed(String),
}

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Some of a GPU's memory. It owns nothing.
#[derive(Clone, Debug)]
pub struct Bytes {
    /// Where it lies.
    pub gpu: Arc<dyn Gpu>,
    /// The GPU's address for its first byte. No byte of the host has the same.
    pub address: usize,
    /// Its length.
    pub len: usize,
}

/// `count` copies of `len` bytes each, at even distances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Copying {
    /// The address of the first source.
    pub from: usize,
    /// The address of the first target.
    pub to: usize,
    /// At least 1.
    pub len: usize,
    /// At least 1.
    pub count: usize,
    /// From the start of one source to the start of the next.
    pub from_stride: usize,
    /// The same for the targets.
    pub to_stride: usize,
}

impl Copying {
    /// A single copy.
    pub fn plain(from: usize, to: usize, len: usize) -> Self {
        Self { from, to, len, count: 1, from_stride: 0, to_stride: 0 }
    }

    /// Each source with its target.
    pub fn pairs(self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).map(move |index| (self.from + index * self.from_stride, self.to + index * self.to_stride))
    }
}

/// Which side of a copy is the GPU's. The other is the host's, or any GPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The target.
    ToGpu,
    /// The source.
    FromGpu,
}

/// The ways in which a card may be able to register a range, each with the reason if it is closed.
#[derive(Debug)]
pub struct Export {
    /// A dma-buf that holds the range, and its offset there. That has the same place in its page as the range's address.
    pub dma_buf: Result<(File, u64)>,
    /// Whether a kernel module lets a card register it by its address.
    pub peer_memory: Result<()>,
}

/// One GPU, as one context of a program sees it.
///
/// # Safety
///
/// Safe programs rest on the promises of [`copy`](Self::copy).
pub unsafe trait Gpu: Send + Sync {
    /// Such as `cuda:0`.
    fn name(&self) -> &str;

    /// Such as `0000:17:00.0`, as sysfs spells it.
    fn pci_address(&self) -> &str;

    /// Starts copies, which run in any order and behind no work of the program's. They touch only the bytes that they name. None
    /// is running once this or the event has failed, or the event has happened. Any later kernel then sees their data.
    ///
    /// # Safety
    ///
    /// Both sides stay valid until then, and no Rust reference to a target is used meanwhile.
    unsafe fn copy(&self, copies: &[Copying], direction: Direction) -> Result<Arc<dyn Event>>;

    /// Has copies reach some of the host's bytes at full speed, until the result is dropped. That may block.
    ///
    /// # Safety
    ///
    /// They outlive the result.
    unsafe fn pin(&self, addresses: Range<usize>) -> Result<Box<dyn Send + Sync>>;

    /// Gives an event that happens when a stream has finished all that it has now.
    ///
    /// # Safety
    ///
    /// `stream` is the vendor's handle of a live stream, or 0 for this GPU's default one.
    unsafe fn record(&self, stream: usize) -> Result<Arc<dyn Event>>;

    /// Prepares a range for a card. It fails if no card can reach it.
    fn export(&self, addresses: Range<usize>) -> Result<Export>;

    /// Whether kernels see a card's finished writes only after a [`flush`](Self::flush).
    fn needs_flush(&self) -> bool;

    /// Makes the finished writes of all cards visible.
    fn flush(&self) -> Result<()>;
}

impl Debug for dyn Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The end of some work on a GPU.
pub trait Event: Send + Sync {
    /// It never blocks, and fails if the work has.
    fn has_happened(&self) -> Result<bool>;

    /// Blocks this thread until it has happened.
    fn wait(&self) -> Result<()> {
        let start = Instant::now();
        while !self.has_happened()? {
            pause_after(start.elapsed()).map_or_else(std::thread::yield_now, std::thread::sleep);
        }
        Ok(())
    }
}

/// How long to leave an event that has been awaited for so long, unless the thread should only yield. Events are polled, since a
/// driver's own wait cannot be cancelled.
pub fn pause_after(waited: Duration) -> Option<Duration> {
    (waited >= YIELDING_TIME).then(|| (waited / 8).min(USUAL_PAUSE).max(waited / 64).min(LONGEST_PAUSE))
}
