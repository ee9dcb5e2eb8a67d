//! Where an adapter listens, and what it reaches.

use std::net::{TcpListener, TcpStream};

use dat_core::{ConnChange, Error, OpenError};

use crate::rig::{Rig, TIME_LIMIT, open};

#[test]
fn both_families_carry_messages_and_name_the_requester() {
    for (server, client) in [("127.0.0.2", "127.0.0.3"), ("::1", "::1"), ("", "")] {
        let (server, client) = (Rig::on(server, TIME_LIMIT), Rig::on(client, TIME_LIMIT));
        let _active = client.dial(&server);
        assert_eq!(server.request().peer().0, client.adapter.address());
        server.check_carries(&server.connect(&server));
    }
}

#[test]
fn a_listener_is_on_its_adapters_address_alone() {
    for (own, other) in [("", "127.0.0.77"), ("127.0.0.78", "127.0.0.79"), ("::1", "127.0.0.77")] {
        let rig = Rig::on(own, TIME_LIMIT);
        assert!(TcpStream::connect((other, rig.listener.qualifier() as u16)).is_err(), "`{own}` listens on {other}");
    }
}

#[test]
fn qualifiers_that_share_a_port_are_told_apart() {
    // An address of its own keeps other programs' ports out of the way.
    let rig = Rig::on("127.0.0.80", TIME_LIMIT);
    let listener = (0..64).find_map(|low| rig.adapter.listen(u64::MAX - low, &rig.requests).ok()).unwrap();
    let (qualifier, alias) = (listener.qualifier(), listener.qualifier() - 16384);
    assert!(matches!(rig.adapter.listen(alias, &rig.requests), Err(Error::QualifierInUse(named)) if named == alias));

    let (wrong, right) = (rig.side(), rig.side());
    wrong.endpoint.connect(rig.adapter.address(), alias, &[], Some(TIME_LIMIT)).unwrap();
    assert_eq!(wrong.change().change, ConnChange::NonPeerRejected);
    right.endpoint.connect(rig.adapter.address(), qualifier, &[], Some(TIME_LIMIT)).unwrap();
    assert_eq!(rig.request().qualifier(), qualifier);
}

#[test]
fn another_programs_port_is_in_use() {
    let (rig, other) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = u64::from(other.local_addr().unwrap().port());
    assert!(matches!(rig.adapter.listen(port, &rig.requests), Err(Error::QualifierInUse(_))));
}

#[test]
#[cfg_attr(windows, ignore = "there, sharing a port would let a second listener take it")]
fn a_connections_own_port_can_be_listened_on() {
    let rig = Rig::on("127.0.0.81", TIME_LIMIT);
    let _active = rig.dial(&rig);
    rig.adapter.listen(rig.request().peer().1, &rig.requests).unwrap();
}

#[test]
fn bad_names_and_addresses_are_refused() {
    for name in ["nosuch0", "203.0.113.77"] {
        assert!(matches!(open(name, TIME_LIMIT), Err(OpenError::NoSuchInterface { .. })), "{name}");
    }
    assert!(matches!(open("lo fast", TIME_LIMIT), Err(OpenError::BadParameters { .. })));
    let refused = Rig::new().side().endpoint.connect("fe80::1/0/17".parse().unwrap(), 2000, &[], None);
    assert!(matches!(refused, Err(Error::InvalidAddress(_))));
}

#[cfg(target_os = "linux")]
#[test]
fn an_interface_stands_for_its_address() {
    assert_eq!(open("lo 0", TIME_LIMIT).unwrap().address(), dat_core::Address::LOOPBACK);
}
