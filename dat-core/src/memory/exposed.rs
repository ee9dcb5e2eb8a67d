//! Registered memory that peers may change at any time.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::{Access, Binding, Region, RemoteMemory, Zone};
use crate::{Error, ObjectKind, Result};

/// Memory for peers to write, read and run atomics on. It is copied in and out, until it is taken back.
///
/// A write's last byte lands last: once a [`read`](Self::read) has shown it, later reads show the rest.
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
        self.each_word(offset, into.len(), |word, within, part| {
            let bytes = word.load(Ordering::Relaxed).to_ne_bytes();
            match <&mut [u8; 8]>::try_from(&mut into[part.clone()]) {
                Ok(whole) => *whole = bytes,
                Err(_) => into[part].copy_from_slice(&bytes[within]),
            }
        })?;
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in, at `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        fence(Ordering::Release);
        self.each_word(offset, bytes.len(), |word, within, part| match bytes[part.clone()].try_into() {
            Ok(whole) => word.store(u64::from_ne_bytes(whole), Ordering::Relaxed),
            Err(_) => {
                let _ = word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| {
                    let mut new = old.to_ne_bytes();
                    new[within.clone()].copy_from_slice(&bytes[part.clone()]);
                    Some(u64::from_ne_bytes(new))
                });
            }
        })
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

    /// Visits each word of a range with the bytes of it that count, and their place in the range. Accesses of one size
    /// only keep concurrent copies free of undefined behaviour.
    #[inline]
    fn each_word(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(&AtomicU64, Range<usize>, Range<usize>),
    ) -> Result<()> {
        self.0.0.check_range(offset, len)?;
        let (mut done, mut skip) = (0, offset % 8);
        for word in &self.words()[offset / 8..(offset + len).div_ceil(8)] {
            let take = (8 - skip).min(len - done);
            visit(word, skip..skip + take, done..done + take);
            (done, skip) = (done + take, 0);
        }
        Ok(())
    }
}
