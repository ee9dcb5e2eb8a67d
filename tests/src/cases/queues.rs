//! Event queues: waiting, polling, resizing and overflow.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    solo!(capacity_and_streams_are_checked, EVD_1, EVD_10, FAIL_7),
    solo!(one_queue_takes_every_kind_of_event, EVD_2),
    pair!(a_wait_ends_at_its_threshold, EVD_3, EVD_12),
    solo!(a_timeout_removes_nothing, EVD_4),
    solo!(a_waiter_keeps_other_readers_out, EVD_5),
    pair!(polling_alone_finds_completions, EVD_6),
    solo!(an_unwaitable_queue_wakes_its_waiter, EVD_7),
    solo!(a_software_event_wakes_a_waiter_for_completions, EVD_12),
    pair!(a_sleeping_waiter_wakes_for_every_message, EVD_12, EVD_16),
    pair!(a_resize_keeps_events_and_completions, EVD_9),
    pair!(a_queue_that_gains_endpoints_keeps_its_completions, EVD_9, DTO_3),
    solo!(events_from_many_threads_arrive_once_and_in_order, EVD_11),
    pair!(completions_wait_for_room_in_a_small_queue, EVD_13, FAIL_5),
    solo!(a_disconnect_overflows_no_queue, EVD_13, EVD_15),
    solo!(finished_work_on_both_sides_comes_before_flushed_work, FAIL_4, EVD_15),
    solo!(a_consumer_can_post_again_for_each_flushed_receive, EVD_13),
    solo!(software_events_starve_no_completion, EVD_6, EVD_11),
    solo!(an_overflow_is_reported_with_its_event, EVD_13),
    solo!(an_overflow_of_the_async_queue_is_final, EVD_14),
    pair!(a_task_is_woken_by_each_event, EVD_17),
];

fn capacity_and_streams_are_checked(rig: &Rig) -> Outcome {
    let most = rig.limits().max_events;
    check_matches!(rig.adapter.create_queue(0), Err(Error::Invalid { .. }));
    if let Some(more) = most.checked_add(1) {
        check_matches!(rig.adapter.create_queue(more), Err(Error::TooLarge { limit, .. }) if limit == most.into());
        check_matches!(rig.queue(1)?.resize(more), Err(Error::TooLarge { .. }));
    }
    let queue = rig.adapter.create_queue_for(Streams::COMPLETIONS, 4)?;
    check_matches!(queue.status()?, QueueStatus { capacity: 4.., queued: 0, enabled: true, waitable: true, .. });
    check_matches!(queue.post(1), Err(Error::NeedsQueue(Streams::SOFTWARE)));
    check_matches!(rig.adapter.listen(None, &queue), Err(Error::NeedsQueue(Streams::REQUESTS)));
    Ok(())
}

fn one_queue_takes_every_kind_of_event(rig: &Rig) -> Outcome {
    let queue = rig.queue(16)?;
    let config = EndpointConfig::new(&rig.zone, &queue);
    let (near, far) = (rig.adapter.create_endpoint(&config)?, rig.adapter.create_endpoint(&config)?);
    let listener = listen_by(|qualifier| rig.adapter.listen(qualifier, &queue))?;
    near.connect(rig.adapter.address(), listener.qualifier(), &[], Some(time_limit()))?;
    request(&queue)?.accept(&far, &[])?;
    changes(&queue, Established)?;
    changes(&queue, Established)?;
    queue.post(9)?;
    far.post_recv(rig.buffer(8)?, 1)?;
    near.post_send(rig.buffer(8)?, 1)?;
    check_matches!(next_event(&queue, "a software event")?, Event::Software(9));
    let ends = [succeeds(&queue, 1)?, succeeds(&queue, 1)?].map(|done| (done.endpoint.id, done.op));
    check!(ends.contains(&(near.id(), Op::Send)) && ends.contains(&(far.id(), Op::Receive)), "got {ends:?}");
    Ok(())
}

