//! A steady ping-pong between two processes on shm makes no allocation, and no system call for each message.
//!
//! Nothing is timed. A side whose peer has lost its processor rightly yields or sleeps, so the test looks for one batch
//! of round trips that is clean in both processes. A cost for each message would spoil them all.

mod meters;

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use udapl::{Adapter, Buffer, ConnChange, Endpoint, EndpointConfig, Event, EventQueue, Op};

type Outcome<T = ()> = Result<T, Failed>;

/// Set in the echoing process, to `polling` or `waiting`.
const ECHO: &str = "STEADY_TEST_ECHO";
const BATCH: u64 = 1000;
/// For a peer that is descheduled once or twice, and for the progress thread's timers.
const SYSTEM_CALLS_IN_A_BATCH: u64 = 10;
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// A side's allocations, system calls and preemptions so far. The echoing side sends its own as each answer.
type Costs = [u64; 3];

fn costs(preemptions: u64) -> Costs {
    [meters::allocations(), meters::system_calls(), preemptions]
}

struct Side {
    adapter: Adapter,
    queue: EventQueue,
    endpoint: Endpoint,
    outgoing: Option<Buffer>,
    waits: bool,
}

impl Side {
    fn open(waits: bool, processor: usize) -> Outcome<Self> {
        let adapter = udapl::open("shm")?;
        let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(16)?);
        let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue))?;
        endpoint.post_recv(zone.buffer(size_of::<Costs>())?, 0)?;
        if let Some(&processor) = processors()?.get(processor) {
            let mut only = CpuSet::new();
            only.set(processor);
            sched_setaffinity(None, &only)?;
        }
        Ok(Self { adapter, queue, endpoint, outgoing: Some(zone.buffer(size_of::<Costs>())?), waits })
    }

    fn next(&self) -> Outcome<Event> {
        if self.waits {
            return Ok(self.queue.wait(Some(TIME_LIMIT))?);
        }
        let start = Instant::now();
        while start.elapsed() < TIME_LIMIT {
            if let Some(event) = self.queue.try_next()? {
                return Ok(event);
            }
        }
        Err("the peer does not answer".into())
    }

    fn send(&mut self, costs: Costs) -> Outcome {
        let mut buffer = self.outgoing.take().ok_or("the last send has not completed")?;
        buffer.assign(costs.map(u64::to_ne_bytes).as_flattened())?;
        Ok(self.endpoint.post_send(buffer, 0)?)
    }

    /// Waits for the next message, and for the end of the last send. Returns `None` if the peer has left.
    fn receive(&mut self) -> Outcome<Option<Costs>> {
        let mut message = None;
        while message.is_none() || self.outgoing.is_none() {
            match self.next()? {
                Event::Completion(done) if done.result.is_err() => return Ok(None),
                Event::Completion(mut done) if done.op == Op::Send => self.outgoing = done.buffers.pop(),
                Event::Completion(done) => {
                    let words = done.buffers[0].as_chunks().0;
                    message = Some(std::array::from_fn(|index| u64::from_ne_bytes(words[index])));
                    self.endpoint.post_recv(done.buffers, 0)?;
                }
                Event::Connection(event) if event.change == ConnChange::Established => {}
                _ => return Ok(None),
            }
        }
        Ok(message)
    }
}

fn processors() -> Outcome<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|processor| allowed.is_set(*processor)).collect())
}

fn echo(waits: bool) -> Outcome {
    meters::count_system_calls()?;
    let mut side = Side::open(waits, 1)?;
    let listener = side.adapter.listen(None, &side.queue)?;
    println!("{}", listener.qualifier());
    let Event::Request(request) = side.next()? else { return Err("no request came".into()) };
    request.accept(&side.endpoint, &[])?;
    let mut preemptions = 0;
    for round in 1.. {
        if side.receive()?.is_none() {
            break;
        }
        if round % BATCH == 0 {
            preemptions = meters::preemptions();
        }
        side.send(costs(preemptions))?;
    }
    Ok(())
}

fn check_meters() -> Outcome {
    let before = costs(0);
    std::hint::black_box((Box::new(0), rustix::process::getppid()));
    std::thread::yield_now();
    let after = costs(0);
    if after[0] > before[0] && after[1] >= before[1] + 2 { Ok(()) } else { Err("the meters do not count".into()) }
}

fn ping(waits: bool, qualifier: impl FnOnce() -> Outcome<u64>) -> Outcome<Completion> {
    if let Err(error) = meters::count_system_calls() {
        return Ok(Completion::ignored_with(format!("seccomp cannot count system calls here: {error}")));
    }
    check_meters()?;
    let mut side = Side::open(waits, 0)?;
    side.endpoint.connect(side.adapter.address(), qualifier()?, &[], Some(TIME_LIMIT))?;
    side.next()?;

    let (start, mut before, mut undisturbed) = (Instant::now(), [[0; 3]; 2], Vec::with_capacity(20));
    while start.elapsed() < TIME_LIMIT && undisturbed.len() < undisturbed.capacity() {
        let mut theirs = [0; 3];
        for _ in 0..BATCH {
            side.send([0; 3])?;
            theirs = side.receive()?.ok_or("the peer left")?;
        }
        let after = [costs(meters::preemptions()), theirs];
        let [allocations, system_calls, preemptions]: Costs =
            std::array::from_fn(|cost| (0..2).map(|side| after[side][cost] - before[side][cost]).sum());
        if allocations == 0 && system_calls <= SYSTEM_CALLS_IN_A_BATCH {
            return Ok(Completion::Completed);
        }
        // A polling side has no cause to make a call, however it is disturbed.
        if preemptions == 0 || !waits {
            undisturbed.push((allocations, system_calls));
        }
        before = after;
    }
    if undisturbed.len() < undisturbed.capacity() && waits {
        return Ok(Completion::ignored_with("the machine is too busy for both sides to keep a processor"));
    }
    Err(format!("batches of {BATCH} round trips made these allocations and system calls: {undisturbed:?}").into())
}

fn measure(manner: &str) -> Outcome<Completion> {
    if processors()?.len() < 2 {
        return Ok(Completion::ignored_with("the sides need a processor each"));
    }
    let mut peer = Command::new("/proc/self/exe").env(ECHO, manner).stdout(Stdio::piped()).spawn()?;
    let output = peer.stdout.take().ok_or("the peer has no output")?;
    let qualifier = || Ok(BufReader::new(output).lines().next().ok_or("the peer did not start")??.parse()?);
    // The filter and the pinning end with this thread.
    let outcome = std::thread::scope(|scope| scope.spawn(|| ping(manner == "waiting", qualifier)).join());
    peer.kill()?;
    peer.wait()?;
    outcome.map_err(|_| "the measuring thread panicked")?
}

fn main() -> ExitCode {
    if let Ok(manner) = std::env::var(ECHO) {
        return echo(manner == "waiting").map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let trials = ["polling", "waiting"].map(|manner| {
        Trial::ignorable_test(format!("a_{manner}_ping_pong_makes_no_allocation_or_system_call"), || measure(manner))
    });
    // The meters count for the whole process.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.into()).exit_code()
}
