//! Which seeds a seeded test runs.

use std::ops::Range;

/// Those in `UDAPL_MODEL_SEEDS`, else the quick set.
pub fn chosen(quick: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("UDAPL_MODEL_SEEDS") else { return quick };
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.expect("UDAPL_MODEL_SEEDS is FIRST..END")
}