fn a_wait_ends_at_its_threshold(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        rig.meet()?;
        return (0..3).try_for_each(|cookie| rig.send_all(&link, cookie..cookie + 1).map(|()| pause()));
    }
    check_matches!(link.receives.wait_for(0, None), Err(Error::Invalid { .. }));
    check_matches!(link.receives.wait_for(1000, None), Err(Error::TooLarge { .. }));
    rig.post_receives(&link, 0..3)?;
    let (oldest, left) = woken(|timeout| link.receives.wait_for(3, timeout), || rig.meet())??;
    check_matches!((oldest, left), (Event::Completion(Completion { cookie: 0, .. }), 2));
    link.received_all(1..3)
}

fn a_timeout_removes_nothing(rig: &Rig) -> Outcome {
    let queue = rig.link()?.receives;
    check_matches!(queue.wait(Some(Duration::ZERO)), Err(Error::TimedOut));
    queue.post(1)?;
    let start = Instant::now();
    check_matches!(queue.wait_for(2, Some(MOMENT)), Err(Error::TimedOut));
    check!(start.elapsed() >= MOMENT, "the wait timed out early");
    check_matches!(queue.wait(Some(Duration::ZERO)), Ok(Event::Software(1)));
    Ok(())
}

fn a_waiter_keeps_other_readers_out(rig: &Rig) -> Outcome {
    let queue = rig.queue(4)?;
    let intrude = || {
        await_waiter(&queue)?;
        check_matches!(queue.wait(Some(MOMENT)), Err(Error::HasWaiter));
        check_matches!(queue.resize(8), Err(Error::HasWaiter));
        Ok(queue.post(3)?)
    };
    check_matches!(woken(|timeout| queue.wait(timeout), intrude)?, Ok(Event::Software(3)));
    check_matches!(queue.try_next(), Ok(None));
    Ok(())
}

fn polling_alone_finds_completions(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    check_matches!(link.receives.try_next(), Ok(None));
    rig.post_receives(&link, 0..4)?;
    rig.await_receives()?;
    rig.post_sends(&link, 0..4)?;
    for queue in [&link.requests, &link.receives] {
        for expected in 0..4 {
            let event = poll_for("a completion", || Ok(queue.try_next()?))?;
            check_matches!(event, Event::Completion(Completion { cookie, result: Ok(()), .. }) if cookie == expected);
        }
    }
    Ok(())
}

fn an_unwaitable_queue_wakes_its_waiter(rig: &Rig) -> Outcome {
    let queue = rig.link()?.receives;
    check_matches!(woken(|timeout| queue.wait(timeout), || Ok(queue.set_waitable(false)?))?, Err(Error::Unwaitable));
    queue.post(1)?;
    queue.post(2)?;
    check_matches!(queue.wait(None), Err(Error::Unwaitable));
    check_matches!(queue.try_next(), Ok(Some(Event::Software(1))));
    queue.set_waitable(true)?;
    check_matches!(queue.wait(None), Ok(Event::Software(2)));
    Ok(())
}

fn a_software_event_wakes_a_waiter_for_completions(rig: &Rig) -> Outcome {
    let [link, _] = rig.loopback()?;
    let got = woken(|timeout| link.receives.wait(timeout), || Ok(link.receives.post(u64::MAX)?))?;
    check_matches!(got, Ok(Event::Software(u64::MAX)));
    Ok(())
}

fn a_sleeping_waiter_wakes_for_every_message(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let pool = rig.zone.pool(2, 8)?;
    let take = || pool.take().ok_or(Error::QueueFull { depth: 2 });
    // The active side's queue has a notifier, and the passive side's has none.
    let _notifier = rig.is_active().then(|| rig.notifier_on(&link.receives)).transpose()?;
    for round in 0..300 {
        link.post_recv(take()?, round)?;
        rig.await_receives()?;
        if !rig.is_active() {
            link.received(round)?;
        }
        // The delays sweep across the moment at which a waiter stops polling and goes to sleep.
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(round) {}
        link.post_send(take()?, round)?;
        link.sent(round)?;
        if rig.is_active() {
            link.received(round)?;
        }
    }
    Ok(())
}

