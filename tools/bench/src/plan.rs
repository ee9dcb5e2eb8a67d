//! The comparisons that run on this host, with their targets.

use clap::builder::RangedU64ValueParser;

use crate::comparison::Memory::{Heap, Library};
use crate::comparison::Target::{AtLeast, AtLeastAsFast, AtMost};
use crate::comparison::{OURS, Planned, Role};
use crate::programs::{Job, Programs};
use crate::scale;
use crate::transfer::Pattern::{self, FetchAdd, PingPong, Stream};

const MIB: usize = 1 << 20;
const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, MIB, 4 * MIB];

/// A run up to this size depends on where the two CPUs happen to lie, so it gets more rounds.
const LARGEST_UNSTEADY: usize = 4 << 10;
const UNSTEADY_REPEATS: u32 = 3;

#[derive(clap::Args)]
pub struct Choices {
    /// The message sizes for shm's ping-pongs and streams, in bytes. Those up to 1 MiB are also tcp's for ping-pongs
    #[arg(long, value_delimiter = ',', default_values_t = SIZES)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 30))]
    sizes: Vec<usize>,
    /// The most instructions that each side may spend on a message on shm
    #[arg(long, default_value_t = 400.0)]
    instruction_budget: f64,
}

/// Each contender's name in the table, and for [`crate::transfer::run`].
type Contender = (&'static str, &'static str, Role);

const IN_LISTS: &str = "Rust, lists of 16";

const SHM_PEERS: [Contender; 5] = [
    ("UCX tag", "ucx:tag", Role::Peer(Heap)),
    ("UCX am", "ucx:am", Role::Peer(Heap)),
    ("libfabric", "fabric:shm", Role::Peer(Heap)),
    ("UCX tag on its memory", "ucx:tag,allocated", Role::Peer(Library)),
    ("UCX am on its memory", "ucx:am,allocated", Role::Peer(Library)),
];

pub fn size_name(size: usize) -> String {
    match size {
        MIB.. if size.is_multiple_of(MIB) => format!("{} MiB", size / MIB),
        1024.. if size.is_multiple_of(1024) => format!("{} KiB", size / 1024),
        _ => format!("{size} B"),
    }
}

fn transfer<'a>(
    programs: &'a Programs,
    manner: &str,
    job: Job,
    contenders: impl IntoIterator<Item = Contender>,
) -> Planned<'a> {
    let Job { transport, pattern, size } = job;
    let (kind, unit, figure): (_, _, fn(usize, f64) -> f64) = match pattern {
        PingPong => ("ping-pong", "µs", |_, microseconds| microseconds),
        FetchAdd => ("fetch-and-add", "µs", |_, microseconds| microseconds),
        Stream => ("stream", "GB/s", |size, microseconds| size as f64 / microseconds / 1e3),
    };
    let planned = Planned::new(format!("{transport} {kind}{manner}, {}", size_name(size)), unit)
        .repeated(if transport == "tcp" || size <= LARGEST_UNSTEADY { UNSTEADY_REPEATS } else { 1 });
    contenders.into_iter().fold(planned, |planned, (name, contender, role)| {
        planned.with(name, role, move || Ok(figure(size, programs.transfer(contender, job)?.figure)))
    })
}

