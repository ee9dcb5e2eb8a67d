//! Dropping everything in any order, and what is left afterwards.

use std::sync::Barrier;

use super::prelude::*;
use crate::os::holdings;

pub(super) const CASES: &[Case] = &[
    solo!(objects_are_dropped_in_any_order_on_any_thread, FAIL_10, EP_32),
    pair!(connections_that_come_and_go_leave_nothing_behind, FAIL_10, EP_18),
];

type Step = Box<dyn FnOnce() + Send>;

fn dropping(value: impl Send + 'static) -> Step {
    Box::new(move || drop(value))
}

/// Makes one of everything, with transfers under way and a request unanswered. Each step drops one handle.
fn one_of_everything(rig: &Rig, adapter: Adapter) -> Outcome<Vec<Step>> {
    let (zone, queue, requests) = (adapter.create_zone()?, adapter.create_queue(64)?, adapter.create_queue(4)?);
    let (notifier, pool, exposed) =
        (adapter.create_notifier()?, zone.pool(10, 40_000)?, zone.expose(40_000, EVERY_RIGHT)?);
    let shared = rig.can(Abilities::SHARED_RECEIVES).then(|| zone.create_shared_recv_queue(4, 1)).transpose()?;
    let window = rig.can(Abilities::WINDOWS).then(|| zone.create_window()).transpose()?;
    let mut config = EndpointConfig::new(&zone, &queue);
    let (near, waiting) = (adapter.create_endpoint(&config)?, adapter.create_endpoint(&config)?);
    config.shared_recv.clone_from(&shared);
    let far = adapter.create_endpoint(&config)?;

    let listener = listen_by(|qualifier| adapter.listen(qualifier, &requests))?;
    near.connect(adapter.address(), listener.qualifier(), &[], None)?;
    request(&requests)?.accept(&far, &[])?;
    (0..2).try_for_each(|_| changes(&queue, Established).map(drop))?;
    waiting.connect(adapter.address(), listener.qualifier(), &[], None)?;
    let unanswered = request(&requests)?;
    queue.set_notifier(Some(&notifier))?;

    if let Some(window) = &window {
        far.bind(window, &exposed.binding(0, 8, Access::REMOTE_READ)?, 0, PostFlags::empty())?;
    }
    let works = [Work::Write(exposed.remote()), Work::Read(exposed.remote()), Work::Send, Work::Send, Work::Send];
    let mut buffers = std::iter::from_fn(|| pool.take());
    for buffer in buffers.by_ref().take(2) {
        match &shared {
            Some(shared) => shared.post_recv(buffer, 0),
            None => far.post_recv(buffer, 0),
        }?;
    }
    works
        .into_iter()
        .zip(buffers.by_ref())
        .try_for_each(|(work, buffer)| near.post(work, buffer, 0, PostFlags::empty()))?;

    let mut steps: Vec<_> = buffers.map(dropping).collect();
    steps.extend([near, far, waiting].map(dropping));
    steps.extend([dropping(adapter), dropping(zone), dropping(queue), dropping(requests), dropping(notifier)]);
    steps.extend([dropping(pool), dropping(exposed), dropping(shared), dropping(window), dropping(listener)]);
    steps.push(dropping(unanswered));
    Ok(steps)
}

fn objects_are_dropped_in_any_order_on_any_thread(rig: &Rig) -> Outcome {
    // Whatever a provider keeps for the whole process is made by a first use.
    rig.exchange_between(&rig.loopback()?)?;
    let before = holdings()?;
    for seed in 0..12 {
        log::debug!("the order has seed {seed}");
        let adapter = rig.open_adapter(|_| {})?;
        let closer = (seed % 3 == 2).then(|| adapter.clone());
        let mut steps = one_of_everything(rig, adapter)?;
        steps.extend(closer.map(|adapter| Box::new(move || drop(adapter.close(Close::Abrupt))) as Step));
        fastrand::Rng::with_seed(seed).shuffle(&mut steps);

        let threads = if seed % 2 == 0 { 1 } else { 3 };
        let start = &Barrier::new(threads);
        std::thread::scope(|scope| {
            for left in (1..=threads).rev() {
                let share = steps.split_off(steps.len() - steps.len() / left);
                scope.spawn(move || {
                    start.wait();
                    share.into_iter().for_each(|step| step());
                });
            }
        });
        before.are_regained()?;
    }
    Ok(())
}

fn connections_that_come_and_go_leave_nothing_behind(rig: &Rig) -> Outcome {
    let psp = (!rig.is_active()).then(|| rig.psp(4)).transpose()?;
    let cycle = |round: u64| {
        let link = rig.link()?;
        if let Some(psp) = &psp {
            rig.tell_place(psp.listener.qualifier());
            psp.request()?.accept(&link, &[])?;
        } else {
            link.dial(rig.hear_place()?, &[])?;
        }
        link.changes(Established)?;
        rig.exchange(&link)?;
        rig.meet()?;
        if rig.is_active() == round.is_multiple_of(2) {
            link.changes(Disconnected)?;
        }
        link.free()?;
        [&link.requests, &link.receives, &link.events].into_iter().try_for_each(|queue| queue.free())?;
        rig.meet()
    };
    (0..2).try_for_each(cycle)?;
    let before = holdings()?;
    rig.meet()?;
    (2..14).try_for_each(cycle)?;
    before.are_regained()
}
