//! The datagram queue pair that `verbs` lends to connection managers.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use verbs::{CmQueuePair, Device, Route, Tunables};

use crate::rig::{Outcome, shell};

/// A CM queue pair that takes 100 bytes, one that takes more, and the route from either to the other.
fn cm_queue_pairs() -> Outcome<(CmQueuePair, CmQueuePair, Route)> {
    let device = Device::open("rxe0", 1, Tunables::from_environment(0))?;
    let gid = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
    let own = device.gids().into_iter().find(|entry| entry.gid == gid).ok_or("no IPv4 GID")?;
    let route = Route { gid, lid: 0, source_index: own.index };
    Ok((CmQueuePair::new(&device, 4, 100)?, CmQueuePair::new(&device, 4, 1024)?, route))
}

/// Repeats a message until it arrives, as a connection manager would, and checks that nothing else does.
fn deliver(from: &mut CmQueuePair, to: &mut CmQueuePair, route: Route, message: &[u8]) -> Outcome {
    let (start, mut arrived) = (Instant::now(), false);
    while !arrived && start.elapsed() < Duration::from_secs(20) {
        from.send(&route, to.number(), message)?;
        std::thread::sleep(Duration::from_millis(20));
        to.receive(|letter| {
            assert_eq!((letter.bytes, letter.route, letter.queue_pair), (message, route, from.number()));
            arrived = true;
        });
    }
    if arrived { Ok(()) } else { Err("the message never arrived".into()) }
}

pub fn a_message_too_long_is_dropped_alone() -> Outcome {
    let (mut small, mut large, route) = cm_queue_pairs()?;
    assert!(small.send(&route, large.number(), &[1; 101]).is_err());
    for len in [101, 1024].repeat(5) {
        assert!(large.send(&route, small.number(), &vec![1; len])?);
        deliver(&mut large, &mut small, route, &[2; 100])?;
    }
    Ok(())
}

pub fn a_failed_send_does_not_end_it() -> Outcome {
    let (mut first, mut second, route) = cm_queue_pairs()?;
    deliver(&mut first, &mut second, route, b"hello")?;
    shell("ip link set eth0 down")?;
    let sent = first.send(&route, second.number(), b"hello");
    shell("ip link set eth0 up; sleep 0.5")?;
    sent?;
    deliver(&mut first, &mut second, route, b"hello")?;
    deliver(&mut second, &mut first, route, b"hello")
}
