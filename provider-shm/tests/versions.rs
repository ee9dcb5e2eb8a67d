//! Peers whose shared segment has another version, played by a bare socket.
#![cfg(target_os = "linux")]

use std::time::Duration;

use dat_core::{Adapter, AdapterOptions, ConnChange, EndpointConfig, Event};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

const REQUEST: u8 = 1;
const ACCEPT: u8 = 2;

fn open() -> Adapter {
    Adapter::from_provider("shm", &AdapterOptions::default(), |host| udapl_provider_shm::open("", host)).unwrap()
}

fn socket() -> std::os::fd::OwnedFd {
    net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

/// The name that the kernel lists for a listener.
fn name_of(qualifier: u64) -> SocketAddrUnix {
    let (sockets, ending) = (std::fs::read_to_string("/proc/net/unix").unwrap(), format!("/{qualifier}"));
    let mut names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    let name = names.find(|name| name.starts_with("udapl-shm/") && name.ends_with(&ending)).unwrap();
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

fn handshake_of_version_2(verb: u8, qualifier: u64) -> Vec<u8> {
    [&b"uDAT\x01"[..], &[verb, 0, 2], &qualifier.to_le_bytes(), &[0; 16]].concat()
}

#[test]
fn an_older_requester_finds_this_version_where_it_looks_for_one() {
    let adapter = open();
    let queue = adapter.create_queue(4).unwrap();
    let (listener, old, mut answer) = (adapter.listen(None, &queue).unwrap(), socket(), [0; 32]);
    net::connect(&old, &name_of(listener.qualifier())).unwrap();
    net::send(&old, &handshake_of_version_2(REQUEST, listener.qualifier()), SendFlags::empty()).unwrap();
    net::recv(&old, &mut answer, RecvFlags::empty()).unwrap();
    assert_eq!(answer[..8], *b"uDAT\x01\x01\x00\x04");
    assert!(queue.try_next().unwrap().is_none());
}

#[test]
fn an_older_listener_ends_the_connect_with_both_versions() {
    let adapter = open();
    let (zone, queue, old) = (adapter.create_zone().unwrap(), adapter.create_queue(4).unwrap(), socket());
    let qualifier = u64::from(std::process::id()) << 32;
    let name = adapter.listen(qualifier, &queue).map(|_listener| name_of(qualifier)).unwrap();
    net::bind(&old, &name).and_then(|()| net::listen(&old, 1)).unwrap();

    let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue)).unwrap();
    endpoint.connect(adapter.address(), qualifier, &[], None).unwrap();
    let accepted = net::accept(&old).unwrap();
    net::send(&accepted, &handshake_of_version_2(ACCEPT, 0), SendFlags::empty()).unwrap();
    let Event::Connection(event) = queue.wait(Some(Duration::from_secs(30))).unwrap() else { panic!("no answer") };
    assert_ne!(event.change, ConnChange::Established);
    assert!(event.cause.contains("version 2 of the shm protocol, and this side 4"), "{}", event.cause);
}
