//! The choice of GID, LID and MTU.

use std::net::Ipv6Addr;

use udapl_cm_protocol::path::{GidEntry, Link, Mtu, PathError, Port};
use udapl_cm_protocol::wire::{Address, Offer};

use crate::fixtures::offer;

fn gid(text: &str) -> Ipv6Addr {
    text.parse().unwrap()
}

fn mtu(code: u8) -> Mtu {
    Mtu::from_code(code).unwrap()
}

fn table(entries: &[(&str, bool)]) -> Vec<GidEntry> {
    let entry = |(&(text, roce_v2), index)| GidEntry { index, gid: gid(text), roce_v2, on_interface: true };
    entries.iter().zip(0..).map(entry).collect()
}

/// A card that lists each address as RoCE v1 and then as v2.
fn card() -> Vec<GidEntry> {
    let addresses = ["fe80::1", "2001:db8::1", "::ffff:192.0.2.1"];
    table(&addresses.map(|address| [(address, false), (address, true)]).concat())
}

fn ethernet(gids: Vec<GidEntry>, only: Option<u8>) -> Port {
    Port::new(Link::Ethernet, gids, only, mtu(3), None).unwrap()
}

fn infiniband(global: bool) -> Port {
    let gids = table(&[("fe80::1", false), ("fec0::1", false)]);
    Port::new(Link::InfiniBand { lid: 7, global }, gids, None, mtu(5), None).unwrap()
}

fn request(first: &str, preferred: Option<&str>) -> Offer {
    Offer { address: peer(0, first), preferred_gid: preferred.map(gid), ..offer(1, b"") }
}

fn peer(lid: u16, text: &str) -> Address {
    Address { lid, gid: gid(text), qpn: 9 }
}

#[test]
fn routable_roce_v2_is_preferred() {
    assert_eq!(ethernet(card(), None).best().index, 5);
    assert_eq!(ethernet(card()[..4].to_vec(), None).best().index, 3);
    assert_eq!(ethernet(card()[..2].to_vec(), None).best().index, 1);
}

#[test]
fn a_request_offers_gid_0_for_the_original_and_a_better_one_for_us() {
    let indices = |(first, preferred): (GidEntry, Option<GidEntry>)| (first.index, preferred.unwrap().index);
    assert_eq!(indices(ethernet(card(), None).to_offer()), (0, 5));

    let mut without_link_local = card();
    without_link_local[..2].iter_mut().for_each(|entry| entry.on_interface = false);
    assert_eq!(indices(ethernet(without_link_local, None).to_offer()), (5, 5));
    assert_eq!(indices(ethernet(card(), Some(2)).to_offer()), (2, 2));
}

#[test]
fn a_reply_uses_the_family_of_the_request() {
    let answer = |port: &Port, first, preferred| {
        port.to_answer(&request(first, preferred)).map(|(local, taken)| (local.index, taken.is_some()))
    };
    let port = ethernet(card(), None);
    assert_eq!(answer(&port, "fe80::2", None), Ok((0, false)), "the original can talk only to GID 0");
    assert_eq!(answer(&port, "fe80::2", Some("::ffff:192.0.2.2")), Ok((5, true)));
    assert_eq!(answer(&port, "fe80::2", Some("2001:db8::2")), Ok((3, true)));
    assert_eq!(answer(&port, "fe80::2", Some("fe80::2")), Ok((1, true)));

    let no_ipv4 = ethernet(card()[..4].to_vec(), None);
    assert_eq!(answer(&no_ipv4, "fe80::2", Some("::ffff:192.0.2.2")), Ok((0, false)));
    assert_eq!(answer(&ethernet(card(), Some(5)), "fe80::2", None), Err(PathError::NoCommonFamily(gid("fe80::2"))));
}

