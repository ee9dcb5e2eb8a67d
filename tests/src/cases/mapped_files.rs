//! Batches and copies on a mapped file that has lost its pages.

use std::fs::File;

use memmap2::MmapOptions;
use udapl::bulk::{self, Batch, Memory, Span};

use super::batches::{Side, connect};
use super::prelude::*;
use crate::os::file_in_memory;
use crate::rig::bulk::NEEDS;

pub(super) const CASES: &[Case] = &[
    solo!(an_intact_file_is_written_and_read, BULK_1).needs(NEEDS),
    solo!(a_truncated_file_fails_each_use_with_that_cause, BULK_5).needs(NEEDS),
    solo!(a_full_disk_fails_each_write_with_that_cause, BULK_5).needs(NEEDS),
];

const LEN: usize = 1 << 20;
const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

#[derive(Clone, Copy, Debug)]
enum Use {
    PeerReads,
    PeerWrites,
    OwnerSends,
    OwnerFetches,
    CopyOut,
    CopyIn,
}

const READS: [Use; 3] = [Use::PeerReads, Use::OwnerSends, Use::CopyOut];
const WRITES: [Use; 3] = [Use::PeerWrites, Use::OwnerFetches, Use::CopyIn];

/// Moves `span_len` bytes in every `2 * span_len`, from the file's end backwards, between it and `other`.
fn apply(
    [owner, peer]: &[Side; 2],
    file: &Memory,
    other: &Memory,
    usage: Use,
    span_len: usize,
) -> Result<(), bulk::Error> {
    let starts = (0..=LEN - span_len).rev().step_by(2 * span_len);
    let spans = starts.clone().map(|at| Span { local: at, remote: at, len: span_len });
    let (side, local, remote) = match usage {
        Use::CopyOut => return starts.clone().try_for_each(|at| file.copy_to(at, &mut vec![0; span_len])),
        Use::CopyIn => return starts.clone().try_for_each(|at| file.copy_from(at, &other.slice(at..at + span_len)?)),
        Use::PeerReads | Use::PeerWrites => (peer, other, file),
        Use::OwnerSends | Use::OwnerFetches => (owner, file, other),
    };
    let loan = remote.lend(.., BOTH)?;
    let batch = match usage {
        Use::PeerWrites | Use::OwnerSends => Batch::write(local, &loan.descriptor(), spans),
        _ => Batch::read(local, &loan.descriptor(), spans),
    };
    side.peer.run(&batch?.notify(b"moved").timeout(time_limit())).wait()
}

fn check_nobody_was_notified(sides: &[Side; 2]) -> Outcome {
    for (from, to) in [(0, 1), (1, 0)] {
        sides[from].peer.notify(b"alive").wait()?;
        check_eq!(sides[to].peer.notification().wait()?.as_deref(), Some(&b"alive"[..]));
    }
    Ok(())
}

/// Who maps the file.
#[derive(Clone, Copy, Debug)]
enum Mapper {
    Agent,
    Program,
    ProgramPrivately,
}

fn map(owner: &Side, file: &File, mapper: Mapper) -> Outcome<Memory> {
    file.set_len(0)?;
    file.set_len(LEN as u64)?;
    Ok(match mapper {
        Mapper::Agent => owner.agent.map(file, Access::LOCAL_WRITE)?,
        // SAFETY: once a case has changed the file, it reaches the bytes only by batches and copies.
        Mapper::Program => owner.agent.register(unsafe { MmapOptions::new().map_mut(file) }?),
        // SAFETY: likewise.
        Mapper::ProgramPrivately => owner.agent.register(unsafe { MmapOptions::new().map_copy(file) }?),
    })
}

/// Each of the cases with each mapper.
fn with_mappers<T: Copy>(cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = (T, Mapper)> {
    cases.into_iter().flat_map(|case| [Mapper::Agent, Mapper::Program, Mapper::ProgramPrivately].map(|it| (case, it)))
}

fn an_intact_file_is_written_and_read(rig: &Rig) -> Outcome {
    let (file, sides) = (file_in_memory(None)?, connect(rig)?);
    for ((write, read), mapper) in
        with_mappers(WRITES.into_iter().zip([Use::OwnerSends, Use::PeerReads, Use::PeerReads]))
    {
        let (mapped, other) = (map(&sides[0], &file, mapper)?, sides[1].agent.register(pattern(1, LEN)));
        apply(&sides, &mapped, &other, write, LEN)?;
        other.slice_mut(..)?.fill(0);
        apply(&sides, &mapped, &other, read, LEN)?;
        same_bytes(&other.slice(..)?, &pattern(1, LEN))?;
        // SAFETY: the file has that many bytes, and nothing is writing to them.
        same_bytes(unsafe { std::slice::from_raw_parts(mapped.as_ptr(), LEN) }, &pattern(1, LEN))?;
    }
    Ok(())
}

fn a_truncated_file_fails_each_use_with_that_cause(rig: &Rig) -> Outcome {
    let (file, sides) = (file_in_memory(None)?, connect(rig)?);
    let other = sides[1].agent.register(vec![1; LEN]);
    // Short spans and long ones take different paths, and a file that keeps part of its last page gives no fault.
    for (span_len, left) in [(1024, LEN / 4), (LEN, LEN / 4), (LEN, LEN - 1)] {
        for (usage, mapper) in with_mappers(READS.into_iter().chain(WRITES)) {
            let mapped = map(&sides[0], &file, mapper)?;
            file.set_len(left as u64)?;
            let outcome = apply(&sides, &mapped, &other, usage, span_len).map_err(|error| error.to_string());
            check!(
                outcome.as_ref().is_err_and(|why| why.contains("truncated")),
                "{mapper:?}: {usage:?} gave {outcome:?}"
            );
        }
    }
    check_nobody_was_notified(&sides)
}

fn a_full_disk_fails_each_write_with_that_cause(rig: &Rig) -> Outcome {
    let (file, sides) = (file_in_memory(Some(LEN / 8))?, connect(rig)?);
    let other = sides[1].agent.register(vec![1; LEN]);
    for span_len in [1024, LEN] {
        for (usage, mapper) in with_mappers(WRITES) {
            let outcome =
                apply(&sides, &map(&sides[0], &file, mapper)?, &other, usage, span_len).map_err(|it| it.to_string());
            check!(
                outcome.as_ref().is_err_and(|why| why.contains("disk is full")),
                "{mapper:?}: {usage:?} gave {outcome:?}"
            );
        }
    }
    check_nobody_was_notified(&sides)
}
