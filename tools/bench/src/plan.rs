//! The comparisons that run on this host, with their targets.

use anyhow::Result;

use crate::comparison::Target::{AtLeast, AtMost};
use crate::comparison::{OURS, OURS_IN_C, Planned, Target};
use crate::programs::{Job, Programs, Test};
use crate::scale;

const MIB: usize = 1 << 20;
const SIZES: [usize; 7] = [64, 512, 4 << 10, 32 << 10, 256 << 10, MIB, 4 * MIB];

/// A run on tcp, or on shm up to this size, depends on where the two CPUs happen to lie. So it gets more rounds.
const LARGEST_UNSTEADY: usize = 4 << 10;
const UNSTEADY_REPEATS: u32 = 3;

pub fn size_name(size: usize) -> String {
    match size {
        MIB.. => format!("{} MiB", size / MIB),
        1024.. => format!("{} KiB", size / 1024),
        _ => format!("{size} B"),
    }
}

/// How microseconds for one message are shown.
#[derive(Clone, Copy)]
enum Figure {
    Latency,
    Rate,
    Bandwidth,
}

impl Figure {
    fn of(self, size: usize, microseconds: Result<f64>) -> Result<f64> {
        microseconds.map(|microseconds| match self {
            Self::Latency => microseconds,
            Self::Rate => 1.0 / microseconds,
            Self::Bandwidth => size as f64 / microseconds / 1e3,
        })
    }
}

/// Ours, through both APIs, beside whichever peers have the test.
fn transfer(programs: &Programs, job: Job, figure: Figure, target: Target) -> Planned<'_> {
    let Job { transport, test, size } = job;
    let (op, ucx_tests): (_, &[_]) = match test {
        Test::SendLatency => ("send", &[("UCX tag", "tag_lat"), ("UCX am", "ucp_am_lat")]),
        Test::SendStream => ("send", &[("UCX tag", "tag_bw"), ("UCX am", "ucp_am_bw")]),
        Test::WriteLatency => ("write", &[("UCX put", "ucp_put_lat")]),
        Test::WriteStream => ("write", &[]),
        Test::ReadStream => ("read", &[]),
    };
    let (kind, unit) = match figure {
        Figure::Latency => ("latency", "µs"),
        Figure::Rate => ("rate", "million/s"),
        Figure::Bandwidth => ("bandwidth", "GB/s"),
    };
    let mut planned = Planned::new(format!("{transport} {op} {kind}, {}", size_name(size)), unit, target)
        .repeated(if transport == "tcp" || size <= LARGEST_UNSTEADY { UNSTEADY_REPEATS } else { 1 })
        .with(OURS, move || figure.of(size, programs.ours(job)));
    if ucx_tests.is_empty() {
        return planned.with("memcpy", move || figure.of(size, scale::memcpy(size)));
    }
    planned = planned.with(OURS_IN_C, move || figure.of(size, programs.ours_in_c(job)));
    for (name, ucx_test) in ucx_tests {
        planned = planned.with(name, move || figure.of(size, programs.ucx(job, ucx_test)));
    }
    // libfabric's benchmark has only a ping-pong of sends, from which it also derives its bandwidth.
    if test == Test::WriteLatency {
        return planned;
    }
    planned.with("libfabric", move || figure.of(size, programs.libfabric(Job { test: Test::SendLatency, ..job })))
}

pub fn on_this_host(programs: &Programs) -> Vec<Planned<'_>> {
    use Figure::{Bandwidth, Latency, Rate};
    let row = |transport, test, size, figure, target| transfer(programs, Job { transport, test, size }, figure, target);
    let mut plan = vec![
        row("shm", Test::SendLatency, 8, Latency, AtMost(0.9)).plotted("latency", 8),
        row("shm", Test::WriteLatency, 8, Latency, AtMost(0.9)),
        row("shm", Test::SendStream, 8, Rate, AtLeast(1.1)),
    ];
    plan.extend(SIZES.map(|size| row("shm", Test::SendLatency, size, Latency, AtMost(1.0)).plotted("latency", size)));
    plan.extend(SIZES.map(|size| {
        let target = AtLeast(if size == MIB { 1.3 } else { 1.0 });
        row("shm", Test::SendStream, size, Bandwidth, target).plotted("bandwidth", size)
    }));
    plan.extend([
        row("shm", Test::WriteStream, MIB, Bandwidth, AtLeast(0.9)),
        row("shm", Test::ReadStream, MIB, Bandwidth, AtLeast(0.9)),
        row("tcp", Test::SendLatency, 8, Latency, AtMost(0.95)),
        row("tcp", Test::SendStream, 8, Rate, AtLeast(1.2)),
        row("tcp", Test::SendStream, MIB, Bandwidth, AtLeast(1.0)),
    ]);
    for name in ["shm", "tcp"] {
        plan.extend([
            Planned::new(format!("{name} latency with 1,000 idle endpoints"), "µs", AtMost(1.3))
                .with(OURS, move || scale::latency_beside_idle(name, 1000))
                .with("none idle", move || scale::latency_beside_idle(name, 0)),
            Planned::new(format!("{name} time per connection at 10,000"), "µs", AtMost(1.3))
                .with(OURS, move || scale::connection_cost(name, 10_000).map(|cost| cost.microseconds))
                .with("at 1,000", move || scale::connection_cost(name, 1000).map(|cost| cost.microseconds)),
            Planned::new(format!("{name} memory per idle endpoint"), "KiB", AtMost(1.0))
                .with(OURS, move || scale::connection_cost(name, 10_000).map(|cost| cost.resident_kib))
                .with("the budget", || Ok(32.0)),
        ]);
    }
    plan.push(
        Planned::new("mock rate of two threads", "million/s", AtLeast(1.7))
            .with(OURS, || scale::threads(2))
            .with("one thread", || scale::threads(1)),
    );
    plan
}
