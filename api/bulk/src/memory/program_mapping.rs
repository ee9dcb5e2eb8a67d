//! Registered bytes that turn out to lie in a file which the program has mapped.

use std::ffi::c_void;
use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::ptr::with_exposed_provenance_mut;

use locks::Mutex;

use super::areas::Area;
use super::bus_errors::{Watch, page_size};
use super::file::{Damage, is_sparse_on_full_disk};
use crate::Result;

/// The names of shared memory that cannot shrink: anonymous, System V's, and the shm provider's.
const FIXED_SIZE: [&str; 4] = ["/dev/zero", "/anon_hugepage", "/SYSV", "/memfd:udapl-buffers"];

pub(super) struct ProgramMapping {
    /// It is dropped before the mapping that it watches.
    watch: Watch,
    /// A second mapping for transfers, so that a fault replaces no page of the program's. A private one can have none.
    alias: Option<Alias>,
    pages: Range<usize>,
    /// The name that it had when it was registered, and a path that last led to the file, if any does.
    name: PathBuf,
    path: Mutex<Option<PathBuf>>,
    inode: u64,
    /// The length that the file needs in order to hold all the bytes.
    end: u64,
}

struct Alias(Range<usize>);

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and transfers have ended.
        unsafe { libc::munmap(pointer(self.0.start), self.0.len()) };
    }
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

/// Whether they are the static data of the program or a library, which cannot run without that file anyway.
fn is_in_loaded_object(address: usize) -> bool {
    // SAFETY: zeros are a valid `Dl_info`, and the call writes only to that.
    unsafe { libc::dladdr(pointer(address), &mut std::mem::zeroed()) != 0 }
}

impl ProgramMapping {
    /// Gives `None` for ordinary memory.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped for as long as the result is used, other than to be dropped.
    pub unsafe fn find(bytes: Range<usize>) -> Option<Self> {
        let area_at = |address| {
            let unknown = |error: &_| log::debug!("cannot tell whether registered memory is a mapped file: {error}");
            Area::at(address).inspect_err(unknown).ok().filter(|area| area.inode != 0)
        };
        let last = bytes.clone().next_back()?;
        let area = area_at(bytes.start)?;
        let origin = |area: &Area| (area.inode, area.offset.wrapping_sub(area.addresses.start as u64));
        let is_one_file = area.addresses.contains(&last) || origin(&area_at(last)?) == origin(&area);
        let has_fixed_size = FIXED_SIZE.iter().any(|name| area.path.to_string_lossy().starts_with(name));
        let is_device = || fs::metadata(&area.path).is_ok_and(|file| !file.is_file());
        if !is_one_file || has_fixed_size || !area.path.is_absolute() || is_in_loaded_object(last) || is_device() {
            return None;
        }
        let pages = bytes.start - bytes.start % page_size()..bytes.end.next_multiple_of(page_size());
        // SAFETY: with an old size of 0, the call only maps the same pages again, at an address that is free.
        let again = || unsafe { libc::mremap(pointer(pages.start), 0, pages.len(), libc::MREMAP_MAYMOVE) };
        let alias = area.is_shared.then(again).filter(|start| *start != libc::MAP_FAILED);
        let alias = alias.map(|start| Alias(start.expose_provenance()..start.addr() + pages.len()));
        // SAFETY: the alias outlives the watch. Of the program's pages, only those that it could not touch are replaced.
        let watch =
            unsafe { alias.as_ref().map_or_else(|| Watch::in_place(pages.clone()), |it| Watch::new(it.0.clone())) };
        let end = area.offset + (bytes.end - area.addresses.start) as u64;
        Some(Self {
            watch,
            alias,
            pages,
            path: Mutex::new(Some(area.path.clone())),
            name: area.path,
            inode: area.inode,
            end,
        })
    }

    /// The address by which batches and copies reach a byte of the program's.
    pub fn for_transfers(&self, address: usize) -> usize {
        self.alias.as_ref().map_or(address, |alias| alias.0.start + (address - self.pages.start))
    }

    /// As [`MappedFile::check`](super::file::MappedFile::check). It keeps no descriptor, since a program may register
    /// thousands of tensors of one file.
    pub fn check(&self, is_suspect: bool) -> Result<()> {
        let has_faulted = self.watch.has_faulted();
        self.discard_replacements();
        let len = self.metadata().map(|file| file.len());
        let has_lost_page = has_faulted || (len.is_none() && self.has_lost_last_page());
        let file = (has_lost_page || is_suspect).then(|| self.open()).flatten();
        let is_disk_full = file.as_ref().is_some_and(is_sparse_on_full_disk);
        Damage { needed: self.end, len, is_disk_full, has_lost_page }.check()
    }

    fn metadata(&self) -> Option<Metadata> {
        let mut path = self.path.lock();
        self.metadata_at(path.as_ref()?).or_else(|| {
            *path = self.find_path().ok()?;
            self.metadata_at(path.as_ref()?)
        })
    }

    /// Finds a file that has been renamed by its new name, and one that has no name among the program's descriptors.
    fn find_path(&self) -> std::io::Result<Option<PathBuf>> {
        let area = Area::at(self.pages.start)?;
        let name = if area.inode == self.inode { area.path } else { self.name.clone() };
        let descriptors = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path());
        let same_name = descriptors.filter(|link| fs::read_link(link).is_ok_and(|path| path == name));
        Ok(std::iter::once(name.clone()).chain(same_name).find(|path| self.metadata_at(path).is_some()))
    }

    fn metadata_at(&self, path: &Path) -> Option<Metadata> {
        fs::metadata(path).ok().filter(|file| file.ino() == self.inode)
    }

    fn has_lost_last_page(&self) -> bool {
        // SAFETY: the call changes no byte, and fails where a load would raise `SIGBUS`.
        let status = unsafe { libc::madvise(pointer(self.pages.end - page_size()), 1, libc::MADV_POPULATE_READ) };
        status != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
    }

    fn open(&self) -> Option<File> {
        let path = self.path.lock().clone()?;
        // Closing any other kind of descriptor would release the program's locks on the file.
        File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()
    }

    /// Has the pages that were replaced fault again, so that they hold no memory and the program never reads them.
    pub fn discard_replacements(&self) {
        if !self.watch.has_faulted() {
            return;
        }
        if let Some(Alias(alias)) = &self.alias {
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: it replaces only the alias, with the pages that that had at first.
            unsafe { libc::mremap(pointer(self.pages.start), 0, alias.len(), flags, pointer(alias.start)) };
            return;
        }
        let mut next = self.pages.start;
        while let Some(area) = (next < self.pages.end).then(|| Area::at(next).ok()).flatten() {
            let end = area.addresses.end.min(self.pages.end);
            if area.inode == 0 {
                // SAFETY: all these pages were the file's, so those that are not have been replaced.
                unsafe { map_empty_file(next..end) };
            }
            next = end;
        }
    }
}

/// Makes pages raise `SIGBUS`.
///
/// # Safety
///
/// Nothing needs their contents.
unsafe fn map_empty_file(pages: Range<usize>) {
    let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_FIXED | libc::MAP_PRIVATE);
    // SAFETY: the name is a C string, nothing else owns the new descriptor, and the caller gives up the pages.
    unsafe {
        let descriptor = libc::memfd_create(c"lost-pages".as_ptr(), libc::MFD_CLOEXEC);
        if descriptor >= 0 {
            let file = OwnedFd::from_raw_fd(descriptor);
            libc::mmap(pointer(pages.start), pages.len(), rights, flags, file.as_raw_fd(), 0);
        }
    }
}
