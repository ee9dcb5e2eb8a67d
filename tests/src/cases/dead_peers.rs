//! Peers that are killed, or fall silent.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use udapl::Address;

use super::prelude::*;
use crate::outcome::Stop;
use crate::rig::network::{DEAD_PEER_TIME, own_address, run};

const APART: Abilities = Abilities::CROSS_PROCESS;

pub(super) const CASES: &[Case] = &[
    pair!(an_idle_peer_is_killed, FAIL_1).needs(APART),
    pair!(a_peer_is_killed_in_mid_transfer, FAIL_1).needs(Abilities::WAITING_SENDS).needs(APART),
    pair!(a_listener_is_killed_before_it_answers, FAIL_1).needs(APART),
    pair!(an_idle_peer_falls_silent, FAIL_2).needs(Abilities::WAITING_SENDS).needs(APART),
    pair!(a_peer_falls_silent_in_mid_transfer, FAIL_2).needs(Abilities::WAITING_SENDS).needs(APART),
    pair!(a_connect_to_a_silent_host_ends_by_its_timeout, FAIL_3, EP_21, EP_22).needs(APART),
    pair!(a_host_with_no_route_is_unreachable, EP_21, FAIL_3).needs(APART),
];

const AFTER_A_KILL: Duration = Duration::from_secs(2);
/// The time that a provider's thread gets to act on a timer that has run out.
const TIMER_SLACK: Duration = Duration::from_millis(250);

/// Waits for the one event that ends a connection or an attempt.
#[track_caller]
fn ends_within(link: &Link, limit: Duration) -> Outcome<ConnChange> {
    // Counting short waits, rather than reading the clock, leaves out the time in which this process could not run.
    const STEP: Duration = Duration::from_millis(2);
    for _ in 0..limit.as_millis() / STEP.as_millis() {
        match link.events.wait(Some(STEP)) {
            Err(Error::TimedOut) => {}
            Ok(Event::Connection(ConnEvent { change, .. })) if change != Established => {
                check_eq!(link.state(), EpState::Disconnected);
                return stays_empty(&link.events).map(|()| change);
            }
            other => fail!("expected the connection to end, but got {other:?}"),
        }
    }
    fail!("the connection did not end within {limit:?}")
}

/// Keeps sends, receives, writes and reads in flight until they fail, and checks that each ends once.
fn stream(rig: &Rig, link: &Link, remote: RemoteMemory, contents: &[u8], received: &AtomicU64) -> Outcome {
    let post = |is_receive: bool, cookie: u64, mut buffer: Buffer| {
        let work = [Work::Send, Work::Write(remote), Work::Read(remote)][cookie as usize % 3];
        if is_receive || work.op() == Op::Read {
            buffer.fill(0);
        }
        if is_receive { link.post_recv(buffer, cookie) } else { link.post(work, buffer, cookie, PostFlags::empty()) }
    };
    for (is_receive, cookie) in [true, false].into_iter().flat_map(|side| (0..4).map(move |cookie| (side, cookie))) {
        post(is_receive, cookie, rig.zone.buffer_from(contents)?)?;
    }
    let (mut next, mut failed, mut in_flight) = ([0; 2], [false; 2], 8);
    while in_flight > 0 {
        let mut done = completion(&link.requests)?;
        let side = usize::from(done.op == Op::Receive);
        check_eq!(done.cookie, next[side]);
        next[side] += 1;
        let Some(buffer) = done.buffers.pop() else { fail!("{done:?} lost its buffer") };
        if done.result.is_ok() {
            check!(!failed[side], "{done:?} follows a failure");
            same_bytes(&buffer, contents)?;
            received.fetch_add(side as u64, Ordering::Relaxed);
            post(side == 1, done.cookie + 4, buffer)?;
        } else {
            (failed[side], in_flight) = (true, in_flight - 1);
        }
    }
    stays_empty(&link.requests)
}

/// Calls `fault` while both sides are busy on one connection.
fn in_mid_transfer(rig: &Rig, fault: impl FnOnce(&Link) -> Outcome) -> Outcome {
    let (queue, contents, received) = (rig.queue(16)?, pattern(0, 100_000), AtomicU64::new(0));
    let link =
        rig.connect_with(|config| (config.request_queue, config.recv_queue) = (Some(queue.clone()), Some(queue)))?;
    rig.offer(if rig.is_active() { Kind::Heap } else { Kind::Library }, &contents)?;
    let remote = rig.hear_memory()?;
    std::thread::scope(|scope| {
        let streaming = scope.spawn(|| stream(rig, &link, remote, &contents, &received));
        let under_way = || Ok(received.load(Ordering::Relaxed) >= 2 || streaming.is_finished());
        let outcome = eventually("the transfer", under_way).and_then(|()| rig.meet()).and_then(|()| fault(&link));
        // After a failed check the connection may still be up, and the stream would go on for ever.
        link.disconnect(Close::Abrupt)?;
        joined(streaming).and(outcome)
    })
}

/// Only its host's kernel can tell of a killed process, and a fabric address names no host. Such a peer just goes silent.
fn has_fabric_address(rig: &Rig) -> bool {
    matches!(rig.adapter.address(), Address::Fabric(_))
}

