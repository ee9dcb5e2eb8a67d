//! What holds what, and how objects end.

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    solo!(a_zone_in_use_is_not_freed, OBJ_1),
    solo!(a_queue_in_use_is_not_freed, OBJ_2),
    solo!(a_notifier_in_use_is_not_freed, OBJ_3),
    solo!(a_graceful_close_waits_for_every_object, OBJ_8),
    pair!(an_abrupt_close_ends_connections_and_objects, OBJ_9),
    solo!(an_abrupt_close_wakes_every_waiter, OBJ_9),
    solo!(adapters_share_an_async_queue, OBJ_10),
    solo!(objects_of_another_adapter_are_refused, EP_28),
];

fn a_zone_in_use_is_not_freed(rig: &Rig) -> Outcome {
    let zone = rig.adapter.create_zone()?;
    let in_use = |user: &dyn std::fmt::Debug| {
        check!(matches!(zone.free(), Err(Error::InUse(ObjectKind::Zone))), "a zone was freed under {user:?}");
        Ok(())
    };
    in_use(&rig.adapter.create_endpoint(&EndpointConfig::new(&zone, &rig.queue(8)?))?)?;
    in_use(&zone.buffer(1)?)?;
    in_use(&zone.expose(8, EVERY_RIGHT)?)?;
    if rig.can(Abilities::WINDOWS) {
        in_use(&zone.create_window()?)?;
    }
    if rig.can(Abilities::SHARED_RECEIVES) {
        in_use(&zone.create_shared_recv_queue(4, 1)?)?;
    }
    zone.free()?;
    check_matches!(zone.buffer(1), Err(Error::Freed(ObjectKind::Zone)));
    Ok(())
}

fn a_queue_in_use_is_not_freed(rig: &Rig) -> Outcome {
    let queue = rig.queue(8)?;
    queue.post(1)?;
    let endpoint = rig.adapter.create_endpoint(&EndpointConfig::new(&rig.zone, &queue))?;
    check_matches!(queue.free(), Err(Error::InUse(ObjectKind::EventQueue)));
    endpoint.free()?;
    let listener = listen_by(|qualifier| rig.adapter.listen(qualifier, &queue))?;
    check_matches!(queue.free(), Err(Error::InUse(ObjectKind::EventQueue)));
    listener.free()?;
    queue.free()?;
    check_matches!(queue.try_next(), Err(Error::Freed(ObjectKind::EventQueue)));
    check_matches!(rig.adapter.async_queue()?.free(), Err(Error::InUse(ObjectKind::EventQueue)));
    Ok(())
}

fn a_notifier_in_use_is_not_freed(rig: &Rig) -> Outcome {
    let queue = rig.queue(8)?;
    let notifier = rig.notifier_on(&queue)?;
    check_matches!(notifier.free(), Err(Error::InUse(ObjectKind::Notifier)));
    queue.set_notifier(None)?;
    notifier.free()?;
    check_matches!(queue.set_notifier(Some(&notifier)), Err(Error::Freed(ObjectKind::Notifier)));
    Ok(())
}

fn a_graceful_close_waits_for_every_object(rig: &Rig) -> Outcome {
    let adapter = rig.open_adapter(|_| {})?;
    let in_use = |user: &dyn std::fmt::Debug| {
        check!(matches!(adapter.close(Close::Graceful), Err(Error::InUse(_))), "an adapter closed under {user:?}");
        Ok(())
    };
    in_use(&adapter.create_zone()?)?;
    in_use(&adapter.create_queue(1)?)?;
    in_use(&adapter.create_notifier()?)?;
    in_use(&adapter.create_endpoint(&EndpointConfig::default())?)?;
    adapter.close(Close::Graceful)?;
    check_matches!(adapter.close(Close::Abrupt), Err(Error::Freed(ObjectKind::Adapter)));
    check_matches!(adapter.create_zone(), Err(Error::Freed(ObjectKind::Adapter)));
    Ok(())
}

fn an_abrupt_close_ends_connections_and_objects(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    rig.post_receives(&link, 0..4)?;
    rig.meet()?;
    if !rig.is_active() {
        link.changes(Disconnected)?;
        check_eq!(settled(&link.receives, 0..4)?.len(), 0);
        return Ok(());
    }
    let (psp, buffer, notifier) = (rig.psp(1)?, rig.message(5, 100)?, rig.notifier_on(&link.receives)?);
    rig.adapter.close(Close::Abrupt)?;
    for freed in [link.free(), psp.listener.free(), psp.queue.free(), notifier.free(), rig.zone.free()] {
        check_matches!(freed, Err(Error::Freed(_)));
    }
    same_bytes(&buffer, &pattern(5, 100))?;
    check_matches!(link.post_send(buffer, 0), Err(Refused { why: Error::Freed(_), buffers, .. }) if buffers.len() == 1);
    Ok(())
}

fn an_abrupt_close_wakes_every_waiter(rig: &Rig) -> Outcome {
    let (link, notifier, errors) = (rig.link()?, rig.adapter.create_notifier()?, rig.adapter.async_queue()?);
    let wait_on_all = |timeout| {
        std::thread::scope(|scope| {
            let queues = [&link.receives, &link.events, &errors].map(|queue| scope.spawn(move || queue.wait(timeout)));
            (notifier.wait(timeout), queues.map(joined))
        })
    };
    let (on_notifier, on_queues) = woken(wait_on_all, || Ok(rig.adapter.close(Close::Abrupt)?))?;
    check_matches!(on_notifier, Err(Error::Freed(_)));
    check_matches!(on_queues, [Err(Error::Freed(_)), Err(Error::Freed(_)), Err(Error::Freed(_))]);
    Ok(())
}

fn adapters_share_an_async_queue(rig: &Rig) -> Outcome {
    let errors = rig.adapter.async_queue()?;
    let second = rig.open_adapter(|options| options.async_queue = Some(errors.clone()))?;
    for adapter in [&second, &rig.adapter] {
        let queue = adapter.create_queue(1)?;
        queue.post(0)?;
        check_matches!(queue.post(1), Err(Error::EventQueueFull { .. }));
        check_eq!(async_error(&errors, AsyncKind::Overflow)?.adapter.id, adapter.id());
        // The queue must outlast the adapter that only shares it.
        adapter.close(Close::Abrupt)?;
    }
    Ok(())
}

fn objects_of_another_adapter_are_refused(rig: &Rig) -> Outcome {
    let other = rig.beside(rig.open_adapter(|_| {})?)?;
    let (ours, theirs) = (rig.queue(8)?, other.queue(8)?);
    for config in [EndpointConfig::new(&other.zone, &ours), EndpointConfig::new(&rig.zone, &theirs)] {
        check_matches!(rig.adapter.create_endpoint(&config), Err(Error::Foreign(_)));
    }
    check_matches!(rig.adapter.listen(None, &theirs), Err(Error::Foreign(_)));
    check_matches!(ours.set_notifier(Some(&other.adapter.create_notifier()?)), Err(Error::Foreign(_)));
    Ok(())
}
