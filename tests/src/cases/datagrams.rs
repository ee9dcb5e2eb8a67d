//! Unreliable datagrams. Few are in flight at a time, so a quiet link has no cause to drop one.

use super::connecting::carries;
use super::prelude::*;

const DATAGRAMS: Abilities = Abilities::DATAGRAMS;

pub(super) const CASES: &[Case] = &[
    pair!(connecting_gives_both_sides_a_peer_and_the_private_data, EXT_3).needs(DATAGRAMS),
    pair!(one_endpoint_serves_many_peers, EXT_3, EXT_4).needs(DATAGRAMS),
    pair!(a_failed_connect_leaves_the_endpoint_usable, EXT_3, EP_19).needs(DATAGRAMS),
    pair!(datagrams_up_to_the_mtu_land_behind_a_header, EXT_4, FAIL_7).needs(DATAGRAMS),
    pair!(a_datagram_needs_no_receive, EXT_4).needs(DATAGRAMS),
    pair!(another_endpoint_can_send_and_be_freed_at_once, ABI_20).needs(DATAGRAMS),
];

fn datagram_link(rig: &Rig) -> Outcome<Link> {
    rig.link_with(|config| config.shape.datagram = true)
}

#[track_caller]
fn peer_in(event: ConnEvent) -> Outcome<DatagramPeer> {
    let Some(link) = event.datagram else { fail!("the established event names no peer") };
    Ok(link.peer)
}

fn resolve(rig: &Rig) -> Outcome<(Link, DatagramPeer)> {
    let link = datagram_link(rig)?;
    let peer = peer_in(rig.join(&link)?)?;
    Ok((link, peer))
}

#[track_caller]
fn send(rig: &Rig, link: &Link, peer: DatagramPeer, seed: u64, len: usize) -> Outcome {
    link.post(Work::SendTo(peer), rig.message(seed, len)?, seed, PostFlags::empty())?;
    check_matches!(link.sent(seed)?, Completion { op: Op::DatagramSend, len: sent, .. } if sent == len);
    Ok(())
}

#[track_caller]
fn arrives(link: &Link, seed: u64, len: usize) -> Outcome {
    let done = link.received(seed)?;
    check_eq!((done.op, done.len), (Op::DatagramReceive, DATAGRAM_HEADER_LEN + len));
    same_bytes(&done.buffers[0][DATAGRAM_HEADER_LEN..], &pattern(seed, len))
}

/// Sends one datagram each way. Both sides call it.
#[track_caller]
fn exchange(rig: &Rig, link: &Link, peer: DatagramPeer, seed: u64, len: usize) -> Outcome {
    link.post_recv(rig.buffer(DATAGRAM_HEADER_LEN + len)?, seed)?;
    rig.meet()?;
    send(rig, link, peer, seed, len)?;
    arrives(link, seed, len)
}

fn connecting_gives_both_sides_a_peer_and_the_private_data(rig: &Rig) -> Outcome {
    let link = datagram_link(rig)?;
    if rig.is_active() {
        link.dial(rig.hear_place()?, b"question")?;
    } else {
        let request = rig.open_psp()?.request()?;
        check!(request.is_datagram());
        check_matches!(request.accept(&*rig.link()?, &[]), Err(Error::Invalid { .. }));
        request.accept(&link, b"answer")?;
    }
    let event = link.changes(Established)?;
    carries(&event.private_data, if rig.is_active() { b"answer" } else { b"question" })?;
    check_matches!(&event.datagram, Some(found) if found.passive != rig.is_active() && found.peer.route != 0);
    link.disconnect(Close::Abrupt)?;
    exchange(rig, &link, peer_in(event)?, 0, 64)?;
    stays_empty(&link.events)
}

fn one_endpoint_serves_many_peers(rig: &Rig) -> Outcome {
    // First the passive side has the one endpoint, then the active side.
    for hub_is_active in [false, true] {
        let (hub, mut peers) = (datagram_link(rig)?, Vec::new());
        for _ in 0..3 {
            let link = if rig.is_active() == hub_is_active { hub.clone() } else { datagram_link(rig)? };
            peers.push((peer_in(rig.join(&link)?)?, link));
        }
        peers.iter().zip(0..).try_for_each(|((peer, link), seed)| exchange(rig, link, *peer, seed, 100))?;
    }
    Ok(())
}

fn a_failed_connect_leaves_the_endpoint_usable(rig: &Rig) -> Outcome {
    let (link, peer) = resolve(rig)?;
    if rig.is_active() {
        let place = rig.hear_place()?;
        link.dial(place, &[])?;
        carries(&link.changes(PeerRejected)?.private_data, b"no")?;
        link.dial(place, &[])?;
        link.changes(NonPeerRejected)?;
    } else {
        let psp = rig.open_psp()?;
        psp.request()?.reject(b"no")?;
        drop(psp.request()?);
    }
    exchange(rig, &link, peer, 0, 64)
}

fn datagrams_up_to_the_mtu_land_behind_a_header(rig: &Rig) -> Outcome {
    let ((link, peer), mtu) = (resolve(rig)?, rig.limits().mtu as usize);
    let post =
        |work, len| -> Outcome<_> { Ok(link.post(work, rig.buffer(len)?, 0, PostFlags::empty()).map_err(Error::from)) };
    check_matches!(post(Work::SendTo(peer), mtu + 1)?, Err(Error::TooLarge { limit, .. }) if limit == mtu as u64);
    check_matches!(post(Work::Send, 8)?, Err(Error::Invalid { .. }));
    // Only a provider that keeps every route for good can tell an unknown peer from one that has gone.
    if post(Work::SendTo(DatagramPeer { route: !peer.route, ..peer }), 8)?.is_ok() {
        succeeds(&link.requests, 0)?;
    }
    [0, 1, 65, mtu - 1, mtu].into_iter().zip(0..).try_for_each(|(len, seed)| exchange(rig, &link, peer, seed, len))
}

fn a_datagram_needs_no_receive(rig: &Rig) -> Outcome {
    let (link, peer) = resolve(rig)?;
    // More than any ring that a provider might hold them in, so that holding them shows as a send that never ends.
    (0..100).try_for_each(|_| send(rig, &link, peer, 0, rig.limits().mtu as usize))?;
    link.post_recv(rig.buffer(DATAGRAM_HEADER_LEN + rig.limits().mtu as usize)?, 0)?;
    rig.meet()?;
    send(rig, &link, peer, 0, rig.limits().mtu as usize)?;
    arrives(&link, 0, rig.limits().mtu as usize)
}

fn another_endpoint_can_send_and_be_freed_at_once(rig: &Rig) -> Outcome {
    let (link, peer) = resolve(rig)?;
    if rig.is_active() {
        let other = datagram_link(rig)?;
        rig.meet()?;
        for seed in 0..4 {
            other.post(Work::SendTo(peer), rig.message(seed, 200)?, seed, PostFlags::SUPPRESS)?;
        }
        return Ok(other.free()?);
    }
    (0..4).try_for_each(|seed| -> Outcome { Ok(link.post_recv(rig.buffer(400)?, seed)?) })?;
    rig.meet()?;
    (0..4).try_for_each(|seed| arrives(&link, seed, 200))
}
