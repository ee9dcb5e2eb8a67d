//! Copies to and from memory that others may be writing.
//!
//! They order nothing. Of the bytes that are written meanwhile, each is old or new, and a word may have some of both.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Below this many words, a loop has finished before `rep movsb` has started.
#[cfg(all(target_arch = "x86_64", not(miri)))]
const FEWEST_FOR_STRING_MOVE: usize = 32;
/// A cache line of words, which the compiler unrolls.
const UNROLLED: usize = 8;

/// Copies shared words out, as many as both slices have.
#[inline]
pub fn load_words(from: &[AtomicU64], into: &mut [[u8; 8]]) {
    let count = from.len().min(into.len());
    // SAFETY: both have that many words, and a mutable slice overlaps no other.
    if !unsafe { string_move(from.as_ptr().cast(), into.as_mut_ptr().cast(), count) } {
        let load = |(from, into): (&AtomicU64, &mut [u8; 8])| *into = from.load(Relaxed).to_ne_bytes();
        let (from, into) = (from[..count].as_chunks::<UNROLLED>(), into[..count].as_chunks_mut::<UNROLLED>());
        from.0.iter().zip(into.0).for_each(|(from, into)| from.iter().zip(into).for_each(load));
        from.1.iter().zip(into.1).for_each(load);
    }
}

/// Copies into shared words, as many as both slices have.
#[inline]
pub fn store_words(from: &[[u8; 8]], into: &[AtomicU64]) {
    let count = from.len().min(into.len());
    // SAFETY: both have that many words. Atomics may be written through a shared slice, and so overlap no plain one.
    if !unsafe { string_move(from.as_ptr().cast(), into.as_ptr().cast_mut().cast(), count) } {
        let store = |(from, into): (&[u8; 8], &AtomicU64)| into.store(u64::from_ne_bytes(*from), Relaxed);
        let (from, into) = (from[..count].as_chunks::<UNROLLED>(), into[..count].as_chunks::<UNROLLED>());
        from.0.iter().zip(into.0).for_each(|(from, into)| from.iter().zip(into).for_each(store));
        from.1.iter().zip(into.1).for_each(store);
    }
}

/// Copies `count` words if the processor has a faster way than a loop, and returns whether it did.
///
/// # Safety
///
/// The ranges are valid and apart, and only one that consists of atomics is shared with a writer.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[inline]
unsafe fn string_move(from: *const u8, into: *mut u8, count: usize) -> bool {
    if count < FEWEST_FOR_STRING_MOVE {
        return false;
    }
    // SAFETY: the caller's promise, and the ABI keeps the direction flag clear. Unlike `memcpy`, this is no data race: it
    // does nothing that relaxed atomics could not, if they moved one byte of a word at a time.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") into => _,
            inout("rcx") count * 8 => _,
            options(nostack, preserves_flags),
        );
    }
    true
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
#[inline]
unsafe fn string_move(_from: *const u8, _into: *mut u8, _count: usize) -> bool {
    false
}

#[test]
fn each_count_of_words_is_copied_and_no_more() {
    let source: Vec<_> = (1..=100u64).map(|number| (number * 0x0102_0304_0506).to_ne_bytes()).collect();
    for count in 0..100 {
        let (shared, mut back) = ([const { AtomicU64::new(0) }; 100], [[9; 8]; 100]);
        store_words(&source[..count], &shared);
        load_words(&shared[..count], &mut back);
        assert_eq!((&back[..count], back[count], shared[count].load(Relaxed)), (&source[..count], [9; 8], 0));
    }
}
