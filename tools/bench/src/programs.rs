//! Running each contender once. Servers run on CPU 0 and clients on CPU 1.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

/// Where the programs are.
#[derive(clap::Args)]
pub struct Programs {
    /// The udapl command
    #[arg(long, default_value = "target/release/udapl")]
    pub udapl: PathBuf,
    /// The folder with our libdat2.so.2
    #[arg(long, default_value = "target/lib")]
    pub library: PathBuf,
    /// The program built from tools/bench/transfer.c
    #[arg(long, default_value = "target/bench-transfer")]
    pub transfer: PathBuf,
    /// UCX's benchmark
    #[arg(long, default_value = "ucx_perftest")]
    pub ucx: PathBuf,
}

/// What is timed. Each gives microseconds for one message: half a round trip, or a message's share of a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Test {
    SendLatency,
    WriteLatency,
    SendStream,
    WriteStream,
    ReadStream,
}

/// One test on one transport, `shm` or `tcp`.
#[derive(Clone, Copy)]
pub struct Job {
    pub transport: &'static str,
    pub test: Test,
    pub size: usize,
}

impl Job {
    /// The same count for every contender, and about a fifth of a second for the fastest.
    fn count(self) -> usize {
        let (fixed_ns, bytes_per_ns) = match (self.transport, self.test) {
            ("tcp", Test::SendLatency) => (15_000, 2),
            ("tcp", _) => (2000, 4),
            (_, Test::SendLatency | Test::WriteLatency) => (1000, 8),
            _ => (100, 16),
        };
        200_000_000 / (fixed_ns + self.size / bytes_per_ns)
    }

    fn words(self) -> [&'static str; 2] {
        match self.test {
            Test::SendLatency => ["send", "latency"],
            Test::WriteLatency => ["write", "latency"],
            Test::SendStream => ["send", "bandwidth"],
            Test::WriteStream => ["write", "bandwidth"],
            Test::ReadStream => ["read", "bandwidth"],
        }
    }
}

impl Programs {
    pub fn ours(&self, job: Job) -> Result<f64> {
        let [op, mode] = job.words();
        let (size, count) = (job.size.to_string(), job.count().to_string());
        let mut command = limited(&self.udapl);
        command.args(["perf", job.transport, "-o", op, "-m", mode, "-s", &size, "-n", &count]);
        perf_microseconds(&output(command.args(["--cpu", "1", "--peer-cpu", "0", "--json"]))?)
    }

    pub fn ours_in_c(&self, job: Job) -> Result<f64> {
        let mut command = limited(&self.transfer);
        command.env("LD_LIBRARY_PATH", &self.library).arg(job.transport).arg(job.words().join("-"));
        Ok(output(command.arg(job.size.to_string()).arg(job.count().to_string()))?.trim().parse()?)
    }

    pub fn ucx(&self, job: Job, test: &str) -> Result<f64> {
        let port = free_port()?;
        let command = |cpu| {
            let mut command = limited(&self.ucx);
            command.env("UCX_TLS", if job.transport == "tcp" { "tcp" } else { "posix,cma,self" });
            command.env("UCX_NET_DEVICES", "lo").args(["-p", &port.to_string(), "-c", cpu]);
            command
        };
        let mut client = command("1");
        client.args(["127.0.0.1", "-f", "-t", test, "-s", &job.size.to_string(), "-n", &job.count().to_string()]);
        client.arg("-w").arg((job.count() / 10 + 1).to_string());
        // The last column is the overall message rate, which has more digits than the latency that it mirrors.
        Ok(1e6 / last_row(&serve(&mut command("0"), port, &mut client)?, 0)?)
    }

    pub fn libfabric(&self, job: Job) -> Result<f64> {
        let port = free_port()?;
        let command = |cpu, port_option| {
            let mut command = limited("taskset");
            command.args(["-c", cpu, "fi_pingpong", "-p", job.transport, port_option, &port.to_string()]);
            command.args(if job.transport == "tcp" { &["-e", "msg", "-d", "lo"][..] } else { &["-e", "rdm"] });
            command.args(["-S", &job.size.to_string(), "-I", &job.count().to_string()]);
            command
        };
        last_row(&serve(&mut command("0", "-B"), port, command("1", "-P").arg("127.0.0.1"))?, 1)
    }
}

/// Microseconds for one message, from the JSON of `udapl perf`.
pub fn perf_microseconds(json: &str) -> Result<f64> {
    let report: serde_json::Value = serde_json::from_str(json)?;
    let result = &report["results"][0];
    let (latency, rate) = (result["mean_ns"].as_f64(), result["messages_per_second"].as_f64());
    latency.map(|ns| ns / 1e3).or(rate.map(|rate| 1e6 / rate)).context("udapl perf gave no figure")
}

fn limited(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.arg("120").arg(program).stdin(Stdio::null());
    command
}

pub fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [printed, errors] = [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(done.status.success(), "{command:?} ended with {}:\n{printed}{errors}", done.status);
    Ok(printed)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Runs a client once its server listens. Connecting to find that out would use up the server's one connection.
fn serve(server: &mut Command, port: u16, client: &mut Command) -> Result<String> {
    let mut running = server.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let (start, local) = (Instant::now(), format!(":{port:04X}"));
    let is_listener = |line: &str| matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, at, _, "0A", ..] if at.ends_with(&local));
    while !std::fs::read_to_string("/proc/net/tcp")?.lines().any(is_listener) && start.elapsed().as_secs() < 10 {
        std::thread::sleep(Duration::from_millis(5));
    }
    let printed = output(client);
    if printed.is_err() {
        // `timeout` passes this signal on, which it could not do with the one that `Child::kill` sends.
        rustix::process::kill_process(rustix::process::Pid::from_child(&running), rustix::process::Signal::TERM)?;
    }
    running.wait()?;
    printed
}

/// A column, counted from the right, of the last line.
fn last_row(table: &str, from_right: usize) -> Result<f64> {
    match table.trim_end().lines().last().and_then(|line| line.split_whitespace().nth_back(from_right)).map(str::parse)
    {
        Some(Ok(number)) => Ok(number),
        _ => bail!("cannot find a figure in:\n{table}"),
    }
}
