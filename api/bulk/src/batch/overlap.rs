//! Finding the bytes of a batch whose value would depend on the order in which its spans move.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::layout::{Layout, Ranges, Run};
use crate::{Error, Result};

/// One side of a run, among the addresses of this process or else the offsets of one loan.
#[derive(Clone, Copy)]
struct Side {
    /// 0 for this process, or else one more than the loan's place.
    space: u32,
    ranges: Ranges,
    /// Where its memory or its loan begins.
    base: usize,
    is_target: bool,
}

/// Refuses spans that write a byte twice, or write one that they also read. `memories` has the address of each memory, and
/// `loans` that of each loan which is in this process too.
pub(super) fn check(layout: &Layout, memories: &[usize], loans: &[Option<usize>]) -> Result<()> {
    let side = |space, base: usize, ranges: Ranges, is_target| Side {
        space,
        ranges: Ranges { start: base + ranges.start, ..ranges },
        base,
        is_target,
    };
    let local = |run: &Run| side(0, memories[run.memory as usize], run.local_side(), !layout.is_write);
    let remote = |run: &Run| match loans[run.loan as usize] {
        Some(base) => side(0, base, run.remote_side(), layout.is_write),
        None => side(run.loan + 1, 0, run.remote_side(), layout.is_write),
    };
    let has_own_loan = loans.iter().any(Option::is_some);
    let sides = layout.runs.iter().flat_map(|run| [local(run), remote(run)]);
    let mut sides: Vec<_> = sides.filter(|side| side.is_target || has_own_loan && side.space == 0).collect();
    // Sorting takes linear time if they are in order already.
    sides.sort_unstable_by_key(|side| (side.space, side.ranges.start));
    let mut rest = &sides[..];
    while let Some(first) = rest.first() {
        let mut end = first.ranges.hull().end;
        let is_among = |side: &&Side| {
            let is_among = side.space == first.space && side.ranges.start < end;
            end = end.max(side.ranges.hull().end);
            is_among
        };
        let group;
        (group, rest) = rest.split_at(rest.iter().take_while(is_among).count());
        if let Some((bytes, target, other)) = find_common(group) {
            return Err(describe(bytes.start - target.base..bytes.end - target.base, other.is_target, layout.is_write));
        }
    }
    Ok(())
}

/// Finds bytes that a target shares with another span. It merges the runs one span at a time, and so needs no list of them.
fn find_common(group: &[Side]) -> Option<(Range<usize>, Side, Side)> {
    let is_apart = |Side { ranges, .. }: &Side| ranges.count == 1 || ranges.stride >= ranges.len;
    if matches!(group, [only] if is_apart(only)) || group.iter().all(|side| !side.is_target) {
        return None;
    }
    let mut next: BinaryHeap<_> =
        group.iter().enumerate().map(|(at, side)| Reverse((side.ranges.start, at, 0))).collect();
    // Of the sources so far and of the targets, the one that ends last.
    let mut last: [Option<(usize, Side)>; 2] = [None; 2];
    while let Some(Reverse((start, at, index))) = next.pop() {
        let side = group[at];
        let end = start + side.ranges.len;
        let rivals = if side.is_target { &last[..] } else { &last[1..] };
        if let Some((rival_end, rival)) = rivals.iter().flatten().find(|(rival_end, _)| *rival_end > start) {
            let (target, other) = if side.is_target { (side, *rival) } else { (*rival, side) };
            return Some((start..end.min(*rival_end), target, other));
        }
        let latest = &mut last[usize::from(side.is_target)];
        if latest.is_none_or(|(latest_end, _)| latest_end < end) {
            *latest = Some((end, side));
        }
        if index + 1 < side.ranges.count {
            next.push(Reverse((start + side.ranges.stride, at, index + 1)));
        }
    }
    None
}

fn describe(bytes: Range<usize>, are_both_targets: bool, is_write: bool) -> Error {
    let (place, field) = if is_write { ("the peer's loan", "remote") } else { ("this side's memory", "local") };
    Error::invalid(match are_both_targets {
        true => format!("the targets overlap: two spans write bytes {bytes:?} of {place}; give each its own `{field}`"),
        false => format!("a source and a target overlap: the batch both reads and writes bytes {bytes:?} of {place}"),
    })
}