#[test]
fn a_missing_gid_is_named() {
    let open = |gids, only| Port::new(Link::Ethernet, gids, only, mtu(3), None).unwrap_err();
    assert_eq!(open(card(), Some(6)), PathError::NoSuchIndex(6));
    assert_eq!(open(table(&[("::", true)]), None), PathError::NoGid);
    assert_eq!(ethernet(card(), None).known_as(gid("fe80::9")), Err(PathError::NotOurs(gid("fe80::9"))));
}

#[test]
fn ethernet_needs_one_host_of_our_family() {
    let port = ethernet(card(), None);
    let check = |text| port.check_path(port.best(), peer(0, text));
    assert_eq!(check("::ffff:192.0.2.2"), Ok(()));
    assert_eq!(check("fe80::2"), Err(PathError::NoCommonFamily(gid("fe80::2"))));
    for text in ["::", "ff02::1", "::ffff:224.0.0.1", "::ffff:0.0.0.0"] {
        assert_eq!(check(text), Err(PathError::BadGid(gid(text))));
    }
    assert!(!port.same_place(peer(0, "fe80::2"), peer(0, "fe80::3")));
}

#[test]
fn infiniband_goes_by_lid_and_gid_0() {
    let port = infiniband(false);
    assert_eq!(port.address(port.best(), 9), peer(7, "fe80::1"));
    assert_eq!(port.to_offer(), (port.best(), None));
    assert_eq!(port.towards(gid("::")), Ok(port.best()));
    assert_eq!(port.check_path(port.best(), peer(8, "::")), Ok(()));
    for lid in [0, 0xc000] {
        assert_eq!(port.check_path(port.best(), peer(lid, "fe80::2")), Err(PathError::BadLid(lid)));
    }
    assert!(port.same_place(peer(8, "::"), peer(8, "fe80::2")));
    assert!(!port.same_place(peer(8, "fe80::2"), peer(9, "fe80::2")));

    let routed = infiniband(true);
    assert_eq!(routed.check_path(routed.best(), peer(8, "::")), Err(PathError::BadGid(gid("::"))));
}

#[test]
fn the_path_mtu_never_exceeds_the_active_one() {
    let path = |active, wanted: Option<u8>, theirs: Option<u8>| {
        let port = Port::new(Link::Ethernet, card(), None, mtu(active), wanted.map(mtu)).unwrap();
        port.path_mtu(theirs.map(mtu)).code()
    };
    assert_eq!(path(3, None, Some(5)), 3);
    assert_eq!(path(3, Some(5), Some(5)), 3);
    assert_eq!(path(5, None, Some(2)), 2);
    assert_eq!(path(5, None, None), 4, "a peer that states none means 2048");
    assert_eq!(path(3, None, None), 3);
    assert_eq!(path(5, Some(5), None), 5);
}

#[test]
fn a_port_with_only_roce_v1_brings_its_peer_down_to_it() {
    let only = |roce_v2| ethernet(card().into_iter().filter(|entry| entry.roce_v2 == roce_v2).collect(), None);
    let (old, both, new) = (only(false), ethernet(card(), None), only(true));
    // The index that each side ends up with.
    let handshake = |requester: &Port, listener: &Port| {
        let asked = requester.state_version(requester.best(), request("fe80::2", Some("::ffff:192.0.2.2")));
        let answering = listener.match_version(listener.to_answer(&asked)?.0, &asked)?;
        let reply = listener.state_version(answering, request("::ffff:192.0.2.1", Some("::ffff:192.0.2.1")));
        Ok((requester.match_version(requester.best(), &reply)?.index, answering.index))
    };
    assert_eq!(handshake(&both, &both), Ok((5, 5)));
    for (requester, listener) in [(&old, &old), (&old, &both), (&both, &old)] {
        assert_eq!(handshake(requester, listener), Ok((4, 4)));
    }
    for (requester, listener) in [(&old, &new), (&new, &old)] {
        assert_eq!(handshake(requester, listener), Err(PathError::NoRoceV1(gid("::ffff:192.0.2.1"))));
    }
}
