//! The named fabrics, whose faults need no clock to be moved.

use std::time::Duration;

use dat_core::{AdapterOptions, ConnChange, DtoStatus, Error};
use udapl_provider_mock::{Fabric, Message, Mishap};

use crate::rig::*;

#[test]
fn a_name_is_one_fabric_and_one_host() {
    let server = Host::new(&Fabric::named("first")).listening();
    let (same, other) = (Host::new(&Fabric::named("first")), Host::new(&Fabric::named("second")));
    assert!(matches!(same.adapter.listen(QUALIFIER, &same.queue), Err(Error::QualifierInUse(QUALIFIER))));
    same.connect(&server);
    assert_carries_data(&same, &server);
    other.dial(&server);
    assert_eq!(other.change(), ConnChange::NonPeerRejected);
}

#[test]
fn lost_messages_are_repeated_and_a_killed_peer_disconnects() {
    let fabric = Fabric::named("lossy");
    for message in [Message::Request, Message::Confirm, Message::Disconnect] {
        fabric.disturb(message, Mishap::Drop);
    }
    let (client, server) = (Host::new(&fabric), Host::new(&fabric).listening());
    client.connect(&server);
    fabric.kill(&server.adapter).unwrap();
    assert_eq!(client.change(), ConnChange::Disconnected);
}

#[test]
fn a_partition_breaks_a_connection() {
    let (fabric, mut options) = (Fabric::named("parted"), AdapterOptions::default());
    options.dead_peer_time = Duration::from_millis(500);
    let (client, server) = (Host::on(&fabric, fabric.open_with(&options).unwrap()), Host::new(&fabric).listening());
    client.connect(&server);
    fabric.partition(&client.adapter, &server.adapter).unwrap();
    client.send(b"lost", 1);
    assert_eq!((client.outcome(), client.change()), ((1, Err(DtoStatus::Transport)), ConnChange::Broken));
}
