//! Real faults of the link, the peer's host and the device.

use std::process::Command;
use std::time::{Duration, Instant};

use dat_core::*;

use crate::rig::{Outcome, Pair, Side, TIME_LIMIT, in_child, open, open_with, shell};

const PEER: &str = "192.0.2.2";
const QUALIFIER: u64 = 7000;
const DEAD_PEER_TIME: Duration = Duration::from_secs(6);
const DISMISSAL: &[u8] = b"that is all";

fn adapter_with(dead_peer_time: Duration) -> Outcome<Adapter> {
    let mut options = AdapterOptions::default();
    options.dead_peer_time = dead_peer_time;
    Ok(open_with("eth0", &options)?)
}

/// Accepts connections until it is dismissed. Like the original uDAPL, it does nothing to help find a silent link.
pub fn be_the_peer() -> Outcome {
    let adapter = adapter_with(Duration::from_secs(86_400))?;
    let (zone, queue) = (adapter.create_zone()?, adapter.create_queue(64)?);
    let _listener = adapter.listen(QUALIFIER, &queue)?;
    let mut endpoints = Vec::new();
    loop {
        let Event::Request(request) = queue.wait(None)? else { continue };
        if request.private_data().starts_with(DISMISSAL) {
            return Ok(request.reject(&[])?);
        }
        let endpoint = adapter.create_endpoint(&EndpointConfig::new(&zone, &queue))?;
        endpoint.post_recv(zone.buffer(8)?, 0)?;
        request.accept(&endpoint, &[])?;
        endpoints.push(endpoint);
    }
}

pub fn dismiss_the_peer() -> Outcome {
    let side = Side::new(&open("eth0")?)?;
    side.endpoint.connect(PEER.parse()?, QUALIFIER, DISMISSAL, TIME_LIMIT)?;
    assert_eq!(side.next_change()?, ConnChange::PeerRejected);
    Ok(())
}

pub fn an_address_that_nobody_has_is_unreachable() -> Outcome {
    in_child(|| {
        // SAFETY: a forked child has one thread.
        unsafe { std::env::set_var("DAPL_CM_ARP_RETRY_COUNT", "1") };
        // SAFETY: as above.
        unsafe { std::env::set_var("DAPL_CM_ARP_TIMEOUT_MS", "200") };
        let side = Side::new(&open("eth0")?)?;
        side.endpoint.connect("192.0.2.99".parse()?, QUALIFIER, &[], None)?;
        assert_eq!(side.next_change()?, ConnChange::Unreachable);
        Ok(())
    })
}

pub fn a_slow_receiver_is_not_a_dead_one() -> Outcome {
    let Pair { client, server } = Pair::connect(&adapter_with(DEAD_PEER_TIME)?)?;
    client.endpoint.post_send(client.zone.buffer(8)?, 0)?;
    assert!(matches!(client.queue.wait(Some(DEAD_PEER_TIME)), Err(Error::TimedOut)));
    assert!(server.queue.try_next()?.is_none(), "a probe made an event");
    server.endpoint.post_recv(server.zone.buffer(8)?, 0)?;
    Ok(client.next_completion()?.result.and(server.next_completion()?.result)?)
}

pub fn a_silent_peer_breaks_every_kind_of_connection() -> Outcome {
    let adapter = adapter_with(DEAD_PEER_TIME)?;
    let unread = adapter.create_queue(1)?;
    let sides = [
        Side::new(&adapter)?,
        Side::new(&adapter)?,
        Side::configured(&adapter, |config| (config.request_queue, config.shape.max_requests) = (None, 0))?,
        Side::configured(&adapter, |config| config.request_queue = Some(unread.clone()))?,
    ];
    let [_idle, sending, _receive_only, neglected] = &sides;
    for side in &sides {
        side.endpoint.connect(PEER.parse()?, QUALIFIER, &[], TIME_LIMIT)?;
        assert_eq!(side.next_change()?, ConnChange::Established);
    }
    // Its completion fills the queue, which nobody reads. Then several probes are answered.
    neglected.endpoint.post_send(neglected.zone.buffer(8)?, 0)?;
    std::thread::sleep(DEAD_PEER_TIME / 2);
    assert!(sides.iter().all(|side| side.endpoint.state() == EpState::Connected));

    shell("tc qdisc add dev eth0 root netem loss 100%")?;
    let silent_since = Instant::now();
    sending.endpoint.post_send(sending.zone.buffer(1 << 16)?, 0)?;
    let ends = sending.next_completion().and_then(|lost| {
        assert!(matches!(lost.result, Err(DtoStatus::Transport | DtoStatus::Flushed)), "{:?}", lost.result);
        sides.iter().map(Side::next_change).collect::<Outcome<Vec<_>>>()
    });
    let taken = silent_since.elapsed();
    shell("tc qdisc delete dev eth0 root")?;
    assert_eq!(ends?, [ConnChange::Broken; 4]);
    assert!(taken <= DEAD_PEER_TIME, "it took {taken:?}");
    Ok(())
}

/// `fault` may not return until the adapter has closed.
fn survives(fault: &str) -> Outcome {
    let adapter = open("eth0")?;
    let Pair { client, server } = Pair::connect(&adapter)?;
    server.endpoint.post_recv(server.zone.buffer(8)?, 0)?;
    let empty = adapter.create_queue(1)?;
    let waiter = std::thread::spawn(move || empty.wait(TIME_LIMIT));
    std::thread::sleep(Duration::from_millis(300));

    let mut command = Command::new("timeout").args(["-s", "KILL", "60", "sh", "-c", fault]).spawn()?;
    let Event::Async(report) = adapter.async_queue()?.wait(TIME_LIMIT)? else { return Err("no async error".into()) };
    assert_eq!(report.kind, AsyncKind::AdapterCatastrophic);
    let woken = waiter.join().map_err(|_| "the waiter panicked")?;
    assert!(matches!(woken, Err(Error::AdapterFailed(_))), "{woken:?}");
    assert_eq!(server.next_completion()?.result, Err(DtoStatus::Flushed));
    for side in [client, server] {
        assert!(matches!(side.next_change()?, ConnChange::Broken | ConnChange::Disconnected));
    }
    adapter.close(Close::Abrupt)?;
    assert!(command.wait()?.success());
    Ok(())
}

pub fn a_link_that_goes_down_wakes_waiters() -> Outcome {
    survives("ip link set eth0 down")?;
    assert!(matches!(open("eth0"), Err(OpenError::PortDown { .. })));
    // Soft-RoCE fails the kernel's own queue pair for good when a disconnect message finds no route.
    shell("ip link set eth0 up; rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth0")?;
    Pair::connect(&open("eth0")?)?.exchange(100)
}

pub fn a_deleted_device_wakes_waiters_and_is_released() -> Outcome {
    survives("rdma link delete rxe0")?;
    assert!(matches!(open("eth0"), Err(OpenError::NoRdmaDevice { .. })));
    shell("rdma link add rxe0 type rxe netdev eth0")?;
    Pair::connect(&open("eth0")?)?.exchange(100)
}