fn a_resize_keeps_events_and_completions(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        rig.await_receives()?;
        rig.send_all(&link, 0..4)?;
        rig.meet()?;
        return rig.send_all(&link, 4..8);
    }
    (0..3).try_for_each(|value| link.receives.post(value))?;
    rig.post_receives(&link, 0..8)?;
    rig.await_receives()?;
    rig.meet()?;
    check_matches!(link.receives.resize(2), Err(Error::InUse(_)));
    link.receives.resize(500)?;
    for expected in 0..3 {
        check_matches!(link.receives.try_next(), Ok(Some(Event::Software(value))) if value == expected);
    }
    link.received_all(0..8)
}

fn a_queue_that_gains_endpoints_keeps_its_completions(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        rig.await_receives()?;
        rig.send_all(&link, 0..8)?;
        rig.meet()?;
        return rig.send_all(&link, 8..16);
    }
    rig.post_receives(&link, 0..16)?;
    rig.await_receives()?;
    rig.meet()?;
    for _ in 0..4 {
        rig.link_with(|config| (config.recv_queue, config.shape) = (Some(link.receives.clone()), shape(64)))?;
    }
    link.received_all(0..16)
}

fn events_from_many_threads_arrive_once_and_in_order(rig: &Rig) -> Outcome {
    const EACH: u64 = 250;
    let queue = &rig.queue(4 * EACH as u32)?;
    std::thread::scope(|scope| {
        let post_all = |thread| (0..EACH).try_for_each(|count| queue.post(thread * EACH + count));
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || post_all(thread)));
        let mut counts = [0; 4];
        for _ in 0..4 * EACH {
            let Event::Software(value) = next_event(queue, "a software event")? else { fail!("a stray event") };
            let count = &mut counts[(value / EACH) as usize];
            check_eq!(value % EACH, *count);
            *count += 1;
        }
        threads.into_iter().try_for_each(joined)?;
        stays_empty(queue)
    })
}

fn completions_wait_for_room_in_a_small_queue(rig: &Rig) -> Outcome {
    let queues = (Some(rig.queue(1)?), Some(rig.queue(1)?));
    let link = rig.connect_with(|config| (config.request_queue, config.recv_queue) = queues)?;
    rig.post_receives(&link, 0..16)?;
    rig.await_receives()?;
    rig.post_sends(&link, 0..16)?;
    rig.meet()?;
    pause();
    (0..16).try_for_each(|cookie| link.sent(cookie).map(drop))?;
    link.received_all(0..16)
}

fn a_disconnect_overflows_no_queue(rig: &Rig) -> Outcome {
    let (queue, requests) = (rig.queue(2)?, rig.queue(2)?);
    let listener = listen_by(|qualifier| rig.adapter.listen(qualifier, &requests))?;
    let link = rig.link_with(|config| {
        (config.recv_queue, config.connection_queue) = (Some(queue.clone()), Some(queue.clone()))
    })?;
    rig.post_receives(&link, 0..5)?;
    link.connect(rig.adapter.address(), listener.qualifier(), &[], Some(time_limit()))?;
    let _unanswered = request(&requests)?;
    link.disconnect(Close::Abrupt)?;
    link.free()?;
    for cookie in 0..5 {
        let done = completion(&queue)?;
        check_eq!((done.cookie, done.result, done.buffers.len()), (cookie, Err(DtoStatus::Flushed), 1));
    }
    changes(&queue, Disconnected)?;
    check_eq!(queue.counters().overflows, 0);
    stays_empty(&rig.adapter.async_queue()?)
}

fn finished_work_on_both_sides_comes_before_flushed_work(rig: &Rig) -> Outcome {
    let (queue, far) = (rig.queue(16)?, rig.link()?);
    let listener = listen_by(|qualifier| rig.adapter.listen(qualifier, &queue))?;
    let near = rig.adapter.create_endpoint(&EndpointConfig::new(&rig.zone, &queue))?;
    (0..3).try_for_each(|cookie| -> Outcome { Ok(near.post_recv(rig.buffer(64)?, cookie)?) })?;
    far.dial((rig.adapter.address(), listener.qualifier()), &[])?;
    request(&queue)?.accept(&near, &[])?;
    changes(&queue, Established)?;
    far.changes(Established)?;
    rig.send_all(&far, 0..2)?;
    // It finds no receive, and so is flushed or fails.
    near.post_send(rig.buffer(8)?, 9)?;
    near.disconnect(Close::Abrupt)?;
    let ends = (0..4).map(|_| completion(&queue).map(|done| (done.cookie, done.result.is_ok())));
    let ends = ends.collect::<Outcome<Vec<_>>>()?;
    check!(ends.is_sorted_by_key(|(_, is_ok)| !is_ok) && ends.contains(&(1, true)), "got {ends:?}");
    Ok(())
}

