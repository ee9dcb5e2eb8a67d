//! Copies to and from memory that peers may be using.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

use dat_core::provider::{load_words, store_words};
use gpu::{Copying, Direction};

use super::{Claim, Memory, Use, with_bus_errors};
use crate::Result;

impl Memory {
    /// Copies bytes out, from `offset`, even if they are lent or being filled. Those that are being written may be old or
    /// new. On a GPU, neither this nor [`copy_from`](Self::copy_from) waits for the program's kernels.
    pub fn copy_to(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (_claim, _lock) = (self.claim_for_copy(Use::Source, offset, into.len())?, self.0.copying.read());
        if let Some(on_gpu) = self.0.source.on_gpu() {
            let copy = Copying::plain(self.address() + offset, into.as_mut_ptr().expose_provenance(), into.len());
            // SAFETY: the range is claimed, and the target is borrowed until the copy has ended.
            return unsafe { on_gpu.copy(copy, Direction::FromGpu) };
        }
        // SAFETY: the range is claimed, and is only loaded from.
        let (head, words, tail) = unsafe { self.atomics(offset, into.len()) };
        let (first, rest) = into.split_at_mut(head.len());
        let (middle, last) = rest.as_chunks_mut();
        self.guarded(|| {
            head.iter()
                .zip(first)
                .chain(tail.iter().zip(last))
                .for_each(|(from, to)| *to = from.load(Ordering::Relaxed));
            load_words(words, middle);
            fence(Ordering::Acquire);
        })
    }

    /// Copies bytes in, at `offset`, even if they are lent or being sent.
    pub fn copy_from(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_writable()?;
        let (_claim, _lock) = (self.claim_for_copy(Use::Target, offset, bytes.len())?, self.0.copying.write());
        if let Some(on_gpu) = self.0.source.on_gpu() {
            let copy = Copying::plain(bytes.as_ptr().expose_provenance(), self.address() + offset, bytes.len());
            // SAFETY: the range is claimed and writable, and the source is borrowed until the copy has ended.
            return unsafe { on_gpu.copy(copy, Direction::ToGpu) };
        }
        // SAFETY: the range is claimed and writable, and the lock keeps away copies that would cut it into other words.
        let (head, words, tail) = unsafe { self.atomics(offset, bytes.len()) };
        let (first, rest) = bytes.split_at(head.len());
        let (middle, last) = rest.as_chunks();
        self.guarded(|| {
            fence(Ordering::Release);
            head.iter()
                .zip(first)
                .chain(tail.iter().zip(last))
                .for_each(|(to, from)| to.store(*from, Ordering::Relaxed));
            store_words(middle, words);
        })
    }

    /// Makes a copy, which fails if the memory is a file that has lost its pages.
    fn guarded(&self, copy: impl FnOnce()) -> Result<()> {
        if !self.is_file() {
            copy();
            return Ok(());
        }
        self.check_file(false)?;
        with_bus_errors(copy);
        self.check_file(false)
    }

    fn claim_for_copy(&self, usage: Use, offset: usize, len: usize) -> Result<Claim> {
        self.claim(usage, self.range(offset..offset.saturating_add(len))?)
    }

    /// A range as bytes up to the first aligned word, as words, and as the bytes that are left.
    ///
    /// # Safety
    ///
    /// The memory is the host's. The caller has a claim on the range, and uses it only as that allows.
    unsafe fn atomics(&self, offset: usize, len: usize) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
        if len == 0 {
            return (&[], &[], &[]);
        }
        let start = std::ptr::with_exposed_provenance::<AtomicU8>(self.address() + offset);
        // SAFETY: the claim keeps the bytes alive, and any of them make a valid atomic.
        unsafe { std::slice::from_raw_parts(start, len).align_to() }
    }
}
