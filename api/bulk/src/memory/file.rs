//! A mapped file, which can lose its pages while it is in use.

use std::fs::File;
use std::io;

use memmap2::{MmapOptions, MmapRaw};

use super::bus_errors::Watch;
use crate::{Error, Result};

pub(super) struct MappedFile {
    /// It is dropped before the mapping that it watches.
    watch: Watch,
    for_transfers: MmapRaw,
    /// A fault replaces pages of the other mapping, and the program must not take those for the file's.
    for_program: MmapRaw,
    file: File,
    is_writable: bool,
}

impl MappedFile {
    pub fn new(file: &File, is_writable: bool) -> Result<Self> {
        let failed = |error: io::Error| {
            let modes = if is_writable { "reading and writing" } else { "reading" };
            Error::io(error.kind(), format_args!("cannot map the file, which must be open for {modes}: {error}"))
        };
        let metadata = file.metadata().map_err(failed)?;
        if !metadata.is_file() {
            return Err(Error::invalid("only a regular file can be mapped"));
        }
        let mut options = MmapOptions::new();
        options.len(metadata.len().try_into().map_err(|_| Error::invalid("the file is too long to map"))?);
        let map = || if is_writable { options.map_raw(file) } else { options.map_raw_read_only(file) };
        let (for_transfers, for_program) = (map().map_err(failed)?, map().map_err(failed)?);
        let file = file.try_clone().map_err(|error| dat_core::Error::os("keeping the mapped file open", error))?;
        let start = for_transfers.as_ptr().expose_provenance();
        // SAFETY: the range is all of a mapping that outlives the watch. A file's bytes are never given as a slice.
        let watch = unsafe { Watch::new(start..start + for_transfers.len()) };
        Ok(Self { watch, for_transfers, for_program, file, is_writable })
    }

    /// The bytes that batches and copies use.
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.for_transfers.as_mut_ptr(), self.for_transfers.len())
    }

    pub fn program_start(&self) -> *mut u8 {
        self.for_program.as_mut_ptr()
    }

    /// Succeeds if the copies that have finished so far did reach the file.
    ///
    /// A copy that the kernel makes for a socket gets an error in place of a signal, and that only breaks the connection.
    /// `is_suspect` says that one has broken.
    pub fn check(&self, is_suspect: bool) -> Result<()> {
        let has_faulted = self.watch.has_faulted();
        if has_faulted {
            self.watch.discard_replacements(&self.file, self.is_writable);
        }
        let unreadable = |error: io::Error| Error::io(error.kind(), format_args!("the mapped file is lost: {error}"));
        let (needed, len) = (self.for_transfers.len() as u64, self.file.metadata().map_err(unreadable)?.len());
        let is_disk_full = (has_faulted || is_suspect) && is_sparse_on_full_disk(&self.file);
        Damage { needed, len: Some(len), is_disk_full, has_lost_page: has_faulted }.check()
    }
}

/// What is known to be wrong with a mapped file.
pub(super) struct Damage {
    /// The length that holds all the registered bytes, and the one that it has.
    pub needed: u64,
    pub len: Option<u64>,
    pub is_disk_full: bool,
    pub has_lost_page: bool,
}

impl Damage {
    pub fn check(self) -> Result<()> {
        // Neither the rest of the file's last page nor the pages that a card has locked give a fault.
        let (kind, cause) = if let Some(len) = self.len.filter(|len| *len < self.needed) {
            (io::ErrorKind::UnexpectedEof, format!("has been truncated to {len} bytes, and needs {}", self.needed))
        } else if self.is_disk_full {
            (io::ErrorKind::StorageFull, "is sparse, and its disk is full".into())
        } else if self.has_lost_page {
            (io::ErrorKind::Other, "has lost a page: it was truncated, or its disk was full or failed".into())
        } else {
            return Ok(());
        };
        Err(Error::io(kind, format_args!("the mapped file {cause}; map it again once that is mended")))
    }
}

#[cfg(unix)]
pub(super) fn is_sparse_on_full_disk(file: &File) -> bool {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;

    // SAFETY: zeros are a valid `statvfs`, and the call writes only to that.
    let is_full = unsafe {
        let mut disk: libc::statvfs = std::mem::zeroed();
        // A file system with no limit reports no blocks at all.
        libc::fstatvfs(file.as_raw_fd(), &mut disk) == 0 && disk.f_blocks > 0 && disk.f_bavail == 0
    };
    is_full && file.metadata().is_ok_and(|file| file.blocks() * 512 < file.len())
}

#[cfg(not(unix))]
fn is_sparse_on_full_disk(_: &File) -> bool {
    false
}
