//! Registered memory that peers may change at any time.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::{Access, Binding, Region, RemoteMemory, Zone};
use crate::provider::{load_words, store_words};
use crate::{Error, ObjectKind, Result};

/// Memory for peers to write, read and run atomics on. It is copied in and out, until it is taken back.
///
/// With [`ORDERED_WRITES`](crate::Abilities::ORDERED_WRITES), a write's last byte lands last: once a [`read`](Self::read) has
/// shown it, later reads show the rest.
#[derive(Clone, Debug)]
pub struct Exposed(Region);

impl Zone {
    /// Allocates `len` zeros that peers may use as `access` says. With no remote right, only windows reach it.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        self.allocate(len, access).map(|region| Exposed(Region(region)))
    }
}

impl Exposed {
    /// What a peer needs in order to reach it.
    pub fn remote(&self) -> RemoteMemory {
        self.0.remote()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.0.len
    }

    /// Copies bytes out, from `offset`.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (head_len, words) = self.split(offset, into.len())?;
        let last_at = (offset + into.len()) & !7;
        let (first, rest) = into.split_at_mut(head_len);
        let (middle, last) = rest.as_chunks_mut();
        self.read_part(offset, first);
        load_words(words, middle);
        self.read_part(last_at, last);
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in, at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (head_len, words) = self.split(offset, bytes.len())?;
        let (first, rest) = bytes.split_at(head_len);
        let (middle, last) = rest.as_chunks();
        fence(Ordering::Release);
        self.write_part(offset, first);
        store_words(middle, words);
        self.write_part((offset + bytes.len()) & !7, last);
        Ok(())
    }

    /// Reads the word at `offset`, a multiple of 8, in one step and in the byte order that atomics use.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64> {
        Ok(self.word(offset)?.load(Ordering::Acquire))
    }

    /// Writes the word at `offset`, a multiple of 8, in one step.
    #[inline]
    pub fn store(&self, offset: usize, value: u64) -> Result<()> {
        self.word(offset).map(|word| word.store(value, Ordering::Release))
    }

    /// Describes `len` bytes from `offset`, for [`Endpoint::bind`](crate::Endpoint::bind).
    pub fn binding(&self, offset: usize, len: usize, access: Access) -> Result<Binding> {
        self.0.binding(offset, len, access)
    }

    /// Ends peers' access now, unless a window is bound to it. It can still be read and written here. It fails as
    /// [`Region::free`] does.
    pub fn free(&self) -> Result<()> {
        self.0.free()
    }

    /// Ends peers' access as [`free`](Self::free) does, and gives the bytes as a plain slice. While a clone, a
    /// [`Binding`] or a bound window has the memory, it fails and changes nothing.
    pub fn take_back(&mut self) -> Result<&mut [u8]> {
        let header = &self.0.0.header;
        if header.adapter.inherited() {
            return Err(Error::Unsupported("taking back memory in a forked child"));
        }
        self.0.revoke_lapsed_windows()?;
        let check_sole = || header.has_one_user().then_some(()).ok_or(Error::InUse(ObjectKind::Region));
        match check_sole().and_then(|()| self.free()) {
            Ok(()) | Err(Error::Freed(ObjectKind::Region)) => check_sole()?,
            Err(error) => return Err(error),
        }
        let start = std::ptr::with_exposed_provenance_mut(self.0.0.address as usize);
        // SAFETY: the region owns these initialised bytes, and has been revoked. This is its only handle, and the slice
        // borrows it.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, self.size()) })
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        let start = std::ptr::with_exposed_provenance(self.0.0.address as usize);
        // SAFETY: the region owns this memory, which is aligned, initialised and a whole number of words. Safe code
        // reaches it only through these atomics.
        unsafe { std::slice::from_raw_parts(start, self.size().div_ceil(8)) }
    }

    #[inline]
    fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.0.0.check_range(offset, 8)?;
        if !offset.is_multiple_of(8) {
            return Err(Error::invalid("offset", format!("{offset} is not a multiple of 8")));
        }
        Ok(&self.words()[offset / 8])
    }

    /// How many bytes of a range come before its first whole word, and the words from there on.
    #[inline]
    fn split(&self, offset: usize, len: usize) -> Result<(usize, &[AtomicU64])> {
        self.0.0.check_range(offset, len)?;
        Ok(((offset.wrapping_neg() % 8).min(len), &self.words()[offset.div_ceil(8)..]))
    }

    /// Copies part of one word. Only accesses of one size keep concurrent copies free of undefined behaviour.
    #[inline]
    fn read_part(&self, offset: usize, into: &mut [u8]) {
        if !into.is_empty() {
            let word = self.words()[offset / 8].load(Ordering::Relaxed).to_ne_bytes();
            into.copy_from_slice(&word[offset % 8..][..into.len()]);
        }
    }

    #[inline]
    fn write_part(&self, offset: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            let _ = self.words()[offset / 8].fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| {
                let mut new = old.to_ne_bytes();
                new[offset % 8..][..bytes.len()].copy_from_slice(bytes);
                Some(u64::from_ne_bytes(new))
            });
        }
    }
}
