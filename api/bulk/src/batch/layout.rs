//! Where a batch's bytes lie, and how they are cut into pieces.

use std::ops::Range;

use crate::Descriptor;

/// The bytes that a piece may take in a staging buffer.
pub(crate) const STAGING_LEN: usize = 512 << 10;
/// Staging a run pays for spans up to this length, if there are at least so many.
const LONGEST_STAGED_SPAN: usize = 1024;
const FEWEST_STAGED_SPANS: usize = 64;
/// A staged read also fetches the gaps between its spans, so it is made only where those are short.
const LONGEST_STAGED_STRIDE: usize = 4096;

/// Spans of one length, at even distances on both sides. A plain span is a run of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    /// Its memory and its loan, by their places in the batch's lists.
    pub memory: u32,
    pub loan: u32,
    pub local: usize,
    pub remote: usize,
    pub len: usize,
    pub count: usize,
    pub local_stride: usize,
    pub remote_stride: usize,
}

/// One side of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ranges {
    pub start: usize,
    pub len: usize,
    pub count: usize,
    pub stride: usize,
}

impl Ranges {
    /// From the first byte to the last.
    pub fn hull(&self) -> Range<usize> {
        self.start..self.start + (self.count - 1) * self.stride + self.len
    }

    /// The first of its bytes that lie in `range`.
    pub fn within(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let index = match range.start.checked_sub(self.start + self.len) {
            None => 0,
            Some(past_first) => past_first.checked_div(self.stride)? + 1,
        };
        let start = (index < self.count).then(|| self.start + index * self.stride)?;
        Some(start.max(range.start)..(start + self.len).min(range.end)).filter(|common| !common.is_empty())
    }
}

impl Run {
    pub fn bytes(&self) -> u64 {
        self.len as u64 * self.count as u64
    }

    pub fn local_side(&self) -> Ranges {
        Ranges { start: self.local, len: self.len, count: self.count, stride: self.local_stride }
    }

    pub fn remote_side(&self) -> Ranges {
        Ranges { start: self.remote, len: self.len, count: self.count, stride: self.remote_stride }
    }

    /// `count` of its spans, from the one at `first`.
    pub fn part(&self, first: usize, count: usize) -> Self {
        let local = self.local + first * self.local_stride;
        let remote = self.remote + first * self.remote_stride;
        Self { local, remote, count, ..*self }
    }

    /// Whether it is faster as one request through a staging buffer, and a copy of each span on this side, than as a request
    /// for each span.
    #[inline]
    pub fn is_staged(&self, is_write: bool) -> bool {
        if self.count < FEWEST_STAGED_SPANS || self.len > LONGEST_STAGED_SPAN {
            return false;
        }
        let longest_stride = if is_write { self.len } else { LONGEST_STAGED_STRIDE.min(8 * self.len.max(16)) };
        (self.len..=longest_stride).contains(&self.remote_stride)
    }
}

/// Joins neighbours in a sorted list: spans that follow each other on both sides become one, and many short ones at even
/// distances become a run that can be staged.
pub(super) fn merge(runs: &mut Vec<Run>, is_write: bool) {
    let are_alike = |one: &Run, other: &Run| (one.memory, one.loan, one.count) == (other.memory, other.loan, 1);
    runs.dedup_by(|next, last| {
        let follows = (last.local + last.len, last.remote + last.len) == (next.local, next.remote);
        let is_joined = follows && last.count == 1 && are_alike(next, last);
        last.len += if is_joined { next.len } else { 0 };
        is_joined
    });
    let (mut kept, mut first) = (0, 0);
    while first < runs.len() {
        let step = |at: usize| {
            let (this, next) = (&runs[at], runs.get(at + 1)?);
            let is_even = this.count == 1 && are_alike(next, this) && next.len == this.len;
            Some((next.local - this.local.min(next.local), next.remote.checked_sub(this.remote)?)).filter(|_| is_even)
        };
        let strides = step(first);
        let count = 1 + (first..).take_while(|at| strides.is_some() && step(*at) == strides).count();
        let (local_stride, remote_stride) = strides.unwrap_or_default();
        let even = Run { count, local_stride, remote_stride, ..runs[first] };
        if even.is_staged(is_write) {
            runs[kept] = even;
            kept += 1;
        } else {
            runs.copy_within(first..first + count, kept);
            kept += count;
        }
        first += count;
    }
    runs.truncate(kept);
}

