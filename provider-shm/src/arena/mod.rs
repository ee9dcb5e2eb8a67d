//! Where an adapter's buffers live: one sparse file that peers map, so that moving them takes a single copy.
//!
//! One file means one descriptor however many buffers there are. It is mapped in chunks. Small buffers share a chunk,
//! and a large one has its own. Free blocks hold zeros, and whole free pages take no memory.

mod buddy;
mod extents;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use buddy::{Block, Buddy};
use dat_core::Result;
use dat_core::provider::Memory;
use dat_core::provider::fork::Process;
use extents::Extent;
pub use extents::Locator;
use locks::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::{self, Mapping};

const FILE_ORDER: u32 = 60;
/// The size of a chunk that buffers share: 16 MiB.
const CHUNK_ORDER: u32 = 24;
/// A cache line.
const SMALLEST_ORDER: u32 = 6;

pub struct Arena {
    file: Arc<File>,
    page_size: usize,
    process: Process,
    space: Mutex<Space>,
    holds: Mutex<Vec<Hold>>,
}

struct File {
    descriptor: OwnedFd,
    free: Mutex<Buddy>,
}

#[derive(Default)]
struct Space {
    /// The free parts of the chunks that buffers share.
    free: Buddy,
    /// By their offset in the file.
    chunks: BTreeMap<u64, Arc<Chunk>>,
}

/// A chunk's part of the file. Dropping it empties that, for another chunk.
struct FileRange {
    file: Arc<File>,
    block: Block,
}

struct Chunk {
    mapping: Mapping,
    range: Arc<FileRange>,
}

/// Keeps a part of the file from being reused while a peer may still touch it through its own mapping.
struct Hold {
    _range: Arc<FileRange>,
    is_needed: Box<dyn Fn() -> bool + Send>,
}

impl File {
    fn punch(&self, offset: u64, len: u64) -> bool {
        let punched = fallocate(&self.descriptor, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len);
        punched.inspect_err(|error| log::warn!("{len} bytes stay in use until the adapter closes: {error}")).is_ok()
    }
}

impl Drop for FileRange {
    fn drop(&mut self) {
        if self.file.punch(self.block.offset, self.block.size()) {
            let mut free = self.file.free.lock();
            let joined = free.join(self.block, FILE_ORDER);
            free.add(joined);
        }
    }
}

impl Chunk {
    fn addresses(&self) -> Range<u64> {
        let start = self.mapping.start().as_ptr().expose_provenance() as u64;
        start..start + self.mapping.len() as u64
    }

    fn address_of(&self, block: Block) -> u64 {
        self.addresses().start + (block.offset - self.range.block.offset)
    }

    /// Zeroes whole pages, and gives their memory back unless they have been detached.
    ///
    /// # Safety
    ///
    /// The pages lie in the chunk, and nothing uses them.
    unsafe fn clear(&self, pages: Range<u64>) {
        let mut end = pages.end;
        let punched =
            extents::shared_parts(&pages).into_iter().filter(|part| self.range.file.punch(part.offset, part.len));
        for part in punched.chain([Extent { address: pages.start, ..Extent::default() }]) {
            // SAFETY: this lies between two parts of the pages, or at one of their ends.
            unsafe { zero(part.address + part.len..end) };
            end = part.address;
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        extents::remove(&self.addresses());
    }
}

/// # Safety
///
/// The range is mapped, and nothing uses it.
unsafe fn zero(range: Range<u64>) {
    let start = ptr::with_exposed_provenance_mut::<u8>(range.start as usize);
    // SAFETY: the caller's promise.
    unsafe { start.write_bytes(0, (range.end - range.start) as usize) };
}

impl Arena {
    pub fn new() -> Result<Arc<Self>> {
        let whole =
            mapping::file_size_limit().checked_ilog2().map(|order| Block { order: order.min(FILE_ORDER), offset: 0 });
        let descriptor = mapping::create_file("udapl-buffers", whole.map_or(0, Block::size))?;
        let mut free = Buddy::default();
        whole.into_iter().for_each(|whole| free.add(whole));
        // SAFETY: the call has no preconditions. rustix's own reads /proc, and panics in a process that changed user.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (file, (space, holds)) = (Arc::new(File { descriptor, free: Mutex::new(free) }), Default::default());
        Ok(Arc::new(Self { file, page_size, process: Process::current(), space, holds }))
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.descriptor.as_fd()
    }

    pub fn locator(&self) -> Locator {
        Locator::new(self.file().as_raw_fd())
    }