fn on_shm(programs: &Programs, pattern: Pattern, size: usize) -> Planned<'_> {
    let (near, far) = match size {
        8 => (1.0, 1.3),
        64 => (0.9, 1.0),
        _ if size >= 32 << 10 => (1.3, 1.3),
        _ => (1.0, 1.0),
    };
    let target = if pattern == Stream { AtLeast(near) } else { AtLeastAsFast(near) };
    let ours = [
        ("Rust, library memory", "rust:shm", Role::Ours(Library, target)),
        ("Rust, heap", "rust-heap:shm", Role::Ours(Heap, target)),
        ("C, heap", "dat:shm", Role::Ours(Heap, target)),
    ];
    let lists = (IN_LISTS, "rust-lists:shm", Role::Ours(Library, AtLeast(2.0)));
    let lists = (pattern == Stream && size <= 64).then_some(lists);
    let limit = if size <= LARGEST_UNSTEADY { ("bare lines", "memory") } else { ("memcpy", "memcpy") };
    // Such a stream outruns its receives on libfabric, which then takes tens of microseconds to buffer each message.
    let floods_libfabric = pattern == Stream && (512..=4096).contains(&size);
    let peers = SHM_PEERS.into_iter().filter(|(name, ..)| !(floods_libfabric && *name == "libfabric"));
    let contenders = ours.into_iter().chain(lists).chain(peers).chain([(limit.0, limit.1, Role::Limit)]);
    let plot = if pattern == PingPong { "latency" } else { "bandwidth" };
    let planned = transfer(programs, "", Job { transport: "shm", pattern, size }, contenders).plotted(plot, size);
    if size > LARGEST_UNSTEADY {
        return planned;
    }
    planned.by_placement(|| programs.cpus_are_far(), move |ours| if ours == IN_LISTS { 1.5 } else { far })
}

/// What else a C program does on shm.
fn from_c_on_shm(programs: &Programs, instruction_budget: f64) -> [Planned<'_>; 4] {
    let job = |pattern| Job { transport: "shm", pattern, size: 8 };
    let writes = [
        ("C, writes to the heap", "dat:shm,write", Role::ours(AtLeastAsFast(0.5))),
        ("our sends", "dat:shm", Role::PEER),
    ];
    let busy = [("C", "dat:shm,many", Role::ours(AtLeast(1.0))), ("UCX tag", "ucx:tag,many", Role::PEER)];
    let atomics = [("C", "dat:shm,atomic", Role::ours(AtLeastAsFast(1.0))), ("UCX", "ucx:atomic", Role::PEER)];
    let is_far = || programs.cpus_are_far();
    [
        transfer(programs, "", job(PingPong), writes),
        transfer(programs, " over 64 endpoints", job(Stream), busy).by_placement(is_far, |_| 1.0),
        transfer(programs, " on the heap", job(FetchAdd), atomics).by_placement(is_far, |_| 1.0),
        Planned::new("shm instructions for a message from C, 8 B", "instructions")
            .with("sender", Role::ours(AtMost(1.0)), || programs.instructions("sender"))
            .with("receiver", Role::ours(AtMost(1.0)), || programs.instructions("receiver"))
            .with("the budget", Role::PEER, move || Ok(instruction_budget)),
    ]
}

fn on_tcp<'a>(programs: &'a Programs, sizes: &[usize]) -> Vec<Planned<'a>> {
    let job = |pattern, size| Job { transport: "tcp", pattern, size };
    let whole = |ours| [("Rust", "rust:tcp", ours), ("C", "dat:tcp", ours), ("plain socket", "socket:tcp", Role::PEER)];
    let ours = Role::ours(AtLeastAsFast(0.9));
    let gathered = [("C", "dat:tcp,gather", ours), ("plain socket", "socket:tcp,gather", Role::PEER)];
    let sizes = sizes.iter().filter(|size| **size <= MIB).map(|size| job(PingPong, *size));
    let mut plan: Vec<_> = sizes.clone().map(|job| transfer(programs, "", job, whole(ours))).collect();
    plan.extend(sizes.map(|job| transfer(programs, " from a gather list", job, gathered)));
    plan.push(transfer(programs, "", job(Stream, MIB), whole(Role::ours(AtLeast(0.9)))));
    plan
}

