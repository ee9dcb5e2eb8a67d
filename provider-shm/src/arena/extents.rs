//! Which of this process's addresses are shared with which part of an arena's file, and how they stop being so.
//!
//! Mapping the same part of the file privately, in the same place, changes no byte and loses no concurrent write. From
//! then on a write to a page gives this process its own copy. That keeps a forked child from its parent's buffers, and
//! a stopped peer from memory that has been revoked.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::{io, ptr};

use dat_core::{Error, Result};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

/// Whole pages that are mapped shared.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub address: u64,
    pub len: u64,
    pub file: RawFd,
    pub offset: u64,
}

/// By address. It covers all arenas, for the sake of a fork.
type Table = BTreeMap<u64, Extent>;
static TABLE: RwLock<Table> = RwLock::new(BTreeMap::new());
/// Counts the table's changes.
static GENERATION: AtomicU64 = AtomicU64::new(1);

fn read() -> RwLockReadGuard<'static, Table> {
    TABLE.read().unwrap_or_else(PoisonError::into_inner)
}

fn write() -> RwLockWriteGuard<'static, Table> {
    let table = TABLE.write().unwrap_or_else(PoisonError::into_inner);
    GENERATION.fetch_add(1, Ordering::SeqCst);
    table
}

impl Extent {
    fn end(&self) -> u64 {
        self.address + self.len
    }

    #[inline]
    fn locate(&self, address: u64, len: u64) -> Option<u64> {
        let within = address.checked_sub(self.address)?;
        (within < self.len && len <= self.len - within).then(|| self.offset + within)
    }

    fn part(&self, range: &Range<u64>) -> Option<Self> {
        let (address, end) = (range.start.max(self.address), range.end.min(self.end()));
        (address < end).then(|| Self {
            address,
            len: end - address,
            offset: self.offset + (address - self.address),
            ..*self
        })
    }