fn kill_may_be_silent(rig: &Rig) -> bool {
    has_fabric_address(rig) || crate::os::may_keep_killed_sockets()
}

/// A rig whose dead-peer time is short, if that is what a killed peer is found by.
pub(super) fn for_a_kill(rig: &Rig) -> Outcome<Option<Rig>> {
    let open = || rig.beside(rig.open_adapter(|options| options.dead_peer_time = DEAD_PEER_TIME)?);
    kill_may_be_silent(rig).then(open).transpose()
}

fn kill_passive_side(rig: &Rig, link: &Link) -> Outcome<ConnChange> {
    if !rig.is_active() {
        rig.die()?;
    }
    rig.await_death()?;
    ends_within(link, if kill_may_be_silent(rig) { DEAD_PEER_TIME + TIMER_SLACK } else { AFTER_A_KILL })
}

fn an_idle_peer_is_killed(rig: &Rig) -> Outcome {
    let other = for_a_kill(rig)?;
    let rig = other.as_ref().unwrap_or(rig);
    let (link, bystanders) = (rig.connect()?, rig.loopback()?);
    rig.exchange(&link)?;
    rig.post_receives(&link, 0..4)?;
    rig.meet()?;
    check_matches!(kill_passive_side(rig, &link)?, Disconnected | Broken);
    check_eq!(settled(&link.receives, 0..4)?.len(), 0);
    rig.exchange_between(&bystanders)
}

fn a_peer_is_killed_in_mid_transfer(rig: &Rig) -> Outcome {
    let other = for_a_kill(rig)?;
    let rig = other.as_ref().unwrap_or(rig);
    in_mid_transfer(rig, |link| {
        check_matches!(kill_passive_side(rig, link)?, Disconnected | Broken);
        Ok(())
    })
}

fn a_listener_is_killed_before_it_answers(rig: &Rig) -> Outcome {
    if has_fabric_address(rig) {
        return Err(Stop::skipped(
            "at a fabric address, only the connect's timeout tells a dead listener from a slow one",
        ));
    }
    let link = rig.link()?;
    rig.post_receives(&link, 0..2)?;
    if rig.is_active() {
        let (address, qualifier) = rig.hear_place()?;
        link.connect(address, qualifier, &[], None)?;
    } else {
        rig.keep(rig.open_psp()?.request()?);
    }
    check!(kill_passive_side(rig, &link)? != PeerRejected, "a killed listener seemed to reject the request");
    settled(&link.receives, 0..2).map(drop)
}

fn an_idle_peer_falls_silent(rig: &Rig) -> Outcome {
    let network = rig.on_link()?;
    let rig = &network.rig;
    let (idle, stalled) = (rig.connect()?, rig.connect()?);
    rig.post_receives(&idle, 0..4)?;
    stalled.post_send(rig.buffer(1 << 20)?, 0)?;
    // A peer that merely has nothing to say, or takes nothing, is not dead.
    std::thread::sleep(DEAD_PEER_TIME + 2 * TIMER_SLACK);
    check_eq!([idle.state(), stalled.state()], [EpState::Connected; 2]);
    rig.meet()?;

    let silence = network.silence()?;
    let ends = std::thread::scope(|scope| {
        [&idle, &stalled].map(|link| scope.spawn(|| ends_within(link, DEAD_PEER_TIME + TIMER_SLACK))).map(joined)
    });
    drop(silence);
    for end in ends {
        check_matches!(end?, Broken | Disconnected);
    }
    check_eq!(settled(&idle.receives, 0..4)?.len(), 0);
    settled(&stalled.requests, 0..1)?;
    rig.meet()
}

fn a_peer_falls_silent_in_mid_transfer(rig: &Rig) -> Outcome {
    let network = rig.on_link()?;
    in_mid_transfer(&network.rig, |link| {
        let _silence = network.silence()?;
        check_matches!(ends_within(link, DEAD_PEER_TIME + TIMER_SLACK)?, Broken | Disconnected);
        Ok(())
    })?;
    rig.meet()
}

fn a_connect_to_a_silent_host_ends_by_its_timeout(rig: &Rig) -> Outcome {
    const TIMEOUT: Duration = Duration::from_millis(500);
    let network = rig.on_link()?;
    let rig = &network.rig;
    if rig.is_active() {
        let (link, (address, qualifier)) = (rig.link()?, rig.hear_place()?);
        let _silence = network.silence()?;
        link.connect(address, qualifier, &[], Some(TIMEOUT))?;
        check_matches!(ends_within(&link, TIMEOUT + TIMER_SLACK)?, ConnChange::TimedOut | ConnChange::Unreachable);
    } else {
        rig.open_psp()?;
    }
    rig.meet()
}

fn a_host_with_no_route_is_unreachable(rig: &Rig) -> Outcome {
    let network = rig.on_link()?;
    if !network.disposable {
        return Err(Stop::skipped("the kit changes routes only in namespaces of its own"));
    }
    let rig = &network.rig;
    if rig.is_active() {
        let link = rig.link()?;
        run(&format!("ip route add unreachable {}", own_address(false)))?;
        link.dial(rig.hear_place()?, &[])?;
        link.changes(ConnChange::Unreachable)?;
    } else {
        rig.open_psp()?;
    }
    rig.meet()
}
