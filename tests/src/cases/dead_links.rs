//! The adapter's own link going down, and its device being removed.

use super::prelude::*;
use crate::outcome::Stop;
use crate::rig::network::{Networked, run, start};

pub(super) const CASES: &[Case] =
    &[solo!(the_link_goes_down, FAIL_9, EP_23), solo!(the_device_is_removed, FAIL_9, EP_23)];

fn soft_roce_device() -> Option<String> {
    std::env::var("UDAPL_KIT_SOFT_ROCE").ok()
}

/// Checks all that a consumer sees of `fault`, up to closing the adapter.
fn survives(rig: &Rig, fault: impl FnOnce() -> Outcome) -> Outcome {
    let (links, bystander) = (rig.loopback()?, rig.queue(1)?);
    let notifier = rig.notifier_on(&links[0].events)?;
    rig.exchange_between(&links)?;
    links.iter().try_for_each(|link| rig.post_receives(link, 0..2))?;

    let woke = woken(|timeout| bystander.wait(timeout), || await_waiter(&bystander).and_then(|()| fault()))?;
    check_matches!(woke, Err(Error::AdapterFailed(_)));
    check_matches!(notifier.wait(Some(time_limit())), Ok(Some(_)) | Err(Error::AdapterFailed(_)));
    let errors = rig.adapter.async_queue()?;
    let is_about_the_adapter =
        |event| matches!(event, Event::Async(error) if error.kind == AsyncKind::AdapterCatastrophic);
    eventually("an async error", || Ok(errors.try_next()?.is_some_and(is_about_the_adapter)))?;
    for link in &links {
        // The end that hears second may hear it from the first.
        check_matches!(
            poll_for("a connection event", || Ok(link.events.try_next()?))?,
            Event::Connection(ConnEvent { change: Broken | Disconnected, .. })
        );
        check_eq!(settled(&link.receives, 0..2)?.len(), 0);
    }
    Ok(rig.adapter.close(Close::Abrupt)?)
}

/// The kernel deletes a device only when every adapter on it has closed.
fn close_both(rig: &Rig, network: &Networked) {
    for adapter in [&rig.adapter, &network.rig.adapter] {
        // It fails only if the case got as far as closing it.
        let _ = adapter.close(Close::Abrupt);
    }
}

/// Checks that the same process can go on once the fault is mended.
fn works_again(rig: &Rig) -> Outcome {
    let again = rig.beside(poll_for("the adapter to open again", || Ok(rig.open_adapter(|_| {}).ok()))?)?;
    again.exchange_between(&again.loopback()?)
}

fn add_device(device: &str, interface: &str) -> Outcome {
    run(&format!("rdma link add {device} type rxe netdev {interface}"))
}

fn the_link_goes_down(rig: &Rig) -> Outcome {
    let network = rig.on_interface()?;
    let interface = &network.interface;
    let outcome = survives(&network.rig, || run(&format!("ip link set {interface} down")));
    if network.disposable {
        return outcome;
    }
    close_both(rig, &network);
    run(&format!("ip link set {interface} up"))?;
    if let Some(device) = soft_roce_device() {
        // On Soft-RoCE, the kernel's connection manager does not recover from a link that went down under it.
        run(&format!("rdma link delete {device}"))?;
        add_device(&device, interface)?;
    }
    outcome.and_then(|()| works_again(rig))
}

fn the_device_is_removed(rig: &Rig) -> Outcome {
    let device = soft_roce_device().filter(|_| rig.subject.open_at.is_none());
    let device = device.ok_or_else(|| Stop::skipped("UDAPL_KIT_SOFT_ROCE names no device that the kit may delete"))?;
    let (network, mut deleting) = (rig.on_interface()?, None);
    let outcome =
        survives(&network.rig, || start(&format!("rdma link delete {device}")).map(|child| deleting = Some(child)));
    close_both(rig, &network);
    if let Some(mut child) = deleting {
        check!(poll_for("the device to be let go", || Ok(child.try_wait()?))?.success(), "{device} was not deleted");
        add_device(&device, &network.interface)?;
    }
    outcome.and_then(|()| works_again(rig))
}
