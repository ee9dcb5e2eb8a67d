//! What happens as endpoints and threads are added.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use udapl::{Adapter, Buffer, ConnChange, Endpoint, EndpointConfig, Event, EventQueue, Op, Zone};

use crate::programs::output;

const TIME_LIMIT: Option<Duration> = Some(Duration::from_secs(30));
const TIMED: Duration = Duration::from_millis(200);
/// Connects in flight at a time.
const BURST: usize = 100;

/// Runs `work` on a thread that is pinned to one CPU. An adapter is opened elsewhere, so that its thread is not.
fn on_cpu<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    cpu: usize,
    work: impl FnOnce() -> Result<T> + Send + 'scope,
) -> impl FnOnce() -> Result<T> {
    let running = scope.spawn(move || {
        let mut cpus = rustix::thread::CpuSet::new();
        cpus.set(cpu);
        rustix::thread::sched_setaffinity(None, &cpus)?;
        work()
    });
    || running.join().map_err(|_| anyhow!("a thread panicked"))?
}

struct Side {
    adapter: Adapter,
    zone: Zone,
    queue: EventQueue,
    endpoints: Vec<Endpoint>,
}

impl Side {
    fn new(adapter: Adapter) -> Result<Self> {
        raise_descriptor_limit()?;
        let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(1 << 15)?);
        Ok(Self { adapter, zone, queue, endpoints: Vec::new() })
    }

    fn add_endpoint(&mut self) -> Result<&Endpoint> {
        self.endpoints.push(self.adapter.create_endpoint(&EndpointConfig::new(&self.zone, &self.queue))?);
        Ok(&self.endpoints[self.endpoints.len() - 1])
    }

    /// Accepts whatever asks, until `count` more connections are established.
    fn establish(&mut self, count: usize) -> Result<()> {
        let mut established = 0;
        while established < count {
            match self.queue.wait(TIME_LIMIT)? {
                Event::Request(request) => request.accept(self.add_endpoint()?, &[])?,
                Event::Connection(event) if event.change == ConnChange::Established => established += 1,
                other => bail!("unexpected {other:?}"),
            }
        }
        Ok(())
    }

    /// Connects to another adapter of the same name on this host.
    fn dial(&mut self, qualifier: u64, count: usize) -> Result<()> {
        let address = self.adapter.address();
        for burst in (0..count).step_by(BURST).map(|done| BURST.min(count - done)) {
            for _ in 0..burst {
                self.add_endpoint()?.connect(address, qualifier, &[], TIME_LIMIT)?;
            }
            self.establish(burst)?;
        }
        Ok(())
    }

    /// Spins until work completes.
    fn complete(&self) -> Result<(Op, Buffer)> {
        loop {
            match self.queue.try_next()? {
                Some(Event::Completion(mut done)) => {
                    done.result?;
                    return Ok((done.op, done.buffers.pop().context("no buffer")?));
                }
                Some(other) => bail!("unexpected {other:?}"),
                None => {}
            }
        }
    }

    /// Answers each message until `is_last`, and returns how many there were. The message's first byte says when to stop.
    fn bounce(&self, serves: bool, is_last: impl Fn(u32) -> bool) -> Result<u32> {
        let (endpoint, pool) = (self.endpoints.last().context("no endpoint")?, self.zone.pool(12, 8)?);
        let mut idle: Vec<Buffer> = std::iter::from_fn(|| pool.take()).collect();
        idle.drain(..4).try_for_each(|buffer| endpoint.post_recv(buffer, 0))?;
        let send = |idle: &mut Vec<Buffer>, last: bool| -> Result<()> {
            let mut buffer = idle.pop().context("no send has completed")?;
            buffer[0] = last.into();
            Ok(endpoint.post_send(buffer, 0)?)
        };
        if !serves {
            send(&mut idle, false)?;
        }
        let mut count = 0;
        loop {
            match self.complete()? {
                (Op::Receive, buffer) if buffer[0] == 1 && !serves => return Ok(count),
                (Op::Receive, buffer) => {
                    count += 1;
                    let last = if serves { buffer[0] == 1 } else { is_last(count) };
                    send(&mut idle, last)?;
                    if last && serves {
                        return Ok(count);
                    }
                    endpoint.post_recv(buffer, 0)?;
                }
                (_, buffer) => idle.push(buffer),
            }
        }
    }
}

fn raise_descriptor_limit() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}

/// Connects `count` more pairs of endpoints.
fn connect(client: &mut Side, server: &mut Side, count: usize) -> Result<()> {
    let listener = server.adapter.listen(None, &server.queue)?;
    thread::scope(|scope| {
        let accepting = on_cpu(scope, 0, || server.establish(count));
        on_cpu(scope, 1, || client.dial(listener.qualifier(), count))().and(accepting())
    })
}

