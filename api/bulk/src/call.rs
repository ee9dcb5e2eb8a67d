//! Futures that a thread can also wait for.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::{Result, Spin};

/// A call that takes time. Await it under any executor, or [`wait`](Self::wait). Dropping it loses nothing.
#[must_use = "await it, or call `wait`"]
pub struct Call<T> {
    future: Pin<Box<dyn Future<Output = Result<T>> + Send>>,
    /// Polls for its outcome, for a thread that would otherwise sleep.
    spin: Option<Box<dyn Fn() -> Spin + Send>>,
}

impl<T> Call<T> {
    pub(crate) fn new(future: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        Self { future: Box::pin(future), spin: None }
    }

    pub(crate) fn polled_by(self, spin: impl Fn() -> Spin + Send + 'static) -> Self {
        Self { spin: Some(Box::new(spin)), ..self }
    }

    /// Blocks this thread until it has finished.
    pub fn wait(self) -> Result<T> {
        while self.spin.as_ref().is_some_and(|spin| spin() == Spin::Busy) {}
        connect::block_on(self)
    }
}

impl<T> Future for Call<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.future.as_mut().poll(context)
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").finish_non_exhaustive()
    }
}
