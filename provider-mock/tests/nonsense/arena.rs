//! Memory in plots with guards between them, which shows any byte that was changed without the right.

use std::ptr::NonNull;

use dat_core::raw::{Region, Segment};
use dat_core::{Access, Zone};

pub const PLOT: usize = 256;
const PLOTS: usize = 64;

/// The value of every byte that the peer must never see.
pub const SECRET: u8 = 0x5a;

/// Its plots are the odd ones of its parts.
type Words = [[u64; PLOT / 8]; 2 * PLOTS + 1];

pub struct Arena {
    start: NonNull<Words>,
    regions: Vec<Region>,
    /// What each byte must hold, unless the peer may change it for now.
    expected: Vec<Option<u8>>,
    plots: usize,
}

impl Arena {
    pub fn new() -> Self {
        let words: Box<Words> = Box::new([[u64::from_ne_bytes([SECRET; 8]); PLOT / 8]; 2 * PLOTS + 1]);
        let expected = vec![Some(SECRET); size_of::<Words>()];
        Self { start: NonNull::from(Box::leak(words)), regions: Vec::new(), expected, plots: 0 }
    }

    /// Registers the next plot.
    pub fn register(&mut self, zone: &Zone, access: Access) -> Option<Region> {
        (self.plots < PLOTS).then_some(())?;
        self.plots += 1;
        // SAFETY: the plot lies in the arena, which frees its regions before itself.
        let region = unsafe { zone.register(self.byte((2 * self.plots - 1) * PLOT), PLOT, access) }.unwrap();
        self.regions.push(region.clone());
        Some(region)
    }

    /// Registers the next plot, and describes its middle.
    pub fn segment(&mut self, zone: &Zone, len: u32) -> Option<Segment> {
        let region = self.register(zone, Access::LOCAL_WRITE)?;
        Some(Segment { address: region.remote().address + 8, len, key: region.local_key() })
    }

    fn byte(&self, offset: usize) -> *mut u8 {
        self.start.as_ptr().cast::<u8>().wrapping_add(offset)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the arena is initialised, and changes only in calls on this thread that no borrow lasts across.
        unsafe { std::slice::from_raw_parts(self.byte(0), size_of::<Words>()) }
    }

    fn range(&self, address: u64, len: usize) -> std::ops::Range<usize> {
        let offset = address as usize - self.start.addr().get();
        offset..offset + len
    }

    /// Clears some bytes, which the peer may then see, and change if they are `writable`.
    pub fn open(&mut self, address: u64, len: usize, writable: bool) {
        let range = self.range(address, len);
        // SAFETY: the range lies in a plot, which nothing else is using.
        unsafe { self.byte(range.start).write_bytes(0, len) };
        self.expected[range].fill((!writable).then_some(0));
    }

    /// From now on these bytes must stay as they are.
    pub fn seal(&mut self, address: u64, len: usize) {
        for offset in self.range(address, len) {
            self.expected[offset] = Some(self.bytes()[offset]);
        }
    }

    pub fn check(&self) {
        let changed = self.bytes().iter().zip(&self.expected).position(|(is, was)| was.is_some_and(|was| was != *is));
        assert_eq!(changed, None, "a byte was changed without the right");
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // Closing the adapter ends every region, whatever is bound to it. It fails only if that is done already.
        self.regions.first().inspect(|region| drop(region.adapter().close(dat_core::Close::Abrupt)));
        // SAFETY: `start` is the box that `new` leaked, and no registration of it is left.
        drop(unsafe { Box::from_raw(self.start.as_ptr()) });
    }
}
