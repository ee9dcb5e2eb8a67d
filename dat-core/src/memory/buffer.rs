//! Registered memory with one owner: the consumer, or the queue that it is posted on.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::region::RegionCore;
use super::{Access, Zone};
use crate::Result;
use crate::error::{at_most, one_to};
use crate::object::Hold;
use crate::raw::Segment;

/// Registered bytes that no peer can reach on its own. A post takes the buffer and the completion gives it back, so
/// it cannot be touched in flight.
///
/// Like a `Vec`, it has a length within a capacity. Sends, writes, reads and atomics use its length. A receive may
/// fill its capacity, and sets its length.
pub struct Buffer {
    block: Arc<Block>,
    start: NonNull<u8>,
    len: u32,
    capacity: u32,
}

// SAFETY: a buffer is the only way to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: shared access only reads them.
unsafe impl Sync for Buffer {}

/// One registration, and the offsets of its idle buffers if it is a pool's.
struct Block {
    key: u32,
    region: Hold<RegionCore>,
    idle: Option<Mutex<Vec<usize>>>,
}

impl Zone {
    /// Allocates and registers a buffer of `len` zeros. Registering is slow: reuse buffers, or use a [`Pool`].
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        let capacity = buffer_len(len)?;
        let (region, start) = self.allocate(len.max(1), Access::LOCAL_WRITE)?;
        Ok(Buffer {
            block: Arc::new(Block { key: region.local_key, region: region.hold()?, idle: None }),
            start,
            len: capacity,
            capacity,
        })
    }

    /// Allocates and registers a buffer that holds a copy of `bytes`.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Allocates `count` buffers of `len` bytes under one registration.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        one_to("the pool's count", count as u64, u32::MAX)?;
        let capacity = buffer_len(len)?;
        // Buffers in different threads' hands must not share a cache line.
        let stride = len.max(1).next_multiple_of(64);
        let (region, _) = self.allocate(stride.saturating_mul(count), Access::LOCAL_WRITE)?;
        let idle = Some(Mutex::new((0..count).rev().map(|index| index * stride).collect()));
        Ok(Pool { block: Arc::new(Block { key: region.local_key, region: region.hold()?, idle }), capacity })
    }
}

fn buffer_len(len: usize) -> Result<u32> {
    at_most("the buffer's length", len as u64, u32::MAX).map(|()| len as u32)
}

impl Buffer {
    /// The most that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Sets the length, up to the capacity. The bytes stay as they are.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        at_most("the length in the buffer", len as u64, self.capacity)?;
        self.len = len as u32;
        Ok(())
    }

    /// Makes it hold exactly `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn filled(mut self, len: u32) -> Self {
        self.len = len.min(self.capacity);
        self
    }

    /// Its capacity if `whole`, else its length.
    #[inline(always)]
    pub(crate) fn segment(&self, whole: bool) -> Segment {
        let address = self.start.as_ptr().expose_provenance() as u64;
        Segment { address, len: if whole { self.capacity } else { self.len }, key: self.block.key }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `block` keeps the initialised memory alive, `len` is within the part that is this buffer's alone,
        // no peer has a right to it, and no provider uses it while the consumer holds the buffer.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len as usize) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(idle) = &self.block.idle {
            idle.lock().push(self.start.addr().get() - self.block.region.address as usize);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("capacity", &self.capacity).finish()
    }
}

/// Equal buffers under one registration. A buffer returns to its pool when it is dropped.
#[derive(Clone)]
pub struct Pool {
    block: Arc<Block>,
    capacity: u32,
}

impl Pool {
    /// Takes a buffer of full length, with whatever it last held, or `None` if all are out.
    pub fn take(&self) -> Option<Buffer> {
        let offset = self.block.idle.as_ref()?.lock().pop()?;
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(self.block.region.address as usize + offset))?;
        Some(Buffer { block: self.block.clone(), start, len: self.capacity, capacity: self.capacity })
    }

    /// The number of buffers that are not out.
    pub fn available(&self) -> usize {
        self.block.idle.as_ref().map_or(0, |idle| idle.lock().len())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("available", &self.available()).field("buffer_len", &self.capacity).finish()
    }
}

/// The buffers of one operation, in order: none, one, or a list to gather from or scatter to. One takes no allocation.
#[derive(Default)]
pub struct Buffers {
    // At most one of the two is set. Plain fields stay in registers on the hot path, where an enum would not.
    one: Option<Buffer>,
    #[allow(clippy::box_collection, reason = "every post and completion moves this, so it is kept to one word")]
    many: Option<Box<Vec<Buffer>>>,
}

impl Buffers {
    /// No buffer, for an empty message.
    #[inline]
    pub fn none() -> Self {
        Self { one: None, many: None }
    }

    /// Removes the last buffer, which is usually the only one.
    #[inline]
    pub fn pop(&mut self) -> Option<Buffer> {
        self.one.take().or_else(|| self.many.as_mut()?.pop())
    }

    /// The buffers as a vector.
    pub fn into_vec(self) -> Vec<Buffer> {
        self.many.map_or_else(|| self.one.into_iter().collect(), |many| *many)
    }

    /// The lone buffer, if that is all there is.
    #[inline(always)]
    pub(crate) fn into_only(self) -> Result<Buffer, Self> {
        match self {
            Self { one: Some(buffer), many: None } => Ok(buffer),
            other => Err(other),
        }
    }

    #[inline(always)]
    pub(crate) fn is_list(&self) -> bool {
        self.many.is_some()
    }

    /// Takes the lone buffer, if there is one.
    #[inline(always)]
    pub(crate) fn take_only(&mut self) -> Option<Buffer> {
        self.one.take()
    }

    /// The buffers' capacities if `whole`, else their lengths.
    pub(crate) fn segments(&self, whole: bool) -> SmallVec<[Segment; 8]> {
        self.iter().map(|buffer| buffer.segment(whole)).collect()
    }

    /// Sets the lengths after `len` bytes were scattered over the buffers.
    pub(crate) fn filled(&mut self, mut len: u32) {
        for buffer in self.iter_mut() {
            buffer.len = len.min(buffer.capacity);
            len -= buffer.len;
        }
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        self.many.as_deref().map_or(self.one.as_slice(), Vec::as_slice)
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        self.many.as_deref_mut().map_or(self.one.as_mut_slice(), Vec::as_mut_slice)
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl From<Option<Buffer>> for Buffers {
    #[inline]
    fn from(one: Option<Buffer>) -> Self {
        Self { one, many: None }
    }
}

impl From<Buffer> for Buffers {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Some(buffer).into()
    }
}

impl From<Vec<Buffer>> for Buffers {
    fn from(buffers: Vec<Buffer>) -> Self {
        Self { one: None, many: Some(Box::new(buffers)) }
    }
}

impl<const N: usize> From<[Buffer; N]> for Buffers {
    fn from(buffers: [Buffer; N]) -> Self {
        Vec::from(buffers).into()
    }
}