/// Each way in which a C program can sleep, beside a blocking socket of the same reach.
fn sleeping<'a>(programs: &'a Programs, adapter: &str, socket: &str, is_paced: bool) -> Planned<'a> {
    let (when, manner, transport) =
        if is_paced { ("after a pause", ",paced", "paced") } else { ("back to back", "", "sleeping") };
    let run = |contender: String| {
        let contender = format!("{contender},sleeps{manner}");
        move || programs.transfer(&contender, Job { transport, pattern: PingPong, size: 64 })
    };
    let ours = Role::ours(AtLeastAsFast(0.9));
    Planned::new(format!("sleeping {adapter} round trip, 64 B, {when}"), "µs")
        .with("in a queue's wait", ours, run(format!("dat:{adapter}")))
        .with("in a notifier's wait", ours, run(format!("dat:{adapter},notifier")))
        .with("on a notifier's descriptor", ours, run(format!("dat:{adapter},notifier,descriptor")))
        .with("blocking socket", Role::PEER, run(format!("socket:{socket}")))
        .with_processor_bound(Some(2.0))
        .repeated(UNSTEADY_REPEATS)
}

/// `ByteStream` beside tokio's socket of the same reach. The figures are times.
fn beside_socket<'a>(
    programs: &'a Programs,
    ours: &str,
    work: &str,
    manner: &str,
    job: Job,
    target: f64,
) -> Planned<'a> {
    let (peer, socket) = if ours == "shm" { ("UnixStream", "unix-socket") } else { ("TcpStream", "tcp-socket") };
    let [run_ours, run_peer] = [ours, socket].map(|kind| {
        let contender = format!("tokio:{kind}{manner}");
        move || programs.transfer(&contender, job)
    });
    let planned = Planned::new(format!("async {ours} {work}"), "µs");
    planned.with(OURS, Role::ours(AtLeastAsFast(target)), run_ours).with(peer, Role::PEER, run_peer)
}

fn under_tokio(programs: &Programs) -> Vec<Planned<'_>> {
    let rows = [
        ("shm", "round trip, 64 B", "", 3.0),
        ("shm", "stream, 1 MiB", "", 2.0),
        ("tcp", "round trip, 64 B", "", 0.9),
        ("tcp", "stream, 1 MiB", "", 0.9),
        ("shm", "round trip, 64 B, one CPU", ",one-cpu", 0.8),
        ("shm", "stream, 1 MiB, one CPU", ",one-cpu", 0.8),
        ("tcp", "round trip, 64 B, one CPU", ",one-cpu", 0.8),
        ("tcp", "stream, 1 MiB, one CPU", ",one-cpu", 0.8),
        ("shm", "round trip, 64 B, after a pause", ",paced", 1.0),
        ("tcp", "round trip, 64 B, after a pause", ",paced", 1.0),
    ];
    let streams = rows.into_iter().map(|(ours, work, manner, target)| {
        let (pattern, size) = if work.starts_with("stream") { (Stream, MIB) } else { (PingPong, 64) };
        let job = Job { transport: if manner == ",paced" { "paced" } else { "tokio" }, pattern, size };
        beside_socket(programs, ours, work, manner, job, target)
    });
    // The work, how it is done, the request's size, and the targets on shm and tcp.
    let services = [
        ("4 KiB, 1 connection", "", 4 << 10, [3.0, 0.95]),
        ("1 MiB, 1 connection", "", MIB, [1.5, 0.95]),
        ("4 KiB, 8 connections", ",connections=8", 4 << 10, [2.0, 0.95]),
        ("256 B, 64 connections", ",connections=64", 256, [2.0, 0.95]),
        ("64 KiB, 64 connections", ",connections=64", 64 << 10, [1.5, 0.95]),
        ("256 B, 512 connections", ",connections=512", 256, [2.0, 0.95]),
        ("256 B, 8 connections that pause", ",connections=8,paced", 256, [0.95, 0.95]),
        ("256 B, a new connection for each", ",reconnects", 256, [0.25, 0.6]),
    ];
    let runtimes = [("", ""), (", one CPU", ",one-cpu"), (", current-thread", ",one-thread")];
    let services = runtimes.into_iter().flat_map(|runtime| services.map(|service| (service, runtime)));
    let requests = services.flat_map(|((work, manner, size, targets), (place, runtime))| {
        let (transport, processor_bound) = match manner {
            ",reconnects" => ("connecting", None),
            _ => (if manner.ends_with("paced") { "paced" } else { "tokio" }, Some(1.5)),
        };
        ["shm", "tcp"].into_iter().zip(targets).map(move |(ours, target)| {
            let (work, job) = (format!("requests, {work}{place}"), Job { transport, pattern: PingPong, size });
            beside_socket(programs, ours, &work, &format!(",short-answer{manner}{runtime}"), job, target)
                .with_processor_bound(processor_bound)
        })
    });
    let calls = [("100 B", 100, 1), ("1 MiB", MIB, 1), ("100 B, 64 callers", 100, 64)].map(|(work, size, callers)| {
        Planned::new(format!("async shm gRPC call, {work}"), "µs")
            .with(OURS, Role::ours(AtLeastAsFast(1.2)), move || programs.grpc("shm", size, callers))
            .with("UnixStream", Role::PEER, move || programs.grpc("unix-socket", size, callers))
    });
    streams.chain(requests).chain(calls).map(|planned| planned.repeated(UNSTEADY_REPEATS)).collect()
}

