//! Notifiers: the latch, the agent and the descriptor.

use std::time::{Duration, Instant};

use super::prelude::*;

pub(super) const CASES: &[Case] = &[
    solo!(only_new_events_on_an_enabled_queue_trigger, CNO_1, EVD_8),
    solo!(the_first_trigger_is_kept_and_no_event_is_taken, CNO_2, CNO_3),
    solo!(a_waiter_on_the_queue_comes_before_the_notifier, EVD_12, EVD_16),
    pair!(an_agent_is_called_once_and_may_dequeue, CNO_4, CNO_6),
    solo!(freeing_the_last_queue_wakes_the_waiter, CNO_5),
    pair!(every_kind_of_completion_triggers_unasked, CNO_6),
    pair!(a_sleeping_notifier_wakes_for_every_message, CNO_6, EVD_12),
    solo!(each_of_two_sleeping_notifiers_wakes_for_its_own_queue, CNO_6, EVD_12),
    pair!(the_descriptor_is_readable_while_triggered, CNO_7, CNO_6),
];

fn only_new_events_on_an_enabled_queue_trigger(rig: &Rig) -> Outcome {
    let queue = rig.queue(8)?;
    queue.post(0)?;
    let notifier = rig.notifier_on(&queue)?;
    queue.set_enabled(false)?;
    queue.post(1)?;
    check_matches!(queue.wait(None), Ok(Event::Software(0)));
    queue.set_enabled(true)?;
    check_matches!(notifier.wait(Some(MOMENT)), Err(Error::TimedOut));
    queue.post(2)?;
    check_eq!(notifier.take()?, Some(queue.clone()));
    queue.set_notifier(None)?;
    queue.post(3)?;
    check_eq!(notifier.take()?, None);
    Ok(())
}

fn the_first_trigger_is_kept_and_no_event_is_taken(rig: &Rig) -> Outcome {
    let (first, second) = (rig.queue(4)?, rig.queue(4)?);
    let notifier = rig.notifier_on(&second)?;
    first.set_notifier(Some(&notifier))?;
    first.post(1)?;
    second.post(2)?;
    check_eq!(notifier.wait(Some(Duration::ZERO))?, Some(first.clone()));
    check_matches!(notifier.wait(Some(Duration::ZERO)), Err(Error::TimedOut));
    check_matches!((first.try_next()?, second.try_next()?), (Some(Event::Software(1)), Some(Event::Software(2))));
    Ok(())
}

fn a_waiter_on_the_queue_comes_before_the_notifier(rig: &Rig) -> Outcome {
    let queue = rig.queue(4)?;
    let notifier = rig.notifier_on(&queue)?;
    let post = || await_waiter(&queue).and_then(|()| Ok(queue.post(1)?));
    check_matches!(woken(|timeout| queue.wait(timeout), post)?, Ok(Event::Software(1)));
    check_eq!(notifier.take()?, None);
    Ok(())
}

fn an_agent_is_called_once_and_may_dequeue(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        return (0..2).try_for_each(|cookie| rig.meet().and_then(|()| rig.send_all(&link, cookie..cookie + 1)));
    }
    let (notifier, (to_case, calls)) = (rig.notifier_on(&link.receives)?, crossbeam_channel::unbounded());
    rig.post_receives(&link, 0..2)?;
    for cookie in 0..2 {
        let to_case = to_case.clone();
        notifier.set_agent(move |queue| drop(to_case.send(queue.try_next())))?;
        rig.meet()?;
        check_matches!(calls.recv_timeout(time_limit()), Ok(Ok(Some(Event::Completion(done)))) if done.cookie == cookie);
        check!(!notifier.has_agent());
    }
    Ok(())
}

fn freeing_the_last_queue_wakes_the_waiter(rig: &Rig) -> Outcome {
    let notifier = rig.adapter.create_notifier()?;
    // Nothing shows that the waiter has begun, so queues come and go until it has been woken.
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| notifier.wait(Some(time_limit())));
        eventually("the waiter to wake", || {
            let queue = rig.queue(1)?;
            queue.set_notifier(Some(&notifier))?;
            queue.free()?;
            Ok(waiter.is_finished())
        })?;
        check_matches!(joined(waiter), Ok(None));
        Ok(())
    })
}

