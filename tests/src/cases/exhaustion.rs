//! Running out of descriptors, memory and locked memory, under limits that are really lowered.

use std::fmt::Display;

use super::prelude::*;
use crate::os::{self, Limit, lower};
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    pair!(descriptors_run_out, FAIL_6),
    pair!(a_listener_outlasts_a_lack_of_descriptors, FAIL_6).needs(Abilities::CROSS_PROCESS),
    pair!(memory_runs_out, FAIL_6),
    solo!(more_memory_than_the_host_has_is_refused, FAIL_6),
    solo!(locked_memory_runs_out, FAIL_6),
];

/// The three standard streams take these.
const NO_DESCRIPTORS: u64 = 3;

#[track_caller]
fn names_limit(error: impl Display, limit: u64) -> Outcome {
    check!(error.to_string().contains(&format!("limit of {limit}")), "`{error}` does not name the limit of {limit}");
    Ok(())
}

/// A call may need no descriptor. If it fails, it must say why.
#[track_caller]
fn works_or_names_limit<T>(result: Result<T, impl Display>) -> Outcome<Option<T>> {
    result.map_or_else(|error| names_limit(error, NO_DESCRIPTORS).map(|()| None), |made| Ok(Some(made)))
}

/// Everything for a send, a write and a read in each direction, made before a limit is lowered and not used until then.
struct Traffic {
    link: Link,
    remote: RemoteMemory,
    buffers: [Buffer; 4],
}

impl Traffic {
    const LEN: usize = 100_000;

    fn prepare(rig: &Rig) -> Outcome<Self> {
        let link = rig.connect()?;
        rig.offer(Kind::Library, &vec![0; Self::LEN])?;
        let buffers =
            [rig.buffer(Self::LEN)?, rig.message(1, Self::LEN)?, rig.message(2, Self::LEN)?, rig.buffer(Self::LEN)?];
        let traffic = Self { link, remote: rig.hear_memory()?, buffers };
        rig.meet().map(|()| traffic)
    }

    fn goes_on(self, rig: &Rig) -> Outcome {
        let Self { link, remote, buffers: [receive, send, write, read] } = self;
        rig.meet()?;
        link.post_recv(receive, 0)?;
        rig.await_receives()?;
        link.post_send(send, 0)?;
        link.post_write(write, remote, 1)?;
        link.post_read(read, remote, 2)?;
        link.sent(0)?;
        link.sent(1)?;
        same_bytes(&link.sent(2)?.buffers[0], &pattern(2, Self::LEN))?;
        same_bytes(&link.received(0)?.buffers[0], &pattern(1, Self::LEN))?;
        rig.meet()
    }
}

fn descriptors_run_out(rig: &Rig) -> Outcome {
    let (psp, spare, notifier) = (rig.psp(4)?, rig.link()?, rig.adapter.create_notifier()?);
    let traffic = Traffic::prepare(rig)?;
    let lowered = rig.is_active().then(|| lower(Limit::Descriptors, NO_DESCRIPTORS)).transpose()?;
    if rig.is_active() {
        check!(works_or_names_limit(os::descriptor_of(&notifier)?)?.is_none(), "the limit had no effect");
        works_or_names_limit((rig.subject.open)(&AdapterOptions::default()))?;
        works_or_names_limit(rig.zone.buffer(1 << 20))?;
        works_or_names_limit(rig.adapter.listen(None, &psp.queue))?;
        works_or_names_limit(rig.adapter.create_endpoint(&EndpointConfig::new(&rig.zone, &rig.queue(4)?)))?;
        let connect = spare.connect(rig.adapter.address(), psp.listener.qualifier(), &[], Some(5 * MOMENT));
        if works_or_names_limit(connect)?.is_some() {
            // The request is never answered, so it times out unless something stops it first.
            let event = connection_event(&spare.events)?;
            if event.change != ConnChange::TimedOut {
                names_limit(event.cause, NO_DESCRIPTORS)?;
            }
        }
    }
    traffic.goes_on(rig)?;
    drop(lowered);
    rig.meet()?;
    rig.exchange(&rig.connect()?)
}