fn in_batches(programs: &Programs) -> Vec<Planned<'_>> {
    let rows = [
        ("shm, library memory", "shm-library", "memcpy", "memcpy", 0.85),
        ("shm, heap", "shm-heap", "copy calls", "copy-calls", 0.9),
        ("tcp", "tcp", "plain socket", "socket", 0.85),
    ];
    let (mut plan, operations) = (Vec::new(), ["read", "write"]);
    for (path, ours, name, peer, target) in rows {
        for (operation, page) in operations.into_iter().flat_map(|it| [4 << 10, 32 << 10, MIB].map(|page| (it, page))) {
            let run = |contender| move || programs.batches(contender, operation, page);
            let planned = Planned::new(format!("batch {operation} on {path}, {} pages", size_name(page)), "GB/s");
            plan.push(planned.with(OURS, Role::ours(AtLeast(target)), run(ours)).with(name, Role::PEER, run(peer)));
        }
    }
    plan.extend(operations.map(|operation| {
        Planned::new(format!("batch {operation} on two tcp rails of 1 Gb/s"), "GB/s")
            .with(OURS, Role::ours(AtLeast(1.8)), move || programs.on_links(2, operation))
            .with("one rail", Role::PEER, move || programs.on_links(1, operation))
    }));
    plan
}

fn from_python(programs: &Programs) -> Vec<Planned<'_>> {
    // The pages, and the targets on NumPy's memory, on ours and on tcp.
    let rows = [(16_000, 4 << 10, [3.0, 6.0, 1.0]), (2000, 32 << 10, [2.0, 3.0, 2.0]), (64, MIB, [1.2, 2.0, 1.5])];
    let rows = rows.map(|(pages, page, [on_heap, allocated, on_tcp])| {
        let run = |contender| move || programs.python("pages", &[&contender, &page, &pages], 5);
        let planned = |path| Planned::new(format!("Python on {path}, {pages} × {}", size_name(page)), "GB/s");
        [
            planned("one host")
                .with("NumPy's memory", Role::Ours(Heap, AtLeast(on_heap)), run("udapl"))
                .with("our allocation", Role::Ours(Library, AtLeast(allocated)), run("udapl-allocated"))
                .with("NIXL", Role::PEER, run("nixl")),
            planned("tcp").with(OURS, Role::ours(AtLeast(on_tcp)), run("udapl-tcp")).with(
                "Mooncake",
                Role::PEER,
                run("mooncake"),
            ),
        ]
    });
    rows.into_iter().flatten().chain(short_from_python(programs)).collect()
}

