//! Where the responder is, and starting one when the user has not.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{env, fmt};

use anyhow::{Result, anyhow};
use udapl::{Abilities, Adapter, Address};

use super::responder::Responder;
use super::{Options, cpu};

/// The time that a peer gets to say why it failed.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// A listener, written `ADDRESS@QUALIFIER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub address: Address,
    pub qualifier: u64,
}

impl Target {
    /// The address may also be a host's name, and the qualifier may be left out.
    pub fn resolve(text: &str, default_qualifier: u64) -> Result<Self> {
        let text = text.trim();
        let (host, qualifier) = match text.rsplit_once('@') {
            Some((host, number)) => {
                (host, number.parse().map_err(|_| anyhow!("the qualifier in `{text}` is not a number"))?)
            }
            None => (text, default_qualifier),
        };
        let address = host.parse().or_else(|error| match net::look_up(host) {
            Some(address) => Ok(address),
            None => Err(anyhow!("{error}, nor a known host's name; give what `udapl perf --listen` printed")),
        })?;
        Ok(Self { address, qualifier })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.address, self.qualifier)
    }
}

/// A responder that this process started.
pub enum Peer {
    Process(Process),
    Thread(JoinHandle<Result<()>>),
}

/// It ends when it is dropped.
pub struct Process(Child);

impl Peer {
    /// Starts another process, if the adapter reaches other processes.
    pub fn start(adapter: &Adapter, options: &Options) -> Result<(Target, Self)> {
        if !adapter.attributes().abilities.contains(Abilities::CROSS_PROCESS) {
            return Self::start_thread(adapter, options.peer_cpu, options.timeout);
        }
        Self::start_process(options)
    }

    pub fn start_process(options: &Options) -> Result<(Target, Self)> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["perf", "--listen", "--spawned", "--qualifier=0"]);
        command.arg(format!("--timeout={}", options.timeout.as_secs_f64()));
        command.args(options.peer_cpu.map(|cpu| format!("--cpu={cpu}")));
        command.args(options.peer_gpu.map(|gpu| format!("--gpu={gpu}")));
        command.args(options.batch.map(|_| "--batch")).args(options.insecure.then_some("--insecure"));
        command.arg("--").args(&options.adapter).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut process = Process(command.spawn().map_err(|error| anyhow!("cannot start the peer process: {error}"))?);

        // A provider library may print lines of its own first.
        let mut lines =
            process.0.stdout.as_mut().map(BufReader::new).into_iter().flat_map(BufRead::lines).map_while(Result::ok);
        let target = lines.find_map(|line| {
            let (address, qualifier) = line.rsplit_once('@')?;
            Some(Target { address: address.parse().ok()?, qualifier: qualifier.parse().ok()? })
        });
        drop(lines);
        Ok((target.ok_or_else(|| anyhow!("the peer process did not start listening"))?, Self::Process(process)))
    }

    pub fn start_thread(adapter: &Adapter, cpu: Option<usize>, time_limit: Duration) -> Result<(Target, Self)> {
        let responder = Responder::listen(adapter, None)?;
        let target = responder.target();
        let serve = move || cpu::pin(cpu).and_then(|()| responder.serve(Some(time_limit), time_limit));
        Ok((target, Self::Thread(thread::Builder::new().spawn(serve)?)))
    }

    /// Joins the measuring side's `outcome` with the peer's. A peer process prints its own error.
    pub fn finish(mut self, outcome: Result<()>) -> Result<()> {
        let start = Instant::now();
        while outcome.is_err() && !self.has_ended() {
            if start.elapsed() > LAST_WORDS {
                return outcome;
            }
            thread::sleep(Duration::from_millis(5));
        }
        let answered = match self {
            Self::Process(mut process) => {
                let status = process.0.wait()?;
                return outcome.and(status.success().then_some(()).ok_or_else(|| anyhow!("the peer failed: {status}")));
            }
            Self::Thread(thread) => thread.join().unwrap_or_else(|_| Err(anyhow!("the peer panicked"))),
        };
        match (outcome, answered) {
            (Err(ours), Err(theirs)) if !ours.is::<io::Error>() => Err(anyhow!("{ours}\n{theirs}")),
            (outcome, answered) => outcome.and(answered),
        }
    }

    fn has_ended(&mut self) -> bool {
        match self {
            Self::Process(process) => !matches!(process.0.try_wait(), Ok(None)),
            Self::Thread(thread) => thread.is_finished(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These do nothing if it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_what_the_listener_printed_or_a_host() {
        for text in ["192.0.2.1@7", "fe80::1%2@7", "fe80::1/0/17@7"] {
            assert_eq!(Target::resolve(&format!("{text}\n"), 1).unwrap().to_string(), text);
        }
        assert_eq!(Target::resolve("localhost", 1).unwrap().to_string(), "127.0.0.1@1");
        for text in ["", "127.0.0.1:80", "127.0.0.1@x"] {
            assert!(Target::resolve(text, 1).unwrap_err().to_string().contains(&format!("`{text}`")));
        }
    }
}
