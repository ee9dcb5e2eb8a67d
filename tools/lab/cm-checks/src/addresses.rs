//! The choice of GID. On a guest, GID 0 is link-local and GID 1 is IPv4.

use dat_core::{AdapterOptions, Address, ConnChange};

use crate::Outcome;
use crate::side::{self, HOST, Side};

pub fn every_kind_of_gid_carries_data() -> Outcome {
    let pairs = [
        ("openib:rxe0:1", "openib:rxe0:1", true),
        ("openib:rxe0:1:gid=0", "openib:rxe0:1", true),
        ("openib:rxe0:1", "openib:rxe0:1:gid=0", true),
        ("openib:rxe0:1", "openib:rxe0:1:gid=1", true),
        ("ucm:rxe0:1", "ucm:rxe0:1", true),
        ("ucm:rxe0:1:fabric", "ucm:rxe0:1", true),
        ("ucm:rxe0:1", "ucm:rxe0:1:fabric", false),
        ("ucm:rxe0:1", "ucm:rxe0:1:gid=0", false),
    ];
    for (client_name, server_name, by_ip) in pairs {
        let (client, server) = (Side::open(client_name)?, Side::open(server_name)?);
        match server.adapter.address() {
            Address::Ip { ip, .. } => assert!(by_ip && ip == HOST, "{server_name} is at {ip}"),
            address => assert!(!by_ip, "{server_name} is at {address}"),
        }
        let listener = server.listen(None)?;
        client.connect(&server, &listener).map_err(|error| format!("{client_name} to {server_name}: {error}"))?;
    }
    Ok(())
}

pub fn a_gid_that_does_not_exist_is_named() -> Outcome {
    for name in ["openib:rxe0:1:gid=9", "ucm:rxe0:1:gid=9"] {
        let message = side::open(name, &AdapterOptions::default()).err().ok_or("it opened")?.to_string();
        assert!(message.contains("no GID at index 9"), "{message}");
    }
    Ok(())
}

pub fn gids_of_two_families_fail_and_say_why() -> Outcome {
    let (client, server) = (Side::open("openib:rxe0:1:gid=0")?, Side::open("openib:rxe0:1:gid=1")?);
    let listener = server.listen(None)?;
    let _endpoints = [client.dial(&server, listener.qualifier())?, server.accept()?];
    assert!(server.expect(ConnChange::AcceptFailed)?.cause.contains("same IP family"));
    client.expect(ConnChange::NonPeerRejected)?;

    let (client, server) = (Side::open("ucm:rxe0:1:gid=1")?, Side::open("ucm:rxe0:1:gid=0")?);
    let _endpoint = client.dial(&server, 1234)?;
    assert!(client.expect(ConnChange::Unreachable)?.cause.contains("same IP family"));
    Ok(())
}

pub fn ucm_follows_a_qualifier_to_another_adapter() -> Outcome {
    let (client, first, second) = (Side::open("ucm")?, Side::open("ucm")?, Side::open("ucm")?);
    let listener = first.listen(21_000)?;
    let old = client.connect(&first, &listener)?;
    listener.free()?;
    let _new = client.connect(&second, &second.listen(21_000)?)?;
    client.send(&first, &old)
}
