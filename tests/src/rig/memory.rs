//! Test data, and the two kinds of memory: the library's and the consumer's own.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use udapl::raw::{Region, Segment};
use udapl::{Access, Binding, Exposed, RemoteMemory, Zone};

use super::Rig;
use crate::outcome::Outcome;

pub(crate) const EVERY_RIGHT: Access = Access::all();

/// Unregistered bytes on each side of a heap region. A multiple of 8, for atomics, but not of a cache line.
const MARGIN: usize = 200;
const MARGIN_BYTE: u8 = 0xa5;

/// Bytes that differ with the seed and with the offset, so that stale and misplaced data both show.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    let mut state = seed.wrapping_add(1).wrapping_mul(0xd6e8_feb8_6659_fd93);
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        *word = (state ^ state >> 29).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

#[track_caller]
pub(crate) fn same_bytes(actual: &[u8], expected: &[u8]) -> Outcome {
    if actual == expected {
        return Ok(());
    }
    check!(actual.len() == expected.len(), "there are {} bytes, not {}", actual.len(), expected.len());
    let wrong = || actual.iter().zip(expected).map(|(actual, expected)| actual != expected);
    let (first, count) = (wrong().take_while(|wrong| !wrong).count(), wrong().filter(|wrong| *wrong).count());
    fail!("{count} of {} bytes are wrong, the first at offset {first}", actual.len())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Library,
    Heap,
}

impl Kind {
    pub const BOTH: [Self; 2] = [Self::Library, Self::Heap];
}

/// An allocation that is reached only through raw pointers, since a provider may write to it at any time.
struct Block(NonNull<[u8]>);

// SAFETY: the allocation is plain bytes that belong to no thread.
unsafe impl Send for Block {}
// SAFETY: cases order their copies by completions and by meeting the other side.
unsafe impl Sync for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and the rig has closed the adapter, which ended all access.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Registered zeros on the ordinary heap, between unregistered margins.
#[derive(Clone)]
pub(crate) struct Heap {
    pub region: Region,
    block: Arc<Block>,
    len: usize,
}

/// A part of a [`Heap`], or of its margins.
#[derive(Clone, Copy)]
pub(crate) struct Piece(Segment);

impl Piece {
    pub fn segment(&self) -> Segment {
        self.0
    }

    pub fn with_key(self, key: u32) -> Self {
        Self(Segment { key, ..self.0 })
    }
}

impl Heap {
    /// The address of `len` bytes at `offset` from the start of the leading margin.
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.block.0.len(), "a case reached outside its own memory");
        self.block.0.as_ptr().cast::<u8>().wrapping_add(offset)
    }

    fn copy_out(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fence(Ordering::SeqCst);
        // SAFETY: `pointer` checks the range, and the vector is another allocation.
        unsafe { self.pointer(offset, len).copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
        fence(Ordering::SeqCst);
        bytes
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.copy_out(MARGIN + offset, len)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `pointer` checks the range, and nothing borrows the block, so `bytes` lie elsewhere.
        unsafe { self.pointer(MARGIN + offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        fence(Ordering::SeqCst);
    }

    pub fn piece(&self, offset: usize, len: usize) -> Piece {
        let address = self.pointer(MARGIN + offset, len).expose_provenance() as u64;
        Piece(Segment { address, len: len as u32, key: self.region.local_key() })
    }

    #[track_caller]
    pub fn check_margins(&self) -> Outcome {
        let margins = [self.copy_out(0, MARGIN), self.read(self.len, MARGIN)].concat();
        check!(margins.iter().all(|byte| *byte == MARGIN_BYTE), "memory beside the registered range was written");
        Ok(())
    }
}

/// Memory of either kind for the other side's writes, reads and atomics.
pub(crate) enum Target {
    Library(Exposed),
    Heap(Heap),
}

impl Rig {
    #[track_caller]
    pub fn heap(&self, len: usize, access: Access) -> Outcome<Heap> {
        self.heap_in(&self.zone, len, access)
    }

    #[track_caller]
    pub fn heap_in(&self, zone: &Zone, len: usize, access: Access) -> Outcome<Heap> {
        let mut bytes = vec![0; len + 2 * MARGIN].into_boxed_slice();
        bytes[..MARGIN].fill(MARGIN_BYTE);
        bytes[MARGIN + len..].fill(MARGIN_BYTE);
        let block = self.keep(Arc::new(Block(NonNull::from(Box::leak(bytes)))));
        // SAFETY: the range lies in the block, which the rig keeps until it has closed the adapter.
        let region = unsafe { zone.register(block.0.as_ptr().cast::<u8>().add(MARGIN), len, access) }?;
        Ok(Heap { region: self.keep(region), block, len })
    }

    /// `len` zeros.
    #[track_caller]
    pub fn target(&self, kind: Kind, len: usize, access: Access) -> Outcome<Target> {
        self.target_in(&self.zone, kind, len, access)
    }

    #[track_caller]
    pub fn target_in(&self, zone: &Zone, kind: Kind, len: usize, access: Access) -> Outcome<Target> {
        Ok(match kind {
            Kind::Library => Target::Library(self.keep(zone.expose(len, access)?)),
            Kind::Heap => Target::Heap(self.heap_in(zone, len, access | Access::LOCAL_WRITE)?),
        })
    }

    /// Makes a target with every right that holds `contents`, and tells the other side of it.
    #[track_caller]
    pub fn offer(&self, kind: Kind, contents: &[u8]) -> Outcome<Target> {
        let target = self.target(kind, contents.len(), EVERY_RIGHT)?;
        target.write(0, contents)?;
        self.tell_memory(target.remote());
        Ok(target)
    }
}

impl Target {
    pub fn remote(&self) -> RemoteMemory {
        match self {
            Self::Library(exposed) => exposed.remote(),
            Self::Heap(heap) => heap.region.remote(),
        }
    }

    #[track_caller]
    pub fn read(&self, offset: usize, len: usize) -> Outcome<Vec<u8>> {
        match self {
            Self::Library(exposed) => {
                let mut bytes = vec![0; len];
                exposed.read(offset, &mut bytes)?;
                Ok(bytes)
            }
            Self::Heap(heap) => Ok(heap.read(offset, len)),
        }
    }

    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Outcome {
        match self {
            Self::Library(exposed) => exposed.write(offset, bytes)?,
            Self::Heap(heap) => heap.write(offset, bytes),
        }
        Ok(())
    }

    /// Checks that it begins with `expected`, and that nothing beside it has been written.
    #[track_caller]
    pub fn holds(&self, expected: &[u8]) -> Outcome {
        same_bytes(&self.read(0, expected.len())?, expected)?;
        if let Self::Heap(heap) = self { heap.check_margins() } else { Ok(()) }
    }

    pub fn binding(&self, offset: usize, len: usize, access: Access) -> udapl::Result<Binding> {
        match self {
            Self::Library(exposed) => exposed.binding(offset, len, access),
            Self::Heap(heap) => heap.region.binding(offset, len, access),
        }
    }

    pub fn free(&self) -> udapl::Result<()> {
        match self {
            Self::Library(exposed) => exposed.free(),
            Self::Heap(heap) => heap.region.free(),
        }
    }
}
