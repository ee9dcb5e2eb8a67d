//! The comparisons on real verbs. `tools/bench/in-lab` runs them on a guest, and leaves each program's output in a file.

use std::process::Command;

use anyhow::{Context, Result};

use crate::callgrind::library_instructions;
use crate::comparison::Target::{AtLeast, AtMost};
use crate::comparison::{Comparison, OURS, Role};
use crate::lists::LIST_LEN;
use crate::pages::PAGES;
use crate::programs::{Programs, output, perf_microseconds};

/// As in `tools/bench/in-lab`.
const PROFILED_OPERATIONS: f64 = 200.0;
/// 300 and 120 instructions, to the original's 407.
const MOST_FOR_ONE_POST: f64 = 0.737;
const MOST_IN_A_LIST: f64 = 0.295;
const PROFILED_BATCHES: f64 = 10.0;
const PAGE_BUDGET: f64 = 100.0;
const STREAM_SIZE: f64 = 65536.0;

pub fn run(programs: &Programs, rounds: u32, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Comparison>> {
    let transfers = [
        (Comparison::new("lab send latency, 8 B", "µs"), AtMost(1.05), "ib_send_lat"),
        (Comparison::new("lab write latency, 8 B", "µs"), AtMost(1.05), "ib_write_lat"),
        (Comparison::new("lab write bandwidth, 64 KiB", "MB/s"), AtLeast(0.95), "ib_write_bw"),
    ];
    let connections = [("cma", 1.0), ("scm", 1.0), ("ucm", 1.5)].map(|(entry, bound)| {
        let name = format!("lab connections, {}", if entry == "scm" { "openib" } else { entry });
        (Comparison::new(name, "per second"), AtLeast(bound), entry)
    });
    let [mut transfers, mut connections] = [transfers, connections]
        .map(|rows| rows.into_iter().filter(|(comparison, ..)| is_wanted(&comparison.name)).collect::<Vec<_>>());
    let mut costs =
        Some(Comparison::new("lab cost of a post and its completion", "instructions")).filter(|it| is_wanted(&it.name));
    let mut pages =
        Some(Comparison::new("lab cost of each page of a batch", "instructions")).filter(|it| is_wanted(&it.name));
    let parts = transfers.iter().chain(&connections).map(|(.., part)| *part);
    let parts: Vec<_> = parts.chain(costs.as_ref().map(|_| "cost")).chain(pages.as_ref().map(|_| "pages")).collect();
    if parts.is_empty() {
        return Ok(Vec::new());
    }

    let folder = tempfile::tempdir()?;
    let paths = [&programs.udapl, &programs.library, &programs.channels.join("cost"), &std::env::current_exe()?]
        .map(|path| format!("'{}'", path.display()));
    let mut lab = Command::new("tools/lab/rdma-lab");
    lab.arg(format!("tools/bench/in-lab {rounds} {} {}", paths.join(" "), parts.join(" ")))
        .env("LAB_OUT", folder.path())
        .env("LAB_TIMEOUT", rounds.saturating_mul(240).to_string());
    output(&mut lab)?;
    let read =
        |name: String| std::fs::read_to_string(folder.path().join(&name)).with_context(|| format!("reading {name}"));

    for round in 1..=rounds {
        for (comparison, target, peer) in &mut transfers {
            let ours = perf_microseconds(&read(format!("{round}.ours.{peer}"))?)?;
            let theirs = read(format!("{round}.{peer}"))?;
            let (ours, theirs) = if peer.ends_with("bw") {
                (STREAM_SIZE / ours, perftest_column(&theirs, 3)?.map(|mebibytes| mebibytes * 1.048_576))
            } else {
                (ours, perftest_column(&theirs, 5)?)
            };
            match theirs {
                Some(theirs) => {
                    comparison.record(OURS, Role::ours(*target), ours);
                    comparison.record(peer, Role::PEER, theirs);
                }
                None => eprintln!("{}: round {round} is left out, as {peer} could not time it", comparison.name),
            }
        }
        for (comparison, target, entry) in &mut connections {
            comparison.record(OURS, Role::ours(*target), connection_rate(&read(format!("{round}.ours.{entry}"))?)?);
            for original in ["cma", "scm"].into_iter().filter(|original| original == entry || *entry == "ucm") {
                let rate = connection_rate(&read(format!("{round}.original.{original}"))?)?;
                comparison.record(&format!("original {original}"), Role::PEER, rate);
            }
        }
    }
    let cost = |profile: &str, program, requests| -> Result<f64> {
        let instructions = library_instructions(&read(format!("{profile}.profile"))?, program, Some("librxe"));
        Ok(instructions as f64 / PROFILED_OPERATIONS / requests)
    };
    if let Some(costs) = &mut costs {
        costs.record("C", Role::ours(AtMost(MOST_FOR_ONE_POST)), cost("ours", Some("cost"), 1.0)?);
        costs.record("Rust, lists of 16", Role::ours(AtMost(MOST_IN_A_LIST)), cost("lists", None, LIST_LEN as f64)?);
        costs.record("original cma", Role::PEER, cost("original", Some("cost"), 1.0)?);
    }
    if let Some(pages) = &mut pages {
        let instructions = library_instructions(&read("pages.profile.1".into())?, None, Some("librxe"));
        pages.record(OURS, Role::ours(AtMost(1.0)), instructions as f64 / PROFILED_BATCHES / PAGES as f64);
        pages.record("the budget", Role::PEER, PAGE_BUDGET);
    }
    Ok(transfers.into_iter().chain(connections).map(|(comparison, ..)| comparison).chain(costs).chain(pages).collect())
}

/// Gives `None` for a run whose clock perftest failed to calibrate: it then prints infinite times and zero rates.
fn perftest_column(table: &str, column: usize) -> Result<Option<f64>> {
    let row = table.lines().skip_while(|line| !line.contains("#bytes")).nth(1);
    let figure = row.and_then(|row| row.split_whitespace().nth(column)?.parse::<f64>().ok());
    let figure = figure.with_context(|| format!("no figure in:\n{table}"))?;
    Ok(figure.is_normal().then_some(figure))
}

fn connection_rate(report: &str) -> Result<f64> {
    let line = report.lines().find_map(|line| line.split_once("CPS")).map(|(_, rest)| rest);
    line.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).with_context(|| format!("no rate in:\n{report}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_perftest_could_not_time_gives_no_figure() {
        let column = |figure: &str| perftest_column(&format!("---\n #bytes #iterations t_avg\n 8 2000 {figure}\n"), 2);
        assert_eq!(column("23.5").unwrap(), Some(23.5));
        for untimed in ["inf", "-nan", "0.00"] {
            assert_eq!(column(untimed).unwrap(), None, "{untimed}");
        }
        assert!(column("").is_err());
    }
}