/// What a session needs to know of a batch.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// None is empty.
    pub runs: Vec<Run>,
    pub loans: Vec<Descriptor>,
    pub is_write: bool,
    pub bytes: u64,
}

/// So many bytes of a layout, from an offset among the bytes of one of its runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stretch {
    pub run: usize,
    pub offset: u64,
    pub bytes: u64,
}

/// The most that a piece may have.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub bytes: u64,
    /// At least 2.
    pub requests: usize,
    /// A longer span takes several requests.
    pub request_len: usize,
}

/// A part of a span.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub run: &'a Run,
    pub local: usize,
    pub remote: usize,
    pub len: usize,
}

impl Layout {
    pub fn whole(&self) -> Stretch {
        Stretch { run: 0, offset: 0, bytes: self.bytes }
    }

    /// A piece that begins in a staged run has whole spans of that run alone.
    pub fn is_staged(&self, stretch: &Stretch) -> bool {
        self.runs[stretch.run].is_staged(self.is_write)
    }

    /// The spans of a piece that is staged.
    pub fn staged_spans(&self, piece: &Stretch) -> Run {
        let run = &self.runs[piece.run];
        run.part((piece.offset / run.len as u64) as usize, piece.bytes as usize / run.len)
    }

    /// Takes a piece off the start of `rest`. Returns it with the most requests that it needs.
    pub fn cut(&self, rest: &mut Stretch, allowed: Allowance) -> (Stretch, usize) {
        let first = *rest;
        let mut room = rest.bytes.min(allowed.bytes);
        let take = |rest: &mut Stretch, wanted: u64| {
            let run_left = self.runs[rest.run].bytes() - rest.offset;
            let taken = wanted.min(run_left);
            rest.bytes -= taken;
            rest.offset += taken;
            if taken == run_left {
                rest.run += 1;
                rest.offset = 0;
            }
            taken
        };
        if self.is_staged(rest) {
            let run = &self.runs[rest.run];
            let spans = (STAGING_LEN.min(allowed.bytes as usize) / run.remote_stride).max(1);
            let bytes = take(rest, rest.bytes.min((spans * run.len) as u64));
            return (Stretch { bytes, ..first }, 1 + STAGING_LEN / allowed.request_len);
        }
        // Each span takes a request, and one more for each `request_len` that it has.
        room = room.min((allowed.requests / 2 * allowed.request_len) as u64);
        let (mut requests, most_spans) = (0, allowed.requests - room as usize / allowed.request_len);
        // Most batches are lists of pages, which are taken whole.
        let next_runs = self.runs[rest.run..].iter().take(if rest.offset == 0 { most_spans } else { 0 });
        let room_before = room;
        for run in next_runs {
            if run.count != 1 || run.len as u64 > room {
                break;
            }
            room -= run.len as u64;
            requests += 1;
        }
        rest.run += requests;
        rest.bytes -= room_before - room;
        while room > 0 && requests < most_spans && !self.is_staged(rest) {
            let run = &self.runs[rest.run];
            if run.count == 1 {
                room -= take(rest, room);
                requests += 1;
                continue;
            }
            let (len, begun) = (run.len as u64, rest.offset % run.len as u64);
            let taken = take(rest, room.min(((most_spans - requests) as u64).saturating_mul(len) - begun));
            room -= taken;
            requests += (begun + taken).div_ceil(len) as usize;
        }
        let bytes = first.bytes - rest.bytes;
        (Stretch { bytes, ..first }, requests + bytes as usize / allowed.request_len)
    }

