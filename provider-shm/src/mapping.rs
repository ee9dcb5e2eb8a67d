//! Memory files, and mappings of them.

use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};

use dat_core::{Error, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// The largest file that can be made without `SIGXFSZ`.
pub fn file_size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Makes a sparse file whose size is sealed.
pub fn create_file(name: &str, size: u64) -> Result<OwnedFd> {
    if size > file_size_limit() {
        let detail =
            format!("{size} bytes are needed and the limit is {}; raise it with `ulimit -f`", file_size_limit());
        return Err(Error::Exhausted { resource: "file size", detail });
    }
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(|error| Error::os("memfd_create", error))?;
    fs::ftruncate(&file, size).map_err(|error| Error::os("ftruncate", error))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(|error| Error::os("sealing a memory file", error))?;
    Ok(file)
}

/// The identity and size of a peer's file. One that could shrink is refused: touching its mapping could raise `SIGBUS`.
pub fn inspect_file(file: &OwnedFd) -> Result<(u64, u64)> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(Error::Provider("the peer passed a file that is not sealed shared memory".into()));
    }
    let status = fs::fstat(file).map_err(|error| Error::os("fstat", error))?;
    Ok((status.st_ino, status.st_size as u64))
}

/// A shared, writable mapping.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and this type only hands out its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset) };
        let start = NonNull::new(start.map_err(|error| Error::os("mmap", error))?.cast());
        Ok(Self { start: start.ok_or_else(|| Error::Provider("mmap returned the null address".into()))?, len })
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and whatever points into it keeps this value alive.
        if let Err(error) = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) } {
            log::error!("leaking a mapping of {} bytes: {error}", self.len);
        }
    }
}
