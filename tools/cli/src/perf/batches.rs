//! `udapl perf --batch`. The listener lends memory of the size that it is asked for, and fills or checks that between
//! the other side's runs.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use udapl::Access;
use udapl::bulk::{self, Agent, Batch, Descriptor, ErrorKind, Memory, PathState, Span};
use udapl::task::Node;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::case::Operation;
use super::initiator::Budget;
use super::peer::{Peer, Target};
use super::{Options, cpu, pattern};
use crate::size::Size;

const LARGEST_BATCH: u64 = 2 << 30;

/// Has the listener fill its pages, or check them. It answers with what is wrong, if anything is.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Order {
    fills: u8,
    page: U32,
    /// The number of the message in the first page. The others count up from it.
    first: U64,
}

impl Order {
    fn give(&self, peer: &bulk::Peer) -> Result<()> {
        peer.notify(self.as_bytes()).wait()?;
        let answer = peer.notification().wait()?.context("the listener has left; its output says why")?;
        ensure!(
            answer.is_empty(),
            "at the listener: {}",
            String::from_utf8_lossy(&answer).replace(char::is_control, "")
        );
        Ok(())
    }

    fn obey(bytes: &[u8], memory: &Memory) -> Result<()> {
        let order =
            Self::read_from_bytes(bytes).ok().filter(|it| (1..=memory.size()).contains(&(it.page.get() as usize)));
        let order = order.context("the other side is another version of udapl perf")?;
        let page = order.page.get() as usize;
        let numbers = (0..memory.size() / page).map(|index| order.first.get().wrapping_add(index as u64));
        if order.fills != 0 { fill(memory, page, numbers) } else { check(memory, page, numbers) }
    }
}

/// The memory of a GPU, or one that is lent, is reached only by copies. Each has whole pages, and about this many bytes.
const COPY_LEN: usize = 256 << 10;

/// Gives each page, in order, the message of its number.
fn fill(memory: &Memory, page: usize, numbers: impl Iterator<Item = u64>) -> Result<()> {
    let (numbers, mut bytes) = (Vec::from_iter(numbers), vec![0; COPY_LEN.next_multiple_of(page)]);
    for (numbers, offset) in numbers.chunks(bytes.len() / page).zip((0..).step_by(bytes.len())) {
        bytes.chunks_mut(page).zip(numbers).for_each(|(page, number)| pattern::fill(page, *number));
        memory.copy_from(offset, &bytes[..numbers.len() * page])?;
    }
    Ok(())
}

fn check(memory: &Memory, page: usize, numbers: impl Iterator<Item = u64>) -> Result<()> {
    let (numbers, mut bytes) = (Vec::from_iter(numbers), vec![0; COPY_LEN.next_multiple_of(page)]);
    for (numbers, offset) in numbers.chunks(bytes.len() / page).zip((0..).step_by(bytes.len())) {
        memory.copy_to(offset, &mut bytes[..numbers.len() * page])?;
        bytes.chunks(page).zip(numbers).try_for_each(|(page, number)| pattern::check(page, *number))?;
    }
    Ok(())
}

fn allocate(agent: &Agent, len: usize, options: &Options) -> Result<Memory> {
    Ok(options.gpu.map_or_else(|| agent.allocate(len), |gpu| agent.allocate_cuda(gpu, len))?)
}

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
    let memory = allocate(&agent, total.0 as usize, options)?;
    let (target, peer) = match &options.connect {
        Some(text) => (Target::resolve(text, options.qualifier)?, None),
        None => Peer::start_process(options).map(|(target, peer)| (target, Some(peer)))?,
    };
    let outcome = cpu::pin(options.cpu).and_then(|()| measure(&agent, target, memory, &cases, options));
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
    let memory = allocate(agent, size as usize, options)?;
    let loan = memory.lend(.., Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let mut _sent = peer.notify(&loan.descriptor().to_bytes());
    while let Some(order) = peer.notification().wait()? {
        if let Err(error) = Order::obey(&order, &memory) {
            // The other side may close before it has acknowledged this.
            let _ = peer.notify(error.to_string().as_bytes()).wait();
            return Err(error);
        }
        _sent = peer.notify(&[]);
    }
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

/// Returns the runs that were timed, and their time. Each moves new bytes, which are checked after it.
fn time(
    peer: &bulk::Peer,
    memory: &Memory,
    theirs: &Descriptor,
    ((operation, len), case_number): ((Operation, usize), u64),
    options: &Options,
) -> Result<(u64, Duration)> {
    let mut pages: Vec<_> = (0..memory.size() / len).collect();
    fastrand::Rng::with_seed(case_number).shuffle(&mut pages);
    let spans = pages.iter().enumerate().map(|(index, page)| Span { local: index * len, remote: page * len, len });
    let is_write = operation == Operation::Write;
    let batch = if is_write { Batch::write } else { Batch::read }(memory, theirs, spans)?.timeout(options.timeout);
    let run = |number: u64| {
        let first = (case_number << 48).wrapping_add(number * (pages.len() as u64 | 1));
        let order = Order { fills: (!is_write).into(), page: (len as u32).into(), first: first.into() };
        let numbers = || pages.iter().map(|page| first.wrapping_add(*page as u64));
        if is_write {
            fill(memory, len, numbers())?;
        } else {
            order.give(peer)?;
        }
        let start = Instant::now();
        peer.run(&batch).wait()?;
        let elapsed = start.elapsed();
        if is_write {
            order.give(peer)?;
        } else {
            check(memory, len, numbers())?;
        }
        anyhow::Ok(elapsed)
    };
    // The first run is not timed, since it fetches the keys and maps the pages.
    run(0)?;
    let (start, mut count, mut elapsed) = (Instant::now(), 0, Duration::ZERO);
    while match options.budget() {
        Budget::Time(time) => count == 0 || start.elapsed() < time,
        Budget::Count(wanted) => count < wanted,
    } {
        count += 1;
        elapsed += run(count)?;
    }
    Ok((count, elapsed))
}

fn measure(
    agent: &Agent,
    target: Target,
    memory: Memory,
    cases: &[(Operation, usize)],
    options: &Options,
) -> Result<()> {
    let (peer, total, mut results) = (connect(agent, target, options.timeout)?, memory.size(), Vec::new());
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
    let (paths, staged) = (peer.paths(), peer.counters().bytes_staged);
    peer.close().wait()?;
    say(paths.iter().fold("\nThe data was verified. Paths:".into(), |text, path| format!("{text}\n  {path}")))?;
    if let Some(gpu) = options.gpu {
        say(format!("{staged} bytes were staged to or from cuda:{gpu}."))?;
    }
    let describe = |path: &bulk::Path| json!({"name": path.name, "up": path.state == PathState::Up, "bytes": path.bytes, "retries": path.retries});
    let paths: Value = paths.iter().map(describe).collect();
    let report = json!({"verified": true, "results": results, "paths": paths, "bytes_staged": staged});
    Ok(if options.json { writeln!(io::stdout(), "{report:#}") } else { Ok(()) }?)
}
