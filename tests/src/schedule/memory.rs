//! The bytes that work moves, and the memory that holds them.

use std::cell::Cell;
use std::sync::LazyLock;

use udapl::raw::{Region, Segment};
use udapl::{Access, Buffer, Pool, Zone};

use super::generate::LONGEST;
use super::plan::{Content, Local, Source};
use crate::outcome::Outcome;

/// Fills memory that nothing has written yet.
pub(super) const UNTOUCHED: u8 = 0xcc;
/// Fills memory once it has been revoked or handed back. No peer may ever see it or change it.
pub(super) const POISON: u8 = 0xee;

/// More than any schedule needs. Only the pages that are used take memory.
const HEAP_LEN: usize = 64 << 20;
const POOLS: [(usize, usize); 4] = [(128, 128), (32, 2 << 10), (32, 16 << 10), (16, 48 << 10)];

impl Content {
    pub fn bytes(&self, len: usize) -> &[u8] {
        static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let (mut rng, mut noise) = (fastrand::Rng::with_seed(0), vec![0; LONGEST + (1 << 16)]);
            for word in noise.as_chunks_mut().0 {
                *word = (rng.u64(..) & 0x7f7f_7f7f_7f7f_7f7f).to_ne_bytes();
            }
            noise
        });
        match self {
            Self::Noise(start) => &NOISE[usize::from(*start)..][..len],
            Self::Word(word) => word,
        }
    }
}

/// The place of the first byte that is not `filler`.
pub(super) fn first_other(bytes: &[u8], filler: u8) -> Option<usize> {
    // Comparing the bytes with themselves, one along, is quick in a build that is not optimised too.
    let uniform = bytes.first().is_none_or(|first| *first == filler && bytes[1..] == bytes[..bytes.len() - 1]);
    if uniform { None } else { bytes.iter().position(|byte| *byte != filler) }
}

/// Memory that the library or a peer may also reach, so that it is only ever copied in and out.
#[derive(Clone, Default)]
pub(super) struct Memory {
    pieces: Vec<(*mut u8, usize)>,
}

impl Memory {
    /// # Safety
    ///
    /// The bytes are valid whenever the result, or a clone of it, is read or written.
    pub unsafe fn at(address: u64, len: usize) -> Self {
        Self { pieces: vec![(std::ptr::with_exposed_provenance_mut(address as usize), len)] }
    }

    pub fn len(&self) -> usize {
        self.pieces.iter().map(|(_, len)| len).sum()
    }

    /// Part of memory that is in one piece.
    pub fn part(&self, offset: usize, len: usize) -> Self {
        let (start, whole) = self.pieces[0];
        assert!(offset + len <= whole);
        Self { pieces: vec![(start.wrapping_add(offset), len)] }
    }

    pub fn read(&self) -> Vec<u8> {
        let mut bytes = Vec::<u8>::with_capacity(self.len());
        for &(start, len) in &self.pieces {
            // SAFETY: the piece is valid, and the vector has room for all pieces.
            unsafe {
                start.copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), len);
                bytes.set_len(bytes.len() + len);
            }
        }
        bytes
    }

    pub fn write(&self, mut bytes: &[u8]) {
        for &(start, len) in &self.pieces {
            let (piece, rest) = bytes.split_at(len);
            // SAFETY: the piece is valid, and as long as what is copied.
            unsafe { start.copy_from_nonoverlapping(piece.as_ptr(), len) };
            bytes = rest;
        }
    }

    pub fn fill(&self, filler: u8) {
        // SAFETY: each piece is valid.
        self.pieces.iter().for_each(|&(start, len)| unsafe { start.write_bytes(filler, len) });
    }

    pub fn is_in(&self, buffers: &[Buffer]) -> bool {
        self.pieces.iter().map(|(start, _)| start.cast_const()).eq(buffers.iter().map(|buffer| buffer.as_ptr()))
    }
}

