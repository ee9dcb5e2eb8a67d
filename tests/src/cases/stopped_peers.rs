//! Peers that are stopped, as by a debugger or a scheduler, and resumed. The active side stops the passive one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::prelude::*;
use crate::outcome::Stop;
use crate::rig::network::DEAD_PEER_TIME;

const APART: Abilities = Abilities::CROSS_PROCESS;

pub(super) const CASES: &[Case] = &[
    pair!(a_stopped_peer_reaches_no_freed_region, FAIL_11, ABI_18).needs(APART),
    pair!(a_stopped_peer_reaches_nothing_after_a_disconnect, FAIL_11, EP_27).needs(APART),
    pair!(a_stopped_peer_reaches_nothing_after_an_unbind, FAIL_11, MEM_3).needs(APART.union(Abilities::WINDOWS)),
    pair!(cutting_off_one_stopped_reader_spares_another, FAIL_11, FAIL_12).needs(APART),
    pair!(a_stopped_receiver_reads_nothing_from_a_flushed_send, FAIL_11, EP_27)
        .needs(Abilities::WAITING_SENDS)
        .needs(APART),
    pair!(stopped_senders_hold_no_shared_receive, FAIL_12, SRQ_1)
        .needs(Abilities::WAITING_SENDS)
        .needs(APART.union(Abilities::SHARED_RECEIVES)),
    pair!(a_suspended_peer_is_waited_for_or_given_up_in_time, FAIL_12, FAIL_2).needs(APART),
];

/// So long that a peer which repeats one operation is nearly always in the middle of a copy.
const LEN: usize = 1 << 19;
/// What the stopped side writes, and what the memory holds only after it has been revoked.
const EARLY: u8 = 1;
const LATE: u8 = 2;

/// The passive side writes, or reads, until that fails.
fn use_until_revoked(rig: &Rig, link: &Link, work: fn(RemoteMemory) -> Work) -> Outcome {
    let (work, mut buffers) = (work(rig.hear_memory()?), Buffers::from(rig.zone.buffer_from(&vec![EARLY; LEN])?));
    for cookie in 0.. {
        link.post(work, buffers, cookie, PostFlags::empty())?;
        let done = completion(&link.requests)?;
        buffers = done.buffers;
        if cookie == 2 {
            rig.tell("here");
        }
        if done.result.is_err() {
            break;
        }
    }
    check!(!buffers[0].contains(&LATE), "a read saw what was written after the memory was revoked");
    rig.meet()
}

