//! Fetch-and-add and compare-and-swap.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    pair!(atomics_return_the_old_value_while_the_target_makes_no_call, EXT_2, ABI_9).needs(Abilities::ATOMICS),
    pair!(adds_from_several_connections_are_each_counted_once, EXT_2).needs(Abilities::ATOMICS),
    pair!(an_atomic_needs_eight_aligned_bytes, EXT_2).needs(Abilities::ATOMICS),
];

fn old_value(done: &Completion) -> Outcome<u64> {
    Ok(u64::from_ne_bytes(done.buffers[0][..].try_into()?))
}

fn atomics_return_the_old_value_while_the_target_makes_no_call(rig: &Rig) -> Outcome {
    const FIRST: u64 = 0x0102_0304_0506_07ff;
    let link = rig.connect()?;
    for kind in Kind::BOTH {
        if !rig.is_active() {
            let target = rig.offer(kind, &[7, FIRST, 9].map(u64::to_ne_bytes).concat())?;
            rig.meet()?;
            target.holds(&[7, 1, 9].map(u64::to_ne_bytes).concat())?;
            continue;
        }
        let at = rig.hear_memory()?.at(8);
        let steps = [
            (Work::FetchAdd(at, 1), FIRST),
            (Work::CompareSwap { at, expected: FIRST, new: 5 }, FIRST + 1),
            (Work::CompareSwap { at, expected: FIRST + 1, new: u64::MAX }, FIRST + 1),
            (Work::FetchAdd(at, 2), u64::MAX),
        ];
        for (work, old) in steps {
            link.post(work, rig.buffer(8)?, 0, PostFlags::empty())?;
            let done = link.sent(0)?;
            check_eq!((done.op, done.len, old_value(&done)?), (work.op(), 8, old));
        }
        rig.meet()?;
    }
    Ok(())
}

fn adds_from_several_connections_are_each_counted_once(rig: &Rig) -> Outcome {
    const EACH: u64 = 160;
    let links = [rig.connect()?, rig.connect()?, rig.connect()?];
    for kind in Kind::BOTH {
        if !rig.is_active() {
            let target = rig.offer(kind, &[0; 8])?;
            rig.meet()?;
            target.holds(&(3 * EACH).to_ne_bytes())?;
            continue;
        }
        let at = rig.hear_memory()?;
        let add_all = |link: &Link| -> Outcome<Vec<u64>> {
            let (pool, mut seen) = (rig.zone.pool(16, 8)?, Vec::new());
            for _ in 0..EACH / 16 {
                for (buffer, cookie) in std::iter::from_fn(|| pool.take()).zip(0..) {
                    link.post(Work::FetchAdd(at, 1), buffer, cookie, PostFlags::empty())?;
                }
                for cookie in 0..16 {
                    seen.push(old_value(&link.sent(cookie)?)?);
                }
            }
            check!(seen.is_sorted(), "one connection's adds took effect out of order");
            Ok(seen)
        };
        let seen = std::thread::scope(|scope| links.each_ref().map(|link| scope.spawn(|| add_all(link))).map(joined));
        let mut seen = seen.into_iter().collect::<Outcome<Vec<_>>>()?.concat();
        seen.sort_unstable();
        check!(seen.into_iter().eq(0..3 * EACH), "two adds saw the same old value");
        rig.meet()?;
    }
    Ok(())
}

fn an_atomic_needs_eight_aligned_bytes(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    rig.offer(Kind::Library, &[0; 16])?;
    let remote = rig.hear_memory()?;
    for (offset, len) in [(4, 8), (0, 4), (0, 16)] {
        let result = link.post(Work::FetchAdd(remote.at(offset), 1), rig.buffer(len)?, 0, PostFlags::empty());
        check_matches!(result, Err(Refused { why: Error::Invalid { .. }, .. }));
    }
    rig.exchange(&link)
}