/// Local memory, as a post takes it.
pub(super) enum Postable {
    Buffers(Vec<Buffer>),
    /// With their region, if it is theirs alone.
    Segments(Vec<Segment>, Option<Region>),
}

/// A worker's memory, which serves schedule after schedule.
pub(super) struct Store {
    zone: Zone,
    pools: Vec<(usize, Pool)>,
    heap: Memory,
    heap_region: Region,
    heap_used: Cell<usize>,
}

impl Store {
    pub fn new(zone: &Zone) -> Outcome<Self> {
        let pools = POOLS.iter().map(|&(count, len)| Ok((len, zone.pool(count, len)?))).collect::<Outcome<_>>()?;
        let heap = Memory { pieces: vec![(vec![0u64; HEAP_LEN / 8].leak().as_mut_ptr().cast(), HEAP_LEN)] };
        // SAFETY: the heap is never freed.
        let heap_region = unsafe { zone.register(heap.pieces[0].0, HEAP_LEN, Access::LOCAL_WRITE) }?;
        Ok(Self { zone: zone.clone(), pools, heap, heap_region, heap_used: Cell::new(0) })
    }

    /// Every region on the heap must have been freed, and all work must be over.
    pub fn reuse_heap(&self) {
        self.heap_used.set(0);
    }

    fn take_heap(&self, len: usize) -> Memory {
        self.heap.part(self.heap_used.replace((self.heap_used.get() + len).next_multiple_of(8)), len)
    }

    pub fn register(&self, len: usize, access: Access) -> Outcome<(Memory, Region)> {
        let memory = self.take_heap(len);
        // SAFETY: the heap is never freed.
        let region = unsafe { self.zone.register(memory.pieces[0].0, len, access | Access::LOCAL_WRITE) }?;
        Ok((memory, region))
    }

    /// The `Memory` of buffers may be used only while they exist. A receive may get more than it asks for.
    pub fn local(&self, Local { source, len, parts }: Local, receive: bool) -> Outcome<(Memory, Postable)> {
        // The pieces differ in length, and none is empty.
        let cut = |part: usize| len * part * part / (parts * parts);
        let lens = (0..parts).map(|part| cut(part + 1) - cut(part)).filter(|len| *len > 0);
        let mut memory = Memory::default();
        if matches!(source, Source::Pool | Source::NewBuffer) {
            // A receive fills each buffer to its capacity, so a list of pooled ones would use only the first.
            let pooled = source == Source::Pool && !(receive && parts > 1);
            let take = |len| {
                let pool = self.pools.iter().find(|(capacity, _)| pooled && len <= *capacity);
                let mut buffer = pool.and_then(|(_, pool)| pool.take()).map_or_else(|| self.zone.buffer(len), Ok)?;
                buffer.set_len(if receive { buffer.capacity() } else { len })?;
                memory.pieces.push((buffer.as_mut_ptr(), buffer.len()));
                Ok(buffer)
            };
            let buffers = lens.map(take).collect::<Outcome<_>>()?;
            return Ok((memory, Postable::Buffers(buffers)));
        }
        let (whole, region) = match source {
            Source::NewRegion => self.register(len + parts, Access::empty()).map(|(all, own)| (all, Some(own)))?,
            _ => (self.take_heap(len + parts), None),
        };
        // The pieces lie in reverse order and a byte apart, so that copying them as one would show.
        let mut end = whole.len();
        for len in lens {
            end -= len + 1;
            memory.pieces.extend(whole.part(end, len).pieces);
        }
        let key = region.as_ref().unwrap_or(&self.heap_region).local_key();
        let segment = |&(start, len): &(*mut u8, usize)| Segment {
            address: start.expose_provenance() as u64,
            len: len as u32,
            key,
        };
        let segments = memory.pieces.iter().map(segment).collect();
        Ok((memory, Postable::Segments(segments, region)))
    }
}
