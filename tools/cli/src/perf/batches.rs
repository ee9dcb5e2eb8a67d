//! `udapl perf --batch`. The listener lends memory of the size that it is asked for, and the other side does the rest.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use udapl::Access;
use udapl::bulk::{self, Agent, Batch, Descriptor, ErrorKind, Memory, PathState, Span};
use udapl::task::Node;

use super::case::Operation;
use super::initiator::Budget;
use super::peer::{Peer, Target};
use super::{Options, cpu, pattern};
use crate::size::Size;

const LARGEST_BATCH: u64 = 2 << 30;

pub fn run(options: &Options, total: Size) -> Result<()> {
    let node = options.adapter.as_ref().map(|name| anyhow::Ok(Node::new(&udapl::open(name)?)?)).transpose()?;
    let own = node.as_ref().and_then(|node| node.address().socket(0));
    cpu::pin(options.cpu.filter(|_| options.listen || options.connect.is_some()))?;
    let settings = bulk::Options::default().nodes(node).connect_timeout(options.timeout).insecure(options.insecure);
    let agent = Agent::new(settings)?;
    if options.listen {
        return listen(&agent, own, options);
    }
    let cases = options.batch_cases();
    ensure!(total.0 <= LARGEST_BATCH, "a batch of {total} is above the limit of {}", Size(LARGEST_BATCH));
    ensure!(cases.iter().all(|(operation, _)| *operation != Operation::Send), "batches write or read, and do not send");
    for (_, page) in &cases {
        let pages = total.0 / *page as u64;
        ensure!(
            (1..=Batch::MAX_SPANS as u64).contains(&pages),
            "{total} is {pages} pages of {page} bytes, not 1 to 2²⁰"
        );
    }
    let (target, peer) = match &options.connect {
        Some(text) => (Target::resolve(text, options.qualifier)?, None),
        None => Peer::start_process(options).map(|(target, peer)| (target, Some(peer)))?,
    };
    let outcome = cpu::pin(options.cpu).and_then(|()| measure(&agent, target, total.0 as usize, &cases, options));
    match peer {
        Some(peer) => peer.finish(outcome),
        None => outcome,
    }
}

fn port(qualifier: u64) -> Result<u16> {
    qualifier.try_into().with_context(|| format!("with --batch the qualifier is a TCP port, and {qualifier} is none"))
}

/// `own` is the IP address of the adapter, if one is named and has one.
fn listen(agent: &Agent, own: Option<SocketAddr>, options: &Options) -> Result<()> {
    let best = own.or_else(|| net::interfaces().first().map(net::Interface::address));
    let address = best.filter(|_| !options.spawned).unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    let ip = match address.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let listener = agent.listen(SocketAddr::new(ip, port(options.qualifier)?)).wait()?;
    let target = Target { address: address.into(), qualifier: listener.local_addr().port().into() };
    writeln!(io::stdout(), "{target}")?;
    if !options.spawned {
        let (flag, note) = match options.insecure {
            true => (" --insecure", ""),
            false => ("", "\nAnother host or user needs the same UDAPL_SECRET on both sides, or --insecure on both."),
        };
        eprintln!("Listening. On the other side, run: udapl perf --batch{flag} --connect {target}{note}");
    }
    let peer = listener.accept().wait()?;
    let size = peer.notification().wait()?.and_then(|bytes| bytes.try_into().ok()).map(u64::from_le_bytes);
    let size = size.filter(|size| *size <= LARGEST_BATCH).context("the other side asked for no memory, or too much")?;
    let loan = agent.allocate(size as usize)?.lend(.., Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let _sent = peer.notify(&loan.descriptor().to_bytes());
    while peer.notification().wait()?.is_some() {}
    Ok(peer.close().wait()?)
}

fn connect(agent: &Agent, target: Target, limit: Duration) -> Result<bulk::Peer> {
    let name = target.address.socket(port(target.qualifier)?).context("with --batch the address is an IP address")?;
    let start = Instant::now();
    loop {
        match agent.connect(name).wait() {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Io(io::ErrorKind::ConnectionRefused | io::ErrorKind::HostUnreachable)
                ) =>
            {
                ensure!(start.elapsed() < limit, error);
                std::thread::sleep(Duration::from_millis(100));
            }
            connected => return Ok(connected?),
        }
    }
}

