//! Running each contender once.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::callgrind::library_instructions;
use crate::comparison::{Sample, median};
use crate::transfer::Pattern;

/// Where the programs are.
#[derive(clap::Args)]
pub struct Programs {
    /// The udapl command
    #[arg(long, default_value = "target/release/udapl")]
    pub udapl: PathBuf,
    /// The folder with our libdat2.so.2
    #[arg(long, default_value = "target/lib")]
    pub library: PathBuf,
    /// The folder with what is built from the C files of tools/bench
    #[arg(long, default_value = "target/bench")]
    pub channels: PathBuf,
    /// The benchmark of examples/grpc
    #[arg(long, default_value = "target/release/grpc-bench")]
    grpc: PathBuf,
    /// An interpreter that finds NumPy, udapl, NIXL and Mooncake
    #[arg(long, default_value = "target/python/venv/bin/python")]
    python: PathBuf,
    /// Makes each run this many times shorter
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    shorten: u32,
    /// The CPUs are far apart if a bare ping-pong through memory takes more than so many microseconds each way
    #[arg(long, default_value_t = 0.16)]
    far_above: f64,
}

/// One test. `transport` sets its length. It is `shm`, `tcp`, `tokio`, `sleeping`, `connecting` or `paced`.
#[derive(Clone, Copy)]
pub struct Job {
    pub transport: &'static str,
    pub pattern: Pattern,
    pub size: usize,
}

impl Job {
    /// The same count for every contender, and about a twentieth of a second for the fastest.
    fn count(self) -> usize {
        let (fixed_ns, bytes_per_ns) = match (self.transport, self.pattern) {
            ("tcp", _) => (8000, 4),
            ("tokio", _) => (3000, 24),
            ("sleeping", _) => (10_000, 4),
            ("connecting", _) => (100_000, 4),
            ("paced", _) => (200_000, 4),
            (_, Pattern::PingPong | Pattern::FetchAdd) => (400, 4),
            (_, Pattern::Stream) => (40, 12),
        };
        50_000_000 / (fixed_ns + self.size / bytes_per_ns)
    }
}

impl Programs {
    /// Microseconds for one message, from a new process that calls [`crate::transfer::run`].
    pub fn transfer(&self, contender: &str, job: Job) -> Result<Sample> {
        let mut command = Command::new("timeout");
        command.arg("120").arg(std::env::current_exe()?).stdin(Stdio::null()).env("LD_LIBRARY_PATH", &self.library);
        command.arg("--channels").arg(&self.channels).args(["--run", contender]);
        command.arg(job.pattern.to_possible_value().context("the pattern has no name")?.get_name());
        command.args([job.size, job.count().div_ceil(self.shorten as usize)].map(|number| number.to_string()));
        let printed = output(&mut command)?;
        Ok(printed.lines().last().context("the run gave no figure")?.parse()?)
    }

    pub fn cpus_are_far(&self) -> Result<bool> {
        let job = Job { transport: "shm", pattern: Pattern::PingPong, size: 8 };
        Ok(self.transfer("memory", job)?.figure > self.far_above)
    }

    /// The C library's instructions for one message on shm, at the `sender` or the `receiver`. It is the median of
    /// the batches, since the library's own thread does part of a batch's work if the machine stalls the program.
    pub fn instructions(&self, side: &str) -> Result<f64> {
        const BATCH: usize = 256;
        let folder = tempfile::tempdir()?;
        let mut command = Command::new("timeout");
        command.args(["120", "valgrind", "--quiet", "--tool=callgrind", "--compress-strings=no", "--compress-pos=no"]);
        // Otherwise the program's polling can keep the library's thread from ever running.
        command.arg("--fair-sched=yes");
        command.arg(format!("--toggle-collect=counted_{side}_*")).arg("--dump-before=end_batch");
        command.arg(format!("--callgrind-out-file={}/batch", folder.path().display()));
        command.arg(self.channels.join("cost")).args(["shm", &BATCH.to_string(), "messages"]);
        output(command.env("LD_LIBRARY_PATH", &self.library))?;
        let profiles =
            (1..).map_while(|batch| std::fs::read_to_string(folder.path().join(format!("batch.{batch}"))).ok());
        let counts: Vec<_> = profiles.map(|it| library_instructions(&it, Some("cost"), None) as f64).collect();
        ensure!(!counts.is_empty() && !counts.contains(&0.0), "callgrind counted nothing");
        Ok(median(counts) / BATCH as f64)
    }

    /// Gigabytes a second, from a new process that calls [`crate::batches::run`].
    pub fn batches(&self, contender: &str, operation: &str, page: usize) -> Result<f64> {
        let mut command = Command::new("timeout");
        command.arg("120").arg(std::env::current_exe()?).args(["--batches", contender, operation]);
        command.args([page, 10usize.div_ceil(self.shorten as usize)].map(|number| number.to_string()));
        Ok(output(&mut command)?.trim().parse()?)
    }

    /// Gigabytes a second of `udapl perf --batch`, between two network namespaces that so many links of 1 Gb/s join.
    pub fn on_links(&self, links: usize, operation: &str) -> Result<f64> {
        let perf = format!("timeout 120 '{}' perf --batch --insecure", self.udapl.display());
        let client = format!("{perf} --connect 192.0.2.2 --op {operation} --sizes 32K --iterations 1 --json");
        let mut command = Command::new("tools/lab/linked-hosts");
        command.args(["1gbit ".repeat(links), client, format!("{perf} --listen >/dev/null")]);
        let report: serde_json::Value = serde_json::from_str(&output(&mut command)?)?;
        Ok(report["results"][0]["bytes_per_second"].as_f64().context("udapl perf gave no figure")? / 1e9)
    }

    /// Runs a script of `tools/bench/python`, whose last argument is a count. The peers listen where they like, so each run has a network of its own.
    pub fn python(&self, script: &str, arguments: &[&dyn ToString], count: usize) -> Result<Sample> {
        let mut command = Command::new("unshare");
        command.args(["--net", "--map-root-user", "sh", "-c", "PATH=$PATH:/usr/sbin ip link set lo up && exec \"$@\""]);
        command.args(["sh", "timeout", "300"]).arg(&self.python).arg(format!("tools/bench/python/{script}.py"));
        command.args(arguments.iter().map(|argument| argument.to_string()));
        command.arg(count.div_ceil(self.shorten as usize).to_string());
        Ok(output(&mut command)?.lines().last().context("the run gave no figure")?.parse()?)
    }

    /// Microseconds for each gRPC call, with so many under way at a time.
    pub fn grpc(&self, kind: &str, size: usize, callers: usize) -> Result<Sample> {
        let count = (200_000_000 / (40_000 / callers.min(4) + size)).div_ceil(self.shorten as usize);
        let mut command = Command::new("timeout");
        command.arg("120").arg(&self.grpc).arg(kind).args([size, count, callers].map(|number| number.to_string()));
        Ok(output(&mut command)?.trim().parse()?)
    }
}

/// Microseconds for one message, from the JSON of `udapl perf`.
pub fn perf_microseconds(json: &str) -> Result<f64> {
    let report: serde_json::Value = serde_json::from_str(json)?;
    let result = &report["results"][0];
    let (latency, rate) = (result["mean_ns"].as_f64(), result["messages_per_second"].as_f64());
    latency.map(|ns| ns / 1e3).or(rate.map(|rate| 1e6 / rate)).context("udapl perf gave no figure")
}

pub fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [printed, errors] = [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(done.status.success(), "{command:?} ended with {}:\n{printed}{errors}", done.status);
    Ok(printed)
}
