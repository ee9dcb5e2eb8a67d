//! `udapl perf`.
//!
//! The initiator measures and the responder answers. Each [case](case::Case) has a connection of its own, and travels
//! in the request's private data, so only the initiator needs options. A case goes through three
//! [phases](case::Phase), with an empty message from each side before and after each.

mod batches;
mod case;
mod cpu;
mod initiator;
mod link;
mod options;
mod pattern;
mod peer;
mod report;
mod responder;
mod stopwatch;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use udapl::Adapter;

use case::{Case, Mode, Operation};
use initiator::{Budget, Initiator};
pub use options::Options;
use peer::{Peer, Target};
use report::Report;
use responder::Responder;

pub fn run(options: &Options) -> Result<()> {
    if let Some(total) = options.batch {
        return batches::run(options, total);
    }
    let adapter = udapl::open(options.adapter.as_deref().unwrap_or(udapl::DEFAULT_ADAPTER))?;
    if options.listen { listen(&adapter, options) } else { measure(&adapter, options) }
}

/// Moves a little verified data with each operation, between two endpoints of `adapter`.
pub fn loopback(adapter: &Adapter) -> Result<()> {
    const TIME_LIMIT: Duration = Duration::from_secs(10);
    let limits = &adapter.attributes().limits;
    let (target, peer) = Peer::start_thread(adapter, None, TIME_LIMIT)?;
    let mut initiator = Initiator { adapter, target, time_limit: TIME_LIMIT, awaits_listener: false };
    let outcome = [Operation::Send, Operation::Write, Operation::Read].into_iter().try_for_each(|operation| {
        // Larger than any MTU, so that a path which drops full packets fails.
        let mut case = Case::new(operation, Mode::Bandwidth, limits.max_message.min(16 << 10), limits);
        (case.window, case.waits, case.last) = (1, true, operation == Operation::Read);
        initiator.measure(&case, Budget::Time(Duration::ZERO)).map(drop)
    });
    peer.finish(outcome)
}

fn listen(adapter: &Adapter, options: &Options) -> Result<()> {
    cpu::pin(options.cpu)?;
    let responder = Responder::listen(adapter, Some(options.qualifier).filter(|&qualifier| qualifier != 0))?;
    let target = responder.target();
    writeln!(io::stdout(), "{target}")?;
    if options.spawned {
        return responder.serve(Some(options.timeout), options.timeout);
    }
    eprintln!("Listening. On the other side, run: udapl perf {} --connect {target}", adapter.name());
    responder.serve(None, options.timeout)?;
    eprintln!("Done. The data was verified.");
    Ok(())
}

fn measure(adapter: &Adapter, options: &Options) -> Result<()> {
    let cases = options.cases(&adapter.attributes().limits)?;
    let (target, peer) = match &options.connect {
        Some(text) => (Target::resolve(text, options.qualifier)?, None),
        None => Peer::start(adapter, options).map(|(target, peer)| (target, Some(peer)))?,
    };
    let initiator = Initiator { adapter, target, time_limit: options.timeout, awaits_listener: peer.is_none() };
    let mut report = Report::new(adapter, options.json);
    // Pinning comes last, because the peer and the provider's threads would inherit it.
    let outcome = cpu::pin(options.cpu).and_then(|()| run_cases(initiator, &cases, options.budget(), &mut report));
    match peer {
        Some(peer) => peer.finish(outcome)?,
        None => outcome?,
    }
    Ok(report.finish()?)
}

fn run_cases(mut initiator: Initiator<'_>, cases: &[Case], budget: Budget, report: &mut Report<'_>) -> Result<()> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}")?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    for (index, case) in cases.iter().enumerate() {
        progress.set_message(case.to_string());
        let measurement = initiator.measure(case, budget)?;
        progress.suspend(|| report.add(case, measurement, cases.get(index + 1)))?;
        progress.inc(1);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn every_kind_of_case_notices_wrong_data() {
        let (adapter, time_limit) = (&udapl::open(udapl::DEFAULT_ADAPTER).unwrap(), Duration::from_secs(60));
        let responder = Responder::listen(adapter, None).unwrap();
        for operation in [Operation::Send, Operation::Write, Operation::Read] {
            for (mode, same_bytes) in
                [Mode::Latency, Mode::Bandwidth].into_iter().flat_map(|it| [(it, false), (it, true)])
            {
                let case = Case { same_bytes, ..Case::new(operation, mode, 100, &adapter.attributes().limits) };
                let mut initiator =
                    Initiator { adapter, target: responder.target(), time_limit, awaits_listener: false };
                let (measured, answered) = thread::scope(|scope| {
                    let measuring = scope.spawn(|| initiator.measure(&case, Budget::Count(10)));
                    let request = responder.next_request(Some(time_limit)).unwrap();
                    let (mut other, memory) = Case::decode(request.private_data()).unwrap();
                    // Other messages, with the same last bytes.
                    other.seed += 256;
                    let answered = responder.answer(&request, &other, memory, time_limit);
                    (measuring.join().unwrap(), answered)
                });
                let errors = format!("{}; {}", measured.err().unwrap(), answered.unwrap_err());
                assert!(errors.contains("wrong data"), "{errors}");
            }
        }
    }
}