/// Returns the runs that were timed, and their time. What was written must then be read back whole.
fn time(
    peer: &bulk::Peer,
    memory: &Memory,
    theirs: &Descriptor,
    (case, number): ((Operation, usize), u64),
    options: &Options,
) -> Result<(u64, Duration)> {
    let (operation, len) = case;
    let mut pages: Vec<_> = (0..memory.size() / len).collect();
    fastrand::Rng::with_seed(number).shuffle(&mut pages);
    let spans = || pages.iter().enumerate().map(|(index, page)| Span { local: index * len, remote: page * len, len });
    let [write, read] = [Batch::write(memory, theirs, spans())?, Batch::read(memory, theirs, spans())?];
    let [write, read] = [write, read].map(|batch| batch.timeout(options.timeout));
    let (moved, timed) = (..pages.len() * len, if operation == Operation::Write { &write } else { &read });
    // Both are run once before the data is there, so that it can only come from the timed runs.
    memory.slice_mut(..)?.fill(0);
    [&write, &read].into_iter().try_for_each(|batch| peer.run(batch).wait())?;
    pattern::fill(&mut memory.slice_mut(moved)?, number);
    if operation == Operation::Read {
        peer.run(&write).wait()?;
        memory.slice_mut(..)?.fill(0);
    }
    let (start, mut count) = (Instant::now(), 0);
    while match options.budget() {
        Budget::Time(time) => count == 0 || start.elapsed() < time,
        Budget::Count(wanted) => count < wanted,
    } {
        peer.run(timed).wait()?;
        count += 1;
    }
    let elapsed = start.elapsed();
    if operation == Operation::Write {
        memory.slice_mut(..)?.fill(0);
        peer.run(&read).wait()?;
    }
    pattern::check(&memory.slice(moved)?, number).map(|()| (count, elapsed))
}

fn measure(agent: &Agent, target: Target, total: usize, cases: &[(Operation, usize)], options: &Options) -> Result<()> {
    let (peer, memory, mut results) = (connect(agent, target, options.timeout)?, agent.allocate(total)?, Vec::new());
    peer.notify(&(total as u64).to_le_bytes()).wait()?;
    let Some(theirs) = peer.notification().wait()? else { bail!("the listener has left; its output says why") };
    let theirs = Descriptor::from_bytes(&theirs)?;
    let say = |line: String| if options.json { Ok(()) } else { writeln!(io::stdout(), "{line}") };
    say(format!("{:<6}{:>10}{:>10}{:>13}{:>12}", "op", "page", "pages", "ms/batch", "MB/s"))?;
    for (&(operation, page), number) in cases.iter().zip(1..) {
        let (count, elapsed) = time(&peer, &memory, &theirs, ((operation, page), number), options)?;
        let (name, pages, seconds) = (operation.name(), total / page, elapsed.as_secs_f64());
        let speed = (pages * page) as f64 * count as f64 / seconds;
        say(format!(
            "{name:<6}{:>10}{pages:>10}{:>13.3}{:>12.2}",
            Size(page as u64),
            1e3 * seconds / count as f64,
            speed / 1e6
        ))?;
        results.push(json!({
            "op": name, "size": page, "pages": pages, "iterations": count, "seconds": seconds, "bytes_per_second": speed,
        }));
    }
    let paths = peer.paths();
    peer.close().wait()?;
    say(paths.iter().fold("\nThe data was verified. Paths:".into(), |text, path| format!("{text}\n  {path}")))?;
    let describe = |path: &bulk::Path| json!({"name": path.name, "up": path.state == PathState::Up, "bytes": path.bytes, "retries": path.retries});
    let report = json!({"verified": true, "results": results, "paths": paths.iter().map(describe).collect::<Value>()});
    Ok(if options.json { writeln!(io::stdout(), "{report:#}") } else { Ok(()) }?)
}
