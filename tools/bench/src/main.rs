//! Runs udapl and its peers on the same work, in interleaved rounds, and reports medians, spreads and ratios.

mod callgrind;
mod comparison;
mod lab;
mod plan;
mod plot;
mod programs;
mod scale;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use comparison::Comparison;
use programs::Programs;

/// Compares udapl with its peers. `make bench` builds what it needs and runs it.
#[derive(Parser)]
struct Options {
    /// Runs only the comparisons whose names hold one of these words
    only: Vec<String>,
    /// Runs of each contender. The lab gets twice as many, and tcp and small messages on shm three times
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Where to write the results
    #[arg(long, default_value = "target/bench.json")]
    json: PathBuf,
    /// A folder to draw latency and bandwidth against size in
    #[arg(long)]
    plots: Option<PathBuf>,
    /// Runs as one side of many connections: ADAPTER COUNT QUALIFIER|listen
    #[arg(long, hide = true, num_args = 3)]
    side: Vec<String>,
    #[command(flatten)]
    programs: Programs,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let [name, count, qualifier] = &options.side[..] {
        return scale::run_side(name, count.parse()?, qualifier);
    }
    let wanted = |name: &str| options.only.is_empty() || options.only.iter().any(|word| name.contains(word));
    let mut results = Vec::new();
    println!("{}", comparison::HEADING);
    for planned in plan::on_this_host(&options.programs).into_iter().filter(|planned| wanted(&planned.comparison.name))
    {
        results.push(planned.run(options.rounds)?);
        results.last().inspect(|result| println!("{result}"));
    }
    if wanted("lab") {
        // What has been measured is kept even if the lab fails.
        save(&results, &options)?;
        let in_lab = lab::run(&options.programs, options.rounds.saturating_mul(2))?;
        in_lab.iter().for_each(|result| println!("{result}"));
        results.extend(in_lab);
    }
    ensure!(!results.is_empty(), "no comparison's name holds any of {:?}", options.only);
    save(&results, &options)?;
    let missed = results.iter().filter(|result| result.holds() != Some(true)).count();
    ensure!(missed == 0, "{missed} of the targets were missed");
    Ok(())
}

fn save(results: &[Comparison], options: &Options) -> Result<()> {
    let json: Vec<_> = results.iter().map(Comparison::to_json).collect();
    std::fs::write(&options.json, serde_json::to_string_pretty(&json)?)?;
    options.plots.as_ref().map_or(Ok(()), |folder| plot::draw_all(results, folder))
}