/// Takes the next event of the notifier's one queue, looking at that only after a trigger.
fn next_by_notifier(notifier: &Notifier) -> Outcome<Event> {
    loop {
        let Some(queue) = notifier.wait(Some(time_limit()))? else { fail!("the notifier named no queue") };
        if let Some(event) = queue.try_next()? {
            return Ok(event);
        }
    }
}

fn every_kind_of_completion_triggers_unasked(rig: &Rig) -> Outcome {
    const LARGE: usize = 300_000;
    let link = rig.connect()?;
    let notifier = rig.notifier_on(if rig.is_active() { &link.requests } else { &link.receives })?;
    let triggers = |cookie| {
        check_matches!(next_by_notifier(&notifier)?, Event::Completion(done) if done.cookie == cookie && done.result.is_ok());
        Ok(())
    };
    if rig.is_active() {
        let remote = rig.hear_memory()?;
        for len in [8, LARGE] {
            rig.await_receives()?;
            for (work, cookie) in [Work::Write(remote), Work::Read(remote), Work::Send].into_iter().zip(0..) {
                link.post(work, rig.buffer(len)?, cookie, PostFlags::empty())?;
                triggers(cookie)?;
            }
        }
        return Ok(());
    }
    rig.offer(Kind::Heap, &vec![0; LARGE])?;
    (0..2).try_for_each(|cookie| {
        link.post_recv(rig.buffer(LARGE)?, cookie)?;
        rig.await_receives()?;
        triggers(cookie)
    })
}

fn a_sleeping_notifier_wakes_for_every_message(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    let (notifier, pool) = (rig.notifier_on(&link.receives)?, rig.zone.pool(2, 8)?);
    let take = || pool.take().ok_or(Error::QueueFull { depth: 2 });
    let receive = |round| -> Outcome {
        check_matches!(next_by_notifier(&notifier)?, Event::Completion(done) if done.cookie == round && done.result.is_ok());
        Ok(())
    };
    for round in 0..300 {
        link.post_recv(take()?, round)?;
        rig.await_receives()?;
        if !rig.is_active() {
            receive(round)?;
        }
        // The delays sweep across the moment at which a waiter stops polling and goes to sleep.
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(round) {}
        link.post_send(take()?, round)?;
        link.sent(round)?;
        if rig.is_active() {
            receive(round)?;
        }
    }
    Ok(())
}

/// Only one of them can sleep on the adapter's own descriptor, and it may be the first to leave or the last.
fn each_of_two_sleeping_notifiers_wakes_for_its_own_queue(rig: &Rig) -> Outcome {
    let links = rig.loopback()?;
    let notifiers = [rig.notifier_on(&links[0].receives)?, rig.notifier_on(&links[1].receives)?];
    for (round, order) in (0..).zip([[0, 1], [1, 0]]) {
        links.iter().try_for_each(|link| rig.post_receives(link, round..round + 1))?;
        std::thread::scope(|scope| {
            let mut waiters = notifiers.each_ref().map(|notifier| {
                let waiter = scope.spawn(move || next_by_notifier(notifier));
                pause();
                Some(waiter)
            });
            order.into_iter().try_for_each(|side: usize| -> Outcome {
                rig.post_sends(&links[1 - side], round..round + 1)?;
                let event = waiters[side].take().map(joined).transpose()?;
                check_matches!(event, Some(Event::Completion(done)) if done.cookie == round && done.result.is_ok());
                links[1 - side].sent(round).map(drop)
            })
        })?;
    }
    Ok(())
}

fn the_descriptor_is_readable_while_triggered(rig: &Rig) -> Outcome {
    let link = rig.connect()?;
    if rig.is_active() {
        return (0..3).try_for_each(|cookie| rig.meet().and_then(|()| rig.send_all(&link, cookie..cookie + 1)));
    }
    let notifier = rig.notifier_on(&link.receives)?;
    let descriptor = crate::os::descriptor_of(&notifier)??;
    let readable = |time| descriptor.is_readable_within(time);
    rig.post_receives(&link, 0..3)?;
    for cookie in 0..3 {
        check!(!readable(Duration::ZERO)?);
        rig.meet()?;
        check_eq!((readable(time_limit())?, readable(Duration::ZERO)?), (true, true));
        check_eq!(notifier.take()?, Some(link.receives.clone()));
        link.received_all(cookie..cookie + 1)?;
    }
    Ok(())
}