fn short_from_python(programs: &Programs) -> Vec<Planned<'_>> {
    let rows = [
        ("a read of 4 KiB", "read", 200_000, 1.5),
        ("a read of 4 KiB with a notification", "read-notify", 100_000, 1.5),
        ("64 tensors × 4 pages", "tensors", 2000, 2.0),
        ("notifications back to back", "stream", 200_000, 1.5),
        ("notifications as a ping-pong", "ping-pong", 100_000, 1.5),
    ];
    let rows = rows.map(|(name, work, count, target)| {
        let run = |contender| move || programs.python("short", &[&contender, &work], count);
        let planned = Planned::new(format!("Python on one host, {name}"), "thousand/s");
        let planned = if matches!(work, "stream" | "ping-pong") {
            planned.with(OURS, Role::ours(AtLeast(target)), run("udapl"))
        } else {
            let on_heap = planned.with("NumPy's memory", Role::Ours(Heap, AtLeast(target)), run("udapl"));
            on_heap.with("our allocation", Role::Ours(Library, AtLeast(target)), run("udapl-allocated"))
        };
        let planned = planned.with("NIXL", Role::PEER, run("nixl"));
        // Where both sides spin and so do their threads, two cores make NIXL's round trip take a time slice.
        if work == "ping-pong" { planned } else { planned.with("NIXL with a thread", Role::PEER, run("nixl-thread")) }
    });
    let serve = |contender| move || programs.python("server", &[&contender, &32], 2000);
    let server = Planned::new("Python server of 32 clients, a loan for each 4 KiB", "thousand/s")
        .with(OURS, Role::ours(AtLeast(1.0)), serve("udapl"))
        .with("asyncio on TCP", Role::PEER, serve("asyncio"));
    rows.into_iter().chain([server]).collect()
}

pub fn on_this_host<'a>(programs: &'a Programs, choices: &Choices) -> Vec<Planned<'a>> {
    let mut plan = Vec::new();
    for pattern in [PingPong, Stream] {
        plan.extend(choices.sizes.iter().map(|size| on_shm(programs, pattern, *size)));
    }
    plan.extend(from_c_on_shm(programs, choices.instruction_budget));
    plan.extend(on_tcp(programs, &choices.sizes));
    for (adapter, socket) in [("shm", "unix"), ("tcp", "tcp")] {
        plan.extend([false, true].map(|is_paced| sleeping(programs, adapter, socket, is_paced)));
    }
    plan.extend(under_tokio(programs));
    plan.extend(in_batches(programs));
    plan.extend(from_python(programs));
    plan.extend(crate::nixl::plan(programs));
    for name in ["shm", "tcp"] {
        plan.extend([
            Planned::new(format!("{name} latency with 1,000 idle endpoints"), "µs")
                .with(OURS, Role::ours(AtMost(1.3)), move || scale::latency_beside_idle(name, 1000))
                .with("none idle", Role::PEER, move || scale::latency_beside_idle(name, 0)),
            Planned::new(format!("{name} time per connection at 10,000"), "µs")
                .with(OURS, Role::ours(AtMost(1.3)), move || {
                    scale::connection_cost(name, 10_000).map(|cost| cost.microseconds)
                })
                .with("at 1,000", Role::PEER, move || scale::connection_cost(name, 1000).map(|cost| cost.microseconds)),
            Planned::new(format!("{name} memory per idle endpoint"), "KiB")
                .with(OURS, Role::ours(AtMost(1.0)), move || {
                    scale::connection_cost(name, 10_000).map(|cost| cost.resident_kib)
                })
                .with("the budget", Role::PEER, || Ok(32.0)),
        ]);
    }
    plan.push(
        Planned::new("mock rate of two threads", "million/s")
            .with(OURS, Role::ours(AtLeast(1.7)), || scale::threads(2))
            .with("one thread", Role::PEER, || scale::threads(1)),
    );
    plan
}