fn two_sides(name: &str) -> Result<(Side, Side)> {
    Ok((Side::new(udapl::open(name)?)?, Side::new(udapl::open(name)?)?))
}

/// Microseconds for half a round trip, with `idle` more connections on the same queues.
pub fn latency_beside_idle(name: &str, idle: usize) -> Result<f64> {
    let (mut client, mut server) = two_sides(name)?;
    connect(&mut client, &mut server, idle)?;
    connect(&mut client, &mut server, 1)?;
    thread::scope(|scope| {
        let serving = on_cpu(scope, 0, || server.bounce(true, |_| false));
        let timing = on_cpu(scope, 1, || {
            let start = Instant::now();
            let count = client.bounce(false, |count| count % 256 == 0 && start.elapsed() > TIMED)?;
            Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(count + 1) / 2.0)
        });
        let figure = timing();
        serving().and(figure)
    })
}

/// What each of many connections costs the side that makes them.
pub struct Cost {
    pub microseconds: f64,
    pub resident_kib: f64,
}

/// Runs each side in a fresh process, which has descriptors enough and has freed no memory that it could reuse.
pub fn connection_cost(name: &str, count: usize) -> Result<Cost> {
    let side = |qualifier: &str| -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--side", name, &count.to_string(), qualifier]);
        Ok(command)
    };
    let mut server = side("listen")?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let qualifier = BufReader::new(server.stdout.take().context("no pipe")?).lines().next();
    let figures = output(&mut side(&qualifier.context("the listening side did not start")??)?);
    server.wait()?;
    let figures = figures?;
    let (time, resident) = figures.trim().split_once(' ').context("no figures")?;
    Ok(Cost { microseconds: time.parse()?, resident_kib: resident.parse()? })
}

/// One of the processes of [`connection_cost`].
pub fn run_side(name: &str, count: usize, qualifier: &str) -> Result<()> {
    let mut side = Side::new(udapl::open(name)?)?;
    let Ok(qualifier) = qualifier.parse() else {
        let listener = side.adapter.listen(None, &side.queue)?;
        println!("{}", listener.qualifier());
        side.establish(count)?;
        // The connections must stand until the other side has measured them.
        return Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?);
    };
    let (before, start) = (resident_kib()?, Instant::now());
    side.dial(qualifier, count)?;
    let microseconds = start.elapsed().as_secs_f64() * 1e6;
    println!("{} {}", microseconds / count as f64, (resident_kib()? - before) / count as f64);
    Ok(())
}

fn resident_kib() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

/// Millions of messages a second on one mock adapter, when each thread streams over a connection of its own.
pub fn threads(count: usize) -> Result<f64> {
    const WINDOW: usize = 16;
    let (adapter, start_line) = (udapl::open("mock")?, Barrier::new(count));
    let stream = |client: Side, server: Side| -> Result<f64> {
        let mut buffers = Vec::new();
        for side in [&client, &server] {
            let pool = side.zone.pool(WINDOW, 8)?;
            buffers.push(std::iter::from_fn(|| pool.take()).collect::<Vec<_>>());
        }
        start_line.wait();
        let (start, mut messages) = (Instant::now(), 0);
        while start.elapsed() < TIMED {
            buffers[1].drain(..).try_for_each(|buffer| server.endpoints[0].post_recv(buffer, 0))?;
            buffers[0].drain(..).try_for_each(|buffer| client.endpoints[0].post_send(buffer, 0))?;
            while buffers.iter().any(|returned| returned.len() < WINDOW) {
                for (side, returned) in [&client, &server].into_iter().zip(&mut buffers) {
                    while let Some(event) = side.queue.try_next()? {
                        let Event::Completion(mut done) = event else { bail!("unexpected {event:?}") };
                        ensure!(done.result.is_ok(), "{done:?}");
                        returned.extend(done.buffers.pop());
                    }
                }
            }
            messages += WINDOW;
        }
        Ok(messages as f64 / start.elapsed().as_secs_f64() / 1e6)
    };
    let mut pairs = Vec::new();
    for _ in 0..count {
        let (mut client, mut server) = (Side::new(adapter.clone())?, Side::new(adapter.clone())?);
        connect(&mut client, &mut server, 1)?;
        pairs.push((client, server));
    }
    thread::scope(|scope| {
        let stream = &stream;
        let running: Vec<_> = pairs
            .into_iter()
            .enumerate()
            .map(|(cpu, (client, server))| on_cpu(scope, cpu, move || stream(client, server)))
            .collect();
        running.into_iter().map(|join| join()).sum()
    })
}
