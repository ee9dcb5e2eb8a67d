//! Takes the place of `runtime.rs` without tokio or epoll. The thread then wakes every task.

use std::io;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::clock::Timer;
use super::{Direction, Source};

#[derive(Default)]
pub(super) struct InRuntime {}

impl InRuntime {
    /// # Safety
    ///
    /// As in `runtime.rs`.
    pub unsafe fn register(&self, _: &impl Source) -> bool {
        false
    }

    pub fn poll_io<R>(
        &self,
        _: Direction,
        _: &mut Context<'_>,
        _: impl FnMut() -> io::Result<R>,
        _: impl Fn(&R) -> bool,
    ) -> Option<Poll<io::Result<R>>> {
        None
    }
}

pub(super) fn set_timer(_: Instant, _: &Waker) -> Option<Timer> {
    None
}
