//! Small buffers share registrations, and nothing but their cost shows it.

use super::prelude::*;
use crate::os::resident_bytes;

pub(super) const CASES: &[Case] = &[
    solo!(small_buffers_start_as_zeros_and_share_no_cache_line, MEM_1, OBJ_1),
    solo!(small_buffers_cost_little_more_than_their_bytes, MEM_1, OBJ_1),
];

fn small_buffers_start_as_zeros_and_share_no_cache_line(rig: &Rig) -> Outcome {
    let (zone, mut chance) = (rig.adapter.create_zone()?, fastrand::Rng::with_seed(1));
    let mut held: Vec<(u64, Buffer)> = Vec::new();
    for number in 0..1500 {
        let len = (1usize << chance.u32(..=12)) + chance.usize(..3) - 1;
        let mut buffer = zone.buffer(len)?;
        check_eq!((buffer.len(), buffer.capacity()), (len, len));
        same_bytes(&buffer, &vec![0; len])?;
        buffer.copy_from_slice(&pattern(number, len));
        held.push((number, buffer));
        if chance.bool() {
            held.swap_remove(chance.usize(..held.len()));
        }
    }
    held.sort_by_key(|(_, buffer)| buffer.as_ptr());
    let mut free_line = 0;
    for (number, buffer) in &held {
        same_bytes(buffer, &pattern(*number, buffer.len()))?;
        check!(buffer.as_ptr().addr() / 64 >= free_line, "two buffers share a cache line");
        free_line = buffer.as_ptr_range().end.addr().div_ceil(64);
    }
    held.truncate(1);
    check_matches!(zone.free(), Err(Error::InUse(ObjectKind::Zone)));
    held.clear();
    Ok(zone.free()?)
}

fn small_buffers_cost_little_more_than_their_bytes(rig: &Rig) -> Outcome {
    const COUNT: u64 = 50_000;
    /// A million then take less than 256 MiB.
    const MOST_BYTES_EACH: u64 = 256;
    let (zone, before) = (rig.adapter.create_zone()?, resident_bytes()?);
    let buffers = (0..COUNT).map(|_| zone.buffer_from(&[1; 64])).collect::<Result<Vec<_>>>()?;
    let each = resident_bytes()?.saturating_sub(before) / COUNT;
    check!(each <= MOST_BYTES_EACH, "a buffer of 64 bytes takes {each}");
    rig.adapter.close(Close::Abrupt)?;
    check_matches!(zone.buffer(64), Err(Error::Freed(_)));
    buffers.iter().try_for_each(|buffer| same_bytes(buffer, &[1; 64]))
}
