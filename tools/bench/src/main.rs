//! Runs udapl and its peers on the same work, in interleaved rounds, and reports medians, spreads and ratios.

mod batches;
mod callgrind;
mod comparison;
mod lab;
mod lists;
mod nixl;
mod pages;
mod plan;
mod plot;
mod programs;
mod scale;
mod transfer;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use comparison::Comparison;
use programs::Programs;
use transfer::Pattern;

/// Compares udapl with its peers. `make bench` builds what it needs and runs it.
#[derive(Parser)]
struct Options {
    /// Runs only the comparisons whose names hold one of these words. For the lab's, the word begins with "lab"
    only: Vec<String>,
    /// Runs of each contender. The lab gets twice as many, and tcp and small messages on shm three times
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Succeeds even if a target is missed
    #[arg(long)]
    unjudged: bool,
    /// Where to write the results
    #[arg(long, default_value = "target/bench.json")]
    json: PathBuf,
    /// A folder to draw latency and bandwidth against size in
    #[arg(long)]
    plots: Option<PathBuf>,
    /// Runs as one side of many connections: ADAPTER COUNT QUALIFIER|listen
    #[arg(long, hide = true, num_args = 3)]
    side: Vec<String>,
    /// Prints microseconds for one message of one contender: CONTENDER PATTERN SIZE COUNT
    #[arg(long, hide = true, num_args = 4)]
    run: Vec<String>,
    /// Prints gigabytes a second for one contender's batches: CONTENDER read|write PAGE COUNT
    #[arg(long, hide = true, num_args = 4)]
    batches: Vec<String>,
    /// Posts lists for a profiler: ADAPTER COUNT
    #[arg(long, hide = true, num_args = 2)]
    lists: Vec<String>,
    /// Runs batches for a profiler: ADAPTER COUNT
    #[arg(long, hide = true, num_args = 2)]
    pages: Vec<String>,
    #[command(flatten)]
    choices: plan::Choices,
    #[command(flatten)]
    programs: Programs,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let [name, count, qualifier] = &options.side[..] {
        return scale::run_side(name, count.parse()?, qualifier);
    }
    if let [contender, pattern, size, count] = &options.run[..] {
        let (pattern, channels) =
            (Pattern::from_str(pattern, false).map_err(|why| anyhow!(why))?, &options.programs.channels);
        println!("{}", transfer::run(contender, pattern, size.parse()?, count.parse()?, channels)?);
        return Ok(());
    }
    if let [contender, operation, page, count] = &options.batches[..] {
        println!("{}", batches::run(contender, operation == "write", page.parse()?, count.parse()?)?);
        return Ok(());
    }
    if let [name, count] = &options.lists[..] {
        return lists::run(name, count.parse()?);
    }
    if let [name, count] = &options.pages[..] {
        return pages::run(name, count.parse()?);
    }
    let wanted = |name: &str| options.only.is_empty() || options.only.iter().any(|word| name.contains(word));
    let mut results = Vec::new();
    println!("{}", comparison::HEADING);
    for planned in plan::on_this_host(&options.programs, &options.choices)
        .into_iter()
        .filter(|planned| wanted(&planned.comparison.name))
    {
        let done = planned.run(options.rounds)?;
        done.iter().flat_map(Comparison::rows).for_each(|row| println!("{row}"));
        results.extend(done);
    }
    if !results.is_empty() {
        // What has been measured is kept even if the lab fails.
        save(&results, &options)?;
    }
    let in_lab = lab::run(&options.programs, options.rounds.saturating_mul(2), |name| {
        // A word such as "8 B" is not worth starting a guest for.
        options.only.is_empty() || options.only.iter().any(|word| word.starts_with("lab") && name.contains(word))
    })?;
    in_lab.iter().flat_map(Comparison::rows).for_each(|row| println!("{row}"));
    results.extend(in_lab);
    ensure!(!results.is_empty(), "no comparison's name holds any of {:?}", options.only);
    save(&results, &options)?;
    let missed = results.iter().flat_map(Comparison::rows).filter(|row| !row.holds()).count();
    ensure!(missed == 0 || options.unjudged, "{missed} of the targets were missed");
    Ok(())
}

fn save(results: &[Comparison], options: &Options) -> Result<()> {
    let json: Vec<_> = results.iter().flat_map(Comparison::rows).map(|row| row.to_json()).collect();
    std::fs::write(&options.json, serde_json::to_string_pretty(&json)?)?;
    options.plots.as_ref().map_or(Ok(()), |folder| plot::draw_all(results, folder))
}