fn a_consumer_can_post_again_for_each_flushed_receive(rig: &Rig) -> Outcome {
    let (queue, psp) = (rig.queue(2)?, rig.psp(2)?);
    let link = rig.link_with(|config| config.recv_queue = Some(queue.clone()))?;
    rig.post_receives(&link, 0..8)?;
    link.dial((rig.adapter.address(), psp.listener.qualifier()), &[])?;
    let _unanswered = psp.request()?;
    link.disconnect(Close::Abrupt)?;
    for cookie in 0..16 {
        link.post_recv(flushed(&queue, cookie)?.buffers, cookie + 8)?;
    }
    Ok(())
}

fn software_events_starve_no_completion(rig: &Rig) -> Outcome {
    let [near, far] = rig.loopback()?;
    rig.post_receives(&near, 0..1)?;
    rig.send_all(&far, 0..1)?;
    eventually("the completion", || {
        near.receives.post(7)?;
        Ok(matches!(near.receives.try_next()?, Some(Event::Completion(_))))
    })
}

fn an_overflow_is_reported_with_its_event(rig: &Rig) -> Outcome {
    let (queue, errors) = (rig.queue(2)?, rig.adapter.async_queue()?);
    (0..2).try_for_each(|value| queue.post(value))?;
    check_matches!(queue.post(7), Err(Error::EventQueueFull { capacity: 2 }));
    let overflow = async_error(&errors, AsyncKind::Overflow)?;
    check_eq!((overflow.object.id, overflow.adapter.id), (queue.id(), rig.adapter.id()));
    check_matches!(&overflow.lost[..], [Event::Software(7)]);
    check_matches!(queue.try_next(), Ok(Some(Event::Software(0))));
    Ok(())
}

fn an_overflow_of_the_async_queue_is_final(rig: &Rig) -> Outcome {
    let adapter = rig.open_adapter(|options| options.async_capacity = 1)?;
    let (queue, errors) = (adapter.create_queue(1)?, adapter.async_queue()?);
    queue.post(0)?;
    for value in 1..3 {
        check_matches!(queue.post(value), Err(Error::EventQueueFull { .. }));
    }
    eventually("the second overflow", || Ok(errors.counters().overflows == 1))?;
    check_matches!(errors.try_next(), Err(Error::Catastrophic));
    check_matches!(errors.wait(None), Err(Error::Catastrophic));
    check_matches!(queue.try_next(), Ok(Some(Event::Software(0))));
    Ok(adapter.close(Close::Abrupt)?)
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Finds the queue empty, lets the other side go on, and polls again only when woken.
fn next_as_a_task(rig: &Rig, queue: &EventQueue) -> Outcome<Event> {
    let flag = Arc::new(Flag::default());
    let waker = Waker::from(flag.clone());
    let mut context = Context::from_waker(&waker);
    check_matches!(queue.poll_next(&mut context), Poll::Pending);
    rig.meet()?;
    loop {
        eventually("the task to be woken", || Ok(flag.0.swap(false, Ordering::SeqCst)))?;
        if let Poll::Ready(event) = queue.poll_next(&mut context) {
            return Ok(event?);
        }
    }
}

fn a_task_is_woken_by_each_event(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        (0..8).try_for_each(|cookie| rig.meet().and_then(|()| rig.send_all(&link, cookie..cookie + 1)))?;
        rig.meet()?;
        return Ok(link.disconnect(Close::Abrupt)?);
    }
    rig.post_receives(&link, 0..8)?;
    for cookie in 0..8 {
        check_matches!(next_as_a_task(rig, &link.receives)?, Event::Completion(done) if done.cookie == cookie);
    }
    check_matches!(next_as_a_task(rig, &link.events)?, Event::Connection(ConnEvent { change: Disconnected, .. }));
    Ok(())
}
