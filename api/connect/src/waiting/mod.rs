//! Waiting under any executor.
//!
//! A future that is polled in a tokio runtime on Linux waits in that runtime's reactor, and needs no thread. Any other is
//! woken by one thread for the whole process, which also runs the listeners.

mod blocking;
mod clock;
#[cfg(all(feature = "tokio", target_os = "linux"))]
mod runtime;
#[cfg(not(all(feature = "tokio", target_os = "linux")))]
#[path = "no_runtime.rs"]
mod runtime;
mod thread;
mod watched;

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

pub(crate) use blocking::in_background;
pub use blocking::unblock;
use clock::Timer;
pub use thread::{Task, spawn};
pub use watched::{Direction, Source, Watched};

use crate::{Error, Result};

/// How long an attempt has to itself before the next one starts beside it, as RFC 8305 advises.
const TURN: Duration = Duration::from_millis(250);

thread_local! {
    /// Whether this thread is in [`block_on`], and so cannot turn the reactor of a runtime that it belongs to.
    static IS_BLOCKED: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is in [`block_on`].
pub fn is_blocked() -> bool {
    IS_BLOCKED.get()
}

/// Runs a future to its end on this thread.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BLOCKED.set(self.0);
        }
    }

    let _restore = Restore(IS_BLOCKED.replace(true));
    pollster::block_on(future.into_future())
}

/// Has a task woken at a time, unless the result is dropped first.
pub(crate) fn set_timer(time: Instant, waker: &Waker) -> io::Result<Timer> {
    runtime::set_timer(time, waker).map_or_else(|| thread::set_timer(time, waker), Ok)
}

/// Waits until a time. It fails only if the thread that it needs cannot be started.
pub async fn sleep_until(time: Instant) -> io::Result<()> {
    let mut timer = None;
    poll_fn(|context| {
        if Instant::now() >= time {
            return Poll::Ready(Ok(()));
        }
        timer = Some(set_timer(time, context.waker())?);
        Poll::Pending
    })
    .await
}

/// Gives `None` if the deadline comes first. A future that is ready at once needs no timer.
pub(crate) async fn until<T>(deadline: Option<Instant>, future: impl Future<Output = T>) -> Result<Option<T>> {
    let Some(deadline) = deadline else { return Ok(Some(future.await)) };
    let (mut future, mut timer) = (pin!(future), pin!(sleep_until(deadline)));
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(value) => Poll::Ready(Ok(Some(value))),
        Poll::Pending => timer.as_mut().poll(context).map(|slept| Ok(slept.map(|()| None)?)),
    })
    .await
}

/// Runs attempts in overlapping turns, and gives the first that succeeds. One that fails is put in `failures`, and the next
/// starts at once. Both come with their places in the list.
pub(crate) async fn first_success<T>(
    attempts: Vec<(usize, impl Future<Output = Result<T>>)>,
    failures: &mut Vec<(usize, Error)>,
) -> Result<Option<(usize, T)>> {
    let (mut waiting, mut running) = (attempts.into_iter(), Vec::<(usize, Pin<Box<_>>)>::new());
    loop {
        running.extend(waiting.next().map(|(index, attempt)| (index, Box::pin(attempt))));
        if running.is_empty() {
            return Ok(None);
        }
        let first_to_end = poll_fn(|context| {
            for place in 0..running.len() {
                if let Poll::Ready(result) = running[place].1.as_mut().poll(context) {
                    return Poll::Ready((running.remove(place).0, result));
                }
            }
            Poll::Pending
        });
        match until((waiting.len() > 0).then(|| Instant::now() + TURN), first_to_end).await? {
            Some((index, Ok(value))) => return Ok(Some((index, value))),
            Some((index, Err(error))) => failures.push((index, error)),
            None => {}
        }
    }
}

#[test]
fn an_attempt_that_never_ends_or_that_fails_does_not_keep_the_next_from_its_turn() {
    let attempt = |index: usize| async move {
        match index {
            0 => std::future::pending().await,
            1 => Err(Error::refused("no")),
            _ => Ok(index),
        }
    };
    let mut failures = Vec::new();
    let won = block_on(first_success((0..4).map(|index| (index, attempt(index))).collect(), &mut failures));
    assert_eq!((won.unwrap(), failures.len(), failures[0].0), (Some((2, 2)), 1, 1));
}
