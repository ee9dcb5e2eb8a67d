//! Waiting for what must happen, and for what must not.

use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use udapl::{
    AsyncError, AsyncKind, Completion, ConnChange, ConnEvent, ConnRequest, DtoStatus, Error, Event, EventQueue,
};

use crate::harness::time_limit;
use crate::outcome::{Outcome, Stop};
use crate::rules::{DTO_3, DTO_7, EVD_12};

/// Long enough for a waiter to fall asleep, or for a wrong event to arrive. On a slow machine a case that relies on it
/// may miss a fault, but never reports a false one.
pub(crate) const MOMENT: Duration = Duration::from_millis(20);

pub(crate) fn pause() {
    thread::sleep(MOMENT);
}

#[track_caller]
pub(crate) fn next_event(queue: &EventQueue, wanted: &str) -> Outcome<Event> {
    let start = Instant::now();
    match queue.wait(Some(time_limit())) {
        // A wait looks once more when its time is up.
        Ok(_) if start.elapsed() >= time_limit() => {
            Err(Stop::failed(format!("{wanted} did not wake its waiter")).blame(&EVD_12))
        }
        Ok(event) => Ok(event),
        Err(error) => fail!("waiting for {wanted}: {error}"),
    }
}

#[track_caller]
pub(crate) fn completion(queue: &EventQueue) -> Outcome<Completion> {
    match next_event(queue, "a completion").map_err(|stop| stop.blame(&DTO_3))? {
        Event::Completion(done) => Ok(done),
        other => fail!("expected a completion, but got {other:?}"),
    }
}

/// The next completion, which must have this cookie and this result.
#[track_caller]
pub(crate) fn ends(queue: &EventQueue, cookie: u64, result: Result<(), DtoStatus>) -> Outcome<Completion> {
    let done = completion(queue)?;
    if (done.cookie, done.result) == (cookie, result) {
        return Ok(done);
    }
    let what = format!(
        "expected cookie {cookie} to end {result:?}, but {:?} {} ended {:?}",
        done.op, done.cookie, done.result
    );
    Err(Stop::failed(what).blame(if done.cookie == cookie && result.is_err() { &DTO_7 } else { &DTO_3 }))
}

#[track_caller]
pub(crate) fn succeeds(queue: &EventQueue, cookie: u64) -> Outcome<Completion> {
    ends(queue, cookie, Ok(()))
}

#[track_caller]
pub(crate) fn flushed(queue: &EventQueue, cookie: u64) -> Outcome<Completion> {
    ends(queue, cookie, Err(DtoStatus::Flushed))
}

/// Takes the queued completions of a connection that has ended. They must be exactly `cookies`, each with its buffer,
/// and none may succeed after one has failed. Returns those that succeeded.
#[track_caller]
pub(crate) fn settled(queue: &EventQueue, cookies: std::ops::Range<u64>) -> Outcome<Vec<Completion>> {
    let (mut succeeded, mut failing) = (Vec::new(), false);
    for cookie in cookies {
        let Some(Event::Completion(done)) = queue.try_next()? else { fail!("cookie {cookie} never completed") };
        check_eq!(done.cookie, cookie);
        check!(!done.buffers.is_empty(), "cookie {cookie} lost its buffer");
        check!(!failing || done.result == Err(DtoStatus::Flushed), "{done:?} follows a failure, but is not flushed");
        failing |= done.result.is_err();
        succeeded.extend(Some(done).filter(|_| !failing));
    }
    check_matches!(queue.try_next(), Ok(None));
    Ok(succeeded)
}

#[track_caller]
pub(crate) fn connection_event(queue: &EventQueue) -> Outcome<ConnEvent> {
    match next_event(queue, "a connection event")? {
        Event::Connection(event) => Ok(event),
        other => fail!("expected a connection event, but got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn changes(queue: &EventQueue, change: ConnChange) -> Outcome<ConnEvent> {
    let event = connection_event(queue)?;
    check!(event.change == change, "expected {change:?}, but got {:?}: {}", event.change, event.cause);
    Ok(event)
}

#[track_caller]
pub(crate) fn request(queue: &EventQueue) -> Outcome<ConnRequest> {
    match next_event(queue, "a connection request")? {
        Event::Request(request) => Ok(request),
        other => fail!("expected a connection request, but got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn async_error(queue: &EventQueue, kind: AsyncKind) -> Outcome<AsyncError> {
    match next_event(queue, "an async error")? {
        Event::Async(error) if error.kind == kind => Ok(error),
        other => fail!("expected {kind:?}, but got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn stays_empty(queue: &EventQueue) -> Outcome {
    match queue.wait(Some(MOMENT)) {
        Err(Error::TimedOut) => Ok(()),
        other => fail!("expected no more events, but got {other:?}"),
    }
}

/// Asks until there is an answer.
#[track_caller]
pub(crate) fn poll_for<T>(wanted: &str, mut ask: impl FnMut() -> Outcome<Option<T>>) -> Outcome<T> {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        if let Some(answer) = ask()? {
            return Ok(answer);
        }
        check!(waited < time_limit(), "waited {waited:.0?} in vain for {wanted}");
        // Pauses grow with the wait, so that a slow peer gets the processor and a quick one is seen at once.
        thread::sleep((waited / 8).min(MOMENT));
    }
}

#[track_caller]
pub(crate) fn eventually(wanted: &str, mut holds: impl FnMut() -> Outcome<bool>) -> Outcome {
    poll_for(wanted, || Ok(holds()?.then_some(())))
}

/// Returns once another thread is waiting on an empty queue.
#[track_caller]
pub(crate) fn await_waiter(queue: &EventQueue) -> Outcome {
    eventually("a waiter", || Ok(matches!(queue.try_next(), Err(Error::HasWaiter))))
}

/// What a thread returned, or its panic.
pub(crate) fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Has `wait` sleep on another thread while `wake` runs, and returns what it got, which must come before the timeout.
#[track_caller]
pub(crate) fn woken<T: Send>(
    wait: impl FnOnce(Option<Duration>) -> T + Send,
    wake: impl FnOnce() -> Outcome,
) -> Outcome<T> {
    let start = Instant::now();
    let result = thread::scope(|scope| {
        let waiter = scope.spawn(|| wait(Some(time_limit())));
        pause();
        wake().map(|()| joined(waiter))
    })?;
    check!(start.elapsed() < time_limit(), "the waiter was not woken");
    Ok(result)
}
