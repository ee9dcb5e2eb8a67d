//! The command line of `udapl perf`.

use std::time::Duration;

use anyhow::Result;
use clap::builder::ArgPredicate;
use clap::value_parser;
use udapl::Limits;

use super::case::{Case, Mode, Operation};
use super::initiator::Budget;
use crate::size::Size;

#[derive(clap::Args)]
pub struct Options {
    /// The adapter to measure [default: shm (on Windows, tcp), or with --batch every path to the peer]
    pub adapter: Option<String>,
    /// Measure batches of scattered pages, this many bytes in each, and show the paths that they use
    #[arg(long, value_name = "SIZE", num_args = 0..=1, require_equals = true, default_missing_value = "64M")]
    #[arg(conflicts_with_all = ["modes", "window", "wait", "same_bytes"])]
    pub batch: Option<Size>,

    /// The operations to measure
    #[arg(short, long = "op", value_name = "OP", value_delimiter = ',', default_value = "send,write,read")]
    #[arg(default_values_if("batch", ArgPredicate::IsPresent, ["write", "read"]))]
    operations: Vec<Operation>,
    /// What to measure
    #[arg(short, long = "mode", value_name = "MODE", value_delimiter = ',', default_value = "latency,bandwidth")]
    modes: Vec<Mode>,
    /// Message sizes, such as 8,4K,1M; a range such as 64..4M doubles
    #[arg(short, long, value_delimiter = ',', value_parser = sizes, default_value = "8,64,512,4K,32K,256K,1M")]
    #[arg(default_values_if("batch", ArgPredicate::IsPresent, ["4K", "32K", "1M"]))]
    sizes: Vec<Sizes>,
    /// How long to time each case
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds, default_value = "0.1")]
    time: Duration,
    /// Time exactly this many messages or round trips in each case
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..), conflicts_with = "time")]
    iterations: Option<u64>,
    /// Operations in flight when measuring bandwidth [default: 64, or what fits in 2 MiB, and at least 2]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    window: Option<u32>,
    /// Wait for events, on both sides, in place of polling
    #[arg(long)]
    wait: bool,
    /// Move the same bytes again and again while timing, as perftest does, in place of writing and checking each
    #[arg(long)]
    same_bytes: bool,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,

    /// Run this side on one CPU
    #[arg(short, long, value_name = "NUMBER")]
    pub cpu: Option<usize>,
    /// Run the peer that is started on one CPU
    #[arg(long, value_name = "NUMBER", conflicts_with_all = ["listen", "connect"])]
    pub peer_cpu: Option<usize>,

    /// Be the answering side for one run, and print the address to connect to
    #[arg(long, conflicts_with_all = ["connect", "operations", "modes", "sizes", "time", "iterations", "window", "wait", "same_bytes", "json"])]
    pub listen: bool,
    /// Be the measuring side; give what --listen printed, or that host's name or IP address
    #[arg(long, value_name = "ADDRESS")]
    pub connect: Option<String>,
    /// The connection qualifier; with --listen, 0 takes a free one
    #[arg(short, long, value_name = "NUMBER", default_value_t = 18600)]
    pub qualifier: u64,
    /// How long to wait for a listener to appear, or for a silent peer
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "30")]
    pub timeout: Duration,
    /// With --batch, admit any peer that has this option too [default: one with the same UDAPL_SECRET, or with none set,
    /// the same user on this host]
    #[arg(long, requires = "batch")]
    pub insecure: bool,
    /// With --batch, keep this side's pages on that CUDA GPU
    #[arg(long, value_name = "NUMBER", requires = "batch")]
    pub gpu: Option<usize>,
    /// The same for the peer that is started
    #[arg(long, value_name = "NUMBER", requires = "batch", conflicts_with_all = ["listen", "connect"])]
    pub peer_gpu: Option<usize>,
    /// The listener was started by the measuring side, and should not outlive it
    #[arg(long, hide = true, requires = "listen")]
    pub spawned: bool,
}

#[derive(Clone)]
struct Sizes(Vec<u32>);

impl Options {
    /// Every case to run, with those of one row of the table together.
    pub(super) fn cases(&self, limits: &Limits) -> Result<Vec<Case>> {
        let mut cases = Vec::new();
        for &operation in &self.operations {
            for &size in self.sizes.iter().flat_map(|sizes| &sizes.0) {
                for &mode in &self.modes {
                    let mut case = Case::new(operation, mode, size, limits);
                    (case.waits, case.same_bytes) = (self.wait, self.same_bytes);
                    case.window = self.window.filter(|_| mode == Mode::Bandwidth).unwrap_or(case.window);
                    case.check(limits)?;
                    cases.push(case);
                }
            }
        }
        cases.last_mut().into_iter().for_each(|case| case.last = true);
        Ok(cases)
    }

    /// Each operation with each page size.
    pub(super) fn batch_cases(&self) -> Vec<(Operation, usize)> {
        let sizes = || self.sizes.iter().flat_map(|sizes| &sizes.0);
        self.operations.iter().flat_map(|operation| sizes().map(|size| (*operation, *size as usize))).collect()
    }

    pub(super) fn budget(&self) -> Budget {
        self.iterations.map_or(Budget::Time(self.time), Budget::Count)
    }
}

fn sizes(text: &str) -> Result<Sizes, String> {
    let one = |text: &str| {
        let bytes = u32::try_from(text.parse::<Size>()?.0).ok().filter(|&bytes| bytes > 0);
        bytes.ok_or_else(|| "a size must be at least 1 and under 4 GiB".to_owned())
    };
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (one(first)?, one(last)?);
    if first > last {
        return Err("the smaller size comes first".into());
    }
    Ok(Sizes(std::iter::successors(Some(first), |size| size.checked_mul(2).filter(|&next| next <= last)).collect()))
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected a number from 0.001 to 86400".into())
}
