use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

/// An allocation, as its owner and as a peer see it.
struct Shared {
    memory: Box<dyn Memory>,
    len: usize,
}

impl Shared {
    fn new(arena: &Arc<Arena>, len: usize) -> Self {
        Self { memory: arena.allocate(len).unwrap().unwrap(), len }
    }

    fn addresses(&self) -> Range<u64> {
        let start = self.memory.base().addr().get() as u64;
        start..start + self.len as u64
    }

    fn offset(&self, arena: &Arena) -> Option<u64> {
        arena.locator().locate(self.addresses().start, self.len as u64)
    }

    fn fill(&self, byte: u8) {
        // SAFETY: the allocation has that many bytes, and nothing borrows them.
        unsafe { self.memory.base().write_bytes(byte, self.len) };
    }

    fn holds(&self, byte: u8) -> bool {
        // SAFETY: the allocation has that many bytes, and nothing writes them meanwhile.
        unsafe { std::slice::from_raw_parts(self.memory.base().as_ptr(), self.len) }.iter().all(|it| *it == byte)
    }
}

fn blocks_in_use(arena: &Arena) -> u64 {
    rustix::fs::fstat(arena.file()).unwrap().st_blocks as u64
}

#[test]
fn memory_starts_as_zeros_is_disjoint_and_goes_back_to_the_kernel() {
    let (arena, mut random) = (Arena::new().unwrap(), fastrand::Rng::with_seed(1));
    let mut held: Vec<(u8, Shared)> = Vec::new();
    for step in 0..2000 {
        let most = if step % 500 == 0 { 40 << 20 } else { 1 << random.u32(1..18) };
        let (byte, new) = (random.u8(1..), Shared::new(&arena, random.usize(most / 2..most)));
        assert!(new.holds(0));
        new.fill(byte);
        held.push((byte, new));
        if random.bool() {
            let (byte, old) = held.swap_remove(random.usize(..held.len()));
            assert!(old.holds(byte));
        }
    }
    assert!(held.iter().all(|(byte, memory)| memory.holds(*byte)) && blocks_in_use(&arena) > 0);
    held.clear();
    assert_eq!((blocks_in_use(&arena), arena.space.lock().chunks.len()), (0, 0));
}

#[test]
fn small_allocations_share_a_mapping() {
    let arena = Arena::new().unwrap();
    let _held: Vec<_> = (0..100_000).map(|_| Shared::new(&arena, 64)).collect();
    assert_eq!(arena.space.lock().chunks.len(), 1);
}

#[test]
fn detached_pages_keep_their_bytes_and_their_old_place_is_not_reused_while_a_peer_may_write_it() {
    const LEN: usize = 1 << 18;
    let (arena, is_needed) = (Arena::new().unwrap(), Arc::new(AtomicBool::new(true)));
    let memory = Shared::new(&arena, LEN);
    memory.fill(1);
    let offset = memory.offset(&arena).unwrap();
    let peers_view = Mapping::new(arena.file(), offset, LEN).unwrap();
    // SAFETY: the mapping has that many bytes, and nothing borrows them.
    let write_late = || unsafe { peers_view.start().write_bytes(2, LEN) };

    let needed = is_needed.clone();
    arena.detach(&memory.addresses(), move || needed.load(Relaxed)).unwrap();
    write_late();
    assert!(memory.holds(1) && memory.offset(&arena).is_none());

    drop(memory);
    let next = Shared::new(&arena, LEN);
    write_late();
    assert!(next.holds(0));

    is_needed.store(false, Relaxed);
    drop(next);
    let reused = Shared::new(&arena, LEN);
    assert!(reused.holds(0) && reused.offset(&arena) == Some(offset));
}