    fn start(&self) -> *mut std::ffi::c_void {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// # Safety
    ///
    /// It is in the table, which is locked.
    unsafe fn make_private(&self) -> rustix::io::Result<()> {
        let (len, rights) = (self.len as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: an extent leaves the table before its file is closed or its mapping removed. What replaces the mapping
        // shows the same bytes, and is made elsewhere first, so that a failure leaves the old one in place.
        unsafe {
            let file = BorrowedFd::borrow_raw(self.file);
            let new =
                mm::mmap(ptr::null_mut(), len, rights, MapFlags::PRIVATE | MapFlags::NORESERVE, file, self.offset)?;
            let moved = mm::mremap_fixed(new, len, len, MremapFlags::MAYMOVE, self.start());
            moved.map(drop).or_else(|error| mm::munmap(new, len).and(Err(error)))
        }
    }
}

fn overlapping(table: &Table, range: &Range<u64>) -> Vec<Extent> {
    table.range(..range.end).rev().map(|(_, extent)| *extent).take_while(|extent| extent.end() > range.start).collect()
}

/// Takes `range` out of an extent of the table.
fn cut(table: &mut Table, extent: &Extent, range: &Range<u64>) {
    table.remove(&extent.address);
    let rest = [0..range.start, range.end..u64::MAX].map(|outside| extent.part(&outside));
    table.extend(rest.into_iter().flatten().map(|part| (part.address, part)));
}

/// # Safety
///
/// The extent describes a mapping of this crate's, and is [removed](remove) before that mapping or its file is.
pub unsafe fn add(extent: Extent) {
    // A `Once` could be inherited half-way. Threads that race add the handlers twice, which those allow for.
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.load(Ordering::Acquire) {
        // SAFETY: the handlers take no argument, and the C library forgets them if this code is unloaded.
        if unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } != 0 {
            log::warn!("a forked child will share this process's buffers: there is no memory for a fork handler");
        }
        HAS_HANDLERS.store(true, Ordering::Release);
    }
    write().insert(extent.address, extent);
}

pub fn remove(range: &Range<u64>) {
    let mut table = write();
    overlapping(&table, range).iter().for_each(|extent| cut(&mut table, extent, range));
}

/// The parts of `range` that are shared, from the last to the first.
pub fn shared_parts(range: &Range<u64>) -> Vec<Extent> {
    overlapping(&read(), range).iter().filter_map(|extent| extent.part(range)).collect()
}

/// Gives this process its own copy of whole pages, which no other mapping of the file reaches.
pub fn detach(pages: &Range<u64>, page_size: usize) -> Result<()> {
    let mut table = write();
    for extent in overlapping(&table, pages) {
        // SAFETY: the part is of an extent in the table, which is locked.
        let remapped = extent.part(pages).map_or(Ok(()), |part| unsafe { part.make_private() });
        remapped.map_err(|error| Error::os("mmap", error))?;
        cut(&mut table, &extent, pages);
    }
    drop(table);
    pages.clone().step_by(page_size).try_for_each(copy_on_write)
}

/// Has the kernel add 0 to a word of the page, atomically. Other threads may hold references into the page, so this
/// code cannot write to it, and `MADV_POPULATE_WRITE` needs Linux 5.14.
fn copy_on_write(page: u64) -> Result<()> {
    let (word, add_zero) = (page as usize, libc::FUTEX_OP_ADD << 28);
    // SAFETY: the call changes no byte, and the kernel checks the address.
    match unsafe {
        libc::syscall(libc::SYS_futex, word, libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG, 0, 0, word, add_zero)
    } {
        -1 => Err(Error::os("copying a page that a peer is using", io::Error::last_os_error())),
        _ => Ok(()),
    }
}

thread_local! {
    static LOCKED_FOR_FORK: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, Table>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    LOCKED_FOR_FORK.set(LOCKED_FOR_FORK.take().or_else(|| Some(ManuallyDrop::new(write()))));
}

extern "C" fn in_parent() {
    drop(LOCKED_FOR_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut table) = LOCKED_FOR_FORK.take().map(ManuallyDrop::into_inner) else { return };
    // The allocator may not be usable yet, so the table's memory is not freed.
    for extent in ManuallyDrop::new(std::mem::take(&mut *table)).values() {
        // SAFETY: the extent was in the table at the fork, and the child has no other thread. A write that faults is the
        // last resort, and better than one that changes the parent's bytes.
        let _ = unsafe {
            extent.make_private().or_else(|_| mm::mprotect(extent.start(), extent.len as usize, MprotectFlags::READ))
        };
    }
}

/// Finds addresses in one arena's file, remembering the last extent and the last gap between two that it found.
pub struct Locator {
    file: RawFd,
    last: Extent,
    gap: Range<u64>,
    generation: u64,
}

impl Locator {
    pub fn new(file: RawFd) -> Self {
        Self { file, last: Extent::default(), gap: 0..0, generation: 0 }
    }

    /// The place in the file of memory that lies wholly in one extent.
    #[inline]
    pub fn locate(&mut self, address: u64, len: u64) -> Option<u64> {
        if GENERATION.load(Ordering::Acquire) == self.generation {
            let offset = self.last.locate(address, len);
            if offset.is_some() || self.gap.contains(&address) {
                return offset;
            }
        }
        self.search(address, len)
    }

    #[cold]
    fn search(&mut self, address: u64, len: u64) -> Option<u64> {
        let table = read();
        let generation = GENERATION.load(Ordering::Acquire);
        if std::mem::replace(&mut self.generation, generation) != generation {
            (self.last, self.gap) = (Extent::default(), 0..0);
        }
        match table.range(..=address).next_back().map_or_else(Extent::default, |(_, extent)| *extent) {
            below if address >= below.end() => {
                self.gap = below.end()..table.range(address..).next().map_or(u64::MAX, |(next, _)| *next);
            }
            within if within.file == self.file => self.last = within,
            foreign => self.gap = foreign.address..foreign.end(),
        }
        self.last.locate(address, len)
    }
}
