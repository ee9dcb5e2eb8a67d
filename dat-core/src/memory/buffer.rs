//! Registered memory with one owner: the consumer, or the queue that it is posted on.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;

use super::Zone;
use super::block::{Block, RecordPointer};
use crate::Result;
use crate::error::{at_most, one_to};
use crate::raw::Segment;

/// Registered bytes that no peer can reach on its own. A post takes the buffer and the completion gives it back, so
/// it cannot be touched in flight.
///
/// Like a `Vec`, it has a length within a capacity. Sends, writes, reads and atomics use its length. A receive may
/// fill its capacity, and sets its length.
pub struct Buffer(ManuallyDrop<RecordPointer>);

impl Zone {
    /// Allocates and registers a buffer of `len` zeros. Those of up to 4 KiB share registrations, each of which lasts
    /// until its last buffer is dropped. Registering is slow: reuse buffers, or use a [`Pool`].
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        self.zeroed_record(buffer_len(len)?).map(|record| Buffer(ManuallyDrop::new(record)))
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
        Ok(Pool { block: Arc::new(Block::new(self, count, len)?), capacity })
    }
}

fn buffer_len(len: usize) -> Result<u32> {
    at_most("the buffer's length", len as u64, u32::MAX).map(|()| len as u32)
}

impl Buffer {
    /// The most that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.whole.len as usize
    }

    /// Sets the length, up to the capacity. The bytes stay as they are.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        at_most("the length in the buffer", len as u64, self.0.whole.len)?;
        self.0.used.len = len as u32;
        Ok(())
    }

    /// Makes it hold exactly `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Whether it is registered in `zone`.
    #[doc(hidden)]
    pub fn is_in(&self, zone: &Zone) -> bool {
        self.0.zone() == Some(zone.id())
    }

    /// Sets the length after a receive of `len` bytes, and returns how many of them it holds.
    #[inline(always)]
    pub(crate) fn filled(&mut self, len: u32) -> u32 {
        self.0.used.len = len.min(self.0.whole.len);
        self.0.used.len
    }

    /// Drops it under a queue's lock, where its registration must not be revoked.
    pub(crate) fn release_later(self) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: the buffer is neither used nor dropped again.
        let record = unsafe { ManuallyDrop::take(&mut this.0) };
        if let Some(block) = record.give_back().and_then(Arc::into_inner) {
            block.region.release_later();
        }
    }

    /// Its capacity if `whole`, else its length.
    #[inline(always)]
    pub(crate) fn segment(&self, whole: bool) -> &Segment {
        if whole { &self.0.whole } else { &self.0.used }
    }

    #[inline(always)]
    fn bytes(&self) -> *mut [u8] {
        let Segment { address, len, .. } = self.0.used;
        ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), len as usize)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block keeps the initialised memory alive, the length is within the part that is this buffer's alone,
        // no peer has a right to it, and no provider uses it while the consumer holds the buffer.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { &mut *self.bytes() }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<Buffer> for bytes::Bytes {
    /// Copies nothing. The buffer is dropped with the last clone or slice.
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// It takes the record by value, so that dropping a buffer does not force it out of its register.
#[inline(never)]
fn release(record: RecordPointer) {
    record.give_back();
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).field("capacity", &self.capacity()).finish()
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
        self.block.clone().take(self.capacity).map(|(record, _)| Buffer(ManuallyDrop::new(record)))
    }

    /// The number of buffers that are not out.
    pub fn available(&self) -> usize {
        self.block.available()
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
    many: Option<BoxedList>,
}

/// Its drop is a call of its own, so that dropping [`Buffers`] is small enough to be inlined.
struct BoxedList(ManuallyDrop<Box<List>>);

impl Drop for BoxedList {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        #[allow(clippy::boxed_local, reason = "it frees the box too")]
        fn free(_: Box<List>) {}
        // SAFETY: the field is not used again.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

struct List {
    buffers: Vec<Buffer>,
    /// Room for their segments, so that a post allocates nothing.
    segments: Vec<Segment>,
}

impl List {
    #[inline(never)]
    fn segments(&mut self, whole: bool) -> &[Segment] {
        self.segments.clear();
        self.segments.extend(self.buffers.iter().map(|buffer| *buffer.segment(whole)));
        &self.segments
    }

    #[cold]
    #[inline(never)]
    fn filled(&mut self, mut len: u32) {
        for buffer in &mut self.buffers {
            len -= buffer.filled(len);
        }
    }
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
        self.one.take().or_else(|| self.many.as_mut()?.0.buffers.pop())
    }

    /// The buffers as a vector.
    pub fn into_vec(self) -> Vec<Buffer> {
        self.many.map_or_else(|| self.one.into_iter().collect(), |mut many| std::mem::take(&mut many.0.buffers))
    }

    /// Drops them under a queue's lock, where no registration must be revoked.
    #[inline]
    pub(crate) fn release_later(mut self) {
        while let Some(buffer) = self.pop() {
            buffer.release_later();
        }
    }

    /// The buffers' capacities if `whole`, else their lengths. The segments stay where they are when this value moves.
    #[inline(always)]
    pub(crate) fn segments(&mut self, whole: bool) -> &[Segment] {
        match (&self.one, &mut self.many) {
            (Some(buffer), _) => std::slice::from_ref(buffer.segment(whole)),
            (None, many) => many.as_mut().map_or(&[], |many| many.0.segments(whole)),
        }
    }

    /// Sets the lengths after `len` bytes were scattered over the buffers.
    #[inline(always)]
    pub(crate) fn filled(&mut self, len: u32) {
        match (&mut self.one, &mut self.many) {
            (Some(buffer), _) => _ = buffer.filled(len),
            (None, Some(many)) => many.0.filled(len),
            (None, None) => {}
        }
    }
}

impl Deref for Buffers {
    type Target = [Buffer];

    #[inline]
    fn deref(&self) -> &[Buffer] {
        self.many.as_ref().map_or(self.one.as_slice(), |many| &many.0.buffers)
    }
}

impl DerefMut for Buffers {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Buffer] {
        self.many.as_mut().map_or(self.one.as_mut_slice(), |many| &mut many.0.buffers)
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
        let segments = Vec::with_capacity(buffers.len());
        Self { one: None, many: Some(BoxedList(ManuallyDrop::new(Box::new(List { buffers, segments })))) }
    }
}

impl<const N: usize> From<[Buffer; N]> for Buffers {
    fn from(buffers: [Buffer; N]) -> Self {
        Vec::from(buffers).into()
    }
}
