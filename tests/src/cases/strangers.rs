//! What peers that say nothing, or have gone, can make a process hold.

use std::fs::File;
use std::time::{Duration, Instant};

use super::nonsense::say;
use super::prelude::*;
use crate::os::{Limit, heap_in_use, holdings, listening_sockets, lower};
use crate::outcome::Stop;

pub(super) const CASES: &[Case] = &[
    solo!(silent_sockets_shut_out_neither_a_client_nor_the_program, FAIL_6, FAIL_8),
    solo!(a_request_whose_requester_has_gone_holds_no_descriptor, FAIL_8),
    solo!(a_departed_datagram_peer_leaves_nothing_behind, EXT_3).needs(Abilities::DATAGRAMS),
];

fn silent_sockets_shut_out_neither_a_client_nor_the_program(rig: &Rig) -> Outcome {
    const SILENT: usize = 300;
    const SPARE: usize = 120;
    let before = listening_sockets()?;
    let rigs = [rig.beside(rig.open_adapter(|_| {})?)?, rig.beside(rig.open_adapter(|_| {})?)?];
    let psps = [rigs[0].psp(4)?, rigs[1].psp(4)?];
    let mut sockets = listening_sockets()?;
    sockets.retain(|socket| !before.contains(socket));
    if sockets.is_empty() {
        return Err(Stop::skipped("the provider listens on no socket"));
    }

    // This process holds the silent peers' own ends too.
    let _lowered = lower(Limit::Descriptors, (holdings()?.descriptors + SILENT + SPARE) as u64)?;
    let _silent = sockets.iter().cycle().take(SILENT).map(|socket| say(socket, &[])).collect::<Outcome<Vec<_>>>()?;
    for (server, psp) in rigs.iter().zip(&psps) {
        let links = [rig.link()?, server.link()?];
        links[0].dial((server.adapter.address(), psp.listener.qualifier()), &[])?;
        psp.request()?.accept(&links[1], &[])?;
        links.iter().try_for_each(|link| link.changes(Established).map(drop))?;
        let _files = (0..SPARE / 6).map(|_| File::open("/dev/null")).collect::<Result<Vec<_>, _>>()?;
    }
    Ok(())
}

fn a_request_whose_requester_has_gone_holds_no_descriptor(rig: &Rig) -> Outcome {
    let psp = rig.psp(16)?;
    let ask = || -> Outcome<_> {
        let link = rig.link()?;
        link.dial((rig.adapter.address(), psp.listener.qualifier()), &[])?;
        Ok((link, psp.request()?))
    };
    // This one pays for whatever the provider keeps for each peer adapter.
    let _first = ask()?;
    let before = holdings()?.with_any_mappings();
    let unanswered = (0..8).map(|_| ask()).collect::<Outcome<Vec<_>>>()?;
    unanswered.iter().try_for_each(|(link, _)| link.disconnect(Close::Abrupt))?;
    before.are_regained()
}

fn a_departed_datagram_peer_leaves_nothing_behind(rig: &Rig) -> Outcome {
    const CLIENTS: u64 = 32;
    /// Room for the allocator's caches, and less than a queue pair takes.
    const BYTES_EACH: u64 = 512;
    const SETTLING: Duration = Duration::from_secs(2);
    let datagram_link = |rig: &Rig| rig.link_with(|config| config.shape.datagram = true);
    let (server, psp) = (datagram_link(rig)?, rig.psp(4)?);
    let visit = || -> Outcome<_> {
        let client = rig.beside(rig.open_adapter(|_| {})?)?;
        let link = datagram_link(&client)?;
        link.dial((rig.adapter.address(), psp.listener.qualifier()), &[])?;
        psp.request()?.accept(&server, &[])?;
        link.changes(Established)?;
        let Some(found) = server.changes(Established)?.datagram else { fail!("the event names no peer") };
        Ok(found.peer)
    };
    let first = visit()?;
    // The first rounds fill the allocator's caches, and start timers that hold a handshake's record. A leak shows in
    // every round.
    let (mut grown, started) = (Vec::new(), Instant::now());
    while grown.last().is_none_or(|bytes| *bytes > CLIENTS * BYTES_EACH) {
        let may_settle = grown.len() < 6 || started.elapsed() < SETTLING;
        check!(may_settle, "each {CLIENTS} clients left this many bytes behind: {grown:?}");
        let before = heap_in_use()?;
        (0..CLIENTS).try_for_each(|_| visit().map(drop))?;
        grown.push(heap_in_use()?.saturating_sub(before));
    }
    server.post(Work::SendTo(first), rig.message(0, 64)?, 0, PostFlags::empty())?;
    server.sent(0).map(drop)
}
