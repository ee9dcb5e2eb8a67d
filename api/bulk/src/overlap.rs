//! Finding the bytes of a batch whose value would depend on the order in which its spans move.

use std::ops::Range;

use super::{Error, Result, Span};

/// Sorting takes linear time if they are in order already.
fn sorted(spans: &[Span], start: impl Fn(&Span) -> usize) -> Vec<Range<usize>> {
    let mut ranges: Vec<_> = spans.iter().map(|span| start(span)..start(span) + span.len).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges
}

fn common(one: &Range<usize>, other: &Range<usize>) -> Option<Range<usize>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|bytes| !bytes.is_empty())
}

/// Refuses spans that write a byte twice, or write one that they also read. None is empty. `addresses` are those of this
/// side's memory and of the loan, if that is in this process too.
pub(super) fn check(spans: &[Span], is_write: bool, addresses: Option<(usize, usize)>) -> Result<()> {
    let target = |span: &Span| if is_write { span.remote } else { span.local };
    let source = |span: &Span| if is_write { span.local } else { span.remote };
    let (targets, place) = (sorted(spans, target), if is_write { "the peer's loan" } else { "this side's memory" });
    if let Some(bytes) = targets.windows(2).find_map(|pair| common(&pair[0], &pair[1])) {
        let field = if is_write { "remote" } else { "local" };
        return Err(Error::invalid(format_args!(
            "the targets overlap: two spans write bytes {bytes:?} of {place}; give each its own `{field}`"
        )));
    }
    let Some((local, remote)) = addresses else { return Ok(()) };
    let (source_base, target_base) = if is_write { (local, remote) } else { (remote, local) };
    let mut targets = targets.iter().map(|range| target_base + range.start..target_base + range.end).peekable();
    for source in sorted(spans, |span| source_base + source(span)) {
        while targets.next_if(|target| target.end <= source.start).is_some() {}
        if let Some(shared) = targets.peek().and_then(|target| common(target, &source)) {
            let bytes = shared.start - target_base..shared.end - target_base;
            return Err(Error::invalid(format_args!(
                "a source and a target overlap: the batch both reads and writes bytes {bytes:?} of {place}"
            )));
        }
    }
    Ok(())
}
