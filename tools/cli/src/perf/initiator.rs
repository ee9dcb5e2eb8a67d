//! The side that measures.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use udapl::{Abilities, Adapter, Close, ConnChange, RemoteMemory};

use super::case::{Case, Mode, Operation, PHASES, Phase};
use super::link::{Link, Role};
use super::peer::Target;
use super::stopwatch::Stopwatch;

const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The time given to each phase that is not timed, at most.
const UNTIMED: Duration = Duration::from_millis(20);

/// When a phase ends.
#[derive(Clone, Copy)]
pub enum Budget {
    Count(u64),
    Time(Duration),
}

pub struct Measurement {
    /// Messages, or round trips.
    pub iterations: u64,
    pub elapsed: Duration,
    pub latency: Option<Latency>,
}

/// In nanoseconds: half a round trip for sends and writes, and the whole of a read.
pub struct Latency {
    pub median: f64,
    pub p99: f64,
    pub mean: f64,
}

pub struct Initiator<'a> {
    pub adapter: &'a Adapter,
    pub target: Target,
    pub time_limit: Duration,
    /// Whether the listener may not have started yet.
    pub awaits_listener: bool,
}

impl Initiator<'_> {
    pub fn measure(&mut self, case: &Case, budget: Budget) -> Result<Measurement> {
        let abilities = self.adapter.attributes().abilities;
        // An InfiniBand device still retries a while, even if told not to wait without limit.
        let is_iwarp = !abilities.intersects(Abilities::WAITING_SENDS | Abilities::IMMEDIATE);
        let uses_credits = is_iwarp && (case.mode, case.operation) == (Mode::Bandwidth, Operation::Send);
        self.connect(&Case { uses_credits, ..*case })
            .and_then(|link| run(link, budget))
            .map_err(|error| anyhow!("{case}: {error}"))
    }

    fn connect(&mut self, case: &Case) -> Result<Link> {
        let (target, start) = (self.target, Instant::now());
        let mut announced = false;
        loop {
            let mut link = Link::new(self.adapter, case, Role::Initiator, Some(self.time_limit))?;
            link.endpoint.connect(
                target.address,
                target.qualifier,
                &case.encode(link.memory()),
                Some(self.time_limit),
            )?;
            let event = link.connection_event(2 * self.time_limit)?;
            match event.change {
                ConnChange::Established => {
                    self.awaits_listener = false;
                    link.peer_memory = RemoteMemory::from_bytes(&event.private_data)?;
                    return Ok(link);
                }
                ConnChange::PeerRejected => {
                    let reason = String::from_utf8_lossy(&event.private_data).replace(char::is_control, "");
                    bail!("{target} refused: {reason}")
                }
                _ if self.awaits_listener && start.elapsed() < self.time_limit => {
                    if !std::mem::replace(&mut announced, true) {
                        eprintln!(
                            "Waiting up to {:?} for `udapl perf --listen` at {target} ({})",
                            self.time_limit, event.cause
                        );
                    }
                    thread::sleep(RETRY_PAUSE);
                }
                _ => bail!("cannot connect to {target}: {}", event.cause),
            }
        }
    }
}

fn run(mut link: Link, budget: Budget) -> Result<Measurement> {
    let untimed = Budget::Time(if let Budget::Time(time) = budget { time.min(UNTIMED) } else { UNTIMED });
    let mut timed = None;
    for phase in PHASES {
        link.prepare(phase)?;
        meet(&mut link)?;
        if phase == Phase::Timed {
            timed = Some(run_phase(&mut link, budget)?);
        } else {
            run_phase(&mut link, untimed)?;
        }
    }
    // The responder answers this only if its own checks have passed.
    meet(&mut link)?;
    link.endpoint.disconnect(Close::Graceful)?;
    link.connection_event(Duration::from_secs(10))?;
    timed.ok_or_else(|| anyhow!("no phase was timed"))
}