    /// Visits a piece in order, in parts of up to `longest` bytes.
    #[inline(always)]
    pub fn visit<E>(
        &self,
        piece: &Stretch,
        longest: usize,
        mut visit: impl FnMut(Part<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut left = piece.bytes as usize;
        let first_len = self.runs[piece.run].len as u64;
        let (mut span, mut done) = match piece.offset {
            0 => (0, 0),
            offset => ((offset / first_len) as usize, (offset % first_len) as usize),
        };
        for run in &self.runs[piece.run..] {
            while span < run.count {
                let len = left.min(longest).min(run.len - done);
                let local = run.local + span * run.local_stride + done;
                let remote = run.remote + span * run.remote_stride + done;
                visit(Part { run, local, remote, len })?;
                left -= len;
                if left == 0 {
                    return Ok(());
                }
                done += len;
                if done == run.len {
                    span += 1;
                    done = 0;
                }
            }
            span = 0;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(local: usize, remote: usize, len: usize) -> Run {
        Run { memory: 0, loan: 0, local, remote, len, count: 1, local_stride: 0, remote_stride: 0 }
    }

    #[test]
    fn only_neighbours_on_both_sides_merge() {
        let mut runs = vec![span(0, 100, 4), span(4, 104, 4), span(8, 108, 4), span(12, 0, 4), span(17, 4, 1)];
        merge(&mut runs, false);
        assert_eq!(runs, [span(0, 100, 12), span(12, 0, 4), span(17, 4, 1)]);
    }

    #[test]
    fn a_list_of_short_even_spans_becomes_a_run_if_that_can_be_staged() {
        let list: Vec<_> = (0..100).map(|index| span(64 * index, 192 * index, 64)).collect();
        let (mut reads, mut writes) = (list.clone(), list.clone());
        merge(&mut reads, false);
        merge(&mut writes, true);
        assert_eq!(reads, [Run { count: 100, local_stride: 64, remote_stride: 192, ..list[0] }]);
        assert_eq!(writes, list);
    }

    #[test]
    fn pieces_cover_every_byte_once_and_keep_their_allowance() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut run = |_| {
                let (len, count) = (random.usize(1..300), [1, 1, 5, 70][random.usize(..4)]);
                let (local_stride, remote_stride) = (len + random.usize(..9), len * random.usize(1..12));
                Run { count, local_stride, remote_stride, ..span(random.usize(..999), random.usize(..999), len) }
            };
            let runs: Vec<_> = (0..6).map(&mut run).collect();
            let bytes_of = |part: Run| (0..part.len).map(move |at| (part.local + at, part.remote + at));
            let spans = runs.iter().flat_map(|run| (0..run.count).map(|index| run.part(index, 1)));
            let expected: Vec<_> = spans.flat_map(bytes_of).collect();
            let layout = Layout { bytes: expected.len() as u64, runs, loans: Vec::new(), is_write: random.bool() };
            let (mut rest, mut seen) = (layout.whole(), Vec::new());
            while rest.bytes > 0 {
                let allowed = Allowance { bytes: random.u64(1..5000), requests: random.usize(2..40), request_len: 128 };
                let (piece, requests) = layout.cut(&mut rest, allowed);
                let mut parts = 0;
                let note = |part: Part<'_>| {
                    parts += 1;
                    seen.extend(bytes_of(span(part.local, part.remote, part.len)));
                    Ok::<_, ()>(())
                };
                layout.visit(&piece, 128, note).unwrap();
                if layout.is_staged(&piece) {
                    assert_eq!(layout.staged_spans(&piece).bytes(), piece.bytes);
                } else {
                    assert!(parts <= requests && requests <= allowed.requests && piece.bytes <= allowed.bytes);
                }
            }
            assert_eq!(seen, expected);
        }
    }
}
