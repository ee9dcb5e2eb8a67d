//! A buddy allocator of offsets. A block of order `n` has 2^n bytes, and is aligned to that.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    pub order: u32,
    pub offset: u64,
}

impl Block {
    pub fn size(self) -> u64 {
        1 << self.order
    }
}

/// The free blocks.
#[derive(Default)]
pub struct Buddy(BTreeSet<Block>);

impl Buddy {
    /// Takes the start of the smallest free block that is large enough, so that offsets stay low and close together.
    pub fn take(&mut self, order: u32) -> Option<Block> {
        let found = *self.0.range(Block { order, offset: 0 }..).next()?;
        self.0.remove(&found);
        Some(self.split(found, order))
    }

    /// Takes the start of a block that is not free yet, and frees the rest.
    pub fn split(&mut self, block: Block, order: u32) -> Block {
        self.0.extend((order..block.order).map(|order| Block { order, offset: block.offset + (1 << order) }));
        Block { order, ..block }
    }

    /// Joins a block with its free neighbours, up to the order `top`. The result is not free yet.
    pub fn join(&mut self, mut block: Block, top: u32) -> Block {
        while block.order < top && self.0.remove(&Block { offset: block.offset ^ block.size(), ..block }) {
            block = Block { order: block.order + 1, offset: block.offset & !block.size() };
        }
        block
    }

    pub fn add(&mut self, block: Block) {
        self.0.insert(block);
    }
}

#[test]
fn blocks_never_overlap_and_join_into_the_whole_again() {
    let (whole, mut random) = (Block { order: 12, offset: 0 }, fastrand::Rng::with_seed(1));
    let (mut buddy, mut taken) = (Buddy::default(), Vec::<Block>::new());
    buddy.add(whole);
    for step in 0..5000 {
        if step < 4000 && random.bool() {
            let Some(new) = buddy.take(random.u32(..10)) else { continue };
            assert!(new.offset.is_multiple_of(new.size()) && new.offset + new.size() <= whole.size());
            assert!(
                taken.iter().all(|old| old.offset + old.size() <= new.offset || new.offset + new.size() <= old.offset)
            );
            taken.push(new);
        } else if !taken.is_empty() {
            let joined = buddy.join(taken.swap_remove(random.usize(..taken.len())), whole.order);
            buddy.add(joined);
        }
    }
    assert_eq!(buddy.take(whole.order), Some(whole));
}
