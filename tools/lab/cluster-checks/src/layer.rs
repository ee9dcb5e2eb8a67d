//! What the preloaded card layer has counted.

use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::Library;

const MISSING: &str = "the card layer must be preloaded";

pub fn queue_pairs_that_wrote(bytes: u64) -> u32 {
    // SAFETY: the layer defines it with this type.
    unsafe { Library::this().get::<extern "C" fn(u64) -> u32>(b"card_queue_pairs_that_wrote") }.expect(MISSING)(bytes)
}

pub fn strictly_ordered_bytes() -> u64 {
    // SAFETY: the layer defines it as an atomic word, and is never unloaded.
    unsafe { &**Library::this().get::<*const AtomicU64>(b"card_strictly_ordered_bytes").expect(MISSING) }
        .load(Ordering::SeqCst)
}
