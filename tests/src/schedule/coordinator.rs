//! Hands out seeds to pairs of workers, and reports.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::counts::{Count, Counts};
use super::pair::Pair;
use super::{Schedules, all_to_all, execute, generate};
use crate::Subject;
use crate::outcome::Outcome;

/// Schedules that run at once. Each spends much of its time waiting for a wake-up or a timer.
const LANES: usize = 2;
/// A run of this many schedules has done everything that is counted, unless the test itself is broken.
const LONG_RUN: u64 = 2000;

/// Does the job of a worker whose role is one of the schedules'.
pub(crate) fn work(role: &str, subject: &Subject) -> Option<Outcome> {
    match role.split_once('-')? {
        ("side", number) => Some(execute::work(subject, number.parse().ok()?)),
        ("rank", number) => Some(all_to_all::work(subject, number.parse().ok()?)),
        _ => None,
    }
}

struct Coordinator<'a> {
    subject: &'a Subject,
    options: &'a Schedules,
    next: AtomicU64,
    passed: AtomicU64,
    failed: AtomicU64,
    counts: Counts,
}

impl Coordinator<'_> {
    fn next_seed(&self) -> Option<u64> {
        let index = self.next.fetch_add(1, Relaxed).checked_div(self.options.repeat)?;
        let goes_on = self.options.keep_going || self.failed.load(Relaxed) == 0;
        (goes_on && index < self.options.count).then(|| self.options.seed.wrapping_add(index))
    }

    fn run_lane(&self) {
        let (mut pairs, label) = (HashMap::new(), &self.subject.label);
        while let Some(seed) = self.next_seed() {
            let plan = generate::generate(seed);
            let pair = match pairs.entry(plan.on_ring) {
                Entry::Occupied(pair) => Ok(pair.into_mut()),
                Entry::Vacant(place) => Pair::new(self.subject, plan.on_ring).map(|pair| place.insert(pair)),
            };
            self.counts.add_if(plan.on_ring > 0, Count::OnRing);
            let Err(what) = pair.map_err(|stop| stop.to_string()).and_then(|pair| pair.run(seed, &self.counts)) else {
                self.passed.fetch_add(1, Relaxed);
                continue;
            };
            pairs.remove(&plan.on_ring);
            self.failed.fetch_add(1, Relaxed);
            let program = std::env::args_os().next().unwrap_or_default();
            println!(
                "seed {seed} FAILED on {label}: {what}\n{plan}  rerun: {} {label} --schedules 1 --seed {seed} --repeat 1000\n",
                program.display()
            );
        }
    }
}

/// Prints each failure and the counts, and returns a summary.
pub(crate) fn coordinate(subject: &Subject, options: &Schedules) -> Outcome<String> {
    check!(options.count > 0 && options.repeat > 0, "there is no schedule to run");
    let (start, [next, passed, failed]) = (Instant::now(), Default::default());
    let run = Coordinator { subject, options, next, passed, failed, counts: Counts::new() };
    std::thread::scope(|scope| (0..LANES).for_each(|_| drop(scope.spawn(|| run.run_lane()))));
    let counts: String = run.counts.labelled().map(|(label, count)| format!("\n{count:>10} {label}")).collect();
    println!("the schedules on {} exercised:{counts}", subject.label);
    let (passed, failed, seed) = (run.passed.into_inner(), run.failed.into_inner(), options.seed);
    let summary = format!("{} schedules from seed {seed} in {:.1?}", passed + failed, start.elapsed());
    check!(failed == 0, "{failed} of {summary}");
    let missing: Vec<_> = run.counts.labelled().filter(|(_, count)| *count == 0).map(|(label, _)| label).collect();
    check!(options.count < LONG_RUN || missing.is_empty(), "{summary} had no {}", missing.join(", no "));
    Ok(summary)
}