fn a_listener_outlasts_a_lack_of_descriptors(rig: &Rig) -> Outcome {
    let (link, traffic) = (rig.link()?, Traffic::prepare(rig)?);
    if rig.is_active() {
        let (address, qualifier) = rig.hear_place()?;
        link.connect(address, qualifier, b"starved", Some(5 * MOMENT))?;
        check!(connection_event(&link.events)?.change != Established);
        traffic.goes_on(rig)?;
        rig.meet()?;
        link.reset()?;
        link.dial((address, qualifier), b"fed")?;
    } else {
        let psp = rig.psp(16)?;
        let lowered = lower(Limit::Descriptors, NO_DESCRIPTORS)?;
        rig.tell_place(psp.listener.qualifier());
        traffic.goes_on(rig)?;
        drop(lowered);
        rig.meet()?;
        // The first request may have waited for a descriptor, or needed none.
        poll_for("the second request", || {
            Ok(Some(psp.request()?).filter(|request| request.private_data().starts_with(b"fed")))
        })?
        .accept(&link, &[])?;
    }
    link.changes(Established)?;
    rig.exchange(&link)
}

fn memory_runs_out(rig: &Rig) -> Outcome {
    const HEADROOM: u64 = 1 << 29;
    let traffic = Traffic::prepare(rig)?;
    if !rig.is_active() {
        return traffic.goes_on(rig);
    }
    let limit = os::mapped_bytes()? + HEADROOM;
    let _lowered = lower(Limit::AddressSpace, limit)?;
    match rig.zone.buffer(2 * HEADROOM as usize) {
        Err(error @ Error::Exhausted { .. }) => names_limit(error, limit)?,
        Err(Error::TooLarge { .. }) => return Err(Stop::skipped("no region is large enough to use up memory")),
        other => fail!("a buffer past the address-space limit gave {other:?}"),
    }
    traffic.goes_on(rig)
}

fn more_memory_than_the_host_has_is_refused(rig: &Rig) -> Outcome {
    const BUFFER_LEN: usize = 1 << 20;
    if !cfg!(target_os = "linux") {
        return Err(Stop::skipped("only Linux grants memory that it does not have"));
    }
    let sizes = std::fs::read_to_string("/proc/meminfo")?;
    let totals = sizes.lines().filter(|line| line.starts_with("MemTotal:") || line.starts_with("SwapTotal:"));
    let host: u64 = totals.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum::<u64>() << 10;
    // A container may be shown less than the kernel has, and then has a cgroup of that size.
    let len = (2 * host as usize).next_multiple_of(BUFFER_LEN);
    for refused in [rig.zone.expose(len, EVERY_RIGHT).map(drop), rig.zone.pool(len / BUFFER_LEN, BUFFER_LEN).map(drop)]
    {
        if len as u64 > rig.limits().max_region {
            check_matches!(refused, Err(Error::TooLarge { .. }));
        } else {
            check_matches!(refused, Err(Error::Exhausted { resource: "memory", detail }) if detail.contains("limit of"));
        }
    }
    let out_of_memory = udapl::bulk::ErrorKind::Io(std::io::ErrorKind::OutOfMemory);
    let agent = udapl::bulk::Agent::new(Default::default())?;
    for len in [len, usize::MAX] {
        check_matches!(agent.allocate(len), Err(error) if error.kind() == out_of_memory);
    }
    Ok(())
}

fn locked_memory_runs_out(rig: &Rig) -> Outcome {
    const LIMIT: u64 = 1 << 16;
    const LEN: usize = 4 << 20;
    let (links, receive, send) = (rig.loopback()?, rig.buffer(64)?, rig.message(0, 64)?);
    // A capability overrides the limit. It is given up on a thread that does nothing else, because RDMA devices
    // refuse most calls from a thread whose credentials have changed.
    let register = || os::obey_locked_memory_limit().map(|()| rig.zone.buffer(LEN));
    let _lowered = lower(Limit::LockedMemory, LIMIT)?;
    match std::thread::scope(|scope| joined(scope.spawn(register)))? {
        Ok(_) => return Err(Stop::skipped("the provider locks no memory")),
        refused => {
            check_matches!(refused, Err(Error::LockedMemory { limit: LIMIT, requested }) if requested >= LEN as u64)
        }
    }
    links[1].post_recv(receive, 0)?;
    links[0].post_send(send, 0)?;
    links[1].received_all(0..1)
}