/// Returns when the responder has taken all that was posted.
fn meet(link: &mut Link) -> Result<()> {
    link.finish_slots()?;
    link.mark()?;
    link.await_mark()
}

fn run_phase(link: &mut Link, budget: Budget) -> Result<Measurement> {
    let answered = |answered: bool| {
        ensure!(answered, "the other side ended a phase early");
        Ok(())
    };
    match (link.case.mode, link.case.operation) {
        (Mode::Latency, Operation::Send) => bounce(
            link,
            budget,
            2.0,
            #[inline(always)]
            |link| link.send(),
            #[inline(always)]
            |link| {
                link.repost()?;
                answered(link.await_send()?)
            },
        ),
        (Mode::Latency, Operation::Write) => bounce(
            link,
            budget,
            2.0,
            #[inline(always)]
            |link| link.write(),
            #[inline(always)]
            |link| answered(link.await_write()?),
        ),
        (Mode::Latency, Operation::Read) if link.case.uses_slots() => {
            bounce(link, budget, 1.0, Link::read_slot, Link::drain)
        }
        (Mode::Latency, Operation::Read) => bounce(link, budget, 1.0, Link::read, Link::drain),
        (Mode::Bandwidth, Operation::Send) => stream(
            link,
            budget,
            #[inline(always)]
            |link| link.send(),
        ),
        (Mode::Bandwidth, Operation::Write) if link.case.uses_slots() => stream(link, budget, Link::write_slot),
        (Mode::Bandwidth, Operation::Read) if link.case.uses_slots() => stream(link, budget, Link::read_slot),
        (Mode::Bandwidth, Operation::Write) => stream(link, budget, Link::write_fixed),
        (Mode::Bandwidth, Operation::Read) => stream(link, budget, Link::read),
    }
}

/// Times one exchange after another. A sample runs from one post to the next, so samples cover all the time there
/// is, and yet the clock is read while the message is on its way.
#[inline(always)]
fn bounce(
    link: &mut Link,
    budget: Budget,
    legs: f64,
    post: impl Fn(&mut Link) -> Result<()>,
    await_answer: impl Fn(&mut Link) -> Result<()>,
) -> Result<Measurement> {
    post(link)?;
    let (mut watch, mut iterations) = (Stopwatch::start()?, 0);
    let (count, time) = budget.limits();
    loop {
        await_answer(link)?;
        // The peer's program has no part in a read's latency.
        if link.lacks_slots() {
            watch.pause(|| link.await_half())?;
        }
        post(link)?;
        iterations += 1;
        if watch.lap() >= time || iterations >= count {
            break;
        }
    }
    let (elapsed, quantiles) = watch.stop([0.5, 0.99]);
    await_answer(link)?;
    meet(link)?;

    let ([median, p99], mean) = (quantiles.map(|lap| lap / legs), elapsed.as_nanos() as f64 / iterations as f64 / legs);
    Ok(Measurement { iterations, elapsed, latency: Some(Latency { median, p99, mean }) })
}

/// Keeps the window full. The time runs until the responder says that everything has arrived.
#[inline(always)]
fn stream(link: &mut Link, budget: Budget, post: impl Fn(&mut Link) -> Result<()>) -> Result<Measurement> {
    let start = Instant::now();
    let (count, time) = budget.limits();
    let mut iterations = 0;
    loop {
        let batch = (count - iterations).min(link.case.window.into());
        for _ in 0..batch {
            post(link)?;
        }
        if link.case.uses_credits && batch == u64::from(link.case.window) {
            link.await_mark()?;
        }
        iterations += batch;
        if iterations == count || (time < Duration::MAX && start.elapsed() >= time) {
            break;
        }
    }
    meet(link)?;
    Ok(Measurement { iterations, elapsed: start.elapsed(), latency: None })
}

impl Budget {
    fn limits(self) -> (u64, Duration) {
        match self {
            Self::Count(count) => (count, Duration::MAX),
            Self::Time(time) => (u64::MAX, time),
        }
    }
}
