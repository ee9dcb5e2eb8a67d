//! The registrations that buffers lie in: one buffer's own, a pool's, or one that a zone's small buffers share.

use std::io;
use std::iter::StepBy;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use locks::Mutex;

use super::region::RegionCore;
use super::{Access, Zone};
use crate::error::Demand;
use crate::object::Hold;
use crate::raw::Segment;
use crate::{Error, ObjectId, Result};

/// Buffers in different threads' hands must not share a cache line.
const LINE: usize = 64;
/// The longest buffer that shares a registration. A longer one fills pages of its own.
const MAX_SHARED: usize = 4096;
/// A size class's first block has `MAX_SHARED` bytes, and each further one twice as many, this many times. That
/// bounds what one buffer keeps allocated, at 256 KiB.
const DOUBLINGS: usize = 6;

/// What a buffer knows of itself. It lies behind a pointer so that the buffer moves in one register: processors stall on
/// the wide copy of a structure whose fields were just written.
#[repr(align(64))]
pub(super) struct Record {
    /// Its length, and its capacity, as posts need them.
    pub used: Segment,
    pub whole: Segment,
    /// Absent while it is idle.
    block: Option<Arc<Block>>,
}

/// The only reference to one of a block's records.
pub(super) struct RecordPointer(NonNull<Record>);

// SAFETY: it owns its record as a `Box` would, and a record is `Send`.
unsafe impl Send for RecordPointer {}
// SAFETY: likewise, and a record is `Sync`.
unsafe impl Sync for RecordPointer {}

impl Deref for RecordPointer {
    type Target = Record;

    #[inline(always)]
    fn deref(&self) -> &Record {
        // SAFETY: the record lasts as long as its block, which either has this pointer or is kept alive by the record.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for RecordPointer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Record {
        // SAFETY: as in `deref`, and there is no other pointer to this record.
        unsafe { self.0.as_mut() }
    }
}

/// One registration, cut into equal buffers. It ends when they are all idle, unless a pool has it.
pub(super) struct Block {
    pub region: Hold<RegionCore>,
    zone: ObjectId,
    idle: Mutex<Idle>,
    class: Option<Arc<SizeClass>>,
}

struct Idle {
    /// Those of the buffers that were ever taken, in one allocation because aligning each would treble its size. It has
    /// room for all, so they never move, and they are reached only through their pointers.
    records: Vec<Record>,
    returned: Vec<RecordPointer>,
    /// The offsets of those that were never taken.
    unused: StepBy<Range<usize>>,
}

impl Idle {
    fn len(&self) -> usize {
        self.returned.len() + self.unused.len()
    }
}

/// A zone's blocks for small buffers, by the power of two that their length rounds up to.
#[derive(Default)]
pub(super) struct SizeClasses([Arc<SizeClass>; (MAX_SHARED / LINE).ilog2() as usize + 1]);

/// Each of its blocks has a reference to it.
#[derive(Default)]
struct SizeClass {
    /// The blocks that have an idle buffer, once each, and some that have ended. Its lock comes before theirs.
    with_room: Mutex<Vec<Weak<Block>>>,
}

impl Block {
    /// Allocates and registers `count` idle buffers of `len` zeros.
    pub fn new(zone: &Zone, count: usize, len: usize) -> Result<Self> {
        let stride = len.max(1).next_multiple_of(LINE);
        let size = stride.saturating_mul(count - 1).saturating_add(len.max(1));
        let region = zone.allocate(size, Access::LOCAL_WRITE)?.hold()?;
        let (mut records, mut returned) = (Vec::new(), Vec::new());
        records.try_reserve_exact(count).and_then(|()| returned.try_reserve_exact(count)).map_err(|_| {
            let demand = Demand::Heap(count.saturating_mul(size_of::<Record>()));
            Error::unmet("allocating a pool", demand, io::ErrorKind::OutOfMemory.into())
        })?;
        let idle = Idle { records, returned, unused: (0..size).step_by(stride) };
        Ok(Self { region, zone: zone.id(), idle: Mutex::new(idle), class: None })
    }

    pub fn available(&self) -> usize {
        self.idle.lock().len()
    }

    /// Takes an idle buffer, with whatever it last held, and says how many remain. `len` is at most the block's.
    pub fn take(self: Arc<Self>, len: u32) -> Option<(RecordPointer, usize)> {
        let mut idle = self.idle.lock();
        let mut record = idle.returned.pop().or_else(|| {
            let address = self.region.address + idle.unused.next()? as u64;
            let whole = Segment { address, len, key: self.region.local_key };
            let index = idle.records.len();
            idle.records.push(Record { used: whole, whole, block: None });
            NonNull::new(idle.records.as_mut_ptr().wrapping_add(index)).map(RecordPointer)
        })?;
        let left = idle.len();
        drop(idle);
        record.whole.len = len;
        (record.used, record.block) = (record.whole, Some(self));
        Some((record, left))
    }
}

impl RecordPointer {
    pub fn zone(&self) -> Option<ObjectId> {
        self.block.as_ref().map(|block| block.zone)
    }

    /// Makes it idle, and passes on its reference to the block.
    #[inline]
    pub fn give_back(mut self) -> Option<Arc<Block>> {
        let block = self.block.take()?;
        let mut idle = block.idle.lock();
        idle.returned.push(self);
        let regained_room = block.class.as_ref().filter(|_| idle.len() == 1);
        drop(idle);
        if let Some(class) = regained_room {
            class.with_room.lock().push(Arc::downgrade(&block));
        }
        Some(block)
    }
}

impl SizeClass {
    fn take(&self, len: u32) -> Option<RecordPointer> {
        let mut with_room = self.with_room.lock();
        loop {
            let taken = with_room.last()?.upgrade().and_then(|block| block.take(len));
            if taken.as_ref().is_none_or(|(_, left)| *left == 0) {
                with_room.pop();
            }
            if let Some((record, _)) = taken {
                return Some(record);
            }
        }
    }
}

impl Zone {
    /// A buffer of `len` zeros, which shares its registration if it is small.
    pub(super) fn zeroed_record(&self, len: u32) -> Result<RecordPointer> {
        let first_of = |block| Block::take(Arc::new(block), len).expect("a new block has an idle buffer");
        let alone = || Block::new(self, 1, len as usize).map(|block| first_of(block).0);
        // A forked child may share the blocks' memory with its parent, which takes the same idle buffers.
        if len as usize > MAX_SHARED || self.0.header.adapter.inherited() {
            return alone();
        }
        self.0.header.check_live()?;
        let stride = (len as usize).max(LINE).next_power_of_two();
        let class = &self.0.size_classes.0[(stride / LINE).ilog2() as usize];
        if let Some(record) = class.take(len) {
            let start = std::ptr::with_exposed_provenance_mut::<u8>(record.whole.address as usize);
            // SAFETY: the record keeps its block's memory alive, and the `stride` bytes from its address are its alone.
            unsafe { start.write_bytes(0, len as usize) };
            return Ok(record);
        }
        let blocks = Arc::strong_count(class) - 1;
        // A limit that refuses a whole block may still leave room for what was asked for.
        let Ok(block) = Block::new(self, (MAX_SHARED << blocks.min(DOUBLINGS)) / stride, stride) else {
            return alone();
        };
        let (record, left) = first_of(Block { class: Some(class.clone()), ..block });
        if left > 0 {
            class.with_room.lock().extend(record.block.as_ref().map(Arc::downgrade));
        }
        Ok(record)
    }
}