    /// A forked child shares the file, and must neither use nor empty any part of it.
    fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// `None` if the file has no room, which takes a low `ulimit -f`.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Result<Box<dyn Memory>>> {
        if self.is_inherited() {
            return None;
        }
        self.release_holds();
        let order = len.checked_next_power_of_two()?.ilog2().max(SMALLEST_ORDER);
        let mut space = self.space.lock();
        let block = match space.free.take(order) {
            Some(block) => block,
            None => {
                let whole = self.file.free.lock().take(order.max(CHUNK_ORDER))?;
                let chunk_len = len.next_multiple_of(self.page_size).max(1 << CHUNK_ORDER);
                match self.map_chunk(whole, chunk_len) {
                    Ok(chunk) => space.chunks.insert(whole.offset, Arc::new(chunk)),
                    Err(error) => return Some(Err(error)),
                };
                space.free.split(whole, order)
            }
        };
        let chunk = space.chunks.range(..=block.offset).next_back()?.1.clone();
        Some(Ok(Box::new(Allocation { arena: self.clone(), chunk, block })))
    }

    fn map_chunk(&self, block: Block, len: usize) -> Result<Chunk> {
        let range = Arc::new(FileRange { file: self.file.clone(), block });
        let chunk = Chunk { mapping: Mapping::new(self.file(), block.offset, len)?, range };
        let (address, file) = (chunk.addresses().start, self.file().as_raw_fd());
        // SAFETY: the chunk keeps the mapping and the file, and removes the extent before it drops them.
        unsafe { extents::add(Extent { address, len: len as u64, file, offset: block.offset }) };
        Ok(chunk)
    }

    fn free(&self, chunk: &Chunk, block: Block) {
        let page_size = self.page_size as u64;
        let (start, end) = (chunk.address_of(block), chunk.addresses().end);
        let range = start..end.min(start + block.size());
        // SAFETY: the block lies in the chunk, and its allocation has been dropped.
        unsafe { if block.size() < page_size { zero(range) } else { chunk.clear(range) } };
        let mut space = self.space.lock();
        let joined = space.free.join(block, CHUNK_ORDER);
        if joined.order >= CHUNK_ORDER {
            space.chunks.remove(&joined.offset);
            return;
        }
        if block.size() < page_size && joined.size() >= page_size {
            let page = start - start % page_size;
            // SAFETY: the page lies in the joined block, which no allocation can take while the lock is held.
            unsafe { chunk.clear(page..page + page_size) };
        }
        space.free.add(joined);
    }

    /// The whole pages that a range touches.
    pub fn pages_of(&self, range: &Range<u64>) -> Range<u64> {
        let page_size = self.page_size as u64;
        range.start - range.start % page_size..range.end.checked_next_multiple_of(page_size).unwrap_or(u64::MAX)
    }

    /// Takes whole pages of one chunk out of every peer's reach, keeping their contents. What a peer still has mapped is
    /// not reused for as long as `is_needed` holds.
    pub fn detach(&self, pages: &Range<u64>, is_needed: impl Fn() -> bool + Send + 'static) -> Result<()> {
        let chunk = self.space.lock().chunks.values().find(|chunk| chunk.addresses().contains(&pages.start)).cloned();
        let Some(chunk) = chunk else { return Ok(()) };
        extents::detach(&(pages.start..pages.end.min(chunk.addresses().end)), self.page_size)?;
        self.holds.lock().push(Hold { _range: chunk.range.clone(), is_needed: Box::new(is_needed) });
        Ok(())
    }

    /// Gives back what was held for peers that have since resumed or exited.
    pub fn release_holds(&self) {
        let released: Vec<Hold> = self.holds.lock().extract_if(.., |hold| !(hold.is_needed)()).collect();
        drop(released);
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget((std::mem::take(self.space.get_mut()), std::mem::take(self.holds.get_mut())));
        }
    }
}

struct Allocation {
    arena: Arc<Arena>,
    chunk: Arc<Chunk>,
    block: Block,
}

// SAFETY: the block was free, and so holds zeros. It is a power of two of at least 64 bytes, and aligned to that or to
// a page. The chunk keeps as much of it mapped as was asked for, rounded up to a page.
unsafe impl Memory for Allocation {
    fn base(&self) -> NonNull<u8> {
        // SAFETY: the block starts within the chunk's mapping.
        unsafe { self.chunk.mapping.start().add((self.block.offset - self.chunk.range.block.offset) as usize) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.arena.is_inherited() {
            self.arena.free(&self.chunk, self.block);
            self.arena.release_holds();
        }
    }
}