/// `revoke` gets the connection, the memory, and the window through which the peer reaches that if `by_window`.
fn access_is_ended_by(rig: &Rig, by_window: bool, revoke: fn(&Link, &Target, Option<&Window>) -> Outcome) -> Outcome {
    let other = rig.other_process()?;
    let works: [fn(RemoteMemory) -> Work; 2] = [Work::Write, Work::Read];
    for (kind, work) in Kind::BOTH.into_iter().flat_map(|kind| works.map(|work| (kind, work))) {
        let link = rig.connect()?;
        if !rig.is_active() {
            use_until_revoked(rig, &link, work)?;
            continue;
        }
        let target = rig.target(kind, LEN + 64, EVERY_RIGHT)?;
        target.write(0, &vec![EARLY; LEN + 64])?;
        let window = by_window.then(|| rig.zone.create_window()).transpose()?;
        let binding = target.binding(0, LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let bound = window.iter().try_fold(target.remote(), |_, window| -> Outcome<_> {
            let remote = link.bind(window, &binding, 0, PostFlags::empty())?;
            next_event(&link.requests, "the end of a bind").map(|_| remote)
        })?;
        rig.tell_memory(bound);
        check_eq!(rig.hear::<String>()?, "here");

        let stopped = other.stop()?;
        revoke(&link, &target, window.as_ref())?;
        // Revoking keeps the contents.
        target.holds(&vec![EARLY; LEN + 64])?;
        target.write(0, &vec![LATE; LEN + 64])?;
        drop(stopped);
        rig.meet()?;
        target.holds(&vec![LATE; LEN + 64])?;
    }
    Ok(())
}

fn a_stopped_peer_reaches_no_freed_region(rig: &Rig) -> Outcome {
    access_is_ended_by(rig, false, |_, target, _| Ok(target.free()?))
}

/// The memory stays registered, and another connection that was using it before goes on doing so.
fn a_stopped_peer_reaches_nothing_after_a_disconnect(rig: &Rig) -> Outcome {
    access_is_ended_by(rig, false, |link, _, _| Ok(link.disconnect(Close::Abrupt)?))?;
    let (other, link) = (rig.other_process()?, rig.connect()?);
    if !rig.is_active() {
        return use_until_revoked(rig, &link, Work::Write);
    }
    let ([bystander, _its_peer], target) = (rig.loopback()?, rig.offer(Kind::Library, &vec![0; LEN])?);
    let write = |seed| -> Outcome {
        bystander.post_write(rig.message(seed, LEN)?, target.remote(), seed)?;
        bystander.sent(seed).map(drop)
    };
    (0..2).try_for_each(write)?;
    check_eq!(rig.hear::<String>()?, "here");
    let stopped = other.stop()?;
    link.disconnect(Close::Abrupt)?;
    (2..5).try_for_each(|seed| write(seed).and_then(|()| target.holds(&pattern(seed, LEN))))?;
    drop(stopped);
    rig.meet()?;
    target.holds(&pattern(4, LEN))
}

fn cutting_off_one_stopped_reader_spares_another(rig: &Rig) -> Outcome {
    let (other, links) = (rig.other_process()?, [rig.connect()?, rig.connect()?]);
    if rig.is_active() {
        let _target = rig.offer(Kind::Library, &pattern(1, LEN))?;
        rig.meet()?;
        let stopped = other.stop()?;
        links[0].disconnect(Close::Abrupt)?;
        drop(stopped);
        rig.meet()?;
        return rig.meet();
    }
    let (memory, is_over) = (rig.hear_memory()?, AtomicBool::new(false));
    let read = |link: &Link, buffers: Buffers| -> Outcome<_> {
        link.post_read(buffers, memory, 0)?;
        Ok(link.sent(0)?.buffers)
    };
    let read_on = |link: &Link, mut buffers: Buffers| -> Outcome {
        while !is_over.load(Relaxed) {
            buffers = read(link, buffers)?;
        }
        same_bytes(&read(link, buffers)?[0], &pattern(1, LEN))
    };
    let buffers = [read(&links[0], rig.buffer(LEN)?.into())?, read(&links[1], rig.buffer(LEN)?.into())?];
    std::thread::scope(|scope| {
        let [for_cut_off, for_spared] = buffers;
        scope.spawn(|| read_on(&links[0], for_cut_off));
        let spared = scope.spawn(|| read_on(&links[1], for_spared));
        let met = rig.meet().and_then(|()| rig.meet());
        is_over.store(true, Relaxed);
        met.and(spared.join().unwrap_or_else(|_| Err(Stop::failed("the reader panicked"))))
    })?;
    rig.meet()
}

fn a_stopped_peer_reaches_nothing_after_an_unbind(rig: &Rig) -> Outcome {
    access_is_ended_by(rig, true, |link, _, window| {
        window.iter().try_for_each(|window| link.unbind(window, 1, PostFlags::empty()))?;
        next_event(&link.requests, "the end of an unbind").map(drop)
    })
}

fn a_stopped_receiver_reads_nothing_from_a_flushed_send(rig: &Rig) -> Outcome {
    const DEPTH: u64 = 8;
    let other = rig.other_process()?;
    for kind in Kind::BOTH {
        let link = rig.connect()?;
        if !rig.is_active() {
            (0..DEPTH).try_for_each(|cookie| -> Outcome { Ok(link.post_recv(rig.buffer(LEN)?, cookie)?) })?;
            let mut flushed = 0;
            while flushed < DEPTH {
                let done = completion(&link.receives)?;
                if done.result.is_ok() {
                    check!(done.buffers[0][LEN - 1] == EARLY, "a message changed after its send was flushed");
                    link.post_recv(done.buffers, 0)?;
                    continue;
                }
                let mut buffers = done.buffers;
                buffers[0].set_len(LEN)?;
                check!(!buffers[0].contains(&LATE), "a receive saw what was written after the send was flushed");
                flushed += 1;
            }
            rig.meet()?;
            continue;
        }
        let heap = rig.heap(LEN, Access::empty())?;
        heap.write(0, &vec![EARLY; LEN]);
        let send = |buffers: Buffers| match kind {
            Kind::Library => Ok(link.post_send(buffers, 0)?),
            Kind::Heap => link.post_heap(Some(Work::Send), &[heap.piece(0, LEN)], 0),
        };
        (0..DEPTH).try_for_each(|_| send(rig.zone.buffer_from(&vec![EARLY; LEN])?.into()))?;
        (0..DEPTH).try_for_each(|_| send(link.sent(0)?.buffers))?;

        let stopped = other.stop()?;
        link.disconnect(Close::Abrupt)?;
        let mut returned = (0..DEPTH).map(|_| Ok(completion(&link.requests)?.buffers)).collect::<Outcome<Vec<_>>>()?;
        returned.iter_mut().flat_map(|buffers| buffers.iter_mut()).for_each(|buffer| buffer.fill(LATE));
        heap.write(0, &vec![LATE; LEN]);
        drop(stopped);
        rig.meet()?;
    }
    Ok(())
}

/// Two messages are refused for lack of a receive. Their sender is stopped, and then there are two receives.
fn stopped_senders_hold_no_shared_receive(rig: &Rig) -> Outcome {
    let (other, shared) = (rig.other_process()?, rig.zone.create_shared_recv_queue(2, 1)?);
    let share = |config: &mut EndpointConfig| config.shared_recv = Some(shared.clone()).filter(|_| rig.is_active());
    let links = [rig.connect_with(share)?, rig.connect_with(share)?];
    // With a request of its own in flight, a side cannot leave the other's message in the link.
    links.iter().try_for_each(|link| rig.post_sends(link, 0..1))?;
    rig.meet()?;
    if !rig.is_active() {
        rig.meet()?;
        return links.iter().try_for_each(|link| link.sent(0).map(drop));
    }
    let ([sender, receiver], psp) = ([rig.link()?, rig.link_with(share)?], rig.psp(4)?);
    sender.dial((rig.adapter.address(), psp.listener.qualifier()), &[])?;
    psp.request()?.accept(&receiver, &[])?;
    sender.changes(Established)?;
    links.iter().try_for_each(|link| stays_empty(&link.receives))?;

    let stopped = other.stop()?;
    let post = || -> Outcome { Ok(shared.post_recv(rig.buffer(64)?, 0)?) };
    (0..2).try_for_each(|_| post())?;
    rig.post_sends(&sender, 0..1)?;
    // A card sends again with no help from its process, so those messages may take the receives.
    let mut delivered = [false; 2];
    poll_for("the live sender's message", || {
        for (link, delivered) in links.iter().zip(&mut delivered) {
            if let Some(event) = link.receives.try_next()? {
                check_matches!(event, Event::Completion(Completion { result: Ok(()), .. }));
                *delivered = true;
                post()?;
            }
        }
        Ok(receiver.receives.try_next()?)
    })?;
    check_eq!(links.each_ref().map(|link| link.state()), [EpState::Connected; 2]);
    drop(stopped);
    if delivered != [true; 2] {
        post()?;
    }
    links
        .iter()
        .zip(delivered)
        .filter(|(_, delivered)| !delivered)
        .try_for_each(|(link, _)| link.received_all(0..1))?;
    rig.meet()
}

/// A card answers for a suspended process. Software cannot, so there the peer is taken for dead.
fn a_suspended_peer_is_waited_for_or_given_up_in_time(rig: &Rig) -> Outcome {
    let other = rig.other_process()?;
    let rig = &rig.beside(rig.open_adapter(|options| options.dead_peer_time = DEAD_PEER_TIME)?)?;
    let link = rig.connect()?;
    if rig.is_active() {
        let _stopped = other.stop()?;
        stays_empty(&link.events)?;
    }
    rig.exchange(&link)?;
    rig.meet()?;
    if !rig.is_active() {
        return if rig.hear()? { connection_event(&link.events).map(drop) } else { rig.exchange(&link) };
    }
    let stopped = other.stop()?;
    // Counting short waits leaves out the time in which this process could not run.
    const STEP: Duration = Duration::from_millis(2);
    let waits = (DEAD_PEER_TIME + DEAD_PEER_TIME / 8).as_millis() / STEP.as_millis();
    let end = (0..waits).map(|_| link.events.wait(Some(STEP))).find(|event| !matches!(event, Err(Error::TimedOut)));
    drop(stopped);
    rig.tell(end.is_some());
    match end.transpose()? {
        Some(Event::Connection(ConnEvent { change: Broken, .. })) => Ok(()),
        // This goes by the name, since a provider that is loaded as a library is not told the dead-peer time.
        None if !matches!(rig.adapter.name().split(':').next(), Some("shm" | "tcp")) => rig.exchange(&link),
        other => Err(Stop::failed(format!("expected the connection to break, but got {other:?}"))),
    }
}
